"""Functions of two quantized values, with broadcasting.

Bytes have only 65,536 pairs, so the operator's arithmetic is done for all of them while planning. The result
runs as a table or, for a sum, as a much cheaper formula once that is seen to agree on every pair.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import (
    BYTES,
    QUANTIZED,
    RANGES,
    function_of,
    product_factor,
    sum_factors,
)
from tensord_drivers.model.fixedpoint import Integers, split_scale
from tensord_drivers.model.refusals import UnsupportedOperationError, require
from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.operators.unary import as_stored, every_pattern
from tensord_drivers.runtimes.native.steps.builder import Builder, loops
from tensord_drivers.runtimes.native.steps.records import (
    ArithmeticStep,
    LinearStep,
    LinearTerms,
    Narrowing,
    PairLookupStep,
    PairProductStep,
    Scale,
)
from tensord_drivers.runtimes.native.steps.values import Value
from tensord_native.packing import pack_scales

_MAX_PRODUCT_SHIFT = 14
"""Beyond this a vector kernel's left shift could overflow the product of two bytes."""
_MIN_RUN = 16
"""Broadcasting that leaves shorter runs than this keeps the vector kernels from their work."""
_MAX_REPEATED = 1 << 18
_OPERATIONS = {"ADD": "add", "SUB": "subtract", "MUL": "multiply"}


def arithmetic(node: Node, operator: ops.Binary) -> None:
    builder, a = node.builder, node.input(0, QUANTIZED)
    b, y = node.input(1, (a.dtype,)), node.result((a.dtype,))
    require(
        operator.function != "PRELU" or y.shape == a.shape, f"slopes of shape {b.shape} do not fit {a.shape}"
    )
    steps = loops(y.view(), a.view().broadcast(y.shape), b.view().broadcast(y.shape))
    if steps.sizes[-1] < _MIN_RUN <= y.size <= _MAX_REPEATED:
        a, b = (_repeated(builder, operand, y) for operand in (a, b))
        steps = loops(y.view(), a.view().broadcast(y.shape), b.view().broadcast(y.shape))
    walk: dict[str, Any] = {
        "tasks": builder.threads_for(y.size),
        "first": a,
        "second": b,
        "output": y,
        "loops": steps,
    }
    limits = y.scaling.limits(operator)
    if y.dtype == "int16" and operator.function in _OPERATIONS and operator.rounding == "fixed_point":
        builder.emit(_arithmetic16(operator, a, b, y, walk))
        return
    function = function_of(operator, (a.scaling, b.scaling), y.scaling)
    if function is None or y.dtype not in BYTES:
        raise UnsupportedOperationError(f"it takes {y.dtype}")

    def shared(make: Callable[[], Any]) -> Any:
        """What `make` returns, made once for all operations that compute the same function."""
        kinds = tuple((value.scaling, value.flipped) for value in (a, b, y))
        return builder.once((make.__name__, operator, kinds), make, any_operation=True)

    def line() -> dict[str, Any] | None:
        wanted = function(a.scaling.every_value()[:, None], b.scaling.every_value())
        sign = -1 if operator.function == "SUB" else 1
        slopes = float(a.scale) / float(y.scale), sign * float(b.scale) / float(y.scale)
        return _fit_line(wanted, slopes, limits[0] - y.zero_point, limits[1] - y.zero_point)

    def pairs() -> Value:
        results = function(every_pattern(a)[:, None] - a.zero_point, every_pattern(b) - b.zero_point)
        return builder.constant(as_stored(results + y.zero_point, y))

    contiguous = steps.first[-1] == steps.second[-1] == 1
    if contiguous and operator.function == "MUL" and (product := _product(builder, operator, a, b, y, walk)):
        builder.emit(product)
    elif contiguous and operator.function in ("ADD", "SUB") and (numbers := shared(line)):
        narrowed = Narrowing.of(y, limits)
        builder.emit(LinearStep(first_flip=a.flip, second_flip=b.flip, narrowing=narrowed, **numbers, **walk))
    else:
        builder.emit(PairLookupStep(table=shared(pairs), **walk))


def _repeated(builder: Builder, operand: Value, y: Value) -> Value:
    """A constant is broadcast ahead of time."""
    if operand.buffer.data is None or operand.size == y.size:
        return operand
    constant = builder.constant(
        np.broadcast_to(operand.buffer.data.view(operand.dtype).reshape(operand.shape), y.shape)
    )
    return replace(operand, buffer=constant.buffer, shape=y.shape)


def _product(
    builder: Builder, operator: ops.Binary, a: Value, b: Value, y: Value, walk: dict[str, Any]
) -> PairProductStep | None:
    factor, even = product_factor(a.scaling, b.scaling, y.scaling), operator.rounding == "nearest_even"
    multiplier, shift = split_scale(factor)
    if shift > _MAX_PRODUCT_SHIFT:
        return None
    instruction_set, least = builder.instruction_set, RANGES[y.dtype][0]
    numbers = (0, np.float32(factor), 0) if even else (0, multiplier, shift)
    panel = (np.full(instruction_set.product.width, number) for number in numbers)
    return PairProductStep(
        scales=builder.table("scales", lambda: pack_scales(instruction_set, *panel)),
        first_flip=a.flip,
        second_flip=b.flip,
        first_zero=a.zero_point - least,
        second_zero=b.zero_point - least,
        narrowing=Narrowing.of(y, y.scaling.limits(operator), "round_even" if even else "round_twice"),
        **walk,
    )


def _fit_line(wanted: Integers, slopes: tuple[float, float], low: int, high: int) -> dict[str, Any] | None:
    """A td_linear's numbers, with the real slopes, if some bias makes it give `wanted` for every pair."""
    shift = 30 - math.frexp(max(map(abs, slopes)) * 1.001)[1]
    if not 16 <= shift <= 36:
        return None
    first, second = (round(math.ldexp(slope, shift)) for slope in slopes)
    lowest = (wanted << shift) - np.add.outer(np.arange(256) * first, np.arange(256) * second)
    # Each pair confines the bias to an interval, which is open on the side where the result is clamped.
    bias = int(lowest.max(where=wanted > low, initial=-(1 << 45)))
    if bias >= int(lowest.min(where=wanted < high, initial=1 << 45)) + (1 << shift):
        return None
    upper, lower = zip(*(divmod(number, 1 << 15) for number in (first, second, bias)), strict=True)
    return {"upper": LinearTerms(*upper), "lower": LinearTerms(*lower), "shift": shift - 15}


def _arithmetic16(operator: ops.Binary, a: Value, b: Value, y: Value, walk: dict[str, Any]) -> ArithmeticStep:
    exponents = [math.log2(value.scale) for value in (a, b, y)]
    if operator.by_shifts and all(abs(each - round(each)) < 1e-3 for each in exponents):
        raise UnsupportedOperationError("it asks for int16 arithmetic by shifts alone")
    scalings = a.scaling, b.scaling, y.scaling
    factors = (1, 1, product_factor(*scalings)) if operator.function == "MUL" else sum_factors(*scalings, 15)
    first, second, last = map(Scale, *(part.tolist() for part in split_scale(factors)))
    low, high = y.scaling.limits(operator)
    return ArithmeticStep(
        function=_OPERATIONS[operator.function],
        headroom=15,
        first_scale=first,
        second_scale=second,
        output_scale=last,
        low=low,
        high=high,
        **walk,
    )
