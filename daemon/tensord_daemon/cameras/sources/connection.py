"""One opening of a clip or a camera by FFmpeg. No error from here holds the address, which may hold a password."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.container import InputContainer
from av.stream import Disposition

from tensord_daemon.cameras.address import Medium, SourceAddress
from tensord_daemon.cameras.sources import v4l2
from tensord_daemon.cameras.sources.picture import PYAV_RELEASE
from tensord_shm.errors import (
    DeviceUnavailableError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
)

OPEN_TIMEOUT = 10.0
"""Seconds that a camera may take to answer."""
READ_TIMEOUT = 30.0
"""The longest that a camera or a server may ever be silent."""
MAX_PIXELS = 8192 * 8192

_DEVICE_POLL_INTERVAL = 0.005
_QUICK_START = {"analyzeduration": "500000", "fpsprobesize": "0"}
"""By default FFmpeg studies a stream for up to five seconds before it gives the first frame."""
_NOT_THE_VIDEO = Disposition.attached_pic | Disposition.timed_thumbnails
_AVFMT_NOTIMESTAMPS = 0x80
_SEGMENTED_FORMATS = ("hls", "dash")


class SourceConnection:
    """Raises DeviceUnavailableError if the source is away, and another error if it answers but will not do."""

    def __init__(self, address: SourceAddress, *, hardware_decoding: bool) -> None:
        self._medium = address.medium
        self.container = _open(address, _accelerator() if hardware_decoding else None)
        try:
            self.stream = _main_video(self.container)
        except Error:
            self.close()
            raise
        self.decoder = self.stream.codec_context
        self.decoder.options = {"max_pixels": str(MAX_PIXELS)}
        self._first_size = self.decoder.width, self.decoder.height
        format = self.container.format
        self.is_segmented = format.name in _SEGMENTED_FORMATS
        self.is_still = format.name == "image2" or format.name.endswith("_pipe")
        """Whether FFmpeg takes it for a picture, or for a series of pictures in no container."""
        self.has_clock = not (self.is_still or format.flags & _AVFMT_NOTIMESTAMPS)
        """Without one, FFmpeg makes up times for 25 frames a second."""
        self.live = self._medium is Medium.DEVICE or (self._medium is Medium.NETWORK and not self._has_end())
        self._frames_stand_alone = (
            self.decoder.codec.intra_only and len(self.container.streams) == 1 and not self.is_still
        )
        guess = self.stream.guessed_rate
        self.rate = Fraction(guess.numerator, guess.denominator) if guess else Fraction(25)

    def packets(
        self, stopped: threading.Event, is_wanted: Callable[[], bool] = lambda: True
    ) -> Iterator[av.Packet[Any]]:
        """Those of every stream, until the source ends. Raises FFmpeg's errors.

        A frame that is not wanted, and that no other depends on, comes as an empty packet.
        """
        while not stopped.is_set():
            try:
                with contextlib.closing(self.container.demux()) as demuxed:  # type: ignore[type-var]
                    for packet in map(functools.partial(self._take, is_wanted), demuxed):
                        if stopped.is_set():
                            break
                        if packet is not None:
                            yield packet
                return
            except BlockingIOError:
                stopped.wait(_DEVICE_POLL_INTERVAL)

    def stamp(self, frame: av.VideoFrame) -> float | None:
        """Seconds on the source's own clock."""
        # AVI stores only the order of decoding, from which FFmpeg guesses wrong times for H.264's B-frames.
        ticks = frame.dts if self.container.format.name == "avi" else frame.pts
        time_base = self.stream.time_base
        return float(ticks * time_base) if self.has_clock and ticks is not None and time_base else None

    def pixel_aspect(self, frame: av.VideoFrame) -> float:
        """A pixel's width over its height. The container's word holds only for the size that it began with."""
        unchanged = (frame.width, frame.height) == self._first_size
        aspect = float((self.stream if unchanged else self.decoder).sample_aspect_ratio or 1)
        return aspect if 1 / 4 <= aspect <= 4 and abs(aspect - 1) > 0.01 else 1

    def lack_of_hardware(self, frame: av.VideoFrame) -> str | None:
        """Why this frame was decoded in software, if it was."""
        if _accelerator() is None:
            return (
                f"no device was found for any of PyAV's kinds ({', '.join(hwdevices_available()) or 'none'})"
            )
        # A decoder at work on a device has that device's format, and its frames come back in another.
        if not self.decoder.is_hwaccel or self.decoder.pix_fmt == frame.format.name:
            return f"the device does not decode this {self.decoder.name} stream"
        return None

    def close(self) -> None:
        self.container.close()

    def _take(self, is_wanted: Callable[[], bool], packet: av.Packet[Any]) -> av.Packet[Any] | None:
        """FFmpeg's V4L2 packets point into the driver's buffers, and freeing one after `close` would crash.

        So none gets past this function, not even into a variable that a traceback could keep.
        """
        if not packet.size:  # V4L2 gives this for a bad or short frame. It would end the decoder.
            return None
        if self._frames_stand_alone and not is_wanted():
            return av.Packet()
        if self._medium is not Medium.DEVICE:
            return packet
        copy: av.Packet[Any] = av.Packet(packet.size)
        copy.update(packet)  # type: ignore[arg-type]
        copy.pts = packet.pts
        return copy

    def _has_end(self) -> bool:
        """A live stream may state a duration too, such as that of its first fragment, but no length."""
        if not self.has_clock or (self.container.duration or 0) <= 0:
            return False
        if self.is_segmented or self.container.format.name == "rtsp":
            return True
        return bool(self.stream.frames) or (self.container.size or 0) > 0


