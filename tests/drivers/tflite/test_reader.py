import enum
import inspect
import struct

import flatbuffers
import msgspec
import numpy as np
import pytest
import tflite
from hypothesis import given, settings
from hypothesis import strategies as st

from tensord_drivers.formats.tflite import schema
from tensord_drivers.formats.tflite.operators import OPERATORS, from_tflite
from tensord_drivers.formats.tflite.reader import is_tflite, read_model
from tensord_drivers.formats.tflite.writer import write_model
from tensord_drivers.model import operators as ops
from tensord_drivers.model.description import Operation, Subgraph, Tensor
from tensord_shm.errors import InvalidArgumentError, InvalidModelError
from tensord_shm.specs import QuantParams
from tests.support.needs import corpus, corpus_names
from tests.support.subjects import tflite_operation

MODELS = corpus_names("tflite/*.tflite")


def read(name):
    return read_model(memoryview(corpus(name).read_bytes()))


def interpreter(content):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    return litert.Interpreter(model_content=content)


def small_graph(**changes):
    weights = QuantParams((0.5, 0.25), (0, 0), axis=0)
    activations = QuantParams((0.125,), (-3,))
    graph = Subgraph(
        tensors=[
            Tensor(dtype="int8", shape=(-1, 3), default_shape=(2, 3), name="x", quantization=activations),
            Tensor(dtype="int8", shape=(2, 3), quantization=weights, data=bytes(range(6))),
            Tensor(dtype="int8", shape=(2, 2), quantization=activations),
            Tensor(dtype="float32", shape=(), name="y"),
        ],
        operations=[
            tflite_operation("FULLY_CONNECTED", (0, 1, -1), (2,)),
            tflite_operation("CUSTOM:Mine", (2,), (3,), a=1, b=0.5, c="d"),
        ],
        inputs=(0,),
        outputs=(3,),
    )
    return msgspec.structs.replace(graph, **changes)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "tflite/person_detect_int8.tflite"])
def test_tensors_and_signatures_are_those_that_litert_sees(name):
    content = corpus(name).read_bytes()
    model, oracle = read_model(memoryview(content)), interpreter(content)
    graph = model.subgraphs[0]
    assert list(graph.inputs) == [port["index"] for port in oracle.get_input_details()]
    assert list(graph.outputs) == [port["index"] for port in oracle.get_output_details()]
    for details in oracle.get_tensor_details():
        tensor = graph.tensors[details["index"]]
        assert tensor.name == details["name"]
        assert tensor.dtype.replace("resource", "object") == np.dtype(details["dtype"]).name
        assert list(tensor.default_shape or tensor.shape) == list(details["shape"])
        if tensor.quantization:
            assert list(tensor.quantization.scales) == list(details["quantization_parameters"]["scales"])
    assert {s.name: sorted(s.input_names) for s in model.entry_points if s.name} == {
        key: sorted(ports["inputs"]) for key, ports in oracle.get_signature_list().items()
    }


def test_a_bias_with_the_axis_of_its_weights_is_read_as_meant():
    official = read("tflite/person_detect_int8.tflite")
    assert official == read("tflite/derived_person_detect_int8_biasdim_fixed.tflite")


def test_options_are_decoded_and_constants_are_not_copied():
    content = corpus("tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite").read_bytes()
    graph = read_model(memoryview(content)).subgraphs[0]
    first, last = graph.operations[0], graph.operations[-1]
    assert first.operator == ops.Convolution(padding="same", stride=(2, 2))
    assert graph.tensors[first.inputs[1]].data.obj is content
    assert (last.origin.kind, last.operator.num_classes) == ("CUSTOM:TFLite_Detection_PostProcess", 90)


@pytest.mark.parametrize(
    "name",
    [
        "mlperf_kws_dscnn_int8",
        "lstm_mnist_int8",
        "blazeface_short_range_float16",
        "ssd_slim_face_120x160_int8",
        "selfie_segmentation_float16_customop",
    ],
)
def test_a_rewritten_model_gives_the_same_outputs(name):
    original = corpus(f"tflite/{name}.tflite").read_bytes()
    results = []
    for content in (original, write_model(read_model(memoryview(original)).subgraphs[0])):
        runner = interpreter(content)
        runner.allocate_tensors()
        for port in runner.get_input_details():
            values = np.random.default_rng(0).uniform(0, 100, port["shape"])
            runner.set_tensor(port["index"], values.astype(port["dtype"]))
        runner.invoke()
        results.append([runner.get_tensor(port["index"]).tobytes() for port in runner.get_output_details()])
    assert results[0] == results[1]


