"""Answers drawn on their picture."""

from __future__ import annotations

import colorsys
import functools

from PIL import Image, ImageDraw, ImageFont

from tensord import Detection
from tensord_daemon.cli.run.findings import Findings
from tensord_shm.text import printable

_GOLDEN_TURN = 0.381966
"""Steps of this much around the colour wheel keep neighbouring classes apart."""


def draw_findings(picture: Image.Image, findings: Findings) -> None:
    """A captioned box for each detection, or the classes one below the other in the corner."""
    canvas = ImageDraw.Draw(picture)
    line_width = max(2, min(picture.size) // 200)
    font, line_height = _font(7 * line_width), 9 * line_width
    # The best comes last, and so lies on top.
    for rank, answer in reversed(list(enumerate(findings.answers))):
        red, green, blue = colorsys.hsv_to_rgb(answer.index * _GOLDEN_TURN % 1, 0.7, 255)
        color = round(red), round(green), round(blue)
        x, y = 0, rank * line_height
        if isinstance(answer, Detection):
            x0, y0, x1, y1 = answer.box
            canvas.rectangle((x0, y0, x1 - 1, y1 - 1), outline=color, width=line_width)
            x, y = x0, max(0, y0 - line_height)
        caption = f" {printable(answer.label)} {answer.score:.0%} "
        canvas.rectangle((x, y, x + canvas.textlength(caption, font), y + line_height), fill=color)
        canvas.text((x, y), caption, "black", font)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
