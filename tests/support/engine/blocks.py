"""Makers of what the engine runs in its own way: 3x3 convolutions in tiles, and operators that it joins."""

import numpy as np

from tensord_shm.specs import QuantParams
from tests.support.engine.case import BYTES, WIDTHS


def _convolve(case, x, inputs, outputs, side, *, stride=1, depthwise=False, padding="SAME", final=False):
    shape, axis = ((1, side, side, inputs), 3) if depthwise else ((outputs, side, side, inputs), 0)
    w, bias, output = case.layer(x, shape, axis, biased=True)
    attributes = {"padding": padding, "stride_h": stride, "stride_w": stride, **case.activation()}
    op = "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D"
    attributes |= {"depth_multiplier": 1} if depthwise else {}
    return case.apply(op, [x, w, bias], case.graph.tensors[x].dtype, output, final=final, **attributes)


def tiled_convolution(case):
    channels, size = case.pick(*WIDTHS[:-2]), (case.between(3, 22), case.between(3, 30))
    x = case.input(case.pick("int8", *BYTES), (case.pick(1, 1, 2), *size, channels))
    if case.pick(True, False, False):
        margins = [[0, 0], *([case.between(0, 9), case.between(0, 9)] for _ in "yx"), [0, 0]]
        x = case.apply("PAD", [x, case.constant(margins)], final=False)
    stride, padding = case.pick(1, 2), case.pick("SAME", "VALID")
    _convolve(case, x, channels, case.pick(*WIDTHS), 3, stride=stride, padding=padding, final=True)


def split_block(case):
    """As in YOLO: a tensor is split, one part goes through residual layers, and all parts are joined again."""
    dtype, width = case.pick("int8", *BYTES), case.pick(4, 8, 12, 16, 16, 32, 40, 64)
    shape = (case.pick(1, 1, 2), case.between(1, 9), case.between(1, 12))
    common = case.quantization(dtype, 0.1)

    def layer(x, inputs, outputs, side, **options):
        y = _convolve(case, x, inputs, outputs, side, **options)
        return case.apply("LEAKY_RELU", [y], dtype, common, final=False, alpha=0.3)

    def channels(x, start, count):
        corner, size = case.constant([0, 0, 0, start]), case.constant([*shape, count])
        part = case.apply("SLICE", [x, corner, size], final=False)
        case.graph.tensors[part].shape = (*shape, count)  # LiteRT checks this operator's rank.
        return part

    both = layer(case.input(dtype, (*shape, 5)), 5, 2 * width, 1)
    parts = [channels(both, 0, width), channels(both, width, width)]
    for _ in range(case.pick(1, 1, 2, 8)):
        y = layer(parts[-1], width, width, case.pick(1, 3, 3), depthwise=case.pick(True, False, False))
        operands = case.pick([parts[-1], y], [y, parts[-1]])
        parts.append(case.apply(case.pick("ADD", "SUB"), operands, dtype, common, final=False))
    order = case.pick(parts, parts, parts[::-1])
    x = case.apply("CONCATENATION", order, final=case.pick(True, False, False), axis=3)
    count = width * len(parts)
    if case.pick(True, False, False):
        count -= width
        x = channels(x, case.between(0, width), count)
    _convolve(case, x, count, case.pick(8, 24, 96), case.pick(1, 1, 3), stride=case.pick(1, 1, 2), final=True)


def letterbox_block(case):
    """Layers on images with bars, whose rows the engine copies. A bar may have a flaw, and each image has its own."""
    dtype, channels = case.pick("int8", *BYTES), case.pick(4, 8, 16)
    shape = (case.pick(1, 1, 2), case.between(48, 72), case.between(14, 26), channels)
    common = case.quantization(dtype, 0.1)

    def image():
        array = case.elements(dtype, shape)
        top, bottom = (case.between(8, shape[1] // 2 - 2) for _ in range(2))
        array[:, :top], array[:, -bottom:] = array[:, :1], array[:, -1:]
        if case.pick(True, False):
            array[-1, case.between(1, top - 1), -1, -1] ^= 0x40
        return case.given(array, common)

    for side, depthwise in ((1, False), (3, False), (3, True)):
        y = _convolve(case, image(), channels, channels, side, depthwise=depthwise)
        y = case.apply("LEAKY_RELU", [y], dtype, common, final=False, alpha=0.3)
        case.apply("ADD", [y, image()], dtype, common)
    joined = case.apply("CONCATENATION", [image(), image()], final=False, axis=3)
    options = {"stride": case.pick(1, 2), "padding": case.pick("SAME", "VALID")}
    _convolve(case, joined, 2 * channels, case.pick(8, 24), case.pick(1, 3, 3), final=True, **options)


def convolution_of_each_channel(case):
    """How exporters write a depthwise convolution. Now and then the parts are out of order, and stay apart."""
    channels, outputs, side = case.pick(2, 3, 17), case.pick(1, 1, 2), case.pick(1, 3)
    x = case.input("int8", (1, case.between(1, 6), case.between(1, 6), channels))
    source, common = case.graph.tensors[x].quantization, case.quantization("int8", 0.2)
    first = case.apply(
        "SPLIT",
        [case.constant(np.array(3, np.int32)), x],
        "int8",
        source,
        count=channels,
        final=False,
        num_splits=channels,
    )
    attributes = {"padding": "SAME", "stride_h": 1, "stride_w": 1, **case.activation()}
    parts = []
    for part in range(first, first + channels):
        scale = case.scale(0.01)
        weights = case.constant(case.elements("int8", (outputs, side, side, 1)), QuantParams((scale,), (0,)))
        sums = QuantParams((np.float32(source.scales[0]) * np.float32(scale),), (0,), 32)
        bias = case.constant(case.rng.integers(-999, 999, outputs, np.int32), sums)
        parts.append(case.apply("CONV_2D", [part, weights, bias], "int8", common, final=False, **attributes))
    case.apply("CONCATENATION", case.pick(parts, parts, parts, parts[::-1]), axis=3)


def enlarging_block(case):
    """A detector's neck: a small image is enlarged, perhaps rescaled, joined to a large one, and mixed with it."""
    dtype, batch = case.pick("int8", *BYTES), case.pick(1, 1, 2)
    small, channels = (
        (case.between(1, 5), case.between(1, 7)),
        (case.pick(32, 40, 64, 35), case.pick(8, 19, 48)),
    )
    large = [size * case.pick(2, 2, 3) + case.pick(0, 0, 1) for size in small]
    common, rescaled = case.quantization(dtype), case.pick(True, False)
    x = case.input(dtype, (batch, *small, channels[0]), None if rescaled else common)
    x = case.apply(
        "RESIZE_NEAREST_NEIGHBOR",
        [x, case.constant(large)],
        final=False,
        half_pixel_centers=case.pick(True, False),
    )
    if rescaled:
        x = case.apply("LEAKY_RELU", [x], dtype, common, final=False, alpha=0.3)
    parts = [x, case.input(dtype, (batch, *large, channels[1]), common)]
    x = case.apply("CONCATENATION", case.pick(parts, parts, parts, parts[::-1]), final=False, axis=3)
    _convolve(case, x, sum(channels), case.pick(*WIDTHS), 1, final=True)
