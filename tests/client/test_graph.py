"""What `Graph` refuses, and when. No daemon is needed until `compile`."""

import numpy as np
import pytest

from tensord import Graph, InvalidArgumentError, InvalidStateError, QuantParams
from tensord_shm.graph.format import deserialize

X, Y, Z, WEIGHTS, DYNAMIC = range(5)


@pytest.fixture
def graph():
    graph = Graph()
    for name in "xyz":
        graph.add_tensor("float32", [2, 3], name=name)
    graph.add_tensor("int8", [2, 3], name="weights")
    graph.add_tensor("float32", [-1, 3], name="batch")
    return graph


def finished(graph):
    graph.add_operation("RELU", [X], [Y])
    graph.specify_inputs_and_outputs([X], [Y])
    graph.finish()
    return graph


def recorded(graph):
    return deserialize(memoryview(finished(graph)._serialize()))[0]


def per_channel(count, axis):
    return QuantParams([0.5] * count, [0] * count, axis=axis)


REFUSED = [
    (lambda g: g.add_tensor("float33", [1], name="t"), r"tensor 5 \('t'\): 'float33' is not a dtype"),
    (lambda g: g.add_tensor(None, [1]), "None is not a dtype"),
    (lambda g: g.add_tensor("complex64", [1]), "not one of bool, int8"),
    (lambda g: g.add_tensor("int8", [0]), "each positive or -1"),
    (lambda g: g.add_tensor("int8", [-2]), "each positive or -1"),
    (lambda g: g.add_tensor("int8", [1] * 11), "up to 10 sizes"),
    (lambda g: g.add_tensor("int8", [None, 3]), "a shape is made of integers"),
    (lambda g: g.add_tensor("int8", 3), "in a list"),
    (lambda g: g.add_tensor("float32", [2**15, 2**15]), "4 GiB"),
    (lambda g: g.add_tensor("int8", [1], name="a\nb"), "printable"),
    (lambda g: g.add_tensor("int8", [-1, 2], default_shape=[1, 3]), "must fill in the -1s"),
    (lambda g: g.add_tensor("int8", [2], data=b"123"), "takes 2 bytes of data, not 3"),
    (lambda g: g.set_tensor_data(Z, np.zeros(5)), r"tensor 2 \('z'\).* takes 24 bytes of data, not 20"),
    (lambda g: g.set_tensor_data(Z, np.zeros((3, 2))), r"shape \(2, 3\), but its data has \(3, 2\)"),
    (lambda g: g.set_tensor_data(Z, [[1, 2], [3]]), "not an array"),
    (lambda g: g.set_tensor_data(Z, "text"), "must be numbers"),
    (lambda g: g.set_tensor_data(Z, np.full(6, 1e300)), "float32 cannot hold"),
    (lambda g: g.set_tensor_data(WEIGHTS, np.full(6, 0.5)), "int8 cannot hold; convert or quantize"),
    (lambda g: g.set_tensor_data(WEIGHTS, np.full(6, 200)), "int8 cannot hold"),
    (lambda g: g.set_tensor_data(DYNAMIC, bytes(12)), "cannot be a constant"),
    (lambda g: g.set_tensor_data(-1, b""), "there is no tensor -1"),
    (lambda g: g.set_tensor_quantization(9, per_channel(1, None)), "there is no tensor 9"),
    (lambda g: g.set_tensor_quantization(X, per_channel(1, None)), "is float32; only int8"),
    (lambda g: g.set_tensor_quantization(WEIGHTS, (0.5, 0)), "must be a QuantParams"),
    (lambda g: g.set_tensor_quantization(WEIGHTS, per_channel(3, 0)), r"'weights'\): 3 scales along axis 0"),
    (lambda g: g.set_tensor_quantization(WEIGHTS, per_channel(3, 2)), "3 scales along axis 2"),
    (lambda g: g.set_tensor_quantization(WEIGHTS, QuantParams([0.0], [0])), "must be positive"),
    (lambda g: g.set_tensor_quantization(WEIGHTS, QuantParams([1e-60], [0])), "range of float32"),
    (lambda g: g.set_tensor_quantization(WEIGHTS, QuantParams([1], [128])), "zero point lies outside"),
    (lambda g: g.set_tensor_quantization(WEIGHTS, QuantParams([1], [0], 16)), "cannot hold num_bits=16"),
    (lambda g: g.add_operation("CONV_2D", [X], [Y]), "there is no 'CONV_2D'; did you mean CONV2D"),
    (lambda g: g.add_operation("ADD", [X], [Y]), r"operation 0 \(ADD\) takes 2 inputs"),
    (lambda g: g.add_operation("RELU", [X], [Y, Z]), r"\(RELU\) takes 1 output,"),
    (lambda g: g.add_operation("RELU", [7], [Y]), r"\(RELU\): there is no tensor 7"),
    (lambda g: g.add_operation("RELU", X, Y), "in a list"),
    (lambda g: g.add_operation("RELU", [X], [X]), r"cycle: its input, tensor 0 \('x'\)"),
    (lambda g: g.add_operation("SPLIT", [X], [Y, Y]), "already one of its outputs"),
    (lambda g: g.add_operation("RELU", [X], [Y], alpha=1), "no attribute 'alpha'; it has none"),
    (lambda g: g.add_operation("LRN", [X], [Y]), "needs the attribute depth_radius"),
    (lambda g: g.add_operation("SOFTMAX", [X], [Y], axis=0.5), "axis must be an integer, not 0.5"),
    (lambda g: g.add_operation("CLIP", [X], [Y], min=np.nan), "min must be a number"),
    (lambda g: g.add_operation("MUL", [X, X], [Y], activation_type=3), "one of 'none', 'relu', 'relu6'"),
    (lambda g: g.add_operation("ARG_MAX", [X], [Y], keepdims=1, keep_dims=1), "given twice"),
    (lambda g: g.add_operation("CONV2D", [X, Z], [Y], strides=[0, 1]), "from 1 to 32767"),
    (lambda g: g.add_operation("CONV2D", [X, Z], [Y], pad=[1, 1]), "1 or 4 integers"),
    (lambda g: g.add_operation("CONV2D", [X, Z], [Y], pad=1, pad_mode="same"), "not both"),
    (lambda g: g.specify_inputs_and_outputs([X], []), "1 to 200 outputs"),
    (lambda g: g.specify_inputs_and_outputs([X], [X]), "cannot be an input of the graph: it is an output"),
    (lambda g: g.specify_inputs_and_outputs([X, X], [Y]), "listed twice"),
]


