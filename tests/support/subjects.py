"""One small model, a dense layer with a ReLU, in the format of each driver, and numpy's answer for it."""

import io
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from tensord_drivers.formats.tflite.writer import write_model
from tensord_drivers.model.description import Operation, Subgraph, Tensor
from tensord_drivers.model.operators import Opaque
from tensord_shm.specs import QuantParams

DEPTH, UNITS = 48, 20
_rng = np.random.default_rng(3)
WEIGHTS = _rng.integers(-2, 3, (UNITS, DEPTH)).astype(np.float32)
BIAS = _rng.integers(-4, 5, UNITS).astype(np.float32)


def sample(seed, dtype, batch=1):
    """Small integers, on which every arithmetic from int8 to float32 is exact."""
    return np.random.default_rng(seed).integers(-1, 2, (batch, DEPTH)).astype(dtype)


def dense(x):
    return np.maximum(x.astype(np.float32) @ WEIGHTS.T + BIAS, 0).astype(x.dtype)


def tflite_operation(name, inputs, outputs, /, **options):
    """In TFLite's own words, which the writer passes on as they are."""
    return Operation(Opaque(name, options), tuple(inputs), tuple(outputs))


def tflite_model(tensors, operations, inputs, outputs):
    """`operations` are tuples of a name, inputs, outputs and perhaps options."""
    for index, tensor in enumerate(tensors):
        tensor.name = tensor.name or f"tensor{index}"
    steps = [
        tflite_operation(op, ins, outs, **(rest[0] if rest else {})) for op, ins, outs, *rest in operations
    ]
    return write_model(Subgraph(tensors=tensors, operations=steps, inputs=inputs, outputs=outputs))


def constant(array, quantization=None):
    return Tensor(dtype=array.dtype.name, shape=array.shape, data=array.tobytes(), quantization=quantization)


def tflite_dense(dtype="float32", batch=-1, then=None):
    """`then` names a further operator."""
    unit = QuantParams((1.0,), (0,)) if dtype == "int8" else None
    tensors = [
        Tensor(name="x", dtype=dtype, shape=(batch, DEPTH), quantization=unit),
        constant(WEIGHTS.astype(dtype), unit),
        constant(BIAS.astype(np.int32), QuantParams((1.0,), (0,), 32)) if unit else constant(BIAS),
        Tensor(name="y", dtype=dtype, shape=(batch, UNITS), quantization=unit),
    ]
    operations = [("FULLY_CONNECTED", [0, 1, 2], [3], {"fused_activation_function": "RELU"})]
    if then:
        tensors.append(Tensor(name="z", dtype=dtype, shape=(batch, UNITS), quantization=unit))
        operations.append((then, [3], [4]))
    return tflite_model(tensors, operations, (0,), (len(tensors) - 1,))


ANCHORS = 4


def tflite_detector(then=None):
    """A detection post-process that can find ANCHORS objects. `then` names an operator for each of its outputs."""
    anchors = np.float32([[0.1 + 0.2 * n, 0.5, 0.1, 0.1] for n in range(ANCHORS)])
    shapes = [(1, ANCHORS, 4), (1, ANCHORS), (1, ANCHORS), (1,)] * (2 if then else 1)
    tensors = [Tensor(dtype="float32", shape=(1, ANCHORS, size)) for size in (4, 3)]
    tensors += [constant(anchors), *(Tensor(dtype="float32", shape=shape) for shape in shapes)]
    options = {"max_detections": ANCHORS, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.5, "use_regular_nms": False}
    options |= {f"{side}_scale": 10.0 for side in "xywh"}
    operations = [("CUSTOM:TFLite_Detection_PostProcess", [0, 1, 2], [3, 4, 5, 6], options)]
    operations += [(then, [index], [index + 4]) for index in range(3, 7) if then]
    return tflite_model(tensors, operations, (0, 1), tuple(range(len(tensors) - 4, len(tensors))))


