"""Reading an ONNX model so that no runtime has cause to open a file."""

from collections.abc import Iterator
from typing import TypeVar

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message

from tensord_drivers.formats.onnx.skimming import LARGE_TENSOR_BYTES, without_large_tensors
from tensord_drivers.interface import ModelSource
from tensord_shm.errors import InvalidModelError, UnsupportedModelError

_Found = TypeVar("_Found", bound=Message)

_LARGEST_MODEL = 2**31 - 2**20
"""A protobuf message ends at 2 GiB."""


def parse(source: ModelSource) -> onnx.ModelProto:
    """The model as the file has it, external data still outside."""
    return _parse(bytes(source.data))


def _parse(data: bytes) -> onnx.ModelProto:
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise InvalidModelError(f"the ONNX file is truncated or damaged: {error}") from error
    if not model.graph.output or not model.opset_import:
        raise InvalidModelError("the ONNX file is truncated or damaged: it has no outputs or no operator set")
    if not all(isinstance(name, str) for name in _names(model.graph)):
        raise InvalidModelError("the ONNX file is damaged: a name in it is not UTF-8")
    return model


def _names(graph: onnx.GraphProto) -> Iterator[str | bytes]:
    """Protobuf gives bytes for a string that it cannot decode."""
    for node in graph.node:
        yield from (node.op_type, node.domain, *node.input, *node.output)
    yield from (tensor.name for tensor in graph.initializer)
    for value in (*graph.input, *graph.output, *graph.value_info):
        yield value.name
        yield from (dim.dim_param for dim in value.type.tensor_type.shape.dim)


def companions(source: ModelSource) -> list[str]:
    return list(dict.fromkeys(_placement(tensor)[0] for tensor in _external_tensors(parse(source))))


def load(source: ModelSource) -> onnx.ModelProto:
    """The model with all its data inside, taken from the source's companions."""
    model = parse(source)
    if any(node.op_type == "EPContext" for node in nodes(model)):
        raise UnsupportedModelError(
            "the model holds an EPContext node, which loads a file or compiled code; use the original model"
        )
    pieces = [(tensor, _external_data(tensor, source)) for tensor in _external_tensors(model)]
    if len(source.data) + sum(len(data) for _, data in pieces) > _LARGEST_MODEL:
        raise UnsupportedModelError("the model and its external data are over the limit of 2 GiB")
    for tensor, data in pieces:
        _take_in(tensor, data)
    return model


def _take_in(tensor: onnx.TensorProto, data: memoryview) -> None:
    tensor.raw_data = bytes(data)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def load_without_weights(source: ModelSource) -> onnx.ModelProto:
    """For a model that `load` has accepted: its large initializers are left empty, and their bytes unread."""
    model = _parse(without_large_tensors(source.data))
    for tensor in _external_tensors(model):
        if len(data := _external_data(tensor, source)) <= LARGE_TENSOR_BYTES:
            _take_in(tensor, data)
    return model


def without_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of subgraphs and functions too."""
    return _find(model, onnx.NodeProto)


def _find(message: Message, kind: type[_Found]) -> Iterator[_Found]:
    """Every message of a kind. Goes by the schema, so no subgraph, attribute or function can hide one."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, onnx.TensorProto | onnx.ValueInfoProto):
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _find(child, kind)


def _external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in _find(model, onnx.TensorProto) if tensor.data_location == tensor.EXTERNAL]


def _placement(tensor: onnx.TensorProto) -> tuple[str, int, int | None]:
    """The file, offset and length of a tensor's data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        length = int(entries["length"]) if "length" in entries else None
        return str(entries["location"]), int(entries.get("offset", 0)), length
    except (KeyError, ValueError) as error:
        raise InvalidModelError(f"tensor {tensor.name!r} does not say where its external data is") from error


def _external_data(tensor: onnx.TensorProto, source: ModelSource) -> memoryview:
    location, offset, length = _placement(tensor)
    if location not in source.companions:
        raise InvalidModelError(
            f"tensor {tensor.name!r} keeps its data in {location!r}, which did not come with the model; "
            f"compile the model by its path, with that file in its folder"
        )
    data = source.companions[location]
    end = len(data) if length is None else offset + length
    if not 0 <= offset <= end <= len(data):
        raise InvalidModelError(
            f"tensor {tensor.name!r} takes bytes {offset} to {end} of {location!r}, which has {len(data)}"
        )
    return data[offset:end]
