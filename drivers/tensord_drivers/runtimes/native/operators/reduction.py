"""Operators that fold many elements into one."""

import math
from collections.abc import Callable

import numpy as np

from tensord_drivers.model import fixedpoint
from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import QUANTIZED, RANGES
from tensord_drivers.model.fixedpoint import round_away, split_scale
from tensord_drivers.model.refusals import UnsupportedOperationError
from tensord_drivers.runtimes.native.node import Node, check_settings, slide
from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.convolution.banding import Filter, Finish, accumulate
from tensord_drivers.runtimes.native.steps.convolution.layers import WeightedLayer, convolve
from tensord_drivers.runtimes.native.steps.records import (
    ArgExtremeStep,
    OutputRange,
    PoolStep,
    Scale,
    SoftmaxStep,
    SumStep,
)
from tensord_drivers.runtimes.native.steps.rescale import channel_table, rescale
from tensord_drivers.runtimes.native.steps.values import Value
from tensord_drivers.runtimes.native.steps.window import Window
from tensord_native import engine
from tensord_native.packing import Array

_MAX_AVERAGED = 4096


def _check_sum(x: Value, count: int) -> None:
    if count * (1 << 8 * x.itemsize) >= 1 << (32 if x.dtype == "int16" else 30):
        raise UnsupportedOperationError(f"a sum of {count:,} elements may not fit 32 bits")


