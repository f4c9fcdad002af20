"""Blocking calls from the event loop, at half the cost of `run_in_executor` and its two chained futures."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")


class Threads:
    """Starts them as they are needed. They never keep the process from exiting."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._started = self._calls = 0
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]] = queue.SimpleQueue()

    async def call(self, function: Callable[[], _T]) -> _T:
        if self._started <= self._calls < self._limit:
            threading.Thread(target=self._work, daemon=True).start()
            self._started += 1
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._calls += 1
        self._jobs.put((function, future))
        try:
            return await future
        finally:
            self._calls -= 1
            del future  # An error's traceback would hold it, and it the error, and so the request's body.

    def _work(self) -> None:
        while True:
            _perform(*self._jobs.get())


def _perform(function: Callable[[], _T], future: "asyncio.Future[_T]") -> None:
    result: Any
    try:
        result, failed = function(), False
    except Exception as error:
        result, failed = error, True
    with contextlib.suppress(RuntimeError):  # The loop has ended.
        future.get_loop().call_soon_threadsafe(_settle, future, result, failed)
    del future, result


def _settle(future: "asyncio.Future[Any]", result: Any, failed: bool) -> None:
    if not future.cancelled():
        future.set_exception(result) if failed else future.set_result(result)
