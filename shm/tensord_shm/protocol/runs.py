"""The records of the run path, all little-endian. docs/reference/protocol.md describes them byte by byte.

    request   REQUEST, then the frame entries, then a port entry for each input and each output
    reply     REPLY, then each output's shape, or the JSON of a Failure

The port entries come last and hold nothing that changes from frame to frame, so both sides use their
bytes as the key to what they have prepared.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from tensord_shm.errors import ProtocolError
from tensord_shm.protocol.frames import RECORD_SIZE
from tensord_shm.specs import MAX_RANK, Shape

VERSION = 1
MAX_RECORD_BYTES = 1 << 16
TOKEN_BYTES = 16

REQUEST = struct.Struct("<BBHI16sQQ")
"""Version, kind, frame entries, frames dropped since the last request, token, sequence number, deadline."""
RUN = 0
CANCEL = 1
"""Drop the run with this sequence number, unless it has started. Answered only if no run is in flight."""
COLLECT = 2
"""Deliver the outputs that TOO_SMALL held back, into the memory that is now named."""

REPLY = struct.Struct("<BB6x16sQQQQ")
"""Version, status, token, sequence number, and when the run was queued, started and finished.

Times, like the deadline, are nanoseconds of CLOCK_MONOTONIC.
"""
OK = 0
FAILED = 1
TOO_SMALL = 2
"""The run succeeded, but an output does not fit its memory. The shapes say how much it needs."""

IDENTITY = slice(8, 32)
"""Where the token and sequence number are, in both."""

FRAME = struct.Struct(f"<II{RECORD_SIZE}s")
"""The input to fill, the memory that holds the frame, and the conversion record."""

_PORT = struct.Struct("<IQQ")
_WORD = struct.Struct("<I")


class PortEntry(NamedTuple):
    memory: int
    offset: int
    nbytes: int
    """How much of the memory the port may use."""
    shape: Shape
    """Empty for an output."""


DEFAULT_ENTRY = PortEntry(0, 0, 0, ())
"""For an optional input that the run does not give. Such entries follow the outputs', and the last may be left out."""


def encode_ports(entries: Iterable[PortEntry]) -> bytes:
    return b"".join(
        _PORT.pack(entry.memory, entry.offset, entry.nbytes) + encode_shapes([entry.shape])
        for entry in entries
    )


def decode_ports(data: bytes) -> list[PortEntry]:
    entries = []
    position = 0
    while position < len(data):
        shape, end = _decode_shape(data, position + _PORT.size)
        memory, offset, nbytes = _PORT.unpack_from(data, position)
        entries.append(PortEntry(memory, offset, nbytes, shape))
        position = end
    return entries


def encode_shapes(shapes: Iterable[Shape]) -> bytes:
    return b"".join(struct.pack(f"<{1 + len(shape)}I", len(shape), *shape) for shape in shapes)


def decode_shapes(data: bytes) -> list[Shape]:
    shapes = []
    position = 0
    while position < len(data):
        shape, position = _decode_shape(data, position)
        shapes.append(shape)
    return shapes


def _decode_shape(data: bytes, position: int) -> tuple[Shape, int]:
    try:
        (rank,) = _WORD.unpack_from(data, position)
        if rank > MAX_RANK:
            raise ProtocolError(f"a shape of rank {rank} is over the limit of {MAX_RANK}")
        return struct.unpack_from(f"<{rank}I", data, position + 4), position + 4 + 4 * rank
    except struct.error:
        raise ProtocolError("the run record ends in the middle of an entry") from None