def pool(node: Node, operator: ops.Pool) -> None:
    builder, x = node.builder, node.input(0, QUANTIZED)
    check_settings(kernel=max(operator.kernel))
    window, output = slide(operator, x.shape, operator.kernel), node.result((x.dtype,))
    average = operator.function == "AVERAGE"
    for axis, margin in zip((window.y, window.x), operator.margins(x.shape, operator.kernel), strict=True):
        if (
            max(margin) >= axis.kernel
            or axis.span(axis.output) > axis.size + axis.kernel
            or axis.dilation > 1
        ):
            raise UnsupportedOperationError("its windows are dilated, or lie mostly in the padding")
    if average and operator.rounding == "nearest_even":
        _average_evenly(builder, operator, x, window, output)
        return
    area = min(window.y.kernel, window.y.size) * min(window.x.kernel, window.x.size)
    if average:
        _check_sum(x, area)
    # A maximum keeps its input's signedness.
    target = output if average or x.flipped == output.flipped else x.like(output.shape)
    lines = (window.x.size + window.x.kernel + window.x.output) * window.channels * x.itemsize + 32
    builder.threads_for(output.size * area // 4)
    builder.emit(
        PoolStep(
            tasks=window.batch * window.y.output,
            scratch_bytes=4 * window.channels if average else lines,
            input=x,
            output=target,
            window=window,
            type=x.stored,
            offset=x.offset,
            average=average,
            range=OutputRange.of(
                target,
                output.scaling.limits(operator) if operator.bounds != ops.UNBOUNDED else RANGES[x.dtype],
                0,
            ),
        )
    )
    if target is not output:
        builder.copy(target.view(), output.view())


def _average_evenly(builder: Builder, operator: ops.Pool, x: Value, window: Window, output: Value) -> None:
    """As a depthwise convolution with ones, which rounds once, straight to the output's scale."""
    if window.y.kernel * window.x.kernel > _MAX_AVERAGED:
        raise UnsupportedOperationError(f"its window has more than {_MAX_AVERAGED:,} pixels")
    ones = np.broadcast_to(np.int8(1), (window.y.kernel, window.x.kernel, window.channels))
    builder.reserve(ones.size + 16 * output.size // window.batch)
    taps, limits = Filter(weights=ones, zero_point=0, depthwise=True), output.scaling.limits(operator)
    starts = ((axis, np.arange(axis.output) * axis.stride - axis.before) for axis in (window.y, window.x))
    covered = np.outer(*((start + axis.kernel).clip(max=axis.size) - start.clip(0) for axis, start in starts))
    factors, bias = float(x.scale) / float(output.scale) / covered, np.zeros(window.channels, np.int64)
    if not (window.y.padded or window.x.padded):
        layer = WeightedLayer(
            filter=taps, bias=bias, factors=bias + factors[0, 0], rounding="round_even", limits=limits
        )
        convolve(builder, x, window, layer, output)
        return
    # Padding does not count, so the factor varies from place to place.
    sums, factors = Value.allocate(output.shape, "int32"), factors.repeat(window.channels)
    accumulate(builder, x, window, taps, Finish.raw(None, bias), sums)
    table = builder.constant(channel_table("round_even", factors, 0 * factors))
    rescale(builder, sums, table, "round_even", output, limits)


def add_up(node: Node, operator: ops.Reduce) -> None:
    """A sum or a mean."""
    builder, x, axes = node.builder, node.input(0, QUANTIZED), operator.axes(node.operands)
    if not axes:
        raise UnsupportedOperationError("its list of axes is empty")
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    output = node.result((x.dtype,))
    count = x.size // output.size
    _check_sum(x, count)
    if axes[-1] - axes[0] < len(axes):
        outer = math.prod(x.shape[: axes[0]])
    else:
        x, outer = builder.gather(x.view().permuted((*axes, *kept))), 1
    sums = Value.allocate(output.shape, "int32")
    builder.emit(
        SumStep(
            tasks=min(builder.threads_for(x.size // 4), outer),
            input=x,
            output=sums,
            outer=outer,
            size=count,
            inner=output.size // outer,
            type=x.stored,
        )
    )
    bias, ratio = np.array([-x.stored_zero * count]), np.array([float(x.scale) / float(output.scale)])
    divisor = count if operator.function == "MEAN" else 1
    if operator.rounding == "nearest_even":
        table = channel_table("round_even", ratio / divisor, bias)
        rescale(builder, sums, builder.constant(table), "round_even", output, RANGES[output.dtype])
        return
    # The reference divides the multiplier by the count, after shifting it left as far as it can.
    table = channel_table("round_twice", ratio, bias)
    extra = min(divisor.bit_length() - 1, 31 + int(table["shift"][0]))
    table["multiplier"] = (int(table["multiplier"][0]) << extra) // divisor
    table["shift"] -= extra
    rescale(builder, sums, builder.constant(table), "round_twice", output, RANGES[output.dtype])


def arg_extreme(node: Node, operator: ops.ArgExtreme) -> None:
    x, (axis,) = node.input(0, QUANTIZED), operator.axes(node.operands)
    output = node.result(("int32", "int64"))
    outer = math.prod(x.shape[:axis])
    node.builder.emit(
        ArgExtremeStep(
            tasks=min(node.builder.threads_for(x.size), outer),
            input=x,
            output=output,
            outer=outer,
            size=x.shape[axis],
            inner=output.size // outer,
            type=x.stored,
            output_bytes=output.itemsize,
            smallest=operator.function == "ARG_MIN",
        )
    )


def _exponentials(step: float) -> Array:
    """e^(-step * distance) in Q0.31 for each distance below the maximum, and 0 from where Q5.26 ends."""
    multiplier, shift = map(int, split_scale(min(step * 2**26, 2**31 - 1), max_shift=31))
    if shift < 1:
        raise UnsupportedOperationError("its input's scale times beta is below 2^-26")
    distances = np.arange(256)
    within = distances <= (31 << 26) >> shift
    exponents = fixedpoint.multiply_high(-(distances * within) << shift, multiplier)
    return np.asarray(fixedpoint.exp_of_negative(exponents) * within, np.int32)


def _interpolation_table(function: Callable[[Array], Array], start: float, stop: float) -> Array:
    """513 samples in Q0.15, each moved by half the error of interpolating the interval after it."""
    points = function(np.linspace(start, stop, 1025)) * 32768
    samples = round_away(points[::2])
    errors = round_away((points[2::2] + samples[:-1]) / 2) - round_away(points[1::2])
    samples[:-1] -= round_away(errors / 2)
    return samples.clip(*RANGES["int16"]).astype(np.int16)


def softmax(node: Node, operator: ops.Softmax) -> None:
    builder, x = node.builder, node.input(0, QUANTIZED)
    size, output = x.shape[-1], node.result((x.dtype, "int16"))
    step = float(x.scale) * operator.beta
    # The arithmetic fixes what the output's integers mean, whatever the file says they do.
    steps = 32768 if x.dtype == "int16" else 1 << 8 * output.itemsize
    if abs(float(output.scale) * steps - 1) > 0.01:
        raise UnsupportedOperationError(f"its output's scale is {output.scale}, not 1/{steps}")
    if x.dtype == "int16":
        limits, input_scale = (0, 32767), Scale(*map(int, split_scale(step / (10 / 65535))))
        exponentials = builder.table("exp", lambda: _interpolation_table(np.exp, -10, 0))
        reciprocals = builder.table("1/x", lambda: _interpolation_table(np.reciprocal, 1, 2))
    else:
        limits, input_scale = RANGES[output.dtype], Scale(0, 0)
        exponentials, reciprocals = builder.table("exp", lambda: _exponentials(step)), None
    builder.emit(
        SoftmaxStep(
            tasks=min(builder.threads_for(8 * x.size), x.size // size),
            scratch_bytes=5 * max(size, engine.constant("softmax_block")),
            input=x,
            output=output,
            rows=x.size // size,
            size=size,
            type=x.stored,
            range=OutputRange.of(output, limits, limits[0]),
            exponentials=exponentials,
            reciprocals=reciprocals,
            input_scale=input_scale,
        )
    )
