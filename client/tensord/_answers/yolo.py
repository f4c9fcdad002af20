"""Decoders for YOLO heads: one output with a row, or a column, for each prediction."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tensord._answers.geometry import corners_from_centers, in_pixels
from tensord._answers.lists import class_indices, select
from tensord._answers.outputs import Array, Candidates, Output, Size
from tensord_shm.errors import UnsupportedModelError

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
"""Of the usual models, the large "P6" ones, the "P2" ones for small objects, and the tiny ones."""
_ANCHORS_PER_CELL = 3
_MAX_FINISHED_ROWS = 1000


def fits_v5(outputs: Sequence[Output], size: Size) -> bool:
    shape = _head_shape(outputs)
    cells, rest = divmod(max(shape), _ANCHORS_PER_CELL)
    return min(shape) > 5 and not rest and cells in _grids(size)


def decode_v5(outputs: Sequence[Output], size: Size, threshold: float) -> Candidates | None:
    """Each prediction is cx, cy, width, height, objectness, and a score for each class."""
    head = _predictions(outputs, size, least_fields=6)
    if head is None:
        return None
    corners = in_pixels(corners_from_centers(head.reals(head.stored[:, :4])), size)
    return _with_objectness(head, corners, threshold)


def fits_v8(outputs: Sequence[Output], size: Size) -> bool:
    fields, count = _head_shape(outputs)
    return fields > 4 and count in _grids(size)


def decode_v8(outputs: Sequence[Output], size: Size, threshold: float) -> Candidates | None:
    """Each prediction is cx, cy, width, height, and a score for each class."""
    head = _predictions(outputs, size, least_fields=5)
    if head is None:
        return None
    table = head.stored[:, 4:]
    scores = head.scores(table.max(axis=1))
    rows = np.flatnonzero(scores >= threshold)
    corners = in_pixels(corners_from_centers(head.reals(head.stored[:, :4])), size)
    return Candidates(corners[rows], scores[rows], table[rows].argmax(axis=1), table.shape[1])


def fits_yolox(outputs: Sequence[Output], size: Size) -> bool:
    count, fields = _head_shape(outputs)
    return fields > 5 and count in _grids(size)


def decode_yolox(outputs: Sequence[Output], size: Size, threshold: float) -> Candidates | None:
    """As YOLOv5, but a centre is an offset from its cell and a size is a logarithm, both in strides."""
    head = _predictions(outputs, size, least_fields=6)
    if head is None or len(head.stored) not in _grids(size):
        return None
    cells, strides = _cells(size, _grids(size)[len(head.stored)])
    raw = head.reals(head.stored[:, :4])
    # An offset is a few cells at most, and unlike a finished centre it does not grow across the picture.
    leftmost, rightmost = cells[:, 0] == 0, cells[:, 0] == cells[:, 0].max()
    if raw.max() > 20 or np.median(raw[rightmost, 0]) - np.median(raw[leftmost, 0]) > 0.75:
        raise UnsupportedModelError(
            f"output {head.name!r} has the shape of a YOLOX head, but its boxes are already decoded; choose "
            f"the decoder 'yolov5' if its fifth value is objectness, or 'yolov8' if that is the first class"
        )
    boxes = np.hstack([raw[:, :2] + cells, np.exp(raw[:, 2:])]) * strides
    return _with_objectness(head, corners_from_centers(boxes), threshold)


def fits_v10(outputs: Sequence[Output], size: Size) -> bool:
    count, fields = _head_shape(outputs)
    return fields == 6 and count <= _MAX_FINISHED_ROWS


def decode_v10(outputs: Sequence[Output], size: Size, threshold: float) -> Candidates | None:
    """An end-to-end head. Each row is x0, y0, x1, y1, score, class."""
    if _head_shape(outputs)[1] != 6:
        return None
    head = _head(outputs)[0]
    rows = head.stored[0]
    corners = in_pixels(head.reals(rows[:, :4]), size)
    return select(corners, head.scores(rows[:, 4]), class_indices(head, rows[:, 5]), threshold)


def _with_objectness(head: Output, corners: Array, threshold: float) -> Candidates:
    objectness = head.scores(head.stored[:, 4])
    rows = np.flatnonzero(objectness >= threshold)
    table = head.stored[rows, 5:]
    scores = objectness[rows] * head.scores(table.max(axis=1))
    return select(corners[rows], scores, table.argmax(axis=1), threshold)._replace(class_count=table.shape[1])


def _head(outputs: Sequence[Output]) -> list[Output]:
    """The outputs that could be the head. Older exports give the raw grids too, which have rank 5."""
    return [output for output in outputs if output.stored.ndim != 5]


def _head_shape(outputs: Sequence[Output]) -> tuple[int, int]:
    """Without the batch axis, or zeros if these outputs are no head."""
    shapes = [output.stored.shape for output in _head(outputs)]
    if len(shapes) != 1 or len(shapes[0]) != 3 or shapes[0][0] != 1:
        return 0, 0
    return shapes[0][1], shapes[0][2]


def _predictions(outputs: Sequence[Output], size: Size, *, least_fields: int) -> Output | None:
    """The head with one row for each prediction."""
    rows, columns = _head_shape(outputs)
    if min(rows, columns) < least_fields:
        return None
    head = _head(outputs)[0]
    transposed = rows not in _grids(size) and (columns in _grids(size) or columns > rows)
    return head._replace(stored=head.stored[0].T if transposed else head.stored[0])


@functools.lru_cache(maxsize=16)
def _grids(size: Size) -> dict[int, tuple[int, ...]]:
    """The strides that give each possible number of cells."""
    width, height = size
    return {
        sum(-(-width // stride) * -(-height // stride) for stride in strides): strides
        for strides in reversed(_STRIDES)
    }


@functools.lru_cache(maxsize=16)
def _cells(size: Size, strides: tuple[int, ...]) -> tuple[Array, Array]:
    """Each prediction's column and row, and its stride. The finest grid comes first, row by row."""
    table = np.array(
        [
            (column, row, stride)
            for stride in strides
            for row in range(-(-size[1] // stride))
            for column in range(-(-size[0] // stride))
        ],
        np.float32,
    )
    return table[:, :2], table[:, 2:]
