"""Memory that the application and the worker both map."""

from __future__ import annotations

import contextlib
import errno
import mmap
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import posix_ipc
from numpy.typing import ArrayLike, NDArray

from tensord import _pictures
from tensord._calls import Call
from tensord._claims import Claims
from tensord._link.connection import ControlConnection
from tensord._link.control_thread import Handle
from tensord._link.session import DaemonSession
from tensord._owner import Closeable
from tensord._preprocess import frame_array
from tensord_shm import memory
from tensord_shm.errors import (
    BudgetExceededError,
    BufferTooSmallError,
    InvalidArgumentError,
    InvalidStateError,
    NotFoundError,
    PermissionDeniedError,
    as_error,
    typed_system_errors,
)
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import control
from tensord_shm.protocol.frames import FrameLayout
from tensord_shm.specs import ALIGNMENT


def whole_number(name: str, value: Any, low: int = 0) -> int:
    with contextlib.suppress(TypeError):
        if low <= (number := operator.index(value)) < 2**62:
            return number
    raise InvalidArgumentError(f"{name} must be a whole number from {low} to 2**62, not {value!r}")


class Region:
    """Memory that the daemon knows. It is freed there when the last reference to this goes."""

    def __init__(self, handle: Handle, file: Descriptor, offset: int, nbytes: int) -> None:
        self.handle = handle
        self.array = map_file(file, offset, nbytes)
        self.claims = Claims()
        self._file = file
        self._offset = offset

    @classmethod
    def allocate(cls, session: DaemonSession, nbytes: int, call: Call | None = None) -> Region:
        def work(connection: ControlConnection) -> Region:
            handle = session.control.new_handle()
            _, files = connection.call(control.Allocate(memory=handle.number, nbytes=nbytes), control.Done)
            handle.known_to = connection
            region = session.memories[handle.number] = cls(handle, files[0], 0, nbytes)
            return region

        return session.call(work, call)

    @classmethod
    def share(cls, session: DaemonSession, file: Descriptor, offset: int, nbytes: int) -> Region:
        def work(connection: ControlConnection) -> Region:
            region = cls(session.control.new_handle(), file, offset, nbytes)
            region.restore(connection)
            session.memories[region.handle.number] = region
            return region

        return session.call(work)

    def restore(self, connection: ControlConnection) -> None:
        if self.handle.known_to is not connection:
            number = self.handle.number
            request = control.ImportMemory(memory=number, nbytes=self.array.nbytes, offset=self._offset)
            connection.call(request, control.Done, [self._file])
            self.handle.known_to = connection


class _Foreign:
    """Memory that the worker must not map. Copies go through its descriptor, which cannot raise SIGBUS."""

    def __init__(self, file: Descriptor, offset: int, nbytes: int) -> None:
        self.array = map_file(file, offset, nbytes)
        self._file = file
        self._offset = offset
        self._copy_by_mapping = memory.cannot_vanish(file)

    def read_into(self, shadow: NDArray[np.uint8]) -> None:
        if self._copy_by_mapping:
            shadow[...] = self.array[: shadow.nbytes]
        elif os.preadv(self._file.fileno(), [shadow.data], self._offset) < shadow.nbytes:
            raise BufferTooSmallError("imported memory has shrunk since it was imported")

    def write_from(self, shadow: NDArray[np.uint8]) -> None:
        if self._copy_by_mapping:
            self.array[: shadow.nbytes] = shadow
            return
        with contextlib.suppress(OSError):
            if os.pwrite(self._file.fileno(), shadow.data, self._offset) == shadow.nbytes:
                return
        raise BudgetExceededError("cannot write an output to imported memory: it has no room left")


class Memory(Closeable):
    """Bytes that the worker reads and writes in place. Runtime and Executor make it."""

    def __init__(self, session: DaemonSession, region: Region, foreign: _Foreign | None = None) -> None:
        self._session = session
        self._region: Region | None = region
        self._foreign = foreign
        self._nbytes = region.array.nbytes
        self._zero_copy = foreign is None

    @property
    def array(self) -> NDArray[np.uint8]:
        """The bytes, flat. An array stays valid after `close`."""
        region = self._open()
        return (self._foreign or region).array

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def zero_copy(self) -> bool:
        """False for imported memory that has to be copied for each run."""
        return self._zero_copy

    def close(self) -> None:
        """Give the memory back, once no run is using it."""
        self._region = self._foreign = None

    def __repr__(self) -> str:
        return f"<tensord.Memory of {self._nbytes} bytes{'' if self._region else ', closed'}>"

    def _before_reading(self, nbytes: int) -> None:
        if foreign := self._foreign:
            foreign.read_into(self._open().array[:nbytes])

    def _after_writing(self, nbytes: int) -> None:
        if foreign := self._foreign:
            foreign.write_from(self._open().array[:nbytes])

    def _open(self) -> Region:
        if (region := self._region) is None:
            raise InvalidStateError("the memory is closed; bind other memory in its place")
        return region


class KeptMemory(Memory):
    """A read-only view of a stream's frame. A weak reference to `array` dies with the last view of it."""

    def __init__(self, session: DaemonSession, region: Region) -> None:
        super().__init__(session, region)
        self._array = np.frombuffer(region.array.data.toreadonly(), np.uint8)

    @property
    def array(self) -> NDArray[np.uint8]:
        return self._array


class CameraMemory(Memory):
    """A picture that came from a camera, or goes to one. The daemon is told of it only once a run needs it.

    `file` is what `array` maps. Without one, the array is a private copy.
    """

    def __init__(self, session: DaemonSession, array: NDArray[np.uint8], file: Descriptor | None) -> None:
        self._session = session
        self._region = self._foreign = None
        self._nbytes = array.nbytes
        self._zero_copy = file is not None
        self._array = array
        self._file = file

    @property
    def array(self) -> NDArray[np.uint8]:
        return self._array

    def _open(self) -> Region:
        if self._region is None:
            if self._file:
                region = Region.share(self._session, self._file, 0, self._nbytes)
            else:
                region = Region.allocate(self._session, self._nbytes)
                region.array[...] = self._array
            self._region = region
        return self._region


