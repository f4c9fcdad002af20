"""What a session tells of an ONNX file that the daemon does not: its metadata, and the names of dimensions.

This does without the package `onnx`, which a program that runs models seldom has, and reads no weight.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tensord._ports import Port
from tensord_shm.protobuf import fields
from tensord_shm.specs import DYNAMIC

# Field numbers in onnx.proto.
_IR_VERSION, _PRODUCER, _DOMAIN, _VERSION, _DESCRIPTION, _GRAPH, _PROPERTIES = 1, 2, 4, 5, 6, 7, 14
_GRAPH_NAME, _INITIALIZERS, _GRAPH_DESCRIPTION, _INPUTS, _OUTPUTS = 2, 5, 10, 11, 12
_INITIALIZER_NAME = 8
_PROPERTY_KEY, _PROPERTY_VALUE = 1, 2
_VALUE_NAME, _VALUE_TYPE, _TENSOR_TYPE = 1, 2, 1
_ELEMENT_TYPE, _SHAPE, _DIMENSIONS, _SIZE, _SIZE_NAME = 1, 2, 1, 1, 2

_NO_VERSION = 2**63 - 1
_FIRST_IR_WITH_DEFAULTS = 4
"""In older files every weight is listed as an input, and none of them can be set."""
_ELEMENT_TYPES = {
    1: "float", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 8: "string", 9: "bool",
    10: "float16", 11: "double", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128", 16: "bfloat16",
}  # fmt: skip

Size = int | str | None


@dataclass(frozen=True)
class NodeArg:
    """An input or output."""

    name: str
    type: str
    shape: list[Size]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class _ProtobufMessage:
    """A protobuf message, whose fields are asked for by their numbers."""

    def __init__(self, parts: list[memoryview]) -> None:
        self._parts = parts

    def integer(self, number: int) -> int | None:
        values = [field.integer for part in self._parts for field in fields(part) if field.number == number]
        return values[-1] if values else None

    def string(self, number: int) -> str:
        return bytes([b"", *self._contents(number)][-1]).decode(errors="replace")

    def message(self, number: int) -> "_ProtobufMessage":
        """Protobuf merges a message that is given in several parts."""
        return _ProtobufMessage(list(self._contents(number)))

    def messages(self, number: int) -> list["_ProtobufMessage"]:
        return [_ProtobufMessage([content]) for content in self._contents(number)]

    def __bool__(self) -> bool:
        return bool(self._parts)

    def _contents(self, number: int) -> Iterator[memoryview]:
        return (field.content for part in self._parts for field in fields(part) if field.number == number)


@dataclass(frozen=True)
class Declarations:
    metadata: ModelMetadata
    inputs: list[NodeArg]
    inputs_with_defaults: list[NodeArg]
    outputs: list[NodeArg]


def read_declarations(data: memoryview) -> Declarations | None:
    """None if there is no graph. Raises ValueError for a damaged message."""
    model = _ProtobufMessage([data])
    if not (graph := model.message(_GRAPH)):
        return None
    version = model.integer(_VERSION)
    metadata = ModelMetadata(
        producer_name=model.string(_PRODUCER),
        graph_name=graph.string(_GRAPH_NAME),
        domain=model.string(_DOMAIN),
        description=model.string(_DESCRIPTION),
        graph_description=graph.string(_GRAPH_DESCRIPTION),
        version=_NO_VERSION if version is None else version,
        custom_metadata_map={
            entry.string(_PROPERTY_KEY): entry.string(_PROPERTY_VALUE)
            for entry in model.messages(_PROPERTIES)
        },
    )
    constants = {tensor.string(_INITIALIZER_NAME) for tensor in graph.messages(_INITIALIZERS)}
    inputs = [_node_arg(value) for value in graph.messages(_INPUTS)]
    has_defaults = (model.integer(_IR_VERSION) or 0) >= _FIRST_IR_WITH_DEFAULTS
    return Declarations(
        metadata,
        inputs=[each for each in inputs if each.name not in constants],
        inputs_with_defaults=[each for each in inputs if each.name in constants and has_defaults],
        outputs=[_node_arg(value) for value in graph.messages(_OUTPUTS)],
    )


def with_inferred_sizes(output: NodeArg, port: Port) -> NodeArg:
    """ONNX Runtime completes what the file says of an output with the sizes that it can infer."""
    inferred = [None if size == DYNAMIC else size for size in port.shape]
    if len(output.shape) != len(inferred):
        return NodeArg(output.name, output.type, output.shape or ([] if inferred == [None] else [*inferred]))
    pairs = zip(output.shape, inferred, strict=True)
    return NodeArg(output.name, output.type, [stated if known is None else known for stated, known in pairs])


def _node_arg(value: _ProtobufMessage) -> NodeArg:
    tensor = value.message(_VALUE_TYPE).message(_TENSOR_TYPE)
    element = _ELEMENT_TYPES.get(tensor.integer(_ELEMENT_TYPE) or 0, "undefined")
    shape = [_size(dimension) for dimension in tensor.message(_SHAPE).messages(_DIMENSIONS)]
    return NodeArg(value.string(_VALUE_NAME), f"tensor({element})", shape)


def _size(dimension: _ProtobufMessage) -> Size:
    size = dimension.integer(_SIZE)
    return size if size is not None and size >= 0 else dimension.string(_SIZE_NAME) or None
