"""Operators that repeat, mirror or interleave elements of any type, as strided copies."""

import itertools
import math

import numpy as np

from tensord_drivers.model import operators as ops
from tensord_drivers.model.arithmetic import QUANTIZED
from tensord_drivers.model.refusals import UnsupportedOperationError, require
from tensord_drivers.model.sizes import axis_of, is_known, replaced
from tensord_drivers.runtimes.native.node import Node
from tensord_drivers.runtimes.native.steps.values import Value, View
from tensord_shm.specs import Shape


def broadcast_to(node: Node, operator: ops.BroadcastTo) -> None:
    node.alias(node.builder.gather(node.input(0).view().broadcast(node.shapes[0])))


def fill(node: Node, operator: ops.Fill) -> None:
    value = node.input(1)
    require(value.size == 1, f"it fills with {value.size} values")
    node.alias(node.builder.gather(value.reshaped().view().broadcast(node.shapes[0])))


def count(node: Node, operator: ops.Range) -> None:
    dtype, (size,) = node.declared_output().dtype, node.shapes[0]
    if dtype not in ("int32", "int64") or not size:
        raise UnsupportedOperationError(f"it gives {size} of {dtype}")
    (start,), (step,) = node.operands.integers(0), node.operands.integers(2)
    node.builder.reserve(8 * size)
    node.alias(node.builder.constant((start + step * np.arange(size)).astype(dtype)))


def tile(node: Node, operator: ops.Tile) -> None:
    x = node.input(0)
    for axis, times in reversed(list(enumerate(node.operands.integers(1)))):
        if times != 1:
            outer = math.prod(x.shape[:axis])
            repeated = x.reshaped(outer, 1, x.size // outer).view().broadcast((outer, times, x.size // outer))
            x = node.builder.gather(repeated).reshaped(*replaced(x.shape, axis, times * x.shape[axis]))
    node.alias(x)


def reverse(node: Node, operator: ops.Reverse) -> None:
    view, axes = node.input(0).view(), node.operands.integers(1)
    if not is_known(axes):
        raise UnsupportedOperationError("its axes are known only during a run")
    for axis in {axis_of(axis, len(view.shape)) for axis in axes}:
        view = view.select(axis, range(view.shape[axis])[::-1])
    node.alias(node.builder.gather(view))


def mirror_pad(node: Node, operator: ops.MirrorPad) -> None:
    builder, x, amounts = node.builder, node.input(0), node.operands.integers(1)
    edge = int(operator.mode == "REFLECT")  # Which is not repeated.
    for axis, (size, before, after) in enumerate(zip(x.shape, amounts[::2], amounts[1::2], strict=True)):
        if not (before or after):
            continue
        require(max(before, after) <= size - edge, f"it mirrors {max(before, after)} of {size} elements")
        padded, start = builder.preferred(x.like(replaced(x.shape, axis, before + size + after))), 0
        for part in (
            range(edge, edge + before)[::-1],
            range(size),
            range(size - edge - after, size - edge)[::-1],
        ):
            builder.copy(
                x.view().select(axis, part), padded.view().select(axis, range(start, start + len(part)))
            )
            start += len(part)
        x = padded
    node.alias(x)


def _swap_middle(node: Node, x: Value) -> None:
    node.alias(node.builder.gather(x.view().permuted((0, 2, 1, 3))))


def depth_to_space(node: Node, operator: ops.DepthToSpace) -> None:
    x, block = node.input(0), operator.block_size
    batch, height, width, channels = x.shape
    _swap_middle(node, x.reshaped(batch * height, width, block, channels // block))


def space_to_depth(node: Node, operator: ops.SpaceToDepth) -> None:
    x, block = node.input(0), operator.block_size
    batch, height, width, channels = x.shape
    _swap_middle(node, x.reshaped(batch * height // block, block, width // block, block * channels))


def _blocks(node: Node) -> Shape:
    blocks = node.operands.integers(1)
    require(blocks and min(blocks) > 0, f"its blocks are {blocks}")
    return blocks


def _inside_margins(node: Node, image: Value) -> View:
    """Without what the third input says lies before and after each axis from the second on."""
    view, margins = image.view(), node.operands.integers(2)
    require(min(margins) >= 0, f"the margins {margins} must not be negative")
    for axis, (before, after) in enumerate(zip(margins[::2], margins[1::2], strict=True), 1):
        view = view.select(axis, range(before, image.shape[axis] - after))
    return view


def _in_blocks(batches: Value, blocks: Shape) -> tuple[Value, View]:
    """New memory for the image that these batches make, and a view of it in the order of their elements."""
    count = len(blocks)
    sizes, rest = batches.shape[1 : 1 + count], batches.shape[1 + count :]
    batch = batches.shape[0] // math.prod(blocks)
    image = batches.like((batch, *(size * block for size, block in zip(sizes, blocks, strict=True)), *rest))
    split = image.reshaped(batch, *itertools.chain(*zip(sizes, blocks, strict=True)), math.prod(rest))
    return image, split.view().permuted((*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)))


def space_to_batch(node: Node, operator: ops.SpaceToBatch) -> None:
    builder, x = node.builder, node.input(0)
    y = node.result((x.dtype,))
    image, in_order = _in_blocks(y, _blocks(node))
    zero = y.zero_point if y.quantization and x.dtype in QUANTIZED else 0
    builder.copy(builder.constant(np.array(zero, x.dtype)).view().broadcast(image.shape), image.view())
    builder.copy(x.view(), _inside_margins(node, image))
    builder.copy(in_order, y.reshaped(*in_order.shape).view())


def batch_to_space(node: Node, operator: ops.BatchToSpace) -> None:
    x = node.input(0)
    image, in_order = _in_blocks(x, _blocks(node))
    node.builder.copy(x.reshaped(*in_order.shape).view(), in_order)
    node.alias(node.builder.gather(_inside_margins(node, image)))


def unpack(node: Node, operator: ops.Unpack) -> None:
    x = node.input(0)
    axis = operator.axis % len(x.shape)
    for position in range(len(node.shapes)):
        part = x.view().select(axis, range(position, position + 1))
        node.builder.copy(part, node.result((x.dtype,), position).reshaped(*part.shape).view())
