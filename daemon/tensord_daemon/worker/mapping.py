"""Clients' memory, as the worker maps it."""

import ctypes
import fcntl
import mmap
import os
import resource
import struct
import weakref

import numpy as np
from numpy.typing import NDArray

from tensord_shm import memory
from tensord_shm.errors import BudgetExceededError
from tensord_shm.memory import Descriptor
from tensord_shm.text import size

# Python's mmap can neither place a mapping nor lock it.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
]
_libc.munmap.argtypes = _libc.mlock.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value

_DMA_BUF_IOCTL_SYNC = 0x40086200
_DMA_BUF_SYNC_READ, _DMA_BUF_SYNC_WRITE, _DMA_BUF_SYNC_END = 1, 2, 4


def _map(address: int | None, length: int, protection: int, flags: int, fd: int = -1, offset: int = 0) -> int:
    mapped: int = _libc.mmap(address, length, protection, flags, fd, offset)
    if mapped == _MAP_FAILED:
        raise BudgetExceededError(f"the worker cannot map {size(length)}: {os.strerror(ctypes.get_errno())}")
    return mapped


class Mapping:
    """A window on a descriptor. It stays mapped for as long as any view of `array` lives.

    A page of zeros follows it, because XNNPACK and others read a little past the end of a tensor.
    """

    def __init__(self, file: Descriptor, offset: int, nbytes: int) -> None:
        self.writable = memory.is_writable(file)
        self.dma_buf = file if memory.is_dma_buf(file) else None
        self.nbytes = nbytes
        self._pinned = False

        lead = offset % mmap.PAGESIZE
        length = lead + nbytes + -(lead + nbytes) % mmap.PAGESIZE
        base = _map(None, length + mmap.PAGESIZE, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.address = base + lead
        owner = _Pages(self.address, nbytes)
        weakref.finalize(owner, _libc.munmap, base, length + mmap.PAGESIZE).atexit = False
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if self.writable else 0)
        # A private mapping that is never written follows the file, and old kernels allow no other once sealed.
        sharing = mmap.MAP_SHARED if self.writable or self.dma_buf else mmap.MAP_PRIVATE
        _map(base, length, protection, sharing | _MAP_FIXED, file.fileno(), offset - lead)
        self.array: NDArray[np.uint8] = np.asarray(owner)

    def pin(self) -> None:
        if not self._pinned and _libc.mlock(self.address, self.nbytes):
            limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
            raise BudgetExceededError(
                f"pin_memory cannot lock {size(self.nbytes)} more in RAM: {os.strerror(ctypes.get_errno())}; "
                f"the daemon may lock {size(limit)} in all. Raise LimitMEMLOCK= or ulimit -l"
            )
        self._pinned = True

    def sync(self, *, end: bool) -> None:
        """Bracket the CPU's use of a dma-buf, so that its caches agree with the device that shares it."""
        assert self.dma_buf is not None
        access = _DMA_BUF_SYNC_READ | (_DMA_BUF_SYNC_WRITE if self.writable else 0)
        fcntl.ioctl(self.dma_buf, _DMA_BUF_IOCTL_SYNC, struct.pack("Q", access | (_DMA_BUF_SYNC_END * end)))


class _Pages:
    """The base object of the arrays."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (address, False),
        }


def zeroed_pages(nbytes: int) -> NDArray[np.uint8]:
    """Zeroed memory of the worker's own, with the alignment and the slack that drivers are promised."""
    return np.frombuffer(mmap.mmap(-1, nbytes + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)[:nbytes]
