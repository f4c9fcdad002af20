"""Clips, V4L2 cameras and network streams, read and written through PyAV."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from time import monotonic
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tensord_shm.errors import InvalidArgumentError
from tensord_shm.protocol.frames import FrameLayout, planes

TIMEOUT = 10.0
"""Seconds that a network camera may take to answer, and then to send each frame."""

_FORMATS = {
    "yuv420p": "i420",
    "yuvj420p": "i420",
    "nv12": "nv12",
    "nv21": "nv21",
    "yuyv422": "yuyv",
    "uyvy422": "uyvy",
    "rgb24": "rgb",
    "bgr24": "bgr",
    "rgba": "rgba",
    "bgra": "bgra",
    "gray": "gray",
}
"""FFmpeg's names of the formats that the daemon takes as they are."""
_PICTURE_FORMATS = ("image2", "gif", "apng", "webp", "mjpeg")
"""What FFmpeg picks for the suffix of a picture."""
_QUICK_ENCODING = {"preset": "veryfast", "deadline": "realtime", "cpu-used": "8"}
"""For x264 and for VP9, whose defaults take several times as long as most models. Other codecs ignore them."""
_AVCOL_SPC_BT709 = 1
_AVCOL_SPC_SMPTE170M = 6  # BT.601, which FFmpeg converts RGB by. Untagged, players guess BT.709 for HD.
_AVCOL_RANGE_JPEG = 2


class VideoFrame:
    """A decoded frame, upright and in a format that the daemon takes."""

    def __init__(self, frame: av.VideoFrame, number: int) -> None:
        self.number = number
        self.time: float | None = frame.time
        """Seconds, on the source's own clock."""
        quarter_turns = round(frame.rotation / 90) % 4
        bottom_up = any(plane.line_size < 0 for plane in frame.planes)
        if quarter_turns or bottom_up or frame.format.name not in _FORMATS:
            upright = np.ascontiguousarray(np.rot90(_to_rgb(frame), quarter_turns))
            frame = av.VideoFrame.from_ndarray(upright, format="rgb24")
        self._frame = frame
        self.layout = FrameLayout.create(
            frame.width,
            frame.height,
            _FORMATS[frame.format.name],
            matrix="bt709" if frame.colorspace == _AVCOL_SPC_BT709 else "bt601",
            full_range=_has_full_range(frame),
        )

    def copy_to(self, array: NDArray[Any]) -> None:
        """Fill the array of a frame that was allocated with `layout`."""
        layout, flat = self.layout, array.reshape(-1)
        sizes = planes(layout.width, layout.height, layout.format)
        for plane, size, offset, stride in zip(
            self._frame.planes, sizes, layout.offsets, layout.strides, strict=True
        ):
            source = np.frombuffer(plane, np.uint8).reshape(size.rows, plane.line_size)  # type: ignore[call-overload]
            target = flat[offset : offset + size.rows * stride].reshape(size.rows, stride)
            target[:, : size.row_bytes] = source[:, : size.row_bytes]

    def to_picture(self) -> Image.Image:
        return Image.fromarray(_to_rgb(self._frame))


def _has_full_range(frame: av.VideoFrame) -> bool:
    return frame.color_range == _AVCOL_RANGE_JPEG or frame.format.name.startswith("yuvj")


def _to_rgb(frame: av.VideoFrame) -> NDArray[Any]:
    if not frame.format.name.startswith(("yu", "uy", "nv", "p0")):
        return frame.to_ndarray(format="rgb24")
    # Unless told, some releases of PyAV ignore what a frame says of its colours.
    return frame.to_ndarray(
        format="rgb24",
        src_colorspace="ITU709" if frame.colorspace == _AVCOL_SPC_BT709 else "ITU601",
        dst_colorspace="ITU601",
        src_color_range="JPEG" if _has_full_range(frame) else "MPEG",
        dst_color_range="JPEG",
    )


