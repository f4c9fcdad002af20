"""Learns when a memfd is really gone: when no process has a descriptor or a mapping of it any more.

An inotify watch does not keep a file alive, and the kernel ends the watch when it frees the file.
"""

import asyncio
import contextlib
import ctypes
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from tensord_shm import memory
from tensord_shm.memory import Descriptor

log = logging.getLogger(__name__)

_IN_DELETE_SELF = 0x400
_IN_Q_OVERFLOW = 0x4000
_EVENT_WORDS = 4
"""An event is a watch, a mask, a cookie and the length of a name, which is 0 for a watched file."""
_libc = ctypes.CDLL(None, use_errno=True)


class FileLifetimes:
    def __init__(self) -> None:
        self._inotify = Descriptor(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._callbacks: dict[int, list[Callable[[], None]]] = {}
        # A sandbox that imitates Linux may take a watch and never end it, and then no budget would be refunded.
        if self.watch(memory.create("tensord-test"), lambda: None):
            with contextlib.suppress(BlockingIOError):
                self._read()
            if self._callbacks:
                self._inotify.close()
            else:
                asyncio.get_running_loop().add_reader(self._inotify, self._read)

    def watch(self, file: Descriptor, on_gone: Callable[[], None]) -> bool:
        """False if the system has no watch to give. Then `on_gone` will never be called."""
        path = f"/proc/self/fd/{file.fileno()}".encode()
        watch = _libc.inotify_add_watch(self._inotify.fileno(), path, _IN_DELETE_SELF)
        if watch < 0:
            log.warning(
                "memory that clients keep after closing it is not counted; raise the fs.inotify limits"
            )
            return False
        self._callbacks.setdefault(watch, []).append(on_gone)  # A file has one watch, however many ask.
        return True

    def _read(self) -> None:
        words = memoryview(os.read(self._inotify.fileno(), 1 << 16)).cast("i")
        gone = set(words[::_EVENT_WORDS])
        if _IN_Q_OVERFLOW in words[1::_EVENT_WORDS]:  # Events were lost, but the kernel lists what is left.
            listing = Path(f"/proc/self/fdinfo/{self._inotify.fileno()}").read_text()
            gone = self._callbacks.keys() - {int(watch, 16) for watch in re.findall(r"wd:(\w+)", listing)}
        for watch in gone & self._callbacks.keys():
            for on_gone in self._callbacks.pop(watch):
                on_gone()
