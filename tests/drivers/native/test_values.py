"""What unusual values do: floats at the ends of their range, indices out of range, and divisors of zero."""

import math

import numpy as np
import pytest

from tensord_shm.errors import RunFailedError
from tests.support.drivers import Bound, compile_model, open_driver, run_once
from tests.support.engine.case import Case, floats_allowed
from tests.support.engine.unusual import UNUSUAL_FLOATS, with_unusual_floats

_TRUTHS = {
    "EXP": np.exp,
    "LOG": np.log,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "TANH": np.tanh,
    "SIN": np.sin,
    "COS": np.cos,
}


@pytest.fixture(autouse=True)
def _lone_floats():
    with floats_allowed():
        yield


def applied(driver, op, *inputs, dtype=None, **options):
    case = Case(0)
    case.apply(op, [case.given(x) for x in inputs], dtype, **options)
    return run_once(compile_model(driver, case.model), *inputs)[0]


@pytest.mark.parametrize("op", _TRUTHS)
def test_a_function_is_accurate_over_all_floats(driver, op):
    patterns = np.arange(0, 1 << 32, 9973, dtype=np.uint32).view(np.float32)
    x = np.concatenate([patterns, UNUSUAL_FLOATS])
    with np.errstate(all="ignore"):
        truth = _TRUTHS[op](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(applied(driver, op, x), truth, rtol=5e-7, atol=2**-125)


def test_a_power_knows_its_special_cases(driver):
    bases, exponents = (
        np.array(each, np.float32)
        for each in ([[0], [1], [-1], [-2], [3], [math.inf]], [0, 1, 2, 3, -1, -2, 0.5])
    )
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(applied(driver, "POW", bases, exponents), bases**exponents, rtol=1e-6)


def test_a_softmax_takes_huge_scores_and_masked_ones(driver):
    x = np.array([[3e38, 3e38, 0], [-math.inf, 5, 5], [-1e9, -1e9, -math.inf]], np.float32)
    assert applied(driver, "SOFTMAX", x, beta=1.0).tolist() == [[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0.5, 0]]


def test_infinities_and_nans_give_the_same_bytes_on_every_instruction_set(each_driver):
    plain = open_driver("native", options={"instruction_set": "portable"})
    for name, case in with_unusual_floats(range(13)):
        results = (run_once(compile_model(each, case.model), *case.inputs) for each in (each_driver, plain))
        ours, theirs = ([y.tobytes() for y in outputs] for outputs in results)
        assert ours == theirs, f"{name}, seed {case.seed}"


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64"])
def test_a_cast_of_a_float_saturates(driver, dtype):
    x, limits = np.array([1e30, -1e30, math.inf, -math.inf, math.nan, 2.9, -0.9], np.float32), np.iinfo(dtype)
    assert applied(driver, "CAST", x, dtype=dtype).tolist() == [limits.max, limits.min] * 2 + [
        limits.max,
        2,
        0,
    ]


def test_a_nan_is_least_in_a_top_k_and_the_two_zeros_are_equal(driver):
    case = Case(0)
    x = np.array([math.nan, -0.0, -math.inf, 0.0, math.inf, -math.nan, -0.0], np.float32)
    case.apply("TOPK_V2", [case.given(x), case.constant(7)])
    assert run_once(compile_model(driver, case.model), x)[1].tolist() == [4, 1, 3, 6, 2, 0, 5]


@pytest.mark.parametrize("op", ["GATHER", "GATHER_ND"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_index_out_of_range_fails_only_that_run(driver, op, dtype):
    case, x, indices = Case(0), np.arange(5, dtype=np.int32), np.array([[4], [0]], dtype)
    case.apply(op, [case.constant(x), case.given(indices)])
    program = compile_model(driver, case.model)
    bound = Bound(program.instantiate(0), program.signatures[0], [indices])
    for index in (5, -1, np.iinfo(dtype).max, np.iinfo(dtype).min, np.iinfo(dtype).min + 1):
        with pytest.raises(RunFailedError, match="index that lies outside"):
            bound.run(np.array([[0], [index]], dtype))
        assert bound.run(indices)[0].ravel().tolist() == [4, 0]


@pytest.mark.parametrize(("op", "of_least"), [("DIV", 1), ("FLOOR_DIV", 1), ("FLOOR_MOD", 0)])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_no_division_of_integers_traps(driver, op, of_least, dtype):
    least = np.array([np.iinfo(dtype).min], dtype)
    assert applied(driver, op, least, np.array([-1], dtype)) == of_least * least
    with pytest.raises(RunFailedError, match="divides an integer by zero"):
        applied(driver, op, least, np.array([0], dtype))
