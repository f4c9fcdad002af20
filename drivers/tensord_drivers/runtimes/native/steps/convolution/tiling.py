"""3x3 convolutions by Winograd's method: where it pays, and how its tiles are shared out."""

from tensord_drivers.model.sizes import ceil_div
from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.convolution.banding import (
    SLACK,
    Filter,
    Finish,
    image_of,
    pack_scales,
    stage,
)
from tensord_drivers.runtimes.native.steps.records import WinogradStep
from tensord_drivers.runtimes.native.steps.values import Value
from tensord_drivers.runtimes.native.steps.window import Window
from tensord_native import engine, winograd
from tensord_native.engine import InstructionSet
from tensord_native.packing import round_up
from tensord_native.winograd import POINTS, TILE_SIDE, WEIGHT_POINTS
from tensord_shm.specs import ALIGNMENT

MAX_COST = 0.9
"""The share of the plain product's estimated time above which the larger weights are not worth having."""
TASK_BYTES = 48 << 10
"""What a task's transformed input should take, so that it stays in the second-level cache beside the weights."""
_MIN_TASK_TILES = 24
"""Each task reads all the weights again."""
_MIN_THREAD_TILES = 12
"""With fewer for each, threads share out the channels instead, and each reads only its part of the weights."""
_FETCH_MACS = 6
"""Multiply-adds that take as long as fetching one weight from memory."""


def _tiles(window: Window) -> int:
    """In one image."""
    return ceil_div(window.y.output, TILE_SIDE) * ceil_div(window.x.output, TILE_SIDE)


def _pays(instruction_set: InstructionSet, window: Window, filter: Filter) -> bool:
    """The batch has no say in this, so that plans for any batch share their weights."""
    layout, stride = instruction_set.winograd, window.y.stride
    fitting = all(
        (axis.kernel, axis.dilation, axis.stride) == (3, 1, stride) for axis in (window.y, window.x)
    )
    if not (layout.cost and fitting and stride in POINTS) or filter.depthwise:
        return False
    inputs, outputs = (
        round_up(window.channels, layout.block),
        round_up(filter.channels, instruction_set.product.width),
    )
    each_point = inputs * outputs + layout.transform * (inputs + outputs)
    macs = _tiles(window) * POINTS[stride] * each_point + _FETCH_MACS * WEIGHT_POINTS * inputs * outputs
    plain_macs = window.y.output * window.x.output * filter.depth * outputs
    return macs * layout.cost / 100 < MAX_COST * plain_macs


def convolve_in_tiles(
    builder: Builder, x: Value, window: Window, filter: Filter, finish: Finish, output: Value
) -> bool:
    """Emit nothing, and return False, unless this is both exact and faster than the plain product."""
    instruction_set, stride = builder.instruction_set, window.y.stride
    if not _pays(instruction_set, window, filter):
        return False
    layout, width = instruction_set.winograd, instruction_set.product.width
    depth = round_up(window.channels, layout.block)
    panel_bytes = 2 * WEIGHT_POINTS * depth * width

    def pack() -> Value | None:
        centred = filter.centred()
        if builder.can_spare(panel_bytes * ceil_div(filter.channels, width)) and winograd.is_exact(
            centred, stride
        ):
            return builder.constant(winograd.pack_weights(instruction_set, centred, stride))
        return None

    weights = builder.once(("tiled weights", filter.key), pack)
    if weights is None:
        return False

    tiles, tile_bytes = window.batch * _tiles(window), 2 * POINTS[stride] * depth
    threads = builder.threads_for(output.size * (filter.depth + 64) // 128)
    by_channel = tiles < threads * _MIN_THREAD_TILES
    pair = 2 * width
    slices = min(threads, ceil_div(filter.channels, pair)) if by_channel else 1
    slice_channels = round_up(ceil_div(filter.channels, slices), pair)
    task_tiles = _even_share(tiles, TASK_BYTES // tile_bytes, threads // slices, layout.tiles)

    widest = min(task_tiles, ceil_div(window.x.output, TILE_SIDE)) * TILE_SIDE
    staging = stage(instruction_set.product, x, window._replace(x=window.x._replace(output=widest)), phases=1)
    staged_bytes = window.y.span(TILE_SIDE) * staging.row_bytes + SLACK
    sum_bytes = 4 * POINTS[stride] * layout.tiles * 2 * width
    points_offset = round_up(max(staged_bytes, sum_bytes), ALIGNMENT)
    builder.emit(
        WinogradStep(
            tasks=ceil_div(tiles, task_tiles) * ceil_div(filter.channels, slice_channels),
            scratch_bytes=points_offset + round_up(task_tiles, layout.tiles) * tile_bytes,
            image=image_of(instruction_set.product, x, window),
            output=output,
            weights=weights,
            scales=pack_scales(builder, x, filter, finish),
            window=window,
            staging=staging,
            narrowing=finish.narrowing,
            output_channels=filter.channels,
            slice_channels=slice_channels,
            task_tiles=task_tiles,
            blocks=depth // layout.block,
            panel_bytes=panel_bytes,
            points_offset=points_offset,
        )
    )
    return True


def _even_share(tiles: int, wanted: int, threads: int, group: int) -> int:
    """Tiles in a task: near `wanted`, such that the threads have equal shares, and in whole groups if that allows."""
    most = engine.constant("max_task_tiles")
    tasks = threads * max(1, round(tiles / min(max(wanted, _MIN_TASK_TILES), most // 2) / threads))
    share = ceil_div(tiles, tasks)
    return min(round_up(share, group if threads == 1 or tasks > 8 * threads else group // 3), most)
