"""The graph form: what a client builds, what the TFLite reader returns and what the writer takes."""

from typing import Any

import msgspec

from tensord_shm.specs import QuantParams, Shape

ABSENT = -1
"""In place of an optional input's index."""
MAGIC = b"TNSDGRPH"
"""The first bytes of a serialised graph."""


class Tensor(msgspec.Struct, kw_only=True):
    dtype: str
    shape: Shape
    """DYNAMIC where unknown."""
    name: str = ""
    quantization: QuantParams | None = None
    data: bytes | memoryview | None = None
    """A constant's elements: little-endian, in C order."""
    default_shape: Shape | None = None
    """The sizes that a file gives for a dynamic shape."""
    variable: bool = False
    """Keeps its value from run to run."""
    sparse: bool = False
    """`data` holds only some of the elements, in a layout that this form does not describe."""


class Operation(msgspec.Struct, kw_only=True):
    op: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attributes: dict[str, Any] = {}
    intermediates: tuple[int, ...] = ()
    """Tensors that only carry the quantization of values inside the operation, as an integer LSTM has."""


class GraphForm(msgspec.Struct, kw_only=True):
    """Operations over tensors, which they name by index."""

    tensors: list[Tensor] = []
    operations: list[Operation] = []
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


def is_serialized_graph(data: bytes | memoryview) -> bool:
    return bytes(data[: len(MAGIC)]) == MAGIC
