"""Where a device or an unknown model is tried: a throwaway process, or the worker of a device that admits only one."""

import asyncio
import math
import time
from collections.abc import Sequence

from tensord_daemon import worker_protocol
from tensord_daemon.supervisor.blame import Cause, Client, ModelIdentity, Suspect
from tensord_daemon.supervisor.processes import procfs
from tensord_daemon.supervisor.processes.child import THROWAWAY_OOM_SCORE, Answered, Child
from tensord_daemon.supervisor.processes.workers import Workers
from tensord_shm.errors import BudgetExceededError, Error, ModelSetAsideError, WorkerLostError
from tensord_shm.memory import Descriptor
from tensord_shm.text import size

_SCRATCH_BYTES = 128 << 20
"""What any trial may take, for the modules that a runtime imports late and for its own tables."""
_COPIES_OF_A_FILE = 4
"""A runtime may hold a model as bytes, parsed, optimised and exported, all at once."""
_CHECK_SECONDS = 0.01
"""Between two looks at a throwaway's memory. An rlimit would need none, but runtimes reserve far more than they
use, and report a refused allocation as a fault of the model."""
_SLOW_SECONDS = 5.0
_SLOW_NICENESS = 5
"""A model's trial that has become slow gets a third of the CPU time of a worker or of a quick trial."""


class CrashError(Error):
    """What was being tried crashed or hung its process."""


class TrialProcess:
    """Serves one request. The throwaway starts when it is first needed, and again after a death.

    A death that says nothing about what was being tried, such as a kill from outside, is a WorkerLostError.
    """

    def __init__(self, workers: Workers, client: Client | None = None, model_memory: int = 0) -> None:
        """`model_memory` is the most that a model could be granted if it passed."""
        self._workers = workers
        self._client = client
        self._model_memory = model_memory
        self._child: Child | None = None

    async def ask(self, command: worker_protocol.TrialCommand, files: Sequence[Descriptor] = ()) -> Answered:
        """A command that brings files is about a model, and runs under a memory cap."""
        child = self._child = self._child or await Child.start(THROWAWAY_OOM_SCORE)
        answer = child.tell(command, files)
        await self._supervise(child, answer, sum(file.size() for file in files) if files else None)
        try:
            return answer.result()
        except WorkerLostError:
            self.close()
        assert child.death is not None
        story = f"the process that tried it {child.death.description}"
        if child.death.cause is Cause.OUTSIDE:
            raise WorkerLostError(f"{story}. Try again")
        if child.death.cause is Cause.OVER_BUDGET:
            raise BudgetExceededError(
                f"the model does not fit the budget for model_memory, of which {size(self._model_memory)} is free: "
                f"{story}. Close other models, or raise model_memory in the configuration's limits"
            )
        raise CrashError(story)

    async def ask_worker(
        self,
        hardware: str,
        command: worker_protocol.TrialCommand,
        files: Sequence[Descriptor] = (),
        model: ModelIdentity | None = None,
    ) -> Answered:
        """Others suffer from a crash here, so it earns a strike as a run's would."""
        process = await self._workers.of(hardware).ready()
        if model and (reason := self._workers.context.strikes.why_set_aside(model, self._client)):
            raise ModelSetAsideError(reason)
        suspect = Suspect(model, self._client) if model else None
        try:
            return await asyncio.shield(process.child.tell(command, files, suspect))
        except WorkerLostError as error:
            finding = process.investigate()
            if finding.cause is Cause.OUTSIDE or finding.suspects != ({suspect} if suspect else set()):
                raise
            raise CrashError(str(error)) from None

    async def _supervise(
        self, child: Child, answer: asyncio.Future[Answered], file_bytes: int | None
    ) -> None:
        """Returns when the answer has come or the child is dead. `file_bytes` is None if no model is being tried."""
        timeout = self._workers.context.settings.load_timeout
        started = time.monotonic()
        allowed = self._model_memory + _SCRATCH_BYTES + _COPIES_OF_A_FILE * (file_bytes or 0)
        cap = math.inf if file_bytes is None else procfs.memory_bytes(child.pid) + allowed
        slow_after = math.inf if file_bytes is None else _SLOW_SECONDS
        while not answer.done():
            await asyncio.wait([answer], timeout=_CHECK_SECONDS)
            elapsed = time.monotonic() - started
            if procfs.memory_bytes(child.pid) > cap:
                child.kill(Cause.OVER_BUDGET, f"it took over {size(allowed)}")
            elif elapsed > timeout:
                child.kill(Cause.OVERRUN, f"it took longer than load_timeout ({timeout:g} s)")
            elif elapsed > slow_after:
                procfs.set_niceness(child.pid, _SLOW_NICENESS)
                slow_after = math.inf

    def close(self) -> None:
        if self._child:
            self._child.end()
            self._child = None
