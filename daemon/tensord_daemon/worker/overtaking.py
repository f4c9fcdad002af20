"""Clears a core for a high run that has started while lower ones hold every lane.

The service has no capabilities, so a thread whose priority was lowered could not have it back. Which cores a
thread may use can be changed both ways, and harms no other process. So the lower runs are moved off the high
one's core while it lasts. They go on, side by side on the other cores, and on a single core they share it.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterable
from pathlib import Path

_current_core = ctypes.PyDLL(None).sched_getcpu


class RightOfWay:
    """Guarded by the dispatcher's lock. Threads are known by the kernel's numbers."""

    def __init__(self) -> None:
        self.overtakers: set[int] = set()
        self._former_cores: dict[int, set[int]] = {}
        """Of the threads that were moved."""
        self._displaced: dict[int, int] = {}
        """The threads that really were on a core when it was cleared, each with that core."""

    def begin(self, thread: int, lower_threads: Iterable[int]) -> None:
        """For the thread itself to call, before its high run."""
        if not self.overtakers:
            self._displaced.clear()
        self.overtakers.add(thread)
        core = _current_core()
        for lower in lower_threads:
            with contextlib.suppress(OSError):  # A core may go offline, or leave the cpuset, at any moment.
                cores = os.sched_getaffinity(lower)
                if core in cores and len(cores) > 1:
                    if _core_of(lower) == core:
                        self._displaced[lower] = core
                    os.sched_setaffinity(lower, cores - {core})
                    self._former_cores.setdefault(lower, cores)

    def end(self, thread: int) -> None:
        """After any run that ends while there are overtakers."""
        self.overtakers.discard(thread)
        self._displaced.pop(thread, None)
        for each in [thread] if self.overtakers else list(self._former_cores):
            if cores := self._former_cores.pop(each, None):
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(each, cores)

    def send_back(self) -> None:
        """Once the reply is out. Where the cleared core has other work, the kernel would take long to think of it."""
        while self._displaced and not self.overtakers:
            thread, core = self._displaced.popitem()
            with contextlib.suppress(OSError):
                if core in (cores := os.sched_getaffinity(thread)):
                    os.sched_setaffinity(thread, {core})
                    os.sched_setaffinity(thread, cores)


def _core_of(thread: int) -> int:
    after_name = Path(f"/proc/self/task/{thread}/stat").read_bytes().rpartition(b")")[2]
    return int(after_name.split()[36])
