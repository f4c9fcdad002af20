"""Tracks and events of objects whose true paths are known."""

import itertools
import random
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensord_daemon.cameras.scene.regions import contains
from tensord_daemon.cameras.scene.scene import Scene

SIZE = (1000, 500)
GATE = {"gate": ((0.5, 0.0), (0.5, 1.0))}
RIGHT_HALF = {"porch": [(0.5, 0.0), (1.0, 0.0), (1.0, 1.0), (0.5, 1.0)]}


class Found(NamedTuple):
    index: int
    score: float
    box: tuple


def person(x, y=250, *, index=0, score=0.9):
    return Found(index, score, (x - 40, y - 100, x + 40, y + 100))


def play(pictures, rate, *, zones=None, lines=None, then_empty=True):
    """The tracked detections of each picture, and all the events as (kind, track, name, direction)."""
    scene = Scene(itertools.count(1), zones or {}, lines or {})
    results, events = [], []
    for number, picture in enumerate([*pictures, *[[]] * (4 * rate * then_empty)]):
        found, faint = ([one for one in picture if (one.score >= 0.5) == clear] for clear in (True, False))
        tracked, changes = scene.update(found, faint, number / rate, SIZE)
        results.append(tracked)
        events += [(change.kind, change.subject.track, change.name, change.direction) for change in changes]
    return results, events


def kinds(events):
    return [event[0] for event in events]


@pytest.mark.parametrize("rate", [1, 2, 10, 30])
def test_a_walker_keeps_one_track_and_its_events_are_in_order(rate):
    walk = [[person(x)] for x in np.arange(100, 900, 250 / rate)]
    results, events = play(walk, rate, zones=RIGHT_HALF, lines=GATE)
    assert {one.track for result in results for one in result} == {1}
    assert (results[0][0].zones, results[len(walk) - 1][0].zones) == ((), ("porch",))
    assert [events[0], *sorted(events[1:3]), *events[3:]] == [
        ("appeared", 1, None, None),
        ("crossed", 1, "gate", "right"),
        ("entered", 1, "porch", None),
        ("exited", 1, "porch", None),
        ("vanished", 1, None, None),
    ]


@pytest.mark.parametrize("rate", [2, 10])
def test_two_who_pass_each_other_keep_their_tracks(rate):
    steps = np.arange(100, 900, 200 / rate)
    results, events = play([[person(x), person(1030 - x, 270)] for x in steps], rate, lines=GATE)
    assert [[one.track for one in result] for result in results[: len(steps)]] == [[1, 2]] * len(steps)
    assert {(track, way) for kind, track, _, way in events if kind == "crossed"} == {
        (1, "right"),
        (2, "left"),
    }


@pytest.mark.parametrize("rate", [2, 10])
def test_a_box_that_trembles_on_an_edge_crosses_nothing_and_enters_once(rate):
    draw = random.Random(0)
    _, events = play(
        [[person(500 + draw.uniform(-7, 7))] for _ in range(300)], rate, zones=RIGHT_HALF, lines=GATE
    )
    assert kinds(events) == ["appeared", "entered", "exited", "vanished"]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_direction_is_the_pictures_whichever_way_the_line_was_drawn(reverse):
    line = ((0.0, 0.45), (1.0, 0.55))
    there_and_back = [[person(300, y)] for y in (*range(150, 350, 10), *range(350, 150, -10))]
    _, events = play(there_and_back, 10, lines={"step": line[::-1] if reverse else line})
    assert [way for kind, _, _, way in events if kind == "crossed"] == ["down", "up"]


def test_going_round_a_lines_end_is_no_crossing():
    _, events = play(
        [[person(x, 400)] for x in range(300, 700, 20)], 10, lines={"door": ((0.5, 0), (0.5, 0.5))}
    )
    assert kinds(events) == ["appeared", "vanished"]


def test_one_who_leaves_between_two_results_has_crossed_the_line_on_the_way():
    lines = {"exit": ((0.95, 0.0), (0.95, 1.0))}
    _, leaving = play([[person(x)] for x in (600, 750, 900)], 2, lines=lines)
    _, standing = play([[person(900)]] * 3, 2, lines=lines)
    assert (kinds(leaving), kinds(standing)) == (
        ["appeared", "crossed", "vanished"],
        ["appeared", "vanished"],
    )


