"""Tells which subscribers still have a frame, whatever they have answered.

Each gets the frame's memory opened anew, with a shared lock on the byte that has the subscriber's number. Such a lock
hinders nobody, and the kernel drops it with the last descriptor or mapping that came from that opening.
"""

import fcntl
import os
import struct

from tensord_shm import linux
from tensord_shm.memory import Descriptor

_FLOCK = struct.Struct("hhqqi0q")
"""The kind of lock, what its start counts from, its start, its length, and a process."""


def lend(file: Descriptor, subscriber: int) -> Descriptor:
    try:
        loan = Descriptor(os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY | os.O_CLOEXEC))
        fcntl.fcntl(loan, linux.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, subscriber, 1, 0))
    except OSError:  # No subscriber should go without its frame because another has locked the file.
        return file
    return loan


def is_kept(file: Descriptor) -> bool:
    return _lock_within(file, 0, 0) is not None


def is_kept_by(file: Descriptor, subscriber: int) -> bool:
    return _lock_within(file, subscriber, 1) == (subscriber, 1)


def _lock_within(file: Descriptor, start: int, length: int) -> tuple[int, int] | None:
    """The start and the length of any one lock there. A length of 0 has no end."""
    try:
        found = fcntl.fcntl(
            file, linux.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
        )
    except OSError:  # A sandbox that imitates Linux may lack these locks.
        return None
    kind, _, start, length, _ = _FLOCK.unpack(found)
    return None if kind == fcntl.F_UNLCK else (start, length)
