"""Resizing. Where each output row and column comes from is worked out here, and kept within the image."""

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import QUANTIZED
from tensord_drivers.model.fixedpoint import round_away
from tensord_drivers.model.refusals import require
from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.operators.indexing import take
from tensord_drivers.runtimes.native.operators.unquantized.elementwise import FLOAT, map_floats
from tensord_drivers.runtimes.native.steps.records import SAMPLE, ResizeStep
from tensord_drivers.runtimes.native.steps.values import check_size
from tensord_native.packing import Array

_BOTH_ALIGNMENTS = "it aligns both corners and pixel centres"
_SLACK = 8
"""Elements behind each row of scratch memory."""


def _onnx_samples(operator: ops.Resize, size: int, count: int) -> Array:
    """In single precision, as ONNX Runtime has them, since that decides the ties."""
    outputs, scale = np.arange(count, dtype=np.float32), np.float32(count) / np.float32(size)
    if operator.align_corners:
        positions = outputs * np.float32(size - 1) / np.float32(max(count - 1, 1))
    else:
        half = np.float32(0.5 if operator.half_pixel_centers else 0)
        positions = (outputs + half) / scale - half
    positions = positions.astype(np.float64).clip(0, size - 1)
    samples = np.zeros(count, SAMPLE)
    if operator.function == "NEAREST":
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(operator.nearest, 0)
        upwards = operator.nearest in ("ceil", "round_prefer_floor")
        positions = (np.ceil if upwards else np.floor)(positions + shift)
    samples["lower"], samples["upper"] = np.floor(positions), np.ceil(positions)
    samples["fraction"] = positions - samples["lower"]
    samples["fixed"] = np.rint(1024 * (positions - samples["lower"]))
    return samples


def _samples(operator: ops.Resize, interpolation: str, size: int, count: int) -> Array:
    if operator.rounding == "nearest_even":
        return _onnx_samples(operator, size, count)
    corners, centred = operator.align_corners, operator.half_pixel_centers
    samples = np.zeros(count, SAMPLE)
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
        require(not (corners and centred), _BOTH_ALIGNMENTS)
        interpolation = (
            "bilinear_float" if (x.dtype, operator.rounding) == ("uint8", "fixed_point") else "bilinear_fixed"
        )
    scratch_bytes = 0 if interpolation == "nearest" else 4 * ((2 * width + sizes[1]) * channels + 3 * _SLACK)
    check_size(scratch_bytes, "its scratch memory")
    builder.reserve(sum(sizes) * SAMPLE.itemsize)
    target = output if x.flipped == output.flipped else x.like(output.shape)
    builder.threads_for(output.size)
    builder.emit(
        ResizeStep(
            tasks=batch * sizes[0],
            scratch_bytes=scratch_bytes,
            input=x,
            output=target,
            rows=builder.constant(_samples(operator, interpolation, height, sizes[0])),
            columns=builder.constant(_samples(operator, interpolation, width, sizes[1])),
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


def resize_floats(node: Node, operator: ops.Resize) -> None:
    """Along the rows and then down the columns, where whole rows are gathered."""
    builder, x, nearest = node.builder, node.input(0, FLOAT), operator.function == "NEAREST"
    require(nearest or not (operator.align_corners and operator.half_pixel_centers), _BOTH_ALIGNMENTS)
    for axis in (2, 1):
        count = node.shapes[0][axis]
        builder.reserve(count * SAMPLE.itemsize)
        samples = _samples(operator, "nearest" if nearest else "bilinear_float", x.shape[axis], count)
        ends = [
            take(builder, x, builder.constant(samples[end]), range(axis, axis + 1))
            for end in ("lower", "upper")[: 2 - nearest]
        ]
        x = ends[0]
        if not nearest:
            far = samples["fraction"].reshape(count, *[1] * (3 - axis))
            weights = map(builder.constant, (1 - far, far))
            parts = (map_floats(builder, "MUL", *pair) for pair in zip(ends, weights, strict=True))
            x = map_floats(builder, "ADD", next(parts), next(parts))
    node.alias(x)
