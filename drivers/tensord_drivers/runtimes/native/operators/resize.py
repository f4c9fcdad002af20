"""Resizing. Where each output row and column comes from is worked out here, and kept within the image."""

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import QUANTIZED
from tensord_drivers.model.fixedpoint import round_away
from tensord_drivers.model.refusals import require
from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.steps.records import Resize
from tensord_drivers.runtimes.native.steps.values import check_size
from tensord_native.packing import Array

_SAMPLE = np.dtype([("lower", "<i4"), ("upper", "<i4"), ("fixed", "<i4"), ("fraction", "<f4")])
"""struct td_sample."""
_SLACK = 8
"""Elements behind each row of scratch memory."""


def _samples(interpolation: str, size: int, count: int, corners: bool, centred: bool) -> Array:
    samples = np.zeros(count, _SAMPLE)
    span, steps = (size - 1, count - 1) if corners and count > 1 else (size, count)
    half = np.float32(0.5 if centred else 0)
    positions = (np.arange(count, dtype=np.float32) + half) * (np.float32(span) / np.float32(steps))
    if interpolation == "nearest":
        lower = upper = round_away(positions) if corners else np.floor(positions)
    elif interpolation == "bilinear_float":
        positions -= half
        lower, upper = np.maximum(np.floor(positions), 0), np.ceil(positions)
        samples["fraction"] = (positions - lower).clip(-1, 1)
    else:
        step = (1024 * span + steps // 2) // steps
        fixed = np.arange(count) * step + (step // 2 - 512 if centred else 0)
        lower, upper = np.maximum(fixed >> 10, 0), (fixed + 1023) >> 10
        samples["fixed"] = fixed - 1024 * lower
    samples["lower"], samples["upper"] = lower.clip(0, size - 1), upper.clip(0, size - 1)
    return samples


def resize(node: Node, operator: ops.Resize) -> None:
    builder, x = node.builder, node.input(0, QUANTIZED)
    output, sizes = node.result((x.dtype,)), node.shapes[0][1:3]
    batch, height, width, channels = x.shape
    corners, centred = operator.align_corners, operator.half_pixel_centers
    interpolation = "nearest"
    if operator.function == "BILINEAR":
        require(not (corners and centred), "it aligns both corners and pixel centres")
        interpolation = "bilinear_float" if x.dtype == "uint8" else "bilinear_fixed"
    scratch_bytes = 0 if interpolation == "nearest" else 4 * ((2 * width + sizes[1]) * channels + 3 * _SLACK)
    check_size(scratch_bytes, "its scratch memory")
    builder.reserve(sum(sizes) * _SAMPLE.itemsize)
    target = output if x.flipped == output.flipped else x.like(output.shape)
    builder.threads_for(output.size)
    builder.emit(
        Resize(
            tasks=batch * sizes[0],
            scratch_bytes=scratch_bytes,
            input=x,
            output=target,
            rows=builder.constant(_samples(interpolation, height, sizes[0], corners, centred)),
            columns=builder.constant(_samples(interpolation, width, sizes[1], corners, centred)),
            height=height,
            width=width,
            channels=channels,
            output_height=sizes[0],
            output_width=sizes[1],
            interpolation=interpolation,
            type=x.stored,
            offset=x.offset,
        )
    )
    if target is not output:
        builder.copy(target.view(), output.view())
