import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensord_drivers.formats.tflite.operators import OPERATORS, from_tflite
from tensord_drivers.formats.tflite.reader import read_model
from tensord_drivers.model.cost import estimate_cost
from tensord_drivers.model.description import Model, Operation, Subgraph, Tensor
from tensord_drivers.model.shapes import infer
from tests.support.drivers import open_driver, source_of
from tests.support.needs import corpus, corpus_names
from tests.support.subjects import onnx_model


def read(name):
    return read_model(memoryview(corpus(name).read_bytes()))


def model_of(*subgraphs):
    return Model(subgraphs=subgraphs, entry_points=())


def floats(*shape):
    return Tensor(dtype="float32", shape=shape)


def integers(values):
    array = np.array(values, np.int32)
    return Tensor(dtype="int32", shape=array.shape, data=array.tobytes())


def operation(op, inputs, outputs, **attributes):
    return Operation(from_tflite(op, attributes), tuple(inputs), tuple(outputs))


@pytest.mark.parametrize("name", ["uint8", "int8_nchw", "int8_perchannel_uint8io"])
def test_mobilenet_v2_has_its_published_300_million_multiply_adds(name):
    cost = estimate_cost(read(f"tflite/mobilenet_v2_1.0_224_{name}.tflite"))
    assert cost.flops / 2 == pytest.approx(300e6, rel=0.02)


def test_the_peak_of_mobilenet_v2_is_at_its_first_strided_depthwise_layer():
    cost = estimate_cost(read("tflite/mobilenet_v2_1.0_224_uint8.tflite"))
    assert cost.working_bytes == 224 * 224 * 3 + 112 * 112 * 96 + 56 * 56 * 96


def test_an_lstm_counts_four_gates_at_each_step():
    gates, dense = 28 * 4 * 20 * (28 + 20), 28 * 20 * 10
    assert estimate_cost(read("tflite/lstm_mnist_float.tflite")).flops == 2 * (gates + dense) + 10


@pytest.mark.parametrize("name", corpus_names("tflite/*.tflite"))
def test_inference_finds_the_shapes_that_the_converter_stored(name):
    for graph in read(name).subgraphs:
        for tensor, shape in zip(graph.tensors, infer(graph).shapes, strict=True):
            assert tensor.usual_shape in (shape, ())


@pytest.mark.parametrize(
    "name", ["mlperf_resnet8_cifar10_float", "mlperf_vww_96_int8", "mlperf_kws_dscnn_int8"]
)
def test_shapes_and_cost_follow_a_resize(name):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    model = read(f"tflite/{name}.tflite")
    graph = model.subgraphs[0]
    (port,) = graph.inputs
    shape = (3, *graph.tensors[port].shape[1:])
    oracle = litert.Interpreter(
        str(corpus(f"tflite/{name}.tflite")), experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF
    )
    oracle.resize_tensor_input(port, shape)
    oracle.allocate_tensors()
    expected = [tuple(details["shape"]) for details in oracle.get_tensor_details()]
    assert infer(graph, [shape]).shapes == expected[: len(graph.tensors)]
    one, three = estimate_cost(model), estimate_cost(model, 0, [shape])
    assert (three.flops, three.working_bytes) == (3 * one.flops, 3 * one.working_bytes)


def test_a_shape_computed_at_run_time_is_followed():
    graph = Subgraph(
        tensors=[
            floats(-1, 2, 3), Tensor(dtype="int32", shape=(3,)), integers([0]), integers([1]),
            Tensor(dtype="int32", shape=()), integers(6), Tensor(dtype="int32", shape=(2,)), floats(-1, -1),
        ],
        operations=[
            operation("SHAPE", [0], [1]),
            operation("STRIDED_SLICE", [1, 2, 3, 3], [4], shrink_axis_mask=1),
            operation("PACK", [4, 5], [6]),
            operation("RESHAPE", [0, 6], [7]),
        ],
        inputs=(0,),
        outputs=(7,),
    )  # fmt: skip
    assert infer(graph, [(5, 2, 3)]).shapes[7] == (5, 6)
    assert "cannot reshape" in str(infer(graph, [(5, 2, 4)]).failures[3])


def test_a_branch_counts_its_dearer_side_and_recursion_ends():
    def calling(*operations):
        return Subgraph(
            tensors=[floats(10), floats(10)], operations=list(operations), inputs=(0,), outputs=(1,)
        )

    relu = operation("RELU", [0], [1])
    branch = operation("IF", [0], [1], then_subgraph_index=1, else_subgraph_index=2)
    assert estimate_cost(model_of(calling(branch), calling(relu), calling(relu, relu))).flops == 20
    assert estimate_cost(model_of(calling(branch), calling(branch), calling(relu))).flops == 10


