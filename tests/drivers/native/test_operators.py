"""Each operator against LiteRT's reference kernels, bit for bit, on every instruction set of this CPU."""

import numpy as np
import pytest

from tensord_drivers.formats.tflite.reader import read_model
from tensord_drivers.model.operators import Clamp, Identity, Unary
from tensord_drivers.runtimes.native.compiler import prepare
from tensord_drivers.runtimes.native.operators import EMITTERS, emitter_key
from tensord_native import engine
from tensord_shm.specs import QuantParams
from tests.support.drivers import assert_same, compile_model, open_driver, random_tensor, run_once
from tests.support.engine.case import Case, reference, shrink_thresholds
from tests.support.engine.head_makers import HEAD_MAKERS
from tests.support.engine.makers import MAKERS, make_case


def seeds(name):
    return range(100 if "convolution" in name else 30)


@pytest.mark.parametrize("name", MAKERS)
def test_it_equals_the_reference(name, monkeypatch):
    drivers = [open_driver("native", options={"instruction_set": each}) for each in engine.instruction_sets()]
    for seed in seeds(name):
        shrink_thresholds(monkeypatch, seed)
        case = make_case(name, seed)
        model, expected = case.model, case.expected()
        for driver in drivers:
            outputs = run_once(compile_model(driver, model, threads=1 + seed % 3), *case.inputs)
            assert [y.shape for y in outputs] == [y.shape for y in expected], f"seed {seed}"
            for actual, wanted in zip(outputs, expected, strict=True):
                np.testing.assert_array_equal(actual, wanted, f"seed {seed}, {driver.version}", strict=True)


def test_the_cases_cover_every_operator():
    missing = {(elements, name) for elements, table in EMITTERS.items() for name in table}
    cases = (make_case(name, seed) for name in MAKERS for seed in range(20 if name in HEAD_MAKERS else 8))
    for case in cases:
        graph = prepare(read_model(memoryview(case.model)).subgraphs[0])
        for each in graph.operations:
            missing.discard(emitter_key(each.operator, [graph.tensors[index] for index in each.inputs]))
    assert missing <= {("any", Identity), ("float", (Unary, "ERF")), ("integer", Clamp)}  # TFLite has none.


def convolution_of(x, weights, *, bias, scale, op="CONV_2D", weight_zero=0):
    case = Case(0)
    signed = x.dtype == np.int8
    source = case.input(x.dtype.name, x.shape, QuantParams((1.0,), (0,), signed=signed))
    w = case.constant(weights, QuantParams((1.0,), (weight_zero,), signed=signed))
    b = case.constant(np.asarray(bias, np.int32), QuantParams((1.0,), (0,), 32))
    output = QuantParams((scale,), (0 if signed else 128,), signed=signed)
    case.apply(op, [source, w, b], x.dtype.name, output, padding="VALID", stride_h=1, stride_w=1)
    return case.model


@pytest.mark.parametrize("op", ["CONV_2D", "DEPTHWISE_CONV_2D"])
@pytest.mark.parametrize(
    ("dtype", "operand", "weight", "weight_zero"),
    [
        ("int8", -128, -128, 0),
        ("int8", 127, -128, 0),
        ("int8", 127, 127, 0),
        ("uint8", 255, 255, 0),
        ("uint8", 255, 0, 255),
    ],
)
def test_the_largest_products_do_not_saturate(each_driver, op, dtype, operand, weight, weight_zero):
    x = np.full((1, 9, 9, 32), operand, dtype)
    weights = np.full((32 if op == "CONV_2D" else 1, 3, 3, 32), weight, dtype)
    total = operand * (weight - weight_zero) * weights.size // 32
    # The bias takes the exact sum away again, so an error of one would show.
    model = convolution_of(x, weights, bias=np.arange(32) - total, scale=1.0, op=op, weight_zero=weight_zero)
    [y] = run_once(compile_model(each_driver, model), x)
    assert (y == np.arange(32) + (128 if dtype == "uint8" else 0)).all()


@pytest.mark.parametrize("scale", [0.25, 1.0, 2.0, 4.0, 8.0, 3.0, 2.0**24, 2.0**31])
def test_ties_and_huge_sums_round_as_in_the_reference(each_driver, scale):
    x = np.arange(-128, 128, dtype=np.int8).reshape(1, 16, 16, 1)
    huge = int(2**30 * min(scale, 2)) - 200  # Beyond this the reference overflows.
    bias = [0, 1, -1, 2**23, -(2**23), huge, -huge]
    model = convolution_of(x, np.ones((len(bias), 1, 1, 1), np.int8), bias=bias, scale=scale)
    assert_same(run_once(compile_model(each_driver, model), x), reference(model, [x]))


