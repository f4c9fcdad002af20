"""Every detector's head is recognised with nothing said, and gives back the objects that it was built from."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensord import InvalidArgumentError, QuantParams, RunFailedError, UnsupportedModelError
from tensord._answers import DECODERS, Placement, structs
from tensord._preprocess import FITS
from tests.support import heads
from tests.support.heads import LABELS, PREDICTIONS, SCENE, SIZE, Model, assert_scene
from tests.support.pictures import overlap

YOLO = ("letterbox", 114, "rgb", 1 / 255)
FAMILIES = {
    heads.ssd: ("ssd", None, None, None, None),
    heads.boxes_and_table: ("boxes", None, None, None, None),
    heads.dfine: ("boxes", None, None, None, None),
    heads.count_first: ("count_first", "letterbox", 114, None, None),
    heads.yolo_nas_flat: ("flat_list", "letterbox", 114, None, None),
    heads.yolov7_flat: ("flat_list", "letterbox", 114, None, None),
    heads.yolov5: ("yolov5", *YOLO),
    heads.yolov5_with_raw_grids: ("yolov5", *YOLO),
    heads.yolov6: ("yolov5", *YOLO),
    heads.yolov8: ("yolov8", *YOLO),
    heads.yolov8_transposed: ("yolov8", *YOLO),
    heads.yolov8_apart: ("yolov8", *YOLO),
    heads.yolov9_split: ("yolov9_split", *YOLO),
    heads.yolov10: ("yolov10", *YOLO),
    heads.yolox: ("yolox", "top_left", 114, "bgr", 1),
    heads.yolox_decoded: ("yolox", "top_left", 114, "bgr", 1),
    heads.nanodet: ("nanodet", "letterbox", 0, "bgr", 1 / 57.375),
    heads.nanodet_plus: ("nanodet", "stretch", None, "bgr", 1 / 57.375),
    heads.rtdetr: ("rtdetr", "stretch", None, "rgb", 1 / 255),
    heads.rtdetr_listed: ("rtdetr", "stretch", None, "rgb", 1 / 255),
    heads.rtdetr_of_transformers: ("rtdetr", None, None, None, None),
    heads.rfdetr: ("rfdetr", "stretch", None, "rgb", 1 / 58.395),
}


def model_of(head, *, quantization=None, said=None, **options):
    """Its outputs for PREDICTIONS, and the model, which finds nothing in a blank picture."""
    outputs = head(PREDICTIONS, **options)
    return outputs, Model(outputs, head([], **options), quantization=quantization, **(said or {}))


def detect(outputs, **options):
    """With a model that gives these outputs for any picture."""
    return Model(outputs, outputs).detect(outputs, **options)


@pytest.mark.parametrize("classes", [3, 80])
@pytest.mark.parametrize("head", FAMILIES)
def test_a_head_is_read_and_fed_as_its_family_is(head, classes):
    outputs, model = model_of(head, classes=classes)
    metadata = model.metadata
    scale = metadata.scale and metadata.scale[0]
    assert (metadata.decoder, metadata.fit, metadata.pad, metadata.channel_order, scale) == FAMILIES[head]
    assert metadata.task == "detect"
    assert_scene(model.detect(outputs))
    assert model.detect(head([], classes=classes)) == []


@pytest.mark.parametrize("head", FAMILIES)
def test_labels_name_the_classes_of_every_head(head):
    outputs, model = model_of(head, said={"labels": LABELS})
    assert [each.label for each in model.detect(outputs)] == ["owl", "cat"]


@pytest.mark.parametrize("head", [*FAMILIES, heads.yolov7_grids])
def test_a_named_decoder_needs_no_blank_picture(head):
    outputs = head(PREDICTIONS)
    decoder = FAMILIES[head][0] if head in FAMILIES else "yolov7_grids"
    assert_scene(Model(outputs, None, decoder=decoder).detect(outputs))


@pytest.mark.parametrize(
    "quantization",
    [
        None,
        QuantParams((1 / 250,), (-126,)),
        QuantParams((1 / 250,), (2,), signed=False),
        QuantParams((1 / 30000,), (0,), num_bits=16),
    ],
    ids=["float", "int8", "uint8", "int16"],
)
@pytest.mark.parametrize("head", [heads.yolov5, heads.yolov8, heads.yolov8_transposed, heads.boxes_and_table])
def test_boxes_may_be_fractions_and_quantized(head, quantization):
    outputs, model = model_of(head, quantization=quantization, unit=SIZE * 2)
    assert_scene(model.detect(outputs), 0.95)


def test_half_precision_and_a_scale_for_each_field():
    (head,) = heads.yolov8(PREDICTIONS).values()
    assert_scene(detect({"output": head.astype(np.float16)}))
    by_field = QuantParams((1.3,) * 4 + (1 / 255,) * 3, (0,) * 7, axis=1, signed=False)
    outputs, model = model_of(heads.yolov8, quantization=by_field)
    assert_scene(model.detect(outputs), 0.95)


@pytest.mark.parametrize("threshold", [0, 0.1, 100 / 255, 0.5, 254 / 255, 1])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_quantized_threshold_keeps_what_the_real_one_would(threshold, transposed):
    rows = heads.yolo_rows([], unit=SIZE * 2)
    rows[:256, 5] = np.arange(256) / 255
    rows[256:, 2] = 0  # These are empty, and so are dropped even with a score of 0.
    outputs = {"output": (rows if transposed else rows.T)[None]}
    model = Model(outputs, outputs, quantization=QuantParams((1 / 255,), (-128,)), decoder="yolov8")
    scores = np.arange(256, dtype=np.float32)[::-1] * np.float32(1 / 255)
    found = model.detect(outputs, threshold=threshold, iou=1)
    assert [each.score for each in found] == scores[scores >= np.float32(threshold)].tolist()


def test_units_are_settled_once_and_not_by_each_frame():
    speck = heads.yolov10([(0, 0.9, (0, 0, 2, 2))])
    assert Model(speck, heads.yolov10(PREDICTIONS)).detect(speck)[0].box == (0, 0, 2, 2)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_ssd_in_any_output_order_ignores_what_lies_past_the_count(order):
    items = list(heads.ssd(PREDICTIONS).items())
    assert_scene(detect(dict(items[index] for index in order)))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1), (3, 2, 1, 0)])
def test_ssd_follows_the_converters_orders_when_scores_look_like_classes(order):
    items = list(heads.ssd([(0, 1.0, (0, 0, 32, 32))]).items())
    assert [(each.index, each.score) for each in detect(dict(items[index] for index in order))] == [(0, 1)]


@pytest.mark.parametrize("labels", [LABELS, ("background", *LABELS)])
def test_the_background_of_a_softmax_is_no_object(labels):
    outputs = heads.boxes_and_table(PREDICTIONS)
    outputs["scores"] = np.dstack([1 - outputs["scores"].sum(2), outputs["scores"]])
    found = Model(outputs, outputs, labels=labels).detect(outputs)
    assert [(each.index, each.label) for each in found] == [(3, "owl"), (1, "cat")]


def test_a_list_with_one_row_is_no_classifiers_output():
    one = heads.yolov7_flat(SCENE[:1])
    for blank in (heads.yolov7_flat([]), heads.yolov7_flat(SCENE)):
        model = Model(one, blank)
        assert [each.box for each in model.detect(one)] == [SCENE[0][2]]
        with pytest.raises(UnsupportedModelError, match="use detections"):
            model.reader.top_k(model.run(one), 1)


def test_yolox_may_be_transposed():
    outputs, blank = (heads.yolox(objects)["output"] for objects in (PREDICTIONS, []))
    blank[..., 5:] = 0.2
    model = Model({"output": outputs.transpose(0, 2, 1)}, {"output": blank.transpose(0, 2, 1)})
    assert_scene(model.detect({"output": outputs.transpose(0, 2, 1)}))


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("classes", [1, 2])
def test_the_last_class_of_a_decoded_yolox_is_no_angle(classes, labels):
    found = [(classes - 1, *SCENE[0][1:])]
    outputs, blank = (heads.yolox_decoded(objects, classes=classes) for objects in (found, []))
    blank["output"][..., 4:] = 1e-4
    blank["output"][..., -1] = np.random.default_rng(0).uniform(0.5, 0.9, blank["output"].shape[1])
    model = Model(outputs, blank, **({"labels": LABELS[:classes]} if labels else {}))
    assert model.metadata.decoder == "yolox"
    assert [(each.index, each.box) for each in model.detect(outputs)] == [(classes - 1, SCENE[0][2])]


def test_a_transposed_table_that_is_zero_but_for_its_objects_is_yolov8s():
    rows = heads.yolo_rows(PREDICTIONS, unit=SIZE * 2)
    rows[~rows[:, 4:].any(1)] = 0
    assert_scene(detect({"output": rows[None]}))


@pytest.mark.parametrize("classes", [96, 296])
def test_a_yolo_with_as_many_fields_as_a_transformer_has_queries_is_still_a_yolo(classes):
    outputs, blank = (heads.yolov8(each, classes=classes, unit=SIZE * 2) for each in (PREDICTIONS, []))
    blank["output0"][0, 4:] = np.random.default_rng(0).uniform(0, 1e-4, (classes, 1680))
    model = Model(outputs, blank)
    assert model.metadata.decoder == "yolov8"
    assert_scene(model.detect(outputs))


def test_finished_rows_may_be_as_many_as_the_cells_of_a_grid():
    """At this size, the strides 16 and 32 have 400 cells."""
    outputs, blank = ({"y": heads.padded(heads.yolov10(each)["output0"][0], 400)} for each in (SCENE, []))
    for model in (Model(outputs, blank), Model(outputs, outputs)):
        assert_scene(model.detect(outputs))
    tiny = {"y": heads.yolo_rows([], classes=2, unit=SIZE * 2)[None, -400:]}
    tiny["y"][0, 7, 5] = 0.9
    assert Model(tiny, tiny).metadata.decoder == "yolov8"


def test_yolo_of_any_size_gets_640_pixels():
    outputs = {"output": np.zeros((1, 84, 1344))}  # For the 256 pixels of the blank picture.
    assert Model(outputs, outputs, shape=(1, 3, -1, -1)).metadata.input_shape == (1, 3, 640, 640)


def test_a_decoded_head_that_may_have_objectness_needs_its_decoder_named():
    outputs = {"output": heads.yolo_rows(PREDICTIONS, objectness=True)[None]}
    with pytest.raises(UnsupportedModelError, match="already decoded"):
        detect(outputs)
    assert_scene(Model(outputs, outputs, decoder="yolov5").detect(outputs))


def test_boxes_come_back_through_crop_and_letterbox():
    placement = Placement(source=(100, 50, 740, 370), target=(0, 48, 320, 208), frame_size=(800, 600))
    in_the_bar = (1, 0.99, (10, 0, 50, 40))
    found = detect(heads.ssd([*SCENE, in_the_bar]), placement=placement)
    assert [each.box for each in found] == [(180, 82, 340, 354), (460, 50, 700, 174)]


def test_a_sliver_still_makes_a_crop():
    (found,) = detect(heads.ssd([(0, 0.9, (319.7, 10.1, 330, 10.3))]))
    assert found.box == (319, 10, 320, 11)


@given(
    st.lists(st.tuples(*[st.integers(0, 12)] * 4, st.integers(1, 99), st.integers(0, 1)), max_size=25),
    st.sampled_from([0, 0.25, 0.5, 1]),
)
def test_suppression_equals_the_textbook_loop(rows, iou):
    objects = [
        (index, score / 100, (x + 3, y + 3, x + w + 4, y + h + 4)) for x, y, w, h, score, index in rows
    ]
    expected = []
    for index, _, box in sorted(objects, key=lambda each: -each[1]):
        if all(index != other or overlap(box, better) <= iou for other, better in expected):
            expected.append((index, box))
    found = detect(heads.count_first(objects), threshold=0, iou=iou)
    assert [(each.index, each.box) for each in found] == expected


def test_the_number_of_detections_is_bounded():
    assert len(detect(heads.yolov8([]), threshold=0)) == 1000


def spoiled(outputs, index, value):
    next(iter(outputs.values()))[index] = value
    return outputs


def with_angles():
    (head,) = heads.yolov8(PREDICTIONS).values()
    return {"output": np.hstack([head, np.random.default_rng(0).uniform(-0.7, 2.3, head[:, :1].shape)])}


@pytest.mark.parametrize(
    ("outputs", "error", "words"),
    [
        ({"y": np.zeros((1, 1001))}, UnsupportedModelError, r"\(1, 1001\); use top_k"),
        ({"y": np.zeros((1, 85, 16, 20))}, UnsupportedModelError, "no decoder recognises"),
        (heads.yolov7_grids(SCENE), UnsupportedModelError, "name that decoder"),  # Its anchors are unknown.
        ({"y": with_angles()["output"].transpose(0, 2, 1)}, UnsupportedModelError, "rotated boxes"),
        (with_angles(), UnsupportedModelError, "rotated boxes"),
        (spoiled(heads.yolov8(SCENE), (0, 5, 5), np.nan), RunFailedError, "NaN"),
        (spoiled(heads.yolov8(SCENE), (0, 2, 137), np.inf), RunFailedError, "NaN or infinity"),
        (spoiled(heads.yolox(SCENE), (0, 5, 4), np.nan), RunFailedError, "NaN"),
        (spoiled(heads.yolox(SCENE), (0, 5, 4), -7), UnsupportedModelError, "scores from 0 to 1"),
        (spoiled(heads.yolov10(SCENE), (0, 0, 5), 1.5), UnsupportedModelError, "whole class numbers"),
        (heads.ssd(SCENE) | {"output3": np.array([99.0])}, RunFailedError, "counts 99 boxes"),
        (spoiled(heads.ssd(SCENE), (0, 0), (40, 64, 120, 200)), UnsupportedModelError, "in pixels"),
        (
            {"boxes": np.random.default_rng(0).normal(size=(1, 99, 4)), "scores": np.zeros((1, 99, 2))},
            UnsupportedModelError,
            "offsets from anchors",
        ),
    ],
)
def test_a_failure_never_looks_like_an_empty_scene(outputs, error, words):
    with pytest.raises(error, match=words):
        detect(outputs)


@pytest.mark.parametrize("queries", [15, 100])
@pytest.mark.parametrize("said", [{}, {"labels": LABELS}, {"labels": LABELS, "decoder": "rtdetr"}])
def test_a_softmax_over_the_queries_classes_is_not_read_as_sigmoids(queries, said):
    outputs = heads.rtdetr_of_transformers(PREDICTIONS, classes=len(LABELS) + 1)
    outputs = {name: output[:, :queries] for name, output in outputs.items()}
    outputs["logits"][0, len(PREDICTIONS) :, -1] = 8  # The first DETR's "no object".
    with pytest.raises(UnsupportedModelError, match="softmax"):
        Model(outputs, outputs, **said).detect(outputs)


@pytest.mark.parametrize(("head", "step"), [(heads.yolov8, 2.5), (heads.yolov10, 0.3)])
def test_scores_that_share_a_step_with_large_numbers_are_refused(head, step):
    outputs, model = model_of(head, quantization=QuantParams((step,), (-128,)))
    with pytest.raises(UnsupportedModelError, match=f"steps of {step}, too coarse"):
        model.detect(outputs)


def test_a_decoder_that_does_not_fit_says_what_it_takes():
    outputs, model = model_of(heads.yolox, said={"decoder": "ssd"})
    with pytest.raises(UnsupportedModelError, match="'ssd' takes boxes"):
        model.detect(outputs)


def test_a_threshold_must_be_a_fraction():
    with pytest.raises(InvalidArgumentError, match="from 0 to 1"):
        detect(heads.ssd(SCENE), threshold=math.nan)


def test_python_has_the_librarys_names():
    assert ("", *DECODERS, "rotated") == structs.DECODER_NAMES
    assert structs.FIT_NAMES == FITS
