"""The frames of one source, in memory that subscribers can read and never write.

A frame is written again only when nothing uses its picture any more. A camera that needs one and has none free does
not wait: it gives up the oldest, which then stays as it is for whoever holds it, and makes another.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import NDArray

import tensord
from tensord_shm import memory
from tensord_shm.memory import Descriptor
from tensord_shm.protocol.frames import FrameLayout

MAX_FRAMES = 8
_IDLE_SECONDS = 3.0
"""A frame that has not been needed for so long goes back to the budget."""


class FrameSlot:
    """The memory of one frame."""

    def __init__(self, file: Descriptor, array: NDArray[np.uint8], layout: FrameLayout) -> None:
        self.file = file
        self.array = array
        self.on_given_up: Callable[[], object] = lambda: None
        self.identity: Hashable = None
        self.user: Callable[[], object] = lambda: None
        """A weak reference to whatever stands for its picture."""
        self.taken_at = 0.0
        self._layout = layout
        self._is_reserved = False
        self._frames: weakref.WeakKeyDictionary[tensord.Runtime, tensord.Frame] | None
        self._frames = weakref.WeakKeyDictionary()

    def frame_in(self, runtime: tensord.Runtime) -> tensord.Frame:
        """As a camera's connection knows it. From the first call on, it counts against that camera's budget."""
        frames, layout = self._frames, self._layout
        if frames and (frame := frames.get(runtime)):
            return frame
        frame = tensord.Frame(
            runtime.import_memory(self.file.fileno(), layout.nbytes), layout, owns_memory=True
        )
        if frames is not None:
            frames[runtime] = frame
        return frame

    def reserve(self) -> None:
        """Make its pages exist, once a budget has granted them."""
        if not self._is_reserved:
            memory.reserve(self.file, self._layout.nbytes)
            self._is_reserved = True

    def give_up(self) -> bool:
        """False if it was given up before."""
        frames, self._frames = self._frames, None
        if frames is not None:
            self.on_given_up()
        return frames is not None


class Ring:
    """Any thread may use it, and none of its methods waits."""

    def __init__(self, on_abandoned: Callable[[Descriptor], object] = lambda _: None) -> None:
        """`on_abandoned` gets the memory of each frame that is given up."""
        self._on_abandoned = on_abandoned
        self.converting = threading.Lock()
        """Held while a picture is read, since a source's converter serves one thread at a time."""
        self._lock = threading.Lock()
        self._slots: list[FrameSlot] = []
        """In the order in which they were taken."""

    def take(self, user: object, identity: Hashable, make: Callable[[], FrameSlot]) -> FrameSlot:
        """A free slot of this identity, or a new one. It is free again when `user` is gone."""
        with self._lock:
            free = [slot for slot in self._slots if slot.identity == identity and slot.user() is None]
            slot = free[-1] if free else make()
            slot.identity, slot.user, slot.taken_at = identity, weakref.ref(user), time.monotonic()
            self._slots = [*(other for other in self._slots if other is not slot), slot]
            is_too_long = len(self._slots) > MAX_FRAMES
        if is_too_long:
            self.make_room(slot)
        return slot

    def make_room(self, needed: FrameSlot) -> bool:
        """Give up another slot: a free one, or else the oldest. False if there is none."""
        others = [slot for slot in self._slots if slot is not needed]
        if others:
            self.give_up(min(others, key=lambda slot: slot.user() is not None))
        return bool(others)

    def trim(self) -> None:
        for slot in self._slots:
            if slot.user() is None and time.monotonic() - slot.taken_at > _IDLE_SECONDS:
                self.give_up(slot)

    def clear(self) -> None:
        for slot in self._slots:
            self.give_up(slot)

    def give_up(self, slot: FrameSlot) -> None:
        with self._lock:
            self._slots = [other for other in self._slots if other is not slot]
        if slot.give_up():
            self._on_abandoned(slot.file)
