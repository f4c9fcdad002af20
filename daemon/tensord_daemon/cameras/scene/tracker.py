"""Follows objects from one result to the next.

At two results a second a walking person's box no longer overlaps the one before, so boxes are matched by how far
they have moved, in units of their own size, and that may be further the longer the camera has not looked.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Box = tuple[float, float, float, float]

_NEAR = 0.45
"""The difference, as `_differences` measures it, up to which two boxes are one object with no more ado."""
_TOP_SPEED = 2.5
"""Sizes of its own box by which an object may stray from its expected place in a second."""
_HORIZON_SECONDS = 1.0
"""Movement is not extrapolated any further than this."""
_VELOCITY_SECONDS = 0.3
"""The time over which a velocity is smoothed."""
_OTHER_CLASS_COST = 0.2
_MOST_GROWTH_IN_ANOTHER_CLASS = 4.0
# A track ends when it has been missed in this many results, and for this long.
_PATIENCE_RESULTS = 3
_PATIENCE_SECONDS = 2.0


class Sighting(Protocol):
    """What the tracker needs of a detection."""

    @property
    def index(self) -> int: ...
    @property
    def score(self) -> float: ...
    @property
    def box(self) -> Box: ...


S = TypeVar("S", bound=Sighting)


@dataclass(eq=False)
class Track(Generic[S]):
    latest: S
    """Its last detection over the threshold, or its first one while there has been none."""
    box: Box
    """Where it was seen last, perhaps only faintly."""
    seen_at: float
    number: int | None = None
    """It gets one with its first detection over the threshold."""
    velocity: NDArray[np.float64] | None = None
    """Of its centre, in pixels a second, once it has been seen twice."""
    misses: list[float] = field(default_factory=list)
    """The times of the results that have lacked it since it was seen last."""

    @property
    def confirmed(self) -> bool:
        """A detector's phantoms seldom last for two results."""
        return self.number is not None and self.velocity is not None

    @property
    def lost(self) -> bool:
        return len(self.misses) >= _PATIENCE_RESULTS and self.misses[-1] - self.misses[0] >= _PATIENCE_SECONDS

    def expected_box(self, time: float) -> NDArray[np.float64]:
        velocity = np.zeros(2) if self.velocity is None else self.velocity
        shift = velocity * min(time - self.seen_at, _HORIZON_SECONDS)
        return np.asarray(np.add(self.box, np.tile(shift, 2)))

    def move(self, box: Box, time: float) -> None:
        if (elapsed := time - self.seen_at) > 0:
            shift = np.subtract(box, self.box)
            velocity = (shift[:2] + shift[2:]) / (2 * elapsed)
            if self.velocity is not None:
                velocity += (self.velocity - velocity) * math.exp(-elapsed / _VELOCITY_SECONDS)
            self.velocity = velocity
        self.box, self.seen_at = box, time
        self.misses.clear()


class Tracker(Generic[S]):
    def __init__(self, numbers: Iterator[int]) -> None:
        self.tracks: list[Track[S]] = []
        self.interval: float | None = None
        """Seconds between the last two results, up to the horizon. None before the second."""
        self._numbers = numbers
        self._time: float | None = None

    def update(
        self, found: Sequence[S], faint: Sequence[S], time: float
    ) -> tuple[list[Track[S]], list[Track[S]]]:
        """Take in one result, best first. Returns the track of each of `found`, and the tracks that have ended.

        `faint` are the detections below the threshold. They tell where an object came from and where it has gone,
        but one that is never seen more clearly gets no number.
        """
        if self._time is not None:
            self.interval = min(max(time - self._time, 0), _HORIZON_SECONDS)
        self._time = time
        sightings = [*found, *faint]
        originals = _originals(sightings)
        distinct = [place for place, original in enumerate(originals) if place == original]
        clear = [place for place in distinct if place < len(found)]
        owners: dict[int, Track[S]] = {}
        waiting = list(self.tracks)
        # Near before far, so that whoever is where it should be, however faintly, is not taken for somebody else.
        for reach in (_NEAR, _NEAR + _TOP_SPEED * (self.interval or 0)):
            for group in (clear, distinct):
                places = [place for place in group if place not in owners]
                for track, nth in _pair(waiting, [sightings[place] for place in places], time, reach):
                    waiting.remove(track)
                    track.move(sightings[places[nth]].box, time)
                    owners[places[nth]] = track

        for place in distinct:
            if place not in owners:
                owners[place] = Track(sightings[place], sightings[place].box, time)
                self.tracks.append(owners[place])
        for place in clear:
            owners[place].latest = found[place]
            if owners[place].number is None:
                owners[place].number = next(self._numbers)
        for track in waiting:
            track.misses.append(time)
        ended = [track for track in waiting if track.lost]
        self.tracks = [track for track in self.tracks if not track.lost]
        return [owners[original] for original in originals[: len(found)]], ended


