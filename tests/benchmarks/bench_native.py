"""The native engine beside XNNPACK and OpenVINO, all in this process: python -m tests.benchmarks.bench_native

Name tables (speed, avx2, threads, compile) to print only those.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tensord_drivers.runtimes.openvino.reading import import_openvino
from tensord_native import engine
from tests.benchmarks.measure import interleave, table
from tests.support.drivers import Bound, compile_model, open_driver, random_tensor, source_of
from tests.support.in_process import interpreter
from tests.support.needs import corpus

MOBILENETS_V2 = ("mobilenet_v2_1.0_224_uint8", "mobilenet_v2_1.0_224_int8_perchannel_uint8io")
MODELS = (
    "mlperf_kws_dscnn_int8",
    "mlperf_resnet8_cifar10_int8",
    "mlperf_vww_96_int8",
    "mobilenet_v1_0.5_160_uint8",
    *MOBILENETS_V2,
    "ssd_mobilenet_v1_coco_uint8_postprocess",
)
VECTOR_SETS = engine.instruction_sets()[:-1] or engine.instruction_sets()


def path_of(name):
    return corpus(f"tflite/{name}.tflite")


def noise(dtype, shape):
    return random_tensor(np.random.default_rng(0), dtype, tuple(shape))


def native(name, instruction_set, threads=1):
    driver = open_driver("native", options={"instruction_set": instruction_set})
    program = compile_model(driver, path_of(name), threads=threads)
    [port] = program.signatures[0].inputs
    return Bound(
        program.instantiate(0), program.signatures[0], [noise(port.dtype, port.default_shape)]
    ).binding.run


def xnnpack(name):
    loaded = interpreter(path_of(name))
    [port] = loaded.get_input_details()
    loaded.set_tensor(port["index"], noise(port["dtype"], port["shape"]))
    return loaded.invoke


def openvino(name):
    """None for a model that it refuses."""
    core = import_openvino().Core()
    try:
        model = core.read_model(str(path_of(name)))
    except RuntimeError:
        return None
    if model.input().partial_shape.is_dynamic:
        model.reshape([size.get_length() if size.is_static else 1 for size in model.input().partial_shape])
    settings = {"INFERENCE_NUM_THREADS": "1", "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": "NO"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    pixels = request.get_input_tensor().data
    pixels[...] = noise(pixels.dtype, pixels.shape)
    return lambda: request.infer(share_outputs=True)


def speed():
    """Each contender with the best that the CPU offers."""
    rows, ratios = [], []
    for name in MODELS:
        contenders = {
            "xnnpack": xnnpack(name),
            "openvino": openvino(name),
            "native": native(name, VECTOR_SETS[0]),
        }
        timings = interleave({key: run for key, run in contenders.items() if run}, rounds=10, calls=10)
        ratios.append(timings["native"].median / timings["xnnpack"].median)
        cells = (f"{1e3 * timings[key].median:.3f}" if key in timings else "refused" for key in contenders)
        rows.append([name, *cells, f"{ratios[-1]:.2f}"])
    rows.append(["geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}"])
    return table([f"{VECTOR_SETS[0]}, one thread, ms", "XNNPACK", "OpenVINO", "native", "× XNNPACK"], rows)


def speed_with_avx2_only():
    """The same table from a process that sees no AVX-512, so that the peers too are held to AVX2."""
    if "avx512" not in VECTOR_SETS:
        return ""
    if "cpuid_fault" not in Path("/proc/cpuinfo").read_text().split():
        return "This CPU cannot hide its AVX-512 from the peers."
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("avx2_only.c"), f"{folder}/avx2_only.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        command = [sys.executable, "-m", __spec__.name, "speed"]
        return subprocess.check_output(command, env=os.environ | {"LD_PRELOAD": library}, text=True).strip()


def threads():
    counts = sorted({1, 2, len(os.sched_getaffinity(0))})
    rows = []
    for name in MOBILENETS_V2:
        for each in VECTOR_SETS:
            timings = interleave({count: native(name, each, count) for count in counts}, rounds=10, calls=15)
            cells = [f"{1e3 * t.median:.2f} ({timings[1].median / t.median:.2f}×)" for t in timings.values()]
            rows.append([f"{name}, {each}", *cells])
    return table(["ms (speed-up) with threads:", *counts], rows)


def compile_cost():
    rows = []
    for name in MOBILENETS_V2:
        for each in VECTOR_SETS:
            driver, source = (
                open_driver("native", options={"instruction_set": each}),
                source_of(path_of(name)),
            )
            times = []
            for _ in range(5):
                start = time.perf_counter()
                program = compile_model(driver, source)
                times.append(time.perf_counter() - start)
            working = program.cost(0, [program.signatures[0].inputs[0].shape]).working_bytes
            sizes = (f"{nbytes / 1e6:.2f}" for nbytes in (working, program.weight_bytes))
            rows.append([f"{name}, {each}", f"{statistics.median(times):.3f}", *sizes])
    return table(["model", "compile, s", "activations and scratch, MB", "packed weights, MB"], rows)


if __name__ == "__main__":
    tables = {"speed": speed, "avx2": speed_with_avx2_only, "threads": threads, "compile": compile_cost}
    print("\n\n".join(filter(None, (tables[name]() for name in sys.argv[1:] or tables))))
