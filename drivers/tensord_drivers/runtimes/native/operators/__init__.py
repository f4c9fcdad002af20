"""For each operator, the function that adds its steps to the plan. Unary functions arrive as a Lookup."""

from collections.abc import Callable
from typing import Any

from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import UnsupportedError
from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.operators import (
    binary,
    convolution,
    detection,
    movement,
    reduction,
    resize,
    unary,
)

Emitter = Callable[[Node, Any], None]

EMITTERS: dict[object, Emitter] = {
    **{(ops.Binary, function): binary.arithmetic for function in ("ADD", "SUB", "MUL", "PRELU")},
    **{(ops.Pool, function): reduction.pool for function in ("AVERAGE", "MAX")},
    **dict.fromkeys((ops.Identity, ops.Reshape, ops.Squeeze, ops.ExpandDims), movement.relabel),
    **dict.fromkeys((ops.Slice, ops.StridedSlice), movement.take_slice),
    **dict.fromkeys((ops.Split, ops.EvenSplit), movement.split),
    **dict.fromkeys((ops.Concatenate, ops.Pack), movement.join),
    (ops.Reduce, "MEAN"): reduction.mean,
    ops.ArgExtreme: reduction.arg_extreme,
    ops.Convolution: convolution.convolution,
    ops.DepthwiseConvolution: convolution.depthwise,
    ops.Dequantize: unary.dequantize,
    ops.DetectionPostProcess: detection.post_process,
    ops.FullyConnected: convolution.fully_connected,
    ops.Lookup: unary.look_up,
    ops.Pad: movement.pad,
    ops.Quantize: unary.quantize,
    ops.Resize: resize.resize,
    ops.Softmax: reduction.softmax,
    ops.Transpose: movement.transpose,
    ops.TransposedConvolution: convolution.transposed,
}
"""By an operator's type, or by its type and function."""


def emitter_for(operator: ops.Operator) -> Emitter:
    kind = type(operator)
    if emitter := EMITTERS.get((kind, getattr(operator, "function", None))) or EMITTERS.get(kind):
        return emitter
    raise UnsupportedError("")
