"""The corpus models that the native engine runs, with inputs and the reference's outputs."""

import functools

import numpy as np
from PIL import Image

from tensord_drivers.formats.tflite.reader import read_model
from tests.support.drivers import random_tensor
from tests.support.engine.case import reference
from tests.support.needs import corpus

MODELS = (
    "deeplabv3_mnv2_dm05_pascal_uint8",
    "derived_mlperf_resnet8_cifar10_int16x8",
    "hello_world_sine_int8",
    "micro_speech_int8",
    "mlperf_ad_autoencoder_int8",
    "mlperf_kws_dscnn_int8",
    "mlperf_resnet8_cifar10_int8",
    "mlperf_vww_96_int8",
    "mobilenet_v1_0.25_128_uint8",
    "mobilenet_v1_0.25_224_uint8_metadata",
    "mobilenet_v1_0.5_160_uint8",
    "mobilenet_v2_1.0_224_int8_nchw",
    "mobilenet_v2_1.0_224_int8_perchannel_uint8io",
    "mobilenet_v2_1.0_224_uint8",
    "movenet_lightning_int8",
    "person_detect_int8",
    "ssd_mobilenet_v1_coco_uint8_postprocess",
    "ssd_slim_face_120x160_int8",
)
DETECTORS = (
    "yolo11n_person_256_int8",
    "yolo11n_416_int8",
    "yolo26n_640_int8_spoiled",
    "yolov5n_640_int8",
    "yolov8n_416_int8",
    "yolov8n_pose_256_int8",
    "yolov8n_seg_256_int8",
)
"""The reference takes seconds for each but the first."""
WAKE_WORD = "microwakeword_okay_nabu_int8_stateful"
SEANET_LAYERS = ("add16", "conv0", "conv4", "leaky_relu22", "sub4", "transpose_conv4")

_FOR_LITERT = {"person_detect_int8": "derived_person_detect_int8_biasdim_fixed"}


def model_bytes(name):
    return corpus(f"{'detectors' if name in DETECTORS else 'tflite'}/{name}.tflite").read_bytes()


def _ports(model):
    graph = read_model(memoryview(model)).subgraphs[0]
    tensors = [graph.tensors[index] for index in graph.inputs]
    return [(tensor.dtype, tensor.default_shape or tensor.shape) for tensor in tensors]


@functools.cache
def example(name, kind):
    """Inputs, of "noise" or a "photo" (for any input that is no image, its bytes), and their outputs."""
    [(dtype, shape)] = _ports(model_bytes(name))
    if kind == "noise":
        x = random_tensor(np.random.default_rng(5), dtype, shape)
    else:
        planar = shape[1] == 3
        size = (shape[-1], shape[-2]) if planar else shape[2:0:-1] if len(shape) == 4 else (64, 64)
        photo = Image.open(corpus("images/parrot.jpg")).convert("L" if shape[-1] == 1 else "RGB")
        pixels = np.asarray(photo.resize(size), np.int32)
        pixels = np.resize(pixels.transpose(2, 0, 1) if planar else pixels, shape)
        x = {"uint8": pixels, "int8": pixels - 128, "int16": pixels * 128}[dtype].astype(dtype)
    return [x], reference(model_bytes(_FOR_LITERT.get(name, name)), [x])


def seanet_example(layer):
    """The model, its publisher's inputs, and the golden output, flat."""
    model = model_bytes(f"int16x8_seanet_{layer}")

    def read(part, dtype):
        return np.loadtxt(corpus(f"samples/seanet_int16/{layer}_{part}_{dtype}.csv"), dtype, delimiter=",")

    inputs = [read(f"input{at}", dtype).reshape(shape) for at, (dtype, shape) in enumerate(_ports(model))]
    return model, inputs, read("golden", "int16")
