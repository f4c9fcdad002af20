import os
import subprocess
import sys

import numpy as np
import pytest

from tensord_drivers import InvalidModelError, RunFailedError, UnsupportedModelError
from tensord_drivers.openvino import import_openvino
from tensord_shm.graph import Tensor
from tests.support.drivers import Bound, assert_same, compile_model, open_driver, run_once, source_of
from tests.support.subjects import dense, onnx_dense, onnx_model, sample, tflite_model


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
from tensord_drivers.openvino import OpenVinoDriver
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


def test_a_virtual_device_that_ends_up_on_the_cpu_is_a_refusal_or_a_visible_fallback():
    with pytest.raises(UnsupportedModelError, match=r"on the CPU.*cpu_fallback"):
        compile_model(open_driver("openvino", target="AUTO:CPU"), onnx_dense())
    assert compile_model(
        open_driver("openvino", target="AUTO:CPU", cpu_fallback=True), onnx_dense()
    ).on_fallback


def test_options_reach_the_device():
    with pytest.raises(UnsupportedModelError, match="NONESUCH"):
        compile_model(open_driver("openvino", target="CPU", options={"NONESUCH": True}), onnx_dense())
