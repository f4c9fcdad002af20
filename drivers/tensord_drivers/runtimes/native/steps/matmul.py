"""The step that multiplies two matrices of bytes that a run computes."""

import math
from dataclasses import dataclass

import numpy as np

from tensord_drivers.model.arithmetic import RANGES
from tensord_drivers.model.fixedpoint import split_scale
from tensord_drivers.model.refusals import UnsupportedOperationError
from tensord_drivers.model.sizes import ceil_div
from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.convolution.banding import SLACK, Finish
from tensord_drivers.runtimes.native.steps.records import Narrowing, Read, RoundingRule, Step, Written
from tensord_drivers.runtimes.native.steps.rescale import channel_table, rescale
from tensord_drivers.runtimes.native.steps.values import Value
from tensord_native import engine
from tensord_native.packing import Array, pack_scales, round_up
from tensord_shm.specs import ALIGNMENT

_MAX_DEPTH = 1 << 15
"""Products of two differences of bytes that an int32 is sure to hold."""
BAND_BYTES = 128 << 10
"""Each band packs the second matrix again, so bands are as large as a small second-level cache allows."""
_MACS_PER_ELEMENT = 16


@dataclass(frozen=True, kw_only=True)
class MatMulStep(Step):
    kind = "matmul"
    first: Read
    second: Read
    output: Written
    pairs: Read
    pixels: Read
    scales: Read
    layout: tuple[str, int, int]
    narrowing: Narrowing
    rows: int
    columns: int
    depth: int
    band_rows: int
    slice_columns: int
    row_bytes: int
    first_flip: int
    second_flip: int
    operand_zero: int
    weight_offset: int
    terms_offset: int
    weights_offset: int
    scales_offset: int
    row_offset: int


@dataclass(frozen=True, kw_only=True)
class Scaled:
    """How the sums become the output."""

    bias: Array
    """int64, for each column."""
    factor: float
    rounding: RoundingRule
    limits: tuple[int, int]


def multiply(builder: Builder, a: Value, b: Value, scaled: Scaled, output: Value) -> None:
    """[..., rows, depth] by the transpose of [..., columns, depth]. The leading axes broadcast."""
    if a.shape[-1] > _MAX_DEPTH:
        raise UnsupportedOperationError(f"it sums more than {_MAX_DEPTH:,} products")
    builder.reserve(32 * len(scaled.bias))
    factors = np.full(len(scaled.bias), scaled.factor)
    if scaled.rounding == "round_real" or not scaled.factor < 0.499:
        # The kernels have no such rounding, or would overflow as they shift a sum left.
        sums = Value.allocate(output.shape, "int32")
        _emit(builder, a, b, Finish.raw(None, scaled.bias), sums)
        table = builder.constant(channel_table(scaled.rounding, factors, 0 * scaled.bias))
        rescale(builder, sums, table, scaled.rounding, output, scaled.limits)
        return
    even = scaled.rounding == "round_even"
    multipliers, shifts = (factors.astype(np.float32), 0 * scaled.bias) if even else split_scale(factors)
    narrowing = Narrowing.of(output, scaled.limits, scaled.rounding)
    if -30 <= shifts[0] < 0 and np.abs(scaled.bias).max() + 255**2 * a.shape[-1] < 1 << 29:
        narrowing = narrowing._replace(mode="small")
    finish = Finish(key=None, bias=scaled.bias, multipliers=multipliers, shifts=shifts, narrowing=narrowing)
    _emit(builder, a, b, finish, output)


def _pairs(builder: Builder, a: Value, b: Value, count: int) -> Value:
    builder.reserve(16 * count)
    starts = (np.arange(0, x.size, math.prod(x.shape[-2:])).reshape(x.shape[:-2]) for x in (a, b))
    return builder.constant(np.stack(np.broadcast_arrays(*starts), -1).astype(np.uint32))


def _emit(builder: Builder, a: Value, b: Value, finish: Finish, output: Value) -> None:
    instruction_set, packed = builder.instruction_set, engine.constant("packed_columns")
    layout, (rows, depth), columns = instruction_set.product, a.shape[-2:], b.shape[-2]
    count = output.size // (rows * columns)
    row_bytes = round_up(depth, instruction_set.depth_multiple) * layout.operand_bytes

    # Threads share out the products, then the columns, and only then the rows.
    parts = ceil_div(builder.threads_for(output.size * (depth + 16) // _MACS_PER_ELEMENT), count)
    slice_columns = round_up(ceil_div(columns, parts), 16)
    slices = ceil_div(columns, slice_columns)
    band_rows = ceil_div(rows, max(parts // slices, ceil_div(rows * row_bytes, BAND_BYTES)))

    scales = pack_scales(
        instruction_set, finish.bias, finish.multipliers, finish.shifts, mode=finish.narrowing.mode
    )
    sizes = [band_rows * row_bytes + SLACK, 4 * round_up(band_rows, 4), packed * row_bytes]
    sizes += [scales[0].nbytes * packed // layout.width, row_bytes]
    terms, weights, scales_offset, row, end = np.cumsum(
        [round_up(size, ALIGNMENT) for size in sizes]
    ).tolist()
    signed = 0x80 if layout.operand == "int8" else 0
    builder.emit(
        MatMulStep(
            tasks=count * ceil_div(rows, band_rows) * slices,
            scratch_bytes=end,
            first=a,
            second=b,
            output=output,
            pairs=_pairs(builder, a, b, count),
            pixels=builder.constant(np.arange(band_rows, dtype=np.uint32) * row_bytes),
            scales=builder.constant(scales),
            layout=(layout.operand, layout.width, layout.group),
            narrowing=finish.narrowing,
            rows=rows,
            columns=columns,
            depth=depth,
            band_rows=band_rows,
            slice_columns=slice_columns,
            row_bytes=row_bytes,
            first_flip=a.flip ^ signed,
            second_flip=b.flip ^ 0x80,
            operand_zero=a.zero_point - RANGES[a.dtype][0] - signed,
            weight_offset=RANGES[b.dtype][0] + 128 - b.zero_point,
            terms_offset=terms,
            weights_offset=weights,
            scales_offset=scales_offset,
            row_offset=row,
        )
    )
