"""For each operator, a function that adds a random use of it to a Case.

Sizes lie below, at and above every kernel's vector width.
"""

import numpy as np

from tensord_drivers.model.description import ABSENT
from tensord_shm.specs import QuantParams
from tests.support.engine.blocks import (
    convolution_of_each_channel,
    enlarging_block,
    letterbox_block,
    split_block,
    tiled_convolution,
)
from tests.support.engine.case import BYTES, QUANTIZED, WIDTHS, Case
from tests.support.engine.head_makers import HEAD_MAKERS


def _convolution(case, op, channels, weights, axis, **attributes):
    dtype = case.pick(*QUANTIZED, *BYTES, "float32")
    kernel = case.pick((1, 1), (3, 3), (3, 3), (case.between(1, 5), case.between(1, 5)))
    dilation = case.pick((1, 1), (1, 1), (2, 2), (case.between(1, 3), case.between(1, 3)))
    window, size = case.window(kernel, dilation)
    x = case.input(dtype, (case.pick(1, 1, 2), *size, channels))
    if case.pick(True, False, False):
        margins = [[0, 0], *([case.between(0, 3), case.between(0, 3)] for _ in "yx"), [0, 0]]
        x = case.apply("PAD", [x, case.constant(margins)], final=False)
    w, bias, output = case.layer(x, (weights[0], *kernel, weights[1]), axis, biased=True)
    attributes |= {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]}
    case.apply(op, [x, w, bias], dtype, output, **window, **attributes, **case.activation())


def convolution(case):
    channels = case.pick(*WIDTHS[:-3])
    _convolution(case, "CONV_2D", channels, (case.pick(*WIDTHS), channels), 0)


def grouped_convolution(case):
    groups, inputs, outputs = case.between(2, 4), case.pick(1, 2, 8, 17), case.pick(1, 3, 16)
    _convolution(case, "CONV_2D", groups * inputs, (groups * outputs, inputs), 0)


def depthwise_convolution(case):
    channels, multiplier = case.pick(*WIDTHS), case.pick(1, 1, 1, 2, 3)
    _convolution(
        case, "DEPTHWISE_CONV_2D", channels, (1, channels * multiplier), 3, depth_multiplier=multiplier
    )


