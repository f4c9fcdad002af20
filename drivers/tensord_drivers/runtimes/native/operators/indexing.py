"""Operators that pick elements of any type by the values of others."""

import math
from dataclasses import replace

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import BYTES, QUANTIZED
from tensord_drivers.model.fixedpoint import scale_twice
from tensord_drivers.model.refusals import UnsupportedOperationError, require
from tensord_drivers.model.sizes import inserted
from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.operators.unary import every_pattern
from tensord_drivers.runtimes.native.operators.unquantized.elementwise import FLOAT, INDICES, map_integers
from tensord_drivers.runtimes.native.steps.builder import Builder, loops
from tensord_drivers.runtimes.native.steps.records import PairLookupStep
from tensord_drivers.runtimes.native.steps.unquantized import GatherStep, SelectStep, TopKStep
from tensord_drivers.runtimes.native.steps.values import Value
from tensord_native.packing import Array

_COMPARISONS: dict[str, np.ufunc] = {
    "EQUAL": np.equal, "NOT_EQUAL": np.not_equal, "LESS": np.less, "LESS_EQUAL": np.less_equal,
    "GREATER": np.greater, "GREATER_EQUAL": np.greater_equal,
}  # fmt: skip


def take(
    builder: Builder, x: Value, indices: Value, axes: range, *, batch_dims: int = 0, wraps: bool = False
) -> Value:
    """[the axes of x before `axes`, row of indices, the axes after]. A row has an index for each of `axes`."""
    before, after, batches = x.shape[: axes.start], x.shape[axes.stop :], math.prod(x.shape[:batch_dims])
    count = indices.size // len(axes) // batches
    y = x.like((*before, count, *after))
    builder.emit(
        GatherStep(
            tasks=builder.threads_for(4 * math.prod(before) * count + y.size // 8),
            input=x,
            indices=indices,
            output=y,
            blocks=math.prod(before),
            blocks_per_batch=math.prod(before) // batches,
            count=count,
            axes=len(axes),
            sizes=x.shape[axes.start : axes.stop],
            slice_bytes=math.prod(after) * x.itemsize,
            index_type=indices.dtype,
            wraps=wraps,
        )
    )
    return y


def gather(node: Node, operator: ops.Gather) -> None:
    x, indices = node.input(0), node.input(1, INDICES)
    axis, batch_dims = operator.axis % len(x.shape), operator.batch_dims
    batch_dims += len(indices.shape) if batch_dims < 0 else 0
    node.alias(
        take(node.builder, x, indices, range(axis, axis + 1), batch_dims=batch_dims, wraps=operator.wraps)
    )


def gather_nd(node: Node, operator: ops.GatherNd) -> None:
    indices = node.input(1, INDICES)
    node.alias(take(node.builder, node.input(0), indices, range(indices.shape[-1]), wraps=operator.wraps))


def top_k(node: Node, operator: ops.TopK) -> None:
    x = node.input(0, (*FLOAT, *QUANTIZED, "int32"))
    values, indices = x.like(node.shapes[0]), node.result(("int16", *INDICES), 1)
    size, k = x.shape[-1], values.shape[-1]
    require(size - 1 <= np.iinfo(indices.dtype).max, f"{indices.dtype} cannot index {size:,} values")
    node.builder.emit(
        TopKStep(
            tasks=min(node.builder.threads_for(2 * x.size), x.size // size),
            scratch_bytes=8 * k,
            input=x,
            values=values,
            indices=indices,
            rows=x.size // size,
            size=size,
            k=k,
            type=x.stored,
            index_type=indices.dtype,
        )
    )
    node.alias(values)


def _selected(builder: Builder, condition: Value, chosen: Value, other: Value) -> Value:
    y = chosen.like(np.broadcast_shapes(condition.shape, chosen.shape, other.shape))

    def whole(x: Value, flipped: bool) -> Value:
        if (x.size, x.flipped) == (y.size, flipped):
            return x
        copy = replace(x.like(y.shape), flipped=flipped)
        builder.copy(x.view().broadcast(y.shape), copy.view())
        return copy

    builder.emit(
        SelectStep(
            tasks=builder.threads_for(y.size),
            condition=whole(condition, False),
            chosen=whole(chosen, y.flipped),
            other=whole(other, y.flipped),
            output=y,
            count=y.size,
            element_bytes=y.itemsize,
        )
    )
    return y


def select(node: Node, operator: ops.Select) -> None:
    condition, chosen = node.input(0, ("bool",)), node.input(1)
    other = node.input(2, (chosen.dtype,))
    alike = chosen.quantization == other.quantization == node.declared_output().quantization
    if chosen.dtype in QUANTIZED and not alike:
        raise UnsupportedOperationError(f"it chooses between {chosen.dtype} tensors of different scales")
    if isinstance(operator, ops.SelectRows) and len(condition.shape) == 1:
        condition = condition.reshaped(condition.size, *[1] * (len(chosen.shape) - 1))
    node.alias(_selected(node.builder, condition, chosen, other))


def one_hot(node: Node, operator: ops.OneHot) -> None:
    builder, indices, on = node.builder, node.input(0, INDICES), node.input(2)
    off, shape = node.input(3, (on.dtype,)), node.shapes[0]
    require(on.size == off.size == 1, "it has several values for on or off")
    axis = operator.axis % len(shape)
    builder.reserve(8 * shape[axis])
    places = np.arange(shape[axis], dtype=indices.dtype).reshape(-1, *[1] * (len(shape) - 1 - axis))
    indices = indices.reshaped(*inserted(indices.shape, axis, 1))
    hot = map_integers(builder, "EQUAL", indices, builder.constant(places), "bool")
    node.alias(_selected(builder, hot, on.reshaped(), off.reshaped()))


def compare(node: Node, operator: ops.Binary) -> None:
    """Quantized bytes. TFLite compares their reals with 8 fractional bits, and ONNX as floats."""
    builder, a, b, y = node.builder, node.input(0, BYTES), node.input(1, BYTES), node.result(("bool",))

    def reals(x: Value) -> Array:
        steps = every_pattern(x) - x.zero_point
        even = operator.rounding == "nearest_even"
        return steps.astype(np.float32) * x.scale if even else scale_twice(steps << 8, x.scale)

    builder.emit(
        PairLookupStep(
            tasks=builder.threads_for(y.size),
            first=a,
            second=b,
            output=y,
            table=builder.table(
                (a.stored, b.stored), lambda: _COMPARISONS[operator.function].outer(reals(a), reals(b))
            ),
            loops=loops(y.view(), a.view().broadcast(y.shape), b.view().broadcast(y.shape)),
        )
    )
