"""The compiled models, each shared by all who ask for the same content, device and options."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import msgspec

from tensord_daemon import worker_protocol
from tensord_daemon.supervisor.clients.budgets import Budgets, Charge
from tensord_daemon.supervisor.models.trials import Source, Trials, Tried
from tensord_daemon.supervisor.processes.child import Answered
from tensord_daemon.supervisor.processes.devices import AUTO, Devices
from tensord_daemon.supervisor.processes.workers import CPU, Death, Worker, WorkerProcess, Workers
from tensord_daemon.supervisor.tasks import spawn, succeeded
from tensord_shm.errors import (
    ConfigError,
    DeviceUnavailableError,
    Error,
    InvalidArgumentError,
    ModelSetAsideError,
    PermissionDeniedError,
    WorkerLostError,
)
from tensord_shm.protocol.control import Compiled
from tensord_shm.specs import DYNAMIC, Metadata, ModelConfig, compile_options, same_ports

log = logging.getLogger(__name__)

STRIKES = 3
STRIKE_SECONDS = 600
"""A model that kills its worker STRIKES times within this is set aside."""
_LOAD_ATTEMPTS = 5


@dataclass(eq=False)
class Model:
    id: int
    source: Source
    config: ModelConfig
    """With the device that was chosen."""
    tried: Tried
    worker: Worker
    keys: list[Hashable] = field(default_factory=list)
    holders: int = 0
    executors: int = 0
    charge: Charge = field(default_factory=Charge)
    load_error: str = ""
    """Why its worker could not load it last time."""

    @property
    def is_loaded(self) -> bool:
        load = self.worker.life.loads.get(self.id) if self.worker.life else None
        return load is not None and load.done()

    @property
    def report(self) -> worker_protocol.TrialReport:
        return self.tried.report

    @property
    def num_workers(self) -> int:
        return self.config.num_workers or self.worker.max_lanes

    @property
    def instances(self) -> int:
        """How many a signature without state can have."""
        return 1 if self.worker.accelerator else min(self.num_workers, self.worker.max_lanes)

    @property
    def memory_bytes(self) -> int:
        """The files, the weights and the shared instances. An instance with state is its executor's."""
        files = self.source.files.file.size() + (self.tried.exported.size() if self.tried.exported else 0)
        working = sum(cost.working_bytes for cost in self.report.costs) * self.batch_size
        return files + self.report.weight_bytes + (0 if self.report.stateful else working * self.instances)

    @property
    def batch_size(self) -> int:
        ports = [port for entry in self.report.signatures for port in (*entry.inputs, *entry.outputs)]
        mergeable = not self.report.stateful and all(port.shape[:1] == (DYNAMIC,) for port in ports)
        return self.config.batch_size if mergeable else 1

    def describe(self, metadata: Metadata | None = None) -> Compiled:
        report = self.report
        warnings = list(report.warnings)
        if self.batch_size != self.config.batch_size:
            warnings.append(
                "batch_size has no effect: only a model without state, "
                "whose ports all have a dynamic first dimension, can merge runs"
            )
        if self.num_workers > self.worker.max_lanes:
            warnings.append(
                f"num_workers is {self.num_workers}, but the device has {self.worker.max_lanes} lanes"
            )
        return Compiled(
            config=self.config,
            parts=self.source.files.parts,
            signatures=report.signatures,
            metadata=metadata or report.metadata,
            stateful=report.stateful,
            backend=report.backend,
            weight_bytes=report.weight_bytes,
            warnings=tuple(warnings),
        )


