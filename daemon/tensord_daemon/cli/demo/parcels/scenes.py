"""What the cameras of the page's demo see from above: coloured parcels, each with a digit, on gray machines."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from PIL import Image, ImageDraw

from tensord_daemon.cli.demo.scene import STROKES

WIDTH, HEIGHT = 960, 540
PARCEL_SIDE = 120
COLOURS = ((150, 44, 50), (12, 100, 72), (44, 60, 148))
"""In each, one channel exceeds another by far, which is all that the detector looks for."""
_INK = 105
"""What a digit adds to every channel. That leaves their differences as they are."""
_FINE = 2
"""Shapes are drawn this much larger and then shrunk, which smooths their edges."""
_FLOOR, _JOINT, _SHADOW = (92, 98, 109), (84, 89, 100), (72, 77, 87)
_STEEL, _RUBBER, _RIB = (150, 156, 166), (34, 37, 43), (45, 49, 56)

Points = list[tuple[float, float]]


class ParcelScene(ABC):
    zones: ClassVar[dict[str, Points]]
    lines: ClassVar[dict[str, Points]]

    def __init__(self, seed: int) -> None:
        self._seed = seed
        floor = Image.new("RGB", (_FINE * WIDTH, _FINE * HEIGHT), _FLOOR)
        canvas = ImageDraw.Draw(floor)
        for at in range(_FINE * 30, floor.width, _FINE * 90):
            canvas.line((at, 0, at, floor.height), _JOINT, 3)
            canvas.line((0, at, floor.width, at), _JOINT, 3)
        self._draw_machine(canvas)
        self._background = floor.reduce(_FINE)

    def draw(self, seconds: float) -> Image.Image:
        picture = self._background.copy()
        self._draw_ribs(ImageDraw.Draw(picture), seconds)
        for digit, x, y in self.parcels(seconds):
            parcel = _parcel(digit)
            picture.paste(parcel, (round(x - PARCEL_SIDE / 2), round(y - PARCEL_SIDE / 2)), parcel)
        return picture

    @abstractmethod
    def parcels(self, seconds: float) -> Iterator[tuple[int, float, float]]:
        """The digit and the centre of each."""

    @abstractmethod
    def _draw_machine(self, canvas: ImageDraw.ImageDraw) -> None:
        """The parts that stand still, at _FINE times their size."""

    @abstractmethod
    def _draw_ribs(self, canvas: ImageDraw.ImageDraw, seconds: float) -> None: ...


class Belt(ParcelScene):
    zones: ClassVar = {"scanner": [(0.14, 0.24), (0.44, 0.24), (0.44, 0.76), (0.14, 0.76)]}
    lines: ClassVar = {"gate": [(0.7, 0.14), (0.7, 0.86)]}
    _SPEED, _SPACING, _TOP, _BOTTOM = 80, 330, 150, 390

    def parcels(self, seconds: float) -> Iterator[tuple[int, float, float]]:
        newest, travelled = divmod(seconds * self._SPEED, self._SPACING)
        for place in range(WIDTH // self._SPACING + 2):
            number = int(newest) - place + self._seed
            yield (
                7 * number % 10,
                travelled + place * self._SPACING - PARCEL_SIDE,
                HEIGHT / 2 + 30 * math.sin(2 * number),
            )

    def _draw_machine(self, canvas: ImageDraw.ImageDraw) -> None:
        for above, below, colour in ((22, 36, _SHADOW), (22, 22, _STEEL), (0, 0, _RUBBER)):
            canvas.rectangle(_fine(0, self._TOP - above, WIDTH, self._BOTTOM + below), colour)
        for x in range(30, WIDTH, 90):
            for y in (self._TOP - 11, self._BOTTOM + 11):
                canvas.ellipse(_fine(x - 4, y - 4, x + 4, y + 4), _FLOOR)

    def _draw_ribs(self, canvas: ImageDraw.ImageDraw, seconds: float) -> None:
        for x in range(round(seconds * self._SPEED) % 40, WIDTH, 40):
            canvas.line((x, self._TOP + 8, x, self._BOTTOM - 8), _RIB, 4)


class Turntable(ParcelScene):
    zones: ClassVar = {"pickup": [(0.57, 0.4), (0.78, 0.3), (0.78, 0.86), (0.57, 0.86)]}
    lines: ClassVar = {}
    _TURNS_A_SECOND, _RADIUS, _RIM = 1 / 16, 155, 246

    def parcels(self, seconds: float) -> Iterator[tuple[int, float, float]]:
        for place in range(3):
            yield (self._seed + 1 + 3 * place) % 10, *self._point(seconds, place / 3, self._RADIUS)

    def _draw_machine(self, canvas: ImageDraw.ImageDraw) -> None:
        rings = ((self._RIM + 14, 10, _SHADOW), (self._RIM + 14, 0, _STEEL), (self._RIM, 0, _RUBBER))
        for radius, drop, colour in (*rings, (52, 0, _STEEL), (14, 0, _FLOOR)):
            x, y = WIDTH / 2, HEIGHT / 2 + drop
            canvas.ellipse(_fine(x - radius, y - radius, x + radius, y + radius), colour)

    def _draw_ribs(self, canvas: ImageDraw.ImageDraw, seconds: float) -> None:
        for rib in range(24):
            canvas.line([self._point(seconds, rib / 24, radius) for radius in (62, self._RIM - 8)], _RIB, 4)

    def _point(self, seconds: float, turn: float, radius: float) -> tuple[float, float]:
        angle = math.tau * (seconds * self._TURNS_A_SECOND + turn)
        return WIDTH / 2 + radius * math.cos(angle), HEIGHT / 2 + radius * math.sin(angle)


def _fine(*coordinates: float) -> list[float]:
    return [_FINE * each for each in coordinates]


@functools.cache
def _parcel(digit: int) -> Image.Image:
    side, colour = _FINE * PARCEL_SIDE, COLOURS[digit // 3 % len(COLOURS)]
    parcel = Image.new("RGBA", (side, side))
    canvas = ImageDraw.Draw(parcel)
    canvas.rounded_rectangle((0, 0, side - 1, side - 1), side // 14, colour)
    stroke, pen = (np.array(STROKES[digit]) * 0.3 + 0.5) * side, side // 14
    ink = tuple(level + _INK for level in colour)
    canvas.line(stroke.ravel().tolist(), ink, pen, joint="curve")
    for x, y in stroke.tolist():
        canvas.ellipse((x - pen / 2, y - pen / 2, x + pen / 2, y + pen / 2), ink)
    return parcel.reduce(_FINE)
