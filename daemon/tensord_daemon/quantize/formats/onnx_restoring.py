"""Brings an ONNX model to the form that the quantizer expects: float32, recent operators, constants folded."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from tensord_daemon.quantize.formats.interface import ALREADY_QUANTIZED
from tensord_drivers.adapters import MemoryFile, reason
from tensord_drivers.formats.onnx import files
from tensord_drivers.runtimes.onnxruntime.sessions import open_session
from tensord_shm.errors import InvalidArgumentError, UnsupportedModelError

_OLDEST_OPSET = 13
"""The first with a scale for each channel."""
_OLDEST_IR_VERSION = 7
_STANDARD = ("", "ai.onnx")
_SIMPLIFYING = {"optimization.disable_specified_optimizers": "SliceConcatToSpaceToDepthFusion"}
"""That one would turn the slices with which YOLOX begins into an operator that `native` does not read."""
_FLOAT_FORMS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}


def restored(model: onnx.ModelProto) -> onnx.ModelProto:
    model = files.without_functions(model)
    graph = model.graph
    for node in graph.node:
        if node.op_type == "QuantizeLinear" or node.op_type.startswith(("QLinear", "QGemm")):
            raise InvalidArgumentError(ALREADY_QUANTIZED)
    for node in graph.node:
        if any(attribute.HasField("g") for attribute in node.attribute):
            raise UnsupportedModelError(
                f"the operator {node.op_type} cannot be quantized: it branches or loops. Export the model without it"
            )
    constants = {tensor.name for tensor in graph.initializer}
    _keep(graph.input, [value for value in graph.input if value.name not in constants])
    graph.ClearField("value_info")
    model.ir_version = max(model.ir_version, _OLDEST_IR_VERSION)
    _widen_float16(graph)
    _dequantize_weights(graph)
    _undo_dynamic_quantization(graph)
    _drop_unused(graph)
    model = _simplified(_upgraded(model))
    _flatten_biases(model.graph)
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def _widen_float16(graph: onnx.GraphProto) -> None:
    attributes = [(node, attribute) for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(each.t for _, each in attributes if each.HasField("t"))):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
            )
    for node, attribute in attributes:
        if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT16):
            attribute.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def _dequantize_weights(graph: onnx.GraphProto) -> None:
    """For a model of which only the weights are stored as integers."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    kept = []
    for node in graph.node:
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        is_plain = node.op_type == "DequantizeLinear" and not attributes.get("block_size")
        if is_plain and all(name in constants for name in node.input):
            reals = _reals(attributes.get("axis", 1), *(constants[name] for name in node.input))
            graph.initializer.append(numpy_helper.from_array(reals, node.output[0]))
        else:
            kept.append(node)
    _keep(graph.node, kept)


def _undo_dynamic_quantization(graph: onnx.GraphProto) -> None:
    """Replaces each `Cast(ConvInteger(DynamicQuantizeLinear(x), w)) * (x_scale * w_scale)` by `Conv(x, w)`."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    for node in graph.node:
        if node.op_type not in _FLOAT_FORMS:
            continue
        try:
            quantize, (cast,) = producers[node.input[0]], readers[node.output[0]]
            (product,) = readers[cast.output[0]]
            (scales,) = (producers[name] for name in product.input if name != cast.output[0])
            (scale,) = (constants[name] for name in scales.input if name != quantize.output[1])
            weights, zero_point = constants[node.input[1]], [constants[name] for name in node.input[3:]]
            if [each.op_type for each in (quantize, product, scales)] != [
                "DynamicQuantizeLinear",
                "Mul",
                "Mul",
            ]:
                raise ValueError
        except (KeyError, IndexError, ValueError):
            raise UnsupportedModelError(
                f"the operator {node.op_type} {node.name!r} cannot be turned back into floats; "
                "start from the model that it was made from"
            ) from None
        reals = _reals(0 if node.op_type == "ConvInteger" else -1, weights, scale, *zero_point)
        graph.initializer.append(numpy_helper.from_array(reals, f"{node.output[0]}_weights"))
        replacement = helper.make_node(
            _FLOAT_FORMS[node.op_type],
            [quantize.input[0], graph.initializer[-1].name],
            product.output,
            node.name,
        )
        replacement.attribute.extend(node.attribute)
        product.CopyFrom(replacement)


def _reals(
    axis: int, stored: TensorProto, scale: TensorProto, zero_point: TensorProto | None = None
) -> NDArray[Any]:
    shape = [1] * len(stored.dims)

    def along_axis(tensor: TensorProto) -> NDArray[Any]:
        values = numpy_helper.to_array(tensor).astype(np.float32)
        if values.size > 1:
            shape[axis] = -1
        return values.reshape(shape)

    steps = numpy_helper.to_array(stored).astype(np.float32)
    return np.asarray((steps - (0 if zero_point is None else along_axis(zero_point))) * along_axis(scale))


def _drop_unused(graph: onnx.GraphProto) -> None:
    used, kept = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if not used.isdisjoint(node.output):
            used.update(node.input)
            kept.append(node)
    _keep(graph.node, kept[::-1])
    _keep(graph.initializer, [tensor for tensor in graph.initializer if tensor.name in used])


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    if all(each.version >= _OLDEST_OPSET for each in model.opset_import if each.domain in _STANDARD):
        return model
    try:
        upgraded: onnx.ModelProto = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    except Exception as error:  # The converter's exceptions have no base class of their own.
        raise UnsupportedModelError(
            f"quantizing needs operator set {_OLDEST_OPSET}; export the model with that or a later one. "
            f"Converting it failed: {reason(error)}"
        ) from error
    _keep(upgraded.metadata_props, list(model.metadata_props))
    return upgraded


def _simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    """The runtime's basic level folds constants, and biases and batch norms into weights, in standard operators."""
    saved = MemoryFile("onnx")
    open_session(model.SerializeToString(), level=1, entries=_SIMPLIFYING, save_to=saved.path)
    model = onnx.load_model_from_string(saved.read())
    domains = {*_STANDARD, *(node.domain for node in model.graph.node)}
    _keep(model.opset_import, [each for each in model.opset_import if each.domain in domains])
    model.graph.ClearField("value_info")
    return model


def _flatten_biases(graph: onnx.GraphProto) -> None:
    """A Gemm's bias may be a matrix of one row, but the quantizer takes only a vector."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        bias = constants.get(node.input[2]) if node.op_type == "Gemm" and node.input[2:] else None
        if bias is not None and len(bias.dims) == 2 and bias.dims[0] == 1:
            node.input[2] = f"{node.output[0]}_bias"
            graph.initializer.append(numpy_helper.from_array(numpy_helper.to_array(bias)[0], node.input[2]))
    _drop_unused(graph)


def _keep(field: Any, messages: list[Any]) -> None:
    """Leaves only these in a repeated field."""
    del field[:]
    field.extend(messages)
