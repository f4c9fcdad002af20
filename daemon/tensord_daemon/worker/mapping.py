"""Clients' memory, as the worker maps it."""

import ctypes
import fcntl
import mmap
import os
import resource
import struct
import weakref

from tensord_daemon.worker.regions import MappedRegion, Pages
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


def _zeroed_pages(length: int, protection: int) -> Pages:
    pages = Pages(_map(None, length, protection, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), length)
    weakref.finalize(pages, _libc.munmap, pages.address, length).atexit = False
    return pages


class Mapping:
    """A window on a descriptor. It stays mapped for as long as any part of `region`, or array of one, lives.

    A page of zeros follows it, because XNNPACK and others read a little past the end of a tensor.
    """

    def __init__(self, file: Descriptor, offset: int, nbytes: int) -> None:
        self.writable = memory.is_writable(file)
        self.dma_buf = file if memory.is_dma_buf(file) else None
        self.nbytes = nbytes
        self._pinned = False

        lead = offset % mmap.PAGESIZE
        length = lead + nbytes + -(lead + nbytes) % mmap.PAGESIZE
        pages = _zeroed_pages(length + mmap.PAGESIZE, mmap.PROT_READ)
        self.address = pages.address + lead
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if self.writable else 0)
        # A private mapping that is never written follows the file, and old kernels allow no other once sealed.
        sharing = mmap.MAP_SHARED if self.writable or self.dma_buf else mmap.MAP_PRIVATE
        _map(pages.address, length, protection, sharing | _MAP_FIXED, file.fileno(), offset - lead)
        self.region = MappedRegion(pages, self.address, nbytes)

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


def zeroed_region(nbytes: int) -> MappedRegion:
    """Memory of the worker's own, with the alignment and the slack that drivers are promised."""
    pages = _zeroed_pages(nbytes + mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
    return MappedRegion(pages, pages.address, nbytes)