class VideoReader:
    """`source` is a URL, or the path of a clip or of a V4L2 device."""

    def __init__(self, source: Path | str) -> None:
        device = isinstance(source, Path) and source.is_char_device()
        started = monotonic()
        try:
            self._container = av.open(
                # FFmpeg takes what comes before a colon for a protocol, but not in an absolute path.
                str(source.absolute() if isinstance(source, Path) else source),
                format="v4l2" if device else None,
                container_options={"rtsp_flags": "prefer_tcp"},
                timeout=TIMEOUT if isinstance(source, str) else None,
            )
        except av.FFmpegError as error:
            kind = (
                "a V4L2 camera" if device else "a stream" if isinstance(source, str) else "a photo or video"
            )
            raise InvalidArgumentError(f"cannot open it as {kind}: {_reason(error, started)}") from None
        # FFmpeg would also play a text file, as a scrolling terminal.
        if not self._container.streams.video or self._container.format.name == "tty":
            self.close()
            raise InvalidArgumentError("it has no video stream")
        self._stream = self._container.streams.video[0]
        self.live = device or (isinstance(source, str) and self._container.duration is None)
        """Whether frames come at their own pace, for ever."""
        self.frame_count = self._stream.frames or None
        self.rate = self._stream.guessed_rate or Fraction(25)

    def __iter__(self) -> Iterator[VideoFrame]:
        """Every frame. Raises if a clip is damaged or cut short, and if a live source ends."""
        number = packets = 0
        try:
            for packet in self._container.demux(self._stream):
                packets += packet.size > 0
                for frame in self._decode(packet):
                    if frame.is_corrupt and not self.live:
                        raise InvalidArgumentError(f"the clip is damaged at frame {number}")
                    yield VideoFrame(frame, number)
                    number += 1
        except av.FFmpegError as error:
            fault = f"the stream broke off after {number} frames"
            if not self.live:
                fault = f"the clip is damaged at frame {number}"
            raise InvalidArgumentError(f"{fault}: {_reason(error)}") from None
        if self.live:
            raise InvalidArgumentError(f"the stream ended after {number} frames; check the camera")
        if not number:
            raise InvalidArgumentError("the clip holds no frame that can be decoded")
        # Only MP4 and its kin count exactly. AVI, for one, also counts frames that were never recorded.
        if "mp4" in self._container.format.name and packets < self._stream.frames:
            raise InvalidArgumentError(
                f"the clip is cut short: it ends after {number} of {self.frame_count} frames"
            )

    def close(self) -> None:
        self._container.close()

    def _decode(self, packet: av.Packet[Any]) -> list[av.VideoFrame]:
        try:
            return self._stream.decode(packet)
        except av.InvalidDataError:
            # A live stream is joined between key frames, and loses packets. The next key frame mends it.
            if self.live:
                return []
            raise


def newest(frames: Iterable[VideoFrame]) -> Generator[VideoFrame, None, None]:
    """Drain a camera in a thread, and give the newest frame whenever one is asked for.

    Frames left in a camera's queue would make every answer older than the last. Close this before the reader.
    """
    waiting: deque[VideoFrame] = deque(maxlen=1)
    changed = threading.Condition()
    closing = threading.Event()

    def drain() -> None:
        for frame in frames:
            if closing.is_set():
                return
            with changed:
                waiting.append(frame)
                changed.notify()

    def wake(_: object) -> None:
        with changed:
            changed.notify()

    with ThreadPoolExecutor(1) as pool:
        draining = pool.submit(drain)
        draining.add_done_callback(wake)
        try:
            while True:
                with changed:
                    changed.wait_for(lambda: waiting or draining.done())
                    if not waiting:
                        break
                    frame = waiting.pop()
                yield frame
        finally:
            closing.set()
    draining.result()


class VideoWriter:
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
        self._stream, self._rate = stream, rate
        self._start: float | None = None
        self._last_pts = -1

    def write(self, picture: Image.Image, time: float | None) -> None:
        """Frames keep their times, so a video with dropped frames still plays at its true speed."""
        if self._start is None:
            self._start = time or 0
            # 4:2:0, which every player shows, needs even sides.
            self._stream.width, self._stream.height = (side + side % 2 for side in picture.size)
            self._stream.pix_fmt = "yuv420p"
            self._stream.codec_context.colorspace = _AVCOL_SPC_SMPTE170M
        frame = av.VideoFrame.from_ndarray(np.asarray(picture), format="rgb24")
        self._last_pts = max(self._last_pts + 1, round(((time or 0) - self._start) * self._rate))
        frame.pts, frame.time_base = self._last_pts, 1 / self._rate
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
            raise InvalidArgumentError(f"cannot write {self._path}: {_reason(error)}") from None


def _reason(error: av.FFmpegError, since: float = math.inf) -> str:
    """Without the source's name, which may hold a password. `since` is when the call that failed began."""
    # FFmpeg's RTSP client reports a timeout as invalid data.
    if isinstance(error, av.error.ExitError) or monotonic() - since >= TIMEOUT:
        return f"no answer within {TIMEOUT:g} s"
    return str(error.strerror)
