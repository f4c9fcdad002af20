"""The path of an executor's run records to one life of a worker, and of the replies."""

import os
import select
import socket
import weakref
from abc import ABC, abstractmethod
from time import monotonic_ns

from tensord_shm.memory import Descriptor
from tensord_shm.protocol import runs

_WORKER_EXIT_MS = 1000
"""How long a dying worker may take from closing one descriptor to closing the last."""
_BURST_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class HungUpError(Exception):
    """The worker is gone: nothing more will come, and nothing is writing to the executor's memory."""


class Channel(ABC):
    """One thread at a time uses it, but any may `ring`."""

    def __init__(self, source: int, lifeline: Descriptor, bell: Descriptor) -> None:
        self._lifeline = lifeline
        self._bell: Descriptor | None = bell
        self._waiting = select.poll()
        for fd in (source, lifeline.fileno(), bell.fileno()):
            self._waiting.register(fd, select.POLLIN)
        alive = select.poll()
        alive.register(lifeline, select.POLLIN)
        self.hung_up = alive.poll
        """Whether the worker is gone. It takes the milliseconds to wait for that."""

    @abstractmethod
    def send(self, record: bytes) -> None:
        """Never blocks. A record that cannot go is lost, as it would be with its worker."""

    @abstractmethod
    def receive(self, milliseconds: int, attentive: bool) -> bytes | None:
        """A reply, or None: when the time is up, when the bell rings, and sometimes for no reason.

        Unless `attentive`, the bell may go unheard for a few milliseconds.
        """

    @abstractmethod
    def poll_until(self, moment: int) -> bytes | None:
        """A reply, or None at that moment or if the worker may be gone. It never sleeps, but offers its core to
        other threads, since the worker may be waiting for this very one."""

    def ring(self) -> None:
        """Wake the thread that is receiving."""
        if bell := self._bell:
            os.eventfd_write(bell.fileno(), 1)

    def close(self) -> None:
        self._lifeline.close()
        self._bell = None  # It is closed once no other thread is about to ring it.

    def _heed(self, events: list[tuple[int, int]]) -> None:
        for fd, _ in events:
            if fd == self._lifeline.fileno():
                raise HungUpError
            if self._bell and fd == self._bell.fileno():
                os.eventfd_read(fd)


class BurstChannel(Channel):
    def __init__(self, end: Descriptor, lifeline: Descriptor) -> None:
        self._socket = socket.fromfd(end.fileno(), socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)  # Whatever socket.setdefaulttimeout says.
        self._close = weakref.finalize(self, self._socket.close)
        super().__init__(self._socket.fileno(), lifeline, new_bell())

    def send(self, record: bytes) -> None:
        try:  # noqa: SIM105
            self._socket.send(record, _BURST_FLAGS)
        except OSError:
            pass

    def receive(self, milliseconds: int, attentive: bool) -> bytes | None:
        if not (events := self._waiting.poll(milliseconds)):
            return None
        try:
            if reply := self._socket.recv(runs.MAX_RECORD_BYTES):
                return reply
        except BlockingIOError:
            self._heed(events)
            return None
        except ConnectionError:
            pass
        # A dying worker's descriptors close one by one. Other executors go by the lifeline, and a run that one of
        # them begins after this error must find the successor.
        self.hung_up(_WORKER_EXIT_MS)
        raise HungUpError

    def poll_until(self, moment: int) -> bytes | None:
        while monotonic_ns() < moment:
            os.sched_yield()
            try:
                return self._socket.recv(runs.MAX_RECORD_BYTES) or None
            except BlockingIOError:
                continue
            except ConnectionError:
                break
        return None

    def close(self) -> None:
        self._close()
        super().close()


def new_bell() -> Descriptor:
    return Descriptor(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
