"""The form in which a client records a graph, in the operations of `operations`."""

from typing import Any

import msgspec

from tensord_shm.specs import QuantParams, Shape

MAGIC = b"TNSDGRPH"
"""The first bytes of a serialised graph."""


class RecordedTensor(msgspec.Struct, kw_only=True):
    dtype: str
    shape: Shape
    """DYNAMIC where unknown."""
    name: str = ""
    quantization: QuantParams | None = None
    data: bytes | memoryview | None = None
    """A constant's elements: little-endian, in C order."""
    default_shape: Shape | None = None
    """The sizes that a dynamic input starts with."""


class RecordedOperation(msgspec.Struct, kw_only=True):
    op: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attributes: dict[str, Any] = {}


class RecordedGraph(msgspec.Struct, kw_only=True):
    """Operations over tensors, which they name by index."""

    tensors: list[RecordedTensor] = []
    operations: list[RecordedOperation] = []
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


def is_serialized_graph(data: bytes | memoryview) -> bool:
    return bytes(data[: len(MAGIC)]) == MAGIC
