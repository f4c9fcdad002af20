"""What one connection owns: memory, models and executors, and their counterparts in the workers.

A request can be cancelled at any await, when its client dies. So each record is entered before the commands
about it go out, and releasing it first waits for the answers to those.
"""

import asyncio
import contextlib
import dataclasses
import secrets
import socket
from dataclasses import dataclass, field
from typing import Any

from tensord_daemon import worker_protocol
from tensord_daemon.supervisor.blame import Suspect
from tensord_daemon.supervisor.budgets import Charge
from tensord_daemon.supervisor.clients.peers import Peer
from tensord_daemon.supervisor.models.model import StoredModel
from tensord_daemon.supervisor.models.served import ServedVersion
from tensord_daemon.supervisor.processes.worker_process import WorkerProcess
from tensord_daemon.supervisor.services import Services
from tensord_daemon.supervisor.tasks import despite_worker_deaths, spawn, succeeded
from tensord_shm import memory
from tensord_shm.errors import InvalidArgumentError, NotFoundError, WorkerLostError
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import control, runs
from tensord_shm.specs import Shape, Signature, same_ports

RELEASE_PATIENCE = 2.0
"""Seconds that a request which is over budget waits for what its client has just released."""
_MOST_WORKING_PER_INPUT_BYTE = 64
"""A model's default shapes can be a single pixel, and then the ratio at those says nothing."""


@dataclass(eq=False)
class MemoryRecord:
    file: Descriptor
    offset: int
    nbytes: int
    charge: Charge
    gone: asyncio.Event | None = None
    """For memory that the daemon allocated: set once no process has it, which is when its charge is refunded."""
    processes: list[WorkerProcess] = field(default_factory=list)
    """The workers' processes that were told to map it."""


@dataclass(eq=False)
class ModelRecord:
    version: ServedVersion
    charge: Charge
    served_as: str | None
    users: int = 1
    """The handle, and the executors that were created from it. The charge is refunded with the last."""

    def drop_user(self) -> None:
        self.users -= 1
        if not self.users:
            self.charge.refund()


@dataclass(eq=False)
class ExecutorRecord:
    handle: ModelRecord
    """What it was created from, even if that has been released since."""
    model: StoredModel
    signature: int
    process: WorkerProcess
    token: bytes
    charge: Charge
    attached: asyncio.Future[Any]
    input_bytes: int
    move: asyncio.Task[None] | None = None


