"""Uploaded models on disk, and the kinds of frame that each was sent.

index.json         see `_Index`
models/KEY/NAME    alone in its folder, so that a model that refers to other files finds none

A key stands for one name with one content, and is never given to another. A changed file so gets a new key,
and two Frigates can use different files of the same name.
"""

import fcntl
import logging
import os
import secrets
import shutil
import threading
from pathlib import Path
from typing import Literal

import msgspec

from tensord import BudgetExceededError, ConfigError, InvalidArgumentError, NotFoundError
from tensord_daemon.bridges.frigate.wire import FrameKind
from tensord_shm.memory import Descriptor

log = logging.getLogger(__name__)

MAX_MODELS = 16
_MAX_KINDS = 4
_MAX_NAME_BYTES = 255
_COMPARED_BYTES = 1 << 20


class _Index(msgspec.Struct):
    version: Literal[1]
    models: dict[str, tuple[FrameKind, ...]]
    """By key. The one that was uploaded last comes last."""


class Store:
    """One process owns the folder. Any of its threads may call."""

    def __init__(self, folder: Path) -> None:
        self._index = folder / "index.json"
        self._models = folder / "models"
        self._incoming = folder / "incoming"
        self._lock = threading.Lock()
        try:
            self._models.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._owner = Descriptor(os.open(folder, os.O_RDONLY))
            fcntl.flock(self._owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(self._incoming, ignore_errors=True)
            self._kinds = self._read_index()
            self._inherited = set(self._kinds)
        except BlockingIOError:
            raise ConfigError(
                f"another bridge is using {folder}; give this one its own --state-dir"
            ) from None
        except OSError as error:
            raise ConfigError(
                f"cannot keep models in {folder}: {error.strerror}; choose another --state-dir"
            ) from None

    def __contains__(self, key: str) -> bool:
        return key in self._kinds

    def path_of(self, key: str) -> Path:
        for path in (self._models / key).glob("*"):
            return path
        self.remove(key)
        raise NotFoundError(f"the uploaded model is no longer in {self._models}")

    def latest(self) -> str | None:
        return next(reversed(self._kinds), None)

    def guess(self, kind: FrameKind) -> str | None:
        """The model that a connection named to the bridge's predecessor, if such a frame can mean no other."""
        keys = [key for key, kinds in self._kinds.items() if kind in kinds or len(kinds) in (0, _MAX_KINDS)]
        return keys[0] if len(keys) == 1 and keys[0] in self._inherited else None

    def add(self, name: str, data: memoryview) -> tuple[str, bool]:
        """The file's key, and whether the file is new. Past MAX_MODELS, the one uploaded longest ago goes."""
        _checked(name)
        with self._lock:
            known = next((key for key in self._kinds if _holds(self._models / key / name, data)), None)
            key = known or self._save(name, data)
            if self.latest() != key:
                others = {other: kinds for other, kinds in self._kinds.items() if other != key}
                for oldest in list(others)[: -(MAX_MODELS - 1)]:
                    del others[oldest]
                    shutil.rmtree(self._models / oldest, ignore_errors=True)
                self._write_index(others | {key: self._kinds.get(key, ())})
        return key, known is None

    def remove(self, key: str) -> None:
        with self._lock:
            shutil.rmtree(self._models / key, ignore_errors=True)
            self._write_index({other: kinds for other, kinds in self._kinds.items() if other != key})

    def note_frame(self, key: str, kind: FrameKind) -> None:
        """Takes no lock and writes nothing, unless the model has never been sent this kind."""
        if self._is_new_kind(key, kind):
            with self._lock:
                if self._is_new_kind(key, kind):
                    self._write_index(self._kinds | {key: (*self._kinds[key], kind)})

    def _is_new_kind(self, key: str, kind: FrameKind) -> bool:
        kinds = self._kinds.get(key)
        return kinds is not None and kind not in kinds and len(kinds) < _MAX_KINDS

    def _save(self, name: str, data: memoryview) -> str:
        key = secrets.token_hex(8)
        try:
            self._incoming.mkdir(exist_ok=True)
            _write(self._incoming / name, data)
            self._incoming.rename(self._models / key)
        except OSError as error:
            shutil.rmtree(self._incoming, ignore_errors=True)
            raise BudgetExceededError(f"cannot save the model in {self._models}: {error}") from None
        return key

    def _read_index(self) -> dict[str, tuple[FrameKind, ...]]:
        """A model that the index lacks may have been sent any frame."""
        kinds = {}
        try:
            listed = msgspec.json.decode(self._index.read_bytes(), type=_Index).models
            kinds = {_checked(key): each for key, each in listed.items()}
        except FileNotFoundError:
            pass
        except (msgspec.DecodeError, ValueError) as error:
            log.warning("starting %s afresh: %s", self._index, error)
        return {path.name: () for path in self._models.iterdir() if path.name not in kinds} | kinds

    def _write_index(self, kinds: dict[str, tuple[FrameKind, ...]]) -> None:
        self._kinds = kinds  # Replaced whole, so that readers need no lock.
        draft = self._index.with_suffix(".new")
        try:
            _write(draft, memoryview(msgspec.json.encode(_Index(1, kinds))))
            draft.replace(self._index)
        except OSError as error:  # A full disk must not stop detection.
            log.warning("cannot write %s: %s", self._index, error.strerror)


def _checked(name: str) -> str:
    if (
        name in ("", ".", "..")
        or "/" in name
        or not name.isprintable()
        or len(name.encode()) > _MAX_NAME_BYTES
    ):
        raise InvalidArgumentError(
            f"a model's name is a file name of up to {_MAX_NAME_BYTES} bytes, without a folder, not {name!r:.100}"
        )
    return name


def _holds(path: Path, data: memoryview) -> bool:
    try:
        with path.open("rb") as file:
            return os.fstat(file.fileno()).st_size == len(data) and all(
                file.read(_COMPARED_BYTES) == bytes(data[start : start + _COMPARED_BYTES])
                for start in range(0, len(data), _COMPARED_BYTES)
            )
    except OSError:
        return False


def _write(path: Path, data: memoryview) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file)
