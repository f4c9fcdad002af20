"""Keeps the runs of different executors from racing on memory that the application gave to both.

A claim counts only while its run is going, and whoever meets it asks the runner whether that is so. So a claim
that an interrupt has left behind harms nobody.
"""

from collections.abc import Callable, Hashable, Mapping

from tensord_shm.errors import BusyError

_Claim = tuple[bool, Callable[[], bool]]
"""Whether the run writes the memory, and a way to ask whether it is still going."""


class Claims:
    """Those on one piece of memory, by their owners."""

    def __init__(self) -> None:
        self._by_owner: dict[Hashable, _Claim] = {}

    def remove(self, owner: Hashable) -> None:
        self._by_owner.pop(owner, None)

    def _check(self, owner: Hashable, writes: bool) -> None:
        for other, (other_writes, is_going) in self._by_owner.copy().items():
            if other is owner:
                continue
            if not is_going():
                self.remove(other)
            elif writes or other_writes:
                raise BusyError(
                    f"another executor's run in flight is {'writing' if other_writes else 'reading'} this "
                    "run's memory; wait for it, or use other memory"
                )


def claim_all(wanted: Mapping[Claims, bool], owner: Hashable, is_going: Callable[[], bool]) -> None:
    """Claim each piece, for writing where `wanted` says so, or none. The caller holds the session's `claiming`."""
    for claims, writes in wanted.items():
        if claims._by_owner:
            claims._check(owner, writes)
    for claims, writes in wanted.items():
        claims._by_owner[owner] = writes, is_going
