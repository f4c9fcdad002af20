"""Operators that fold many floats or integers into one, each in the order in which they lie."""

import math

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import UnsupportedOperationError
from tensord_drivers.runtimes.native.node import Node, check_settings, slide
from tensord_drivers.runtimes.native.operators.unquantized.elementwise import (
    FLOAT,
    INDICES,
    INTEGERS,
    converted,
    map_floats,
    scalar,
)
from tensord_drivers.runtimes.native.steps.builder import Builder, loops
from tensord_drivers.runtimes.native.steps.unquantized import (
    FloatFoldStep,
    FloatSoftmaxStep,
    IntegerFoldStep,
    Taps,
)
from tensord_drivers.runtimes.native.steps.values import Value, View
from tensord_drivers.runtimes.native.steps.window import Axis, Window
from tensord_native import engine

REDUCTIONS = {
    "SUM": ("ADD", FLOAT + INDICES),
    "MEAN": ("ADD", FLOAT),
    "REDUCE_PROD": ("MUL", FLOAT + INDICES),
    "REDUCE_MAX": ("MAXIMUM", FLOAT + INTEGERS),
    "REDUCE_MIN": ("MINIMUM", FLOAT + INTEGERS),
    "REDUCE_ANY": ("MAXIMUM", ("bool",)),
    "REDUCE_ALL": ("MINIMUM", ("bool",)),
}
"""The function that folds each, and the types that it takes."""


def fold(builder: Builder, function: str, starts: View, taps: Taps, weights: Value | None = None) -> Value:
    """A result for each element of `starts`, its first tap. `weights` are [tap, 1] or [tap, last axis]."""
    x = starts.value
    output = Value.allocate(starts.shape, "int32") if function.startswith("ARG") else x.like(starts.shape)
    views = [starts]
    if weights:
        views.append(View(weights, weights.shape[1:], (1,)).broadcast(starts.shape))
    work = output.size * taps.rows * taps.columns
    builder.emit(
        (FloatFoldStep if x.dtype == "float32" else IntegerFoldStep)(
            tasks=builder.threads_for(work // 4),
            input=starts,
            weights=weights,
            output=output,
            loops=loops(output.view(), *views),
            taps=taps,
            function=f"op_{function}",
            type=x.stored,
            weight_step=weights.shape[1] * weights.itemsize if weights else 0,
        )
    )
    return output


def _fold_axes(builder: Builder, function: str, x: Value, axes: list[int]) -> Value:
    if not axes:
        return x
    count = math.prod(x.shape[axis] for axis in axes)
    if axes[-1] - axes[0] < len(axes):
        outer = math.prod(x.shape[: axes[0]])
    else:
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        x, outer = builder.gather(x.view().permuted((*axes, *kept))), 1
    inner = x.size // outer // count
    starts = View(x, (outer, inner), (count * inner, 1))
    return fold(builder, function, starts, Taps(columns=count, column_stride=inner * x.itemsize))


def reduce(node: Node, operator: ops.Reduce) -> None:
    """Also the extremes of quantized tensors, which are those of their integers."""
    function, dtypes = REDUCTIONS[operator.function]
    builder, x = node.builder, node.input(0, dtypes)
    if x.dtype != "float32" and x.quantization != node.declared_output().quantization:
        raise UnsupportedOperationError("its input and its output have different scales")
    y = _fold_axes(builder, function, x, operator.axes(node.operands))
    if operator.function == "MEAN":
        y = map_floats(builder, "DIV", y, scalar(builder, x.size // y.size))
    node.alias(y)


def arg_extreme(node: Node, operator: ops.ArgExtreme) -> None:
    x = node.input(0, FLOAT + INTEGERS)
    found = _fold_axes(node.builder, operator.function, x, operator.axes(node.operands))
    node.alias(converted(node.builder, found, "int64") if node.declared_output().dtype == "int64" else found)


def patches(builder: Builder, x: Value, window: Window, filling: float = 0) -> tuple[View, Taps]:
    """The first pixel of each window over a float image, which is padded if need be, and its taps."""
    down, across = window.y, window.x
    if down.padded or across.padded:
        padded = x.like((window.batch, down.span(down.output), across.span(across.output), window.channels))
        source, target, filler = x.view(), padded.view(), scalar(builder, filling).view()
        for at, axis in ((1, down), (2, across)):
            whole = range(padded.shape[at])
            inside = whole[max(axis.before, 0) : max(axis.before + axis.size, 0)]
            for margin in (whole[: inside.start], whole[inside.stop :]):
                builder.copy(filler.broadcast(target.select(at, margin).shape), target.select(at, margin))
            source = source.select(at, range(inside.start - axis.before, inside.stop - axis.before))
            target = target.select(at, inside)
        builder.copy(source, target)
        x = padded
    view = x.view()
    # A stride that is never taken may lie beyond 32 bits.
    strides = (
        4 * view.strides[at] * axis.dilation * (axis.kernel > 1) for at, axis in ((1, down), (2, across))
    )
    taps = Taps(down.kernel, across.kernel, *strides)
    for at, axis in ((1, down), (2, across)):
        view = view.select(at, range(0, axis.output * axis.stride, axis.stride))
    return view, taps


def _taps_inside(axis: Axis) -> ops.Array:
    """For each window."""
    start = np.arange(axis.output) * axis.stride - axis.before
    first, end = (-((start - edge) // axis.dilation) for edge in (0, axis.size))
    return np.asarray(end.clip(0, axis.kernel) - first.clip(0, axis.kernel))


def pool(node: Node, operator: ops.Pool) -> None:
    builder, x = node.builder, node.input(0, FLOAT)
    check_settings(kernel=max(operator.kernel))
    window = slide(operator, x.shape, operator.kernel)
    if operator.function == "MAX":
        y = fold(builder, "MAXIMUM", *patches(builder, x, window, -math.inf))
        unbounded = operator.bounds == ops.UNBOUNDED
        node.alias(y if unbounded else map_floats(builder, "IDENTITY", y, bounds=operator.bounds))
        return
    sums = fold(builder, "ADD", *patches(builder, x, window))
    builder.reserve(8 * window.y.output * window.x.output)
    counts = np.outer(_taps_inside(window.y), _taps_inside(window.x))[..., None].astype(np.float32)
    divisors = builder.constant(counts if np.ptp(counts) else counts[0, 0])
    node.alias(map_floats(builder, "DIV", sums, divisors, operator.bounds))


def softmax(node: Node, operator: ops.Softmax) -> None:
    x, y = node.input(0, FLOAT), node.result(FLOAT)
    if not operator.beta >= 0:
        raise UnsupportedOperationError(f"its beta is {operator.beta}")
    rows, size = x.size // x.shape[-1], x.shape[-1]
    node.builder.emit(
        FloatSoftmaxStep(
            tasks=min(node.builder.threads_for(2 * x.size), rows),
            scratch_bytes=4 * size * engine.constant("max_float_lanes"),
            input=x,
            output=y,
            rows=rows,
            size=size,
            beta=operator.beta,
        )
    )
