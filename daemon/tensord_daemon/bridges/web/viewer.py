"""One open page. Only the newest message of each kind waits for it, so a slow one holds up nobody."""

import asyncio
from collections import Counter

import msgspec
from aiohttp import web

from tensord_daemon.bridges.web.event_log import EventLog

PICTURES_IN_FLIGHT = 2
"""Of one camera, that the page has not yet shown. The second hides the network's delay."""


class Viewer:
    def __init__(self, socket: web.WebSocketResponse, events: EventLog) -> None:
        self.cameras: frozenset[str] = frozenset()
        """Those that it has in sight."""
        self._socket = socket
        self._events = events
        self._told_events: list[int] | None = None
        self._texts: dict[str, bytes] = {}
        self._pictures: dict[str, bytes] = {}
        self._in_flight: Counter[str] = Counter()
        self._has_news = asyncio.Event()

    def offer_text(self, kind: str, message: bytes) -> None:
        self._texts[kind] = message
        self.wake()

    def offer_picture(self, camera: str, message: bytes) -> None:
        self._pictures[camera] = message
        self.wake()

    def withdraw_picture(self, camera: str) -> None:
        self._pictures.pop(camera, None)

    def has_room(self, camera: str) -> bool:
        return self._in_flight[camera] + (camera in self._pictures) < PICTURES_IN_FLIGHT

    def note_shown(self, camera: str) -> None:
        if self._in_flight[camera]:
            self._in_flight[camera] -= 1
        if camera in self._pictures:
            self.wake()

    def wake(self) -> None:
        self._has_news.set()

    async def keep_sending(self) -> None:
        """Until the connection is lost."""
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            for kind in list(self._texts):
                await self._send_text(self._texts.pop(kind))
            if self._told_events != self._events.numbers:
                news = self._events.since(max(self._told_events or [0]))
                self._told_events = self._events.numbers
                await self._send_text(msgspec.json.encode(news))
            for camera in list(self._pictures):
                if self._in_flight[camera] < PICTURES_IN_FLIGHT and camera in self._pictures:
                    self._in_flight[camera] += 1
                    await self._socket.send_bytes(self._pictures.pop(camera))

    async def _send_text(self, message: bytes) -> None:
        await self._socket.send_frame(message, web.WSMsgType.TEXT)
