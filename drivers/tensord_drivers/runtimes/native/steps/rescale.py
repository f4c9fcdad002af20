"""From int32 sums to quantized results, in a step of its own: for every rounding that no kernel fuses."""

import numpy as np

from tensord_drivers.model.fixedpoint import split_scale
from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.records import OutputRange, RescaleStep, RoundingRule
from tensord_drivers.runtimes.native.steps.values import Value
from tensord_native.packing import Array

_CHANNEL = np.dtype([("bias", "<i8"), ("multiplier", "<i4"), ("shift", "<i4")])
"""struct td_channel."""


def channel_table(rounding: RoundingRule, factors: Array, bias: Array) -> Array:
    if rounding in ("round_real", "round_even"):
        return np.array([bias, factors], np.float64)
    table = np.zeros(len(factors), _CHANNEL)
    table["bias"] = bias
    table["multiplier"], table["shift"] = split_scale(factors, 14 if rounding == "round_wide" else 30)
    return table


def rescale(
    builder: Builder,
    sums: Value,
    table: Value,
    rounding: RoundingRule,
    output: Value,
    limits: tuple[int, int],
    upper: Value | None = None,
) -> None:
    builder.emit(
        RescaleStep(
            tasks=builder.threads_for(4 * sums.size),
            input=sums,
            upper=upper,
            output=output,
            channels=table,
            rows=sums.size // table.shape[-1],
            channel_count=table.shape[-1],
            rounding=rounding,
            has_upper=upper is not None,
            range=OutputRange.of(output, limits, output.zero_point),
        )
    )
