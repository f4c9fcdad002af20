"""Runs a pointwise convolution inside the depthwise one after it, where the tensor between them is large."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tensord_drivers.runtimes.native.steps.banding import SLACK, even_bands
from tensord_drivers.runtimes.native.steps.records import Convolution, Depthwise, Expansion, Step
from tensord_drivers.runtimes.native.steps.values import Value
from tensord_drivers.runtimes.native.steps.window import Axis
from tensord_native.packing import round_up
from tensord_shm.specs import ALIGNMENT

CACHE_BYTES = 400 << 10
"""A larger tensor would not stay in a small board's second-level cache."""
_MAX_SCRATCH_BYTES = 400 << 10
_BAND_ROWS = 4


def fuse(steps: Sequence[Step], outputs: Sequence[Value], threads: int) -> list[Step]:
    readers = Counter(buffer for step in steps for buffer in step.reads)
    readers.update(value.buffer for value in outputs)
    fused: list[Step] = []
    for step in steps:
        both = None
        if fused and isinstance(fused[-1], Convolution) and isinstance(step, Depthwise):
            [between] = fused[-1].writes
            if between in step.reads and readers[between] == 1 and between.nbytes > CACHE_BYTES:
                both = _expansion(fused[-1], step, threads)
        if both:
            fused[-1] = both
        else:
            fused.append(step)
    return fused


def _expansion(pointwise: Convolution, depthwise: Depthwise, threads: int) -> Step | None:
    window = depthwise.window
    down, row_bytes = window.y, window.x.size * window.channels
    pixels = window.batch * down.size * window.x.size
    if pointwise.window[:3] != (1, Axis(pixels, pixels), Axis(1, 1)):
        return None
    if pointwise.output_channels != window.channels:
        return None  # There is a reshape between them.
    if down.reach - down.stride > 1:
        return None  # Both of two bands compute the rows that they share, which costs more than it saves.
    rows, bands = even_bands(window, _BAND_ROWS, threads)
    staged_bytes = down.span(rows) * depthwise.staging.row_bytes + SLACK
    offset = round_up(max(staged_bytes, pointwise.scratch_bytes), ALIGNMENT)
    expanded_bytes = down.span(rows) * row_bytes
    if offset + expanded_bytes > _MAX_SCRATCH_BYTES:
        return None
    if pointwise.instruction_set != depthwise.instruction_set:
        return None
    return Expansion(
        pointwise=replace(pointwise, output=None),
        depthwise=replace(depthwise, input=None, band_rows=rows),
        offset=offset,
        instruction_set=depthwise.instruction_set,
        operation=depthwise.operation,
        tasks=bands,
        scratch_bytes=offset + expanded_bytes,
        macs=pointwise.macs + depthwise.macs,
    )