@pytest.mark.parametrize("rate", [1, 2, 10])
def test_one_who_comes_in_between_two_results_has_crossed_the_line_on_the_way(rate):
    lines = {"entrance": ((0.05, 0.0), (0.05, 1.0)), "sill": ((0.0, 0.9), (1.0, 0.9))}
    coming = [[person(x, 400)] for x in np.arange(40 + 200 / rate, 600, 250 / rate)]
    _, events = play([[], *coming], rate, lines=lines)
    assert [event[2:] for event in events if event[0] == "crossed"] == [("entrance", "right")]


@pytest.mark.parametrize("rate", [2, 10])
@pytest.mark.parametrize(
    ("empty", "start", "standing"),
    [(0, 45, 0), (1, 400, 0), (1, 45, 2)],
    ids=["there from the start", "out of a door", "standing at the edge"],
)
def test_one_who_did_not_come_in_by_the_edge_has_crossed_nothing(rate, empty, start, standing):
    places = [*[start] * (standing * rate), *np.arange(start, 600, 200 / rate)]
    lines = {"entrance": ((0.02, 0.0), (0.02, 1.0))}
    _, events = play([*[[]] * empty, *([person(x)] for x in places)], rate, lines=lines)
    assert kinds(events) == ["appeared", "vanished"]


def test_feet_below_the_picture_are_in_a_zone_that_reaches_its_edge():
    results, _ = play([[Found(0, 0.9, (700, 300, 780, 500))]], 2, zones=RIGHT_HALF)
    assert results[0][0].zones == ("porch",)


def test_a_phantom_of_one_result_and_one_that_is_never_clear_make_no_event():
    assert play([[person(200)], *[[person(800, score=0.3)]] * 20], 10, zones=RIGHT_HALF)[1] == []


def test_faint_sightings_and_gaps_do_not_break_a_track():
    scores = [0.3, 0.3, 0.3, 0.9, 0.3, 0.3, 0.3, 0.3, 0.3, 0.3, None, None, 0.9]
    pictures = [[person(440 + 40 * step, score=score)] if score else [] for step, score in enumerate(scores)]
    assert kinds(play(pictures, 2, lines=GATE)[1]) == ["appeared", "crossed", "vanished"]


def test_an_object_found_under_two_classes_is_one_track():
    pictures = [[person(x, index=x // 50 % 2), person(x + 2, index=7)] for x in range(300, 700, 50)]
    results, events = play(pictures, 2, lines=GATE)
    assert {one.track for result in results for one in result} == {1}
    assert kinds(events) == ["appeared", "crossed", "vanished"]


def test_a_parked_car_outlasts_any_pause_and_an_unsettled_scene_says_so():
    scene = Scene(itertools.count(7), RIGHT_HALF, {})
    settled, events = [], []
    for time, found in [(0, True), (1, True), (600, False), (601, True)]:
        tracked, changes = scene.update([person(700)] * found, [], time, SIZE)
        settled.append(scene.settled)
        events += [change.kind for change in changes]
    assert (settled, events, tracked[0].track) == ([False, True, False, True], ["appeared", "entered"], 7)
    assert [change.kind for change in scene.clear()] == ["exited", "vanished"]
    assert scene.update([person(700)], [], 602, SIZE)[0][0].track == 8


coordinates = st.integers(-50, 1050)
sightings = st.builds(
    lambda index, score, x, y, width, height: Found(index, score, (x, y // 2, x + width, y // 2 + height)),
    *(st.integers(0, 1), st.sampled_from([0.3, 0.9]), coordinates, coordinates),
    *[st.sampled_from([0, 200, 300])] * 2,
)


@given(st.lists(st.lists(sightings, max_size=4), max_size=15), st.sampled_from([1, 2, 10]))
def test_whatever_is_detected_each_tracks_events_tell_a_possible_story(pictures, rate):
    stories = defaultdict(list)
    for kind, track, _, direction in play(pictures, rate, zones=RIGHT_HALF, lines=GATE)[1]:
        stories[track].append(direction or kind)
    for first, *between, last in stories.values():
        assert (first, last) == ("appeared", "vanished")
        visits = [word for word in between if word not in ("left", "right")]
        assert visits == ["entered", "exited"] * (len(visits) // 2)
        crossings = [word for word in between if word in ("left", "right")]
        assert all(one != other for one, other in itertools.pairwise(crossings))


def test_points_are_in_a_polygon_where_opencv_says_so():
    cv2 = pytest.importorskip("cv2")
    generator = np.random.default_rng(0)
    for corners in range(3, 12):
        polygon, points = generator.random((corners, 2), np.float32), generator.random((200, 2))
        expected = [cv2.pointPolygonTest(polygon, point, False) > 0 for point in points.tolist()]
        assert contains(polygon.tolist(), *points.T).tolist() == expected