def reason(error: av.FFmpegError) -> str:
    return "it stopped answering" if isinstance(error, av.error.ExitError) else str(error.strerror)


def _open(address: SourceAddress, accelerator: HWAccel | None) -> InputContainer:
    location = address.location
    # These are for the frames that FFmpeg decodes while it opens. With any, PyAV 17 crashes on MPEG-TS.
    decoding = {"max_pixels": str(MAX_PIXELS)} if PYAV_RELEASE >= 18 else {}
    keywords: dict[str, Any] = {"timeout": (OPEN_TIMEOUT, READ_TIMEOUT)}
    if address.medium is Medium.FILE:
        # FFmpeg takes what comes before a colon for a protocol, but not in an absolute path.
        location, keywords = str(Path(location).absolute()), {}
    elif address.medium is Medium.DEVICE:
        keywords |= {"format": "v4l2", "container_options": _QUICK_START | v4l2.demuxer_options(location)}
        if keywords["container_options"].get("pixel_format") == "mjpeg":
            # Until it has a format, FFmpeg asks for a frame in a busy loop. Each JPEG then states its own.
            decoding["pixel_format"] = "yuvj422p"
    else:
        transport = {"rtsp_flags": "prefer_tcp"} if location.startswith("rtsp") else {}
        keywords["container_options"] = _QUICK_START | transport
        if location.startswith("http") and location.lower().endswith((".jpg", ".jpeg")):
            # By that suffix FFmpeg would pick a reader that needs the length, which many cameras do not send.
            location += "#"
    if PYAV_RELEASE < 19:
        keywords["metadata_errors"] = "replace"  # Or a title that is not UTF-8 keeps the clip from opening.
    started = time.monotonic()
    try:
        container: InputContainer = av.open(location, "r", options=decoding, hwaccel=accelerator, **keywords)
    except av.FFmpegError as error:
        raise _failure_to_open(address, error, time.monotonic() - started) from None
    return container


def _failure_to_open(address: SourceAddress, error: av.FFmpegError, seconds: float) -> Error:
    if address.medium is Medium.FILE:
        kind = {FileNotFoundError: NotFoundError, PermissionError: PermissionDeniedError}
        error_class = next(
            (ours for theirs, ours in kind.items() if isinstance(error, theirs)), InvalidArgumentError
        )
        return error_class(f"cannot open it as a photo or video: {error.strerror}")
    # FFmpeg's RTSP client reports a timeout as invalid data.
    if isinstance(error, av.error.ExitError) or seconds >= OPEN_TIMEOUT:
        return DeviceUnavailableError(f"no answer within {OPEN_TIMEOUT:g} s{address.advice}")
    what = "a V4L2 camera" if address.medium is Medium.DEVICE else "a stream"
    message = f"cannot open it as {what}: {error.strerror}"
    if isinstance(error, av.error.HTTPUnauthorizedError | av.error.HTTPForbiddenError):
        return PermissionDeniedError(f"{message}; check the user name and the password{address.advice}")
    if isinstance(error, OSError | EOFError | av.error.HTTPServerError):
        return DeviceUnavailableError(message + address.advice)
    return InvalidArgumentError(message + address.advice)


def _main_video(container: InputContainer) -> av.VideoStream:
    """As a player picks it: no cover picture, the one that is marked as the default, or else the largest."""
    videos = [stream for stream in container.streams.video if not stream.disposition & _NOT_THE_VIDEO]
    # FFmpeg would also play a text file, as a scrolling terminal.
    if not videos or container.format.name == "tty":
        raise InvalidArgumentError("it has no video stream")
    decodable = [stream for stream in videos if stream.codec_context]
    if not decodable:
        raise InvalidArgumentError("PyAV has no decoder for its video")

    def pixels(stream: av.VideoStream) -> int:
        return stream.codec_context.width * stream.codec_context.height

    best = max(decodable, key=lambda stream: (bool(stream.disposition & Disposition.default), pixels(stream)))
    if pixels(best) > MAX_PIXELS:
        size = f"{best.codec_context.width}x{best.codec_context.height}"
        raise InvalidArgumentError(f"its pictures of {size} are beyond the limit of {MAX_PIXELS:,} pixels")
    return best


@functools.cache
def _accelerator() -> HWAccel | None:
    """The first kind of decoding hardware that this machine has."""
    for kind in hwdevices_available():
        accelerator = HWAccel(kind, allow_software_fallback=True)
        for codec in ("h264", "hevc"):
            with contextlib.suppress(av.FFmpegError):
                if av.CodecContext.create(codec, "r", accelerator).is_hwaccel:
                    return accelerator
    return None
