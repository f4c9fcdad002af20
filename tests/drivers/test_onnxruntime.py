import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tensord_drivers import CompileOptions, DeviceUnavailableError, RunFailedError, UnsupportedModelError
from tensord_drivers.runtimes.onnxruntime.sessions import runtime
from tensord_shm.specs import ITEM_SIZES
from tests.support.drivers import (
    Bound,
    assert_same,
    compile_model,
    open_driver,
    random_tensor,
    run_once,
    source_of,
)
from tests.support.needs import ROOT
from tests.support.subjects import dense, onnx_dense, onnx_model, sample

IDLE_PROVIDER = "AzureExecutionProvider"
"""In every official build. It takes no standard operator, and the runtime quietly uses the CPU."""


@pytest.fixture
def driver():
    return open_driver("onnxruntime")


@pytest.fixture
def compile_text(driver):
    return lambda text, **weights: compile_model(driver, onnx_model(text, **weights).SerializeToString())


def bind(program, *arrays, room=1024):
    return Bound(program.instantiate(0), program.signatures[0], arrays, room)


@pytest.mark.parametrize("dtype", [name for name in ITEM_SIZES if "complex" not in name])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_it_carries_each_dtype_and_rank_0_in_place(compile_text, dtype, shape):
    kind = {"float32": "float", "float64": "double"}.get(dtype, dtype) + (str(list(shape)) if shape else "")
    program = compile_text(f"({kind} x) => ({kind} y) {{ y = Identity(x) }}")
    x = random_tensor(np.random.default_rng(0), dtype, shape)
    bound = bind(program, x)
    assert_same(bound.run(), [x])
    assert bound.in_place == [True]
    assert program.signatures[0].outputs[0].shape == shape


def test_an_output_sized_by_values_has_its_real_shape_after_each_run(compile_text):
    program = compile_text("(float[6] x) => (int64[1, N] y, float[6] z) { y = NonZero(x) z = Neg(x) }")
    assert [port.zero_copy for port in program.signatures[0].outputs] == [False, True]
    bound = bind(program, np.zeros(6, np.float32), room=3 * 8)
    for count in (0, 1, 3, 3, 4, 0):
        x = np.float32(np.arange(6) < count)
        assert_same(bound.run(x), [np.array(np.nonzero(x)), -x])
        assert bound.in_place[1]


def test_a_size_that_no_name_gives_away_is_learnt_in_one_run(compile_text):
    program = compile_text("(float[N] x) => (float[M] y) { y = Concat <axis = 0> (x, x) }")
    x = np.float32([1, 2, 3])
    bind(program, x).run()
    bound = bind(program, x)
    assert_same(bound.run(), [np.tile(x, 2)])
    assert bound.in_place == [True]


@pytest.mark.parametrize("claim", ["N", "2"])
def test_a_file_that_is_wrong_about_its_output_still_runs(compile_text, claim):
    program = compile_text(f"(float[N] x) => (float[{claim}] y) {{ y = Concat <axis = 0> (x, x) }}")
    assert program.signatures[0].outputs[0].shape == (-1,)
    bound = bind(program, np.zeros(3, np.float32))
    for x in np.float32([[1, 2, 3], [4, 5, 6], [7, 8, 9]]):
        assert_same(bound.run(x), [np.tile(x, 2)])
    assert bound.in_place == [program.signatures[0].outputs[0].zero_copy] == [claim == "N"]


def test_a_shape_that_the_runtime_will_not_bind_is_tried_only_once(compile_text, monkeypatch):
    program = compile_text("(float[N, 2] x) => (float[N, 3] y) { y = Concat <axis = 1> (x, x) }")
    x = np.float32([[1, 2]])
    bound = bind(program, x)
    bound.run(), bound.run()
    session, calls = pytest.importorskip("onnxruntime").InferenceSession, []
    run = session.run_with_iobinding
    monkeypatch.setattr(session, "run_with_iobinding", lambda *arguments: (calls.append(1), run(*arguments)))
    assert_same(bound.run(), [np.tile(x, 2)])
    assert len(calls) == 1