@dataclass(eq=False)
class CameraSocketRecord:
    """A subscription or a feed."""

    on_release: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class ClientResources:
    def __init__(self, peer: Peer, services: Services) -> None:
        self.records: dict[int, MemoryRecord | ModelRecord | ExecutorRecord | CameraSocketRecord] = {}
        self._connection = peer.connection
        self._owner = peer.owner
        self._client = peer.client
        self._budgets = services.budgets
        self._lifetimes = services.lifetimes
        self._models = services.models

    @property
    def executors(self) -> list[ExecutorRecord]:
        return [record for record in self.records.values() if isinstance(record, ExecutorRecord)]

    @property
    def models(self) -> list[tuple[StoredModel, str | None]]:
        """Those that its handles and executors hold, each with the served name by which it was opened."""
        handles = [record for record in self.records.values() if isinstance(record, ModelRecord)]
        return [(record.version.model, record.served_as) for record in handles] + [
            (record.model, record.handle.served_as) for record in self.executors
        ]

    @property
    def memories(self) -> dict[int, MemoryRecord]:
        return {handle: record for handle, record in self.records.items() if isinstance(record, MemoryRecord)}

    def check_unused(self, handle: int) -> None:
        if handle in self.records:
            raise InvalidArgumentError(f"the handle {handle} is in use")

    def model(self, handle: int) -> ModelRecord:
        if not isinstance(record := self.records.get(handle), ModelRecord):
            raise NotFoundError(f"this connection has no model with the handle {handle}")
        return record

    async def allocate_memory(self, handle: int, nbytes: int) -> Descriptor:
        charge = self._budgets.charge(self._owner, {"shared_memory": nbytes, "buffers": 1})
        try:
            file = await asyncio.to_thread(memory.allocate, nbytes)
        except BaseException:
            charge.refund()
            raise
        await self._add_memory(
            handle, MemoryRecord(file, 0, nbytes, charge, self.refund_when_gone(file, charge))
        )
        return file

    async def import_memory(self, handle: int, file: Descriptor, offset: int, nbytes: int) -> None:
        charge = self._budgets.charge(self._owner, {"shared_memory": nbytes, "buffers": 1})
        await self._add_memory(handle, MemoryRecord(file, offset, nbytes, charge))

    def refund_when_gone(self, file: Descriptor, charge: Charge) -> asyncio.Event | None:
        """A client can keep a file that the daemon made for as long as it likes. None if that cannot be followed."""
        gone = asyncio.Event()

        # The reference to the owner keeps its ledger, should the process close its connections and come back.
        def refund(_owner: object = self._owner) -> None:
            charge.refund()
            gone.set()

        return gone if self._lifetimes.watch(file, refund) else None

    def add_model(self, handle: int, version: ServedVersion, served_as: str | None = None) -> None:
        """Takes over the caller's hold on the model."""
        try:
            # The daemon pays once for a shared model. Each holder answers for all of it, unless it is served.
            nbytes = 0 if served_as else version.model.memory_bytes
            charge = Charge([self._owner.ledger], {"models": 1, "model_memory": nbytes})
        except BaseException:
            self._models.release(version.model)
            raise
        self.records[handle] = ModelRecord(version, charge, served_as)

    def add_camera_socket(self, handle: int) -> CameraSocketRecord:
        self.check_unused(handle)
        record = CameraSocketRecord()
        record.on_release.enter_context(self._budgets.charge(self._owner, {"subscriptions": 1}))
        self.records[handle] = record
        return record

    async def add_executor(self, request: control.CreateExecutor) -> tuple[ExecutorRecord, list[Descriptor]]:
        return await despite_worker_deaths(lambda: self._add_executor(request))

    async def resize(self, handle: int, shapes: tuple[Shape, ...]) -> None:
        if not isinstance(record := self.records.get(handle), ExecutorRecord):
            raise NotFoundError(f"this connection has no executor with the handle {handle}")
        model = record.model
        signature = signature_of(model, record.signature)
        nbytes = min(input_bytes(signature, shapes), 2**62)
        if nbytes <= record.input_bytes:
            return
        # Until the runtime has allocated, the best guess is that working memory grows with the inputs.
        working = model.report.costs[record.signature].working_bytes
        basis = sum(port.nbytes(port.default_shape) for port in signature.inputs if port.dynamic)
        per_input_byte = min(working / max(basis, 1), _MOST_WORKING_PER_INPUT_BYTE)
        instances = 1 if model.report.stateful else model.instances * model.batch_size
        needed = int(instances * per_input_byte * (nbytes - record.input_bytes))
        record.charge.add({"model_memory": needed})
        record.input_bytes = nbytes
        await succeeded(
            record.process.child.tell(worker_protocol.AllowInputBytes(token=record.token, input_bytes=nbytes))
        )

    def release(self, handle: int) -> asyncio.Task[None] | None:
        """The handle is free at once. Returns the work of getting the resources back."""
        match self.records.pop(handle, None):
            case MemoryRecord() as record:
                command = worker_protocol.Unmap(client=self._connection, memory=handle)
                return spawn(_free(record, [process.child.tell(command) for process in record.processes]))
            case ModelRecord() as model:
                model.drop_user()
                return self._models.release(model.version.model)
            case ExecutorRecord() as executor:
                return spawn(self._detach(executor))
            case CameraSocketRecord() as camera_socket:
                camera_socket.on_release.close()
        return None

    def release_all(self) -> None:
        for handle in reversed(list(self.records)):
            self.release(handle)

    def follow(self, name: str, new: ServedVersion) -> list[asyncio.Task[None]]:
        """A served model has a new version. Move to it whatever cannot tell the difference."""
        handles = {executor.handle for executor in self.executors}
        handles.update(record for record in self.records.values() if isinstance(record, ModelRecord))
        for handle in handles:
            if handle.served_as == name and _interchangeable(handle.version, new):
                old = handle.version
                handle.version = dataclasses.replace(new, overruled=old.overruled)
                if handle in self.records.values():
                    self._models.hold(new.model)
                    self._models.release(old.model)
        return [self._follow(executor) for executor in self.executors if executor.handle.served_as == name]

    async def _add_memory(self, handle: int, record: MemoryRecord) -> None:
        self.records[handle] = record
        processes = dict.fromkeys(executor.process for executor in self.executors)
        try:
            for mapped in [self._map(handle, record, process) for process in processes]:
                # The successor of a dead worker is told when an executor attaches to it.
                if not await succeeded(mapped) and not isinstance(mapped.exception(), WorkerLostError):
                    mapped.result()
        except BaseException:
            self.release(handle)
            raise

    async def _add_executor(self, request: control.CreateExecutor) -> tuple[ExecutorRecord, list[Descriptor]]:
        handle = self.model(request.model)
        model = self._models.hold(handle.version.model)
        try:
            signature = signature_of(model, request.signature)
            process = await self._models.load(model, self._client, request.caller)
            # A high executor may need an instance of its own, while lower runs have all the shared ones.
            has_instance = model.report.stateful or (
                request.priority == "high" and not model.worker.accelerator
            )
            working = model.report.costs[request.signature].working_bytes if has_instance else 0
            ends = socket.socketpair(type=socket.SOCK_SEQPACKET) if request.burst else ()
            burst = [Descriptor(end.detach()) for end in ends]
            charge = self._budgets.charge(self._owner, {"executors": 1, "model_memory": working})
        except BaseException:
            self._models.release(model)
            raise
        command = worker_protocol.Attach(
            token=secrets.token_bytes(runs.TOKEN_BYTES),
            client=self._connection,
            process=self._client.id,
            model=model.id,
            signature=request.signature,
            state=request.state,
            reset_state=request.reset_state,
            priority=request.priority,
            input_bytes=_default_input_bytes(signature),
            max_uncollected_bytes=self._owner.ledger.limit("shared_memory"),
        )
        maps = [
            self._map(number, unmapped, process)
            for number, unmapped in self.memories.items()
            if process not in unmapped.processes
        ]
        process.senders[command.token] = self._client, request.caller
        attached = process.child.tell(command, burst[1:], Suspect(model.identity))
        record = ExecutorRecord(
            handle, model, request.signature, process, command.token, charge, attached, command.input_bytes
        )
        self.records[request.executor] = record
        model.executors += 1
        handle.users += 1
        try:
            await asyncio.shield(asyncio.gather(*maps, attached))
        except BaseException:
            self.release(request.executor)
            raise
        if handle.version.model is not model:  # A reload came in between.
            self._follow(record)
        return record, [process.lifeline, *burst[:1]]

    def _map(self, handle: int, record: MemoryRecord, process: WorkerProcess) -> asyncio.Future[Any]:
        record.processes = [*(known for known in record.processes if not known.child.death), process]
        command = worker_protocol.Map(
            client=self._connection, memory=handle, offset=record.offset, nbytes=record.nbytes
        )
        return process.child.tell(command, [record.file])

    def _follow(self, record: ExecutorRecord) -> asyncio.Task[None]:
        record.move = spawn(self._move(record, self._models.hold(record.handle.version.model), record.move))
        return record.move

    async def _move(
        self, record: ExecutorRecord, model: StoredModel, earlier: asyncio.Task[None] | None
    ) -> None:
        """Takes over a hold on the model, and gives up the hold on whichever the executor ends up not using."""
        if earlier:
            await succeeded(earlier)
        if (
            model is not record.model
            and await succeeded(record.attached)
            and model.id in record.process.loads
        ):
            moved = record.process.child.tell(
                worker_protocol.Move(token=record.token, model=model.id), suspect=Suspect(model.identity)
            )
            if await succeeded(moved):
                model, record.model = record.model, model
                model.executors -= 1
                record.model.executors += 1
        self._models.release(model)

    async def _detach(self, record: ExecutorRecord) -> None:
        if record.move:
            await succeeded(record.move)
        if await succeeded(record.attached):
            await succeeded(record.process.child.tell(worker_protocol.Detach(token=record.token)))
        if not record.process.child.death:
            del record.process.senders[record.token]
        record.charge.refund()
        record.handle.drop_user()
        record.model.executors -= 1
        if unloading := self._models.release(record.model):
            await unloading


