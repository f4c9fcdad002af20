"""Fonts for names in any script. Pillow's own has little more than ASCII, so the rest come from the system."""

from __future__ import annotations

import functools
import itertools
import subprocess
import warnings
from typing import NamedTuple

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


class _Face(NamedTuple):
    path: str
    number: int
    """Its place in a file of several."""
    ranges: tuple[range, ...]
    """The code points that it can draw."""

    def covers(self, text: str) -> bool:
        return all(any(code in each for each in self.ranges) for code in map(ord, text))


@functools.lru_cache(maxsize=4096)
def typeset(text: str, size: int) -> tuple[tuple[str, Font], ...]:
    """The text in pieces, each with a font that can draw it. A letter that no font has is spelled as an escape."""
    if text.isascii():
        return ((text, _load(None, 0, size)),)
    # One font for the whole keeps letters joined, and words from right to left in their order.
    whole = _face_for(text)
    pieces = []
    for face, letters in itertools.groupby(text, lambda letter: whole or _face_for(letter)):
        piece = "".join(letters)
        if face:
            pieces.append((piece, _load(face.path, face.number, size)))
            continue
        pieces.append((ascii(piece)[1:-1], _load(None, 0, size)))
        if not piece.isascii():
            warnings.warn(
                "no font here has all the letters of the classes' names, so some are drawn as escapes; "
                "install fontconfig and a font for their script, such as fonts-noto-core or fonts-noto-cjk",
                stacklevel=1,
            )
    return tuple(pieces)


def _face_for(text: str) -> _Face | None:
    return next((face for face in _system_faces() if face.covers(text)), None)


@functools.cache
def _system_faces() -> list[_Face]:
    """The scalable ones, in the order in which fontconfig prefers them."""
    command = [
        "fc-match",
        "--sort",
        "--format=%{outline}\t%{color}\t%{index}\t%{charset}\t%{file}\n",
        "sans-serif",
    ]
    try:
        listing = subprocess.run(command, capture_output=True, errors="surrogateescape", check=False).stdout
    except OSError:
        return []
    faces = []
    for line in listing.splitlines():
        outline, coloured, number, charset, path = line.split("\t", 4)
        if outline == "True" and coloured != "True":
            ends = (word.split("-") for word in charset.split())
            ranges = tuple(range(int(pair[0], 16), int(pair[-1], 16) + 1) for pair in ends)
            faces.append(_Face(path, int(number), ranges))
    return faces


@functools.cache
def _load(path: str | None, number: int, size: int) -> Font:
    return ImageFont.truetype(path, size, number) if path else ImageFont.load_default(size)
