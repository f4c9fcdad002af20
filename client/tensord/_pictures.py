"""A frame's pixels as an ordinary picture, through Pillow, which is imported once somebody asks."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tensord_shm.errors import InvalidArgumentError
from tensord_shm.protocol.frames import Box, FrameLayout, planes, whole_numbers

if TYPE_CHECKING:
    from PIL.Image import Image

_JPEG_QUALITY = 85
_RAW_MODES = {"rgb": "RGB", "bgr": "BGR", "rgba": "RGBX", "bgra": "BGRX"}
_LUMA_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
"""Of red and of blue."""

Plane = NDArray[np.uint8]


def to_image(layout: FrameLayout, memory: NDArray[np.uint8], box: Sequence[int] | None = None) -> Image:
    """An RGB copy of the frame, or of a box in it."""
    from PIL import Image

    x0, y0, x1, y1 = _within(layout, box)
    if raw_mode := _RAW_MODES.get(layout.format):
        pixels = _rows(layout, memory)[0][y0:y1, x0 * len(raw_mode) : x1 * len(raw_mode)]
        return Image.frombytes("RGB", (x1 - x0, y1 - y0), pixels.tobytes(), "raw", raw_mode)
    y, *chroma = _components(layout, memory)
    bands = [Image.fromarray(y[y0:y1, x0:x1])]
    if not chroma:
        return bands[0].convert("RGB")
    rows_per_sample = 1 if len(chroma[0]) == layout.height else 2
    part = x0 / 2, y0 / rows_per_sample, x1 / 2, y1 / rows_per_sample
    bands += [
        Image.fromarray(plane).resize(bands[0].size, Image.Resampling.NEAREST, part) for plane in chroma
    ]
    return Image.merge("RGB", bands).convert("RGB", _yuv_to_rgb(layout))


def to_jpeg(layout: FrameLayout, memory: NDArray[np.uint8], box: Sequence[int] | None = None) -> bytes:
    file = io.BytesIO()
    to_image(layout, memory, box).save(file, "JPEG", quality=_JPEG_QUALITY)
    return file.getvalue()


def _rows(layout: FrameLayout, memory: NDArray[np.uint8]) -> list[Plane]:
    """Each plane's bytes, without the padding."""
    sizes = planes(layout.width, layout.height, layout.format)
    return [
        memory[offset : offset + size.rows * stride].reshape(size.rows, stride)[:, : size.row_bytes]
        for size, offset, stride in zip(sizes, layout.offsets, layout.strides, strict=True)
    ]


def _components(layout: FrameLayout, memory: NDArray[np.uint8]) -> list[Plane]:
    """Views of Y, U and V, or of gray alone."""
    first, *others = rows = _rows(layout, memory)
    match layout.format:
        case "nv12":
            return [first, others[0][:, 0::2], others[0][:, 1::2]]
        case "nv21":
            return [first, others[0][:, 1::2], others[0][:, 0::2]]
        case "yuyv":
            return [first[:, 0::2], first[:, 1::4], first[:, 3::4]]
        case "uyvy":
            return [first[:, 1::2], first[:, 0::4], first[:, 2::4]]
    return rows


def _yuv_to_rgb(layout: FrameLayout) -> tuple[float, ...]:
    """For each of red, green and blue: the weights of Y, U and V, and a constant."""
    red, blue = _LUMA_WEIGHTS[layout.matrix]
    green, from_v, from_u = 1 - red - blue, 2 * (1 - red), 2 * (1 - blue)
    weights = np.array([[1, 0, from_v], [1, -from_u * blue / green, -from_v * red / green], [1, from_u, 0]])
    if not layout.full_range:
        weights *= (255 / 219, 255 / 224, 255 / 224)
    constants = -weights @ (0 if layout.full_range else 16, 128, 128)
    return tuple(np.column_stack([weights, constants]).ravel().tolist())


def _within(layout: FrameLayout, box: Sequence[int] | None) -> Box:
    if box is None:
        return 0, 0, layout.width, layout.height
    x0, y0, x1, y1 = whole_numbers("a box, (x0, y0, x1, y1),", box, 4)
    x0, y0, x1, y1 = max(x0, 0), max(y0, 0), min(x1, layout.width), min(y1, layout.height)
    if x0 >= x1 or y0 >= y1:
        raise InvalidArgumentError(
            f"the box {tuple(box)} holds no pixel of the {layout.width}x{layout.height} frame"
        )
    return x0, y0, x1, y1
