"""One object's way past a camera's lines, in fractions of the picture.

The fewer results there are, the more of that way nobody sees: an object is well inside the picture when it is first
found, and still inside when it is last. So its way is drawn on to the edge by which it came or went.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensord_daemon.cameras.scene.regions import Direction, Line, Passage, has_moved

_UNTOLD_SECONDS = 3.0
"""A crossing counts if its object is seen clearly within this time."""
_ARRIVAL_SECONDS = 1.0
"""An object that does not move for so long after it is found has not just come in."""
_DEPARTURE_SECONDS = 2.0
"""A lost object that would need longer than this to get out of the picture has not just gone out."""
_HEADING_SECONDS = 0.4
"""The last part of a way, which says where it leads."""
_MOST_PLACES = 1000
"""For a source whose clock stands still."""
_UNFOUND_SECONDS = 0.5
"""For about so long, too little of an object that comes in or goes out is in the picture for it to be found."""
_TOUCHING = 0.02
"""A detector's box may end this far short of the edge that cuts its object off."""
_LEAST_STEP = 0.05
"""To or from an edge, as a share of the box. An object that takes a smaller one is going along that edge."""
_MOSTLY_GONE = 0.6
"""The share of its largest width or height below which a box at the edge is only a part of its object."""

_Sides = Sequence[float]
"""A box. Its sides along the axis 0 (across) or 1 (down) are at `axis` and `axis + 2`."""
_AXES = (0, 1)


class Crossing(NamedTuple):
    time: float
    line: str
    direction: Direction


class _Edge(NamedTuple):
    axis: int
    at: int
    """0 or 1."""


class _Place(NamedTuple):
    box: _Sides
    time: float


class Way:
    def __init__(self, lines: Mapping[str, Line], absent_before: float | None) -> None:
        """The object was not there so many seconds before it was found. None if it may always have been."""
        self._passages = {name: Passage(line) for name, line in lines.items()}
        self._crossings: list[Crossing] = []
        self._absent_before = absent_before
        """Also None once it is settled where the object came from. Until then no line hears of it."""
        self._recent: deque[_Place] = deque(maxlen=_MOST_PLACES)
        """Enough of its last places for a heading, or all of them while no line has heard of it."""
        self._largest = [0.0, 0.0]
        """The greatest width and height that its box has had."""

    def advance(self, box: _Sides, time: float) -> None:
        self._crossings = [each for each in self._crossings if time - each.time <= _UNTOLD_SECONDS]
        box = self._steadied(box)
        last = _Place(box, time)
        self._recent.append(last)
        if self._absent_before is None:
            self._pass(box)
        else:
            first = self._recent[0]
            if has_moved(first.box, box):
                edges = _edges_ahead(last, first, self._absent_before)
                self._pass(*reversed(_way_out(last, first, edges, self._absent_before)))
            elif time - first.time < _ARRIVAL_SECONDS:
                return
            self._absent_before = None
            self._pass(*(place.box for place in self._recent))
        while len(self._recent) > 2 and time - self._recent[1].time >= _HEADING_SECONDS:
            self._recent.popleft()

    def leave(self, absent_after: float) -> None:
        """The object is lost, and was not there so many seconds after it was last found.

        If that was well short of the edge it has gone behind something, and if it hardly moved it may still be there.
        """
        earlier, last = self._recent[0], self._recent[-1]
        edges = _edges_ahead(earlier, last, absent_after)
        edges = [edge for edge in edges if _seconds_to(edge, earlier, last) <= _DEPARTURE_SECONDS]
        self._pass(last.box, *_way_out(earlier, last, edges, absent_after))

    def take_crossings(self) -> list[Crossing]:
        crossings, self._crossings = self._crossings, []
        return crossings

    def _steadied(self, box: _Sides) -> _Sides:
        """The last part to leave may be a foot or a wing mirror, whose box is not in the middle of the object.

        So along the edge the box keeps its length, and moves only as far as it must to hold that part.
        """
        self._largest = [max(self._largest[axis], _length(box, axis)) for axis in _AXES]
        leaving = [
            axis
            for axis in _AXES
            if min(box[axis], 1 - box[axis + 2]) <= _TOUCHING
            and 0 < _length(box, axis) < _MOSTLY_GONE * self._largest[axis]
        ]
        if not leaving:
            return box
        along = 1 - min(leaving, key=lambda axis: _length(box, axis) / self._largest[axis])
        before, steadied = self._recent[-1].box, list(box)
        length = max(_length(before, along), _length(box, along))
        steadied[along] = min(max(before[along], box[along + 2] - length), box[along])
        steadied[along + 2] = steadied[along] + length
        return steadied

    def _pass(self, *boxes: _Sides) -> None:
        for box in boxes:
            for name, passage in self._passages.items():
                if direction := passage.advance(box):
                    self._crossings.append(Crossing(self._recent[-1].time, name, direction))


# The next four follow an object outwards, from `inner` past `outer`. For one that comes in, that is back in time.


def _edges_ahead(inner: _Place, outer: _Place, seconds: float) -> list[_Edge]:
    """Those that its box touches within this time."""
    edges = []
    for axis in _AXES if inner.time != outer.time else ():
        step = _middle(outer.box, axis) - _middle(inner.box, axis)
        gap = 1 - outer.box[axis + 2] if step > 0 else outer.box[axis]
        reach = abs(_speed(inner, outer, axis)) * seconds + _TOUCHING
        if abs(step) > _LEAST_STEP * _length(outer.box, axis) and gap <= reach:
            edges.append(_Edge(axis, at=int(step > 0)))
    return edges


def _way_out(inner: _Place, outer: _Place, edges: Sequence[_Edge], interval: float) -> list[_Sides]:
    """Its boxes on the way through the nearest of these edges, if there is any.

    The heading is trusted only for as long as the object can have been unseen, with this interval between results.
    The rest of the way is at right angles to the edge, and ends so far outside that it is clear of any line it passed.
    """
    if not edges:
        return []
    edge = min(edges, key=lambda edge: abs(edge.at - _middle(outer.box, edge.axis)))
    seconds = min(_seconds_to(edge, inner, outer), interval + _UNFOUND_SECONDS)
    near = [side + seconds * _speed(inner, outer, nth % 2) for nth, side in enumerate(outer.box)]
    beyond = 2 if edge.at else -2
    return [near, [side + beyond if nth % 2 == edge.axis else side for nth, side in enumerate(near)]]


def _seconds_to(edge: _Edge, inner: _Place, outer: _Place) -> float:
    """Until its centre reaches an edge that lies ahead."""
    return max((edge.at - _middle(outer.box, edge.axis)) / _speed(inner, outer, edge.axis), 0)


def _speed(inner: _Place, outer: _Place, axis: int) -> float:
    return (_middle(outer.box, axis) - _middle(inner.box, axis)) / abs(outer.time - inner.time)


def _middle(box: _Sides, axis: int) -> float:
    return (box[axis] + box[axis + 2]) / 2


def _length(box: _Sides, axis: int) -> float:
    return box[axis + 2] - box[axis]
