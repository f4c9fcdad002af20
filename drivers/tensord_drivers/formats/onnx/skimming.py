"""Takes the weights out of an ONNX file without reading them, which the protobuf library cannot do."""

from tensord_shm.protobuf import LENGTH_DELIMITED, fields, varint

LARGE_TENSOR_BYTES = 4096
"""A constant of more bytes is a weight, whose values decide no shape."""

# Field numbers in onnx.proto.
_MODEL_GRAPH, _GRAPH_INITIALIZER = 7, 5
_TENSOR_DATA = {4, 5, 7, 9, 10, 11}


def without_large_tensors(model: memoryview) -> bytes:
    """The file, which must be sound, with the data of its main graph's large initializers left out."""
    return _skim(model, (_MODEL_GRAPH, _GRAPH_INITIALIZER))


def _skim(message: memoryview, path: tuple[int, ...]) -> bytes:
    """`path` has the numbers of the fields that lead from this message down to a tensor."""
    pieces: list[bytes | memoryview] = []
    for number, field, content, _ in fields(message):
        if len(content) <= LARGE_TENSOR_BYTES or number not in (path[:1] or _TENSOR_DATA):
            pieces.append(field)
        elif path:
            inner = _skim(content, path[1:])
            pieces += [varint(number << 3 | LENGTH_DELIMITED), varint(len(inner)), inner]
    return b"".join(pieces)
