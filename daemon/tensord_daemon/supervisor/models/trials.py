"""Decides, away from the workers, which device runs a model and what the model is. Remembers it in the cache."""

import asyncio
import hashlib
import struct
from dataclasses import dataclass

import msgspec

from tensord_daemon import __version__, worker_protocol
from tensord_daemon.supervisor.models.cache import Cache
from tensord_daemon.supervisor.processes.devices import AUTO, CrashError, Device, Devices, Examiner, probe
from tensord_shm import memory
from tensord_shm.errors import (
    DeviceUnavailableError,
    Error,
    InvalidModelError,
    PermissionDeniedError,
    UnsupportedModelError,
)
from tensord_shm.memory import Descriptor
from tensord_shm.model_files import ModelFiles
from tensord_shm.protocol.control import NeedFiles
from tensord_shm.protocol.framing import Message
from tensord_shm.specs import CompileOptions

MAX_DEVIATION = 0.15
"""`max_autotune` discards a device whose outputs stray further than this share of the reference's range."""

_LENGTH = struct.Struct("<I")


class FilesNeededError(Exception):
    """The model refers to files that did not come with it."""

    def __init__(self, request: NeedFiles) -> None:
        self.request = request


class _UnrecognisedError(UnsupportedModelError):
    pass


@dataclass(frozen=True)
class Source:
    files: ModelFiles
    digest: str
    trusted: bool
    """From the administrator's configuration."""

    @classmethod
    async def of(cls, files: ModelFiles, *, trusted: bool = False) -> "Source":
        files.check()
        layout = msgspec.json.encode([files.parts[0].nbytes, files.parts[1:]])  # The main name is no content.

        def digest() -> str:
            hashed = hashlib.sha256(layout)
            hashed.update(files.file.view())
            return hashed.hexdigest()

        return cls(files, await asyncio.to_thread(digest), trusted)

    def __str__(self) -> str:
        return repr(self.files.name) if self.files.name else "the model"

    def recipe(self, device: Device, options: CompileOptions) -> worker_protocol.Recipe:
        return worker_protocol.Recipe(
            device=device.recipe, parts=self.files.parts, options=options, trusted=self.trusted
        )


@dataclass(frozen=True)
class Tried:
    device: Device
    options: CompileOptions
    report: worker_protocol.TrialReport
    exported: Descriptor | None

    def pack(self) -> list[bytes | memoryview]:
        report = msgspec.json.encode(self.report)
        return [_LENGTH.pack(len(report)), report, self.exported.view() if self.exported else b""]

    @classmethod
    def unpack(cls, device: Device, options: CompileOptions, data: memoryview) -> "Tried":
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        report = msgspec.json.decode(data[_LENGTH.size : end], type=worker_protocol.TrialReport)
        return cls(device, options, report, memory.immutable([data[end:]]) if len(data) > end else None)


def cache_key(source: Source, device: object, options: CompileOptions) -> str:
    """The runtime's version is not known without opening it, so it is in the entry, and Load checks it."""
    return _key(source.digest, device, options)


def _key(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode([__version__, *parts])).hexdigest()


