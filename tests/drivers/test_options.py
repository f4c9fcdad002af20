"""Each of CompileOptions does something that can be observed, or warns. docs/devices.md has the table."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.drivers import assert_same, compile_model, open_driver, run_once
from tests.support.in_process import interpreter
from tests.support.needs import ROOT, corpus
from tests.support.subjects import DEPTH, SUBJECTS, dense, onnx_dense, tflite_dense, to_mnn, torch_dense

FLOAT_SUBJECTS = [subject for subject in SUBJECTS if subject.dtype == "float32"]
FINE = np.random.default_rng(0).uniform(-1, 1, (16, DEPTH)).astype(np.float32)
"""Values that no 16-bit format holds."""


def error_of(program):
    return np.abs(run_once(program, FINE)[0] - dense(FINE)).max()


def warns_of(program, field):
    return any(field in warning for warning in program.warnings)


@pytest.mark.parametrize("subject", FLOAT_SUBJECTS, ids=str)
def test_precision_is_lowered_only_when_allowed_and_then_really_or_with_a_warning(subject):
    driver = open_driver(subject.device)
    assert error_of(compile_model(driver, subject.model)) < 1e-5
    mixed = compile_model(driver, subject.model, mixed_precision=True)
    assert error_of(mixed) < 0.2
    assert (error_of(mixed) > 1e-4) != warns_of(mixed, "mixed_precision")


def test_litert_computes_in_float16_where_the_processor_can(monkeypatch):
    monkeypatch.setattr("tensord_drivers.litert.driver.has_float16_arithmetic", lambda: True)
    program = compile_model(open_driver("litert"), tflite_dense(), mixed_precision=True)
    assert 1e-4 < error_of(program) < 0.1
    assert "float16" in program.backend and not program.warnings


@pytest.mark.parametrize("subject", [s for s in SUBJECTS if s.format != "export"], ids=str)
def test_compile_mode_warns_where_there_is_no_torch_compile(subject):
    assert warns_of(
        compile_model(open_driver(subject.device), subject.model, compile_mode="default"), "compile_mode"
    )


@pytest.mark.parametrize(
    "subject",
    [s for s in SUBJECTS if s.device in ("native", "openvino", "mnn") or s.format == "export"],
    ids=str,
)
def test_optimization_level_warns_where_the_runtime_has_none(subject):
    program = compile_model(open_driver(subject.device), subject.model, optimization_level=1)
    assert warns_of(program, "optimization_level")


def test_litert_levels_choose_the_kernels():
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    path = corpus("tflite/mobilenet_v1_0.25_128_uint8.tflite")
    x = np.random.default_rng(0).integers(0, 256, (1, 128, 128, 3), np.uint8)
    answers = []
    for level, resolver in enumerate(["BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "AUTO", "AUTO"]):
        oracle = interpreter(path, experimental_op_resolver_type=litert.OpResolverType[resolver])
        oracle.set_tensor(oracle.get_input_details()[0]["index"], x)
        oracle.invoke()
        answers.append(oracle.get_tensor(oracle.get_output_details()[0]["index"]))
        assert_same(
            run_once(compile_model(open_driver("litert"), path, optimization_level=level), x), answers[-1:]
        )
    assert not np.array_equal(answers[0], answers[3])


def test_onnxruntime_levels_choose_the_rewrites():
    def operators(level):
        exported = compile_model(open_driver("onnxruntime"), onnx_dense(), optimization_level=level).export()
        return [node.op_type for node in pytest.importorskip("onnx").load_from_string(exported).graph.node]

    assert operators(0) == ["Gemm", "Relu"]
    assert operators(2) == ["FusedGemm"]


def test_torchscript_levels_freeze_the_module():
    model = torch_dense("trace")
    programs = [compile_model(open_driver("torch"), model, optimization_level=level) for level in range(4)]
    assert ["frozen" in program.backend for program in programs] == [False, False, True, True]
    assert not list(programs[2]._module.parameters())


@pytest.mark.parametrize("device", ["litert", "onnxruntime", "openvino", "mnn"])
def test_threads_bounds_the_threads_that_work_on_a_run(device, tmp_path):
    open_driver(device)
    model = corpus("onnx/derived_squeezenet_float32.onnx")
    if device == "litert":
        model = corpus("tflite/mobilenet_v2_1.0_224_uint8.tflite")
    elif device == "mnn":
        model = to_mnn(model.read_bytes(), tmp_path)
    script = """
import sys, time
from tests.support.drivers import *

def nanoseconds():
    files = Path("/proc/self/task").glob("*/schedstat")
    return {file: int(file.read_text().split()[0]) for file in files}

for threads in (1, 2):
    program = compile_model(open_driver(sys.argv[1]), Path(sys.argv[2]), threads=threads)
    [port] = program.signatures[0].inputs
    bound = Bound(program.instantiate(0), program.signatures[0], [np.zeros(port.default_shape, port.dtype)])
    bound.run()
    counts = []
    # On a busy machine a helper thread often gets no turn.
    while len(counts) < 5 or (threads not in counts and len(counts) < 500):
        before = nanoseconds()
        bound.run()
        time.sleep(0.001)  # The kernel brings a thread's time up to date when it sleeps.
        spent = [total - before.get(task, 0) for task, total in nanoseconds().items()]
        counts.append(sum(share > sum(spent) / 5 for share in spent))
    print(max(counts))
"""
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, "-c", script, device, model], cwd=ROOT, env=environment)
    assert output.split() == [b"1", b"2"]
