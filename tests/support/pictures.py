"""Frames in every format, made from RGB pictures, and what OpenCV makes of them."""

import numpy as np
import pytest
from PIL import Image

from tensord_shm.protocol.frames import FrameLayout, planes
from tests.support.needs import corpus

LUMA_SHARES = {"bt601": (0.299, 0.587, 0.114), "bt709": (0.2126, 0.7152, 0.0722)}


def photo(name):
    """A corpus photo as RGB, cut to even sides, which OpenCV needs for YUV."""
    rgb = np.asarray(Image.open(corpus(f"images/{name}")).convert("RGB"))
    return rgb[: rgb.shape[0] // 2 * 2, : rgb.shape[1] // 2 * 2]


def overlap(a, b):
    """Intersection over union."""
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def to_yuv(rgb, matrix="bt601", full_range=False):
    """Y, U and V at full resolution, by the formulas of BT.601 and BT.709."""
    red, _, blue = shares = LUMA_SHARES[matrix]
    y = rgb @ np.array(shares)
    u, v = (rgb[..., 2] - y) / (2 * (1 - blue)), (rgb[..., 0] - y) / (2 * (1 - red))
    if not full_range:
        y, u, v = 16 + y * 219 / 255, u * 224 / 255, v * 224 / 255
    return [np.clip(np.rint(plane), 0, 255).astype(np.uint8) for plane in (y, u + 128, v + 128)]


def encode(rgb, format, matrix="bt601", full_range=False):
    """The frame's planes, each as rows of bytes without padding."""
    height = len(rgb)
    if format == "gray":
        return [to_yuv(rgb, full_range=True)[0]]
    if format.startswith(("rgb", "bgr")):
        alpha = np.arange(rgb.shape[1]).astype(np.uint8) + np.zeros((height, 1), np.uint8)
        channels = [alpha if letter == "a" else rgb[..., "rgb".index(letter)] for letter in format]
        return [np.dstack(channels).reshape(height, -1)]
    y, u, v = to_yuv(rgb, matrix, full_range)
    if format in ("yuyv", "uyvy"):
        first, second, u, v = y[:, ::2], y[:, 1::2], u[:, ::2], v[:, ::2]
        group = (first, u, second, v) if format == "yuyv" else (u, first, v, second)
        return [np.dstack(group).reshape(height, -1)]
    u, v = u[::2, ::2], v[::2, ::2]
    if format == "i420":
        return [y, u, v]
    return [y, np.dstack((u, v) if format == "nv12" else (v, u)).reshape(len(u), -1)]


def padded_layout(rgb, format, padding=38, **color):
    height, width = rgb.shape[:2]
    stride = planes(width, height, format)[0].row_bytes + padding
    return FrameLayout.create(width, height, format, stride=stride, **color)


def frame_bytes(rgb, layout):
    """The picture in this layout, with junk wherever no pixel lies."""
    buffer = np.frombuffer(np.random.default_rng(0).bytes(layout.nbytes), np.uint8).copy()
    encoded = encode(rgb, layout.format, layout.matrix, layout.full_range)
    for plane, offset, stride in zip(encoded, layout.offsets, layout.strides, strict=True):
        buffer[offset : offset + len(plane) * stride].reshape(-1, stride)[:, : plane.shape[1]] = plane
    return buffer


def opencv_rgb(rgb, format):
    """What cvtColor makes of the picture in this format."""
    cv2 = pytest.importorskip("cv2")
    height, width = rgb.shape[:2]
    data = np.concatenate([plane.ravel() for plane in encode(rgb, format)])
    if format in ("nv12", "nv21", "i420"):
        return cv2.cvtColor(data.reshape(-1, width), getattr(cv2, f"COLOR_YUV2RGB_{format.upper()}"))
    pixels = data.reshape(height, width, -1)
    if format in ("yuyv", "uyvy"):
        return cv2.cvtColor(pixels, getattr(cv2, f"COLOR_YUV2RGB_{format.upper()}"))
    return pixels if format == "rgb" else cv2.cvtColor(pixels, getattr(cv2, f"COLOR_{format.upper()}2RGB"))


def assert_two_dogs(found, size, least_overlap=0.9):
    """Labels and boxes against what the corpus SSD finds in pets.jpg, on LiteRT after a resize by Pillow."""
    dogs = np.array([(0.237, 0.114, 0.491, 0.678), (0.671, 0.379, 0.967, 0.853)]) * (*size, *size)
    assert [label for label, _ in found] == ["dog", "dog"]
    for (_, box), dog in zip(sorted(found), dogs, strict=True):
        assert overlap(box, dog) > least_overlap
