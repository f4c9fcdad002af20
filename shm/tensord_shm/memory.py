"""Shared memory as descriptors: nameless, reserved in full, and sealed so that nobody can shrink it."""

import contextlib
import errno
import fcntl
import functools
import mmap
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from tensord_shm import linux
from tensord_shm.errors import BudgetExceededError, BufferTooSmallError, InvalidArgumentError
from tensord_shm.text import size

_FIXED_SIZE = linux.F_SEAL_SHRINK | linux.F_SEAL_GROW | linux.F_SEAL_SEAL
_IMMUTABLE = _FIXED_SIZE | linux.F_SEAL_WRITE


class Descriptor:
    """Owns a file descriptor, and closes it when the last reference goes."""

    __slots__ = ("__del__", "_fd")

    def __init__(self, fd: int) -> None:
        self._fd = fd
        # Closes it the first time that it is called. It is made of C functions alone, because a KeyboardInterrupt
        # in a finalizer that is written in Python is swallowed, and the descriptor would stay open.
        self.__del__ = functools.partial(next, map(os.close, [fd] if fd >= 0 else []), None)

    def fileno(self) -> int:
        return self._fd

    def size(self) -> int:
        info = os.fstat(self._fd)
        # A dma-buf tells its size only to lseek, which would move the offset of anything else.
        return info.st_size or (os.lseek(self._fd, 0, os.SEEK_END) if is_dma_buf(self) else 0)

    def view(self) -> memoryview:
        """All the bytes of an immutable file."""
        if not (nbytes := self.size()):
            return memoryview(b"")
        # Before Linux 6.7 a write-sealed memfd refuses MAP_SHARED even for reading.
        return memoryview(mmap.mmap(self._fd, nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ))

    def close(self) -> None:
        self._fd = -1
        self.__del__()


def require_spare_descriptors(any_open: int, count: int) -> None:
    """Raise OSError unless this process can open so many more."""
    with contextlib.ExitStack() as spares:
        for _ in range(count):
            spares.callback(os.close, os.dup(any_open))


def allocate(nbytes: int) -> Descriptor:
    memory = create("tensord")
    reserve(memory, nbytes)
    fcntl.fcntl(memory, linux.F_ADD_SEALS, _FIXED_SIZE)
    return memory


def for_one_writer(nbytes: int) -> tuple[Descriptor, mmap.mmap]:
    """Memory that can be written through this mapping alone, whoever gets its descriptor. It has no pages yet."""
    file = create("tensord-frame")
    os.ftruncate(file.fileno(), nbytes)
    mapping = mmap.mmap(file.fileno(), nbytes)
    fcntl.fcntl(file, linux.F_ADD_SEALS, _FIXED_SIZE | linux.F_SEAL_FUTURE_WRITE)
    return file, mapping


def reserve(memory: Descriptor, nbytes: int) -> None:
    """Make its pages exist, so that a shortage is an error here and not a SIGBUS later."""
    try:
        os.posix_fallocate(memory.fileno(), 0, nbytes)
    except OSError as error:
        raise BudgetExceededError(f"the system cannot reserve {size(nbytes)}: {error.strerror}") from None


def create(name: str) -> Descriptor:
    return Descriptor(linux.memfd_create(name))


def freeze(file: Descriptor) -> Descriptor:
    fcntl.fcntl(file, linux.F_ADD_SEALS, _IMMUTABLE)
    return file


def immutable(chunks: Iterable[bytes | memoryview]) -> Descriptor:
    """A file of these bytes that nobody can change."""
    file = create("tensord-file")
    with open(file.fileno(), "wb", closefd=False) as writer:
        writer.writelines(chunks)
    return freeze(file)


def _seals(file: Descriptor) -> int:
    try:
        return fcntl.fcntl(file, linux.F_GET_SEALS)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF):
            raise
        return 0


def is_immutable(file: Descriptor) -> bool:
    wanted = linux.F_SEAL_SHRINK | linux.F_SEAL_GROW | linux.F_SEAL_WRITE
    return _seals(file) & wanted == wanted


def is_in_ram(file: Descriptor) -> bool:
    """Whether it is a sealed memfd or a file of tmpfs, which has seals too."""
    return bool(_seals(file))


def is_dma_buf(file: Descriptor) -> bool:
    return "\nexp_name:" in Path(f"/proc/self/fdinfo/{file.fileno()}").read_text()


def cannot_vanish(memory: Descriptor) -> bool:
    """Whether every page of a mapping is sure to stay, whatever another holder does."""
    if _seals(memory) & linux.F_SEAL_SHRINK:
        # A hole punched into huge pages may not be filled again.
        return os.fstatvfs(memory.fileno()).f_bsize == mmap.PAGESIZE
    return is_dma_buf(memory)


def is_write_sealed(memory: Descriptor) -> bool:
    """Before Linux 6.7 such memory refuses MAP_SHARED even for reading. It cannot change, so MAP_PRIVATE will do."""
    return bool(_seals(memory) & linux.F_SEAL_WRITE)


def refuses_new_writers(memory: Descriptor) -> bool:
    return bool(_seals(memory) & (linux.F_SEAL_WRITE | linux.F_SEAL_FUTURE_WRITE))


def is_writable(memory: Descriptor) -> bool:
    opened_for = fcntl.fcntl(memory, fcntl.F_GETFL) & os.O_ACCMODE
    return opened_for == os.O_RDWR and not refuses_new_writers(memory)


def check_window(memory: Descriptor, offset: int, nbytes: int) -> None:
    """Raise unless the descriptor is memory that holds these bytes."""
    if offset < 0 or nbytes <= 0:
        raise InvalidArgumentError(
            f"memory needs a positive size and an offset from 0, not {nbytes} at {offset}"
        )
    if not stat.S_ISREG(os.fstat(memory.fileno()).st_mode) and not is_dma_buf(memory):
        raise InvalidArgumentError(
            "the descriptor is not memory: pass a memfd, a shared segment or a dma-buf"
        )
    if offset + nbytes > (total := memory.size()):
        raise BufferTooSmallError(f"the memory has {total} bytes, too few for {nbytes} at offset {offset}")
