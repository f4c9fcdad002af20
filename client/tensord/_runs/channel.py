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

from tensord_shm.memory import Descriptor, require_spare_descriptors
from tensord_shm.protocol import runs

# pyzmq's constants are enums and its Socket wraps these calls in Python; both cost microseconds a run.
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
_DEAF_MS = 10
"""A blocking receive is the cheapest way to wait, but notices neither the worker's death nor a cancel. So only the
first milliseconds of a wait are spent in one, and the rest in `poll`."""
_WORKER_EXIT_MS = 1000
"""How long a dying worker may take from closing one descriptor to closing the last."""
_MAX_DEALERS = 4096
_CONTEXT_DESCRIPTORS, _DEALER_DESCRIPTORS = 6, 2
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


class ZmqChannel(Channel):
    def __init__(self, endpoint: Path, lifeline: Descriptor) -> None:
        bell = _new_bell()
        dealer = _new_dealer(lifeline)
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
    def __init__(self, end: Descriptor, lifeline: Descriptor) -> None:
        self._socket = socket.fromfd(end.fileno(), socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)  # Whatever socket.setdefaulttimeout says.
        self._close = weakref.finalize(self, self._socket.close)
        super().__init__(self._socket.fileno(), lifeline, _new_bell())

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

    def close(self) -> None:
        self._close()
        super().close()


def _new_bell() -> Descriptor:
    return Descriptor(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))


_contexts: dict[int, "zmq.Context[zmq.Socket[bytes]]"] = {}
"""Our own, so that the application can end its own; and one for each process, since none survives fork."""


def _new_dealer(any_open: Descriptor) -> "zmq.Socket[bytes]":
    # Short of descriptors, libzmq aborts while it starts its threads, and a dealer tries in silence to connect.
    context = _contexts.get(os.getpid())
    require_spare_descriptors(
        any_open.fileno(), _DEALER_DESCRIPTORS + (0 if context else _CONTEXT_DESCRIPTORS)
    )
    try:
        if not context:
            context = zmq.Context()
            context.set(zmq.MAX_SOCKETS, _MAX_DEALERS)
        dealer = context.socket(zmq.DEALER)
    except zmq.ZMQError as error:
        raise OSError(error.errno, error.strerror) from None
    _contexts.setdefault(os.getpid(), context)  # Only now has it started its threads.
    return dealer
