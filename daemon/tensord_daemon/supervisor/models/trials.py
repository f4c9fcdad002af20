"""Decides, away from the workers, which device runs a model and what the model is. Remembers it in the cache."""

import asyncio
import contextlib
import hashlib
import struct
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec

from tensord_daemon import __version__, worker_protocol
from tensord_daemon.supervisor.blame import ModelIdentity
from tensord_daemon.supervisor.budgets import Budgets, Owner
from tensord_daemon.supervisor.models.cache import Cache
from tensord_daemon.supervisor.models.sources import ReceivedModel
from tensord_daemon.supervisor.processes.child import Answered
from tensord_daemon.supervisor.processes.devices import AUTO, DeviceRegistry, KnownDevice
from tensord_daemon.supervisor.processes.trial_process import CrashError, TrialProcess
from tensord_daemon.supervisor.processes.workers import Workers
from tensord_daemon.supervisor.turns import FairTurns
from tensord_shm import memory
from tensord_shm.errors import (
    BudgetExceededError,
    DeviceUnavailableError,
    Error,
    InvalidArgumentError,
    InvalidModelError,
    ModelSetAsideError,
    PermissionDeniedError,
    UnsupportedModelError,
    WorkerLostError,
)
from tensord_shm.memory import Descriptor
from tensord_shm.protocol.control import NeedFiles
from tensord_shm.protocol.metadata import Settled, Statement
from tensord_shm.specs import CompileOptions, Shape

MAX_DEVIATION = 0.15
"""`max_autotune` discards a device whose outputs stray further than this share of the reference's range."""

_REVISION = 7
"""Raise it when trials check or report something new, so that the outcomes of earlier ones are not believed."""
_LENGTH = struct.Struct("<I")
_CIRCUMSTANTIAL = (BudgetExceededError, ModelSetAsideError)
"""Refusals that depend on who asks and when. A choice that was made after one is not remembered."""


class FilesNeededError(Exception):
    """The model refers to files that did not come with it."""

    def __init__(self, request: NeedFiles) -> None:
        self.request = request


class _UnrecognisedError(UnsupportedModelError):
    def __init__(self, device: KnownDevice, readers: tuple[str, ...]) -> None:
        super().__init__(f"{device.name} does not read this format; these do: {', '.join(readers)}")
        self.readers = readers


@dataclass(frozen=True)
class Tried:
    device: KnownDevice
    options: CompileOptions
    report: worker_protocol.TrialReport
    exported: Descriptor | None

    def pack(self) -> list[bytes | memoryview]:
        report = msgspec.json.encode(self.report)
        return [_LENGTH.pack(len(report)), report, self.exported.view() if self.exported else b""]

    @classmethod
    def unpack(cls, device: KnownDevice, options: CompileOptions, data: memoryview) -> "Tried":
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        report = msgspec.json.decode(data[_LENGTH.size : end], type=worker_protocol.TrialReport)
        return cls(device, options, report, memory.immutable([data[end:]]) if len(data) > end else None)


def cache_key(source: ReceivedModel, device: object, options: CompileOptions) -> str:
    """The runtime's version is not known without opening it, so it is in the entry, and Load checks it."""
    return _key(source.digest, device, options)


def _key(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode([__version__, _REVISION, *parts])).hexdigest()


