"""The native engine beside XNNPACK and OpenVINO, all in this process: python -m tests.benchmarks.bench_native

Name tables (speed, threads, compile) to print only those.
"""

import os
import statistics
import sys
import time

import numpy as np

from tensord_drivers.openvino.reading import import_openvino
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
    rows, ratios = [], {each: [] for each in VECTOR_SETS}
    for name in MODELS:
        contenders = {"xnnpack": xnnpack(name), "openvino": openvino(name)}
        contenders |= {each: native(name, each) for each in VECTOR_SETS}
        timings = interleave({key: run for key, run in contenders.items() if run}, rounds=10, calls=10)
        times = {key: 1e3 * timing.median for key, timing in timings.items()}
        row = [name, *(f"{times[key]:.3f}" if key in times else "refused" for key in ("xnnpack", "openvino"))]
        for each in VECTOR_SETS:
            ratios[each].append(times[each] / times["xnnpack"])
            row.append(f"{times[each]:.3f} ({ratios[each][-1]:.2f}×)")
        rows.append(row)
    rows.append(
        ["geometric mean", "", "", *(f"{statistics.geometric_mean(each):.2f}×" for each in ratios.values())]
    )
    return table(
        ["one thread, ms (× XNNPACK)", "XNNPACK", "OpenVINO", *(f"native, {each}" for each in VECTOR_SETS)],
        rows,
    )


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
    tables = {"speed": speed, "threads": threads, "compile": compile_cost}
    print("\n\n".join(tables[name]() for name in sys.argv[1:] or tables))
