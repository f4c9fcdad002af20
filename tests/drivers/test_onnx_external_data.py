"""External data comes from the files that the client sent, and from nowhere else."""

import numpy as np
import pytest

from tensord_drivers import InvalidModelError, UnsupportedModelError
from tests.support.drivers import assert_same, compile_model, open_driver, run_once, source_of
from tests.support.subjects import onnx_model

onnx = pytest.importorskip("onnx")

TABLE = np.float32([1, 2, 3])
X = np.float32([10, 20, 30])


@pytest.fixture(params=["onnxruntime", "openvino"])
def driver(request):
    return open_driver(request.param)


def in_initializer():
    model = onnx_model("(float[3] x) => (float[3] y) { y = Add(x, t) }", t=TABLE)
    return model, model.graph.initializer[0]


def in_attribute():
    model = onnx_model(
        "(float[3] x) => (float[3] y) { t = Constant <value = float[3] {0,0,0}> () y = Add(x, t) }"
    )
    return model, model.graph.node[0].attribute[0].t


def in_subgraph():
    model = onnx_model("""(float[3] x) => (float[3] y) {
        c = Constant <value = bool {1}> ()
        y = If(c) <then_branch = a () => (float[3] p) <float[3] t = {0,0,0}> { p = Add(x, t) },
                   else_branch = b () => (float[3] q) { q = Neg(x) }>
    }""")
    return model, model.graph.node[1].attribute[0].g.initializer[0]


def in_function():
    model = onnx_model("""(float[3] x) => (float[3] y) { y = example.Shift(x) }
        <domain: "example", opset_import: ["" : 18]>
        Shift (a) => (b) { t = Constant <value = float[3] {0,0,0}> () b = Add(a, t) }""")
    return model, model.functions[0].node[0].attribute[0].t


PLACES = [in_initializer, in_attribute, in_subgraph, in_function]


def with_external_data(place, **entries):
    model, tensor = place()
    tensor.ClearField("raw_data")
    tensor.ClearField("float_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return model.SerializeToString()


@pytest.mark.parametrize("place", PLACES)
def test_it_is_named_and_taken_from_the_companions(driver, place):
    model = with_external_data(place, location="data/weights", offset=5, length=12)
    assert driver.companions(source_of(model)) == ["data/weights"]
    companions = {"data/weights": b"first" + TABLE.tobytes() + b"last"}
    program = compile_model(driver, model, companions=companions)
    assert_same(run_once(program, X), [X + TABLE])
    restored = compile_model(driver, model, companions=companions, exported=program.export())
    assert_same(run_once(restored, X), [X + TABLE])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("absolute", [False, True])
def test_a_file_that_was_not_sent_is_not_read(driver, place, absolute, tmp_path, monkeypatch):
    (tmp_path / "weights").write_bytes(TABLE.tobytes())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidModelError, match="did not come with the model"):
        compile_model(
            driver, with_external_data(place, location=tmp_path / "weights" if absolute else "weights")
        )


@pytest.mark.parametrize(
    "entries", [{"offset": -4}, {"offset": 13}, {"length": 13}, {"length": "many"}], ids=str
)
def test_a_range_outside_the_file_is_refused(driver, entries):
    model = with_external_data(in_initializer, location="weights", **entries)
    with pytest.raises(InvalidModelError, match="tensor 't'"):
        compile_model(driver, model, companions={"weights": TABLE.tobytes()})


def test_a_node_that_would_load_a_file_is_refused(driver):
    model = onnx_model("""(float[3] x) => (float[3] y) {
        y = com.microsoft.EPContext <embed_mode = 0, ep_cache_context = "engine"> (x)
    }""")
    with pytest.raises(UnsupportedModelError, match="loads a file"):
        compile_model(driver, model.SerializeToString())