class Trials:
    def __init__(self, devices: DeviceRegistry, workers: Workers, budgets: Budgets, cache: Cache) -> None:
        self.cache = cache
        self._devices = devices
        self._workers = workers
        self._budgets = budgets
        self._turns = FairTurns()

    @contextlib.asynccontextmanager
    async def turn(self, owner: Owner, already_charged: int = 0) -> AsyncIterator[TrialProcess]:
        """Wait for the owner's turn. `already_charged` is what the budgets count for a model that is tried again."""
        async with self._turns.take(owner):
            model_memory = self._budgets.free(owner, "model_memory") + already_charged
            with contextlib.closing(TrialProcess(self._workers, owner.client, model_memory)) as trial:
                yield trial

    async def recall(self, source: ReceivedModel, device: str, options: CompileOptions) -> Tried | None:
        """What `decide` would return, if the cache has it. This needs no turn."""
        if device != AUTO:
            return await self.recall_on(source, self._devices.find(device), options)
        chosen = await self._recall_choice(source, options)
        return await self.recall_on(source, chosen, _for_one_device(options)) if chosen else None

    async def recall_on(
        self, source: ReceivedModel, device: KnownDevice, options: CompileOptions
    ) -> Tried | None:
        cached = await asyncio.to_thread(self.cache.get, cache_key(source, device.recipe, options))
        return await asyncio.to_thread(Tried.unpack, device, options, cached) if cached else None

    async def decide(
        self, trial: TrialProcess, source: ReceivedModel, device: str, options: CompileOptions
    ) -> Tried:
        try:
            return await self._decide(trial, source, device, options)
        except WorkerLostError:  # That says nothing about the model or the device, so try once more.
            return await self._decide(trial, source, device, options)

    async def lower(self, owner: Owner, graph: Descriptor) -> Descriptor:
        """The graph as a TFLite file. An application builds the same graph at each of its starts."""
        digest = await asyncio.to_thread(hashlib.sha256, graph.view())
        key = _key("graph", digest.hexdigest())
        if cached := await asyncio.to_thread(self.cache.get, key):
            return await asyncio.to_thread(memory.immutable, [cached])
        async with self.turn(owner) as trial:
            try:
                _, (lowered,) = await trial.ask(worker_protocol.LowerGraph(), [graph])
            except CrashError as error:
                raise InvalidModelError(f"cannot lower the graph: {error}") from None
        await asyncio.to_thread(self.cache.put, key, [lowered.view()])
        return lowered

    async def settle(
        self, owner: Owner, report: worker_protocol.TrialReport, caller: Statement, configuration: Statement
    ) -> Settled:
        """The metadata of one handle. Statements hold text to parse, so it is a trial process that weighs them."""
        if not (caller.said() or configuration.said()):
            return report.settled
        command = worker_protocol.SettleMetadata(
            facts=report.facts, caller=caller, configuration=configuration
        )
        key = _key(command)
        if cached := await asyncio.to_thread(self.cache.get, key):
            return msgspec.json.decode(cached, type=Settled)
        async with self.turn(owner) as trial:
            try:
                answer, _ = await trial.ask(command, [])
            except CrashError as error:
                raise InvalidArgumentError(f"cannot read what is said about the model: {error}") from None
        assert isinstance(answer, worker_protocol.MetadataSettled)
        await asyncio.to_thread(self.cache.put, key, [msgspec.json.encode(answer.settled)])
        return answer.settled

    async def forget(self, source: ReceivedModel, tried: Tried) -> None:
        await asyncio.to_thread(self.cache.discard, cache_key(source, tried.device.recipe, tried.options))

    async def ask(
        self,
        trial: TrialProcess,
        source: ReceivedModel,
        device: KnownDevice,
        command: worker_protocol.TrialCommand,
        *more: Descriptor,
    ) -> Answered:
        """Send a command about a model, with its file and any more."""
        # The device is opened first, so that neither a delegate's own crash nor the memory of its runtime is
        # put down to the model. A runtime that is merely missing is reported later, if it reads this format.
        target = device.recipe.settings.target
        try:
            await device.probe(trial)
        except DeviceUnavailableError:
            if target:
                raise
        identity = ModelIdentity((source.digest, device.name), str(source), target)
        try:
            answered = await device.ask(trial, command, [source.files.file, *more], identity)
        except CrashError as error:
            # A delegate that takes none of the probe's operators shows only now that it does not fit the runtime.
            advice = f". If no model loads on it, check that {target} was built for the installed runtime"
            raise InvalidModelError(
                f"{device.name} could not load {source}: {error}{advice if target else ''}"
            ) from None
        match answered.message:
            case NeedFiles() as needed:
                raise FilesNeededError(needed)
            case worker_protocol.Unrecognised(readers=readers):
                raise _UnrecognisedError(device, readers) if readers else _foreign(source)
        return answered

    async def _decide(
        self, trial: TrialProcess, source: ReceivedModel, device: str, options: CompileOptions
    ) -> Tried:
        if device != AUTO:
            return await self._try(trial, source, self._devices.find(device), options)
        if chosen := await self._recall_choice(source, options):
            try:
                return await self._try(trial, source, chosen, _for_one_device(options))
            except WorkerLostError:
                raise
            except Error:
                pass  # That device has gone since. Choose again.
        refusals: dict[str, Error] = {}
        able = await self._find_able(trial, source, options, refusals)
        if not able:
            raise _no_device(source, refusals)
        tried = await self._find_fastest(trial, source, able, refusals) if len(able) > 1 else able[0]
        if not any(isinstance(error, _CIRCUMSTANTIAL) for error in refusals.values()):
            await asyncio.to_thread(
                self.cache.put, self._choice_key(source, options), [tried.device.name.encode()]
            )
        return tried

    async def _find_able(
        self, trial: TrialProcess, source: ReceivedModel, options: CompileOptions, refusals: dict[str, Error]
    ) -> list[Tried]:
        """The first device that runs the model, and the next if it may be slower than that.

        For `max_autotune`, all that run it. Adds to `refusals`.
        """
        autotune = options.compile_mode == "max_autotune"
        candidates = await self._devices.in_auto_order(trial)
        if autotune:
            candidates += [device for device in self._devices.known.values() if device not in candidates]
        able: list[Tried] = []
        while candidates and (autotune or all(tried.report.may_be_slower for tried in able)):
            device = candidates.pop(0)
            try:
                able.append(await self._try(trial, source, device, _for_one_device(options)))
            except _UnrecognisedError as error:
                candidates = [other for other in candidates if other.recipe.driver in error.readers]
            except WorkerLostError:
                raise
            except Error as error:
                refusals[device.name] = _without_frames(error)
        return able

    async def _find_fastest(
        self, trial: TrialProcess, source: ReceivedModel, able: list[Tried], refusals: dict[str, Error]
    ) -> Tried:
        """The fastest device whose outputs agree with those of the first. Adds to `refusals`."""
        reference: list[Descriptor] = []
        shapes: tuple[Shape, ...] = ()
        seconds = {}
        for index, tried in enumerate(able):
            command = worker_protocol.TimeModel(
                recipe=source.recipe(tried.device, tried.options), shapes=shapes
            )
            try:
                timing, outputs = await self.ask(trial, source, tried.device, command, *reference)
            except WorkerLostError:
                raise
            except Error as error:
                refusals[tried.device.name] = _without_frames(error)
                continue
            assert isinstance(timing, worker_protocol.Timing)
            reference, shapes = reference or outputs, timing.shapes
            if timing.deviation <= MAX_DEVIATION:
                seconds[index] = timing.seconds
        return able[min(seconds, key=seconds.__getitem__, default=0)]

    async def _try(
        self, trial: TrialProcess, source: ReceivedModel, device: KnownDevice, options: CompileOptions
    ) -> Tried:
        if tried := await self.recall_on(source, device, options):
            return tried
        command = worker_protocol.TryModel(recipe=source.recipe(device, options))
        report, exported = await self.ask(trial, source, device, command)
        assert isinstance(report, worker_protocol.TrialReport)
        tried = Tried(device, options, report, exported[0] if exported else None)
        if not report.on_fallback:  # The hardware may be back next time.
            await asyncio.to_thread(self.cache.put, cache_key(source, device.recipe, options), tried.pack())
        return tried

    async def _recall_choice(self, source: ReceivedModel, options: CompileOptions) -> KnownDevice | None:
        name = await asyncio.to_thread(self.cache.get, self._choice_key(source, options))
        return self._devices.known.get(str(name, "utf-8")) if name else None

    def _choice_key(self, source: ReceivedModel, options: CompileOptions) -> str:
        return cache_key(source, [device.recipe for device in self._devices.known.values()], options)


