"""The blob of `export()`: a model's source, and what was compiled from it.

docs/reference/export.md gives the format.
"""

import asyncio
import functools
import hashlib
import hmac
import struct
from collections.abc import Sequence
from pathlib import Path

import msgspec

from tensord_daemon.supervisor.models.cache import Cache, private_key
from tensord_daemon.supervisor.models.model import StoredModel
from tensord_daemon.supervisor.models.sources import ReceivedModel
from tensord_daemon.supervisor.models.trials import cache_key
from tensord_daemon.supervisor.processes.devices import AUTO, DeviceRegistry
from tensord_shm import memory
from tensord_shm.errors import InvalidModelError, ProtocolError
from tensord_shm.memory import Descriptor
from tensord_shm.model_files import ModelFiles, Part
from tensord_shm.protocol.metadata import Settled, Statement
from tensord_shm.specs import Metadata, ModelConfig, compile_options

VERSION = 1

_MAGIC = b"tensord\x1a"
_HEADER = struct.Struct("<8sIIQQ")  # Magic, version, and the sizes of manifest, source and compiled part.
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _Manifest(msgspec.Struct, frozen=True):
    parts: tuple[Part, ...]
    config: ModelConfig
    metadata: Metadata
    signature: bytes
    """Of the compiled part, and of all that it was compiled from and for."""
    statement: Statement | None = None
    """What was said from outside the model's file. A blob without it has that in its metadata."""


class Exports:
    def __init__(self, state_folder: Path, devices: DeviceRegistry, cache: Cache) -> None:
        self._state_folder = state_folder
        self._devices = devices
        self._cache = cache

    async def export(self, model: StoredModel, settled: Settled) -> Descriptor:
        def build() -> Descriptor:
            tried, files = model.tried, model.source.files
            key = cache_key(model.source, tried.device.recipe, tried.options)
            compiled = [] if tried.report.on_fallback or tried.report.compiles_quickly else tried.pack()
            if compiled and tried.report.copies_weights and (entry := self._cache.get(key)):
                compiled = [entry]  # Only the cache still has what was compiled.
            signature = self._sign(key, compiled)
            manifest = msgspec.json.encode(
                _Manifest(files.parts, model.config, settled.metadata, signature, settled.statement)
            )
            source = files.file.view()
            header = _HEADER.pack(_MAGIC, VERSION, len(manifest), len(source), sum(map(len, compiled)))
            checksum = hashlib.sha256()
            for chunk in (chunks := [header, manifest, source, *compiled]):
                checksum.update(chunk)
            return memory.immutable([*chunks, checksum.digest()])

        return await asyncio.to_thread(build)

    async def unpack(
        self, blob: Descriptor, device: str | None
    ) -> tuple[ReceivedModel, ModelConfig, Statement]:
        """What to compile. A compiled part that this daemon signed goes into the cache, where that will find it."""
        manifest, files, compiled = await asyncio.to_thread(_split, blob)
        try:
            source = await ReceivedModel.of(files)
        except ProtocolError as error:
            raise InvalidModelError(f"the exported model is malformed: {error}") from None
        config = manifest.config
        known = self._devices.known.get(config.device)
        if known and compiled:
            key = cache_key(source, known.recipe, compile_options(config))
            if hmac.compare_digest(await asyncio.to_thread(self._sign, key, [compiled]), manifest.signature):
                await asyncio.to_thread(self._cache.put, key, [compiled])
        chosen = device or (config.device if known else AUTO)
        statement = manifest.statement or Statement.of(manifest.metadata)
        return source, msgspec.structs.replace(config, device=chosen, model_path=None), statement

    @functools.cached_property
    def _key(self) -> bytes:
        return private_key(self._state_folder)

    def _sign(self, key: str, compiled: Sequence[bytes | memoryview]) -> bytes:
        signer = hmac.new(self._key, key.encode(), "sha256")
        for chunk in compiled:
            signer.update(chunk)
        return signer.digest()


def _split(blob: Descriptor) -> tuple[_Manifest, ModelFiles, memoryview]:
    data = blob.view()
    if data[: len(_MAGIC)] != _MAGIC:
        raise InvalidModelError("this is not a model that tensord exported; for a model file, use compile")
    if len(data) < _HEADER.size:
        raise InvalidModelError(f"the exported model is truncated: it has only {len(data)} bytes")
    _, version, *sizes = _HEADER.unpack_from(data)
    if version != VERSION:
        raise InvalidModelError(
            f"the exported model has format version {version}, and this daemon reads version {VERSION}; upgrade tensord"
        )
    if len(data) != (expected := _HEADER.size + sum(sizes) + _CHECKSUM_BYTES):
        fault = "truncated" if len(data) < expected else "altered"
        raise InvalidModelError(
            f"the exported model is {fault}: it has {len(data)} bytes, and should have {expected}"
        )
    if hashlib.sha256(data[:-_CHECKSUM_BYTES]).digest() != data[-_CHECKSUM_BYTES:]:
        raise InvalidModelError("the exported model is altered or damaged: its checksum does not match")
    source_start = _HEADER.size + sizes[0]
    source_end = source_start + sizes[1]
    try:
        manifest = msgspec.json.decode(data[_HEADER.size : source_start], type=_Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidModelError(f"the exported model is malformed: {error}") from None
    files = ModelFiles(memory.immutable([data[source_start:source_end]]), manifest.parts)
    return manifest, files, data[source_end:-_CHECKSUM_BYTES]