def test_an_input_of_unstated_rank_takes_any(compile_text):
    program = compile_text("(float[] x) => (float[] y) { y = Neg(x) }")
    assert program.signatures[0].inputs[0].any_rank
    for shape in [(), (0,), (2, 3, 4)]:
        x = np.ones(shape, np.float32)
        assert_same(run_once(program, x, room=256), [np.asarray(-x)])


def test_outputs_that_no_operator_writes_follow_each_run(compile_text):
    table = np.float32([1, 2])
    program = compile_text("(float[2] x) => (float[2] y, float[2] x, float[2] t) { y = Add(x, t) }", t=table)
    bound = bind(program, table)
    for x in np.float32([[3, 4], [5, 6], [7, 8]]):
        assert_same(bound.run(x), [x + table, x, table])
        bound.buffers[2][:] = 0


def test_a_failed_run_says_why_and_the_next_one_works(compile_text, capfd):
    program = compile_text("(int64[1] i) => (float[1] y) { y = Gather(t, i) }", t=np.float32([10, 20]))
    bound = bind(program, np.int64([0]))
    for _ in range(2):
        assert_same(bound.run(np.int64([1])), [np.float32([20])])
        with pytest.raises(RunFailedError, match="out of data bounds"):
            bound.run(np.int64([7]))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("(string[1] x) => (string[1] y) { y = Identity(x) }", "string"),
        ("(float[1] x) => (seq(float[1]) y) { y = SequenceConstruct(x) }", "sequence"),
    ],
)
def test_a_port_that_is_no_numeric_tensor_is_refused(driver, text, kind):
    model = onnx_model(text).SerializeToString()
    with pytest.raises(UnsupportedModelError, match=kind):
        compile_model(driver, model)
    assert not any(supported for _, supported in driver.operations(source_of(model)))


def test_an_operator_without_a_kernel_for_its_type_is_found(driver):
    model = onnx_model("(double[2] x) => (double[2] y) { a = Neg(x) b = Atanh(a) y = Neg(b) }")
    operations = driver.operations(source_of(model.SerializeToString()))
    assert operations == [("Neg", True), ("Atanh", False), ("Neg", True)]


