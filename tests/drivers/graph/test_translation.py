"""Whole graphs: shape inference, dynamic sizes, ports, refusals, and which operations a device runs."""

import numpy as np
import pytest

from tensord_drivers.formats.graph import lower, supported_operations
from tensord_drivers.formats.tflite.reader import read_model
from tensord_drivers.model.cost import estimate_cost
from tensord_drivers.model.shapes import infer
from tensord_shm.errors import InvalidModelError, UnsupportedModelError
from tensord_shm.specs import QuantParams
from tests.support.graph_cases.mutation import mutant
from tests.support.graphs import Sketch, lowered, run_tflite

IMAGE = (1, 5, 5, 3)


def form_of(graph):
    return read_model(memoryview(lowered(graph))).subgraphs[0]


def one_operation(op, inputs, shape, dtype="float32", **attributes):
    """A tuple is the shape of a float input, and anything else a constant."""
    sketch = Sketch()
    operands = [
        sketch.input(x, name=f"in{i}") if isinstance(x, tuple) else sketch.constant(x)
        for i, x in enumerate(inputs)
    ]
    return sketch.finish(sketch.op(op, operands, shape, dtype, name="result", **attributes))


@pytest.mark.parametrize(
    ("op", "inputs", "shape", "attributes", "reason"),
    [
        ("ADD", [(2, 3), (2,)], (2, 3), {}, r"\(2, 3\) and \(2,\) do not broadcast"),
        (
            "RELU",
            [(2, 3)],
            (3, 2),
            {},
            r"result has the shape \(2, 3\), but tensor 1 \('result'\) has \(3, 2\)",
        ),
        ("RELU", [(2, 3)], (-1,), {}, "result has the shape"),
        ("RELU", [(2,)], (2,), {"dtype": "int8"}, "its result is float32, but .* is int8"),
        ("LESS", [(2,), (2,)], (2,), {}, "its result is bool, but .* is float32"),
        ("CONV2D", [IMAGE, (4, 3, 3, 2)], (-1,) * 4, {}, "has 3 channels, but weights .* take 2"),
        ("CONV2D", [IMAGE, (4, 3, 3, 3), (5,)], (-1,) * 4, {}, r"bias must have the shape \(4,\)"),
        ("CONV2D", [IMAGE, (4, 7, 3, 3)], (-1,) * 4, {}, "spans 7 does not fit a size of 5"),
        ("CONV2D", [IMAGE, np.ones((4, 3, 3, 3), np.int8)], (-1,) * 4, {}, "plain int8, but must be a float"),
        ("DEPTHWISE_CONV2D_NATIVE", [IMAGE, (1, 3, 3, 3)], (-1,) * 4, {}, r"\[out, height, width, 1\]"),
        ("MAX_POOL", [IMAGE], (-1,) * 4, {}, "needs kernel_size"),
        ("MAX_POOL", [IMAGE], (-1,) * 4, {"kernel_size": 2, "pad": 2}, "no window is empty"),
        ("MATMUL", [(2, 3), (4, 2)], (2, 2), {}, "inner sizes 3 and 4"),
        ("FULL_CONNECTION", [(2, 3), (4, 5)], (2, 4), {}, "6, is not a multiple of 5"),
        ("CONCAT", [(2, 3), (2, 4)], (4, 3), {}, "may differ only along axis 0"),
        ("RESHAPE", [(2, 3), [4, -1]], (4, -1), {}, r"cannot reshape \(2, 3\) to \(4, -1\)"),
        ("SOFTMAX", [(2, 3)], (2, 3), {"axis": 2}, "no axis 2 among 2 dimensions"),
        ("TRANSPOSE", [(2, 3), [0, 0]], (2, 2), {}, "one axis twice"),
        ("SLICE", [(4,), [2], [3]], (3,), {}, "does not lie within"),
        ("GATHER", [(4,), [4], 0], (1,), {}, "an index lies outside"),
        ("PAD", [(2,), [[2, 0]]], (4,), {"padding_mode": "reflect"}, "cannot add 2 to a size of 2"),
        ("TILE", [(2, 2), [2**20, 2**20]], (-1, -1), {}, "4 GiB"),
        ("CAST", [(2,), 2], (2,), {"dtype": "int32"}, "must be 4"),
    ],
)
def test_operands_that_do_not_fit_are_refused_by_name(op, inputs, shape, attributes, reason):
    with pytest.raises(InvalidModelError, match=reason) as refusal:
        lowered(one_operation(op, inputs, shape, **attributes))
    assert all(name in str(refusal.value) for name in (f"operation 0 ({op})", "'in0'", "'result'"))


