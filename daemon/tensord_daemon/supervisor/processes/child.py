"""A process that the supervisor starts and gives commands: a worker, a throwaway or a camera process."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from tensord_daemon import worker_protocol
from tensord_daemon.link import Link
from tensord_daemon.supervisor.blame import Cause, Suspect
from tensord_daemon.supervisor.processes import procfs
from tensord_daemon.supervisor.tasks import spawn
from tensord_shm.errors import WorkerLostError
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import framing
from tensord_shm.protocol.control import Failure
from tensord_shm.protocol.framing import Message

# When memory runs out, the kernel takes a throwaway first, then a worker, and the supervisor last.
THROWAWAY_OOM_SCORE = 1000
WORKER_OOM_SCORE = 800

# Idle pools in numpy's BLAS and in OpenMP would start a thread per core, and spin.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE", "MALLOC_ARENA_MAX": "2"}

_CRASH_SIGNALS = {
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGSYS,
    signal.SIGTRAP,
}
_EXIT_CAUSES = {
    worker_protocol.DEVICE_LOST_EXIT_CODE: Cause.DEVICE_LOST,
    worker_protocol.BUG_EXIT_CODE: Cause.OWN_FAULT,
}


class ChildProgram(NamedTuple):
    module: str
    answers: "msgspec.json.Decoder[Any]"


_WORKER = ChildProgram("tensord_daemon.worker", worker_protocol.ANSWERS)


class Death(NamedTuple):
    cause: Cause
    description: str
    """Ends the sentence "the worker ..."."""
    signal: int = 0

    @classmethod
    def of_status(cls, status: int) -> "Death":
        if status >= 0:  # Some runtimes call exit() where others would abort.
            return cls(_EXIT_CAUSES.get(status, Cause.CRASH), f"exited with status {status}")
        words = f"died of signal {-status} ({signal.strsignal(-status)})"
        if -status in _CRASH_SIGNALS:
            return cls(Cause.CRASH, words, -status)
        return cls(Cause.OUTSIDE, f"{words}, sent from outside or by the kernel for lack of memory", -status)


class Answered(NamedTuple):
    message: Message
    descriptors: list[Descriptor]


class Pending(NamedTuple):
    command: Message
    since: float
    answer: asyncio.Future[Answered]
    suspect: Suspect | None
    """Who is to blame if this command crashes or hangs the process."""


class Child:
    def __init__(
        self, process: asyncio.subprocess.Process, sock: socket.socket, program: ChildProgram
    ) -> None:
        self.pid = process.pid
        self.pending: dict[int, Pending] = {}
        """Commands without an answer. After the death, those that never got one."""
        self.death: Death | None = None
        self.on_notice: Callable[[Answered], object] = lambda _: None
        """Gets what the process says unasked, with the id 0."""
        self._process = process
        self._program = program
        self._ids = itertools.count()
        self._link = Link(sock, framing.MAX_REPLY_BYTES, self.end)
        self._killed: Death | None = None
        """Why the supervisor is killing it."""
        self.ended = spawn(self._watch())
        """Done once the process is gone."""

    @classmethod
    async def start(
        cls, oom_score: int, inherited: Sequence[Descriptor] = (), program: ChildProgram = _WORKER
    ) -> "Child":
        ours, theirs = socket.socketpair()
        fds = [descriptor.fileno() for descriptor in inherited]
        level = logging.getLevelName(logging.getLogger().level)
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", program.module, str(os.getpid()), str(oom_score), level),
                *map(str, fds),
                stdin=theirs.fileno(),
                stdout=sys.stderr,
                pass_fds=fds,
                cwd="/",
                env=_ENVIRONMENT | os.environ,
                start_new_session=True,  # Ctrl-C is for the supervisor.
            )
        return cls(process, ours, program)

    def tell(
        self, command: Message, descriptors: Sequence[Descriptor] = (), suspect: Suspect | None = None
    ) -> asyncio.Future[Answered]:
        """Send a command now. The future raises the answer's error, or WorkerLostError."""
        answer: asyncio.Future[Answered] = asyncio.get_running_loop().create_future()
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())  # Nobody has to listen.
        if self.death:
            answer.set_exception(WorkerLostError(f"the worker {self.death.description}"))
        else:
            command_id = next(self._ids) % (2**32 - 1) + 1
            self.pending[command_id] = Pending(command, time.monotonic(), answer, suspect)
            self._link.send(command_id, command, descriptors)
        return answer

    def kill(self, cause: Cause, why: str) -> None:
        if procfs.is_stopped(self.pid):  # Then it is late through no fault of what it was running.
            cause, why = Cause.OUTSIDE, "something had stopped it"
        self._killed = self._killed or Death(cause, f"was killed because {why}")
        self.end()

    def end(self) -> None:
        """For a process that is no longer needed, or no longer listens."""
        if self._process.returncode is None:
            # Not Process.kill, which can reap the process behind asyncio's back and lose its status.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    async def _watch(self) -> None:
        reading = spawn(self._read())
        try:
            status = await self._process.wait()
        finally:
            self._link.close()
        await reading
        self.death = self._killed or Death.of_status(status)
        for pending in self.pending.values():
            pending.answer.set_exception(WorkerLostError(f"the worker {self.death.description}"))

    async def _read(self) -> None:
        while envelope := await self._link.receive():
            if not envelope.id:
                self.on_notice(Answered(envelope.open(self._program.answers), envelope.descriptors))
                del envelope  # Its descriptors would otherwise stay open until the next message.
                continue
            answer = self.pending.pop(envelope.id).answer
            try:
                message = envelope.open(self._program.answers)
                if isinstance(message, Failure):
                    raise message.error()
                answer.set_result(Answered(message, envelope.descriptors))
            except Exception as error:
                answer.set_exception(error.with_traceback(None))
