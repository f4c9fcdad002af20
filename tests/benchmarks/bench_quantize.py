"""A quantized YOLOv8n on `native`, beside the float one elsewhere: python -m tests.benchmarks.bench_quantize"""

import importlib.util
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ncnn
import numpy as np
from PIL import Image

from tensord_drivers.runtimes.openvino.reading import import_openvino
from tests.benchmarks.measure import interleave, table
from tests.support.drivers import Bound, compile_model, open_driver
from tests.support.in_process import onnx_session
from tests.support.needs import corpus

MODEL = corpus("detectors/derived_yolov8n_640_float.onnx")


def quantize(output):
    """Returns a row of what it took."""
    photos = sorted(corpus("images").iterdir())[::2]
    start = time.perf_counter()
    command = [sys.executable, "-m", "tensord_daemon", "quantize", MODEL, *photos, "--output", output]
    subprocess.run(command, stdout=sys.stderr, check=True)
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    figures = seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    return [f"{len(photos)} photos", *(f"{each:.0f}" for each in figures)]


def onnx_runtime(pixels):
    session = onnx_session(MODEL)
    return lambda: session.run(None, {"images": pixels})[0]


def openvino(pixels):
    # Where the CPU has bfloat16, OpenVINO would otherwise no longer run the float model.
    settings = {"INFERENCE_NUM_THREADS": "1", "ENABLE_CPU_PINNING": "NO", "INFERENCE_PRECISION_HINT": "f32"}
    request = import_openvino().Core().compile_model(str(MODEL), "CPU", settings).create_infer_request()
    request.get_input_tensor().data[...] = pixels
    return lambda: request.infer(share_outputs=True)[0]


def ncnn_net(pixels, folder):
    converter = Path(importlib.util.find_spec("pnnx").origin).with_name("pnnx")
    shutil.copyfile(MODEL, folder / "float.onnx")
    subprocess.run([converter, "float.onnx"], cwd=folder, capture_output=True, check=True)
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = 1, False
    net.load_param(str(folder / "float.ncnn.param"))
    net.load_model(str(folder / "float.ncnn.bin"))
    planes = ncnn.Mat(pixels[0]).clone()

    def run():
        with net.create_extractor() as extractor:
            extractor.input("in0", planes)
            return np.array(extractor.extract("out0")[1])[None]

    return run


def native(pixels, path):
    program = compile_model(open_driver("native"), path)
    binding = Bound(program.instantiate(0), program.signatures[0], [pixels]).binding
    return lambda: binding.run()[0]


def main(folder):
    cost = quantize(folder / "int8.onnx")
    photo = Image.open(corpus("images/pets.jpg")).convert("RGB").resize((640, 640))
    pixels = np.ascontiguousarray(np.asarray(photo, np.float32).transpose(2, 0, 1)[None] / 255)
    peers = {
        "ONNX Runtime, float": onnx_runtime(pixels),
        "OpenVINO, float": openvino(pixels),
        "ncnn, float": ncnn_net(pixels, folder),
    }
    contenders = peers | {"native, int8": native(pixels, folder / "int8.onnx")}
    best_scores = [run()[0, 4:].max(axis=1) for run in contenders.values()]
    np.testing.assert_allclose(best_scores, [best_scores[0]] * len(contenders), atol=0.15)
    timings = interleave(contenders, rounds=8, calls=3)
    fastest = min(timings[name].median for name in peers)
    rows = [
        [name, f"{1e3 * each.median:.1f}", f"{each.median / fastest:.2f}"] for name, each in timings.items()
    ]
    print(table(["one thread", "ms", "× the fastest in float"], rows), end="\n\n")
    print(table(["`tensord quantize`", "seconds", "processor seconds", "peak memory, MB"], [cost]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
