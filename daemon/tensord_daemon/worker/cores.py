"""Which cores run what, on a processor with fast and slow ones.

Left to itself, the kernel may start a run on a core three times slower while a fast one is idle. And a run with
threads on both kinds waits, at every layer, for the slow ones.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

from tensord_daemon.machine_limits import fast_and_slow_cores


class Cores:
    """Any thread may use it. Threads are bound to a kind of core, and the kernel chooses among those."""

    def __init__(self, fast: set[int], slow: set[int]) -> None:
        self._fast, self._slow = fast, slow
        self._threads_on_fast = 0
        self._lock = threading.Lock()

    def home_of(self, threads: int) -> set[int]:
        """Where a model with several threads always runs: on the fastest kind that has enough cores, if any has."""
        return next(
            (kind for kind in (self._fast, self._slow) if threads <= len(kind)), self._fast | self._slow
        )

    @contextlib.contextmanager
    def running(self, threads: int, *, overtakes: bool = False) -> Iterator[None]:
        """Around a run. One with a single thread takes a fast core while any is free.

        One that overtakes stays where it is, on the core that was cleared for it.
        """
        if overtakes and threads == 1:
            yield
            return
        with self._lock:
            must_yield = threads == 1 and self._threads_on_fast >= len(self._fast)
            kind = self._slow if must_yield else self.home_of(threads)
            on_fast = min(threads, len(kind & self._fast))
            self._threads_on_fast += on_fast
        try:
            _bind_to(kind)
            yield
        finally:
            with self._lock:
                self._threads_on_fast -= on_fast


@functools.cache
def unequal_cores() -> Cores | None:
    """None where all the cores of this process are alike."""
    fast, slow = fast_and_slow_cores(os.sched_getaffinity(os.getpid()))
    return Cores(fast, slow) if slow else None


@contextlib.contextmanager
def at_home(threads: int) -> Iterator[None]:
    """Around compiling a model or making an instance of it. The threads that a runtime starts inherit the cores."""
    cores, before = unequal_cores(), os.sched_getaffinity(0)
    if cores and threads > 1:
        _bind_to(cores.home_of(threads))
    try:
        yield
    finally:
        _bind_to(before)


def _bind_to(cores: set[int]) -> None:
    """Of the calling thread."""
    if cores != os.sched_getaffinity(0):
        with contextlib.suppress(OSError):  # They have gone offline since, or left the cpuset.
            os.sched_setaffinity(0, cores)
