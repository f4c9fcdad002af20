"""Zones and lines, in fractions of the picture, and where one object stands with each.

A detector's box trembles, so an object has left a zone or passed a line only once it is clear of the edge.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensord_daemon.cameras.scene.tracker import Box

Point = tuple[float, float]
Polygon = Sequence[Point]
Line = tuple[Point, Point]
Direction = Literal["left", "right", "up", "down"]

_MARGIN = 0.1
"""How far it must be clear, as a share of its box's width or height."""
_INSET = 1e-6


def contains(polygon: Polygon, x: ArrayLike, y: ArrayLike) -> NDArray[np.bool_]:
    """Whether each point is inside: whether a ray from it to the right meets an odd number of edges."""
    across, down = np.asarray(x), np.asarray(y)
    inside: NDArray[Any] = np.zeros(np.broadcast(across, down).shape, bool)
    for (x0, y0), (x1, y1) in _edges(polygon):
        if y0 != y1:
            inside ^= ((y0 > down) != (y1 > down)) & (across < x0 + (down - y0) * (x1 - x0) / (y1 - y0))
    return inside


def foot(box: Box) -> Point:
    """Where an object stands. For one that the picture's edge cuts off, that is just inside the picture."""
    x, y = (box[0] + box[2]) / 2, box[3]
    return min(max(x, _INSET), 1 - _INSET), min(max(y, _INSET), 1 - _INSET)


def is_in_zone(zone: Polygon, box: Box, *, was_in: bool) -> bool:
    x, y = foot(box)
    if contains(zone, x, y):
        return True
    if not was_in:
        return False
    width, height = _sides(box)
    around_foot = [((corner_x - x) / width, (corner_y - y) / height) for corner_x, corner_y in zone]
    return any(_distance_from_origin(*edge) < _MARGIN for edge in _edges(around_foot))


def has_moved(before: Sequence[float], box: Sequence[float]) -> bool:
    """Whether its centre has gone further than a box trembles."""
    (x0, y0), (x1, y1), (width, height) = _centre(before), _centre(box), _sides(box)
    return math.hypot((x1 - x0) / width, (y1 - y0) / height) >= _MARGIN


@dataclass
class Passage:
    """One object's way past one line, which is taken by the centre of its box."""

    line: Line
    _side: int = 0
    """The side on which it was last clear of the line, or 0 if it has not been yet."""
    _centre: Point | None = None
    _between_the_ends: bool = False
    """Whether it went between the line's ends, and not round them, when it last changed sides."""

    def advance(self, box: Sequence[float]) -> Direction | None:
        """The direction in which it has crossed by moving here, if it has."""
        (x0, y0), (x1, y1) = self.line
        centre = _centre(box)
        offset = _turn(*self.line, centre)
        before, self._centre = self._centre, centre
        if before and (_turn(*self.line, before) > 0) != (offset > 0):
            start, end = (_turn(before, centre, point) for point in self.line)
            self._between_the_ends = start * end <= 0

        width, height = _sides(box)
        if abs(offset) < _MARGIN * math.hypot((y1 - y0) * width, (x1 - x0) * height):
            return None
        side = 1 if offset > 0 else -1
        old_side, self._side = self._side, side
        if old_side != -side or not self._between_the_ends:
            return None
        rightwards, downwards = side * (y0 - y1), side * (x1 - x0)
        if _is_upright(self.line):
            return "right" if rightwards > 0 else "left"
        return "down" if downwards > 0 else "up"


def directions(line: Line) -> tuple[Direction, Direction]:
    """In which it can be crossed."""
    return ("left", "right") if _is_upright(line) else ("up", "down")


def _is_upright(line: Line) -> bool:
    (x0, y0), (x1, y1) = line
    return abs(y1 - y0) >= abs(x1 - x0)


def _edges(polygon: Polygon) -> list[Line]:
    return list(zip(polygon, [*polygon[1:], polygon[0]], strict=True))


def _centre(box: Sequence[float]) -> Point:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def _sides(box: Sequence[float]) -> Point:
    return max(box[2] - box[0], _INSET), max(box[3] - box[1], _INSET)


def _turn(start: Point, end: Point, point: Point) -> float:
    """The point's distance from the line times the line's length, with a sign for its side."""
    return (end[0] - start[0]) * (point[1] - start[1]) - (end[1] - start[1]) * (point[0] - start[0])


def _distance_from_origin(start: Point, end: Point) -> float:
    """Of the nearest point of a segment."""
    dx, dy = end[0] - start[0], end[1] - start[1]
    along = min(max(-(start[0] * dx + start[1] * dy) / (dx * dx + dy * dy or 1), 0), 1)
    return math.hypot(start[0] + along * dx, start[1] + along * dy)
