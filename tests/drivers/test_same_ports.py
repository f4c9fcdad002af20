"""A file has the same ports on every device, whatever it claims about them."""

import msgspec
import numpy as np
import pytest

from tensord_drivers import QuantParams
from tensord_drivers.model.description import Tensor
from tensord_shm.specs import same_ports
from tests.support.drivers import assert_same, compile_model, open_driver, run_once
from tests.support.subjects import onnx_model, tflite_model, to_mnn

TFLITE_DEVICES = ["native", "litert", "openvino"]
A, B = np.int8([[1, -2], [3, 4], [-5, 6]]), np.int8([[2, 2], [7, -1], [0, 9]])


def difference_and_sum(batch, output_batch):
    """The inputs a and b, and the outputs relu(a - b) and a + b."""
    shapes = {"a": batch, "b": batch, "inner": output_batch, "sum": output_batch, "relu": output_batch}
    unit = QuantParams((1.0,), (0,))
    tensors = [Tensor(name=name, dtype="int8", shape=(n, 2), quantization=unit) for name, n in shapes.items()]
    return tflite_model(
        tensors, [("SUB", [0, 1], [2]), ("ADD", [0, 1], [3]), ("RELU", [2], [4])], (0, 1), (4, 3)
    )


def with_signature(data, inputs, outputs):
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    flatbuffers = pytest.importorskip("flatbuffers")

    def tensor_map(name, index):
        entry = schema.TensorMapT()
        entry.name, entry.tensorIndex = name, index
        return entry

    model, signature = schema.ModelT.InitFromPackedBuf(data), schema.SignatureDefT()
    signature.signatureKey = "serving_default"
    signature.inputs, signature.outputs = (
        [tensor_map(*port) for port in side.items()] for side in (inputs, outputs)
    )
    model.signatureDefs = [signature]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def ports(program):
    [signature] = program.signatures
    return [msgspec.structs.replace(port, zero_copy=False) for port in signature.inputs + signature.outputs]


@pytest.mark.parametrize("device", TFLITE_DEVICES)
@pytest.mark.parametrize(
    ("outputs", "names"),
    [({"total": 3, "gap": 4}, ["gap", "total"]), ({"gap": 2, "total": 3}, ["relu", "total"])],
    ids=["in another order", "pointing at an inner tensor"],
)
def test_the_subgraph_has_the_ports_and_a_signature_only_names_them(device, outputs, names):
    model = with_signature(difference_and_sum(3, 3), {"second": 1, "first": 0}, outputs)
    program = compile_model(open_driver(device), model)
    assert [port.name for port in ports(program)] == ["first", "second", *names]
    assert ports(program) == ports(compile_model(open_driver("native"), model))
    assert_same(run_once(program, A, B), [np.maximum(A - B, 0), A + B])


@pytest.mark.parametrize("device", TFLITE_DEVICES)
def test_a_tflite_output_that_grows_with_the_batch_is_dynamic_though_the_file_denies_it(device):
    program = compile_model(open_driver(device), difference_and_sum(-1, 1))
    assert [port.shape for port in ports(program)] == [(-1, 2)] * 4
    assert_same(run_once(program, A, B), [np.maximum(A - B, 0), A + B])


@pytest.mark.parametrize("device", ["onnxruntime", "openvino", "mnn"])
def test_so_is_an_onnx_output(device, tmp_path):
    driver = open_driver(device)
    model = onnx_model("(float[N, 2] x) => (float[1, 2] y) { y = Neg(x) }").SerializeToString()
    program = compile_model(driver, to_mnn(model, tmp_path) if device == "mnn" else model)
    assert [port.shape for port in ports(program)] == [(-1, 2)] * 2
    assert_same(run_once(program, np.float32(A)), [np.float32(-A)])


@pytest.mark.parametrize("device", ["native", "openvino"])
@pytest.mark.parametrize("claim", ["N, 2, H, W", "1, 2, 5, 5", "?, ?, ?, ?"])
def test_a_dynamic_onnx_file_has_the_ports_that_onnxruntime_gives_it(device, claim):
    """A size of 1 is too small for its window."""
    model = onnx_model(f"""(uint8[N, 1, A, B] x) => (uint8[{claim}] y)
        <float s = {{1}}, uint8 z = {{0}}, int8 wz = {{0}}, int8[2, 1, 2, 2] w = {{1, 1, 1, 1, 1, 0, 0, 1}}>
        {{ y = QLinearConv(x, s, z, w, s, wz, s, z) }}""").SerializeToString()
    program, reference = (compile_model(open_driver(name), model) for name in (device, "onnxruntime"))
    assert same_ports(program.signatures, reference.signatures)
    x = np.arange(24, dtype=np.uint8).reshape(2, 1, 3, 4)
    assert_same(run_once(program, x), run_once(reference, x))
