"""How each ONNX operator is made of ours."""

from tensord_drivers.formats.onnx.nodes import arithmetic, movement, quantized, windows
from tensord_drivers.formats.onnx.nodes.reading import NodeReader

_FLOAT_READERS = {**arithmetic.READERS, **movement.READERS, **windows.READERS}

READERS: dict[str, NodeReader] = {**_FLOAT_READERS, **quantized.readers(_FLOAT_READERS)}
"""By the operator's name, which has its domain in front unless that is the standard's."""
