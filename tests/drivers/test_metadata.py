"""What TFLite and ONNX files say about themselves."""

import io
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensord_drivers import ModelSource
from tensord_drivers.formats.metadata import tflite, ultralytics
from tensord_drivers.formats.metadata.files import read_facts, with_metadata
from tensord_drivers.formats.tflite.reader import read_metadata_buffer
from tensord_shm.protocol.metadata import Statement
from tensord_shm.specs import Metadata
from tests.support import subjects
from tests.support.needs import corpus

CLASSIFIER = "tflite/mobilenet_v1_0.25_224_uint8_metadata.tflite"
EXPORT = {
    "description": "Ultralytics YOLO11n-pose model trained on hands.yaml",
    "stride": 32,
    "task": "pose",
    "imgsz": [192, 320],
    "names": {0: "left", 1: "it's \\ no"},
    "args": {"batch": 1, "nms": True},
    "end2end": False,
    "kpt_shape": [2, 3],
    "kpt_names": {0: ["wrist", "thumb"], 1: ["wrist", "thumb"]},
}
SIDECAR = """description: Ultralytics YOLO11n-pose model trained on hands.yaml
stride: 32
task: pose
imgsz:
- 192
- 320
names:
  0: left
  1: it's \\ no
args:
  nms: true
end2end: false
kpt_shape:
- 2
- 3
kpt_names:
  0: &id001
  - wrist
  - thumb
  1: *id001
"""


def facts_of(content):
    return read_facts(ModelSource("", memoryview(content), ""))


def said_by(content):
    said = Statement()
    for _, statement in facts_of(content).statements:
        said = said.over(statement)
    return said


def names_in(statement):
    return statement.labels.readings[0] if statement.labels else ()


def archive_of(name, content, compression=zipfile.ZIP_DEFLATED):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", compression) as writer:
        writer.writestr(name, content)
    return archive.getvalue()


def onnx_file(body="y = Relu(x)", properties=None, **weights):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 13]> m (float[1, 2] x) => (float[1, 2] y) {{{body}}}'
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    onnx.helper.set_model_props(model, properties or {})
    return model.SerializeToString()


def test_a_classifier_has_labels_and_normalisation():
    said = said_by(corpus(CLASSIFIER).read_bytes())
    assert (len(names_in(said)), names_in(said)[89]) == (1001, "macaw")
    assert (said.mean, said.scale, said.channel_order) == ((127.5,), (1 / 127.5,), "rgb")


def test_an_ssd_has_the_labels_of_its_classes_output_and_tells_their_number():
    content = corpus("tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite").read_bytes()
    assert (names_in(said_by(content))[16], facts_of(content).graph.class_count) == ("cat", 90)


def test_a_model_may_say_nothing():
    assert (
        said_by(subjects.tflite_dense()) == said_by(onnx_file()) == said_by(b"another format") == Statement()
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda: said_by(subjects.tflite_dense() + archive_of("metadata.json", json.dumps(EXPORT))),
        lambda: said_by(subjects.tflite_dense() + archive_of("temp_meta.txt", str(EXPORT))),
        lambda: said_by(onnx_file(properties={key: str(value) for key, value in EXPORT.items()})),
        lambda: ultralytics.from_sidecar(SIDECAR),
        lambda: ultralytics.from_sidecar("\ufeff" + SIDECAR.replace("\n", "\r\n")),
    ],
    ids=["metadata.json", "temp_meta.txt", "onnx", "metadata.yaml", "metadata.yaml of Windows"],
)
def test_ultralytics_says_the_same_wherever_it_writes(read):
    said = read()
    assert (names_in(said), said.task, said.decoder, said.size) == (
        ("left", "it's \\ no"),
        "pose",
        "yolov10",
        (320, 192),
    )
    assert (said.keypoint_shape, said.keypoint_names, said.scale) == ((2, 3), ("wrist", "thumb"), (1 / 255,))


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"task": "classify", "stride": 1}, {"task": "classify", "fit": "center_crop", "scale": (1 / 255,)}),
        ({"task": "obb", "end2end": True}, {"decoder": "rotated"}),
        ({"task": "semantic"}, {"task": "segment", "decoder": "class_map"}),
        (
            {"task": "detect", "description": "Ultralytics rt-detr-l model"},
            {"decoder": "rtdetr", "fit": None},
        ),
        ({"task": "detect", "description": "YOLOv8n model trained on rtdetr.yaml"}, {"decoder": None}),
        ({"stride": 32, "names": ["a", "b"]}, {"class_count": 2, "scale": None}),
        ({"task": "classify"}, {"scale": None}),
        ({"task": "pose", "kpt_shape": [17, 9]}, {"task": None}),
    ],
)
def test_what_ultralytics_tasks_imply(facts, expected):
    said = ultralytics.from_text(json.dumps(facts))
    assert {name: getattr(said, name) for name in expected} == expected


