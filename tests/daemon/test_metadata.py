"""A model says what it wants once, and every client goes by what the daemon settles."""

import json

import numpy as np
import pytest

import tensord
from tensord_daemon.bridges.web import photos
from tensord_daemon.cameras.process.models import CameraModel
from tensord_daemon.config import CameraTable
from tensord_drivers.formats.metadata.files import with_metadata
from tests.support import heads, subjects
from tests.support.constant_models import constant_onnx
from tests.support.heads import HEIGHT, LABELS, PREDICTIONS, SCENE, WIDTH, assert_scene

SIDECAR = f"task: detect\nstride: 32\nimgsz: [{HEIGHT}, {WIDTH}]\nnames:\n  0: ant\n  1: bee\n  2: wasp\n"


@pytest.fixture(scope="module")
def runtime(shared_daemon):
    pytest.importorskip("onnxruntime")
    with tensord.connect(shared_daemon.runtime_dir) as connected:
        yield connected


@pytest.fixture
def yolo(tmp_path):
    (tmp_path / "yolo.onnx").write_bytes(constant_onnx(heads.yolov8(PREDICTIONS)))
    return tmp_path / "yolo.onnx"


def run_on_frame(runtime, model, width=WIDTH, height=HEIGHT):
    executor = model.create_executor()
    executor.set_input_frame(runtime.allocate_frame(width, height, "rgb"))
    executor.run()
    return executor


def test_what_a_caller_says_belongs_to_its_handle_and_its_export(runtime, yolo, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(LABELS))
    plain, told = (
        runtime.compile(yolo),
        runtime.compile(yolo, labels=tmp_path / "names.txt", fit="top_left", pad=0),
    )
    shape = (1, 3, HEIGHT, WIDTH)
    custom = {
        "scale": (1 / 255,),
        "channel_order": "rgb",
        "task": "detect",
        "decoder": "yolov8",
        "input_shape": shape,
    }
    assert plain.metadata == tensord.Metadata(fit="letterbox", pad=114, **custom)
    assert told.metadata == tensord.Metadata(labels=LABELS, fit="top_left", pad=0, **custom)
    assert runtime.import_model(told.export()).metadata == told.metadata

    tall = [run_on_frame(runtime, model, WIDTH, 2 * HEIGHT).detections()[0] for model in (plain, told)]
    assert [(each.label, each.box) for each in tall] == [
        ("2", (0, 128, 80, 400)),
        ("owl", (80, 128, 240, 400)),
    ]


def test_the_first_that_speaks_wins_and_inspect_says_who(start_daemon, tmp_path):
    pytest.importorskip("onnxruntime")
    properties = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}
    (tmp_path / "yolo.onnx").write_bytes(constant_onnx(heads.yolov8(PREDICTIONS), properties=properties))
    (tmp_path / "metadata.yaml").write_text(SIDECAR)
    daemon = start_daemon(
        f'[models.yolo]\nmodel_path = "{tmp_path}/yolo.onnx"\nscale = 0.5\nfit = "top_left"\nexport = true\n'
        f'[models.listed]\nmodel_path = "{tmp_path}/yolo.onnx"\nlabels = ["a", "b", "c"]\n'
        f'[models.numbered]\nmodel_path = "{tmp_path}/yolo.onnx"\nlabels = {{ 2 = "c", 0 = "a", 1 = "b" }}'
    )
    for name in ("listed", "numbered"):
        assert daemon.connect().open(name).metadata.labels == ("a", "b", "c")
    report = json.loads(daemon.cli("inspect", "yolo", "--json").stdout)
    assert {name: (report["metadata"][name], origin) for name, origin in report["origins"].items()} == {
        "scale": ([0.5], "the configuration"),
        "fit": ("top_left", "the configuration"),
        "channel_order": ("bgr", "ONNX's metadata"),
        "labels": (["ant", "bee", "wasp"], "metadata.yaml"),
        "task": ("detect", "metadata.yaml"),
        "pad": (114, "the convention of yolov8"),
        "decoder": ("yolov8", "the outputs"),
        "input_shape": ([1, 3, HEIGHT, WIDTH], "the input"),
    }
    assert "pad 114 the convention of yolov8" in " ".join(daemon.cli("inspect", "yolo").stdout.split())

    runtime = daemon.connect()
    opened, compiled = (
        runtime.open("yolo", fit="stretch"),
        runtime.compile(tmp_path / "yolo.onnx", labels=LABELS),
    )
    assert (opened.metadata.fit, opened.metadata.scale) == ("stretch", (0.5,))
    daemon.restart()
    for model in (opened, compiled):
        assert runtime.import_model(model.export()).metadata == model.metadata


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SIDECAR.replace(str(WIDTH), "640"), "imgsz does not suit"),
        (SIDECAR.replace("  0", "\t0"), "malformed at line 5"),
        ("names: [a, b]\n", None),
        ("\udcff", None),
    ],
    ids=["another size", "malformed", "a dataset's", "not text"],
)
def test_a_metadata_yaml_that_is_not_the_models_is_passed_over(runtime, yolo, text, cause, recwarn):
    yolo.with_name("metadata.yaml").write_text(text, errors="surrogateescape")
    assert runtime.compile(yolo).metadata.labels == ()
    said = [str(each.message) for each in recwarn if each.category is RuntimeWarning]
    assert [cause in message for message in said] == [True] * bool(cause)


