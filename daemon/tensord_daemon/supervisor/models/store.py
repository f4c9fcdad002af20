"""The compiled models, each shared by all who ask for the same content, device and options."""

import asyncio
import itertools
import logging
from collections.abc import Hashable
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

import msgspec

from tensord_daemon import worker_protocol
from tensord_daemon.supervisor.blame import Client, ModelIdentity, Strikes, Suspect
from tensord_daemon.supervisor.budgets import Budgets, Charge, Owner
from tensord_daemon.supervisor.models import merging
from tensord_daemon.supervisor.models.disk_copies import moved_to_disk
from tensord_daemon.supervisor.models.model import StoredModel
from tensord_daemon.supervisor.models.sources import Copies, ReceivedModel
from tensord_daemon.supervisor.models.trials import Trials, Tried
from tensord_daemon.supervisor.processes.child import Answered
from tensord_daemon.supervisor.processes.devices import AUTO, DeviceRegistry, KnownDevice
from tensord_daemon.supervisor.processes.trial_process import TrialProcess
from tensord_daemon.supervisor.processes.worker import Worker
from tensord_daemon.supervisor.processes.worker_process import WorkerProcess
from tensord_daemon.supervisor.processes.workers import CPU, Workers
from tensord_daemon.supervisor.tasks import despite_worker_deaths, spawn, succeeded
from tensord_shm.errors import (
    ConfigError,
    DeviceUnavailableError,
    Error,
    InvalidArgumentError,
    ModelSetAsideError,
    PermissionDeniedError,
    WorkerLostError,
)
from tensord_shm.specs import ModelConfig, compile_options, same_ports

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelRequest:
    source: ReceivedModel
    """With a file that the daemon made."""
    config: ModelConfig
    reservation: Charge
    """For that file. The model's own charge takes its place."""
    isolate_as: str | None = None
    """The name of a served model that wants a worker of its own."""


