"""The boxes of a detector: choose a decoder, drop overlaps, and go back to the frame's pixels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple

import msgspec
import numpy as np

from tensord._answers import lists, yolo
from tensord._answers.geometry import suppress_overlaps
from tensord._answers.outputs import Array, Candidates, Output, Outputs, Size, describe, fit_labels, label_of
from tensord._preprocess import Placement
from tensord_shm.errors import InvalidArgumentError, UnsupportedModelError
from tensord_shm.protocol.frames import Box, check_choice


class Detection(msgspec.Struct, frozen=True):
    """An object, with its class and its score from 0 to 1. Without a label, `label` is the index as text."""

    index: int
    label: str
    score: float
    box: Box
    """(x0, y0, x1, y1) in the frame's pixels. It is inside the frame and not empty, so it can be a crop."""


class Decoder(NamedTuple):
    fits: Callable[[Sequence[Output], Size], bool]
    """Whether the shapes alone point to this decoder."""
    decode: Callable[[Sequence[Output], Size, float], Candidates | None]
    """Takes the score threshold. Accepts more shapes than `fits`, and gives None for the rest."""
    expects: str


DECODERS = {
    "ssd": Decoder(lists.fits_ssd, lists.decode_ssd, "boxes (1, N, 4), classes and scores (1, N), a count"),
    "yolov5": Decoder(yolo.fits_v5, yolo.decode_v5, "one output (1, N, 5 + classes)"),
    "yolov8": Decoder(yolo.fits_v8, yolo.decode_v8, "one output (1, 4 + classes, N)"),
    "yolox": Decoder(yolo.fits_yolox, yolo.decode_yolox, "one output (1, grid cells, 5 + classes)"),
    "yolov10": Decoder(yolo.fits_v10, yolo.decode_v10, "one output (1, N, 6)"),
    "boxes": Decoder(lists.fits_boxes, lists.decode_boxes, "boxes (1, N, 4) and scores (1, N, classes)"),
}
"""In the order in which they are tried."""


def recognize(outputs: Outputs, input_size: Size) -> str | None:
    """The name of the decoder that these shapes point to."""
    tensors = [Output.of(port, array) for port, array in outputs]
    return next((name for name, decoder in DECODERS.items() if decoder.fits(tensors, input_size)), None)


def candidates(outputs: Outputs, input_size: Size, *, threshold: float, decoder: str | None) -> Candidates:
    """All boxes that reach the threshold, in the input's pixels and with their overlaps."""
    tensors = [Output.of(port, array) for port, array in outputs]
    name = recognize(outputs, input_size) if decoder is None else decoder
    if name is None:
        raise UnsupportedModelError(
            f"no decoder recognises the outputs {describe(tensors)} for a {input_size[0]}x{input_size[1]} "
            f"input; if the model is one of {', '.join(DECODERS)}, name that decoder, "
            f"and otherwise read the outputs directly"
        )
    check_choice("decoder", name, tuple(DECODERS))
    found = DECODERS[name].decode(tensors, input_size, threshold)
    if found is None:
        raise UnsupportedModelError(
            f"the decoder {name!r} takes {DECODERS[name].expects}, but the model gives {describe(tensors)}"
        )
    return found


def detections(
    outputs: Outputs,
    input_size: Size,
    labels: Sequence[str],
    placement: Placement | None,
    *,
    threshold: float,
    iou: float,
    decoder: str | None,
) -> list[Detection]:
    """The objects found, best first. Without a placement, boxes are in the input's pixels."""
    _check_fraction("threshold", threshold)
    _check_fraction("iou", iou)
    found = candidates(outputs, input_size, threshold=threshold, decoder=decoder)
    if found.class_count is not None:
        labels = fit_labels(labels, found.class_count, background=found.background)
    if not found.scores.size:
        return []
    placement = placement or Placement((0, 0, *input_size), (0, 0, *input_size))
    boxes = placement.to_frame(found.boxes)
    # What lies wholly in a letterbox's bars is not in the frame.
    visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    boxes, scores, classes = boxes[visible], found.scores[visible], found.classes[visible]
    kept = suppress_overlaps(boxes, scores, classes, iou)
    return [
        Detection(index, label_of(index, labels), score, (x0, y0, x1, y1))
        for index, score, (x0, y0, x1, y1) in zip(
            classes[kept].tolist(), scores[kept].tolist(), _whole_pixels(boxes[kept]).tolist(), strict=True
        )
    ]


def _whole_pixels(boxes: Array) -> Array:
    """The nearest edges. A sliver that those would reduce to nothing gets the pixels that it touches."""
    nearest = np.rint(boxes)
    touched = np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])])
    return np.where(np.tile(nearest[:, :2] == nearest[:, 2:], 2), touched, nearest).astype(int)


def _check_fraction(name: str, value: float) -> None:
    if not (isinstance(value, Real) and 0 <= value <= 1):
        raise InvalidArgumentError(f"{name} must be a number from 0 to 1, not {value!r}")
