"""Each ONNX operator against ONNX Runtime, on every instruction set of this CPU."""

import numpy as np
import pytest

from tensord_native import engine
from tests.support.drivers import assert_same, compile_model, open_driver, run_once
from tests.support.engine.case import shrink_thresholds
from tests.support.engine.onnx_case import OnnxCase, oracle
from tests.support.engine.onnx_makers import ONNX_MAKERS, make_onnx_case


@pytest.mark.parametrize("name", ONNX_MAKERS)
@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 40), marks=pytest.mark.system)], ids=repr)
def test_it_is_within_a_step_of_onnx_runtime_and_the_same_everywhere(name, seeds, monkeypatch):
    if name == "AveragePool" and open_driver("onnxruntime").version.startswith("1.23."):
        pytest.skip("with count_include_pad, ONNX Runtime 1.23 averages some padded windows wrongly")
    drivers = [open_driver("native", options={"instruction_set": each}) for each in engine.instruction_sets()]
    differing = []
    for seed in seeds:
        shrink_thresholds(monkeypatch, seed)
        case = make_onnx_case(name, seed)
        first, *others = (
            run_once(compile_model(driver, case.model, threads=1 + (seed + i) % 3), *case.inputs)
            for i, driver in enumerate(drivers)
        )
        for outputs in others:
            assert_same(outputs, first)
        for actual, wanted in zip(first, oracle(case.model, case.inputs), strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), f"seed {seed}"
            step = 1 if actual.itemsize == 1 else 0
            np.testing.assert_allclose(
                actual.astype(float), wanted, rtol=0, atol=step, err_msg=f"seed {seed}"
            )
            differing.append(np.mean(actual != wanted))
    assert np.mean(differing) < 0.05, "a rounding that leans one way"


@pytest.mark.parametrize("op", ["Identity", "Conv", "Add", "Mul", "AveragePool", "GlobalAveragePool"])
def test_ties_go_to_the_even_number(each_driver, op):
    case = OnnxCase(0)
    unit = case.constant(1, "float32"), case.constant(0, "int8")
    shape = (1, 256, 1, 1)
    x, other = (case.apply("DequantizeLinear", case.port("int8", shape), *unit) for _ in range(2))
    ones = case.apply("DequantizeLinear", case.constant(np.eye(256, dtype=np.int8)[..., None, None]), *unit)
    operands = {"Conv": [x, ones], "Add": [x, other], "Mul": [x, other]}.get(op, [x])
    y = case.apply(op, *operands, **{"kernel_shape": [1, 1]} if op == "AveragePool" else {})
    case.output(case.apply("QuantizeLinear", y, case.constant(2, "float32"), unit[1]))
    values = np.arange(-128, 128, dtype=np.int8).reshape(shape)
    outputs = run_once(compile_model(each_driver, case.model), values, np.full(shape, op == "Mul", np.int8))
    assert_same(outputs, [np.rint(values / 2).astype(np.int8)])


@pytest.mark.parametrize("block", [1, 2, 3])
def test_space_to_depth_orders_its_channels_as_onnx_runtime_does(block):
    case, shape = OnnxCase(0), (2, 3, 6, 12)
    unit = case.constant(0.5, "float32"), case.constant(3, "int8")
    x = case.apply("DequantizeLinear", case.port("int8", shape), *unit)
    case.output(case.apply("QuantizeLinear", case.apply("SpaceToDepth", x, blocksize=block), *unit))
    values = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    assert_same(
        run_once(compile_model(open_driver("native"), case.model), values), oracle(case.model, [values])
    )
