"""Which steps a model becomes, and the arithmetic that only some of them have."""

import math
from collections import Counter

import numpy as np
import pytest

from tensord_drivers.runtimes.native import standing
from tensord_drivers.runtimes.native.steps.convolution import tiling
from tensord_drivers.runtimes.native.steps.records import ConvolutionStep, WeightedStep
from tensord_drivers.runtimes.native.steps.values import Value, aligned_bytes
from tensord_native import engine
from tensord_shm.specs import QuantParams
from tests.support.drivers import assert_same, compile_model, run_once
from tests.support.engine.case import Case, reference, shrink_thresholds
from tests.support.engine.makers import make_case
from tests.support.engine.models import model_bytes
from tests.support.engine.rounding import even_layer


def plan_of(driver, model):
    return compile_model(driver, model).planner.attempt(0).plan


@pytest.mark.parametrize("instruction_set", engine.instruction_sets())
def test_a_layer_can_round_to_even_in_single_precision(instruction_set, monkeypatch):
    for seed in range(90):
        shrink_thresholds(monkeypatch, seed)
        plan, x, expected = even_layer(seed, instruction_set)
        source = Value.constant(x).buffer.data
        target, working = aligned_bytes(expected.nbytes), aligned_bytes(plan.working_bytes)
        plan.runnable.job([source.ctypes.data, target.ctypes.data], working.ctypes.data, None).run()
        np.testing.assert_array_equal(target.view(expected.dtype), expected.ravel(), f"seed {seed}")


def test_tables_sums_splits_and_concatenations_around_convolutions_take_no_step(driver):
    kinds, fused = Counter(), Counter()
    for seed in range(20):
        case = make_case("split_block", seed)
        for step in plan_of(driver, case.model).steps:
            kinds[step.kind] += 1
            if isinstance(step, WeightedStep):
                fused.update(sums=step.epilogue.adds, gathers=len(step.image.sources) > 1)
    assert kinds["lookup"] == kinds["linear"] == 0
    assert fused["sums"] > 20
    assert fused["gathers"] > 5


def test_an_image_is_multiplied_before_it_is_enlarged(driver):
    cases = (make_case("enlarging_block", seed) for seed in range(20))
    plans = [plan_of(driver, case.model) for case in cases]
    started = [plan for plan in plans if any(getattr(step, "has_partial_sums", False) for step in plan.steps)]
    assert any(step.kind == "lookup" for plan in started for step in plan.steps)
    assert not any(step.kind == "resize" for plan in started for step in plan.steps)


def test_convolutions_of_single_channels_are_merged_unless_they_are_out_of_order(driver):
    outcomes = set()
    for seed in range(12):
        case = make_case("split_channels", seed)
        *_, join = (each for each in case.graph.operations if len(each.inputs) > 1)
        steps = plan_of(driver, case.model).steps
        convolutions = [step for step in steps if isinstance(step, WeightedStep)]
        outcomes.add((join.inputs == tuple(sorted(join.inputs)), len(convolutions) == 1))
    assert outcomes == {(True, True), (False, False)}


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "weight", "weight_zero", "channels"),
    [("int8", -128, 0, 112), ("int8", -128, 0, 128), ("uint8", 227, 0, 16), ("uint8", 0, 255, 16)],
)
def test_tiles_are_used_only_where_no_input_can_overflow_them(
    each_driver, monkeypatch, stride, dtype, weight, weight_zero, channels
):
    """Each pair of cases lies on either side of a limit for a stride of 1: that of the sums, and of the weights."""
    monkeypatch.setattr(tiling, "MAX_COST", math.inf)
    case, signed = Case(0), dtype == "int8"
    unit = QuantParams((1.0,), (0,), signed=signed)
    source = case.input(dtype, (3, 12, 12, channels), unit)
    weights = np.full((8, 3, 3, channels), weight, dtype)
    operands = [
        source,
        case.constant(weights, QuantParams((1.0,), (weight_zero,), signed=signed)),
        case.constant(np.zeros(8, np.int32), QuantParams((1.0,), (0,), 32)),
    ]
    output = QuantParams((weights[0].size * 600.0,), (0 if signed else 128,), signed=signed)
    case.apply("CONV_2D", operands, dtype, output, padding="SAME", stride_h=stride, stride_w=stride)
    x = case.rng.choice(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype), (3, 12, 12, 1))
    x[0], x[1] = np.iinfo(dtype).min, np.iinfo(dtype).max
    inputs = [x.repeat(channels, 3)]
    program = compile_model(each_driver, case.model)
    assert_same(run_once(program, *inputs), reference(case.model, inputs))

    [step] = [step for step in program.planner.attempt(0).plan.steps if isinstance(step, WeightedStep)]
    exact = stride == 2 or (channels < 128 and weight_zero == 0)
    assert isinstance(step, ConvolutionStep) != bool(exact and step.instruction_set.winograd.cost)


def test_a_model_may_be_slower_unless_its_time_goes_into_convolutions_that_were_timed(
    each_driver, monkeypatch
):
    monkeypatch.setattr(standing, "processor_features", frozenset)
    timed = engine.all_instruction_sets()[each_driver.instruction_set].timed
    assert compile_model(each_driver, model_bytes("mobilenet_v1_0.5_160_uint8")).may_be_slower != timed
    assert not compile_model(each_driver, model_bytes("hello_world_sine_int8")).may_be_slower
    case = Case(0)
    case.apply("RELU", [case.input("int8", (2000, 2000))])
    assert compile_model(each_driver, case.model).may_be_slower
