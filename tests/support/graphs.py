"""Building graphs briefly, and running their lowered form straight on LiteRT."""

import numpy as np
import pytest

from tensord import Graph, QuantParams
from tensord_drivers.formats.graph import lower


class Sketch:
    """A Graph whose operations make their own outputs."""

    def __init__(self):
        self.graph = Graph()
        self._inputs = []

    def input(self, shape, dtype="float32", **options):
        self._inputs.append(self.graph.add_tensor(dtype, shape, **options))
        return self._inputs[-1]

    def constant(self, array, dtype=None, **options):
        array = np.asarray(array, dtype)
        return self.graph.add_tensor(array.dtype, array.shape, data=array, **options)

    def op(self, op, inputs, shape, dtype="float32", name=None, quantization=None, **attributes):
        output = self.graph.add_tensor(dtype, shape, name=name, quantization=quantization)
        self.graph.add_operation(op, inputs, [output], **attributes)
        return output

    def finish(self, *outputs):
        self.graph.specify_inputs_and_outputs(self._inputs, outputs)
        self.graph.finish()
        return self.graph


def lowered(graph):
    return lower(memoryview(graph._serialize()))


def run_tflite(content, arrays, *, reference=True):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    resolver = litert.OpResolverType.BUILTIN_REF if reference else litert.OpResolverType.AUTO
    interpreter = litert.Interpreter(
        model_content=content, experimental_op_resolver_type=resolver, num_threads=1
    )
    ports = interpreter.get_input_details()
    for port, array in zip(ports, arrays, strict=True):
        if tuple(port["shape"]) != array.shape:
            interpreter.resize_tensor_input(port["index"], array.shape, strict=True)
    interpreter.allocate_tensors()
    for port, array in zip(ports, arrays, strict=True):
        interpreter.set_tensor(port["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def covering(values, dtype):
    """Per-tensor quantization that spans the values, and zero."""
    low, high = min(float(np.min(values)), -0.01), max(float(np.max(values)), 0.01)
    if dtype == "int16":
        return QuantParams([np.float32(max(-low, high) / 32767)], [0], num_bits=16)
    scale = np.float32((high - low) / 255)
    return QuantParams([scale], [round(-low / scale) - 128 * (dtype == "int8")], signed=dtype == "int8")


def symmetric(weights, axis=None):
    """int8 quantization as TFLite's converter gives weights."""
    others = tuple(i for i in range(weights.ndim) if i != axis)
    scales = np.atleast_1d(np.abs(weights).max(axis=others) / 127 + 1e-9).astype(np.float32)
    return QuantParams(scales, [0] * len(scales), axis=axis)


def quantized_network(dtype, seed):
    """A small classifier with random weights, and an image for it. It gives features, then probabilities."""
    rng, sketch = np.random.default_rng(seed), Sketch()

    def spanning(bound):
        return covering([-rng.uniform(0.2, 1) * bound, bound], dtype)

    def step(op, inputs, rank=4, bound=3, **attributes):
        return sketch.op(op, inputs, [-1] * rank, dtype, quantization=spanning(bound), **attributes)

    def layer(op, x, shape, **attributes):
        weights = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        q = symmetric(weights, 0) if dtype == "int8" else covering(weights, dtype)
        bias = sketch.constant(rng.integers(-2000, 2000, shape[0]), "int32")
        return step(
            op, [x, sketch.constant(q.quantize(weights), quantization=q), bias], len(shape), **attributes
        )

    q = spanning(2)
    x = sketch.input([1, 20, 18, 3], dtype, quantization=q)
    x = layer("CONV2D", x, (8, 3, 3, 3), strides=2, pad=1, activation_type="relu6")
    branch = layer("DEPTHWISE_CONV2D_NATIVE", x, (16, 3, 3, 1), pad_mode="same", dilation=[1, 2])
    branch = layer("CONV2D", step("HSWISH", [branch]), (8, 1, 1, 16))
    x = step("MUL", [step("ADD", [x, branch], activationtype="relu"), step("SIGMOID", [branch], bound=1)])
    pools = [step(op, [x], kernel_size=3, stride=2, pad_mode="same") for op in ("MAX_POOL", "AVG_POOL")]
    features = step("MAX_POOL", [step("CONCAT", pools, axis=3)], kernel_size=2, pad=1)
    logits = layer("FULL_CONNECTION", step("AVG_POOL", [features], global_=True), (10, 16))
    graph = sketch.finish(features, step("SOFTMAX", [logits], 2, bound=1))
    return graph, q.quantize(rng.uniform(-2, 2, (1, 20, 18, 3)))
