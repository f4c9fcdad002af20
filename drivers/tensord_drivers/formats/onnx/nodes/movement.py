"""Operators that make constants and shapes, or only rearrange elements."""

import math

import numpy as np
import onnx

from tensord_drivers.formats import layout
from tensord_drivers.formats.builder import FLOAT, Encoding, GraphBuilder, Operand, constant, integers
from tensord_drivers.formats.onnx.nodes.reading import NodeReader, Reading, tensor_constant
from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import MalformedError, UnsupportedOperationError, require
from tensord_drivers.model.shapes import INDEX_DTYPES
from tensord_drivers.model.sizes import (
    UNKNOWN,
    axes_of,
    axis_of,
    broadcast,
    ceil_div,
    differ,
    exact_div,
    is_known,
    of_rank,
    replaced,
)

INT64 = Encoding("int64")
_FAR = 2**31 - 1


def _constant(b: GraphBuilder, node: Reading) -> Operand:
    (name,) = node.attributes
    if name == "value":
        return tensor_constant(node.get(name, onnx.TensorProto()))
    if name.removesuffix("s") not in ("value_int", "value_float"):
        raise UnsupportedOperationError(f"it has a {name!r:.40}")
    return constant(onnx.helper.get_attribute_value(node.attributes[name]), INT64 if "int" in name else FLOAT)


def _constant_of_shape(b: GraphBuilder, node: Reading) -> Operand:
    given = "value" in node.attributes
    value = tensor_constant(node.get("value", onnx.TensorProto())) if given else constant(0, FLOAT)
    return b.emit(ops.BroadcastTo(), layout.scalar(b, value, "the value"), node.indices(0))


def _range(b: GraphBuilder, node: Reading) -> Operand:
    if any(node.named(position).operand.array is None for position in range(3)):
        counted = b.emit(ops.Range(), *map(node.whole_number, range(3)))
        return b.emit(ops.Cast(), counted, to=node.input().encoding)
    start, stop, step = (node.array(position).item() for position in range(3))
    count = max(math.ceil((stop - start) / step), 0)
    b.spend(16 * count)
    return constant(start + step * np.arange(count), node.input().encoding)


def _shape(b: GraphBuilder, node: Reading) -> Operand:
    x = node.named(0).operand
    sizes = b.emit(ops.ShapeOf(), x, to=INT64)
    axes = range(x.rank)[node.get("start", 0) : node.get("end", x.rank)]
    return sizes if len(axes) == x.rank else b.emit(ops.Gather(), sizes, integers(axes))


def _reshape(b: GraphBuilder, node: Reading) -> Operand:
    """A size of 0 is the input's."""
    x, sizes = node.input(), layout.sizes_in(b, node.indices(1))
    if not node.get("allowzero", 0):
        sizes = [layout.size_of(b, x, [axis]) if size == 0 else size for axis, size in enumerate(sizes)]
    return b.emit(ops.Reshape(), x, layout.vector(b, sizes))


def _flatten(b: GraphBuilder, node: Reading) -> Operand:
    x, axis = node.input(), node.get("axis", 1)
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return layout.regroup(b, x, [range(axis), range(axis, x.rank)])


def _unsqueeze(b: GraphBuilder, node: Reading) -> Operand:
    x, axes = node.input(), node.integers(1, "axes")
    return layout.with_new_axes(b, x, axes_of(axes, x.rank + len(axes)))


def _transpose(b: GraphBuilder, node: Reading) -> Operand:
    x = node.input()
    return layout.transpose(b, x, axes_of(node.list("perm", tuple(range(x.rank))[::-1]), x.rank))


def _concat(b: GraphBuilder, node: Reading) -> Operand:
    parts = [node.input(position) for position in range(max(len(node.inputs), 1))]
    require(len({part.dtype for part in parts}) == 1, "its inputs differ in type")
    return b.emit(
        ops.Concatenate(node.get("axis", 0)), *([part for part in parts if 0 not in part.shape] or parts)
    )


def _split(b: GraphBuilder, node: Reading) -> list[Operand]:
    x, count = node.input(), node.output_count
    axis = axis_of(node.get("axis", 0), x.rank)
    if not (sizes := node.integers(1, "split")):
        if x.shape[axis] is UNKNOWN:
            raise UnsupportedOperationError("it splits a dynamic axis without saying the sizes")
        sizes = (*[ceil_div(x.shape[axis], count)] * (count - 1), -1)
    return b.emit_many(ops.Split(), [x, integers(sizes), integers([axis])], [x.encoding] * count)


