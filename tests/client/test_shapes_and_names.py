"""Models that no small size fits, the shapes to start from, inputs by name, and inputs with a default."""

import json

import numpy as np
import pytest

import tensord
from tensord_drivers import QuantParams
from tensord_drivers.model.description import Tensor
from tests.support import fake, needs
from tests.support.drivers import assert_same, compile_model, open_driver, run_once
from tests.support.subjects import onnx_model, tflite_model

UNIT, COARSE = QuantParams((1.0,), (0,)), QuantParams((8.0,), (0,))
SILERO = "onnx/silero_vad_multi_io_stateful.onnx"


def long_window(dtype):
    """Sums of 512 samples, 160 apart, twice over."""
    unit, coarse, bias = (UNIT, COARSE, "int32") if dtype == "int8" else (None, None, "float32")
    tensors = [
        Tensor(name="samples", dtype=dtype, shape=(1, 1, -1, 1), quantization=unit),
        Tensor.constant(np.ones((2, 1, 512, 1), dtype), unit),
        Tensor.constant(np.zeros(2, bias), unit),
        Tensor(name="sums", dtype=dtype, shape=(1, 1, -1, 2), quantization=coarse),
    ]
    window = {"padding": "VALID", "stride_h": 1, "stride_w": 160}
    return tflite_model(tensors, [("CONV_2D", [0, 1, 2], [3], window)], (0,), (3,))


def in_sevens():
    """Only a multiple of seven fits."""
    tensors = [
        Tensor(name="x", dtype="int8", shape=(-1,), quantization=UNIT),
        Tensor.constant(np.int32([-1, 7])),
        Tensor(dtype="int8", shape=(-1, 7), quantization=UNIT),
        Tensor(name="y", dtype="int8", shape=(-1, 7), quantization=UNIT),
    ]
    return tflite_model(tensors, [("RESHAPE", [0, 1], [2]), ("RELU", [2], [3])], (0,), (3,))


@pytest.mark.parametrize(("device", "dtype"), [("litert", "float32"), ("litert", "int8"), ("native", "int8")])
def test_a_window_longer_than_any_default_loads_and_runs(device, dtype):
    program = compile_model(open_driver(device), long_window(dtype))
    assert program.signatures[0].outputs[0].shape == (1, 1, -1, 2)
    for length, frames in ((1280, 5), (512, 1)):
        expected = np.full((1, 1, frames, 2), 64 if dtype == "int8" else 512, dtype)
        assert_same(run_once(program, np.ones((1, 1, length, 1), dtype)), [expected])


@pytest.mark.parametrize("device", ["litert", "native"])
def test_a_model_is_prepared_at_the_first_shape_that_fits(runtime, device):
    open_driver(device)
    model = runtime.compile(in_sevens(), device=device)
    assert (model.input().shape, model.output().shape) == ((-1,), (-1, 7))
    with pytest.raises((tensord.InvalidArgumentError, tensord.RunFailedError)):
        model(np.int8([1, 2, 3]))
    for length in (14, 70, 7):
        x = np.arange(length, dtype=np.int8) - 5
        assert_same(model(x), [np.maximum(x, 0).reshape(-1, 7)])


def test_with_a_shape_to_start_from_litert_copies_nothing():
    program = compile_model(
        open_driver("litert"), long_window("float32"), shapes={"samples": (1, 1, 1280, 1)}
    )
    [signature] = program.signatures
    assert signature.inputs[0].zero_copy
    assert signature.outputs[0].default_shape == (1, 1, 5, 2)


def test_shapes_apply_to_any_driver_and_survive_an_export(runtime):
    data = fake.model(shape=(-1, 3), commands=False, add=1)
    model = runtime.compile(data, device="fake", shapes={"data": np.array([5, 3])})
    for each in (model, runtime.import_model(model.export())):
        executor = each.create_executor()
        assert (executor.get_input().shape, executor.flops) == ((5, 3), 30)
        executor.run()
        assert executor.get_output().tolist() == [[1, 1, 1]] * 5
    assert model(np.int32([[1, 2, 3]]))[0].tolist() == [[2, 3, 4]]


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"date": (5, 3)}, "did you mean 'data'"),
        ({"data": (5, 4)}, r"takes the shape \(-1, 3\)"),
        ({"data": (-1, 3)}, "sizes from 0"),
        ({"data": "5,3"}, "shapes"),
        ((5, 3), "shapes is a dict"),
    ],
)
def test_wrong_shapes_are_named(runtime, shapes, words):
    with pytest.raises(tensord.InvalidArgumentError, match=words):
        runtime.compile(fake.model(shape=(-1, 3)), device="fake", shapes=shapes)


