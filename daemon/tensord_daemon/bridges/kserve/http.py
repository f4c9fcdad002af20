"""An ASGI request and its response, with no more than the bridge needs."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgspec

Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
Headers = Sequence[tuple[bytes, bytes]]

JSON: Headers = ((b"content-type", b"application/json"),)


class HttpError(Exception):
    """A refusal that is about HTTP, and so is none of tensord's errors."""

    def __init__(self, status: int, message: str, headers: Headers = ()) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


class ClientGoneError(Exception):
    """There is nobody to reply to."""


class Request:
    def __init__(self, scope: Event, receive: Receive) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        """By their names in lower case."""
        self.parameters: dict[str, str] = {}
        """What the route found in the path."""
        self.has_more = True
        self._receive = receive

    async def read(self) -> bytes:
        """The next piece of the body, while `has_more`."""
        event = await self._receive()
        if event["type"] != "http.request":
            raise ClientGoneError
        self.has_more = event["more_body"]
        piece: bytes = event["body"]
        return piece

    async def check_connected(self) -> None:
        """After the body, the only event that can come is that the client has left."""
        waiting = asyncio.ensure_future(self._receive())
        await asyncio.sleep(0)
        if not waiting.cancel():
            raise ClientGoneError


class Response(NamedTuple):
    body: bytes = b""
    headers: Headers = ()
    status: int = 200

    @classmethod
    def of(cls, value: object) -> "Response":
        return cls(msgspec.json.encode(value), JSON)

    @classmethod
    def of_error(cls, status: int, message: str, headers: Headers = ()) -> "Response":
        return cls(msgspec.json.encode({"error": message}), (*JSON, *headers), status)

    async def send(self, send: Send) -> None:
        headers = [*self.headers, (b"content-length", b"%d" % len(self.body))]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": self.body})
