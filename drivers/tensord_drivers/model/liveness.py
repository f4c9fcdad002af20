"""How much memory a run's tensors take at a time."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

_Named = TypeVar("_Named", bound=Hashable)


def live_bytes(uses: Sequence[Iterable[_Named]], sizes: Mapping[_Named, int]) -> list[int]:
    """For each step, given the tensors that it uses. Those in `sizes` count, from their first use to their last."""
    spans: dict[_Named, list[int]] = {}
    for step, keys in enumerate(uses):
        for key in keys:
            spans.setdefault(key, [step, step])[1] = step
    changes = [0] * (len(uses) + 1)
    for key, (first, last) in spans.items():
        changes[first] += sizes.get(key, 0)
        changes[last + 1] -= sizes.get(key, 0)
    return list(itertools.accumulate(changes[:-1]))
