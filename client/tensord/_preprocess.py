"""Plans how a frame becomes a model's input, by native/vision's rules. The worker converts the pixels."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from tensord._answers import Placement
from tensord_shm.errors import BufferTooSmallError, InvalidArgumentError
from tensord_shm.protocol.frames import (
    FILTERS,
    PACKED_CHANNELS,
    Box,
    FrameLayout,
    TensorFormat,
    check_choice,
    pack_record,
    whole_numbers,
)
from tensord_shm.specs import ChannelOrder, Fit, Metadata, PortSpec, Shape

Filter = Literal["bilinear", "area"]
PerChannel = float | Sequence[float]

FITS: tuple[str, ...] = get_args(Fit)
_LARGEST_COORDINATE = 2**31 - 1


class Conversion(NamedTuple):
    record: bytes
    placement: Placement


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


def plan(
    layout: FrameLayout,
    port: PortSpec,
    shape: Shape,
    metadata: Metadata,
    *,
    crop: Sequence[int] | None = None,
    fit: Fit | None = None,
    filter: Filter = "bilinear",
    mean: PerChannel | None = None,
    scale: PerChannel | None = None,
    channel_order: ChannelOrder | None = None,
    pad: int | None = None,
) -> Conversion:
    """Plan how a frame fills an input of this shape. Keywords that are None come from `metadata`."""
    check_choice("filter", filter, FILTERS)
    check_wishes(fit, channel_order, pad)
    wishes = Metadata(
        mean=metadata.mean if mean is None else numbers("mean", mean),
        scale=metadata.scale if scale is None else numbers("scale", scale),
        channel_order=channel_order or metadata.channel_order,
        fit=fit or metadata.fit,
        pad=metadata.pad if pad is None else int(pad),
    )
    if wishes.scale and max(wishes.scale) > 1:
        warnings.warn(
            f"scale multiplies pixels from 0 to 255, so {max(wishes.scale):g} is likely a mistake. To divide "
            f"by 255, give 1/255. For a mean and std from 0 to 1, give 255 * mean and 1 / (255 * std)",
            stacklevel=3,
        )
    return _plan(layout, port, tuple(shape), wishes, None if crop is None else _box(crop), filter)


def check_wishes(fit: object, channel_order: object, pad: object) -> None:
    if fit is not None:
        check_choice("fit", fit, FITS)
    if channel_order is not None:
        check_choice("channel_order", channel_order, get_args(ChannelOrder))
    if pad is not None and pad not in range(256):
        raise InvalidArgumentError(f"pad is a gray level from 0 to 255, not {pad!r}")


def numbers(what: str, value: PerChannel) -> tuple[float, ...]:
    try:
        values = tuple(np.asarray(value, np.float64).ravel().tolist())
    except (TypeError, ValueError):
        values = ()
    if not values:
        raise InvalidArgumentError(f"{what} must be a number, or one per channel, not {value!r}")
    return values


def _box(crop: Sequence[int]) -> Box:
    edges = whole_numbers("a crop, (x0, y0, x1, y1),", crop, 4)
    x0, y0, x1, y1 = (max(-_LARGEST_COORDINATE, min(edge, _LARGEST_COORDINATE)) for edge in edges)
    return x0, y0, x1, y1


@functools.lru_cache(maxsize=256)
def _plan(
    layout: FrameLayout, port: PortSpec, shape: Shape, wishes: Metadata, crop: Box | None, filter: str
) -> Conversion:
    from tensord._answers import fitting

    port.check_shape(shape)
    frame_size = layout.width, layout.height
    image, source, target, gain, bias = fitting.plan(port, shape, wishes, frame_size, crop)
    if wishes.scale and not fitting.keeps_levels(port, wishes.scale):
        warnings.warn(
            f"a scale of {wishes.scale[0]:g} leaves the quantized {port.dtype} input {port.name!r} too few levels "
            f"to show a picture; leave out mean and scale, and it gets the pixels as they are",
            stacklevel=4,
        )
    tensor = TensorFormat(
        width=image.width,
        height=image.height,
        channel_order="gray" if image.channels == 1 else wishes.channel_order or "rgb",
        layout="nchw" if image.channels_first else "nhwc",
        dtype=port.dtype,
        gain=gain,
        bias=bias,
    )
    record = pack_record(layout, source, tensor, target, filter=filter, pad=wishes.pad or 0)
    return Conversion(record, Placement(source, target, frame_size))
