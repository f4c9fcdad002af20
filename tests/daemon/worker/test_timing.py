"""The input shapes at which `auto` compares devices."""

import numpy as np
import pytest

from tensord_daemon.worker.trials import commands, samples
from tensord_daemon.worker_protocol import DeviceRecipe, Recipe, TimeModel
from tensord_drivers import CompileOptions, DeviceSettings
from tensord_drivers.runtimes.native import standing
from tensord_shm.model_files import ModelFiles
from tests.support.drivers import compile_model, open_driver
from tests.support.engine.case import Case
from tests.support.subjects import onnx_model


@pytest.fixture
def timed_shapes(monkeypatch):
    open_driver("onnxruntime")
    monkeypatch.setattr(commands, "_TIMING_SECONDS", 0)

    def time(model, stated=(), rivals=()):
        files = ModelFiles.from_bytes(model.SerializeToString())
        device = DeviceRecipe("onnxruntime", "onnxruntime", DeviceSettings())
        recipe = Recipe(device=device, parts=files.parts, options=CompileOptions(shapes=dict(stated)))
        timing, _ = commands.run_trial(TimeModel(recipe=recipe, shapes=rivals), [files.file])
        return timing.shapes

    return time


@pytest.mark.parametrize(
    ("window", "stated", "rivals", "expected"),
    [
        (3, {}, (), (1, 2, 256)),
        (512, {}, (), (1, 2, 1024)),
        (3, {"x": (4, 2, 9)}, (), (4, 2, 9)),
        (3, {}, ((1, 2, 64),), (1, 2, 64)),
    ],
)
def test_a_dynamic_model_is_timed_at_shapes_like_real_ones(window, stated, rivals, expected, timed_shapes):
    text = "(float[N, 2, T] x) => (float[N, 1, U] y) { y = Conv(x, w) }"
    model = onnx_model(text, w=np.ones((1, 2, window), np.float32))
    assert timed_shapes(model, stated, rivals) == (expected,)


def test_a_model_is_not_timed_at_a_size_that_would_take_much_memory(timed_shapes):
    text = "(float[1, 1, H, W] x) => (float[1, 1, H, W] y) { wide = Conv(x, w)\n y = Conv(wide, v) }"
    model = onnx_model(text, w=np.ones((300, 1, 1, 1), np.float32), v=np.ones((1, 300, 1, 1), np.float32))
    assert timed_shapes(model) == ((1, 1, 64, 64),)


def test_a_model_is_not_timed_at_a_size_that_would_take_long(timed_shapes, monkeypatch):
    monkeypatch.setattr(samples, "_MOST_FLOPS", 2 * 64 * 64 - 1)
    text = "(float[1, 1, H, W] x) => (float[1, 1, H, W] y) { y = Conv(x, w) }"
    assert timed_shapes(onnx_model(text, w=np.ones((1, 1, 1, 1), np.float32))) == ((1, 1, 16, 16),)


def test_a_model_is_not_too_small_to_time_for_starting_from_one_pixel():
    case = Case(0)
    case.apply("RELU", [case.input("int8", (1, 1, 1, 2 * standing.MIN_MACS // 256**2 + 1))])
    for tensor in case.graph.tensors:
        tensor.shape = (1, -1, -1, tensor.shape[-1])
    driver = open_driver("native")
    program = compile_model(driver, case.model)
    [port] = program.signatures[0].inputs
    assert program.may_be_slower
    assert not compile_model(driver, case.model, shapes={port.name: port.default_shape}).may_be_slower
