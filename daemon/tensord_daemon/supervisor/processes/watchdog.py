"""Kills a worker's process when it hangs, and notes whose work was hanging."""

import asyncio
import time

from tensord_daemon import worker_protocol
from tensord_daemon.config import ServiceTable
from tensord_daemon.supervisor.blame import Cause, Suspect
from tensord_daemon.supervisor.processes import procfs
from tensord_daemon.supervisor.processes.child import Answered, Pending
from tensord_daemon.supervisor.processes.worker_process import WorkerProcess

_OBSERVATION_SECONDS = 0.25
_FEWEST_SLEEPS_OF_A_WAITER = 3
"""A thread that waits for the GIL wakes every 5 ms to ask for it, so some fifty times in one observation."""


class Watchdog:
    def __init__(self, process: WorkerProcess) -> None:
        self.busy_lanes: dict[str, float] = {}
        """How many lanes each device kept busy between the last two pings."""
        self._process = process
        self._child = process.child
        self._ping: asyncio.Future[Answered] | None = None
        self._ping_sent = time.monotonic()
        self._last_pong: tuple[float, dict[str, float]] = (self._ping_sent, {})

    async def check(self, settings: ServiceTable) -> None:
        """Call this several times within `run_timeout`."""
        self._ping_again()
        # An accelerator does one thing at a time, so whatever else is late waits for this.
        if compiling := [run for run in self._process.running_table.runs() if run.may_compile]:
            if self._process.runs_older_than(settings.load_timeout):
                why = f"the first run of a shape took longer than load_timeout ({settings.load_timeout:g} s)"
                self._kill(why, self._process.suspects_of(compiling[0]))
            return
        if self._process.runs_older_than(settings.run_timeout):
            await self._find_hung_run(settings.run_timeout)
        now = time.monotonic()
        if oldest := self._oldest_call_into_a_runtime():
            # A runtime may hold the GIL while it loads a model, so an unanswered ping means nothing now.
            if now - oldest.since > settings.load_timeout:
                why = f"a model took longer than load_timeout ({settings.load_timeout:g} s) to load"
                self._kill(why, {oldest.suspect} if oldest.suspect else set())
        elif self._ping and not self._ping.done() and now - self._ping_sent > 2 * settings.run_timeout:
            self._kill("it stopped answering", set())

    async def _find_hung_run(self, timeout: float) -> None:
        """A run that hangs with the GIL held makes innocent runs late too, so look before blaming."""
        table, pid = self._process.running_table, self._child.pid
        slept = {run.thread: procfs.times_slept(pid, run.thread) for run in table.runs()}
        ping = self._child.tell(worker_protocol.Ping())
        await asyncio.sleep(_OBSERVATION_SECONDS)
        if not (overdue := self._process.runs_older_than(timeout)):
            return
        if ping.done():  # The GIL is free.
            hung = [min(overdue, key=lambda run: run.since)]
        else:
            hung = [
                run
                for run in table.runs()
                if procfs.times_slept(pid, run.thread) - slept.get(run.thread, 0) < _FEWEST_SLEEPS_OF_A_WAITER
            ]
            if not hung and self._oldest_call_into_a_runtime():
                return  # All runs wait for a load that holds the GIL, and load_timeout applies to that.
        suspects = {suspect for run in hung or table.runs() for suspect in self._process.suspects_of(run)}
        self._kill(f"a run took longer than run_timeout ({timeout:g} s)", suspects)

    def _oldest_call_into_a_runtime(self) -> Pending | None:
        pending = self._child.pending.values()
        return next(
            (
                item
                for item in pending
                if item.suspect or isinstance(item.command, worker_protocol.TrialCommand)
            ),
            None,
        )

    def _kill(self, why: str, suspects: set[Suspect]) -> None:
        self._process.overdue = self._process.overdue or suspects
        self._child.kill(Cause.OVERRUN, why)

    def _ping_again(self) -> None:
        if self._ping is not None:
            if not self._ping.done() or self._ping.exception():
                return
            pong = self._ping.result().message
            assert isinstance(pong, worker_protocol.Pong)
            (then, before), self._last_pong = self._last_pong, (self._ping_sent, pong.busy_seconds)
            self.busy_lanes = {
                device: max(seconds - before.get(device, 0), 0) / (self._ping_sent - then)
                for device, seconds in pong.busy_seconds.items()
            }
        self._ping_sent = time.monotonic()
        self._ping = self._child.tell(worker_protocol.Ping())