class ModelStore:
    """`obtain`, `recall` and `try_out` return a model that the caller holds until `release`, and can `load`."""

    def __init__(
        self, devices: DeviceRegistry, trials: Trials, workers: Workers, budgets: Budgets, strikes: Strikes
    ) -> None:
        self.by_id: dict[int, StoredModel] = {}
        self.copies = Copies(budgets.overall)
        self._devices = devices
        self._trials = trials
        self._workers = workers
        self._budgets = budgets
        self._strikes = strikes
        self._by_key: dict[Hashable, StoredModel] = {}
        self._deciding: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._ids = itertools.count(1)
        self._upkeep = Owner(budgets.overall)
        """Tries again the models that are in use, so that their clients wait for no one owner's turn."""
        workers.context.on_death = lambda worker: spawn(self._rebuild(worker))

    async def obtain(self, owner: Owner, request: ModelRequest) -> StoredModel:
        """A crowd that asks for one model gets one trial, at the first turn that any of them has."""
        while not (model := await self.recall(request)):
            async with self._trials.turn(owner) as trial:
                # If another's turn came first, give this one up, and wait in `recall` for the outcome.
                if not self._lock_for(request).locked():
                    return await self.try_out(trial, request)
        return model

    async def recall(self, request: ModelRequest) -> StoredModel | None:
        """The model, if it needs no trial because it is in use or in the cache."""
        config = request.config
        if config.threads > self._workers.threads:
            raise InvalidArgumentError(
                f"threads must be from 1 to {self._workers.threads} here, not {config.threads}"
            )
        async with self._lock_for(request):
            if model := self._share(request):
                return model
            tried = await self._trials.recall(request.source, config.device, compile_options(config))
            if not tried:
                return None
            obstacle = await merging.recall_obstacle(self._trials, request.source, tried, config.batch_size)
            return None if obstacle is None else await self._admit(request, tried, obstacle)

    async def try_out(self, trial: TrialProcess, request: ModelRequest) -> StoredModel:
        """For a caller whose turn it is."""
        config = request.config
        async with self._lock_for(request):
            if model := self._share(request):
                return model
            tried = await self._trials.decide(trial, request.source, config.device, compile_options(config))
            obstacle = await merging.find_obstacle(
                self._trials, trial, request.source, tried, config.batch_size
            )
            return await self._admit(request, tried, obstacle)

    def hold(self, model: StoredModel) -> StoredModel:
        model.holders += 1
        return model

    def release(self, model: StoredModel) -> asyncio.Task[None] | None:
        """Returns the work of unloading, if this was the last holder."""
        model.holders -= 1
        if model.holders:
            return None
        for key in model.keys:
            self._by_key.pop(key, None)
        del self.by_id[model.id]
        return spawn(self._unload(model))

    async def load(self, model: StoredModel, client: Client | None = None, caller: str = "") -> WorkerProcess:
        """The present process of the model's worker, with the model loaded in it, for this client to run."""

        async def attempt() -> WorkerProcess:
            process = await model.worker.ready()
            if reason := self._strikes.why_set_aside(model.identity, client, caller):
                raise ModelSetAsideError(reason)
            await self._load(model, process)
            return process

        return await despite_worker_deaths(attempt)

    def _key(self, request: ModelRequest, config: ModelConfig) -> Hashable:
        device = None if config.device == AUTO else self._devices.find(config.device)
        return request.source.digest, msgspec.json.encode((config, device)), request.isolate_as

    def _lock_for(self, request: ModelRequest) -> asyncio.Lock:
        return self._deciding.setdefault(self._key(request, request.config), asyncio.Lock())

    def _share(self, request: ModelRequest) -> StoredModel | None:
        if model := self._by_key.get(self._key(request, request.config)):
            _check_trust(request.source, model.tried)
            self.hold(model)
        return model

    async def _admit(self, request: ModelRequest, tried: Tried, merging_obstacle: str) -> StoredModel:
        """Those who ask for `auto` share a model with those who name the device that it chose."""
        _check_trust(request.source, tried)
        request = replace(request, source=await moved_to_disk(self._trials.cache, request.source, tried))
        chosen = msgspec.structs.replace(
            request.config, device=tried.device.name, compile_mode=tried.options.compile_mode
        )
        keys = (self._key(request, chosen), self._key(request, request.config))
        model = self._by_key.get(keys[0]) or self._create(request, chosen, tried, merging_obstacle)
        for key in keys:
            self._by_key[key] = model
            model.keys.append(key)
        return self.hold(model)

    def _create(
        self, request: ModelRequest, config: ModelConfig, tried: Tried, merging_obstacle: str
    ) -> StoredModel:
        source, device = request.source, tried.device
        worker = self._worker_for(device, config, request.isolate_as)
        identity = ModelIdentity(self._key(request, config), str(source), device.recipe.settings.target)
        model = StoredModel(next(self._ids), identity, source, config, tried, worker, merging_obstacle)
        request.reservation.refund()
        try:
            model.charge = Charge([self._budgets.overall], {"models": 1, "model_memory": model.memory_bytes})
        except Error:
            self._dismiss_if_idle(worker)
            raise
        self.by_id[model.id] = model
        self.copies.add(source)
        log.info(
            "loading %s on %s: %s",
            *(source, device.name, tried.report.backend),
            extra={"TENSORD_MODEL": source.files.name, "TENSORD_DEVICE": device.name},
        )
        return model

    def _worker_for(self, device: KnownDevice, config: ModelConfig, isolate_as: str | None) -> Worker:
        check_placement(device, config.threads, isolate=isolate_as is not None)
        if isolate_as is None:
            return self._workers.of(device.hardware)
        return self._workers.isolated(isolate_as, device.hardware, config.threads * (config.num_workers or 1))

    async def _load(self, model: StoredModel, process: WorkerProcess) -> None:
        try:
            async with model.loading:
                if not (await self._send_load(model, process) or await self._try_again(model, process)):
                    raise DeviceUnavailableError(
                        f"{model.config.device} has changed under {model.source}; compile it again"
                    )
        except WorkerLostError:
            raise
        except Error as error:
            model.load_error = str(error)
            raise
        model.load_error, model.was_loaded = "", True

    async def _try_again(self, model: StoredModel, process: WorkerProcess) -> bool:
        """The runtime was upgraded, or the hardware has come or gone, since the model was tried."""
        old = model.tried
        await self._trials.forget(model.source, old)
        async with self._trials.turn(self._upkeep, model.memory_bytes) as trial:
            new = await self._trials.decide(trial, model.source, old.device.name, old.options)
            obstacle = await merging.find_obstacle(
                self._trials, trial, model.source, new, model.config.batch_size
            )
        ports_are_known = model.was_loaded and model.holders > 1
        if ports_are_known and not same_ports(new.report.signatures, old.report.signatures):
            return False
        model.tried, model.merging_obstacle = new, obstacle
        return await self._send_load(model, process)

    async def _send_load(self, model: StoredModel, process: WorkerProcess) -> bool:
        """False if the worker finds that the trial's report no longer holds."""
        if model.id not in process.loads:
            tried = await self._with_export(model)
            command = worker_protocol.Load(
                model=model.id,
                recipe=model.source.recipe(tried.device, tried.options),
                version=tried.report.version,
                on_fallback=tried.report.on_fallback,
                num_workers=model.config.num_workers,
                batch_size=model.batch_size,
                pin_memory=model.config.pin_memory,
                stateful=tried.report.stateful,
            )
            files = [model.source.files.file, *([tried.exported] if tried.exported else [])]
            process.loads[model.id] = process.child.tell(command, files, Suspect(model.identity))
        load = process.loads[model.id]
        if await _loaded(load):
            process.models[model.id] = model.identity
            if model.report.copies_weights:
                model.tried = replace(model.tried, exported=None)
            return True
        del process.loads[model.id]  # The device may be back for the next caller.
        load.result()
        return False

    async def _with_export(self, model: StoredModel) -> Tried:
        """A program that keeps what it needs of its export frees the daemon's copy. The cache has another."""
        tried = model.tried
        if tried.exported or not tried.report.copies_weights:
            return tried
        cached = await self._trials.recall_on(model.source, tried.device, tried.options)
        return cached if cached and cached.report == tried.report else tried

    async def _unload(self, model: StoredModel) -> None:
        process = model.worker.process
        if process and (load := process.loads.pop(model.id, None)) and await _loaded(load):
            await succeeded(process.child.tell(worker_protocol.Unload(model=model.id)))
            if not process.child.death:
                process.models.pop(model.id, None)
        model.charge.refund()
        self._dismiss_if_idle(model.worker)

    def _dismiss_if_idle(self, worker: Worker) -> None:
        if all(model.worker is not worker for model in self.by_id.values()):
            self._workers.dismiss(worker)

    async def _rebuild(self, worker: Worker) -> None:
        """Load the worker's models before their clients ask. One at a time, so that a crash names its cause."""
        for model in [model for model in self.by_id.values() if model.worker is worker]:
            if self._strikes.why_set_aside(model.identity):
                # The status shows this once the strikes have expired.
                model.load_error = (
                    "loading it kept ending its worker; it is tried again when it is next needed"
                )
            elif model.holders:
                self.hold(model)
                try:
                    await self._load(model, await worker.ready())
                except WorkerLostError:
                    return  # That death starts a rebuild of its own.
                except Error as error:
                    log.warning("cannot load %s again: %s", model.source, error)
                finally:
                    self.release(model)


def check_placement(device: KnownDevice, threads: int, *, isolate: bool) -> None:
    if threads > 1 and device.hardware != CPU:
        raise InvalidArgumentError(f"threads applies to devices on the CPU, and {device.name!r} is not one")
    if isolate and device.exclusive:
        raise ConfigError(f"isolate needs a second process on {device.name!r}, which admits only one")


async def _loaded(load: asyncio.Future[Answered]) -> bool:
    return await succeeded(load) and not isinstance(load.result().message, worker_protocol.Stale)


def _check_trust(source: ReceivedModel, tried: Tried) -> None:
    """The trial refuses this too, but the cache and the loaded models go round the trial."""
    if tried.report.executes_code and not source.trusted:
        raise PermissionDeniedError(
            f"{source} can execute code, so only the daemon's configuration can load it"
        )
