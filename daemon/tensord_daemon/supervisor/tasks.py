"""Work that goes on in the background."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from tensord_shm.errors import WorkerLostError

log = logging.getLogger(__name__)

_ATTEMPTS = 5

_T = TypeVar("_T")
_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """Start a task that nobody need wait for: the loop itself would let it be collected, and its error be lost."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("a background task failed: %r", error, exc_info=error)


async def succeeded(future: asyncio.Future[Any]) -> bool:
    """Wait for the outcome, without raising its error and without cancelling it when cancelled."""
    await asyncio.wait([future])
    return not future.cancelled() and future.exception() is None


async def despite_worker_deaths(attempt: Callable[[], Awaitable[_T]]) -> _T:
    """Begin again, a few times, if a worker dies meanwhile."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(WorkerLostError):
            return await attempt()
    return await attempt()