@pytest.mark.parametrize("seed", range(12))
def test_a_sum_is_exact_for_every_pair_of_bytes(each_driver, seed):
    case = Case(seed)
    dtype = case.pick("int8", "uint8")
    operands = [case.input(dtype, (256, 256)) for _ in range(2)]
    case.apply(case.pick("ADD", "SUB"), operands, dtype, case.quantization(dtype, 0.1))
    inputs = list(np.indices((256, 256)).astype(dtype))
    assert_same(run_once(compile_model(each_driver, case.model), *inputs), reference(case.model, inputs))


@pytest.mark.parametrize(
    ("op", "dtype", "scales", "attributes"),
    [
        ("RELU", "int16", (0.00079, 0.00018), {}),
        ("LEAKY_RELU", "int16", (0.00062, 0.00042), {"alpha": 0.7}),
        ("MUL", "int16", (0.00031, 0.00017, 0.0007), {}),
        ("MUL", "int8", (0.045, 0.06, 0.032), {}),
        ("PRELU", "int8", (0.015, 0.035, 0.044), {}),
        ("SOFTMAX", "int16", (1.8e-05, 1 / 32768), {"beta": 0.9}),
    ],
)
def test_a_factor_is_worked_out_in_double_precision(each_driver, op, dtype, scales, attributes):
    """Single precision would change a few of these results, too few for the random cases to meet."""
    case = Case(0)
    *sources, target = (QuantParams((scale,), (0,), np.iinfo(dtype).bits) for scale in scales)
    operands = [case.input(dtype, (1 << 15, 2), quantization) for quantization in sources]
    case.apply(op, operands, dtype, target, **attributes)
    inputs = [random_tensor(case.rng, dtype, (1 << 15, 2)) for _ in operands]
    assert_same(run_once(compile_model(each_driver, case.model), *inputs), reference(case.model, inputs))


def test_quantizing_saturates_whatever_the_float(driver):
    case = Case(0)
    case.apply("QUANTIZE", [case.input("float32", (7,))], "int8", QuantParams((0.5,), (3,)))
    x = np.array([np.inf, -np.inf, 1e30, -1e30, np.nan, 0.25, -0.25], np.float32)
    assert run_once(compile_model(driver, case.model), x)[0].tolist() == [127, -128, 127, -128, -128, 4, 2]


def test_a_softmax_over_more_classes_than_the_reference_can_sum_is_flat(driver):
    case = Case(0)
    case.apply(
        "SOFTMAX", [case.input("int8", (1, 20_000))], "int8", QuantParams((1 / 256,), (-128,)), beta=1.0
    )
    assert (run_once(compile_model(driver, case.model), np.zeros((1, 20_000), np.int8))[0] == -128).all()


def test_a_detection_can_name_several_classes_and_leaves_zeros_behind_the_last(driver):
    case = make_case("detection", 0)
    [operation] = [each for each in case.graph.operations if each.operator.name.startswith("CUSTOM")]
    case = Case(0)
    anchors = case.constant(np.array([[0.2, 0.2, 0.2, 0.2], [0.7, 0.7, 0.2, 0.2]], np.float32))
    operands = [case.input("float32", (1, 2, 4)), case.input("float32", (1, 2, 4)), anchors]
    settings = {
        "num_classes": 3,
        "max_detections": 3,
        "max_classes_per_detection": 2,
        "use_regular_nms": False,
    }
    case.apply(
        operation.operator.name,
        operands,
        "float32",
        count=4,
        **operation.operator.options | settings | {"nms_score_threshold": 0.1},
    )
    inputs = [np.zeros((1, 2, 4), np.float32), np.array([[[9, 1, 3, 2], [9, 5, 4, 6]]], np.float32)]
    outputs = run_once(compile_model(driver, case.model), *inputs)
    assert [y.tolist() for y in outputs[1:]] == [[[2, 0, 1, 2, 0, 0]], [[6, 5, 3, 2, 0, 0]], [2]]
    assert_same([y[:, :4] for y in outputs[:3]], [y[:, :4] for y in reference(case.model, inputs)[:3]])
