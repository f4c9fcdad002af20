"""Detectors' outputs, built from known objects by the inverse of each publisher's formulas, and ways to read them."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from tensord._answers import BoxFilter, ImageLayout, RunArrays
from tensord._answers.reader import AnswerReader
from tensord._statement import statement_of
from tensord_daemon.worker.meaning.settling import settle
from tensord_daemon.worker.meaning.studying import study
from tensord_drivers import ModelSource
from tensord_shm.protocol.metadata import Statement
from tensord_shm.specs import Metadata, PortSpec, Signature
from tests.support.pictures import overlap

SIZE = WIDTH, HEIGHT = 320, 256
LABELS = ("cat", "dog", "owl")
SCENE = [(2, 0.9, (40, 64, 120, 200)), (0, 0.7, (180, 30, 300, 110))]
"""Class, score and box."""
PREDICTIONS = [*SCENE, (2, 0.8, (44, 60, 124, 196)), (1, 0.3, (10, 10, 60, 60))]
"""With a second opinion on the owl, and an object that is too faint."""
ANCHORS = [(12, 16, 19, 36, 40, 28), (36, 75, 76, 55, 72, 146), (142, 110, 192, 243, 459, 401)]


def cells(strides=(8, 16, 32)):
    return np.array(
        [(x, y, s) for s in strides for y in range(HEIGHT // s) for x in range(WIDTH // s)], float
    )


def centred(box):
    x0, y0, x1, y1 = box
    return np.array([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0])


def columns(objects):
    """Boxes, classes and scores."""
    boxes = np.reshape([box for _, _, box in objects], (-1, 4)).astype(float)
    return boxes, *(np.array([each[field] for each in objects], float) for field in (0, 1))


def padded(rows, count, filler=0.0):
    return np.concatenate([rows, np.full((count - len(rows), *rows.shape[1:]), filler, rows.dtype)])[None]


def yolo_rows(objects, *, classes=3, anchors=1, objectness=False, unit=1):
    """As in a real head, every prediction has a box around its cell, and nearly all have no score."""
    x, y, stride = np.tile(cells(), (anchors, 1)).T
    rows = np.zeros((len(x), 4 + objectness + classes))
    rows[:, :4] = np.column_stack([(x + 0.5) * stride, (y + 0.5) * stride, stride, stride])
    for row, (index, score, box) in zip(rows[137::41], objects, strict=False):
        row[:4] = centred(box)
        row[4 + objectness + index] = math.sqrt(score) if objectness else score
        if objectness:
            row[4] = math.sqrt(score)
    rows[:, :4] /= unit
    return rows


def yolov5(objects, **options):
    return {"output": yolo_rows(objects, anchors=3, objectness=True, **options)[None]}


def yolov5_with_raw_grids(objects, **options):
    grids = {f"grid{s}": np.zeros((1, 3, HEIGHT // s, WIDTH // s, 8)) for s in (8, 16, 32)}
    return grids | yolov5(objects, **options)


def yolov6(objects, **options):
    return {"output": np.insert(yolo_rows(objects, **options), 4, 1, axis=1)[None]}


def yolov7_grids(objects, classes=3):
    grids = [np.zeros((3, 5 + classes, HEIGHT // stride, WIDTH // stride)) for stride in (8, 16, 32)]
    for number, (index, score, box) in enumerate(objects):
        level, anchor = 2 - number % 2, number // 2 % 3
        centre, sides = np.split(centred(box), 2)
        column, row = cell = (centre // (8 << level)).astype(int)
        values = grids[level][anchor, :, row, column]
        values[:2] = (centre / (8 << level) - cell + 0.5) / 2
        values[2:4] = np.sqrt(sides / ANCHORS[level][2 * anchor : 2 * anchor + 2]) / 2
        values[4], values[5 + index] = 0.95, score / 0.95
    return {f"grid{level}": grid.reshape(1, -1, *grid.shape[2:]) for level, grid in enumerate(grids)}


def yolov8(objects, **options):
    return {"output0": yolo_rows(objects, **options).T[None]}


def yolov8_transposed(objects, **options):
    return {"output0": yolo_rows(objects, **options)[None]}


def yolov8_apart(objects, **options):
    boxes, scores = np.split(yolo_rows(objects, **options).T[None], [4], axis=1)
    return {"scores": scores, "boxes": boxes}


def yolov10(objects, unit=1, **_):
    boxes, classes, scores = columns(objects)
    return {"output0": padded(np.column_stack([boxes / unit, scores, classes]), 300)}


def yolox(objects, **options):
    rows, grid = yolo_rows(objects, objectness=True, **options), cells()
    rows[:, :2] = rows[:, :2] / grid[:, 2:] - grid[:, :2]
    rows[:, 2:4] = np.log(rows[:, 2:4] / grid[:, 2:])
    return {"output": rows[None]}


def yolox_decoded(objects, **options):
    rows = yolo_rows(objects, objectness=True, **options)
    rows[rows[:, 4] == 0, 5:] = 0.2  # Where there is no object, its classes were never trained.
    return {"output": rows[None]}


def distributions(objects, *, classes, bins, strides, centre):
    """Scores, and for each side logits whose softmax has the side's distance from the cell as its mean."""
    grid = cells(strides)
    scores, sides = np.zeros((len(grid), classes)), np.full((len(grid), 4, bins), -30.0)
    for index, score, (x0, y0, x1, y1) in objects:
        x, y = ((grid[:, :2] + centre) * grid[:, 2:]).T
        distances = np.column_stack([x - x0, y - y0, x1 - x, y1 - y]) / grid[:, 2:]
        free = (distances > 0).all(1) & (distances < bins - 1).all(1) & ~scores.any(1)
        row = np.flatnonzero(free)[0]
        scores[row, index] = score
        for side, distance in zip(sides[row], distances[row], strict=True):
            side[int(distance) : int(distance) + 2] = np.log(
                np.array([1 - distance % 1, distance % 1]) + 1e-9
            )
    return scores, sides.reshape(len(grid), -1)


