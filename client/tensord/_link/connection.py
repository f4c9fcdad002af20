"""One control socket: requests out, replies back."""

import contextlib
import itertools
import math
import socket
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from tensord_shm.errors import (
    DaemonUnavailableError,
    DeadlineExceededError,
    PermissionDeniedError,
    ProtocolError,
)
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import control, framing
from tensord_shm.protocol.framing import Message

_M = TypeVar("_M", bound=Message)


class LostError(DaemonUnavailableError):
    """The daemon is not there. It may be restarting, so this is worth another try."""


class Connection:
    """One socket to one life of the daemon. Only the holder of the session's lock uses it."""

    def __init__(self, path: Path, patience: float) -> None:
        self.closed = False
        self.deadline = math.inf
        self._path = path
        self._patience = patience
        self._reader = framing.Reader(framing.MAX_REPLY_BYTES)
        self._ids = itertools.count()
        self._awaited: dict[int | None, int] = {}
        """The ids of the requests whose replies are still wanted, by `restoring`."""
        self._replies: dict[int, tuple[Message, list[Descriptor]]] = {}
        self._socket = socket.socket(socket.AF_UNIX)
        weakref.finalize(self, self._socket.close)
        self._socket.settimeout(patience)
        try:
            self._socket.connect(str(path))
        except OSError as error:
            self.close()
            if isinstance(error, PermissionError):
                raise PermissionDeniedError(
                    f"no permission to open {path}; join the group that owns it "
                    "(sudo usermod -aG tensord $USER) and log in again"
                ) from None
            raise LostError(f"no daemon listens at {path} ({error.strerror or error})") from None

    def call(
        self,
        request: Message,
        expected: type[_M] | tuple[type[_M], ...],
        descriptors: Sequence[Descriptor] = (),
        *,
        restoring: int | None = None,
    ) -> tuple[_M, list[Descriptor]]:
        """Send a request and wait for its reply.

        `restoring` is the handle that it registers again. If an earlier call for that ran out of time, this one
        takes up its reply: runs with short timeouts would otherwise begin a long compilation again and again.
        """
        if restoring not in self._awaited:
            request_id = next(self._ids) % (2**32 - 1) + 1
            self.send(request_id, request, descriptors)
            self._awaited[restoring] = request_id
        try:
            reply, received = self._await(self._awaited[restoring])
        finally:
            self._replies.pop(self._awaited.pop(None, 0), None)
        self._awaited.pop(restoring, None)
        if isinstance(reply, control.Failure):
            raise reply.error()
        if not isinstance(reply, expected):
            raise ProtocolError(f"the daemon answered {type(request).__name__} with {type(reply).__name__}")
        return reply, received

    def release(self, handle: int) -> bool:
        """Send without waiting. False if the socket is full; a message this short goes whole or not at all."""
        self._replies.pop(self._awaited.pop(handle, 0), None)
        self._socket.setblocking(False)
        try:
            framing.send(self._socket, 0, control.Release(handle=handle))
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def interrupt(self) -> None:
        """End the connection, from any thread. A call that is waiting on it returns."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.closed = True
        self._socket.close()

    def send(self, request_id: int, request: Message, descriptors: Sequence[Descriptor] = ()) -> None:
        self._socket.settimeout(self._patience)
        try:
            framing.send(self._socket, request_id, request, descriptors)
        except ConnectionError:
            pass  # The daemon may have said why it hung up.
        except BaseException as error:
            self.close()  # Half a message may be out.
            if isinstance(error, TimeoutError):
                raise self._silence() from None
            raise

    def _await(self, request_id: int) -> tuple[Message, list[Descriptor]]:
        while request_id not in self._replies:
            envelope = self._receive()
            reply = envelope.open(control.REPLIES)
            if not envelope.id and isinstance(reply, control.Failure):
                self.close()
                raise reply.error()
            if envelope.id in self._awaited.values() and not isinstance(reply, control.Working):
                self._replies[envelope.id] = (reply, envelope.descriptors)
        return self._replies.pop(request_id)

    def _receive(self) -> framing.Envelope:
        try:
            while (envelope := self._reader.pop()) is None:
                remaining = self.deadline - time.monotonic()
                if remaining <= 0:
                    raise DeadlineExceededError("the timeout passed while the daemon was preparing the run")
                self._socket.settimeout(min(self._patience, remaining))
                try:
                    self._reader.receive(self._socket)
                except TimeoutError:
                    if remaining > self._patience:
                        raise self._silence() from None
        except ProtocolError:
            self.close()
            raise
        except ConnectionError:
            self.close()
            raise LostError(f"the daemon at {self._path} closed the connection") from None
        return envelope

    def _silence(self) -> DaemonUnavailableError:
        return DaemonUnavailableError(
            f"the daemon at {self._path} has not answered for {self._patience:g} s; it may be stopped or overloaded"
        )
