"""What an ONNX file says about itself. This imports the `onnx` package."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import onnx

from tensord_drivers.formats.metadata import own, ultralytics
from tensord_drivers.formats.metadata.endings import GraphFacts, Producer, trace_ending
from tensord_shm.protocol.metadata import Statement
from tensord_shm.specs import DYNAMIC, Metadata, Shape

_OWN_KEY = "tensord"
_ORDERS: dict[str, Any] = {"rgb8": "rgb", "rgba8": "rgb", "bgr8": "bgr", "bgra8": "bgr"}
_VIDEO_GAIN = (235 - 16) / 255
_RANGES = {
    "nominalrange_0_255": (None, (1.0,)),
    "normalized_0_1": (None, (1 / 255,)),
    "normalized_1_1": ((127.5,), (1 / 127.5,)),
    "nominalrange_16_235": ((-16 / _VIDEO_GAIN,), (_VIDEO_GAIN,)),
}
"""The mean and scale for each of ONNX's pixel ranges."""

_KEEPING = frozenset(
    ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Dropout", "QuantizeLinear")
)
_SQUASHING = frozenset(("Softmax", "Sigmoid", "HardSigmoid", "QLinearSoftmax", "QLinearSigmoid"))
_WEIGHING = frozenset(
    ("Gemm", "MatMul", "Conv", "ConvTranspose", "LogSoftmax", "QGemm", "QLinearMatMul", "QLinearConv")
)
_PIXELWISE = frozenset(
    ("Cast", "Add", "Sub", "Mul", "Div", "Identity", "QuantizeLinear", "DequantizeLinear", "Pad")
)


def read_statements(model: onnx.ModelProto) -> Iterator[tuple[str, Statement]]:
    """Each with where it comes from, the strongest first."""
    # Protobuf gives bytes for a string that it cannot decode.
    pairs = [(entry.key, entry.value) for entry in model.metadata_props]
    properties = {key: value for key, value in pairs if isinstance(key, str) and isinstance(value, str)}
    if _OWN_KEY in properties:
        yield own.ORIGIN, own.read(properties[_OWN_KEY].encode())
    lowered = {key.lower(): value.lower() for key, value in properties.items()}  # As ONNX specifies.
    mean, scale = _RANGES.get(lowered.get("image.nominalpixelrange", ""), (None, None))
    order = _ORDERS.get(lowered.get("image.bitmappixelformat", ""))
    yield "ONNX's metadata", Statement(mean=mean, scale=scale, channel_order=order)
    yield ultralytics.ORIGIN, ultralytics.from_properties(properties)


def with_metadata(data: bytes, metadata: Metadata) -> bytes:
    model = onnx.ModelProto.FromString(data)
    properties = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, properties | {_OWN_KEY: own.write(metadata).decode()})
    return bytes(model.SerializeToString())


def read_graph(model: onnx.ModelProto) -> GraphFacts:
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.output and node.attribute and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
    steps: dict[Hashable, Producer] = {
        node.output[0]: _step(node, constants) for node in graph.node if node.input and node.output
    }
    endings = {output.name: trace_ending(steps, output.name) for output in graph.output}
    return GraphFacts(endings, picture_shape=_picture_shape(graph, constants))


def _step(node: onnx.NodeProto, constants: Mapping[str, onnx.TensorProto]) -> Producer:
    kind = node.op_type
    computed = [name for name in node.input if name not in constants]
    if kind == "DequantizeLinear":
        return Producer(
            "keeps", node.input[0], _scalar(constants.get(node.input[1])) if node.input[1:] else 0
        )
    if kind in _KEEPING or (kind == "Cast" and _casts_to_float(node)):
        return Producer("keeps", node.input[0])
    if kind == "Add" and len(computed) == 1:
        return Producer("keeps", computed[0], shifts=True)
    if kind in _SQUASHING:
        return Producer("normalizes" if kind.endswith("Softmax") else "squashes")
    return Producer("weighs" if kind in _WEIGHING else "other")


def _casts_to_float(node: onnx.NodeProto) -> bool:
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
    return any(attribute.name == "to" and attribute.i in floats for attribute in node.attribute)


def _scalar(tensor: onnx.TensorProto | None) -> float:
    """0 unless it is one number in the file itself."""
    if tensor is None or any(size != 1 for size in tensor.dims) or tensor.data_location == tensor.EXTERNAL:
        return 0
    try:
        value = float(onnx.numpy_helper.to_array(tensor).item())
    except (TypeError, ValueError):
        return 0
    return value if 0 < value < 1e30 else 0


def _picture_shape(graph: onnx.GraphProto, constants: Mapping[str, onnx.TensorProto]) -> Shape | None:
    pictures = {value.name: True for value in graph.input if value.name not in constants}
    """Tensors that still are the input's pixels, and whether their axes are in its order."""
    for node in graph.node:
        source = next((name for name in node.input if name in pictures), None)
        if source is None or not node.output:
            continue
        if node.op_type in (*_PIXELWISE, "Transpose"):
            pictures[node.output[0]] = pictures[source] and node.op_type != "Transpose"
        elif node.op_type == "Conv" and node.input[1:] and (weights := constants.get(node.input[1])):
            groups = next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
            channels = groups * weights.dims[1] if len(weights.dims) == 4 else 0
            if channels in (1, 3):
                return (
                    (1, channels, DYNAMIC, DYNAMIC) if pictures[source] else (1, DYNAMIC, DYNAMIC, channels)
                )
    return None