def logit(scores):
    chances = np.clip(scores, 1e-3, 1 - 1e-3)
    return np.log(chances / (1 - chances))


def yolov9_split(objects, classes=3):
    scores, sides = distributions(objects, classes=classes, bins=16, strides=(8, 16, 32), centre=0.5)
    return {"best": logit(scores).max(1)[None, :, None], "classes": logit(scores)[None], "boxes": sides[None]}


def nanodet(objects, classes=3):
    parts = distributions(objects, classes=classes, bins=8, strides=(8, 16, 32), centre=0.5)
    levels = [level for part in parts for level in np.split(part, [1280, 1600])]
    return {f"output{index}": level for index, level in enumerate(levels)}


def nanodet_plus(objects, classes=3):
    parts = distributions(objects, classes=classes, bins=8, strides=(8, 16, 32, 64), centre=0)
    return {"output": np.hstack(parts)[None]}


def queries(objects, classes):
    """Boxes and a table of scores, among 300 small boxes all over the picture."""
    chance = np.random.default_rng(0)
    boxes = np.hstack([chance.uniform(0.1, 0.9, (300, 2)), chance.uniform(0.02, 0.2, (300, 2))])
    scores = np.full((300, classes), 0.01)
    for row, (index, score, box) in enumerate(objects):
        boxes[row], scores[row, index] = centred(box) / (SIZE * 2), score
    return boxes, scores


def rtdetr(objects, classes=3):
    return {"output0": np.hstack(queries(objects, classes))[None]}


def rtdetr_listed(objects, classes=3):
    boxes, scores = queries(objects, classes)
    return {"output0": np.column_stack([boxes, scores.max(1), scores.argmax(1)])[None]}


def rtdetr_of_transformers(objects, classes=3):
    boxes, scores = queries(objects, classes)
    return {"logits": logit(scores)[None], "pred_boxes": boxes[None]}


def rfdetr(objects, classes=3):
    boxes, scores = queries(objects, classes + 1)
    return {"dets": boxes[None], "labels": logit(scores)[None]}


