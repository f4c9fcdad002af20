"""Each head is made by putting known objects through the inverse of its formulas."""

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensord
from tensord._answers.outputs import Output
from tensord_daemon.bridges.frigate import wire
from tensord_daemon.bridges.frigate.decoders import decode

WIDTH, HEIGHT, CLASSES = 320, 256, 80
STRIDES = (8, 16, 32)
ANCHORS = [(12, 16, 19, 36, 40, 28), (36, 75, 76, 55, 72, 146), (142, 110, 192, 243, 459, 401)]

# Class, score, x0, y0, x1, y1. The first two lie side by side, where Frigate's own NMS would merge them.
OBJECTS = [(3, 0.6, 200, 180, 220, 240), (3, 0.9, 230, 180, 250, 240), (79, 0.7, 10, 20, 130, 150)]
TOO_FAINT = (5, 0.3, 150, 10, 190, 50)
OVERLAPPING = (7, 0.5, 14, 24, 134, 154)


def centered(box):
    x0, y0, x1, y1 = box
    return np.array([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0])


def ssd(objects):
    table = np.array(objects, np.float32)
    boxes = table[:, [3, 2, 5, 4]] / (HEIGHT, WIDTH, HEIGHT, WIDTH)
    return [boxes[None], table[None, :, 0], table[None, :, 1], np.array([len(objects)], np.float32)]


def ssd_of_tensorflow_2(objects):
    boxes, classes, scores, count = ssd(objects)
    return [scores, boxes, count, classes]


def yolov8(objects):
    head = np.zeros((1, 4 + CLASSES, 1680), np.float32)
    for column, (index, score, *box) in enumerate(objects):
        head[0, :4, column], head[0, 4 + index, column] = centered(box), score
    return [head]


def yolov8_transposed(objects):
    return [yolov8(objects)[0].transpose(0, 2, 1)]


