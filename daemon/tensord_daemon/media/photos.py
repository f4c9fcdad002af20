"""Photos as people have them, as upright 8-bit RGB."""

from __future__ import annotations

import io
import math
import struct
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from tensord_shm.errors import InvalidArgumentError
from tensord_shm.protocol.frames import MAX_SIDE
from tensord_shm.specs import Task

_MAX_PHOTO_PIXELS = 16_000_000
"""A larger photo is shrunk first, so that it fits a small board's budget of shared memory."""
# FFmpeg would open these, and decode only their first tile.
_TILED_SUFFIXES = (".heic", ".heif", ".avif")
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP")
_UNREADABLE = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    IndexError,
    RuntimeError,
    struct.error,
    Image.DecompressionBombError,
)
"""Pillow's decoders report damage as any of these."""
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What makes a photo upright, by its EXIF orientation."""


def is_photo(path: Path) -> bool:
    """By its suffix, or without one by its content. An animation is a clip."""
    suffix = path.suffix.lower()
    format = Image.registered_extensions().get(suffix)
    if suffix and format not in _ANIMATED_FORMATS:
        return format not in (None, "MPEG") or suffix in _TILED_SUFFIXES
    try:
        if not path.is_file():
            return bool(suffix)
        with Image.open(path) as image:
            return not (image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False))
    except _UNREADABLE:
        return bool(suffix)


def read_photo(
    file: Path | BinaryIO,
    *,
    formats: Iterable[str] | None = None,
    prepare: Callable[[Image.Image], None] = lambda _: None,
) -> Image.Image:
    """The photo as a viewer shows it: turned and coloured as it is tagged, and on white where it is transparent.

    `formats` are those of Pillow's that it may have. `prepare` gets the photo before any pixel is decoded.
    """
    known = None if formats is None else list(set(formats) & set(Image.registered_extensions().values()))
    try:
        with warnings.catch_warnings():
            # Phones pass the size that Pillow warns of. Its hard limit, 179 megapixels, still holds.
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            photo: Image.Image
            with Image.open(file, formats=known) as photo:
                prepare(photo)
                photo.load()
                turn = _turn_of(photo)
        # Each step lets go of the picture before it, which may take over a hundred megabytes.
        photo = _in_srgb(photo)
        photo = _to_rgb(photo)
        photo.info.clear()  # The tags describe the file, and are not true of this picture.
        return photo if turn is None else photo.transpose(turn)
    except UnidentifiedImageError:
        raise InvalidArgumentError("it is no photo that Pillow can read; convert it to JPEG or PNG") from None
    except _UNREADABLE as error:
        raise InvalidArgumentError(f"cannot read the photo: {error}") from None


def shrink_factor(picture: Image.Image) -> int:
    """By how much to reduce a photo before it becomes a frame. For all but the largest it is 1."""
    return math.ceil(
        max(math.sqrt(math.prod(picture.size) / _MAX_PHOTO_PIXELS), max(picture.size) / MAX_SIDE)
    )


def usual_filter(task: Task | None) -> Literal["bilinear", "area"]:
    """Detectors are published with the bilinear filter, and their boxes and keypoints move with any other."""
    return "bilinear" if task in ("detect", "pose", "segment") else "area"


def write_photo(path: Path, picture: Image.Image) -> None:
    try:
        picture.save(path, quality=92)
    except (ValueError, KeyError):
        raise InvalidArgumentError(
            f"cannot write a picture to {path}; use a suffix such as .jpg or .png"
        ) from None
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error.strerror or error}") from None


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` writes all tags anew, and so fails on any that a camera has given an odd type."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _UNREADABLE:  # Viewers pass over damaged EXIF too.
        return None


def _in_srgb(image: Image.Image) -> Image.Image:
    """Phones save Display P3, and printers' files are CMYK. A profile that is damaged is passed over."""
    profile = image.info.get("icc_profile")
    if not profile or image.mode not in ("RGB", "RGBA", "CMYK"):
        return image
    try:
        stated = ImageCms.getOpenProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(stated).startswith("sRGB IEC"):
            return image  # Converting would only add errors of rounding.
        mode = "RGBA" if image.mode == "RGBA" else "RGB"
        return (
            ImageCms.profileToProfile(image, stated, ImageCms.createProfile("sRGB"), outputMode=mode) or image
        )
    except ImageCms.PyCMSError:
        return image


def _to_rgb(image: Image.Image) -> Image.Image:
    # Pillow itself would clip such gray values to 255, not scale them.
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.array(image, np.float32), copy=False)
        white = (1 if values.max() <= 1 else 255) if image.mode == "F" else 65535
        values *= 255 / white
        image = Image.fromarray(np.rint(values, out=values).clip(0, 255, out=values).astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        see_through = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(see_through, mask=see_through)
    return image if image.mode == "RGB" else image.convert("RGB")
