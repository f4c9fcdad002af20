"""What a node's reader works with."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import onnx

from tensord_drivers.formats.builder import FLOAT, INT32, Encoding, GraphBuilder, Operand, constant, integers
from tensord_drivers.formats.onnx.shapes import dtype_name
from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import MalformedError, UnsupportedOperationError, require
from tensord_drivers.model.shapes import INDEX_DTYPES, Inferred, operands_of
from tensord_drivers.model.sizes import is_known
from tensord_shm.specs import ITEM_SIZES

T = TypeVar("T")

_BYTES_PER_NUMBER = 48
"""Of a scale or a zero point, once it is a Python object."""


class FoldingBuilder(GraphBuilder):
    """Works out at once what is computed from constants or fixed shapes, as exporters leave much of that in."""

    def __init__(self, max_derived_bytes: int) -> None:
        super().__init__(max_derived_bytes)
        self.before_cast: dict[Operand, Operand] = {}
        """For the result of each Cast, its input."""

    def emit(self, operator: ops.Operator, *inputs: Operand, to: Encoding | None = None) -> Operand:
        result = super().emit(operator, *inputs, to=to)
        if isinstance(operator, ops.Cast):
            self.before_cast[result] = inputs[0]
        arrays = [x.array for x in inputs if x.array is not None]
        if result.elements is not None and is_known(result.elements):
            folded = constant(np.reshape(result.elements, result.shape), result.encoding)
        elif len(arrays) == len(inputs) and type(operator).evaluate is not ops.Operator.evaluate:
            operands = operands_of([Inferred(x.shape, x.elements) for x in inputs], 1)

            def evaluated() -> Operand:
                array = operator.evaluate(operands, arrays, result.shape)
                return result if array is None else constant(array, result.encoding)

            folded = self.derive(result, math.prod(result.shape) if is_known(result.shape) else 0, evaluated)
        else:
            folded = result
        if folded is not result:
            self.operators.pop()
        return folded


class Named(NamedTuple):
    """What a name of the graph stands for. Its conversion waits, since the node that reads it may need none."""

    operand: Operand
    dequantized: bool = False
    """Whether the name means the reals that a quantized operand stands for, and not its integers."""

    def resolved(self, b: GraphBuilder) -> Operand:
        if self.operand.quantization is None or self.dequantized:
            return reals(b, self.operand)
        return b.emit(ops.Identity(), self.operand, to=Encoding(self.operand.dtype))


def reals(b: GraphBuilder, x: Operand) -> Operand:
    return x if x.quantization is None else b.emit(ops.Dequantize(rounding="nearest_even"), x, to=FLOAT)


def tensor_constant(tensor: onnx.TensorProto) -> Operand:
    if (dtype := dtype_name(tensor.data_type)) not in ITEM_SIZES:
        raise UnsupportedOperationError(f"it has a tensor of {dtype}")
    try:
        if min(tensor.dims, default=0) < 0 or tensor.HasField("segment"):
            raise ValueError
        return constant(onnx.numpy_helper.to_array(tensor), Encoding(dtype))
    except ValueError:
        raise MalformedError(f"the data of {tensor.name[:80]!r} does not fit its shape") from None


@dataclass(frozen=True)
class Reading:
    """One node."""

    builder: FoldingBuilder
    inputs: Sequence[Named | None]
    attributes: Mapping[str, onnx.AttributeProto]
    output_count: int
    opset: int

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def named(self, position: int) -> Named:
        named = self.inputs[position] if position < len(self.inputs) else None
        if named is None:
            raise MalformedError(f"its input {position} is missing")
        return named

    def input(self, position: int = 0) -> Operand:
        return self.named(position).resolved(self.builder)

    def floats(self, position: int = 0) -> Operand:
        return reals(self.builder, self.stored(position))

    def stored(self, position: int) -> Operand:
        """A float input, but still quantized if it is dequantized: weights are cheaper to rearrange so."""
        operand, dequantized = self.named(position)
        if not dequantized and operand.encoding != FLOAT:
            raise UnsupportedOperationError(f"it takes {operand.dtype}")
        q = operand.quantization
        return reals(self.builder, operand) if q and q.axis is not None and operand.array is None else operand

    def array(self, position: int) -> ops.Array:
        """A constant that holds parameters, not weights."""
        operand, dequantized = self.named(position)
        if operand.array is None:
            raise UnsupportedOperationError(f"its input {position} is not a constant")
        self.builder.spend(_BYTES_PER_NUMBER * operand.array.size)
        q = operand.quantization
        return q.dequantize(operand.array) if dequantized and q else operand.array

    def indices(self, position: int) -> Operand:
        """Sizes or positions as int32, which may follow from dynamic shapes."""
        x = self.input(position)
        require(x.dtype in INDEX_DTYPES, f"its input {position} is {x.dtype}")
        if (array := x.array) is not None:
            return self.builder.derive((x, "index"), array.size, lambda: integers(array))
        return self.builder.emit(ops.Cast(), x, to=INT32)

    def whole_number(self, position: int) -> Operand:
        """As `indices`, but also a float that is a size or a whole constant: exporters count grids in floats."""
        x = self.input(position)
        if x.dtype in INDEX_DTYPES:
            return self.indices(position)
        if x.array is not None and (number := x.array.item()) % 1 == 0:
            return integers(number)
        if (size := self.builder.before_cast.get(x)) and size.dtype in INDEX_DTYPES:
            return self.builder.emit(ops.Cast(), size, to=INT32)
        raise UnsupportedOperationError(f"its input {position} is neither a size nor a whole constant")

    def integers(self, position: int, attribute: str = "") -> tuple[int, ...]:
        """A short constant list, which older operator sets gave as an attribute. Empty if left out."""
        if not self.has(position):
            return self.list(attribute, ())
        x = self.indices(position)
        if x.array is None or x.elements is None:
            raise UnsupportedOperationError(f"its input {position} is not a short constant")
        return x.elements

    def get(self, name: str, default: T) -> T:
        """An attribute of the default's type."""
        value: Any = default
        if name in self.attributes:
            value = onnx.helper.get_attribute_value(self.attributes[name])
            value = value.decode() if isinstance(value, bytes) else value
            require(isinstance(value, type(default)), f"its {name} is no {type(default).__name__}")
        return cast(T, value)

    def list(self, name: str, default: tuple[int, ...]) -> tuple[int, ...]:
        """An attribute of integers: as many as the default has, if it has any."""
        values = tuple(self.get(name, [*default]))
        fits = len(values) == len(default) if default else len(values) <= ops.MAX_TRACKED
        require(fits and all(isinstance(each, int) for each in values), f"its {name} is {values[:8]!r:.80}")
        return values

    def choice(self, name: str, *supported: T) -> T:
        """An attribute, whose default is the first of these."""
        if (value := self.get(name, supported[0])) not in supported:
            raise UnsupportedOperationError(f"its {name} is {value!r:.40}")
        return value


NodeReader = Callable[[GraphBuilder, Reading], Operand | Named | list[Operand]]
"""Adds a node's operators and returns its outputs, or raises a RefusalError."""
