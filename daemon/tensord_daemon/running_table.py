"""Memory that a worker's threads write and the supervisor reads: who is running what, and who crashed.

Reading it needs nothing from the worker, so it still speaks when that hangs with the GIL held, or is dead.

Each lane has a row of words for its present run. Each lane also has its signal stack here, and the threads that
carry out commands share one more. The kernel writes to a thread's signal stack only to deliver a signal, which in
a worker means a crash. So the one stack that is no longer all zeros tells which thread crashed.
"""

import ctypes
import mmap
import threading
from typing import NamedTuple

from tensord_shm import memory
from tensord_shm.memory import Descriptor

MODEL, SINCE, EXECUTOR, MAY_COMPILE, _THREAD = range(5)
"""The words of a row. A lane writes SINCE last when a run begins, and sets it to 0 when the run ends."""
SEVERAL_EXECUTORS = 0
"""The EXECUTOR of runs that were merged."""

_ROW_BYTES = 64
"""A cache line, so that lanes do not slow each other."""
_STACK_BYTES = 64 << 10
_SECTION_BYTES = _ROW_BYTES + _STACK_BYTES
_COMMANDS = 0
"""The section of the threads that carry out commands. Those of the lanes follow it."""


def executor_number(token: bytes) -> int:
    """As much of a token as fits a word."""
    return int.from_bytes(token[:8], "little")


class RunningEntry(NamedTuple):
    lane: int
    model: int
    since: int
    """Nanoseconds of CLOCK_MONOTONIC."""
    executor: int
    """Its `executor_number`, or SEVERAL_EXECUTORS."""
    thread: int
    """The kernel's number for the lane's thread."""
    may_compile: bool
    """Whether its shapes are new to an accelerator, whose runtime may then compile for minutes."""


class _SignalStack(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("flags", ctypes.c_int), ("size", ctypes.c_size_t))


class RunningTable:
    def __init__(self, file: Descriptor) -> None:
        self.file = file
        self._bytes = memoryview(mmap.mmap(file.fileno(), 0))
        self._lanes = range(len(self._bytes) // _SECTION_BYTES - 1)

    @classmethod
    def create(cls, lanes: int) -> "RunningTable":
        return cls(memory.allocate(_SECTION_BYTES * (lanes + 1)))

    # For the worker.

    @property
    def rows(self) -> int:
        return len(self._lanes)

    def row(self, lane: int) -> memoryview:
        start = (lane + 1) * _SECTION_BYTES
        return self._bytes[start : start + _ROW_BYTES].cast("Q")

    def enter_lane(self, lane: int) -> None:
        """A lane's own thread calls this before its first run."""
        self.row(lane)[_THREAD] = threading.get_native_id()
        self._use_stack(lane + 1)

    def enter_command(self) -> None:
        """Any other thread calls this before it calls into a runtime."""
        self._use_stack(_COMMANDS)

    # For the supervisor.

    def runs(self) -> list[RunningEntry]:
        rows = ((lane, self.row(lane).tolist()) for lane in self._lanes)
        return [
            RunningEntry(lane, row[MODEL], row[SINCE], row[EXECUTOR], row[_THREAD], bool(row[MAY_COMPILE]))
            for lane, row in rows
            if row[SINCE]
        ]

    def crashed_lanes(self) -> list[int]:
        return [lane for lane in self._lanes if self._was_used(lane + 1)]

    def a_command_crashed(self) -> bool:
        return self._was_used(_COMMANDS)

    def _stack(self, section: int) -> memoryview:
        start = section * _SECTION_BYTES + _ROW_BYTES
        return self._bytes[start : start + _STACK_BYTES]

    def _use_stack(self, section: int) -> None:
        """The handlers of `faulthandler`, which every worker enables, run on a thread's signal stack."""
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._stack(section)))
        ctypes.CDLL(None).sigaltstack(ctypes.byref(_SignalStack(address, 0, _STACK_BYTES)), None)

    def _was_used(self, section: int) -> bool:
        return self._stack(section).tobytes() != bytes(_STACK_BYTES)
