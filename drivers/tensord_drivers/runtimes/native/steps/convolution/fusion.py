"""Joins steps, so that what one writes is still in the cache when the next reads it, or is never written."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from tensord_drivers.runtimes.native.steps.convolution.banding import SLACK, even_bands
from tensord_drivers.runtimes.native.steps.convolution.enlarging import multiply_before_enlarging
from tensord_drivers.runtimes.native.steps.convolution.gathering import gather_channels
from tensord_drivers.runtimes.native.steps.plan import needed
from tensord_drivers.runtimes.native.steps.records import (
    ConvolutionStep,
    DepthwiseStep,
    ExpansionStep,
    JoinedImage,
    LinearStep,
    LinearTerms,
    LookupStep,
    Step,
    WeightedStep,
)
from tensord_drivers.runtimes.native.steps.values import Buffer, Value
from tensord_drivers.runtimes.native.steps.window import Axis
from tensord_native.packing import round_up
from tensord_shm.specs import ALIGNMENT

CACHE_BYTES = 400 << 10
"""A larger tensor would not stay in a small board's second-level cache."""
_MAX_SCRATCH_BYTES = 400 << 10
_BAND_ROWS = 4


def fuse(steps: Sequence[Step], outputs: Sequence[Value], threads: int) -> list[Step]:
    ports = {value.buffer for value in outputs}
    steps = needed(multiply_before_enlarging(gather_channels(steps), threads), outputs)
    # An epilogue reads back what its convolution has written, and no step may read an output.
    steps = _join(
        steps,
        ports,
        lambda first, second: _epilogue(first, second) if ports.isdisjoint(second.writes) else None,
    )
    return _join(steps, ports, lambda first, second: _expansion(first, second, threads))


def _join(
    steps: Sequence[Step], ports: set[Buffer], both: Callable[[WeightedStep, Step], Step | None]
) -> list[Step]:
    """Offer `both` each convolution with the only reader of its output. What it makes takes the reader's place."""
    uses = Counter(buffer for step in steps for buffer in step.reads + step.writes)
    joined: dict[int, Step] = {}
    producers: dict[Buffer, tuple[int, WeightedStep]] = {}
    for position, step in enumerate(steps):
        for earlier, producer in sorted(
            (producers[buffer] for buffer in step.reads if buffer in producers), reverse=True
        ):
            if (made := both(producer, step)) is not None:
                del joined[earlier]
                step = made
                break
        joined[position] = step
        if isinstance(step, WeightedStep) and isinstance(step.output, Value):
            results = step.output.buffer
            if uses[results] == 2 and results not in ports:
                producers[results] = position, step
    return list(joined.values())


def _epilogue(convolution: WeightedStep, step: Step) -> Step | None:
    """A table or a sum as the last stage of the convolution whose results it takes."""
    epilogue, [results] = convolution.epilogue, convolution.writes
    if convolution.narrowing.mode == "raw" or epilogue.adds or not isinstance(step, (LookupStep, LinearStep)):
        return None
    if not isinstance(step.output, Value) or step.output.buffer.nbytes != results.nbytes:
        return None
    if isinstance(step, LookupStep):
        if (
            epilogue.looks_up
            or (step.input_bytes, step.output_bytes) != (1, 1)
            or not isinstance(step.input, Value)
        ):
            return None
        epilogue = replace(epilogue, looks_up=True, table=step.table)
    else:
        if step.loops.sizes[-1] != results.nbytes or not isinstance(step.first, Value):
            return None
        total = step if step.first.buffer is results else _commuted(step)
        epilogue = replace(epilogue, adds=True, sum=replace(total, first=None, output=None))
    return replace(convolution, epilogue=epilogue, output=step.output)


def _commuted(step: LinearStep) -> LinearStep:
    upper, lower = (LinearTerms(line.second, line.first, line.bias) for line in (step.upper, step.lower))
    return replace(
        step,
        first=step.second,
        second=step.first,
        first_flip=step.second_flip,
        second_flip=step.first_flip,
        upper=upper,
        lower=lower,
    )


def _expansion(pointwise: WeightedStep, depthwise: Step, threads: int) -> Step | None:
    """A pointwise convolution inside the depthwise one after it, where the tensor between them is large."""
    if not (isinstance(pointwise, ConvolutionStep) and isinstance(depthwise, DepthwiseStep)):
        return None
    window, [between], (source, *others) = depthwise.window, pointwise.writes, depthwise.image.sources
    if between.nbytes <= CACHE_BYTES or pointwise.instruction_set != depthwise.instruction_set:
        return None
    if others or source.reads != (between,) or source.pixel_stride != source.channels:
        return None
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
    return ExpansionStep(
        pointwise=replace(pointwise, output=None),
        depthwise=replace(
            depthwise, image=JoinedImage(sources=(replace(source, input=None),)), band_rows=rows
        ),
        offset=offset,
        instruction_set=depthwise.instruction_set,
        operation=depthwise.operation,
        tasks=bands,
        scratch_bytes=offset + expanded_bytes,
    )
