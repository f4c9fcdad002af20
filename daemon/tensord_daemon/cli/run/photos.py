"""Photos as people have them, as upright 8-bit RGB."""

from __future__ import annotations

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tensord_shm.errors import InvalidArgumentError

# FFmpeg would open these, and decode only their first tile.
_TILED_SUFFIXES = (".heic", ".heif", ".avif")


def is_photo(path: Path) -> bool:
    """By its suffix, or without one by its content."""
    if path.suffix:
        format = Image.registered_extensions().get(path.suffix.lower())
        return format not in (None, "MPEG") or path.suffix.lower() in _TILED_SUFFIXES
    try:
        if not path.is_file():
            return False
        Image.open(path).close()
    except (OSError, Image.DecompressionBombError):
        return False
    return True


def read_photo(path: Path) -> Image.Image:
    """The photo as a viewer shows it: turned as its EXIF says, and on white where it is transparent."""
    try:
        with warnings.catch_warnings():
            # Phones pass the size that Pillow warns of. Its hard limit, 179 megapixels, still holds.
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path) as stored:
                stored.load()
                try:
                    upright = ImageOps.exif_transpose(stored)
                except SyntaxError:  # Damaged EXIF, which viewers pass over too.
                    upright = stored.copy()
        return _to_rgb(upright)
    except UnidentifiedImageError:
        raise InvalidArgumentError("it is no photo that Pillow can read; convert it to JPEG or PNG") from None
    # Pillow's decoders report damage as any of these.
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InvalidArgumentError(f"cannot read the photo: {error}") from None


def write_photo(path: Path, picture: Image.Image) -> None:
    try:
        picture.save(path, quality=92)
    except (ValueError, KeyError):
        raise InvalidArgumentError(
            f"cannot write a picture to {path}; use a suffix such as .jpg or .png"
        ) from None
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error.strerror or error}") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    # Pillow itself would clip such gray values to 255, not scale them.
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = (1 if values.max() <= 1 else 255) if image.mode == "F" else 65535
        image = Image.fromarray(np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
