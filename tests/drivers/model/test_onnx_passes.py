"""The passes for float operators in NCHW between Dequantize and Quantize. The engine's tests check their results."""

import numpy as np
import pytest

from tensord_drivers.model import operators as ops
from tensord_drivers.model.shapes import infer
from tensord_drivers.passes.folding import merge_transposes
from tensord_drivers.passes.layout import TO_NCHW, TO_NHWC, delay_transposes
from tensord_drivers.passes.quantization import delay_dequantizing, dequantize_constants, fold_quantize_pairs
from tensord_shm.specs import QuantParams
from tests.support.descriptions import Described, applied, kinds

UNIT, HALVES = QuantParams((1.0,), (0,)), QuantParams((0.5,), (3,))


class InPairs(Described):
    def reals(self, x, rounding="nearest_even"):
        return self.apply(ops.Dequantize(rounding=rounding), x, dtype="float32", quantization=None)

    def real_input(self, shape, **rounding):
        return self.reals(self.input(shape, "int8", HALVES), **rounding)

    def quantized(self, x, quantization=UNIT, rounding="nearest_even"):
        return self.apply(ops.Quantize(rounding=rounding), x, dtype="int8", quantization=quantization)

    def convolved(self, x):
        weights = self.reals(self.constant(np.ones((2, 1, 1, 2)), "int8", QuantParams((0.25,), (0,))))
        return self.apply(ops.Convolution(), x, weights, self.constant([1, -0.5], "float32"))

    def transposed(self, x, order):
        return self.apply(ops.Transpose(), x, self.constant(order))

    def shuffled(self, x, groups):
        grouped = self.apply(ops.Reshape(), x, self.constant([1, groups, -1, 4, 5]))
        return self.apply(
            ops.Reshape(), self.transposed(grouped, [0, 2, 1, 3, 4]), self.constant([1, -1, 4, 5])
        )


def test_a_convolution_takes_in_its_pair_its_activation_and_a_float_bias():
    d = InPairs()
    y = d.apply(
        ops.Clamp((-1.0, 9.0)), d.apply(ops.Clamp(ops.RELU6), d.convolved(d.real_input((1, 4, 4, 2))))
    )
    graph = applied(fold_quantize_pairs, d.settled(d.quantized(y)))
    convolution, _ = graph.operations
    assert convolution.operator == ops.Convolution(bounds=ops.RELU6, rounding="nearest_even")
    assert [graph.tensors[index].dtype for index in convolution.inputs] == ["int8", "int8", "int32"]
    assert graph.tensors[convolution.inputs[2]].array.tolist() == [8, -4]


def test_the_floats_of_a_tflite_file_are_left_alone():
    d = InPairs()
    y = d.apply(ops.Unary("TANH"), d.real_input((4,), rounding="fixed_point"))
    graph = d.settled(d.quantized(y, rounding="fixed_point"))
    assert applied(fold_quantize_pairs, graph).operations == graph.operations


def test_a_function_of_one_tensor_becomes_a_table_and_a_pair_that_cancels_nothing():
    d = InPairs()
    x = d.real_input((4,))
    swish = d.apply(ops.Binary("MUL"), x, d.apply(ops.Unary("LOGISTIC"), x))
    graph = applied(fold_quantize_pairs, d.settled(d.quantized(swish), d.quantized(x, HALVES)))
    assert kinds(graph) == ["Lookup", "Identity", "Identity"]
    reals = (np.arange(-128, 128) - 3) / 2
    assert (
        graph.operations[0].operator.table
        == np.int8(np.rint(np.float32(reals * np.float32(1 / (1 + np.exp(-reals)))))).tobytes()
    )


def test_what_has_no_quantized_form_stays_float_and_gets_float_weights():
    d = InPairs()
    y = d.convolved(d.apply(ops.Softmax(), d.real_input((1, 4, 4, 2))))
    graph = applied(dequantize_constants, applied(fold_quantize_pairs, d.settled(d.quantized(y))))
    assert kinds(graph) == ["Dequantize", "Softmax", "Convolution", "Quantize", "Identity"]
    assert graph.tensors[graph.operations[2].inputs[1]].array.ravel().tolist() == [0.25] * 4


def test_elements_are_moved_before_they_become_floats():
    d = InPairs()
    y = d.transposed(d.apply(ops.Pool("MAX", (2, 2)), d.real_input((1, 4, 4, 2))), TO_NCHW)
    graph = applied(delay_dequantizing, d.settled(d.apply(ops.Pool("AVERAGE"), y)))
    assert kinds(graph) == ["Pool", "Transpose", "Dequantize", "Pool"]


@pytest.mark.parametrize(
    "between",
    [
        lambda d, x: d.apply(ops.Binary("ADD"), x, d.apply(ops.Unary("TANH"), x)),
        lambda d, x: d.apply(ops.Binary("MUL"), x, d.constant(np.ones((6, 1, 1)), "float32")),
        lambda d, x: d.apply(ops.Concatenate(axis=-3), x, x),
        lambda d, x: d.apply(ops.Pad(), x, d.constant([[0, 0], [1, 2], [3, 4], [5, 6]])),
        lambda d, x: d.apply(ops.StridedSlice(), x, *map(d.constant, ([0, 1, 2, 3], [9] * 4, [1] * 4))),
        lambda d, x: d.apply(ops.Reduce("MEAN", keep_dims=True), x, d.constant([2, 3])),
        lambda d, x: d.shuffled(x, 2),
    ],
)
def test_no_transpose_of_an_image_is_left_between_two_operators_in_nhwc(between):
    d = InPairs()
    y = d.apply(
        ops.Pool("MAX"), d.transposed(between(d, d.transposed(d.input((1, 4, 5, 6)), TO_NCHW)), TO_NHWC)
    )
    before = d.settled(y)
    graph = applied(merge_transposes, applied(delay_transposes, before))
    transposed = (
        graph.tensors[each.inputs[0]] for each in graph.operations if each.operator == ops.Transpose()
    )
    assert all(len(tensor.shape) != 4 for tensor in transposed)
    assert infer(graph).shapes[y] == before.tensors[y].shape
