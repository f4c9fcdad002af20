"""What FFmpeg must be told to read a V4L2 camera as it is set up, and without blocking."""

import fcntl
import os
import struct

from tensord_shm.errors import DeviceUnavailableError, InvalidArgumentError, PermissionDeniedError

_VIDIOC_G_FMT = 0xC0D05604
_FORMAT = struct.Struct("I4x II4s 188x")
"""struct v4l2_format on a 64-bit machine: the buffer type, then width, height and pixel format."""
_CAPTURE_TYPES = (1, 9)
"""With one plane, and with several."""
_AVFMT_FLAG_NONBLOCK = 4

_FFMPEG_NAMES = {
    b"MJPG": "mjpeg",
    b"JPEG": "mjpeg",
    b"H264": "h264",
    b"HEVC": "hevc",
    b"YUYV": "yuyv422",
    b"UYVY": "uyvy422",
    b"NV12": "nv12",
    b"YU12": "yuv420p",
    b"RGB3": "rgb24",
    b"BGR3": "bgr24",
    b"GREY": "gray",
    b"Y16 ": "gray16le",
}


def demuxer_options(path: str) -> dict[str, str]:
    """A blocking read of a camera that has stopped never returns, whatever FFmpeg's timeout."""
    options = {"fflags": str(_AVFMT_FLAG_NONBLOCK), "max_ts_probe": "0"}
    # Left to itself, FFmpeg switches an MJPG camera to YUYV, which USB carries at a few frames a second.
    if name := _FFMPEG_NAMES.get(_pixel_format(path)):
        options["pixel_format"] = name
    return options


def _pixel_format(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
    except PermissionError:
        raise PermissionDeniedError(
            "no permission to read it; join the group that owns it, usually video"
        ) from None
    except OSError as error:
        raise DeviceUnavailableError(f"cannot open it: {error.strerror}") from None
    try:
        for buffer_type in _CAPTURE_TYPES:
            try:
                reply = fcntl.ioctl(descriptor, _VIDIOC_G_FMT, _FORMAT.pack(buffer_type, 0, 0, b""))
            except OSError as error:
                reason = error.strerror
            else:
                return bytes(_FORMAT.unpack(reply)[3])
    finally:
        os.close(descriptor)
    raise InvalidArgumentError(
        f"cannot open it as a V4L2 camera: {reason}; `v4l2-ctl --list-devices` shows each camera's nodes, "
        "of which usually only the first gives pictures"
    )
