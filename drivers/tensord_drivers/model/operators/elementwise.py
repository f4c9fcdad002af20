"""Functions of single elements, and reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from tensord_drivers.model.operators.base import UNBOUNDED, Array, Bounds, Identity, Operands, Operator
from tensord_drivers.model.refusals import require
from tensord_drivers.model.sizes import UNKNOWN, agree, axis_of, broadcast, is_known
from tensord_shm.specs import Shape

UnaryFunction = Literal[
    "ABS", "CEIL", "COS", "ELU", "ERF", "EXP", "FLOOR", "HARD_SWISH", "LOG", "LOGICAL_NOT", "LOGISTIC", "NEG",
    "ROUND", "RSQRT", "SIGN", "SIN", "SQRT", "SQUARE", "TANH",
]  # fmt: skip
BinaryFunction = Literal[
    "ADD", "ATAN2", "BITWISE_XOR", "DIV", "EQUAL", "FLOOR_DIV", "FLOOR_MOD", "GREATER", "GREATER_EQUAL", "LESS",
    "LESS_EQUAL", "LOGICAL_AND", "LOGICAL_OR", "MAXIMUM", "MINIMUM", "MUL", "NOT_EQUAL", "POW", "PRELU",
    "RIGHT_SHIFT", "SQUARED_DIFFERENCE", "SUB",
]  # fmt: skip
ReduceFunction = Literal["MEAN", "SUM", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"]


class Elementwise(Operator, frozen=True):
    """Each element of the output depends only on those at its place in the inputs, which broadcast."""

    def shape(self, op: Operands) -> Shape:
        return broadcast(*op.shapes)

    def flops(self, op: Operands, result: Shape) -> int:
        return math.prod(result)


class Unary(Elementwise, frozen=True):
    function: UnaryFunction


class Clamp(Elementwise, frozen=True):
    bounds: Bounds


class LeakyRelu(Elementwise, frozen=True):
    alpha: float = 0.0


class Gelu(Elementwise, frozen=True):
    approximate: bool = False


class Quantize(Elementwise, frozen=True):
    """From floats, or from another quantization."""


class Dequantize(Elementwise, frozen=True):
    pass


class Cast(Elementwise, frozen=True):
    """The stored numbers in the output's dtype, whatever they stand for."""

    flops = Operator.flops
    evaluate = Identity.evaluate


class Lookup(Elementwise, frozen=True):
    """Any function of one quantized value."""

    table: bytes
    """An element of the output for each value of the input's dtype, from the least up."""


def _divide(a: Array, b: Array) -> Array:
    """A quotient of integers is cut towards zero."""
    return np.asarray(
        a / b if a.dtype.kind == "f" else a // b + ((a % b != 0) & ((a < 0) != (b < 0))), a.dtype
    )


def _equal(a: Array, b: Array) -> Array:
    """Arrays of objects hold sizes. Whether an UNKNOWN one equals another is UNKNOWN, as their difference is."""
    if a.dtype != object:
        return np.asarray(a == b)
    return np.asarray(
        np.frompyfunc(lambda gap: gap if gap is UNKNOWN else int(gap == 0), 1, 1)(a - b), object
    )


def _choose(condition: int, where_true: int, where_false: int) -> int:
    return UNKNOWN if condition is UNKNOWN else where_true if condition else where_false


_ARITHMETIC: dict[BinaryFunction, Callable[[Array, Array], Array]] = {
    "ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "DIV": _divide, "EQUAL": _equal,
}  # fmt: skip


class Binary(Elementwise, frozen=True):
    arity = (2, 2)

    function: BinaryFunction
    bounds: Bounds = UNBOUNDED
    by_shifts: bool = False
    """Whether int16 operands whose scales are powers of two are aligned by shifts alone."""

    def evaluate(self, op: Operands, arrays: Sequence[Array], result: Shape) -> Array | None:
        known = self.function in _ARITHMETIC and self.bounds == UNBOUNDED
        return _ARITHMETIC[self.function](*arrays) if known else None


class Select(Elementwise, frozen=True):
    """(condition, where true, where false)"""

    arity = (3, 3)

    def evaluate(self, op: Operands, arrays: Sequence[Array], result: Shape) -> Array | None:
        if arrays[0].dtype == object:
            return np.asarray(np.frompyfunc(_choose, 3, 1)(*arrays), object)
        return np.where(*arrays) if arrays[0].dtype == bool else None


class SelectRows(Select, frozen=True):
    """Nothing broadcasts, but a condition that is a vector chooses along the first axis."""

    def shape(self, op: Operands) -> Shape:
        result, rank = agree(op.shapes[1], op.shapes[2]), len(op.shapes[0])
        agree(op.shapes[0], result[:rank] if rank < 2 else result)
        return result

    evaluate = Operator.evaluate


class Softmax(Operator, frozen=True):
    """Along the last axis, of the input times `beta`."""

    beta: float = 1.0

    def shape(self, op: Operands) -> Shape:
        axis_of(-1, len(op.shapes[0]))
        return op.shapes[0]

    flops = Elementwise.flops


class _Reduction(Operator, kw_only=True, frozen=True):
    """(x, axes)"""

    arity = (2, 2)
    sizing = (1,)

    keep_dims: bool = False

    def axes(self, op: Operands) -> list[int]:
        return sorted({axis_of(axis, len(op.shapes[0])) for axis in op.integers(1)})

    def shape(self, op: Operands) -> Shape:
        x, given = op.shapes[0], op.integers(1)
        if not is_known(given):
            return (UNKNOWN,) * (len(x) if self.keep_dims else len(x) - len(given))
        axes = self.axes(op)
        return tuple(1 if i in axes else size for i, size in enumerate(x) if self.keep_dims or i not in axes)

    def flops(self, op: Operands, result: Shape) -> int:
        return math.prod(op.shapes[0])


class Reduce(_Reduction, frozen=True):
    function: ReduceFunction

    def evaluate(self, op: Operands, arrays: Sequence[Array], result: Shape) -> Array | None:
        is_product = self.function == "REDUCE_PROD"
        return np.prod(arrays[0], tuple(self.axes(op)), keepdims=True).reshape(result) if is_product else None


class ArgExtreme(_Reduction, frozen=True):
    """The index of the first extreme along one axis."""

    function: Literal["ARG_MAX", "ARG_MIN"]

    def shape(self, op: Operands) -> Shape:
        op.integers(1, 1)
        return super().shape(op)


class TopK(Operator, frozen=True):
    """(x, k): the largest along the last axis in descending order, and their indices."""

    arity = (2, 2)
    sizing = (1,)

    def shape(self, op: Operands) -> list[Shape]:
        x, (k,) = op.shapes[0], op.integers(1, 1)
        require(not (k > x[-1] or k < 1), f"cannot take the largest {k} of {x[-1]} values")
        return [(*x[:-1], k)] * 2
