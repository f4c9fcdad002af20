"""One client's connection: serves its requests in order, and frees all that it owned when it ends."""

import asyncio
import contextlib
import dataclasses
import logging
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence

import msgspec

from tensord_daemon import __version__, worker_protocol
from tensord_daemon.link import Link
from tensord_daemon.supervisor.budgets import Charge
from tensord_daemon.supervisor.clients.peers import Peer
from tensord_daemon.supervisor.clients.resources import (
    RELEASE_PATIENCE,
    ClientResources,
    input_bytes,
    signature_of,
)
from tensord_daemon.supervisor.models import costs, disk_copies
from tensord_daemon.supervisor.models.model import StoredModel
from tensord_daemon.supervisor.models.served import ServedVersion
from tensord_daemon.supervisor.models.sources import ReceivedModel
from tensord_daemon.supervisor.models.store import ModelRequest
from tensord_daemon.supervisor.models.trials import FilesNeededError
from tensord_daemon.supervisor.processes.devices import AUTO
from tensord_daemon.supervisor.services import Services
from tensord_daemon.supervisor.tasks import spawn
from tensord_shm import linux, memory
from tensord_shm.errors import (
    BudgetExceededError,
    DeviceUnavailableError,
    Error,
    InvalidArgumentError,
    PermissionDeniedError,
    ProtocolError,
    as_error,
)
from tensord_shm.graph import is_serialized_graph
from tensord_shm.memory import Descriptor
from tensord_shm.model_files import ModelFiles
from tensord_shm.protocol import control, framing
from tensord_shm.protocol.control import Done, Failure
from tensord_shm.protocol.framing import Envelope, Message
from tensord_shm.protocol.metadata import Settled, Statement
from tensord_shm.protocol.status import Status
from tensord_shm.specs import ALIGNMENT, CompileOptions, ModelConfig

log = logging.getLogger(__name__)

_SILENCE = Statement()
_Response = tuple[Message, Sequence[Descriptor]]


