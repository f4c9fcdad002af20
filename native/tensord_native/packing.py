"""Weights and scales, laid out as each instruction set's kernels read them.

Nothing here needs the instruction set itself, so one machine can pack for another.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_native.engine import InstructionSet

Array = NDArray[Any]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pack_product(instruction_set: InstructionSet, weights: Array, offset: int) -> Array:
    """From int8 [channel, segment, element] to [panel, step, channel, group].

    Only int16 weights have room for `offset`. Otherwise it is left to the step.
    """
    layout = instruction_set.product
    channels, segments, length = weights.shape
    padded = np.zeros(
        (round_up(channels, layout.width), segments, round_up(length, instruction_set.depth_multiple)),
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


def pack_scales(
    instruction_set: InstructionSet, bias: Array, multipliers: Array, shifts: Array, *, mode: str = "general"
) -> Array:
    """Each panel's `struct scales`, for the real factors multiplier * 2^(shift - 31), or for float32 ones.

    `mode` is that of the narrowing which reads them.
    """
    if multipliers.dtype == np.float32:
        multipliers = multipliers.view(np.int32)
    width = instruction_set.product.width
    columns = np.zeros((3, round_up(len(bias), width)), np.int64)
    columns[:, : len(bias)] = bias, multipliers, shifts
    bias, multipliers, shifts = columns.reshape(3, -1, width)
    if not instruction_set.x86_lanes:
        fields = [bias, multipliers, np.maximum(shifts, 0), np.minimum(shifts, 0)]
        return np.stack(fields, axis=1).astype(np.int32)
    if mode == "small":
        unused = np.zeros_like(bias)
        fields = [
            bias,
            multipliers,
            np.roll(multipliers, -1, axis=1),
            1 << -shifts,
            unused,
            1 - shifts,
            unused,
            unused,
        ]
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


def strip_period(instruction_set: InstructionSet, channels: int) -> int:
    """After how many strips a flat row is back at its first channel."""
    return channels // math.gcd(channels, instruction_set.depthwise.width)


def strip_channels(instruction_set: InstructionSet, channels: int) -> Array:
    """The channel of each accumulator over one period. x86 interleaves within 128-bit lanes."""
    strips = np.arange(strip_period(instruction_set, channels) * instruction_set.depthwise.width) % channels
    if not instruction_set.x86_lanes:
        return strips
    vectors = instruction_set.depthwise.width // (4 * instruction_set.x86_lanes)
    return strips.reshape(-1, instruction_set.x86_lanes, vectors, 4).transpose(0, 2, 1, 3).ravel()


def tap_order(instruction_set: InstructionSet, height: int, width: int) -> list[int]:
    """A kernel's taps in whole groups, with -1 as filling. Those of 3x3 are what output rows can share."""
    if (height, width, instruction_set.depthwise.group) == (3, 3, 4):
        return [0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1]
    if (height, width, instruction_set.depthwise.group) == (3, 3, 2):
        return [0, 1, 3, 4, 6, 7, 2, 5, -1, 8]
    return [*range(height * width), *[-1] * (-height * width % instruction_set.depthwise.group)]


def pack_depthwise(instruction_set: InstructionSet, weights: Array) -> Array:
    """From int16 [y, x, channel] to [strip, group, part, accumulator, tap].

    A weight beyond the range of int8 kernels is the sum of several parts.
    """
    layout = instruction_set.depthwise
    height, width, channels = weights.shape
    rest = np.concatenate([weights.reshape(-1, channels), np.zeros((1, channels), np.int16)])
    rest = rest[tap_order(instruction_set, height, width)][:, strip_channels(instruction_set, channels)]
    limits = np.iinfo(f"i{layout.operand_bytes}")
    parts: list[Array] = []
    while not parts or rest.any():
        parts.append(rest.clip(limits.min, limits.max))
        rest = rest - parts[-1]
    shape = (len(parts), -1, layout.group, strip_period(instruction_set, channels), layout.width)
    return np.array(parts, limits.dtype).reshape(shape).transpose(3, 1, 0, 4, 2)
