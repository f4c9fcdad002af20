"""One process of a worker, and the record of what it has been told."""

import asyncio
import os
import select
import time
from dataclasses import dataclass, field
from pathlib import Path

from tensord_daemon.running_table import RunningEntry, RunningTable, executor_number
from tensord_daemon.supervisor.blame import Blame, Client, DeathEvidence, ModelIdentity, Suspect, judge
from tensord_daemon.supervisor.directory import RuntimeDirectory
from tensord_daemon.supervisor.processes.child import WORKER_OOM_SCORE, Answered, Child
from tensord_shm.memory import Descriptor


@dataclass(eq=False)
class WorkerProcess:
    child: Child
    endpoint: Path
    lifeline: Descriptor
    """A pipe whose writing end only that process holds. Clients see it hang up when the process is gone."""
    running_table: RunningTable
    accelerator: bool
    started: float = field(default_factory=time.monotonic)
    loads: dict[int, asyncio.Future[Answered]] = field(default_factory=dict)
    """The answers to Load, by model."""

    # A run can outlast its client and its model's last holder, so these entries go only when the worker has
    # answered Unload or Detach.
    models: dict[int, ModelIdentity] = field(default_factory=dict)
    senders: dict[bytes, tuple[Client, str]] = field(default_factory=dict)
    """The client and its caller, by the token of each executor."""

    overdue: set[Suspect] = field(default_factory=set)
    """Those for whom the watchdog killed it."""

    @classmethod
    async def start(
        cls, directory: RuntimeDirectory, max_lanes: int, *, accelerator: bool
    ) -> "WorkerProcess":
        # A thread for each lane, on the CPU as many for high runs that overtake, and one that reads meanwhile.
        running_table = RunningTable.create(max_lanes * (1 if accelerator else 2) + 1)
        lifeline, held = map(Descriptor, os.pipe())
        child = await Child.start(WORKER_OOM_SCORE, [held, directory.workers_lock])
        return cls(child, directory.new_endpoint(), lifeline, running_table, accelerator)

    def is_alive(self) -> bool:
        """Asks the lifeline, as clients do, for they may come back before the supervisor has the exit status.

        A command that was sent for them to the dead process would look as if it had been in progress at the death.
        """
        poll = select.poll()
        poll.register(self.lifeline)
        return not (self.child.death or poll.poll(0))

    def runs_older_than(self, seconds: float) -> list[RunningEntry]:
        began_by = time.monotonic_ns() - seconds * 1e9
        return [run for run in self.running_table.runs() if run.since < began_by]

    def suspects_of(self, run: RunningEntry) -> set[Suspect]:
        """A merged run names no executor, and then it can be anybody's."""
        named = [sender for token, sender in self.senders.items() if executor_number(token) == run.executor]
        model = self.models.get(run.model)
        return {Suspect(model, *sender) for sender in named or self.senders.values()} if model else set()

    def suspects_of_commands(self) -> set[Suspect]:
        return {pending.suspect for pending in self.child.pending.values() if pending.suspect}

    def investigate(self) -> Blame:
        """Call once the process is dead."""
        assert self.child.death is not None
        table = self.running_table
        evidence = DeathEvidence(
            cause=self.child.death.cause,
            signal=self.child.death.signal,
            on_accelerator=self.accelerator,
            runs={run.lane: self.suspects_of(run) for run in table.runs()},
            commands=self.suspects_of_commands(),
            crashed_lanes=table.crashed_lanes(),
            a_command_crashed=table.a_command_crashed(),
            overdue=self.overdue,
        )
        return judge(evidence)
