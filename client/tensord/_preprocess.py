"""Decides how a frame becomes a model's input. The pixels themselves are converted in the worker."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensord_shm.errors import BufferTooSmallError, InvalidArgumentError
from tensord_shm.protocol.frames import (
    FILTERS,
    MAX_SIDE,
    PACKED_CHANNELS,
    TENSOR_DTYPES,
    Box,
    FrameLayout,
    TensorFormat,
    check_choice,
    pack_record,
    whole_numbers,
)
from tensord_shm.specs import Metadata, PortSpec, Shape

Fit = Literal["stretch", "letterbox", "center_crop"]
Filter = Literal["bilinear", "area"]
ChannelOrder = Literal["rgb", "bgr"]
PerChannel = float | Sequence[float]

FITS = ("stretch", "letterbox", "center_crop")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Placement(NamedTuple):
    """Which part of the frame went where in the model's input."""

    source: Box
    """In the frame's pixels."""
    target: Box
    """In the input's pixels."""

    def to_frame(self, boxes: NDArray[Any]) -> NDArray[Any]:
        """Move rows of (x0, y0, x1, y1) from the input to the frame, and clip them to what the model saw."""
        source, target = np.reshape(self.source, (2, 2)), np.reshape(self.target, (2, 2))
        zoom = (source[1] - source[0]) / (target[1] - target[0])
        corners = (boxes.reshape(-1, 2, 2) - target[0]) * zoom + source[0]
        return np.asarray(np.clip(corners, source[0], source[1])).reshape(-1, 4)


class Conversion(NamedTuple):
    record: bytes
    placement: Placement


class ImageShape(NamedTuple):
    width: int
    height: int
    channels: int
    layout: str


