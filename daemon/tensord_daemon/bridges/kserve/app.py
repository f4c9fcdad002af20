"""The routes, as an aiohttp application."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator
from weakref import WeakKeyDictionary

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from aiohttp.web import Request, Response

import tensord
from tensord_daemon.bridges.kserve import descriptions, wire
from tensord_daemon.bridges.kserve.bodies import Bodies
from tensord_daemon.bridges.kserve.inference import InferenceCall, Reply
from tensord_daemon.bridges.kserve.peers import caller_of, user_of_peer
from tensord_daemon.bridges.kserve.regions import RegionRegistration, Regions
from tensord_daemon.bridges.kserve.repository import OpenVersion, Repository
from tensord_daemon.bridges.kserve.threads import Threads
from tensord_shm.specs import Priority

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 60.0
_MAX_THREADS = 96
"""Each has an executor, of which the daemon gives one client 128 by default."""
_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready")
_NOT_LOCAL = ("Forwarded", "X-Forwarded-For", "X-Real-IP", "Via", "Origin")
"""Headers that a proxy or a web page adds."""
_STATUSES: dict[type[Exception], int] = {
    tensord.InvalidArgumentError: 400,
    tensord.UnsupportedModelError: 400,
    tensord.RunFailedError: 400,
    tensord.PermissionDeniedError: 403,
    tensord.NotFoundError: 404,
    tensord.DeadlineExceededError: 504,
}
"""Any other of our errors is this board's own trouble: 503, which tells a load balancer to try another."""


class _IndexRequest(msgspec.Struct):
    ready: bool = False