def _slice(b: GraphBuilder, node: Reading) -> Operand:
    x, starts, stops = node.input(), layout.sizes_in(b, node.indices(1)), layout.sizes_in(b, node.indices(2))
    axes = axes_of(node.integers(3) or range(len(starts)), x.rank)
    steps = node.integers(4) or (1,) * len(axes)
    columns: list[list[layout.Size]] = [[default] * x.rank for default in (0, _FAR, 1)]
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        columns[0][axis], columns[1][axis], columns[2][axis] = start, stop, step
    return b.emit(ops.StridedSlice(), x, *(layout.vector(b, column) for column in columns))


def _gather(b: GraphBuilder, node: Reading) -> Operand:
    x = node.input()
    return b.emit(ops.Gather(axis_of(node.get("axis", 0), x.rank), wraps=True), x, _positions(node))


def _positions(node: Reading) -> Operand:
    require(node.named(1).operand.dtype in INDEX_DTYPES, "its indices are not integers")
    return node.input(1)


def _gather_elements(b: GraphBuilder, node: Reading) -> Operand:
    """With its axis last, it is a Gather for which all the others are the batch."""
    x, indices = node.input(), _positions(node)
    axis = axis_of(node.get("axis", 0), len(of_rank(indices.shape, x.rank, "the indices")))
    if any(map(differ, replaced(x.shape, axis), replaced(indices.shape, axis))):
        raise UnsupportedOperationError("its indices cover only part of the other axes")
    order = [*(i for i in range(x.rank) if i != axis), axis]
    operator = ops.Gather(x.rank - 1, batch_dims=x.rank - 1, wraps=True)
    picked = b.emit(operator, layout.transpose(b, x, order), layout.transpose(b, indices, order))
    return layout.transpose(b, picked, np.argsort(order).tolist())


def _pad(b: GraphBuilder, node: Reading) -> Operand:
    node.choice("mode", "constant")
    x, pads = node.input(), node.integers(1, "pads")
    axes = axes_of(node.integers(3) or range(x.rank), x.rank)
    if min(pads, default=0) < 0:
        raise UnsupportedOperationError("it crops")
    amounts = np.zeros((x.rank, 2))
    amounts[list(axes)] = np.reshape(pads, (2, len(axes))).T
    fill = node.array(2).item() if node.has(2) and node.array(2).size else node.get("value", 0.0)
    return layout.pad(b, x, integers(amounts), fill)


def _expand(b: GraphBuilder, node: Reading) -> Operand:
    x, sizes = node.input(), node.indices(1)
    if (
        sizes.elements
        and is_known((*x.shape, *sizes.elements))
        and broadcast(x.shape, sizes.elements) == x.shape
    ):
        return x
    return b.emit(ops.BroadcastTo(keeps_larger=True), x, sizes)


def _depth_to_space(b: GraphBuilder, node: Reading) -> Operand:
    x, block = node.input(), node.get("blocksize", 0)
    depth = exact_div(of_rank(x.shape, 4)[1], block * block, "the number of channels")
    if depth is UNKNOWN or block < 1:
        raise MalformedError("it needs a positive block size and a fixed number of channels")
    first = node.choice("mode", "DCR", "CRD") == "DCR"
    batch, height, width = (layout.size_of(b, x, [axis]) for axis in (0, 2, 3))
    parts = [block, block, depth] if first else [depth, block, block]
    blocks = b.emit(ops.Reshape(), x, layout.vector(b, [batch, *parts, height, width]))
    mixed = layout.transpose(b, blocks, (0, 3, 4, 1, 5, 2) if first else (0, 1, 4, 2, 5, 3))
    return layout.regroup(b, mixed, [[0], [1], [2, 3], [4, 5]])


def _space_to_depth(b: GraphBuilder, node: Reading) -> Operand:
    x, block = node.input(), node.get("blocksize", 0)
    require(x.rank == 4 and block > 0, "it needs four axes and a positive block size")
    gathered = b.emit(ops.SpaceToDepth(block), layout.transpose(b, x, (0, 2, 3, 1)))
    return layout.transpose(b, gathered, (0, 3, 1, 2))


READERS: dict[str, NodeReader] = {
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Identity": lambda b, node: node.named(0),
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": lambda b, node: b.emit(ops.Squeeze(node.integers(1, "axes")), node.input()),
    "Tile": lambda b, node: b.emit(ops.Tile(), node.input(), node.indices(1)),
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