@given(
    st.dictionaries(
        st.sampled_from(list(EXPORT)),
        st.recursive(
            st.none()
            | st.booleans()
            | st.integers(-2, 2**70)
            | st.floats()
            | st.sampled_from(["pose", "3", ""]),
            lambda inner: (
                st.lists(inner, max_size=3) | st.dictionaries(st.integers(-1, 2) | st.just("nms"), inner)
            ),
            max_leaves=4,
        ),
    )
)
def test_any_dictionary_is_read_or_passed_over(facts):
    said = ultralytics.from_text(str(facts))
    assert said == said.checked()


@pytest.mark.parametrize(
    ("pixel_range", "black", "white"),
    [
        ("NominalRange_0_255", 0, 255),
        ("normalized_0_1", 0, 1),
        ("Normalized_1_1", -1, 1),
        ("NominalRange_16_235", 16, 235),
    ],
)
def test_onnxs_image_keys(pixel_range, black, white):
    said = said_by(
        onnx_file(properties={"Image.NominalPixelRange": pixel_range, "image.bitmappixelformat": "Bgr8"})
    )
    assert (np.array([0, 255]) - (said.mean or 0)) * said.scale == pytest.approx([black, white])
    assert said.channel_order == "bgr"


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        ("s = Softmax(x) y = Identity(s)", (False, 0)),
        ("m = MatMul(x, w) y = Add(step, m)", (True, 0)),
        ("s = Sigmoid(x) y = Add(s, step)", (None, 0)),
        ("y = Relu(x)", (None, 0)),
        (
            "s = Sigmoid(x) q = QuantizeLinear(s, step) d = DequantizeLinear(q, step) y = Flatten(d)",
            (False, 2.5),
        ),
    ],
)
def test_how_an_onnx_graph_ends(body, ending):
    content = onnx_file(body, w=np.eye(2, dtype=np.float32), step=np.array(2.5, np.float32))
    assert facts_of(content).graph.endings["y"][:2] == ending


@pytest.mark.parametrize(
    ("name", "logits", "step"),
    [
        ("tflite/mobilenet_v2_1.0_224_int8_nchw.tflite", True, 0),
        ("tflite/mobilenet_v2_1.0_224_int8_perchannel_uint8io.tflite", False, 0),
        ("detectors/yolo11n_person_256_int8.tflite", None, 0.0047),
    ],
)
def test_how_a_tflite_graph_ends(name, logits, step):
    (ending,) = facts_of(corpus(name).read_bytes()).graph.endings.values()
    assert ending[:2] == (logits, pytest.approx(step, abs=1e-4))


@pytest.mark.parametrize(
    "make",
    [
        onnx_file,
        subjects.tflite_dense,
        lambda: subjects.tflite_dense() + archive_of("metadata.json", json.dumps(EXPORT)),
    ],
    ids=["onnx", "tflite", "tflite with an archive"],
)
def test_our_own_metadata_is_read_back_over_what_was_there(make):
    metadata = Metadata(
        labels=("кот", "", "dog"), mean=(1, 2, 3), scale=(0.5,), task="detect", fit="top_left", pad=0
    )
    said = said_by(with_metadata(with_metadata(make(), Metadata(labels=("earlier",))), metadata))
    assert names_in(said) == metadata.labels
    assert (said.mean, said.scale, said.task, said.fit, said.pad) == (
        (1, 2, 3),
        (0.5,),
        "detect",
        "top_left",
        0,
    )


def test_version_1_of_our_own_metadata_stays_readable():
    document = (
        '{"version": 1, "labels": ["cat"], "scale": [0.5], "decoder": "yolox", "input_shape": [1, 3, 64, 96]}'
    )
    said = said_by(onnx_file(properties={"tensord": document}))
    assert (names_in(said), said.scale, said.decoder, said.size) == (("cat",), (0.5,), "yolox", (96, 64))


@pytest.mark.parametrize("text", ["cat\n\ncafé", "\ufeffcat \r\n\r\ncafé\r\n\r\n", "0 cat\r2 café\r"])
def test_embedded_labels_follow_the_rules_of_label_files(text):
    content = corpus(CLASSIFIER).read_bytes() + archive_of("labels.txt", text.encode())
    assert names_in(said_by(content)) == ("cat", "", "café")


@pytest.mark.parametrize(
    "arguments",
    [
        ("labels.txt", b"a" * (tflite.MAX_MEMBER_BYTES + 1)),
        ("labels.txt", b"\xff"),
        ("labels.txt", b"a", zipfile.ZIP_BZIP2),
        ("other.txt", b"a"),
    ],
    ids=["long", "not UTF-8", "bzip2", "missing"],
)
def test_unusable_labels_are_left_out_and_the_rest_is_kept(arguments, caplog):
    said = said_by(corpus(CLASSIFIER).read_bytes() + archive_of(*arguments))
    assert (said.labels, said.mean) == (None, (127.5,))
    assert "ignoring a model's labels" in caplog.text


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(-200, 1000), st.integers(0, 255)), min_size=1, max_size=8))
def test_damage_to_the_metadata_or_the_archive_raises_nothing(edits):
    content = bytearray(corpus(CLASSIFIER).read_bytes())
    start = content.index(read_metadata_buffer(memoryview(content), "TFLITE_METADATA"))
    for position, value in edits:
        content[position if position < 0 else start + position] = value
    assert all(
        statement == statement.checked() for _, statement in tflite.read_statements(memoryview(content))
    )