def ssd(objects, junk=np.nan, **_):
    boxes, classes, scores = columns(objects)
    parts = boxes[:, [1, 0, 3, 2]] / (HEIGHT, WIDTH, HEIGHT, WIDTH), classes, scores
    outputs = [*(padded(part, len(objects) + 3, junk) for part in parts), np.array([float(len(objects))])]
    return {f"output{index}": output for index, output in enumerate(outputs)}


def count_first(objects, **_):
    boxes, classes, scores = columns(objects)
    parts = {"det_boxes": boxes, "det_scores": scores, "det_classes": classes.astype(np.int64)}
    return {"num_dets": np.array([[len(objects)]])} | {
        name: padded(part, 100, -1) for name, part in parts.items()
    }


def yolo_nas_flat(objects, **_):
    boxes, classes, scores = columns(objects)
    rows = np.column_stack([0 * scores, boxes, scores, classes])
    return {"predictions": np.vstack([rows, [[-1] * 7, [0, 1, 1, 9, 9, 0.99, 1]]])}


def yolov7_flat(objects, **_):
    boxes, classes, scores = columns(objects)
    return {"output": np.column_stack([0 * scores, boxes, classes, scores])}


def boxes_and_table(objects, unit=1, classes=3):
    boxes, indices, scores = columns(objects)
    return {
        "scores": (np.eye(classes)[indices.astype(int)] * scores[:, None])[None],
        "boxes": (boxes / unit)[None],
    }


def dfine(objects, **_):
    boxes, classes, scores = columns(objects)
    return {"labels": classes.astype(np.int64)[None], "boxes": boxes[None], "scores": scores[None]}


def stored(outputs, quantization=None):
    """As a model would give them: contiguous, and float32 unless they are integers or get quantized."""
    if quantization:
        return [np.ascontiguousarray(quantization.quantize(array)) for array in outputs.values()]
    return [
        np.array(array, np.float32 if array.dtype == float else None, order="C") for array in outputs.values()
    ]


class Model:
    """A model of which only the outputs exist. The daemon's code settles it, and the client's reads it.

    `blank` is what it gives for a blank picture, and None if it refuses one. `file` is what its file says.
    """

    def __init__(self, outputs, blank, *, quantization=None, shape=(1, 3, HEIGHT, WIDTH), dtype="float32",
                 file=None, **keywords):  # fmt: skip
        self.quantization = quantization
        ports = []
        for name, array, other in zip(
            outputs, stored(outputs, quantization), (blank or outputs).values(), strict=True
        ):
            sizes = tuple(a if a == b else -1 for a, b in zip(array.shape, other.shape, strict=True))
            fields = {"shape": sizes, "default_shape": array.shape, "quantization": quantization}
            ports.append(PortSpec(name=name, dtype=array.dtype.name, **fields))
        picture = PortSpec(name="image", dtype=dtype, shape=shape, default_shape=tuple(map(abs, shape)))
        signature = Signature(inputs=(picture,), outputs=tuple(ports))
        program = SimpleNamespace(signatures=[signature], metadata=file or Metadata())
        source = ModelSource("", memoryview(b"in no known format"), "")
        self.facts = study(program, source, lambda _: blank and stored(blank, quantization))
        self.settled = settle(self.facts, statement_of(keywords, keywords.get("sidecar")), Statement())
        self.metadata = self.settled.metadata
        self.reader = AnswerReader(ports, self.settled.head, self.metadata.labels)

    def run(self, outputs, placement=None):
        return RunArrays(stored(outputs, self.quantization), ImageLayout(*SIZE, 3, True), placement)

    def detect(self, outputs, placement=None, threshold=0.5, iou=0.45):
        return self.reader.detections(self.run(outputs, placement), BoxFilter(threshold, iou))


def assert_scene(found, least_overlap=0.999):
    assert [each.index for each in found] == [index for index, _, _ in SCENE]
    for each, (_, score, box) in zip(found, SCENE, strict=True):
        assert each.score == pytest.approx(score, abs=0.01)
        assert overlap(each.box, box) >= least_overlap
