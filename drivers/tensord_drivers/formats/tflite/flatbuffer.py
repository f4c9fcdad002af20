"""Reading FlatBuffers that nobody has verified.

Generated accessors check no bounds, and a small file whose offsets all point at one large vector can keep
them busy for hours. Here every access is checked, and paid for from an allowance set by the file's size.
"""

from __future__ import annotations

import struct
from typing import Any

from tensord_shm.errors import InvalidModelError

MAX_TABLES = 1_000_000
_MAX_SLOTS = 32


class Flatbuffer:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        # Writers may share equal vectors and strings, so an honest file can decode to more than its size.
        self._allowance = 4 * len(data) + 65536
        self._tables_left = min(MAX_TABLES, len(data))
        self._layouts: dict[int, tuple[int, ...]] = {}

    def root(self) -> Table:
        return self.table_at(self.follow(0))

    def table_at(self, position: int) -> Table:
        self._tables_left -= 1
        if self._tables_left < 0:
            raise InvalidModelError(f"it has more tables than bytes, or more than {MAX_TABLES:,}")
        return Table(self, position)

    def follow(self, position: int) -> int:
        """Where the offset stored at `position` points."""
        distance: int = self.unpack("<I", position)[0]
        return position + distance

    def unpack(self, layout: str, position: int) -> tuple[Any, ...]:
        size = struct.calcsize(layout)
        if position < 0 or position + size > len(self.data):
            raise self._outside(position, size)
        return struct.unpack_from(layout, self.data, position)

    def field_offsets(self, position: int) -> tuple[int, ...]:
        """Where each field of the table at `position` lies within it. Tables of one layout share theirs."""
        vtable = position - self.unpack("<i", position)[0]
        if vtable not in self._layouts:
            size = self.unpack("<H", vtable)[0]
            if size < 4:
                raise InvalidModelError(f"the table at byte {position} has no layout")
            count = min(size // 2 - 2, _MAX_SLOTS)
            self._layouts[vtable] = self.unpack(f"<{count}H", vtable + 4) + (0,) * (_MAX_SLOTS - count)
        return self._layouts[vtable]

    def slice(self, start: int, length: int) -> memoryview:
        if start < 0 or start + length > len(self.data):
            raise self._outside(start, length)
        return self.data[start : start + length]

    def _outside(self, start: int, length: int) -> InvalidModelError:
        return InvalidModelError(
            f"it refers to bytes {start} to {start + length}, but has only {len(self.data)}"
        )

    def spend(self, nbytes: int) -> None:
        """Account for bytes that are about to become Python objects."""
        self._allowance -= nbytes
        if self._allowance < 0:
            raise InvalidModelError("it describes far more than it has room for")


class Table:
    """Fields are named by their slot, and types by `struct`'s codes."""

    __slots__ = ("_file", "_offsets", "position")

    def __init__(self, file: Flatbuffer, position: int) -> None:
        self._file = file
        self.position = position
        self._offsets = file.field_offsets(position)

    def has(self, slot: int) -> bool:
        return self._offsets[slot] != 0

    def field_position(self, slot: int) -> int:
        return self.position + int(self._offsets[slot])

    def scalar(self, slot: int, code: str, default: Any = 0) -> Any:
        offset = self._offsets[slot]
        return self._file.unpack("<" + code, self.position + offset)[0] if offset else default

    def table(self, slot: int) -> Table | None:
        return self._file.table_at(self._target(slot)) if self.has(slot) else None

    def tables(self, slot: int) -> list[Table]:
        return [self._file.table_at(position) for position in self._targets(slot)]

    def vector(self, slot: int, code: str) -> tuple[Any, ...]:
        start, count = self._extent(slot)
        if not count:
            return ()
        elements = self._file.unpack(f"<{count}{code}", start)
        self._file.spend(count * struct.calcsize("<" + code))
        return elements

    def blob(self, slot: int) -> memoryview:
        """A vector of bytes, without a copy."""
        return self._file.slice(*self._extent(slot))

    def string(self, slot: int) -> str:
        return self._decode(self.blob(slot))

    def strings(self, slot: int) -> list[str]:
        file = self._file
        return [self._decode(file.slice(at + 4, file.unpack("<I", at)[0])) for at in self._targets(slot)]

    def _decode(self, encoded: memoryview) -> str:
        self._file.spend(len(encoded))
        return str(encoded, "utf-8", "replace")

    def _targets(self, slot: int) -> list[int]:
        """Where each offset of a vector points."""
        start, _ = self._extent(slot)
        return [start + 4 * i + distance for i, distance in enumerate(self.vector(slot, "I"))]

    def _target(self, slot: int) -> int:
        return self._file.follow(self.field_position(slot))

    def _extent(self, slot: int) -> tuple[int, int]:
        """Where a vector's elements start, and their number. An absent vector is empty."""
        if not self._offsets[slot]:
            return 0, 0
        position = self._target(slot)
        return position + 4, self._file.unpack("<I", position)[0]
