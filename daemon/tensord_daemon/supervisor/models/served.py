"""The models that the configuration names: loaded in the background, retried, and swapped on reload."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tensord_daemon.config import PerChannel, ServedModel
from tensord_daemon.supervisor.models.store import Model, Models
from tensord_daemon.supervisor.models.trials import FilesNeededError, Source
from tensord_daemon.supervisor.tasks import spawn
from tensord_shm.errors import (
    BudgetExceededError,
    DeviceUnavailableError,
    Error,
    NotFoundError,
    WorkerLostError,
    as_error,
)
from tensord_shm.labels import read_labels
from tensord_shm.model_files import ModelFiles
from tensord_shm.specs import Metadata, ModelConfig
from tensord_shm.text import choices

log = logging.getLogger(__name__)

_FIRST_RETRY, _LONGEST_RETRY = 0.5, 30.0
_MAY_PASS = (DeviceUnavailableError, NotFoundError, BudgetExceededError, WorkerLostError)
"""Hardware is plugged in, a disk is mounted, memory is freed. A bad file stays bad until a reload."""


@dataclass(frozen=True)
class Version:
    model: Model
    metadata: Metadata
    """The file's, with what the configuration says on top."""


@dataclass(eq=False)
class Served:
    name: str
    version: Version | None = None
    error: Error | None = None
    """Of the latest attempt. An older version may be serving all the same."""
    attempted: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


class ServedModels:
    def __init__(self, models: Models, on_swap: Callable[[str, Version], Awaitable[None]]) -> None:
        self.by_name: dict[str, Served] = {}
        self._models = models
        self._on_swap = on_swap

    def apply(self, configured: dict[str, ServedModel]) -> None:
        for name, served in list(self.by_name.items()):
            if served.task:
                served.task.cancel()
            if name not in configured:
                del self.by_name[name]
                served.attempted.set()
                if served.version:
                    self._models.release(served.version.model)
        for name, entry in configured.items():
            served = self.by_name.setdefault(name, Served(name))
            served.attempted.clear()
            served.task = spawn(self._keep_trying(served, entry))

    async def find(self, name: str) -> Version:
        if (served := self.by_name.get(name)) and not served.version:
            await served.attempted.wait()
        if not (served := self.by_name.get(name)):
            raise NotFoundError(f"the configuration serves no model {name!r}; {choices(name, self.by_name)}")
        if not served.version:
            kind = type(served.error) if served.error else Error
            raise kind(f"the served model {name!r} is not loaded: {served.error}")
        return served.version

    async def _keep_trying(self, served: Served, entry: ServedModel) -> None:
        delay = _FIRST_RETRY
        while True:
            try:
                await self._swap(served, await self._load(served.name, entry))
            except Exception as fault:
                error = as_error(fault)
                if str(error) != str(served.error):
                    log.error(
                        "cannot load the model %s: %s",
                        served.name,
                        error,
                        extra={"TENSORD_MODEL": served.name},
                    )
                served.error = error.with_traceback(None)
            served.attempted.set()
            if not isinstance(served.error, _MAY_PASS):
                return
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY)

    async def _swap(self, served: Served, new: Version) -> None:
        old, served.version, served.error = served.version, new, None
        device = new.model.config.device
        log.info(
            "serving %s on %s",
            served.name,
            device,
            extra={"TENSORD_MODEL": served.name, "TENSORD_DEVICE": device},
        )
        if old:
            try:
                await self._on_swap(served.name, new)
            finally:
                self._models.release(old.model)

    async def _load(self, name: str, entry: ServedModel) -> Version:
        assert entry.model_path is not None
        path = Path(entry.model_path)
        labels = await asyncio.to_thread(read_labels, Path(entry.labels)) if entry.labels else None
        config = ModelConfig(
            **{key: getattr(entry, key) for key in ModelConfig.__struct_fields__ if key != "model_path"}
        )
        companions: tuple[str, ...] = ()
        while True:
            source = await Source.of(
                await asyncio.to_thread(ModelFiles.from_path, path, companions), trusted=True
            )
            try:
                model = await self._models.obtain(source, config, name if entry.isolate else None)
                break
            except FilesNeededError as needed:
                companions = needed.request.added_to(companions)
        given = {
            "labels": labels and labels.readings[0],
            "mean": _per_channel(entry.mean),
            "scale": _per_channel(entry.scale),
            "channel_order": entry.channel_order,
        }
        changes = {key: value for key, value in given.items() if value is not None}
        return Version(model, msgspec.structs.replace(model.report.metadata, **changes))


def _per_channel(value: PerChannel | None) -> tuple[float, ...] | None:
    return (value,) if isinstance(value, int | float) else value
