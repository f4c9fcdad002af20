"""An ONNX file is untrusted: it gets a plan or a typed error. The system tests run such plans under ASan."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from tensord_drivers.passes import rewriting
from tensord_shm.errors import InvalidModelError, UnsupportedModelError
from tests.support.drivers import assert_same, compile_model, run_once, source_of
from tests.support.engine.mutations import plan_or_refusal
from tests.support.engine.onnx_case import OnnxCase, onnx
from tests.support.engine.onnx_makers import make_onnx_case, mutated_onnx_bytes, mutated_onnx_graph
from tests.support.subjects import onnx_dense, tflite_dense


def network(then="Relu", channels=4, **attributes):
    """A convolution, whose node is Conv_t10, and two operators after it."""
    case = OnnxCase(0)
    unit = case.constant(1, "float32"), case.constant(0, "int8")
    x = case.apply("DequantizeLinear", case.port("int8", (1, channels, 8, 8)), *unit)
    weights = case.apply("DequantizeLinear", case.constant(np.ones((6, 4, 3, 3), np.int8)), *unit)
    case._count = 9
    y = case.apply("QuantizeLinear", case.apply("Conv", x, weights, **attributes), *unit)
    case.finish(case.apply("Abs", case.apply(then, case.apply("DequantizeLinear", y, *unit))))
    return case


def refused(driver, model):
    return [name for name, supported in driver.operations(source_of(model)) if not supported]


@pytest.mark.parametrize(
    ("change", "error", "reason"),
    [
        ({"channels": 5}, InvalidModelError, "do not fit an input"),
        ({"strides": [1, 0]}, InvalidModelError, "its stride is"),
        ({"strides": [1]}, InvalidModelError, "its strides is"),
        ({"pads": [0, 0, -1, 0]}, InvalidModelError, "its pads are"),
        ({"group": "two"}, InvalidModelError, "its group is no int"),
        ({"dilations": [4, 4]}, InvalidModelError, "does not fit"),
        ({"auto_pad": "\x1b[2J"}, UnsupportedModelError, r"its auto_pad is '\\x1b"),
        ({"strides": [5000, 1]}, UnsupportedModelError, "the limit is 4096"),
    ],
)
def test_a_refusal_has_the_nodes_name_and_the_reason(driver, change, error, reason):
    model = network(**change).model
    with pytest.raises(error, match=rf"Conv 'Conv_t10' \(.*{reason}"):
        compile_model(driver, model)
    assert refused(driver, model) == ["Conv"]


@pytest.mark.parametrize("op", ["Hardmax", "Unheard"])
def test_an_operator_that_is_missing_is_named_and_those_after_it_are_not(driver, op):
    model = network(then=op).model
    with pytest.raises(UnsupportedModelError, match=f"does not run {op} '{op}_t13'. Use"):
        compile_model(driver, model)
    assert refused(driver, model) == [op]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda graph: graph.node.reverse(), "before anything has written it"),
        (lambda graph: graph.node.append(graph.node[0]), "already has a value"),
        (lambda graph: graph.initializer[2].dims.append(2), "does not fit its shape"),
        (lambda graph: graph.output.add(name="absent"), "its output 'absent'"),
    ],
)
def test_damage_to_the_graph_is_named(driver, damage, reason):
    case = network()
    damage(case.graph)
    with pytest.raises(InvalidModelError, match=reason):
        compile_model(driver, case.model)


def weights_only():
    case = OnnxCase(0)
    weights = case.apply("DequantizeLinear", *case.weights((6, 4, 3, 3))[0], axis=0)
    x = case.apply("QuantizeLinear", case.port("float32", (1, 4, 8, 8)), *(own := case.parameters()))
    case.output(case.apply("Conv", case.apply("Sigmoid", case.apply("DequantizeLinear", x, *own)), weights))
    return case.model


@pytest.mark.parametrize("make", [onnx_dense, tflite_dense, weights_only])
def test_a_model_whose_main_work_is_float_is_told_how_to_quantize(driver, make):
    with pytest.raises(UnsupportedModelError, match=r"it is float.*tensord quantize"):
        compile_model(driver, make())
    assert len(refused(driver, make())) == len(driver.operations(source_of(make()))) > 0


@pytest.mark.parametrize("shared", ["scales", "weights"])
def test_a_small_file_cannot_ask_for_endless_constants(driver, monkeypatch, shared):
    monkeypatch.setattr("tensord_drivers.formats.onnx.reader._SPARE_CONSTANT_BYTES", 0)
    monkeypatch.setattr(rewriting, "SPARE_CONSTANT_BYTES", 1 << 20)
    case, count = network(), 50_000
    scales = case.constant(np.ones(count if shared == "scales" else (), np.float32))
    weights = case.constant(np.ones(count, np.int8))
    parts = [case.apply("DequantizeLinear", weights, scales, axis=0) for _ in range(200)]
    case.output(case.apply("Concat", *parts, axis=0))
    source = source_of(case.model)
    tracemalloc.start()
    try:
        with pytest.raises((InvalidModelError, UnsupportedModelError), match=r"constants would|it is float"):
            compile_model(driver, source)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_weights_can_lie_in_another_file(driver):
    case = network()
    expected = run_once(compile_model(driver, case.model), *case.inputs)
    weights = case.graph.initializer[2]
    companions = {"weights.bin": weights.raw_data}
    onnx.external_data_helper.set_external_data(weights, "weights.bin")
    weights.ClearField("raw_data")
    assert driver.companions(source_of(case.model)) == ["weights.bin"]
    assert_same(run_once(compile_model(driver, case.model, companions=companions), *case.inputs), expected)


def test_onnx_runtime_is_not_needed():
    script = """if True:
        import sys
        sys.modules["onnxruntime"] = None
        from tensord_drivers.runtimes.native.planner import Planner
        Planner(memoryview(sys.stdin.buffer.read()), "portable", 1).check()
    """
    subprocess.run([sys.executable, "-c", script], input=make_onnx_case("conv", 0).model, check=True)


@pytest.mark.parametrize("mutated", [mutated_onnx_graph, mutated_onnx_bytes])
def test_mutated_files_get_a_plan_or_a_typed_error(mutated):
    plans = [plan_or_refusal(mutated(seed), "neon") is not None for seed in range(200)]
    assert 0.05 < np.mean(plans) < 0.8
