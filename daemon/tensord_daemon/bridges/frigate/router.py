"""A ZeroMQ ROUTER socket that many threads share.

Whichever thread receives a request can work on it and send the reply itself, while the others go on
listening. That saves two hand-overs between threads, which would cost more than the rest of a frame's way.
"""

import contextlib
import os
import select
import threading
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

import zmq

from tensord import ConfigError
from tensord_daemon.bridges.sockets import binding_to

_MAX_DELAYED = 1024
_DELAY_STEP = 0.05
# As plain numbers: arithmetic on pyzmq's enums is slow.
_EVENTS, _POLLIN, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)


class Message(NamedTuple):
    envelope: list[bytes]
    """The route back, which starts with ZeroMQ's name for the connection."""
    parts: list[memoryview]


class Router:
    def __init__(self, max_part_bytes: int) -> None:
        """ZeroMQ hangs up, without a word, on a peer that sends a larger part."""
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self._socket.set(zmq.LINGER, 0)
        self._socket.set(zmq.RCVHWM, 4)
        self._socket.set(zmq.MAXMSGSIZE, max_part_bytes)
        self._lock = threading.Lock()
        self._delayed: deque[tuple[float, list[bytes]]] = deque(maxlen=_MAX_DELAYED)
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        # Edge-triggered, so that an event wakes one thread and not all.
        self._events = select.epoll()
        self._events.register(self._socket.fileno(), select.EPOLLIN | select.EPOLLET)
        self._events.register(self._bell, select.EPOLLIN | select.EPOLLET)

    def bind(self, endpoint: str) -> str:
        """Returns the endpoint, with any port that the system chose."""
        scheme, _, address = endpoint.partition("://")
        if scheme not in ("ipc", "tcp") or not address:
            raise ConfigError(f"an endpoint is ipc://PATH or tcp://HOST:PORT, not {endpoint!r}")
        is_file = scheme == "ipc" and not address.startswith("@")
        self._socket.set(zmq.IPV6, address.startswith("["))
        try:
            with binding_to(Path(address)) if is_file else contextlib.nullcontext():
                self._socket.bind(endpoint)
        except (OSError, zmq.ZMQError) as error:
            raise ConfigError(f"cannot listen at {endpoint}: {error}") from None
        return self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def receive(self) -> Message | None:
        """Wait for the next message. None once the socket is closed."""
        while True:
            with self._lock:
                if self._socket.closed:
                    os.eventfd_write(self._bell, 1)  # For the next thread.
                    return None
                while self._delayed and self._delayed[0][0] <= time.monotonic():
                    self._send(self._delayed.popleft()[1])
                if self._is_readable():
                    parts = [self._socket.recv(copy=False)]
                    while parts[-1].more:
                        parts.append(self._socket.recv(copy=False))
                    self._pass_on()
                    break
            self._events.poll(_DELAY_STEP if self._delayed else -1, 1)
        # A REQ socket ends the route with an empty part. A DEALER may leave that out.
        start = next((index + 1 for index, part in enumerate(parts[:-1]) if not len(part)), 1)
        return Message([part.bytes for part in parts[:start]], [part.buffer for part in parts[start:]])

    def send(self, parts: list[bytes]) -> None:
        """Never blocks. What is meant for a peer that has left, or does not read, is dropped."""
        with self._lock:
            if not self._socket.closed:
                self._send(parts)
                self._pass_on()

    def send_later(self, parts: list[bytes], seconds: float) -> None:
        """For a thread that goes on to `receive`. Messages leave in the order given."""
        with self._lock:
            self._delayed.append((time.monotonic() + seconds, parts))

    def close(self) -> None:
        with self._lock:
            self._socket.close()
            os.eventfd_write(self._bell, 1)

    def _send(self, parts: list[bytes]) -> None:
        for part in parts[:-1]:
            self._socket.send(part, _MORE)
        self._socket.send(parts[-1])

    def _is_readable(self) -> bool:
        events = self._socket.get(_EVENTS)
        return isinstance(events, int) and bool(events & _POLLIN)

    def _pass_on(self) -> None:
        """Any use of the socket may swallow the event of a message that waits, so wake a thread for that."""
        if self._is_readable():
            os.eventfd_write(self._bell, 1)
