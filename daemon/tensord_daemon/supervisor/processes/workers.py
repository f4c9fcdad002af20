"""Keeps workers alive: starts them, kills those that hang, finds out who is to blame, and rebuilds them."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tensord_daemon import worker_protocol
from tensord_daemon.config import Service
from tensord_daemon.running_table import RunningTable
from tensord_daemon.supervisor.directory import SOCKET_MODE, RuntimeDirectory
from tensord_daemon.supervisor.processes.child import WORKER_OOM_SCORE, Answered, Child
from tensord_daemon.supervisor.tasks import spawn
from tensord_shm.errors import Error, WorkerLostError
from tensord_shm.memory import Descriptor
from tensord_shm.protocol.status import WorkerStatus

log = logging.getLogger(__name__)

CPU = "cpu"
_ACCELERATOR_LANES = 2
"""One preprocesses while the other has the device."""
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 5.0
_HEALTHY_SECONDS = 10.0
"""A life this long ends the back-off."""
_PROBATION_SECONDS = 60.0
_START_SECONDS = 60.0
_BLAMELESS_EXITS = (worker_protocol.DEVICE_LOST_EXIT_CODE, worker_protocol.BUG_EXIT_CODE)
_SLOW_COMMANDS = (
    worker_protocol.Load,
    worker_protocol.Attach,
    worker_protocol.Move,
    worker_protocol.TrialCommand,
)
"""These call into a runtime, and come under the load timeout."""


@dataclass(eq=False)
class WorkerProcess:
    """One process of a worker, and what it has been told."""

    child: Child
    endpoint: Path
    lifeline: Descriptor
    """A pipe whose writing end only that process holds. Clients see it hang up when the process is gone."""
    running_table: RunningTable
    born: float = field(default_factory=time.monotonic)
    loads: dict[int, asyncio.Future[Answered]] = field(default_factory=dict)
    """By model."""
    culprit: int | None = None
    """The model whose load timed out."""


@dataclass(frozen=True)
class Death:
    worker: "Worker"
    description: str
    culprit: int | None
    """The model that caused it, if one is known to have."""


class Worker:
    """A piece of hardware, or an isolated model, through all the lives of its process."""

    def __init__(self, name: str, owner: "Workers", max_lanes: int, *, accelerator: bool) -> None:
        self.name = name
        self.max_lanes = max_lanes
        self.accelerator = accelerator
        self.life: WorkerProcess | None = None
        self.busy: dict[str, float] = {}
        """The share of the lanes that each device used between the last two pings."""
        self._owner = owner
        self._lanes = max_lanes
        self._serving = asyncio.Event()
        self._restarts = 0
        self._last_death = ""
        self._probation = 0.0
        self._task = spawn(self._keep_alive())

    async def ready(self) -> WorkerProcess:
        try:
            while self.life is None or self.life.child.death:
                self._serving.clear()
                await asyncio.wait_for(self._serving.wait(), _START_SECONDS)
        except asyncio.TimeoutError:
            raise Error(f"the worker {self.name} does not come up; last time it {self._last_death}") from None
        return self.life

    def tune(self, lanes: int | None = None) -> None:
        self._lanes = lanes or self._lanes
        settings = self._owner.settings
        if self.life:
            self.life.child.tell(
                worker_protocol.Configure(
                    lanes=self.lanes,
                    priority_floor=settings.priority_floor,
                    batch_delay_ms=settings.batch_delay_ms,
                )
            )

    @property
    def lanes(self) -> int:
        return 1 if self._probation else self._lanes

    def status(self, queued: int) -> WorkerStatus:
        pid = self.life.child.pid if self.life else None
        return WorkerStatus(
            name=self.name,
            pid=pid,
            lanes=self.lanes,
            queued=queued,
            restarts=self._restarts,
            last_death=self._last_death,
        )

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _keep_alive(self) -> None:
        backoff = 0.0
        while True:
            try:
                life = await self._start()
            except (OSError, Error) as error:
                self._last_death = f"could not be started: {error}"
                log.error("the worker %s %s", self.name, self._last_death)
                await asyncio.sleep(_LONGEST_BACKOFF)
                continue
            try:
                at_fault = await self._serve(life)
            finally:
                self.life = None
                life.child.kill("it was no longer needed")
                life.endpoint.unlink(missing_ok=True)
                await asyncio.wait([life.child.ended])
            self._mourn(life, at_fault=at_fault)
            if not at_fault or time.monotonic() - life.born > _HEALTHY_SECONDS:
                backoff = 0.0
            backoff = min(max(2 * backoff, _FIRST_BACKOFF), _LONGEST_BACKOFF)
            await asyncio.sleep(backoff)

    async def _start(self) -> WorkerProcess:
        directory = self._owner.directory
        running_table = RunningTable.create(self.max_lanes + 1)
        lifeline, held = map(Descriptor, os.pipe())
        child = await Child.start(WORKER_OOM_SCORE, [held, directory.workers_lock])
        return WorkerProcess(child, directory.new_endpoint(), lifeline, running_table)

    async def _serve(self, life: WorkerProcess) -> bool:
        """Returns when the process has died: whether by its own fault, and not by somebody's kill."""
        child = life.child
        oom_kills = _oom_kills()
        command = worker_protocol.Serve(
            endpoint=str(life.endpoint), max_lanes=self.max_lanes, one_run_at_a_time=self.accelerator
        )
        try:
            await asyncio.wait_for(child.ask(command, [life.running_table.file]), _START_SECONDS)
            life.endpoint.chmod(SOCKET_MODE)
        except WorkerLostError:
            pass
        except (Error, OSError, asyncio.TimeoutError) as error:
            child.kill(f"it could not begin to serve: {error!r}")
        else:
            self.life = life
            self.tune()
            self._serving.set()
        pulse = _Pulse(child)
        while True:
            await asyncio.wait([child.ended], timeout=min(1.0, self._owner.settings.run_timeout / 4))
            if child.ended.done():
                killed = child.ended.result() in (-signal.SIGKILL, -signal.SIGTERM)
                return not killed or child.was_put_down or _oom_kills() > oom_kills
            oom_kills = _oom_kills()
            self.busy = {device: min(lanes / self.lanes, 1.0) for device, lanes in pulse.take().items()}
            self._watch(life)

    def _watch(self, life: WorkerProcess) -> None:
        settings = self._owner.settings
        now = time.monotonic()
        for running in life.running_table.runs():
            if now - running.since / 1e9 > settings.run_timeout:
                # A hang with the GIL held makes innocent runs late as well, so all that are running are suspects.
                life.child.kill(f"a run took longer than run_timeout ({settings.run_timeout:g} s)")
        pending = life.child.pending.values()
        slow = [item for item in pending if isinstance(item.command, _SLOW_COMMANDS)]
        for item in slow:
            if now - item.since > settings.load_timeout:
                life.culprit = getattr(item.command, "model", None)
                life.child.kill(
                    f"a model took longer than load_timeout ({settings.load_timeout:g} s) to load"
                )
        # A runtime may hold the GIL while it loads, and silence means nothing then.
        pings = (item.since for item in pending if isinstance(item.command, worker_protocol.Ping))
        if not slow and now - min(pings, default=now) > 2 * settings.run_timeout:
            life.child.kill("it stopped answering")
        if self._probation and now > self._probation:
            self._probation = 0.0
            self.tune()

    def _mourn(self, life: WorkerProcess, *, at_fault: bool) -> None:
        self._restarts += 1
        self._last_death = life.child.death
        self.busy = {}
        log.error("the worker %s %s", self.name, life.child.death, extra={"TENSORD_WORKER": self.name})
        suspects: set[int | None] = set()
        if life.culprit is not None:
            suspects = {life.culprit}
        elif at_fault and life.child.ended.result() not in _BLAMELESS_EXITS:
            suspects = {running.model for running in life.running_table.runs()}
            # Probation cannot keep runs apart from the loads of a rebuild, and those have passed their trial.
            if not (suspects and self._probation):
                pending = (item.command for item in life.child.pending.values())
                suspects.update(
                    getattr(command, "model", None)
                    for command in pending
                    if isinstance(command, _SLOW_COMMANDS)
                )
        if len(suspects) > 1:
            # With one run at a time, the next crash will name its cause, and nobody is blamed for a neighbour.
            self._probation = time.monotonic() + _PROBATION_SECONDS
        self._owner.on_death(Death(self, life.child.death, suspects.pop() if len(suspects) == 1 else None))


