"""Functions of two quantized values, with broadcasting.

Bytes have only 65,536 pairs, so the reference's arithmetic is done for all of them while planning. The result
runs as a table or, for a sum, as a much cheaper formula once that is seen to agree on every pair.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.operators.unary import as_stored, every_value, look_up, origin, parent
from tensord_drivers.runtimes.native.steps.builder import loops
from tensord_drivers.runtimes.native.steps.fixedpoint import Integers, scale_twice, split_scale
from tensord_drivers.runtimes.native.steps.records import (
    Arithmetic,
    Line,
    Linear,
    Narrowing,
    PairLookup,
    PairProduct,
    Scale,
)
from tensord_drivers.runtimes.native.steps.values import (
    BYTES,
    QUANTIZED,
    RANGES,
    UnsupportedError,
    Value,
    require,
)
from tensord_native.packing import Array, pack_scales

T = TypeVar("T")

_MAX_PRODUCT_SHIFT = 14
"""Beyond this a vector kernel's left shift could overflow the product of two bytes."""
_OPERATIONS = {"ADD": "add", "SUB": "subtract", "MUL": "multiply"}


def _operands(node: Node, dtypes: tuple[str, ...]) -> tuple[Value, Value, Value]:
    node.expect(2)
    a = node.input(0, dtypes)
    b = node.input(1, (a.dtype,))
    pairs = list(itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))[::-1]
    require(
        all(m == n or 1 in (m, n) for m, n in pairs), f"the shapes {a.shape} and {b.shape} do not broadcast"
    )
    return a, b, node.result(tuple(map(max, pairs)), (a.dtype,))


def _walk(node: Node, a: Value, b: Value, y: Value) -> dict[str, Any]:
    return {
        "tasks": node.builder.threads_for(y.size),
        "first": a,
        "second": b,
        "output": y,
        "loops": loops(y.view(), a.view().broadcast(y.shape), b.view().broadcast(y.shape)),
    }


def _shared(node: Node, name: str, values: Sequence[Value], make: Callable[[], T]) -> T:
    """What `make` returns, made once for all operations that compute the same function."""
    kinds = tuple((value.dtype, value.flipped, value.scale, value.zero_point) for value in values)
    activation = node.attribute("fused_activation_function", "NONE")
    return node.builder.once((name, node.op, activation, kinds), make, any_operation=True)


def _tabulate(
    node: Node, a: Value, b: Value, y: Value, function: Callable[[Integers, Integers], Array]
) -> None:
    def table() -> Array:
        return as_stored(function(every_value(a)[:, None], every_value(b)), y)

    pairs = _shared(node, "pairs", (a, b, y), lambda: node.builder.constant(table()))
    node.builder.emit(PairLookup(table=pairs, **_walk(node, a, b, y)))


def _tabulate_as_unary(
    node: Node, a: Value, b: Value, y: Value, function: Callable[[Integers, Integers], Array]
) -> bool:
    """One table serves if each operand is a scalar or a function of one tensor, as in x * sigmoid(x)."""
    builder, sources = node.builder, {}
    operands: list[Callable[[], Integers]] = []
    for x in (a, b):
        source, values = origin(builder, x)
        if x.size == 1 and x.buffer.data is not None:
            operands.append(functools.partial(np.take, every_value(x), x.buffer.data))
        elif x.size == y.size:
            sources[source.buffer] = source
            operands.append(values)
    if len(operands) < 2 or len(sources) != 1:
        return False
    [source] = sources.values()
    key = parent(builder, a), parent(builder, b)
    look_up(builder, source, y, lambda: function(operands[0](), operands[1]()), key)
    return True


def _product_factor(a: Value, b: Value, y: Value) -> float:
    return float(a.scale) * float(b.scale) / float(y.scale)


