"""Convolutions and matrix products."""

import math
from typing import NamedTuple

import numpy as np

from tensord_drivers.formats import layout
from tensord_drivers.formats.builder import (
    FLOAT,
    Encoding,
    GraphBuilder,
    Operand,
    constant,
    fixed_shape,
    integers,
    quantized,
)
from tensord_drivers.formats.graph.call import GraphOperation, GraphRecipe
from tensord_drivers.formats.graph.encodings import (
    EIGHT_BITS,
    convert,
    dequantize,
    has_kernels,
    scale_of,
    to_float,
    with_sign_of,
)
from tensord_drivers.formats.graph.recipes.elementwise import activate
from tensord_drivers.formats.graph.recipes.spatial import padded_for_windows
from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import MalformedError
from tensord_drivers.model.sizes import UNKNOWN, axis_of, differ, exact_div, of_rank

_MAX_MULTIPLIER = 256
"""From accumulator to output. XNNPACK refuses larger ones, at which a step of the sum saturates 8 bits."""


class _KernelOperands(NamedTuple):
    """Operands that one TFLite kernel takes, with the output channels along the weights' first axis."""

    x: Operand
    weights: Operand
    bias: Operand
    result: Encoding


def _layer(
    b: GraphBuilder, x: Operand, weights: Operand, bias: Operand | None, target: Encoding
) -> _KernelOperands:
    channels = fixed_shape(weights, "the weights")[0]
    if bias is not None and bias.shape != (channels,):
        raise MalformedError(f"the bias must have the shape {(channels,)}, not {bias.shape}")
    kernel = _integer_weights(weights, x.encoding, target)
    if kernel is None or (bias is not None and bias.array is None):
        reals = to_float(b, x), to_float(b, weights)
        if bias is None:
            return _KernelOperands(*reals, _zeros(b, channels, FLOAT), FLOAT)
        if bias.encoding.is_real:
            return _KernelOperands(*reals, to_float(b, bias), FLOAT)
        implied = _accumulator(x.encoding, weights.encoding, bias).quantization
        assert implied is not None
        return _KernelOperands(*reals, dequantize(b, bias, implied), FLOAT)
    accumulator = _accumulator(x.encoding, kernel, bias)
    return _KernelOperands(
        convert(b, x, with_sign_of(x.encoding, kernel.dtype)),
        convert(b, weights, kernel),
        _zeros(b, channels, accumulator) if bias is None else _integer_bias(b, bias, accumulator),
        with_sign_of(target, kernel.dtype),
    )


def _integer_weights(weights: Operand, x: Encoding, target: Encoding) -> Encoding | None:
    """The encoding in which an integer kernel takes these weights, if one does.

    TFLite's int8 kernels take only symmetric weights, and its uint8 kernels only one scale.
    """
    q = weights.quantization
    if q is None or weights.array is None or weights.dtype not in EIGHT_BITS or q.axis not in (None, 0):
        return None
    if not (has_kernels(x) and has_kernels(target)) or (x.dtype == "int16") != (target.dtype == "int16"):
        return None
    if scale_of(x) * max(q.scales) >= _MAX_MULTIPLIER * scale_of(target):
        return None
    signed = with_sign_of(weights.encoding, "int8")
    symmetric = signed.quantization is not None and not any(signed.quantization.zero_points)
    if q.axis is None and x.dtype != "int16" and (not symmetric or x.dtype == weights.dtype == "uint8"):
        return with_sign_of(weights.encoding, "uint8")
    return signed if symmetric else None


def _accumulator(x: Encoding, weights: Encoding, bias: Operand | None) -> Encoding:
    """The encoding of the sums of products, which an int32 bias without quantization shares."""
    q = weights.quantization
    plain_other = bias is not None and not bias.encoding.is_real and bias.dtype not in ("int32", "int64")
    if (
        q is None
        or q.axis not in (None, 0)
        or x.quantization is None
        or x.quantization.axis is not None
        or plain_other
    ):
        raise MalformedError(
            "a bias without quantization must be a float, or int32 with an input that has one scale "
            "and weights that have one, or one for each output channel"
        )
    scales = tuple(scale_of(x) * scale for scale in q.scales)
    return quantized("int64" if x.dtype == "int16" else "int32", scales, (0,) * len(scales), q.axis)


