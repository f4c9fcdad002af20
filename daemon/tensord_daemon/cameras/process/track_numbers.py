"""Numbers for tracks, of which none is ever given twice on a machine.

They are reserved in blocks, in a file of the state folder, which is all that a board with no clock has to go by.
A block also never begins below the milliseconds since 2025, which covers a container that loses that folder.
"""

from __future__ import annotations

import fcntl
import logging
import os
import random
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from tensord_shm.memory import Descriptor

log = logging.getLogger(__name__)

FILE_NAME = "track-numbers.json"
_BLOCK = 10_000
_EPOCH = 1_735_689_600
_RANDOM_FROM = 2**52
"""If the file fails, blocks come at random from above this. All stay under 2**53, which JavaScript holds exactly."""


class _SavedNumbers(msgspec.Struct):
    version: Literal[1]
    next: Annotated[int, msgspec.Meta(ge=1, lt=_RANDOM_FROM)]


class TrackNumbers:
    """Any thread may use it, and several processes may share the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._block: Iterator[int] = iter(())

    def __iter__(self) -> TrackNumbers:
        return self

    def __next__(self) -> int:
        with self._lock:
            while (number := next(self._block, None)) is None:
                first = self._next_block()
                self._block = iter(range(first, first + _BLOCK))
            return number

    def _next_block(self) -> int:
        try:
            return self._reserve()
        except (OSError, msgspec.DecodeError) as error:
            log.warning(
                "track numbers are random, since %s is of no use: %s", self._folder / FILE_NAME, error
            )
            return _RANDOM_FROM + random.randrange(_RANDOM_FROM - _BLOCK)

    def _reserve(self) -> int:
        path = self._folder / FILE_NAME
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = Descriptor(os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY))
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            stored = msgspec.json.decode(path.read_bytes(), type=_SavedNumbers).next if path.exists() else 1
            first = max(stored, int(1000 * (time.time() - _EPOCH)))
            with (draft := path.with_suffix(".new")).open("wb") as file:
                file.write(msgspec.json.encode(_SavedNumbers(version=1, next=first + _BLOCK)))
                file.flush()
                os.fsync(file)
            draft.replace(path)
            os.fsync(folder)
            return first
        finally:
            folder.close()