class Trials:
    def __init__(self, devices: Devices, cache: Cache) -> None:
        self.cache = cache
        self._devices = devices

    async def decide(self, source: Source, device: str, options: CompileOptions) -> Tried:
        async with self._devices.examiner() as examiner:
            if device != AUTO:
                return await self._try(examiner, source, self._devices.find(device), options)
            key = self._auto_key(source, options)
            autotune = options.compile_mode == "max_autotune"
            if autotune:  # With `auto` it is the choice of device that is tuned.
                options = msgspec.structs.replace(options, compile_mode="none")
            if chosen := await asyncio.to_thread(self.cache.get, key):
                try:
                    return await self._try(
                        examiner, source, self._devices.find(str(chosen, "utf-8")), options
                    )
                except Error:
                    pass  # That device has gone since. Choose again.
            tried = await self._choose(examiner, source, options, autotune=autotune)
            await asyncio.to_thread(self.cache.put, key, [tried.device.name.encode()])
            return tried

    async def lower(self, graph: Descriptor) -> Descriptor:
        """The graph as a TFLite file. An application builds the same graph at each of its starts."""
        digest = await asyncio.to_thread(hashlib.sha256, graph.view())
        key = _key("graph", digest.hexdigest())
        if cached := await asyncio.to_thread(self.cache.get, key):
            return await asyncio.to_thread(memory.immutable, [cached])
        async with self._devices.examiner() as examiner:
            try:
                _, (lowered,) = await examiner.ask(None, worker_protocol.LowerGraph(), [graph])
            except CrashError as error:
                raise InvalidModelError(f"cannot lower the graph: {error}") from None
        await asyncio.to_thread(self.cache.put, key, [lowered.view()])
        return lowered

    async def forget(self, source: Source, tried: Tried) -> None:
        await asyncio.to_thread(self.cache.discard, cache_key(source, tried.device.recipe, tried.options))

    async def examine(
        self, source: Source, device: Device, command: worker_protocol.TrialCommand, *more: Descriptor
    ) -> Message:
        async with self._devices.examiner() as examiner:
            return (await self._ask(examiner, source, device, command, *more))[0]

    def _auto_key(self, source: Source, options: CompileOptions) -> str:
        return cache_key(source, [device.recipe for device in self._devices.known.values()], options)

    async def _choose(
        self, examiner: Examiner, source: Source, options: CompileOptions, *, autotune: bool
    ) -> Tried:
        candidates = await self._devices.in_auto_order(examiner)
        if autotune:
            candidates += [device for device in self._devices.known.values() if device not in candidates]
        able = []
        refusals: dict[str, Error] = {}
        for device in candidates:
            try:
                able.append(await self._try(examiner, source, device, options))
                if not autotune:
                    break
            except _UnrecognisedError:
                pass
            except Error as error:
                refusals[device.name] = error
        if not able:
            raise _no_device(source, refusals)
        return await self._race(examiner, source, able) if len(able) > 1 else able[0]

    async def _race(self, examiner: Examiner, source: Source, able: list[Tried]) -> Tried:
        """The fastest device whose outputs agree with those of the first."""
        reference: list[Descriptor] = []
        seconds = {}
        for index, tried in enumerate(able):
            command = worker_protocol.TimeModel(recipe=source.recipe(tried.device, tried.options))
            try:
                lap, outputs = await self._ask(examiner, source, tried.device, command, *reference)
            except Error:
                continue
            assert isinstance(lap, worker_protocol.Timing)
            reference = reference or outputs
            if lap.deviation <= MAX_DEVIATION:
                seconds[index] = lap.seconds
        return able[min(seconds, key=seconds.__getitem__, default=0)]

    async def _try(
        self, examiner: Examiner, source: Source, device: Device, options: CompileOptions
    ) -> Tried:
        key = cache_key(source, device.recipe, options)
        if cached := await asyncio.to_thread(self.cache.get, key):
            return await asyncio.to_thread(Tried.unpack, device, options, cached)
        report, exported = await self._ask(
            examiner, source, device, worker_protocol.TryModel(recipe=source.recipe(device, options))
        )
        assert isinstance(report, worker_protocol.TrialReport)
        tried = Tried(device, options, report, exported[0] if exported else None)
        if not report.on_fallback:  # The hardware may be back next time.
            await asyncio.to_thread(self.cache.put, key, tried.pack())
        return tried

    async def _ask(
        self,
        examiner: Examiner,
        source: Source,
        device: Device,
        command: worker_protocol.TrialCommand,
        *more: Descriptor,
    ) -> tuple[Message, list[Descriptor]]:
        if device.recipe.settings.target:
            await probe(examiner, device)  # A delegate that crashes by itself is not the model's fault.
        try:
            answer, descriptors = await examiner.ask(device, command, [source.files.file, *more])
        except CrashError as error:
            raise InvalidModelError(f"{device.name} could not load {source}: {error}") from None
        if isinstance(answer, NeedFiles):
            raise FilesNeededError(answer)
        if isinstance(answer, worker_protocol.Unrecognised):
            if not answer.readers:
                raise _foreign(source)
            raise _UnrecognisedError(
                f"{device.name} does not read this format; these do: {', '.join(answer.readers)}"
            )
        return answer, descriptors


def _foreign(source: Source) -> Error:
    return InvalidModelError(
        f"{source} is not a model in any format that a driver reads, such as TFLite or ONNX; "
        f"it begins with {bytes(source.files.file.view()[:16])!r}"
    )


def _no_device(source: Source, refusals: dict[str, Error]) -> Error:
    """One error for all the devices, of the kind that tells the user most."""
    reasons: dict[str, list[str]] = {}
    for device, error in refusals.items():
        reasons.setdefault(str(error), []).append(device)
    kinds = {type(error) for error in refusals.values()}
    telling = (InvalidModelError, PermissionDeniedError, DeviceUnavailableError, UnsupportedModelError)
    kind = next((kind for kind in telling if kind in kinds), UnsupportedModelError)
    if len(reasons) == 1:
        return kind(next(iter(reasons)))
    listing = "".join(f"\n  {', '.join(devices)}: {reason}" for reason, devices in reasons.items())
    return kind(f"no device that auto tries can run {source}{':' + listing if listing else '; name one'}")
