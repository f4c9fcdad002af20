"""No byte of an output comes from an earlier run, or from what the buffer held."""

import numpy as np
import pytest

from tensord_drivers import UnsupportedModelError
from tensord_drivers.runtimes.litert import runtime
from tests.support.drivers import Bound, assert_same, compile_model, open_driver, random_tensor, run_once
from tests.support.needs import corpus
from tests.support.subjects import ANCHORS, detector_inputs, tflite_detector, to_mnn


def check_rows_after_the_count_are_zero(program):
    [signature] = program.signatures
    bound = Bound(program.instantiate(0), signature, detector_inputs(0))
    for count in (ANCHORS, 1, 0, 2):
        boxes, classes, scores, found = bound.poison(0x55).run(*detector_inputs(count))
        assert found.item() == count and scores[0, :count].all()
        assert not any(output[0, count:].any() for output in (boxes, classes, scores))


@pytest.mark.parametrize("then", [None, "ABS"], ids=["outputs", "inner tensors"])
@pytest.mark.parametrize("path", ["C API", "Interpreter"])
def test_litert_leaves_nothing_in_the_rows_after_a_detectors_count(monkeypatch, path, then):
    driver = open_driver("litert")
    if path == "Interpreter":
        monkeypatch.setattr(runtime, "c_library", lambda package: None)
    program = compile_model(driver, tflite_detector(then))
    assert program.signatures[0].outputs[0].zero_copy == (path == "C API" and not then)
    check_rows_after_the_count_are_zero(program)


def test_mnn_leaves_nothing_in_them_or_refuses(tmp_path):
    driver = open_driver("mnn")
    check_rows_after_the_count_are_zero(
        compile_model(driver, to_mnn(tflite_detector(), tmp_path, kind="TFLITE"))
    )
    with pytest.raises(UnsupportedModelError, match="undefined"):
        compile_model(driver, to_mnn(tflite_detector("ABS"), tmp_path, kind="TFLITE"))


SSD = "tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite"


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("native", SSD),
        ("native", "tflite/mlperf_vww_96_int8.tflite"),
        ("litert", SSD),
        ("litert", "tflite/selfie_segmentation_float16_customop.tflite"),
        ("onnxruntime", "onnx/ultraface_rfb_320.onnx"),
        ("openvino", "onnx/yunet_n_320.onnx"),
    ],
)
def test_a_real_model_answers_as_if_it_had_never_run(device, name):
    program = compile_model(open_driver(device), corpus(name))
    [signature] = program.signatures
    blank = [np.zeros(port.default_shape, port.dtype) for port in signature.inputs]
    bound = Bound(program.instantiate(0), signature, blank)
    bound.run(*(random_tensor(np.random.default_rng(0), x.dtype, x.shape) for x in blank))
    assert_same(bound.poison(0xFF).run(*blank), run_once(program, *blank))
