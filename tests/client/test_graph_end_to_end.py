"""Built graphs through a real daemon."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensord
from tests.support.graph_cases import trial
from tests.support.graphs import Sketch, quantized_network, run_tflite
from tests.support.needs import ROOT, corpus

# The tests move XDG_CACHE_HOME, and would download the weights again on every run.
HF_HOME = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))


@pytest.fixture
def litert():
    pytest.importorskip("ai_edge_litert")
    return "litert"


@pytest.mark.parametrize(
    ("op", "reals"),
    [("CONV2D", "float32"), ("LAYER_NORM", "float16"), ("TOP_K", "int8"), ("SLICE", "float32")],
)
def test_an_operation_matches_numpy(runtime, litert, op, reals):
    case = trial(op, 0, reals, dynamic=True)
    with runtime.compile(case.graph, device=litert) as model:
        case.check(model(*case.feeds))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_native_gives_the_bytes_of_the_reference_kernels(runtime, dtype):
    graph, image = quantized_network(dtype, seed=7)
    assert all(runtime.available_operations(graph, "native"))
    with runtime.compile(graph, device="native") as model:
        for ours, reference in zip(model(image), run_tflite(runtime.lower(graph), [image]), strict=True):
            np.testing.assert_array_equal(ours, reference, strict=True)


def dense():
    sketch = Sketch()
    weights = sketch.constant([[1, 2, 3], [4, 5, 6]], "float32")
    return sketch.finish(
        sketch.op("FULL_CONNECTION", [sketch.input([-1, 3], name="x"), weights], [-1, 2], name="y")
    )


def test_results_and_cost_follow_a_resize(runtime, litert):
    with runtime.compile(dense(), device=litert) as model, model.create_executor() as executor:
        assert [(port.name, port.shape) for port in (*model.inputs, *model.outputs)] == [
            ("x", (-1, 3)),
            ("y", (-1, 2)),
        ]
        assert executor.flops == 2 * 6
        small = executor.memory_usage
        executor.set_input("x", np.ones((10_000, 3), np.float32))
        executor.run()
        assert executor.get_output("y").tolist() == [[6, 15]] * 10_000
        assert executor.flops == 2 * 6 * 10_000
        assert executor.memory_usage > small + 10_000 * 4 * 3


def test_a_compiled_graph_is_restored_on_a_new_connection(runtime):
    graph, image = quantized_network("int8", 0)
    model = runtime.compile(graph)
    before = model(image)
    runtime._session.control._connection.interrupt()
    runtime.devices()
    np.testing.assert_array_equal(model(image)[0], before[0])


def test_a_graph_can_be_saved_or_exported(runtime, litert, tmp_path):
    path = tmp_path / "dense.tflite"
    path.write_bytes(runtime.lower(dense()))
    blob = runtime.compile(dense(), device=litert).export()
    for model in (runtime.compile(path, device=litert), runtime.import_model(blob)):
        assert model(np.float32([[1, 0, 1]]))[0].tolist() == [[4, 10]]


def test_compiling_succeeds_exactly_when_every_operation_is_available(runtime, litert):
    sketch, q = Sketch(), tensord.QuantParams([0.125], [0])
    x = sketch.input([4], "int8", quantization=q)
    for op in ("RELU", "RELU6"):
        x = sketch.op(op, [x], [4], "int8", quantization=q)
    graph = sketch.finish(sketch.op("CAST", [x], [4], "uint32"))
    assert runtime.available_operations(graph, "native") == [True, True, False]
    with pytest.raises(tensord.UnsupportedModelError, match="CAST"):
        runtime.compile(graph, device="native")
    assert runtime.available_operations(graph, litert) == [True] * 3
    assert runtime.compile(graph).device == litert


def test_compile_names_the_operation_and_tensors_whose_shapes_do_not_fit(runtime):
    sketch = Sketch()
    graph = sketch.finish(sketch.op("ADD", [sketch.input([2], name="a"), sketch.input([3], name="b")], [3]))
    with pytest.raises(tensord.InvalidModelError, match=r"operation 0 \(ADD\).*broadcast.*'a'.*'b'"):
        runtime.compile(graph)
    with pytest.raises(tensord.InvalidStateError, match="not finished"):
        runtime.compile(tensord.Graph())


@pytest.mark.system
def test_the_resnet18_example_names_the_macaw_and_has_the_published_cost(shared_daemon, litert, tmp_path):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("safetensors")
    saved = tmp_path / "resnet18.tflite"
    arguments = [corpus("images/parrot.jpg"), "--labels", corpus("labels/imagenet_1001.txt"), "--save", saved]
    lines = subprocess.check_output(
        [sys.executable, ROOT / "client/examples/resnet18_from_graph.py", *arguments],
        env=shared_daemon.env | {"HF_HOME": HF_HOME},
        text=True,
    ).splitlines()
    assert lines[0].endswith("macaw")
    assert float(lines[-1].split()[0]) == pytest.approx(1.81, rel=0.02)
    assert run_tflite(saved.read_bytes(), [np.zeros((2, 224, 224, 3), np.float32)], reference=False)[
        0
    ].shape == (2, 1000)
