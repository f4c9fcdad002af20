"""`then`: what a second model says of each tracked object. It looks a few times, and the answers are averaged."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import tensord
from tensord_daemon.cameras.process.models import TOP_CLASSES, CameraModel
from tensord_shm.protocol.cameras import ScoredClass

LOOKS = 3
_SECONDS_BETWEEN_LOOKS = 0.5
_MOST_RUNS_FOR_A_PICTURE = 8
"""So that a crowd does not hold up the first model. The others have their turn with the next pictures."""


@dataclass
class _Opinion:
    looks: int = 0
    next_look: float = float("-inf")
    totals: dict[tuple[int, str], float] = field(default_factory=dict)


class SecondOpinions:
    def __init__(self, classes: Collection[str] | None) -> None:
        self.wants_another_look = False
        """At an object of the latest picture."""
        self._classes = None if classes is None else {name.casefold() for name in classes}
        self._by_track: dict[int, _Opinion] = {}

    def look(
        self, model: CameraModel, frame: tensord.Frame, objects: dict[int, tensord.Detection], seconds: float
    ) -> None:
        """`objects` are those of this frame, by their tracks."""
        subjects = [
            (self._by_track.setdefault(track, _Opinion()), detection)
            for track, detection in objects.items()
            if self._classes is None or detection.label.casefold() in self._classes
        ]
        due = [pair for pair in subjects if pair[0].looks < LOOKS and seconds >= pair[0].next_look]
        for opinion, detection in sorted(due, key=lambda pair: pair[0].looks)[:_MOST_RUNS_FOR_A_PICTURE]:
            for key, score in _scores(model, frame, detection).items():
                opinion.totals[key] = opinion.totals.get(key, 0.0) + score
            opinion.looks += 1
            opinion.next_look = seconds + _SECONDS_BETWEEN_LOOKS
        self.wants_another_look = any(opinion.looks < LOOKS for opinion, _ in subjects)

    def of(self, track: int) -> tuple[ScoredClass, ...]:
        if not (opinion := self._by_track.get(track)):
            return ()
        best = sorted(opinion.totals.items(), key=lambda item: -item[1])[:TOP_CLASSES]
        return tuple(ScoredClass(index, label, total / opinion.looks) for (index, label), total in best)

    def keep_only(self, tracks: Collection[int]) -> None:
        self._by_track = {track: opinion for track, opinion in self._by_track.items() if track in tracks}


def _scores(
    model: CameraModel, frame: tensord.Frame, detection: tensord.Detection
) -> dict[tuple[int, str], float]:
    """A detector's score for a class is that of its best box."""
    executor = model.run(frame, detection.box)
    answers: Sequence[tensord.Classification | tensord.Detection]
    answers = executor.top_k(TOP_CLASSES) if model.is_classifier else executor.detections()
    return {(each.index, each.label): each.score for each in answers[::-1]}
