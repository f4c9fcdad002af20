"""The channel of an executor that is no burst. It is imported with the first of them, and ZeroMQ with it."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path
from time import monotonic_ns
from typing import Any

import zmq

from tensord._runs.channel import Channel, new_bell
from tensord_shm.memory import Descriptor, require_spare_descriptors
from tensord_shm.protocol import runs

# pyzmq's constants are enums and its Socket wraps these calls in Python; both cost microseconds a run.
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
_DEAF_MS = 10
"""A blocking receive is the cheapest way to wait, but notices neither the worker's death nor a cancel. So only the
first milliseconds of a wait are spent in one, and the rest in `poll`."""
_MAX_DEALERS = 4096
_CONTEXT_DESCRIPTORS, _DEALER_DESCRIPTORS = 6, 2


class ZmqChannel(Channel):
    def __init__(self, endpoint: Path, lifeline: Descriptor) -> None:
        bell = new_bell()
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

    def poll_until(self, moment: int) -> bytes | None:
        while monotonic_ns() < moment:
            os.sched_yield()
            if self._get(_EVENTS) & _POLLIN:
                return self._recv(_NOBLOCK)
        return None

    def close(self) -> None:
        self._close()
        super().close()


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
