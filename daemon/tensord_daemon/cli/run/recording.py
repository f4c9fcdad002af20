"""Writes the video that --output asks for, through PyAV."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from tensord_shm.errors import InvalidArgumentError

_PICTURE_FORMATS = ("image2", "gif", "apng", "webp", "mjpeg")
"""What FFmpeg picks for the suffix of a picture."""
_VARIABLE_RATE_FORMATS = ("mp4", "mov", "matroska", "webm", "nut")
_QUICK_ENCODING = {"preset": "veryfast", "deadline": "realtime", "cpu-used": "8"}
"""For x264 and for VP9, whose defaults take several times as long as most models. Other codecs ignore them."""
_AVCOL_SPC_SMPTE170M = 6  # BT.601, which FFmpeg converts RGB by. Untagged, players guess BT.709 for HD.


class Recording:
    """The container follows from the suffix, and the codec from the container."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        self._path = path
        try:
            self._container = av.open(str(path.absolute()), "w")
            stream = self._container.add_stream(self._container.default_video_codec, rate, _QUICK_ENCODING)
        except (av.FFmpegError, ValueError):
            stream = None
        if not isinstance(stream, av.VideoStream) or self._container.format.name in _PICTURE_FORMATS:
            raise InvalidArgumentError(f"cannot write a video to {path}; use a suffix such as .mp4 or .mkv")
        self._stream = stream
        self._has_variable_rate = self._container.format.name in _VARIABLE_RATE_FORMATS
        self._tick = Fraction(1, 1000) if self._has_variable_rate else 1 / rate
        self._start: float | None = None
        self._last_pts = -1

    def write(self, picture: Image.Image, time: float) -> None:
        """Frames keep their times, so the video plays at its true speed however many are dropped."""
        if self._start is None:
            self._start = time
            encoder = self._stream.codec_context
            # 4:2:0, which every player shows, needs even sides.
            encoder.width, encoder.height = (side + side % 2 for side in picture.size)
            encoder.pix_fmt, encoder.colorspace = "yuv420p", _AVCOL_SPC_SMPTE170M
            encoder.time_base = self._tick
        pts = round((time - self._start) / self._tick)
        if pts <= self._last_pts and not self._has_variable_rate:
            return  # The container has no room for a frame between two others.
        self._last_pts = max(pts, self._last_pts + 1)
        frame = av.VideoFrame.from_ndarray(np.asarray(picture), format="rgb24")
        frame.pts, frame.time_base = self._last_pts, self._tick
        with self._naming_failures():
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._naming_failures(), self._container:
            if self._stream.codec_context.is_open:
                self._container.mux(self._stream.encode(None))

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise InvalidArgumentError(f"cannot write {self._path}: {error.strerror}") from None
