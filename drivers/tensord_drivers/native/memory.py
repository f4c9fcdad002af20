"""Where each activation lies in an instance's arena."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensord_native.packing import round_up
from tensord_shm.specs import ALIGNMENT


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int
    """Steps, both included."""


def place(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Offsets at which no two that are alive together overlap, and the arena's size.

    The largest go first, each into the lowest gap that holds it.
    """
    order = sorted(range(len(lifetimes)), key=lambda index: -lifetimes[index].nbytes)
    firsts = np.array([lifetimes[index].first for index in order])
    lasts = np.array([lifetimes[index].last for index in order])
    starts, ends = np.zeros((2, len(order)), np.int64)
    offsets = [0] * len(order)
    for rank, index in enumerate(order):
        nbytes, first, last = lifetimes[index]
        rivals = np.flatnonzero((firsts[:rank] <= last) & (lasts[:rank] >= first))
        rivals = rivals[starts[rivals].argsort()]
        gap_starts = np.concatenate([[0], np.maximum.accumulate(ends[rivals])])
        fits = np.append(starts[rivals] - gap_starts[:-1] >= nbytes, True)
        offsets[index] = starts[rank] = int(gap_starts[fits.argmax()])
        ends[rank] = starts[rank] + round_up(nbytes, ALIGNMENT)
    return offsets, int(ends.max(initial=0))