def test_tensors_and_custom_options_survive_a_round_trip():
    graph = small_graph()
    content = write_model(graph)
    again = read_model(memoryview(content)).subgraphs[0]
    assert is_tflite(content)
    assert (again.tensors, again.operations[1].operator) == (graph.tensors, graph.operations[1].operator)
    assert content.index(bytes(range(6))) % 64 == 0


def test_the_declared_tables_are_those_of_the_generated_code():
    declared = [table for table in vars(schema).values() if isinstance(table, enum.EnumMeta) and len(table)]
    assert len(declared) == 10
    for table in declared:
        for field in set(schema.fields(table.__name__)) & set(table.__members__):
            builder = flatbuffers.Builder()
            builder.CreateString("room for an offset")
            builder.StartObject(32)
            getattr(tflite, f"{table.__name__}Add{schema.fields(table.__name__)[field]}")(
                builder, 1 if field == "is_variable" else 7
            )
            assert np.flatnonzero(builder.current_vtable).tolist() == [table[field]]


def test_every_option_of_every_builtin_is_read_as_it_was_written():
    def example(table, option):
        generated = getattr(tflite, table)
        if hasattr(generated, f"{schema.fields(table)[option]}AsNumpy"):
            return np.int64([1, 2]) if "Stablehlo" in table else np.int32([1, 2])
        if option in schema.ENUM_OF_OPTION:
            return schema.enum_names(schema.ENUM_OF_OPTION[option])[1]
        text = ".String(" in inspect.getsource(getattr(generated, schema.fields(table)[option]))
        return b"text" if text else 0 if option.endswith("subgraph_index") else 1

    covered = set()
    for name in schema.enum_values("BuiltinOperator").keys() - {"CUSTOM"}:
        _, table, _ = schema.options_of(name) or (None, None, None)
        covered.add(table)
        options = {option: example(table, option) for option in (schema.fields(table) if table else ())}
        content = write_model(small_graph(operations=[tflite_operation(name, [0], [2], **options)]))
        [operator] = [each.operator for each in read_model(memoryview(content)).subgraphs[0].operations]
        if isinstance(operator, ops.Opaque):
            assert (operator.name, operator.options.keys()) == (name, options.keys())
            assert all(operator.options[key] == value for key, value in options.items() if np.isscalar(value))
        else:
            assert operator == from_tflite(name, options)
    tables = {*schema.enum_values("BuiltinOptions"), *schema.enum_values("BuiltinOptions2")} - {"NONE"}
    assert [table for table in tables - covered if schema.fields(table)] == []


@pytest.mark.parametrize(
    "operator",
    [
        *OPERATORS.values(),
        ops.Convolution(True, stride=(2, 3), dilation=(4, 5), padding="same", bounds=(-1, 1)),
        ops.Pool("MAX", (2, 3), stride=(4, 5), bounds=ops.RELU),
        ops.FullyConnected(keep_dims=True, bounds=ops.RELU6),
        ops.Binary("SUB", ops.RELU, by_shifts=True),
        ops.MatMul(transpose_b=True),
        ops.Squeeze((1, -1)),
        ops.Reshape((2, -1)),
        ops.MirrorPad("SYMMETRIC"),
        ops.StridedSlice(1, 2, 4, 8, 16, offset=True),
        ops.DetectionPostProcess(num_classes=3, use_regular_nms=True, y_scale=0.5),
    ],
    ids=repr,
)
def test_an_operator_survives_a_round_trip(operator):
    content = write_model(small_graph(operations=[Operation(operator, (0, 1), (2,))]))
    assert read_model(memoryview(content)).subgraphs[0].operations[0].operator == operator


@pytest.mark.parametrize(
    "operator",
    [
        ops.Convolution(padding=((1, 0), (0, 0))),
        ops.Quantize(rounding="nearest_even"),
        ops.Clamp((0, 3)),
        ops.Identity(),
    ],
)
def test_the_writer_refuses_what_tflite_cannot_express(operator):
    with pytest.raises(InvalidArgumentError, match="cannot express"):
        write_model(small_graph(operations=[Operation(operator, (0,), (2,))]))


