"""Elementwise operators, reductions and matrix products."""

import math
from functools import partial

import numpy as np

from tensord_drivers.formats import layout
from tensord_drivers.formats.builder import BOOL, Encoding, GraphBuilder, Operand, integers, real
from tensord_drivers.formats.onnx.nodes.reading import NodeReader, Reading, reals
from tensord_drivers.formats.onnx.shapes import dtype_name
from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import UnsupportedOperationError, require
from tensord_drivers.model.sizes import axes_of, axis_of, of_rank
from tensord_shm.specs import ITEM_SIZES


def _unary(function: ops.UnaryFunction, b: GraphBuilder, node: Reading) -> Operand:
    node.choice("alpha", 1.0)  # Only Elu has one.
    return b.unary(function, node.floats())


def _binary(function: ops.BinaryFunction, b: GraphBuilder, node: Reading) -> Operand:
    node.choice("fmod", 0)  # Only Mod has one.
    result = node.input(0)
    for position in range(1, max(len(node.inputs), 2)):
        other = node.input(position)
        if other.dtype != result.dtype or result.dtype not in ("float32", "int32", "int64"):
            raise UnsupportedOperationError(f"it takes {result.dtype} and {other.dtype}")
        result = b.binary(function, result, other, to=BOOL if function in _COMPARISONS.values() else None)
    return result


def _clip(b: GraphBuilder, node: Reading) -> Operand:
    low = float(node.array(1).item()) if node.has(1) else node.get("min", -math.inf)
    high = float(node.array(2).item()) if node.has(2) else node.get("max", math.inf)
    require(not math.isnan(low) and not math.isnan(high), "a bound is not a number")
    return b.emit(ops.Clamp((min(low, high), high)), node.floats())


def _hard_sigmoid(b: GraphBuilder, node: Reading) -> Operand:
    scaled = b.binary("MUL", node.floats(), real(node.get("alpha", 0.2)))
    return b.emit(ops.Clamp((0.0, 1.0)), b.binary("ADD", scaled, real(node.get("beta", 0.5))))


def _batch_normalization(b: GraphBuilder, node: Reading) -> Operand:
    node.choice("training_mode", 0)
    x = node.floats()
    scale, bias, mean, variance = (node.array(i).reshape(-1, *[1] * (x.rank - 2)) for i in range(1, 5))
    factor = scale / np.sqrt(variance.astype(np.float64) + node.get("epsilon", 1e-5))
    return b.binary("ADD", b.binary("MUL", x, real(factor)), real(bias - mean * factor))


def _cast(b: GraphBuilder, node: Reading) -> Operand:
    x, dtype = node.input(), dtype_name(node.get("to", 0))
    if dtype not in ITEM_SIZES:
        raise UnsupportedOperationError(f"it gives {dtype}")
    return x if x.dtype == dtype else b.emit(ops.Cast(), x, to=Encoding(dtype))


def _softmax(b: GraphBuilder, node: Reading) -> Operand:
    """Before operator set 13, it ran over all the axes from `axis` on."""
    x = node.floats()
    if node.opset >= 13:
        axis = axis_of(node.get("axis", -1), x.rank)
        return layout.along_last_axis(b, x, axis, lambda rows: [b.emit(ops.Softmax(), rows)])[0]
    axis = axis_of(node.get("axis", 1), x.rank)
    rows = layout.regroup(b, x, [range(axis), range(axis, x.rank)])
    return b.emit(ops.Reshape(), b.emit(ops.Softmax(), rows), layout.shape_of(b, x))


def _reduce(function: ops.ReduceFunction, b: GraphBuilder, node: Reading) -> Operand:
    x, axes = node.floats(), node.integers(1, "axes")
    if not axes and node.get("noop_with_empty_axes", 0):
        return x
    axes = axes_of(axes or range(x.rank), x.rank)
    return b.reduce(function, x, integers(axes), keep_dims=bool(node.get("keepdims", 1)))


def _arg_extreme(operator: ops.ArgExtreme, b: GraphBuilder, node: Reading) -> Operand:
    """A positive scale keeps the order, so quantized values serve as they are."""
    node.choice("select_last_index", 0)
    x = node.stored(0) if node.named(0).dequantized else node.input()
    axis = axis_of(node.get("axis", 0), x.rank)
    indices = b.emit(operator, x, integers([axis]), to=Encoding("int64"))
    return layout.with_new_axes(b, indices, [axis] if node.get("keepdims", 1) else [])


