"""Request bodies, bounded one by one and all together, on the wire and after decompression."""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator

from aiohttp import web

from tensord import BusyError, InvalidArgumentError
from tensord_shm.text import size

BODIES_AT_ONCE = 4
"""Of the largest size."""
_INFLATE_STEP = 1 << 20
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Bodies:
    """For the event loop's thread."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._total = 0

    @contextlib.asynccontextmanager
    async def read(self, request: web.Request) -> AsyncIterator[memoryview]:
        """The body, which counts against the total until the block ends. Only bytes that have come count."""
        self._check(request.content_length or 0)
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise web.HTTPUnsupportedMediaType(text="the content encoding must be gzip or deflate")
        pieces = []
        held = 0
        try:
            received = request.content.iter_any()
            async for piece in received if encoding == "identity" else self._inflate(received):
                pieces.append(piece)
                held += len(piece)
                self._total += len(piece)
                self._check(held)
                if self._total > BODIES_AT_ONCE * self._limit:
                    raise BusyError("the bridge holds too many request bodies; try again")
            body = memoryview(b"".join(pieces))
            pieces.clear()
            yield body
        finally:
            self._total -= held

    async def _inflate(self, compressed: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        received = 0
        async for data in compressed:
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
            reason = f"the body is over the limit of {size(self._limit)}; raise --max-body-mib"
            raise web.HTTPRequestEntityTooLarge(self._limit, nbytes, text=reason)