class Models:
    def __init__(self, devices: Devices, trials: Trials, workers: Workers, budgets: Budgets) -> None:
        self.by_id: dict[int, Model] = {}
        self._devices = devices
        self._trials = trials
        self._workers = workers
        self._budgets = budgets
        self._by_key: dict[Hashable, Model] = {}
        self._obtaining: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._ids = itertools.count(1)
        self._strikes: dict[tuple[str, str], deque[float]] = {}
        self._set_aside: dict[tuple[str, str], str] = {}
        workers.on_death = self._on_death

    async def obtain(self, source: Source, config: ModelConfig, isolate_as: str | None = None) -> Model:
        """A loaded model, which the caller holds until `release`."""
        if config.threads > self._workers.threads:
            raise InvalidArgumentError(
                f"threads must be from 1 to {self._workers.threads} here, not {config.threads}"
            )
        # A crowd that asks for one model gets one trial.
        async with self._obtaining.setdefault(source.digest, asyncio.Lock()):
            return await self._obtain(source, config, isolate_as)

    def hold(self, model: Model) -> Model:
        model.holders += 1
        return model

    def release(self, model: Model) -> asyncio.Task[None] | None:
        """Returns the work of unloading, if this was the last holder."""
        model.holders -= 1
        if model.holders:
            return None
        for key in model.keys:
            self._by_key.pop(key, None)
        del self.by_id[model.id]
        return spawn(self._unload(model))

    async def load(self, model: Model) -> WorkerProcess:
        """The present life of the model's worker, with the model loaded in it."""
        for attempts_left in reversed(range(_LOAD_ATTEMPTS)):
            life = await model.worker.ready()
            if reason := self.why_set_aside(model):
                raise ModelSetAsideError(reason)
            try:
                await self._load(model, life)
                return life
            except WorkerLostError:
                if not attempts_left:
                    raise
        raise AssertionError

    def why_set_aside(self, model: Model) -> str:
        return self._set_aside.get((model.source.digest, model.config.device), "")

    def pardon(self) -> None:
        self._strikes.clear()
        self._set_aside.clear()

    def _key(self, source: Source, config: ModelConfig, isolate_as: str | None) -> Hashable:
        device = None if config.device == AUTO else self._devices.find(config.device)
        return source.digest, config, msgspec.json.encode(device), isolate_as

    async def _obtain(self, source: Source, config: ModelConfig, isolate_as: str | None) -> Model:
        key = self._key(source, config, isolate_as)
        model = self._by_key.get(key)
        if model is None:
            tried = await self._trials.decide(source, config.device, compile_options(config))
            chosen = msgspec.structs.replace(
                config, device=tried.device.name, compile_mode=tried.options.compile_mode
            )
            _check_trust(source, tried)
            chosen_key = self._key(source, chosen, isolate_as)
            model = self._by_key.get(chosen_key) or self._create(source, chosen, tried, isolate_as)
            for name in (key, chosen_key):
                self._by_key[name] = model
                model.keys.append(name)
        _check_trust(source, model.tried)
        self.hold(model)
        try:
            await self.load(model)
        except BaseException:
            self.release(model)
            raise
        return model

    def _create(self, source: Source, config: ModelConfig, tried: Tried, isolate_as: str | None) -> Model:
        device = tried.device
        if config.threads > 1 and device.hardware != CPU:
            raise InvalidArgumentError(
                f"threads applies to devices on the CPU, and {device.name!r} is not one"
            )
        if isolate_as is None:
            worker = self._workers.of(device.hardware)
        elif device.exclusive:
            raise ConfigError(f"isolate needs a second process on {device.name!r}, which admits only one")
        else:
            worker = self._workers.isolated(
                isolate_as, device.hardware, config.threads * (config.num_workers or 1)
            )
        model = Model(next(self._ids), source, config, tried, worker)
        try:
            model.charge = Charge([self._budgets.overall], {"models": 1, "model_memory": model.memory_bytes})
        except Error:
            self._dismiss_if_idle(worker)
            raise
        self.by_id[model.id] = model
        log.info(
            "loading %s on %s: %s",
            *(source, device.name, tried.report.backend),
            extra={"TENSORD_MODEL": source.files.name, "TENSORD_DEVICE": device.name},
        )
        return model

    async def _load(self, model: Model, life: WorkerProcess) -> None:
        try:
            tried = model.tried
            if await self._send_load(model, life):
                return
            # The runtime was upgraded, or the hardware has come or gone, since the model was tried.
            await self._trials.forget(model.source, tried)
            again = await self._trials.decide(model.source, tried.device.name, tried.options)
            if model.holders == 1 or same_ports(again.report.signatures, tried.report.signatures):
                model.tried = again
                if await self._send_load(model, life):
                    return
            raise DeviceUnavailableError(
                f"{tried.device.name} has changed under {model.source}; compile it again"
            )
        except WorkerLostError:
            raise
        except Error as error:
            model.load_error = str(error)
            raise

    async def _send_load(self, model: Model, life: WorkerProcess) -> bool:
        """False if the worker finds that the report no longer holds."""
        if model.id not in life.loads:
            tried = model.tried
            command = worker_protocol.Load(
                model=model.id,
                recipe=model.source.recipe(tried.device, tried.options),
                version=tried.report.version,
                on_fallback=tried.report.on_fallback,
                num_workers=model.num_workers,
                batch_size=model.batch_size,
                pin_memory=model.config.pin_memory,
            )
            files = [model.source.files.file, *([tried.exported] if tried.exported else [])]
            life.loads[model.id] = life.child.tell(command, files)
        load = life.loads[model.id]
        if await _loaded(load):
            model.load_error = ""
            return True
        if life.loads.get(model.id) is load:  # The device may be back for the next caller.
            del life.loads[model.id]
        load.result()
        return False

    async def _unload(self, model: Model) -> None:
        life = model.worker.life
        if life and (load := life.loads.pop(model.id, None)) and await _loaded(load):
            await succeeded(life.child.tell(worker_protocol.Unload(model=model.id)))
        model.charge.refund()
        self._dismiss_if_idle(model.worker)

    def _dismiss_if_idle(self, worker: Worker) -> None:
        if all(model.worker is not worker for model in self.by_id.values()):
            self._workers.dismiss(worker)

    def _on_death(self, death: Death) -> None:
        if death.culprit in self.by_id:
            self._strike(self.by_id[death.culprit], death.description)
        spawn(self._rebuild(death.worker))

    def _strike(self, model: Model, description: str) -> None:
        key = (model.source.digest, model.config.device)
        strikes = self._strikes.setdefault(key, deque(maxlen=STRIKES))
        strikes.append(time.monotonic())
        if len(strikes) == STRIKES and strikes[-1] - strikes[0] < STRIKE_SECONDS:
            self._set_aside[key] = (
                f"{model.source} was set aside: it ended its worker on {model.config.device} {STRIKES} times, and "
                f"last time the worker {description}. Try another device, or reload the daemon to allow it again"
            )
            log.error("%s", self._set_aside[key], extra={"TENSORD_MODEL": model.source.files.name})

    async def _rebuild(self, worker: Worker) -> None:
        """Load the worker's models before their clients ask. One at a time, so that a crash names its cause."""
        for model in [model for model in self.by_id.values() if model.worker is worker]:
            if model.holders and not self.why_set_aside(model):
                self.hold(model)
                try:
                    await self._load(model, await worker.ready())
                except WorkerLostError:
                    return  # That death starts a rebuild of its own.
                except Error as error:
                    log.warning("cannot load %s again: %s", model.source, error)
                finally:
                    self.release(model)


async def _loaded(load: asyncio.Future[Answered]) -> bool:
    return await succeeded(load) and not isinstance(load.result().message, worker_protocol.Stale)


def _check_trust(source: Source, tried: Tried) -> None:
    """The trial refuses this too, but the cache and the loaded models go round the trial."""
    if tried.report.executes_code and not source.trusted:
        raise PermissionDeniedError(
            f"{source} can execute code, so only the daemon's configuration can load it"
        )
