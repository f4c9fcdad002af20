"""The arithmetic and the memory that one run of an ONNX graph takes."""

import math
from collections import ChainMap
from collections.abc import Mapping

import onnx

from tensord_drivers.adapters import smallest
from tensord_drivers.formats.onnx.shapes import TensorType, subgraphs, tensor_types
from tensord_drivers.model import products
from tensord_drivers.model.liveness import live_bytes
from tensord_shm.specs import ITEM_SIZES, Cost, Shape

_CONVOLUTION_WEIGHTS = {"Conv": 1, "ConvInteger": 1, "DeformConv": 1, "FusedConv": 1, "QLinearConv": 3}
_MATRIX_PRODUCTS = {
    *("DynamicQuantizeMatMul", "FusedGemm", "FusedMatMul", "Gemm", "MatMul", "MatMulInteger"),
    *("MatMulIntegerToFloat", "MatMulNBits", "QGemm", "QLinearMatMul"),
}
_RECURRENT = {"DynamicQuantizeLSTM", "GRU", "LSTM", "RNN"}
_FUSED_ATTENTION_PAST = {"Attention": 4, "QAttention": 8, "MultiHeadAttention": 6, "GroupQueryAttention": 3}
"""What ONNX Runtime's optimiser makes of a transformer, and which input of each has the earlier keys."""


def cost(graph: onnx.GraphProto, outer: Mapping[str, TensorType] | None = None) -> Cost:
    """Of a graph whose shapes are filled in.

    A size that only the run decides counts as 1, the dearer branch of an If counts, and a loop counts once.
    """
    types = ChainMap(dict(tensor_types(graph)), dict(outer or {}))
    inner = {name for node in graph.node for name in node.output if name in types}
    inner -= {value.name for value in graph.output}
    sizes = {name: math.prod(_shape(types, name)) * ITEM_SIZES.get(types[name].dtype, 1) for name in inner}
    live = live_bytes([(*node.input, *node.output) for node in graph.node], sizes)
    flops = peak = 0
    for node, here in zip(graph.node, live, strict=True):
        branches = [cost(branch, types) for branch in subgraphs(node)]
        flops += 2 * _multiply_adds(node, types) + max((branch.flops for branch in branches), default=0)
        peak = max(peak, here + max((branch.working_bytes for branch in branches), default=0))
    return Cost(flops=flops, working_bytes=peak)


def _shape(types: Mapping[str, TensorType], name: str) -> Shape:
    return smallest(types[name].shape or ()) if name in types else ()


def _multiply_adds(node: onnx.NodeProto, types: Mapping[str, TensorType]) -> int:
    inputs = [_shape(types, name) for name in node.input]
    if len(inputs) < 2 or not node.output:
        return 0
    output = _shape(types, node.output[0])
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type in _CONVOLUTION_WEIGHTS:
        return products.convolution(output, inputs[_CONVOLUTION_WEIGHTS[node.op_type]])
    if node.op_type == "ConvTranspose":
        return products.convolution(inputs[0], inputs[1])
    if node.op_type in _MATRIX_PRODUCTS:
        transposed = "transA" in attributes and attributes["transA"].i != 0
        return products.matrix_product(inputs[0], output, transpose_a=transposed)
    if node.op_type in _RECURRENT:
        return products.recurrence(inputs[0], inputs[1:3])
    if node.op_type == "Attention" and not node.domain:
        return products.attention(inputs[0], [inputs[1], *inputs[4:5]], output)
    if node.op_type in _FUSED_ATTENTION_PAST:
        past = inputs[_FUSED_ATTENTION_PAST[node.op_type] :][:1]
        if node.op_type in ("Attention", "QAttention"):  # These also project their input, by one matrix.
            projection = math.prod(inputs[0]) * math.prod(inputs[1][1:])
            return projection + products.attention(output, [inputs[0], *past], output)
        return products.attention(output, [inputs[1] or inputs[0], *past], output)
    if node.op_type == "Einsum":
        return products.einsum(attributes["equation"].s.decode(errors="replace"), inputs)
    return 0
