"""Lets convolutions read the parts of a concatenation or a split where they lie.

A convolution copies each band of its input to scratch memory anyway. Where that input was put together by copies
of channels, it takes them from the copies' sources instead, and the copies are no longer needed.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensord_drivers.runtimes.native.steps.convolution.banding import SLACK
from tensord_drivers.runtimes.native.steps.records import (
    ConvolutionStep,
    CopyStep,
    ImagePart,
    JoinedImage,
    Step,
    WeightedStep,
)
from tensord_drivers.runtimes.native.steps.values import Buffer, View
from tensord_native import engine
from tensord_native.packing import round_up

_MIN_CHANNELS = 8
"""Fewer are staged a byte at a time."""
_MAX_DEPTH = 4
"""Copies of copies that are followed."""


def gather_channels(steps: Sequence[Step]) -> list[Step]:
    writers: dict[Buffer, list[Step]] = defaultdict(list)
    for step in steps:
        for buffer in step.writes:
            writers[buffer].append(step)
    return [_gathering(step, writers) if isinstance(step, WeightedStep) else step for step in steps]


def _gathering(step: WeightedStep, writers: Mapping[Buffer, Sequence[Step]]) -> Step:
    sources, window = step.image.sources, step.window
    pixels = window.batch * window.y.size * window.x.size
    for _ in range(_MAX_DEPTH):
        traced = _joined(
            [part for source in sources for part in _origins(source, pixels, writers) or [source]]
        )
        if traced == sources or len(traced) > engine.constant("max_sources"):
            break
        sources = traced
    if sources == step.image.sources:
        return step
    if isinstance(step, ConvolutionStep) and not step.staging.phases:
        staging = step.staging._replace(phases=1, plane_width=window.x.size, operand_bytes=1)
        staged_bytes = round_up(window.y.span(step.band_rows) * staging.row_bytes + SLACK, 4)
        step = replace(
            step, staging=staging, terms_offset=staged_bytes, scratch_bytes=staged_bytes + step.scratch_bytes
        )
    return replace(step, image=JoinedImage(sources=sources))


def _origins(
    source: ImagePart, pixels: int, writers: Mapping[Buffer, Sequence[Step]]
) -> list[ImagePart] | None:
    """Where the source's channels were copied from, if all its tensor's channels were, and each only once."""
    assert isinstance(source.input, View)
    buffer, begin, stride = source.input.buffer, source.input.start, source.pixel_stride
    copies = writers.get(buffer, ())
    if len(copies) * _MIN_CHANNELS > stride or buffer.nbytes != pixels * stride:
        return None
    columns = [_copied_channels(step, pixels, stride) for step in copies]
    parts, filled = [], 0
    for start, part in sorted(filter(None, columns), key=lambda column: column[0]):
        if start != filled:
            return None
        filled += part.channels
        first, last = max(start, begin), min(filled, begin + source.channels)
        if first < last:
            assert isinstance(part.input, View)
            view = replace(part.input, start=part.input.start + first - start)
            parts.append(replace(part, input=view, channels=last - first, flip=part.flip ^ source.flip))
    whole = filled == stride and all(columns) and begin + source.channels <= stride
    return parts if whole and all(part.channels >= _MIN_CHANNELS for part in parts) else None


def _copied_channels(step: Step, pixels: int, stride: int) -> tuple[int, ImagePart] | None:
    """For a copy that fills adjacent channels of every pixel: the first of them, and where they come from."""
    if not (isinstance(step, CopyStep) and isinstance(step.input, View) and isinstance(step.output, View)):
        return None
    *outer, rows, length = step.loops.sizes
    (input_row, input_step), (output_row, output_step) = step.loops.first[-2:], step.loops.output[-2:]
    if max(outer) > 1 or (step.element_bytes, input_step, output_step) != (1, 1, 1):
        return None
    if (rows, output_row) != (pixels, stride) or input_row < length:
        return None
    return step.output.start, ImagePart(
        input=step.input, channels=length, pixel_stride=input_row, flip=step.flip
    )


def _joined(sources: Sequence[ImagePart]) -> tuple[ImagePart, ...]:
    """Neighbours that were split from one tensor are one source again."""
    joined = list(sources[:1])
    for source in sources[1:]:
        last = joined[-1]
        assert isinstance(last.input, View) and isinstance(source.input, View)
        after_last = last.input.buffer, last.input.start + last.channels, last.pixel_stride, last.flip
        if (source.input.buffer, source.input.start, source.pixel_stride, source.flip) == after_last:
            joined[-1] = replace(last, channels=last.channels + source.channels)
        else:
            joined.append(source)
    return tuple(joined)