def test_a_worker_that_is_handed_an_export_stays_small_quiet_and_private(driver, tmp_path):
    (tmp_path / "model").write_bytes(onnx_dense())
    (tmp_path / "exported").write_bytes(compile_model(driver, onnx_dense()).export())
    script = """
import sys
from tests.support.drivers import *
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
folder = Path(sys.argv[1])
threads = len(os.listdir("/proc/self/task"))
program = compile_model(open_driver("onnxruntime"), folder / "model", exported=folder / "exported")
run_once(program, np.zeros((2, 48), np.float32))
program.cost(0, [(1, 48)])
assert "onnx" not in sys.modules
for task in os.listdir("/proc/self/task")[threads:]:
    assert os.sched_getaffinity(int(task)) == os.sched_getaffinity(0)
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    environment = {**os.environ, "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    del environment["ORT_DISABLE_TELEMETRY"]
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    # With telemetry on, the runtime stores a device identifier and a queue of events there.
    assert {path.name for path in tmp_path.iterdir()} == {"model", "exported"}


def test_a_provider_is_taken_to_copy_and_is_given_the_inputs_afresh(monkeypatch):
    driver = open_driver("onnxruntime", target=IDLE_PROVIDER)
    # As in older releases, where a provider that has started is believed.
    monkeypatch.delattr(
        "onnxruntime.capi.onnxruntime_inference_collection.Session.get_provider_graph_assignment_info",
        raising=False,
    )
    program = compile_model(driver, onnx_dense())
    [signature] = program.signatures
    assert not any(port.zero_copy for port in signature.inputs + signature.outputs)
    assert IDLE_PROVIDER in program.backend and program.export() is None
    bound = bind(program, sample(0, "float32"))
    for seed in range(3):
        x = sample(seed, "float32")
        assert_same(bound.run(x), [dense(x)])


def test_a_missing_provider_names_its_package():
    with pytest.raises(DeviceUnavailableError, match="install onnxruntime-gpu"):
        open_driver("onnxruntime", target="CUDAExecutionProvider")


def test_a_provider_that_takes_nothing_is_a_refusal_or_a_visible_fallback(driver):
    if not hasattr(runtime().InferenceSession, "get_provider_graph_assignment_info"):
        pytest.skip(f"ONNX Runtime {driver.version} does not tell which provider took which operation")
    with pytest.raises(UnsupportedModelError, match=r"takes none.*cpu_fallback"):
        compile_model(open_driver("onnxruntime", target=IDLE_PROVIDER), onnx_dense())
    program = compile_model(open_driver("onnxruntime", target=IDLE_PROVIDER, cpu_fallback=True), onnx_dense())
    assert program.on_fallback and "CPUExecutionProvider" in program.backend
    x = sample(0, "float32")
    assert_same(run_once(program, x), [dense(x)])


def test_a_model_that_no_size_of_1_fits_compiles(compile_text):
    program = compile_text("(float[N] x) => (float[M] y) { y = MatMul(x, w) }", w=np.ones((3, 2), np.float32))
    assert_same(run_once(program, np.float32([1, 2, 3])), [np.float32([6, 6])])


def test_a_retrained_model_is_not_given_the_cached_engine_of_the_old_one(monkeypatch, tmp_path):
    """The stand-in for TensorRT names an engine after the graph alone, as the real provider does."""
    ort, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")

    class CachingSession(ort.InferenceSession):
        def __init__(self, model, options, providers, **keywords):
            [(provider, settings)] = providers
            if provider != "CPUExecutionProvider" and onnx.load_from_string(model).graph.node:
                engine = Path(settings["trt_engine_cache_path"], "TensorrtExecutionProvider_graph.engine")
                if not engine.exists():
                    engine.write_bytes(model)
                model = engine.read_bytes()
            super().__init__(model, options, providers=[IDLE_PROVIDER], **keywords)

    monkeypatch.setattr(ort, "InferenceSession", CachingSession)
    monkeypatch.delattr(
        ort.capi.onnxruntime_inference_collection.Session, "get_provider_graph_assignment_info", raising=False
    )
    options = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(tmp_path)}
    driver = open_driver("onnxruntime", target=IDLE_PROVIDER, options=options)
    for weight in (2, 3, 2):
        model = onnx_model("(float[1] x) => (float[1] y) { y = Mul(x, w) }", w=np.float32([weight]))
        assert run_once(compile_model(driver, model.SerializeToString()), np.float32([1])) == [weight]
    assert len(list(tmp_path.glob("*/*.engine"))) == 2
    with pytest.raises(DeviceUnavailableError, match="trt_engine_cache_path"):
        open_driver("onnxruntime", target=IDLE_PROVIDER, options={"trt_engine_cache_enable": True})


def test_a_cost_at_other_shapes_needs_no_weights(driver):
    from tensord_drivers.formats.onnx.files import load_without_weights

    weights = {"w": np.ones((64, 500), np.float32), "rows": np.int64([-1, 64])}
    text = "(float[N] x) => (float[M, 500] y) { r = Reshape(x, rows) y = MatMul(r, w) }"
    source = source_of(onnx_model(text, **weights).SerializeToString())
    assert load_without_weights(source).ByteSize() < 1000
    assert driver.estimate_cost(source, 0, [(640,)], usual=None).flops == 2 * 10 * 64 * 500


SCALES = {
    "one": np.float32(1),
    "coarse": np.float32(255 * 127),
    "zero": np.uint8(0),
    "signed_zero": np.int8(0),
}
PRODUCTS = {
    "no zero points": "(uint8[4, 64] x) => (int32[4, 32] y) { y = MatMulInteger(x, w) }",
    "QOperator": """(uint8[4, 64] x) => (uint8[4, 32] y) {
        y = QLinearMatMul(x, one, zero, w, one, signed_zero, coarse, zero) }""",
    "QDQ with two readers": """(uint8[4, 64] x) => (uint8[4, 32] y, uint8[4, 32] again) {
        weights = DequantizeLinear(w, one, signed_zero)
        real = DequantizeLinear(x, one, zero)
        doubled = Add(real, real)
        first = MatMul(real, weights)
        second = MatMul(doubled, weights)
        y = QuantizeLinear(first, coarse, zero)
        again = QuantizeLinear(second, coarse, zero) }""",
    "dynamic": """(float[4, 64] x) => (float[4, 32] y) {
        q, scale, offset = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, offset, signed_zero)
        floats = Cast <to = 1> (sums)
        scales = Mul(scale, one)
        y = Mul(floats, scales) }""",
    "in a branch": """(uint8[4, 64] x) => (int32[4, 32] y) {
        floats = Cast <to = 1> (x)
        most = ReduceMax <keepdims = 0> (floats)
        bright = Greater(most, one)
        y = If(bright) <then_branch = a () => (int32[4, 32] s) { s = MatMulInteger(x, w, zero) },
                        else_branch = b () => (int32[4, 32] t) { t = MatMulInteger(x, w) }> }""",
    "signed inputs": "(int8[4, 64] x) => (int32[4, 32] y) { y = MatMulInteger(x, w) }",
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_largest_8_bit_products_do_not_saturate_also_after_an_export(driver, name):
    data = onnx_model(PRODUCTS[name], w=np.full((64, 32), 127, np.int8), **SCALES).SerializeToString()
    program = compile_model(driver, data)
    reloaded = driver.compile(source_of(data), CompileOptions(), source_of(program.export()))
    dtype = program.signatures[0].inputs[0].dtype
    x = np.full((4, 64), 127 if dtype == "int8" else 255, dtype)
    for each in (program, reloaded):
        y = run_once(each, x)[0]
        assert (y == (64 if y.dtype == np.uint8 else 64 * 127 * int(x.max()))).all()


def test_a_named_level_gives_the_runtimes_own_numbers(driver):
    data = onnx_model(PRODUCTS["no zero points"], w=np.full((64, 32), 127, np.int8)).SerializeToString()
    x = np.full((4, 64), 255, np.uint8)
    program = driver.compile(source_of(data), CompileOptions(optimization_level=3), None)
    assert_same(run_once(program, x), runtime().InferenceSession(data).run(None, {"x": x}))


def test_a_quantized_model_of_operator_set_11_loads_also_from_its_export(driver):
    """The runtime moves a transposition through the offset's DequantizeLinear, and gives that an axis."""

    def requantized(source, result):
        return f"""{source}q = QuantizeLinear({source}, one, signed_zero)
            {result} = DequantizeLinear({source}q, one, signed_zero)"""

    text = f"""(float[1, 2, 2, 2] x) => (float[1, 2, 2, 2] y) {{
        first = DequantizeLinear(w, one, signed_zero)
        second = DequantizeLinear(w, one, signed_zero)
        offset = DequantizeLinear(b, one, signed_zero)
        {requantized("x", "image")}
        c = Conv(image, first) {requantized("c", "mixed")}
        s = Add(mixed, offset) {requantized("s", "moved")}
        r = Conv(moved, second) {requantized("r", "y")} }}"""
    model = onnx_model(text, w=np.ones((2, 2, 1, 1), np.int8), b=np.int8([[[[1]], [[2]]]]), **SCALES)
    model.opset_import[0].version = 11
    data = model.SerializeToString()
    program = compile_model(driver, data)
    x = np.ones((1, 2, 2, 2), np.float32)
    for each in (program, compile_model(driver, data, exported=program.export())):
        assert_same(run_once(each, x), [7 * x])
