"""How far two models agree, in the terms of their task."""

import math
import statistics
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensord._answers import BoxFilter, Detection, RunArrays
from tensord._answers.reader import AnswerReader
from tensord_shm.protocol.frames import Box
from tensord_shm.protocol.metadata import Head
from tensord_shm.specs import Metadata

_SLACK = 0.8
"""An object just above the threshold in one model need only reach this share of it in the other."""
_SUPPRESSION_OVERLAP = 0.45
_LEAST_OVERLAP = 0.5
"""Of two boxes, and of two masks, that show the same object."""
_GREATEST_KEYPOINT_ERROR = 0.1
_VISIBLE_KEYPOINT_SCORE = 0.5
_CLASSES_WATCHED = 5


class Agreement(msgspec.Struct, kw_only=True, omit_defaults=True):
    measure: Literal["objects", "top-1", "class overlap", "cosine similarity"]
    samples: int
    agreement: float
    """From 0 to 1."""
    kept: int | None = None
    lost: int | None = None
    invented: int | None = None
    box_overlap: float | None = None
    keypoint_error: float | None = None
    """The mean distance, as a share of the box's diagonal."""
    mask_overlap: float | None = None

    def reaches(self, least: float | None) -> bool:
        return self.agreement >= self.needed(least)

    def needed(self, least: float | None) -> float:
        """What the user asks for, or the default. At a cosine of 0.9 the error is nearly half the signal."""
        if least is not None:
            return least
        return 0.99 if self.measure == "cosine similarity" else 0.9

    @property
    def percent(self) -> str:
        """Rounded down, so that what falls short of a figure never reads as that figure."""
        return f"{math.floor(round(1000 * self.agreement, 9)) / 10:.1f}%"

    @property
    def meaning(self) -> str:
        """What the figure measures, in words."""
        samples = f"{self.samples} samples"
        return {
            "objects": f"the share of the objects in {samples} that both models find "
            f"({self.kept} kept, {self.lost} lost, {self.invented} invented)",
            "top-1": f"the share of {samples} for which both models give the same best class",
            "class overlap": f"the share of the pixels in {samples}, background aside, that both put in the same class",
            "cosine similarity": f"the cosine similarity of the worst output over {samples}",
        }[self.measure]

    def __str__(self) -> str:
        if self.measure != "objects":
            return f"{self.percent} ({self.measure})"
        figures = {"box overlap": self.box_overlap, "keypoint error": self.keypoint_error}
        figures["mask overlap"] = self.mask_overlap
        details = "".join(f"; {name} {value:.1%}" for name, value in figures.items() if value is not None)
        return (
            f"{self.percent} (objects: {self.kept} kept, {self.lost} lost, {self.invented} invented{details})"
        )


class Answer(NamedTuple):
    """One model's outputs for a sample."""

    reader: AnswerReader
    run: RunArrays


class AgreementTally(ABC):
    """Takes the answers of the float model and of another, one sample at a time."""

    def __init__(self) -> None:
        self.samples = 0
        self.damage = 0.0
        """Unlike the agreement it grows with every small difference, so a few samples can rank the layers by it."""

    def add(self, before: Answer, after: Answer) -> None:
        self.samples += 1
        self.damage += self._compare(before, after)

    @abstractmethod
    def finding(self, answer: Answer) -> int:
        """A number that is the same for samples in which a model finds much the same, and 0 if it finds nothing."""

    @abstractmethod
    def result(self) -> Agreement: ...

    @abstractmethod
    def _compare(self, before: Answer, after: Answer) -> float:
        """Returns the sample's damage."""


def tally_for(metadata: Metadata, head: Head, threshold: float) -> AgreementTally:
    if metadata.task == "classify":
        return _Classes()
    if metadata.task is None or head.refusal:
        return _Cosines()
    return _ClassMaps() if metadata.decoder == "class_map" else _Objects(threshold)


class _Objects(AgreementTally):
    def __init__(self, threshold: float) -> None:
        super().__init__()
        self._threshold = threshold
        self._lost = self._invented = 0
        self._kept: list[_Likeness] = []

    def finding(self, answer: Answer) -> int:
        return len(_detections(answer, self._threshold))

    def result(self) -> Agreement:
        kept = len(self._kept)
        return Agreement(
            measure="objects",
            samples=self.samples,
            agreement=kept / (kept + self._lost + self._invented or 1),
            kept=kept,
            lost=self._lost,
            invented=self._invented,
            box_overlap=_mean(each.box_overlap for each in self._kept),
            keypoint_error=_mean(each.keypoint_error for each in self._kept),
            mask_overlap=_mean(each.mask_overlap for each in self._kept),
        )

    def _compare(self, before: Answer, after: Answer) -> float:
        threshold, faint = self._threshold, self._threshold / 4
        damage = 0.0
        for old, new, likeness in _pairs(_detections(before, faint), _detections(after, faint)):
            old_score, new_score = (each.score if each else faint for each in (old, new))
            damage += abs(old_score - new_score) + (old_score * (1 - likeness.box_overlap) if likeness else 0)
            if old_score >= threshold and likeness and new_score >= _SLACK * threshold:
                self._kept.append(likeness)
            elif old_score >= threshold:
                self._lost += 1
            elif new_score >= threshold and old_score < _SLACK * threshold:
                self._invented += 1
        return damage


