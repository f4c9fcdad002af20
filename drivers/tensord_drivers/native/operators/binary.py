"""Functions of two quantized values, with broadcasting.

Bytes have only 65,536 pairs, so the reference's arithmetic is done for all of them while planning. The result
runs as a table or, for a sum, as a much cheaper formula once that is seen to agree on every pair.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensord_drivers.native.builder import loops
from tensord_drivers.native.fixedpoint import Integers, scale_twice, split_scale
from tensord_drivers.native.node import Node, narrowing
from tensord_drivers.native.operators.unary import as_stored, every_value
from tensord_drivers.native.values import (
    BYTES,
    QUANTIZED,
    RANGES,
    UnsupportedError,
    Value,
    require,
)
from tensord_native import engine
from tensord_native.packing import Array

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


def _tabulate(
    node: Node, a: Value, b: Value, y: Value, function: Callable[[Integers, Integers], Array]
) -> None:
    def table() -> Array:
        return as_stored(function(every_value(a)[:, None] - a.zero_point, every_value(b) - b.zero_point), y)

    node.builder.emit("pair_lookup", table=node.builder.table("pairs", table), **_walk(node, a, b, y))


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
            scaled = scale_twice(p * q, a.scale * b.scale / y.scale)
        else:
            first, second, last = _sum_factors(a, b, y, 20)
            scaled = scale_twice(scale_twice(p << 20, first) + sign * scale_twice(q << 20, second), last)
        return (scaled + y.zero_point).clip(*limits)

    def fit() -> dict[str, int] | None:
        least = RANGES[y.dtype][0]
        codes = np.arange(256) + least
        wanted = function(codes[:, None] - a.zero_point, codes - b.zero_point) - y.zero_point
        slopes = float(a.scale) / float(y.scale), sign * float(b.scale) / float(y.scale)
        return _fit_line(wanted, slopes, limits[0] - y.zero_point, limits[1] - y.zero_point)

    walk = _walk(node, a, b, y)
    contiguous = walk["loops"]["first"][-1] == walk["loops"]["second"][-1] == 1
    if node.op != "MUL" and contiguous and (line := node.builder.once("line", fit)):
        narrowed = narrowing(y, limits, y.zero_point)
        node.builder.emit("linear", first_flip=a.flip, second_flip=b.flip, narrowing=narrowed, **line, **walk)
    else:
        _tabulate(node, a, b, y, function)


def _fit_line(wanted: Integers, slopes: tuple[float, float], low: int, high: int) -> dict[str, int] | None:
    """Integers with clamp((i * first_factor + j * second_factor + bias) >> shift) == wanted[i, j], if any lie
    next to the real slopes."""
    shift = 22 - math.frexp(max(map(abs, slopes)) * 1.001)[1]
    if not 1 <= shift <= 30:
        return None
    # Each pair confines the sum to an interval, open on the side where the result is clamped.
    floors = np.where(wanted > low, wanted << shift, -(1 << 40))
    ceilings = np.where(wanted < high, ((wanted + 1) << shift) - 1, 1 << 40)
    codes = np.arange(256)
    nearest = [round(math.ldexp(slope, shift)) for slope in slopes]
    for nudges in itertools.product((0, -1, 1), repeat=2):
        first, second = (factor + nudge for factor, nudge in zip(nearest, nudges, strict=True))
        sums = np.add.outer(codes * first, codes * second)
        bias = int((floors - sums).max())
        if bias <= (ceilings - sums).min() and max(abs(bias + sums.min()), abs(bias + sums.max())) < 1 << 31:
            return {"first_factor": first, "second_factor": second, "bias": bias, "shift": shift}
    return None


def _arithmetic16(node: Node, a: Value, b: Value, y: Value, limits: tuple[int, int]) -> None:
    assert a.zero_point == b.zero_point == y.zero_point == 0
    exponents = [math.log2(value.scale) for value in (a, b, y)]
    if node.attribute("pot_scale_int16") and all(abs(each - round(each)) < 1e-3 for each in exponents):
        raise UnsupportedError("it asks for int16 arithmetic by shifts alone")
    factors = (1, 1, float(a.scale * b.scale / y.scale)) if node.op == "MUL" else _sum_factors(a, b, y, 15)
    first, second, last = zip(*(part.tolist() for part in split_scale(factors)), strict=True)
    node.builder.emit(
        "arithmetic",
        operation=engine.constant(_OPERATIONS[node.op]),
        headroom=15,
        first_scale=first,
        second_scale=second,
        output_scale=last,
        low=limits[0],
        high=limits[1],
        **_walk(node, a, b, y),
    )


def prelu(node: Node) -> None:
    x, slope, y = _operands(node, BYTES)
    require(y.shape == x.shape, f"slopes of shape {slope.shape} do not fit an input of shape {x.shape}")

    def function(q: Integers, s: Integers) -> Array:
        negative = scale_twice(q * s, x.scale * slope.scale / y.scale)
        return np.where(q >= 0, scale_twice(q, x.scale / y.scale), negative) + y.zero_point

    _tabulate(node, x, slope, y, function)
