"""An ONNX model, quantized by ONNX Runtime's quantizer into the QDQ form."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tensord_daemon.quantize.formats.interface import Arrays
from tensord_daemon.quantize.formats.onnx_restoring import restored
from tensord_daemon.quantize.layers import FileOperator, Role, TensorKey, ValueRange
from tensord_drivers import ModelSource
from tensord_drivers.adapters import reason
from tensord_drivers.formats.onnx import files
from tensord_drivers.runtimes.onnxruntime.sessions import open_session, runtime
from tensord_shm.errors import UnsupportedModelError
from tensord_shm.specs import Shape

_WEIGHING = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MOVING = (
    "DepthToSpace", "Flatten", "Gather", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze",
)  # fmt: skip
_COMPUTING = (
    "Add", "AveragePool", "Clip", "GlobalAveragePool", "HardSigmoid", "HardSwish", "LeakyRelu", "MatMul", "Pad",
    "PRelu", "ReduceMean", "Resize", "Sub", "Tanh",
)  # fmt: skip
_ROLES = {
    **dict.fromkeys(_MOVING, Role.MOVES),
    **dict.fromkeys(_COMPUTING, Role.COMPUTES),
    "Concat": Role.JOINS,
    "Mul": Role.MULTIPLIES,
    "Relu": Role.RELU,
    "Sigmoid": Role.SIGMOID,
    "Softmax": Role.SOFTMAX,
}


class OnnxModel:
    def __init__(self, source: ModelSource) -> None:
        self._adopt(files.load(source))

    def prepare_for(self, shapes: Collection[tuple[Shape, ...]]) -> None:
        """A YOLO for any size counts out its grid with Range. Its numbers grow with the input, past those seen."""
        if all(node.kind != "Range" for node in self.nodes):
            return
        if len(shapes) > 1:
            raise UnsupportedModelError(
                "the operator Range cannot be quantized for inputs of any shape; give samples of one shape, "
                "which the result will then have"
            )
        for value, shape in zip(self._model.graph.input, min(shapes), strict=True):
            value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))
        self._adopt(self._model)

    def _adopt(self, model: onnx.ModelProto) -> None:
        self._model = restored(model)
        graph = self._model.graph
        constants = {tensor.name for tensor in graph.initializer}
        floats = {
            value.name
            for value in (*graph.input, *graph.value_info, *graph.output)
            if value.type.tensor_type.elem_type == TensorProto.FLOAT and value.name not in constants
        }
        self.outputs: Collection[TensorKey] = {value.name for value in graph.output}
        self.nodes: list[FileOperator] = []
        names = set()
        for index, node in enumerate(graph.node):
            if not node.name or node.name in names:  # The quantizer knows nodes by their names.
                node.name = f"{node.name or node.op_type}#{index}"
            names.add(node.name)
            inputs, outputs = (
                tuple(name for name in side if name in floats) for side in (node.input, node.output)
            )
            role = _ROLES.get(node.op_type, Role.FLOAT_ONLY)
            if node.op_type in _WEIGHING and constants.issuperset(filter(None, node.input[1:])):
                role = Role.WEIGHS
            if node.domain or not (inputs and outputs):
                role = Role.FLOAT_ONLY
            self.nodes.append(FileOperator(node.name, node.op_type, role, inputs, outputs))

    def observer(self, tensors: Sequence[TensorKey]) -> Callable[[Arrays], list[ValueRange]]:
        model = copy.deepcopy(self._model)
        extremes = []
        for name in map(str, tensors):
            for kind in ("ReduceMin", "ReduceMax"):
                extremes.append(f"{name}#{kind}")
                model.graph.node.append(helper.make_node(kind, [name], extremes[-1:], keepdims=0))
                model.graph.output.append(helper.make_tensor_value_info(extremes[-1], TensorProto.FLOAT, []))
        session = open_session(model.SerializeToString(), level=1)
        ports = [
            (value.name, helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
            for value in model.graph.input
        ]

        def observe(inputs: Arrays) -> list[ValueRange]:
            feed = {
                name: np.asarray(array, dtype) for (name, dtype), array in zip(ports, inputs, strict=True)
            }
            values = list(map(float, session.run(extremes, feed)))
            return list(zip(values[::2], values[1::2], strict=True))

        return observe

    def quantized(self, nodes: Collection[int], ranges: Mapping[TensorKey, ValueRange]) -> bytes:
        runtime()  # This switches the telemetry off, which must come before the package is imported.
        from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
        from onnxruntime.quantization.calibrate import TensorsData

        model, chosen = copy.deepcopy(self._model), [self.nodes[index] for index in nodes]
        touched = {key for node in chosen for key in (*node.inputs, *node.outputs)}
        bounds = {key: tuple(np.array(end, np.float32) for end in ranges[key]) for key in touched}
        quantizer = QDQQuantizer(
            model,
            per_channel=True,
            reduce_range=False,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, bounds),
            nodes_to_quantize=[node.name for node in chosen],
            nodes_to_exclude=[],
            op_types_to_quantize=sorted({node.kind for node in chosen}),
            extra_options={"ForceQuantizeNoInputCheck": True},
        )
        try:
            quantizer.quantize_model()
        except (ValueError, RuntimeError, AssertionError) as error:
            raise UnsupportedModelError(f"ONNX Runtime cannot quantize the model: {reason(error)}") from error
        quantizer.model.topological_sort()
        _make_weights_unsigned(quantizer.model.model.graph)
        return bytes(quantizer.model.model.SerializeToString())


def _make_weights_unsigned(graph: onnx.GraphProto) -> None:
    """Adds 128 to the weights and their zero points, which leaves the reals that they stand for as they are.

    On x86 without VNNI, ONNX Runtime multiplies unsigned by signed bytes with an instruction that saturates, and gives
    wrong answers. Two unsigned operands are exact there. The quantizer is still asked for signed weights, because
    only for those does it see to it that a bias fits 32 bits.
    """
    stored = {name for node in graph.node if node.op_type == "DequantizeLinear" for name in node.input}
    for tensor in graph.initializer:
        if tensor.name in stored and tensor.data_type == TensorProto.INT8:
            unsigned = (numpy_helper.to_array(tensor).astype(np.int16) + 128).astype(np.uint8)
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(unsigned), tensor.name))