def _integer_bias(b: GraphBuilder, bias: Operand, accumulator: Encoding) -> Operand:
    given, wanted, array = bias.quantization, accumulator.quantization, bias.array
    assert wanted is not None and array is not None
    if given is None:
        matches = not bias.encoding.is_real
    else:
        matches = not any(given.zero_points) and np.allclose(given.scales, wanted.scales, rtol=1e-6, atol=0)
    if matches:
        return b.derive((bias, "bias", accumulator), array.size, lambda: constant(array, accumulator))
    return convert(b, bias, accumulator)


def _zeros(b: GraphBuilder, count: int, encoding: Encoding) -> Operand:
    return b.derive(("zeros", count, encoding), count, lambda: constant(np.zeros(count), encoding))


def _image_layer(b: GraphBuilder, call: GraphOperation, target: Encoding) -> _KernelOperands:
    x, weights, *bias = call.inputs
    of_rank(x.shape, 4)
    of_rank(weights.shape, 4, "the weights")
    return _layer(b, x, weights, bias[0] if bias else None, target)


def _check_groups(layer: _KernelOperands, groups: int) -> None:
    outputs, _, _, depth = layer.weights.shape
    exact_div(outputs, groups, "the number of output channels")
    if differ(layer.x.shape[3], depth * groups):
        raise MalformedError(
            f"the input has {layer.x.shape[3]} channels, but weights of the shape {layer.weights.shape} "
            f"in {groups} group(s) take {depth * groups}; "
            f"tensors are NHWC, and weights [out, height, width, in]"
        )


def _convolve(b: GraphBuilder, call: GraphOperation, layer: _KernelOperands, groups: int) -> Operand:
    _check_groups(layer, groups)
    strides, dilation = call["strides"], call["dilation"]
    reach = tuple(
        (taps - 1) * step + 1 for taps, step in zip(layer.weights.shape[1:3], dilation, strict=True)
    )
    x, padding = padded_for_windows(b, layer.x, call, reach, strides)
    kind, weights = ops.Convolution, layer.weights
    if groups > 1 and weights.shape[3] == 1:
        kind, weights = ops.DepthwiseConvolution, layout.transpose(b, weights, (3, 1, 2, 0))
    operator = kind(stride=strides, dilation=dilation, padding=padding, bounds=call.bounds)
    return b.emit(operator, x, weights, layer.bias, to=layer.result)


def _conv(b: GraphBuilder, call: GraphOperation) -> Operand:
    return _convolve(b, call, _image_layer(b, call, call.target), call["group"])


def _depthwise_conv(b: GraphBuilder, call: GraphOperation) -> Operand:
    layer = _image_layer(b, call, call.target)
    channels = layer.x.shape[3]
    if layer.weights.shape[3] != 1:
        raise MalformedError(f"the weights must be [out, height, width, 1], not {layer.weights.shape}")
    return _convolve(b, call, layer, layer.weights.shape[0] if channels is UNKNOWN else channels)