class Frame(Closeable):
    """A picture in shared memory, as a camera or a decoder delivers it."""

    def __init__(self, memory: Memory, layout: FrameLayout, *, owns_memory: bool) -> None:
        frame_array(layout, memory.array)  # Refuses memory that is too small.
        self._memory: Memory | None = memory
        self._layout = layout
        self._owns_memory = owns_memory
        self._zero_copy = memory.zero_copy

    @property
    def array(self) -> NDArray[np.uint8]:
        """(height, width, channels) for a packed format, and (height * 3 / 2, stride) for nv12 and its kin."""
        return frame_array(self._layout, self._open().array)

    @property
    def width(self) -> int:
        return self._layout.width

    @property
    def height(self) -> int:
        return self._layout.height

    @property
    def format(self) -> str:
        return self._layout.format

    @property
    def stride(self) -> int:
        """Bytes from one row to the next, in the first plane."""
        return self._layout.strides[0]

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def zero_copy(self) -> bool:
        return self._zero_copy

    def to_rgb(self) -> NDArray[np.uint8]:
        """A copy, as (height, width, 3)."""
        return np.array(_pictures.to_image(self._layout, self._open().array))

    def to_jpeg(self, box: Sequence[int] | None = None) -> bytes:
        """The picture, or the part (x0, y0, x1, y1) of it, as a JPEG file."""
        return _pictures.to_jpeg(self._layout, self._open().array, box)

    def close(self) -> None:
        """Memory that was passed to `import_frame` stays open."""
        memory, self._memory = self._memory, None
        if memory and self._owns_memory:
            memory.close()

    def __repr__(self) -> str:
        return f"<tensord.Frame {self.width}x{self.height} {self.format}>"

    def _open(self) -> Memory:
        if (memory := self._memory) is None:
            raise InvalidStateError("the frame is closed; set another in its place")
        return memory


def fill(frame: Frame, picture: ArrayLike, taker: str) -> None:
    """Copy a picture into a frame. `taker` is for the message."""
    pixels, target = np.asarray(picture), frame.array
    if pixels.dtype != np.uint8 or target.shape not in (pixels.shape, (*pixels.shape, 1)):
        given = f"{pixels.dtype} {pixels.shape}" if pixels.ndim else type(picture).__name__
        raise InvalidArgumentError(f"this {taker} takes uint8 {target.shape}, not {given}")
    target[...] = pixels.reshape(target.shape)


def allocate(session: DaemonSession, nbytes: int) -> Memory:
    shared = Memory(session, Region.allocate(session, whole_number("nbytes", nbytes, 1)))
    session.adopt(shared)
    return shared


def import_memory(session: DaemonSession, fd_or_name: int | str, nbytes: int, offset: int) -> Memory:
    nbytes, offset = whole_number("nbytes", nbytes, 1), whole_number("offset", offset)
    file = _open_segment(fd_or_name) if isinstance(fd_or_name, str) else _duplicate(fd_or_name)
    with typed_system_errors():
        memory.check_window(file, offset, nbytes)
        trusted = memory.cannot_vanish(file) or session.control.welcome.trusts_unsealed_memory
        if trusted and not offset % ALIGNMENT:
            shared = Memory(session, Region.share(session, file, offset, nbytes))
        else:
            shared = Memory(session, Region.allocate(session, nbytes), _Foreign(file, offset, nbytes))
    session.adopt(shared)
    return shared


def _duplicate(fd: int) -> Descriptor:
    try:
        return Descriptor(os.dup(whole_number("a descriptor", fd)))
    except (OSError, OverflowError) as fault:
        if isinstance(fault, OSError) and fault.errno == errno.EMFILE:
            raise as_error(fault) from None
        raise InvalidArgumentError(f"{fd} is not an open descriptor") from None


def _open_segment(name: str) -> Descriptor:
    path = "/" + name.removeprefix("/")
    try:
        try:
            return Descriptor(posix_ipc.SharedMemory(path).fd)
        except posix_ipc.PermissionsError:
            return Descriptor(posix_ipc.SharedMemory(path, read_only=True).fd)
    except posix_ipc.ExistentialError:
        raise NotFoundError(f"there is no shared memory segment named {name!r}") from None
    except posix_ipc.PermissionsError:
        raise PermissionDeniedError(f"no permission to read the shared memory segment {name!r}") from None
    except OSError as fault:  # posix_ipc has errors of its own for all but a lack of descriptors or memory.
        raise as_error(fault) from None
    except ValueError as error:
        raise InvalidArgumentError(f"cannot open the shared memory segment {name!r}: {error}") from None


def map_file(file: Descriptor, offset: int, nbytes: int) -> NDArray[np.uint8]:
    lead = offset % mmap.PAGESIZE
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if memory.is_writable(file) else 0)
    sharing = mmap.MAP_PRIVATE if memory.is_write_sealed(file) else mmap.MAP_SHARED
    try:
        mapping = mmap.mmap(file.fileno(), lead + nbytes, sharing, protection, offset=offset - lead)
    except PermissionError:
        raise PermissionDeniedError("the descriptor is not open for reading") from None
    except OSError as error:
        raise BudgetExceededError(f"cannot map {nbytes} bytes: {error.strerror}") from None
    # Unlike ndarray(buffer=), frombuffer keeps the mapping open for as long as any view lives.
    return np.frombuffer(mapping, np.uint8, offset=lead)
