"""Functions of single floats and integers, and casts between them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import QUANTIZED
from tensord_drivers.model.refusals import UnsupportedOperationError
from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.steps.builder import Builder, loops
from tensord_drivers.runtimes.native.steps.records import DequantizeStep
from tensord_drivers.runtimes.native.steps.unquantized import CastStep, FloatMapStep, IntegerMapStep
from tensord_drivers.runtimes.native.steps.values import Value

FLOAT = ("float32",)
INDICES = ("int32", "int64")
INTEGERS = (*QUANTIZED, *INDICES, "bool")

COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
FLOAT_UNARY = (
    "ABS", "CEIL", "COS", "ELU", "ERF", "EXP", "FLOOR", "HARD_SWISH", "LOG", "LOGISTIC", "NEG", "ROUND", "RSQRT",
    "SIGN", "SIN", "SQRT", "SQUARE", "TANH",
)  # fmt: skip
FLOAT_BINARY = (
    "ADD", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "MUL", "POW", "PRELU", "SQUARED_DIFFERENCE", "SUB",
    *COMPARISONS,
)  # fmt: skip
INTEGER_UNARY = ("ABS", "LOGICAL_NOT", "NEG", "SIGN")
INTEGER_BINARY = {
    # Runtimes disagree on what narrower integers do when they overflow, which they soon would.
    **dict.fromkeys(("ADD", "DIV", "MUL", "SQUARED_DIFFERENCE", "SUB"), INDICES),
    **dict.fromkeys(("BITWISE_XOR", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "RIGHT_SHIFT"), INTEGERS),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR"), ("bool",)),
    **dict.fromkeys(COMPARISONS, INTEGERS),
}
"""With the types that each takes."""

_SHORT_RUN = 16
"""A run of fewer elements costs more to begin than it does to copy a broadcast operand out in full."""


def scalar(builder: Builder, number: float, dtype: str = "float32") -> Value:
    return builder.constant(np.array(number, dtype))


def unflipped(builder: Builder, x: Value) -> Value:
    """Stored as its own type."""
    if not x.flipped:
        return x
    copy = replace(x.like(x.shape), flipped=False)
    builder.copy(x.view(), copy.view())
    return copy


def _pair(builder: Builder, a: Value, b: Value, dtype: str) -> dict[str, Any]:
    """The fields of a step that makes a new tensor of `dtype` from two."""
    y = Value.allocate(np.broadcast_shapes(a.shape, b.shape), dtype)

    def walk(*operands: Value) -> Any:
        return loops(y.view(), *(each.view().broadcast(y.shape) for each in operands))

    if walk(a, b).sizes[-1] < _SHORT_RUN:
        a, b = (x if x.size in (1, y.size) else builder.gather(x.view().broadcast(y.shape)) for x in (a, b))
    return {"tasks": builder.threads_for(y.size), "first": a, "second": b, "output": y, "loops": walk(a, b)}


def map_floats(
    builder: Builder, function: str, a: Value, b: Value | None = None, bounds: ops.Bounds = ops.UNBOUNDED
) -> Value:
    fields = _pair(builder, a, b or a, "float32")
    builder.emit(FloatMapStep(function=f"op_{function}", low=bounds[0], high=bounds[1], **fields))
    output: Value = fields["output"]
    return output


def map_integers(builder: Builder, function: str, a: Value, b: Value | None = None, dtype: str = "") -> Value:
    """The result is of `dtype`, or else of the operands' type."""
    a = unflipped(builder, a)
    fields = _pair(builder, a, unflipped(builder, b) if b else a, dtype or a.dtype)
    output: Value = fields["output"]
    builder.emit(IntegerMapStep(function=f"op_{function}", type=a.dtype, output_type=output.dtype, **fields))
    return output


def converted(builder: Builder, x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    if "float32" not in (x.dtype, dtype):
        return map_integers(builder, "IDENTITY", x, dtype=dtype)
    y = Value.allocate(x.shape, dtype)
    fields: dict[str, Any] = {"input": x, "output": y, "count": x.size, "type": x.stored}
    tasks = builder.threads_for(x.size // 2)
    if x.dtype in QUANTIZED:
        builder.emit(DequantizeStep(tasks=tasks, zero_point=-x.offset, scale=1.0, **fields))
    else:
        builder.emit(CastStep(tasks=tasks, output_type=dtype, **fields))
    return y


def cast(node: Node, operator: ops.Cast) -> None:
    if (dtype := node.declared_output().dtype) not in FLOAT + INTEGERS:
        raise UnsupportedOperationError(f"it gives {dtype}")
    node.alias(converted(node.builder, node.input(0, FLOAT + INTEGERS), dtype))


def float_unary(node: Node, operator: ops.Unary | ops.Gelu | ops.LeakyRelu | ops.Clamp) -> None:
    builder, x = node.builder, node.input(0, FLOAT)
    match operator:
        case ops.Unary(function):
            node.alias(map_floats(builder, function, x))
        case ops.Gelu(approximate):
            node.alias(map_floats(builder, "APPROXIMATE_GELU" if approximate else "GELU", x))
        case ops.LeakyRelu(alpha):
            node.alias(map_floats(builder, "PRELU", x, scalar(builder, alpha)))
        case ops.Clamp(bounds):
            node.alias(map_floats(builder, "IDENTITY", x, bounds=bounds))


def float_binary(node: Node, operator: ops.Binary) -> None:
    builder, a, b = node.builder, node.input(0, FLOAT), node.input(1, FLOAT)
    if operator.function == "POW" and node.declared(1).data == np.float32(2).tobytes():
        y = map_floats(builder, "MUL", a, a, operator.bounds)
    else:
        y = map_floats(builder, operator.function, a, b, operator.bounds)
    node.alias(converted(builder, y, "bool") if operator.function in COMPARISONS else y)


def _bounded(builder: Builder, x: Value, bounds: ops.Bounds) -> Value:
    limits = np.iinfo(x.dtype) if x.dtype in INDICES else None
    for function, bound in zip(("MAXIMUM", "MINIMUM"), bounds, strict=True):
        if math.isfinite(bound):
            if limits is None:
                raise UnsupportedOperationError(f"it clamps {x.dtype} that is not quantized")
            whole = min(max(int(bound), limits.min), limits.max)
            x = map_integers(builder, function, x, scalar(builder, whole, x.dtype))
    return x


def integer_unary(node: Node, operator: ops.Unary | ops.Clamp) -> None:
    x = node.input(0, INTEGERS)
    if isinstance(operator, ops.Clamp):
        node.alias(_bounded(node.builder, x, operator.bounds))
    else:
        node.alias(map_integers(node.builder, operator.function, x))


def integer_binary(node: Node, operator: ops.Binary) -> None:
    a = node.input(0, INTEGER_BINARY[operator.function])
    dtype = "bool" if operator.function in COMPARISONS else a.dtype
    y = map_integers(node.builder, operator.function, a, node.input(1, (a.dtype,)), dtype)
    node.alias(_bounded(node.builder, y, operator.bounds))
