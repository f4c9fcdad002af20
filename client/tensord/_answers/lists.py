"""Decoders for models that give boxes and scores in outputs of their own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensord._answers.geometry import in_pixels
from tensord._answers.outputs import Array, Candidates, Output, Size
from tensord_shm.errors import RunFailedError, UnsupportedModelError


def fits_ssd(outputs: Sequence[Output], size: Size) -> bool:
    return _ssd_parts(outputs) is not None


def decode_ssd(outputs: Sequence[Output], size: Size, threshold: float) -> Candidates | None:
    """TFLite_Detection_PostProcess: normalised (y0, x0, y1, x1), classes, scores, and how many are valid."""
    parts = _ssd_parts(outputs)
    if parts is None:
        return None
    boxes, classes, scores, counter = parts
    count = round(counter.reals(counter.stored).item())
    if not 0 <= count <= scores.stored.size:
        raise RunFailedError(f"output {counter.name!r} counts {count} boxes out of {scores.stored.size}")
    # The converter reorders outputs. Where the values show which are the classes, they overrule the order.
    whole = [_are_indices(part.reals(part.stored.ravel()[:count])) for part in (classes, scores)]
    if whole == [False, True]:
        classes, scores = scores, classes
    corners = boxes.reals(boxes.stored.reshape(-1, 4)[:count])[:, [1, 0, 3, 2]]
    return select(
        corners * np.array(size * 2, np.float32),
        scores.scores(scores.stored.ravel()[:count]),
        class_indices(classes, classes.stored.ravel()[:count]),
        threshold,
    )


def _ssd_parts(outputs: Sequence[Output]) -> tuple[Output, Output, Output, Output] | None:
    """Boxes, the likelier classes, the likelier scores, and the count."""
    by_rank = sorted(outputs, key=lambda output: output.stored.ndim)
    if len(by_rank) != 4:
        return None
    counter, first, second, boxes = by_rank
    rows = first.stored.size
    shapes = [part.stored.shape for part in by_rank[1:]]
    if counter.stored.size != 1 or shapes != [(1, rows), (1, rows), (1, rows, 4)]:
        return None
    # TensorFlow 1 gives boxes, classes, scores, count. TensorFlow 2 gives scores, boxes, count, classes.
    return (boxes, first, second, counter) if outputs[0] is boxes else (boxes, second, first, counter)


def fits_boxes(outputs: Sequence[Output], size: Size) -> bool:
    return _plain_parts(outputs) is not None


def decode_boxes(outputs: Sequence[Output], size: Size, threshold: float) -> Candidates | None:
    """Boxes as (x0, y0, x1, y1), with a score for each class, or with one score and perhaps a class."""
    parts = _plain_parts(outputs)
    if parts is None:
        return None
    boxes, scores, classes = parts
    corners = boxes.reals(boxes.stored.reshape(-1, 4))
    if np.count_nonzero((corners[:, 2:] < corners[:, :2]).any(axis=1)) > len(corners) / 4:
        raise UnsupportedModelError(
            f"output {boxes.name!r} does not hold (x0, y0, x1, y1): many boxes end before they begin. "
            f"They may be offsets from anchors, which the model does not give; decode the raw outputs"
        )
    corners = in_pixels(corners, size)
    if classes is not None or scores.stored.size == len(corners):
        indices = np.zeros(len(corners), int)
        if classes is not None:
            indices = class_indices(classes, classes.stored.ravel())
        return select(corners, scores.scores(scores.stored.ravel()), indices, threshold)

    table = scores.scores(scores.stored.reshape(len(corners), -1))
    # Scores that add up to one for every box come from a softmax, whose first class is "nothing here".
    first = int(np.abs(table.sum(axis=1) - 1).max() <= 0.01 + scores.step * table.shape[1] / 2)
    found = select(corners, table[:, first:].max(axis=1), table[:, first:].argmax(axis=1) + first, threshold)
    return found._replace(class_count=table.shape[1], background=bool(first))


def _plain_parts(outputs: Sequence[Output]) -> tuple[Output, Output, Output | None] | None:
    """Boxes, scores, and the classes if an integer output gives them."""
    shaped = [output for output in outputs if output.stored.ndim > 1 and output.stored.shape[-1] == 4]
    if not shaped:
        return None
    # Four classes, or four boxes, give other outputs a last axis of 4 too.
    boxes = max(shaped, key=lambda output: (output.stored.ndim, "box" in output.name.lower()))
    rows = boxes.stored.shape[:-1]
    if rows[:-1] not in ((), (1,)):
        return None
    others = sorted((output for output in outputs if output is not boxes), key=_is_integer)
    if [_is_integer(output) for output in others] == [False]:
        shape = others[0].stored.shape
        return (boxes, others[0], None) if rows in (shape, shape[:-1]) else None
    if [(_is_integer(output), output.stored.shape) for output in others] == [(False, rows), (True, rows)]:
        return boxes, others[0], others[1]
    return None


def select(corners: Array, scores: Array, classes: Array, threshold: float) -> Candidates:
    # Some models fill up their list with rows of class -1.
    chosen = (scores >= threshold) & (classes >= 0)
    return Candidates(corners[chosen], scores[chosen], classes[chosen])


def class_indices(output: Output, stored: Array) -> Array:
    values = output.reals(stored)
    if not output.step and not _are_indices(values):
        raise UnsupportedModelError(
            f"output {output.name!r} should hold class numbers, but they are not whole; "
            f"the model needs a decoder of its own, on the raw outputs"
        )
    return np.asarray(np.rint(values), int)


def _are_indices(values: Array) -> bool:
    return bool(((values == np.rint(values)) & (np.abs(values) < 2**24)).all())


def _is_integer(output: Output) -> bool:
    return output.stored.dtype.kind in "iu" and not output.step
