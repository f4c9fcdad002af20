"""Messages with descriptors on a Unix stream socket. The control socket and the workers' links use it."""

import array
import socket
import struct
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from tensord_shm.errors import ProtocolError
from tensord_shm.memory import Descriptor

VERSION = 1
MAX_DESCRIPTORS = 4
MAX_REQUEST_BYTES = 1 << 20
MAX_REPLY_BYTES = 64 << 20

_HEADER = struct.Struct("<HHII")  # Version, descriptors, id, bytes of JSON.
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)

_T = TypeVar("_T")


class Message(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """On the wire, a JSON object whose "type" is the name of the class. Unknown keys are ignored."""


@dataclass(frozen=True)
class Envelope:
    id: int
    """A reply has the id of its request."""
    body: bytes
    descriptors: list[Descriptor]

    def open(self, decoder: "msgspec.json.Decoder[_T]") -> _T:
        try:
            return decoder.decode(self.body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"malformed message: {str(error)[:300]}") from None


def encode(message_id: int, message: Message, descriptors: int = 0) -> bytes:
    body = msgspec.json.encode(message)
    return _HEADER.pack(VERSION, descriptors, message_id, len(body)) + body


def send_some(sock: socket.socket, data: bytes | memoryview, descriptors: Sequence[Descriptor]) -> int:
    """One sendmsg. The descriptors go with the first byte, so pass them only until that is sent."""
    rights: list[Any] = []
    if descriptors:
        fds = array.array("i", [descriptor.fileno() for descriptor in descriptors])
        rights.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, fds))
    return sock.sendmsg([data], rights, socket.MSG_NOSIGNAL)


def send(
    sock: socket.socket, message_id: int, message: Message, descriptors: Sequence[Descriptor] = ()
) -> None:
    """Send a whole message on a blocking socket."""
    data = encode(message_id, message, len(descriptors))
    sent = send_some(sock, data, descriptors)
    if sent < len(data):
        sock.sendall(data[sent:], socket.MSG_NOSIGNAL)


class EnvelopeReader:
    """Cuts a stream into envelopes. After a ProtocolError the stream is beyond use."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._data = bytearray()
        self._descriptors: deque[Descriptor] = deque()

    def receive(self, sock: socket.socket) -> None:
        """Feed the result of one recvmsg. Raises ConnectionError at the end of the stream."""
        data, ancillary, flags, _ = sock.recvmsg(1 << 16, _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC)
        descriptors = [
            Descriptor(fd)
            for _, kind, payload in ancillary
            if kind == socket.SCM_RIGHTS
            for fd in array.array("i", payload)
        ]
        if flags & socket.MSG_CTRUNC:
            raise ProtocolError(
                f"descriptors were lost: a message had more than {MAX_DESCRIPTORS}, "
                "or the receiver is at its limit of open files (ulimit -n)"
            )
        if not data:
            raise ConnectionResetError("the peer closed the connection")
        self.feed(data, descriptors)

    def feed(self, data: bytes, descriptors: Sequence[Descriptor] = ()) -> None:
        """Call only when `pop` has returned None: then descriptors wait for at most two messages."""
        self._data += data
        self._descriptors += descriptors
        if len(self._descriptors) > 2 * MAX_DESCRIPTORS:
            raise ProtocolError("more descriptors arrived than the messages announced")

    def pop(self) -> Envelope | None:
        """The next whole message, if there is one."""
        if len(self._data) < _HEADER.size:
            return None
        version, count, message_id, length = _HEADER.unpack_from(self._data)
        if version != VERSION:
            raise ProtocolError(
                f"protocol version {version} was received, but this side speaks version {VERSION}"
            )
        if length > self._max_bytes:
            raise ProtocolError(f"a message of {length} bytes is over the limit of {self._max_bytes}")
        end = _HEADER.size + length
        if len(self._data) < end:
            return None
        if count > len(self._descriptors):
            raise ProtocolError(
                f"a message announced {count} descriptors and brought {len(self._descriptors)}"
            )
        body = bytes(self._data[_HEADER.size : end])
        del self._data[:end]
        return Envelope(message_id, body, [self._descriptors.popleft() for _ in range(count)])
