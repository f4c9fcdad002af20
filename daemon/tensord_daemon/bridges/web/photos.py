"""Runs a served model on a photo that was dropped on the page. It blocks, so it runs in a thread."""

import contextlib
import io
import math
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import tensord
from tensord._answers.heads import check_frame_is_enough
from tensord._model import meaning_of
from tensord_daemon.bridges.web import pictures
from tensord_daemon.bridges.web.messages import Found, PagePicture
from tensord_daemon.media.photos import read_photo, usual_filter
from tensord_shm.specs import DYNAMIC, image_sides

MAX_PHOTO_BYTES = 32 << 20
MAX_PHOTO_PIXELS = 32_000_000
"""As decoded. A larger baseline JPEG passes, since it is decoded at a fraction of its size."""
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
"""Pillow knows more, but for some of those it starts another program."""


def answer(runtime: tensord.Runtime, name: str, file: bytes) -> bytes:
    """The photo as the model got it, upright and perhaps shrunk, with what the model found."""
    with runtime.open(name) as model, model.create_executor() as executor:
        metadata = model.metadata
        if not metadata.input_shape:
            raise tensord.UnsupportedModelError(f"the model {name} takes no picture")
        check_frame_is_enough(meaning_of(model).head, executor.inputs)
        if DYNAMIC in image_sides(metadata.input_shape):
            raise tensord.UnsupportedModelError(
                f"the model {name} takes pictures of any size; choose one with shapes in its configuration"
            )
        photo = pictures.shrunk(read_photo(io.BytesIO(file), formats=_FORMATS, prepare=_limit_size))
        with runtime.allocate_frame(*photo.size, "rgb") as frame:
            frame.array[...] = np.asarray(photo)
            executor.set_input_frame(frame, filter=usual_filter(metadata.task))
            started = time.perf_counter()
            executor.run()
            milliseconds = (time.perf_counter() - started) * 1e3
        picture = PagePicture(
            width=photo.width,
            height=photo.height,
            keypoint_names=metadata.keypoint_names,
            milliseconds=milliseconds,
        )
        _fill_in(picture, executor, metadata)
    return picture.with_jpeg(pictures.to_jpeg(photo))


def _limit_size(photo: Image.Image) -> None:
    """A small file can stand for gigabytes of pixels."""
    width, height = photo.size
    if not photo.info.get("progressive"):  # Such a JPEG is held whole while it is decoded.
        scale = pictures.LONGEST_SIDE / max(width, height)
        photo.draft(None, (math.ceil(width * scale), math.ceil(height * scale)))
    if photo.width * photo.height > MAX_PHOTO_PIXELS:
        raise tensord.InvalidArgumentError(
            f"the photo has {width}x{height} pixels, and the limit is {MAX_PHOTO_PIXELS // 10**6} million; "
            "shrink it"
        )


def _fill_in(picture: PagePicture, executor: tensord.Executor, metadata: tensord.Metadata) -> None:
    if metadata.decoder == "class_map":
        picture.segments = _segments(executor.class_map(), metadata.labels)
        return
    if metadata.task in ("classify", None) and not metadata.decoder:
        with contextlib.suppress(tensord.UnsupportedModelError):  # It is no classifier.
            picture.classes = executor.top_k(pictures.TOP_CLASSES)
            return
    picture.objects = list(map(Found.of, executor.detections()))


def _segments(classes: NDArray[np.int32], labels: Sequence[str]) -> list[Found]:
    """The largest first."""
    shares = np.bincount(classes[classes >= 0]) / classes.size
    names = dict(enumerate(labels))
    return [
        Found.of_segment(
            tensord.Classification(index, names.get(index) or str(index), float(shares[index])), classes
        )
        for index in sorted(np.flatnonzero(shares).tolist(), key=lambda index: -shares[index])
    ]
