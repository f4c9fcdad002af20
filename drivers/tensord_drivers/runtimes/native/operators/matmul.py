"""Products of quantized matrices that need not be constants, as attention has them."""

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import BYTES, product_factor
from tensord_drivers.model.refusals import require
from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.operators import convolution
from tensord_drivers.runtimes.native.steps.builder import Builder
from tensord_drivers.runtimes.native.steps.convolution.banding import Filter
from tensord_drivers.runtimes.native.steps.convolution.layers import WeightedLayer, convolve
from tensord_drivers.runtimes.native.steps.matmul import Scaled, multiply
from tensord_drivers.runtimes.native.steps.values import Value
from tensord_drivers.runtimes.native.steps.window import Axis, Window


def matrices(builder: Builder, x: Value, transposed: bool) -> Value:
    """x, or x with its last two axes swapped."""
    if not transposed:
        return x
    *outer, rows, columns = range(len(x.shape))
    view = x.view().permuted((*outer, columns, rows))
    return x.reshaped(*view.shape) if 1 in x.shape[-2:] else builder.gather(view)


def _operands(node: Node, operator: ops.MatMul | ops.FullyConnected) -> tuple[Value, tuple[str, ...]]:
    """The first operand, and the types that the others may have. Only ONNX mixes them."""
    a = node.input(0, BYTES)
    return a, BYTES if operator.rounding == "nearest_even" else (a.dtype,)


def _factor(a: Value, b: Value, y: Value, even: bool) -> float:
    """ONNX Runtime works it out in single precision, and LiteRT in double."""
    return float(a.scale * b.scale / y.scale) if even else product_factor(a.scaling, b.scaling, y.scaling)


def matmul(node: Node, operator: ops.MatMul) -> None:
    builder, (a, dtypes) = node.builder, _operands(node, operator)
    b, y = node.input(1, dtypes), node.result(dtypes)
    a, even = matrices(builder, a, operator.transpose_a), operator.rounding == "nearest_even"
    builder.reserve(16 * y.shape[-1])
    scaled = Scaled(
        bias=np.zeros(y.shape[-1], np.int64),
        factor=_factor(a, b, y, even),
        rounding="round_even" if even else "round_twice",
        limits=y.scaling.limits(operator),
    )
    if node.declared(1).data is None or len(b.shape) > 2:
        multiply(builder, a, matrices(builder, b, not operator.transpose_b), scaled, y)
        return
    weights = node.weights(1, dtypes) if operator.transpose_b else node.weights(1, dtypes).T
    layer = WeightedLayer(
        filter=Filter(weights=weights[:, None, None], zero_point=b.zero_point),
        bias=scaled.bias,
        factors=scaled.bias + scaled.factor,
        rounding=scaled.rounding,
        limits=scaled.limits,
    )
    rows = a.size // a.shape[-1]
    convolve(builder, a, Window(1, Axis(rows, rows), Axis(1, 1), a.shape[-1]), layer, y)


def fully_connected(node: Node, operator: ops.FullyConnected) -> None:
    if node.declared(1).data is not None:
        convolution.fully_connected(node, operator)
        return
    x, dtypes = _operands(node, operator)
    weights, y, even = node.input(1, dtypes), node.result(dtypes), operator.rounding == "nearest_even"
    channels, depth = weights.shape
    node.builder.reserve(8 * channels)
    bias = node.weights(2, ("int32",)).ravel() if node.has(2) else np.zeros(channels)
    require(len(bias) == channels, f"it has {len(bias)} biases for {channels} channels")
    scaled = Scaled(
        bias=bias.astype(np.int64),
        factor=_factor(x, weights, y, even),
        rounding="round_even" if even else "round_real",
        limits=y.scaling.limits(operator),
    )
    multiply(node.builder, x.reshaped(x.size // depth, depth), weights, scaled, y)
