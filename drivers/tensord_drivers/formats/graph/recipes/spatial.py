"""Pooling, resizing and block rearrangements of NHWC tensors."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensord_drivers.formats.graph import layout
from tensord_drivers.formats.graph.builder import (
    FLOAT,
    Builder,
    Node,
    NoLoweringError,
    Recipe,
    Value,
    integers,
    real,
)
from tensord_drivers.formats.graph.encodings import (
    EIGHT_BITS,
    KERNEL_DTYPES,
    can_sum,
    has_kernels,
    movable,
    to_float,
)
from tensord_drivers.formats.graph.recipes.elementwise import activate, affine
from tensord_drivers.formats.graph.recipes.reductions import mean
from tensord_drivers.formats.tflite.sizes import UNKNOWN, ShapeError, ceil_div, exact_div, is_known, of_rank

Margins = list[tuple[int, int]]
"""What is added before and after the height, and the width."""


def padded_for_windows(
    b: Builder, x: Value, node: Node, reach: Sequence[int], strides: Sequence[int]
) -> tuple[Value, str]:
    """The input of a convolution, and TFLite's padding mode for it."""
    margins = _margins(node)
    if mode := _padding_mode(node, x, margins, reach, strides):
        return x, mode
    return layout.pad(b, x, _amounts(margins)), "VALID"


def _margins(node: Node) -> Margins:
    top, bottom, left, right = node["pad"] or (0, 0, 0, 0)
    return [(top, bottom), (left, right)]


def _amounts(margins: Margins) -> Value:
    return integers([(0, 0), *margins, (0, 0)])