def signature_of(model: StoredModel, index: int) -> Signature:
    if index >= len(model.report.signatures):
        raise NotFoundError(
            f"the model has {len(model.report.signatures)} signatures, so none has the index {index}"
        )
    return model.report.signatures[index]


def input_bytes(signature: Signature, shapes: tuple[Shape, ...]) -> int:
    """Also checks the shapes."""
    if len(shapes) != len(signature.inputs):
        raise InvalidArgumentError(f"the model has {len(signature.inputs)} inputs, not {len(shapes)}")
    for port, shape in zip(signature.inputs, shapes, strict=True):
        port.check_shape(shape)
    return sum(port.nbytes(shape) for port, shape in zip(signature.inputs, shapes, strict=True))


def _default_input_bytes(signature: Signature) -> int:
    return sum(port.nbytes(port.default_shape) for port in signature.inputs)


def _interchangeable(old: ServedVersion, new: ServedVersion) -> bool:
    return (
        not (old.model.report.stateful or new.model.report.stateful)
        and old.model.worker is new.model.worker
        and old.settled.means_the_same(new.settled)
        and same_ports(old.model.report.signatures, new.model.report.signatures)
    )


async def _free(record: MemoryRecord, unmaps: list[asyncio.Future[Any]]) -> None:
    for unmapped in unmaps:
        await succeeded(unmapped)
    record.file.close()
    if record.gone is None:
        record.charge.refund()
    else:
        # A client usually closes its own mapping about now, and its next request may need the refund.
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(record.gone.wait(), RELEASE_PATIENCE)