def _top_k(b: GraphBuilder, node: Reading) -> list[Operand]:
    node.choice("largest", 1)
    x, k = node.floats(), layout.scalar(b, node.indices(1), "k")
    axis, results = axis_of(node.get("axis", -1), x.rank), [x.encoding, Encoding("int64")]
    return layout.along_last_axis(b, x, axis, lambda rows: b.emit_many(ops.TopK(), [rows, k], results))


def _mat_mul(b: GraphBuilder, node: Reading) -> Operand:
    x, y = node.floats(0), node.stored(1)
    if y.array is not None and y.rank == 2:
        return b.emit(ops.FullyConnected(keep_dims=True), x, reals(b, layout.transpose(b, y, (1, 0))))
    if min(x.rank, y.rank) < 2:
        raise UnsupportedOperationError("an operand is a vector")
    return b.emit(ops.MatMul(), x, reals(b, y))


def _gemm(b: GraphBuilder, node: Reading) -> Operand:
    x, y = node.floats(0), node.stored(1)
    for matrix in (x, y):
        of_rank(matrix.shape, 2, "each matrix")
    x = layout.transpose(b, x, (1, 0)) if node.get("transA", 0) else x
    weights = reals(b, y if node.get("transB", 0) else layout.transpose(b, y, (1, 0)))
    alpha, beta = node.get("alpha", 1.0), node.get("beta", 1.0)
    addend = [node.stored(2)] if node.has(2) else []
    dense = ops.FullyConnected(keep_dims=True)
    if y.array is not None and alpha == beta == 1 and all(each.shape == weights.shape[:1] for each in addend):
        return b.emit(dense, x, weights, *(reals(b, each) for each in addend))
    result = b.emit(ops.MatMul(transpose_b=True) if y.array is None else dense, x, weights)
    result = result if alpha == 1 else b.binary("MUL", result, real(alpha))
    return b.binary("ADD", result, b.binary("MUL", node.floats(2), real(beta))) if addend else result


_UNARY: dict[str, ops.UnaryFunction] = {
    "Abs": "ABS", "Ceil": "CEIL", "Elu": "ELU", "Erf": "ERF", "Exp": "EXP", "Floor": "FLOOR", "Log": "LOG",
    "HardSwish": "HARD_SWISH", "Neg": "NEG", "Sigmoid": "LOGISTIC", "Sqrt": "SQRT", "Tanh": "TANH",
}  # fmt: skip
_BINARY: dict[str, ops.BinaryFunction] = {
    "Add": "ADD", "Sum": "ADD", "Sub": "SUB", "Mul": "MUL", "Div": "DIV", "Pow": "POW", "PRelu": "PRELU",
    "Max": "MAXIMUM", "Min": "MINIMUM", "Mod": "FLOOR_MOD",
}  # fmt: skip
_COMPARISONS: dict[str, ops.BinaryFunction] = {
    "Equal": "EQUAL", "Greater": "GREATER", "GreaterOrEqual": "GREATER_EQUAL", "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
}  # fmt: skip

READERS: dict[str, NodeReader] = {
    **{name: partial(_unary, function) for name, function in _UNARY.items()},
    **{name: partial(_binary, function) for name, function in (_BINARY | _COMPARISONS).items()},
    "ArgMax": partial(_arg_extreme, ops.ArgExtreme("ARG_MAX")),
    "ArgMin": partial(_arg_extreme, ops.ArgExtreme("ARG_MIN")),
    "BatchNormalization": _batch_normalization,
    "Cast": _cast,
    "Clip": _clip,
    "Gelu": lambda b, node: b.emit(
        ops.Gelu(node.choice("approximate", "none", "tanh") == "tanh"), node.floats()
    ),
    "Gemm": _gemm,
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda b, node: b.emit(ops.LeakyRelu(node.get("alpha", 0.01)), node.floats()),
    "MatMul": _mat_mul,
    "ReduceMax": partial(_reduce, "REDUCE_MAX"),
    "ReduceMean": partial(_reduce, "MEAN"),
    "ReduceMin": partial(_reduce, "REDUCE_MIN"),
    "ReduceSum": partial(_reduce, "SUM"),
    "Relu": lambda b, node: b.emit(ops.Clamp(ops.RELU), node.floats()),
    "Softmax": _softmax,
    "TopK": _top_k,
    "Where": lambda b, node: b.emit(ops.Select(), *map(node.input, range(3)), to=node.input(1).encoding),
}