def detector_inputs(count):
    """On which it finds this many objects, all of class 1."""
    scores = np.zeros((1, ANCHORS, 3), np.float32)
    scores[0, :count, 2] = 0.9
    return np.zeros((1, ANCHORS, 4), np.float32), scores


def onnx_model(text, **weights):
    """A model from a graph in ONNX's textual syntax."""
    onnx = pytest.importorskip("onnx")
    header = '<ir_version: 9, opset_import: ["" : 18, "example" : 1, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in weights.items())
    return model


def onnx_dense(batch="N", last="Relu"):
    text = f"""(float[{batch}, {DEPTH}] x) => (float[{batch}, {UNITS}] y) {{
        h = Gemm <transB = 1> (x, w, b)
        y = {last}(h)
    }}"""
    return onnx_model(text, w=WEIGHTS, b=BIAS).SerializeToString()


def to_mnn(model, folder, *flags, kind="ONNX"):
    """Convert with MNN's own converter, called without the wrapper that installs a logging client."""
    pytest.importorskip("MNN")
    source, target = Path(folder, f"model.{kind.lower()}"), Path(folder, "model.mnn")
    source.write_bytes(model)
    script = "import sys, _tools; _tools.mnnconvert(sys.argv)"
    arguments = ["-f", kind, "--modelFile", source, "--MNNModel", target, *flags]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True, cwd=folder)
    return target


def mnn_dense():
    with tempfile.TemporaryDirectory() as folder:
        return to_mnn(onnx_dense(), folder).read_bytes()


def torch_file(module, *examples, how="export", **keywords):
    """`how` is "export", "trace" or "script"."""
    torch = pytest.importorskip("torch")
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if how == "export":
            torch.export.save(torch.export.export(module.eval(), examples, **keywords), file)
        else:
            torch.jit.save(
                torch.jit.trace(module, examples, check_trace=False)
                if how == "trace"
                else torch.jit.script(module),
                file,
            )
    return file.getvalue()


def torch_dense(how="export"):
    torch = pytest.importorskip("torch")

    class Dense(torch.nn.Linear):
        def forward(self, x):
            return torch.relu(torch.nn.functional.linear(x, self.weight, self.bias))

    module = Dense(DEPTH, UNITS)
    module.load_state_dict({"weight": torch.tensor(WEIGHTS), "bias": torch.tensor(BIAS)})
    return torch_file(module, torch.zeros(2, DEPTH), how=how, dynamic_shapes=[{0: torch.export.Dim("N")}])


@dataclass(frozen=True)
class Subject:
    device: str
    format: str
    build: Callable[[], bytes]
    """The model, with a dynamic batch."""
    build_unsupported: Callable[[], bytes] | None = None
    """The model with one more operator, the last, that nobody knows."""
    dtype: str = "float32"
    zero_copy: bool = True
    """Of the output, whose size is dynamic."""

    def __str__(self):
        return f"{self.device}-{self.format}-{self.dtype}"

    @property
    def model(self):
        return _built(self.build)


@cache
def _built(build):
    return build()


_TFLITE_FLOAT = ("tflite", tflite_dense, partial(tflite_dense, then="CUSTOM:Unheard"))
_TFLITE_INT8 = ("tflite", partial(tflite_dense, "int8"), partial(tflite_dense, "int8", then="CUSTOM:Unheard"))
_ONNX = ("onnx", onnx_dense, partial(onnx_dense, last="example.Unheard"))

SUBJECTS = [
    Subject("native", *_TFLITE_INT8, dtype="int8"),
    Subject("litert", *_TFLITE_FLOAT),
    Subject("litert", *_TFLITE_INT8, dtype="int8"),
    Subject("onnxruntime", *_ONNX),
    Subject("openvino", *_TFLITE_FLOAT, zero_copy=False),
    Subject("openvino", *_ONNX, zero_copy=False),
    Subject("mnn", "mnn", mnn_dense, zero_copy=False),
    Subject("torch", "export", torch_dense, zero_copy=False),
    Subject("torch", "trace", partial(torch_dense, "trace"), zero_copy=False),
]
