"""What each pass does to a description. The native engine's tests hold the results to LiteRT's."""

import numpy as np
import pytest

from tensord_drivers.model import operators as ops
from tensord_drivers.passes import tables
from tensord_drivers.passes.folding import drop_idle_bounds, fold_pads, merge_transposes
from tensord_shm.specs import QuantParams
from tests.support.descriptions import Described, applied, kinds

UNIT, HALVES = QuantParams((1.0,), (0,)), QuantParams((0.5,), (3,))


def test_settling_replaces_the_files_claims_and_marks_only_what_can_change():
    d = Described()
    y = d.apply(ops.Transpose(), d.input((-1, 3)), d.constant([1, 0]), shape=(9, 9))
    tensor = d.settled(y).tensors[y]
    assert (tensor.shape, tensor.default_shape) == ((3, -1), (3, 1))


def test_settling_makes_opaque_what_does_not_fit_reads_early_or_writes_again():
    d = Described()
    x = d.input((2, 3))
    results = [d.apply(ops.Binary("ADD"), x, other) for other in (d.input((4,)), x, x, x)]
    d.graph.operations[1].inputs = (x, results[3])
    d.graph.operations[2].outputs = (x,)
    *refused, sound = (operation.operator for operation in d.settled(results[3]).operations)
    for operator, reason in zip(refused, ("do not broadcast", "before anything", "already has"), strict=True):
        assert reason in str(operator.refusal)
    assert sound == ops.Binary("ADD")


def padded_convolution(amounts, *filling, height=8, **attributes):
    d = Described()
    x = d.input((1, height, 8, 2), "int8", HALVES)
    padded = d.apply(ops.Pad(), x, d.constant(amounts), *(d.constant(value, "int8") for value in filling))
    weights = d.constant(np.ones((4, 3, 3, 2 + sum(amounts[3]))), "int8", UNIT)
    return applied(fold_pads, d.settled(d.apply(ops.Convolution(**attributes), padded, weights)))


@pytest.mark.parametrize(("padding", "total"), [(ops.UNPADDED, ((1, 2), (0, 3))), ("same", ((2, 3), (1, 4)))])
def test_a_pad_adds_to_the_convolutions_own(padding, total):
    [operation] = padded_convolution([[0, 0], [1, 2], [0, 3], [0, 0]], padding=padding).operations
    assert (operation.operator.padding, operation.inputs[0]) == (total, 0)


def test_a_pad_stays_if_it_is_not_of_zeros_around_the_image_or_the_sum_is_not_known():
    around = [[0, 0], [1, 1], [1, 1], [0, 0]]
    for graph in (
        padded_convolution(around, 5),
        padded_convolution([*around[:3], [0, 1]]),
        padded_convolution(around, height=-1, padding="same", stride=(2, 2)),
    ):
        assert kinds(graph) == ["Pad", "Convolution"]


def test_transposes_merge_and_vanish_when_they_cancel():
    d = Described()
    x = d.input((2, 3, 4))
    first = d.apply(ops.Transpose(), x, d.constant([1, 2, 0]))
    back = d.apply(ops.Unary("NEG"), d.apply(ops.Transpose(), first, d.constant([-1, 0, 1])))
    further = d.apply(ops.Transpose(), first, d.constant([0, 2, 1]))
    graph = applied(merge_transposes, d.settled(back, further))
    negation, transpose = graph.operations
    assert negation.inputs[0] == transpose.inputs[0] == x
    assert graph.tensors[transpose.inputs[1]].array.tolist() == [1, 0, 2]


@pytest.mark.parametrize(("low", "high", "left"), [(-65.5, 62, 0), (-60, 62, 1), (-65.5, 60, 2)])
def test_bounds_before_a_quantization_go_where_it_saturates_anyway(low, high, left):
    d = Described()
    raised = d.apply(ops.Binary("MAXIMUM"), d.input((4,)), d.constant(low, "float32"))
    lowered = d.apply(ops.Binary("MINIMUM"), raised, d.constant(high, "float32"))
    graph = d.settled(d.apply(ops.Quantize(), lowered, dtype="int8", quantization=HALVES))
    assert kinds(applied(drop_idle_bounds, graph)) == ["Binary"] * left + ["Quantize"]


def test_a_chain_of_functions_of_one_tensor_becomes_one_table():
    d = Described()
    x = d.input((5,), "int8", UNIT)
    gate = d.apply(ops.Clamp(ops.RELU6), d.apply(ops.Binary("ADD"), x, d.constant(3, "int8", UNIT)))
    [operation] = applied(tables.tabulate, d.settled(d.apply(ops.Binary("MUL"), x, gate))).operations
    values = np.arange(-128, 128)
    assert operation.inputs == (x,)
    assert operation.operator.table == np.int8((values * (values + 3).clip(0, 6)).clip(max=127)).tobytes()


def test_a_function_of_two_tensors_or_of_floats_gets_no_table():
    d = Described()
    x = d.input((5,), "int8", UNIT)
    outputs = (
        d.apply(ops.Binary("ADD"), x, d.input((5,), "int8", UNIT)),
        d.apply(ops.Binary("ADD"), x, d.constant([[1]], "int8", UNIT)),
        d.apply(ops.Unary("TANH"), d.input((5,))),
    )
    assert kinds(applied(tables.tabulate, d.settled(*outputs))) == ["Binary", "Binary", "Unary"]


@pytest.mark.parametrize(("rounding", "halves"), [("fixed_point", [1, 2, 3]), ("nearest_even", [0, 2, 2])])
def test_the_parts_of_a_concatenation_are_brought_to_its_scale_by_its_rule(rounding, halves):
    d = Described()
    parts = [d.input((2,), "uint8", QuantParams((scale,), (0,), signed=False)) for scale in (2.0, 1.0)]
    lookup, join = applied(
        tables.tabulate, d.settled(d.apply(ops.Concatenate(rounding=rounding), *parts))
    ).operations
    assert join.inputs == (parts[0], *lookup.outputs)
    assert list(lookup.operator.table[1:6:2]) == halves


def test_a_small_file_cannot_ask_for_endless_tables(monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 300)
    d = Described()
    x = d.input((5,), "int8", UNIT)
    graph = applied(tables.tabulate, d.settled(*(d.apply(ops.Unary("TANH"), x) for _ in range(3))))
    assert kinds(graph) == ["Lookup", "Lookup", "Opaque"]
