"""A page that a worker's threads write and the supervisor reads: which model each has been running since when.

It needs nothing from the worker, so it still speaks when that hangs with the GIL held, or is dead.
"""

import mmap
from typing import NamedTuple

from tensord_shm import memory
from tensord_shm.memory import Descriptor

_WORD_BYTES = 8


class Running(NamedTuple):
    model: int
    since: int
    """Nanoseconds of CLOCK_MONOTONIC."""


class RunningTable:
    def __init__(self, file: Descriptor) -> None:
        self.file = file
        self._words = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")

    @classmethod
    def create(cls, rows: int) -> "RunningTable":
        return cls(memory.allocate(2 * _WORD_BYTES * rows))

    def row(self, index: int) -> memoryview:
        """A thread's words: the model, then the time it began, which is written last and is 0 when idle."""
        return self._words[2 * index : 2 * index + 2]

    def running(self) -> list[Running]:
        words = self._words.tolist()
        return [Running(model, since) for model, since in zip(words[::2], words[1::2], strict=True) if since]
