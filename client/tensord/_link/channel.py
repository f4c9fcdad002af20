"""The path of an executor's run records to one life of a worker, and of the replies."""

import os
import select
import socket
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq

from tensord_shm.memory import Descriptor
from tensord_shm.protocol import runs

# pyzmq's constants are enums and its Socket wraps these calls in Python; both cost microseconds a run.
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
_DEAF_MS = 10
"""A blocking receive is the cheapest wait, but hears neither lifeline nor bell. So a wait only begins with one."""
_LAST_BREATH_MS = 1000
_BURST_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class HungUpError(Exception):
    """The worker is gone: nothing more will come, and nothing is writing to the executor's memory."""


class Channel(ABC):
    """One thread at a time uses it."""

    def __init__(self, source: int, lifeline: Descriptor, bell: Descriptor) -> None:
        self._source = source
        self._lifeline = lifeline
        self._bell = bell
        self._waiting = select.poll()
        for fd in (source, lifeline.fileno(), bell.fileno()):
            self._waiting.register(fd, select.POLLIN)
        alive = select.poll()
        alive.register(lifeline, select.POLLIN)
        self.hung_up = alive.poll
        """Takes the milliseconds to wait for that."""

    @abstractmethod
    def send(self, record: bytes) -> None:
        """Never blocks. A record that cannot go is lost, as it would be with its worker."""

    @abstractmethod
    def receive(self, milliseconds: int, attentive: bool) -> bytes | None:
        """A reply, or None: when the time is up, when the bell rings, and sometimes for no reason.

        Unless `attentive`, the bell may go unheard for a few milliseconds.
        """

    def close(self) -> None:
        self._lifeline.close()

    def _heed(self, events: list[tuple[int, int]]) -> None:
        for fd, _ in events:
            if fd == self._lifeline.fileno():
                raise HungUpError
            if fd == self._bell.fileno():
                os.eventfd_read(fd)


class ZmqChannel(Channel):
    def __init__(self, endpoint: Path, lifeline: Descriptor, bell: Descriptor) -> None:
        try:
            dealer = _context().socket(zmq.DEALER)
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from None
        # pyzmq's close does nothing to a socket that a forked child inherited.
        self._close = weakref.finalize(self, dealer.close)
        self._close.atexit = False
        dealer.setsockopt(zmq.LINGER, 0)
        dealer.setsockopt(zmq.RCVTIMEO, _DEAF_MS)
        # No other worker will ever have this endpoint, so trying again can only mend a connect that failed.
        dealer.setsockopt(zmq.RECONNECT_IVL_MAX, 10_000)
        dealer.setsockopt(zmq.MAXMSGSIZE, runs.MAX_RECORD_BYTES)
        dealer.connect(f"ipc://{endpoint}")
        bare: Any = super(zmq.Socket, dealer)
        self._get, self._send = bare.get, bare.send
        self._recv: Callable[[int], bytes] = bare.recv
        super().__init__(dealer.fileno(), lifeline, bell)

    def send(self, record: bytes) -> None:
        try:  # noqa: SIM105
            self._send(record, _NOBLOCK)
        except zmq.Again:
            pass

    def receive(self, milliseconds: int, attentive: bool) -> bytes | None:
        if milliseconds > _DEAF_MS and not attentive:
            try:
                return self._recv(0)
            except zmq.Again:
                milliseconds -= _DEAF_MS
        # The descriptor signals only changes, so the socket has to be asked before each wait.
        if not self._get(_EVENTS) & _POLLIN:
            events = self._waiting.poll(milliseconds)
            if not self._get(_EVENTS) & _POLLIN:
                self._heed(events)
                return None
        return self._recv(_NOBLOCK)

    def close(self) -> None:
        self._close()
        super().close()


class BurstChannel(Channel):
    def __init__(self, end: Descriptor, lifeline: Descriptor, bell: Descriptor) -> None:
        self._socket = socket.fromfd(end.fileno(), socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)  # Whatever socket.setdefaulttimeout says.
        self._close = weakref.finalize(self, self._socket.close)
        super().__init__(self._socket.fileno(), lifeline, bell)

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
        self.hung_up(_LAST_BREATH_MS)
        raise HungUpError

    def close(self) -> None:
        self._close()
        super().close()


_contexts: dict[int, "zmq.Context[zmq.Socket[bytes]]"] = {}


def _context() -> "zmq.Context[zmq.Socket[bytes]]":
    """Our own, so that the application can end its own; and one per process, since none survives fork."""
    pid = os.getpid()
    if pid not in _contexts:
        context = zmq.Context()
        context.set(zmq.MAX_SOCKETS, 4096)
        _contexts.setdefault(pid, context)
    return _contexts[pid]
