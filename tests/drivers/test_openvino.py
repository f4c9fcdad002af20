import os
import subprocess
import sys

import numpy as np
import pytest

from tensord_drivers import CompileOptions, InvalidModelError, RunFailedError, UnsupportedModelError
from tensord_drivers.model.description import Tensor
from tensord_drivers.runtimes.openvino import import_openvino
from tensord_shm.specs import QuantParams
from tests.support.drivers import (
    Bound,
    assert_same,
    compile_model,
    open_driver,
    random_tensor,
    run_once,
    source_of,
)
from tests.support.engine.case import reference
from tests.support.subjects import constant, dense, onnx_dense, onnx_model, sample, tflite_model


@pytest.fixture
def driver():
    return open_driver("openvino")


def as_ir(model, folder):
    import_openvino().save_model(model, folder / "net.xml", compress_to_fp16=False)
    return folder / "net.xml", (folder / "net.bin").read_bytes()


def test_it_never_imports_the_telemetry_client(driver, tmp_path):
    script = """
import sys
from tensord_drivers import DeviceSettings
from tensord_drivers.runtimes.openvino import OpenVinoDriver
OpenVinoDriver(DeviceSettings())
assert not [name for name, module in sys.modules.items() if module and "telemetry" in name]
"""
    subprocess.run([sys.executable, "-c", script], check=True, env={**os.environ, "HOME": str(tmp_path)})
    assert not list(tmp_path.iterdir())


def test_an_ir_model_runs_in_place_on_the_weights_that_came_with_it(driver, tmp_path):
    xml, weights = as_ir(import_openvino().Core().read_model(model=onnx_dense(batch=1)), tmp_path)
    assert driver.recognizes(source_of(xml))
    assert driver.companions(source_of(xml)) == ["net.bin"]
    program = compile_model(driver, xml, companions={"net.bin": weights})
    [signature] = program.signatures
    assert signature.inputs[0].zero_copy and signature.outputs[0].zero_copy
    instance = program.instantiate(0)
    bounds = [Bound(instance, signature, [sample(0, "float32")]) for _ in range(2)]
    for seed in range(6):
        x = sample(seed, "float32")
        assert_same(bounds[seed % 2].run(x), [dense(x)])
        assert bounds[seed % 2].in_place == [True]
    with pytest.raises(InvalidModelError, match=r"net\.bin"):
        compile_model(driver, xml)
    with pytest.raises(InvalidModelError, match="does not fit"):
        compile_model(driver, xml, companions={"net.bin": weights[:100]})
    with pytest.raises(InvalidModelError, match="truncated"):
        compile_model(driver, xml.read_bytes()[:300])


def test_each_instance_has_its_own_state(driver, tmp_path):
    ov = import_openvino()
    ops = ov.opset13
    x = ops.parameter([2], np.float32)
    total = ops.add(ops.read_value(ops.constant(np.zeros(2, np.float32)), "total", np.float32, [2]), x)
    xml, weights = as_ir(ov.Model([ops.result(total)], [ops.assign(total, "total")], [x]), tmp_path)
    program = compile_model(driver, xml, companions={"net.bin": weights})
    assert program.stateful
    step = np.float32([1, 2])
    first, second = (Bound(program.instantiate(0), program.signatures[0], [step]) for _ in range(2))
    assert_same([bound.run()[0] for bound in (first, first, second, first)], [n * step for n in (1, 2, 1, 3)])


def test_rank_0_and_outputs_sized_by_values(driver):
    model = onnx_model("(float[4] x, float s) => (int64[1, N] y, float z) { y = NonZero(x) z = Neg(s) }")
    program = compile_model(driver, model.SerializeToString())
    bound = Bound(program.instantiate(0), program.signatures[0], [np.zeros(4, np.float32), np.float32(0)])
    for count in (0, 3, 1):
        x = np.float32(np.arange(4) < count)
        assert_same(bound.run(x, count), [np.array(np.nonzero(x)), np.array(-count, np.float32)])


def test_a_failed_run_spoils_no_other(driver):
    model = onnx_model("(float[N] a, float[M] b) => (float[K] y) { y = Add(a, b) }")
    program = compile_model(driver, model.SerializeToString())
    instance, x = program.instantiate(0), np.float32([1, 2])
    with pytest.raises(RunFailedError):
        Bound(instance, program.signatures[0], [x, np.float32([1, 2, 3])]).run()
    assert_same(Bound(instance, program.signatures[0], [x, x]).run(), [2 * x])


def test_the_exported_blob_is_what_runs(driver):
    exported = compile_model(driver, onnx_dense()).export()
    x = sample(0, "float32")
    assert_same(run_once(compile_model(driver, onnx_dense(last="Neg"), exported=exported), x), [dense(x)])


def test_tensors_that_share_a_name_are_refused(driver):
    tensors = [Tensor(name=name, dtype="float32", shape=(2,)) for name in ("x", "x", "y")]
    with pytest.raises(UnsupportedModelError, match="share a name"):
        compile_model(driver, tflite_model(tensors, [("SUB", [0, 1], [2])], (0, 1), (2,)))


