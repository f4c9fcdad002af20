"""What tensordinfer finds with real models, as other elements get it. On the system's GStreamer and on a newer one."""

import numpy as np
import pytest

from tests.client.gstreamer.pipelines import TINY, photo_source
from tests.support import expected
from tests.support.needs import corpus

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("gstreamer")]
newer = pytest.mark.parametrize("release", ["newer"], indirect=True)

SSD = "tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite"
POSE, MASKS = "detectors/yolov8n_pose_256_int8.tflite", "detectors/yolov8n_seg_256_int8.tflite"
DEEPLAB = "tflite/deeplabv3_mnv2_dm05_pascal_uint8.tflite"


@pytest.fixture
def show(start, tmp_path):
    def show(model, *names, settings="", before=""):
        sources = [f"{photo_source(tmp_path, name)} ! joined. " for name in names]
        return start(
            "".join(sources) + f"concat name=joined {before}", f"model={corpus(model)} {settings}"
        ).end()

    return show


def corners(place):
    return [place["x"], place["y"], place["x"] + place["w"], place["y"] + place["h"]]


def objects_by_frame(run):
    """As a reader of the regions of interest has them."""
    frames = []
    for name, fields in run.events:
        if name == "frame":
            frames.append([])
        elif name == "attached":
            size = np.array([fields["width"], fields["height"], 1])
        elif name == "region":
            frames[-1].append({"label": fields["label"], "box": corners(fields)})
        elif name == "detection":
            frames[-1][-1] |= {"index": fields["label_id"], "score": fields["confidence"]}
        elif name == "keypoints":
            frames[-1][-1]["keypoints"] = fields["points"] * size
        elif name == "mask":
            frames[-1][-1]["mask_pixels"] = sum(fields["pixels"])
    return frames


@pytest.mark.parametrize("model", expected.models())
def test_each_detector_finds_what_its_publishers_code_finds(show, model):
    rows = expected.rows_of(model)
    device = expected.ROUNDING_SHOWS.get(model, "auto")
    run = show(f"detectors/{model}", *(photo.name for photo in rows), settings=f"device={device}")
    assert run["error"] == []
    for found, (photo, objects) in zip(objects_by_frame(run), rows.items(), strict=True):
        expected.assert_matches(found, objects, photo)


def test_the_spoiled_export_is_refused_with_its_reason(show):
    assert "coarse" in show("detectors/yolo26n_640_int8_spoiled.tflite", "pets.jpg")["error"][0]["text"]


def test_a_region_has_the_customary_fields_and_named_keypoints(show):
    run = show(POSE, "grace_hopper.bmp")
    (results,), (region,), (detection,), (keypoints,) = (
        run[name] for name in ("tensordinfer", "region", "detection", "keypoints")
    )
    fractions = [detection[name] for name in ("x_min", "y_min", "x_max", "y_max")]
    assert np.multiply(fractions, [results["width"], results["height"]] * 2) == pytest.approx(corners(region))
    assert (detection["label_id"], detection["confidence"]) == (detection["index"], detection["score"])
    assert keypoints["point_names"] == results["keypoint-names"] and keypoints["point_names"][0] == "nose"
    assert results["keypoints"][0][0][:2] == pytest.approx([264, 233], abs=12)


def test_properties_say_what_the_model_does_not(show, tmp_path):
    (tmp_path / "names.yaml").write_text("names:\n  0: human\n")
    settings = f"labels={tmp_path}/names.yaml decoder=yolov8 fit=top-left pad=114 mean=0 scale=1/255"
    (results,) = show("detectors/yolo11n_person_256_int8.tflite", "astronaut.png", settings=settings)[
        "tensordinfer"
    ]
    assert results["labels"] == ["human"]


def test_raw_tensors_come_with_what_it_takes_to_read_them(show):
    """Read as Ultralytics describes: the best column's centre and size, in fractions of the input."""
    run = show("detectors/yolo11n_416_int8.tflite", "cat_720p.jpg", settings="results=tensors")
    (results,) = run["tensordinfer"]
    assert (results["frame-box"], results["input-box"]) == ([0, 0, 1280, 720], [0, 91, 416, 325])
    stored = np.frombuffer(results["tensors"][0], results["dtypes"][0]).reshape(results["shapes"][0])[0]
    table = (stored.astype(float) - results["zero-points"][0][0]) * results["scales"][0][0]
    centre = table[:2, table[4:].max(axis=0).argmax()] * results["input-shape"][1]
    assert (centre - results["input-box"][:2]) * 1280 / 416 == pytest.approx([515, 391], abs=25)


def test_the_pad_fills_the_bars_of_the_fit(start):
    run = start(f"videotestsrc pattern=white num-buffers=1 ! {TINY}", "fit=top-left pad=9").end()
    assert run.images()[0][0, :, 0].tolist() == [255] * 4 + [9] * 3


def test_a_semantic_segmenter_gives_a_class_map(show):
    run = show(DEEPLAB, "bird_segmentation.bmp", settings=f"labels={corpus('labels/pascal_voc_21.txt')}")
    (results,) = run["tensordinfer"]
    classes = np.frombuffer(results["class-map"], np.uint8).reshape(results["height"], results["width"])
    assert np.unique(classes).tolist() == results["indices"] and results["labels"][:2] == [
        "background",
        "bird",
    ]


@newer
def test_each_region_has_a_twin_among_the_analytics_metas_also_from_two_models(show):
    run = show(MASKS, "pets.jpg", before=f"! tensordinfer model={corpus(SSD)}")
    regions = [(each["id"], each["label"], corners(each)) for each in run["region"]]
    assert regions == [(each["id"], each["label"], corners(each)) for each in run["object"]]
    assert len({each["id"] for each in run["region"]}) == 4
    scores = [each["confidence"] for each in run["detection"]]
    assert [each["score"] for each in run["object"]] == pytest.approx(scores)
    masks = [(each["object"], corners(each), each["pixels"]) for each in run["segmentation"]]
    assert masks == [
        (id, box, mask["pixels"]) for (id, _, box), mask in zip(regions[2:], run["mask"], strict=True)
    ]


@newer
def test_classes_and_class_maps_become_analytics_metas(show):
    run = show("tflite/mobilenet_v1_0.25_224_uint8_metadata.tflite", "parrot.jpg")
    assert [each["label"] for each in run["class"]] == run["tensordinfer"][0]["labels"]
    run = show(DEEPLAB, "bird_segmentation.bmp")
    (results,), (segmentation,) = run["tensordinfer"], run["segmentation"]
    assert segmentation["pixels"] == results["class-map"]
    assert [each["label"] for each in run["class"]] == results["labels"]