def transposed_convolution(case):
    dtype, kernel = case.pick(*QUANTIZED, "float32"), (case.between(1, 4), case.between(1, 4))
    window, size = case.window(kernel)
    reach = (1, 1) if window["padding"] == "SAME" else kernel
    strides = window["stride_h"], window["stride_w"]
    small = [(n - k) // stride + 1 for n, k, stride in zip(size, reach, strides, strict=True)]
    batch, inputs, outputs = case.between(1, 2), case.pick(*WIDTHS[:12]), case.pick(*WIDTHS[:12])
    x = case.input(dtype, (batch, *small, inputs))
    w, bias, output = case.layer(x, (outputs, *kernel, inputs))
    operands = [case.constant([batch, *size, outputs]), w, x, *([] if bias == ABSENT else [bias])]
    case.apply("TRANSPOSE_CONV", operands, dtype, output, **window, **case.activation())


def fully_connected(case):
    dtype, shape = case.pick(*QUANTIZED, "float32"), case.shape()
    x = case.input(dtype, shape)
    w, bias, output = case.layer(x, (case.pick(*WIDTHS), shape[-1]))
    keep = case.pick(True, False)
    case.apply("FULLY_CONNECTED", [x, w, bias], dtype, output, keep_num_dims=keep, **case.activation())


def _arithmetic(op, near):
    def make(case):
        dtype, shapes = case.pick(*QUANTIZED, *BYTES), case.pair()
        a = case.input(dtype, shapes[0])
        b = case.input(dtype, shapes[1])
        if case.pick(True, False, False):
            b = case.constant(case.elements(dtype, shapes[1]), case.quantization(dtype))
        general = {} if op == "MUL" else {"pot_scale_int16": False}
        case.apply(op, [a, b], dtype, case.quantization(dtype, near), **general, **case.activation())

    return make


def activation_chain(case):
    """Functions of one tensor, as converters spell out swish and its kin."""
    dtype = case.pick(*BYTES)
    x = case.input(dtype, case.shape())
    three = case.constant(case.elements(dtype, case.pick((), (1,))), case.quantization(dtype, 0.01))
    gate = case.apply(
        case.pick("ADD", "SUB"),
        case.pick([x, three], [three, x]),
        dtype,
        case.quantization(dtype),
        final=False,
    )
    gate = case.apply("LOGISTIC", [gate], dtype, _unit_range(dtype), final=case.pick(True, False))
    y = case.apply("MUL", [x, gate], dtype, case.quantization(dtype), final=False, **case.activation())
    case.apply("LEAKY_RELU", [y], dtype, case.quantization(dtype), alpha=0.1)


def inverted_residual(case):
    dtype, channels, stride = case.pick(*BYTES), case.pick(*WIDTHS), case.pick(1, 2, 2, 3)
    x = case.input(dtype, (case.between(1, 2), case.between(3, 30), case.between(3, 12), case.pick(3, 8, 16)))
    w, bias, output = case.layer(x, (channels, 1, 1, case.graph.tensors[x].shape[3]), biased=True)
    x = case.apply(
        "CONV_2D", [x, w, bias], dtype, output, final=False, padding="SAME", stride_h=1, stride_w=1
    )
    if case.pick(True, False):
        x = case.apply("PAD", [x, case.constant([[0, 0], [case.pick(1, 9), 1], [1, 1], [0, 0]])], final=False)
    w, bias, output = case.layer(x, (1, 3, 3, channels), 3, biased=True)
    window = {"padding": case.pick("SAME", "VALID"), "stride_h": stride, "stride_w": stride}
    case.apply("DEPTHWISE_CONV_2D", [x, w, bias], dtype, output, depth_multiplier=1, **window)


def prelu(case):
    dtype, shape = case.pick(*BYTES), case.shape()
    x = case.input(dtype, shape)
    slopes = case.constant(case.elements(dtype, case.broadcast(shape)), case.quantization(dtype, 0.005))
    case.apply("PRELU", [x, slopes], dtype, case.quantization(dtype))


def _unary(op, dtypes, output=None):
    def make(case):
        dtype = case.pick(*dtypes)
        quantization = output(dtype) if output else case.quantization(dtype)
        slope = {"alpha": case.pick(0.01, 0.2, 0.5, 0.0, 1.5, -0.3)} if op == "LEAKY_RELU" else {}
        case.apply(op, [case.input(dtype, (8, case.pick(*WIDTHS)))], dtype, quantization, **slope)

    return make


def _unit_range(dtype):
    return QuantParams((1 / 256,), (np.iinfo(dtype).min,), signed=dtype == "int8")


def _symmetric_range(dtype):
    return QuantParams((1 / 128,), (np.iinfo(dtype).min + 128,), signed=dtype == "int8")


def quantize(case):
    source, target = case.pick(
        *((a, b) for a in BYTES for b in BYTES),
        *(("float32", b) for b in QUANTIZED),
        ("int16", "int8"),
        ("int16", "int16"),
    )
    x = case.input(source, case.shape())
    output = case.quantization(target)
    if source in BYTES and case.pick(True, False):
        given = case.graph.tensors[x].quantization
        shift = np.iinfo(target).min - np.iinfo(source).min
        output = QuantParams(given.scales, (given.zero_points[0] + shift,), signed=target == "int8")
    case.apply("QUANTIZE", [x], target, output)


def dequantize(case):
    case.apply("DEQUANTIZE", [case.input(case.pick(*QUANTIZED), case.shape())], "float32")


def _pool(op):
    def make(case):
        kernel = case.between(1, 5), case.between(1, 5)
        window, size = case.window(kernel)
        x = case.input(case.pick(*QUANTIZED, "float32"), (case.between(1, 2), *size, case.pick(*WIDTHS)))
        case.apply(op, [x], filter_height=kernel[0], filter_width=kernel[1], **window, **case.activation())

    return make


def mean_or_sum(case):
    dtype, shape = (
        case.pick(*QUANTIZED),
        case.pick(case.shape(), (2, case.pick(9, 128, 300), case.pick(*WIDTHS))),
    )
    axes = [case.between(-len(shape), len(shape) - 1) for _ in range(case.between(1, 3))]
    x = case.input(dtype, shape)
    output = case.pick(case.graph.tensors[x].quantization, case.quantization(dtype))
    case.apply(
        case.pick("MEAN", "SUM"), [x, case.constant(axes)], dtype, output, keep_dims=case.pick(True, False)
    )


def arg_extreme(case):
    shape, dtype = case.shape(), case.pick("int32", "int64")
    operands = [
        case.input(case.pick(*BYTES, "float32", "int32"), shape),
        case.constant([case.between(-1, len(shape) - 1)]),
    ]
    case.apply(case.pick("ARG_MAX", "ARG_MIN"), operands, dtype, output_type=dtype.upper())


def softmax(case):
    source, target = case.pick(*((dtype, dtype) for dtype in QUANTIZED))
    output = QuantParams((1 / 32768,), (0,), 16) if target == "int16" else _unit_range(target)
    x = case.input(source, case.shape(), case.quantization(source, case.pick(0.005, 0.05, 0.5)))
    case.apply("SOFTMAX", [x], target, output, beta=case.pick(1.0, 1.0, 0.3, 2.0))


def _resize(op):
    def make(case):
        dtype = case.pick(*QUANTIZED, "float32")
        case.tolerance = 1e-4 if (op, dtype) == ("RESIZE_BILINEAR", "float32") else 0
        x = case.input(dtype, (case.between(1, 2), case.between(1, 9), *case.shape(2)))
        mode = case.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
        case.apply(op, [x, case.constant([case.between(1, 20), case.between(1, 20)])], **mode)

    return make


def _any_input(case, shape):
    return case.input(case.pick(*QUANTIZED, *BYTES, "float32", "int64"), shape)


def concatenation(case):
    dtype, shape = case.pick(*QUANTIZED, "float32"), case.shape()
    axis, shared = case.between(0, len(shape) - 1), case.quantization(dtype)
    parts = [
        case.input(
            dtype,
            (*shape[:axis], case.pick(1, 3, 16), *shape[axis + 1 :]),
            case.pick(shared, None) if dtype == "uint8" else shared,
        )
        for _ in range(case.between(1, 4))
    ]
    case.apply("CONCATENATION", parts, dtype, shared, axis=case.pick(axis, axis - len(shape)))


def split(case):
    shape = case.shape()
    axis, count = case.between(0, len(shape) - 1), case.between(1, 3)
    sizes = (
        [shape[axis]] * count
        if (even := case.pick(True, False))
        else [case.between(1, 9) for _ in range(count)]
    )
    x = _any_input(case, (*shape[:axis], sum(sizes), *shape[axis + 1 :]))
    like = case.graph.tensors[x].dtype, case.graph.tensors[x].quantization
    sizes[0] = case.pick(sizes[0], -1)
    operands = [case.constant(axis), x] if even else [x, case.constant(sizes), case.constant(axis)]
    case.apply("SPLIT" if even else "SPLIT_V", operands, *like, count=count, num_splits=count)


def pad(case):
    shape = case.shape()
    operands = [
        _any_input(case, shape),
        case.constant([[case.between(0, 2), case.between(0, 2)] for _ in shape]),
    ]
    tensor = case.graph.tensors[operands[0]]
    if case.pick(True, False):
        operands.append(case.constant(case.elements(tensor.dtype, (1,)), tensor.quantization))
    case.apply("PADV2" if operands[2:] else "PAD", operands)


def transpose(case):
    shape = case.pick(case.shape(case.between(1, 5)), (2, case.pick(*WIDTHS[8:]), case.pick(*WIDTHS[8:])))
    x = _any_input(case, shape)
    for final in case.pick([True], [False, True]):
        x = case.apply(
            "TRANSPOSE", [x, case.constant(case.rng.permutation(len(shape)).tolist())], final=final
        )


def strided_slice(case):
    shape, slices = case.shape(), []
    masks = dict.fromkeys(("begin_mask", "end_mask", "shrink_axis_mask"), 0)
    for axis, size in enumerate(shape):
        step = case.pick(1, 1, 2, 3, -1, -2)
        low, high = sorted(case.between(0, size - 1) for _ in range(2))
        start, stop = (low, high + case.pick(1, 1, 99)) if step > 0 else (high, low - 1 - size)
        slices.append((case.pick(start, start - size), stop, step))
        name = case.pick(None, None, "begin_mask", "end_mask", "shrink_axis_mask" if step > 0 else None)
        if name:
            masks[name] |= 1 << axis
    bounds = [case.constant(list(column)) for column in zip(*slices, strict=True)]
    case.apply("STRIDED_SLICE", [_any_input(case, shape), *bounds], **masks)


def plain_slice(case):
    shape = case.shape()
    starts = [case.between(0, size - 1) for size in shape]
    sizes = [case.pick(-1, case.between(1, size - start)) for size, start in zip(shape, starts, strict=True)]
    y = case.apply("SLICE", [_any_input(case, shape), case.constant(starts), case.constant(sizes)])
    # LiteRT believes this operator's declared shape.
    case.graph.tensors[y].shape = tuple(
        whole - start if size == -1 else size for whole, start, size in zip(shape, starts, sizes, strict=True)
    )


def reshaping(case):
    """Flattens as converters do for a dynamic batch: by a shape that the model computes."""
    shape = case.shape(3)
    x = case.apply("EXPAND_DIMS", [_any_input(case, shape), case.constant(case.between(1, 3))], final=False)
    sizes = case.apply("SHAPE", [x], "int32", final=False, out_type="INT32")
    bounds = [case.constant([bound]) for bound in (0, 1, 1)]
    batch = case.apply("STRIDED_SLICE", [sizes, *bounds], final=False, shrink_axis_mask=1)
    wanted = case.apply("PACK", [batch, case.constant(1), case.constant(-1)], final=False, values_count=3)
    case.graph.tensors[wanted].shape = (3,)
    x = case.apply("RESHAPE", [x, wanted], final=False)
    case.apply("SQUEEZE", [x], squeeze_dims=case.pick((1,), (-2,), ()))


def detection(case):
    boxes, classes, per_class = case.between(20, 200), case.between(1, 9), case.pick(True, False)
    dtype = case.pick("uint8", "float32")

    def tensor(codes, scale, zero_point):
        if dtype == "uint8":
            return codes.astype(dtype), QuantParams((scale,), (zero_point,), signed=False)
        return ((codes - zero_point) * scale).astype(dtype), None

    operands = []
    for shape, scale, zero_point in ((4, 0.02, 128), (classes + case.between(0, 1), 1 / 256, 0)):
        array, quantization = tensor(case.rng.integers(0, 256, (1, boxes, shape)), scale, zero_point)
        operands.append(case.input(dtype, array.shape, quantization))
        case.inputs[-1] = array
    operands.append(case.constant(*tensor(case.rng.integers(1, 256, (boxes, 4)), 1 / 256, 0)))
    # Few enough that the reference fills its outputs, whose other elements it leaves undefined.
    case.apply(
        "CUSTOM:TFLite_Detection_PostProcess",
        operands,
        "float32",
        count=4,
        max_detections=case.between(1, 30 if per_class else 4),
        max_classes_per_detection=1,
        detections_per_class=case.between(1, 5),
        use_regular_nms=per_class,
        nms_score_threshold=case.pick(0.0, 0.25, 0.9 if per_class else 0.1),
        nms_iou_threshold=case.pick(0.3, 0.6),
        num_classes=classes,
        y_scale=10.0,
        x_scale=10.0,
        h_scale=5.0,
        w_scale=5.0,
    )


MAKERS = {
    "convolution": convolution,
    "grouped_convolution": grouped_convolution,
    "depthwise_convolution": depthwise_convolution,
    "transposed_convolution": transposed_convolution,
    "tiled_convolution": tiled_convolution,
    "split_block": split_block,
    "letterbox_block": letterbox_block,
    "enlarging_block": enlarging_block,
    "split_channels": convolution_of_each_channel,
    "fully_connected": fully_connected,
    "add": _arithmetic("ADD", 0.1),
    "sub": _arithmetic("SUB", 0.1),
    "mul": _arithmetic("MUL", 0.3),
    "activation_chain": activation_chain,
    "inverted_residual": inverted_residual,
    "prelu": prelu,
    "relu": _unary("RELU", QUANTIZED),
    "relu6": _unary("RELU6", QUANTIZED),
    "relu_n1_to_1": _unary("RELU_N1_TO_1", BYTES),
    "relu_0_to_1": _unary("RELU_0_TO_1", BYTES),
    "leaky_relu": _unary("LEAKY_RELU", QUANTIZED),
    "hard_swish": _unary("HARD_SWISH", BYTES),
    "logistic": _unary("LOGISTIC", BYTES, _unit_range),
    "tanh": _unary("TANH", BYTES, _symmetric_range),
    "quantize": quantize,
    "dequantize": dequantize,
    "average_pool": _pool("AVERAGE_POOL_2D"),
    "max_pool": _pool("MAX_POOL_2D"),
    "mean_or_sum": mean_or_sum,
    "arg_extreme": arg_extreme,
    "softmax": softmax,
    "resize_bilinear": _resize("RESIZE_BILINEAR"),
    "resize_nearest": _resize("RESIZE_NEAREST_NEIGHBOR"),
    "concatenation": concatenation,
    "split": split,
    "pad": pad,
    "transpose": transpose,
    "strided_slice": strided_slice,
    "slice": plain_slice,
    "reshaping": reshaping,
    "detection": detection,
    **HEAD_MAKERS,
}


def make_case(name, seed):
    case = Case(seed)
    MAKERS[name](case)
    return case