def test_an_operator_that_it_gets_wrong_is_unsupported(driver):
    tensors = [Tensor(dtype="float32", shape=(2, 2, 2)) for _ in range(3)]
    model = tflite_model(tensors, [("ABS", [0], [1]), ("LOG_SOFTMAX", [1], [2])], (0,), (2,))
    assert driver.operations(source_of(model)) == [("ABS", True), ("LOG_SOFTMAX", False)]


def quantized(*shape, zero_point=-20):
    return Tensor(dtype="int8", shape=shape, quantization=QuantParams((0.05,), (zero_point,)))


def single(op, x, operands, y, **attributes):
    tensors = [x, *(constant(np.int32(operand)) for operand in operands), y]
    last = len(tensors) - 1
    return tflite_model(tensors, [(op, range(last), [last], attributes)], (0,), (last,))


def space_to_batch(**zero_point):
    x, y = quantized(1, 2, 2, 3, **zero_point), quantized(4, 2, 2, 3, **zero_point)
    return single("SPACE_TO_BATCH_ND", x, [[2, 2], [[1, 1], [1, 1]]], y)


def nearest(old, new):
    x, y = quantized(1, old, old, 2), quantized(1, new, new, 2)
    return single("RESIZE_NEAREST_NEIGHBOR", x, [[new, new]], y, half_pixel_centers=True)


def padded_pool():
    floats = [Tensor(dtype="float32", shape=(1, side, side, 4)) for side in (4, 6, 4)]
    window = {"padding": "VALID", "stride_h": 1, "stride_w": 1, "filter_height": 3, "filter_width": 3}
    operations = [("DEQUANTIZE", [0], [2]), ("PAD", [2, 1], [3]), ("AVERAGE_POOL_2D", [3], [4], window)]
    return tflite_model([quantized(1, 4, 4, 4), constant(np.int32(MARGINS)), *floats], operations, (0,), (4,))


def wide_convolution():
    x, y = (Tensor(dtype="int16", shape=(1, 2, 2, 1), quantization=QuantParams((1,), (0,), 16)) for _ in "xy")
    weights = constant(np.ones((1, 1, 1, 1), np.int8), QuantParams((1,), (0,)))
    window = {"padding": "VALID", "stride_h": 1, "stride_w": 1}
    return tflite_model([x, weights, y], [("CONV_2D", [0, 1, -1], [2], window)], (0,), (2,))


MARGINS = [[0, 0], [1, 1], [1, 1], [0, 0]]
TFLITE_CASES = {
    "pad": (single("PAD", quantized(1, 4, 4, 4), [MARGINS], quantized(1, 6, 6, 4)), True),
    "pad one element": (single("PAD", quantized(1), [[[2, 2]]], quantized(5)), False),
    "pad and pool": (padded_pool(), False),
    "space to batch": (space_to_batch(), False),
    "space to batch after a relu": (space_to_batch(zero_point=-128), True),
    "maximum": (single("REDUCE_MAX", quantized(1, 4, 4, 4), [[1]], quantized(1, 4, 4)), False),
    "enlarge by a whole factor": (nearest(3, 9), True),
    "enlarge": (nearest(4, 7), False),
    "shrink": (nearest(8, 4), False),
    "int16 convolution": (wide_convolution(), False),
}
"""A model, and whether OpenVINO runs it rightly."""


@pytest.mark.parametrize("case", TFLITE_CASES)
def test_a_tflite_model_gives_the_reference_or_is_refused(driver, case):
    model, is_right = TFLITE_CASES[case]
    if not is_right:
        with pytest.raises(UnsupportedModelError, match="wrongly"):
            compile_model(driver, model)
        return
    program = compile_model(driver, model)
    x = random_tensor(np.random.default_rng(0), "int8", program.signatures[0].inputs[0].shape)
    assert_same(run_once(program, x), reference(model, [x]))


def test_ports_keep_their_onnx_names_across_operators_that_do_nothing(driver):
    model = onnx_model("(float[2] x) => (float[2] a) { a = Dropout(x) }")
    [signature] = compile_model(driver, model.SerializeToString()).signatures
    assert [port.name for port in signature.inputs + signature.outputs] == ["x", "a"]


def test_a_bounded_size_starts_at_its_least(driver, tmp_path):
    ov = import_openvino()
    x = ov.opset13.parameter(ov.PartialShape([(8, 16), -1]), np.float32)
    xml, _ = as_ir(ov.Model([ov.opset13.relu(x)], [x]), tmp_path)
    assert compile_model(driver, xml).signatures[0].inputs[0].default_shape == (8, 1)


def test_a_virtual_device_that_ends_up_on_the_cpu_is_a_refusal_or_a_visible_fallback():
    with pytest.raises(UnsupportedModelError, match=r"on the CPU.*cpu_fallback"):
        compile_model(open_driver("openvino", target="AUTO:CPU"), onnx_dense())
    assert compile_model(
        open_driver("openvino", target="AUTO:CPU", cpu_fallback=True), onnx_dense()
    ).on_fallback


