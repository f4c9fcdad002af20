"""From a model's outputs to classes, boxes, keypoints and masks. The rules are those of native/vision.

Only the records are imported here. The other modules load that library, which most programs that import
tensord never need.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensord_shm.protocol.frames import Box
from tensord_shm.specs import Decoder

DECODERS: tuple[str, ...] = get_args(Decoder)


class Placement(NamedTuple):
    """Which part of the frame went where in the model's input."""

    source: Box
    """In the frame's pixels."""
    target: Box
    """In the input's pixels."""
    frame_size: tuple[int, int]


class ImageLayout(NamedTuple):
    """How an input holds a picture."""

    width: int
    height: int
    channels: int = 3
    channels_first: bool = False


class RunArrays(NamedTuple):
    """What one run gave. The arrays are C-contiguous."""

    arrays: Sequence[NDArray[Any]]
    image: ImageLayout | None
    placement: Placement | None = None
    """Without one, answers are in the input's pixels."""


class BoxFilter(NamedTuple):
    threshold: float
    iou: float
    across_classes: bool = False
    """Whether a box also gives way to a better one of another class."""


class Classification(msgspec.Struct, frozen=True):
    """A class, with its score from 0 to 1. Without a label for it, `label` is the index as text."""

    index: int
    label: str
    score: float


class Detection(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """An object, with its class and its score from 0 to 1. Without a label, `label` is the index as text."""

    index: int
    label: str
    score: float
    box: Box
    """(x0, y0, x1, y1) in the frame's pixels. It is inside the frame and not empty, so it can be a crop."""
    keypoints: tuple[tuple[float, float, float], ...] = ()
    """(x, y, score) in the frame's pixels. One that is out of sight has a low score, and may lie outside."""
    mask: NDArray[np.bool_] | None = None
    """Which pixels of the box belong to the object: (height, width) of the box."""
    track: int | None = None
    """From a camera: a number that stays with the object, and that no other ever gets."""
    zones: tuple[str, ...] = ()
    """The camera's zones that it is in."""
    classes: tuple[Classification, ...] = ()
    """What the camera's second model says of it, best first."""

    # An array has no hash, and compares element by element.

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Detection):
            return NotImplemented
        return self._comparable() == other._comparable()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._comparable())

    def _comparable(self) -> tuple[object, ...]:
        fields = msgspec.structs.astuple(self)
        return tuple(each.tobytes() if isinstance(each, np.ndarray) else each for each in fields)
