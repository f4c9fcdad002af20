"""Keypoints, the masks of objects and class maps, through crop and letterbox."""

import numpy as np
import pytest

from tensord import Detection, Metadata, QuantParams, UnsupportedModelError
from tensord._answers import Placement
from tests.support import heads
from tests.support.heads import HEIGHT, SCENE, SIZE, WIDTH, Model, assert_scene

PLACEMENT = Placement(source=(100, 50, 740, 370), target=(0, 48, 320, 208), frame_size=(800, 600))


def to_frame(x, y):
    return 100 + 2 * x, 50 + 2 * (y - 48)


def skeletons(boxes, count, fields, unit=(1, 1)):
    """For rows of centres and sizes: keypoints along each box's diagonal, with rising scores."""
    along = np.linspace(-0.4, 0.4, count)[:, None]
    points = (boxes[:, None, :2] + along * boxes[:, None, 2:4]) / unit
    scores = np.broadcast_to(np.linspace(0, 1, count)[:, None], (len(boxes), count, 1))
    return np.dstack([points, scores])[..., :fields].reshape(len(boxes), -1)


def pose_head(objects, count, fields, box_unit, keypoint_unit):
    rows = heads.yolo_rows(objects)
    rows = np.hstack([rows, skeletons(rows, count, fields, keypoint_unit)])
    rows[:, :4] /= box_unit * 2
    return {"output": rows.T[None]}


def assert_skeleton(found, count, fields):
    expected = skeletons(heads.centred(SCENE[0][2])[None], count, 3).reshape(-1, 3)
    expected = [(*to_frame(x, y), score if fields == 3 else 1) for x, y, score in expected]
    np.testing.assert_allclose(found.keypoints, expected, atol=1e-3)


@pytest.mark.parametrize(("box_unit", "keypoint_unit"), [((1, 1), (1, 1)), (SIZE, SIZE), (SIZE, (1, 1))])
@pytest.mark.parametrize(("count", "fields"), [(17, 3), (21, 3), (4, 3), (12, 2), (2, 3), (1, 3), (2, 2)])
def test_keypoints_are_told_from_classes_with_nothing_said(count, fields, box_unit, keypoint_unit):
    outputs, blank = (pose_head(objects, count, fields, box_unit, keypoint_unit) for objects in (SCENE, []))
    model = Model(outputs, blank)
    assert (model.metadata.task, model.settled.head.class_count) == ("pose", 3)
    assert model.metadata.keypoint_names[:2] == (("nose", "left_eye") if count == 17 else ())
    assert_scene(model.detect(outputs))
    assert_skeleton(model.detect(outputs, PLACEMENT)[0], count, fields)


@pytest.mark.parametrize("unit", [(1, 1), SIZE], ids=["pixels", "fractions"])
def test_keypoints_may_follow_objectness_and_scores(unit):
    def head(objects):
        rows = heads.yolo_rows(objects, anchors=3, objectness=True)
        return {
            "output": np.hstack([rows[:, :4] / (unit * 2), rows[:, 4:], skeletons(rows, 17, 3, unit)])[None]
        }

    model = Model(head(SCENE), head([]))
    assert (model.metadata.task, model.metadata.decoder) == ("pose", "yolov5")
    assert_scene(model.detect(head(SCENE)))
    assert_skeleton(model.detect(head(SCENE), PLACEMENT)[0], 17, 3)


def test_a_matte_of_300_pixels_is_no_table_of_300_queries():
    outputs = {"matte": np.full((1, 300, 300), 0.01)}
    assert Model(outputs, outputs, shape=(1, 3, 300, 300)).metadata.task is None


def test_fifty_two_classes_are_no_skeleton():
    outputs = heads.yolov8(SCENE, classes=52)
    quiet = {"output0": np.maximum(heads.yolov8([], classes=52)["output0"], 1e-4)}
    named = Model(outputs, None, labels=[f"card {number}" for number in range(52)])
    silent = heads.yolov8([], classes=52)  # As 8 bits round the scores of a blank picture.
    for model in (Model(outputs, quiet), Model(outputs, silent), Model(outputs, outputs), named):
        assert model.metadata.task == "detect"
        assert_scene(model.detect(outputs))


@pytest.mark.parametrize(("count", "sidecar"), [(17, None), (5, "task: pose\nkpt_shape: [5, 3]\n")])
def test_an_end_to_end_head_has_keypoints_after_its_class(count, sidecar):
    (rows,) = heads.yolov10(SCENE)["output0"]
    centres = np.array([heads.centred(row[:4]) for row in rows])
    outputs = {"output": np.hstack([rows, skeletons(centres, count, 3)])[None]}
    model = Model(outputs, {"output": 0 * outputs["output"]}, sidecar=sidecar)
    assert_skeleton(model.detect(outputs, PLACEMENT)[0], count, 3)


@pytest.mark.parametrize("unit", [(1, 1), SIZE], ids=["pixels", "fractions"])
@pytest.mark.parametrize(("count", "fields"), [(21, 3), (4, 3), (12, 2)])
def test_an_end_to_end_head_with_an_unknown_skeleton_is_not_taken_for_rtdetr(count, fields, unit):
    centres = heads.queries([], 1)[0] * (SIZE * 2)
    corners = np.hstack([centres[:, :2] - centres[:, 2:] / 2, centres[:, :2] + centres[:, 2:] / 2])
    rows = [corners / (unit * 2), np.full((300, 2), (0.01, 0)), skeletons(centres, count, fields, unit)]
    outputs = {"output": np.hstack(rows)[None]}
    with pytest.raises(UnsupportedModelError, match="no decoder recognises"):
        Model(outputs, outputs).detect(outputs)


