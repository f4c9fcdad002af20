"""Each kind of model becomes one that `native` and its stock runtime run, or is refused."""

import zipfile

import numpy as np
import pytest

import tensord
from tensord_daemon.logs import printable_lines
from tensord_drivers.formats.tflite.writer import write_model
from tensord_drivers.model import operators as ops
from tests.support.descriptions import Described
from tests.support.drivers import compile_model, open_driver, run_once
from tests.support.in_process import interpreter, onnx_session
from tests.support.needs import corpus
from tests.support.quantizing import noise, onnx_file, perceptron, quantized, saved


def on_native(path, *inputs):
    return run_once(compile_model(open_driver("native"), path), *inputs)[0]


def on_litert(path, array, **keywords):
    loaded = interpreter(path, **keywords)
    loaded.set_tensor(loaded.get_input_details()[0]["index"], array)
    loaded.invoke()
    return loaded.get_tensor(loaded.get_output_details()[0]["index"])


def on_onnx_runtime(path, array):
    session = onnx_session(path)
    return session.run(None, {session.get_inputs()[0].name: array})[0]


def assert_near(actual, wanted):
    assert np.linalg.norm(actual - wanted) < 0.06 * np.linalg.norm(wanted)


def convolutions(path):
    """Positive weights on positive inputs give the sums that saturate ONNX Runtime's kernels for signed weights."""
    nodes = "a = Conv(x, u, bias) b = Relu(a) c = Flatten(b) d = MatMul(c, w) y = Add(d, row)"
    constants = {
        "u": 1 + noise(8, 16, 1, 1) / 9,
        "bias": noise(8),
        "row": noise(1, 6),
        "w": noise(128, 6, seed=1),
    }
    return onnx_file(path, nodes, "float[1,16,4,4] x", "float[1,6] y", **constants)


def store_dynamically(path, **options):
    open_driver("onnxruntime")
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(path, path, weight_type=QuantType.QUInt8, **options)


def store_in_float16(path):
    import onnx

    model = onnx.load(path)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f2"), tensor.name)
        )
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(model, path)


def store_externally(path):
    import onnx

    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)


@pytest.mark.parametrize(
    "store",
    [
        str,
        store_dynamically,
        lambda path: store_dynamically(path, per_channel=True),
        store_in_float16,
        store_externally,
    ],
    ids=["float32", "dynamic", "dynamic for each channel", "float16", "external"],
)
def test_an_onnx_model_in_any_form_is_right_on_both_runtimes(tmp_path, store):
    model, inputs = (
        convolutions(tmp_path / "m.onnx"),
        np.random.default_rng(0).random((41, 16, 4, 4), np.float32),
    )
    wanted = on_onnx_runtime(model, inputs[:1])
    store(model)
    report = quantized(model, saved(tmp_path / "x.npy", inputs[1:]), output=(output := tmp_path / "q.onnx"))
    assert (report.layers, report.float_layers, report.calibration_samples) == (2, [], 20)
    pytest.importorskip("onnx").checker.check_model(output, full_check=True)
    assert_near(on_native(output, inputs[:1]), wanted)
    assert_near(on_onnx_runtime(output, inputs[:1]), wanted)


def test_a_model_that_counts_out_its_grid_is_fixed_to_the_shape_of_the_samples(tmp_path):
    nodes = """a = Conv(x, w) sizes = Shape(a) width = Gather(sizes, last) columns = Range(zero, width, one)
        grid = Cast <to = 1> (columns) y = Add(a, grid)"""
    numbers = {"last": np.array(3), "zero": np.array(0), "one": np.array(1), "w": noise(2, 3, 3, 3)}
    model = onnx_file(tmp_path / "m.onnx", nodes, "float[n,3,h,w] x", "float[n,2,r,c] y", **numbers)
    samples, output = saved(tmp_path / "x.npy", noise(20, 3, 8, 12)), tmp_path / "q.onnx"
    quantized(model, samples, output=output)
    assert_near(on_native(output, noise(1, 3, 8, 12)), on_onnx_runtime(model, noise(1, 3, 8, 12)))
    with pytest.raises(tensord.UnsupportedModelError, match="samples of one shape"):
        quantized(model, samples, saved(tmp_path / "other.npy", noise(3, 9, 9)), output=output)