def test_inputs_go_by_name(runtime):
    model = runtime.compile(fake.model(add=1), device="fake")
    data, command = np.int32([1, 2, 3, 4]), np.int64([0, 0])
    assert_same(model(command=command, data=data), [data + 1])
    assert_same(model(data, command=command), [data + 1])
    with pytest.raises(tensord.InvalidArgumentError, match="also needs 'command'"):
        model(data=data)
    with pytest.raises(tensord.InvalidArgumentError, match="given twice"):
        model(data, data=data)
    with pytest.raises(tensord.NotFoundError, match="did you mean 'command'"):
        model(data, comand=command)


def test_an_input_with_a_default_can_be_left_set_and_left_again(runtime):
    open_driver("onnxruntime")
    text = """(float[4] x, float[1] gain, int64[1] k) => (float[2] y, int64[2] at)
        <float[1] gain = {2}, int64[1] k = {2}> { scaled = Mul(x, gain) y, at = TopK(scaled, k) }"""
    model = runtime.compile(onnx_model(text).SerializeToString(), batch_size=1)
    assert [port.name for port in model.inputs] == ["x"]
    assert [(port.name, port.index) for port in model.optional_inputs] == [("gain", 1), ("k", 2)]
    x = np.float32([1, 4, 3, 2])
    assert model(x)[0].tolist() == [8, 6]
    assert model(x, k=[3])[0].tolist() == [8, 6, 4]
    assert model(x, gain=[5])[0].tolist() == [20, 15]
    assert model(x)[0].tolist() == [8, 6]

    executor = model.create_executor()
    executor.set_input("x", x)
    for gain, expected in (([3], [12, 9]), ([4], [16, 12]), (None, [8, 6])):
        executor.set_input("gain", gain)
        executor.run()
        assert executor.get_output("y").tolist() == expected
        assert model(x)[0].tolist() == [8, 6]
    with pytest.raises(tensord.InvalidArgumentError, match="takes the shape"):
        executor.set_input("gain", [1, 2])


@pytest.mark.system
def test_bench_and_inspect_take_shapes_and_samples(shared_daemon, tmp_path):
    open_driver("onnxruntime")
    model = needs.corpus(SILERO)
    quick = ["bench", model, "--device=onnxruntime", "--seconds=0.01"]
    refused = shared_daemon.cli(*quick)
    assert refused.returncode
    assert "--shape" in refused.stderr
    assert (
        "inputs: input (1, 576), state (2, 1, 128), sr ()"
        in shared_daemon.cli(*quick, "--shape", "input=1x576").stdout
    )

    np.save(tmp_path / "audio.npy", np.zeros((1, 288), np.float32))
    np.savez(tmp_path / "rest.npz", sr=np.int64(8000))
    timed = shared_daemon.cli(*quick[:2], tmp_path / "audio.npy", tmp_path / "rest.npz", *quick[2:], "--json")
    assert json.loads(timed.stdout)["devices"][0]["shapes"]["input"] == [1, 288]

    (tmp_path / "sums.tflite").write_bytes(long_window("int8"))
    report = shared_daemon.cli("inspect", tmp_path / "sums.tflite", "--shape", "samples=1,1,1280,1", "--json")
    [signature] = json.loads(report.stdout)["signatures"]
    assert (signature["input_shapes"], signature["flops"]) == ([[1, 1, 1280, 1]], 2 * 5 * 2 * 512)
    layers = shared_daemon.cli(
        "bench", tmp_path / "sums.tflite", "--layers", "--seconds=0.01", "--shape=samples=1,1,672,1"
    )
    assert "inputs: samples (1, 1, 672, 1)" in layers.stdout
