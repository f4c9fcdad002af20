"""ONNX files. The modules import the `onnx` package, which is large, so import them only when needed."""

from tensord_drivers.interface import ModelSource

_IR_VERSION_TAG = 0x08


def looks_like_onnx(source: ModelSource) -> bool:
    """The format has no magic number, but every writer starts with the IR version, a small integer."""
    data = source.data
    return len(data) > 8 and data[0] == _IR_VERSION_TAG and 0 < data[1] < 64 and data[2] != 0
