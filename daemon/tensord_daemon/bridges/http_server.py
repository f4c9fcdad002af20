"""Serves an aiohttp application, and does what aiohttp leaves to a proxy: it hangs up on clients that stall."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable
from http import HTTPStatus

import msgspec
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from tensord_shm.linux import SOMAXCONN

log = logging.getLogger(__name__)
# aiohttp would log a traceback for every request that is not HTTP. Its client is told, which is enough.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))

WATCH_SECONDS = 5.0
"""A request or a reply that has moved by less than MIN_PROGRESS_BYTES in this time has stalled."""
MIN_PROGRESS_BYTES = 4096
IDLE_SECONDS = 75
"""Longer than load balancers keep a connection, so that they are the ones to close it."""
MAX_HEADER_BYTES = 64 << 10
_GRACE_SECONDS = 10
_END_OF_HEADERS = b"\r\n\r\n"


def serve(application: web.Application, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Until SIGTERM or SIGINT. Requests in flight are then answered first. Bodies are not decompressed."""
    application.middlewares.insert(0, _tell_connection)

    async def main() -> None:
        loop = asyncio.get_running_loop()
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stopping.set)
        runner = web.AppRunner(
            application,
            logger=log,
            access_log=None,
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            keepalive_timeout=IDLE_SECONDS,
            shutdown_timeout=_GRACE_SECONDS,
        )
        await runner.setup()
        make_protocol = runner.server
        assert make_protocol is not None
        server = await loop.create_server(
            lambda: HttpConnection(make_protocol()), sock=listener, backlog=SOMAXCONN
        )
        on_ready()
        await stopping.wait()
        server.close()
        await runner.cleanup()

    uvloop.run(main())


class HttpConnection(asyncio.Protocol):
    """Stands between a socket and aiohttp's protocol, passes everything on, and watches how the bytes move."""

    def __init__(self, http: asyncio.Protocol) -> None:
        self._http = http
        self._request: web.Request | None = None
        """The latest one whose headers have come."""
        self._handling = False
        self._headers: bytearray | None = bytearray()
        """What has come of the next request's headers. None from their end until it has been answered."""
        self._withheld = b""
        """What came when the headers were over their limit."""
        self._received = self._unsent = 0
        """Bytes that have come since the last look, and that were waiting to be sent then."""
        self._is_fresh = False
        """Whether a request has begun since the last look, and so has had less than its time."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._watch = asyncio.get_running_loop().call_later(WATCH_SECONDS, self._look)
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        self._request = None
        self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._headers is not None and not self._is_reading_body():
            self._is_fresh |= not self._headers
            self._headers += memoryview(data)[: MAX_HEADER_BYTES - len(self._headers)]
            if _END_OF_HEADERS in self._headers.lstrip():
                self._headers = None
            elif len(self._headers) == MAX_HEADER_BYTES:
                # On a connection that has been used, this may yet be the body of a request that was sent
                # ahead, and that aiohttp has queued. That one will begin before the next look.
                self._withheld += data
                self._transport.pause_reading()
                if self._request is None:
                    self._hang_up()
                return
        self._http.data_received(data)

    def begin(self, request: web.Request) -> None:
        """The application has taken up a request."""
        self._request, self._handling, self._headers, self._is_fresh = request, True, None, True
        if withheld := self._withheld:
            self._withheld = b""
            self._transport.resume_reading()
            self._http.data_received(withheld)

    def end(self) -> None:
        """The application has made its reply, which aiohttp goes on to send."""
        self._handling, self._headers = False, bytearray()

    def _is_reading_body(self) -> bool:
        return self._request is not None and not self._request.content.is_eof()

    def _look(self) -> None:
        """End a connection whose reply or request has stalled, or that has never sent one. A slow run is no stall."""
        self._watch = asyncio.get_running_loop().call_later(WATCH_SECONDS, self._look)
        received, self._received = self._received, 0
        was_unsent, self._unsent = self._unsent, self._transport.get_write_buffer_size()
        if self._is_fresh:
            self._is_fresh = False
        elif was_unsent and 0 <= was_unsent - self._unsent < min(was_unsent, MIN_PROGRESS_BYTES):
            self._transport.abort()
        elif received < MIN_PROGRESS_BYTES and not self._unsent:
            if self._headers or (self._handling and self._is_reading_body()):
                self._hang_up()
            elif self._request is None:
                self._transport.close()

    def _hang_up(self) -> None:
        """Refuse a request that is incomplete. aiohttp offers no way to answer one, so this writes the reply."""
        status, error = 408, "the request stalled before it was complete"
        if self._withheld:
            status, error = 431, f"the request's headers are over the limit of {MAX_HEADER_BYTES} bytes"
        body = msgspec.json.encode({"error": error})
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        if not self._transport.is_closing():
            self._transport.write(head.encode() + body)
            self._transport.close()


@web.middleware
async def _tell_connection(request: web.Request, handler: Handler) -> web.StreamResponse:
    # A client that has left gets no reply, and aiohttp would log the error as a failure of ours.
    with contextlib.suppress(ConnectionError):
        if request.transport and isinstance(connection := request.transport.get_protocol(), HttpConnection):
            connection.begin(request)
            try:
                return await handler(request)
            finally:
                connection.end()
    return web.Response(status=HTTPStatus.BAD_REQUEST)