def _for_one_device(options: CompileOptions) -> CompileOptions:
    """With `auto`, what `max_autotune` tunes is the choice of device, and the device itself does not see it."""
    if options.compile_mode == "max_autotune":
        return msgspec.structs.replace(options, compile_mode="none")
    return options


def _without_frames(error: Error) -> Error:
    """A traceback would make a cycle with the frames in it, and keep their files until a garbage collection."""
    error.__context__ = None
    return error.with_traceback(None)


def _foreign(source: ReceivedModel) -> Error:
    return InvalidModelError(
        f"{source} is not a model in any format that a driver reads, such as TFLite or ONNX; "
        f"it begins with {bytes(source.files.file.view()[:16])!r}"
    )


def _no_device(source: ReceivedModel, refusals: dict[str, Error]) -> Error:
    """One error for all the devices, of the kind that tells the user most."""
    reasons: dict[str, list[str]] = {}
    for device, error in refusals.items():
        reasons.setdefault(str(error), []).append(device)
    kinds = {type(error) for error in refusals.values()}
    telling = (
        InvalidArgumentError,
        BudgetExceededError,
        InvalidModelError,
        PermissionDeniedError,
        DeviceUnavailableError,
        UnsupportedModelError,
    )
    kind = next((kind for kind in telling if kind in kinds), UnsupportedModelError)
    if len(reasons) == 1:
        return kind(next(iter(reasons)))
    listing = "".join(f"\n  {', '.join(devices)}: {reason}" for reason, devices in reasons.items())
    return kind(f"no device that auto tries can run {source}{':' + listing if listing else '; name one'}")
