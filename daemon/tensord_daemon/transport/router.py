"""A ZeroMQ ROUTER socket on which no peer can use up the descriptors or the memory of the process.

It is not libzmq's, which aborts the process when it cannot accept a connection, and stores a message of
endless parts whole before its owner sees the first.
"""

import contextlib
import errno
import itertools
import logging
import resource
import socket
import struct
import time
from collections.abc import Callable
from functools import partial

from tensord_daemon.transport import zmtp
from tensord_daemon.transport.poller import HUNG_UP, Poller
from tensord_shm.errors import ProtocolError

log = logging.getLogger(__name__)

_MOST_CONNECTIONS = 8192
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_CREDENTIALS = struct.Struct("iII")


class RouterConnection:
    """Its socket closes with the last reference, so that a late reply cannot reach whoever reuses the descriptor."""

    __slots__ = ("decoder", "held_bytes", "last_heard", "number", "owner", "socket")

    def __init__(self, sock: socket.socket, number: int, owner: str, decoder: zmtp.ZmtpDecoder) -> None:
        self.socket = sock
        self.number = number
        """No other connection of the router ever has the same."""
        self.owner = owner
        """The peer's process, or over TCP its host."""
        self.decoder = decoder
        self.held_bytes = 0
        self.last_heard = 0
        """The place of its latest message among all that the router has received, or 0."""

    def __del__(self) -> None:
        self.socket.close()

    def send(self, *parts: bytes) -> None:
        """Needs no lock and never blocks. A peer that has left, or does not read, loses the message."""
        self.write(zmtp.encode(*parts))

    def write(self, data: bytes) -> None:
        try:
            if self.socket.send(data, _SEND_FLAGS) < len(data):
                self.socket.shutdown(socket.SHUT_RDWR)  # Nothing can follow half a frame.
        except OSError:
            pass


class Router:
    """Every method needs the lock that guards the poller's sockets, and `on_message` is called with it."""

    def __init__(
        self,
        listener: socket.socket,
        poller: Poller,
        on_message: Callable[[list[zmtp.Part], RouterConnection], None],
        *,
        max_message_bytes: int,
        max_held_bytes: int,
    ) -> None:
        """`max_held_bytes` is for the unfinished messages of all connections together."""
        self._listener = listener
        self._poller = poller
        self._on_message = on_message
        self._max_message_bytes = max_message_bytes
        self._max_held_bytes = max_held_bytes
        # The other half of the descriptors is left for the rest of the process.
        self._max_connections = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, _MOST_CONNECTIONS)
        self._by_owner: dict[str, dict[int, RouterConnection]] = {}
        self._connections = 0
        self._unfinished: dict[RouterConnection, float] = {}
        """The connections that have sent a piece of a message, and when that began. The oldest is first."""
        self.held_bytes = 0
        self._numbers = itertools.count(1)
        self._messages = 0
        poller.watch(listener.fileno(), self._accept)

    def drop_slow_senders(self, seconds: float) -> None:
        """Hang up on the peers whose present message has been arriving for longer than this."""
        for connection, since in list(self._unfinished.items()):
            if time.monotonic() - since > seconds:
                self._hang_up(connection, f"its message has taken more than {seconds:g} s")

    def close(self) -> None:
        self._poller.unwatch(self._listener.fileno())
        self._listener.close()
        for connections in list(self._by_owner.values()):
            for connection in list(connections.values()):
                self._hang_up(connection)

    def _accept(self, flags: int) -> None:
        try:
            sock, address = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:
            # With no descriptor left and none to give up, the peer waits until the next one connects.
            if error.errno not in (errno.EMFILE, errno.ENFILE) or self._make_room():
                self._poller.revisit(self._listener.fileno())
            return
        self._poller.revisit(self._listener.fileno())
        if self._connections >= self._max_connections:
            self._make_room()
        if sock.family == socket.AF_UNIX:
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            owner = "pid {} of user {}".format(*_CREDENTIALS.unpack(credentials))
        else:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            owner = address[0]
        connection = RouterConnection(
            sock, next(self._numbers), owner, zmtp.ZmtpDecoder(self._max_message_bytes)
        )
        try:
            self._poller.watch(sock.fileno(), partial(self._read, connection))
        except (
            OSError
        ):  # The kernel's limit on watched descriptors. ZeroMQ's sockets try again by themselves.
            return
        self._by_owner.setdefault(owner, {})[connection.number] = connection
        self._connections += 1
        connection.write(zmtp.OPENING)

    def _make_room(self) -> bool:
        """Whoever has the most connections loses the one that has been silent for longest."""
        if not self._by_owner:
            return False
        greediest = max(self._by_owner.values(), key=len).values()
        unused = next((connection for connection in greediest if not connection.last_heard), None)
        victim = unused or min(greediest, key=lambda connection: connection.last_heard)
        self._hang_up(victim, "there are too many connections")
        return True

    def _read(self, connection: RouterConnection, flags: int) -> None:
        decoder = connection.decoder
        try:
            room = decoder.room()
            received, wanted = connection.socket.recv_into(room), len(room)
            del room  # The decoder may have to enlarge what it is a view of.
            messages = decoder.advance(received)
        except BlockingIOError:
            return
        except (OSError, ProtocolError) as error:
            self._hang_up(connection, str(error))
            return
        if not received:
            self._hang_up(connection)
            return
        if received == wanted or flags & HUNG_UP:
            self._poller.revisit(connection.socket.fileno())
        if decoder.pong:
            connection.write(decoder.pong)
            decoder.pong = b""
        for parts in messages:
            connection.last_heard = self._messages = self._messages + 1
            self._on_message(parts, connection)
        if connection.held_bytes or decoder.held_bytes():
            self._count_held_bytes(connection, began_anew=bool(messages))

    def _count_held_bytes(self, connection: RouterConnection, *, began_anew: bool) -> None:
        held = connection.decoder.held_bytes()
        self.held_bytes += held - connection.held_bytes
        connection.held_bytes = held
        if began_anew or not held:
            self._unfinished.pop(connection, None)
        if held:
            self._unfinished.setdefault(connection, time.monotonic())
        while self.held_bytes > self._max_held_bytes:
            self._hang_up(next(iter(self._unfinished)), "too many messages are unfinished")

    def _hang_up(self, connection: RouterConnection, reason: str = "") -> None:
        if reason:
            log.debug("hung up on the peer %s: %s", connection.owner, reason)
        self._poller.unwatch(connection.socket.fileno())
        with contextlib.suppress(OSError):
            connection.socket.shutdown(socket.SHUT_RDWR)
        self._unfinished.pop(connection, None)
        self.held_bytes -= connection.held_bytes
        self._connections -= 1
        siblings = self._by_owner[connection.owner]
        del siblings[connection.number]
        if not siblings:
            del self._by_owner[connection.owner]
