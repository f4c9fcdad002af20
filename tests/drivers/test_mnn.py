import numpy as np
import pytest

from tensord_drivers import DeviceUnavailableError, InvalidModelError, UnsupportedModelError
from tests.support.drivers import assert_same, compile_model, open_driver, run_once, source_of
from tests.support.subjects import dense, onnx_dense, onnx_model, sample, tflite_dense, to_mnn


@pytest.fixture
def driver():
    return open_driver("mnn")


def test_it_does_not_take_tflite_for_its_own(driver):
    assert not driver.recognizes(source_of(tflite_dense()))


def test_external_weights_come_from_the_companion(driver, tmp_path):
    model = to_mnn(onnx_dense(), tmp_path, "--saveExternalData")
    assert driver.companions(source_of(model)) == ["model.mnn.weight"]
    with pytest.raises(InvalidModelError, match=r"model\.mnn\.weight"):
        compile_model(driver, model)
    program = compile_model(
        driver, model, companions={"model.mnn.weight": (tmp_path / "model.mnn.weight").read_bytes()}
    )
    x = sample(0, "float32")
    assert_same(run_once(program, x), [dense(x)])


def test_several_ports_and_dynamic_image_sizes(driver, tmp_path):
    text = """(float[1, 3, H, W] image, int32[2] counts) => (float[1, 3, P, Q] pooled, int32[2] doubled) {
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (image)
        doubled = Add(counts, counts)
    }"""
    program = compile_model(driver, to_mnn(onnx_model(text).SerializeToString(), tmp_path))
    [signature] = program.signatures
    assert {port.name: port.shape for port in signature.inputs + signature.outputs} == {
        "image": (1, 3, -1, -1),
        "counts": (2,),
        "pooled": (1, 3, -1, -1),
        "doubled": (2,),
    }
    image = np.random.default_rng(0).random((1, 3, 4, 6), np.float32)
    inputs = {"image": image, "counts": np.int32([3, 4])}
    outputs = {"pooled": image.reshape(1, 3, 2, 2, 3, 2).max((3, 5)), "doubled": np.int32([6, 8])}
    assert_same(
        run_once(program, *(inputs[port.name] for port in signature.inputs)),
        [outputs[port.name] for port in signature.outputs],
    )


def test_a_shape_set_by_values_is_refused(driver, tmp_path):
    model = to_mnn(
        onnx_model("(float[6] x) => (int64[1, N] y) { y = NonZero(x) }").SerializeToString(), tmp_path
    )
    with pytest.raises(UnsupportedModelError):
        compile_model(driver, model)
    assert not all(supported for _, supported in driver.operations(source_of(model)))


def test_an_unknown_option_lists_the_known_ones(driver):
    with pytest.raises(DeviceUnavailableError, match="memory, numThread, power, not colour"):
        open_driver("mnn", options={"colour": 1})


def test_outputs_keep_the_order_of_the_file(driver, tmp_path):
    text = "(float[2] x) => (float[2] scores, float[2] boxes) { scores = Neg(x) boxes = Abs(x) }"
    program = compile_model(driver, to_mnn(onnx_model(text).SerializeToString(), tmp_path))
    assert [port.name for port in program.signatures[0].outputs] == ["scores", "boxes"]
    x = np.float32([1, -2])
    assert_same(run_once(program, x), [-x, abs(x)])


@pytest.mark.parametrize("keep_layout", [0, 1])
def test_ports_are_plain_whatever_layout_the_session_has_them_in(driver, tmp_path, keep_layout):
    rng = np.random.default_rng(0)
    weights = rng.integers(-2, 3, (16, 8, 1, 1)).astype(np.float32)
    text = (
        "(float[1, 8, 3, 3] x) => (float[1, 16, 3, 3] y, int64[4] sizes) { y = Conv(x, w) sizes = Shape(x) }"
    )
    model = onnx_model(text, w=weights).SerializeToString()
    program = compile_model(driver, to_mnn(model, tmp_path, f"--keepInputFormat={keep_layout}"))
    x = rng.integers(-2, 3, (1, 8, 3, 3)).astype(np.float32)
    expected = np.einsum("nchw,oc->nohw", x, weights[..., 0, 0])
    assert_same(run_once(program, x), [expected, np.int32(x.shape)])


def test_a_model_with_a_long_window_loads_at_the_shapes_that_are_stated(driver, tmp_path):
    text = "(float[1, 1, 1, W] x) => (float[1, 1, 1, V] y) { y = Conv(x, w) }"
    model = to_mnn(onnx_model(text, w=np.ones((1, 1, 1, 100), np.float32)).SerializeToString(), tmp_path)
    with pytest.raises(UnsupportedModelError, match="shapes="):
        compile_model(driver, model)
    program = compile_model(driver, model, shapes={"x": (1, 1, 1, 120)})
    assert program.signatures[0].outputs[0].shape[1:] == (1, 1, -1)
    x = np.ones((1, 1, 1, 102), np.float32)
    assert_same(run_once(program, x), [np.full((1, 1, 1, 3), 100, np.float32)])
