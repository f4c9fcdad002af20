"""Request bodies, bounded one by one and all together, on the wire and after decompression."""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tensord import BusyError, InvalidArgumentError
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
        self._held = 0

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[memoryview]:
        """The body, which counts against the total until the block ends. Only bytes that came are counted."""
        self._check(parse_length("content-length", request.headers.get("content-length", "0")))
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(415, f"the content encoding must be gzip or deflate, not {encoding!r:.40}")
        pieces = []
        nbytes = 0
        try:
            async for piece in request.stream() if encoding == "identity" else self._inflate(request):
                nbytes += len(piece)
                self._held += len(piece)
                self._check(nbytes)
                if self._held > BODIES_AT_ONCE * self._limit:
                    raise BusyError("the bridge holds too many request bodies; try again")
                if piece:
                    pieces.append(piece)
            body = b"".join(pieces)
            del pieces
            yield memoryview(body)
        finally:
            self._held -= nbytes

    async def _inflate(self, request: Request) -> AsyncIterator[bytes]:
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        received = 0
        async for data in request.stream():
            received += len(data)
            self._check(received)
            try:
                while piece := inflater.decompress(data, _INFLATE_STEP):
                    yield piece
                    data = inflater.unconsumed_tail
                    await asyncio.sleep(0)  # A few bytes can stand for many steps.
            except zlib.error as error:
                raise InvalidArgumentError(f"cannot decompress the body: {error}") from None
            if inflater.unused_data:
                raise InvalidArgumentError("the body goes on after the end of its compressed data")
        if not inflater.eof:
            raise InvalidArgumentError("the compressed body is cut short")

    def _check(self, nbytes: int) -> None:
        if nbytes > self._limit:
            raise HTTPException(
                413, f"the body is over the limit of {size(self._limit)}; raise --max-body-mib"
            )
