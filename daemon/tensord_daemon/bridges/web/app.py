"""The routes, as an aiohttp application. The page's own files hold nothing private; all under /api does."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator
from importlib import resources

import msgspec
from aiohttp import WSCloseCode, web
from aiohttp.typedefs import Handler
from aiohttp.web import Request, Response

import tensord
from tensord_daemon.bridges.web import photos
from tensord_daemon.bridges.web.guard import Guard
from tensord_daemon.bridges.web.hub import MAX_VIEWERS, Hub
from tensord_daemon.bridges.web.messages import Shown, Watch
from tensord_daemon.bridges.web.viewer import Viewer
from tensord_shm.text import size

log = logging.getLogger(__name__)

MAX_PHOTOS_AT_ONCE = 4
"""That are being sent or wait for their turn. They are decoded one at a time."""
_PROTOCOL = "tensord"
_MAX_MESSAGE_BYTES = 128 << 10
_HEARTBEAT_SECONDS = 30
_CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # With Trusted Types required and no policy allowed, the browser refuses to parse any string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # With no-referrer, a browser may send its own Origin as "null".
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_STATUSES: dict[type[Exception], int] = {
    tensord.InvalidArgumentError: 400,
    tensord.UnsupportedModelError: 400,
    tensord.PermissionDeniedError: 403,
    tensord.NotFoundError: 404,
}
"""Any other of our errors is the board's own trouble: 503."""
_FROM_PAGE: msgspec.json.Decoder[Watch | Shown] = msgspec.json.Decoder(Watch | Shown)


class WebRoutes:
    def __init__(self, hub: Hub, guard: Guard) -> None:
        self._hub = hub
        self._guard = guard
        folder = resources.files(__package__) / "page"
        self._files = {
            file.name: file.read_bytes()
            for file in folder.iterdir()
            if file.name.rpartition(".")[2] in _CONTENT_TYPES
        }
        self._edition = hashlib.sha256(b"".join(sorted(self._files.values()))).hexdigest()[:16]
        """A page that finds another one after a restart has outlived an upgrade, and loads itself again."""
        self._sockets: set[web.WebSocketResponse] = set()
        self._photos = 0
        self._photo_turn = asyncio.Lock()

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._guard_and_report_errors])
        application.cleanup_ctx.append(self._run_hub)
        application.on_shutdown.append(self._close_sockets)
        application.on_response_prepare.append(_add_headers)
        get = application.router.add_get
        get("/", self._file, name="index")
        get("/{name}", self._file, name="file")
        get("/api/hello", self._hello)
        get("/api/live", self._live)
        get("/api/events/{number:[0-9]{1,18}}/{kind:snapshot|thumbnail}", self._snapshot)
        application.router.add_post("/api/answer", self._answer)
        return application

    async def _run_hub(self, application: web.Application) -> AsyncIterator[None]:
        self._hub.start()
        yield
        self._hub.stop()

    async def _close_sockets(self, application: web.Application) -> None:
        await asyncio.gather(
            *(each.close(code=WSCloseCode.GOING_AWAY, drain=False) for each in self._sockets)
        )

    @web.middleware
    async def _guard_and_report_errors(self, request: Request, handler: Handler) -> web.StreamResponse:
        try:
            self._guard.check_host(request)
            self._guard.check_origin(request)
            if request.match_info.route.name not in ("index", "file"):
                self._guard.check_token(request)
            return await handler(request)
        except web.HTTPError as error:
            headers = {
                key: error.headers[key] for key in ("Allow", "WWW-Authenticate") if key in error.headers
            }
            return web.json_response({"error": error.text}, status=error.status, headers=headers)
        except tensord.Error as error:
            return web.json_response({"error": str(error)}, status=_STATUSES.get(type(error), 503))
        except ConnectionError:
            raise
        except Exception:
            log.exception("a request for %s failed", request.path)
            return web.json_response({"error": "the bridge failed; its log says why"}, status=500)

    async def _file(self, request: Request) -> Response:
        name = request.match_info.get("name", "index.html")
        if name not in self._files:
            raise web.HTTPNotFound
        kind = _CONTENT_TYPES[name.rpartition(".")[2]]
        return Response(body=self._files[name], content_type=kind, charset="utf-8")

    async def _hello(self, request: Request) -> Response:
        """A browser does not tell a page why a WebSocket was refused, so the page asks here first."""
        self._check_room()
        return web.json_response({"edition": self._edition, "max_photo_bytes": photos.MAX_PHOTO_BYTES})

    async def _live(self, request: Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(
            protocols=[_PROTOCOL],
            compress=False,
            heartbeat=_HEARTBEAT_SECONDS,
            max_msg_size=_MAX_MESSAGE_BYTES,
            timeout=1,
        )
        # aiohttp would log the subprotocols of a request that lacks ours, and one of them is the token.
        if _PROTOCOL not in map(str.strip, request.headers.get("Sec-WebSocket-Protocol", "").split(",")):
            raise web.HTTPBadRequest(text=f"this is a WebSocket with the subprotocol {_PROTOCOL}")
        await self._hub.check_cameras()
        self._check_room()
        await socket.prepare(request)
        self._sockets.add(socket)
        viewer = Viewer(socket, self._hub.events)
        sending = asyncio.create_task(viewer.keep_sending())
        try:
            with self._hub.admit(viewer):
                async for message in socket:
                    if message.type is not web.WSMsgType.TEXT:
                        break
                    self._hub.hear(viewer, _FROM_PAGE.decode(message.data))
        except (msgspec.DecodeError, RecursionError):
            await socket.close(code=WSCloseCode.UNSUPPORTED_DATA, message=b"that is no message of the page")
        finally:
            self._sockets.discard(socket)
            sending.cancel()
            with contextlib.suppress(asyncio.CancelledError, ConnectionError):
                await sending
        return socket

    def _check_room(self) -> None:
        if self._hub.is_full:
            raise tensord.BusyError(f"the bridge already serves {MAX_VIEWERS} pages; close one")

    async def _snapshot(self, request: Request) -> Response:
        await self._hub.check_cameras()
        entry = self._hub.events.with_snapshot(int(request.match_info["number"]))
        jpeg = entry.snapshot if request.match_info["kind"] == "snapshot" else await entry.thumbnail()
        return Response(body=jpeg, content_type="image/jpeg")

    async def _answer(self, request: Request) -> Response:
        if self._photos >= MAX_PHOTOS_AT_ONCE:
            raise tensord.BusyError("the bridge is busy with other photos; try again")
        self._photos += 1
        try:
            file = await _read_photo(request)
            async with self._photo_turn:
                with await self._hub.connect() as runtime:
                    reply = await asyncio.to_thread(
                        photos.answer, runtime, request.query.get("model", ""), file
                    )
        finally:
            self._photos -= 1
        return Response(body=reply, content_type="application/octet-stream")


async def _read_photo(request: Request) -> bytes:
    file = bytearray()
    while max(len(file), request.content_length or 0) <= photos.MAX_PHOTO_BYTES:
        if not (piece := await request.content.readany()):
            return bytes(file)
        file += piece
    limit = photos.MAX_PHOTO_BYTES
    raise web.HTTPRequestEntityTooLarge(limit, len(file), text=f"the file is over the limit of {size(limit)}")


async def _add_headers(request: Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