def test_movenet_gives_a_box_around_what_it_sees():
    points = np.column_stack([np.linspace(0.25, 0.75, 17), np.linspace(0.1, 0.5, 17), np.full(17, 0.8)])
    points[9:, 2] = 0.05
    outputs = {"output": points[None, None]}
    model = Model(outputs, outputs)
    (found,) = model.detect(outputs)
    assert (model.metadata.task, found.score) == ("pose", pytest.approx(0.8))
    np.testing.assert_allclose(found.box, (32, 64, 96, 128), atol=1)
    np.testing.assert_allclose(found.keypoints, points[:, [1, 0, 2]] * (*SIZE, 1), atol=1e-4)
    assert model.detect({"output": outputs["output"] * (1, 1, 0.3)}) == []


def test_movenet_for_several_people():
    people = np.zeros((1, 6, 56))
    people[0, 3] = *np.tile((0.5, 0.25, 0.7), 17), 0.25, 0.125, 0.75, 0.5, 0.6
    (found,) = Model({"output": people}, {"output": 0 * people}).detect({"output": people})
    assert (found.box, found.keypoints[16]) == ((40, 64, 160, 192), pytest.approx((80, 128, 0.7)))


def disc(x, y, centre, radius):
    return radius - np.hypot(x - centre[0], y - centre[1])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("head", [heads.yolov5, heads.yolov8, heads.yolov8_transposed, heads.yolov10])
def test_a_mask_is_its_objects_blend_of_the_prototypes(head, channels_last):
    (table,) = head(SCENE[:1]).values()
    fields_first = head is heads.yolov8
    coefficients = np.zeros((*table.shape[:2], 32)) if not fields_first else np.zeros((1, table.shape[2], 32))
    coefficients[..., [3, 30]] = 2, -0.5
    table = (
        np.hstack([table, coefficients.transpose(0, 2, 1)])
        if fields_first
        else np.dstack([table, coefficients])
    )
    y, x = (np.indices((HEIGHT // 4, WIDTH // 4)) + 0.5) * 4
    prototypes = np.random.default_rng(0).random((1, 32, *x.shape))
    prototypes[0, 3] = (disc(x, y, (70, 150), 40) + 0.5 * prototypes[0, 30]) / 2
    outputs = {
        "prototypes": prototypes.transpose(0, 2, 3, 1) if channels_last else prototypes,
        "table": table,
    }

    model = Model(outputs, outputs)
    (found,) = model.detect(outputs, PLACEMENT)
    assert (model.metadata.task, found.index, found.mask.dtype) == ("segment", 2, bool)
    x0, y0, x1, y1 = found.box
    y, x = np.mgrid[y0:y1, x0:x1] + 0.5
    expected = disc(x, y, to_frame(70, 150), 80)
    assert np.array_equal(found.mask[abs(expected) > 0.5], expected[abs(expected) > 0.5] > 0)


def test_detections_with_masks_compare_and_hash():
    first, same, other = (
        Detection(0, "cat", 0.5, (0, 0, 2, 1), (), np.array([[a, True]])) for a in (1, 1, 0)
    )
    assert first == same != other and len({first, same, other}) == 2


CLASSES = np.add.outer(np.arange(HEIGHT // 2) // 32, np.arange(WIDTH // 2) // 40)
SCORES = np.eye(7)[CLASSES] * 3 - 1


@pytest.mark.parametrize(
    ("output", "quantization"),
    [
        (CLASSES[None], None),
        (CLASSES[None, :, :, None].astype(np.uint8), None),
        (CLASSES[None, None].astype(np.int32), None),
        (SCORES[None], None),
        (SCORES.transpose(2, 0, 1)[None], QuantParams((0.5,), (3,))),
    ],
    ids=["ids", "ids_nhwc", "ids_nchw", "scores_nhwc", "quantized_nchw"],
)
def test_a_class_map_covers_the_frame(output, quantization):
    outputs = {"output": output}
    model = Model(outputs, outputs, quantization=quantization)
    assert (model.metadata.task, model.metadata.decoder) == ("segment", "class_map")
    assert np.array_equal(model.reader.class_map(model.run(outputs)), CLASSES.repeat(2, 0).repeat(2, 1))
    expected = np.full((600, 800), -1)
    expected[50:370, 100:740] = CLASSES[24:104].repeat(4, 0).repeat(4, 1)
    assert np.array_equal(model.reader.class_map(model.run(outputs, PLACEMENT)), expected)
    with pytest.raises(UnsupportedModelError, match="use class_map"):
        model.detect(outputs)


@pytest.mark.parametrize("values", [(0.2, 0.8), (-3, 0.2)], ids=["probabilities", "logits"])
def test_a_map_of_one_channel_is_a_class_map_only_when_somebody_says_so(values):
    outputs = {"output": np.array(values)[CLASSES % 2][None, None]}
    assert Model(outputs, outputs).metadata.task is None
    model = Model(outputs, outputs, file=Metadata(task="segment"), labels=["person"])
    assert model.metadata.labels == ("background", "person")
    assert np.array_equal(model.reader.class_map(model.run(outputs))[::2, ::2], CLASSES % 2)


def test_a_detector_has_no_class_map():
    outputs = heads.yolov8(SCENE)
    model = Model(outputs, outputs)
    with pytest.raises(UnsupportedModelError, match="'class_map' takes"):
        model.reader.class_map(model.run(outputs))
