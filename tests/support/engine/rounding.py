"""Layers that round as ONNX does, planned straight from their weights, and what numpy makes of them."""

from dataclasses import replace

import numpy as np

from tensord_drivers.model.arithmetic import RANGES
from tensord_drivers.runtimes.native.steps.builder import Builder, Constants
from tensord_drivers.runtimes.native.steps.convolution.banding import Filter
from tensord_drivers.runtimes.native.steps.convolution.layers import WeightedLayer, convolve
from tensord_drivers.runtimes.native.steps.plan import EnginePlan
from tensord_drivers.runtimes.native.steps.values import Value
from tensord_drivers.runtimes.native.steps.window import Axis, Window
from tensord_native import engine
from tests.support.engine.case import BYTES, WIDTHS, Case


def even_layer(seed, instruction_set):
    """A plan, its input and its output. Factors that are powers of two make many ties."""
    case = Case(seed)
    dtype, depthwise = case.pick(*BYTES), seed % 3 == 0
    side, stride, size, inputs = (
        case.pick(1, 3, 3),
        case.pick(1, 2),
        case.between(3, 14),
        case.pick(*WIDTHS[:12]),
    )
    outputs = inputs if depthwise else case.pick(*WIDTHS)
    axis = Axis(size, (size - side) // stride + 1, side, stride)
    window = Window(1, axis, axis, inputs)
    source, target = (
        replace(Value.allocate(shape, dtype), quantization=case.quantization(dtype))
        for shape in ((1, size, size, inputs), window.output_shape(outputs))
    )
    shape = (side, side, inputs) if depthwise else (outputs, side, side, inputs)
    weights, x = case.rng.integers(-3, 4, shape, np.int8), case.elements(dtype, source.shape)
    bias = case.rng.integers(-500, 500, outputs) * case.pick(1, 1, 1, 1 << 20)
    factors = np.array([case.scale(case.pick(0.02, 0.1)) for _ in bias]) * case.pick(1, 1, 1, 30)
    factors /= max(np.abs(bias).max() >> 10, 1)

    builder = Builder(engine.all_instruction_sets()[instruction_set], 1, Constants(limit=1 << 24), 0)
    filter = Filter(weights=weights, zero_point=0, depthwise=depthwise)
    layer = WeightedLayer(
        filter=filter, bias=bias, factors=factors, rounding="round_even", limits=RANGES[dtype]
    )
    convolve(builder, source, window, layer, target)

    centred = x.astype(np.int64) - source.zero_point
    patches = np.lib.stride_tricks.sliding_window_view(centred, (side, side), (1, 2))[:, ::stride, ::stride]
    sums = np.einsum("nhwcyx,yxc->nhwc" if depthwise else "nhwcyx,oyxc->nhwo", patches, weights) + bias
    y = np.rint(sums.astype(np.float32) * factors.astype(np.float32)) + target.zero_point
    return EnginePlan(builder.steps, [source], [target], 1, {}), x, y.clip(*RANGES[dtype]).astype(dtype)