def test_the_subgraph_has_the_ports_and_the_signature_only_names_them():
    generated = pytest.importorskip("ai_edge_litert.schema_py_generated")
    model = generated.ModelT.InitFromPackedBuf(write_model(small_graph()), 0)
    model.signatureDefs = [signature := generated.SignatureDefT()]
    signature.signatureKey, signature.inputs, signature.outputs = (
        "serve",
        [generated.TensorMapT()],
        [generated.TensorMapT()],
    )
    signature.inputs[0].name, signature.outputs[0].name = "picture", "answer"
    for target, expected in ((3, ("answer", False)), (2, ("y", True))):
        signature.outputs[0].tensorIndex = target
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        [entry] = read_model(memoryview(builder.Output())).entry_points
        assert (entry.name, entry.input_names) == ("serve", ("picture",))
        assert (*entry.output_names, entry.stale) == expected


def test_constants_after_the_flatbuffer_are_found():
    generated = pytest.importorskip("ai_edge_litert.schema_py_generated")
    model = generated.ModelT.InitFromPackedBuf(write_model(small_graph()), 0)
    model.buffers[1].data, model.buffers[1].offset, model.buffers[1].size = None, 4096, 6
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    content = bytes(builder.Output()).ljust(4096, b"\0") + b"weight"
    assert read_model(memoryview(content)).subgraphs[0].tensors[1].data == b"weight"
    with pytest.raises(InvalidModelError, match="4096 to 4102"):
        read_model(memoryview(content[:-1]))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"outputs": (4,)}, "tensor 4, but has 4"),
        ({"operations": [tflite_operation("RELU", (-2,), (2,))]}, "tensor -2"),
        ({"tensors": [Tensor(dtype="int32", shape=(2,), data=b"1234")] * 4}, "takes 8 bytes"),
        ({"tensors": [Tensor(dtype="int32", shape=(-2,))] * 4}, "not a shape"),
        (
            {"tensors": [Tensor(dtype="int8", shape=(3, 3), quantization=QuantParams((1, 1), (0, 0), 8, 1))]},
            "2 scales along axis 1",
        ),
    ],
)
def test_damage_is_named(changes, reason):
    with pytest.raises(InvalidModelError, match=reason):
        read_model(memoryview(write_model(small_graph(**changes))))


@pytest.mark.parametrize(
    ("op", "attributes"), [("NO_SUCH", {}), ("CONV_2D", {"stride": 1}), ("CONV_2D", {"padding": "FULL"})]
)
def test_the_writer_refuses_what_the_schema_lacks(op, attributes):
    with pytest.raises(InvalidArgumentError):
        write_model(small_graph(operations=[tflite_operation(op, (), (), **attributes)]))


def test_offsets_that_share_one_large_table_are_refused():
    count = 1000
    tensors = [Tensor(dtype="int8", shape=(), name="n" * 50_000)] + [Tensor(dtype="int8", shape=())] * count
    content = bytearray(write_model(Subgraph(tensors=tensors)))
    start = content.index(struct.pack("<I", count + 1)) + 4
    (first,) = struct.unpack_from("<I", content, start)
    struct.pack_into(f"<{count}I", content, start, *(first - 4 * i for i in range(count)))
    with pytest.raises(InvalidModelError, match="far more than it has room for"):
        read_model(memoryview(content))


SMALL = write_model(small_graph())


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, len(SMALL) - 1), st.integers(0, 255)), min_size=1, max_size=6),
    st.just(len(SMALL)) | st.integers(0, len(SMALL)),
)
def test_a_mutated_file_is_refused_or_has_its_indices_in_range(edits, length):
    content = bytearray(SMALL)
    for position, value in edits:
        content[position] = value
    try:
        model = read_model(memoryview(content[:length]))
    except InvalidModelError:
        return
    for graph in model.subgraphs:
        used = [i for operation in graph.operations for i in (*operation.inputs, *operation.outputs)]
        assert all(-1 <= index < len(graph.tensors) for index in (*used, *graph.inputs, *graph.outputs))
