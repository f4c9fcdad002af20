"""Crossings at the picture's edge, where a part of the way lies before an object's first result or after its last."""

import itertools
import math
import random
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

from tensord_daemon.cameras.scene.scene import Scene

SIZE = WIDTH, HEIGHT = (800, 450)
TENTHS = [tenth / 10 for tenth in range(1, 10)]
GRID = [
    *(((x, 0), (x, 1)) for x in TENTHS),
    *(((0, y), (1, y)) for y in TENTHS),
    *(((0.5, y), (x, 0.5)) for x in (0, 1) for y in (0, 1)),
]
RATES_AND_PHASES = [(10, 0), *((2, tenth / 10) for tenth in range(5))]


class Found(NamedTuple):
    index: int
    score: float
    box: tuple


def cut_off(x, y, width, height):
    return (
        max(x - width / 2, 0),
        max(y - height / 2, 0),
        min(x + width / 2, WIDTH),
        min(y + height / 2, HEIGHT),
    )


def crossings(boxes, rate, lines):
    """How often each line is crossed. There is a box or None for each result, between two empty stretches."""
    scene, counts = (
        Scene(itertools.count(1), {}, {str(nth): line for nth, line in enumerate(lines)}),
        Counter(),
    )
    for number, box in enumerate([None, *boxes, *[None] * (3 * rate)]):
        changes = scene.update([Found(0, 0.9, tuple(box))] if box else [], [], number / rate, SIZE)[1]
        counts.update(change.name for change in changes)
    return [counts[str(nth)] for nth in range(len(lines))]


class Walker:
    """It goes straight through the picture, and is found, a little amiss, while a quarter of it is in sight."""

    def __init__(self, seed):
        draw = self._draw = random.Random(seed)
        self._size = draw.choice([(60, 150), (150, 90), (110, 260)])
        self._via = np.multiply(SIZE, [draw.uniform(0.3, 0.7), draw.uniform(0.3, 0.7)])
        angle, speed = draw.uniform(0, math.tau), draw.uniform(0.8, 1.6) * math.sqrt(math.prod(self._size))
        self._velocity = np.array([math.cos(angle), math.sin(angle)]) * speed

    def boxes(self, rate, phase):
        errors = (np.array([self._draw.uniform(-0.02, 0.02) for _ in range(4)]) for _ in itertools.count())
        return [
            np.clip(box + next(errors) * (self._size * 2), 0, SIZE * 2).tolist()
            for box in self._true_boxes(rate, phase, least_share=0.25)
        ]

    def true_crossings(self, lines):
        """0 or 1 for each line, or None if the way begins or ends within a fifth of the object's size from it."""
        first, *_, last = (box.reshape(2, 2).mean(axis=0) for box in self._true_boxes(30, 0, least_share=0))
        counts = []
        for start, end in np.multiply(lines, SIZE) / self._size:
            normal = (end - start)[::-1] * (1, -1) / math.dist(start, end)
            before, after = ((centre / self._size - start) @ normal for centre in (first, last))
            counts.append(int(before * after < 0) if min(abs(before), abs(after)) > 0.2 else None)
        return counts

    def _true_boxes(self, rate, phase, least_share):
        for time in np.arange(phase - 10, 10, 1 / rate):
            x0, y0, x1, y1 = box = cut_off(*(self._via + time * self._velocity), *self._size)
            if max(x1 - x0, 0) * max(y1 - y0, 0) > least_share * math.prod(self._size):
                yield np.array(box)


@pytest.mark.parametrize("seed", range(12))
def test_one_who_goes_through_at_any_angle_crosses_the_same_lines_at_any_rate(seed):
    walker = Walker(seed)
    truth = {
        line: count
        for line, count in zip(GRID, walker.true_crossings(GRID), strict=True)
        if count is not None
    }
    assert len(truth) > len(GRID) / 2
    for rate, phase in RATES_AND_PHASES:
        assert crossings(walker.boxes(rate, phase), rate, truth) == list(truth.values())


@pytest.mark.parametrize("rate", [2, 10])
def test_one_who_leaves_just_past_a_slanting_line_has_crossed_it(rate):
    boxes = [cut_off(x, 210, 160, 380) for x in np.arange(400, 830, 200 / rate)]
    assert crossings(boxes, rate, [((0.5, 0), (1, 0.5)), ((0.5, 1), (1, 0.5))]) == [1, 0]


def test_a_foot_that_is_the_last_to_leave_does_not_take_its_owner_over_a_line():
    body = [cut_off(x, 210, 160, 380) for x in range(500, 820, 20)]
    leg = [(750, 200, 800, 400), (765, 300, 800, 400), (780, 350, 800, 400)]
    assert crossings([*body, *leg], 10, [((0, 0.6), (1, 0.6)), ((0.95, 0), (0.95, 1))]) == [0, 1]


@pytest.mark.parametrize(("rate", "phase"), RATES_AND_PHASES)
def test_one_who_comes_and_goes_behind_things_crosses_only_the_line_between_them(rate, phase):
    boxes = [cut_off(x, 400, 110, 260) for x in np.arange(230 + 250 * phase, 570, 250 / rate)]
    lines = [((x, 0), (x, 1)) for x in (0.1, 0.2, 0.5, 0.8, 0.9)]
    assert crossings(boxes, rate, [*lines, ((0, 0.9), (1, 0.9))]) == [0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("rate", [2, 10])
@pytest.mark.parametrize("place", [(400, 420), (20, 225), (780, 30)], ids=["bottom", "side", "corner"])
def test_one_who_stands_at_the_edge_and_is_found_now_and_then_crosses_nothing(rate, place):
    draw, box = random.Random(0), cut_off(*place, 110, 260)
    spells = [draw.random() < 0.5 for _ in range(20)]
    boxes = [
        np.clip([side + draw.uniform(-3, 3) for side in box], 0, SIZE * 2).tolist() if found else None
        for found in spells
        for _ in range(rate)
    ]
    assert not any(crossings(boxes, rate, GRID))
