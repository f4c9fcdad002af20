"""What waits for the application to take it."""

from collections import deque
from typing import Any, Protocol, TypeVar

from tensord._cameras.records import Event
from tensord._frame_result import Result
from tensord_shm.protocol.cameras import MAX_WAITING_EVENTS, MAX_WAITING_JPEG_BYTES

_T_co = TypeVar("_T_co", covariant=True)


class Backlog(Protocol[_T_co]):
    def add(self, item: Any) -> int:
        """Returns how many had to go for it."""

    def take(self) -> _T_co | None: ...


class NewestResults:
    """Each camera has its own, and they take turns, so that a slow reader hears from all of them alike."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._by_camera: dict[str | None, deque[Result]] = {}
        """The camera whose turn it is comes first."""

    def add(self, item: Result) -> int:
        waiting = self._by_camera.setdefault(item.camera, deque(maxlen=self._length))
        overtaken = len(waiting) == self._length
        waiting.append(item)
        return overtaken

    def take(self) -> Result | None:
        for camera, waiting in self._by_camera.items():
            if waiting:
                self._by_camera[camera] = self._by_camera.pop(camera)
                return waiting.popleft()
        return None


class OrderedEvents:
    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._nbytes = 0

    def add(self, item: Event) -> int:
        self._events.append(item)
        self._nbytes += len(item.jpeg or b"")
        before = len(self._events)
        while len(self._events) > MAX_WAITING_EVENTS or self._nbytes > MAX_WAITING_JPEG_BYTES:
            self.take()
        return before - len(self._events)

    def take(self) -> Event | None:
        if not self._events:
            return None
        self._nbytes -= len(self._events[0].jpeg or b"")
        return self._events.popleft()