def test_a_tflite_model_with_branches_and_a_float_island_is_exact_on_the_reference_kernels(tmp_path):
    made = Described()

    def dense(x, size, seed):
        weights, bias = noise(8, size, seed=seed), noise(8)
        weights[0] = 0  # A dead channel, of which only the bias is left.
        return made.apply(ops.FullyConnected(), x, made.constant(weights, "f4"), made.constant(bias, "f4"))

    a = dense(made.input((1, 8)), 8, 1)
    silu = made.apply(ops.Binary("MUL"), a, made.apply(ops.Unary("LOGISTIC"), a))
    shifted = made.apply(ops.Binary("ADD"), silu, made.constant(noise(8), "f4"))
    joined = made.apply(ops.Concatenate(axis=1), shifted, made.apply(ops.Unary("NEG"), a), silu)
    (model := tmp_path / "m.tflite").write_bytes(write_model(made.settled(dense(joined, 24, 2))))
    report = quantized(
        model, saved(tmp_path / "x.npy", noise(80, 8)), output=(output := tmp_path / "q.tflite")
    )
    assert report.float_operators == ["NEG"]
    x, resolvers = noise(1, 8, seed=5), pytest.importorskip("ai_edge_litert.interpreter").OpResolverType
    assert_near(on_litert(output, x), on_litert(model, x))
    exact = on_litert(output, x, experimental_op_resolver_type=resolvers.BUILTIN_REF)
    np.testing.assert_array_equal(on_native(output, x), exact)


def test_the_keyword_model_loses_at_most_one_point(tmp_path):
    [port] = interpreter(corpus("tflite/mlperf_kws_dscnn_int8.tflite")).get_input_details()
    scale, zero_point = port["quantization"]
    stored = np.fromfile(corpus("samples/kws01/features_1000x49x10_int8.bin"), np.int8)
    features = (stored.reshape(-1, 1, 49, 10, 1).astype(np.float32) - zero_point) * scale
    truth = np.loadtxt(corpus("samples/kws01/y_labels.csv"), int, delimiter=",", usecols=2)
    model, output = corpus("tflite/mlperf_kws_dscnn_float_io.tflite"), tmp_path / "q.tflite"
    report = quantized(model, saved(tmp_path / "x.npy", features), output=output, max_samples=200)
    assert report.held_out.measure == "top-1"
    batch = features[:, 0]
    before, after = (
        np.sum(run_once(compile_model(open_driver(device), path), batch)[0].argmax(axis=1) == truth)
        for device, path in (("litert", model), ("native", output))
    )
    assert after >= before - 10 > 850


def test_a_tflite_model_keeps_its_own_metadata(tmp_path, runtime):
    model, output = corpus("tflite/mobilenet_v1_0.25_224_float_metadata.tflite"), tmp_path / "q.tflite"
    quantized(model, corpus("images"), output=output, max_samples=8, agreement=0)
    with zipfile.ZipFile(model) as before, zipfile.ZipFile(output) as after:
        assert after.namelist() == [*before.namelist(), "tensord.json"]
        assert all(after.read(name) == before.read(name) for name in before.namelist())
    served = runtime.compile(output)
    assert (served.device, served.metadata) == ("native", runtime.compile(model).metadata)


def with_an_outlier(tmp_path, factor):
    """Eight layers. The fifth passes on one value that is `factor` times the rest, and that the sixth ignores."""
    weights = {f"w{at}": np.linalg.qr(noise(8, 8, seed=at))[0] for at in range(8)}
    weights["w4"][:, 0] *= factor
    weights["w5"][0] = 0
    nodes = " ".join(f"t{at + 1} = MatMul(t{at}, w{at})" for at in range(8))
    model = onnx_file(tmp_path / "m.onnx", nodes, "float[1,8] t0", "float[1,8] t8", **weights)
    return model, saved(tmp_path / "x.npy", noise(40, 8))


@pytest.fixture
def fragile(tmp_path):
    return with_an_outlier(tmp_path, 1000)


def test_raw_outputs_must_be_nearer_than_a_cosine_of_90_percent(tmp_path):
    model, samples = with_an_outlier(tmp_path, 40)
    lax = quantized(model, samples, output=tmp_path / "lax.onnx", agreement=0.9)
    assert lax.held_out.agreement < 0.99
    assert quantized(model, samples, output=tmp_path / "q.onnx").held_out.agreement >= 0.99


def test_the_layers_that_hurt_are_found_and_left_in_float(fragile, tmp_path):
    report = quantized(*fragile, output=(output := tmp_path / "q.onnx"))
    assert report.float_layers == ["MatMul#4", "MatMul#5"]
    assert_near(on_native(output, noise(1, 8)), on_onnx_runtime(fragile[0], noise(1, 8)))


