"""What a source gives its cameras: pictures, and word of when there are none."""

from __future__ import annotations

import math
import threading
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

import tensord
from tensord_daemon.cameras.luma import luma_view
from tensord_daemon.cameras.process.ring import FrameSlot, Ring
from tensord_shm import memory
from tensord_shm.errors import BudgetExceededError, Error
from tensord_shm.protocol.frames import FrameLayout


class Interruption(NamedTuple):
    error: Error | None
    ended: bool = False
    """Whether no picture will ever come again."""


class Moment(NamedTuple):
    sequence: int
    seconds: float
    """On the source's own clock, which only rises. Rates and speeds go by it."""
    time: float
    captured: float
    """The same as `time`, on the monotonic clock."""
    round: int = 0
    """Which time a looping file is being played. Its objects do not carry over from one round to the next."""


class Decoded(Protocol):
    """A picture that is still in the decoder's memory."""

    def luma(self) -> NDArray[np.uint8]: ...
    def copy_to(self, array: NDArray[np.uint8]) -> None: ...


class Shot:
    """One picture, for all the cameras of its source. Its frame stays as it is for as long as this object lives."""

    def __init__(
        self, moment: Moment, layout: FrameLayout, ring: Ring, decoded: Decoded | None = None
    ) -> None:
        self.moment = moment
        self.layout = layout
        self.slot: FrameSlot | None = None
        self.ring = ring
        self._decoded = decoded
        """Until it has been copied to the slot."""
        self._jpeg: bytes | None = None
        ring.trim()

    def luma(self) -> NDArray[np.uint8]:
        with self.ring.converting:
            if self._decoded:
                return self._decoded.luma()
        assert self.slot is not None
        layout = self.layout
        start, stride = layout.offsets[0], layout.strides[0]
        rows = self.slot.array[start : start + layout.height * stride].reshape(layout.height, stride)
        return luma_view(rows, layout)

    def frame(self, runtime: tensord.Runtime) -> tensord.Frame:
        """The picture in shared memory, to which the first call copies it."""
        with self.ring.converting:
            slot = self.slot = self.slot or self.ring.take(self, self.layout, self._new_slot)
            frame = self._charge(slot, runtime)
            if self._decoded:
                slot.reserve()
                self._decoded.copy_to(slot.array)
                self._decoded = None
        return frame

    def jpeg(self, runtime: tensord.Runtime) -> bytes:
        self._jpeg = self._jpeg or self.frame(runtime).to_jpeg()
        return self._jpeg

    def _new_slot(self) -> FrameSlot:
        file, mapping = memory.for_one_writer(self.layout.nbytes)
        return FrameSlot(file, np.frombuffer(mapping, np.uint8), self.layout)

    def _charge(self, slot: FrameSlot, runtime: tensord.Runtime) -> tensord.Frame:
        while True:
            try:
                return slot.frame_in(runtime)
            except BudgetExceededError as error:
                if not self.ring.make_room(slot):
                    size = f"{self.layout.width}x{self.layout.height}"
                    raise BudgetExceededError(
                        f"there is no room for its pictures of {size}: {error}"
                    ) from None


class Inbox:
    """The newest picture wins, but never over an interruption, and no interruption wins over the newest picture."""

    def __init__(self) -> None:
        self.overtaken = 0
        self._items: list[Shot | Interruption] = []
        self._changed = threading.Condition()
        self._was_roused = False

    def put(self, item: Shot | Interruption) -> None:
        with self._changed:
            # Pictures and interruptions take turns in it, and there are at most three.
            items, displaced = self._items, []
            if items and type(items[-1]) is type(item):
                displaced = [items.pop()]
            elif len(items) == 3:
                oldest_picture = 0 if isinstance(items[0], Shot) else 1
                displaced, items[:] = items[: oldest_picture + 1], items[oldest_picture + 1 :]
            self.overtaken += sum(isinstance(each, Shot) for each in displaced)
            items.append(item)
            self._changed.notify()

    def take(self) -> Shot | Interruption | None:
        """None if it is roused."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._was_roused)
            was_roused, self._was_roused = self._was_roused, False
            return self._items.pop(0) if self._items and not was_roused else None

    def rouse(self) -> None:
        with self._changed:
            self._was_roused = True
            self._changed.notify()


class Pacer:
    """Admits `rate` pictures a second on average. One may come half an interval early, as a source's do."""

    def __init__(self, rate: float | None) -> None:
        self._interval = 1 / rate if rate else 0.0
        self._due = -math.inf

    def admits(self, seconds: float) -> bool:
        if seconds < self._due - self._interval / 2:
            return False
        self._due = max(self._due, seconds) + self._interval
        return True
