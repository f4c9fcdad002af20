"""Real models at the driver interface."""

from functools import cache

import numpy as np
import pytest
from PIL import Image

from tensord_drivers import UnsupportedModelError
from tests.support.drivers import Bound, assert_same, compile_model, open_driver, run_once, source_of
from tests.support.in_process import REFUSED_BY_LITERT, recorded_runs
from tests.support.needs import corpus
from tests.support.subjects import to_mnn

SQUEEZENET = "onnx/derived_squeezenet_float32.onnx"
MACAW = 88


@cache
def parrot():
    return np.asarray(
        Image.open(corpus("images/parrot.jpg")).convert("RGB").resize((224, 224), Image.BILINEAR)
    )


@pytest.mark.parametrize("device", ["onnxruntime", "openvino", "mnn"])
def test_squeezenet_names_the_macaw_and_costs_what_was_published(device, tmp_path):
    model = corpus(SQUEEZENET)
    program = compile_model(
        open_driver(device), to_mnn(model.read_bytes(), tmp_path) if device == "mnn" else model
    )
    pixels = (parrot()[..., ::-1] - np.float32([104, 117, 123])).transpose(2, 0, 1)[None]
    [scores] = run_once(program, pixels)
    assert scores.argmax() == MACAW
    assert scores.max() == pytest.approx(0.9847, abs=3e-3)  # The pixels vary with the release of Pillow.
    cost = program.cost(0, [pixels.shape])
    # SqueezeNet 1.1 takes 0.35 G multiply-adds. Its first convolution alone makes 64 × 111 × 111 floats.
    assert cost.flops == pytest.approx(2 * 0.35e9, rel=0.05)
    assert 64 * 111 * 111 * 4 <= cost.working_bytes < 20e6


@pytest.mark.parametrize("device", ["native", "litert", "openvino"])
def test_mobilenet_names_the_macaw_from_the_same_ports(device):
    model = corpus("tflite/mobilenet_v2_1.0_224_uint8.tflite")
    program = compile_model(open_driver(device), model)
    assert run_once(program, parrot()[None])[0].argmax() == MACAW + 1
    assert program.signatures == compile_model(open_driver("litert"), model).signatures
    assert program.cost(0, [(1, 224, 224, 3)]).flops == pytest.approx(2 * 300e6, rel=0.02)


@pytest.mark.parametrize("name", ["squeezenet_qdq_int8", "squeezenet_qlinear_uint8"])
def test_quantizing_changes_no_count_of_arithmetic(name):
    driver, shapes = open_driver("onnxruntime"), [(1, 3, 224, 224)]
    quantized = compile_model(driver, corpus(f"onnx/derived_{name}.onnx")).cost(0, shapes)
    assert quantized.flops == compile_model(driver, corpus(SQUEEZENET)).cost(0, shapes).flops


@pytest.mark.parametrize("device", ["onnxruntime", "openvino"])
def test_a_resized_model_costs_what_its_static_twin_does(device):
    driver, shapes = open_driver(device), [(1, 3, 320, 320)]
    dynamic = compile_model(driver, corpus("onnx/yunet_n_dynamic.onnx")).cost(0, shapes)
    static = compile_model(open_driver("onnxruntime"), corpus("onnx/yunet_n_320.onnx")).cost(0, shapes)
    assert dynamic.flops == static.flops


@pytest.mark.parametrize(
    ("name", "stateful", "zero_copy"),
    [
        ("lstm_mnist_int8", True, False),
        ("microwakeword_okay_nabu_int8_stateful", True, True),
        ("ssd_mobilenet_v1_coco_uint8_postprocess", False, True),
        ("int16x8_seanet_transpose_conv4", False, False),
    ],
)
def test_litert_keeps_state_for_each_instance_and_over_changes_of_binding(name, stateful, zero_copy):
    name = f"tflite/{name}.tflite"
    program = compile_model(open_driver("litert"), corpus(name))
    [signature] = program.signatures
    assert program.stateful == stateful
    assert {port.zero_copy for port in signature.inputs + signature.outputs} == {zero_copy}
    instances = [program.instantiate(0) for _ in range(2)]
    for inputs, outputs in recorded_runs(name)[signature.name]:
        for instance in instances:
            bound = Bound(instance, signature, [inputs[port.name] for port in signature.inputs])
            assert_same(bound.run(), [outputs[port.name] for port in signature.outputs])
            bound.binding.close()


def test_what_litert_refuses_is_refused_when_compiling():
    driver = open_driver("litert")
    with pytest.raises(UnsupportedModelError, match="quantized_dimension"):
        compile_model(driver, corpus(REFUSED_BY_LITERT))
    assert not all(supported for _, supported in driver.operations(source_of(corpus(REFUSED_BY_LITERT))))


@pytest.mark.parametrize("name", ["lstm_mnist_float", "multi_signature_float"])
def test_openvino_refuses_what_it_would_run_wrongly(name):
    with pytest.raises(UnsupportedModelError, match="use litert"):
        compile_model(open_driver("openvino"), corpus(f"tflite/{name}.tflite"))
