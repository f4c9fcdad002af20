"""The TFLite graph under construction, and the records that recipes work with."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensord_drivers.formats.tflite.shape_rules import Operands
from tensord_drivers.formats.tflite.shapes import INDEX_DTYPES, infer_outputs, tracked_elements
from tensord_drivers.formats.tflite.sizes import ShapeError, is_known
from tensord_drivers.formats.tflite.writer import MAX_CONSTANT_BYTES
from tensord_shm.graph import ABSENT, GraphForm, Operation, Tensor
from tensord_shm.graph.recorder import MAX_TENSOR_BYTES
from tensord_shm.specs import ITEM_SIZES, QuantParams, Shape

MAX_OPERATORS = 100_000
_MAX_KERNEL_RANK = 6
"""Beyond it, many of TFLite's kernels fail or abort. Those that pad stop one sooner."""


class NoLoweringError(Exception):
    """The operation is sound, but TFLite cannot express it."""


class Encoding(NamedTuple):
    """How a tensor's elements stand for numbers."""

    dtype: str
    quantization: QuantParams | None = None

    @property
    def is_real(self) -> bool:
        return self.quantization is not None or self.dtype.startswith("float")

    def __str__(self) -> str:
        return f"quantized {self.dtype}" if self.quantization else self.dtype


FLOAT = Encoding("float32")
INT32 = Encoding("int32")
BOOL = Encoding("bool")


@dataclass(eq=False)
class Value:
    """A tensor of the TFLite graph. It reaches the file only if an operator uses it."""

    encoding: Encoding
    shape: Shape
    array: NDArray[Any] | None = None
    """If it is a constant."""
    elements: tuple[int, ...] | None = None
    """If it is a short list of integers, as far as they are known."""
    name: str = ""

    @property
    def dtype(self) -> str:
        return self.encoding.dtype

    @property
    def quantization(self) -> QuantParams | None:
        return self.encoding.quantization

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Node:
    """An operation of the built graph, as its recipe sees it."""

    inputs: Sequence[Value]
    targets: Sequence[Encoding]
    """What the graph declares for each output. A recipe's results are converted to these."""
    attributes: Mapping[str, Any]
    """By tag, with the defaults filled in."""

    def __getitem__(self, tag: str) -> Any:
        return self.attributes[tag]

    @property
    def target(self) -> Encoding:
        return self.targets[0]

    @property
    def activation(self) -> str:
        """The fused activation, by TFLite's name."""
        name: str = self.attributes.get("activation_type") or self.attributes.get("activationtype", "none")
        return name.upper()


class Operator(NamedTuple):
    op: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    attributes: dict[str, Any]


def constant(values: ArrayLike, encoding: Encoding) -> Value:
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.asarray(values).astype(encoding.dtype, copy=False)
    return Value(encoding, array.shape, array, tracked_elements(array))


def integers(values: ArrayLike) -> Value:
    """An int32 constant. What lies beyond its range is beyond every size, so clipping keeps the meaning."""
    return constant(np.clip(np.asarray(values, np.float64), 1 - 2**31, 2**31 - 1), INT32)


def real(values: ArrayLike) -> Value:
    return constant(values, FLOAT)


class Builder:
    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self._derived: dict[Hashable, Value] = {}
        self._derived_bytes = 0

    def emit(self, op: str, *inputs: Value | None, to: Encoding | None = None, **attributes: Any) -> Value:
        """Append an operator with one output, which is encoded as its first input unless `to` is given."""
        if to is None:
            assert inputs[0] is not None
            to = inputs[0].encoding
        return self.emit_many(op, inputs, [to], **attributes)[0]

    def emit_many(
        self, op: str, inputs: Sequence[Value | None], encodings: Sequence[Encoding], **attributes: Any
    ) -> list[Value]:
        if len(self.operators) >= MAX_OPERATORS:
            raise ShapeError(f"the graph would need more than {MAX_OPERATORS:,} TFLite operators")
        operands = Operands(
            [value.shape if value else () for value in inputs],
            [value.elements if value else None for value in inputs],
            attributes,
            len(encodings),
        )
        outputs = []
        for encoding, inferred in zip(encodings, infer_outputs(op, operands), strict=True):
            if math.prod(inferred.shape) * ITEM_SIZES[encoding.dtype] > MAX_TENSOR_BYTES:
                raise ShapeError(f"a result of the shape {inferred.shape} takes 4 GiB or more")
            elements = inferred.elements if encoding.dtype in INDEX_DTYPES else None
            outputs.append(Value(encoding, inferred.shape, elements=elements))
        most = _MAX_KERNEL_RANK - op.startswith("PAD")
        if any(value and value.rank > most for value in (*inputs, *outputs)):
            raise NoLoweringError(f"TFLite's {op} takes at most {most} dimensions")
        self.operators.append(Operator(op, inputs, outputs, attributes))
        return outputs

    def derive(self, key: Hashable, count: int, make: Callable[[], Value]) -> Value:
        """A constant of `count` elements, computed from others once, however many operations share it."""
        if key not in self._derived:
            self._derived_bytes += 4 * count
            if self._derived_bytes > 2 * MAX_CONSTANT_BYTES:
                raise ShapeError("the graph's constants would not fit a TFLite file")
            self._derived[key] = make()
        return self._derived[key]

    def form(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> GraphForm:
        indices: dict[Value, int] = {}

        def number(values: Sequence[Value | None]) -> tuple[int, ...]:
            return tuple(indices.setdefault(value, len(indices)) if value else ABSENT for value in values)

        input_indices = number(inputs)
        operations = [
            Operation(op=o.op, inputs=number(o.inputs), outputs=number(o.outputs), attributes=o.attributes)
            for o in self.operators
        ]
        output_indices = number(outputs)
        tensors = [_tensor(value) for value in indices]
        _name_uniquely(tensors, first=input_indices + output_indices)
        return GraphForm(tensors=tensors, operations=operations, inputs=input_indices, outputs=output_indices)


Recipe = Callable[[Builder, Node], Value | list[Value]]
"""Emits an operation and returns its results. Raises ShapeError or NoLoweringError."""


def _tensor(value: Value) -> Tensor:
    return Tensor(
        dtype=value.dtype,
        shape=tuple(map(int, value.shape)),
        name=value.name,
        quantization=value.quantization,
        data=None if value.array is None else np.ascontiguousarray(value.array).data.cast("B"),
    )


def _name_uniquely(tensors: Sequence[Tensor], first: Sequence[int]) -> None:
    """OpenVINO tells tensors apart by their names. Those that come first keep theirs."""
    taken = {""}
    for index in dict.fromkeys((*first, *range(len(tensors)))):
        while tensors[index].name in taken:
            tensors[index].name += f"#{index}"
        taken.add(tensors[index].name)


def fixed_shape(value: Value, what: str) -> Shape:
    if not is_known(value.shape):
        raise NoLoweringError(f"{what} must not have a dynamic shape")
    return value.shape
