"""Reads the outputs of one model, run after run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord._answers import BoxFilter, Classification, Detection, RunArrays, heads
from tensord._answers.structs import VisionTensors, exception_of, head_to_c
from tensord_native.vision import ffi, library
from tensord_shm.errors import InvalidArgumentError, UnsupportedModelError
from tensord_shm.labels import Labels
from tensord_shm.protocol.metadata import Head, OutputFacts
from tensord_shm.specs import PortSpec

_HEAD_BYTES = ffi.sizeof("vision_head")


class AnswerReader:
    """Any thread may use it."""

    def __init__(self, ports: Sequence[PortSpec], head: Head, labels: tuple[str, ...]) -> None:
        self.head = head
        self.labels = labels
        self._ports = ports
        self._settled = head_to_c(head, len(labels))
        self._idle: list[_Workspace] = []
        self._variant: tuple[object, AnswerReader] | None = None
        """The latest that `overruled` made, since a loop asks for the same again and again."""

    def overruled(
        self, run: RunArrays, decoder: str | None, labels: tuple[str, ...] | None = None
    ) -> AnswerReader:
        """A reader with this decoder and these labels in place of the model's."""
        variant = self._variant
        if variant is None or variant[0] != (decoder, labels):
            names = self.labels if labels is None else labels
            listed = Labels(source="the list of labels", readings=(names,)) if names else None
            head = heads.overrule(self.head, self._shapes(run), decoder, listed)
            head, fitted = heads.name_classes(head, listed)
            variant = self._variant = (decoder, labels), AnswerReader(self._ports, head, fitted)
        return variant[1]

    def recognize(self, run: RunArrays) -> Head:
        """The head, or what this run shows of it if nothing has been settled."""
        if self.head.decoder or self.head.refusal:
            return self.head
        return heads.recognize(self.head, self._shapes(run), arrays=run.arrays)

    def takes(self, run: RunArrays, decoder: str) -> bool:
        return heads.fits(heads.blank(self.head, decoder), self._shapes(run))

    def top_k(self, run: RunArrays, k: int) -> list[Classification]:
        if not self.head.decoder:  # What is wrong with a detector is that it is no classifier.
            self._check_labels()
        with self._workspace(run) as space:
            classes = ffi.new("vision_class **")
            space.call(library.vision_top_k, space.scratch, min(k, 2**31), classes, space.count)
            best = classes[0][0 : space.count[0]]
            return [Classification(each.index, self._label(each.index), each.score) for each in best]

    def detections(self, run: RunArrays, selection: BoxFilter) -> list[Detection]:
        with self._workspace(run) as space:
            found = self._detect(space, selection, library.VISION_MAX_DETECTIONS)
            has_keypoints, has_masks = space.head.keypoint_count, space.head.task == library.VISION_SEGMENT
            detections = []
            for each in found:
                index, box = each.index, each.box
                detections.append(
                    Detection(
                        index,
                        self._label(index),
                        each.score,
                        (box.x0, box.y0, box.x1, box.y1),
                        space.keypoints(each) if has_keypoints else (),
                        space.mask(each) if has_masks else None,
                    )
                )
            return detections

    def boxes(self, run: RunArrays, selection: BoxFilter, limit: int) -> list[tuple[int, float, list[float]]]:
        """Only each object's class, score and corners, which are not rounded to whole pixels."""
        with self._workspace(run) as space:
            return [
                (each.index, each.score, list(each.corners)) for each in self._detect(space, selection, limit)
            ]

    def class_map(self, run: RunArrays) -> NDArray[np.int32]:
        width, height = run.placement.frame_size if run.placement else run.image[:2] if run.image else (0, 0)
        classes = np.empty((height, width), np.int32)
        with self._workspace(run) as space:
            space.call(library.vision_class_map, space.placement, ffi.from_buffer("int32_t[]", classes))
        return classes

    def _detect(self, space: _Workspace, selection: BoxFilter, limit: int) -> Any:
        if self.head.refusal:
            raise UnsupportedModelError(self.head.refusal)
        if self.head.task != "classify":  # What is wrong with a classifier is that it is no detector.
            self._check_labels()
        space.selection[0] = selection
        space.call(
            library.vision_detect,
            space.placement,
            space.selection,
            space.scratch,
            space.found,
            limit,
            space.count,
        )
        return space.found[0 : space.count[0]]

    def _check_labels(self) -> None:
        if self.head.label_fault:
            raise InvalidArgumentError(self.head.label_fault)

    def _label(self, index: int) -> str:
        return (self.labels[index] if index < len(self.labels) else "") or str(index)

    def _shapes(self, run: RunArrays) -> heads.Shapes:
        ports = zip(self._ports, run.arrays, strict=True)
        return heads.Shapes(run.image, [OutputFacts(port, array.shape) for port, array in ports])

    def _workspace(self, run: RunArrays) -> _Workspace:
        key = [run.image, *[array.shape for array in run.arrays]]
        try:
            space = self._idle.pop()
        except IndexError:
            space = None
        if space is None or space.key != key:
            space = _Workspace(self._shapes(run), key, self._idle)
        ffi.memmove(
            space.head, self._settled, _HEAD_BYTES
        )  # The run before may have answered open questions.
        space.load(run)
        return space


class _Workspace:
    """The structs and memory for reading outputs of certain shapes. Leaving its `with` makes it idle again."""

    def __init__(self, shapes: heads.Shapes, key: object, idle: list[_Workspace]) -> None:
        self.key = key
        self._idle = idle
        self._tensors = VisionTensors(shapes.outputs)
        self._run = self._tensors.as_run(shapes.image)
        self._error = ffi.new("vision_error *")
        self._placed = ffi.new("vision_placement *")
        self.placement = ffi.NULL
        self.head = ffi.new("vision_head *")
        self.selection = ffi.new("vision_selection *")
        self.scratch = ffi.new("double[]", library.vision_scratch_bytes(self._run) // 8 + 1)
        self.found = ffi.new("vision_detection[]", library.VISION_MAX_DETECTIONS)
        self.count = ffi.new("size_t *")

    def __enter__(self) -> _Workspace:
        return self

    def __exit__(self, *_: object) -> None:
        self._idle.append(self)

    def load(self, run: RunArrays) -> None:
        self._tensors.point_at(run.arrays)
        self.placement = ffi.NULL
        if placement := run.placement:
            self._placed[0] = (*placement.frame_size, placement.source, placement.target)
            self.placement = self._placed

    def call(self, function: Any, *arguments: Any) -> None:
        if not function(self.head, self._run, *arguments, self._error):
            raise exception_of(self._error)

    def keypoints(self, detection: Any) -> tuple[tuple[float, float, float], ...]:
        points = ffi.new("vision_keypoint[]", self.head.keypoint_count)
        self.call(library.vision_keypoints, self.placement, ffi.addressof(detection), points)
        return tuple((point.x, point.y, point.score) for point in points)

    def mask(self, detection: Any) -> NDArray[np.bool_]:
        box = detection.box
        mask = np.empty((box.y1 - box.y0, box.x1 - box.x0), np.bool_)
        pixels = ffi.from_buffer("uint8_t[]", mask)
        self.call(library.vision_mask, self.placement, ffi.addressof(detection), self.scratch, pixels)
        return mask
