"""Each driver through the daemon against its runtime in this process, and a cached load against a cold one.

    python -m tests.benchmarks.bench_drivers [runs | loads] [DEVICE...]

Everything runs on one thread. The peers call each runtime in its usual way, with the input already in place.
"""

import contextlib
import io
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tensord_drivers.runtimes.openvino import import_openvino
from tests.benchmarks.measure import interleave, table
from tests.support.daemon import Daemon
from tests.support.drivers import open_driver
from tests.support.in_process import interpreter, onnx_session
from tests.support.needs import corpus
from tests.support.subjects import onnx_model, to_mnn, torch_file

MOBILENET = "tflite/mobilenet_v2_1.0_224_uint8.tflite"
WIDTH, LAYERS, SIDE = 64, 8, 64


def convolutions():
    """A float model that takes every runtime more than 5 ms."""
    rng = np.random.default_rng(0)
    weights = {f"w{n}": rng.normal(0, 0.04, (WIDTH, WIDTH, 3, 3)).astype(np.float32) for n in range(LAYERS)}
    body = " ".join(
        f"c{n} = Conv <pads = [1,1,1,1]> (x{n}, w{n}) x{n + 1} = Relu(c{n})" for n in range(len(weights))
    )
    kind = f"float[1, {WIDTH}, {SIDE}, {SIDE}]"
    return onnx_model(f"({kind} x0) => ({kind} x{len(weights)}) {{ {body} }}", **weights).SerializeToString()


def litert_peer(_):
    return corpus(MOBILENET), interpreter(corpus(MOBILENET)).invoke


def onnxruntime_peer(folder):
    path = folder / "convolutions.onnx"
    path.write_bytes(convolutions())
    session, feed = onnx_session(path), {"x0": np.zeros((1, WIDTH, SIDE, SIDE), np.float32)}
    return path, lambda: session.run(None, feed)


def openvino_peer(folder):
    path = folder / "convolutions.onnx"
    path.write_bytes(convolutions())
    properties = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = import_openvino().Core().compile_model(path, "CPU", properties).create_infer_request()
    request.get_input_tensor().data[...] = 0
    return path, lambda: request.infer(share_outputs=True)


def mnn_peer(folder):
    open_driver("mnn")  # Which keeps its greeting out of the table.
    import MNN

    path = to_mnn(convolutions(), folder)
    net = MNN.Interpreter(str(path))
    session = net.createSession({"numThread": 1, "precision": 1})
    source, result = net.getSessionInput(session), net.getSessionOutput(session)
    x, y = (MNN.Tensor(tensor, tensor.getDimensionType()) for tensor in (source, result))
    x.getNumpyData()[...] = 0

    def run():
        source.copyFrom(x)
        net.runSession(session)
        result.copyToHostTensor(y)

    return path, run


def torch_peer(folder):
    import torch

    torch.set_num_threads(1)
    layers = [(torch.nn.Conv2d(WIDTH, WIDTH, 3, padding=1), torch.nn.ReLU()) for _ in range(LAYERS)]
    x = torch.zeros(1, WIDTH, SIDE, SIDE)
    path = folder / "convolutions.pt2"
    path.write_bytes(torch_file(torch.nn.Sequential(*(part for layer in layers for part in layer)), x))
    module = torch.export.load(io.BytesIO(path.read_bytes())).module()
    return path, torch.no_grad()(lambda: module(x))


PEERS = {
    "litert": litert_peer,
    "onnxruntime": onnxruntime_peer,
    "openvino": openvino_peer,
    "mnn": mnn_peer,
    "torch": torch_peer,
}
LOADS = {
    "native": (MOBILENET, "tflite/hello_world_sine_int8.tflite"),
    "litert": (MOBILENET, "tflite/hello_world_sine_int8.tflite"),
    "onnxruntime": ("onnx/derived_squeezenet_qdq_int8.onnx", "onnx/mnist_float.onnx"),
    "openvino": (MOBILENET, "onnx/mnist_float.onnx"),
}
"""The model to time, and another that gets the worker running."""


@contextlib.contextmanager
def daemon_for(config=""):
    """A daemon prints its log on leaving, which is no result."""
    with contextlib.redirect_stdout(io.StringIO()), Daemon(config) as daemon:
        yield daemon


def runs(devices, folder):
    rows = []
    for device in devices or PEERS:
        path, peer = PEERS[device](folder)
        with daemon_for(f'[models.m]\nmodel_path = "{path}"\ndevice = "{device}"') as daemon:
            executor = daemon.connect().open("m").create_executor(burst=True)
            timings = interleave({"peer": peer, "daemon": executor.run}, rounds=30, calls=8)
        alone, served = timings["peer"].median, timings["daemon"].median
        rows.append([device, path.name, f"{(served - alone) * 1e3:.2f}", f"{served / alone:.3f}"])
    return table(["device", "model", "the daemon adds, ms", "× in-process"], rows)


def loads(devices, _):
    """A daemon loads the model with an empty cache, is restarted, and loads it again.

    A daemon's first load also starts the worker and imports the runtime, which no cache can spare it.
    """

    def load(daemon, device, first):
        runtime = daemon.connect()
        name, other = LOADS[device]
        with contextlib.nullcontext() if first else runtime.compile(corpus(other), device=device):
            start = time.perf_counter()
            runtime.compile(corpus(name), device=device)
            return time.perf_counter() - start

    rows = []
    for device, first in itertools.product(devices or LOADS, (False, True)):
        pairs = []
        for _ in range(3):
            with daemon_for() as daemon:
                cold = load(daemon, device, first)
                daemon.restart()
                pairs.append((cold, load(daemon, device, first)))
        cold, cached = map(statistics.median, zip(*pairs, strict=True))
        figures = [f"{cold * 1e3:.0f}", f"{cached * 1e3:.0f}", f"{cold / cached:.1f}"]
        rows.append([device, Path(LOADS[device][0]).name, "starting" if first else "running", *figures])
    return table(["device", "model", "worker", "cold load, ms", "cached load, ms", "times faster"], rows)


def main():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parts = {"runs": runs, "loads": loads}
    chosen, devices = sys.argv[1:2] or list(parts), sys.argv[2:]
    with tempfile.TemporaryDirectory() as folder:
        for part in chosen:
            print(parts[part](devices, Path(folder)), end="\n\n")


if __name__ == "__main__":
    main()
