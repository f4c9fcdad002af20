"""A TFLite model, brought to plain float32 and calibrated on LiteRT."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tensord_daemon.quantize.formats.interface import ALREADY_QUANTIZED, Arrays
from tensord_daemon.quantize.formats.tflite_file import TfliteFile
from tensord_daemon.quantize.formats.tflite_rewriting import AVERAGING, JOINING, MOVING, WEIGHING, Rewriter
from tensord_daemon.quantize.layers import FileOperator, Role, TensorKey, ValueRange
from tensord_drivers import ModelSource
from tensord_drivers.runtimes.litert.runtime import interpreter_module, package
from tensord_shm.errors import InvalidArgumentError, UnsupportedModelError
from tensord_shm.specs import Shape

_COMPUTING = (
    *AVERAGING, "ADD", "BATCH_MATMUL", "HARD_SWISH", "LEAKY_RELU", "MEAN", "PRELU", "RELU_0_TO_1", "SUB", "TANH",
)  # fmt: skip
_ROLES = {
    **dict.fromkeys(MOVING, Role.MOVES),
    **dict.fromkeys(JOINING, Role.JOINS),
    **dict.fromkeys(_COMPUTING, Role.COMPUTES),
    **dict.fromkeys(("RELU", "RELU6"), Role.RELU),
    "LOGISTIC": Role.SIGMOID,
    "MUL": Role.MULTIPLIES,
    "SOFTMAX": Role.SOFTMAX,
}


class TfliteModel:
    def __init__(self, source: ModelSource) -> None:
        file = self._file = TfliteFile(bytes(source.data))
        for operator in file.graph.operators:
            weighing = WEIGHING.get(file.kind(operator))
            if weighing and file.dtype(operator.inputs[weighing.data]) in ("int8", "uint8", "int16"):
                raise InvalidArgumentError(ALREADY_QUANTIZED)
        _restore_weights(file)
        self.outputs: Collection[TensorKey] = set(file.graph.outputs)
        self.nodes = [_node(file, operator) for operator in file.graph.operators]

    def prepare_for(self, shapes: Collection[tuple[Shape, ...]]) -> None:
        """`native` plans each operator of TFLite for whatever shapes come."""

    def observer(self, tensors: Sequence[TensorKey]) -> Callable[[Arrays], list[ValueRange]]:
        file = self._file.copy()
        file.forget_signatures()
        # An input is read from where it was put: LiteRT lets no tensor be an input and an output.
        inputs = list(file.graph.inputs)
        file.graph.outputs = [key for key in tensors if key not in inputs]
        order = [*inputs, *file.graph.outputs]
        interpreter = interpreter_module(package()).Interpreter(
            model_content=file.serialized(), num_threads=1
        )
        ports = interpreter.get_input_details()
        places = dict(zip(order, (*file.graph.inputs, *file.graph.outputs), strict=True))

        def observe(arrays: Arrays) -> list[ValueRange]:
            for port, array in zip(ports, arrays, strict=True):
                interpreter.resize_tensor_input(port["index"], array.shape)
            interpreter.allocate_tensors()
            for port, array in zip(ports, arrays, strict=True):
                interpreter.set_tensor(port["index"], array)
            interpreter.invoke()
            views = (interpreter.tensor(places[key])() for key in tensors)
            return [(float(view.min()), float(view.max())) for view in views]

        return observe

    def quantized(self, nodes: Collection[int], ranges: Mapping[TensorKey, ValueRange]) -> bytes:
        file = self._file.copy()
        Rewriter(file, ranges).rewrite(nodes)
        return file.serialized()


def _restore_weights(file: TfliteFile) -> None:
    """Weights in float16 come through a DEQUANTIZE. Those of a "dynamic range" model are read as they are."""
    reals: dict[int, int] = {}
    operators = []
    for operator in file.graph.operators:
        kind, inputs = file.kind(operator), operator.inputs or []
        if kind == "DEQUANTIZE" and file.is_constant(inputs[0]):
            reals[operator.outputs[0]] = _as_floats(file, inputs[0])
            continue
        if kind in WEIGHING and file.is_constant(inputs[1]) and file.dtype(inputs[1]) != "float32":
            reals[inputs[1]] = _as_floats(file, inputs[1])
        inputs[:] = [reals.get(index, index) for index in inputs]
        operators.append(operator)
    file.graph.operators = operators


def _as_floats(file: TfliteFile, index: int) -> int:
    tensor, dtype = file.graph.tensors[index], file.dtype(index)
    if dtype not in ("float16", "int8", "uint8") or tensor.sparsity:
        raise UnsupportedModelError(
            f"the weights {file.name(index)!r} are {'sparse' if tensor.sparsity else dtype}, which cannot be "
            "turned back into floats; start from the model that this one was made from"
        )
    values = file.array(index).astype(np.float32)
    if dtype != "float16":
        stated = tensor.quantization
        shape = [-1 if axis == stated.quantizedDimension else 1 for axis in range(values.ndim)]
        values = (values - np.reshape(stated.zeroPoint, shape)) * np.reshape(stated.scale, shape)
    return file.add_tensor(index, "float32", data=values)


def _node(file: TfliteFile, operator: Any) -> FileOperator:
    kind = file.kind(operator)
    inputs, outputs = (
        tuple(filter(file.is_computed_float, side or ())) for side in (operator.inputs, operator.outputs)
    )
    role = _ROLES.get(kind, Role.FLOAT_ONLY)
    if kind in WEIGHING and inputs == (operator.inputs[WEIGHING[kind].data],):
        role = Role.WEIGHS
    if not (inputs and outputs):
        role = Role.FLOAT_ONLY
    return FileOperator(file.name(outputs[0]) if outputs else "", kind, role, inputs, outputs)
