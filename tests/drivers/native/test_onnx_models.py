"""Whole quantized ONNX models, beside ONNX Runtime."""

import json

import numpy as np
import pytest
from PIL import Image

from tensord_native import engine
from tensord_shm.specs import same_ports
from tests.support import expected
from tests.support.drivers import assert_same, compile_model, open_driver, run_once
from tests.support.engine.onnx_case import OnnxCase, onnx, oracle
from tests.support.needs import corpus
from tests.support.subjects import onnx_model

DETECTORS = ("detectors/yolo26n_person_256_qdq.onnx", "detectors/yolo26n_pose_256_qdq.onnx")
SQUEEZENETS = ("onnx/derived_squeezenet_qdq_int8.onnx", "onnx/derived_squeezenet_qlinear_uint8.onnx")


def planes(photo, side):
    pixels = np.asarray(Image.open(corpus(f"images/{photo}")).convert("RGB").resize((side, side)), np.float32)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


def objects(runtime, model, photo):
    pixels = np.asarray(Image.open(photo).convert("RGB"))
    with model.create_executor() as executor, runtime.allocate_frame(*pixels.shape[1::-1], "rgb") as frame:
        frame.array[...] = pixels
        executor.set_input_frame(frame)
        executor.run()
        found = executor.detections(threshold=expected.THRESHOLD)
    keys = ("index", "label", "score", "box")
    return [{key: getattr(each, key) for key in keys} | {"keypoints": each.keypoints} for each in found]


@pytest.mark.parametrize("name", [DETECTORS[1], SQUEEZENETS[1]])
def test_the_bytes_depend_on_neither_the_instruction_set_nor_the_threads(name):
    results = []
    for threads, instruction_set in enumerate(engine.instruction_sets(), 1):
        driver = open_driver("native", options={"instruction_set": instruction_set})
        program = compile_model(driver, corpus(name), threads=threads)
        results.append(
            run_once(program, planes("astronaut.png", program.signatures[0].inputs[0].shape[2]) / 255)
        )
        assert_same(results[-1], results[0])


@pytest.mark.parametrize("name", SQUEEZENETS)
def test_a_classifier_has_onnx_runtimes_ports_and_answer(driver, name):
    program, x = compile_model(driver, corpus(name)), planes("parrot.jpg", 224)[:, ::-1] - 115
    assert same_ports(program.signatures, compile_model(open_driver("onnxruntime"), corpus(name)).signatures)
    [scores], [wanted] = run_once(program, x), oracle(corpus(name).read_bytes(), [x])
    assert scores.argmax() == wanted.argmax()
    np.testing.assert_allclose(scores, wanted, atol=0.05)


@pytest.mark.parametrize("name", [pytest.param(DETECTORS[0], marks=pytest.mark.system), DETECTORS[1]])
def test_a_detector_finds_what_its_publishers_runtime_does(runtime, name):
    with runtime.compile(corpus(name), device="native") as model:
        for photo, wanted in expected.rows_of(name.removeprefix("detectors/")).items():
            found = objects(runtime, model, photo)
            for each, other in zip(found, wanted, strict=True):
                # One step of the quantization inside the pose model's head moves a point by 8 pixels.
                for point, true_point in zip(each["keypoints"], other.pop("keypoints", ()), strict=True):
                    assert true_point[2] < 0.5 or point[:2] == pytest.approx(true_point[:2], abs=17)
            expected.assert_matches(found, wanted, photo)


def test_a_model_with_dynamic_sizes_is_planned_for_each(driver):
    case = OnnxCase(0)
    x, weights = (
        case.input((1, 3, 8, 8)),
        case.apply("DequantizeLinear", *case.weights((5, 3, 3, 3))[0], axis=0),
    )
    for axis in (0, 2, 3):
        case.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
    own = case.parameters(0.5)
    y = case.apply("Conv", case.apply("DequantizeLinear", *x), weights, strides=[2, 2], auto_pad="SAME_UPPER")
    y = case.apply("DequantizeLinear", case.apply("QuantizeLinear", y, *own), *own)
    y = case.apply("Resize", y, "", case.constant([1, 1, 2, 2], "float32"))
    case.output(case.apply("QuantizeLinear", case.apply("Reshape", y, case.constant([0, 5, -1])), *own))
    program = compile_model(driver, case.model)
    assert program.signatures[0].outputs[0].shape == (-1, 5, -1)
    for shape in ((1, 3, 8, 8), (2, 3, 5, 12)):
        x = case.elements(case.dtype, shape)
        np.testing.assert_allclose(np.float32(run_once(program, x)), oracle(case.model, [x]), atol=1)


