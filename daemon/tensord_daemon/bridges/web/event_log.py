"""The latest events, with their snapshots. They are kept in memory only."""

import asyncio
import itertools
import time
from collections.abc import Collection
from dataclasses import dataclass

import tensord
from tensord_daemon.bridges.web import pictures
from tensord_daemon.bridges.web.messages import Events, Found, PageEvent

MAX_EVENTS = 60
MAX_SNAPSHOT_BYTES = 32 << 20


@dataclass
class Entry:
    event: PageEvent
    snapshot: bytes
    _thumbnail: asyncio.Future[bytes] | None = None

    async def thumbnail(self) -> bytes:
        """It is made when the first viewer asks."""
        if not self._thumbnail:
            assert self.event.found
            making = asyncio.to_thread(pictures.thumbnail, self.snapshot, self.event.found.box)
            self._thumbnail = asyncio.create_task(making)
        return await asyncio.shield(self._thumbnail)


class EventLog:
    def __init__(self) -> None:
        self.numbers: list[int] = []
        """Of the events that it has. A change replaces the list."""
        self._entries: dict[int, Entry] = {}
        self._offline: set[str] = set()
        # Numbers begin at the time, so a page that outlives the bridge gets no other event's snapshot.
        self._counter = itertools.count(time.time_ns() // 1000)

    def add(self, event: tensord.Event) -> None:
        if event.kind == "offline":
            self._offline.add(event.camera)
        elif event.kind == "online":
            if event.camera not in self._offline:
                return  # Every new listener is told this of a camera that was streaming all along.
            self._offline.remove(event.camera)
        listed = PageEvent(
            number=next(self._counter),
            kind=event.kind,
            camera=event.camera,
            time=event.time,
            name=event.name,
            direction=event.direction,
            found=Found.of(event.detection, with_mask=False) if event.detection else None,
            has_snapshot=bool(event.jpeg),
        )
        entries = [*self._entries.values(), Entry(listed, event.jpeg or b"")][-MAX_EVENTS:]
        while sum(len(entry.snapshot) for entry in entries) > MAX_SNAPSHOT_BYTES:
            del entries[0]
        self._keep(entries)

    def keep_only(self, cameras: Collection[str]) -> None:
        """A camera that was removed, or has become private to a group, takes its pictures with it."""
        self._offline.intersection_update(cameras)
        self._keep([entry for entry in self._entries.values() if entry.event.camera in cameras])

    def since(self, number: int) -> Events:
        added = [entry.event for entry in self._entries.values() if entry.event.number > number]
        return Events(added, self.numbers)

    def with_snapshot(self, number: int) -> Entry:
        if not (entry := self._entries.get(number)) or not entry.snapshot:
            raise tensord.NotFoundError("the bridge no longer has this event's snapshot")
        return entry

    def _keep(self, entries: list[Entry]) -> None:
        self._entries = {entry.event.number: entry for entry in entries}
        self.numbers = list(self._entries)
