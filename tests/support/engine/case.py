"""Building small random quantized models, and what LiteRT's reference kernels make of them."""

import math
from unittest import mock

import numpy as np
import pytest

from tensord_drivers.formats.tflite.writer import write_model
from tensord_drivers.model.description import ABSENT, Subgraph, Tensor
from tensord_drivers.runtimes.native import planner
from tensord_drivers.runtimes.native.steps import builder, matmul
from tensord_drivers.runtimes.native.steps.convolution import banding, fusion, tiling
from tensord_shm.specs import QuantParams
from tests.support.drivers import compile_model, open_driver, run_once
from tests.support.subjects import tflite_operation

BYTES = ("int8", "uint8")
QUANTIZED = (*BYTES, "int16")
_MAY_GIVE_SCALARS = (
    "GATHER",
    "GATHER_ND",
    "MEAN",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "SQUEEZE",
    "STRIDED_SLICE",
    "SUM",
    "UNPACK",
)
WIDTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 80, 130)


def reference(model, inputs):
    return reference_runs(model, [inputs])[0]


def reference_runs(model, stream):
    """The outputs of one interpreter for each set of inputs in turn."""
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    interpreter = litert.Interpreter(
        model_content=model, experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF
    )
    for port, array in zip(interpreter.get_input_details(), stream[0], strict=True):
        interpreter.resize_tensor_input(port["index"], array.shape)
    interpreter.allocate_tensors()
    sources, results = interpreter.get_input_details(), interpreter.get_output_details()
    outputs = []
    for inputs in stream:
        for port, array in zip(sources, inputs, strict=True):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        outputs.append([interpreter.get_tensor(port["index"]) for port in results])
    return outputs


def floats_allowed():
    """Within this, a float operator is planned even with no quantized model around it."""
    return mock.patch.object(planner, "is_float", lambda graph: False)


