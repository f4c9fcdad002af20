"""A client's standing with the daemon, which outlasts any one connection."""

from __future__ import annotations

import itertools
import math
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from tensord._link.connection import Connection, LostError
from tensord_shm.errors import (
    DaemonUnavailableError,
    DeadlineExceededError,
    InvalidStateError,
    as_error,
)
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import control
from tensord_shm.protocol.framing import Message

_FIRST_RETRY, _LONGEST_RETRY = 0.005, 0.1
_FORKED = "this runtime belongs to the parent process; call tensord.connect() again after fork"

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Message)


class Handle:
    """A number that names something in the daemon, and frees it when the last reference goes."""

    def __init__(self, session: Session) -> None:
        self.number = next(session.numbers)
        self.known_to: Connection | None = None
        """The connection on which the daemon knows it."""
        self.release = weakref.finalize(self, session.release, self.number)
        self.release.atexit = False


class Restorable(Protocol):
    def restore(self, connection: Connection) -> None:
        """Register with this connection, unless that is done."""


class Closable(Protocol):
    def close(self) -> None: ...


class Session:
    def __init__(self, runtime_dir: Path, patience: float) -> None:
        self.runtime_dir = runtime_dir
        self.patience = patience
        self.numbers = itertools.count(1)
        self.why_closed = ""
        self.trusts_unsealed_memory = False
        self.private_daemon: Closable | None = None
        """Lives as long as anything uses the session."""
        self.memories: weakref.WeakValueDictionary[int, Restorable] = weakref.WeakValueDictionary()
        self.claiming = threading.RLock()
        """Held while a run checks that no other is using its memory."""
        self._dependents: weakref.WeakValueDictionary[int, Closable] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self.released: deque[int] = deque()
        self._connection = self._connect(math.inf)
        _sessions.add(self)

    @property
    def forked(self) -> bool:
        return self.why_closed is _FORKED

    def adopt(self, dependent: Closable) -> None:
        """Close it with the session."""
        self._dependents[next(self.numbers)] = dependent

    def call(self, work: Callable[[Connection], _T], deadline: float = math.inf) -> _T:
        """Do something on a live connection, and again from the start if the daemon restarts meanwhile."""
        self.check_open()
        if not self._lock.acquire(timeout=min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)):
            raise DeadlineExceededError("the timeout passed while another thread was talking to the daemon")
        try:
            return self._call(work, deadline)
        except OSError as fault:
            raise as_error(fault) from None
        finally:
            self._lock.release()
            self.flush()

    def request(
        self, request: Message, expected: type[_M], *descriptors: Descriptor
    ) -> tuple[_M, list[Descriptor]]:
        return self.call(lambda connection: connection.call(request, expected, descriptors))

    def release(self, handle: int) -> None:
        """Never blocks, since the garbage collector calls it from any thread, even one that holds the lock."""
        if not self.why_closed:
            self.released.append(handle)
            self.flush()

    def check_open(self) -> None:
        if self.why_closed:
            raise InvalidStateError(self.why_closed)

    def close(self) -> None:
        if self.why_closed:
            return
        self.why_closed = "the runtime is closed"
        self._connection.interrupt()
        for reference in reversed(self._dependents.valuerefs()):
            if dependent := reference():
                dependent.close()
        # A holder of the lock, which may be this very thread under a signal handler, sees the end and closes it.
        if self._lock.acquire(blocking=False):
            self._connection.close()
            self._lock.release()
        if self.private_daemon:
            self.private_daemon.close()

    def _call(self, work: Callable[[Connection], _T], deadline: float) -> _T:
        give_up, pause = math.inf, _FIRST_RETRY
        while True:
            self.check_open()
            try:
                if self._connection.closed:
                    self._connection = self._connect(deadline)
                self._connection.deadline = deadline
                self._send_releases()
                return work(self._connection)
            except LostError as error:
                self.check_open()
                now = time.monotonic()
                if now >= give_up:  # Never the first time: the daemon may have been back for long.
                    raise DaemonUnavailableError(f"{error}, and it has not come back") from None
                give_up = min(give_up, deadline, now + self.patience)
            time.sleep(max(min(pause, give_up - now), 0))
            pause = min(2 * pause, _LONGEST_RETRY)

    def _connect(self, deadline: float) -> Connection:
        connection = Connection(self.runtime_dir / control.SOCKET_NAME, self.patience)
        connection.deadline = deadline
        name = os.fsencode(Path(sys.argv[0] if sys.argv else "").name).decode(errors="replace")
        try:
            welcome, _ = connection.call(control.Hello(name=name[:256]), control.Welcome)
        except BaseException:
            connection.close()
            raise
        self.trusts_unsealed_memory = welcome.trusts_unsealed_memory
        return connection

    def flush(self) -> None:
        while self.released and self._lock.acquire(blocking=False):
            try:
                if not self._send_releases():
                    return
            finally:
                self._lock.release()

    def _send_releases(self) -> bool:
        while self.released:
            if not self._connection.closed and not self._connection.release(self.released[0]):
                return False
            self.released.popleft()
        return True

    def _disown(self) -> None:
        """In a forked child: let go of the parent's connection without a word on it. No lock can be trusted."""
        self.why_closed = _FORKED
        self._connection.close()
        if self.private_daemon:
            self.private_daemon.close()


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _after_fork() -> None:
    for session in _sessions:
        session._disown()


os.register_at_fork(after_in_child=_after_fork)