def _padding_mode(
    node: Node, x: Value, margins: Margins, reach: Sequence[int], strides: Sequence[int]
) -> str | None:
    """TFLite's mode that places the same windows, if one does. It saves a copy of the input."""
    if node["pad_mode"] == "same":
        return "SAME"
    modes = {"VALID", "SAME"}
    for size, (before, after), span, stride in zip(x.shape[1:3], margins, reach, strides, strict=True):
        if size is UNKNOWN:
            valid = before == after == 0
            same = stride == 1 and (before, after) == ((span - 1) // 2, span // 2)
        else:
            count = (size + before + after - span) // stride + 1
            valid = before == 0 and count == (size - span) // stride + 1
            needed = max((count - 1) * stride + span - size, 0)
            same = count == ceil_div(size, stride) and before == needed // 2
        modes -= {mode for mode, holds in (("VALID", valid), ("SAME", same)) if not holds}
    return max(modes, default=None)


def _numeric_image(b: Builder, node: Node, dtypes: tuple[str, ...] = KERNEL_DTYPES) -> Value:
    (x,) = node.inputs
    of_rank(x.shape, 4)
    return x if has_kernels(x.encoding, dtypes) else to_float(b, x)


def _pool(op: str, b: Builder, node: Node) -> Value:
    x, kernel, strides = _numeric_image(b, node), node["kernel_size"], node["stride"]
    if node["global"]:
        return _global_pool(op, b, node, x)
    if kernel is None:
        raise ShapeError("it needs kernel_size, or global")
    if op == "AVERAGE_POOL_2D" and not can_sum(x.encoding, math.prod(kernel)):
        x = to_float(b, x)
    margins = _margins(node)
    if any(max(margin) >= span for margin, span in zip(margins, kernel, strict=True)):
        raise ShapeError(f"pad must be less than the kernel's size, {kernel}, so that no window is empty")
    if node["round_mode"] == "ceil":
        # Makes room for one more window, unless that would hold nothing but padding.
        margins = [
            (before, min(after + stride - 1, span - 1))
            for (before, after), span, stride in zip(margins, kernel, strides, strict=True)
        ]
    options = _pool_options(kernel, strides)
    if mode := _padding_mode(node, x, margins, kernel, strides):
        return b.emit(op, x, padding=mode, fused_activation_function=node.activation, **options)
    if op == "MAX_POOL_2D":
        padded = layout.pad(b, x, _amounts(margins), -math.inf)
        return b.emit(op, padded, padding="VALID", fused_activation_function=node.activation, **options)
    # Padding does not count in an average, so divide by the share of each window that is real.
    shape = layout.vector(b, [1, layout.size_of(b, x, [1]), layout.size_of(b, x, [2]), 1])
    sums, shares = (
        b.emit(op, layout.pad(b, image, _amounts(margins)), padding="VALID", **options)
        for image in (to_float(b, x), b.emit("FILL", shape, real(1), to=FLOAT))
    )
    return activate(b, b.emit("DIV", sums, shares), node.activation)


def _pool_options(kernel: Sequence[int], strides: Sequence[int]) -> dict[str, Any]:
    return {
        "filter_height": kernel[0],
        "filter_width": kernel[1],
        "stride_h": strides[0],
        "stride_w": strides[1],
    }


def _global_pool(op: str, b: Builder, node: Node, x: Value) -> Value:
    if op == "AVERAGE_POOL_2D":
        return activate(b, mean(b, x, (1, 2), node.target, keep_dims=True), node.activation)
    if not is_known(x.shape[1:3]):
        return activate(
            b, b.emit("REDUCE_MAX", to_float(b, x), integers([1, 2]), keep_dims=True), node.activation
        )
    options = _pool_options(x.shape[1:3], (1, 1))
    return b.emit(op, x, padding="VALID", fused_activation_function=node.activation, **options)


def _resize_bilinear(b: Builder, node: Node) -> Value:
    """`exclude_outside` needs no code: of two taps, dropping the outer one is the same as clamping it."""
    # The int16 kernel's weights have only 10 bits.
    x, size = _numeric_image(b, node, EIGHT_BITS), [node["new_height"], node["new_width"]]
    if node["preserve_aspect_ratio"]:
        if not is_known(x.shape[1:3]):
            raise NoLoweringError("preserve_aspect_ratio needs a fixed height and width")
        factor = min(size[0] / x.shape[1], size[1] / x.shape[2])
        size = [max(1, round(old * factor)) for old in x.shape[1:3]]
    mode = node["coordinate_transform_mode"]
    return b.emit(
        "RESIZE_BILINEAR",
        x,
        integers(size),
        align_corners=mode == "align_corners",
        half_pixel_centers=mode == "half_pixel",
    )


def _lrn(b: Builder, node: Node) -> Value:
    """Pools along the channels, since TFLite's reference kernel for this makes its window one too short."""
    x = to_float(b, node.inputs[0])
    channels = of_rank(x.shape, 4)[3]
    radius = channels if node["depth_radius"] > channels else node["depth_radius"]
    width = 2 * radius + 1
    squares = layout.regroup(b, b.emit("SQUARE", x), [[0], [1, 2], [3], []])
    padded = layout.pad(b, squares, _amounts([(0, 0), (radius, radius)]))
    means = b.emit("AVERAGE_POOL_2D", padded, padding="VALID", **_pool_options((1, width), (1, 1)))
    divisors = b.emit("POW", affine(b, means, node["alpha"] * width, node["bias"]), real(node["beta"]))
    return b.emit("DIV", x, b.emit("RESHAPE", divisors, layout.shape_of(b, x)))


def _image(b: Builder, node: Node) -> Value:
    x = movable(b, node.inputs[0])
    of_rank(x.shape, 4)
    return to_float(b, x) if x.dtype == "int16" else x


def _depth_to_space(b: Builder, node: Node) -> Value:
    x, block = _image(b, node), node["block_size"]
    if node["mode"] == "crd":
        if x.shape[3] is UNKNOWN:
            raise NoLoweringError("the mode 'crd' needs a fixed number of channels")
        depth = exact_div(x.shape[3], block * block, "the number of channels")
        order = b.derive(
            ("crd", depth, block),
            x.shape[3],
            lambda: integers(np.arange(x.shape[3]).reshape(depth, -1).T.ravel()),
        )
        x = b.emit("GATHER", x, order, axis=3)
    return b.emit("DEPTH_TO_SPACE", x, block_size=block)


def _batch_to_space(b: Builder, node: Node) -> Value:
    crops = integers(np.reshape(node["crops"], (2, 2)))
    return b.emit("BATCH_TO_SPACE_ND", _image(b, node), integers(node["blocksize"]), crops)


def _space_to_batch(b: Builder, node: Node) -> Value:
    """Pads first, since OpenVINO would fill a quantized tensor with 0 instead of its zero point."""
    top, bottom, left, right = node["paddings"]
    x = layout.pad(b, _image(b, node), _amounts([(top, bottom), (left, right)]))
    return b.emit("SPACE_TO_BATCH_ND", x, integers(node["block_shape"]), integers(np.zeros((2, 2))))


RECIPES: dict[str, Recipe] = {
    "AVG_POOL": partial(_pool, "AVERAGE_POOL_2D"),
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "DEPTH_TO_SPACE": _depth_to_space,
    "LRN": _lrn,
    "MAX_POOL": partial(_pool, "MAX_POOL_2D"),
    "RESIZE_BILINEAR": _resize_bilinear,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": lambda b, node: b.emit(
        "SPACE_TO_DEPTH", _image(b, node), block_size=node["block_size"]
    ),
}