def _multiply(node: Node, a: Value, b: Value, y: Value, limits: tuple[int, int]) -> bool:
    multiplier, shift = split_scale(_product_factor(a, b, y))
    if shift > _MAX_PRODUCT_SHIFT:
        return False
    instruction_set, least = node.builder.instruction_set, RANGES[y.dtype][0]
    panel = (np.full(instruction_set.product.width, number) for number in (0, multiplier, shift))
    node.builder.emit(
        PairProduct(
            scales=node.builder.table("scales", lambda: pack_scales(instruction_set, *panel)),
            first_flip=a.flip,
            second_flip=b.flip,
            first_zero=a.zero_point - least,
            second_zero=b.zero_point - least,
            narrowing=Narrowing.of(y, limits),
            **_walk(node, a, b, y),
        )
    )
    return True


def _sum_factors(a: Value, b: Value, y: Value, headroom: int) -> tuple[float, float, float]:
    """Both operands are shifted left and brought to a common scale, and their sum to the output's."""
    common = 2 * float(max(a.scale, b.scale))
    return float(a.scale) / common, float(b.scale) / common, common / (float(y.scale) * (1 << headroom))


def arithmetic(node: Node) -> None:
    a, b, y = _operands(node, QUANTIZED)
    limits = node.limits(y)
    if y.dtype == "int16":
        _arithmetic16(node, a, b, y, limits)
        return
    sign = -1 if node.op == "SUB" else 1

    def function(p: Integers, q: Integers) -> Array:
        if node.op == "MUL":
            scaled = scale_twice(p * q, _product_factor(a, b, y))
        else:
            first, second, last = _sum_factors(a, b, y, 20)
            scaled = scale_twice(scale_twice(p << 20, first) + sign * scale_twice(q << 20, second), last)
        return (scaled + y.zero_point).clip(*limits)

    def fit() -> dict[str, Any] | None:
        least = RANGES[y.dtype][0]
        codes = np.arange(256) + least
        wanted = function(codes[:, None] - a.zero_point, codes - b.zero_point) - y.zero_point
        slopes = float(a.scale) / float(y.scale), sign * float(b.scale) / float(y.scale)
        return _fit_line(wanted, slopes, limits[0] - y.zero_point, limits[1] - y.zero_point)

    if _tabulate_as_unary(node, a, b, y, function):
        return
    walk = _walk(node, a, b, y)
    contiguous = walk["loops"].first[-1] == walk["loops"].second[-1] == 1
    if contiguous and node.op == "MUL" and _multiply(node, a, b, y, limits):
        return
    if contiguous and node.op != "MUL" and (line := _shared(node, "line", (a, b, y), fit)):
        narrowed = Narrowing.of(y, limits)
        node.builder.emit(Linear(first_flip=a.flip, second_flip=b.flip, narrowing=narrowed, **line, **walk))
    else:
        _tabulate(node, a, b, y, function)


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
    return {"upper": Line(*upper), "lower": Line(*lower), "shift": shift - 15}


def _arithmetic16(node: Node, a: Value, b: Value, y: Value, limits: tuple[int, int]) -> None:
    assert a.zero_point == b.zero_point == y.zero_point == 0
    exponents = [math.log2(value.scale) for value in (a, b, y)]
    if node.attribute("pot_scale_int16") and all(abs(each - round(each)) < 1e-3 for each in exponents):
        raise UnsupportedError("it asks for int16 arithmetic by shifts alone")
    factors = (1, 1, _product_factor(a, b, y)) if node.op == "MUL" else _sum_factors(a, b, y, 15)
    first, second, last = map(Scale, *(part.tolist() for part in split_scale(factors)))
    node.builder.emit(
        Arithmetic(
            function=_OPERATIONS[node.op],
            headroom=15,
            first_scale=first,
            second_scale=second,
            output_scale=last,
            low=limits[0],
            high=limits[1],
            **_walk(node, a, b, y),
        )
    )


def prelu(node: Node) -> None:
    x, slope, y = _operands(node, BYTES)
    require(y.shape == x.shape, f"slopes of shape {slope.shape} do not fit an input of shape {x.shape}")

    def function(q: Integers, s: Integers) -> Array:
        negative = scale_twice(q * s, _product_factor(x, slope, y))
        return np.where(q >= 0, scale_twice(q, float(x.scale) / float(y.scale)), negative) + y.zero_point

    _tabulate(node, x, slope, y, function)
