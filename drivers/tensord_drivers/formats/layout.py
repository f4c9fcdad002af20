"""Rearrangements that readers share. They cost nothing on constants, and hold for dynamic shapes."""

import math
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from tensord_drivers.formats.builder import (
    INT32,
    Encoding,
    GraphBuilder,
    Operand,
    constant,
    integers,
    scalar_like,
)
from tensord_drivers.model import operators as ops
from tensord_drivers.model.description import MAX_OPERATIONS
from tensord_drivers.model.refusals import MalformedError, UnsupportedOperationError
from tensord_drivers.model.sizes import UNKNOWN, is_known, of_rank
from tensord_shm.specs import Shape

Size = int | Operand
"""A size, or a vector that holds it at run time."""


def reshape(b: GraphBuilder, x: Operand, shape: Shape) -> Operand:
    """At most one size may be UNKNOWN. The tensor must not be quantized per channel."""
    if shape == x.shape:
        return x
    if (array := x.array) is not None and array.size == math.prod(shape):
        return b.derive((x, "reshape", shape), array.size, lambda: constant(array.reshape(shape), x.encoding))
    return b.emit(ops.Reshape(shape), x, integers(shape))


def regroup(b: GraphBuilder, x: Operand, groups: Sequence[Sequence[int]]) -> Operand:
    """Merge each group of axes into one. An empty group is a new axis; an axis in none must have size 1."""
    shape = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
    if sum(size is UNKNOWN for size in shape) <= 1:
        return reshape(b, x, shape)
    return b.emit(ops.Reshape(), x, vector(b, [size_of(b, x, group) for group in groups]))


def with_new_axes(b: GraphBuilder, x: Operand, positions: Sequence[int]) -> Operand:
    """Insert axes of size 1, at these positions of the result."""
    if not positions:
        return x
    axes = iter(range(x.rank))
    return regroup(b, x, [[] if i in positions else [next(axes)] for i in range(x.rank + len(positions))])


def aligned(b: GraphBuilder, x: Operand, axis: int, rank: int) -> Operand:
    """Make the tensor broadcast against one of `rank` dimensions as if it started at `axis`."""
    return with_new_axes(b, x, range(x.rank, rank - axis))


def scalar(b: GraphBuilder, x: Operand, what: str) -> Operand:
    if math.prod(x.shape) != 1:
        raise MalformedError(f"{what} must be one value, but has the shape {x.shape}")
    return reshape(b, x, ())


def transpose(b: GraphBuilder, x: Operand, order: Sequence[int]) -> Operand:
    order = tuple(order)
    if order == tuple(range(x.rank)):
        return x
    if (array := x.array) is None:
        return b.emit(ops.Transpose(), x, integers(order))
    q = x.quantization
    if q is not None and q.axis is not None:
        q = msgspec.structs.replace(q, axis=order.index(q.axis))
    encoding = Encoding(x.dtype, q)
    return b.derive((x, "transpose", order), array.size, lambda: constant(array.transpose(order), encoding))


def along_last_axis(
    b: GraphBuilder, x: Operand, axis: int, apply: Callable[[Operand], list[Operand]]
) -> list[Operand]:
    """Apply operators that work only on the last axis to another."""
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    return [transpose(b, result, order) for result in apply(transpose(b, x, order))]


def pad(b: GraphBuilder, x: Operand, amounts: Operand, fill: float = 0.0) -> Operand:
    """`amounts` has a row for each axis: how much to add before, and after."""
    if amounts.array is not None and not amounts.array.any():
        return x
    filler = scalar_like(x, fill)
    # Runtimes have their fast kernels for PAD, which fills with zeros.
    if filler.array == scalar_like(x, 0).array:
        return b.emit(ops.Pad(), x, amounts)
    return b.emit(ops.Pad(), x, amounts, filler)


def spread(b: GraphBuilder, x: Operand, axis: int, step: int) -> Operand:
    """Put `step - 1` zeros between neighbours along an axis. The tensor is float32 and its shape is fixed."""
    if step == 1 or x.shape[axis] == 1:
        return x
    before, taps, after = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    length = (taps - 1) * step + 1
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    if (array := x.array) is not None:

        def make() -> Operand:
            result = np.zeros((before, length, after), np.float32)
            result[:, ::step] = array.reshape(before, taps, after)
            return constant(result.reshape(shape), x.encoding)

        return b.derive((x, "spread", axis, step), math.prod(shape), make)
    rows = pad(b, reshape(b, x, (before, taps, after)), integers([[0, 0], [0, 0], [0, (step - 1) * after]]))
    rows = reshape(b, rows, (before, taps * step, after))
    return reshape(
        b, b.emit(ops.Slice(), rows, integers([0, 0, 0]), integers([before, length, after])), shape
    )


def size_of(b: GraphBuilder, x: Operand, axes: Sequence[int], *, times: int = 1, plus: int = 0) -> Size:
    """The product of some of a tensor's sizes, times one number, plus another."""
    sizes = [x.shape[axis] for axis in axes]
    if is_known(sizes):
        return math.prod(sizes) * times + plus
    size = b.emit(ops.Gather(), shape_of(b, x), integers(axes))
    if len(axes) > 1:
        size = b.reduce("REDUCE_PROD", size, integers([0]), keep_dims=True)
    if times != 1:
        size = b.binary("MUL", size, integers([times]))
    return b.binary("ADD", size, integers([plus])) if plus else size


def vector(b: GraphBuilder, sizes: Sequence[Size]) -> Operand:
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) == len(sizes):
        return integers(fixed)
    return b.emit(ops.Concatenate(), *(integers([size]) if isinstance(size, int) else size for size in sizes))


def sizes_in(b: GraphBuilder, sizes: Operand) -> list[Size]:
    """Undoes `vector`."""
    (count,) = of_rank(sizes.shape, 1, "a list of sizes")
    if count is UNKNOWN or count > ops.MAX_TRACKED:
        raise UnsupportedOperationError("a list of sizes is long, or of unknown length")
    known = enumerate(sizes.elements or (UNKNOWN,) * count)
    return [b.emit(ops.Gather(), sizes, integers([i])) if size is UNKNOWN else size for i, size in known]


def shape_of(b: GraphBuilder, x: Operand) -> Operand:
    return integers(x.shape) if is_known(x.shape) else b.emit(ops.ShapeOf(), x, to=INT32)


def copy(b: GraphBuilder, x: Operand) -> Operand:
    return b.emit(ops.Reshape(), x, shape_of(b, x))


def split(b: GraphBuilder, x: Operand, axis: int, count: int) -> list[Operand]:
    """Equal parts. The tensor must not be quantized per channel, unless there is one part."""
    if count == 1:
        return [x]
    if count > MAX_OPERATIONS:
        raise MalformedError(f"cannot split a tensor into {count:,} parts")
    if x.array is not None:
        return [constant(part, x.encoding) for part in np.split(x.array, count, axis)]
    return b.emit_many(ops.EvenSplit(), [integers(axis), x], [x.encoding] * count)
