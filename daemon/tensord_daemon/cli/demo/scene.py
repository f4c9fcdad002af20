"""What the demo's cameras see: a digit in a shaky hand, on a tinted, noisy background."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 640, 480

Stroke = list[tuple[float, float]]


def _arc(x: float, y: float, radius_x: float, radius_y: float, start: float, end: float) -> Stroke:
    """Angles are in degrees, clockwise from three o'clock."""
    angles = np.radians(np.linspace(start, end, 12))
    return [(x + radius_x * math.cos(angle), y + radius_y * math.sin(angle)) for angle in angles]


# One stroke of the pen for each digit, from -1 at its top to 1 at its foot.
STROKES: tuple[Stroke, ...] = (
    _arc(0, 0, 0.6, 1, 0, 360),
    [(-0.35, -0.6), (0.1, -1), (0.1, 1)],
    [*_arc(0, -0.5, 0.55, 0.5, 180, 400), (-0.6, 1), (0.6, 1)],
    [*_arc(0, -0.52, 0.5, 0.48, 200, 450), *_arc(0, 0.48, 0.58, 0.52, 270, 520)],
    [(0.3, 1), (0.3, -1), (-0.65, 0.4), (0.65, 0.4)],
    [(0.5, -1), (-0.4, -1), *_arc(0, 0.38, 0.6, 0.62, 225, 510)],
    [*_arc(0.3, 0.3, 0.85, 1.3, 275, 180), *_arc(0, 0.42, 0.55, 0.58, 180, -180)],
    [(-0.6, -1), (0.6, -1), (-0.2, 1)],
    [*_arc(0, -0.55, 0.45, 0.45, 90, 450), *_arc(0, 0.45, 0.58, 0.55, 270, 630)],
    [*_arc(-0.3, -0.3, 0.85, 1.3, 95, 0), *_arc(0, -0.42, 0.55, 0.58, 0, -360)],
)


class DigitScene:
    """Draws frames of WIDTH x HEIGHT in NV12, each with another digit."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        # Fresh noise for each frame would cost more than the inference. Each takes a window of this instead.
        self._noise = self._random.integers(0, 24, (2 * HEIGHT, WIDTH), np.uint8)

    def draw(self, frame: NDArray[Any]) -> int:
        """Fill `frame`, of shape (HEIGHT * 3/2, WIDTH), and return the digit in it."""
        random = self._random
        digit, paper, ink, pen, top = random.integers((0, 16, 140, 18, 0), (10, 90, 212, 44, HEIGHT)).tolist()
        luma = Image.new("L", (WIDTH, HEIGHT), paper)
        ImageDraw.Draw(luma).line(self._handwrite(digit).ravel().tolist(), ink, pen, joint="curve")
        np.add(np.asarray(luma), self._noise[top : top + HEIGHT], out=frame[:HEIGHT])
        frame[HEIGHT:] = np.tile(random.integers(100, 156, 2, np.uint8), WIDTH // 2)
        return int(digit)

    def _handwrite(self, digit: int) -> NDArray[Any]:
        random = self._random
        points = np.array(STROKES[digit])
        points += random.normal(0, 0.035, points.shape)
        distortion = np.eye(2) + random.uniform(-1, 1, (2, 2)) * [[0.2, 0.2], [0.3, 0.1]]
        size, shift = random.uniform(0.24, 0.36) * HEIGHT, random.uniform(-0.09, 0.09, 2) * HEIGHT
        return np.asarray(points @ distortion * size + shift + (WIDTH / 2, HEIGHT / 2))