@pytest.mark.parametrize(
    ("op", "inputs", "reason"),
    [
        ("ASSERT", [(1,), (1,)], "nothing like it"),
        ("ADD", [(1,) * 7, (1,)], "at most 6 dimensions"),
        ("ADD", [(1,), np.ones(1)], "does not compute in float64"),
        ("CONV2D", [IMAGE, (-1, 1, 1, 3)], "must not have a dynamic shape"),
    ],
)
def test_what_tflite_cannot_express_is_unsupported_and_not_invalid(op, inputs, reason):
    graph = one_operation(op, inputs, (-1,) * len(inputs[0]))
    with pytest.raises(UnsupportedModelError, match=reason):
        lowered(graph)
    assert supported_operations(memoryview(graph._serialize()), pytest.fail) == [False]


@pytest.mark.parametrize("dtype", ["int64", "uint32"])
def test_a_division_that_would_load_but_never_run_is_unsupported(dtype):
    sketch = Sketch()
    graph = sketch.finish(sketch.op("DIV", [sketch.input([2], dtype), sketch.input([2], dtype)], [2], dtype))
    with pytest.raises(UnsupportedModelError, match="does not divide"):
        lowered(graph)


def test_a_range_whose_length_would_overflow_is_unsupported():
    sketch = Sketch()
    sketch.input([1])
    graph = sketch.finish(sketch.op("RANGE", [], [-1], "int32", start=-(2**30), limit=2**30, delta=2**29))
    with pytest.raises(UnsupportedModelError, match="less than 2"):
        lowered(graph)


def test_support_is_answered_although_a_missing_operation_leaves_sizes_unknown():
    sketch = Sketch()
    unknown = sketch.op("ASSERT", [sketch.input([1]), sketch.input([7, 1, 11])], [-1, -1, -1])
    graph = sketch.finish(sketch.op("RESHAPE", [unknown, sketch.constant([77])], [-1]))
    assert supported_operations(memoryview(graph._serialize()), lambda _: [True]) == [False, True]


def test_a_changed_graph_lowers_to_a_consistent_file_or_is_refused():
    outcomes = []
    for seed in range(1000):
        try:
            content = lower(mutant(seed))
        except (InvalidModelError, UnsupportedModelError):
            outcomes.append(False)
        else:
            assert not infer(read_model(memoryview(content)).subgraphs[0]).failures
            outcomes.append(True)
    assert 0.2 < np.mean(outcomes) < 0.8


def test_support_is_answered_in_the_order_in_which_operations_were_added():
    sketch = Sketch()
    x, late = sketch.input([2, 3]), sketch.graph.add_tensor("float32", [2, 3])
    checked = sketch.op("ASSERT", [sketch.op("SWISH", [late], [2, 3]), x], [2, 3])
    result = sketch.op("RELU", [sketch.op("MUL", [checked, x], [2, 3])], [2, 3])
    sketch.graph.add_operation("TANH", [x], [late])

    def supports(content):
        run_tflite(content, [np.ones((2, 3), np.float32)] * 2)
        return [
            operation.origin.kind != "MUL"
            for operation in read_model(memoryview(content)).subgraphs[0].operations
        ]

    answers = supported_operations(memoryview(sketch.finish(result)._serialize()), supports)
    assert answers == [False, False, False, True, True]


def small_network(**options):
    sketch = Sketch()
    weights = sketch.constant(np.ones((4, 3, 3, 2), np.float32))
    x = sketch.op("CONV2D", [sketch.input([-1, -1, -1, 2], **options), weights], [-1] * 4)
    return sketch.finish(sketch.op("MAX_POOL", [x], [-1] * 4, kernel_size=4, stride=4))


