"""Pooling, resizing and block rearrangements of NHWC tensors."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np

from tensord_drivers.formats import layout
from tensord_drivers.formats.builder import FLOAT, GraphBuilder, Operand, integers, real
from tensord_drivers.formats.graph.call import GraphOperation, GraphRecipe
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
from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import MalformedError, UnsupportedOperationError
from tensord_drivers.model.sizes import UNKNOWN, ceil_div, exact_div, is_known, of_rank


def padded_for_windows(
    b: GraphBuilder, x: Operand, call: GraphOperation, reach: Sequence[int], strides: Sequence[int]
) -> tuple[Operand, ops.Padding]:
    """The input of a convolution, and TFLite's padding mode for it."""
    margins = _margins(call)
    if mode := _padding_mode(call, x, margins, reach, strides):
        return x, mode
    return layout.pad(b, x, _amounts(margins)), ops.UNPADDED


def _margins(call: GraphOperation) -> ops.Margins:
    top, bottom, left, right = call["pad"] or (0, 0, 0, 0)
    return (top, bottom), (left, right)


def _amounts(margins: ops.Margins) -> Operand:
    return integers([(0, 0), *margins, (0, 0)])


def _padding_mode(
    call: GraphOperation, x: Operand, margins: ops.Margins, reach: Sequence[int], strides: Sequence[int]
) -> ops.Padding | None:
    """TFLite's mode that places the same windows, if one does. It saves a copy of the input."""
    if call["pad_mode"] == "same":
        return "same"
    all_valid = all_same = True
    for size, (before, after), span, stride in zip(x.shape[1:3], margins, reach, strides, strict=True):
        if size is UNKNOWN:
            valid = before == after == 0
            same = stride == 1 and (before, after) == ((span - 1) // 2, span // 2)
        else:
            count = (size + before + after - span) // stride + 1
            valid = before == 0 and count == (size - span) // stride + 1
            needed = max((count - 1) * stride + span - size, 0)
            same = count == ceil_div(size, stride) and before == needed // 2
        all_valid, all_same = all_valid and valid, all_same and same
    return ops.UNPADDED if all_valid else "same" if all_same else None


def _numeric_image(b: GraphBuilder, call: GraphOperation, dtypes: tuple[str, ...] = KERNEL_DTYPES) -> Operand:
    (x,) = call.inputs
    of_rank(x.shape, 4)
    return x if has_kernels(x.encoding, dtypes) else to_float(b, x)


def _pool(op: Literal["AVERAGE", "MAX"], b: GraphBuilder, call: GraphOperation) -> Operand:
    x, kernel, strides = _numeric_image(b, call), call["kernel_size"], call["stride"]
    if call["global"]:
        return _global_pool(op, b, call, x)
    if kernel is None:
        raise MalformedError("it needs kernel_size, or global")
    if op == "AVERAGE" and not can_sum(x.encoding, math.prod(kernel)):
        x = to_float(b, x)
    margins = _margins(call)
    if any(max(margin) >= span for margin, span in zip(margins, kernel, strict=True)):
        raise MalformedError(f"pad must be less than the kernel's size, {kernel}, so that no window is empty")
    if call["round_mode"] == "ceil":
        # Makes room for one more window, unless that would hold nothing but padding.
        margins = tuple(
            (before, min(after + stride - 1, span - 1))
            for (before, after), span, stride in zip(margins, kernel, strides, strict=True)
        )
    pool = partial(ops.Pool, op, kernel, stride=strides)
    if mode := _padding_mode(call, x, margins, kernel, strides):
        return b.emit(pool(padding=mode, bounds=call.bounds), x)
    if op == "MAX":
        padded = layout.pad(b, x, _amounts(margins), -math.inf)
        return b.emit(pool(bounds=call.bounds), padded)
    # Padding does not count in an average, so divide by the share of each window that is real.
    shape = layout.vector(b, [1, layout.size_of(b, x, [1]), layout.size_of(b, x, [2]), 1])
    sums, shares = (
        b.emit(pool(), layout.pad(b, image, _amounts(margins)))
        for image in (to_float(b, x), b.emit(ops.Fill(), shape, real(1), to=FLOAT))
    )
    return activate(b, b.binary("DIV", sums, shares), call.bounds)


def _global_pool(op: Literal["AVERAGE", "MAX"], b: GraphBuilder, call: GraphOperation, x: Operand) -> Operand:
    if op == "AVERAGE":
        return activate(b, mean(b, x, (1, 2), call.target, keep_dims=True), call.bounds)
    if not is_known(x.shape[1:3]):
        return activate(
            b, b.reduce("REDUCE_MAX", to_float(b, x), integers([1, 2]), keep_dims=True), call.bounds
        )
    return b.emit(ops.Pool(op, x.shape[1:3], bounds=call.bounds), x)


def _resize_bilinear(b: GraphBuilder, call: GraphOperation) -> Operand:
    """`exclude_outside` needs no code: of two taps, dropping the outer one is the same as clamping it."""
    # The int16 kernel's weights have only 10 bits.
    x, size = _numeric_image(b, call, EIGHT_BITS), [call["new_height"], call["new_width"]]
    if call["preserve_aspect_ratio"]:
        if not is_known(x.shape[1:3]):
            raise UnsupportedOperationError("preserve_aspect_ratio needs a fixed height and width")
        factor = min(size[0] / x.shape[1], size[1] / x.shape[2])
        size = [max(1, round(old * factor)) for old in x.shape[1:3]]
    mode = call["coordinate_transform_mode"]
    return b.emit(ops.Resize("BILINEAR", mode == "align_corners", mode == "half_pixel"), x, integers(size))


def _lrn(b: GraphBuilder, call: GraphOperation) -> Operand:
    """Pools along the channels, since TFLite's reference kernel for this makes its window one too short."""
    x = to_float(b, call.inputs[0])
    channels = of_rank(x.shape, 4)[3]
    radius = channels if call["depth_radius"] > channels else call["depth_radius"]
    width = 2 * radius + 1
    squares = layout.regroup(b, b.unary("SQUARE", x), [[0], [1, 2], [3], []])
    padded = layout.pad(b, squares, _amounts(((0, 0), (radius, radius))))
    means = b.emit(ops.Pool("AVERAGE", (1, width)), padded)
    divisors = b.binary("POW", affine(b, means, call["alpha"] * width, call["bias"]), real(call["beta"]))
    return b.binary("DIV", x, b.emit(ops.Reshape(), divisors, layout.shape_of(b, x)))


def _image(b: GraphBuilder, call: GraphOperation) -> Operand:
    x = movable(b, call.inputs[0])
    of_rank(x.shape, 4)
    return to_float(b, x) if x.dtype == "int16" else x


def _depth_to_space(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, block = _image(b, call), call["block_size"]
    if call["mode"] == "crd":
        if x.shape[3] is UNKNOWN:
            raise UnsupportedOperationError("the mode 'crd' needs a fixed number of channels")
        depth = exact_div(x.shape[3], block * block, "the number of channels")
        order = b.derive(
            ("crd", depth, block),
            x.shape[3],
            lambda: integers(np.arange(x.shape[3]).reshape(depth, -1).T.ravel()),
        )
        x = b.emit(ops.Gather(axis=3), x, order)
    return b.emit(ops.DepthToSpace(block), x)


def _batch_to_space(b: GraphBuilder, call: GraphOperation) -> Operand:
    crops = integers(np.reshape(call["crops"], (2, 2)))
    return b.emit(ops.BatchToSpace(), _image(b, call), integers(call["blocksize"]), crops)


def _space_to_batch(b: GraphBuilder, call: GraphOperation) -> Operand:
    """Pads first, since OpenVINO would fill a quantized tensor with 0 instead of its zero point."""
    top, bottom, left, right = call["paddings"]
    x = layout.pad(b, _image(b, call), _amounts(((top, bottom), (left, right))))
    return b.emit(ops.SpaceToBatch(), x, integers(call["block_shape"]), integers(np.zeros((2, 2))))


RECIPES: dict[str, GraphRecipe] = {
    "AVG_POOL": partial(_pool, "AVERAGE"),
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "DEPTH_TO_SPACE": _depth_to_space,
    "LRN": _lrn,
    "MAX_POOL": partial(_pool, "MAX"),
    "RESIZE_BILINEAR": _resize_bilinear,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": lambda b, call: b.emit(ops.SpaceToDepth(call["block_size"]), _image(b, call)),
}
