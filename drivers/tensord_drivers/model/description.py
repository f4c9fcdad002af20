"""The records that describe a model. Images are NHWC, and operations name tensors by their index."""

from typing import NamedTuple

import msgspec
import numpy as np

from tensord_drivers.model.operators import Array, Operator
from tensord_shm.specs import DYNAMIC, QuantParams, Shape

MAX_OPERATIONS = 100_000
"""Of a subgraph that a reader builds or a pass rewrites."""
ABSENT = -1
"""In place of an optional input's index."""


class Tensor(msgspec.Struct, kw_only=True):
    dtype: str
    shape: Shape
    """DYNAMIC where unknown. Of a computed tensor, this is only the file's claim until shapes are settled."""
    name: str = ""
    quantization: QuantParams | None = None
    data: bytes | memoryview | None = None
    """A constant's elements: little-endian, in C order."""
    default_shape: Shape | None = None
    """Sizes for a dynamic shape."""
    variable: bool = False
    """Keeps its value from run to run."""
    sparse: bool = False
    """`data` holds only some of the elements, in a layout that is not described here."""

    @classmethod
    def constant(cls, array: Array, quantization: QuantParams | None = None, name: str = "") -> "Tensor":
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        return cls(dtype=array.dtype.name, shape=array.shape, name=name, quantization=quantization, data=data)

    @property
    def array(self) -> Array:
        """A view of a dense constant."""
        assert self.data is not None
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    @property
    def usual_shape(self) -> Shape:
        """The shape until an input is resized."""
        return self.default_shape or tuple(map(abs, self.shape))


class Origin(NamedTuple):
    """An operator of the file, in the file's words. Several operations may stand for it."""

    position: int = 0
    kind: str = ""
    name: str = ""


class Operation(msgspec.Struct):
    operator: Operator
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    origin: Origin = Origin()
    intermediates: tuple[int, ...] = ()
    """Tensors that only carry the quantization of values inside the operation, as an integer LSTM has."""


class Subgraph(msgspec.Struct, kw_only=True):
    tensors: list[Tensor] = []
    operations: list[Operation] = []
    """In the order in which they run."""
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    origins: tuple[Origin, ...] = ()
    """Every operator of the file, in its order, whether or not an operation stands for it."""

    @property
    def resizable(self) -> bool:
        return any(DYNAMIC in self.tensors[index].shape for index in self.inputs)

    def producers(self) -> dict[int, Operation]:
        """The operation that writes each computed tensor."""
        return {index: operation for operation in self.operations for index in operation.outputs}


class EntryPoint(NamedTuple):
    """A subgraph that a client may call, with a name for each of its inputs and outputs."""

    name: str
    subgraph: int
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    stale: bool = False
    """Whether the file's own list of these ports points at other tensors, and would mislead a runtime."""


class Model(msgspec.Struct, frozen=True, kw_only=True):
    """Every index is in range, and a dense constant of a dtype in ITEM_SIZES has exactly its shape's bytes.

    A reader promises no more: operations may still be out of order, or not fit their tensors.
    """

    subgraphs: tuple[Subgraph, ...]
    entry_points: tuple[EntryPoint, ...]
    """At least one. The first is the default."""
