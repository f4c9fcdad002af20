"""Takes the weights out of an ONNX file without reading them, which the protobuf library cannot do."""

from collections.abc import Iterator

LARGE_TENSOR_BYTES = 4096
"""A constant of more bytes is a weight, whose values decide no shape."""

# Field numbers in onnx.proto, and protobuf's wire types.
_MODEL_GRAPH, _GRAPH_INITIALIZER = 7, 5
_TENSOR_DATA = {4, 5, 7, 9, 10, 11}
_VARINT, _LENGTH_DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def without_large_tensors(model: memoryview) -> bytes:
    """The file, which must be sound, with the data of its main graph's large initializers left out."""
    return _skim(model, (_MODEL_GRAPH, _GRAPH_INITIALIZER))


def _skim(message: memoryview, path: tuple[int, ...]) -> bytes:
    """`path` has the numbers of the fields that lead from this message down to a tensor."""
    pieces: list[bytes | memoryview] = []
    for number, field, content in _fields(message):
        if len(content) <= LARGE_TENSOR_BYTES or number not in (path[:1] or _TENSOR_DATA):
            pieces.append(field)
        elif path:
            inner = _skim(content, path[1:])
            pieces += [_varint(number << 3 | _LENGTH_DELIMITED), _varint(len(inner)), inner]
    return b"".join(pieces)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, all its bytes, and its content if it has a length."""
    position = 0
    while position < len(message):
        start = position
        tag, position = _read_varint(message, position)
        kind, length = tag & 7, 0
        if kind in (_VARINT, _LENGTH_DELIMITED):
            value, position = _read_varint(message, position)
            length = value if kind == _LENGTH_DELIMITED else 0
        position += length + _FIXED_BYTES.get(kind, 0)
        yield tag >> 3, message[start:position], message[position - length : position]


def _read_varint(data: memoryview, position: int) -> tuple[int, int]:
    value = shift = 0
    while data[position] & 0x80:
        value |= (data[position] & 0x7F) << shift
        position, shift = position + 1, shift + 7
    return value | data[position] << shift, position + 1


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
