"""For each operator, the function that adds its steps to the plan. Quantized unary functions arrive as a Lookup."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import QUANTIZED
from tensord_drivers.model.description import Tensor
from tensord_drivers.model.refusals import UnsupportedOperationError
from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.operators import (
    binary,
    convolution,
    detection,
    indexing,
    matmul,
    movement,
    reduction,
    repetition,
    resize,
    unary,
)
from tensord_drivers.runtimes.native.operators.unquantized import elementwise, folds, weighted

Emitter = Callable[[Node, Any], None]

_QUANTIZED_BINARY = ("ADD", "DIV", "MAXIMUM", "MINIMUM", "MUL", "PRELU", "SQUARED_DIFFERENCE", "SUB")
_NUMERIC_REDUCTIONS = ("REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM")

_FOR_ANY: dict[object, Emitter] = {
    **dict.fromkeys((ops.Identity, ops.Reshape, ops.Squeeze, ops.ExpandDims), movement.relabel),
    **dict.fromkeys((ops.Slice, ops.StridedSlice), movement.take_slice),
    **dict.fromkeys((ops.Split, ops.EvenSplit), movement.split),
    **dict.fromkeys((ops.Concatenate, ops.Pack), movement.join),
    **dict.fromkeys((ops.Select, ops.SelectRows), indexing.select),
    ops.BatchToSpace: repetition.batch_to_space,
    ops.BroadcastTo: repetition.broadcast_to,
    ops.Cast: elementwise.cast,
    ops.DepthToSpace: repetition.depth_to_space,
    ops.Dequantize: unary.dequantize,
    ops.DetectionPostProcess: detection.post_process,
    ops.Fill: repetition.fill,
    ops.Gather: indexing.gather,
    ops.GatherNd: indexing.gather_nd,
    ops.MirrorPad: repetition.mirror_pad,
    ops.OneHot: indexing.one_hot,
    ops.Pad: movement.pad,
    ops.Quantize: unary.quantize,
    ops.Range: repetition.count,
    ops.Reverse: repetition.reverse,
    ops.SpaceToBatch: repetition.space_to_batch,
    ops.SpaceToDepth: repetition.space_to_depth,
    ops.Tile: repetition.tile,
    ops.TopK: indexing.top_k,
    ops.Transpose: movement.transpose,
    ops.Unpack: repetition.unpack,
}
_FOR_QUANTIZED: dict[object, Emitter] = {
    **{(ops.Binary, function): binary.arithmetic for function in _QUANTIZED_BINARY},
    **{(ops.Binary, function): indexing.compare for function in elementwise.COMPARISONS},
    **{(ops.Pool, function): reduction.pool for function in ("AVERAGE", "MAX")},
    **{(ops.Reduce, function): reduction.add_up for function in ("MEAN", "SUM")},
    **{(ops.Reduce, function): folds.reduce for function in ("REDUCE_MAX", "REDUCE_MIN")},
    ops.ArgExtreme: reduction.arg_extreme,
    ops.Convolution: convolution.convolution,
    ops.DepthwiseConvolution: convolution.depthwise,
    ops.FullyConnected: matmul.fully_connected,
    ops.Lookup: unary.look_up,
    ops.MatMul: matmul.matmul,
    ops.Resize: resize.resize,
    ops.Softmax: reduction.softmax,
    ops.TransposedConvolution: convolution.transposed,
}
_FOR_FLOATS: dict[object, Emitter] = {
    **{(ops.Unary, function): elementwise.float_unary for function in elementwise.FLOAT_UNARY},
    **{(ops.Binary, function): elementwise.float_binary for function in elementwise.FLOAT_BINARY},
    **{(ops.Pool, function): folds.pool for function in ("AVERAGE", "MAX")},
    **{(ops.Reduce, function): folds.reduce for function in ("MEAN", *_NUMERIC_REDUCTIONS)},
    **dict.fromkeys((ops.Clamp, ops.Gelu, ops.LeakyRelu), elementwise.float_unary),
    **dict.fromkeys((ops.Convolution, ops.DepthwiseConvolution), weighted.convolution),
    ops.ArgExtreme: folds.arg_extreme,
    ops.FullyConnected: weighted.fully_connected,
    ops.MatMul: weighted.matmul,
    ops.Resize: resize.resize_floats,
    ops.Softmax: folds.softmax,
    ops.TransposedConvolution: weighted.transposed,
}
_FOR_INTEGERS: dict[object, Emitter] = {
    **{(ops.Unary, function): elementwise.integer_unary for function in elementwise.INTEGER_UNARY},
    **{(ops.Binary, function): elementwise.integer_binary for function in elementwise.INTEGER_BINARY},
    **{
        (ops.Reduce, function): folds.reduce
        for function in ("REDUCE_ALL", "REDUCE_ANY", *_NUMERIC_REDUCTIONS)
    },
    ops.ArgExtreme: folds.arg_extreme,
    ops.Clamp: elementwise.integer_unary,
}
EMITTERS = {"any": _FOR_ANY, "quantized": _FOR_QUANTIZED, "float": _FOR_FLOATS, "integer": _FOR_INTEGERS}
"""By what an operator takes, and then by its type, or its type and function."""


def _elements_of(tensor: Tensor) -> str:
    if tensor.dtype == "float32":
        return "float"
    return "quantized" if tensor.quantization and tensor.dtype in QUANTIZED else "integer"


def emitter_key(operator: ops.Operator, inputs: Sequence[Tensor]) -> tuple[str, object] | None:
    """Where in EMITTERS the operator is. If only for other operands, then there, so that it says what is wrong."""
    data = inputs[2 if isinstance(operator, ops.TransposedConvolution) else 0]
    names = (type(operator), getattr(operator, "function", None)), type(operator)
    places = itertools.product((_elements_of(data), "any", "quantized"), names)
    return next(((elements, name) for elements, name in places if name in EMITTERS[elements]), None)


def emit(node: Node, operator: ops.Operator) -> None:
    if not (key := emitter_key(operator, [node.declared(at) for at in range(operator.arity[0])])):
        raise UnsupportedOperationError("")
    EMITTERS[key[0]][key[1]](node, operator)