TENSORS = [
    floats(),
    floats(2),
    floats(0, 3),
    floats(1, 4, 4, 2),
    integers(0),
    integers([-1, 2]),
    integers([9]),
]
OPTIONS = ["axis", "stride_h", "stride_w", "block_size", "keep_dims", "shrink_axis_mask", "ellipsis_mask"]


@settings(max_examples=150)
@given(
    st.lists(
        st.builds(
            lambda op, inputs, outputs, options: operation(op, inputs, outputs, padding="SAME", **options),
            st.sampled_from([*OPERATORS, "LSTM", "CONV_3D", "CUMSUM", "CUSTOM:Other"]),
            st.lists(st.integers(-1, len(TENSORS) - 1), max_size=4),
            st.lists(st.integers(0, len(TENSORS) - 1), max_size=2),
            st.fixed_dictionaries(dict.fromkeys(OPTIONS, st.integers(-2, 3))),
        ),
        max_size=6,
    )
)
def test_nonsense_has_a_cost_too(operations):
    cost = estimate_cost(model_of(Subgraph(tensors=TENSORS, operations=operations)))
    assert cost.flops >= 0 and cost.working_bytes >= 0


@pytest.mark.parametrize("device", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    ("text", "multiply_adds"),
    [
        ("(float[2,3,4] a, float[4,5] b) => (float[] y) { y = MatMul(a, b) }", 2 * 3 * 4 * 5),
        ("(float[4,3] a, float[4,5] b) => (float[] y) { y = Gemm <transA = 1> (a, b) }", 3 * 4 * 5),
        (
            '(float[2,3,4] a, float[2,4,5] b) => (float[] y){ y = Einsum <equation = "...ij,...jk"> (a, b) }',
            120,
        ),
        ("(float[1,4,6,6] x, float[8,2,3,3] w) => (float[] y) { y = Conv <group = 2> (x, w) }", 8 * 16 * 18),
        ("(float[1,4,6,6] x, float[4,2,3,3] w) => (float[] y) { y = ConvTranspose(x, w) }", 4 * 36 * 18),
        (
            "(float[7,2,3] x, float[1,20,3] w, float[1,20,5] r) => (float[] y)"
            "{ y = LSTM <hidden_size = 5> (x, w, r) }",
            7 * 2 * 20 * (3 + 5),
        ),
        (
            "(bool c, float[3,3] x) => (float[] y) { y = If(c) <"
            "then_branch = a () => (float[] p) { p = MatMul(x, x) },"
            "else_branch = b () => (float[] q) { q = Neg(x) } > }",
            27,
        ),
        (
            "(int64 n, bool c, float[3,3] x) => (float[] y) { y = Loop(n, c, x) <body = a (int64 i, bool g,"
            "float[3,3] v) => (bool h, float[3,3] p) { h = Identity(g) p = MatMul(v, v) } > }",
            27,
        ),
    ],
)
def test_runtimes_that_cost_their_own_graph_count_alike(device, text, multiply_adds):
    assert flops_on(device, onnx_model(text)) == 2 * multiply_adds


def test_attention_counts_both_of_its_products():
    model = onnx_model(
        "(float[1,2,5,4] q, float[1,2,7,4] k, float[1,2,7,6] v) => (float[] y) { y = Attention(q, k, v) }"
    )
    model.opset_import[0].version = 23
    assert flops_on("onnxruntime", model) == 2 * (2 * 5 * 7) * (4 + 6)


@pytest.mark.parametrize(
    ("text", "multiply_adds"),
    [
        (
            "(float[1,5,8] x, float[8,24] w, float[24] b) => (float[] y) "
            "{ y = com.microsoft.Attention<num_heads = 2>(x, w, b) }",
            5 * 8 * 24 + 2 * 5 * 5 * 8,
        ),
        (
            "(float[1,5,8] q, float[1,7,8] k, float[1,7,8] v) => (float[] y) "
            "{ y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v) }",
            2 * 5 * 7 * 8,
        ),
    ],
)
def test_attention_that_onnxruntimes_optimiser_has_fused_counts(text, multiply_adds):
    model = onnx_model(text)
    model.opset_import.add(domain="com.microsoft", version=1)
    assert flops_on("onnxruntime", model) == 2 * multiply_adds


def flops_on(device, model):
    shapes = [tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in model.graph.input]
    return open_driver(device).estimate_cost(source_of(model.SerializeToString()), 0, shapes, None).flops
