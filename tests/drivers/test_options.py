"""Each of CompileOptions does something that can be observed, or warns. docs/reference/devices.md has the table."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support.drivers import assert_same, compile_model, open_driver, run_once
from tests.support.in_process import interpreter
from tests.support.needs import ROOT, corpus
from tests.support.subjects import DEPTH, SUBJECTS, dense, onnx_dense, tflite_dense, torch_dense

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
    monkeypatch.setattr("tensord_drivers.runtimes.litert.driver.has_float16_arithmetic", lambda: True)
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


@pytest.mark.parametrize("device", ["litert", "onnxruntime", "mnn"])
def test_a_run_gets_a_helper_thread_only_when_threads_allows_it(device, tmp_path):
    open_driver(device)
    (tmp_path / "model").write_bytes(next(s for s in FLOAT_SUBJECTS if s.device == device).model)
    script = """
import sys
from tests.support.drivers import *

def tasks():
    return set(os.listdir("/proc/self/task"))

driver, model = open_driver(sys.argv[1]), Path(sys.argv[2])
exported = compile_model(driver, model).export()
for threads in (1, 2):
    before = tasks()
    program = compile_model(driver, model, exported=exported, threads=threads)
    bound = Bound(program.instantiate(0), program.signatures[0], [np.zeros((16, 48), np.float32)], 4096)
    bound.run()
    print(len(tasks() - before))
"""
    output = subprocess.check_output([sys.executable, "-c", script, device, tmp_path / "model"], cwd=ROOT)
    assert output.split() == [b"0", b"1"]


@pytest.mark.parametrize("threads", [1, 2])
def test_openvino_gives_each_stream_as_many_threads_as_allowed(threads):
    compiled = compile_model(open_driver("openvino"), onnx_dense(), threads=threads)._compiled
    assert compiled.get_property("INFERENCE_NUM_THREADS") == threads * compiled.get_property("NUM_STREAMS")


def test_torch_runs_with_as_many_threads_as_allowed():
    torch, model = pytest.importorskip("torch"), torch_dense("trace")
    for threads in (2, 1):
        run_once(compile_model(open_driver("torch"), model, threads=threads), FINE)
        assert torch.get_num_threads() == threads
