"""A subgraph under construction, for the readers that turn one operator of theirs into several of ours."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensord_drivers.model import operators as ops
from tensord_drivers.model.description import MAX_OPERATIONS, Operation, Origin, Subgraph, Tensor
from tensord_drivers.model.refusals import MalformedError, UnsupportedOperationError
from tensord_drivers.model.shapes import INDEX_DTYPES, Inferred, infer_outputs
from tensord_drivers.model.sizes import is_known
from tensord_shm.graph.recorder import MAX_TENSOR_BYTES
from tensord_shm.specs import ITEM_SIZES, QuantParams, Shape

_MAX_KERNEL_RANK = 6
"""Beyond it, many of TFLite's kernels fail or abort. Those that pad stop one sooner."""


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
class Operand:
    """A tensor of the subgraph. It reaches the file only if an operator uses it."""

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


class Emitted(NamedTuple):
    operator: ops.Operator
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    origin: Origin


def constant(values: ArrayLike, encoding: Encoding) -> Operand:
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.asarray(values).astype(encoding.dtype, order="C", copy=False)
    tracked = array.size <= ops.MAX_TRACKED and encoding.dtype in INDEX_DTYPES
    return Operand(encoding, array.shape, array, tuple(array.ravel().tolist()) if tracked else None)


def integers(values: ArrayLike) -> Operand:
    """An int32 constant. What lies beyond its range is beyond every size, so clipping keeps the meaning."""
    return constant(np.clip(np.asarray(values, np.float64), 1 - 2**31, 2**31 - 1), INT32)


def real(values: ArrayLike) -> Operand:
    return constant(values, FLOAT)


def quantized(
    dtype: str, scales: tuple[float, ...], zero_points: tuple[int, ...], axis: int | None = None
) -> Encoding:
    """The encoding as a TFLite file holds it, so that equal ones compare equal."""
    limits = np.finfo(np.float32)
    rounded = np.clip(scales, float(limits.tiny), float(limits.max)).astype(np.float32).tolist()
    signed = not dtype.startswith("u")
    return Encoding(dtype, QuantParams(rounded, zero_points, 8 * ITEM_SIZES[dtype], axis, signed))


def scalar_like(x: Operand, number: float) -> Operand:
    """A constant that stands for the number, or for the nearest one that the tensor's encoding has."""
    if x.quantization is not None:
        return constant(x.quantization.quantize(number), x.encoding)
    if x.encoding.is_real:
        return real(number)
    limits = np.iinfo(x.dtype)
    if math.isfinite(number) and number != int(number):
        raise MalformedError(f"{number} is not a value of {x.dtype}")
    return constant(int(min(max(number, limits.min), limits.max)), x.encoding)


class GraphBuilder:
    """Infers and checks each operator's shapes as it is added."""

    def __init__(self, max_derived_bytes: int) -> None:
        self.operators: list[Emitted] = []
        self.origin = Origin()
        """Of the operators that are added next."""
        self._max_derived_bytes = max_derived_bytes
        self._derived: dict[Hashable, Operand] = {}
        self._derived_bytes = 0

    def emit(self, operator: ops.Operator, *inputs: Operand, to: Encoding | None = None) -> Operand:
        """Append an operator with one output, which is encoded as its first input unless `to` is given."""
        return self.emit_many(operator, inputs, [to or inputs[0].encoding])[0]

    def unary(self, function: ops.UnaryFunction, *xs: Operand, to: Encoding | None = None) -> Operand:
        return self.emit(ops.Unary(function), *xs, to=to)

    def binary(
        self,
        function: ops.BinaryFunction,
        *xs: Operand,
        to: Encoding | None = None,
        bounds: ops.Bounds = ops.UNBOUNDED,
    ) -> Operand:
        return self.emit(ops.Binary(function, bounds), *xs, to=to)

    def reduce(
        self, function: ops.ReduceFunction, *xs: Operand, keep_dims: bool, to: Encoding | None = None
    ) -> Operand:
        return self.emit(ops.Reduce(function, keep_dims=keep_dims), *xs, to=to)

    def emit_many(
        self, operator: ops.Operator, inputs: Sequence[Operand], encodings: Sequence[Encoding]
    ) -> list[Operand]:
        if len(self.operators) >= MAX_OPERATIONS:
            raise MalformedError(f"the graph would need more than {MAX_OPERATIONS:,} operators")
        known = [Inferred(value.shape, value.elements) for value in inputs]
        results = infer_outputs(operator, known, len(encodings), indices=encodings[0].dtype in INDEX_DTYPES)
        outputs = []
        for encoding, (shape, elements) in zip(encodings, results, strict=True):
            if math.prod(shape) * ITEM_SIZES[encoding.dtype] > MAX_TENSOR_BYTES:
                raise MalformedError(f"a result of the shape {shape} takes 4 GiB or more")
            outputs.append(Operand(encoding, shape, elements=elements))
        most = _MAX_KERNEL_RANK - (type(operator) is ops.Pad)
        if any(value.rank > most for value in (*inputs, *outputs)):
            raise UnsupportedOperationError(f"its kernels take at most {most} dimensions")
        self.operators.append(Emitted(operator, inputs, outputs, self.origin))
        return outputs

    def spend(self, nbytes: int) -> None:
        """Account for what is about to be made from constants, which any number of operators may share."""
        self._derived_bytes += nbytes
        if self._derived_bytes > self._max_derived_bytes:
            raise MalformedError(
                f"the graph's constants would take more than {self._max_derived_bytes:,} bytes"
            )

    def derive(self, key: Hashable, count: int, make: Callable[[], Operand]) -> Operand:
        """A constant of `count` elements, computed from others once, however many operations share it."""
        if key not in self._derived:
            self.spend(4 * count)
            self._derived[key] = make()
        return self._derived[key]

    def subgraph(self, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> Subgraph:
        indices: dict[Operand, int] = {}

        def number(values: Sequence[Operand]) -> tuple[int, ...]:
            return tuple(indices.setdefault(value, len(indices)) for value in values)

        input_indices = number(inputs)
        operations = [
            Operation(o.operator, number(o.inputs), number(o.outputs), o.origin) for o in self.operators
        ]
        output_indices = number(outputs)
        tensors = [_tensor(value) for value in indices]
        _name_uniquely(tensors, first=input_indices + output_indices)
        return Subgraph(tensors=tensors, operations=operations, inputs=input_indices, outputs=output_indices)


def _tensor(value: Operand) -> Tensor:
    return Tensor(
        dtype=value.dtype,
        shape=tuple(map(int, value.shape)),
        name=value.name,
        quantization=value.quantization,
        data=None if value.array is None else Tensor.constant(value.array).data,
    )


def _name_uniquely(tensors: Sequence[Tensor], first: Sequence[int]) -> None:
    """OpenVINO tells tensors apart by their names. Those that come first keep theirs."""
    taken = {""}
    for index in dict.fromkeys((*first, *range(len(tensors)))):
        while tensors[index].name in taken:
            tensors[index].name += f"#{index}"
        taken.add(tensors[index].name)


def fixed_shape(value: Operand, what: str) -> Shape:
    if not is_known(value.shape):
        raise UnsupportedOperationError(f"{what} must not have a dynamic shape")
    return value.shape
