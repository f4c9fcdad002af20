"""Building small random quantized ONNX models, damaging them, and what ONNX Runtime makes of them."""

import math

import numpy as np
import pytest

from tests.support.engine.case import BYTES, Case

onnx = pytest.importorskip("onnx")


def oracle(model, inputs):
    """Without optimizations, so that each node is computed as the standard defines it."""
    ort = pytest.importorskip("onnxruntime")
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(model, options)
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})


class OnnxCase(Case):
    """Tensors go by name. A quantized one is a list of three: its integers, its scale and its zero point."""

    def __init__(self, seed, opset=19):
        super().__init__(seed)
        self.graph, self.opset = onnx.GraphProto(name="case"), opset
        self.dtype = self.pick(*BYTES)
        self._count = 0

    @property
    def model(self):
        sets = [onnx.helper.make_opsetid(*each) for each in (("", self.opset), ("com.microsoft", 1))]
        return onnx.ModelProto(ir_version=9, opset_import=sets, graph=self.graph).SerializeToString()

    def _name(self):
        self._count += 1
        return f"t{self._count}"

    def constant(self, values, dtype="int64"):
        array = values if isinstance(values, np.ndarray) else np.array(values, dtype)
        self.graph.initializer.append(onnx.numpy_helper.from_array(array, name := self._name()))
        return name

    def apply(self, op, *inputs, count=None, **attributes):
        outputs = [self._name() for _ in range(count or 1)]
        domain = "" if onnx.defs.has(op) else "com.microsoft"
        self.graph.node.append(
            onnx.helper.make_node(op, inputs, outputs, f"{op}_{outputs[0]}", domain=domain, **attributes)
        )
        return outputs if count else outputs[0]

    def parameters(self, near=0.05, dtype=None):
        q = self.quantization(dtype := dtype or self.dtype, near)
        return [self.constant(q.scales[0], "float32"), self.constant(q.zero_points[0], dtype)]

    def port(self, dtype, shape):
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.graph.input.append(onnx.helper.make_tensor_value_info(name := self._name(), kind, shape))
        self.inputs.append(self.elements(dtype, shape))
        return name

    def input(self, shape, dtype=None):
        """An image is often behind a pooling that changes nothing, after which the engine holds it in NHWC."""
        x = self.port(dtype := dtype or self.dtype, shape)
        if len(shape) == 4 and self.opset >= 12 and self.pick(True, True, False):
            x = self.apply("MaxPool", x, kernel_shape=[1, 1])
        return [x, *self.parameters(dtype=dtype)]

    def reals(self, shape):
        return self.apply("DequantizeLinear", *self.input(shape, self.pick(self.dtype, self.dtype, *BYTES)))

    def output(self, name):
        self.graph.output.append(onnx.ValueInfoProto(name=name))

    def finish(self, name, near=0.05):
        self.output(self.apply("QuantizeLinear", name, *self.parameters(near)))

    def activated(self, name):
        bounds = [self.constant(bound, "float32") for bound in self.pick((0, 6), (-1.5, 0.7))]
        op = self.pick(None, None, "Relu", "Clip")
        return name if op is None else self.apply(op, name, *(bounds if op == "Clip" else ()))

    def weights(self, shape, axis=0, dtype=None, bits=8):
        """Quantized, and their scales. Without VNNI, ONNX Runtime's integer kernels saturate on more than 7 bits."""
        dtype, count = dtype or self.pick(*BYTES), self.pick(1, shape[axis])
        middle = 128 if dtype == "uint8" else 0
        points = middle + self.rng.integers(-128, 128, count) * self.pick(0, 1) // (1 << 8 - bits)
        scales = np.array([self.scale(0.01) for _ in range(count)], np.float32)
        values = self.elements(dtype, shape) // (1 << 8 - bits)
        arrays = [values, *(each.astype(kind).squeeze() for each, kind in ((scales, "f4"), (points, dtype)))]
        return [self.constant(np.asarray(array)) for array in arrays], arrays[1]

    def scale_of(self, quantized):
        return next(onnx.numpy_helper.to_array(t) for t in self.graph.initializer if t.name == quantized[1])


_NUMBERS = (0, 1, 2, 3, 5, -1, -2, 64, 4096, 4097, 65536, 2**31 - 1, -(2**31), 2**63 - 1)
_REALS = (0.0, -1.0, 1e-44, 1e-12, 1e-3, 1.0, 300.0, 1e12, 3e38, math.inf, math.nan)


def _reconfigure(case, operators):
    node = case.pick(*case.graph.node)
    attribute = case.pick(*node.attribute, None)
    if attribute is None:
        node.op_type = case.pick(*operators).removeprefix("com.microsoft.")
    elif attribute.ints:
        at = case.between(0, len(attribute.ints))
        attribute.ints[at : at + 1] = case.pick(*[[case.pick(*_NUMBERS)]] * 3, [])
    else:
        attribute.i, attribute.f, attribute.s = (
            case.pick(*_NUMBERS),
            case.pick(*_REALS),
            case.pick(b"VALID", b"\xff"),
        )
        attribute.type = case.pick(*[attribute.type] * 5, case.between(0, 8))


def _rewire(case, _):
    node = case.pick(*case.graph.node)
    names = case.pick(node.input, node.input, node.output)
    at = case.between(0, len(names))
    names[at : at + 1] = case.pick(*[[f"t{case.between(1, case._count)}"]] * 3, [""], [])


def _rewrite(case, _):
    tensor = case.pick(*case.graph.initializer)
    array = onnx.numpy_helper.to_array(tensor).copy()
    value = np.array(case.pick(*_REALS if array.dtype.kind == "f" else _NUMBERS))
    array.reshape(-1)[case.between(0, array.size) :][:1] = value.astype(array.dtype)
    shape = case.pick(*[array.shape] * 3, array.shape[::-1], array.shape[1:], (*array.shape, 1), (0,))
    with np.errstate(all="ignore"):
        array = np.resize(array, shape).astype(
            case.pick(*[array.dtype] * 6, *BYTES, "int32", "float32", "bool")
        )
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def _resize(case, _):
    dimensions = case.pick(*case.graph.input).type.tensor_type.shape.dim
    if dimensions and case.pick(True, True, True, False):
        case.pick(*dimensions).dim_value = case.pick(*_NUMBERS)
    else:
        dimensions.add(dim_value=1)


def mutate(case, operators):
    """Make one to three parts of a well-formed model absurd."""
    for _ in range(case.pick(1, 1, 2, 3)):
        case.pick(_reconfigure, _reconfigure, _rewire, _rewrite, _rewrite, _resize)(case, operators)
    return case.model
