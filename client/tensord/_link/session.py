"""A client's standing with the daemon, which outlasts any one connection."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from queue import Empty
from time import monotonic_ns
from typing import Protocol, TypeVar

from tensord._calls import GLANCE_SECONDS, NEVER, Call, Mutex
from tensord._link.connection import ControlConnection, LostError
from tensord._link.control_thread import ControlJob, ControlThread
from tensord_shm.errors import DaemonUnavailableError, DeadlineExceededError, Error, InvalidStateError
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import control
from tensord_shm.protocol.framing import Message

_FORKED = "this runtime belongs to the parent process; call tensord.connect() again after fork"

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Message)


class Restorable(Protocol):
    def restore(self, connection: ControlConnection) -> None:
        """Register with this connection, unless that is done."""


class Closable(Protocol):
    def close(self) -> None: ...


class DaemonSession:
    """Raises LostError at once if no daemon listens. `patience` is in seconds.

    `name` is what the status calls this client, by default the program's name.
    """

    def __init__(self, runtime_dir: Path, patience: float, name: str | None = None) -> None:
        self.runtime_dir = runtime_dir
        self.why_closed = ""
        self.private_daemon: Closable | None = None
        """Lives as long as anything uses the session."""
        self.memories: weakref.WeakValueDictionary[int, Restorable] = weakref.WeakValueDictionary()
        """By handle. Only jobs add to it."""
        self.claiming = Mutex()
        """Held while a run checks that no other is using its memory."""
        self._patience = int(patience * 1e9)
        self._dependents: weakref.WeakValueDictionary[int, Closable] = weakref.WeakValueDictionary()
        self.control = ControlThread(runtime_dir / control.SOCKET_NAME, self, name)
        _sessions.add(self)
        try:
            self._try_once(lambda _: None, Call())
        except BaseException:
            self.close()
            raise

    @property
    def forked(self) -> bool:
        return self.why_closed is _FORKED

    def adopt(self, dependent: Closable) -> None:
        """Close it with the session."""
        self._dependents[id(dependent)] = dependent

    def call(self, work: Callable[[ControlConnection], _T], call: Call | None = None) -> _T:
        """Have the control thread do the work on a live connection, and again if the daemon restarts meanwhile.

        The work may go on after this has raised, so it must change nothing that the caller's thread changes.
        """
        self.check_open()
        call = call or Call()
        first_loss = NEVER
        while True:
            try:
                return self._try_once(work, call)
            except LostError as error:
                absence = str(error)
            if first_loss == NEVER:
                first_loss = monotonic_ns()  # The daemon may have been back for long, so try again at once.
                continue
            time.sleep(GLANCE_SECONDS)
            self._check_wanted(call)
            # A daemon that dies of each try is never silent for long, so the first loss sets a limit too.
            if monotonic_ns() >= min(self._time_to_give_up(call), first_loss + self._patience):
                raise _not_back(absence)

    def request(
        self, request: Message, expected: type[_M], *descriptors: Descriptor
    ) -> tuple[_M, list[Descriptor]]:
        return self.call(lambda connection: connection.call(request, expected, descriptors))

    def check_open(self) -> None:
        if self.why_closed:
            raise InvalidStateError(self.why_closed)

    def close(self) -> None:
        """Each step is safe to repeat, so a second call finishes what an interrupt cut short."""
        if self.forked:
            return
        self.why_closed = "the runtime is closed"
        for reference in reversed(self._dependents.valuerefs()):
            if dependent := reference():
                dependent.close()
        self.control.stop()
        if self.private_daemon:
            self.private_daemon.close()

    def _try_once(self, work: Callable[[ControlConnection], _T], call: Call) -> _T:
        job = ControlJob(work)
        try:
            self.control.submit(job)
            outcome = self._await(job, call)
        finally:
            self.control.withdraw(job)
        if not isinstance(outcome, Error):
            return outcome
        try:
            self._check_wanted(call)
            raise outcome
        finally:
            del (
                outcome
            )  # Its traceback refers to this frame, and a circle would keep the callers' objects alive.

    def _await(self, job: ControlJob[_T], call: Call) -> _T | Error:
        overdue = False
        while True:
            try:
                return job.outcome.get(
                    timeout=min(GLANCE_SECONDS, max(call.deadline - monotonic_ns(), 0) / 1e9)
                )
            except Empty:
                pass
            self._check_wanted(call)
            now = monotonic_ns()
            # Silence counts only when seen twice. If this whole process was stopped, the control thread has yet
            # to read what the daemon sent meanwhile.
            was_overdue, overdue = overdue, now >= self._time_to_give_up(call)
            if now >= call.deadline or (overdue and was_overdue):
                raise self._why_given_up(now >= call.deadline)

    def _check_wanted(self, call: Call) -> None:
        call.check_cancelled()
        self.check_open()

    def _time_to_give_up(self, call: Call) -> int:
        """Every call has the whole patience, from its own start or from the daemon's last word if that is later."""
        return min(call.deadline, max(call.started, self.control.silent_since) + self._patience)

    def _why_given_up(self, timed_out: bool) -> Error:
        if absence := self.control.absence:
            return _not_back(absence)
        if timed_out:
            return DeadlineExceededError("the timeout passed while the daemon was preparing the run")
        return DaemonUnavailableError(
            f"the daemon at {self.control.path} has not answered for {self._patience / 1e9:g} s; "
            "it may be stopped or overloaded"
        )

    def _disown(self) -> None:
        self.why_closed = _FORKED
        self.control.disown()
        if self.private_daemon:
            self.private_daemon.close()


def _not_back(absence: str) -> DaemonUnavailableError:
    return DaemonUnavailableError(f"{absence}, and it has not come back")


_sessions: weakref.WeakSet[DaemonSession] = weakref.WeakSet()


def _after_fork() -> None:
    for session in _sessions:
        session._disown()


os.register_at_fork(after_in_child=_after_fork)
