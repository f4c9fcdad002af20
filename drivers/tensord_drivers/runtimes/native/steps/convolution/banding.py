"""The steps that multiply 8-bit images by weights: how they are cut into bands, staged and packed."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from tensord_drivers.model.arithmetic import RANGES
from tensord_drivers.model.sizes import ceil_div
from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.records import (
    ConvolutionStep,
    DepthwiseStep,
    ImagePart,
    JoinedImage,
    Narrowing,
    Staging,
)
from tensord_drivers.runtimes.native.steps.values import Value, check_size
from tensord_drivers.runtimes.native.steps.window import Axis, Window
from tensord_native import engine, packing
from tensord_native.engine import Layout
from tensord_native.packing import Array, round_up

BAND_BYTES = 24 << 10
"""What a band should take, so that it stays in the first-level cache while the weights stream by."""
_MIN_BAND_PIXELS = 48
"""Each band reads all the weights again."""
_TILE_PIXELS = 24
"""A multiple of every kernel's tile."""
_SLICE_CHANNELS = 64
_MIN_DEPTHWISE_ROWS = 8
"""Each band stages the rows that it shares with its neighbour again."""
SLACK = 128
"""Kernels read whole vectors of a staged band."""
_MACS_PER_ELEMENT = 32
"""Multiply-adds of a matrix product that take as long as one element of simpler steps."""


@dataclass(frozen=True, kw_only=True)
class Filter:
    weights: Array
    """Bytes [output channel, y, x, input channel], or for a depthwise convolution [y, x, channel]."""
    zero_point: int
    depthwise: bool = False
    part: Hashable = None
    """Which of the operation's weights these are, if not all."""

    @property
    def key(self) -> Hashable:
        """Tells apart the filters of one operation, which can differ with its input's channels."""
        return self.part, self.weights.shape, self.depthwise

    @property
    def offset(self) -> int:
        """What is left of the zero point once the weights are signed bytes, to be added to each."""
        return (128 if self.weights.dtype == np.uint8 else 0) - self.zero_point

    def signed(self) -> Array:
        return (
            (self.weights ^ np.uint8(0x80)).view(np.int8) if self.weights.dtype == np.uint8 else self.weights
        )

    def centred(self) -> Array:
        return self.weights.astype(np.int16) - self.zero_point

    @property
    def channels(self) -> int:
        return int(self.weights.shape[-1 if self.depthwise else 0])

    @property
    def depth(self) -> int:
        return self.weights.size // self.channels

    def total(self, weights: Array) -> Array:
        """Each output channel's sum over an array like the weights."""
        if self.depthwise:
            return np.asarray(weights.sum((0, 1), np.int64))
        exact = np.int32 if self.depth < 1 << 22 else np.int64  # The first is much faster.
        return np.asarray(weights.reshape(self.channels, -1).sum(1, exact), np.int64)


@dataclass(frozen=True, kw_only=True)
class Finish:
    """What becomes of the accumulators. By default they are stored as int32."""

    key: Hashable
    bias: Array
    multipliers: Array
    """Integers with their shifts, or float32 factors."""
    shifts: Array
    narrowing: Narrowing = Narrowing()  # noqa: RUF009

    @classmethod
    def raw(cls, key: Hashable, bias: Array) -> "Finish":
        return cls(key=key, bias=bias, multipliers=np.zeros_like(bias), shifts=np.zeros_like(bias))


def accumulate(
    builder: Builder, x: Value, window: Window, filter: Filter, finish: Finish, output: Value
) -> None:
    emit = _depthwise if filter.depthwise else _product
    emit(builder, x, window, filter, finish, output)


def _operand_zero(layout: Layout, x: Value) -> int:
    return x.zero_point - RANGES[x.dtype][0] - (128 if layout.operand == "int8" else 0)


def _folded_bias(layout: Layout, x: Value, filter: Filter, finish: Finish) -> Array:
    """The input's zero point moves into the bias, and padding is staged as that zero point."""
    sums = filter.total(filter.weights) - filter.zero_point * filter.depth
    return np.asarray(finish.bias - _operand_zero(layout, x) * sums)


