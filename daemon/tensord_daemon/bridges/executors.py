"""Executors that requests borrow, so that each request in flight has buffers of its own."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensord
from tensord_shm.specs import Priority, Shape


class ExecutorPool:
    """Grows to the number of requests in flight, which its owner bounds. Any thread may use it."""

    def __init__(self, model: tensord.CompiledModel, priority: Priority) -> None:
        self._model = model
        self._priority = priority
        self._lock = threading.Lock()
        self._idle: list[tensord.Executor] = []
        self._unneeded = 0
        """How many of the idle ones nobody has borrowed since the last `trim`."""

    @contextlib.contextmanager
    def borrow(self) -> Iterator[tensord.Executor]:
        """An executor in which no earlier request has left any state of the model."""
        with self._lock:
            executor = self._idle.pop() if self._idle else None
            self._unneeded = min(self._unneeded, len(self._idle))
        executor = executor or self._model.create_executor(priority=self._priority, burst=True)
        try:
            executor.reset_state()
            yield executor
        finally:
            with self._lock:
                # After a failure its next run may have to wait for an abandoned one, so it is lent last.
                self._idle.insert(len(self._idle) if executor.has_run else 0, executor)

    def trim(self, *, everything: bool = False) -> None:
        """Close the executors that were not needed since the last call, but for one."""
        with self._lock:
            count = len(self._idle) if everything else min(self._unneeded, len(self._idle) - 1)
            surplus, self._idle = self._idle[:count], self._idle[count:]
            self._unneeded = len(self._idle)
        for executor in surplus:
            executor.close()


def shaped_input(executor: tensord.Executor, index: int, shape: Shape) -> NDArray[Any]:
    """An input's shared memory, resized if need be. Raises if the model cannot take the shape."""
    view = executor.get_input(index)
    if view.shape == shape:
        return view
    executor.set_input(index, np.broadcast_to(np.zeros((), view.dtype), shape))
    return executor.get_input(index)