def yolov7(objects):
    grids = [np.zeros((3, 5 + CLASSES, HEIGHT // stride, WIDTH // stride), np.float32) for stride in STRIDES]
    for number, (index, score, *box) in enumerate(objects):
        level, anchor = number % 3, (2, 1, 0)[number % 3] if number < 3 else 2
        center, sides = np.split(centered(box), 2)
        column, row = cell = (center // STRIDES[level]).astype(int)
        values = grids[level][anchor, :, row, column]
        values[:2] = (center / STRIDES[level] - cell + 0.5) / 2
        values[2:4] = np.sqrt(sides / ANCHORS[level][2 * anchor : 2 * anchor + 2]) / 2
        values[4], values[5 + index] = 0.95, score / 0.95
    return [grid.reshape(1, -1, *grid.shape[2:]) for grid in grids]


def yolox(objects):
    grids = [np.zeros((HEIGHT // stride, WIDTH // stride, 5 + CLASSES), np.float32) for stride in STRIDES]
    for number, (index, score, *box) in enumerate(objects):
        center, sides = np.split(centered(box) / STRIDES[number % 3], 2)
        values = grids[number % 3][int(center[1]), int(center[0])]
        values[:5] = *(center % 1), *np.log(sides), 0.95
        values[5 + index] = score / 0.95
    return [np.concatenate([grid.reshape(-1, 5 + CLASSES) for grid in grids])[None]]


def yolonas(objects):
    rows = [(0, *box, score, index) for index, score, *box in objects]
    return [np.array([*rows, [-1] * 7, [0, 1, 1, 9, 9, 0.99, 1]], np.float32)]


def dfine(objects):
    table = np.array(objects, np.float32)
    return [table[None, :, 0].astype(np.int64), table[None, :, 2:], table[None, :, 1]]


def rfdetr(objects):
    chances = np.full((len(objects), 1 + CLASSES), 1e-12)
    for row, (index, score, *_) in enumerate(objects):
        chances[row, [0, 1 + index]] = 1 - score, score
    boxes = np.array([centered(box) for _, _, *box in objects]) / (WIDTH, HEIGHT, WIDTH, HEIGHT)
    return [boxes[None], np.log(chances)[None] + 3]


HEADS = {
    ssd_of_tensorflow_2: "ssd",
    ssd: "ssd",
    yolov8: "yologeneric",
    yolov8_transposed: "yologeneric",
    yolov7: "yologeneric",
    yolox: "yolox",
    yolonas: "yolonas",
    dfine: "dfine",
    rfdetr: "rfdetr",
}


def decoded(head, objects, model_type=None):
    outputs = [Output(f"output{index}", array) for index, array in enumerate(head(objects))]
    return reply_to(model_type or HEADS[head], outputs)


def reply_to(model_type, outputs):
    return np.frombuffer(wire.pack_rows(decode(model_type, outputs, (WIDTH, HEIGHT))), np.float32).reshape(
        20, 6
    )


def rows_of(objects):
    rows = np.zeros((20, 6))
    for row, (index, score, x0, y0, x1, y1) in zip(
        rows, sorted(objects, key=lambda one: -one[1]), strict=False
    ):
        row[:] = index, score, y0 / HEIGHT, x0 / WIDTH, y1 / HEIGHT, x1 / WIDTH
    return rows


@pytest.mark.parametrize("head", HEADS)
def test_objects_come_back_best_first(head):
    rows = decoded(head, [*OBJECTS, TOO_FAINT, OVERLAPPING])
    has_own_nms = HEADS[head] in ("ssd", "yolonas")
    np.testing.assert_allclose(rows, rows_of([*OBJECTS, OVERLAPPING] if has_own_nms else OBJECTS), atol=1e-5)


@pytest.mark.parametrize("head", HEADS)
def test_an_empty_scene_gives_zeros(head):
    assert not decoded(head, [TOO_FAINT]).any()


@pytest.mark.parametrize("head", HEADS)
def test_the_best_twenty_are_kept(head):
    corners = [(x, y) for x in range(0, 320, 64) for y in range(0, 240, 40)]
    crowd = [(index, 0.5 + index / 100, x, y, x + 20, y + 20) for index, (x, y) in enumerate(corners)]
    np.testing.assert_allclose(decoded(head, crowd), rows_of(crowd), atol=1e-5)


@pytest.mark.parametrize("head", HEADS)
def test_boxes_end_at_the_edge(head):
    assert decoded(head, [(1, 0.5, -10, 200, 40, 270)])[0, 3:5].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("head", "model_type"),
    [
        (head, name)
        for head in (ssd, yolov7, yolonas, dfine)
        for name in sorted({*HEADS.values()} - {HEADS[head]})
    ],
)
def test_the_wrong_model_type_is_an_error(head, model_type):
    with pytest.raises(tensord.UnsupportedModelError, match="correct model_type"):
        decoded(head, OBJECTS, model_type)


@given(st.integers(0, 3), st.integers(0, 11), st.sampled_from([np.nan, np.inf, -1, 0, 0.5, 1, 2, 7, 2**30]))
def test_the_quick_way_for_an_ssd_agrees_with_the_clients_decoder(part, position, value):
    def outcome(outputs):
        try:
            return reply_to("ssd", [Output("output", array) for array in outputs]).round(5).tolist()
        except tensord.Error as error:
            return str(error)

    outputs = ssd(OBJECTS)
    outputs[part].flat[position % outputs[part].size] = value
    assert outcome(outputs) == outcome([*outputs[:3], outputs[3].reshape(())])


def test_a_quantized_head_with_normalised_boxes_is_read():
    (head,) = yolov8(OBJECTS)
    head[0, :4] /= np.array([[WIDTH], [HEIGHT]] * 2)
    output = Output("head", (np.rint(head * 255) - 128).astype(np.int8), 1 / 255, -128)
    np.testing.assert_allclose(reply_to("yologeneric", [output]), rows_of(OBJECTS), atol=0.005)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from(["uint8", "float32", "ssd", "x"]),
    lambda inner: st.lists(inner, max_size=4),
)
FIELDS = st.sampled_from(["model_request", "model_data", "model_name", "shape", "dtype", "model_type"])


@given(st.dictionaries(FIELDS, VALUES).map(msgspec.json.encode) | st.binary(), st.binary(max_size=12))
def test_any_message_is_parsed_or_refused(header, data):
    try:
        request = wire.parse([memoryview(header), memoryview(data)])
    except tensord.InvalidArgumentError:
        return
    assert (
        request.pixels.tobytes() == data if isinstance(request, wire.Frame) else isinstance(request.name, str)
    )