GRID = """(uint8[N, 1, H, W] x) => (float[N, 2, R, C] y)
    <float s = {1}, uint8 z = {0}, int8 wz = {0}, int8[2, 1, 8, 8] w = {WEIGHTS}, float half = {0.5},
     int64 two = {2}, int64 three = {3}, int64[1] all = {-1}, int64[2] column = {-1, 1}, int64[1] one = {1},
     TYPE start = {0}, TYPE step = {1}> {
    q = QLinearConv <strides = [8, 8]> (x, s, z, w, s, wz, s, z)
    sizes = Shape(q) height = Gather(sizes, two) width = Gather(sizes, three)
    h = Cast <to = CODE> (height) down = Range(start, h, step) rows = Cast <to = 1> (down)
    v = Cast <to = CODE> (width) across = Range(start, v, step) columns = Cast <to = 1> (across)
    plane = Shape <start = 2> (q) wanted = Concat <axis = 0> (all, plane)
    is_kept = Equal(wanted, all) chosen = Where(is_kept, one, wanted)
    centres = Add(rows, half) upright = Reshape(centres, column)
    ys = Expand(upright, chosen) xs = Expand(columns, chosen) grid = Concat <axis = 0> (xs, ys)
    offsets = DequantizeLinear(q, s, z) y = Add(offsets, grid)
}""".replace("WEIGHTS", ", ".join(["1", *"0" * 126, "1"]))


@pytest.mark.parametrize(("kind", "code"), [("int64", "7"), ("float", "1")])
def test_a_grid_that_is_counted_out_from_the_inputs_size_is_right_at_each(driver, kind, code):
    """As PyTorch exports a YOLO for any size. Older ones count in floats."""
    model = onnx_model(GRID.replace("TYPE", kind).replace("CODE", code)).SerializeToString()
    program = compile_model(driver, model)
    assert program.signatures[0].outputs[0].default_shape[0] == 1
    for shape in ((1, 1, 8, 8), (2, 1, 24, 40), (1, 1, 16, 2400)):
        x = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        assert_same(run_once(program, x), oracle(model, [x]))


@pytest.mark.system
def test_inspect_says_that_a_model_is_float_and_how_to_quantize_it(shared_daemon):
    pytest.importorskip("onnxruntime")
    report = json.loads(shared_daemon.cli("inspect", corpus("onnx/mnist_float.onnx"), "--json").stdout)
    assert "it is float" in report["devices"]["native"] and "tensord quantize" in report["devices"]["native"]


@pytest.mark.system
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("form", "weights"), [("QDQ", "QInt8"), ("QOperator", "QUInt8")])
def test_what_onnx_runtimes_quantizer_makes_of_a_detector_finds_the_same_objects(
    runtime, tmp_path, form, weights
):
    pytest.importorskip("onnxruntime").disable_telemetry_events()
    quantization = pytest.importorskip("onnxruntime.quantization")
    name, path = "derived_yolov8n_640_float.onnx", tmp_path / "quantized.onnx"
    nodes = onnx.load(corpus(f"detectors/{name}")).graph.node
    head = [node.name for node in nodes if node.name.startswith("/model.22/") and "/cv" not in node.name]

    class Photos(quantization.CalibrationDataReader):
        left = ({"images": planes(photo, 640) / 255} for photo in ("pets.jpg", "astronaut.png", "coffee.png"))

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(
        corpus(f"detectors/{name}"),
        path,
        Photos(),
        quant_format=quantization.QuantFormat[form],
        per_channel=form == "QDQ",
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType[weights],
        nodes_to_exclude=head,
    )
    with runtime.compile(path, device="native") as model:
        for photo, wanted in expected.rows_of(name).items():
            expected.assert_matches(objects(runtime, model, photo), wanted, photo)
