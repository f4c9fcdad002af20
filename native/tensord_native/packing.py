"""Weights and scales, laid out as each instruction set's kernels read them.

Nothing here needs the instruction set itself, so one machine can pack for another.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a kernel takes its operands and weights."""

    operand: str
    """A kind of byte, which meets int8 weights, or int16: unsigned bytes widened to meet int16 weights."""
    width: int
    """Output channels side by side: a panel of the matrix product, or a strip of a depthwise convolution."""
    group: int
    """Products that one instruction adds into a lane."""

    @property
    def operand_bytes(self) -> int:
        return 2 if self.operand == "int16" else 1


@dataclass(frozen=True, kw_only=True)
class InstructionSet:
    name: str
    product: Layout
    depth_multiple: int
    """The product reads a patch's segments in steps of this many elements."""
    depthwise: Layout
    x86_lanes: int = 0
    """On x86, the 128-bit lanes of a vector."""


INSTRUCTION_SETS = {
    each.name: each
    for each in (
        InstructionSet(
            name="portable",
            product=Layout(operand="int16", width=1, group=1),
            depth_multiple=8,
            depthwise=Layout(operand="int16", width=16, group=1),
        ),
        InstructionSet(
            name="avx2",
            product=Layout(operand="int16", width=8, group=2),
            depth_multiple=2,
            depthwise=Layout(operand="int16", width=16, group=2),
            x86_lanes=2,
        ),
        InstructionSet(
            name="avx512",
            product=Layout(operand="uint8", width=16, group=4),
            depth_multiple=4,
            depthwise=Layout(operand="uint8", width=64, group=4),
            x86_lanes=4,
        ),
        InstructionSet(
            name="neon",
            product=Layout(operand="int8", width=8, group=2),
            depth_multiple=4,
            depthwise=Layout(operand="int16", width=16, group=1),
        ),
        InstructionSet(
            name="neondot",
            product=Layout(operand="int8", width=8, group=4),
            depth_multiple=4,
            depthwise=Layout(operand="int8", width=16, group=4),
        ),
    )
}


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pack_product(isa: InstructionSet, weights: Array, offset: int) -> Array:
    """From int8 [channel, segment, element] to [panel, step, channel, group].

    Only int16 weights have room for `offset`. Otherwise it is left to the step.
    """
    layout = isa.product
    channels, segments, length = weights.shape
    padded = np.zeros(
        (round_up(channels, layout.width), segments, round_up(length, isa.depth_multiple)),
        f"i{layout.operand_bytes}",
    )
    padded[:channels, :, :length] = weights
    if layout.operand == "int16" and offset:
        padded[:channels, :, :length] += offset
    # Moving a whole group as one element is several times faster.
    groups = padded.reshape(len(padded) // layout.width, layout.width, -1).view(
        f"u{layout.group * layout.operand_bytes}"
    )
    return groups.transpose(0, 2, 1)


def pack_scales(isa: InstructionSet, bias: Array, multipliers: Array, shifts: Array) -> Array:
    """Each panel's `struct scales`, for the real factors multiplier * 2^(shift - 31)."""
    width = isa.product.width
    columns = np.zeros((3, round_up(len(bias), width)), np.int64)
    columns[:, : len(bias)] = bias, multipliers, shifts
    bias, multipliers, shifts = columns.reshape(3, -1, width)
    if not isa.x86_lanes:
        fields = [bias, multipliers, np.maximum(shifts, 0), np.minimum(shifts, 0)]
        return np.stack(fields, axis=1).astype(np.int32)
    # The kernels keep the product's upper half, which is already a right shift by one. A factor with no
    # right shift makes up for that by shifting left, and has only the multiplication's rounding.
    rounds_twice = shifts < 0
    right = np.where(rounds_twice, -shifts - 1, 0)
    rounding = (1 << (31 + right)) + np.where(rounds_twice, 1 << 30, 0)
    fields = [
        bias,
        multipliers,
        np.roll(multipliers, -1, axis=1),
        np.ascontiguousarray(rounding[:, 0::2]).view(np.int32),
        np.ascontiguousarray(rounding[:, 1::2]).view(np.int32),
        right,
        np.maximum(shifts + 1, 0),
        np.where(rounds_twice, -(1 << 31), 0),
    ]
    return np.stack(fields, axis=1).astype(np.int32)


def strip_period(isa: InstructionSet, channels: int) -> int:
    """After how many strips a flat row is back at its first channel."""
    return channels // math.gcd(channels, isa.depthwise.width)


def strip_channels(isa: InstructionSet, channels: int) -> Array:
    """The channel of each accumulator over one period. x86 interleaves within 128-bit lanes."""
    strips = np.arange(strip_period(isa, channels) * isa.depthwise.width) % channels
    if not isa.x86_lanes:
        return strips
    vectors = isa.depthwise.width // (4 * isa.x86_lanes)
    return strips.reshape(-1, isa.x86_lanes, vectors, 4).transpose(0, 2, 1, 3).ravel()


def tap_order(isa: InstructionSet, height: int, width: int) -> list[int]:
    """A kernel's taps in whole groups, with -1 as filling. Those of 3x3 are what output rows can share."""
    if (height, width, isa.depthwise.group) == (3, 3, 4):
        return [0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1]
    if (height, width, isa.depthwise.group) == (3, 3, 2):
        return [0, 1, 3, 4, 6, 7, 2, 5, -1, 8]
    return [*range(height * width), *[-1] * (-height * width % isa.depthwise.group)]


def pack_depthwise(isa: InstructionSet, weights: Array) -> Array:
    """From int16 [y, x, channel] to [strip, group, part, accumulator, tap].

    A weight beyond the range of int8 kernels is the sum of several parts.
    """
    layout = isa.depthwise
    height, width, channels = weights.shape
    rest = np.concatenate([weights.reshape(-1, channels), np.zeros((1, channels), np.int16)])
    rest = rest[tap_order(isa, height, width)][:, strip_channels(isa, channels)]
    limits = np.iinfo(f"i{layout.operand_bytes}")
    parts: list[Array] = []
    while not parts or rest.any():
        parts.append(rest.clip(limits.min, limits.max))
        rest = rest - parts[-1]
    shape = (len(parts), -1, layout.group, strip_period(isa, channels), layout.width)
    return np.array(parts, limits.dtype).reshape(shape).transpose(3, 1, 0, 4, 2)
