"""Keeps one worker alive: starts its process, and after each death strikes the culprit and starts another."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from tensord_daemon import worker_protocol
from tensord_daemon.config import ServiceTable
from tensord_daemon.supervisor.blame import Blame, Cause, Strikes, Suspect
from tensord_daemon.supervisor.directory import SOCKET_MODE, RuntimeDirectory
from tensord_daemon.supervisor.processes.watchdog import Watchdog
from tensord_daemon.supervisor.processes.worker_process import WorkerProcess
from tensord_daemon.supervisor.tasks import spawn
from tensord_shm.errors import Error, WorkerLostError
from tensord_shm.protocol.status import WorkerStatus

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_HEALTHY_SECONDS = 10.0
"""After a process that lived this long, the pause is the first one again."""
_START_SECONDS = 60.0
_PROBATION_SECONDS = 60.0
_PROBATION_PATIENCE = 0.25
"""On probation, seconds for which one run may keep the others waiting."""


@dataclass
class WorkerContext:
    """What all workers share."""

    directory: RuntimeDirectory
    settings: ServiceTable
    strikes: Strikes
    on_death: Callable[["Worker"], object] = lambda worker: None


class Worker:
    """A piece of hardware, or an isolated model, through all the processes that serve it."""

    def __init__(self, name: str, context: WorkerContext, max_lanes: int, *, accelerator: bool) -> None:
        self.name = name
        self.max_lanes = max_lanes
        self.accelerator = accelerator
        self.process: WorkerProcess | None = None
        self.busy: dict[str, float] = {}
        """The share of the lanes that each device used lately."""
        self._context = context
        self._lanes = max_lanes
        self._serving = asyncio.Event()
        self._restarts = 0
        self._last_death = ""
        self._probation_ends = 0.0
        self._probation: asyncio.Task[None] | None = None
        self._one_at_a_time = False
        self._task = spawn(self._keep_alive())

    async def ready(self) -> WorkerProcess:
        try:
            while self.process is None or not self.process.is_alive():
                self._serving.clear()
                await asyncio.wait_for(self._serving.wait(), _START_SECONDS)
        except asyncio.TimeoutError:
            raise Error(f"the worker {self.name} does not come up; last time it {self._last_death}") from None
        return self.process

    def configure(self, lanes: int | None = None) -> None:
        """Send the present settings to the process."""
        self._lanes = lanes or self._lanes
        settings = self._context.settings
        if self.process:
            self.process.child.tell(
                worker_protocol.Configure(
                    lanes=self.lanes,
                    priority_floor=settings.priority_floor,
                    batch_delay_ms=settings.batch_delay_ms,
                    merge_runs=self._probation is None,
                )
            )

    @property
    def lanes(self) -> int:
        return 1 if self._one_at_a_time else self._lanes

    def status(self, queued: int) -> WorkerStatus:
        return WorkerStatus(
            name=self.name,
            pid=self.process.child.pid if self.process else None,
            lanes=self.lanes,
            queued=queued,
            restarts=self._restarts,
            last_death=self._last_death,
        )

    async def stop(self) -> None:
        self._probation_ends = 0.0
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _keep_alive(self) -> None:
        pause = 0.0
        while True:
            try:
                process = await WorkerProcess.start(
                    self._context.directory, self.max_lanes, accelerator=self.accelerator
                )
            except OSError as error:
                self._last_death = f"could not be started: {error}"
                log.error("the worker %s %s", self.name, self._last_death)
                await asyncio.sleep(_LONGEST_PAUSE)
                continue
            try:
                await self._serve(process)
            finally:
                self.process = None
                process.child.end()
                process.endpoint.unlink(missing_ok=True)
                await asyncio.wait([process.child.ended])
            finding = process.investigate()
            self._record_death(process, finding)
            if not _is_likely_to_recur(process, finding):
                pause = 0.0
            pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def _serve(self, process: WorkerProcess) -> None:
        """Returns when the process has died."""
        child = process.child
        command = worker_protocol.Serve(
            endpoint=str(process.endpoint), max_lanes=self.max_lanes, one_run_at_a_time=self.accelerator
        )
        try:
            await asyncio.wait_for(
                asyncio.shield(child.tell(command, [process.running_table.file])), _START_SECONDS
            )
            process.endpoint.chmod(SOCKET_MODE)
        except WorkerLostError:
            pass
        except (Error, OSError, asyncio.TimeoutError) as error:
            child.kill(Cause.OWN_FAULT, f"it could not begin to serve: {error!r}")
        else:
            self.process = process
            self.configure()
            self._serving.set()
        watchdog = Watchdog(process)
        while True:
            await asyncio.wait([child.ended], timeout=min(1.0, self._context.settings.run_timeout / 4))
            if child.ended.done():
                return
            await watchdog.check(self._context.settings)
            self.busy = {
                device: min(lanes / self.lanes, 1.0) for device, lanes in watchdog.busy_lanes.items()
            }

    def _record_death(self, process: WorkerProcess, finding: Blame) -> None:
        assert process.child.death is not None
        self._restarts += 1
        self._last_death = process.child.death.description
        if finding.cause is Cause.DEVICE_LOST:
            self._last_death += " as it lost its hardware; check that hardware's cable and power supply"
        self.busy = {}
        log.error("the worker %s %s", self.name, self._last_death, extra={"TENSORD_WORKER": self.name})
        if len(finding.suspects) == 1:
            self._strike(*finding.suspects)
        elif finding.suspects:
            self._probation_ends = time.monotonic() + _PROBATION_SECONDS
            self._probation = self._probation or spawn(self._keep_runs_apart())
        self._context.on_death(self)

    def _strike(self, suspect: Suspect) -> None:
        strikes = self._context.strikes
        strikes.add(suspect, self._last_death)
        doing = f"working for the process {suspect.sender}" if suspect.client else "being loaded"
        consequence = strikes.why_set_aside(*suspect) or "That counts as a strike"
        log.error(
            "%s was %s. %s", suspect.model.name, doing, consequence, extra={"TENSORD_WORKER": self.name}
        )

    async def _keep_runs_apart(self) -> None:
        """Probation, after a death with several suspects: runs go singly, so that the next death has only one.

        A run that takes long gives the other lanes back, or one that hangs would starve everybody.
        """
        while time.monotonic() < self._probation_ends:
            slow = self.process is not None and self.process.runs_older_than(_PROBATION_PATIENCE)
            if self._one_at_a_time == bool(slow):
                self._one_at_a_time = not slow
                self.configure()
            await asyncio.sleep(_PROBATION_PATIENCE / 4)
        self._probation, self._one_at_a_time = None, False
        self.configure()


def _is_likely_to_recur(process: WorkerProcess, finding: Blame) -> bool:
    """Whether the next process may well die by itself, so that starting it at once would only spin.

    A client's runs are no reason to wait: strikes stop those, and a pause would hold up everybody else.
    """
    if time.monotonic() - process.started > _HEALTHY_SECONDS:
        return False
    if finding.cause is Cause.OUTSIDE:
        return bool(process.suspects_of_commands())  # Its models may not fit in memory.
    return not any(suspect.client for suspect in finding.suspects)
