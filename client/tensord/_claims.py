"""Keeps the runs of different executors from racing on memory that the application gave to both.

A claim counts only while its run is going, and whoever meets it asks the runner whether that is so. So a claim
that an interrupt has left behind harms nobody.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from tensord_shm.errors import BusyError


class Claim(NamedTuple):
    writes: bool
    is_in_use: Callable[[], bool]


class Claims:
    """Those on one piece of memory, by their owners."""

    def __init__(self) -> None:
        self._by_owner: dict[Hashable, Claim] = {}

    def check(self, owner: Hashable, writes: bool) -> None:
        for other, claim in self._by_owner.copy().items():
            if other is owner:
                continue
            if not claim.is_in_use():
                self._by_owner.pop(other, None)
            elif writes or claim.writes:
                raise BusyError(
                    f"another executor's run in flight is {'writing' if claim.writes else 'reading'} this "
                    "run's memory; wait for it, or use other memory"
                )

    def add(self, owner: Hashable, claim: Claim) -> None:
        self._by_owner[owner] = claim

    def remove(self, owner: Hashable) -> None:
        self._by_owner.pop(owner, None)


def claim_all(wanted: Mapping[Claims, bool], owner: Hashable, is_in_use: Callable[[], bool]) -> None:
    """Claim each piece, for writing where `wanted` says so, or none. The caller holds the session's `claiming`."""
    for claims, writes in wanted.items():
        claims.check(owner, writes)
    for claims, writes in wanted.items():
        claims.add(owner, Claim(writes, is_in_use))
