"""The routes, as an ASGI application."""

import asyncio
import hmac
import logging
import re
import time
from collections.abc import Awaitable, Callable

import msgspec

import tensord
from tensord_daemon.bridges.kserve import wire
from tensord_daemon.bridges.kserve.bodies import Bodies
from tensord_daemon.bridges.kserve.http import (
    JSON,
    ClientGoneError,
    Event,
    HttpError,
    Receive,
    Request,
    Response,
    Send,
)
from tensord_daemon.bridges.kserve.inference import Inference, Reply
from tensord_daemon.bridges.kserve.regions import Regions, Registration
from tensord_daemon.bridges.kserve.repository import Repository, Served
from tensord_daemon.bridges.kserve.threads import Threads
from tensord_shm.specs import Priority

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 60.0
_MAX_THREADS = 96
"""Each has an executor, of which the daemon gives one client 128 by default."""
_HEADER_LENGTH = wire.HEADER_LENGTH.encode()
_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready")
_NOT_LOCAL = frozenset([b"forwarded", b"x-forwarded-for", b"x-real-ip", b"via", b"origin"])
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

Handler = Callable[[Request], Awaitable[Response]]


class _IndexRequest(msgspec.Struct):
    ready: bool = False


class Application:
    def __init__(
        self, repository: Repository, *, token: bytes | None, shared_memory: bool, max_body_bytes: int
    ) -> None:
        self._repository = repository
        self._token = token
        self._shared_memory = shared_memory
        self._regions = Regions()
        self._bodies = Bodies(max_body_bytes)
        self._threads = Threads(_MAX_THREADS)
        models = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
        regions = ("/v2/systemsharedmemory", "/v2/systemsharedmemory/region/{region}")
        cuda = ("/v2/cudasharedmemory", "/v2/cudasharedmemory/region/{region}")
        routes: list[tuple[str, tuple[str, ...], str, Handler]] = [
            ("POST", models, "/infer", self._infer),
            ("GET", models, "", self._metadata),
            ("GET", models, "/config", self._configuration),
            ("GET", models, "/ready", self._model_ready),
            ("GET", ("/v2",), "", self._server_metadata),
            ("GET", ("/v2",), "/health/live", _live),
            ("GET", ("/v2",), "/health/ready", self._ready),
            ("POST", ("/v2/repository",), "/index", self._index),
            ("POST", ("/v2/repository/models/{model}",), "/load", _refuse_loading),
            ("POST", ("/v2/repository/models/{model}",), "/unload", _refuse_loading),
            ("POST", regions[1:], "/register", self._register),
            ("POST", regions, "/unregister", self._unregister),
            ("GET", regions, "/status", self._region_status),
            # Stock clients begin by clearing all shared memory, of both kinds.
            ("POST", cuda, "/unregister", _nothing),
            ("GET", cuda[:1], "/status", _empty_list),
        ]
        self._routes = [
            (re.compile(re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", prefix + suffix)), method, handler)
            for method, prefixes, suffix, handler in routes
            for prefix in prefixes
        ]

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._authenticate(request)
            response = await self._route(request)(request)
        except ClientGoneError:
            return
        except HttpError as error:
            response = Response.of_error(error.status, str(error), error.headers)
        except tensord.Error as error:
            response = Response.of_error(_STATUSES.get(type(error), 503), str(error))
            if response.status == 503:
                log.warning("cannot serve %s: %s", request.path, error)
        except Exception:
            log.exception("a request for %s failed", request.path)
            response = Response.of_error(500, "the bridge failed; its log has the details")
        finally:
            self._bodies.release(request)
        await response.send(send)

    def _authenticate(self, request: Request) -> None:
        if self._token is None or request.path in _OPEN_PATHS:
            return
        scheme, _, token = request.headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
            challenge = [(b"www-authenticate", b"Bearer")]
            raise HttpError(401, "send the bridge's token as 'Authorization: Bearer TOKEN'", challenge)

    def _route(self, request: Request) -> Handler:
        for pattern, method, handler in self._routes:
            if match := pattern.fullmatch(request.path):
                if method != request.method.replace("HEAD", "GET"):
                    raise HttpError(405, f"this route takes {method}", [(b"allow", method.encode())])
                request.parameters = match.groupdict()
                return handler
        raise HttpError(404, f"the bridge has no route {request.path!r:.200}")

    async def _server_metadata(self, request: Request) -> Response:
        extensions = ["binary_tensor_data", "classification", "model_configuration", "schedule_policy"]
        if self._may_share(request):
            extensions.append("system_shared_memory")
        return Response.of({"name": "tensord", "version": tensord.__version__, "extensions": extensions})

    async def _ready(self, request: Request) -> Response:
        """A model that has failed does not count: it would take the board's other models out of service."""
        try:
            statuses = await asyncio.to_thread(self._repository.statuses)
        except tensord.Error as error:
            log.warning("not ready: %s", error)
            raise HttpError(503, "the daemon does not answer; the bridge's log says why") from None
        if any(status.state == "loading" for status in statuses.values()):
            raise HttpError(503, "models are loading")
        # The specification names the first key, and KServe's client reads the second.
        return Response.of({"live": True, "ready": True})

    async def _model_ready(self, request: Request) -> Response:
        status = await asyncio.to_thread(self._repository.ready_status, _model_name(request))
        return Response.of({"name": status.name, "ready": True})

    async def _index(self, request: Request) -> Response:
        body = await self._bodies.read(request)
        only_ready = bool(body) and wire.decode(body, _IndexRequest).ready
        states = {"ready": "READY", "loading": "LOADING"}
        return Response.of(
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
        def tensors(ports: tuple[tensord.Port, ...]) -> list[object]:
            return [
                {"name": port.name, "datatype": wire.datatype_of(port), "shape": port.shape} for port in ports
            ]

        name = _model_name(request)
        model = (await self._served(name)).model
        ports = {"inputs": tensors(model.inputs), "outputs": tensors(model.outputs)}
        return Response.of({"name": name, "versions": [wire.VERSION], "platform": model.device, **ports})

    async def _configuration(self, request: Request) -> Response:
        def tensors(ports: tuple[tensord.Port, ...]) -> list[object]:
            return [
                {"name": port.name, "data_type": f"TYPE_{wire.datatype_of(port)}", "dims": port.shape}
                for port in ports
            ]

        name = _model_name(request)
        model = (await self._served(name)).model
        ports = {"input": tensors(model.inputs), "output": tensors(model.outputs)}
        # To Triton's clients, a batch size of 0 means that the shapes are complete.
        return Response.of(
            {"name": name, "platform": model.device, "backend": "tensord", "max_batch_size": 0, **ports}
        )

    async def _infer(self, request: Request) -> Response:
        name = _model_name(request)
        body = await self._bodies.read(request)
        arrived = time.monotonic()
        try:
            reply = await self._infer_once(request, await self._served(name), body, arrived)
        except tensord.InvalidStateError:  # The model or the connection was replaced before the run began.
            reply = await self._infer_once(request, await self._served(name), body, arrived)
        if not reply.tensors:
            return Response(reply.json, JSON)
        headers = [(b"content-type", b"application/octet-stream"), (_HEADER_LENGTH, b"%d" % len(reply.json))]
        return Response(b"".join([reply.json, *reply.tensors]), headers)

    async def _infer_once(self, request: Request, served: Served, body: memoryview, arrived: float) -> Reply:
        text, binary = wire.split(body, request.headers.get(_HEADER_LENGTH))
        if binary and not text:
            asked = wire.raw_request(served.model.inputs, len(binary))
        else:
            asked = wire.decode(text, wire.Request)
        inference = Inference(
            served.status.name,
            served.model,
            asked,
            binary,
            lambda placement: self._local_regions(request).window(placement),
        )
        level = asked.parameters.level()
        deadline = arrived + (asked.parameters.timeout / 1e6 or DEFAULT_TIMEOUT)
        turns = served.turns[level]
        must_wait = turns.locked()
        try:
            await asyncio.wait_for(turns.acquire(), deadline - time.monotonic() if must_wait else None)
        except asyncio.TimeoutError:
            raise tensord.DeadlineExceededError("the timeout passed while the request was queued") from None
        try:
            if must_wait:
                await request.check_connected()
            return await self._threads.call(lambda: self._run(served, level, inference, deadline))
        finally:
            turns.release()

    def _run(self, served: Served, level: Priority, inference: Inference, deadline: float) -> Reply:
        """On a thread of its own."""

        def attempt() -> Reply:
            with served.executors[level].borrow() as executor:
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

    async def _served(self, name: str) -> Served:
        return self._repository.cached(name) or await asyncio.to_thread(self._repository.open, name)

    async def _register(self, request: Request) -> Response:
        regions = self._local_regions(request)
        body = await self._bodies.read(request)
        regions.register(request.parameters["region"], wire.decode(body, Registration))
        return Response()

    async def _unregister(self, request: Request) -> Response:
        self._visible_regions(request).unregister(request.parameters.get("region"))
        return Response()

    async def _region_status(self, request: Request) -> Response:
        return Response.of(self._visible_regions(request).status(request.parameters.get("region")))

    def _may_share(self, request: Request) -> bool:
        """The listener is local whenever the option is on, so it remains to rule out a relayed request."""
        return self._shared_memory and _NOT_LOCAL.isdisjoint(request.headers)

    def _visible_regions(self, request: Request) -> Regions:
        return self._regions if self._may_share(request) else Regions()

    def _local_regions(self, request: Request) -> Regions:
        if not self._shared_memory:
            raise tensord.PermissionDeniedError("shared memory is off; start the bridge with --shared-memory")
        if not self._may_share(request):
            raise tensord.PermissionDeniedError(
                "shared memory is for programs on the bridge's own machine, not through a proxy or a browser"
            )
        return self._regions


def _model_name(request: Request) -> str:
    name: str = request.parameters["model"]
    if (version := request.parameters.get("version", wire.VERSION)) != wire.VERSION:
        raise tensord.NotFoundError(f"a model has only the version {wire.VERSION}, not {version!r:.40}")
    return name


async def _live(request: Request) -> Response:
    return Response.of({"live": True})


async def _nothing(request: Request) -> Response:
    return Response()


async def _empty_list(request: Request) -> Response:
    return Response.of([])


async def _refuse_loading(request: Request) -> Response:
    raise tensord.InvalidArgumentError(
        "the daemon's configuration decides which models are served; edit it and reload the daemon"
    )
