"""Request bodies, bounded one by one and all together, on the wire and after decompression."""

import asyncio
import zlib

from tensord import BusyError, InvalidArgumentError
from tensord_daemon.bridges.kserve.http import HttpError, Request
from tensord_daemon.bridges.kserve.wire import parse_length
from tensord_shm.text import size

BODIES_AT_ONCE = 4
"""Of the largest size."""
_INFLATE_STEP = 1 << 20
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Bodies:
    """For the event loop's thread."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: dict[Request, int] = {}
        self._total = 0

    async def read(self, request: Request) -> memoryview:
        """The body, which counts against the total until `release`. Only bytes that have come are counted."""
        self._check(parse_length("content-length", request.headers.get(b"content-length", b"0")))
        if b"upgrade" in request.headers:  # The parser takes what follows the headers for another protocol.
            message = "the bridge speaks only HTTP/1.1; have the client send no Upgrade header"
            raise HttpError(400, message, [(b"connection", b"close")])
        encoding = request.headers.get(b"content-encoding", b"identity").lower()
        pieces = []
        if encoding == b"identity":
            while request.has_more:
                pieces.append(self._hold(request, await request.read()))
        elif encoding in (b"gzip", b"deflate"):
            pieces = await self._inflate(request)
        else:
            raise HttpError(415, "the content encoding must be gzip or deflate")
        return memoryview(b"".join(pieces))

    def release(self, request: Request) -> None:
        self._total -= self._held.pop(request, 0)

    async def _inflate(self, request: Request) -> list[bytes]:
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        pieces = []
        received = 0
        while request.has_more:
            data = await request.read()
            received += len(data)
            self._check(received)
            try:
                while piece := inflater.decompress(data, _INFLATE_STEP):
                    pieces.append(self._hold(request, piece))
                    data = inflater.unconsumed_tail
                    await asyncio.sleep(0)  # A few bytes can stand for many steps.
            except zlib.error as error:
                raise InvalidArgumentError(f"cannot decompress the body: {error}") from None
            if inflater.unused_data:
                raise InvalidArgumentError("the body goes on after the end of its compressed data")
        if not inflater.eof:
            raise InvalidArgumentError("the compressed body is cut short")
        return pieces

    def _hold(self, request: Request, piece: bytes) -> bytes:
        self._held[request] = self._held.get(request, 0) + len(piece)
        self._total += len(piece)
        self._check(self._held[request])
        if self._total > BODIES_AT_ONCE * self._limit:
            raise BusyError("the bridge holds too many request bodies; try again")
        return piece

    def _check(self, nbytes: int) -> None:
        if nbytes > self._limit:
            raise HttpError(413, f"the body is over the limit of {size(self._limit)}; raise --max-body-mib")
