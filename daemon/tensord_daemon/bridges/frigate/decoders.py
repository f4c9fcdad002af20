"""From the outputs of Frigate's six model types to its rows.

The client's decoders read the heads that they know. Those here extend them to the heads that only
Frigate's `model_type` can tell apart.
"""

import math
from collections.abc import Sequence

import numpy as np

from tensord import UnsupportedModelError
from tensord._answers import lists, yolo
from tensord._answers.geometry import corners_from_centers, suppress_overlaps
from tensord._answers.outputs import Candidates, Output, Size, describe
from tensord_daemon.bridges.frigate.wire import ROWS, ModelType, Row

THRESHOLD = 0.4
"""Frigate reads no row with a lower score."""
IOU = 0.4

_ANCHORS = np.array(
    [
        [(12, 16), (19, 36), (40, 28)],
        [(36, 75), (76, 55), (72, 146)],
        [(142, 110), (192, 243), (459, 401)],
    ],
    np.float32,
)
"""YOLOv7's, in pixels, for the strides 8, 16 and 32."""


def decode(model_type: ModelType, outputs: Sequence[Output], size: Size) -> list[Row]:
    """What reaches the threshold, in any order."""
    if model_type == "ssd" and (rows := _rows_of_plain_ssd(outputs)) is not None:
        return rows
    decoder, overlaps, expects = _DECODERS[model_type]
    found = decoder(outputs, size, THRESHOLD)
    if found is None:
        raise UnsupportedModelError(
            f"the model type {model_type} has {expects}, but the model gives {describe(outputs)}; "
            f"correct model_type in Frigate's configuration"
        )
    best: list[int] | slice = slice(None)
    if overlaps:  # As in Frigate, a box gives way to a better one of any class.
        best = suppress_overlaps(found.boxes, found.scores, np.zeros_like(found.classes), IOU)[:ROWS]
    boxes = (found.boxes[best] / (size * 2))[:, [1, 0, 3, 2]]
    return list(zip(found.classes[best].tolist(), found.scores[best].tolist(), boxes.tolist(), strict=True))


def _rows_of_plain_ssd(outputs: Sequence[Output]) -> list[Row] | None:
    """The usual SSD gives a handful of rows, in Frigate's own form. numpy would take ten times as long over them.

    None for anything else, sound or not, which is then for the client's decoder to read or to refuse.
    """
    length = outputs[-2].stored.size if len(outputs) == 4 else 0
    shapes = [(1, length, 4), (1, length), (1, length), (1,)]
    if [output.stored.shape for output in outputs] != shapes or any(output.step for output in outputs):
        return None
    boxes, classes, scores, count = (output.stored.tolist()[0] for output in outputs)
    if count not in range(length + 1):
        return None
    rows = list(zip(classes, scores, boxes, strict=True))[: int(count)]
    if all(
        0 <= index < 2**24 and not index % 1 and 0 <= score <= 1 and math.isfinite(sum(box))
        for index, score, box in rows
    ):
        return [row for row in rows if row[1] >= THRESHOLD]
    return None


def _decode_generic(outputs: Sequence[Output], size: Size, threshold: float) -> Candidates | None:
    decoder = _decode_anchor_grids if len(outputs) == len(_ANCHORS) else yolo.decode_v8
    return decoder(outputs, size, threshold)


def _decode_anchor_grids(outputs: Sequence[Output], size: Size, threshold: float) -> Candidates | None:
    """Three grids (1, 3 × (5 + classes), rows, columns), whose values have been through a sigmoid."""
    levels = []
    finest_first = sorted(outputs, key=lambda output: -output.stored.size)
    for output, anchors, stride in zip(finest_first, _ANCHORS, (8, 16, 32), strict=True):
        cells = (-(-size[1] // stride), -(-size[0] // stride))
        shape = output.stored.shape
        if shape[2:] != cells or shape[0] != 1 or shape[1] % 3 or shape[1] < 3 * 6:
            return None
        grid = output.stored.reshape(3, -1, *cells)
        anchor, row, column = np.nonzero(output.scores(grid[:, 4]) >= threshold)
        values = output.reals(grid[anchor, :, row, column])
        centers = (2 * values[:, :2] - 0.5 + np.stack([column, row], axis=1)) * stride
        sides = (2 * values[:, 2:4]) ** 2 * anchors[anchor]
        boxes = corners_from_centers(np.hstack([centers, sides])).clip(0, size * 2)
        levels.append((boxes, values[:, 4] * values[:, 5:].max(axis=1), values[:, 5:].argmax(axis=1)))
    boxes, scores, classes = map(np.concatenate, zip(*levels, strict=True))
    return lists.select(boxes, scores, classes, threshold)


def _decode_nas(outputs: Sequence[Output], size: Size, threshold: float) -> Candidates | None:
    """Each row is the index in the batch, x0, y0, x1, y1 in pixels, score and class."""
    if len(outputs) != 1 or outputs[0].stored.shape[1:] != (7,):
        return None
    (head,) = outputs
    # On a GPU the list is filled up with rows of -1, or of whatever was there, after the first of class -1.
    rows = head.stored[~np.logical_or.accumulate(head.stored[:, 6] < head.zero_point)]
    classes = lists.class_indices(head, rows[:, 6])
    return lists.select(head.reals(rows[:, 1:5]), head.scores(rows[:, 5]), classes, threshold)


def _decode_rfdetr(outputs: Sequence[Output], size: Size, threshold: float) -> Candidates | None:
    """Normalised cx, cy, width, height, and logits whose first class is "nothing here"."""
    if [output.stored.ndim for output in outputs] != [3, 3]:
        return None
    boxes, logits = sorted(outputs, key=lambda output: output.stored.shape[2] != 4)
    batch, count, classes = logits.stored.shape
    if boxes.stored.shape != (1, count, 4) or batch != 1 or classes < 2:
        return None
    values = logits.reals(logits.stored[0])
    weights = np.exp(values - values.max(axis=1, keepdims=True))
    scores = weights[:, 1:].max(axis=1) / weights.sum(axis=1)
    corners = corners_from_centers(boxes.reals(boxes.stored[0])) * (size * 2)
    return lists.select(corners, scores, weights[:, 1:].argmax(axis=1), threshold)


_DECODERS = {
    "ssd": (lists.decode_ssd, False, "boxes (1, N, 4), classes and scores (1, N), and a count"),
    "yologeneric": (_decode_generic, True, "one output (1, 4 + classes, N), or three grids"),
    "yolox": (yolo.decode_yolox, True, "one output (1, grid cells, 5 + classes)"),
    "yolonas": (_decode_nas, False, "one output (N, 7)"),
    "dfine": (lists.decode_boxes, True, "labels (1, N), boxes (1, N, 4) and scores (1, N)"),
    "rfdetr": (_decode_rfdetr, True, "boxes (1, N, 4) and logits (1, N, classes)"),
}
"""The decoder, whether its boxes still overlap, and what it takes."""
