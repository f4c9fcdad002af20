"""Multiplies an image before it is enlarged, rather than after.

A detector's neck enlarges an image by repeating its pixels, joins another to it, and mixes their channels in a
pointwise convolution. The sums over the first one's channels repeat as its pixels do, so they are made once for the
small image, and the convolution of the other channels starts from them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensord_drivers.model.sizes import ceil_div
from tensord_drivers.runtimes.native.steps.records import (
    SAMPLE,
    ConvolutionStep,
    ImagePart,
    JoinedImage,
    Narrowing,
    ResizeStep,
    Step,
)
from tensord_drivers.runtimes.native.steps.values import MAX_TENSOR_BYTES, Value
from tensord_drivers.runtimes.native.steps.window import Axis, Window
from tensord_native.packing import Array, round_up

MIN_CHANNELS = 32
"""Fewer are multiplied in less time than their sums take to store and load."""
_SLACK_SUMS = 64
"""Kernels load whole tiles of channels."""


def multiply_before_enlarging(steps: Sequence[Step], threads: int) -> list[Step]:
    resizes = {
        step.writes[0]: step
        for step in steps
        if isinstance(step, ResizeStep) and step.interpolation == "nearest"
    }
    result: list[Step] = []
    for step in steps:
        parts = None
        if isinstance(step, ConvolutionStep) and (resize := resizes.get(step.image.sources[0].reads[0])):
            parts = _in_two_parts(step, resize, threads)
        result += parts or [step]
    return result


def _in_two_parts(step: ConvolutionStep, resize: ResizeStep, threads: int) -> tuple[Step, Step] | None:
    assert step.instruction_set is not None
    (first, *others), pixels, channels = step.image.sources, step.window.y.size, resize.channels
    if not (others and step.window.pointwise and isinstance(resize.input, Value)):
        return None
    if (first.channels, first.pixel_stride, resize.writes[0].nbytes) != (
        channels,
        channels,
        pixels * channels,
    ):
        return None
    few = resize.input.buffer.nbytes // channels
    if channels < MIN_CHANNELS or channels % step.instruction_set.depth_multiple or resize.type == "int16":
        return None
    if 2 * few > pixels or 4 * (few * step.output_channels + _SLACK_SUMS) > MAX_TENSOR_BYTES:
        return None

    sums = Value.allocate((few * step.output_channels + _SLACK_SUMS,), "int32")
    rows = min(step.band_rows, ceil_div(few, threads))
    small = replace(
        _over_channels(step, [replace(first, input=resize.input.view())], 0, few),
        output=sums,
        narrowing=Narrowing(),
        band_rows=rows,
        tasks=ceil_div(few, rows) * ceil_div(step.output_channels, step.slice_channels),
    )
    origins = Value.constant((4 * step.output_channels * _origins(resize, pixels)).astype(np.uint32))
    rest = _over_channels(step, others, channels, pixels)
    return small, replace(rest, partial_sums=sums, origins=origins, has_partial_sums=True)


def _over_channels(
    step: ConvolutionStep, sources: Sequence[ImagePart], start: int, pixels: int
) -> ConvolutionStep:
    """The part of a staged pointwise convolution that takes these sources, which begin at channel `start`."""
    assert step.instruction_set is not None and isinstance(step.weights, Value)
    layout, multiple = step.instruction_set.product, step.instruction_set.depth_multiple
    channels = sum(source.channels for source in sources)
    pixel_bytes, skipped_bytes = channels * layout.operand_bytes, start * layout.width * layout.operand_bytes
    return replace(
        step,
        image=JoinedImage(sources=tuple(sources)),
        window=Window(1, Axis(pixels, pixels), Axis(1, 1), channels),
        staging=step.staging._replace(row_bytes=pixel_bytes),
        weights=replace(step.weights.view(), start=skipped_bytes // step.weights.itemsize),
        pixels=Value.constant(np.arange(step.band_rows, dtype=np.uint32) * pixel_bytes),
        segment_bytes=round_up(channels, multiple) * layout.operand_bytes,
        summed_bytes=channels,
    )


def _origins(resize: ResizeStep, pixels: int) -> Array:
    """For each pixel of the output, the pixel of the input that it repeats."""
    assert isinstance(resize.rows, Value) and isinstance(resize.columns, Value)
    assert resize.rows.buffer.data is not None and resize.columns.buffer.data is not None
    rows, columns = (
        each.view(SAMPLE)["lower"] for each in (resize.rows.buffer.data, resize.columns.buffer.data)
    )
    images = np.arange(pixels // (len(rows) * len(columns))) * resize.height
    return np.ravel(np.add.outer(np.add.outer(images, rows) * resize.width, columns))
