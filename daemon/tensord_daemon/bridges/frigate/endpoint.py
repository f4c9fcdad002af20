"""The socket on which Frigate's detectors reach the bridge, for any number of threads to receive from."""

import contextlib
import socket
import threading
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from tensord import ConfigError
from tensord_daemon import heap
from tensord_daemon.bridges.sockets import binding_to
from tensord_daemon.transport.poller import Poller
from tensord_daemon.transport.router import Router, RouterConnection
from tensord_daemon.transport.zmtp import Part
from tensord_shm.linux import SOMAXCONN

_MAX_DELAYED = 1024
_KEPT_HEAP_BYTES = 32 << 20
_TIMER_STEP = 0.05


class ReturnAddress(NamedTuple):
    """Where a message came from."""

    connection: RouterConnection
    envelope: tuple[bytes, ...]
    """The parts that a reply must begin with."""

    def reply(self, parts: list[bytes]) -> None:
        """Never blocks. What is meant for a peer that has left, or does not read, is dropped."""
        self.connection.send(*self.envelope, *parts)


class FrigateMessage(NamedTuple):
    sender: ReturnAddress
    parts: list[memoryview]


class Endpoint:
    def __init__(self, *, max_message_bytes: int, max_held_bytes: int, max_message_seconds: float) -> None:
        """A peer that goes past a limit is hung up on. `max_held_bytes` is for all unfinished messages."""
        self._max_message_bytes = max_message_bytes
        self._max_held_bytes = max_held_bytes
        self._max_message_seconds = max_message_seconds
        self._poller = Poller()
        self._listening = threading.Lock()
        """Guards the sockets. A frame arrives in many pieces, and each would wake another thread if all waited on
        the poller. So only the holder of this lock does, until it has a whole message."""
        self._closing = False
        self._is_swollen = False
        heap.keep_freed_memory(_KEPT_HEAP_BYTES)
        self._router: Router | None = None
        self._socket_file: Path | None = None
        self._received: deque[FrigateMessage] = deque()
        self._delayed: deque[tuple[float, ReturnAddress, list[bytes]]] = deque(maxlen=_MAX_DELAYED)

    def bind(self, endpoint: str) -> str:
        """Returns the endpoint, with any port that the system chose."""
        scheme, _, address = endpoint.partition("://")
        if scheme not in ("ipc", "tcp") or not address:
            raise ConfigError(f"an endpoint is ipc://PATH or tcp://HOST:PORT, not {endpoint!r}")
        try:
            if scheme == "ipc":
                listener = self._listen_locally(address)
            else:
                listener = _listen_on_tcp(address)
                host, port = listener.getsockname()[:2]
                endpoint = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        except (OSError, ValueError, OverflowError) as error:
            raise ConfigError(f"cannot listen at {endpoint}: {error}") from None
        self._router = Router(
            listener,
            self._poller,
            self._on_message,
            max_message_bytes=self._max_message_bytes,
            max_held_bytes=self._max_held_bytes,
        )
        return endpoint

    def receive(self) -> FrigateMessage | None:
        """Wait for the next message. None once the endpoint is closed."""
        with self._listening:
            while self._router and not self._closing:
                while self._delayed and self._delayed[0][0] <= time.monotonic():
                    _, sender, parts = self._delayed.popleft()
                    sender.reply(parts)
                if self._received:
                    return self._received.popleft()
                has_timers = self._delayed or self._router.held_bytes
                self._poller.read(self._poller.wait(_TIMER_STEP if has_timers else -1, 16))
                self._router.drop_slow_senders(self._max_message_seconds)
                self._give_back_memory_after_a_flood(self._router.held_bytes)
        return None

    def reply_later(self, sender: ReturnAddress, parts: list[bytes], seconds: float) -> None:
        """Replies leave in the order given."""
        self._delayed.append((time.monotonic() + seconds, sender, parts))
        self._poller.wake_one()

    def close(self) -> None:
        self._closing = True
        self._poller.wake_one()
        with self._listening:
            if self._router:
                self._router.close()
                self._router = None
            if self._socket_file:
                self._socket_file.unlink(missing_ok=True)

    def _give_back_memory_after_a_flood(self, held_bytes: int) -> None:
        was_swollen, self._is_swollen = self._is_swollen, held_bytes > _KEPT_HEAP_BYTES
        if was_swollen and not self._is_swollen:
            heap.give_back_freed_memory()

    def _listen_locally(self, address: str) -> socket.socket:
        """As in ZeroMQ, an address that begins with @ is abstract, and has no file."""
        path = None if address.startswith("@") else Path(address)
        with binding_to(path) if path else contextlib.nullcontext():
            name = address if path else f"\0{address[1:]}"
            listener = socket.create_server(name, family=socket.AF_UNIX, backlog=SOMAXCONN)
        self._socket_file = path
        return listener

    def _on_message(self, parts: list[Part], connection: RouterConnection) -> None:
        # A REQ socket ends its envelope with an empty part. A DEALER may have none.
        start = next((index + 1 for index, part in enumerate(parts[:-1]) if not part), 0)
        sender = ReturnAddress(connection, tuple(map(bytes, parts[:start])))
        self._received.append(FrigateMessage(sender, [memoryview(part) for part in parts[start:]]))


def _listen_on_tcp(address: str) -> socket.socket:
    """As in ZeroMQ, * stands for every address or for any port, and an IPv6 address is in brackets."""
    host, _, port = address.rpartition(":")
    if not host:
        raise ValueError("it needs a host and a port")
    is_ipv6 = host.startswith("[")
    return socket.create_server(
        ("" if host == "*" else host.strip("[]"), 0 if port == "*" else int(port)),
        family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
        backlog=SOMAXCONN,
        dualstack_ipv6=is_ipv6,
    )