class Routes:
    def __init__(
        self, repository: Repository, *, token: bytes | None, shared_memory: bool, max_body_bytes: int
    ) -> None:
        self._repository = repository
        self._token = token
        self._shared_memory = shared_memory
        self._regions_by_user: dict[int, Regions] = {}
        self._regions_by_connection: WeakKeyDictionary[asyncio.BaseProtocol, Regions] = WeakKeyDictionary()
        self._bodies = Bodies(max_body_bytes)
        self._threads = Threads(_MAX_THREADS)

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._authenticate_and_report_errors])
        application.cleanup_ctx.append(self._follow_the_daemon)
        get, post = application.router.add_get, application.router.add_post
        get("/v2", self._server_metadata)
        get("/v2/health/live", _live)
        get("/v2/health/ready", self._ready)
        for model in ("/v2/models/{model:[^/]+}", "/v2/models/{model:[^/]+}/versions/{version}"):
            post(f"{model}/infer", self._infer)
            get(model, self._metadata)
            get(f"{model}/config", self._configuration)
            get(f"{model}/ready", self._model_ready)
        post("/v2/repository/index", self._index)
        post("/v2/repository/models/{model}/{verb:load|unload}", _refuse_loading)
        post("/v2/systemsharedmemory/region/{region:[^/]+}/register", self._register)
        for region in ("", "/region/{region:[^/]+}"):
            post(f"/v2/systemsharedmemory{region}/unregister", self._unregister)
            get(f"/v2/systemsharedmemory{region}/status", self._region_status)
            # Stock clients begin by clearing all shared memory, of both kinds.
            post(f"/v2/cudasharedmemory{region}/unregister", _nothing)
        get("/v2/cudasharedmemory/status", _empty_list)
        return application

    async def _follow_the_daemon(self, application: web.Application) -> AsyncIterator[None]:
        refreshing = asyncio.create_task(self._repository.keep_fresh())
        yield
        refreshing.cancel()
        self._repository.close()

    @web.middleware
    async def _authenticate_and_report_errors(self, request: Request, handler: Handler) -> web.StreamResponse:
        try:
            self._authenticate(request)
            return await handler(request)
        except web.HTTPNotFound:
            return _error(404, f"the bridge has no route {request.path!r:.200}")
        except web.HTTPMethodNotAllowed as error:
            allowed = ", ".join(sorted(error.allowed_methods))
            return _error(405, f"this route takes {allowed}", {"Allow": allowed})
        except web.HTTPUnauthorized as error:
            return _error(401, error.text, {"WWW-Authenticate": "Bearer"})
        except web.HTTPError as error:
            return _error(error.status, error.text)
        except tensord.Error as error:
            if (status := _STATUSES.get(type(error), 503)) == 503:
                log.warning("cannot serve %s: %s", request.path, error)
            return _error(status, str(error))
        except ConnectionError:
            raise
        except Exception:
            log.exception("a request for %s failed", request.path)
            return _error(500, "the bridge failed; its log has the details")

    def _authenticate(self, request: Request) -> None:
        if self._token is None or request.path in _OPEN_PATHS:
            return
        scheme, _, token = (
            request.headers.get("Authorization", "").encode(errors="surrogateescape").partition(b" ")
        )
        if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
            raise web.HTTPUnauthorized(text="send the bridge's token as 'Authorization: Bearer TOKEN'")

    async def _server_metadata(self, request: Request) -> Response:
        extensions = ["binary_tensor_data", "classification", "model_configuration", "schedule_policy"]
        if self._may_share(request):
            extensions.append("system_shared_memory")
        return _json({"name": "tensord", "version": tensord.__version__, "extensions": extensions})

    async def _ready(self, request: Request) -> Response:
        """A model that has failed does not count: it would take the board's other models out of service."""
        try:
            statuses = await asyncio.to_thread(self._repository.statuses)
        except tensord.Error as error:
            log.warning("not ready: %s", error)
            raise web.HTTPServiceUnavailable(
                text="the daemon does not answer; the bridge's log says why"
            ) from None
        if any(status.state == "loading" for status in statuses.values()):
            raise web.HTTPServiceUnavailable(text="models are loading")
        # The specification names the first key, and KServe's client reads the second.
        return _json({"live": True, "ready": True})

    async def _model_ready(self, request: Request) -> Response:
        status = await asyncio.to_thread(self._repository.ready_status, _model_name(request))
        return _json({"name": status.name, "ready": True})

    async def _index(self, request: Request) -> Response:
        async with self._bodies.read(request) as body:
            only_ready = bool(body) and wire.decode(body, _IndexRequest).ready
        states = {"ready": "READY", "loading": "LOADING"}
        return _json(
            [
                {
                    "name": name,
                    "version": wire.VERSION,
                    "state": states.get(status.state, "UNAVAILABLE"),
                    "reason": status.reason,
                }
                for name, status in (await asyncio.to_thread(self._repository.statuses)).items()
                if status.state == "ready" or not only_ready
            ]
        )

    async def _metadata(self, request: Request) -> Response:
        name = _model_name(request)
        return _json(descriptions.metadata(name, (await self._served(name)).model))

    async def _configuration(self, request: Request) -> Response:
        name = _model_name(request)
        return _json(descriptions.configuration(name, (await self._served(name)).model))

    async def _infer(self, request: Request) -> Response:
        name = _model_name(request)
        async with self._bodies.read(request) as body:
            arrived = time.monotonic()
            try:
                reply = await self._infer_once(request, await self._served(name), body, arrived)
            except tensord.InvalidStateError:  # The model or the connection was replaced before the run.
                reply = await self._infer_once(request, await self._served(name), body, arrived)
        if not reply.tensors:
            return Response(body=reply.json, content_type="application/json")
        headers = {wire.HEADER_LENGTH: str(len(reply.json))}
        return Response(body=b"".join([reply.json, *reply.tensors]), headers=headers)

    async def _infer_once(
        self, request: Request, served: OpenVersion, body: memoryview, arrived: float
    ) -> Reply:
        text, binary = wire.split(body, request.headers.get(wire.HEADER_LENGTH))
        if binary and not text:
            asked = wire.raw_request(served.model.inputs, len(binary))
        else:
            asked = wire.decode(text, wire.InferenceRequest)
        inference = InferenceCall(
            served.status.name,
            served.model,
            asked,
            binary,
            lambda placement: self._local_regions(request).window(placement),
        )
        level = asked.parameters.level()
        deadline = arrived + (asked.parameters.timeout / 1e6 or DEFAULT_TIMEOUT)
        turns = served.turns[level]
        try:
            await asyncio.wait_for(turns.acquire(), deadline - time.monotonic() if turns.locked() else None)
        except asyncio.TimeoutError:
            raise tensord.DeadlineExceededError("the timeout passed while the request was queued") from None
        try:
            if request.transport is None:
                raise ConnectionResetError("the client left while its request was queued")
            caller = caller_of(request.transport)
            return await self._threads.call(lambda: self._run(served, level, caller, inference, deadline))
        finally:
            turns.release()

    def _run(
        self, served: OpenVersion, level: Priority, caller: str, inference: InferenceCall, deadline: float
    ) -> Reply:
        """On a thread of its own."""

        def attempt() -> Reply:
            with served.executors[level].borrow(caller) as executor:
                return inference.run(executor, deadline)

        try:
            return attempt()
        except tensord.BudgetExceededError:
            self._repository.trim(everything=True)  # Idle executors may be what fills the budget.
            return attempt()
        except tensord.DaemonUnavailableError:
            self._repository.disconnect(served.runtime)
            raise
        except (tensord.InvalidStateError, tensord.NotFoundError):
            self._repository.forget(served)
            raise

    async def _served(self, name: str) -> OpenVersion:
        return self._repository.cached(name) or await asyncio.to_thread(self._repository.open, name)

    async def _register(self, request: Request) -> Response:
        regions = self._local_regions(request)
        async with self._bodies.read(request) as body:
            regions.register(request.match_info["region"], wire.decode(body, RegionRegistration))
        return Response()

    async def _unregister(self, request: Request) -> Response:
        if self._may_share(request):
            self._local_regions(request).unregister(request.match_info.get("region"))
        return Response()

    async def _region_status(self, request: Request) -> Response:
        name = request.match_info.get("region")
        if name is None and not self._may_share(request):
            return _json([])
        return _json(self._local_regions(request).status(name))

    def _may_share(self, request: Request) -> bool:
        """The listener is local whenever the option is on, so it remains to rule out a relayed request."""
        return self._shared_memory and not any(name in request.headers for name in _NOT_LOCAL)

    def _local_regions(self, request: Request) -> Regions:
        """The regions of the user who sent the request."""
        if not self._shared_memory:
            raise tensord.PermissionDeniedError("shared memory is off; start the bridge with --shared-memory")
        if not self._may_share(request):
            raise tensord.PermissionDeniedError(
                "shared memory is for programs on the bridge's own machine, not through a proxy or a browser"
            )
        if (transport := request.transport) is None:
            raise ConnectionResetError("the client has left")
        if (connection := transport.get_protocol()) not in self._regions_by_connection:
            if (user := user_of_peer(transport.get_extra_info("socket"))) is None:
                raise tensord.PermissionDeniedError("the bridge cannot tell whose connection this is")
            self._regions_by_connection[connection] = self._regions_by_user.setdefault(user, Regions(user))
        return self._regions_by_connection[connection]


def _json(value: object) -> Response:
    return Response(body=msgspec.json.encode(value), content_type="application/json")


def _error(status: int, reason: str | None, headers: dict[str, str] | None = None) -> Response:
    body = msgspec.json.encode({"error": reason})
    return Response(body=body, content_type="application/json", status=status, headers=headers)


def _model_name(request: Request) -> str:
    name = request.match_info["model"]
    if (version := request.match_info.get("version", wire.VERSION)) != wire.VERSION:
        raise tensord.NotFoundError(f"a model has only the version {wire.VERSION}, not {version!r:.40}")
    return name


async def _live(request: Request) -> Response:
    return _json({"live": True})


async def _nothing(request: Request) -> Response:
    return Response()


async def _empty_list(request: Request) -> Response:
    return _json([])


async def _refuse_loading(request: Request) -> Response:
    raise tensord.InvalidArgumentError(
        "the daemon's configuration decides which models are served; edit it and reload the daemon"
    )