class _Likeness(NamedTuple):
    box_overlap: float
    keypoint_error: float | None
    mask_overlap: float | None


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _detections(answer: Answer, threshold: float) -> list[Detection]:
    return answer.reader.detections(answer.run, BoxFilter(threshold, _SUPPRESSION_OVERLAP))


def _pairs(
    before: Sequence[Detection], after: Sequence[Detection]
) -> Iterator[tuple[Detection | None, Detection | None, _Likeness | None]]:
    """Each object with its counterpart, if it has one. Both lists have the best first, and the best choose first."""
    free = list(after)
    for old in before:
        alike = ((at, likeness) for at, new in enumerate(free) if (likeness := _likeness(old, new)))
        at, likeness = next(alike, (None, None))
        yield old, None if at is None else free.pop(at), likeness
    yield from ((None, new, None) for new in free)


def _likeness(old: Detection, new: Detection) -> _Likeness | None:
    """None unless they are the same object."""
    if old.index != new.index:
        return None
    common = (*map(max, old.box[:2], new.box[:2]), *map(min, old.box[2:], new.box[2:]))
    if (box_overlap := _overlap(_area(common), _area(old.box), _area(new.box))) < _LEAST_OVERLAP:
        return None
    keypoint_error = mask_overlap = None
    if old.keypoints and (visible := np.array(old.keypoints)[:, 2] >= _VISIBLE_KEYPOINT_SCORE).any():
        shifts = np.subtract(old.keypoints, new.keypoints)[visible, :2]
        keypoint_error = float(np.hypot(*shifts.T).mean() / np.hypot(*np.subtract(old.box[2:], old.box[:2])))
        if keypoint_error > _GREATEST_KEYPOINT_ERROR:
            return None
    if old.mask is not None and new.mask is not None:
        both = old.mask[_window(common, old.box)] & new.mask[_window(common, new.box)]
        if (mask_overlap := _overlap(both.sum(), old.mask.sum(), new.mask.sum())) < _LEAST_OVERLAP:
            return None
    return _Likeness(box_overlap, keypoint_error, mask_overlap)


def _area(box: Sequence[int]) -> int:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def _overlap(common: float, first: float, second: float) -> float:
    """The intersection over the union."""
    return float(common / (first + second - common)) if first or second else 1.0


def _window(part: Sequence[int], box: Box) -> tuple[slice, slice]:
    return slice(part[1] - box[1], part[3] - box[1]), slice(part[0] - box[0], part[2] - box[0])


class _Classes(AgreementTally):
    def __init__(self) -> None:
        super().__init__()
        self._alike = 0

    def finding(self, answer: Answer) -> int:
        return 1 + next(iter(_scores(answer)))

    def result(self) -> Agreement:
        return Agreement(measure="top-1", samples=self.samples, agreement=self._alike / self.samples)

    def _compare(self, before: Answer, after: Answer) -> float:
        old, new = _scores(before), _scores(after)
        self._alike += next(iter(old)) == next(iter(new))
        return sum(abs(score - new.get(index, 0)) for index, score in old.items())


def _scores(answer: Answer) -> dict[int, float]:
    """The best classes, best first. A lone score says yes or no."""
    best = answer.reader.top_k(answer.run, _CLASSES_WATCHED)
    if len(best) == 1:
        return {1: best[0].score} if best[0].score >= 0.5 else {0: 1 - best[0].score}
    return {each.index: each.score for each in best}


class _ClassMaps(AgreementTally):
    """Pixels that both take for class 0, the background, are left out: most would agree on it anyway."""

    def __init__(self) -> None:
        super().__init__()
        self._pixels: Counter[str] = Counter()

    def finding(self, answer: Answer) -> int:
        return int(answer.reader.class_map(answer.run).max())

    def result(self) -> Agreement:
        overlap = self._pixels["alike"] / (self._pixels["either"] or 1)
        return Agreement(measure="class overlap", samples=self.samples, agreement=overlap)

    def _compare(self, before: Answer, after: Answer) -> float:
        old, new = (answer.reader.class_map(answer.run) for answer in (before, after))
        either = (old > 0) | (new > 0)
        self._pixels.update(either=int(either.sum()), alike=int((either & (old == new)).sum()))
        return float(np.mean(old != new))


class _Cosines(AgreementTally):
    """Of each output over all the samples, so that it also means something for a single number. The worst counts."""

    def __init__(self) -> None:
        super().__init__()
        self._products: dict[int, NDArray[np.float64]] = {}
        """For each output, the sums of old times new, old squared and new squared."""

    def finding(self, answer: Answer) -> int:
        return any(array.any() for array in answer.run.arrays)

    def result(self) -> Agreement:
        cosines = (
            both / np.sqrt(old * new) if old and new else float(old == new)
            for both, old, new in self._products.values()
        )
        worst = float(np.clip(np.nan_to_num(list(cosines)).min(), 0, 1))
        return Agreement(measure="cosine similarity", samples=self.samples, agreement=worst)

    def _compare(self, before: Answer, after: Answer) -> float:
        damage = 0.0
        for position, pair in enumerate(zip(before.run.arrays, after.run.arrays, strict=True)):
            old, new = (array.astype(np.float64).ravel() for array in pair)
            products = np.array([old @ new if old.size == new.size else 0, old @ old, new @ new])
            self._products[position] = self._products.get(position, 0) + products
            damage += float(products @ (-2, 1, 1) / (products[1] or 1))
        return damage
