"""A model on its way to the daemon: its file and the files it refers to, copied into one immutable memfd."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec

from tensord_shm import memory
from tensord_shm.errors import (
    InvalidModelError,
    NotFoundError,
    PermissionDeniedError,
    ProtocolError,
    as_error,
)
from tensord_shm.memory import Descriptor

PART_ALIGNMENT = 1 << 16
"""A multiple of every page size."""
MAX_PARTS = 4096
MAX_BYTES = 64 << 30
_PIECE_BYTES = 1 << 16


class Part(msgspec.Struct, frozen=True):
    name: str
    offset: int
    nbytes: int


@dataclass(frozen=True)
class ModelFiles:
    file: Descriptor
    parts: tuple[Part, ...]
    """The model itself comes first."""

    @classmethod
    def from_bytes(cls, data: bytes | memoryview, name: str = "") -> "ModelFiles":
        return cls.whole(memory.immutable([data]), name)

    @classmethod
    def whole(cls, file: Descriptor, name: str = "") -> "ModelFiles":
        return cls(file, (Part(name, 0, file.size()),))

    @classmethod
    def from_path(
        cls, path: Path, companions: Sequence[str] = (), admit: Callable[[int], object] = lambda nbytes: None
    ) -> "ModelFiles":
        """Copy the model and these files beside it. Their names come from the model, and are not trusted.

        Before anything is copied, `admit` gets the bytes of all the files, and may raise.
        """
        if len(companions) >= MAX_PARTS:
            raise InvalidModelError(f"{path} refers to {len(companions)} files; the limit is {MAX_PARTS - 1}")
        name = os.fsencode(path.name).decode(errors="replace")
        sources = [(name, path), *((name, _confine(path, name)) for name in companions)]
        admit(sum(_size(source) for _, source in sources))
        file = memory.create("tensord-model")
        parts = []
        with open(file.fileno(), "wb", closefd=False) as writer:
            for name, source in sources:
                offset = writer.seek(-writer.tell() % PART_ALIGNMENT, os.SEEK_CUR)
                with _reading(source), source.open("rb") as reader:
                    while piece := reader.read(_PIECE_BYTES):
                        writer.write(piece)
                parts.append(Part(name, offset, writer.tell() - offset))
            writer.truncate()
        return cls(memory.freeze(file), tuple(parts))

    @property
    def name(self) -> str:
        return self.parts[0].name

    def check(self) -> None:
        """Raise unless a peer's files are laid out as `from_path` does it."""
        if not memory.is_immutable(self.file):
            raise ProtocolError("a model must come as a memfd sealed against writing, growing and shrinking")
        if not 1 <= len(self.parts) <= MAX_PARTS:
            raise ProtocolError(f"a model has from 1 to {MAX_PARTS} parts, not {len(self.parts)}")
        end = 0
        for part in self.parts:
            if part.offset != end + -end % PART_ALIGNMENT or part.nbytes < 0 or len(part.name) > 1024:
                raise ProtocolError(f"each part must begin at the next multiple of {PART_ALIGNMENT} bytes")
            end = part.offset + part.nbytes
        if end != self.file.size():
            raise ProtocolError(f"the parts end at byte {end}, but their file has {self.file.size()}")
        if not self.parts[0].nbytes:
            raise InvalidModelError(f"the model {self.name!r} is empty")


def _confine(model: Path, name: str) -> Path:
    # Download caches link each file into one folder of blobs, so the model's real folder counts as well.
    roots = model.parent.resolve(), model.resolve().parent
    if "\0" not in name and not PurePosixPath(name).is_absolute():
        target = Path(os.path.realpath(model.parent / name))
        if any(target.is_relative_to(root) for root in roots):
            return target
    raise PermissionDeniedError(
        f"{model} refers to {name!r}, which lies outside the model's folder; move that file beside the model"
    )


def _size(path: Path) -> int:
    with _reading(path):
        info = path.stat()
    if not stat.S_ISREG(info.st_mode):  # Opening a pipe would block, and opening a device may start it.
        raise InvalidModelError(f"cannot read the model file {path}: it is not a regular file")
    if info.st_size > MAX_BYTES:
        raise InvalidModelError(f"{path} has {info.st_size} bytes; the limit is {MAX_BYTES}")
    return info.st_size


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise PermissionDeniedError(f"cannot read the model file {path}: permission denied") from None
    except ValueError:
        raise NotFoundError(f"cannot read the model file {str(path)!r}: it is not a valid path") from None
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC):
            raise as_error(error) from None
        raise NotFoundError(f"cannot read the model file {path}: {error.strerror}") from None
