"""One control socket: a request out, its reply back."""

import contextlib
import itertools
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from tensord_shm.errors import DaemonUnavailableError, PermissionDeniedError, ProtocolError
from tensord_shm.memory import Descriptor, require_spare_descriptors
from tensord_shm.protocol import control, framing
from tensord_shm.protocol.framing import Message

_M = TypeVar("_M", bound=Message)


class LostError(DaemonUnavailableError):
    """The daemon is not there. It may be restarting, so this is worth another try."""


class ControlConnection:
    """One socket to one life of the daemon. It blocks without limit, so only the control thread uses it."""

    def __init__(self, path: Path, on_message: Callable[[], None]) -> None:
        self.closed = False
        self._path = path
        self._on_message = on_message
        self._reader = framing.EnvelopeReader(framing.MAX_REPLY_BYTES)
        self._ids = itertools.count()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)  # Nothing could wake a thread that waits for room in a full backlog.
        try:
            self._socket.connect(str(path))
        except OSError as error:
            self.close()
            if isinstance(error, PermissionError):
                raise PermissionDeniedError(
                    f"no permission to open {path}; join the group that owns it "
                    "(sudo usermod -aG tensord $USER) and log in again"
                ) from None
            if isinstance(error, BlockingIOError):
                raise LostError(f"the daemon at {path} is taking no more connections") from None
            raise LostError(f"no daemon listens at {path} ({error.strerror or error})") from None
        self._socket.setblocking(True)

    def call(
        self,
        request: Message,
        expected: type[_M] | tuple[type[_M], ...],
        descriptors: Sequence[Descriptor] = (),
    ) -> tuple[_M, list[Descriptor]]:
        """Send a request and wait for its reply."""
        # The kernel drops the descriptors that a process has no room for, and that would end the connection.
        require_spare_descriptors(self._socket.fileno(), _descriptors_in_reply_to(request))
        request_id = next(self._ids) % (2**32 - 1) + 1
        self._send(request_id, request, descriptors)
        reply, received = self._await(request_id)
        if isinstance(reply, control.Failure):
            raise reply.error()
        if not isinstance(reply, expected):
            raise ProtocolError(f"the daemon answered {type(request).__name__} with {type(reply).__name__}")
        return reply, received

    def release(self, handle: int) -> None:
        self._send(0, control.Release(handle=handle))

    def interrupt(self) -> None:
        """End the connection, from any thread. A call that is waiting on it returns."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.closed = True
        self._socket.close()

    def _send(self, request_id: int, request: Message, descriptors: Sequence[Descriptor] = ()) -> None:
        try:
            framing.send(self._socket, request_id, request, descriptors)
        except ConnectionError:
            pass  # The daemon may have said why it hung up, so the next read decides.
        except OSError:
            self.close()  # Half a message may be out.
            raise

    def _await(self, request_id: int) -> tuple[Message, list[Descriptor]]:
        while True:
            envelope = self._receive()
            self._on_message()
            reply = envelope.open(control.REPLIES)
            if not envelope.id and isinstance(reply, control.Failure):
                self.close()
                raise reply.error()
            if envelope.id == request_id and not isinstance(reply, control.Working):
                return reply, envelope.descriptors

    def _receive(self) -> framing.Envelope:
        try:
            while (envelope := self._reader.pop()) is None:
                self._reader.receive(self._socket)
        except ProtocolError:
            self.close()
            raise
        except ConnectionError:
            self.close()
            raise LostError(f"the daemon at {self._path} closed the connection") from None
        return envelope


def _descriptors_in_reply_to(request: Message) -> int:
    match request:
        case control.CreateExecutor():
            return 1 + request.burst
        case (
            control.Allocate()
            | control.Subscribe()
            | control.Feed()
            | control.Compile()
            | control.ImportModel()
            | control.Export()
            | control.Lower()
        ):
            return 1
    return 0
