"""Turns results into messages for the page. These functions take milliseconds, so they run in threads."""

import contextlib
import io
import math

from PIL import Image

import tensord
from tensord_daemon.bridges.web.messages import Box, Found, PagePicture

LONGEST_SIDE = 2048
"""A larger picture is shrunk."""
TOP_CLASSES = 5
_QUALITY = 85
_THUMBNAIL_SIDE = 128
_THUMBNAIL_MARGIN = 1.3


def encode_result(result: tensord.Result) -> bytes:
    frame = result.frame
    picture = PagePicture(camera=result.camera, width=frame.width, height=frame.height)
    try:
        picture.objects = list(map(Found.of, result.detections()))
    except tensord.UnsupportedModelError:
        picture.classes = result.top_k(TOP_CLASSES)
        with contextlib.suppress(tensord.UnsupportedModelError):  # It is a classifier, and no segmenter.
            class_map = result.class_map()
            picture.segments = [Found.of_segment(part, class_map) for part in picture.classes]
    if max(frame.width, frame.height) <= LONGEST_SIDE:
        return picture.with_jpeg(frame.to_jpeg())
    return picture.with_jpeg(to_jpeg(shrunk(Image.fromarray(frame.to_rgb()))))


def shrunk(image: Image.Image) -> Image.Image:
    return image.reduce(math.ceil(max(image.size) / LONGEST_SIDE))


def to_jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=_QUALITY)
    return file.getvalue()


def thumbnail(snapshot: bytes, box: Box) -> bytes:
    """A small square around the object."""
    with Image.open(io.BytesIO(snapshot)) as image:
        x0, y0, x1, y1 = box
        side = min(_THUMBNAIL_MARGIN * max(x1 - x0, y1 - y0), *image.size)
        left = min(max(0, (x0 + x1 - side) / 2), image.width - side)
        top = min(max(0, (y0 + y1 - side) / 2), image.height - side)
        square = image.crop((int(left), int(top), int(left + side), int(top + side)))
    return to_jpeg(square.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), reducing_gap=2))
