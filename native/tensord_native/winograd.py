"""The weights' side of Winograd's method. engine/kernels/winograd.h has the inputs' and the outputs'."""

import numpy as np

from tensord_native.engine import InstructionSet
from tensord_native.packing import Array, round_up

TILE_SIDE = 4
POINTS = {1: 36, 2: 81}
"""The matrix products of one tile, by stride."""
WEIGHT_POINTS = 36
"""With a stride of 2, some points share their weights."""

_SPARE_BITS = {1: 6, 2: 2}
"""The sums come out 9 * 2^this times too large."""


def is_exact(weights: Array, stride: int) -> bool:
    """Whether int16 weights [output channel, y, x, input channel] are sure to give the exact sums.

    Each weight has to fit int16 once it is transformed, and each sum has to survive the loss of its upper bits.
    """
    flat = weights.reshape(len(weights), -1)
    largest_sum = 128 * (np.abs(flat).sum(1, np.int64) + np.abs(flat.sum(1, np.int64))).max()
    if largest_sum >= 1 << (31 - _SPARE_BITS[stride]):
        return False
    # No transform makes a weight more than 144 times as large.
    return bool(
        np.abs(flat).max() < 2**15 // 144
        or np.abs(_transform(weights.astype(np.int32), stride)).max() < 2**15
    )


def _transform_line(taps: Array, stride: int) -> Array:
    """Along the first axis: the taps as a polynomial's values at the points, times whole factors."""
    a, b, c = taps
    if stride == 1:
        # The last is a quarter of what it should be, so that it fits. The outputs' transform makes up for that.
        return np.stack(
            [6 * a, -4 * (a + b + c), -4 * (a - b + c), a + 2 * b + 4 * c, a - 2 * b + 4 * c, 6 * c]
        )
    return np.stack([3 * a, -3 * (a + c), c - a, a + 2 * c, 6 * c, 6 * b])


def _transform(weights: Array, stride: int) -> Array:
    """From [any, y, x, ...] to [y, x, any, ...]."""
    across = _transform_line(np.ascontiguousarray(np.moveaxis(weights, (2, 1), (0, 1))), stride)
    return _transform_line(across.swapaxes(0, 1), stride)


def pack_weights(instruction_set: InstructionSet, weights: Array, stride: int) -> Array:
    """From int16 [output channel, y, x, input channel] to [panel, y, x, step, channel, group]."""
    width, layout = instruction_set.product.width, instruction_set.winograd
    channels, _, _, depth = weights.shape
    padded = np.zeros((round_up(channels, width), 3, 3, round_up(depth, layout.block)), np.int16)
    padded[:channels, :, :, :depth] = weights
    panels = padded.reshape(len(padded) // width, width, 3, 3, -1, layout.group).transpose(0, 2, 3, 4, 1, 5)
    return np.moveaxis(_transform(panels, stride), 2, 0)
