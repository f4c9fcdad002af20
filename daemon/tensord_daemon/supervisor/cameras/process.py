"""Keeps one camera process alive. It holds nothing that the supervisor cannot give its successor."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence

import msgspec

from tensord_daemon.cameras import commands
from tensord_daemon.cameras.plans import CameraPlan, first_status
from tensord_daemon.supervisor.blame import Cause
from tensord_daemon.supervisor.cameras.kept_frames import KeptFrames
from tensord_daemon.supervisor.models.cache import default_folder
from tensord_daemon.supervisor.processes.child import WORKER_OOM_SCORE, Answered, Child, ChildProgram
from tensord_daemon.supervisor.processes.worker import WorkerContext
from tensord_daemon.supervisor.tasks import spawn
from tensord_shm.memory import Descriptor
from tensord_shm.protocol.status import Camera

log = logging.getLogger(__name__)

PATIENCE = 2.0
"""Seconds for which a client's request waits for a process that is starting or stuck."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_HEALTHY_SECONDS = 10.0
"""After a process that lived this long, the pause is the first one again."""
_START_SECONDS = 60.0
_PROGRAM = ChildProgram("tensord_daemon.cameras.process", commands.ANSWERS)


class CameraProcess:
    def __init__(
        self, context: WorkerContext, kept: KeptFrames, on_crash: Callable[["CameraProcess"], None]
    ) -> None:
        self.plans: dict[str, CameraPlan] = {}
        self.child: Child | None = None
        self._context = context
        self._kept = kept
        self._on_crash = on_crash
        self._started = asyncio.Event()
        self._restarts = 0
        self._last_death = ""
        self._reported: dict[str, Camera] = {}
        self._task = spawn(self._keep_alive())

    def run(self, plans: dict[str, CameraPlan]) -> None:
        self._reported = {
            name: old for name, old in self._reported.items() if plans.get(name) == self.plans[name]
        }
        self.plans = plans
        folders = map(os.fsencode, (self._context.directory.path, default_folder("state")))
        self.tell(commands.SetCameras(plans, *folders))

    def tell(
        self, command: commands.Command, descriptors: Sequence[Descriptor] = ()
    ) -> asyncio.Future[Answered] | None:
        """Between two processes, nobody hears it."""
        return self.child.tell(command, descriptors) if self.child else None

    async def started(self) -> None:
        await self._started.wait()

    async def report(self) -> dict[str, Camera]:
        """Of a process that does not answer soon, what it said last."""
        if answer := self._ask_for_report():
            await asyncio.wait([answer], timeout=PATIENCE / 2)
        return {name: self._status_of(name, plan) for name, plan in self.plans.items()}

    def stop(self) -> asyncio.Task[None]:
        self._task.cancel()
        return self._task

    def _status_of(self, name: str, plan: CameraPlan) -> Camera:
        death = self._last_death and f"camera {name}: its process {self._last_death}"
        status = self._reported.get(name) or msgspec.structs.replace(first_status(name, plan), error=death)
        return msgspec.structs.replace(
            status,
            last_error=status.last_error or death,
            pid=self.child.pid if self.child else None,
            restarts=self._restarts,
        )

    def _ask_for_report(self) -> asyncio.Future[Answered] | None:
        plans = self.plans

        def remember(answer: asyncio.Future[Answered]) -> None:
            if not answer.exception() and self.plans is plans:
                message = answer.result().message
                assert isinstance(message, commands.Reported)
                self._reported = message.cameras

        if answer := self.tell(commands.Report()):
            answer.add_done_callback(remember)
        return answer

    async def _keep_alive(self) -> None:
        pause = 0.0
        while True:
            began = time.monotonic()
            try:
                child = await Child.start(WORKER_OOM_SCORE, program=_PROGRAM)
            except OSError as error:
                self._last_death = f"could not be started: {error}"
            else:
                await self._serve(child)
            log.error("the process of the cameras %s %s", ", ".join(self.plans), self._last_death)
            if time.monotonic() - began > _HEALTHY_SECONDS:
                pause = 0.0
            pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def _serve(self, child: Child) -> None:
        """Returns when the process has died."""
        self.child, child.on_notice = child, self._take_notice
        self.run(self.plans)
        self._started.set()
        try:
            await self._watch(child)
        finally:
            self._started.clear()
            self.child, self._reported = None, {}
            child.end()
            await asyncio.wait([child.ended])
        assert child.death is not None
        self._restarts += 1
        self._last_death = child.death.description
        if child.death.cause is not Cause.OUTSIDE:
            self._on_crash(self)

    def _take_notice(self, notice: Answered) -> None:
        assert isinstance(notice.message, commands.FrameKept)
        for file in notice.descriptors:
            self._kept.count(file, is_fed=notice.message.is_fed)

    async def _watch(self, child: Child) -> None:
        timeout = _START_SECONDS
        while not child.ended.done() and (answer := self._ask_for_report()):
            await asyncio.wait([answer], timeout=timeout)
            if not answer.done():
                child.kill(Cause.OVERRUN, "it stopped answering")
            timeout = self._context.settings.run_timeout
            await asyncio.wait([child.ended], timeout=timeout / 4)
