"""A layer with weights, and the steps that compute it under each rule of rounding."""

from dataclasses import dataclass, replace

import numpy as np

from tensord_drivers.model.fixedpoint import split_scale
from tensord_drivers.model.refusals import UnsupportedOperationError
from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.convolution.banding import Filter, Finish, accumulate
from tensord_drivers.runtimes.native.steps.convolution.tiling import convolve_in_tiles
from tensord_drivers.runtimes.native.steps.records import Narrowing, RoundingRule
from tensord_drivers.runtimes.native.steps.rescale import channel_table, rescale
from tensord_drivers.runtimes.native.steps.values import Value
from tensord_drivers.runtimes.native.steps.window import Window
from tensord_native.packing import Array
from tensord_shm.specs import QuantParams

_MAX_INT16_DEPTH = 1 << 16
"""Products of bytes that an int32 is sure to hold."""


@dataclass(frozen=True, kw_only=True)
class WeightedLayer:
    """Weights, and how the sums of their products become the output."""

    filter: Filter
    bias: Array
    """int64, for each output channel."""
    factors: Array
    """float64, for each output channel. "round_even" takes the nearest float32."""
    rounding: RoundingRule
    limits: tuple[int, int]

    def channels(self, part: slice) -> "WeightedLayer":
        own = replace(self.filter, part=part.start, weights=self.filter.weights[part])
        return replace(self, filter=own, bias=self.bias[part], factors=self.factors[part])


def convolve(builder: Builder, x: Value, window: Window, layer: WeightedLayer, output: Value) -> None:
    if layer.filter.weights.dtype == np.int16 and not layer.filter.depthwise:
        x, window, layer = _with_byte_weights(builder, x, window, layer)
    if x.dtype != "int16" and (finish := _finish_in_kernel(layer, output)):
        if not convolve_in_tiles(builder, x, window, layer.filter, finish, output):
            accumulate(builder, x, window, layer.filter, finish, output)
        return
    sums, bias, upper = Value.allocate(output.shape, "int32"), layer.bias, None
    if x.dtype == "int16":
        if layer.filter.depth > _MAX_INT16_DEPTH:
            raise UnsupportedOperationError(f"it sums more than {_MAX_INT16_DEPTH:,} products of int16")
        # x = lower + 256 * upper, so two 8-bit products make the 16-bit one exactly.
        upper = sums.like(sums.shape)
        for half, target in enumerate((sums, upper)):
            plane = _byte_plane(builder, x, half)
            accumulate(builder, plane, window, layer.filter, Finish.raw(half, 0 * bias), target)
    else:
        accumulate(builder, x, window, layer.filter, Finish.raw(None, bias), sums)
        bias = 0 * bias
    table = builder.table(
        ("channels", layer.filter.key), lambda: channel_table(layer.rounding, layer.factors, bias)
    )
    rescale(builder, sums, table, layer.rounding, output, layer.limits, upper)


def _with_byte_weights(
    builder: Builder, x: Value, window: Window, layer: WeightedLayer
) -> tuple[Value, Window, WeightedLayer]:
    """For weights from which each channel's own zero point was taken, and which so have nine bits.

    Each is a sum of bytes, and each of those meets a copy of the input's channel.
    """
    rest, parts = layer.filter.weights, list[Array]()
    while not parts or rest.any():
        parts.append(rest.clip(-128, 127).astype(np.int8))
        rest = rest - parts[-1]
    pixels = x.size // window.channels
    copies = x.reshaped(pixels, 1, window.channels).view().broadcast((pixels, len(parts), window.channels))
    layer = replace(layer, filter=replace(layer.filter, weights=np.concatenate(parts, axis=3)))
    return builder.gather(copies), window._replace(channels=len(parts) * window.channels), layer


def _finish_in_kernel(layer: WeightedLayer, output: Value) -> Finish | None:
    """None if the kernels cannot round as the layer does, and so must leave that to a step of its own."""
    narrowing = Narrowing.of(output, layer.limits, layer.rounding)
    multipliers: Array
    if layer.rounding == "round_even":
        # Below 1, a factor keeps every sum within the int32 to which the kernels convert it.
        multipliers, shifts = layer.factors.astype(np.float32), 0 * layer.bias
        if not (np.abs(multipliers) < 1).all():
            return None
    elif layer.rounding == "round_twice":
        multipliers, shifts = split_scale(layer.factors)
        if shifts.max() >= 0 and not _has_headroom(layer, shifts):
            return None
        if shifts.max() < 0 and narrowing.low >= narrowing.zero_point:
            narrowing = narrowing._replace(mode="rectified")
        elif -30 <= shifts.min() <= shifts.max() < 0 and _largest_sum(layer) < 1 << 29:
            narrowing = narrowing._replace(mode="small")
    else:
        return None
    return Finish(key=None, bias=layer.bias, multipliers=multipliers, shifts=shifts, narrowing=narrowing)


def _largest_sum(layer: WeightedLayer) -> int:
    """A loose bound, which needs no pass over the weights."""
    return int(np.abs(layer.bias).max()) + 255 * (128 + abs(layer.filter.offset)) * layer.filter.depth


def _has_headroom(layer: WeightedLayer, shifts: Array) -> bool:
    """Whether no accumulator can overflow when a vector kernel shifts it left."""
    bounds = np.abs(layer.bias) + 255 * layer.filter.total(np.abs(layer.filter.centred()))
    return bool(((shifts < 0) | (np.ldexp(bounds, (shifts + 1).astype(np.int32)) < 2**31)).all())


def _byte_plane(builder: Builder, x: Value, half: int) -> Value:
    unit = QuantParams((1.0,), (x.zero_point,))
    pairs = Value(buffer=x.buffer, shape=(x.size, 2), dtype=("uint8", "int8")[half], quantization=unit)
    return builder.gather(pairs.view().select(1, range(half, half + 1))).reshaped(*x.shape)
