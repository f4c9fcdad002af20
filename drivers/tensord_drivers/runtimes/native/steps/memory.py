"""Where each activation lies in an instance's arena."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensord_native.packing import round_up
from tensord_shm.specs import ALIGNMENT

MAX_FITTED = 2048
"""Fitting takes quadratic time, so only this many of the largest buffers are packed tightly."""


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int
    """Steps, both included."""


def place(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Offsets at which no two that are alive together overlap, and the arena's size."""
    order = sorted(range(len(lifetimes)), key=lambda index: -lifetimes[index].nbytes)
    large, size = _fit([lifetimes[index] for index in order[:MAX_FITTED]])
    small, size = _recycle([lifetimes[index] for index in order[MAX_FITTED:]], size)
    return [offset for _, offset in sorted(zip(order, large + small, strict=True))], size


def _fit(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each in turn goes into the lowest gap that holds it."""
    firsts = np.array([each.first for each in lifetimes])
    lasts = np.array([each.last for each in lifetimes])
    starts, ends = np.zeros((2, len(lifetimes)), np.int64)
    for index, (nbytes, first, last) in enumerate(lifetimes):
        rivals = np.flatnonzero((firsts[:index] <= last) & (lasts[:index] >= first))
        rivals = rivals[starts[rivals].argsort()]
        gap_starts = np.concatenate([[0], np.maximum.accumulate(ends[rivals])])
        fits = np.append(starts[rivals] - gap_starts[:-1] >= nbytes, True)
        starts[index] = gap_starts[fits.argmax()]
        ends[index] = starts[index] + round_up(nbytes, ALIGNMENT)
    return starts.tolist(), int(ends.max(initial=0))


def _recycle(lifetimes: Sequence[Lifetime], end: int) -> tuple[list[int], int]:
    """From `end` on, in blocks whose sizes are powers of two, each reused once its tenant is dead."""
    offsets = [0] * len(lifetimes)
    blocks: dict[int, list[tuple[int, int]]] = defaultdict(list)  # By size, heaps of last step and offset.
    for index, (nbytes, first, last) in sorted(enumerate(lifetimes), key=lambda item: item[1].first):
        size = max(1 << (nbytes - 1).bit_length(), ALIGNMENT)
        if blocks[size] and blocks[size][0][0] < first:
            _, offsets[index] = heapq.heappop(blocks[size])
        else:
            offsets[index], end = end, end + size
        heapq.heappush(blocks[size], (last, offsets[index]))
    return offsets, end
