"""A socket to one camera, which is asked for again whenever it is lost."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from queue import Empty
from typing import Generic, TypeVar

from tensord._link.connection import ControlConnection
from tensord._link.control_thread import ControlJob, Handle
from tensord._link.session import DaemonSession
from tensord_shm.errors import ConfigError, Error, NotFoundError, PermissionDeniedError, ProtocolError
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import control, framing
from tensord_shm.protocol.framing import Envelope, Message

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_IDLE_SECONDS = 0.5

_T = TypeVar("_T")


class Errand(Generic[_T]):
    """A job for the control thread, for a thread that must not wait for it."""

    def __init__(self, session: DaemonSession, work: Callable[[ControlConnection], _T]) -> None:
        self._session = session
        self._work = work
        self._job: ControlJob[_T] | None = None
        self._due = 0.0

    def poll(self) -> _T | Error | None:
        """Starts the job if it is due. Its outcome, once there is one."""
        if self._job is None:
            if time.monotonic() >= self._due:
                self._job = ControlJob(self._work)
                self._session.control.submit(self._job)
            return None
        try:
            outcome = self._job.outcome.get_nowait()
        except Empty:
            return None
        self._job = None
        return outcome

    def put_off(self, seconds: float) -> None:
        self._due = time.monotonic() + seconds


class CameraLine:
    """After `open`, it belongs to one thread. Only `interrupt` is for others."""

    def __init__(self, session: DaemonSession, request_for: Callable[[int], Message]) -> None:
        self.socket: socket.socket | None = None
        self.refusal: Error | None = None
        """Why the latest request for a socket failed."""
        self._session = session
        self._handle: Handle | None = None
        self._reader = framing.EnvelopeReader(framing.MAX_REPLY_BYTES)
        self._pause = _SHORTEST_PAUSE

        def ask(connection: ControlConnection) -> tuple[Handle, Descriptor]:
            handle = session.control.new_handle()
            _, (end,) = connection.call(request_for(handle.number), control.Done)
            return handle, end

        self._ask = ask
        self._errand = Errand(session, ask)

    @property
    def is_refused(self) -> bool:
        """Whether only a reload of the daemon can bring the socket back."""
        return isinstance(self.refusal, NotFoundError | PermissionDeniedError | ConfigError)

    @property
    def is_readable(self) -> bool:
        if not self.socket:
            return False
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(0))

    def open(self) -> None:
        """Wait for the socket, and raise if it is refused."""
        self._adopt(*self._session.call(self._ask))

    def mend(self) -> None:
        """Take a step towards a new socket, if there is none. It never waits."""
        outcome = None if self.socket else self._errand.poll()
        if isinstance(outcome, Error):
            self.refusal = outcome
            self._pause_longer()
        elif outcome:
            self._adopt(*outcome)

    def receive(self) -> list[Envelope]:
        """For when the socket is readable. Afterwards there may be no socket."""
        assert self.socket is not None
        try:
            self._reader.receive(self.socket)
            envelopes = list(iter(self._reader.pop, None))
        except (OSError, ProtocolError):
            self.drop()
            return []
        self._pause = _SHORTEST_PAUSE
        return envelopes

    def send(self, message_id: int, message: Message, descriptors: Sequence[Descriptor] = ()) -> None:
        """So few messages are ever unanswered that it never waits. If it fails, `receive` finds the socket lost."""
        if self.socket:
            try:
                framing.send(self.socket, message_id, message, descriptors)
            except OSError:
                self.interrupt()

    def finish(self, seconds: float) -> None:
        """Wait until the camera has read all that was sent, which it shows by hanging up."""
        if self.socket:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
                self.socket.settimeout(seconds)
                while self.socket.recv(4096):
                    pass

    def interrupt(self) -> None:
        """Hang up, and have the daemon know before it hears any later request."""
        if handle := self._handle:
            handle.release()
        if sock := self.socket:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def drop(self) -> None:
        self.interrupt()
        if self.socket:
            self.socket.close()
        self.socket = self._handle = None
        self._pause_longer()

    def _adopt(self, handle: Handle, end: Descriptor) -> None:
        self._handle, self.refusal = handle, None
        self._reader = framing.EnvelopeReader(framing.MAX_REPLY_BYTES)
        self.socket = socket.socket(fileno=os.dup(end.fileno()))
        self.socket.setblocking(True)

    def _pause_longer(self) -> None:
        self._errand.put_off(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


_L = TypeVar("_L", bound=CameraLine)


def wait_for_news(lines: Iterable[_L], *, briefly: bool = False) -> list[_L]:
    """The lines that are readable. It returns soon if any needs mending."""
    by_descriptor, poller, seconds = {}, select.poll(), _SHORTEST_PAUSE if briefly else _IDLE_SECONDS
    for line in lines:
        line.mend()
        if line.socket:
            by_descriptor[line.socket.fileno()] = line
            poller.register(line.socket, select.POLLIN)
        else:
            seconds = _SHORTEST_PAUSE
    return [by_descriptor[descriptor] for descriptor, _ in poller.poll(1000 * seconds)]
