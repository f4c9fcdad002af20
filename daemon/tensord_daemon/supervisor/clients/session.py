"""One client's connection: serves its requests in order, and frees all that it owned when it ends."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec

from tensord_daemon import __version__, worker_protocol
from tensord_daemon.supervisor.clients.budgets import Charge
from tensord_daemon.supervisor.clients.resources import (
    ClientResources,
    MemoryRecord,
    Process,
    input_bytes,
    signature_of,
)
from tensord_daemon.supervisor.link import Link
from tensord_daemon.supervisor.models.served import Version
from tensord_daemon.supervisor.models.trials import FilesNeededError, Source
from tensord_daemon.supervisor.processes.devices import AUTO
from tensord_daemon.supervisor.report import report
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
from tensord_shm.memory import Descriptor
from tensord_shm.model_files import ModelFiles
from tensord_shm.protocol import control, framing
from tensord_shm.protocol.control import Done, Failure
from tensord_shm.protocol.framing import Envelope, Message
from tensord_shm.specs import ALIGNMENT, CompileOptions, Metadata, ModelConfig

if TYPE_CHECKING:
    from tensord_daemon.supervisor.main import Supervisor

log = logging.getLogger(__name__)

_RELEASE_PATIENCE = 2.0
"""Seconds that a request which is over budget waits for what its client has just released."""

_Response = tuple[Message, Sequence[Descriptor]]


class Session:
    def __init__(
        self, daemon: "Supervisor", sock: socket.socket, number: int, pid: int, uid: int, process: Process
    ):
        self.id = number
        self.pid = pid
        self.uid = uid
        self.name: str | None = None
        """None until Hello."""
        self.resources = ClientResources(number, process, daemon.budgets, daemon.models)
        self._daemon = daemon
        self._process = process
        self._link = Link(sock, framing.MAX_REQUEST_BYTES, lambda: self._task.cancel())
        self._releasing: set[asyncio.Task[None]] = set()
        self._keepalive: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] = spawn(self._serve())

    def close(self) -> None:
        self._link.close()

    async def _serve(self) -> None:
        try:
            charge = self._daemon.budgets.charge(self._process.ledger, {"connections": 1})
        except BudgetExceededError as error:
            self._link.refuse(Failure.of(error))
            return
        self._daemon.sessions.add(self)
        try:
            with self._ending_with_the_process():
                while envelope := await self._link.receive():
                    await self._answer(envelope)
                    # Its descriptors would otherwise stay open until the next request.
                    del envelope
                    await self._link.drained.wait()
                    await asyncio.sleep(0)  # A client that never stops talking takes turns like the others.
        finally:
            self._daemon.sessions.discard(self)
            self._link.close()
            self.resources.release_all()
            charge.refund()

    @contextlib.contextmanager
    def _ending_with_the_process(self) -> Iterator[None]:
        """A forked child can hold the connection open after the client has died."""
        try:
            pidfd = Descriptor(linux.pidfd_open(self.pid))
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
        await asyncio.wait(releasing, timeout=_RELEASE_PATIENCE)
        return await self._handle(request, descriptors)

    async def _handle(self, request: control.Request, descriptors: list[Descriptor]) -> _Response:
        daemon, resources = self._daemon, self.resources
        if isinstance(request, control.Hello):
            self.name = request.name
            trusting = daemon.config.service.trust_unsealed_memory
            limits = daemon.config.limits
            most = int(min(limits.model_memory, limits.client.model_memory))
            return control.Welcome(
                version=__version__, trusts_unsealed_memory=trusting, max_model_bytes=most
            ), ()
        if self.name is None:
            raise ProtocolError("the first request must be Hello")
        match request:
            case control.ListDevices():
                return control.Devices(devices=tuple(await daemon.devices.describe())), ()
            case control.GetStatus():
                return control.StatusReport(status=await report(daemon)), ()
            case control.Allocate():
                return Done(), [await self._add_memory(request.memory, None, 0, request.nbytes)]
            case control.ImportMemory():
                await self._add_memory(request.memory, _only(descriptors), request.offset, request.nbytes)
            case control.Compile():
                resources.check_unused(request.model)
                with self._borrowing(_only(descriptors)) as (file, charge):
                    source = await Source.of(ModelFiles(file, request.parts))
                    return await self._compile(request.model, source, request.config, charge)
            case control.ImportModel():
                return await self._import_model(request, _only(descriptors))
            case control.Open():
                resources.check_unused(request.model)
                version = await daemon.served.find(request.name)
                resources.add_model(
                    request.model, Version(daemon.models.hold(version.model), version.metadata), request.name
                )
                return version.model.describe(version.metadata), ()
            case control.Export():
                version = resources.model(request.model).version
                return Done(), [await daemon.exports.export(version.model, version.metadata)]
            case control.Lower():
                with self._borrowing(_only(descriptors)) as (graph, _):
                    return Done(), [await daemon.trials.lower(graph)]
            case control.ListOperations():
                return await self._list_operations(request, _only(descriptors)), ()
            case control.Measure():
                return await self._measure(request), ()
            case control.CreateExecutor():
                resources.check_unused(request.executor)
                record, ends = await resources.add_executor(request)
                return control.Attached(endpoint=record.life.endpoint.name, token=record.token.hex()), ends
            case control.Resize():
                await resources.resize(request.executor, request.shapes)
            case control.Release():
                if releasing := resources.release(request.handle):
                    self._releasing.add(releasing)
                    releasing.add_done_callback(self._releasing.discard)
        return Done(), ()

    async def _add_memory(
        self, handle: int, foreign: Descriptor | None, offset: int, nbytes: int
    ) -> Descriptor:
        self.resources.check_unused(handle)
        if not nbytes:
            raise InvalidArgumentError("memory must have at least one byte")
        if foreign:
            if not memory.cannot_vanish(foreign) and not self._daemon.config.service.trust_unsealed_memory:
                raise PermissionDeniedError(
                    "this memory could shrink under the worker; seal it with F_SEAL_SHRINK"
                )
            memory.check_window(foreign, offset, nbytes)
            if offset % ALIGNMENT:
                raise InvalidArgumentError(f"the offset must be a multiple of {ALIGNMENT}, not {offset}")
        charge = self._daemon.budgets.charge(self._process.ledger, {"shared_memory": nbytes, "buffers": 1})
        try:
            file = foreign or await asyncio.to_thread(memory.allocate, nbytes)
        except BaseException:
            charge.refund()
            raise
        await self.resources.add_memory(handle, MemoryRecord(file, offset, nbytes, charge))
        return file

    @contextlib.contextmanager
    def _borrowing(self, file: Descriptor) -> Iterator[tuple[Descriptor, Charge]]:
        """A file counts against the client's budget for as long as the daemon looks at it."""
        if not memory.is_immutable(file):
            raise ProtocolError("a model must come as a memfd sealed against writing, growing and shrinking")
        charge = Charge([self._process.ledger], {"model_memory": file.size()})
        try:
            yield file, charge
        finally:
            charge.refund()

    async def _compile(
        self,
        handle: int,
        source: Source,
        config: ModelConfig,
        borrowed: Charge,
        metadata: Metadata | None = None,
    ) -> _Response:
        self._process.ledger.check({"models": 1})
        model = await self._daemon.models.obtain(source, msgspec.structs.replace(config, model_path=None))
        borrowed.refund()
        self.resources.add_model(handle, Version(model, metadata or model.report.metadata))
        return model.describe(metadata), [model.source.files.file]

    async def _import_model(self, request: control.ImportModel, blob: Descriptor) -> _Response:
        self.resources.check_unused(request.model)
        with self._borrowing(blob) as (_, charge):
            source, config, metadata = await self._daemon.exports.unpack(blob, request.device)
            if not request.device:  # It may come from a board with other cores and devices.
                config = msgspec.structs.replace(
                    config, threads=min(config.threads, self._daemon.workers.threads)
                )
                with contextlib.suppress(DeviceUnavailableError):
                    return await self._compile(request.model, source, config, charge, metadata)
                config = msgspec.structs.replace(config, device=AUTO)
            return await self._compile(request.model, source, config, charge, metadata)

    async def _list_operations(self, request: control.ListOperations, file: Descriptor) -> Message:
        if request.device == AUTO:
            raise InvalidArgumentError("which operations are available depends on the device: name one")
        device = self._daemon.devices.find(request.device)
        with self._borrowing(file):
            source = await Source.of(ModelFiles(file, request.parts))
            command = worker_protocol.CheckOperations(recipe=source.recipe(device, CompileOptions()))
            return await self._daemon.trials.examine(source, device, command)

    async def _measure(self, request: control.Measure) -> Message:
        model = self.resources.model(request.model).version.model
        signature = signature_of(model, request.signature)
        input_bytes(signature, request.shapes)
        if request.shapes == tuple(port.default_shape for port in signature.inputs):
            return control.Measured(cost=model.report.costs[request.signature])
        tried = model.tried
        recipe = model.source.recipe(tried.device, tried.options)
        command = worker_protocol.MeasureCost(
            recipe=recipe, signature=request.signature, shapes=request.shapes
        )
        return await self._daemon.trials.examine(model.source, tried.device, command)


def _only(descriptors: list[Descriptor]) -> Descriptor:
    if len(descriptors) != 1:
        raise ProtocolError(f"this request brings one descriptor, not {len(descriptors)}")
    return descriptors[0]
