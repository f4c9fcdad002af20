"""Functions of one quantized value. Each is worked out for every input while planning, and run as a table."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.steps import fixedpoint
from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.fixedpoint import Integers, round_away, scale_twice
from tensord_drivers.runtimes.native.steps.records import Dequantize, Lookup, Quantize, Range
from tensord_drivers.runtimes.native.steps.values import (
    BYTES,
    QUANTIZED,
    RANGES,
    Buffer,
    UnsupportedError,
    Value,
)
from tensord_native.packing import Array


def _values(patterns: Array, x: Value) -> Integers:
    return np.asarray(patterns.view(x.stored), np.int64) - x.stored_zero


def every_value(x: Value) -> Integers:
    """What each bit pattern of a stored element stands for, less the zero point."""
    return _values(np.arange(1 << (8 * x.itemsize), dtype=f"u{x.itemsize}"), x)


def as_stored(results: Array, output: Value) -> Array:
    clamped = np.nan_to_num(results).clip(*RANGES[output.dtype])
    return np.asarray(clamped - output.offset).astype(output.stored)


def origin(builder: Builder, x: Value) -> tuple[Value, Callable[[], Integers]]:
    """The tensor of which `x` is a function, perhaps itself, and `x` for each of that one's bit patterns."""
    if x.buffer not in builder.lookups:
        return x, lambda: every_value(x)
    source, table = builder.lookups[x.buffer]
    return source, lambda: _values(table.view().array(), x)


def parent(builder: Builder, x: Value) -> Buffer | None:
    """The table that `origin` goes by. Another shape can change it, so it is part of a later table's key."""
    return builder.lookups[x.buffer][1].buffer if x.buffer in builder.lookups else None


def look_up(
    builder: Builder, source: Value, output: Value, results: Callable[[], Array], key: Hashable
) -> None:
    """`results` gives the output for each bit pattern of the source, yet to be clamped."""
    # How the source is stored can change with the shapes: a transpose that moves nothing leaves it as it was.
    table = builder.table(("lookup", source.stored, key), lambda: as_stored(results(), output))
    builder.lookups[output.buffer] = source, table
    builder.emit(
        Lookup(
            tasks=builder.threads_for(output.size // 2),
            input=source,
            output=output,
            table=table,
            count=output.size,
            input_bytes=source.itemsize,
            output_bytes=output.itemsize,
        )
    )


def tabulate(
    builder: Builder, x: Value, output: Value, function: Callable[[Integers], Array], key: Hashable = None
) -> None:
    """`function` takes the elements less their zero point. A chain of functions becomes one table."""
    source, values = origin(builder, x)
    look_up(builder, source, output, lambda: function(values()), (key, parent(builder, x)))


def _operands(node: Node, dtypes: tuple[str, ...]) -> tuple[Value, Value]:
    node.expect(1)
    x = node.input(0, dtypes)
    return x, node.result(x.shape, (x.dtype,))


def relu(node: Node) -> None:
    x, y = _operands(node, QUANTIZED)
    limits = node.limits(y, node.op)
    tabulate(
        node.builder,
        x,
        y,
        lambda q: (scale_twice(q, float(x.scale) / float(y.scale)) + y.zero_point).clip(*limits),
    )


def leaky_relu(node: Node) -> None:
    x, y = _operands(node, QUANTIZED)
    slope = float(x.scale) * node.attribute("alpha", 0.0) / float(y.scale)

    def function(q: Integers) -> Array:
        negative = scale_twice(q, abs(slope)) * (-1 if slope < 0 else 1)
        return np.where(q >= 0, scale_twice(q, float(x.scale) / float(y.scale)), negative) + y.zero_point

    tabulate(node.builder, x, y, function)


def sigmoid(node: Node) -> None:
    x, y = _operands(node, BYTES)

    def function(q: Integers) -> Array:
        # Rounding a double gives the same float on every CPU, which single-precision libraries do not.
        reals = (q.astype(np.float32) * x.scale).astype(np.float64)
        results: Array
        if node.op == "TANH":
            results = np.tanh(reals).astype(np.float32)
        else:
            results = 1 / (1 + np.exp(-reals).astype(np.float32))
        return round_away(results * (np.float32(1) / y.scale)) + y.zero_point

    tabulate(node.builder, x, y, function)


def hard_swish(node: Node) -> None:
    """x * relu6(x + 3) / 6 in 16-bit fixed point."""
    x, y = _operands(node, BYTES)

    def split(real: np.float32) -> tuple[int, int]:
        multiplier, shift = map(int, fixedpoint.split_scale(real))
        return min((multiplier + (1 << 15)) >> 16, 32767), shift

    fine_scale = x.scale / np.float32(128)
    output_multiplier, output_shift = split(fine_scale / y.scale)
    gate_multiplier, gate_shift = split(fine_scale / np.float32(3 / 32768))
    if output_shift > 0:
        raise UnsupportedError("its input's scale is more than 128 times its output's")

    def function(q: Integers) -> Array:
        fine = q << 7
        gate = fixedpoint.saturate(fine << max(gate_shift - 1, 0), 16)
        gate = fixedpoint.multiply_high(gate, gate_multiplier, 16)
        gate = (
            fixedpoint.saturate(2 * gate, 16)
            if gate_shift > 0
            else fixedpoint.shift_rounding(gate, -gate_shift)
        )
        product = ((gate + (1 << 15)) >> 1) * fixedpoint.multiply_high(fine, output_multiplier, 16)
        truncated = np.sign(product) * (np.abs(product) >> 15)
        return fixedpoint.shift_rounding(truncated, -output_shift) + y.zero_point

    tabulate(node.builder, x, y, function)


def quantize(node: Node) -> None:
    node.expect(1)
    builder, x = node.builder, node.input(0, (*QUANTIZED, "float32"))
    declared = node.declared_output()
    if x.dtype in BYTES and declared.dtype in BYTES:
        flipped = x.flipped != (x.dtype != declared.dtype)
        same_bytes = replace(x, dtype=declared.dtype, flipped=flipped, quantization=declared.quantization)
        if same_bytes.scale == x.scale and same_bytes.stored_zero == x.stored_zero:
            node.alias(same_bytes)
            return
    y = node.result(x.shape, QUANTIZED)
    if x.dtype != "float32":
        tabulate(builder, x, y, lambda q: scale_twice(q, float(x.scale) / float(y.scale)) + y.zero_point)
        return
    builder.emit(
        Quantize(
            tasks=builder.threads_for(x.size),
            input=x,
            output=y,
            count=x.size,
            scale=float(y.scale),
            range=Range.of(y, RANGES[y.dtype], y.zero_point),
        )
    )


def to_reals(builder: Builder, x: Value, output: Value) -> None:
    builder.emit(
        Dequantize(
            tasks=builder.threads_for(x.size // 2),
            input=x,
            output=output,
            count=x.size,
            type=x.stored,
            zero_point=x.stored_zero,
            scale=float(x.scale),
        )
    )


def dequantize(node: Node) -> None:
    node.expect(1)
    x = node.input(0, QUANTIZED)
    to_reals(node.builder, x, node.result(x.shape, ("float32",)))
