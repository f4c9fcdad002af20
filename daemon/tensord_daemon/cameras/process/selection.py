"""Which of a model's answers count for a camera: `threshold`, `classes`, `min_size` and `ignore`."""

from collections.abc import Sequence

import tensord
from tensord_daemon.cameras.scene.regions import contains
from tensord_daemon.config import CameraTable

DEFAULT_THRESHOLD = 0.5
_FAINT = 0.2
"""Detections from this score up to the threshold help the tracker, and are never shown."""


class ClassFilter:
    def __init__(self, settings: CameraTable, *, default_threshold: float = DEFAULT_THRESHOLD) -> None:
        self._settings = settings
        self._threshold = default_threshold if settings.threshold is None else settings.threshold
        classes = settings.classes or ()
        by_class = classes if isinstance(classes, dict) else dict.fromkeys(classes, self._threshold)
        self._by_class = {name.casefold(): threshold for name, threshold in by_class.items()}
        self.lowest = min(_FAINT, *(self._by_class.values() or [self._threshold]))

    def is_clear(self, answer: tensord.Classification | tensord.Detection) -> bool:
        threshold = self._threshold_of(answer.label)
        return threshold is not None and answer.score >= threshold

    def wanted(
        self, detections: Sequence[tensord.Detection], size: tuple[int, int]
    ) -> list[tensord.Detection]:
        """Whether they are clear or faint."""
        return [
            each
            for each in detections
            if self._threshold_of(each.label) is not None and self._counts(each, size)
        ]

    def _threshold_of(self, label: str) -> float | None:
        return self._by_class.get(label.casefold()) if self._by_class else self._threshold

    def _counts(self, detection: tensord.Detection, size: tuple[int, int]) -> bool:
        x0, y0, x1, y1 = (edge / side for edge, side in zip(detection.box, size * 2, strict=True))
        if max(x1 - x0, y1 - y0) < self._settings.min_size:
            return False
        return not any(contains(polygon, (x0 + x1) / 2, (y0 + y1) / 2) for polygon in self._settings.ignore)
