"""Triton's system shared memory: POSIX segments that clients create, and register under a name.

A segment is never mapped. Its owner can shrink it at any time, which would kill a process that touches the
mapping, but only cuts a read short.
"""

import os
import stat
from dataclasses import dataclass
from typing import Annotated

import msgspec
import posix_ipc

from tensord import BudgetExceededError, InvalidArgumentError, PermissionDeniedError
from tensord_daemon.bridges.kserve.wire import Count, RegionPlacement
from tensord_shm.memory import Descriptor

MAX_REGIONS = 256
_MAX_NAME = 255


class RegionRegistration(msgspec.Struct, frozen=True):
    key: Annotated[str, msgspec.Meta(min_length=1, max_length=_MAX_NAME)]
    byte_size: Count
    offset: Count = 0


@dataclass(frozen=True)
class SegmentWindow:
    """Part of a segment. It keeps the segment open, also if the region is unregistered during a run."""

    region: str
    file: Descriptor
    offset: int
    nbytes: int

    def read_into(self, target: memoryview) -> None:
        done = 0
        while done < len(target):
            if not (count := os.preadv(self.file.fileno(), [target[done:]], self.offset + done)):
                raise self._shrunk()
            done += count

    def write(self, data: memoryview) -> None:
        self.check_room(len(data))
        if self.file.size() < self.offset + len(data):  # A write would make it grow again.
            raise self._shrunk()
        done = 0
        try:
            while done < len(data):
                done += os.pwrite(self.file.fileno(), data[done:], self.offset + done)
        except OSError as error:
            raise BudgetExceededError(
                f"cannot write to the region {self.region!r}: {error.strerror}"
            ) from None

    def check_room(self, nbytes: int) -> None:
        if nbytes > self.nbytes:
            raise InvalidArgumentError(
                f"the output needs {nbytes} bytes of the region {self.region!r}, "
                f"but shared_memory_byte_size is {self.nbytes}"
            )

    def _shrunk(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"the segment of the region {self.region!r} has shrunk; register it again"
        )


class Regions:
    """One user's, whose programs share the names as the protocol has it. For the event loop's thread."""

    def __init__(self, user: int) -> None:
        self._user = user
        self._by_name: dict[str, tuple[RegionRegistration, Descriptor]] = {}

    def register(self, name: str, registration: RegionRegistration) -> None:
        if len(name) > _MAX_NAME:
            raise InvalidArgumentError(f"a region's name has at most {_MAX_NAME} characters")
        if name in self._by_name:
            raise InvalidArgumentError(f"the region {name!r} is registered already; unregister it first")
        if len(self._by_name) >= MAX_REGIONS:
            raise InvalidArgumentError(f"{MAX_REGIONS} regions are registered already; unregister some")
        file = _open(registration.key, self._user)
        if (end := registration.offset + registration.byte_size) > (nbytes := file.size()):
            raise InvalidArgumentError(
                f"the region would end at byte {end}, but the segment {registration.key!r} has {nbytes}"
            )
        self._by_name[name] = (registration, file)

    def unregister(self, name: str | None) -> None:
        """Without a name, all of them."""
        if name is None:
            self._by_name.clear()
        else:
            self._by_name.pop(name, None)

    def status(self, name: str | None) -> list[dict[str, object]]:
        names = self._by_name if name is None else [name]
        return [{"name": each, **msgspec.structs.asdict(self._find(each)[0])} for each in names]

    def window(self, placement: RegionPlacement) -> SegmentWindow:
        name, nbytes = placement.shared_memory_region, placement.shared_memory_byte_size
        if name is None or nbytes is None:
            raise InvalidArgumentError("shared_memory_region and shared_memory_byte_size go together")
        registration, file = self._find(name)
        if (end := placement.shared_memory_offset + nbytes) > registration.byte_size:
            raise InvalidArgumentError(
                f"the tensor would end at byte {end}, but the region {name!r} has {registration.byte_size}"
            )
        return SegmentWindow(name, file, registration.offset + placement.shared_memory_offset, nbytes)

    def _find(self, name: str) -> tuple[RegionRegistration, Descriptor]:
        if name not in self._by_name:
            raise InvalidArgumentError(f"no region named {name!r:.100} is registered")
        return self._by_name[name]


def _open(key: str, user: int) -> Descriptor:
    """Only a segment that the user owns: the bridge opens it with its own rights, which may be greater."""
    name = key.lstrip("/")
    if "/" in name or not name.isprintable():
        raise InvalidArgumentError(f"the key {key!r} is not the name of a shared memory segment")
    try:
        file = Descriptor(posix_ipc.SharedMemory(f"/{name}").fd)
    except posix_ipc.PermissionsError:
        raise PermissionDeniedError(
            f"the bridge may not read and write the segment {key!r}; run it as the segment's owner"
        ) from None
    except (posix_ipc.Error, ValueError, OSError) as error:
        raise InvalidArgumentError(f"cannot open the shared memory segment {key!r}: {error}") from None
    info = os.fstat(file.fileno())
    if info.st_uid != user:
        raise PermissionDeniedError(
            f"the segment {key!r} belongs to another user; only its owner may register it"
        )
    if not stat.S_ISREG(info.st_mode):
        raise InvalidArgumentError(f"{key!r} is not a shared memory segment")
    return file
