"""Turns one camera's results into tracks and events.

A track's events come in this order: `appeared`; any of `entered`, `exited` and `crossed`; `exited` for each zone that
it is still in; `vanished`. A track that is never confirmed has none.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal

from tensord_daemon.cameras.scene.regions import Direction, Line, Polygon, is_in_zone
from tensord_daemon.cameras.scene.tracker import Box, S, Track, Tracker
from tensord_daemon.cameras.scene.way import Way

Kind = Literal["appeared", "vanished", "entered", "exited", "crossed"]


@dataclass(frozen=True)
class Tracked(Generic[S]):
    """A detection, and what the scene knows of its object."""

    detection: S
    track: int
    zones: tuple[str, ...]


@dataclass(frozen=True)
class Change(Generic[S]):
    kind: Kind
    subject: Tracked[S]
    """With the object's last detection that was over the threshold, which may be of an earlier picture."""
    name: str | None = None
    """Of the zone or the line."""
    direction: Direction | None = None


@dataclass
class _Whereabouts:
    way: Way
    zones: tuple[str, ...] = ()
    announced: bool = False


class Scene(Generic[S]):
    def __init__(
        self, numbers: Iterator[int], zones: Mapping[str, Polygon], lines: Mapping[str, Line]
    ) -> None:
        """`numbers` gives each new track its number."""
        self._numbers, self._zones, self._lines = numbers, zones, lines
        self._tracker: Tracker[S] = Tracker(numbers)
        self._whereabouts: dict[Track[S], _Whereabouts] = {}

    @property
    def settled(self) -> bool:
        """Whether another result of the same picture would change nothing. Until then, skip none for lack of motion."""
        numbered = [track for track in self._tracker.tracks if track.number is not None]
        return all(track.confirmed and not track.misses for track in numbered)

    @property
    def track_numbers(self) -> set[int]:
        return {track.number for track in self._tracker.tracks if track.number is not None}

    def update(
        self, found: Sequence[S], faint: Sequence[S], time: float, size: tuple[int, int]
    ) -> tuple[list[Tracked[S]], list[Change[S]]]:
        """Take in the detections over and under the threshold, best first, of a picture of this width and height.

        `time` is the picture's, in seconds. Pictures that were skipped do not count against any track.
        """
        owners, ended = self._tracker.update(found, faint, time)
        changes = [change for track in ended for change in (*self._walk_out(track), *self._end(track))]
        for track in self._tracker.tracks:
            if not track.misses:
                changes += self._follow(track, size)
        return [self._tracked(*pair) for pair in zip(owners, found, strict=True)], changes

    def clear(self) -> list[Change[S]]:
        """End every track, as when the camera goes offline or changes its size."""
        tracks, self._tracker = self._tracker.tracks, Tracker(self._numbers)
        return [change for track in tracks for change in self._end(track)]

    def _tracked(self, track: Track[S], detection: S) -> Tracked[S]:
        assert track.number is not None
        return Tracked(detection, track.number, self._whereabouts[track].zones)

    def _follow(self, track: Track[S], size: tuple[int, int]) -> list[Change[S]]:
        if track not in self._whereabouts:
            self._whereabouts[track] = _Whereabouts(Way(self._lines, self._tracker.interval))
        known, box = self._whereabouts[track], _in_fractions(track.box, size)
        told = known.zones if known.announced else ()
        known.zones = tuple(
            name for name, zone in self._zones.items() if is_in_zone(zone, box, was_in=name in known.zones)
        )
        known.way.advance(box, track.seen_at)
        if not track.confirmed:
            return []
        subject = self._tracked(track, track.latest)
        changes = [] if known.announced else [Change("appeared", subject)]
        known.announced = True
        changes += [Change("exited", subject, name) for name in told if name not in known.zones]
        changes += self._tell_crossings(track)
        return changes + [Change("entered", subject, name) for name in known.zones if name not in told]

    def _tell_crossings(self, track: Track[S]) -> list[Change[S]]:
        crossings = self._whereabouts[track].way.take_crossings()
        subject = self._tracked(track, track.latest)
        return [Change("crossed", subject, crossing.line, crossing.direction) for crossing in crossings]

    def _walk_out(self, track: Track[S]) -> list[Change[S]]:
        if not track.confirmed:
            return []
        self._whereabouts[track].way.leave(self._tracker.interval or 0)
        return self._tell_crossings(track)

    def _end(self, track: Track[S]) -> list[Change[S]]:
        known = self._whereabouts.pop(track)
        if track.number is None or not known.announced:
            return []
        subject = Tracked(track.latest, track.number, ())
        return [*(Change("exited", subject, name) for name in known.zones), Change("vanished", subject)]


def _in_fractions(box: Box, size: tuple[int, int]) -> Box:
    (x0, y0, x1, y1), (width, height) = box, size
    return x0 / width, y0 / height, x1 / width, y1 / height