def _conv_transpose(b: GraphBuilder, call: GraphOperation) -> Operand:
    """TFLite's operator has no groups, dilation or explicit padding, so those are built around it."""
    groups, strides, extra = call["group"], call["strides"], call["output_paddings"]
    same = call["pad_mode"] == "same"
    if any(amount >= (1 if same else stride) for amount, stride in zip(extra, strides, strict=True)):
        raise MalformedError("output_paddings must be less than the strides, and 0 with pad_mode 'same'")
    plain = groups == 1 and call["dilation"] == (1, 1)
    layer = _image_layer(b, call, call.target if plain else FLOAT)
    _check_groups(layer, groups)
    weights = layout.spread(
        b, layout.spread(b, layer.weights, 1, call["dilation"][0]), 2, call["dilation"][1]
    )
    margins = [0 if same else weights.shape[1 + i] - strides[i] + extra[i] for i in (0, 1)]
    spatial = [layout.size_of(b, layer.x, [1 + i], times=strides[i], plus=margins[i]) for i in (0, 1)]
    shape = layout.vector(b, [layout.size_of(b, layer.x, [0]), *spatial, weights.shape[0] // groups])
    operator = ops.TransposedConvolution(stride=strides, padding="same" if same else ops.UNPADDED)
    parts = [
        layout.split(b, weights, 0, groups),
        layout.split(b, layer.x, 3, groups),
        layout.split(b, layer.bias, 0, groups),
    ]
    results = [b.emit(operator, shape, *part, to=layer.result) for part in zip(*parts, strict=True)]
    result = b.emit(ops.Concatenate(axis=3), *results) if groups > 1 else results[0]
    result = activate(b, result, call.bounds)
    top, bottom, left, right = call["pad"] or (0, 0, 0, 0)
    if not top + bottom + left + right:
        return result
    starts, stops = integers([0, top, left, 0]), integers([0, -bottom, -right, 0])
    to_the_end = 0b1001 | (bottom == 0) << 1 | (right == 0) << 2
    return b.emit(ops.StridedSlice(end_mask=to_the_end), result, starts, stops, integers([1] * 4))


def _dense(b: GraphBuilder, layer: _KernelOperands, bounds: ops.Bounds) -> Operand:
    if layer.x.rank == 1:  # Not every runtime keeps a vector a vector.
        row = _dense(b, layer._replace(x=layout.with_new_axes(b, layer.x, [0])), bounds)
        return layout.regroup(b, row, [[1]])
    operator = ops.FullyConnected(keep_dims=layer.x.rank != 2, bounds=bounds)
    return b.emit(operator, layer.x, layer.weights, layer.bias, to=layer.result)


def _full_connection(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, weights, *bias = call.inputs
    _, depth = of_rank(weights.shape, 2, "the weights")
    if call["has_bias"] and not bias:
        raise MalformedError("has_bias is set, but there is no third input")
    if call["use_axis"] is False and call["axis"]:
        raise MalformedError("axis is given, but use_axis is False")
    layer = _layer(b, x, weights, bias[0] if bias and call["has_bias"] is not False else None, call.target)
    if call["use_axis"] or (call["use_axis"] is None and call["axis"] is not None):
        axis = axis_of(call["axis"] or 0, x.rank)
        rows = layout.regroup(b, layer.x, [*([i] for i in range(axis)), range(axis, x.rank)])
    else:
        count = exact_div(math.prod(x.shape), depth, "the number of input elements")
        rows = layout.reshape(b, layer.x, (count, depth))
    return _dense(b, layer._replace(x=rows), call.bounds)


def _matmul(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, y = call.inputs
    if min(x.rank, y.rank) < 2:
        raise MalformedError("each input must have at least 2 dimensions")
    if y.array is not None and y.rank == 2 and not call["transpose_a"]:
        weights = y if call["transpose_b"] else layout.transpose(b, y, (1, 0))
        if differ(x.shape[-1], weights.shape[1]):
            raise MalformedError(f"the inner sizes {x.shape[-1]} and {weights.shape[1]} must be equal")
        return _dense(b, _layer(b, x, weights, None, call.target), call.bounds)
    if all(has_kernels(encoding, ("int8",)) for encoding in (x.encoding, y.encoding, call.target)):
        result = call.target
    else:
        x, y, result = to_float(b, x), to_float(b, y), FLOAT
    product = b.emit(ops.MatMul(call["transpose_a"], call["transpose_b"]), x, y, to=result)
    return activate(b, product, call.bounds)


RECIPES: dict[str, GraphRecipe] = {
    "CONV2D": _conv,
    "CONV2D_TRANSPOSE": _conv_transpose,
    "DEPTHWISE_CONV2D_NATIVE": _depthwise_conv,
    "FULL_CONNECTION": _full_connection,
    "MATMUL": _matmul,
}