def _pair(
    tracks: Sequence[Track[S]], sightings: Sequence[S], time: float, reach: float
) -> list[tuple[Track[S], int]]:
    """Tracks with the places of their sightings, the likeliest pairs first."""
    if not tracks or not sightings:
        return []
    boxes = np.array([sighting.box for sighting in sightings])
    # An object has either kept going or stopped.
    differences = np.minimum(
        _differences(np.array([track.expected_box(time) for track in tracks]), boxes),
        _differences(np.array([track.box for track in tracks]), boxes) + _NEAR / 2,
    )
    # Detectors waver between classes, such as car and truck, but that is believed only of a box much like the last.
    same_class = np.equal.outer([track.latest.index for track in tracks], [one.index for one in sightings])
    growth = np.divide.outer([_area(track.box) for track in tracks], [_area(one.box) for one in sightings])
    intervals = np.array([[2 if track.misses else 1] for track in tracks])
    alike = (differences <= 2 * _NEAR * intervals) & (
        np.maximum(growth, 1 / growth) <= _MOST_GROWTH_IN_ANOTHER_CLASS
    )
    rows, columns = np.nonzero((differences <= reach) & (same_class | alike))
    costs = (differences + _OTHER_CLASS_COST * ~same_class)[rows, columns]
    # A track that was clearly there goes before one that may have left, or may never have been an object.
    costs += _NEAR * np.array([bool(track.misses) + (track.number is None) for track in tracks])[rows]
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for nth in np.argsort(costs, kind="stable"):
        row, column = int(rows[nth]), int(columns[nth])
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return [(tracks[row], column) for row, column in pairs.items()]


def _area(box: Box) -> float:
    return max(box[2] - box[0], 1) * max(box[3] - box[1], 1)


def _differences(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each pair of boxes, the distance of their centres in units of their size, plus their change of shape."""
    first, second = first[:, None], second[None]
    sides = [np.maximum(boxes[..., 2:] - boxes[..., :2], 1) for boxes in (first, second)]
    shift = first - second
    distance = np.linalg.norm(shift[..., :2] + shift[..., 2:], axis=-1) / 2
    size = np.sqrt(np.maximum(sides[0].prod(axis=-1), sides[1].prod(axis=-1)))
    return np.asarray(distance / size + np.abs(np.log(sides[0] / sides[1])).sum(axis=-1) / 4)


def _originals(sightings: Sequence[Sighting]) -> list[int]:
    """For each sighting, the place of the first one of its object, which is often found under two classes."""
    if len({sighting.index for sighting in sightings}) < 2:
        return list(range(len(sightings)))
    boxes = np.array([sighting.box for sighting in sightings], float).reshape(-1, 4)
    coincide = _differences(boxes, boxes) < _NEAR / 4
    originals: dict[int, int] = {}
    for place, sighting in enumerate(sightings):
        if originals.setdefault(place, place) == place:
            for other in np.flatnonzero(coincide[place]).tolist():
                if sightings[other].index != sighting.index:
                    originals.setdefault(other, place)
    return [originals[place] for place in range(len(sightings))]
