"""A model file is untrusted: it gets a plan or a typed error. The system tests run such plans under ASan."""

import tracemalloc

import msgspec
import numpy as np
import pytest

from tensord_drivers.runtimes.native import planner
from tensord_drivers.runtimes.native.steps import builder
from tensord_native import engine
from tensord_shm.errors import InvalidModelError, UnsupportedModelError
from tensord_shm.specs import QuantParams
from tests.support.drivers import compile_model, source_of
from tests.support.engine.case import Case
from tests.support.engine.makers import MAKERS, make_case
from tests.support.engine.mutations import mutated_bytes, mutated_graph, plan_or_refusal
from tests.support.subjects import tflite_operation

UNIT = QuantParams((1.0,), (0,))
X, WEIGHTS, BIAS, Y = range(4)


@pytest.fixture
def case():
    """One sound convolution."""
    case = Case(0)
    case.graph.inputs = (case.tensor("int8", (1, 8, 8, 4), UNIT),)
    case.constant(np.ones((6, 3, 3, 4), np.int8), UNIT)
    case.constant(np.zeros(6, np.int32))
    case.graph.outputs = (case.tensor("int8", (1, 8, 8, 6), UNIT),)
    window = {"padding": "SAME", "stride_h": 1, "stride_w": 1}
    case.graph.operations.append(tflite_operation("CONV_2D", (X, WEIGHTS, BIAS), [Y], **window))
    return case


def assert_refused(driver, case, error, reason):
    with pytest.raises(error, match=reason):
        compile_model(driver, case.model)
    assert not all(supported for _, supported in driver.operations(source_of(case.model)))


@pytest.mark.parametrize(
    ("index", "change", "error", "reason"),
    [
        (X, {"shape": (1, 8, 8, 5)}, InvalidModelError, "channels, 5, is not a multiple of 4"),
        (X, {"shape": (8, 8, 4)}, InvalidModelError, "must have 4 dimensions"),
        (X, {"shape": (1, 0, 8, 4)}, UnsupportedModelError, "empty"),
        (X, {"shape": (1, 2**16, 2**16, 4)}, UnsupportedModelError, "17,179,869,184 bytes"),
        (X, {"quantization": None}, UnsupportedModelError, "not quantized"),
        (X, {"quantization": QuantParams((1.0,), (128,))}, InvalidModelError, "zero point 128"),
        (X, {"dtype": "float32"}, UnsupportedModelError, "it is float"),
        (WEIGHTS, {"shape": (6, 0, 3, 4)}, InvalidModelError, r"kernel is \(0, 3\)"),
        (WEIGHTS, {"data": None}, InvalidModelError, "before anything has written it"),
        (WEIGHTS, {"quantization": QuantParams([1] * 4, [0] * 4, axis=3)}, UnsupportedModelError, "axis 3"),
        (BIAS, {"shape": (5,), "data": bytes(20)}, InvalidModelError, "5 biases for 6 channels"),
        (Y, {"quantization": QuantParams((1e-30,), (0,))}, UnsupportedModelError, "factor outside"),
        (Y, {"data": bytes(384)}, InvalidModelError, "already has a value"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(driver, case, index, change, error, reason):
    case.graph.tensors[index] = msgspec.structs.replace(case.graph.tensors[index], **change)
    assert_refused(driver, case, error, reason)


@pytest.mark.parametrize(
    ("change", "error", "reason"),
    [
        ({"stride_w": 0}, InvalidModelError, "operation 0, CONV_2D .its stride is .1, 0"),
        ({"dilation_h_factor": 2**31 - 1}, UnsupportedModelError, "its dilation is 2147483647"),
        ({"dilation_h_factor": 4, "padding": "VALID"}, InvalidModelError, "does not fit"),
        ({"fused_activation_function": "TANH"}, UnsupportedModelError, "TANH"),
    ],
)
def test_an_attribute_that_does_not_fit_is_named(driver, case, change, error, reason):
    case.graph.operations[0].operator.options.update(change)
    assert_refused(driver, case, error, reason)


def test_an_operation_cannot_read_what_is_not_yet_written(driver, case):
    case.graph.operations[0].inputs = (Y, WEIGHTS, BIAS)
    assert_refused(driver, case, InvalidModelError, "before anything has written it")


def test_every_missing_operator_is_named_and_the_rest_count_as_supported(driver, case):
    last = case.apply("SIN", [Y], final=False)
    last = case.apply("RELU", [last], final=False)
    case.apply("CUSTOM:Odd\x1b[2J", [last], final=False)
    with pytest.raises(UnsupportedModelError) as caught:
        compile_model(driver, case.model)
    assert r"does not run SIN, 'CUSTOM:Odd\x1b[2J'." in str(caught.value)
    assert [supported for _, supported in driver.operations(source_of(case.model))] == [
        True,
        False,
        True,
        False,
    ]


def test_a_small_file_cannot_ask_for_endless_steps(driver, case, monkeypatch):
    monkeypatch.setattr(builder, "SPARE_STEPS", 100)
    groups = case.constant(np.ones((64, 1, 1, 2), np.int8), UNIT)
    case.apply(
        "CONV_2D", [case.input("int8", (1, 2, 2, 128)), groups], **case.graph.operations[0].operator.options
    )
    assert_refused(driver, case, UnsupportedModelError, r"more than 1\d\d steps")


def reuse_weights(case):
    x = case.input("uint8", (1, 256))
    weights, _, output = case.layer(x, (256, 256))
    for _ in range(150):
        case.apply("FULLY_CONNECTED", [x, weights], "uint8", output)


def reuse_sizes(case):
    operands = [case.constant(np.zeros((16, 16), np.int64)), case.constant([1, 0])]
    parts = [case.apply("TRANSPOSE", operands, final=False) for _ in range(400)]
    case.apply("CONCATENATION", parts)


@pytest.mark.parametrize("extend", [reuse_weights, reuse_sizes])
def test_a_small_file_cannot_ask_for_endless_constants(driver, case, monkeypatch, extend):
    monkeypatch.setattr(planner, "SPARE_CONSTANT_BYTES", 0)
    extend(case)
    source = source_of(case.model)
    tracemalloc.start()
    try:
        with pytest.raises(UnsupportedModelError, match="would take more than"):
            compile_model(driver, source)
        assert tracemalloc.get_traced_memory()[1] < 6 << 20
    finally:
        tracemalloc.stop()


def test_an_empty_constant_is_unsupported_and_not_damage(driver, case):
    case.apply("MEAN", [Y, case.tensor("int32", (0,))])
    assert_refused(driver, case, UnsupportedModelError, "empty")


def test_mutated_graphs_get_a_plan_or_a_typed_error():
    sets = list(engine.all_instruction_sets())
    plans = [plan_or_refusal(mutated_graph(seed), sets[seed % len(sets)]) is not None for seed in range(2000)]
    assert 0.2 < np.mean(plans) < 0.8


def test_mutated_files_get_a_plan_or_a_typed_error():
    models = [make_case(name, 0).model for name in MAKERS]
    plans = [
        plan_or_refusal(mutated_bytes(models[seed % len(models)], seed), "neon") is not None
        for seed in range(2000)
    ]
    assert 0.05 < np.mean(plans) < 0.8