def test_a_named_decoder_brings_its_convention(runtime):
    outputs = {"output": heads.yolo_rows(PREDICTIONS, objectness=True)[None]}
    for decoder, custom in (("yolox", ("top_left", (1,))), ("yolov5", ("letterbox", (1 / 255,)))):
        model = runtime.compile(constant_onnx(outputs), decoder=decoder)
        assert (model.metadata.fit, model.metadata.scale) == custom
        assert_scene(run_on_frame(runtime, model).detections())


def test_one_call_may_overrule_decoder_and_labels(runtime):
    outputs = {"output": heads.yolo_rows(PREDICTIONS, objectness=True)[None]}
    executor = run_on_frame(runtime, runtime.compile(constant_onnx(outputs), scale=1))
    with pytest.raises(tensord.UnsupportedModelError, match="already decoded"):
        executor.detections()
    assert [each.label for each in executor.detections(decoder="yolov5", labels=LABELS)] == ["owl", "cat"]
    with pytest.raises(tensord.InvalidArgumentError, match="3 classes, but there are 2 labels"):
        executor.detections(decoder="yolov5", labels=LABELS[:2])


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"labels": ["cat", "dog"]}, "3 classes, but there are 2 labels"),
        ({"labels": []}, "empty"),
        ({"labels": ["x" * 2**20]}, "one request carries"),
        ({"labels": 3}, "a list of names or the path"),
        ({"mean": (1, 2)}, "one per channel"),
        ({"scale": float("inf")}, "finite"),
        ({"fit": "cover"}, "top_left"),
        ({"pad": -1}, "0 to 255"),
        ({"decoder": "rotated"}, "one of ssd"),
        ({"lables": LABELS}, "did you mean 'labels'"),
    ],
)
def test_what_a_caller_says_wrongly_is_refused_at_once(runtime, yolo, keywords, words):
    with pytest.raises(tensord.InvalidArgumentError, match=words):
        runtime.compile(yolo, **keywords)


def test_a_files_names_that_do_not_fit_refuse_only_the_answers(runtime):
    content = constant_onnx(heads.yolov8(PREDICTIONS), properties={"names": "['cat', 'dog']"})
    executor = run_on_frame(runtime, runtime.compile(content))
    with pytest.raises(tensord.InvalidArgumentError, match="2 labels in Ultralytics' metadata"):
        executor.detections()
    assert_scene(executor.detections(labels=LABELS))


@pytest.mark.parametrize(
    ("last", "width", "task"), [("Sigmoid", 8, None), ("Softmax", 8, "classify"), ("Sigmoid", 3, "classify")]
)
def test_a_mask_over_the_input_is_not_the_scores_of_classes(runtime, last, width, task):
    text = f"(float[1, 1, 8] x) => (float[1, 1, {width}] y) {{ h = MatMul(x, w) y = {last}(h) }}"
    model = subjects.onnx_model(text, w=np.ones((8, width), np.float32)).SerializeToString()
    assert runtime.compile(model, device="onnxruntime").metadata.task == task


def test_rotated_boxes_are_refused_by_name(runtime):
    model = runtime.compile(constant_onnx(heads.yolov8(SCENE), properties={"task": "obb"}))
    assert (model.metadata.task, model.metadata.decoder) == (None, None)
    with pytest.raises(tensord.UnsupportedModelError, match=r"rotated boxes \(OBB\)"):
        run_on_frame(runtime, model).detections()


