"""The Linux calls and constants that some builds of Python lack, or have too old.

Python has `os.memfd_create`, `os.pidfd_open` and `fcntl.F_SEAL_*` only if the C
library that it was built against did. conda-forge builds against an old one. So all of tensord makes these calls
here, through the C library that is really loaded.
"""

import ctypes
import os

F_OFD_GETLK = 36
F_OFD_SETLK = 37
F_ADD_SEALS = 1033
F_GET_SEALS = 1034
F_SEAL_SEAL = 0x01
F_SEAL_SHRINK = 0x02
F_SEAL_GROW = 0x04
F_SEAL_WRITE = 0x08
F_SEAL_FUTURE_WRITE = 0x10

SOMAXCONN = 4096
"""The backlog of a listening socket. conda-forge's `socket.SOMAXCONN` is 128, which one hasty client can fill."""

MADV_HUGEPAGE = 14

_MFD_CLOEXEC = 0x1
_MFD_ALLOW_SEALING = 0x2

# glibc wraps it only from 2.36. Its number is the same on x86, Arm and RISC-V.
_SYS_PIDFD_OPEN = 434

_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    """An empty file in memory that can be sealed, and that is closed on exec."""
    return _checked(_libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def pidfd_open(pid: int) -> int:
    """A descriptor that stands for this very process, and becomes readable when it ends."""
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
