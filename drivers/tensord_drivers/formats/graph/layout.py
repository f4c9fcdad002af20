"""Rearrangements that recipes share. They cost nothing on constants, and hold for dynamic shapes."""

import math
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from tensord_drivers.formats.graph.builder import (
    INT32,
    MAX_OPERATORS,
    Builder,
    Encoding,
    Value,
    constant,
    integers,
)
from tensord_drivers.formats.graph.encodings import scalar_like
from tensord_drivers.formats.tflite.sizes import UNKNOWN, ShapeError, is_known
from tensord_shm.specs import Shape

Size = int | Value
"""A size, or a vector that holds it at run time."""


def reshape(b: Builder, x: Value, shape: Shape) -> Value:
    """At most one size may be UNKNOWN. The tensor must not be quantized per channel."""
    if shape == x.shape:
        return x
    if (array := x.array) is not None and array.size == math.prod(shape):
        return b.derive((x, "reshape", shape), array.size, lambda: constant(array.reshape(shape), x.encoding))
    return b.emit("RESHAPE", x, integers(shape), new_shape=shape)


def regroup(b: Builder, x: Value, groups: Sequence[Sequence[int]]) -> Value:
    """Merge each group of axes into one. An empty group is a new axis; an axis in none must have size 1."""
    shape = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
    if sum(size is UNKNOWN for size in shape) <= 1:
        return reshape(b, x, shape)
    return b.emit("RESHAPE", x, vector(b, [size_of(b, x, group) for group in groups]))


def with_new_axes(b: Builder, x: Value, positions: Sequence[int]) -> Value:
    """Insert axes of size 1, at these positions of the result."""
    if not positions:
        return x
    axes = iter(range(x.rank))
    return regroup(b, x, [[] if i in positions else [next(axes)] for i in range(x.rank + len(positions))])


def aligned(b: Builder, x: Value, axis: int, rank: int) -> Value:
    """Make the tensor broadcast against one of `rank` dimensions as if it started at `axis`."""
    return with_new_axes(b, x, range(x.rank, rank - axis))


def scalar(b: Builder, x: Value, what: str) -> Value:
    if math.prod(x.shape) != 1:
        raise ShapeError(f"{what} must be one value, but has the shape {x.shape}")
    return reshape(b, x, ())


def transpose(b: Builder, x: Value, order: Sequence[int]) -> Value:
    order = tuple(order)
    if order == tuple(range(x.rank)):
        return x
    if (array := x.array) is None:
        return b.emit("TRANSPOSE", x, integers(order))
    q = x.quantization
    if q is not None and q.axis is not None:
        q = msgspec.structs.replace(q, axis=order.index(q.axis))
    encoding = Encoding(x.dtype, q)
    return b.derive((x, "transpose", order), array.size, lambda: constant(array.transpose(order), encoding))


def along_last_axis(b: Builder, x: Value, axis: int, apply: Callable[[Value], list[Value]]) -> list[Value]:
    """Apply operators that work only on the last axis to another."""
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    return [transpose(b, result, order) for result in apply(transpose(b, x, order))]


def pad(b: Builder, x: Value, amounts: Value, fill: float = 0.0) -> Value:
    """`amounts` has a row for each axis: how much to add before, and after."""
    if amounts.array is not None and not amounts.array.any():
        return x
    filler = scalar_like(x, fill)
    # Runtimes have their fast kernels for PAD, which fills with zeros.
    if filler.array == scalar_like(x, 0).array:
        return b.emit("PAD", x, amounts)
    return b.emit("PADV2", x, amounts, filler)


def spread(b: Builder, x: Value, axis: int, step: int) -> Value:
    """Put `step - 1` zeros between neighbours along an axis. The tensor is float32 and its shape is fixed."""
    if step == 1 or x.shape[axis] == 1:
        return x
    before, taps, after = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    length = (taps - 1) * step + 1
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    if (array := x.array) is not None:

        def make() -> Value:
            result = np.zeros((before, length, after), np.float32)
            result[:, ::step] = array.reshape(before, taps, after)
            return constant(result.reshape(shape), x.encoding)

        return b.derive((x, "spread", axis, step), math.prod(shape), make)
    rows = pad(b, reshape(b, x, (before, taps, after)), integers([[0, 0], [0, 0], [0, (step - 1) * after]]))
    rows = reshape(b, rows, (before, taps * step, after))
    return reshape(b, b.emit("SLICE", rows, integers([0, 0, 0]), integers([before, length, after])), shape)


def size_of(b: Builder, x: Value, axes: Sequence[int], *, times: int = 1, plus: int = 0) -> Size:
    """The product of some of a tensor's sizes, times one number, plus another."""
    sizes = [x.shape[axis] for axis in axes]
    if is_known(sizes):
        return math.prod(sizes) * times + plus
    size = b.emit("GATHER", shape_of(b, x), integers(axes))
    if len(axes) > 1:
        size = b.emit("REDUCE_PROD", size, integers([0]), keep_dims=True)
    if times != 1:
        size = b.emit("MUL", size, integers([times]))
    return b.emit("ADD", size, integers([plus])) if plus else size


def vector(b: Builder, sizes: Sequence[Size]) -> Value:
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) == len(sizes):
        return integers(fixed)
    return b.emit("CONCATENATION", *(integers([size]) if isinstance(size, int) else size for size in sizes))


def shape_of(b: Builder, x: Value) -> Value:
    return integers(x.shape) if is_known(x.shape) else b.emit("SHAPE", x, to=INT32, out_type="INT32")


def copy(b: Builder, x: Value) -> Value:
    return b.emit("RESHAPE", x, shape_of(b, x))


def split(b: Builder, x: Value, axis: int, count: int) -> list[Value]:
    """Equal parts. The tensor must not be quantized per channel, unless there is one part."""
    if count == 1:
        return [x]
    if count > MAX_OPERATORS:
        raise ShapeError(f"cannot split a tensor into {count:,} parts")
    if x.array is not None:
        return [constant(part, x.encoding) for part in np.split(x.array, count, axis)]
    return b.emit_many("SPLIT", [integers(axis), x], [x.encoding] * count, num_splits=count)
