"""Operators with weights. Each comes down to one or more of the layers of steps/convolution/."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import BYTES, QUANTIZED, RANGES
from tensord_drivers.model.refusals import UnsupportedOperationError, require
from tensord_drivers.runtimes.native.node import Node, slide
from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.convolution.banding import Filter
from tensord_drivers.runtimes.native.steps.convolution.layers import WeightedLayer, convolve
from tensord_drivers.runtimes.native.steps.values import Value
from tensord_drivers.runtimes.native.steps.window import Axis, Window
from tensord_native.packing import Array

_MAX_INT16_BIAS = 1 << 47

Weighted = ops.Convolution | ops.TransposedConvolution | ops.FullyConnected


def _read_weights(node: Node, operator: Weighted, x: Value) -> Array:
    """ONNX lets weights be signed or not whatever the input is. TFLite does not."""
    mixed = operator.rounding == "nearest_even"
    return node.weights(1, BYTES if mixed else ("uint8",) if x.dtype == "uint8" else ("int8",))


def _read_layer(
    node: Node,
    operator: Weighted,
    x: Value,
    weights: Array,
    output: Value,
    *,
    bias_at: int = 2,
    axis: int = 0,
) -> WeightedLayer:
    channels, dense = weights.shape[axis], isinstance(operator, ops.FullyConnected)
    quantization = node.declared(1).quantization
    if quantization is None:
        raise UnsupportedOperationError("its weights are not quantized")
    per_channel, even = len(quantization.scales) > 1, operator.rounding == "nearest_even"
    if per_channel and (quantization.axis != axis or (x.dtype == "uint8" and not even)):
        raise UnsupportedOperationError(
            f"its {weights.dtype} weights are quantized along axis {quantization.axis}"
        )
    asymmetric = even or x.dtype == "uint8" or (dense and x.dtype == "int8" and not per_channel)
    if not asymmetric and any(quantization.zero_points):
        raise UnsupportedOperationError("its int8 weights have a zero point")
    zero_points, (least, most) = set(quantization.zero_points), RANGES[weights.dtype.name]
    require(least <= min(zero_points) <= max(zero_points) <= most, "a zero point does not fit its weights")
    if len(zero_points) > 1:
        centres = np.array(quantization.zero_points, np.int16).reshape(-1, *[1] * (weights.ndim - 1 - axis))
        weights, zero_points = weights - centres, {0}

    bias = np.zeros(channels, np.int64)
    narrow_sums = x.dtype != "int16" or operator.narrow_sums
    if node.has(bias_at):
        given = node.weights(bias_at, ("int32", "int64") if x.dtype == "int16" else ("int32",))
        require(given.size == channels, f"it has {given.size} biases for {channels} channels")
        bias, narrow_sums = given.ravel().astype(np.int64), given.dtype == np.int32
        if bias.min() <= -_MAX_INT16_BIAS or bias.max() >= _MAX_INT16_BIAS:
            raise UnsupportedOperationError("a bias has more than 48 bits")

    # ONNX Runtime works out the factors in single precision, and LiteRT in double.
    scales = np.broadcast_to(np.array(quantization.scales, np.float32), channels)
    factors = (
        scales * x.scale / output.scale
        if even
        else scales.astype(float) * float(x.scale) / float(output.scale)
    )
    return WeightedLayer(
        filter=Filter(weights=weights, zero_point=min(zero_points)),
        bias=bias,
        factors=factors.astype(float),
        rounding="round_even"
        if even
        else "round_real"
        if dense
        else "round_twice"
        if narrow_sums
        else "round_wide",
        limits=output.scaling.limits(operator),
    )


def convolution(node: Node, operator: ops.Convolution) -> None:
    builder, x = node.builder, node.input(0, QUANTIZED)
    weights = _read_weights(node, operator, x)
    groups = x.shape[3] // weights.shape[3]
    window, output = slide(operator, x.shape, weights.shape[1:3]), node.result((x.dtype,))
    layer = _read_layer(node, operator, x, weights, output)
    if groups == 1:
        convolve(builder, x, window, layer, output)
    elif weights.shape[3] == 1:
        _apply_per_channel(builder, x, window, layer, output)
    else:
        inputs, outputs = weights.shape[3], len(weights) // groups
        for group in range(groups):
            source = builder.gather(x.view().select(3, range(group * inputs, (group + 1) * inputs)))
            part = output.like(window.output_shape(outputs))
            own = slice(group * outputs, (group + 1) * outputs)
            convolve(builder, source, window._replace(channels=inputs), layer.channels(own), part)
            builder.copy(part.view(), output.view().select(3, range(own.start, own.stop)))


def _apply_per_channel(
    builder: Builder, x: Value, window: Window, layer: WeightedLayer, output: Value
) -> None:
    """For weights [output channel, y, x, 1], where each input channel feeds consecutive outputs."""
    channels = output.shape[3]
    if channels > window.channels:
        repeated = x.reshaped(x.size, 1).view().broadcast((x.size, channels // window.channels))
        x = builder.gather(repeated).reshaped(*x.shape[:3], channels)
    part_filter = replace(
        layer.filter, weights=layer.filter.weights[..., 0].transpose(1, 2, 0), depthwise=True
    )
    convolve(builder, x, window._replace(channels=channels), replace(layer, filter=part_filter), output)


def depthwise(node: Node, operator: ops.DepthwiseConvolution) -> None:
    x = node.input(0, QUANTIZED)
    weights = _read_weights(node, operator, x)
    window, output = slide(operator, x.shape, weights.shape[1:3]), node.result((x.dtype,))
    layer = _read_layer(node, operator, x, weights, output, axis=3)
    layer = replace(layer, filter=replace(layer.filter, weights=layer.filter.weights.transpose(3, 1, 2, 0)))
    # Many filters over a single channel are an ordinary convolution.
    apply = convolve if x.shape[3] == 1 and output.shape[3] > 1 else _apply_per_channel
    apply(node.builder, x, window, layer, output)


def fully_connected(node: Node, operator: ops.FullyConnected) -> None:
    x = node.input(0, QUANTIZED)
    weights = _read_weights(node, operator, x)
    channels, depth = weights.shape
    rows, output = x.size // depth, node.result((x.dtype,))
    layer = _read_layer(node, operator, x, weights.reshape(channels, 1, 1, depth), output)
    convolve(node.builder, x, Window(1, Axis(rows, rows), Axis(1, 1), depth), layer, output)


def _phase(forward: Axis, phase: int) -> tuple[range, range, Axis]:
    """The outputs of a transposed convolution that one phase of its kernel reaches, the taps of that phase,
    and the ordinary convolution that they make."""
    first = (phase - forward.before) % forward.stride
    outputs = range(first, forward.size, forward.stride)
    taps = range(phase, forward.kernel, forward.stride)[::-1]
    count = max(len(taps), 1)
    before = count - 1 - (first + forward.before - phase) // forward.stride
    return outputs, taps, Axis(forward.output, len(outputs), count, before=before)


def phases(forward: Window) -> Iterator[tuple[tuple[range, range, Axis], ...]]:
    """Each pair of a phase down the image and one across it that reaches any output."""
    every = ([_phase(axis, phase) for phase in range(axis.stride)] for axis in (forward.y, forward.x))
    return itertools.product(*([phase for phase in axis if phase[0]] for axis in every))


def transposed(node: Node, operator: ops.TransposedConvolution) -> None:
    builder, x = node.builder, node.input(2, QUANTIZED)
    weights, output, shape = _read_weights(node, operator, x), node.result((x.dtype,)), node.shapes[0]
    forward = slide(operator, shape, weights.shape[1:3])
    layer = _read_layer(node, operator, x, weights, output, bias_at=3)
    for (rows, row_taps, down), (columns, column_taps, across) in phases(forward):
        part_filter = replace(layer.filter, part=(row_taps, column_taps))
        if row_taps and column_taps:
            part_filter = replace(part_filter, weights=part_filter.weights[:, row_taps][:, :, column_taps])
        else:
            zeros = np.zeros((len(weights), down.kernel, across.kernel, x.shape[3]), np.int8)
            part_filter = replace(part_filter, weights=zeros, zero_point=0)
        window = Window(shape[0], down, across, x.shape[3])
        part = output.like(window.output_shape(shape[3]))
        convolve(builder, x, window, replace(layer, filter=part_filter), part)
        builder.copy(part.view(), output.view().select(1, rows).select(2, columns))
