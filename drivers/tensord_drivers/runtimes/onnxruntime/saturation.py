"""Keeps ONNX Runtime away from its uint8-by-int8 kernels, which saturate on an x86 processor without VNNI.

Its uint8-by-uint8 kernels are exact, and adding 128 to both a weight and its zero point changes no product. That is
done to the graph as the runtime has optimised it, so the operators are those that it runs on any other processor.
The runtime has a setting for this, session.x64quantprecision, but fails with it when a constant has two readers.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from tensord_drivers.adapters import SAFE_WEIGHT
from tensord_drivers.formats.onnx.shapes import subgraphs


class _Product(NamedTuple):
    """Positions among an operator's inputs."""

    weights: int
    zero_point: int
    activation: tuple[int, ...] = ()
    """The other factor and its zero point. Empty if the operator quantizes it by itself, which is to uint8."""


_PRODUCTS = {
    "QLinearConv": [_Product(3, 5, (0, 2))],
    "QLinearMatMul": [_Product(3, 5, (0, 2))],
    "QGemm": [_Product(3, 5, (0, 2))],
    "ConvInteger": [_Product(1, 3, (0, 2))],
    "MatMulInteger": [_Product(1, 3, (0, 2))],
    "MatMulIntegerToFloat": [_Product(1, 5, (0, 4))],
    "QAttention": [_Product(1, 7, (0, 6))],
    "DynamicQuantizeMatMul": [_Product(1, 3)],
    "DynamicQuantizeLSTM": [_Product(1, 9), _Product(2, 11)],
}


def make_weights_unsigned(model: onnx.ModelProto) -> bool:
    """Change those that could saturate. Returns whether there were any."""
    return _rewrite(model.graph, {}, set(), [])


def _rewrite(
    graph: onnx.GraphProto,
    outer_constants: Mapping[str, onnx.TensorProto],
    outer_unsigned: set[str],
    new_names: list[str],
) -> bool:
    constants = {**outer_constants, **{tensor.name: tensor for tensor in graph.initializer}}
    unsigned = outer_unsigned | _unsigned_tensors(graph)

    def signed_constant(name: str) -> NDArray[Any] | None:
        tensor = constants.get(name)
        return onnx.numpy_helper.to_array(tensor) if tensor and tensor.data_type == tensor.INT8 else None

    def add_shifted(values: NDArray[Any]) -> str:
        new_names.append(f"tensord.unsigned.{len(new_names)}")
        shifted = np.asarray(values.view(np.uint8) ^ np.uint8(128))
        graph.initializer.append(onnx.numpy_helper.from_array(shifted, new_names[-1]))
        return new_names[-1]

    for node in graph.node:
        for inner in subgraphs(node):
            _rewrite(inner, constants, unsigned, new_names)
        for product in _PRODUCTS.get(node.op_type, ()):
            names = dict(enumerate(node.input))
            if product.activation and unsigned.isdisjoint(map(names.get, product.activation)):
                continue
            weights = signed_constant(names[product.weights])
            stated = names.get(product.zero_point)
            zero_point = signed_constant(stated) if stated else np.zeros((), np.int8)
            if weights is None or zero_point is None or _is_safe(weights):
                continue
            node.input.extend([""] * (product.zero_point + 1 - len(node.input)))
            node.input[product.weights] = add_shifted(weights)
            node.input[product.zero_point] = add_shifted(zero_point)
    return bool(new_names)


def _unsigned_tensors(graph: onnx.GraphProto) -> set[str]:
    """Those that are known to be uint8."""
    uint8 = onnx.TensorProto.UINT8
    typed = (*graph.input, *graph.value_info)
    return {
        *(tensor.name for tensor in graph.initializer if tensor.data_type == uint8),
        *(value.name for value in typed if value.type.tensor_type.elem_type == uint8),
        *(
            name
            for node in graph.node
            if node.op_type == "DynamicQuantizeLinear"
            for name in node.output[::2]
        ),
    }


def _is_safe(weights: NDArray[Any]) -> bool:
    return bool(weights.min(initial=0) >= -SAFE_WEIGHT and weights.max(initial=0) <= SAFE_WEIGHT)