def test_short_of_the_agreement_an_existing_output_stays_as_it_was(fragile, tmp_path):
    (output := tmp_path / "q.onnx").write_text("the last good one")
    with pytest.raises(
        tensord.RunFailedError,
        match=r"(?s)nothing was written.*Measured: (99\.\d%) .* cosine .* 2 most sensitive of its 8 layers"
        r".*Needed: 100%.*if \1 is enough for you, give a lower --agreement",
    ) as refusal:
        quantized(*fragile, output=output, agreement=1)
    assert len(printable_lines(str(refusal.value))) == len(str(refusal.value).splitlines())
    assert output.read_text() == "the last good one"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "q.onnx", "x.npy"]


def test_samples_in_which_a_detector_finds_nothing_prove_nothing(tmp_path):
    samples = saved(tmp_path / "x.npy", 0.5 + noise(8, 320, 320, 3) / 999)
    with pytest.raises(tensord.InvalidArgumentError, match="finds nothing in any of the 8 samples"):
        quantized(corpus("detectors/yolov8n_320_dynamic_range.tflite"), samples, output=tmp_path / "q.tflite")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tflite/mlperf_kws_dscnn_int8.tflite", "already quantized"),
        ("tflite/mobilenet_v1_0.25_128_uint8.tflite", "already quantized"),
        ("onnx/derived_squeezenet_qdq_int8.onnx", "already quantized"),
        ("onnx/derived_squeezenet_qlinear_uint8.onnx", "already quantized"),
        ("tflite/lstm_mnist_float.tflite", "keeps state.*UNIDIRECTIONAL_SEQUENCE_LSTM"),
        ("tflite/multi_signature_float.tflite", "several signatures"),
        ("images/owl.jpg", "neither an ONNX nor a TFLite file"),
    ],
)
def test_a_model_that_cannot_be_quantized_is_refused(tmp_path, name, message):
    with pytest.raises(tensord.Error, match=message):
        quantized(corpus(name), corpus("images"), output=tmp_path / "q")


def test_an_operator_that_native_lacks_is_named(tmp_path):
    model, samples = perceptron(tmp_path / "m.onnx", "Hardmax"), saved(tmp_path / "x.npy", noise(8, 8))
    with pytest.raises(
        tensord.UnsupportedModelError, match="cannot be quantized: native does not run Hardmax"
    ):
        quantized(model, samples, output=tmp_path / "q.onnx")


def test_a_model_that_branches_is_refused(tmp_path):
    branch = "branch () => (float[1,8] z) { z = Neg(x) }"
    nodes = f"y = If <then_branch = {branch}, else_branch = {branch}> (flag)"
    model = onnx_file(tmp_path / "m.onnx", nodes, "float[1,8] x, bool flag", "float[1,8] y")
    with pytest.raises(tensord.UnsupportedModelError, match="the operator If cannot be quantized"):
        quantized(model, tmp_path, output=tmp_path / "q.onnx")


@pytest.mark.parametrize(
    "option", [{"threshold": 0.3}, {"scale": 0.5}, {"pad": 1}, {"size": (8, 8)}, {"filter": "area"}]
)
def test_an_option_that_would_have_no_effect_is_refused(tmp_path, option):
    model, samples = perceptron(tmp_path / "m.onnx"), saved(tmp_path / "x.npy", noise(8, 8))
    with pytest.raises(tensord.InvalidArgumentError, match=f"--{next(iter(option))}.* for "):
        quantized(model, samples, output=tmp_path / "q.onnx", **option)


def test_the_output_is_never_an_input(tmp_path):
    model, samples = perceptron(tmp_path / "m.onnx"), saved(tmp_path / "x.npy", noise(8, 8))
    store_externally(model)
    (tmp_path / "link.onnx").symlink_to(model)
    (tmp_path / "twin.onnx").hardlink_to(model)
    for name, message in {
        **dict.fromkeys(("m.onnx", "link.onnx", "twin.onnx", "weights"), "is the model itself"),
        "x.npy": "is one of the samples",
        ".": "is no file",
        "q.tflite": "should end in .onnx",
        "absent/q.onnx": "cannot write to the folder",
    }.items():
        with pytest.raises(tensord.InvalidArgumentError, match=message):
            quantized(model, samples, output=tmp_path / name)
