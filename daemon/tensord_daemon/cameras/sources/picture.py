"""A decoded frame as a player would show it: turned, mirrored, stretched and coloured as it is tagged."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from tensord_daemon.cameras.luma import luma_view
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.protocol.frames import FrameLayout, planes

PYAV_RELEASE = int(av.__version__.partition(".")[0])

_FORMATS = {
    "yuv420p": "i420",
    "yuvj420p": "i420",
    "yuv422p": "i420",  # By leaving out every second row of chroma.
    "yuvj422p": "i420",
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
"""FFmpeg's names of the formats that need no conversion."""

# The numbers of matrices, transfer functions and primaries are those of ITU-T H.273.
_BT709 = 1
_MATRICES = {_BT709: "bt709", 0: "bt601", 2: "bt601", 5: "bt601", 6: "bt601"}
"""Those that the daemon converts. 0 is RGB, and 2 is untagged, which FFmpeg and OpenCV take for BT.601."""
_SWSCALE_BT601 = 5
_SWSCALE_MATRICES = {_BT709: 1, 4: 4, 7: 7, 9: 9, 10: 9}
_HDR_TRANSFERS = (16, 18)
_LIMITED_RANGE, _FULL_RANGE = 1, 2


class _Orientation(NamedTuple):
    """What to do to the stored picture, in this order."""

    transposed: bool = False
    mirrored: bool = False
    upside_down: bool = False


class DecodedPicture:
    """Nothing is converted or copied until it is asked for. Ask for one source's pictures from one thread."""

    def __init__(
        self,
        frame: av.VideoFrame,
        pixel_aspect: float,
        converter: VideoReformatter,
        *,
        number: int,
        time: float,
        captured: float,
    ) -> None:
        self.number = number
        """Its place among the source's pictures, from 0. Those that were dropped or damaged count too."""
        self.time = time
        """Seconds from the start of the clip, or from a camera's first picture. It only rises."""
        self.captured = captured
        """`time.time()` when it arrived."""
        self._frame = frame
        self._stretched_width = max(1, round(frame.width * pixel_aspect))
        self._converter = converter

    @functools.cached_property
    def layout(self) -> FrameLayout:
        """Of the frame that `copy_to` fills. It may differ from one picture to the next."""
        frame = self._frame
        if self._needs_conversion:
            width, height = self._stretched_width, frame.height
            return FrameLayout.create(
                *((height, width) if self._orientation.transposed else (width, height)), "rgb"
            )
        return FrameLayout.create(
            frame.width,
            frame.height,
            _FORMATS[frame.format.name],
            matrix=_MATRICES[frame.colorspace],
            full_range=_has_full_range(frame),
        )

    def copy_to(self, array: NDArray[Any]) -> None:
        """Fill the array of a frame that was allocated with `layout`."""
        layout, flat = self.layout, array.reshape(-1)
        if self._needs_conversion:
            flat[: layout.nbytes].reshape(self._rgb.shape)[...] = self._rgb
            return
        sizes = planes(layout.width, layout.height, layout.format)
        for plane, size, offset, stride in zip(
            self._frame.planes, sizes, layout.offsets, layout.strides, strict=True
        ):
            target = flat[offset : offset + size.rows * stride].reshape(size.rows, stride)
            target[:, : size.row_bytes] = _rows(plane)[
                :: 1 if plane.height == size.rows else 2, : size.row_bytes
            ]

    def luma(self) -> NDArray[np.uint8]:
        """As `luma_view` gives it."""
        if self._needs_conversion:
            return self._rgb
        return luma_view(_rows(self._frame.planes[0]), self.layout)

    def to_rgb(self) -> NDArray[np.uint8]:
        """A new array of (height, width, 3)."""
        return self._rgb.copy()

    @functools.cached_property
    def _needs_conversion(self) -> bool:
        frame = self._frame
        format = _FORMATS.get(frame.format.name)
        return (
            format is None
            or (format in ("yuyv", "uyvy") and frame.width % 2 == 1)
            or (format == "gray" and frame.color_range == _LIMITED_RANGE)
            or frame.colorspace not in _MATRICES
            or _is_hdr(frame)
            or any(self._orientation)
            or self._stretched_width != frame.width
            or any(plane.line_size < 0 for plane in frame.planes)
        )

    @functools.cached_property
    def _orientation(self) -> _Orientation:
        # frame.side_data would tie the frame into a cycle, and so keep its pixels until the collector runs.
        data = SideDataContainer(self._frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
        if data is None:
            return _Orientation()
        # A stored point (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d, *_ = np.frombuffer(data, np.int32).tolist()
        if abs(b) > abs(a):
            return _Orientation(transposed=True, mirrored=c < 0, upside_down=b < 0)
        return _Orientation(mirrored=a < 0, upside_down=d < 0)

    @functools.cached_property
    def _rgb(self) -> NDArray[np.uint8]:
        frame = self._frame
        colours: dict[str, Any] = {}
        if not (frame.format.is_rgb or frame.format.has_palette):
            # PyAV does not carry every tag over to the converter by itself.
            colours = {
                "src_colorspace": _SWSCALE_MATRICES.get(frame.colorspace, _SWSCALE_BT601),
                "dst_colorspace": _SWSCALE_BT601,
                "src_color_range": _FULL_RANGE if _has_full_range(frame) else _LIMITED_RANGE,
                "dst_color_range": _FULL_RANGE,
            }
        if _is_hdr(frame):
            if PYAV_RELEASE < 18:
                raise InvalidArgumentError(
                    "its HDR colours need PyAV 18 or later, and so Python 3.11 or later"
                )
            colours |= {"dst_color_trc": _BT709, "dst_color_primaries": _BT709}
        try:
            converted = self._converter.reformat(
                frame, self._stretched_width, frame.height, "rgb24", **colours
            )
        except av.FFmpegError as error:
            raise InvalidArgumentError(
                f"cannot convert its {frame.format.name} to RGB: {error.strerror}"
            ) from None
        rgb = np.asarray(converted.to_ndarray(), np.uint8)
        transposed, mirrored, upside_down = self._orientation
        if transposed:
            rgb = rgb.swapaxes(0, 1)
        return rgb[:: -1 if upside_down else 1, :: -1 if mirrored else 1]


def _is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in _HDR_TRANSFERS


def _rows(plane: VideoPlane) -> NDArray[np.uint8]:
    rows: NDArray[np.uint8] = np.frombuffer(plane, np.uint8)  # type: ignore[call-overload]
    return rows.reshape(plane.height, plane.line_size)


def _has_full_range(frame: av.VideoFrame) -> bool:
    if frame.format.name.startswith(("gray", "ya", "mono")):
        return frame.color_range != _LIMITED_RANGE
    return frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
