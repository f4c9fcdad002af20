"""Quantize and Dequantize, and the operators that have those built in."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from tensord_drivers.formats.builder import Encoding, GraphBuilder, Operand, constant, quantized
from tensord_drivers.formats.onnx.nodes.reading import Named, NodeReader, Reading
from tensord_drivers.formats.onnx.shapes import dtype_name
from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import BYTES, RANGES
from tensord_drivers.model.refusals import UnsupportedOperationError, require
from tensord_drivers.model.sizes import axis_of


def _encoding(node: Reading, scale_at: int, x: Operand, dtype: str, axis: int) -> Encoding:
    """From the inputs for a scale and, after it, a zero point."""
    scales = node.array(scale_at)
    points = node.array(scale_at + 1) if node.has(scale_at + 1) else np.zeros(scales.shape, dtype)
    if dtype not in (*BYTES, "int32") or scales.dtype != np.float32 or scales.ndim > 1:
        raise UnsupportedOperationError(
            f"it quantizes to {dtype}, by scales of {scales.dtype} {list(scales.shape)}"
        )
    require(points.dtype == dtype and points.size in (1, scales.size), "its zero points do not fit")
    if not scales.size or not (np.isfinite(scales) & (scales > 0)).all():
        raise UnsupportedOperationError("a scale is not a positive number")
    if scales.size > 1:
        axis = axis_of(axis, x.rank)
        require(x.shape[axis] == scales.size, f"{scales.size} scales along axis {axis} do not fit {x.shape}")
    points = np.broadcast_to(points.ravel(), scales.size)
    return quantized(
        dtype, tuple(scales.ravel().tolist()), tuple(points.tolist()), axis if scales.size > 1 else None
    )


def _quantize(b: GraphBuilder, node: Reading, x: Operand, scale_at: int, dtype: str = "uint8") -> Operand:
    dtype = node.named(scale_at + 1).operand.dtype if node.has(scale_at + 1) else dtype
    encoding = _encoding(node, scale_at, x, dtype, node.get("axis", 1))
    q = encoding.quantization
    assert q is not None
    if dtype not in BYTES or (x.array is None and q.axis is not None):
        raise UnsupportedOperationError(f"it quantizes an activation to {dtype}, or by channel")
    if (array := x.array) is None:
        return b.emit(ops.Quantize(rounding="nearest_even"), x, to=encoding)
    shape = () if q.axis is None else (-1, *[1] * (x.rank - 1 - q.axis))
    scales, points = np.array(q.scales, np.float32).reshape(shape), np.reshape(q.zero_points, shape)
    return b.derive(
        (x, encoding),
        array.size,
        lambda: constant((np.nan_to_num(np.rint(array / scales)) + points).clip(*RANGES[dtype]), encoding),
    )


def _dequantized(b: GraphBuilder, node: Reading, position: int, scale_at: int, axis: int) -> Named:
    x, already = node.named(position)
    require(not already, f"its input {position} is float")
    return _relabelled(b, x, _encoding(node, scale_at, x, x.dtype, axis))


def _relabelled(b: GraphBuilder, x: Operand, encoding: Encoding) -> Named:
    if x.array is not None:
        x = Operand(encoding, x.shape, x.array)
    return Named(x if x.encoding == encoding else b.emit(ops.Identity(), x, to=encoding), dequantized=True)


def _quantize_linear(b: GraphBuilder, node: Reading) -> Operand:
    node.choice("block_size", 0)
    return _quantize(b, node, node.floats(), 1, dtype_name(node.get("output_dtype", 0) or 2))


def _dequantize_linear(b: GraphBuilder, node: Reading) -> Named:
    node.choice("block_size", 0)
    node.choice("output_dtype", 0, 1)
    return _dequantized(b, node, 0, 1, node.get("axis", 1))


def _fused(
    reader: NodeReader, operands: Sequence[int], scale_at: int, b: GraphBuilder, node: Reading
) -> Operand:
    """The float operator, on `operands` that are each followed by their scale and zero point."""
    node.choice("channels_last", 0)
    inputs = [_dequantized(b, node, position, position + 1, axis=-1) for position in operands]
    return _finished(reader, inputs, scale_at, b, node)


def _finished(
    reader: NodeReader, inputs: list[Named], scale_at: int, b: GraphBuilder, node: Reading
) -> Operand:
    result = reader(b, dataclasses.replace(node, inputs=inputs, opset=node.get("opset", node.opset)))
    assert isinstance(result, Operand)
    return _quantize(b, node, result, scale_at, inputs[0].operand.dtype) if node.has(scale_at) else result


def _weighted(reader: NodeReader, scale_at: int, bias_at: int, b: GraphBuilder, node: Reading) -> Operand:
    """The bias has the scale of the products."""
    axis = 0 if bias_at > scale_at or node.get("transB", 0) else 1
    inputs = [_dequantized(b, node, 0, 1, axis=0), _dequantized(b, node, 3, 4, axis)]
    if node.array(1).size > 1:
        raise UnsupportedOperationError("its input has several scales")
    if node.has(bias_at):
        bias, scales = node.input(bias_at), (node.array(1) * node.array(4)).ravel() * node.get("alpha", 1.0)
        require(
            bias.dtype == "int32" and (len(scales) == 1 or bias.shape == scales.shape),
            "its bias does not fit",
        )
        require(np.isfinite(scales).all() and (scales >= 0).all(), "its bias would have no scale")
        encoding = quantized("int32", scales.tolist(), (0,) * len(scales), 0 if len(scales) > 1 else None)
        inputs.append(_relabelled(b, bias, encoding))
    return _finished(reader, inputs, scale_at, b, node)


def readers(floats: Mapping[str, NodeReader]) -> dict[str, NodeReader]:
    """`floats` has the readers of the operators that these wrap."""
    with_one_input = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    linear: dict[str, NodeReader] = {
        "QuantizeLinear": _quantize_linear,
        "DequantizeLinear": _dequantize_linear,
    }
    contributed: dict[str, NodeReader] = {
        **linear,
        **{f"QLinear{name}": partial(_fused, floats[name], [0], 3) for name in with_one_input},
        **{f"QLinear{name}": partial(_fused, floats[name], [0, 3], 6) for name in ("Add", "Mul")},
        "QLinearConcat": lambda b, node: _fused(floats["Concat"], range(2, len(node.inputs), 3), 0, b, node),
        "QGemm": partial(_weighted, floats["Gemm"], 7, 6),
    }
    return {
        **linear,
        "QLinearConv": partial(_weighted, floats["Conv"], 6, 8),
        "QLinearMatMul": partial(_fused, floats["MatMul"], [0, 3], 6),
        **{f"com.microsoft.{name}": reader for name, reader in contributed.items()},
    }
