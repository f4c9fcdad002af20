"""What all operators have in common, and the one that stands for those that the table lacks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
from numpy.typing import NDArray

from tensord_drivers.model.refusals import MalformedError, RefusalError
from tensord_drivers.model.sizes import UNKNOWN
from tensord_shm.specs import Shape

Array = NDArray[Any]

ANY_NUMBER = 1 << 31
"""Of inputs, none of which may be absent."""
MAX_TRACKED = 256
"""The longest integer tensor whose elements can decide a shape."""

Bounds = tuple[float, float]
"""The reals to which a result is clamped: a fused activation."""
UNBOUNDED: Bounds = (-math.inf, math.inf)
RELU: Bounds = (0.0, math.inf)
RELU6: Bounds = (0.0, 6.0)

Rounding = Literal["fixed_point", "nearest_even"]
"""How a quantized result is found: by the integer arithmetic of TFLite's reference kernels, or as ONNX says,
by computing with the reals and rounding once, ties to even."""


class Operands(NamedTuple):
    """What a shape rule sees. Any size or element may be UNKNOWN."""

    shapes: Sequence[Shape]
    """Of each input. An absent one has ()."""
    elements: Sequence[tuple[int, ...] | None]
    """Of each short integer input, as far as they are known before a run."""
    output_count: int

    def integers(self, index: int, count: int | None = None) -> tuple[int, ...]:
        """An input's elements, of which there must be `count`."""
        length = math.prod(self.shapes[index])
        if not 0 <= length <= MAX_TRACKED or (count is not None and length != count):
            wanted = "a short list of" if count is None else count
            raise MalformedError(f"an operand of the shape {self.shapes[index]} must hold {wanted} integers")
        return self.elements[index] or (UNKNOWN,) * length


class Operator(msgspec.Struct, frozen=True, kw_only=True):
    """Unless it says otherwise, an operator has one input, and one output of the same shape, and is free."""

    arity: ClassVar[tuple[int, int]] = (1, 1)
    """The fewest and the most inputs."""
    sizing: ClassVar[tuple[int, ...]] = ()
    """The inputs whose values decide the shapes of the outputs."""

    rounding: Rounding = "fixed_point"

    def shape(self, op: Operands) -> Shape | list[Shape]:
        """Of the output, or of each output. Raises MalformedError if the operands do not fit."""
        return op.shapes[0]

    def multiply_adds(self, op: Operands, result: Shape) -> int:
        """Of a convolution or a matrix product."""
        return 0

    def flops(self, op: Operands, result: Shape) -> int:
        """Two for a multiply-add, and one for each element of a function, a window or a reduction."""
        return 2 * self.multiply_adds(op, result)

    def evaluate(self, op: Operands, arrays: Sequence[Array], result: Shape) -> Array | None:
        """The output, for an operator that shapes or constants are computed with. Arrays may hold UNKNOWN."""
        return None


class Identity(Operator, frozen=True):
    """The same stored elements, which the output may read with another quantization."""

    def evaluate(self, op: Operands, arrays: Sequence[Array], result: Shape) -> Array | None:
        return arrays[0].reshape(result)


class Opaque(Operator, frozen=True):
    """An operator that the table lacks, or cannot describe as the file uses it. Its shapes are estimated."""

    name: str
    options: Mapping[str, Any] = {}
    """In the words of its format, which can write them back."""
    sized_by: tuple[int, ...] | None = None
    """What `sizing` is to other operators, or None if there is no telling."""
    calls: tuple[int, ...] = ()
    """The subgraphs that it runs each time."""
    chooses: bool = False
    """Whether it runs only one of those."""
    refusal: RefusalError | None = None
    """Why it is opaque, if its kind is known."""

    def shape(self, op: Operands) -> Shape | list[Shape]:
        raise NotImplementedError
