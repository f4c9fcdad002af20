"""Arithmetic on rows of boxes."""

import numpy as np

from tensord._answers.outputs import Array, Size

MAX_DETECTIONS = 1000


def corners_from_centers(boxes: Array) -> Array:
    """(cx, cy, width, height) to (x0, y0, x1, y1)."""
    centers, halves = boxes[:, :2], boxes[:, 2:] / 2
    return np.hstack([centers - halves, centers + halves])


def in_pixels(corners: Array, size: Size) -> Array:
    """Boxes in the input's pixels, whether they came in those or as fractions of the input.

    Exports of one model differ in this. The centres tell, the more surely the more boxes there are.
    """
    normalised = corners.size and (corners[:, :2] + corners[:, 2:]).max() / 2 <= 2
    return corners * np.array(size * 2, np.float32) if normalised else corners


def suppress_overlaps(boxes: Array, scores: Array, classes: Array, iou: float) -> list[int]:
    """Indices, best first, of the boxes that no better one of their class overlaps by more than `iou`."""
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    remaining = np.argsort(-scores, kind="stable")
    kept: list[int] = []
    while remaining.size and len(kept) < MAX_DETECTIONS:
        best, others = remaining[0], remaining[1:]
        kept.append(int(best))
        sides = np.minimum(boxes[best, 2:], boxes[others, 2:]) - np.maximum(
            boxes[best, :2], boxes[others, :2]
        )
        shared = np.prod(np.maximum(sides, 0), axis=1)
        overlapping = shared > iou * (areas[best] + areas[others] - shared)
        remaining = others[~(overlapping & (classes[others] == classes[best]))]
    return kept
