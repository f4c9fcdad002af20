"""The corpus models as LiteRT and ONNX Runtime run them in the caller's own process: the drivers' oracle."""

import os

import numpy as np
import pytest

from tests.support.drivers import assert_same, random_tensor
from tests.support.needs import corpus, corpus_names

REFUSED_BY_LITERT = "tflite/person_detect_int8.tflite"
MODELS = [
    *(("litert", name) for name in corpus_names("tflite/*.tflite") if name != REFUSED_BY_LITERT),
    *(("onnxruntime", name) for name in corpus_names("onnx/*.onnx")),
]
"""Pairs of a device and a model."""

_RUNS = 3
"""Enough to show that state is carried over."""
_SHAPES = {
    "onnx/ppocr_text_angle_dynamic.onnx": [(2, 3, 48, 192)],
    "onnx/silero_vad_multi_io_stateful.onnx": [(1, 576), (2, 1, 128), ()],
    "onnx/yunet_n_dynamic.onnx": [(1, 3, 96, 128)],
}


def onnx_session(model, *, saturates=True):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "0" if saturates else "1")
    return ort.InferenceSession(model if isinstance(model, bytes) else str(model), options)


def interpreter(path, **keywords):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    loaded = litert.Interpreter(str(path), num_threads=1, **keywords)
    loaded.allocate_tensors()
    return loaded


def recorded_runs(name):
    """For each signature by name, successive runs as pairs of inputs and outputs, both by port name."""
    rng = np.random.default_rng(7)
    if name.endswith(".onnx"):
        return {"": _onnx_runs(name, rng)}
    keys = list(interpreter(corpus(name)).get_signature_list()) or [""]
    return {key: _tflite_runs(name, key, rng) for key in keys}


def assert_replays(model, name, compare=assert_same):
    """A model compiled by the daemon gives the recorded outputs."""
    for signature, runs in recorded_runs(name).items():
        with model.create_executor(signature=signature) as executor:
            for inputs, outputs in runs:
                for port, array in inputs.items():
                    executor.set_input(port, array)
                executor.run()
                compare([executor.get_output(port) for port in outputs], list(outputs.values()))


def _onnx_runs(name, rng):
    session = onnx_session(corpus(name), saturates=False)
    ports = session.get_inputs()
    shapes = _SHAPES.get(name, [tuple(port.shape) for port in ports])
    dtypes = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(int64)": "int64"}
    runs = []
    for _ in range(_RUNS):
        feed = {p.name: random_tensor(rng, dtypes[p.type], s) for p, s in zip(ports, shapes, strict=True)}
        if "sr" in feed:
            feed["sr"] = np.array(16000)
        names = [port.name for port in session.get_outputs()]
        runs.append((feed, dict(zip(names, session.run(None, feed), strict=True))))
    return runs


def _tflite_runs(name, key, rng):
    loaded = interpreter(corpus(name))
    if key:
        runner = loaded.get_signature_runner(key)
        ports = runner.get_input_details()
    else:
        ports = {port["name"]: port for port in loaded.get_input_details()}
    runs = []
    for _ in range(_RUNS):
        feed = {n: random_tensor(rng, port["dtype"], tuple(port["shape"])) for n, port in ports.items()}
        if "transpose_conv" in name:
            [sizes] = [n for n, array in feed.items() if array.dtype == np.int32]
            feed[sizes] = np.array([1, 4, 162, 8], np.int32)
        if key:
            runs.append((feed, runner(**feed)))
            continue
        for port_name, port in ports.items():
            loaded.set_tensor(port["index"], feed[port_name])
        loaded.invoke()
        runs.append((feed, {p["name"]: loaded.get_tensor(p["index"]) for p in loaded.get_output_details()}))
    return runs
