"""Operations that reshape, join, cut or repeat tensors."""

import math
from collections.abc import Sequence

import numpy as np

from tensord_drivers.formats.graph import layout
from tensord_drivers.formats.graph.builder import Builder, Node, NoLoweringError, Recipe, Value, integers
from tensord_drivers.formats.graph.encodings import alike, known_integer, known_integers, movable, to_index
from tensord_drivers.formats.tflite.sizes import (
    UNKNOWN,
    ShapeError,
    agree,
    axes_of,
    axis_of,
    differ,
    is_known,
    of_rank,
)


def index_vector(b: Builder, x: Value, what: str) -> Value:
    """A list of sizes or positions, which may be computed at run time."""
    index = to_index(b, x, what)
    if not is_known(index.shape):
        raise NoLoweringError(f"{what} must have a fixed length")
    return layout.reshape(b, index, (math.prod(index.shape),))


def _spread_over(axes: tuple[int, ...], values: tuple[int, ...], rank: int, default: int) -> Value:
    """A value for every axis, from values for some."""
    if len(values) != len(axes):
        raise ShapeError(f"{values} must have one value for each of the axes {axes}")
    given = dict(zip(axes_of(axes, rank), values, strict=True))
    return integers([given.get(axis, default) for axis in range(rank)])


def _reshape(b: Builder, node: Node) -> Value:
    x, shape = movable(b, node.inputs[0]), index_vector(b, node.inputs[1], "the shape")
    if shape.array is None or shape.elements is None:
        return b.emit("RESHAPE", x, shape)
    return layout.reshape(b, x, shape.elements)


def _flatten(b: Builder, node: Node) -> Value:
    x = movable(b, node.inputs[0])
    axis = x.rank if node["axis"] == x.rank else axis_of(node["axis"], x.rank)
    return layout.regroup(b, x, [range(axis), range(axis, x.rank)])


