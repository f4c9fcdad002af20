"""Where a camera frame's pixels lie in memory, and the record that turns them into a model's input."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from tensord_shm.errors import InvalidArgumentError

Box = tuple[int, int, int, int]
"""(x0, y0, x1, y1), end-exclusive."""

MAX_SIDE = 32768
"""Pixels along one side of a frame or of an image input."""
MAX_FRAME_BYTES = 2**32 - 1

# A name's position is its number in the record. native/frames/record.h has the same lists.
FORMATS = ("nv12", "nv21", "i420", "yuyv", "uyvy", "rgb", "bgr", "rgba", "bgra", "gray")
MATRICES = ("bt601", "bt709")
FILTERS = ("bilinear", "area")
CHANNEL_ORDERS = ("rgb", "bgr", "gray")
TENSOR_LAYOUTS = ("nhwc", "nchw")
TENSOR_DTYPES = ("uint8", "int8", "float16", "float32")

PACKED_CHANNELS = {"yuyv": 2, "uyvy": 2, "rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "gray": 1}
"""Bytes per pixel of the formats that have one plane."""

_RECORD = struct.Struct("<8B 2I 3I 3I 4I 2I 4I 3f 3f")
RECORD_SIZE = _RECORD.size


class Plane(NamedTuple):
    rows: int
    row_bytes: int
    """Without the padding."""


def planes(width: int, height: int, format: str) -> tuple[Plane, ...]:
    """The planes of a frame. An odd last row or column has chroma samples of its own."""
    if format in PACKED_CHANNELS:
        return (Plane(height, width * PACKED_CHANNELS[format]),)
    chroma_width, chroma_height = (width + 1) // 2, (height + 1) // 2
    if format == "i420":
        return Plane(height, width), Plane(chroma_height, chroma_width), Plane(chroma_height, chroma_width)
    return Plane(height, width), Plane(chroma_height, 2 * chroma_width)


class FrameLayout(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """The geometry and colour encoding of a frame. Build it with `create`, which checks it."""

    format: str
    width: int
    height: int
    strides: tuple[int, ...]
    """Bytes from one row to the next, for each plane."""
    offsets: tuple[int, ...]
    """Bytes from the start of the memory to each plane."""
    matrix: str
    full_range: bool

    @classmethod
    def create(
        cls,
        width: int,
        height: int,
        format: str,
        *,
        stride: int | None = None,
        strides: Sequence[int] | None = None,
        offsets: Sequence[int] | None = None,
        matrix: str = "bt601",
        full_range: bool = False,
    ) -> FrameLayout:
        """By default the planes follow each other, and chroma strides follow from `stride` as in V4L2."""
        check_choice("a frame's format", format, FORMATS)
        check_choice("a frame's matrix", matrix, MATRICES)
        width, height = whole_numbers("a frame's width and height", (width, height), 2)
        frame = f"a {width}x{height} {format} frame"
        if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
            raise InvalidArgumentError(f"cannot have {frame}: each side must be from 1 to {MAX_SIDE} pixels")
        if format in ("yuyv", "uyvy") and width % 2:
            raise InvalidArgumentError(f"cannot have {frame}: pixels come in pairs, so use an even width")
        sizes = planes(width, height, format)

        if strides is None:
            strides = _strides_from_first(stride, sizes, format)
        elif stride is not None:
            raise InvalidArgumentError("give a frame either stride or strides, not both")
        strides = whole_numbers(f"the strides of {frame}, one per plane,", strides, len(sizes))
        for index, (step, plane) in enumerate(zip(strides, sizes, strict=True)):
            if step < plane.row_bytes:
                raise InvalidArgumentError(
                    f"a row in plane {index} of {frame} takes {plane.row_bytes} bytes, "
                    f"but the stride is {step}; a stride counts bytes, not pixels"
                )

        if offsets is None:
            lengths = [step * plane.rows for step, plane in zip(strides, sizes, strict=True)]
            offsets = [sum(lengths[:index]) for index in range(len(sizes))]
        offsets = whole_numbers(f"the offsets of {frame}, one per plane,", offsets, len(sizes))
        if min(offsets) < 0:
            raise InvalidArgumentError(f"the offsets of {frame} cannot be negative: {offsets}")

        layout = cls(
            format=format,
            width=width,
            height=height,
            strides=strides,
            offsets=offsets,
            matrix=matrix,
            full_range=bool(full_range),
        )
        if layout.nbytes > MAX_FRAME_BYTES:
            raise InvalidArgumentError(f"{frame} would span {layout.nbytes} bytes; it must stay below 4 GiB")
        return layout

    def checked(self) -> FrameLayout:
        """For one that came over a socket."""
        return self.create(**msgspec.structs.asdict(self))

    @functools.cached_property
    def nbytes(self) -> int:
        """Bytes from the start of the memory to the end of the last plane."""
        sizes = planes(self.width, self.height, self.format)
        return max(
            offset + stride * plane.rows
            for offset, stride, plane in zip(self.offsets, self.strides, sizes, strict=True)
        )


class TensorFormat(msgspec.Struct, frozen=True, kw_only=True):
    """How an image input holds pixels: an element is `level * gain + bias`, for levels from 0 to 255."""

    width: int
    height: int
    channel_order: str
    layout: str
    dtype: str
    gain: tuple[float, float, float]
    """In the tensor's channel order. Gray uses the first."""
    bias: tuple[float, float, float]


def pack_record(
    frame: FrameLayout, crop: Box, tensor: TensorFormat, box: Box, *, filter: str, pad: int
) -> bytes:
    """The record that resizes `crop` of the frame into `box` of the tensor, and sets the rest to `pad`."""
    absent_planes = (0,) * (3 - len(frame.strides))
    return _RECORD.pack(
        FORMATS.index(frame.format),
        MATRICES.index(frame.matrix),
        frame.full_range,
        FILTERS.index(filter),
        CHANNEL_ORDERS.index(tensor.channel_order),
        TENSOR_LAYOUTS.index(tensor.layout),
        TENSOR_DTYPES.index(tensor.dtype),
        pad,
        frame.width,
        frame.height,
        *frame.strides,
        *absent_planes,
        *frame.offsets,
        *absent_planes,
        *crop,
        tensor.width,
        tensor.height,
        *box,
        *tensor.gain,
        *tensor.bias,
    )


def check_choice(what: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InvalidArgumentError(f"{what} must be one of {', '.join(choices)}; not {value!r}")


def whole_numbers(what: str, values: Iterable[int], count: int) -> tuple[int, ...]:
    """Exactly `count` Python integers, from integers of any kind."""
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        numbers = ()
    if len(numbers) != count:
        wanted = "1 whole number" if count == 1 else f"{count} whole numbers"
        raise InvalidArgumentError(f"{what} must be {wanted}, not {values!r}")
    return numbers


def _strides_from_first(stride: int | None, sizes: tuple[Plane, ...], format: str) -> tuple[int, ...]:
    if stride is None:
        # An even stride holds a row of chroma too, which keeps the planes one rectangle of bytes.
        stride = sizes[0].row_bytes + (sizes[0].row_bytes % 2 if len(sizes) > 1 else 0)
    (stride,) = whole_numbers("a frame's stride", (stride,), 1)
    if format == "i420":
        return stride, (stride + 1) // 2, (stride + 1) // 2
    return (stride,) * len(sizes)
