"""How a camera is doing. It belongs to the event loop."""

import logging
import time
from collections import deque
from typing import Any

import msgspec

from tensord_daemon.cameras.process.audience import Post
from tensord_daemon.cameras.process.feeding import UNFED
from tensord_daemon.cameras.scene.regions import directions
from tensord_shm.errors import Error, error_from_code
from tensord_shm.protocol import cameras
from tensord_shm.protocol.control import Failure
from tensord_shm.protocol.status import Camera, CameraState

log = logging.getLogger(__name__)

_RATE_SECONDS = 5.0


class Condition:
    def __init__(self, status: Camera) -> None:
        self._status = status
        ways = {name: directions((start, end)) for name, (start, end) in status.lines.items()}
        self._no_entries = dict.fromkeys(status.zones, 0)
        self._no_crossings = {name: dict.fromkeys(both, 0) for name, both in ways.items()}
        self.update(entries=self._no_entries, crossings=self._no_crossings)
        self._failure: Failure | None = None
        self._started = time.monotonic()
        self._result_times: deque[float] = deque()

    def state(self) -> cameras.State:
        return cameras.State(self._status.state, time.time(), self._failure, self._status.events)

    def status(self) -> Camera:
        now = time.monotonic()
        self._forget_old_results(now)
        seconds = min(max(now - self._started, 1.0), _RATE_SECONDS)
        return msgspec.structs.replace(self._status, rate=len(self._result_times) / seconds)

    def enter(self, state: CameraState | None, error: Error | None) -> list[Post]:
        """With None it stays in its state. Returns what subscribers must hear of that."""
        old, name = self._status, self._status.name
        state = state or old.state
        message = f"camera {name}: {error}" if error else ""
        self._failure = Failure.of(error_from_code(error.code, message)) if error else None
        if (state, message) == (old.state, old.error):
            return []
        if message and error is not UNFED.error:  # Programs come and go.
            log.error("%s", message, extra={"TENSORD_CAMERA": name})
        else:
            log.info("%s", message or f"camera {name}: {state}", extra={"TENSORD_CAMERA": name})
        text = self._failure.message if self._failure else ""
        self.update(state=state, error=text, last_error=text or old.last_error)
        self.count("outages", (old.state, state) == ("streaming", "connecting"))
        return [Post(self.state())]

    def notify(self, text: str) -> None:
        name = self._status.name
        if (notice := f"camera {name}: {text}") != self._status.notice:
            log.warning("%s", notice, extra={"TENSORD_CAMERA": name})
            self.update(notice=notice)

    def count_result(self, result: cameras.Result) -> None:
        status, layout, now = self._status, result.layout, time.monotonic()
        self.update(
            results=status.results + 1,
            still=status.still + result.still,
            width=layout.width,
            height=layout.height,
            format=layout.format,
        )
        self._result_times.append(now)
        self._forget_old_results(now)

    def count_event(self, event: cameras.Event) -> None:
        self.count("events")
        status, name, label = self._status, event.name, event.detection.label
        if name and event.kind == "entered":
            self.update(
                entries=_with_one_more(status.entries, name),
                entries_by_class=_with_one_more(
                    {label: self._no_entries} | status.entries_by_class, label, name
                ),
            )
        elif name and (way := event.direction):
            by_class = {label: self._no_crossings} | status.crossings_by_class
            self.update(
                crossings=_with_one_more(status.crossings, name, way),
                crossings_by_class=_with_one_more(by_class, label, name, way),
            )

    def count(self, field: str, amount: int = 1) -> None:
        self.update(**{field: getattr(self._status, field) + amount})

    def update(self, **fields: object) -> None:
        self._status = msgspec.structs.replace(self._status, **fields)

    def _forget_old_results(self, now: float) -> None:
        while self._result_times and now - self._result_times[0] > _RATE_SECONDS:
            self._result_times.popleft()


def _with_one_more(counts: dict[str, Any], key: str, *inner_keys: str) -> dict[str, Any]:
    return counts | {key: _with_one_more(counts[key], *inner_keys) if inner_keys else counts[key] + 1}
