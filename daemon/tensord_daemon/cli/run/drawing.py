"""Answers drawn on their picture."""

from __future__ import annotations

import colorsys
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from tensord import Detection
from tensord_daemon.cli.run.findings import Answer, Findings, Segment, name_of
from tensord_daemon.cli.run.fonts import typeset
from tensord_shm.text import printable

_Colour = tuple[int, int, int]

_GOLDEN_TURN = 0.381966
"""Steps of this much around the colour wheel keep neighbouring classes apart."""
_MASK_OPACITY = 110
_SEEN = 0.3
"""A keypoint with a lower score is out of sight, and its place is a guess."""
_SIDE = (
    ("nose", "{}eye"),
    ("{}eye", "{}ear"),
    ("{}shoulder", "{}elbow"),
    ("{}elbow", "{}wrist"),
    ("{}shoulder", "{}hip"),
    ("{}hip", "{}knee"),
    ("{}knee", "{}ankle"),
)
_LIMBS = (
    ("leftshoulder", "rightshoulder"),
    ("lefthip", "righthip"),
    *((start.format(side), end.format(side)) for side in ("left", "right") for start, end in _SIDE),
)


def draw_findings(picture: Image.Image, findings: Findings) -> None:
    """Masks, over them boxes and skeletons, and on top the captions, the best last.

    An answer without a box has its caption in the corner, below those of the better ones.
    """
    canvas = ImageDraw.Draw(picture)
    line_width = max(2, min(picture.size) // 200)
    worst_first = list(enumerate(findings.answers))[::-1]
    for _, answer in worst_first:
        if isinstance(answer, Detection) and answer.mask is not None:
            _tint(picture, answer.mask, answer.box[:2], _colour_of(answer))
        elif isinstance(answer, Segment) and answer.label.strip("_").lower() != "background":
            _tint(picture, answer.mask, (0, 0), _colour_of(answer))
    for _, answer in worst_first:
        if isinstance(answer, Detection):
            x0, y0, x1, y1 = answer.box
            canvas.rectangle((x0, y0, x1 - 1, y1 - 1), outline=_colour_of(answer), width=line_width)
            _draw_pose(canvas, answer, findings.keypoint_names, line_width)
    line_height = 9 * line_width
    for rank, answer in worst_first:
        corner = (0, rank * line_height)
        if isinstance(answer, Detection):
            corner = answer.box[0], max(0, answer.box[1] - line_height)
        _draw_caption(canvas, answer, corner, line_height, picture.width)


def _colour_of(answer: Answer) -> _Colour:
    red, green, blue = colorsys.hsv_to_rgb(answer.index * _GOLDEN_TURN % 1, 0.7, 255)
    return round(red), round(green), round(blue)


def _tint(picture: Image.Image, mask: NDArray[np.bool_], corner: tuple[int, int], colour: _Colour) -> None:
    picture.paste(colour, corner, Image.fromarray(mask * np.uint8(_MASK_OPACITY)))


def _draw_pose(canvas: ImageDraw.ImageDraw, found: Detection, names: Sequence[str], line_width: int) -> None:
    """Limbs join the points whose names are those of a person's joints."""
    seen = {index: (x, y) for index, (x, y, score) in enumerate(found.keypoints) if score >= _SEEN}
    joints = {
        re.sub("[^a-z]", "", name.lower()): seen[index] for index, name in enumerate(names) if index in seen
    }
    for start, end in _LIMBS:
        if start in joints and end in joints:
            canvas.line((joints[start], joints[end]), _colour_of(found), line_width)
    radius = 2 * line_width
    for x, y in seen.values():
        canvas.ellipse(
            (x - radius, y - radius, x + radius, y + radius), "white", _colour_of(found), line_width // 2
        )


def _draw_caption(
    canvas: ImageDraw.ImageDraw, answer: Answer, corner: tuple[int, int], height: int, picture_width: int
) -> None:
    size = height * 7 // 9
    score = " " if isinstance(answer, Segment) else f" {answer.score:.0%} "
    pieces = [*typeset(" ", size), *typeset(printable(name_of(answer)), size), *typeset(score, size)]
    widths = [canvas.textlength(text, font) for text, font in pieces]
    x, y = max(0, min(corner[0], picture_width - sum(widths))), corner[1]
    canvas.rectangle((x, y, x + sum(widths), y + height), fill=_colour_of(answer))
    for (text, font), width in zip(pieces, widths, strict=True):
        canvas.text((x, y + size), text, "black", font, anchor="ls")
        x += width
