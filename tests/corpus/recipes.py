"""Makes the files that nobody publishes from those that were downloaded, with none of tensord's own code."""

import os
import tempfile
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import helper, numpy_helper
from onnxruntime import quantization
from PIL import Image

from tests.corpus import findings

_SQUEEZENET = "onnx/derived_squeezenet_float32.onnx"
_SQUEEZENET_MEAN = (104, 117, 123)


def person_labels(_corpus):
    return b"no_person\nperson\n"


def person_detector_that_litert_accepts(corpus):
    """The published file quantizes its biases along a fourth axis, which they do not have."""
    model = schema.ModelT.InitFromPackedBuf((corpus / "tflite/person_detect_int8.tflite").read_bytes())
    for tensor in model.subgraphs[0].tensors:
        if len(tensor.shape) == 1 and tensor.quantization:
            tensor.quantization.quantizedDimension = 0
    return _packed(model)


def resnet_with_16_bit_activations(corpus):
    """The int8 model's weights, with activations that cover the same ranges in symmetric 16-bit steps."""
    model = schema.ModelT.InitFromPackedBuf(
        (corpus / "tflite/mlperf_resnet8_cifar10_int8.tflite").read_bytes()
    )
    [graph] = model.subgraphs
    for tensor in graph.tensors:
        if tensor.type == schema.TensorType.INT8 and model.buffers[tensor.buffer].data is None:
            steps = tensor.quantization
            reach = max(steps.zeroPoint[0] + 128, 127 - steps.zeroPoint[0])
            steps.scale = np.float32(steps.scale * reach / 32767)
            tensor.type, steps.zeroPoint = schema.TensorType.INT16, [0]
    graph.tensors[graph.outputs[0]].quantization.scale = [1 / 32768]  # TFLite prescribes this for a softmax.
    for operator in graph.operators:
        if len(operator.inputs) == 3:
            x, weights, bias = (graph.tensors[index] for index in operator.inputs)
            values = model.buffers[bias.buffer].data.view(np.int32) * bias.quantization.scale
            bias.type = schema.TensorType.INT64
            bias.quantization.scale = x.quantization.scale * weights.quantization.scale
            model.buffers[bias.buffer].data = (
                np.rint(values / bias.quantization.scale).astype(np.int64).view("B")
            )
    return _packed(model)


def float32_squeezenet(corpus):
    """At opset 13, which per-channel quantization needs, and without the Dropout that only training uses."""
    model = onnx.load(corpus / "onnx/squeezenet_float16.onnx")
    graph = model.graph
    for weights in graph.initializer:
        weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights).astype("f4"), weights.name))
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    _keep(graph.input, lambda port: port.name == "data_0")
    del graph.value_info[:]
    [dropout] = (node for node in graph.node if node.op_type == "Dropout")
    _reader_of(graph, dropout.output[0]).input[0] = dropout.input[0]
    graph.node.remove(dropout)
    model.ir_version = 7
    return onnx.version_converter.convert_version(model, 13).SerializeToString()


class _SqueezeNetPhotos(quantization.CalibrationDataReader):
    def __init__(self, corpus):
        self._paths = iter(sorted((corpus / "images").iterdir()))

    def get_next(self):
        if (path := next(self._paths, None)) is None:
            return None
        bgr = np.asarray(Image.open(path).convert("RGB").resize((224, 224), Image.BILINEAR))[..., ::-1]
        return {"data_0": (bgr - np.float32(_SQUEEZENET_MEAN)).transpose(2, 0, 1)[None]}


def quantized_squeezenet(corpus, *, form, integers, per_channel):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "quantized.onnx")
        quantization.quantize_static(
            *(onnx.load(corpus / _SQUEEZENET), path, _SqueezeNetPhotos(corpus)),
            quant_format=quantization.QuantFormat[form],
            activation_type=quantization.QuantType[integers],
            weight_type=quantization.QuantType[integers],
            per_channel=per_channel,
        )
        return path.read_bytes()


def float_yolo(corpus):
    """Undoes `quantize_dynamic`, which made each Conv a chain of ConvInteger, Cast, Mul and, for a bias, Add."""
    model = onnx.load(corpus / "detectors/yolov8n_640_dynamic_int8.onnx")
    graph = model.graph
    stored = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    writers = {name: node for node in graph.node for name in node.output}
    for node in [node for node in graph.node if node.op_type == "ConvInteger"]:
        name = node.input[1].removesuffix("_quantized")
        weights = (stored[node.input[1]].astype("f4") - stored[node.input[3]]) * stored[f"{name}_scale"]
        graph.initializer.append(numpy_helper.from_array(weights, name))
        inputs = [writers[node.input[0]].input[0], name]
        last = _reader_of(graph, _reader_of(graph, node.output[0]).output[0])
        if (bias := name.replace(".weight", ".bias")) in stored:
            inputs.append(bias)
            last = _reader_of(graph, last.output[0])
        convolution = helper.make_node("Conv", inputs, last.output, node.name.removesuffix("_quant"))
        convolution.attribute.extend(node.attribute)
        last.CopyFrom(convolution)
    needed = {port.name for port in graph.output}
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
    _keep(graph.node, lambda node: needed.intersection(node.output))
    _keep(graph.initializer, lambda each: each.name in needed)
    del graph.value_info[:]
    return model.SerializeToString()


def _packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _reader_of(graph, name):
    return next(node for node in graph.node if name in node.input)


def _keep(entries, is_wanted):
    for index in reversed(range(len(entries))):
        if not is_wanted(entries[index]):
            del entries[index]


RECIPES = {
    "labels/person_2.txt": person_labels,
    "tflite/derived_person_detect_int8_biasdim_fixed.tflite": person_detector_that_litert_accepts,
    "tflite/derived_mlperf_resnet8_cifar10_int16x8.tflite": resnet_with_16_bit_activations,
    _SQUEEZENET: float32_squeezenet,
    "onnx/derived_squeezenet_qdq_int8.onnx": partial(
        quantized_squeezenet, form="QDQ", integers="QInt8", per_channel=True
    ),
    "onnx/derived_squeezenet_qlinear_uint8.onnx": partial(
        quantized_squeezenet, form="QOperator", integers="QUInt8", per_channel=False
    ),
    "detectors/derived_yolov8n_640_float.onnx": float_yolo,
    "detectors/EXPECTED.tsv": findings.table,
}
"""For each name, a function from the corpus's folder to the file's bytes."""
