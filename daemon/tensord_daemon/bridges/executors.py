"""Executors that requests borrow, so that each request in flight has buffers of its own."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensord
from tensord._model import executor_for
from tensord_shm.specs import Priority, Shape

_MOST_IDLE = 32
"""With this many, a caller who finds none of its own displaces the one that has waited longest."""


@dataclass(eq=False)
class _Idle:
    executor: tensord.Executor
    caller: str
    was_needed: bool = True
    """Since the last `trim`."""


class ExecutorPool:
    """Grows to the number of requests in flight, which its owner bounds. Any thread may use it.

    An executor serves one caller, so that the daemon knows whom to blame for inputs that end a worker.
    """

    def __init__(self, model: tensord.CompiledModel, priority: Priority) -> None:
        self._model = model
        self._priority = priority
        self._lock = threading.Lock()
        self._idle: list[_Idle] = []
        """The last is lent first."""

    @contextlib.contextmanager
    def borrow(self, caller: str) -> Iterator[tensord.Executor]:
        """An executor in which no earlier request has left any state of the model."""
        executor = self._take(caller) or executor_for(caller, self._model, self._priority)
        try:
            executor.reset_state()
            yield executor
        finally:
            with self._lock:
                # After a failure its next run may have to wait for an abandoned one, so it is lent last.
                self._idle.insert(len(self._idle) if executor.has_run else 0, _Idle(executor, caller))

    def trim(self, *, everything: bool = False) -> None:
        """Close the executors that were not needed since the last call, but for one."""
        with self._lock:
            surplus = (
                self._idle[:] if everything else [idle for idle in self._idle[:-1] if not idle.was_needed]
            )
            self._idle = [idle for idle in self._idle if idle not in surplus]
            for idle in self._idle:
                idle.was_needed = False
        for idle in surplus:
            idle.executor.close()

    def _take(self, caller: str) -> tensord.Executor | None:
        with self._lock:
            for idle in reversed(self._idle):
                if idle.caller == caller:
                    self._idle.remove(idle)
                    return idle.executor
            if len(self._idle) >= _MOST_IDLE:
                self._idle.pop(0).executor.close()
        return None


def shaped_input(executor: tensord.Executor, index: int, shape: Shape) -> NDArray[Any]:
    """An input's shared memory, resized if need be. Raises if the model cannot take the shape."""
    view = executor.get_input(index)
    if view.shape == shape:
        return view
    executor.set_input(index, np.broadcast_to(np.zeros((), view.dtype), shape))
    return executor.get_input(index)
