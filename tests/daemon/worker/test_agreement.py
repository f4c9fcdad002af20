"""The trial compares a runtime that reads others' formats with their own runtimes."""

import numpy as np
import pytest

from tensord_daemon.worker.trials import commands
from tensord_daemon.worker.trials.agreement import check_agreement
from tensord_daemon.worker_protocol import DeviceRecipe, Recipe
from tensord_drivers import DeviceSettings, UnsupportedModelError
from tests.support.drivers import compile_model, open_driver, source_of
from tests.support.needs import corpus
from tests.support.subjects import onnx_dense, onnx_model, tflite_dense

RECIPE = Recipe(device=DeviceRecipe("openvino", "openvino", DeviceSettings()), parts=())


def check(file, really_runs):
    driver = open_driver("openvino")
    check_agreement(driver, compile_model(driver, really_runs), source_of(file), RECIPE)


@pytest.mark.parametrize(
    ("reference", "file", "really_runs"),
    [
        ("onnxruntime", onnx_dense, lambda: onnx_dense(last="Abs")),
        ("litert", tflite_dense, lambda: tflite_dense(then="NEG")),
    ],
)
def test_other_answers_are_a_refusal_that_names_the_right_device(reference, file, really_runs):
    open_driver(reference)
    check(file(), file())
    with pytest.raises(UnsupportedModelError, match=f"output 'y' is off by .*; use {reference}"):
        check(file(), really_runs())


def test_large_values_are_tried_as_pixels_and_never_as_settings():
    def model(*, most_x=1e9, most_pace=1e9):
        text = """(float[1, 64] x, float[1] pace) => (float[1, 64] y) {
            a = Min(x, most_x)
            b = Min(pace, most_pace)
            y = Mul(a, b)
        }"""
        limits = {"most_x": np.float32([most_x]), "most_pace": np.float32([most_pace])}
        return onnx_model(text, **limits).SerializeToString()

    open_driver("onnxruntime")
    check(model(), model(most_pace=2))
    with pytest.raises(UnsupportedModelError, match="is off by"):
        check(model(), model(most_x=2))


def test_a_model_that_would_be_refused_is_not_reported_as_supported(monkeypatch):
    open_driver("onnxruntime")
    driver = open_driver("openvino")
    miscompiled = compile_model(driver, onnx_dense(last="Abs"))
    monkeypatch.setattr(driver, "operations", lambda source: [("Gemm", True)])
    monkeypatch.setattr(driver, "compile", lambda *arguments: miscompiled)
    with pytest.raises(UnsupportedModelError, match="is off by"):
        commands._check_operations(driver, source_of(onnx_dense()), RECIPE)


@pytest.mark.parametrize("name", ["mlperf_resnet8_cifar10_int8", "mobilenet_v1_0.25_128_uint8"])
def test_the_rounding_of_a_quantized_network_is_no_refusal(name):
    model = corpus(f"tflite/{name}.tflite")
    check(model, model)
