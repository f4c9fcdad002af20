"""One object's way past a camera's lines, in fractions of the picture.

The fewer results there are, the more of that way nobody sees: an object is well inside the picture when it is first
found, and still inside when it is last. So its way is drawn on through the edge by which it came or went. That is done
only at right angles to the edge, since along it a box that is cut off seems to move at random.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensord_daemon.cameras.scene.regions import Direction, Line, Passage, has_moved
from tensord_daemon.cameras.scene.tracker import Box

_UNTOLD_SECONDS = 3.0
"""A crossing counts if its object is seen clearly within this time."""
_ARRIVAL_SECONDS = 1.0
"""An object that does not move for so long after it is found has not just come in."""
_TOUCHING = 0.02
"""A detector's box may end this far short of the edge that cuts its object off."""
_LEAST_STEP = 0.05
"""Away from an edge, as a share of the box. An object that takes a smaller one is going along that edge."""


class Crossing(NamedTuple):
    time: float
    line: str
    direction: Direction


class _Place(NamedTuple):
    box: Box
    time: float


class Way:
    def __init__(self, lines: Mapping[str, Line], absent_before: float | None) -> None:
        """The object was not there so many seconds before it was found. None if it may always have been."""
        self._passages = {name: Passage(line) for name, line in lines.items()}
        self._crossings: list[Crossing] = []
        self._absent_before = absent_before
        """Also None once it is settled where the object came from. Until then no line hears of it."""
        self._first: _Place | None = None
        self._last: _Place

    def advance(self, box: Box, time: float) -> None:
        self._crossings = [each for each in self._crossings if time - each.time <= _UNTOLD_SECONDS]
        self._last = _Place(box, time)
        first = self._first = self._first or self._last
        if self._absent_before is not None:
            elapsed = time - first.time
            if elapsed > 0 and has_moved(first.box, box):
                self._pass(_origin(first.box, box, self._absent_before / elapsed))
            elif elapsed < _ARRIVAL_SECONDS:
                return
            self._absent_before = None
            self._pass(first.box)
        self._pass(box)

    def leave_for(self, expected: Box) -> None:
        """The object is lost, and would be here if it had kept going."""
        is_outside = [not 0 < (expected[axis] + expected[axis + 2]) / 2 < 1 for axis in (0, 1)]
        self._pass(self._last.box)
        self._pass([expected[side] if is_outside[side % 2] else self._last.box[side] for side in range(4)])

    def take_crossings(self) -> list[Crossing]:
        crossings, self._crossings = self._crossings, []
        return crossings

    def _pass(self, box: Sequence[float]) -> None:
        x0, y0, x1, y1 = box
        for name, passage in self._passages.items():
            if direction := passage.advance((x0, y0, x1, y1)):
                self._crossings.append(Crossing(self._last.time, name, direction))


def _origin(first: Box, later: Box, steps: float) -> list[float]:
    """Just outside the picture, if so many steps like that from `first` to `later` lead back to its edge."""
    origin = list(first)
    for low, high in ((0, 2), (1, 3)):
        side = first[high] - first[low]
        step = (later[low] + later[high] - first[low] - first[high]) / 2
        behind, outside = (first[low], -side) if step > 0 else (1 - first[high], 1)
        if abs(step) >= _LEAST_STEP * side and behind <= abs(step) * steps + _TOUCHING:
            origin[low], origin[high] = outside, outside + side
    return origin