def test_an_input_of_any_size_takes_the_one_that_its_file_gives(runtime):
    shape, properties = ("batch", 3, "height", "width"), {"imgsz": f"[{HEIGHT}, {WIDTH}]", "task": "detect"}
    model = runtime.compile(constant_onnx(heads.yolov8(PREDICTIONS), shape, properties=properties))
    assert model.metadata.input_shape == (1, 3, HEIGHT, WIDTH)
    assert_scene(run_on_frame(runtime, model).detections())


def test_an_input_of_any_size_that_nobody_has_sized_says_so(runtime):
    text = "(float[1, 3, h, w] x) => (float[1, 3, 1, 1] y) {y = GlobalAveragePool(x)}"
    model = runtime.compile(subjects.onnx_model(text).SerializeToString(), scale=1)
    with pytest.raises(tensord.InvalidArgumentError, match="'x' takes pictures of any size"):
        run_on_frame(runtime, model)


def test_an_8_bit_input_keeps_its_pixels_whatever_the_family_does_with_floats(runtime):
    model = runtime.compile(constant_onnx(heads.yolov8(SCENE), dtype="uint8"))
    assert (model.metadata.fit, model.metadata.scale) == ("letterbox", None)


def test_a_second_input_gets_the_pictures_size(runtime):
    model = runtime.compile(constant_onnx(heads.dfine(PREDICTIONS), takes_size=True))
    executor = run_on_frame(runtime, model, 100, 100)
    assert (model.metadata.decoder, executor.get_input(1).tolist()) == ("rtdetr", [[WIDTH, HEIGHT]])


MASKED = """(float[1, 3, 8, 8] pixels, float[1, 3, 8, 8] mask) => (float[1, 3] y) {
    seen = Mul(pixels, mask)
    means = GlobalAveragePool(seen)
    y = Flatten(means)
}"""


def test_a_camera_and_the_page_refuse_a_model_whose_other_input_would_stay_zero(runtime, monkeypatch):
    source = subjects.onnx_model(MASKED).SerializeToString()
    monkeypatch.setattr(tensord.Runtime, "open", lambda self, name: self.compile(source, scale=1))
    with pytest.raises(tensord.Error, match=r"\[models.masked\] cannot serve it: .* a frame fills only one"):
        CameraModel(runtime, "masked", CameraTable(source="program"))
    with pytest.raises(tensord.InvalidArgumentError, match="a frame fills only one"):
        photos.answer(runtime, "masked", b"")


def test_a_stream_refuses_a_model_whose_other_input_would_stay_zero(runtime):
    model = runtime.compile(subjects.onnx_model(MASKED).SerializeToString(), scale=1)
    with pytest.raises(tensord.InvalidArgumentError, match="'pixels', 'mask', and a frame fills only one"):
        model.create_stream(8, 8, "rgb")
    sized = runtime.compile(constant_onnx(heads.dfine(PREDICTIONS), takes_size=True))
    sized.create_stream(8, 8, "rgb").close()


def test_a_weighted_sum_is_a_logit_in_every_run(runtime):
    text = "(float[1, 1] x) => (float[1, 1] y) {y = MatMul(x, w)}"
    content = subjects.onnx_model(text, w=np.ones((1, 1), np.float32)).SerializeToString()
    executor = runtime.compile(content).create_executor()
    for logit in (-0.5, 0.1, 1.5):
        executor.get_input()[...] = logit
        executor.run()
        assert executor.top_k(1)[0].score == pytest.approx(1 / (1 + np.exp(-logit)))


def test_metadata_that_is_written_into_a_file_comes_back(runtime, yolo):
    told = runtime.compile(yolo, labels=LABELS, mean=(1, 2, 3), scale=0.5, fit="top_left").metadata
    assert runtime.compile(with_metadata(yolo.read_bytes(), told)).metadata == told


@pytest.mark.parametrize(
    ("operator", "need"),
    [("edgetpu-custom-op", "libedgetpu"), ("ethos-u", "Vela"), ("FlexErf", "SELECT_TF_OPS")],
)
def test_a_file_for_another_runtime_is_told_what_it_needs(runtime, operator, need):
    with pytest.raises(tensord.UnsupportedModelError, match=need) as refusal:
        runtime.compile(subjects.tflite_dense(then=f"CUSTOM:{operator}"))
    assert "use the device" not in str(refusal.value)
