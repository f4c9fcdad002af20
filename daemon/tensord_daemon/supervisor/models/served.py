"""The models that the configuration names: loaded in the background, retried, and swapped on reload."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from tensord_daemon.config import PerChannel, ServedModel
from tensord_daemon.supervisor.budgets import Budgets, Charge, Owner
from tensord_daemon.supervisor.models.model import StoredModel
from tensord_daemon.supervisor.models.rights import everybody_may_read
from tensord_daemon.supervisor.models.sources import ReceivedModel
from tensord_daemon.supervisor.models.store import ModelRequest, ModelStore
from tensord_daemon.supervisor.models.trials import FilesNeededError, Trials
from tensord_daemon.supervisor.tasks import spawn
from tensord_shm.errors import (
    BudgetExceededError,
    DeviceUnavailableError,
    Error,
    ModelSetAsideError,
    NotFoundError,
    PermissionDeniedError,
    WorkerLostError,
    as_error,
    error_from_code,
)
from tensord_shm.labels import Labels, labels_from, read_labels
from tensord_shm.model_files import ModelFiles
from tensord_shm.protocol.metadata import Settled, Statement, read_sidecar
from tensord_shm.specs import ModelConfig
from tensord_shm.text import choices

log = logging.getLogger(__name__)

_FIRST_RETRY, _LONGEST_RETRY = 0.5, 30.0
_MAY_PASS = (DeviceUnavailableError, NotFoundError, BudgetExceededError, WorkerLostError)
"""Hardware is plugged in, a disk is mounted, memory is freed. A bad file stays bad until a reload."""


@dataclass(frozen=True)
class ServedVersion:
    model: StoredModel
    settled: Settled
    exportable: bool = True
    overruled: Settled | None = None
    """For a handle whose caller has said more about a served model, what it goes by instead."""

    @property
    def in_force(self) -> Settled:
        return self.overruled or self.settled


OnSwap = Callable[[str, ServedVersion], Awaitable[None]]


@dataclass(eq=False)
class Served:
    name: str
    entry: ServedModel
    version: ServedVersion | None = None
    error: Error | None = None
    """Of the latest attempt. An older version may be serving all the same."""
    attempted: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


class ServedModels:
    def __init__(self, models: ModelStore, trials: Trials, budgets: Budgets, on_swap: OnSwap) -> None:
        self.by_name: dict[str, Served] = {}
        self._models = models
        self._trials = trials
        self._on_swap = on_swap
        self._owner = Owner(budgets.overall)
        """The whole configuration takes its turns at trials as one."""
        self._recalling = asyncio.Lock()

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
            served = self.by_name.setdefault(name, Served(name, entry))
            served.entry = entry
            self._start(served)

    async def find(self, name: str) -> ServedVersion:
        if (served := self.by_name.get(name)) and not served.version:
            # Its strikes may have expired. Trying it could end a worker, so that waits until somebody asks.
            if isinstance(served.error, ModelSetAsideError) and served.attempted.is_set():
                self._start(served)
            await served.attempted.wait()
        if not (served := self.by_name.get(name)):
            raise NotFoundError(f"the configuration serves no model {name!r}; {choices(name, self.by_name)}")
        if not served.version:
            kind = type(served.error) if served.error else Error
            raise kind(f"the served model {name!r} is not loaded: {served.error}")
        return served.version

    def check_exportable(self, name: str, version: ServedVersion) -> None:
        """A client may hold an older version, and a reload may have withdrawn the right since."""
        latest = self.by_name[name].version if name in self.by_name else None
        if not (version.exportable and (latest or version).exportable):
            raise PermissionDeniedError(
                f"the served model {name!r} may not be exported. That needs a file that everybody may read, "
                f"or export = true under [models.{name}]"
            )

    def _start(self, served: Served) -> None:
        served.attempted.clear()
        served.task = spawn(self._keep_trying(served, served.entry))

    async def _keep_trying(self, served: Served, entry: ServedModel) -> None:
        delay = _FIRST_RETRY
        while True:
            try:
                await self._swap(served, await self._load(served, entry))
            except Exception as fault:
                # A copy, because the frames in the tracebacks of the original hold the model's file.
                error = error_from_code(as_error(fault).code, str(as_error(fault)))
                if str(error) != str(served.error):
                    log.error(
                        "cannot load the model %s: %s",
                        served.name,
                        error,
                        extra={"TENSORD_MODEL": served.name},
                    )
                served.error = error
            served.attempted.set()
            if not isinstance(served.error, _MAY_PASS):
                return
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY)

    async def _swap(self, served: Served, new: ServedVersion) -> None:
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

    async def _load(self, served: Served, entry: ServedModel) -> ServedVersion:
        statement = await asyncio.to_thread(_statement_of, entry)
        model, public = await self._obtain(served, entry)
        try:
            settled = await self._trials.settle(self._owner, model.report, Statement(), statement)
            await self._models.load(model)
        except BaseException:
            self._models.release(model)
            raise
        if fault := settled.head.label_fault:
            log.warning(
                "the model %s gives no answers: %s", served.name, fault, extra={"TENSORD_MODEL": served.name}
            )
        return ServedVersion(model, settled, public if entry.export is None else entry.export)

    async def _obtain(self, served: Served, entry: ServedModel) -> tuple[StoredModel, bool]:
        """The model, and whether everybody may read its files.

        No file is held while it waits. It is read once to look in the cache, which must not have to wait for
        slow trials, and if that fails, again when its turn comes.
        """
        async with self._recalling, self._read(served, entry) as (request, public):
            if model := await self._models.recall(request):
                return model, public
        del request
        companions: tuple[str, ...] = ()
        async with self._trials.turn(self._owner) as trial:
            while True:
                async with self._read(served, entry, companions) as (request, public):
                    try:
                        return await self._models.try_out(trial, request), public
                    except FilesNeededError as needed:
                        companions = needed.request.added_to(companions)

    @contextlib.asynccontextmanager
    async def _read(
        self, served: Served, entry: ServedModel, companions: tuple[str, ...] = ()
    ) -> AsyncIterator[tuple[ModelRequest, bool]]:
        assert entry.model_path is not None
        path = Path(entry.model_path)
        paths = [path, *(path.parent / name for name in companions)]
        config = ModelConfig(
            **{key: getattr(entry, key) for key in ModelConfig.__struct_fields__ if key != "model_path"}
        )
        # A file that is already being served may well be unchanged. A reload, or a second name for it, must be
        # able to find that out even if the budget has no room for it twice.
        twins = [other for other in self.by_name.values() if other.entry.model_path == entry.model_path]
        held = max((twin.version.model.source.files.file.size() for twin in twins if twin.version), default=0)
        nbytes = max(await asyncio.to_thread(sum, map(_size, paths)) - held, 0)
        with Charge([self._owner.ledger], {"model_memory": nbytes}) as reservation:
            files = await asyncio.to_thread(ModelFiles.from_path, path, companions)
            public = await asyncio.to_thread(all, map(everybody_may_read, paths))
            source = await ReceivedModel.of(files, trusted=True)
            yield ModelRequest(source, config, reservation, served.name if entry.isolate else None), public


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except (OSError, ValueError):  # Reading it will say why.
        return 0


def labels_of(entry: ServedModel) -> Labels | None:
    if isinstance(entry.labels, str):
        return read_labels(entry.labels) if entry.labels else None
    return None if entry.labels is None else labels_from(entry.labels)


def _statement_of(entry: ServedModel) -> Statement:
    assert entry.model_path is not None
    return Statement(
        labels=labels_of(entry),
        mean=_per_channel(entry.mean),
        scale=_per_channel(entry.scale),
        channel_order=entry.channel_order,
        fit=entry.fit,
        pad=entry.pad,
        decoder=entry.decoder,
        sidecar=read_sidecar(entry.model_path),
    )


def _per_channel(value: PerChannel | None) -> tuple[float, ...] | None:
    return (value,) if isinstance(value, int | float) else value
