"""Functions of one quantized value. A pass has made tables of all but those from and to floats."""

from dataclasses import replace

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import BYTES, QUANTIZED, RANGES
from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.records import (
    DequantizeStep,
    LookupStep,
    OutputRange,
    QuantizeStep,
)
from tensord_drivers.runtimes.native.steps.values import Value
from tensord_native.packing import Array


def every_pattern(x: Value) -> Array:
    """The value that each bit pattern of a stored element stands for."""
    return np.arange(1 << (8 * x.itemsize), dtype=f"u{x.itemsize}").view(x.stored).astype(np.int64) + x.offset


def as_stored(values: Array, output: Value) -> Array:
    return (values.astype(np.int64) - output.offset).astype(output.stored)


def look_up(node: Node, operator: ops.Lookup) -> None:
    builder, x, dtype = node.builder, node.input(0), node.declared_output().dtype
    table = np.frombuffer(operator.table, dtype)
    if x.dtype in BYTES and dtype in BYTES and (table == np.arange(256) + RANGES[dtype][0]).all():
        node.alias(replace(x, dtype=dtype, flipped=x.flipped != (x.dtype != dtype)))
        return
    y = node.result(QUANTIZED)
    # How x is stored can change with the shapes: a transpose that moves nothing leaves it as it was.
    stored = builder.table(x.stored, lambda: as_stored(table[every_pattern(x) - RANGES[x.dtype][0]], y))
    builder.emit(
        LookupStep(
            tasks=builder.threads_for(y.size // 2),
            input=x,
            output=y,
            table=stored,
            count=y.size,
            input_bytes=x.itemsize,
            output_bytes=y.itemsize,
        )
    )


def quantize(node: Node, operator: ops.Quantize) -> None:
    x, y = node.input(0, ("float32",)), node.result(QUANTIZED)
    node.builder.emit(
        QuantizeStep(
            tasks=node.builder.threads_for(x.size),
            input=x,
            output=y,
            count=x.size,
            scale=float(y.scale),
            range=OutputRange.of(y, RANGES[y.dtype], y.zero_point),
            ties_to_even=operator.rounding == "nearest_even",
        )
    )


def to_reals(builder: Builder, x: Value, output: Value) -> None:
    builder.emit(
        DequantizeStep(
            tasks=builder.threads_for(x.size // 2),
            input=x,
            output=output,
            count=x.size,
            type=x.stored,
            zero_point=x.stored_zero,
            scale=float(x.scale),
        )
    )


def dequantize(node: Node, operator: ops.Dequantize) -> None:
    to_reals(node.builder, node.input(0, QUANTIZED), node.result(("float32",)))