def frame_array(layout: FrameLayout, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The view of `buffer` that a producer writes a frame through.

    It is (height, width, channels) for a packed format and (rows of all planes, stride) for a planar one.
    Planes that do not stack into one rectangle give the flat bytes.
    """
    nbytes, start, stride = layout.nbytes, layout.offsets[0], layout.strides[0]
    if buffer.size < nbytes:
        raise BufferTooSmallError(
            f"a {layout.width}x{layout.height} {layout.format} frame with strides {layout.strides} and "
            f"offsets {layout.offsets} takes {nbytes} bytes, but the memory has {buffer.size}"
        )
    if layout.format in PACKED_CHANNELS:
        channels = PACKED_CHANNELS[layout.format]
        rows = buffer[start:nbytes].reshape(layout.height, stride)
        return rows[:, : layout.width * channels].reshape(layout.height, layout.width, channels)
    chroma_rows_per_row = 2 if layout.format == "i420" else 1
    stacked = (
        start == min(layout.offsets)
        and all(chroma * chroma_rows_per_row == stride for chroma in layout.strides[1:])
        and (layout.offsets[1] - start) % stride == 0
        and (nbytes - start) % stride == 0
    )
    return buffer[start:nbytes].reshape(-1, stride) if stacked else buffer[:nbytes]


def image_shape(port: PortSpec, shape: Shape) -> ImageShape:
    """Read `shape` as one image, or raise because the input takes none."""
    if port.dtype not in TENSOR_DTYPES:
        raise InvalidArgumentError(
            f"input {port.name!r} takes no image: its dtype is {port.dtype}, "
            f"and a frame can become {', '.join(TENSOR_DTYPES)}"
        )
    dims = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
    if len(dims) == 3:
        for image in (
            ImageShape(dims[1], dims[0], dims[2], "nhwc"),
            ImageShape(dims[2], dims[1], dims[0], "nchw"),
        ):
            if image.channels in (1, 3) and 1 < image.width <= MAX_SIDE and 1 < image.height <= MAX_SIDE:
                return image
    advice = f"it takes {port.shape}, so choose a shape" if port.dynamic else "fill it with an array instead"
    raise InvalidArgumentError(
        f"input {port.name!r} takes no image: its shape is {shape}, and an image is "
        f"(1, height, width, channels) or (1, channels, height, width) with 1 or 3 channels; {advice}"
    )


def plan(
    layout: FrameLayout,
    port: PortSpec,
    shape: Shape,
    metadata: Metadata,
    *,
    crop: Sequence[int] | None = None,
    fit: Fit = "stretch",
    filter: Filter = "bilinear",
    mean: PerChannel | None = None,
    scale: PerChannel | None = None,
    channel_order: ChannelOrder | None = None,
    pad: int = 0,
) -> Conversion:
    """Plan how a frame fills an input of this shape. Keywords that are None come from `metadata`."""
    check_choice("fit", fit, FITS)
    check_choice("filter", filter, FILTERS)
    channel_order = channel_order or metadata.channel_order or "rgb"
    check_choice("channel_order", channel_order, ("rgb", "bgr"))
    if pad not in range(256):
        raise InvalidArgumentError(f"pad is a gray level from 0 to 255, not {pad!r}")
    tensor = _tensor_format(
        port,
        tuple(shape),
        metadata.mean if mean is None else _numbers("mean", mean),
        metadata.scale if scale is None else _numbers("scale", scale),
        channel_order,
    )
    source = (0, 0, layout.width, layout.height) if crop is None else _checked_crop(crop, layout)
    target = (0, 0, tensor.width, tensor.height)
    if fit == "letterbox":
        target = _largest_centered(target, like=source)
    elif fit == "center_crop":
        source = _largest_centered(source, like=target)
    record = pack_record(layout, source, tensor, target, filter=filter, pad=int(pad))
    return Conversion(record, Placement(source, target))


def _checked_crop(crop: Sequence[int], layout: FrameLayout) -> Box:
    x0, y0, x1, y1 = whole_numbers("a crop, (x0, y0, x1, y1),", crop, 4)
    if not (0 <= x0 < x1 <= layout.width and 0 <= y0 < y1 <= layout.height):
        fault = "is empty" if x0 >= x1 or y0 >= y1 else "reaches outside the frame"
        raise InvalidArgumentError(
            f"the crop {(x0, y0, x1, y1)} {fault}; "
            f"it is (x0, y0, x1, y1) within {(0, 0, layout.width, layout.height)}"
        )
    return x0, y0, x1, y1


def _largest_centered(within: Box, *, like: Box) -> Box:
    """The largest box in the middle of `within` that has the proportions of `like`."""
    room_x, room_y = within[2] - within[0], within[3] - within[1]
    like_x, like_y = like[2] - like[0], like[3] - like[1]
    zoom = min(room_x / like_x, room_y / like_y)
    width, height = max(1, round(like_x * zoom)), max(1, round(like_y * zoom))
    x0, y0 = within[0] + (room_x - width) // 2, within[1] + (room_y - height) // 2
    return x0, y0, x0 + width, y0 + height


def _numbers(what: str, value: PerChannel) -> tuple[float, ...]:
    try:
        return tuple(np.asarray(value, np.float64).ravel().tolist())
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{what} must be a number, or one per channel, not {value!r}") from None


@functools.lru_cache(maxsize=256)
def _tensor_format(
    port: PortSpec,
    shape: Shape,
    mean: tuple[float, ...] | None,
    scale: tuple[float, ...] | None,
    channel_order: str,
) -> TensorFormat:
    """Fold normalisation and quantization into one gain and bias. Being cached, it also warns only once."""
    image = image_shape(port, shape)
    if image.channels == 1:
        channel_order = "gray"
    if mean is None and scale is None and port.dtype.startswith("float"):
        warnings.warn(
            f"the model does not say how to normalise its input {port.name!r}; assuming {channel_order} "
            f"from 0 to 1 (mean 0, scale 1/255). Give mean and scale if it was trained otherwise",
            stacklevel=4,
        )
        scale = (1 / 255,)

    # With nothing said, an 8-bit input is taken to span the range of the pixels.
    raw_bias = -128.0 if port.dtype == "int8" else 0.0
    gain, bias = np.ones(3), np.full(3, raw_bias)
    if mean is not None or scale is not None:
        gain = _per_channel("scale", (1.0,) if scale is None else scale, image.channels)
        if gain.max() > 1:
            warnings.warn(
                f"scale multiplies pixels from 0 to 255, so {gain.max():g} is likely a mistake. To divide "
                f"by 255, give 1/255. For a mean and std from 0 to 1, give 255 * mean and 1 / (255 * std)",
                stacklevel=4,
            )
        bias = -_per_channel("mean", (0.0,) if mean is None else mean, image.channels) * gain
        if port.quantization is not None and port.dtype.endswith("int8"):
            steps = _per_channel("the input's quantization", port.quantization.scales, image.channels)
            gain, bias = gain / steps, bias / steps + port.quantization.zero_points
            # Such as mean 127.5 with a step of 1/128: one rounding of "feed the pixels as they are".
            if np.abs([bias - raw_bias, 255 * gain + bias - (255 + raw_bias)]).max() <= 1.001:
                gain, bias = np.ones(3), np.full(3, raw_bias)
        if np.abs([gain, bias]).max() > _FLOAT32_MAX:
            raise InvalidArgumentError(f"mean {mean} and scale {scale} overflow a float32")
    return TensorFormat(
        width=image.width,
        height=image.height,
        channel_order=channel_order,
        layout=image.layout,
        dtype=port.dtype,
        gain=(gain[0], gain[1], gain[2]),
        bias=(bias[0], bias[1], bias[2]),
    )


def _per_channel(what: str, values: tuple[float, ...], channels: int) -> NDArray[np.float64]:
    if len(values) not in (1, channels) or not all(abs(value) <= _FLOAT32_MAX for value in values):
        raise InvalidArgumentError(
            f"{what} must be one finite number, or one per channel ({channels}), not {values}"
        )
    return np.broadcast_to(np.array(values, np.float64), 3)