def _without_axes(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    if all(x.shape[axis] == 1 for axis in axes):
        return layout.regroup(b, x, [[axis] for axis in range(x.rank) if axis not in axes])
    return b.emit("SQUEEZE", x, squeeze_dims=axes)


def _squeeze(b: Builder, node: Node) -> Value:
    x = movable(b, node.inputs[0])
    return _without_axes(
        b, x, axes_of(node["axis"], x.rank) or [i for i, size in enumerate(x.shape) if size == 1]
    )


def _unsqueeze(b: Builder, node: Node) -> Value:
    x = movable(b, node.inputs[0])
    return layout.with_new_axes(b, x, axes_of(node["axis"], x.rank + len(node["axis"])))


def _expand_dims(b: Builder, node: Node) -> Value:
    x = movable(b, node.inputs[0])
    return layout.with_new_axes(b, x, [axis_of(known_integer(b, node.inputs[1], "the axis"), x.rank + 1)])


def _transpose(b: Builder, node: Node) -> Value:
    x, order = movable(b, node.inputs[0]), known_integers(b, node.inputs[1], "the permutation")
    if len(order) != x.rank:
        raise ShapeError(f"the permutation {order} must name each of {x.rank} axes")
    return layout.transpose(b, x, axes_of(order, x.rank))


def _concat(b: Builder, node: Node) -> Value:
    parts = alike(b, list(node.inputs), node.target)
    axis = axis_of(node["axis"], parts[0].rank)
    return b.emit("CONCATENATION", *parts, axis=axis) if len(parts) > 1 else parts[0]


def _stack(b: Builder, node: Node) -> Value:
    parts = alike(b, list(node.inputs), node.target)
    return b.emit("PACK", *parts, values_count=len(parts), axis=axis_of(node["axis"], parts[0].rank + 1))


def _unstack(b: Builder, node: Node) -> list[Value]:
    x, count = movable(b, node.inputs[0]), len(node.targets)
    axis = axis_of(node["axis"], x.rank)
    if differ(x.shape[axis], count):
        raise ShapeError(f"axis {axis} of {x.shape} makes {x.shape[axis]} outputs, not {count}")
    return [_without_axes(b, part, [axis]) for part in layout.split(b, x, axis, count)]


def _split(b: Builder, node: Node) -> list[Value]:
    x, count = movable(b, node.inputs[0]), len(node.targets)
    axis, encodings = integers(axis_of(node["axis"], x.rank)), [x.encoding] * count
    if node["output_num"] not in (None, count) or len(node["size_splits"]) not in (0, count):
        raise ShapeError(f"output_num and size_splits must agree with its {count} outputs")
    if node["size_splits"]:
        return b.emit_many("SPLIT_V", [x, integers(node["size_splits"]), axis], encodings, num_splits=count)
    return b.emit_many("SPLIT", [axis, x], encodings, num_splits=count) if count > 1 else [x]


def _slice(b: Builder, node: Node) -> Value:
    x, begin, size = movable(b, node.inputs[0]), *node.inputs[1:]
    if node["axes"] is None:
        return b.emit("SLICE", x, index_vector(b, begin, "begin"), index_vector(b, size, "size"))
    starts = _spread_over(node["axes"], known_integers(b, begin, "with axes, begin"), x.rank, 0)
    return b.emit(
        "SLICE", x, starts, _spread_over(node["axes"], known_integers(b, size, "with axes, size"), x.rank, -1)
    )


def _strided_slice(b: Builder, node: Node) -> Value:
    """Gives TFLite one subscript for each axis, since it misreads or crashes on some ellipses."""
    x = movable(b, node.inputs[0])
    bounds = [index_vector(b, value, "begin, end and strides") for value in node.inputs[1:]]
    (count,) = agree(agree(bounds[0].shape, bounds[1].shape), bounds[2].shape)
    sources, new_axes = _subscripts_by_axis(node, count, x.rank)

    def mask(tag: str, *, whole_axes: bool) -> int:
        bits = (whole_axes if source == count else node[tag] >> source & 1 for source in sources)
        return sum(bit << axis for axis, bit in enumerate(bits))

    if x.rank:
        x = b.emit(
            "STRIDED_SLICE",
            x,
            *(_picked(b, bound, sources) for bound in bounds),
            begin_mask=mask("begin_mask", whole_axes=True),
            end_mask=mask("end_mask", whole_axes=True),
            shrink_axis_mask=mask("shrink_axis_mask", whole_axes=False),
        )
    return layout.with_new_axes(b, x, new_axes)


def _subscripts_by_axis(node: Node, count: int, rank: int) -> tuple[list[int], list[int]]:
    """The subscript that cuts each axis, or `count` if none does; and where the result has new axes."""
    if count > 31:
        raise ShapeError(f"the masks have no bits for {count} subscripts")
    ellipses = [i for i in range(count) if node["ellipsis_mask"] >> i & 1]
    cutting = [i for i in range(count) if i not in ellipses and not node["new_axis_mask"] >> i & 1]
    if len(ellipses) > 1 or len(cutting) > rank:
        raise ShapeError(f"there are too many subscripts or ellipses for {rank} dimensions")
    whole, at = [count] * (rank - len(cutting)), ellipses[0] if ellipses else count
    items = [*range(at), *whole, *range(at + 1, count)]
    kept = [i for i in items if not (i in cutting and node["shrink_axis_mask"] >> i & 1)]
    cuts = {*cutting, count}
    return [i for i in items if i in cuts], [axis for axis, i in enumerate(kept) if i not in cuts]


def _picked(b: Builder, bounds: Value, sources: list[int]) -> Value:
    """Elements of a vector, where the position after its last holds a 1."""
    if bounds.array is not None:
        return integers(np.append(bounds.array, 1)[sources])
    return b.emit("GATHER", layout.vector(b, [bounds, 1]), integers(sources))


def _crop(b: Builder, node: Node) -> Value:
    x, window = movable(b, node.inputs[0]), known_integers(b, node.inputs[1], "the shape")
    axes = tuple(range(axis_of(node["axis"], x.rank), x.rank))
    if len(window) != x.rank:
        raise ShapeError(f"the shape {window} must have {x.rank} sizes")
    offsets = node["offset"] * len(axes) if len(node["offset"]) == 1 else node["offset"]
    return b.emit(
        "SLICE", x, _spread_over(axes, offsets, x.rank, 0), _spread_over(axes, window[axes[0] :], x.rank, -1)
    )


def _pad(b: Builder, node: Node) -> Value:
    (x,), mode = alike(b, [node.inputs[0]], node.target), node["padding_mode"]
    amounts = layout.reshape(b, index_vector(b, node.inputs[1], "the paddings"), (x.rank, 2))
    if mode == "constant":
        return layout.pad(b, x, amounts, float(node["constant_value"]))
    # TFLite's kernel trusts the amounts, and reads outside the tensor if they are too large.
    for position, amount in enumerate(known_integers(b, amounts, "the paddings")):
        size = x.shape[position // 2]
        if amount and size is UNKNOWN:
            raise NoLoweringError(f"the mode {mode!r} cannot pad a dynamic axis")
        if amount > size - (mode == "reflect"):
            raise ShapeError(f"the mode {mode!r} cannot add {amount} to a size of {size}")
    return b.emit("MIRROR_PAD", x, amounts, mode=mode.upper())


def _tile(b: Builder, node: Node) -> Value:
    x = movable(b, node.inputs[0])
    if node["dims"] is not None:
        counts = known_integers(b, node.inputs[1], "with dims, the multiples")
        return b.emit("TILE", x, _spread_over(node["dims"], counts, x.rank, 1))
    multiples = index_vector(b, node.inputs[1], "the multiples")
    (length,) = of_rank(multiples.shape, 1)
    return b.emit("TILE", layout.with_new_axes(b, x, range(length - x.rank)), multiples)


RECIPES: dict[str, Recipe] = {
    "BROADCAST_TO": lambda b, node: b.emit(
        "BROADCAST_TO", movable(b, node.inputs[0]), integers(node["shape"])
    ),
    "CONCAT": _concat,
    "CROP": _crop,
    "EXPAND_DIMS": _expand_dims,
    "FLATTEN": _flatten,
    "PAD": _pad,
    "RESHAPE": _reshape,
    "SLICE": _slice,
    "SPLIT": _split,
    "SQUEEZE": _squeeze,
    "STACK": _stack,
    "STRIDED_SLICE": _strided_slice,
    "TILE": _tile,
    "TRANSPOSE": _transpose,
    "UNSQUEEZE": _unsqueeze,
    "UNSTACK": _unstack,
}
