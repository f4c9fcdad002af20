"""The stand-in for ONNX Runtime's InferenceSession, with the real one as the oracle."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from tensord import compat
from tests.support import needs
from tests.support.interrupts import Interrupter
from tests.support.subjects import dense, onnx_dense, onnx_model, sample
from tests.support.twins import Twins, noise

pytestmark = pytest.mark.usefixtures("found")

CPU = "CPUExecutionProvider"
METADATA = "producer_name graph_name domain description graph_description version custom_metadata_map"


@pytest.fixture
def modules():
    return Twins(compat.onnxruntime, pytest.importorskip("onnxruntime"))


def description(session):
    sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return (
        [[(each.name, each.type, each.shape) for each in side] for side in sides],
        [getattr(session.get_modelmeta(), name) for name in METADATA.split()[:-1]],
        sorted(session.get_modelmeta().custom_metadata_map.items()),
        session.get_providers(),
        session.get_provider_options(),
    )


def on_one_thread(module, model, level="ORT_ENABLE_ALL"):
    options = module.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = getattr(module.GraphOptimizationLevel, level)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return module.InferenceSession(model, sess_options=options, providers=[(CPU, {})])


def run_on_noise(session):
    dtypes = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(uint8)": "uint8"}
    feed = {}
    for port in session.get_inputs():
        shape = [n if isinstance(n, int) else 64 if axis else 1 for axis, n in enumerate(port.shape)]
        feed[port.name] = noise(dtypes[port.type], shape)
    return session.run(None, feed)


def test_ports_metadata_and_the_ways_to_call_run(modules):
    model = onnx_model(
        """(float[batch, ?, 2] x, int64 k) => (float[batch, ?, ?] y, double[batch, n, 2] z, int64 twice) {
            y = Neg(x)
            z = Cast <to = 11> (x)
            twice = Add(k, k)
        }"""
    )
    model.producer_name, model.domain, model.doc_string, model.model_version = (
        "me",
        "org.example",
        "a test",
        7,
    )
    model.graph.doc_string = "its graph"
    model.metadata_props.add(key="character", value="é\n文\n" * 5000)
    twins = modules.make(lambda module: module.InferenceSession(model.SerializeToString(), providers=[CPU]))
    twins.agree(description)
    twins.agree(lambda it: (it.get_inputs()[0].shape.clear(), description(it)))
    x, k = noise("float32", (2, 3, 2)), np.array(4)
    for names, feed in (
        (None, {"x": x, "k": k}),
        ([], {"k": k, "x": x[:1, ::-1]}),
        (("twice", "y"), {"x": x.tolist(), "k": k}),
        (["z"], {"x": x[:0], "k": np.array([4])}),
    ):
        twins.agree(lambda it, names=names, feed=feed: it.run(output_names=names, input_feed=feed))
    twins.agree(lambda it: [it.run(["y"], {"x": each, "k": k}) for each in (x, x + 1)])


def test_an_input_with_a_default_is_set_for_one_run(modules):
    text = "(float[2] x, float[2] gain) => (float[2] y) { y = Mul(x, gain) }"
    model = onnx_model(text, gain=np.float32([2, 3])).SerializeToString()
    twins, x = modules.make(lambda module: module.InferenceSession(model)), np.float32([1, 10])
    twins.agree(description)
    for feed in ({"x": x}, {"x": x, "gain": x}, {"x": x}):
        twins.agree(lambda it, feed=feed: it.run(None, feed))


def test_misuse_raises_the_same_kinds_of_exception(modules, tmp_path):
    model, x = onnx_dense(), sample(0, "float32")
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "page.onnx").write_text("<!DOCTYPE html><html></html>")
    for source in (
        tmp_path / "absent.onnx",
        tmp_path / "empty.onnx",
        str(tmp_path / "page.onnx"),
        b"",
        model[:-20],
        onnx_dense(last="example.Unknown"),
        3,
    ):
        modules.refuse(lambda module, source=source: module.InferenceSession(source))
    modules.refuse(lambda module: module.SessionOptions().get_session_config_entry("absent"))
    modules.refuse(lambda module: setattr(module.SessionOptions(), "threads", 1))

    twins = modules.make(lambda module: module.InferenceSession(model))
    for names, feed in (
        (None, {}),
        (None, {"x": x, "other": x}),
        (["other"], {"x": x}),
        ("y", {"x": x}),
        *((None, {"x": wrong}) for wrong in (x.astype(np.float64), x[0], x[:, 1:], 1.0, np.float32(1))),
    ):
        twins.refuse(lambda it, names=names, feed=feed: it.run(names, feed))
    twins.agree(lambda it: it.run(None, {"x": x}))

    def terminated(module):
        options = module.RunOptions()
        options.terminate = True
        module.InferenceSession(model).run(None, {"x": x}, options)

    modules.refuse(terminated)
    adder = onnx_model("(float[a] x, float[b] y) => (float[?] z) { z = Add(x, y) }").SerializeToString()
    modules.refuse(lambda module: module.InferenceSession(adder).run(None, {"x": x[0, :2], "y": x[0, :3]}))


def test_the_options_have_the_same_defaults(modules):
    for kind in ("SessionOptions", "RunOptions"):
        names = [name for name in getattr(compat.onnxruntime, kind).__slots__ if name[0] != "_"]
        values = modules.make(lambda m, kind=kind: getattr(m, kind)())
        for name in filter(partial(hasattr, values.real), names):  # Older releases lack some.
            values.agree(lambda it, name=name: getattr(getattr(it, name), "value", getattr(it, name)))
    modules.agree(
        lambda module: (module.__version__, module.get_device(), module.get_available_providers()[-1])
    )


@pytest.mark.system
@pytest.mark.parametrize("level", ["ORT_ENABLE_ALL", "ORT_DISABLE_ALL"])
def test_a_quantized_model_gives_the_runtimes_own_numbers(modules, level):
    """Even where its 8-bit products saturate, which the daemon prevents for other clients."""
    path = needs.corpus("onnx/derived_squeezenet_qdq_int8.onnx")
    modules.make(lambda module: on_one_thread(module, path, level)).agree(run_on_noise)


@pytest.mark.system
@pytest.mark.parametrize("name", ["mnist_float", "squeezenet_float16", "yunet_n_dynamic"])
def test_real_models_have_the_same_ports_and_numbers(modules, name):
    twins = modules.make(lambda module: on_one_thread(module, needs.corpus(f"onnx/{name}.onnx")))
    twins.agree(description)
    twins.agree(run_on_noise)


def test_threads_run_one_session_at_once():
    session = compat.InferenceSession(onnx_dense())
    inputs = [sample(seed, "float32", 1 + seed % 3) for seed in range(60)]
    with ThreadPoolExecutor(3) as pool:
        for x, (y,) in zip(inputs, pool.map(lambda x: session.run(None, {"x": x}), inputs), strict=True):
            assert np.array_equal(y, dense(x))


def test_a_provider_without_a_device_is_an_error_even_before_the_cpus():
    model = onnx_dense()
    for providers in (["CUDAExecutionProvider"], [("CUDAExecutionProvider", {"device_id": 0}), CPU]):
        with pytest.raises(ValueError, match="no device with the target CUDAExecutionProvider"):
            compat.InferenceSession(model, providers=providers)
    for providers in ([CPU, "CUDAExecutionProvider"], ["AzureExecutionProvider", CPU]):
        assert compat.InferenceSession(model, providers=providers).get_providers() == [CPU]


def test_what_is_not_supported_says_so():
    ort, model = compat.onnxruntime, onnx_dense()
    session = ort.InferenceSession(model)
    for action in (
        lambda: session.io_binding(),
        lambda: session.run_async,
        lambda: ort.OrtValue.ortvalue_from_numpy(np.zeros(1)),
        lambda: ort.get_ep_devices(),
        lambda: ort.SessionOptions().register_custom_ops_library("libops.so"),
        lambda: ort.SessionOptions().add_session_config_entry("session.disable_quant_qdq", "1"),
        lambda: ort.InferenceSession(model, ort.SessionOptions(enable_profiling=True)),
        lambda: ort.InferenceSession(model, disabled_optimizers=["ConstantFolding"]),
        lambda: ort.InferenceSession(b"\x14\0\0\0ORTM"),
    ):
        with pytest.raises(NotImplementedError, match="tensord's stand-in does not support"):
            action()
    assert not hasattr(session, "io_binding")


@pytest.mark.system
def test_an_interrupt_at_any_line_leaves_the_session_usable():
    session = compat.InferenceSession(onnx_dense())
    seeds = iter(range(10**6))

    def use():
        x = sample(next(seeds), "float32")
        assert np.array_equal(session.run(None, {"x": x})[0], dense(x))

    use()
    interrupter = Interrupter("line")
    while interrupter.attempt(use):
        use()
    assert len(interrupter.places) > 100
