"""The native engine beside XNNPACK, ONNX Runtime and OpenVINO: python -m tests.benchmarks.bench_native

Name tables (detectors, speed, avxvnni, avx2, threads, compile) to print only those.
"""

import contextlib
import functools
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tensord_drivers.runtimes.native.planner import Planner
from tensord_drivers.runtimes.openvino.reading import import_openvino
from tensord_native import engine
from tests.benchmarks.measure import interleave, table
from tests.support.daemon import Daemon
from tests.support.drivers import Bound, compile_model, open_driver, random_tensor, source_of
from tests.support.in_process import interpreter, onnx_session
from tests.support.needs import corpus, corpus_names

MOBILENETS_V2 = ("mobilenet_v2_1.0_224_uint8", "mobilenet_v2_1.0_224_int8_perchannel_uint8io")
MODELS = (
    "mlperf_kws_dscnn_int8",
    "mlperf_resnet8_cifar10_int8",
    "mlperf_vww_96_int8",
    "mobilenet_v1_0.5_160_uint8",
    *MOBILENETS_V2,
    "ssd_mobilenet_v1_coco_uint8_postprocess",
)
DETECTORS = [
    Path(name).stem
    for pattern in ("detectors/*_int8*.tflite", "detectors/*_qdq.onnx")
    for name in corpus_names(pattern)
]
VECTOR_SETS = engine.instruction_sets()[:-1] or engine.instruction_sets()


def path_of(name):
    folder = "detectors" if name in DETECTORS else "tflite"
    return corpus(f"{folder}/{name}.{'onnx' if name.endswith('_qdq') else 'tflite'}")


def noise(dtype, shape):
    return random_tensor(np.random.default_rng(0), dtype, tuple(shape))


def native(name, instruction_set, threads=1):
    driver = open_driver("native", options={"instruction_set": instruction_set})
    program = compile_model(driver, path_of(name), threads=threads)
    [port] = program.signatures[0].inputs
    return Bound(
        program.instantiate(0), program.signatures[0], [noise(port.dtype, port.default_shape)]
    ).binding


def xnnpack(name):
    loaded = interpreter(path_of(name))
    [port] = loaded.get_input_details()
    loaded.set_tensor(port["index"], noise(port["dtype"], port["shape"]))
    return loaded.invoke


def onnxruntime(name):
    session = onnx_session(path_of(name))
    [port] = session.get_inputs()
    feed = {port.name: noise("float32", port.shape)}
    return lambda: session.run(None, feed)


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


@functools.cache
def multiply_peak():
    """Multiply-adds a second, in a bare loop of the instructions that the engine multiplies with."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("multiply_peak.c"), f"{folder}/multiply_peak"
        # The compiler has a handler of its own for the faults with which older_cpu.c hides instructions.
        subprocess.run(["cc", "-O2", source, "-o", program], env=os.environ | {"LD_PRELOAD": ""}, check=True)
        return int(subprocess.check_output([program, VECTOR_SETS[0]]))


def compare(title, names, contend, *, rounds, calls):
    """`contend` gives a model's multiply-adds, and a function that runs it on the engine."""
    rows, ratios = [], []
    for name in names:
        macs, ours = contend(name)
        own_runtime = onnxruntime if path_of(name).suffix == ".onnx" else xnnpack
        contenders = {"own": own_runtime(name), "openvino": openvino(name), "native": ours}
        timings = interleave({key: run for key, run in contenders.items() if run}, rounds=rounds, calls=calls)
        cells = [f"{1e3 * timings[key].median:.3g}" if key in timings else "refused" for key in contenders]
        seconds = timings.pop("native").median
        ratios.append(seconds / min(timing.median for timing in timings.values()))
        rows.append([name, *cells, f"{ratios[-1]:.2f}", f"{macs / seconds / multiply_peak():.0%}"])
    rows.append(["geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}", ""])
    header = [
        f"{title}, {VECTOR_SETS[0]}, ms",
        "XNNPACK or ONNX Runtime",
        "OpenVINO",
        "native",
        "× the fastest",
    ]
    return table([*header, f"of {multiply_peak() / 1e9:.0f} GMAC/s"], rows)


def detectors():
    # A daemon prints its log on leaving, which is no result.
    with contextlib.redirect_stdout(io.StringIO()), Daemon() as daemon, daemon.connect() as runtime:

        def served(name):
            executor = runtime.compile(path_of(name), device="native").create_executor(burst=True)
            [port] = executor.inputs
            executor.set_input(0, noise(port.dtype, port.shape))
            return executor.flops / 2, executor.run

        return compare("through the daemon", DETECTORS, served, rounds=16, calls=2)


def speed():
    def in_process(name):
        plan = Planner(memoryview(path_of(name).read_bytes()), VECTOR_SETS[0], 1).attempt(0).plan
        return plan.multiply_adds(plan.steps), native(name, VECTOR_SETS[0]).run

    return compare("in one process", MODELS, in_process, rounds=8, calls=6)


def held_to(instruction_set):
    """The same tables from processes that see nothing newer, so that the peers too are held to it."""
    if instruction_set not in VECTOR_SETS[1:]:
        return ""
    if "cpuid_fault" not in Path("/proc/cpuinfo").read_text().split():
        return f"This CPU cannot hold the peers to {instruction_set}."
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("older_cpu.c"), f"{folder}/older_cpu.so"
        keep = f"-DKEEP_VNNI={instruction_set == 'avxvnni':d}"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", keep, source, "-o", library, "-ldl"], check=True)
        command = [sys.executable, "-m", __spec__.name, "detectors", "speed"]
        return subprocess.check_output(command, env=os.environ | {"LD_PRELOAD": library}, text=True).strip()


def threads():
    counts = sorted({1, 2, len(os.sched_getaffinity(0))})
    rows = []
    for name in (*MOBILENETS_V2, "yolo11n_416_int8"):
        for each in VECTOR_SETS:
            timings = interleave(
                {count: native(name, each, count).run for count in counts}, rounds=6, calls=6
            )
            cells = [f"{timings[1].median / timings[count].median:.2f}×" for count in counts[1:]]
            rows.append([f"{name}, {each}", *cells])
    return table(["speed-up over one thread", *(f"{count} threads" for count in counts[1:])], rows)


def compile_cost():
    rows = []
    for name in (MOBILENETS_V2[0], "yolo11n_416_int8"):
        for each in VECTOR_SETS:
            driver, source = (
                open_driver("native", options={"instruction_set": each}),
                source_of(path_of(name)),
            )
            times = []
            for _ in range(3):
                start = time.perf_counter()
                program = compile_model(driver, source)
                times.append(time.perf_counter() - start)
            working = program.cost(0, [program.signatures[0].inputs[0].shape]).working_bytes
            sizes = (f"{nbytes / 1e6:.2f}" for nbytes in (working, program.weight_bytes))
            rows.append([f"{name}, {each}", f"{statistics.median(times):.3f}", *sizes])
    return table(["model", "compile, s", "activations and scratch, MB", "packed weights, MB"], rows)


if __name__ == "__main__":
    tables = {
        "detectors": detectors,
        "speed": speed,
        "avxvnni": functools.partial(held_to, "avxvnni"),
        "avx2": functools.partial(held_to, "avx2"),
        "threads": threads,
        "compile": compile_cost,
    }
    print("\n\n".join(filter(None, (tables[name]() for name in sys.argv[1:] or tables))))
