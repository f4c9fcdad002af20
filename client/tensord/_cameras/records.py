"""A camera's results and events as the application gets them, and detections to and from the wire."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensord._answers import Classification, Detection
from tensord._frame_result import Result
from tensord._memory import Frame
from tensord._result import RunOutputs, checked_count, checked_fraction
from tensord_shm.errors import InvalidArgumentError, UnsupportedModelError
from tensord_shm.protocol import cameras
from tensord_shm.protocol.frames import Box


class Event(msgspec.Struct, frozen=True, kw_only=True):
    """Something that happened in front of a camera, or to it."""

    kind: cameras.EventKind | Literal["online", "offline"]
    camera: str
    time: float
    """By `time.time`."""
    detection: Detection | None = None
    """The object as it was last seen clearly. None for `online` and `offline`."""
    name: str | None = None
    """Of the zone or the line."""
    direction: cameras.Direction | None = None
    """In which the line was crossed, as seen in the picture."""
    jpeg: bytes | None = None
    """The whole picture that `detection` is of."""

    def __repr__(self) -> str:
        subject = f"{self.detection.label} {self.detection.track}" if self.detection else None
        words = filter(None, (subject, self.kind, self.name, self.direction))
        return f"<tensord.Event of {self.camera}: {' '.join(words)}>"


class CameraResult(Result):
    """The camera has read the model's outputs, once for all subscribers."""

    _lack_of_frame = "the subscription takes no frames; subscribe with frames=True"

    def __init__(self, camera: str, message: cameras.Result, frame: Frame | None) -> None:
        super().__init__(message.sequence, message.captured, message.time, frame)
        self.camera = camera
        self._message = message

    def top_k(self, k: int = 5, *, labels: Sequence[str] | None = None) -> list[Classification]:
        _refuse_settled(labels=labels)
        if self._message.detections is not None:
            raise UnsupportedModelError(
                f"the model of the camera {self.camera} is a detector; ask for detections()"
            )
        return list(_classifications(self._message.classes or ()))[: checked_count(k)]

    def detections(
        self,
        *,
        threshold: float = 0.0,
        iou: float | None = None,
        decoder: str | None = None,
        labels: Sequence[str] | None = None,
    ) -> list[Detection]:
        """Those over the camera's threshold, which `threshold` can only raise."""
        _refuse_settled(iou=iou, decoder=decoder, labels=labels)
        if self._message.classes is not None:
            kind, call = (
                ("semantic segmenter", "class_map") if self._message.class_map else ("classifier", "top_k")
            )
            raise UnsupportedModelError(
                f"the model of the camera {self.camera} is a {kind}; ask for {call}()"
            )
        lowest = checked_fraction("threshold", threshold)
        return [from_wire(found) for found in self._message.detections or () if found.score >= lowest]

    def class_map(self) -> NDArray[np.int32]:
        if not (runs := self._message.class_map):
            raise UnsupportedModelError(f"the camera {self.camera} has no semantic segmenter")
        rows = np.repeat(np.array(runs.classes, np.int32), runs.lengths).reshape(len(runs.repeats), -1)
        return rows.repeat(runs.repeats, axis=0)

    def _evidence(self) -> RunOutputs:
        raise UnsupportedModelError("a camera passes on answers, and no outputs")


def from_wire(found: cameras.FoundObject) -> Detection:
    mask = _mask_of_runs(found.mask, found.box) if found.mask else None
    return Detection(
        *(found.index, found.label, found.score, found.box, found.keypoints, mask),
        *(found.track, found.zones, _classifications(found.classes)),
    )


def runs_of_mask(mask: NDArray[np.bool_]) -> tuple[int, ...]:
    """Row by row, the lengths of the runs outside and inside in turn."""
    edges = np.flatnonzero(np.diff(mask.ravel(), prepend=False))
    return tuple(np.diff(edges, prepend=0, append=mask.size).tolist())


def runs_of_class_map(classes: NDArray[np.int32]) -> cameras.ClassMap:
    """There are no more runs than the model's own map has pixels, however large the picture is."""
    tops = np.flatnonzero(np.r_[True, (classes[1:] != classes[:-1]).any(axis=1)])
    rows = classes[tops]
    begins_a_run = np.ones(rows.shape, bool)
    begins_a_run[:, 1:] = rows[:, 1:] != rows[:, :-1]
    starts = np.flatnonzero(begins_a_run)
    return cameras.ClassMap(
        classes=tuple(rows.ravel()[starts].tolist()),
        lengths=tuple(np.diff(starts, append=rows.size).tolist()),
        repeats=tuple(np.diff(tops, append=len(classes)).tolist()),
    )


def _mask_of_runs(runs: Sequence[int], box: Box) -> NDArray[np.bool_]:
    x0, y0, x1, y1 = box
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(y1 - y0, x1 - x0)


def _classifications(classes: Sequence[cameras.ScoredClass]) -> tuple[Classification, ...]:
    return tuple(Classification(each.index, each.label, each.score) for each in classes)


def _refuse_settled(**keywords: object) -> None:
    for name, value in keywords.items():
        if value is not None:
            raise InvalidArgumentError(
                f"a camera's result takes no {name}: the daemon has already read the outputs"
            )
