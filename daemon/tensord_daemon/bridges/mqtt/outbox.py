"""What waits for the broker. Any thread may use it."""

import contextlib
import itertools
import logging
import os
import threading
import weakref
from collections import deque
from typing import Literal, NamedTuple

log = logging.getLogger(__name__)

_BEFORE_ALL = -1


class Publication(NamedTuple):
    topic: str
    payload: bytes
    qos: Literal[0, 1, 2]
    """Events have 2, snapshots 0, and all else 1."""
    retain: bool


class _QueuedPublication(NamedTuple):
    turn: int
    message: Publication


class Doorbell:
    """Wakes a thread that waits in `select`."""

    def __init__(self) -> None:
        self.descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self.descriptor).atexit = False  # Threads ring it to the very end.

    def ring(self) -> None:
        os.eventfd_write(self.descriptor, 1)

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.descriptor)


class BrokerOutbox:
    """Publications leave in the order in which they came.

    Every event counts, so they queue, up to a limit. Of a retained topic only the newest value does, so that takes
    the place of one that still waits.
    """

    def __init__(self, max_events: int, missed_topic: str) -> None:
        self.doorbell = Doorbell()
        """It rings when there is something new to take."""
        self._max_events = max_events
        self._missed_topic = missed_topic
        self._lock = threading.RLock()
        self._turns = itertools.count()
        self._events: deque[_QueuedPublication] = deque()
        self._changes: dict[str, _QueuedPublication] = {}
        self._retained: dict[str, Publication] = {}
        """All that the broker should have."""
        self._dropped = 0
        """Since the queue was last empty."""
        self._missed = 0
        self.note_missed(0)

    @property
    def waiting_events(self) -> int:
        return len(self._events)

    def add_event(self, topic: str, payload: bytes) -> None:
        with self._lock:
            if len(self._events) == self._max_events:
                if not self._dropped:
                    log.warning("%d events wait for the broker; dropping the oldest", self._max_events)
                self._events.popleft()
                self._dropped += 1
                self.note_missed(1)
            self._events.append(
                _QueuedPublication(next(self._turns), Publication(topic, payload, 2, retain=False))
            )
        self.doorbell.ring()

    def note_missed(self, count: int) -> None:
        """So many events will never reach the broker."""
        with self._lock:
            self._missed += count
            self.retain(self._missed_topic, b"%d" % self._missed)

    def retain(self, topic: str, payload: bytes, *, qos: Literal[0, 1] = 1) -> None:
        message = Publication(topic, payload, qos, retain=True)
        with self._lock:
            if self._retained.get(topic) != message:
                self._retained[topic] = message
                self._change(message)

    def remove(self, topic: str) -> None:
        with self._lock:
            self._retained.pop(topic, None)
            self._change(Publication(topic, b"", 1, retain=True))

    def repeat_retained(self) -> None:
        """For a new connection: the broker may have forgotten them. They go ahead of the events.

        Only a snapshot that was sent before goes after them, since it may be what made the broker hang up.
        """
        with self._lock:
            waiting = {topic: each.message for topic, each in self._changes.items()}
            removals = {topic: message for topic, message in waiting.items() if not message.payload}
            self._changes = {
                topic: _QueuedPublication(_BEFORE_ALL, message)
                for topic, message in (removals | self._retained).items()
                if message.qos or topic in waiting
            }
            for topic, message in self._retained.items():
                if topic not in self._changes:
                    self._change(message)

    def take(self) -> Publication | None:
        with self._lock:
            change = next(iter(self._changes.values()), None)
            if change and not (self._events and self._events[0].turn < change.turn):
                return self._changes.pop(change.message.topic).message
            if len(self._events) == 1 and self._dropped:
                log.warning(
                    "events that were dropped from the full queue: %d; see --max-events", self._dropped
                )
                self._dropped = 0
            return self._events.popleft().message if self._events else None

    def _change(self, message: Publication) -> None:
        earlier = self._changes.get(message.topic)
        self._changes[message.topic] = _QueuedPublication(
            earlier.turn if earlier else next(self._turns), message
        )
        self.doorbell.ring()