class ClientSession:
    def __init__(
        self, sock: socket.socket, peer: Peer, services: Services, status: Callable[[], Awaitable[Status]]
    ) -> None:
        self.peer = peer
        self.name: str | None = None
        """None until Hello."""
        self.resources = ClientResources(peer, services)
        self._owner = peer.owner
        self._services = services
        self._status = status
        self._link = Link(sock, framing.MAX_REQUEST_BYTES, lambda: self.task.cancel())
        self._releasing: set[asyncio.Task[None]] = set()
        self._keepalive: asyncio.TimerHandle | None = None
        self.task: asyncio.Task[None] = spawn(self._serve())

    def close(self) -> None:
        self._link.close()

    async def _serve(self) -> None:
        try:
            with self._ending_with_the_process():
                while envelope := await self._link.receive():
                    await self._answer(envelope)
                    # Its descriptors would otherwise stay open until the next request.
                    del envelope
                    await self._link.drained.wait()
                    await asyncio.sleep(0)  # A client that never stops talking takes turns like the others.
        finally:
            self._link.close()
            self.resources.release_all()

    @contextlib.contextmanager
    def _ending_with_the_process(self) -> Iterator[None]:
        """A forked child can hold the connection open after the client has died."""
        try:
            pidfd = Descriptor(linux.pidfd_open(self.peer.pid))
        except OSError:  # Linux before 5.3, or a client outside our PID namespace.
            yield
            return
        loop = asyncio.get_running_loop()
        loop.add_reader(pidfd, self.close)
        try:
            yield
        finally:
            loop.remove_reader(pidfd)
            pidfd.close()

    async def _answer(self, envelope: Envelope) -> None:
        self._say_working_later(envelope.id)
        response: _Response
        try:
            response = await self._handle_patiently(envelope.open(control.REQUESTS), envelope.descriptors)
        except FilesNeededError as needed:
            response = needed.request, ()
        except Exception as fault:
            failure = Failure.of(as_error(fault))
            if failure.code == Error.code:
                log.exception("a request of %s failed", self.name)
            response = failure, ()
        finally:
            assert self._keepalive is not None
            self._keepalive.cancel()
        if envelope.id:
            self._link.send(envelope.id, *response)

    def _say_working_later(self, request_id: int) -> None:
        def say() -> None:
            if self._link.drained.is_set():
                self._link.send(request_id, control.Working())
            self._say_working_later(request_id)

        self._keepalive = asyncio.get_running_loop().call_later(control.KEEPALIVE_SECONDS, say)

    async def _handle_patiently(self, request: control.Request, descriptors: list[Descriptor]) -> _Response:
        releasing = list(self._releasing)
        try:
            return await self._handle(request, descriptors)
        except BudgetExceededError:
            if not releasing:
                raise
        await asyncio.wait(releasing, timeout=RELEASE_PATIENCE)
        return await self._handle(request, descriptors)

    async def _handle(self, request: control.Request, descriptors: list[Descriptor]) -> _Response:
        services, resources = self._services, self.resources
        if isinstance(request, control.Hello):
            return self._greet(request), ()
        if self.name is None:
            raise ProtocolError("the first request must be Hello")
        match request:
            case control.ListDevices():
                return control.Devices(devices=tuple(await services.devices.describe(request.driver))), ()
            case control.GetStatus():
                status = await self._status()
                seen = services.cameras.seen_by(self.peer, status.cameras, for_status=True)
                return control.StatusReport(status=msgspec.structs.replace(status, cameras=seen)), ()
            case control.ListCameras():
                seen = services.cameras.seen_by(self.peer, await services.cameras.describe())
                return control.Cameras(cameras=seen), ()
            case control.Subscribe(subscription=handle) | control.Feed(feed=handle):
                return Done(), [await self._connect_to_camera(handle, request)]
            case control.Allocate():
                self._check_new_memory(request)
                return Done(), [await resources.allocate_memory(request.memory, request.nbytes)]
            case control.ImportMemory():
                await self._import_memory(request, _only(descriptors))
            case control.Compile():
                return await self._compile(request, _only(descriptors))
            case control.ImportModel():
                return await self._import_model(request, _only(descriptors))
            case control.Open():
                return await self._open(request), ()
            case control.Export():
                return Done(), [await self._export(request)]
            case control.Lower():
                with self._borrowing(graph := _only(descriptors)):
                    return Done(), [await self._hand_over(lambda: services.trials.lower(self._owner, graph))]
            case control.ListOperations():
                return await self._list_operations(request, _only(descriptors)), ()
            case control.Measure():
                return await self._measure(request), ()
            case control.CreateExecutor():
                resources.check_unused(request.executor)
                record, ends = await resources.add_executor(request)
                return control.Attached(endpoint=record.process.endpoint.name, token=record.token.hex()), ends
            case control.Resize():
                await resources.resize(request.executor, request.shapes)
            case control.Release():
                if releasing := resources.release(request.handle):
                    self._releasing.add(releasing)
                    releasing.add_done_callback(self._releasing.discard)
        return Done(), ()

    def _greet(self, request: control.Hello) -> control.Welcome:
        self.name = request.name
        self.peer.introduce(request.name)
        config = self._services.config
        return control.Welcome(
            version=__version__,
            trusts_unsealed_memory=config.service.trust_unsealed_memory,
            max_model_bytes=int(min(config.limits.model_memory, config.limits.client.model_memory)),
            max_threads=self._services.workers.threads,
        )

    async def _connect_to_camera(self, handle: int, request: control.Subscribe | control.Feed) -> Descriptor:
        record = self.resources.add_camera_socket(handle)
        try:
            return await self._services.cameras.connect(self.peer, request, record.on_release.callback)
        except BaseException:
            self.resources.release(handle)
            raise

    def _check_new_memory(self, request: control.Allocate | control.ImportMemory) -> None:
        self.resources.check_unused(request.memory)
        if not request.nbytes:
            raise InvalidArgumentError("memory must have at least one byte")

    async def _import_memory(self, request: control.ImportMemory, file: Descriptor) -> None:
        self._check_new_memory(request)
        if not memory.cannot_vanish(file) and not self._services.config.service.trust_unsealed_memory:
            raise PermissionDeniedError(
                "this memory could shrink under the worker; seal it with F_SEAL_SHRINK"
            )
        memory.check_window(file, request.offset, request.nbytes)
        if request.offset % ALIGNMENT:
            raise InvalidArgumentError(f"the offset must be a multiple of {ALIGNMENT}, not {request.offset}")
        await self.resources.import_memory(request.memory, file, request.offset, request.nbytes)

    def _borrowing(self, file: Descriptor) -> Charge:
        """A file counts against the client's budget for as long as the daemon looks at it."""
        if not memory.is_immutable(file):
            raise ProtocolError("a model must come as a memfd sealed against writing, growing and shrinking")
        return Charge([self._owner.ledger], {"model_memory": file.size()})

    async def _compile(self, request: control.Compile, file: Descriptor) -> _Response:
        self.resources.check_unused(request.model)
        if disk_copies.is_disk_copy(file):  # The client had it from the daemon before, and is recovering.
            with Charge([self._owner.ledger], {"model_memory": (nbytes := file.size())}):
                file = await asyncio.to_thread(disk_copies.back_in_ram, file, nbytes)
        with self._borrowing(file) as borrowed:
            files = ModelFiles(file, request.parts)
            if is_serialized_graph(file.view()):
                files = ModelFiles.whole(await self._services.trials.lower(self._owner, file))
            config = msgspec.structs.replace(request.config, model_path=None)
            async with self._services.models.copies.of(await ReceivedModel.of(files)) as (
                source,
                reservation,
            ):
                return await self._add_model(
                    request.model,
                    ModelRequest(source, config, reservation),
                    borrowed,
                    caller=request.statement,
                )

    async def _import_model(self, request: control.ImportModel, blob: Descriptor) -> _Response:
        services = self._services
        self.resources.check_unused(request.model)
        with (
            self._borrowing(blob) as borrowed,
            Charge([services.budgets.overall], {"model_memory": blob.size()}) as reservation,
        ):
            source, config, statement = await services.exports.unpack(blob, request.device)

            async def add(config: ModelConfig) -> _Response:
                return await self._add_model(
                    request.model, ModelRequest(source, config, reservation), borrowed, exported=statement
                )

            if request.device:
                return await add(config)
            # It may come from a board with other cores and devices.
            config = msgspec.structs.replace(config, threads=min(config.threads, services.workers.threads))
            with contextlib.suppress(DeviceUnavailableError):
                return await add(config)
            return await add(msgspec.structs.replace(config, device=AUTO))

    async def _add_model(
        self,
        handle: int,
        wanted: ModelRequest,
        borrowed: Charge,
        *,
        caller: Statement = _SILENCE,
        exported: Statement = _SILENCE,
    ) -> _Response:
        """The client is charged before a worker loads the model, so a model over its budget takes no memory."""
        self._owner.ledger.check({"models": 1})
        model = await self._services.models.obtain(self._owner, wanted)
        borrowed.refund()
        settled = await self._settle(model, caller, exported)
        self.resources.add_model(handle, ServedVersion(model, settled))
        try:
            await self._services.models.load(model)
            # The model may be another client's, who gave the file another name.
            compiled = msgspec.structs.replace(model.describe(settled), parts=wanted.source.files.parts)
            return compiled, [model.source.open_for_client()]
        except BaseException:
            self.resources.release(handle)
            raise

    async def _open(self, request: control.Open) -> control.Compiled:
        self.resources.check_unused(request.model)
        version = await self._services.served.find(request.name)
        self._services.models.hold(version.model)
        if request.statement.said():
            settled = await self._settle(version.model, request.statement, version.settled.statement)
            version = dataclasses.replace(version, overruled=settled)
        self.resources.add_model(request.model, version, request.name)
        # After a restart the configuration speaks for itself again.
        return msgspec.structs.replace(version.model.describe(version.in_force), statement=request.statement)

    async def _settle(self, model: StoredModel, caller: Statement, configuration: Statement) -> Settled:
        """The model is held for a handle that does not exist yet, so a failure releases it."""
        try:
            return await self._services.trials.settle(self._owner, model.report, caller, configuration)
        except BaseException:
            self._services.models.release(model)
            raise

    async def _export(self, request: control.Export) -> Descriptor:
        record = self.resources.model(request.model)
        version = record.version
        if record.served_as:
            self._services.served.check_exportable(record.served_as, version)
        return await self._hand_over(lambda: self._services.exports.export(version.model, version.in_force))

    async def _hand_over(self, make: Callable[[], Awaitable[Descriptor]]) -> Descriptor:
        """A file that the daemon makes for the client counts against its budget until the client closes it.

        One may overdraw the budget, or a model that just fits could not be exported. The next is then refused.
        """
        self._owner.ledger.check_not_overdrawn("model_memory")
        file = await make()
        charge = Charge([self._owner.ledger])
        if self.resources.refund_when_gone(file, charge):
            charge.overdraw({"model_memory": file.size()})
        return file

    async def _list_operations(self, request: control.ListOperations, file: Descriptor) -> Message:
        if request.device == AUTO:
            raise InvalidArgumentError("which operations are available depends on the device: name one")
        device, trials = self._services.devices.find(request.device), self._services.trials
        with self._borrowing(file):
            source = await ReceivedModel.of(ModelFiles(file, request.parts))
            command = worker_protocol.CheckOperations(recipe=source.recipe(device, CompileOptions()))
            async with trials.turn(self._owner) as trial:
                return (await trials.ask(trial, source, device, command)).message

    async def _measure(self, request: control.Measure) -> Message:
        model = self.resources.model(request.model).version.model
        input_bytes(signature_of(model, request.signature), request.shapes)
        cost = await costs.cost_at(
            model, request.signature, request.shapes, self._services.trials, self._owner
        )
        return control.Measured(cost=cost)


def _only(descriptors: list[Descriptor]) -> Descriptor:
    if len(descriptors) != 1:
        raise ProtocolError(f"this request brings one descriptor, not {len(descriptors)}")
    return descriptors[0]
