"""A built graph as bytes: a header, a JSON description, then the constants. docs/reference/graphs.md specifies it."""

import struct

import msgspec

from tensord_shm.errors import InvalidArgumentError, InvalidModelError, InvalidStateError
from tensord_shm.graph import MAGIC, RecordedGraph, is_serialized_graph
from tensord_shm.graph.recorder import GraphRecorder
from tensord_shm.specs import QuantParams

VERSION = 1
MAX_DESCRIPTION_BYTES = 64 << 20

_HEADER = struct.Struct("<8sII")
"""MAGIC, the version, and the description's length."""


class _StoredRecord(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class _Quantization(_StoredRecord):
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    num_bits: int
    axis: int | None = None


class _Span(_StoredRecord):
    offset: int
    length: int


class _StoredTensor(_StoredRecord):
    dtype: str
    shape: tuple[int, ...]
    name: str = ""
    quantization: _Quantization | None = None
    data: _Span | None = None
    default_shape: tuple[int, ...] | None = None


class _StoredOperation(_StoredRecord):
    op: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attributes: dict[str, bool | int | float | str | tuple[bool | int | float, ...]] = {}


class _StoredGraph(_StoredRecord):
    tensors: list[_StoredTensor]
    operations: list[_StoredOperation]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def serialize(graph: RecordedGraph) -> bytes:
    """The same graph always gives the same bytes, so that clients share what is compiled from them."""
    tensors, constants = [], []
    offset = 0
    for tensor in graph.tensors:
        record = _StoredTensor(tensor.dtype, tensor.shape, tensor.name, default_shape=tensor.default_shape)
        if (q := tensor.quantization) is not None:
            record.quantization = _Quantization(q.scales, q.zero_points, q.num_bits, q.axis)
        if tensor.data is not None:
            record.data = _Span(offset, len(tensor.data))
            constants.append(tensor.data)
            offset += len(tensor.data)
        tensors.append(record)
    operations = [
        _StoredOperation(o.op, o.inputs, o.outputs, dict(sorted(o.attributes.items())))
        for o in graph.operations
    ]
    description = msgspec.json.encode(_StoredGraph(tensors, operations, graph.inputs, graph.outputs))
    return b"".join([_HEADER.pack(MAGIC, VERSION, len(description)), description, *constants])


def deserialize(data: memoryview) -> tuple[RecordedGraph, list[int]]:
    """Check untrusted bytes, and return the graph and an order in which its operations can run.

    Constants are views of `data`. Raises InvalidModelError.
    """
    description, constants = _sections(data)
    # Spans may overlap, but that must not let a small file stand for a large model.
    if sum(abs(tensor.data.length) for tensor in description.tensors if tensor.data) > len(constants):
        raise InvalidModelError(
            f"the graph is truncated: its constants need more than {len(constants)} bytes"
        )
    recorder = GraphRecorder()
    try:
        for index, tensor in enumerate(description.tensors):
            quantization, value = _quantization(index, tensor), _constant(index, tensor, constants)
            recorder.add_tensor(
                tensor.dtype, tensor.shape, tensor.name, quantization, value, tensor.default_shape
            )
        for operation in description.operations:
            recorder.add_operation(operation.op, operation.inputs, operation.outputs, operation.attributes)
        recorder.specify_ports(description.inputs, description.outputs)
        recorder.finish()
    except (InvalidArgumentError, InvalidStateError) as error:
        raise InvalidModelError(f"the graph is invalid: {error}") from None
    assert recorder.order is not None
    return recorder.form, recorder.order


def _sections(data: memoryview) -> tuple[_StoredGraph, memoryview]:
    if not is_serialized_graph(data) or len(data) < _HEADER.size:
        raise InvalidModelError("this is not a serialised graph: its header is missing")
    _, version, length = _HEADER.unpack_from(data)
    if version != VERSION:
        raise InvalidModelError(
            f"the graph is in format {version}, but this daemon reads format {VERSION}; upgrade the daemon"
        )
    if length > MAX_DESCRIPTION_BYTES:
        raise InvalidModelError(f"the graph's description is over {MAX_DESCRIPTION_BYTES >> 20} MiB")
    end = _HEADER.size + length
    if end > len(data):
        raise InvalidModelError(f"the graph is truncated: its description ends at byte {end} of {len(data)}")
    try:
        return msgspec.json.decode(data[_HEADER.size : end], type=_StoredGraph), data[end:]
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidModelError(f"the graph's description is damaged: {str(error)[:200]!r}") from None


def _quantization(index: int, tensor: _StoredTensor) -> QuantParams | None:
    if (q := tensor.quantization) is None:
        return None
    try:
        return QuantParams(q.scales, q.zero_points, q.num_bits, q.axis)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"tensor {index}: {error}") from None


def _constant(index: int, tensor: _StoredTensor, constants: memoryview) -> memoryview | None:
    if (span := tensor.data) is None:
        return None
    if not 0 <= span.offset <= span.offset + span.length <= len(constants):
        raise InvalidArgumentError(
            f"tensor {index}: its data lies outside the {len(constants)} bytes of constants"
        )
    return constants[span.offset : span.offset + span.length]
