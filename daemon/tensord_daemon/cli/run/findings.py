"""What the model found in one picture."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

import tensord
from tensord._cameras.records import runs_of_mask
from tensord_daemon.cli.model_options import given
from tensord_daemon.cli.run import options


class Segment(msgspec.Struct, frozen=True):
    """The pixels that a semantic segmenter gives to one class."""

    index: int
    label: str
    mask: NDArray[np.bool_]
    """Of the whole picture."""


Answer = tensord.Classification | tensord.Detection | Segment


class Findings(NamedTuple):
    kind: str
    """Their key in JSON: classes, detections or segments."""
    answers: Sequence[Answer]
    keypoint_names: Sequence[str] = ()


def find(executor: tensord.Executor, metadata: tensord.Metadata, arguments: argparse.Namespace) -> Findings:
    """Of the executor's latest run."""
    if metadata.decoder == "class_map":
        return Findings("segments", _segments(executor.class_map(), metadata.labels)[: arguments.top])
    if metadata.task in ("classify", None) and not metadata.decoder and arguments.iou is None:
        with contextlib.suppress(tensord.UnsupportedModelError):  # It is no classifier.
            best, *others = executor.top_k(arguments.top or options.DEFAULT_TOP)
            # A quantized model scores most classes 0, and those would come in the order of their indices.
            classes = [best, *(each for each in others if each.score > 0)]
            return Findings("classes", [each for each in classes if each.score >= (arguments.threshold or 0)])
    try:
        found = executor.detections(**given(arguments, options.DETECTION))
    except tensord.UnsupportedModelError as error:
        raise tensord.UnsupportedModelError(
            f"{error}\n  --output FILE.npz writes a photo's raw outputs"
        ) from None
    return Findings("detections", found[: arguments.top], metadata.keypoint_names)


def enlarged(findings: Findings, factor: int, width: int, height: int) -> Findings:
    """In the pixels of a photo of this size, which the model saw shrunk by `factor`."""

    def enlarge(answer: Answer) -> Answer:
        if isinstance(answer, Segment):
            return Segment(answer.index, answer.label, grow(answer.mask, width, height))
        if isinstance(answer, tensord.Classification):
            return answer
        x0, y0, x1, y1 = np.minimum(np.multiply(answer.box, factor), (width, height) * 2).tolist()
        return msgspec.structs.replace(
            answer,
            box=(x0, y0, x1, y1),
            keypoints=tuple((x * factor, y * factor, score) for x, y, score in answer.keypoints),
            mask=None if answer.mask is None else grow(answer.mask, x1 - x0, y1 - y0),
        )

    def grow(mask: NDArray[np.bool_], columns: int, rows: int) -> NDArray[np.bool_]:
        return mask.repeat(factor, 0).repeat(factor, 1)[:rows, :columns]

    return findings._replace(answers=list(map(enlarge, findings.answers))) if factor > 1 else findings


def name_of(answer: Answer) -> str:
    return f"class {answer.index}" if answer.label == str(answer.index) else answer.label


def describe(answer: Answer) -> str:
    name = name_of(answer)
    if isinstance(answer, Segment):
        return f"{answer.mask.mean():6.1%} of the picture is {name}"
    text = f"{answer.score:6.1%} {name}"
    if isinstance(answer, tensord.Detection):
        if answer.track is not None:
            text += f" #{answer.track}"
        if answer.classes:
            text += f" ({name_of(answer.classes[0])})"
        text += f" at {answer.box}"
        if answer.zones:
            text += f" in {', '.join(answer.zones)}"
        if answer.keypoints:
            text += f", with {len(answer.keypoints)} keypoints"
        if answer.mask is not None:
            text += f", with a mask of {np.count_nonzero(answer.mask):,} pixels"
    return text


def as_json(answer: Answer) -> dict[str, Any]:
    fields: dict[str, Any] = {"index": answer.index, "label": answer.label}
    if not isinstance(answer, Segment):
        fields["score"] = answer.score
    if isinstance(answer, tensord.Detection):
        fields["box"] = answer.box
        if answer.track is not None:
            fields.update(track=answer.track, zones=answer.zones, classes=list(map(as_json, answer.classes)))
        if answer.keypoints:
            fields["keypoints"] = [
                (round(x, 1), round(y, 1), round(score, 3)) for x, y, score in answer.keypoints
            ]
    if not isinstance(answer, tensord.Classification) and answer.mask is not None:
        fields["mask"] = _coco_mask(answer.mask)
    return fields


def _segments(classes: NDArray[np.int32], labels: Sequence[str]) -> list[Segment]:
    """The largest first."""
    areas = np.bincount(classes[classes >= 0])
    present = sorted(np.flatnonzero(areas).tolist(), key=lambda index: -areas[index])
    names = dict(enumerate(labels))
    return [Segment(index, names.get(index) or str(index), classes == index) for index in present]


def _coco_mask(mask: NDArray[np.bool_]) -> dict[str, Any]:
    """COCO's uncompressed form: column by column, the lengths of runs outside and inside in turn."""
    return {"size": mask.shape, "area": int(np.count_nonzero(mask)), "counts": runs_of_mask(mask.T)}
