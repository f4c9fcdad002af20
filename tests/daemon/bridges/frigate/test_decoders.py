"""Each head is made by putting known objects through the inverse of its formulas."""

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensord
from tensord_daemon.bridges.frigate import wire
from tensord_daemon.bridges.frigate.decoders import OutputDecoder
from tests.support import heads
from tests.support.heads import HEIGHT, SIZE, WIDTH, Model

CLASSES = 80
# The first two lie side by side, where Frigate's own NMS would merge them.
OBJECTS = [(3, 0.6, (200, 180, 220, 240)), (3, 0.9, (230, 180, 250, 240)), (78, 0.7, (10, 20, 130, 150))]
TOO_FAINT = (5, 0.3, (150, 10, 190, 50))
OVERLAPPING = (7, 0.5, (14, 24, 134, 154))


def rfdetr(objects, classes):
    """Frigate's class 0 is the model's class 1."""
    return heads.rfdetr([(index + 1, score, box) for index, score, box in objects], classes)


HEADS = {
    heads.ssd: "ssd",
    heads.yolov5: "yologeneric",
    heads.yolov7_grids: "yologeneric",
    heads.yolov8: "yologeneric",
    heads.yolov8_transposed: "yologeneric",
    heads.yolov9_split: "yologeneric",
    heads.yolov10: "yologeneric",
    heads.yolox: "yolox",
    heads.yolo_nas_flat: "yolonas",
    heads.dfine: "dfine",
    rfdetr: "rfdetr",
}


def decoded(head, objects, model_type=None, quantization=None, **options):
    outputs = head(objects, classes=CLASSES, **options)
    model = Model(outputs, head([TOO_FAINT], classes=CLASSES, **options), quantization=quantization)
    rows = OutputDecoder(model.reader).decode(model_type or HEADS[head], model.run(outputs))
    return np.frombuffer(wire.pack_rows(rows), np.float32).reshape(20, 6)


def rows_of(objects):
    rows = np.zeros((20, 6))
    for row, (index, score, (x0, y0, x1, y1)) in zip(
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
    crowd = [(index, 0.5 + index / 100, (x, y, x + 20, y + 20)) for index, (x, y) in enumerate(corners)]
    np.testing.assert_allclose(decoded(head, crowd), rows_of(crowd), atol=1e-5)


@pytest.mark.parametrize("head", HEADS)
def test_boxes_end_at_the_edge(head):
    assert decoded(head, [(1, 0.5, (-10, 200, 40, 270))])[0, 3:5].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("head", "model_type"),
    [
        (head, name)
        for head in (heads.ssd, heads.yolov7_grids, heads.yolo_nas_flat, heads.dfine, heads.yolox)
        for name in sorted({*HEADS.values()} - {HEADS[head]})
    ],
)
def test_the_wrong_model_type_is_an_error(head, model_type):
    with pytest.raises(tensord.UnsupportedModelError, match="correct model_type"):
        decoded(head, OBJECTS, model_type)


def test_a_quantized_head_with_normalised_boxes_is_read():
    rows = decoded(
        heads.yolov8, OBJECTS, quantization=tensord.QuantParams((1 / 255,), (-128,)), unit=SIZE * 2
    )
    np.testing.assert_allclose(rows, rows_of(OBJECTS), atol=0.005)


def test_the_corals_split_head_is_read_in_int8():
    rows = decoded(heads.yolov9_split, OBJECTS, quantization=tensord.QuantParams((0.06,), (60,)))
    np.testing.assert_allclose(rows, rows_of(OBJECTS), atol=0.02)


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
        request.pixels.tobytes() == data
        if isinstance(request, wire.FrigateFrame)
        else isinstance(request.name, str)
    )
