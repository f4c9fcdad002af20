"""Walks over a protobuf message without reading what its fields hold, which the protobuf library cannot do."""

from collections.abc import Iterator
from typing import NamedTuple

VARINT, LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
"""By wire type, as the two above are."""
_LONGEST_VARINT = 10


class Field(NamedTuple):
    number: int
    whole: memoryview
    """With its tag and its length."""
    content: memoryview
    """Of a string or a message."""
    integer: int
    """Of a varint, read as an int64."""


def fields(message: memoryview) -> Iterator[Field]:
    """Raises ValueError where the message is damaged."""
    position = 0
    while position < len(message):
        start = position
        tag, position = _read_varint(message, position)
        kind, length, integer = tag & 7, 0, 0
        if kind == VARINT:
            integer, position = _read_varint(message, position)
            integer -= integer >> 63 << 64
        elif kind == LENGTH_DELIMITED:
            length, position = _read_varint(message, position)
        elif kind not in _FIXED_BYTES:
            raise ValueError(f"a field has the unknown wire type {kind}")
        position += length + _FIXED_BYTES.get(kind, 0)
        if position > len(message):
            raise ValueError("it ends in the middle of a field")
        yield Field(tag >> 3, message[start:position], message[position - length : position], integer)


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise ValueError("a number has no end")
