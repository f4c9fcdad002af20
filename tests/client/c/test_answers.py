"""Real detectors with no options, and what a caller says of a model: libtensord and Python give the same answers."""

import contextlib

import numpy as np
import pytest
from PIL import Image

import tensord
from tests.support import expected, heads
from tests.support.constant_models import constant_onnx
from tests.support.heads import HEIGHT, LABELS, PREDICTIONS, WIDTH
from tests.support.needs import corpus
from tests.support.pictures import overlap

QUICK = ("yolov8n_pose_256_int8.tflite", "yolov8n_seg_256_int8.tflite")
DETECTORS = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.system) for name in expected.models()
]


class Both:
    """One model in both clients."""

    def __init__(self, c, c_runtime, runtime, stack, path, metadata=None, device="auto", **keywords):
        self.c, self._c_runtime, self._runtime = c, c_runtime, runtime
        name = text(c, device)
        options = c.struct("compile_options", device=name, metadata=metadata or c.ffi.NULL)
        self.c_executor = stack.enter_context(c.executor(c_runtime, path, options))
        self.model = stack.enter_context(runtime.compile(path, device=device, **keywords))
        self.executor = stack.enter_context(self.model.create_executor())

    def run(self, rgb, c_options=None, **c_frame):
        c, (height, width, _) = self.c, rgb.shape
        with self._runtime.allocate_frame(width, height, "rgb") as frame:
            frame.array[...] = rgb
            self.executor.set_input_frame(frame)
            self.executor.run()
        with c.handle("memory", "allocate_memory", self._c_runtime, rgb.nbytes) as memory:
            c.ffi.memmove(c.raw.tensord_memory_get_info(memory).data, rgb.tobytes(), rgb.nbytes)
            layout = c.struct("frame", format=c.constant("rgb"), width=width, height=height, **c_frame)
            c.executor_set_input_frame(self.c_executor, 0, memory, layout, c_options)
            c.executor_run(self.c_executor, -1)

    def detections(self):
        """Python's, which must be C's too."""
        c, in_c = self.c, []
        found = c.answers("detection", "executor_detections", self.c_executor, 0.5, 0.45, capacity=100)
        for nth, (index, label, score, (x0, y0, x1, y1)) in enumerate(found):
            points, count = c.ffi.new("tensord_keypoint[]", 20), c.ffi.new("size_t *")
            c.executor_keypoints(self.c_executor, nth, points, len(points), count)
            keypoints = tuple((point.x, point.y, point.score) for point in points[0 : count[0]])
            mask = None
            if self.model.metadata.task == "segment":
                mask = np.empty((y1 - y0, x1 - x0), bool)
                c.executor_mask(self.c_executor, nth, c.ffi.from_buffer("uint8_t[]", mask), mask.size)
            in_c.append(tensord.Detection(index, label, score, (x0, y0, x1, y1), keypoints, mask))
        assert in_c == self.executor.detections()
        return in_c

    def placement(self):
        source, target = self.c.ffi.new("tensord_box *"), self.c.ffi.new("tensord_box *")
        self.c.executor_get_placement(self.c_executor, source, target)
        return [(box.x0, box.y0, box.x1, box.y1) for box in (source, target)]


@pytest.fixture
def both(c, shared_daemon):
    pytest.importorskip("onnxruntime"), pytest.importorskip("ai_edge_litert")
    with contextlib.ExitStack() as stack:
        c_runtime = stack.enter_context(c.runtime(shared_daemon.runtime_dir))
        runtime = stack.enter_context(tensord.connect(shared_daemon.runtime_dir))
        yield lambda *arguments, **keywords: Both(c, c_runtime, runtime, stack, *arguments, **keywords)


def pixels(path):
    return np.asarray(Image.open(path).convert("RGB"))


def assert_finds(pair, photo, objects):
    pair.run(pixels(photo))
    found = [
        {field: getattr(each, field) for field in ("index", "label", "score", "box", "keypoints")}
        | {"mask_pixels": np.count_nonzero(each.mask)}
        for each in pair.detections()
    ]
    expected.assert_matches(found, objects, photo)


@pytest.mark.parametrize("name", DETECTORS)
def test_a_published_detector_needs_no_options(both, name):
    pair = both(corpus(f"detectors/{name}"))
    for photo, objects in expected.rows_of(name).items():
        if (
            name in expected.ROUNDING_SHOWS
            and photo.name == "grace_hopper.bmp"
            and pair.model.device == "native"
        ):
            assert_finds(
                both(corpus(f"detectors/{name}"), device=expected.ROUNDING_SHOWS[name]), photo, objects
            )
            objects = [{key: value for key, value in each.items() if key != "keypoints"} for each in objects]
        assert_finds(pair, photo, objects)


@pytest.mark.system
def test_nanodet_finds_the_two_dogs(both):
    pair = both(corpus("detectors/nanodet_320_float.onnx"))
    pair.run(pixels(corpus("images/pets.jpg")))
    left, right = sorted(pair.detections(), key=lambda each: each.box)
    assert (left.index, right.index) == (16, 16)
    assert overlap(left.box, (107, 20, 260, 295)) > 0.8 and overlap(right.box, (344, 165, 495, 366)) > 0.8