def shrink_thresholds(monkeypatch, seed):
    """Make small tensors meet what only large ones would: several threads, several bands, tiles and fusion."""
    monkeypatch.setattr(planner, "is_float", lambda graph: False)
    monkeypatch.setattr(builder, "MIN_TASK_WORK", 1)
    monkeypatch.setattr(matmul, "BAND_BYTES", (256, 128 << 10)[seed % 2])
    monkeypatch.setattr(banding, "BAND_BYTES", (256, 24 << 10)[seed % 2])
    monkeypatch.setattr(fusion, "CACHE_BYTES", 0)
    monkeypatch.setattr(tiling, "MAX_COST", (0, math.inf, math.inf)[seed // 2 % 3])


class Case:
    """A graph under construction, with an array for each of its inputs."""

    def __init__(self, seed):
        self.seed = seed
        self.rng = np.random.default_rng(seed)
        self.graph = Subgraph()
        self.inputs = []
        self.tolerance = 0
        """For floats that the reference takes from the C library or sums in another order."""

    @property
    def model(self):
        return write_model(self.graph)

    def expected(self):
        """The reference's outputs or, where those need only be near, the plain C kernels', once they are."""
        wanted = reference(self.model, self.inputs)
        if not self.tolerance:
            return wanted
        with floats_allowed():
            program = compile_model(
                open_driver("native", options={"instruction_set": "portable"}), self.model
            )
        own = run_once(program, *self.inputs)
        for actual, near in zip(own, wanted, strict=True):
            assert (actual.shape, actual.dtype) == (near.shape, near.dtype)
            np.testing.assert_allclose(actual, near, self.tolerance, self.tolerance)
        return own

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def in_turn(self, *choices):
        return choices[self.seed % len(choices)]

    def between(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def shape(self, rank=None):
        rank = rank or self.between(1, 4)
        return (*(self.between(1, 4) for _ in range(rank - 1)), self.pick(*WIDTHS))

    def broadcast(self, shape):
        """A shape that broadcasts to this one."""
        return tuple(self.pick(1, size) for size in shape[self.between(0, len(shape) - 1) :])

    def pair(self):
        """The shapes of two operands."""
        shape = self.shape()
        return self.pick((shape, shape), (shape, shape), (self.broadcast(shape), self.broadcast(shape)))

    def activation(self):
        return {"fused_activation_function": self.pick("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")}

    def elements(self, dtype, shape):
        """Uniform, or only the extremes."""
        if dtype == "float32":
            return (self.rng.integers(-2000, 2000, shape) / self.pick(8, 100)).astype(dtype)
        if dtype == "bool":
            return self.rng.random(shape) < self.pick(0.03, 0.5, 0.97)
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if self.pick(True, False, False):
            return self.rng.choice(np.array([low, low + self.pick(0, 1), high], dtype), shape)
        return self.rng.integers(low + self.pick(0, 1), high, shape, dtype, endpoint=True)

    def scale(self, near=0.05):
        """Powers of two make ties."""
        scale = near * 2 ** self.rng.uniform(-2, 2)
        return 2.0 ** round(math.log2(scale)) if self.pick(True, False, False) else scale

    def quantization(self, dtype, near=0.05):
        if dtype not in QUANTIZED:
            return None
        if dtype == "int16":
            return QuantParams((self.scale(near / 256),), (0,), 16)
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        zero_point = self.pick(low, high, low + 128, *(self.between(low, high) for _ in range(3)))
        return QuantParams((self.scale(near),), (zero_point,), signed=dtype == "int8")

    def tensor(self, dtype, shape, quantization=None, data=None):
        name = f"t{len(self.graph.tensors)}"
        self.graph.tensors.append(
            Tensor(dtype=dtype, shape=shape, name=name, quantization=quantization, data=data)
        )
        return len(self.graph.tensors) - 1

    def constant(self, array, quantization=None):
        array = array if isinstance(array, np.ndarray) else np.array(array, np.int32)
        return self.tensor(array.dtype.name, array.shape, quantization, array.tobytes())

    def input(self, dtype, shape, quantization=None):
        """Sometimes behind a copy, after which the engine stores it as its kernels prefer."""
        quantization = quantization or self.quantization(dtype)
        index = self.tensor(dtype, shape, quantization)
        self.graph.inputs += (index,)
        self.inputs.append(self.elements(dtype, shape))
        return self._copy(index) if dtype in BYTES and shape and self.pick(True, False) else index

    def given(self, array, quantization=None):
        """An input with these elements."""
        index = self.input(array.dtype.name, array.shape, quantization)
        self.inputs[-1] = array
        return index

    def _copy(self, index):
        source = self.graph.tensors[index]
        copy = self.tensor(source.dtype, source.shape, source.quantization)
        axis = {"axis": 0, "fused_activation_function": "NONE"}
        self.graph.operations.append(tflite_operation("CONCATENATION", [index], [copy], **axis))
        return copy

    def apply(self, op, inputs, dtype=None, quantization=None, *, count=1, final=True, **attributes):
        """By default the outputs are like the first input. Both runtimes work out their shapes."""
        first = self.graph.tensors[inputs[0]]
        kind = (dtype, (1,), quantization) if dtype else (first.dtype, (1,), first.quantization)
        outputs = tuple(self.tensor(*kind) for _ in range(count))
        if op == "TOPK_V2":
            outputs = (outputs[0], self.tensor("int32", (1,)))
        self.graph.operations.append(tflite_operation(op, inputs, outputs, **attributes))
        for index in outputs if final else ():
            inner = (
                self.graph.tensors[index].dtype in BYTES
                and op not in _MAY_GIVE_SCALARS
                and self.pick(True, False)
            )
            self.graph.outputs += (self._copy(index) if inner else index,)
        return outputs[0]

    def window(self, kernel, dilation=(1, 1)):
        """Attributes, and an image size that the kernel fits."""
        padding = self.pick("SAME", "VALID")
        reach = [1 if padding == "SAME" else (k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
        stride = self.pick(1, 1, 2, None)
        strides = {name: stride or self.between(1, 3) for name in ("stride_h", "stride_w")}
        return {"padding": padding, **strides}, tuple(least + self.pick(0, 1, 4, 7, 12) for least in reach)

    def layer(self, x, shape, axis=0, *, biased=False):
        """Weights, a bias, and an output's quantization under which few results saturate, as a rule."""
        tensor, channels = self.graph.tensors[x], shape[axis]
        if tensor.dtype == "float32":
            weights, bias = (self.rng.normal(0, 0.1, each).astype("float32") for each in (shape, channels))
            return (
                self.constant(weights),
                self.constant(bias) if biased or self.pick(True, False) else ABSENT,
                None,
            )
        dtype = "uint8" if tensor.dtype == "uint8" else "int8"
        weights = self.elements(dtype, shape)
        if dtype == "uint8":
            quantization = self.quantization(dtype, 0.01)
        else:
            count = self.pick(1, channels, channels)
            scales = [self.scale(0.01) * self.pick(*[1] * 15, 1e-5, 1e-12) for _ in range(count)]
            quantization = QuantParams(scales, [0] * count, axis=axis if count > 1 else None)
        spread = 64 * math.sqrt(weights.size / channels)
        if self.pick(*[False] * 5, True):  # Tiny weights, for factors near and above 1.
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            tiny = self.rng.integers(-1, 2, shape) + quantization.zero_points[0]
            weights, spread = tiny.clip(low, high).astype(dtype), 1
        input_scale = tensor.quantization.scales[0]
        wide = tensor.dtype == "int16"
        output = self.quantization(tensor.dtype, input_scale * 0.01 * spread * (256 if wide else 1))
        bias = ABSENT
        if biased or self.pick(True, True, False):
            limit = int(spread * (20_000 if wide else 100))
            values = self.rng.integers(-limit, limit, channels).astype("int64" if wide else "int32")
            scales = [np.float32(input_scale) * np.float32(scale) for scale in quantization.scales]
            bias = self.constant(
                values, QuantParams(scales, [0] * len(scales), 32, 0 if scales[1:] else None)
            )
        return self.constant(weights, quantization), bias, output
