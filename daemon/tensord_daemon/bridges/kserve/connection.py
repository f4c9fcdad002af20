"""What uvicorn leaves to a proxy: hanging up on clients that stall, or whose headers never end."""

import asyncio
from http import HTTPStatus

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

WATCH_SECONDS = 5.0
"""A request or a reply that has hardly moved from one look to the next has stalled."""
MIN_PROGRESS_BYTES = 4096
IDLE_SECONDS = 75
"""Longer than load balancers keep a connection, so that they are the ones to close it."""
MAX_HEADER_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._requests = 0
        self._receiving = True
        self._answered = False
        """Whether the request that is coming in has been refused already."""
        self._received = 0
        self._header_bytes = 0
        self._idle_seconds = 0.0
        self._last_look = (0, 0, 0)
        self._watch = self.loop.call_later(WATCH_SECONDS, self._look)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self._hang_up(431, f"the request's headers are over the limit of {MAX_HEADER_BYTES} bytes")

    def on_message_begin(self) -> None:
        self._requests += 1
        self._receiving, self._answered = True, False
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._receiving = False
        self._header_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._answered = self.cycle.response_complete and self.cycle.scope is self.scope
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._hang_up(400, "the request is not valid HTTP/1.1")

    def _look(self) -> None:
        self._watch = self.loop.call_later(WATCH_SECONDS, self._look)
        requests, received, unsent = self._last_look
        self._last_look = (self._requests, self._received, self.transport.get_write_buffer_size())
        working = self.cycle is not None and not self.cycle.response_complete
        if self._requests != requests:
            self._idle_seconds = 0
        elif unsent and 0 <= unsent - self._last_look[2] < min(unsent, MIN_PROGRESS_BYTES):
            self.transport.abort()
        elif self._receiving and not self.pipeline:
            if self._received - received < MIN_PROGRESS_BYTES:
                self._hang_up(408, "the request stalled before it was complete")
        elif not working and not unsent:
            self._idle_seconds += WATCH_SECONDS
            if self._idle_seconds > IDLE_SECONDS:
                self.transport.close()

    def _hang_up(self, status: int, error: str) -> None:
        if self.transport.is_closing():
            return
        # The reason must not be taken for the reply to another request.
        earlier_pending = self.pipeline or (
            self.cycle is not None and self.cycle.scope is not self.scope and not self.cycle.response_complete
        )
        if self._requests and not self._answered and not earlier_pending:
            body = msgspec.json.encode({"error": error})
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