@pytest.mark.system
def test_the_spoiled_export_is_refused_with_its_reason(both):
    pair = both(corpus("detectors/yolo26n_640_int8_spoiled.tflite"))
    pair.run(pixels(corpus("images/pets.jpg")))
    for read in (pair.detections, pair.executor.detections):
        with pytest.raises(tensord.UnsupportedModelError, match=r"steps of 0\.306, too coarse"):
            read()


@pytest.mark.system
def test_deeplab_outlines_the_bird(both, c):
    pair = both(corpus("tflite/deeplabv3_mnv2_dm05_pascal_uint8.tflite"))
    rgb = pixels(corpus("images/bird_segmentation.bmp"))
    pair.run(rgb)
    classes = np.empty(rgb.shape[:2], np.int32)
    with pytest.raises(tensord.BufferTooSmallError):
        c.executor_class_map(pair.c_executor, c.ffi.from_buffer("int32_t[]", classes), classes.size - 1)
    c.executor_class_map(pair.c_executor, c.ffi.from_buffer("int32_t[]", classes), classes.size)
    assert np.array_equal(classes, pair.executor.class_map())
    assert np.mean(classes == np.asarray(Image.open(corpus("samples/bird_segmentation_mask.bmp")))) > 0.95


@pytest.fixture
def yolo(tmp_path):
    (tmp_path / "yolo.onnx").write_bytes(constant_onnx(heads.yolov8(PREDICTIONS)))
    return tmp_path / "yolo.onnx"


def text(c, value):
    return c.ffi.new("char[]", value if isinstance(value, bytes) else str(value).encode())


TALL = np.zeros((2 * HEIGHT, WIDTH, 3), np.uint8)


def test_options_keep_the_fit_of_the_model_unless_they_ask_to_stretch(both, c, yolo):
    pair = both(yolo)
    stretched, letterboxed = (0, 0, WIDTH, HEIGHT), (80, 0, 240, HEIGHT)
    for fields, target in (
        ({"filter": c.constant("filter_area")}, letterboxed),
        ({"fit": c.constant("fit_stretch")}, stretched),
    ):
        pair.run(TALL, c.struct("frame_options", **fields))
        assert pair.placement() == [(0, 0, WIDTH, 2 * HEIGHT), target]


def test_a_binary_of_the_first_release_stretches_with_options_and_without(both, c, yolo):
    pair = both(yolo)
    for options in (None, c.struct("frame_options", struct_size=72, fit=0)):
        pair.run(TALL, options, struct_size=56)
        assert pair.placement() == [(0, 0, WIDTH, 2 * HEIGHT), (0, 0, WIDTH, HEIGHT)]


@pytest.mark.parametrize("form", ["list", "file", "sidecar"])
def test_c_says_what_a_model_wants(both, c, yolo, tmp_path, form):
    names, path, fit = (
        [text(c, name) for name in LABELS],
        text(c, tmp_path / "names.csv"),
        text(c, "top_left"),
    )
    (tmp_path / "names.csv").write_text("\ufeffid;name\r\n1;cat\r\n2;dog\r\n3;owl\r\n")
    said = {"list": {"label_count": 3, "labels": c.ffi.new("char *[]", names)}, "file": {"label_file": path}}
    if form == "sidecar":
        (tmp_path / "metadata.yaml").write_text(f"\ufefftask: detect\nnames: [{', '.join(LABELS)}]\n")
    pair = both(yolo, c.struct("metadata", fit=fit, **said.get(form, {})), labels=LABELS, fit="top_left")
    pair.run(TALL)
    assert [(each.label, each.box) for each in pair.detections()] == [("owl", (80, 128, 240, 400))]


@pytest.mark.parametrize(
    ("field", "value", "error", "words"),
    [
        ("fit", b"cover", tensord.InvalidArgumentError, "one of stretch, letterbox"),
        ("decoder", b"rotated", tensord.InvalidArgumentError, "one of ssd"),
        ("label_file", b"/nowhere.txt", tensord.NotFoundError, "nowhere.txt"),
        ("label_file", b"/", tensord.InvalidArgumentError, "regular file"),
    ],
)
def test_what_c_says_wrongly_is_refused(both, c, yolo, field, value, error, words):
    kept = text(c, value)
    with pytest.raises(error, match=words):
        both(yolo, c.struct("metadata", **{field: kept}))


def test_a_dynamic_input_and_a_size_input_are_filled_alike(both, c, tmp_path):
    shape, properties = (1, 3, "height", "width"), {"imgsz": f"[{HEIGHT}, {WIDTH}]"}
    content = constant_onnx(heads.dfine(PREDICTIONS), shape, properties=properties, takes_size=True)
    (tmp_path / "dfine.onnx").write_bytes(content)
    pair = both(tmp_path / "dfine.onnx")
    pair.run(TALL[:HEIGHT])
    heads.assert_scene(pair.detections())
    assert c.array(pair.c_executor, "input", 1).tolist() == [[WIDTH, HEIGHT]]


def test_an_objects_details_end_with_its_run(both, c, yolo):
    pair = both(yolo)
    pair.run(TALL)
    pair.detections()
    mask = c.ffi.new("uint8_t[]", TALL.size)
    with pytest.raises(tensord.UnsupportedModelError, match="no masks"):
        c.executor_mask(pair.c_executor, 0, mask, len(mask))
    pair.run(TALL)
    with pytest.raises(tensord.InvalidStateError, match="no object 0"):
        c.executor_mask(pair.c_executor, 0, mask, len(mask))