def test_dynamic_sizes_start_at_small_ones_that_the_graph_takes():
    form = form_of(small_network())
    first, last = form.tensors[form.inputs[0]], form.tensors[form.outputs[0]]
    assert (first.default_shape, last.default_shape, last.shape) == (
        (1, 8, 8, 2),
        (1, 1, 1, 4),
        (-1, -1, -1, 4),
    )


def test_a_default_shape_is_used_and_checked():
    assert form_of(small_network(default_shape=[2, 6, 7, 2])).tensors[0].default_shape == (2, 6, 7, 2)
    with pytest.raises(InvalidModelError, match="give add_tensor a default_shape that fits"):
        lowered(small_network(default_shape=[1, 2, 2, 2]))


def test_the_cost_of_a_graph_follows_a_resize():
    model = read_model(memoryview(lowered(small_network())))
    cost = estimate_cost(model, 0, [(3, 10, 18, 2)])
    convolved = 3 * 8 * 16 * 4
    assert cost.flops == 2 * convolved * 3 * 3 * 2 + convolved
    assert cost.working_bytes == 4 * (3 * 10 * 18 * 2 + convolved + convolved // 16)


def test_a_shape_can_be_computed_from_another():
    sketch = Sketch()
    x = sketch.input([-1, 2, 3])
    batch = sketch.op(
        "SLICE",
        [sketch.op("SHAPE", [x], [3], "int32"), sketch.constant([0]), sketch.constant([1])],
        [1],
        "int32",
    )
    shape = sketch.op("CONCAT", [batch, sketch.constant([6], "int32")], [2], "int32")
    graph = sketch.finish(sketch.op("RESHAPE", [x, shape], [-1, -1]))
    form = form_of(graph)
    assert form.tensors[form.outputs[0]].shape == (-1, 6)
    assert run_tflite(lowered(graph), [np.ones((5, 2, 3), np.float32)])[0].shape == (5, 6)


def test_a_stated_size_that_only_a_run_can_tell_does_not_bind_the_run():
    sketch = Sketch()
    graph = sketch.finish(sketch.op("RELU", [sketch.input([-1, 3])], [4, 3]))
    form = form_of(graph)
    assert form.tensors[form.outputs[0]].shape == (-1, 3)
    assert run_tflite(lowered(graph), [np.ones((2, 3), np.float32)])[0].shape == (2, 3)


def test_each_port_is_its_own_tensor_under_its_own_name():
    sketch = Sketch()
    x = sketch.input([2], name="x")
    same = [sketch.op("CONCAT", [x], [2], name=name) for name in ("first", None)]
    hidden = sketch.op("NEG", [same[0]], [2], name="first")
    graph = sketch.finish(*same, sketch.op("RANK", [hidden], [], "int32", name="rank"))
    form = form_of(graph)
    assert [form.tensors[index].name for index in form.inputs + form.outputs] == [
        "x",
        "first",
        "tensor_2",
        "rank",
    ]
    assert len({tensor.name for tensor in form.tensors}) == len(form.tensors)
    assert [y.tolist() for y in run_tflite(lowered(graph), [np.float32([1, 2])])] == [[1, 2], [1, 2], 1]


def test_shared_weights_are_converted_and_stored_once():
    sketch, q = Sketch(), QuantParams([0.5], [0])
    x, weights = sketch.input([1, 256]), sketch.constant(np.ones((256, 256), np.int8), quantization=q)
    for _ in range(50):
        x = sketch.op("MATMUL", [x, weights], [1, 256])
    assert len(lowered(sketch.finish(x))) < 1.1 * 4 * 256 * 256


def test_a_long_chain_that_was_added_backwards_runs():
    sketch = Sketch()
    one = sketch.constant(np.float32(1))
    chain = [sketch.input([2]), *(sketch.graph.add_tensor("float32", [2]) for _ in range(3000))]
    for position in range(3000, 0, -1):
        sketch.graph.add_operation("ADD", [chain[position - 1], one], [chain[position]])
    (result,) = run_tflite(lowered(sketch.finish(chain[-1])), [np.float32([0, 1])])
    assert result.tolist() == [3000, 3001]