@pytest.mark.parametrize(("call", "reason"), REFUSED)
def test_a_mistake_is_refused_at_once_and_changes_nothing(graph, call, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        call(graph)
    form = recorded(graph)
    assert (len(form.tensors), len(form.operations)) == (5, 1)
    assert all(tensor.data is None and tensor.quantization is None for tensor in form.tensors)


@pytest.mark.parametrize(
    "call",
    [
        lambda g: g.add_tensor("int8", [1]),
        lambda g: g.set_tensor_data(Z, np.zeros(6)),
        lambda g: g.set_tensor_quantization(WEIGHTS, per_channel(1, None)),
        lambda g: g.add_operation("RELU", [Y], [Z]),
        lambda g: g.specify_inputs_and_outputs([X], [Y]),
        lambda g: g.finish(),
    ],
)
def test_a_finished_graph_cannot_change(graph, call):
    with pytest.raises(InvalidStateError, match="the graph is finished"):
        call(finished(graph))


def test_the_steps_have_an_order(graph):
    with pytest.raises(InvalidStateError, match="no operations"):
        graph.finish()
    graph.add_operation("RELU", [X], [Y])
    with pytest.raises(InvalidStateError, match="before specify_inputs_and_outputs"):
        graph.finish()
    graph.specify_inputs_and_outputs([X], [Y])
    with pytest.raises(InvalidStateError, match="already specified"):
        graph.specify_inputs_and_outputs([X], [Y])
    with pytest.raises(InvalidStateError, match="not finished"):
        graph._serialize()


SOURCES = {
    "produced by operation 0": lambda g: g.add_operation("RELU", [X], [Z]),
    "a constant": lambda g: g.set_tensor_data(Z, np.zeros(6)),
    "an input of the graph": lambda g: g.specify_inputs_and_outputs([Z], [Y]),
}


@pytest.mark.parametrize(
    ("first", "second"),
    [(a, b) for a in SOURCES for b in SOURCES if not a == b == "an input of the graph"],
)
def test_a_tensor_cannot_have_two_sources(graph, first, second):
    SOURCES[first](graph)
    with pytest.raises(InvalidArgumentError, match=rf"tensor 2 \('z'\).*{first}"):
        SOURCES[second](graph)


def test_a_tensor_without_a_producer_is_named_and_can_still_get_one(graph):
    graph.add_operation("ADD", [X, Z], [Y])
    graph.specify_inputs_and_outputs([X], [Y, DYNAMIC])
    with pytest.raises(
        InvalidArgumentError, match=r"0 \(ADD\) reads tensor 2 \('z'\), which has no producer"
    ):
        graph.finish()
    graph.add_operation("RELU", [X], [Z])
    with pytest.raises(InvalidArgumentError, match=r"output, tensor 4 \('batch'\), has no producer"):
        graph.finish()
    graph.add_operation("RELU", [X], [DYNAMIC])
    graph.finish()
    assert deserialize(memoryview(graph._serialize()))[1] == [1, 0, 2]


def test_only_an_input_may_have_a_default_shape(graph):
    result = graph.add_tensor("float32", [-1, 3], default_shape=[2, 3])
    with pytest.raises(InvalidArgumentError, match="tensor 5 has a default shape, but is no input"):
        graph.specify_inputs_and_outputs([X], [result])


def test_a_short_cycle_is_refused_by_the_operation_that_closes_it(graph):
    graph.add_operation("ADD", [X, Z], [Y])
    with pytest.raises(InvalidArgumentError, match=r"1 \(RELU\) would close a cycle: its input, tensor 1"):
        graph.add_operation("RELU", [Y], [Z])


def test_a_long_cycle_is_refused_by_finish(graph):
    ring = [graph.add_tensor("float32", [2, 3]) for _ in range(1000)]
    graph.add_operation("RELU", [ring[0]], [Y])
    for position, tensor in enumerate(ring):
        graph.add_operation("ADD", [X, ring[position - 1]], [tensor])
    graph.specify_inputs_and_outputs([X], [Y])
    with pytest.raises(InvalidArgumentError, match=r"has a cycle: operation 1 \(ADD\) reads tensor 1004"):
        graph.finish()


def test_data_is_copied_in_c_order(graph):
    values = np.arange(6, dtype=">f4").reshape(3, 2).T
    graph.set_tensor_data(Z, values)
    values[...] = 0
    assert np.frombuffer(recorded(graph).tensors[Z].data, "<f4").tolist() == [0, 2, 4, 1, 3, 5]


def test_attributes_may_be_spelled_as_nnrt_numpy_or_python_would(graph):
    outputs = [graph.add_tensor(np.float32, [1]) for _ in range(3)]
    graph.add_operation("max_pool", [X], outputs[:1], stride=2, global_=1, activationtype=np.int8(2))
    graph.add_operation(
        "SPACE_TO_BATCH_ND", [X], outputs[1:2], block_shape=np.array([1, 2]), paddings=[[0, 1], [2, 3]]
    )
    graph.add_operation("QUANT_DTYPE_CAST", [X], outputs[2:], src_t=np.float32, dst_t=[2])
    assert [operation.attributes for operation in recorded(graph).operations[:3]] == [
        {"stride": (2, 2), "global": True, "activation_type": "relu6"},
        {"block_shape": (1, 2), "paddings": (0, 1, 2, 3)},
        {"src_t": "float32", "dst_t": "int8"},
    ]
