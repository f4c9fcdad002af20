"""Files that save work after a restart. Any of them can be lost or damaged at the cost of time alone."""

import contextlib
import hashlib
import logging
import os
import secrets
import stat
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from tensord_shm import memory
from tensord_shm.memory import Descriptor

log = logging.getLogger(__name__)

_MAGIC = b"tensord-cache-1\n"
_DIGEST_BYTES = hashlib.sha256().digest_size
_KEY_BYTES = 32
_PIECE_BYTES = 1 << 20


def default_folder(kind: str) -> Path:
    """Where systemd, or else XDG, puts a service's "cache" or "state".

    A container's user may have no home. The folder is then one that cannot be made, as on a read-only system.
    """
    if given := os.environ.get(f"{kind.upper()}_DIRECTORY"):
        return Path(given.split(":")[0])
    fallback = {"cache": "~/.cache", "state": "~/.local/state"}[kind]
    variable = f"XDG_{kind.upper()}_HOME"
    for base in (os.environ.get(variable, ""), os.path.expanduser(fallback)):  # noqa: PTH111
        if Path(base).is_absolute():
            return Path(base, "tensord")
    log.warning("this user has no home folder, so no %s is kept; set %s to keep it", kind, variable)
    return Path(os.devnull, kind)


class Cache:
    """Bytes by key, least recently used out first. Its methods block, and daemons may share the folder."""

    COPY_MODE = 0o400

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._folder = folder / "compiled"
        self._trimming = threading.Lock()

    def get(self, key: str) -> memoryview | None:
        if not self.max_bytes:
            return None
        path = self._folder / key
        try:
            data = memoryview(path.read_bytes())
        except OSError:
            return None
        with contextlib.suppress(OSError):  # A read-only cache is never trimmed, and needs no record of use.
            os.utime(path)
        start = len(_MAGIC) + _DIGEST_BYTES
        if data[:start] != _MAGIC + _digest(key, [data[start:]]):
            log.warning("the cache entry %s is damaged, and will be rebuilt", path)
            return None
        return data[start:]

    def put(self, key: str, chunks: Sequence[bytes | memoryview]) -> None:
        if sum(map(len, chunks)) > self.max_bytes:
            return
        try:
            _write_atomically(self._folder / key, [_MAGIC, _digest(key, chunks), *chunks])
            self._trim()
        except OSError as error:
            log.warning("cannot write to the cache in %s: %s", self._folder, error.strerror)

    def open_copy(self, digest: str, data: memoryview) -> Descriptor | None:
        """A read-only file on disk with just these bytes, if the cache can hold one. It outlasts its entry."""
        if len(data) > self.max_bytes:
            return None
        path = self._folder / f"{digest}.model"
        try:
            if not (copy := _open_if_equal(path, data)):
                _write_atomically(path, [data])
                path.chmod(self.COPY_MODE)
                copy = _open_if_equal(path, data)
            os.utime(path)
            if copy and memory.is_in_ram(copy):
                path.unlink()
                return None
            self._trim()
        except OSError as error:
            log.warning("cannot write to the cache in %s: %s", self._folder, error.strerror)
            return None
        return copy

    def discard(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / key).unlink()

    def _trim(self) -> None:
        with self._trimming:
            entries = []
            for path in self._folder.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    info = path.stat()
                    entries.append((info.st_mtime_ns, info.st_size, path))
            total = sum(size for _, size, _ in entries)
            for _, size, path in sorted(entries):
                if total > self.max_bytes:
                    path.unlink(missing_ok=True)
                    total -= size


def private_key(folder: Path) -> bytes:
    """This daemon's secret, made on first use. One that cannot be stored lasts until the daemon stops."""
    path = folder / "export.key"
    with contextlib.suppress(OSError):
        if len(key := path.read_bytes()) == _KEY_BYTES:
            return key
    key = secrets.token_bytes(_KEY_BYTES)
    try:
        _write_atomically(path, [key])
    except OSError as error:
        log.warning("cannot store %s, so exports are compiled anew after a restart: %s", path, error.strerror)
    return key


def _open_if_equal(path: Path, data: memoryview) -> Descriptor | None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        pieces = (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
        is_equal = all(file.read(len(piece)) == bytes(piece) for piece in pieces) and not file.read(1)
        if is_equal and stat.S_IMODE(os.fstat(file.fileno()).st_mode) == Cache.COPY_MODE:
            return Descriptor(os.dup(file.fileno()))
    return None


def _digest(key: str, chunks: Sequence[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256(key.encode())
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()


def _write_atomically(path: Path, chunks: Sequence[bytes | memoryview]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    fd, temporary = tempfile.mkstemp(dir=path.parent, prefix=".new-")
    try:
        with os.fdopen(fd, "wb") as file:
            file.writelines(chunks)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
