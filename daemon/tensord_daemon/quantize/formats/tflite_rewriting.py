"""Turns chosen operators of a float TFLite file into int8 ones, by TFLite's quantization specification.

No release of ai-edge-quantizer can be installed beside the LiteRT that tensord needs: each pins an older one.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tensord_daemon.quantize.formats.tflite_file import TfliteFile
from tensord_daemon.quantize.layers import TensorKey, ValueRange


class Weighing(NamedTuple):
    """Where an operator with weights, which are always its second input, has the rest."""

    data: int
    bias: int
    channel_axis: int | None


WEIGHING = {
    "CONV_2D": Weighing(0, 2, 0),
    "DEPTHWISE_CONV_2D": Weighing(0, 2, 3),
    "FULLY_CONNECTED": Weighing(0, 2, 0),
    "TRANSPOSE_CONV": Weighing(2, 3, 0),
    "BATCH_MATMUL": Weighing(0, 2, None),
}
MOVING = (
    "DEPTH_TO_SPACE", "EXPAND_DIMS", "GATHER", "MAX_POOL_2D", "MIRROR_PAD", "PAD", "RESHAPE",
    "RESIZE_NEAREST_NEIGHBOR", "SLICE", "SPACE_TO_DEPTH", "SPLIT", "SPLIT_V", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE",
    "UNPACK",
)  # fmt: skip
AVERAGING = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")
"""Like those that move elements, these must keep their input's scale."""
JOINING = ("CONCATENATION", "PACK")


class _TensorEncoding(NamedTuple):
    scale: float
    zero_point: int

    @classmethod
    def covering(cls, low: float, high: float) -> "_TensorEncoding":
        low, high = min(low, 0), max(high, 0)
        scale = float(np.float32((high - low or 1) / 255))
        return cls(scale, min(round(-low / scale) - 128, 127))


_PRESCRIBED = {"LOGISTIC": _TensorEncoding(1 / 256, -128), "TANH": _TensorEncoding(1 / 128, 0)}
_LEAST_RELATIVE_SCALE = 1e-6
"""For a channel whose weights are all but zero, beside the largest channel's."""


class Rewriter:
    """Each float tensor keeps its index, and gets int8 twins. A conversion is added where one form lacks the other."""

    def __init__(self, file: TfliteFile, ranges: Mapping[TensorKey, ValueRange]) -> None:
        self._file = file
        self._ranges = ranges
        self._operators: list[Any] = []
        self._twins: dict[int, dict[_TensorEncoding, int]] = {}
        """For each float tensor, by their encodings. The first is the one that the others are made from."""
        self._only_as_integers: set[int] = set()

    def rewrite(self, chosen: Collection[int]) -> None:
        graph = self._file.graph
        for position, operator in enumerate(graph.operators):
            if position in chosen:
                self._quantize(operator)
            else:
                self._provide_floats(operator.inputs or ())
            self._operators.append(operator)
        self._provide_floats(graph.outputs)
        graph.operators = self._operators

    def _quantize(self, operator: Any) -> None:
        file = self._file
        kind, inputs = file.kind(operator), operator.inputs
        floats = [at for at, index in enumerate(inputs) if index >= 0 and file.dtype(index) == "float32"]
        if kind in WEIGHING and file.is_constant(inputs[1]):
            floats = [WEIGHING[kind].data]
            self._quantize_weights(inputs, WEIGHING[kind], self._encoding(inputs[floats[0]]).scale)
        if kind in (*MOVING, *AVERAGING):
            result = self._encoding(inputs[floats[0]])
        else:
            result = _PRESCRIBED.get(kind) or _TensorEncoding.covering(*self._ranges[operator.outputs[0]])
        for at in floats:
            inputs[at] = self._twin(inputs[at], result if kind in JOINING else self._encoding(inputs[at]))
        for at, index in enumerate(operator.outputs):
            operator.outputs[at] = file.add_tensor(index, "int8", _parameters(*result))
            self._twins[index] = {result: operator.outputs[at]}
            self._only_as_integers.add(index)

    def _quantize_weights(self, inputs: list[int], weighing: Weighing, input_scale: float) -> None:
        file, axis = self._file, weighing.channel_axis
        weights = file.array(inputs[1])
        others = tuple(each for each in range(weights.ndim) if each != axis)
        scales = np.abs(weights).max(others, keepdims=True) / 127
        scales = np.maximum(scales, (scales.max() or 1) * _LEAST_RELATIVE_SCALE)
        if len(inputs) > weighing.bias and inputs[weighing.bias] >= 0:
            bias = file.array(inputs[weighing.bias]).astype(np.float64)
            # A bias counts in steps of the two scales' product, and must leave room for the sum in 32 bits.
            scales = np.maximum(scales, np.abs(bias).reshape(scales.shape) / input_scale / 2**30).astype(
                np.float32
            )
            steps = scales.ravel() * np.float32(input_scale)
            inputs[weighing.bias] = file.add_tensor(
                inputs[weighing.bias], "int32", _parameters(steps, 0), np.rint(bias / steps)
            )
        inputs[1] = file.add_tensor(
            inputs[1], "int8", _parameters(scales, 0, axis or 0), np.rint(weights / scales)
        )

    def _encoding(self, index: int) -> _TensorEncoding:
        if index in self._twins and not self._file.is_constant(index):
            return next(iter(self._twins[index]))
        if self._file.is_constant(index):
            values = self._file.array(index)
            return _TensorEncoding.covering(float(values.min()), float(values.max()))
        return _TensorEncoding.covering(*self._ranges[index])

    def _twin(self, index: int, encoding: _TensorEncoding) -> int:
        file, twins = self._file, self._twins.setdefault(index, {})
        if encoding not in twins:
            if file.is_constant(index):
                steps = np.rint(file.array(index) / encoding.scale) + encoding.zero_point
                twin = file.add_tensor(index, "int8", _parameters(*encoding), np.clip(steps, -128, 127))
            else:
                twin = file.add_tensor(index, "int8", _parameters(*encoding))
                self._operators.append(file.conversion("QUANTIZE", next(iter(twins.values()), index), twin))
            twins[encoding] = twin
        return twins[encoding]

    def _provide_floats(self, indices: Collection[int]) -> None:
        for index in sorted(self._only_as_integers.intersection(indices)):
            self._only_as_integers.remove(index)
            self._operators.append(
                self._file.conversion("DEQUANTIZE", next(iter(self._twins[index].values())), index)
            )


def _parameters(scales: Any, zero_point: int, axis: int = 0) -> Any:
    parameters = schema.QuantizationParametersT()
    parameters.scale = np.ravel(scales).astype(np.float32)
    parameters.zeroPoint = np.full(len(parameters.scale), zero_point, np.int64)
    parameters.quantizedDimension = axis
    return parameters
