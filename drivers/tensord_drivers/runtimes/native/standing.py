"""Whether the engine is known to be the fastest way to run a plan. If not, `auto` times it against the next device."""

from tensord_drivers.adapters import processor_features
from tensord_drivers.runtimes.native.steps.plan import EnginePlan
from tensord_drivers.runtimes.native.steps.records import ConvolutionStep, ExpansionStep, Step, WeightedStep

_MACS_PER_BYTE = 16
"""Multiply-adds of a convolution that take as long as a simpler step takes to read or write a byte."""
_SLOW_MACS = 4
"""And as long as one multiply-add outside a full tile."""
MIN_MACS = 20_000_000
"""A smaller model takes about as long as the calls around it."""
_MIN_TILE = 8
_MATRIX_UNIT = "amx_int8"
"""Intel's AMX, which other runtimes use and the engine does not."""


def may_be_slower(plan: EnginePlan, typical_macs: int = 0) -> bool:
    """The engine's lead was measured on models whose time goes into convolutions, and on some CPUs only.

    `typical_macs` is for a model whose plan may be for far smaller inputs than it will get.
    """
    others = [step for step in plan.steps if not _fills_tiles(step)]
    buffers = {buffer for step in others for buffer in step.reads + step.writes if buffer.data is None}
    tiled = plan.multiply_adds(filter(_fills_tiles, plan.steps))
    other_macs = plan.multiply_adds(plan.steps) - tiled
    rest = _SLOW_MACS * other_macs + _MACS_PER_BYTE * sum(buffer.nbytes for buffer in buffers)
    if max(tiled + rest, typical_macs) < MIN_MACS:
        return False
    return rest > tiled / 2 or _MATRIX_UNIT in processor_features()


def _fills_tiles(step: Step) -> bool:
    if not (
        isinstance(step, (WeightedStep, ExpansionStep))
        and step.instruction_set
        and step.instruction_set.timed
    ):
        return False
    if not isinstance(step, ConvolutionStep):
        return True
    return min(step.window.y.output * step.window.x.output, step.output_channels) >= _MIN_TILE
