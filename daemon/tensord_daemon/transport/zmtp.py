"""ZeroMQ's wire protocol, ZMTP 3.0 without authentication, as a ROUTER speaks it. It knows no socket.

Each side sends a greeting of 64 bytes and then frames. A frame is a byte of flags, a length, and a body. It
is either a command or one part of a message. The specification is at https://rfc.zeromq.org/spec/23/.
"""

from typing import Any

from tensord_shm.errors import ProtocolError

Part = bytes | memoryview

MAX_PARTS = 16
"""Of one message. A run record has one, and Frigate's messages have three."""

_INBOX_BYTES = 1024
"""Decoded at a time, so that a flood of small messages on one connection delays no other for long."""
_SMALL_BODY_BYTES = 256 << 10
"""More than a worker accepts, which therefore needs no numpy for its sockets."""
_GROWTH_BYTES = 8 << 20
"""The most memory that is taken for a frame ahead of its bytes."""

_MORE, _LONG, _COMMAND = 1, 2, 4
"""A frame's flags: another part follows, the length has eight bytes and not one, it is a command."""
_IN_GREETING = 0x100
"""Stands for the flags while the greeting arrives, which is read like the body of a frame."""
_GREETING = b"\xff" + bytes(8) + b"\x7f" + b"\x03\x00" + b"NULL".ljust(52, b"\0")
_SIGNATURE_END, _MAJOR_VERSION, _MECHANISM = 9, 10, slice(12, 32)
_PING, _PONG = b"\x04PING", b"\x04PONG"
_PING_CONTEXT = slice(7, 23)


def _frame(flags: int, body: bytes) -> bytes:
    if len(body) < 256:
        return b"%c%c%b" % (flags, len(body), body)
    return b"%c%b%b" % (flags | _LONG, len(body).to_bytes(8, "big"), body)


OPENING = _GREETING + _frame(_COMMAND, b"\x05READY\x0bSocket-Type\0\0\0\x06ROUTER")
"""What to send to a peer that has just connected."""


def encode(*parts: bytes) -> bytes:
    data = b""
    for part in parts[:-1]:
        data += _frame(_MORE, part)
    return data + _frame(0, parts[-1])


def _new_body(nbytes: int) -> memoryview:
    """A large one is no bytearray, since filling that with zeros would add a tenth to the time of its frame."""
    if nbytes <= _SMALL_BODY_BYTES:
        return memoryview(bytearray(nbytes))
    import numpy as np

    return np.empty(nbytes, np.uint8).data


def _grown(large_body: memoryview, nbytes: int) -> memoryview:
    array: Any = large_body.obj
    large_body.release()
    array.resize(nbytes, refcheck=False)
    return memoryview(array)


class ZmtpDecoder:
    """Turns the bytes of one connection into messages: receive into `room()`, and then call `advance`."""

    __slots__ = (
        "_body",
        "_filled",
        "_flags",
        "_header",
        "_inbox",
        "_length",
        "_max_message_bytes",
        "_parts",
        "pong",
    )

    def __init__(self, max_message_bytes: int) -> None:
        self._max_message_bytes = max_message_bytes
        self._inbox = memoryview(bytearray(_INBOX_BYTES))
        self._header = b""
        """The start of a frame whose length has not arrived yet."""
        self._parts: list[Part] = []
        """Those of the present message that have arrived whole."""
        self._body: memoryview | None = _new_body(len(_GREETING))
        """Of a frame that has begun and not ended. The rest of it is received straight into this."""
        self._flags, self._length, self._filled = _IN_GREETING, len(_GREETING), 0
        self.pong = b""
        """The answer to the peer's latest heartbeat, for the caller to send and to reset."""

    def held_bytes(self) -> int:
        """The memory that it holds for a message that has not arrived whole."""
        body = 0 if self._body is None else len(self._body)
        return body + (sum(map(len, self._parts)) if self._parts else 0)

    def room(self) -> memoryview:
        """Where the next bytes go. Keep no reference to it."""
        return self._inbox if self._body is None else self._body[self._filled :]

    def advance(self, received: int) -> list[list[Part]]:
        """The messages that are now complete. Raises ProtocolError, after which the connection must end."""
        messages: list[list[Part]] = []
        if (body := self._body) is None:
            self._split(self._header + self._inbox[:received], messages)
            return messages
        self._filled += received
        if self._filled == self._length:
            self._body = None
            self._end_frame(self._flags, body, messages)
        elif self._filled == len(body):
            self._body = _grown(body, min(self._length, len(body) + _GROWTH_BYTES))
        return messages

    def _split(self, data: bytes, messages: list[list[Part]]) -> None:
        position, end = 0, len(data)
        while position < end:
            flags = data[position]
            start = position + (9 if flags & _LONG else 2)
            if start > end:
                break
            length = int.from_bytes(data[position + 1 : start], "big")
            if self._parts or length > self._max_message_bytes:
                self._check_limits(length)
            position = start + length
            if position <= end:
                self._end_frame(flags, data[start:position], messages)
            else:
                self._flags, self._length, self._filled = flags, length, end - start
                self._body = _new_body(min(length, _GROWTH_BYTES))
                self._body[: self._filled] = data[start:]
        self._header = data[position:]

    def _end_frame(self, flags: int, body: Part, messages: list[list[Part]]) -> None:
        if flags & (_COMMAND | _IN_GREETING):
            self._read_command(flags, body)
            return
        self._parts.append(body)
        if not flags & _MORE:
            messages.append(self._parts)
            self._parts = []

    def _check_limits(self, length: int) -> None:
        if len(self._parts) >= MAX_PARTS:
            raise ProtocolError(f"its message has more than {MAX_PARTS} parts")
        if self.held_bytes() + length > self._max_message_bytes:
            raise ProtocolError(f"its message has more than {self._max_message_bytes} bytes")

    def _read_command(self, flags: int, body: Part) -> None:
        """The peer's READY needs no attention: it is the peer that checks whether the socket types match."""
        if flags == _IN_GREETING:
            is_zmtp_3 = body[0] == 0xFF and body[_SIGNATURE_END] & 1 and body[_MAJOR_VERSION] >= 3
            if not is_zmtp_3 or body[_MECHANISM] != _GREETING[_MECHANISM]:
                raise ProtocolError("it does not speak ZMTP 3 without authentication, as ZeroMQ 4 does")
        elif body[: len(_PING)] == _PING:
            self.pong = _frame(_COMMAND, _PONG + body[_PING_CONTEXT])
