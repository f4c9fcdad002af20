"""Shares the few trials that may run at once among those who want them."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterator, Hashable

PLACES = 4
_KEPT_FOR_OTHERS = 2
"""An owner that has a place gets another only if this many then stay free."""


class FairTurns:
    """A free place goes to the waiting owner who has fewest, and among equals to each in turn."""

    def __init__(self) -> None:
        self._taken: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[asyncio.Event]] = {}
        """In the order in which the owners are due."""

    @contextlib.asynccontextmanager
    async def take(self, owner: Hashable) -> AsyncIterator[None]:
        granted = asyncio.Event()
        self._waiting.setdefault(owner, deque()).append(granted)
        try:
            self._grant()
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._taken -= Counter([owner])
            else:
                self._waiting[owner].remove(granted)
                if not self._waiting[owner]:
                    del self._waiting[owner]
            self._grant()

    def _grant(self) -> None:
        while self._waiting:
            owner = min(self._waiting, key=self._taken.__getitem__)
            if PLACES - self._taken.total() <= (_KEPT_FOR_OTHERS if self._taken[owner] else 0):
                return
            self._taken[owner] += 1
            queue = self._waiting.pop(owner)
            queue.popleft().set()
            if queue:
                self._waiting[owner] = queue
