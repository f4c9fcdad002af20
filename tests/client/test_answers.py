"""Decoders, on outputs that are built from known boxes by each publisher's formulas."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tensord._answers import DECODERS, Classification, detections, recognize, top_k
from tensord._answers.geometry import MAX_DETECTIONS, suppress_overlaps
from tensord._preprocess import Placement
from tensord_shm.errors import Error, InvalidArgumentError, RunFailedError, UnsupportedModelError
from tensord_shm.specs import PortSpec, QuantParams
from tests.support.pictures import overlap

SIZE = WIDTH, HEIGHT = 320, 256
LABELS = ("cat", "dog", "owl")
SCENE = [("owl", 0.9, (40, 64, 120, 200)), ("cat", 0.7, (180, 30, 300, 110))]
# The first is a second opinion on the owl, and the other is too faint.
PREDICTIONS = [*SCENE, ("owl", 0.8, (44, 60, 124, 196)), ("dog", 0.3, (10, 10, 60, 60))]
CELLS = [(x, y, s) for s in (8, 16, 32) for y in range(HEIGHT // s) for x in range(WIDTH // s)]


def output(array, name="out", quantization=None):
    array = np.asarray(array)
    if quantization:
        array = quantization.quantize(array)
    elif array.dtype == np.float64:
        array = array.astype(np.float32)
    spec = PortSpec(
        name=name,
        dtype=array.dtype.name,
        shape=array.shape,
        default_shape=array.shape,
        quantization=quantization,
    )
    return spec, array


def detect(outputs, labels=LABELS, placement=None, threshold=0.5, iou=0.45, decoder=None):
    return detections(outputs, SIZE, labels, placement, threshold=threshold, iou=iou, decoder=decoder)


def assert_scene(found, least_overlap=0.999):
    assert [each.label for each in found] == [label for label, _, _ in SCENE]
    for each, (label, score, box) in zip(found, SCENE, strict=True):
        assert each.index == LABELS.index(label)
        assert each.score == pytest.approx(score, abs=0.01)
        assert overlap(each.box, box) >= least_overlap


def yolo_rows(*, anchors=1, objectness, normalised=False, predictions=PREDICTIONS):
    """As in a real head, every prediction has a box around its cell, and nearly all have no score."""
    rows = np.zeros((len(CELLS) * anchors, 4 + objectness + len(LABELS)))
    rows[:, :4] = [((x + 0.5) * s, (y + 0.5) * s, s, s) for x, y, s in CELLS] * anchors
    for row, (label, score, (x0, y0, x1, y1)) in zip(rows[137::411], predictions, strict=False):
        row[:4] = (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0
        row[4 + objectness + LABELS.index(label)] = math.sqrt(score) if objectness else score
        if objectness:
            row[4] = math.sqrt(score)
    if normalised:
        rows[:, :4] /= SIZE * 2
    return rows


def yolox_rows():
    rows = yolo_rows(objectness=True)
    for row, (x, y, stride) in zip(rows, CELLS, strict=True):
        row[:4] = row[0] / stride - x, row[1] / stride - y, *np.log(row[2:4] / stride)
    return rows


def listed(predictions=PREDICTIONS):
    labels, scores, boxes = zip(*predictions, strict=True)
    return (
        np.array(boxes, float),
        np.array([LABELS.index(label) for label in labels], float),
        np.array(scores),
    )


def ssd_outputs(predictions=PREDICTIONS, junk=np.nan):
    boxes, classes, scores = listed(predictions)
    parts = boxes[:, [1, 0, 3, 2]] / (HEIGHT, WIDTH, HEIGHT, WIDTH), classes, scores
    padded = [np.concatenate([part, np.full((3, *part.shape[1:]), junk)])[None] for part in parts]
    return [output(part) for part in (*padded, [float(len(scores))])]


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_ssd_in_any_output_order_ignores_what_lies_past_the_count(order):
    outputs = ssd_outputs()
    assert_scene(detect([outputs[index] for index in order]))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1), (3, 2, 1, 0)])
def test_ssd_follows_the_converters_orders_when_scores_look_like_classes(order):
    outputs = ssd_outputs([("cat", 1.0, (0, 0, 32, 32))])
    assert [(d.label, d.score) for d in detect([outputs[index] for index in order])] == [("cat", 1.0)]


@pytest.mark.parametrize("form", ["pixels", "normalised", "int8", "uint8", "float16"])
@pytest.mark.parametrize("name", ["yolov5", "yolov8"])
def test_yolo_heads_decode_alike_however_they_were_exported(name, form):
    normalised = form not in ("pixels", "float16")
    if name == "yolov5":
        head = yolo_rows(anchors=3, objectness=True, normalised=normalised)[None]
    else:
        head = yolo_rows(objectness=False, normalised=normalised).T[None]
    quantization = {
        "int8": QuantParams((1 / 250,), (-126,)),
        "uint8": QuantParams((1 / 250,), (2,), signed=False),
    }.get(form)
    outputs = [output(head.astype(np.float16) if form == "float16" else head, quantization=quantization)]
    assert recognize(outputs, SIZE) == name
    assert_scene(detect(outputs), 0.95 if quantization else 0.999)


def test_yolov5_beside_its_raw_grids():
    grids = [output(np.zeros((1, 3, HEIGHT // s, WIDTH // s, 8))) for s in (8, 16, 32)]
    assert_scene(detect([*grids, output(yolo_rows(anchors=3, objectness=True)[None])]))


def test_yolox_adds_the_grid():
    assert_scene(detect([output(yolox_rows()[None])]))


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize(("objectness", "decoder"), [(True, "yolov5"), (False, "yolov8")])
def test_a_decoded_head_in_the_shape_of_yolox_needs_its_decoder_named(objectness, decoder, normalised):
    outputs = [output(yolo_rows(objectness=objectness, normalised=normalised)[None])]
    with pytest.raises(UnsupportedModelError, match="already decoded"):
        detect(outputs)
    assert_scene(detect(outputs, decoder=decoder))


@pytest.mark.parametrize("unit", [1, SIZE * 2])
def test_an_end_to_end_head(unit):
    boxes, classes, scores = listed()
    rows = np.zeros((1, 300, 6))
    rows[0, :4] = np.column_stack([boxes / unit, scores, classes])
    assert_scene(detect([output(rows)]))


@pytest.mark.parametrize("unit", [1, SIZE * 2])
@pytest.mark.parametrize("reverse", [False, True])
def test_plain_boxes_with_a_score_for_each_class(unit, reverse):
    boxes, classes, scores = listed()
    table = np.eye(3)[classes.astype(int)] * scores[:, None]
    outputs = [output((boxes / unit)[None]), output(table[None])]
    assert_scene(detect(outputs[::-1] if reverse else outputs))


@pytest.mark.parametrize("labels", [LABELS, ("background", *LABELS)])
def test_the_background_of_a_softmax_is_no_object(labels):
    boxes, classes, scores = listed()
    table = np.column_stack([1 - scores, np.eye(3)[classes.astype(int)] * scores[:, None]])
    found = detect([output(table[None], "scores"), output(boxes[None], "boxes")], labels)
    assert [(each.index, each.label) for each in found] == [(3, "owl"), (1, "cat")]


@pytest.mark.parametrize("count", [0, 4])
def test_plain_boxes_with_scores_and_classes(count):
    boxes, classes, scores = (part[:count] for part in listed())
    found = detect([output(boxes), output(classes.astype(np.int64)), output(scores)])
    assert [each.box for each in found] == [box for _, _, box in SCENE][:count]


def test_boxes_come_back_through_crop_and_letterbox():
    placement = Placement(source=(100, 50, 740, 370), target=(0, 48, 320, 208))
    in_the_bar = ("dog", 0.99, (10, 0, 50, 40))
    found = detect(ssd_outputs([*SCENE, in_the_bar]), placement=placement)
    assert [each.box for each in found] == [(180, 82, 340, 354), (460, 50, 700, 174)]


def test_a_sliver_still_makes_a_crop():
    (found,) = detect(ssd_outputs([("cat", 0.9, (319.7, 10.1, 330, 10.3))]))
    assert found.box == (319, 10, 320, 11)


def test_threshold_and_iou_decide_what_stays():
    assert [each.label for each in detect(ssd_outputs(), threshold=0.2, iou=1)] == [
        "owl",
        "owl",
        "cat",
        "dog",
    ]
    assert detect(ssd_outputs(), threshold=0.95) == []


def test_without_a_label_the_index_stands_in():
    assert [each.label for each in detect(ssd_outputs(), labels=("cat",))] == ["2", "cat"]


@given(
    st.lists(st.tuples(*[st.integers(0, 12)] * 4, st.integers(0, 99), st.integers(0, 1)), max_size=25),
    st.sampled_from([0, 0.25, 0.5, 1]),
)
def test_suppression_equals_the_textbook_loop(rows, iou):
    boxes = [(x, y, x + w + 1, y + h + 1) for x, y, w, h, _, _ in rows]
    expected = []
    for i in sorted(range(len(rows)), key=lambda i: -rows[i][4]):
        if all(rows[i][5] != rows[j][5] or overlap(boxes[i], boxes[j]) <= iou for j in expected):
            expected.append(i)
    table = np.array(rows, float).reshape(-1, 6)
    assert suppress_overlaps(np.reshape(boxes, (-1, 4)), table[:, 4], table[:, 5], iou) == expected


def test_the_number_of_detections_is_bounded():
    assert len(detect([output(yolo_rows(objectness=False).T[None])], threshold=0)) == MAX_DETECTIONS


def spoiled(rows, column, value):
    rows[5, column] = value
    return rows


@pytest.mark.parametrize(
    ("outputs", "error", "words"),
    [
        ([output(np.zeros((1, 1001)))], UnsupportedModelError, r"no decoder recognises.*\(1, 1001\)"),
        ([output(np.zeros((1, 85, 22, 22)))], UnsupportedModelError, "no decoder recognises"),
        ([output(spoiled(yolo_rows(objectness=False), 5, np.nan).T[None])], RunFailedError, "NaN"),
        ([output(spoiled(yolox_rows(), 4, np.nan)[None])], RunFailedError, "NaN"),
        ([output(spoiled(yolox_rows(), 4, -7)[None])], UnsupportedModelError, "scores from 0 to 1"),
        ([*ssd_outputs()[:3], output([99.0])], RunFailedError, "counts 99 boxes"),
        (
            [output(yolo_rows(objectness=False).T[None], quantization=QuantParams((2.5,), (-128,)))],
            UnsupportedModelError,
            "too coarse",
        ),
        (
            [output(np.random.default_rng(0).normal(size=(1, 99, 4))), output(np.zeros((1, 99, 2)))],
            UnsupportedModelError,
            "offsets from anchors",
        ),
    ],
)
def test_a_failure_never_looks_like_an_empty_scene(outputs, error, words):
    with pytest.raises(error, match=words):
        detect(outputs)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"threshold": 50}, InvalidArgumentError, "threshold must be"),
        ({"threshold": math.nan}, InvalidArgumentError, "threshold must be"),
        ({"iou": "0.5"}, InvalidArgumentError, "iou must be"),
        ({"decoder": "yolo"}, InvalidArgumentError, "one of ssd, yolov5"),
        ({"decoder": "ssd"}, UnsupportedModelError, "'ssd' takes boxes"),
        ({"labels": ("cat", "dog")}, InvalidArgumentError, "3 classes, but there are 2 labels"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        detect([output(yolox_rows()[None])], **arguments)


SHAPES = [
    (),
    (1,),
    (0,),
    (0, 4),
    (1, 0),
    (1, 0, 4),
    (1, 0, 6),
    (1, 0, 2),
    (1, 3),
    (1, 3, 4),
    (1, 3, 2),
    (1, 3, 0),
]
SHAPES += [(1, 3, 6), (1, 21, 7), (1, 7, 21), (1, 63, 7)]
ARRAYS = hnp.arrays(
    st.sampled_from([np.float32, np.int64]),
    st.sampled_from(SHAPES),
    elements=st.sampled_from([0, 1, 2, -1, 99]),
)


@given(st.lists(ARRAYS, max_size=4), st.sampled_from([None, *DECODERS]))
def test_any_outputs_give_usable_boxes_or_a_typed_error(arrays, decoder):
    try:
        found = detections(
            [output(a) for a in arrays], (32, 32), (), None, threshold=0, iou=0.5, decoder=decoder
        )
    except Error:
        return
    for each in found:
        x0, y0, x1, y1 = each.box
        assert 0 <= x0 < x1 <= 32 and 0 <= y0 < y1 <= 32 and 0 <= each.score <= 1


def test_top_k_dequantizes_and_breaks_ties_by_index():
    scores = output([[0.25, 0.5, 0.25]], quantization=QuantParams((1 / 256,), (-128,)))
    assert top_k([scores], 2, LABELS) == [Classification(1, "dog", 0.5), Classification(0, "cat", 0.25)]


def test_top_k_turns_logits_into_probabilities():
    logits = np.log([1, 6, 3]).reshape(1, 3, 1, 1) + 500
    assert [c.score for c in top_k([output(logits)], 5, ())] == pytest.approx([0.6, 0.3, 0.1], abs=1e-4)
    assert top_k([output([[math.log(3)]])], 1, ())[0].score == pytest.approx(0.75)


def test_top_k_lines_labels_up_around_a_background_class():
    names = [f"class {i}" for i in range(1000)]
    assert top_k([output(np.eye(1001)[8])], 1, names)[0].label == "class 7"
    assert top_k([output(np.eye(1000)[7])], 1, ["background", *names])[0].label == "class 7"


@pytest.mark.parametrize(
    ("outputs", "k", "error"),
    [
        (ssd_outputs(), 1, UnsupportedModelError),
        ([output(np.zeros((2, 3)))], 1, UnsupportedModelError),
        ([output(np.array([2, 0, 1]))], 1, UnsupportedModelError),
        ([output([0.1, np.nan, 0.3])], 1, RunFailedError),
        ([output([0.1, 0.2, 0.3])], 0, InvalidArgumentError),
        ([output([0.1, 0.2, 0.3, 0.4])], 1, InvalidArgumentError),
    ],
)
def test_top_k_refuses(outputs, k, error):
    with pytest.raises(error):
        top_k(outputs, k, LABELS)
