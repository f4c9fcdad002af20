"""Convolutions, pooling and resizing: each between a transpose to NHWC and one back."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np

from tensord_drivers.formats import layout
from tensord_drivers.formats.builder import GraphBuilder, Operand, fixed_shape, integers
from tensord_drivers.formats.onnx.nodes.reading import NodeReader, Reading, reals
from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import UnsupportedOperationError, require
from tensord_drivers.model.sizes import UNKNOWN, axes_of, differ, is_known
from tensord_shm.specs import Shape


def _channels_last(b: GraphBuilder, x: Operand, order: Sequence[int] = (0, 2, 3, 1)) -> Operand:
    """A sequence, or the weights for one, becomes an image that is one pixel high."""
    require(x.rank >= 3, f"a tensor of the shape {x.shape} has no axis to slide along")
    if x.rank > 4:
        raise UnsupportedOperationError("it slides along more than two axes")
    return layout.transpose(b, layout.with_new_axes(b, x, [2] if x.rank == 3 else []), order)


def _channels_first(b: GraphBuilder, image: Operand, rank: int) -> Operand:
    planes = layout.transpose(b, image, (0, 3, 1, 2))
    return planes if rank == 4 else layout.regroup(b, planes, [[0], [1], [3]])


def _pair(node: Reading, name: str, rank: int, default: int = 1) -> Shape:
    return (default,) * (4 - rank) + node.list(name, (default,) * (rank - 2))


def _margins(node: Reading, rank: int) -> ops.Margins:
    pads = node.list("pads", (0,) * 2 * (rank - 2))
    require(min(pads) >= 0, f"its pads are {pads}")
    return ((0, 0),) * (4 - rank) + tuple(zip(pads[: rank - 2], pads[rank - 2 :], strict=True))


def _padding(node: Reading, rank: int, image: Operand, kernel: Shape) -> ops.Padding:
    mode = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if mode != "SAME_LOWER":
        return {"NOTSET": _margins(node, rank), "VALID": ops.UNPADDED}.get(mode, "same")
    if not is_known(image.shape[1:3]):
        raise UnsupportedOperationError("it has SAME_LOWER padding on a dynamic image")
    same = ops.Sliding(
        stride=_pair(node, "strides", rank), dilation=_pair(node, "dilations", rank), padding="same"
    )
    return tuple(margin[::-1] for margin in same.margins(image.shape, kernel))


def _bias(node: Reading, channels: int) -> list[Operand]:
    bias = [node.floats(2)] if node.has(2) else []
    require(all(each.shape == (channels,) for each in bias), f"its bias does not fit {channels} channels")
    return bias


def _conv(b: GraphBuilder, node: Reading) -> Operand:
    x, weights, groups = node.floats(), node.stored(1), node.get("group", 1)
    rank, image = x.rank, _channels_last(b, x)
    channels, depth, *kernel = fixed_shape(weights, "the weights")
    require(
        weights.rank == rank and not differ(x.shape[1], depth * groups),
        f"weights of shape {weights.shape} in {groups} group(s) do not fit an input of shape {x.shape}",
    )
    require(
        node.list("kernel_shape", tuple(kernel)) == tuple(kernel),
        "its kernel_shape is not that of its weights",
    )
    depthwise = groups > 1 and depth == 1
    weights = _channels_last(b, weights, (1, 2, 3, 0) if depthwise else (0, 2, 3, 1))
    operator = (ops.DepthwiseConvolution if depthwise else ops.Convolution)(
        stride=_pair(node, "strides", rank),
        dilation=_pair(node, "dilations", rank),
        padding=_padding(node, rank, image, weights.shape[1:3]),
    )
    return _channels_first(b, b.emit(operator, image, reals(b, weights), *_bias(node, channels)), rank)


def _conv_transpose(b: GraphBuilder, node: Reading) -> Operand:
    """Its pads crop the result."""
    x = node.floats()
    rank, image, weights = x.rank, _channels_last(b, x), _channels_last(b, node.stored(1), (1, 2, 3, 0))
    node.choice("group", 1)
    node.choice("auto_pad", "NOTSET")
    strides, extra = _pair(node, "strides", rank), _pair(node, "output_padding", rank, 0)
    if "output_shape" in node.attributes or _pair(node, "dilations", rank) != (1, 1):
        raise UnsupportedOperationError("it has an output_shape or is dilated")
    channels, *kernel, _ = fixed_shape(weights, "the weights")
    sizes = [
        layout.size_of(b, image, [1 + i], times=strides[i], plus=kernel[i] - strides[i] + extra[i])
        for i in (0, 1)
    ]
    shape = layout.vector(b, [layout.size_of(b, image, [0]), *sizes, channels])
    operands = shape, reals(b, weights), image, *_bias(node, channels)
    result = b.emit(ops.TransposedConvolution(stride=strides), *operands, to=image.encoding)
    if (margins := _margins(node, rank)) != ops.UNPADDED:
        starts, stops = zip(
            *((before, -after or 2**31) for before, after in ((0, 0), *margins, (0, 0))), strict=True
        )
        result = b.emit(ops.StridedSlice(), result, integers(starts), integers(stops), integers([1] * 4))
    return _channels_first(b, result, rank)


def _pool(function: Literal["AVERAGE", "MAX"], b: GraphBuilder, node: Reading) -> Operand:
    x = node.input() if function == "MAX" else node.floats()
    rank, image = x.rank, _channels_last(b, x)
    require("kernel_shape" in node.attributes, "it has no kernel_shape")
    kernel, strides = _pair(node, "kernel_shape", rank), _pair(node, "strides", rank)
    if _pair(node, "dilations", rank) != (1, 1):
        raise UnsupportedOperationError("it is dilated")
    padding = _padding(node, rank, image, kernel)
    if node.get("count_include_pad", 0) and padding != ops.UNPADDED:
        if padding == "same" and not is_known(image.shape[1:3]):
            raise UnsupportedOperationError("it counts SAME padding on a dynamic image")
        margins = ops.Sliding(stride=strides, padding=padding).margins(image.shape, kernel)
        if node.get("ceil_mode", 0) and strides != (1, 1):
            raise UnsupportedOperationError("it counts its padding, and rounds its size up")
        image, padding = layout.pad(b, image, integers([(0, 0), *margins, (0, 0)])), ops.UNPADDED
    if node.get("ceil_mode", 0) and padding != "same":
        # Makes room for one more window, unless that would hold nothing but padding.
        sides = zip(padding, kernel, strides, strict=True)
        padding = tuple(
            (before, max(after, min(after + step - 1, span - 1))) for (before, after), span, step in sides
        )
    return _channels_first(
        b, b.emit(ops.Pool(function, kernel, stride=strides, padding=padding), image), rank
    )


def _global_average_pool(b: GraphBuilder, node: Reading) -> Operand:
    x = node.floats()
    return b.reduce("MEAN", x, integers(range(2, x.rank)), keep_dims=True)


def _global_max_pool(b: GraphBuilder, node: Reading) -> Operand:
    x = node.floats()
    image = _channels_last(b, x)
    if not is_known(image.shape[1:3]):
        return b.reduce("REDUCE_MAX", x, integers(range(2, x.rank)), keep_dims=True)
    return _channels_first(b, b.emit(ops.Pool("MAX", image.shape[1:3]), image), x.rank)


def _resize(b: GraphBuilder, node: Reading) -> Operand:
    x = node.input()
    if x.rank != 4:
        raise UnsupportedOperationError("it resizes something other than images")
    node.choice("antialias", 0)
    node.choice("keep_aspect_ratio_policy", "stretch")
    placements = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    placement = (
        node.choice("coordinate_transformation_mode", *placements) if node.opset > 10 else "asymmetric"
    )
    sizes = _new_sizes(b, node, x)
    if placement == "pytorch_half_pixel" and 1 in sizes:
        raise UnsupportedOperationError("it resizes to one pixel in PyTorch's way")
    nearest = node.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    operator = ops.Resize(
        "NEAREST" if node.choice("mode", "nearest", "linear") == "nearest" else "BILINEAR",
        align_corners=placement == "align_corners",
        half_pixel_centers=placement.endswith("half_pixel"),
        nearest=nearest if node.opset > 10 else "floor",  # type: ignore[arg-type]
        rounding="nearest_even",
    )
    return _channels_first(b, b.emit(operator, _channels_last(b, x), layout.vector(b, sizes)), 4)


def _new_sizes(b: GraphBuilder, node: Reading, x: Operand) -> list[layout.Size]:
    """The height and the width that a Resize gives."""
    axes = axes_of(node.list("axes", ()) or range(4), 4)
    if node.has(3) and 0 not in node.named(3).operand.shape:
        given = dict(zip(axes, layout.sizes_in(b, node.indices(3)), strict=True))
        # A computed batch size or number of channels is taken to be the input's, as it is in every export.
        if any(isinstance(given.get(axis), int) and given[axis] != x.shape[axis] for axis in (0, 1)):
            raise UnsupportedOperationError("it resizes the batch or the channels")
        return [given.get(axis) or layout.size_of(b, x, [axis]) for axis in (2, 3)]
    scales = np.ones(4)
    scales[list(axes)] = node.array(2 if node.opset > 10 else 1)
    sizes: list[layout.Size] = []
    for axis, scale in enumerate(scales.tolist()):
        size = scale if x.shape[axis] is UNKNOWN else x.shape[axis] * scale
        if size % 1 or (axis < 2 and scale != 1) or (node.opset <= 10 and scale < 1):
            raise UnsupportedOperationError(f"it scales axis {axis} by {scale}")
        if axis >= 2:
            sizes.append(
                layout.size_of(b, x, [axis], times=int(size)) if x.shape[axis] is UNKNOWN else int(size)
            )
    return sizes


READERS: dict[str, NodeReader] = {
    "AveragePool": partial(_pool, "AVERAGE"),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": _global_average_pool,
    "GlobalMaxPool": _global_max_pool,
    "MaxPool": partial(_pool, "MAX"),
    "Resize": _resize,
}
