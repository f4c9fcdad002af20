"""One program at several input shapes. Its plans share packed constants, which must suit them all."""

import pytest

from tensord_shm.specs import DYNAMIC
from tests.support.drivers import assert_same, compile_model, run_once
from tests.support.engine.case import BYTES, Case, reference

WINDOW = {"padding": "SAME", "stride_h": 1, "stride_w": 1}


def resizable(case, dtype, default_shape):
    index = case.tensor(dtype, (DYNAMIC,) * len(default_shape), case.quantization(dtype))
    case.graph.tensors[index].default_shape = default_shape
    case.graph.inputs += (index,)
    return index


def check_shapes(driver, case, dtype, shapes):
    program = compile_model(driver, case.model)
    for shape in shapes:
        x = case.elements(dtype, shape)
        assert_same(run_once(program, x), reference(case.model, [x]))


@pytest.mark.parametrize("dtype", BYTES)
def test_a_transpose_that_moves_nothing_at_the_default_shape_may_at_another(each_driver, dtype):
    case = Case(0)
    x = case.apply("TRANSPOSE", [resizable(case, dtype, (1, 40)), case.constant([1, 0])], final=False)
    case.apply("LEAKY_RELU", [x], alpha=0.5)
    check_shapes(each_driver, case, dtype, [(7, 40), (1, 40)])


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_the_number_of_groups_follows_the_input(each_driver, dtype):
    case = Case(1)
    x = resizable(case, dtype, (1, 5, 5, 16))
    weights, bias, output = case.layer(x, (64, 3, 3, 2), biased=True)
    case.apply("CONV_2D", [x, weights, bias], dtype, output, **WINDOW)
    check_shapes(each_driver, case, dtype, [(1, 5, 5, channels) for channels in (4, 2, 16)])


def test_the_depth_multiplier_follows_the_input(each_driver):
    case = Case(1)
    x = resizable(case, "int8", (1, 5, 5, 1))
    weights, bias, output = case.layer(x, (1, 3, 3, 6), 3, biased=True)
    case.apply("DEPTHWISE_CONV_2D", [x, weights, bias], "int8", output, **WINDOW)
    check_shapes(each_driver, case, "int8", [(1, 5, 5, channels) for channels in (6, 1, 2)])
