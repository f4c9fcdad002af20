"""ONNX files. The modules import the `onnx` package, which is large, so import them only when needed."""

import re

from tensord_drivers.interface import ModelSource

_IR_VERSION_TAG = 0x08


def looks_like_onnx(source: ModelSource) -> bool:
    """The format has no magic number, but every writer starts with the IR version, a small integer."""
    data = source.data
    return len(data) > 8 and data[0] == _IR_VERSION_TAG and 0 < data[1] < 64 and data[2] != 0


def mentions_quantization(source: ModelSource) -> bool:
    """Whether the name of any operator that quantizes is among the file's bytes. Far quicker than parsing them."""
    return any(re.search(word, source.data) for word in (b"uantizeLinear", b"QLinear", b"QGemm"))


def mentions_integer_products(source: ModelSource) -> bool:
    """The same, with the operators that quantize nothing or do it by themselves."""
    words = (b"MatMulInteger", b"ConvInteger", b"DynamicQuantize", b"QAttention")
    return mentions_quantization(source) or any(re.search(word, source.data) for word in words)
