"""Which objects are in front of one camera, and in which zones.

An object counts from `appeared` to `vanished`, so a count agrees with the events, and does not flicker when the
detector misses a picture. Results serve only to find the objects whose `appeared` was not heard, such as a car that
was parked before the bridge started.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import tensord
from tensord_daemon.bridges.mqtt.info import Counted

_RESULTS_TO_APPEAR = 2
"""An object that was in two results has appeared, and so a `vanished` will follow."""


class _Occupant(NamedTuple):
    label: str
    zones: tuple[str, ...]


class Census:
    def __init__(self) -> None:
        self.online = False
        self._objects: dict[int | None, _Occupant] = {}
        """By their tracks."""
        self._in_last_result: set[int | None] = set()
        self._results_to_await = _RESULTS_TO_APPEAR
        self._last_event_time = -math.inf

    @property
    def labels(self) -> set[str]:
        return {each.label for each in self._objects.values()}

    def counts(self) -> Counter[Counted] | None:
        """None while there may be objects that it does not know of."""
        if self._results_to_await:
            return None
        places = (product((None, *each.zones), (None, each.label)) for each in self._objects.values())
        return Counter(counted for place in places for counted in place)

    def note_event(self, event: tensord.Event) -> None:
        if found := event.detection:
            self._last_event_time = event.time
            if event.kind == "vanished":
                self._objects.pop(found.track, None)
            else:
                self._objects[found.track] = _Occupant(found.label, found.zones)
        elif event.kind == "online":
            self.online = True
        else:
            self.note_offline()

    def note_offline(self) -> None:
        self.online = False
        self.start_again()

    def note_result(self, time: float, detections: Sequence[tensord.Detection]) -> None:
        if not self.online:
            return
        # Results travel apart from events. One that is older than an event may show an object that has vanished.
        if time >= self._last_event_time:
            for found in detections:
                if found.track in self._in_last_result:
                    self._objects.setdefault(found.track, _Occupant(found.label, found.zones))
        self._in_last_result = {found.track for found in detections}
        self._results_to_await = max(0, self._results_to_await - 1)

    def start_again(self) -> None:
        """For when events were missed, since an object's `vanished` may have been among them."""
        self._objects.clear()
        self._in_last_result.clear()
        self._results_to_await = _RESULTS_TO_APPEAR if self.online else 0