def test_options_reach_the_device():
    with pytest.raises(UnsupportedModelError, match="NONESUCH"):
        compile_model(open_driver("openvino", target="CPU", options={"NONESUCH": True}), onnx_dense())


def test_a_blob_that_computes_something_else_is_not_exported(driver):
    """In some releases the rotary embedding loses its attributes on the way."""
    text = """(float[2, 4, 3, 8] x, float[2, 3, 4] c, float[2, 3, 4] s) => (float[2, 4, 3, 8] y) {
        y = RotaryEmbedding(x, c, s)
    }"""
    model = onnx_model(text)
    model.opset_import[0].version = 23
    if driver.operations(source_of(model.SerializeToString())) == [("RotaryEmbedding", False)]:
        pytest.skip(f"OpenVINO {driver.version} has no RotaryEmbedding")
    program = compile_model(driver, model.SerializeToString())
    restored = compile_model(driver, model.SerializeToString(), exported=program.export())
    rng = np.random.default_rng(1)
    inputs = [random_tensor(rng, "float32", port.shape) for port in program.signatures[0].inputs]
    assert_same(run_once(restored, *inputs), run_once(program, *inputs))


def test_neither_a_run_nor_an_export_writes_into_the_inputs_of_an_earlier_run(driver):
    """All requests of a compiled model share its graphs, which still point at the last inputs."""
    model = onnx_model("(float[1, T] x) => (float[1, T] y) { y = Relu(x) }").SerializeToString()
    cores = len(os.sched_getaffinity(0))
    program, runs = compile_model(driver, model, threads=cores), []  # One stream, and so one graph.
    for size in (64, 8, 32):
        instance = program.instantiate(0)
        runs.append(Bound(instance, program.signatures[0], [np.full((1, size), size, np.float32)]))
        runs[-1].run()
    assert program.export()
    assert [set(run.inputs[0].flat) for run in runs] == [{64}, {8}, {32}]


ONNX_FAULTS = {
    "peepholes": """(float[3, 1, 2] x, float[1, 8, 2] w, float[1, 8, 2] r, float[1, 6] p) => (float[3, 1, 1, 2] y)
        { y = LSTM <hidden_size = 2> (x, w, r, , , , , p) }""",
    "repeats": "(float[2] x, int64[1] n) => (float[N] y) { y = Tile(x, n) }",
    "float64": "(double[2] x) => (double[2] y) { y = Neg(x) }",
    "int32": "(int64[2] x) => (int64[2] y) { y = Mul(x, x) }",
    "large": "(float[2] x) => (int64[2] y) { y = Cast <to = 7> (x) }",
}
"""By a word of the refusal."""


@pytest.mark.parametrize("word", ONNX_FAULTS)
def test_an_onnx_model_that_it_would_run_wrongly_is_refused(driver, word):
    with pytest.raises(UnsupportedModelError, match=word):
        compile_model(driver, onnx_model(ONNX_FAULTS[word]).SerializeToString())


def test_wide_integers_run_while_they_fit_and_fail_when_they_do_not(driver):
    text = "(int64[2] x) => (int64[N] y) { n = Shape(x) t = Tile(x, n) y = Abs(t) }"
    program = compile_model(driver, onnx_model(text).SerializeToString())
    assert_same(run_once(program, np.int64([-5, 2**20])), [np.int64([5, 2**20] * 2)])
    with pytest.raises(RunFailedError, match="does not fit"):
        run_once(program, np.int64([1, 2**31]))


def test_large_quantized_products_do_not_saturate(driver):
    weights = constant(np.full((16, 64), 127, np.int8), QuantParams((0.01,), (0,)))
    y = Tensor(dtype="int8", shape=(1, 16), quantization=QuantParams((10.0,), (0,)))
    tensors = [quantized(1, 64, zero_point=-128), weights, y]
    model = tflite_model(tensors, [("FULLY_CONNECTED", [0, 1, -1], [2])], (0,), (2,))
    x = np.full((1, 64), 127, np.int8)
    assert_same(run_once(compile_model(driver, model), x), reference(model, [x]))


@pytest.mark.parametrize(
    ("target", "hinted"),
    [
        ("NPU", set()),
        ("NPU.3720", set()),
        ("BATCH:NPU(4)", set()),
        ("HETERO:NPU,CPU", {"CPU"}),
        ("AUTO:NPU,GPU.1,CPU", {"GPU.1", "CPU"}),
        ("AUTO:-NPU", {"all"}),
        ("GPU", {"all"}),
    ],
)
def test_every_device_but_an_npu_is_asked_for_float32(driver, target, hinted):
    properties = driver._properties(target, CompileOptions())
    everyone = {"all"} if "INFERENCE_PRECISION_HINT" in properties else set()
    assert everyone | properties.get("DEVICE_PROPERTIES", {}).keys() == hinted
    if "DEVICE_PROPERTIES" in properties:  # The runtime takes them in this form.
        core = import_openvino().Core()
        compiled = core.compile_model(core.read_model(model=onnx_dense()), "HETERO:CPU", properties)
        assert compiled.get_property("EXECUTION_DEVICES") == ["CPU"]