class _Pulse:
    """Pings a worker, and turns its answers into the number of lanes that each device kept busy."""

    def __init__(self, child: Child) -> None:
        self._child = child
        self._ping: asyncio.Future[Answered] | None = None
        self._sent = time.monotonic()
        self._last: tuple[float, dict[str, float]] = (self._sent, {})
        self._lanes: dict[str, float] = {}

    def take(self) -> dict[str, float]:
        if self._ping is not None:
            if not self._ping.done() or self._ping.exception():
                return self._lanes
            pong = self._ping.result().message
            assert isinstance(pong, worker_protocol.Pong)
            (then, before), self._last = self._last, (self._sent, pong.busy_seconds)
            self._lanes = {
                device: max(seconds - before.get(device, 0), 0) / (self._sent - then)
                for device, seconds in pong.busy_seconds.items()
            }
        self._sent = time.monotonic()
        self._ping = self._child.tell(worker_protocol.Ping())
        return self._lanes


def _oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory. It tells their parents only SIGKILL."""
    try:
        return int(Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].split()[0])
    except (OSError, IndexError):
        return 0


class Workers:
    """All workers, and the one thread budget that those on the CPU share."""

    def __init__(self, directory: RuntimeDirectory, settings: Service, threads: int) -> None:
        self.directory = directory
        self.settings = settings
        self.threads = threads
        self.on_death: Callable[[Death], None] = lambda death: None
        self._shared: dict[str, Worker] = {}
        self._isolated: list[Worker] = []

    def __iter__(self) -> Iterator[Worker]:
        return iter([*self._shared.values(), *self._isolated])

    def of(self, hardware: str) -> Worker:
        if hardware not in self._shared:
            lanes = self.threads if hardware == CPU else _ACCELERATOR_LANES
            self._shared[hardware] = Worker(hardware, self, lanes, accelerator=hardware != CPU)
        return self._shared[hardware]

    def isolated(self, model: str, hardware: str, lanes: int) -> Worker:
        """The worker of a served model. Its versions share it, so that executors can move between them."""
        name = f"{hardware}:{model}"
        lanes = min(lanes, self.threads) if hardware == CPU else _ACCELERATOR_LANES
        for worker in self._isolated:
            if (worker.name, worker.max_lanes) == (name, lanes):
                return worker
        self._isolated.append(Worker(name, self, lanes, accelerator=hardware != CPU))
        self.retune()
        return self._isolated[-1]

    def dismiss(self, worker: Worker) -> None:
        """Its last model has gone."""
        if worker in self._isolated:
            self._isolated.remove(worker)
            self.retune()
            spawn(worker.stop())

    def retune(self) -> None:
        taken = sum(worker.max_lanes for worker in self._isolated if not worker.accelerator)
        for worker in self:
            worker.tune(max(self.threads - taken, 1) if worker.name == CPU else None)

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self))