def pack_scales(builder: Builder, x: Value, filter: Filter, finish: Finish) -> Value:
    """For the panels of a matrix product."""

    def pack() -> Array:
        bias = _folded_bias(builder.instruction_set.product, x, filter, finish)
        return packing.pack_scales(
            builder.instruction_set, bias, finish.multipliers, finish.shifts, mode=finish.narrowing.mode
        )

    return builder.table(("scales", filter.key, finish.key), pack)


def image_of(layout: Layout, x: Value, window: Window) -> JoinedImage:
    flip = x.flip ^ (0x80 if layout.operand == "int8" else 0)
    return JoinedImage(
        sources=(
            ImagePart(input=x.view(), channels=window.channels, pixel_stride=window.channels, flip=flip),
        )
    )


def stage(layout: Layout, x: Value, window: Window, phases: int) -> Staging:
    plane_width = ceil_div(window.x.span(window.x.output), phases)
    return Staging(
        phases=phases,
        plane_width=plane_width,
        operand_bytes=layout.operand_bytes,
        row_bytes=phases * plane_width * window.channels * layout.operand_bytes,
        padding=_operand_zero(layout, x) & 0xFF,
    )


def even_bands(window: Window, rows: int, threads: int, multiple: int = 1) -> tuple[int, int]:
    """Rows in a band, near `rows` and such that the threads have equal shares, and the number of bands."""
    shares = threads if window.batch < threads else 1
    count = shares * max(1, round(window.y.output / rows / shares))
    rows = ceil_div(window.y.output, count)
    # Whole tiles are worth less than equal shares.
    fitting = (
        each for each in (multiple, multiple // 2, multiple // 6) if each and -rows % each <= rows // 24
    )
    rows = min(round_up(rows, multiple if shares == 1 else next(fitting, 1)), window.y.output)
    return rows, window.batch * ceil_div(window.y.output, rows)


def _product(
    builder: Builder, x: Value, window: Window, filter: Filter, finish: Finish, output: Value
) -> None:
    instruction_set = builder.instruction_set
    layout, size = instruction_set.product, instruction_set.product.operand_bytes
    pixels = window.batch * window.y.output * window.x.output
    pointwise = window.pointwise
    line_rows = window.x.output if pointwise else 1
    if pointwise:
        window = Window(1, Axis(pixels, pixels), Axis(1, 1), window.channels)
    down, across = window.y, window.x

    # Without dilation the taps of a kernel row lie side by side, and make one segment.
    columns = across.kernel if across.dilation > 1 else 1
    length = filter.depth // (down.kernel * columns)
    padded_length = round_up(length, instruction_set.depth_multiple)
    panel_bytes = down.kernel * columns * padded_length * layout.width * size
    staging = stage(layout, x, window, phases=1)
    in_place = x.stored == layout.operand and length == padded_length and not (down.padded or across.padded)
    if in_place:
        staging = Staging(row_bytes=across.size * window.channels)
    row_bytes, pixel_bytes = staging.row_bytes, window.channels * size

    threads = builder.threads_for(pixels * filter.channels * (filter.depth + 16) // _MACS_PER_ELEMENT)
    # Threads share out few pixels by channel instead, so that each reads only its part of the weights.
    # Whole rows make less even shares than the single pixels of a pointwise convolution do.
    by_channel = pixels < min(filter.channels, (1 if pointwise else 2) * threads * _MIN_BAND_PIXELS)
    slices = min(threads, ceil_div(filter.channels, _SLICE_CHANNELS)) if by_channel else 1
    slice_channels = round_up(ceil_div(filter.channels, slices), _SLICE_CHANNELS // 4)
    wanted = BAND_BYTES // (down.stride * row_bytes + across.output * filter.channels)
    wanted = max(wanted, ceil_div(_MIN_BAND_PIXELS, across.output))
    multiple = _TILE_PIXELS if pointwise else 1
    rows, bands = even_bands(window, wanted, 1 if slices > 1 else threads, multiple)
    check_size(down.span(rows) * row_bytes, "a padded band of its input")
    staged_bytes = 0 if in_place else round_up(down.span(rows) * row_bytes + SLACK, 4)

    def pack() -> tuple[Value, bool]:
        builder.reserve(panel_bytes * ceil_div(filter.channels, layout.width))
        weights = filter.signed().reshape(filter.channels, -1, length)
        packed = packing.pack_product(instruction_set, weights, filter.offset)
        return builder.constant(packed), bool(weights.min() == -128)

    weights, full_range = builder.once(("weights", filter.key), pack)
    builder.emit(
        ConvolutionStep(
            tasks=bands * ceil_div(filter.channels, slice_channels),
            scratch_bytes=staged_bytes + 4 * round_up(rows * across.output, 4),
            image=image_of(layout, x, window),
            output=output,
            weights=weights,
            scales=pack_scales(builder, x, filter, finish),
            pixels=_grid(
                builder, (rows, down.stride * row_bytes), (across.output, across.stride * pixel_bytes)
            ),
            segments=_grid(
                builder, (down.kernel, down.dilation * row_bytes), (columns, across.dilation * pixel_bytes)
            ),
            window=window,
            staging=staging,
            narrowing=finish.narrowing,
            output_channels=filter.channels,
            slice_channels=slice_channels,
            band_rows=rows,
            line_rows=line_rows,
            segment_count=down.kernel * columns,
            segment_bytes=padded_length * size,
            summed_bytes=length,
            panel_bytes=panel_bytes,
            weight_offset=filter.offset if size == 1 else 0,
            terms_offset=staged_bytes,
            full_range=full_range,
        )
    )


def _grid(builder: Builder, rows: tuple[int, int], columns: tuple[int, int]) -> Value:
    """Offsets, from a count and a step for each axis."""
    builder.reserve(4 * rows[0] * columns[0])
    offsets = np.add.outer(np.arange(rows[0]) * rows[1], np.arange(columns[0]) * columns[1])
    return builder.constant(offsets.astype(np.uint32))


def _depthwise(
    builder: Builder, x: Value, window: Window, filter: Filter, finish: Finish, output: Value
) -> None:
    # The vector kernels leave their accumulators in an order that only narrowing undoes.
    raw = finish.narrowing.mode == "raw"
    instruction_set = engine.all_instruction_sets()["portable"] if raw else builder.instruction_set
    layout, down, across = instruction_set.depthwise, window.y, window.x
    # With one plane for each phase of the stride, every tap meets a row of outputs as one flat vector.
    staging = stage(layout, x, window, phases=across.stride)
    row_bytes, pixel_bytes = staging.row_bytes, window.channels * layout.operand_bytes
    wanted = max(BAND_BYTES // (down.stride * row_bytes), _MIN_DEPTHWISE_ROWS)
    rows, bands = even_bands(window, wanted, builder.threads_for(output.size + x.size // 2))
    check_size(down.span(rows) * row_bytes, "a padded band of its input")
    period = packing.strip_period(instruction_set, window.channels)

    def pack() -> tuple[Value, int]:
        builder.reserve(period * layout.width * (3 * filter.depth + 48))
        weights = packing.pack_depthwise(instruction_set, filter.centred())
        return builder.constant(weights), weights.shape[2]

    def pack_strip_scales() -> Array:
        order = packing.strip_channels(instruction_set, window.channels)
        bias = _folded_bias(layout, x, filter, finish)
        return packing.pack_scales(
            instruction_set,
            bias[order],
            finish.multipliers[order],
            finish.shifts[order],
            mode=finish.narrowing.mode,
        )

    weights, parts = builder.once(("weights", filter.key), pack)
    y, column = np.divmod(
        np.maximum(packing.tap_order(instruction_set, down.kernel, across.kernel), 0), across.kernel
    )
    pixel, phase = np.divmod(column * across.dilation, across.stride)
    offsets = y * down.dilation * row_bytes + (phase * staging.plane_width + pixel) * pixel_bytes
    builder.emit(
        DepthwiseStep(
            tasks=bands,
            scratch_bytes=down.span(rows) * row_bytes + SLACK,
            image=image_of(layout, x, window),
            output=output,
            scales=builder.table(("scales", filter.key, finish.key), pack_strip_scales),
            taps=builder.constant(offsets.astype(np.uint32)),
            window=window,
            staging=staging,
            narrowing=finish.narrowing,
            band_rows=rows,
            tap_count=len(offsets),
            period=period,
            weights=weights,
            parts=parts,
            instruction_set=instruction_set,
        )
    )
