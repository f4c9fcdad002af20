"""Uploaded models on disk, and the kinds of frame that each was sent.

index.json          see `_Index`
models/NAME/NAME    alone in its folder, so that a model that refers to other files finds none
"""

import contextlib
import fcntl
import logging
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from tensord import BudgetExceededError, ConfigError, InvalidArgumentError
from tensord_daemon.bridges.frigate.wire import FrameKind
from tensord_shm.memory import Descriptor

log = logging.getLogger(__name__)

MAX_MODELS = 16
_MAX_KINDS = 4
_MAX_NAME_BYTES = 255


class _Index(msgspec.Struct):
    version: Literal[1]
    models: dict[str, tuple[FrameKind, ...]]
    """The most recently loaded comes last."""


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
        except BlockingIOError:
            raise ConfigError(
                f"another bridge is using {folder}; give this one its own --state-dir"
            ) from None
        except OSError as error:
            raise ConfigError(
                f"cannot keep models in {folder}: {error.strerror}; choose another --state-dir"
            ) from None

    def find(self, name: str) -> Path | None:
        path = self._models / _checked(name) / name
        return path if os.path.isfile(path) else None  # noqa: PTH113  # Path.is_file can raise.

    def latest(self) -> str | None:
        return next(reversed(self._kinds), None)

    def names_for(self, kind: FrameKind) -> list[str]:
        """The models that such a frame may be meant for."""
        return [name for name, kinds in self._kinds.items() if kind in kinds or len(kinds) in (0, _MAX_KINDS)]

    @contextlib.contextmanager
    def receiving(self, name: str, data: memoryview) -> Iterator[Path]:
        """A file to try out. It replaces the stored model only if the block succeeds. One at a time."""
        path = self._incoming / _checked(name)
        try:
            self._incoming.mkdir(exist_ok=True)
            _write(path, data)
            yield path
            (self._models / name).mkdir(exist_ok=True)
            path.replace(self._models / name / name)
        except OSError as error:
            raise BudgetExceededError(f"cannot save the model in {self._models}: {error}") from None
        finally:
            shutil.rmtree(self._incoming, ignore_errors=True)

    def note_load(self, name: str) -> None:
        """Past MAX_MODELS, the one loaded longest ago goes. Frigate sends it again if it wants it."""
        with self._lock:
            if self.latest() != name:
                others = {other: kinds for other, kinds in self._kinds.items() if other != name}
                for oldest in list(others)[: -(MAX_MODELS - 1)]:
                    del others[oldest]
                    shutil.rmtree(self._models / oldest, ignore_errors=True)
                self._write_index(others | {name: self._kinds.get(name, ())})

    def is_news(self, name: str, kind: FrameKind) -> bool:
        kinds = self._kinds.get(name)
        return kinds is not None and kind not in kinds and len(kinds) < _MAX_KINDS

    def note_frame(self, name: str, kind: FrameKind) -> None:
        with self._lock:
            if self.is_news(name, kind):
                self._write_index(self._kinds | {name: (*self._kinds[name], kind)})

    def _read_index(self) -> dict[str, tuple[FrameKind, ...]]:
        """A model that the index lacks may have been sent any frame."""
        kinds = {}
        try:
            listed = msgspec.json.decode(self._index.read_bytes(), type=_Index).models
            kinds = {_checked(name): each for name, each in listed.items()}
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


def _write(path: Path, data: memoryview) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file)
