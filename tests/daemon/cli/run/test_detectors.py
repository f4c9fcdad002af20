"""`tensord run` on the detectors, pose models and segmenters that people deploy, with no options."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tensord import Classification, Detection
from tensord_daemon.cli.run import fonts
from tensord_daemon.cli.run.drawing import draw_findings
from tensord_daemon.cli.run.findings import Findings, as_json, enlarged
from tests.support import expected
from tests.support.needs import corpus, program


def decoded(mask):
    inside = np.repeat(np.arange(len(mask["counts"])) % 2 == 1, mask["counts"])
    assert inside.sum() == mask["area"]
    return inside.reshape(mask["size"], order="F")


def changed(drawn, original):
    return (np.asarray(Image.open(drawn)) != np.asarray(Image.open(original).convert("RGB"))).any(axis=2)


@pytest.fixture
def runtimes():
    for name in ("ai_edge_litert", "onnxruntime"):
        pytest.importorskip(name)


@pytest.mark.system
@pytest.mark.parametrize("model", expected.models())
def test_each_detector_finds_what_its_publishers_code_finds(run, runtimes, model):
    rows = expected.rows_of(model)
    device = expected.ROUNDING_SHOWS.get(model, "auto")
    outcome = run(corpus(f"detectors/{model}"), *rows, "--json", "--device", device)
    assert outcome.status == 0, outcome.err
    for line, (photo, objects) in zip(outcome.lines, rows.items(), strict=True):
        found = [each | {"mask_pixels": each.get("mask", {}).get("area")} for each in line["detections"]]
        expected.assert_matches(found, objects, photo)


@pytest.mark.system
def test_the_spoiled_export_is_refused_with_its_reason(run, runtimes):
    outcome = run(corpus("detectors/yolo26n_640_int8_spoiled.tflite"), corpus("images/pets.jpg"))
    assert (outcome.status, outcome.out) == (1, "") and "coarse" in outcome.err


def test_masks_are_drawn_where_json_says(run, runtimes):
    pets = corpus("images/pets.jpg")
    (line,) = run(corpus("detectors/yolov8n_seg_256_int8.tflite"), pets, "--json", "--output=out.png").lines
    assert [each["label"] for each in line["detections"]] == ["dog", "dog"]
    for found in line["detections"]:
        x0, y0, x1, y1 = found["box"]
        inside_the_outline = np.s_[3:-3, 3:-3]
        tinted = changed("out.png", pets)[y0:y1, x0:x1]
        np.testing.assert_array_equal(tinted[inside_the_outline], decoded(found["mask"])[inside_the_outline])


def test_keypoints_are_named_and_drawn_with_their_limbs(run, runtimes):
    astronaut = corpus("images/astronaut.png")
    (line,) = run(
        corpus("tflite/movenet_lightning_int8.tflite"),
        astronaut,
        "--json",
        "--threshold=0.2",
        "--output=out.png",
    ).lines
    points = dict(zip(line["keypoint_names"], line["detections"][0]["keypoints"], strict=True))
    assert points["nose"][:2] == pytest.approx([222, 128], abs=15)
    x, y, _ = np.mean([points["nose"], points["left_eye"]], axis=0).round().astype(int)
    assert changed("out.png", astronaut)[y - 1 : y + 2, x].any()


def test_a_semantic_segmenter_gives_each_class_its_pixels(run, runtimes):
    bird = corpus("images/bird_segmentation.bmp")
    words = corpus("tflite/deeplabv3_mnv2_dm05_pascal_uint8.tflite"), bird
    (line,) = run(*words, "--labels", corpus("labels/pascal_voc_21.txt"), "--json", "--output=out.png").lines
    masks = {each["label"]: decoded(each["mask"]) for each in line["segments"]}
    assert list(masks)[:2] == ["background", "bird"] and (sum(masks.values()) == 1).all()
    assert (changed("out.png", bird) == ~masks["background"]).mean() > 0.97
    assert "--threshold is for scores" in run(*words, "--threshold=0.3").err


@pytest.mark.parametrize("rows", [[[1, 1], [1, 0]], [[0, 0]], [[1]], [[0, 1, 1], [1, 0, 1]]])
def test_a_mask_survives_json(rows):
    mask = np.array(rows, bool)
    found = Detection(0, "a", 1.0, (0, 0, *mask.shape[::-1]), mask=mask)
    np.testing.assert_array_equal(decoded(as_json(found)["mask"]), mask)


def test_keypoints_and_masks_of_a_shrunk_photo_are_in_its_own_pixels():
    found = Detection(0, "a", 1.0, (1, 1, 3, 2), keypoints=((2.0, 1.5, 0.9),), mask=np.array([[False, True]]))
    (large,) = enlarged(Findings("detections", [found]), 2, 5, 4).answers
    assert (large.box, large.keypoints) == ((2, 2, 5, 4), ((4.0, 3.0, 0.9),))
    assert large.mask.tolist() == [[False, False, True]] * 2


def caption(name):
    picture = Image.new("RGB", (400, 400))
    draw_findings(picture, Findings("classes", [Classification(0, name, 1.0)]))
    return picture.tobytes()


@pytest.mark.parametrize("names", ["äö", "кп", "قك", "猫犬"])
def test_names_are_drawn_in_their_own_script(names):
    if not subprocess.check_output([program("fc-list"), f":charset={ord(names[0]):x}"]):
        pytest.skip(f"no font for {names} is installed")
    ((text, font),) = fonts.typeset(names, 14)
    assert text == names and Path(font.path).exists()
    assert caption(f"a {names[0]}") != caption(f"a {names[1]}")


def test_letters_that_no_font_has_are_spelled_out_with_a_warning(monkeypatch):
    monkeypatch.setattr(fonts, "_system_faces", list)
    with pytest.warns(UserWarning, match="install fontconfig and a font"):
        assert caption("鳥") == caption("\\u9ce5")
