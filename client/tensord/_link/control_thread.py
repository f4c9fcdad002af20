"""The thread that does all of a runtime's talking on the control socket.

Python raises KeyboardInterrupt only in the main thread, so here no message is ever half sent or half read. The
application's threads hand over jobs and wait for the outcome, each for as long as its own call allows. A job that
has begun goes on when its caller gives up, so runs with short timeouts still get a long compilation done.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from time import monotonic_ns
from typing import Any, Generic, TypeVar

from tensord._calls import NEVER
from tensord._link.connection import ControlConnection, LostError
from tensord_shm.errors import BudgetExceededError, Error, as_error
from tensord_shm.protocol import control

_STOP_SECONDS = 1.0

_T = TypeVar("_T")


class ControlJob(Generic[_T]):
    def __init__(self, work: Callable[[ControlConnection], _T]) -> None:
        self.work = work
        self.outcome: SimpleQueue[_T | Error] = SimpleQueue()


class Handle:
    """A number that names something in the daemon, and frees it when the last reference goes."""

    def __init__(self, number: int, inbox: SimpleQueue[Any]) -> None:
        self.number = number
        self.known_to: ControlConnection | None = None
        """The connection on which the daemon knows it."""
        self._inbox = inbox
        # The callback is a C function, so the garbage collector can neither block in it nor be interrupted.
        self.receipt = _Receipt(self, inbox.put)
        self.receipt.number = number

    def release(self) -> None:
        """Free it now. It never blocks, and is safe to repeat."""
        self._inbox.put(self.receipt)


class _Receipt(weakref.ref[Handle]):
    """Comes back to the control thread when its handle is released or forgotten."""

    __slots__ = ("number",)
    number: int


class ControlThread:
    """It ends at `stop`, or with `owner`, to which it holds no reference."""

    def __init__(self, path: Path, owner: object, name: str | None) -> None:
        self.path = path
        self._name = name
        self.welcome = control.Welcome(version="", trusts_unsealed_memory=False)
        self.silent_since = NEVER
        """Since when it has wanted a word from the daemon in vain."""
        self.absence = ""
        """Why the latest try to connect failed, or "" if it did not."""
        self._connection: ControlConnection | None = None
        self._jobs: deque[ControlJob[Any]] = deque()
        self._inbox: SimpleQueue[object] = SimpleQueue()
        """Anything in it wakes the thread."""
        self._numbers = itertools.count(1)
        self._receipts: dict[int, _Receipt] = {}
        self._stopped = False
        self._owner = weakref.ref(owner, self._inbox.put)
        self._thread = threading.Thread(target=self._serve, name="tensord-control", daemon=True)
        start_thread(self._thread)

    def submit(self, job: ControlJob[Any]) -> None:
        self._jobs.append(job)
        self._inbox.put(None)

    def withdraw(self, job: ControlJob[Any]) -> None:
        """Drop the job, unless it has begun."""
        if job in self._jobs:
            with contextlib.suppress(ValueError):
                self._jobs.remove(job)

    def new_handle(self) -> Handle:
        """For a job."""
        handle = Handle(next(self._numbers), self._inbox)
        self._receipts[handle.number] = handle.receipt
        return handle

    def greet(self, connection: ControlConnection) -> None:
        """For a job. A reload of the daemon can change what it says."""
        name = self._name or os.fsencode(Path(sys.argv[0] if sys.argv else "").name).decode(errors="replace")
        self.welcome, _ = connection.call(control.Hello(name=name[:256]), control.Welcome)

    def stop(self) -> None:
        self._stopped = True
        if connection := self._connection:
            connection.interrupt()
        self._inbox.put(None)
        if self._thread.ident != threading.get_ident():  # The garbage collector can call from any thread.
            self._thread.join(_STOP_SECONDS)

    def disown(self) -> None:
        """In a forked child, which has no such thread: let go of the parent's socket without a word on it."""
        if self._connection:
            self._connection.close()

    def _serve(self) -> None:
        signal.pthread_sigmask(
            signal.SIG_BLOCK, signal.valid_signals()
        )  # They are for the application's threads.
        while not self._stopped and self._owner():
            # Releases go before jobs, which may need the budget that they free.
            if self._jobs and self._inbox.empty():
                self._do_next_job()
            elif isinstance(note := self._inbox.get(), _Receipt):
                self._release(note.number)
        self.disown()

    def _release(self, number: int) -> None:
        if self._receipts.pop(number, None) and self._connection and not self._connection.closed:
            self._attempt(lambda connection: connection.release(number))

    def _do_next_job(self) -> None:
        try:
            job = self._jobs.popleft()
        except IndexError:  # It has just been withdrawn.
            return
        job.outcome.put(self._attempt(job.work))

    def _attempt(self, work: Callable[[ControlConnection], _T]) -> _T | Error:
        self.silent_since = min(self.silent_since, monotonic_ns())
        outcome: _T | Error
        try:
            outcome = work(self._connect())
        except Exception as fault:
            # The frames of a traceback would keep the handles of the failed job from being released.
            outcome = as_error(fault).with_traceback(None)
            outcome.__context__ = None
        if not isinstance(outcome, LostError):
            self.silent_since = NEVER
        return outcome

    def _connect(self) -> ControlConnection:
        if self._connection is None or self._connection.closed:
            try:
                self._connection = ControlConnection(self.path, self._hear)
            except LostError as error:
                self.absence = str(error)
                raise
            self.absence = ""
            if self._stopped:  # `stop` has interrupted the former connection.
                self._connection.interrupt()
            try:
                self.greet(self._connection)
            except Exception:
                self._connection.close()
                raise
        return self._connection

    def _hear(self) -> None:
        self.silent_since = monotonic_ns()


def start_thread(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # It has upset a lock inside `start`.
            raise error.__context__ from None
        raise BudgetExceededError(f"cannot start a thread: {error}") from None
