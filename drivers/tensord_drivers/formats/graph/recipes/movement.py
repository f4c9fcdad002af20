"""Operations that reshape, join, cut or repeat tensors."""

import math
from collections.abc import Sequence

import numpy as np

from tensord_drivers.formats import layout
from tensord_drivers.formats.builder import GraphBuilder, Operand, integers
from tensord_drivers.formats.graph.call import GraphOperation, GraphRecipe
from tensord_drivers.formats.graph.encodings import alike, known_integer, known_integers, movable, to_index
from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import MalformedError, UnsupportedOperationError
from tensord_drivers.model.sizes import UNKNOWN, agree, axes_of, axis_of, differ, is_known, of_rank


def index_vector(b: GraphBuilder, x: Operand, what: str) -> Operand:
    """A list of sizes or positions, which may be computed at run time."""
    index = to_index(b, x, what)
    if not is_known(index.shape):
        raise UnsupportedOperationError(f"{what} must have a fixed length")
    return layout.reshape(b, index, (math.prod(index.shape),))


def _spread_over(axes: tuple[int, ...], values: tuple[int, ...], rank: int, default: int) -> Operand:
    """A value for every axis, from values for some."""
    if len(values) != len(axes):
        raise MalformedError(f"{values} must have one value for each of the axes {axes}")
    given = dict(zip(axes_of(axes, rank), values, strict=True))
    return integers([given.get(axis, default) for axis in range(rank)])


def _reshape(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, shape = movable(b, call.inputs[0]), index_vector(b, call.inputs[1], "the shape")
    if shape.array is None or shape.elements is None:
        return b.emit(ops.Reshape(), x, shape)
    return layout.reshape(b, x, shape.elements)


def _flatten(b: GraphBuilder, call: GraphOperation) -> Operand:
    x = movable(b, call.inputs[0])
    axis = x.rank if call["axis"] == x.rank else axis_of(call["axis"], x.rank)
    return layout.regroup(b, x, [range(axis), range(axis, x.rank)])


def _without_axes(b: GraphBuilder, x: Operand, axes: Sequence[int]) -> Operand:
    if all(x.shape[axis] == 1 for axis in axes):
        return layout.regroup(b, x, [[axis] for axis in range(x.rank) if axis not in axes])
    return b.emit(ops.Squeeze(tuple(axes)), x)


def _squeeze(b: GraphBuilder, call: GraphOperation) -> Operand:
    x = movable(b, call.inputs[0])
    return _without_axes(
        b, x, axes_of(call["axis"], x.rank) or [i for i, size in enumerate(x.shape) if size == 1]
    )


def _unsqueeze(b: GraphBuilder, call: GraphOperation) -> Operand:
    x = movable(b, call.inputs[0])
    return layout.with_new_axes(b, x, axes_of(call["axis"], x.rank + len(call["axis"])))


def _expand_dims(b: GraphBuilder, call: GraphOperation) -> Operand:
    x = movable(b, call.inputs[0])
    return layout.with_new_axes(b, x, [axis_of(known_integer(b, call.inputs[1], "the axis"), x.rank + 1)])


def _transpose(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, order = movable(b, call.inputs[0]), known_integers(b, call.inputs[1], "the permutation")
    if len(order) != x.rank:
        raise MalformedError(f"the permutation {order} must name each of {x.rank} axes")
    return layout.transpose(b, x, axes_of(order, x.rank))


def _concat(b: GraphBuilder, call: GraphOperation) -> Operand:
    parts = alike(b, list(call.inputs), call.target)
    axis = axis_of(call["axis"], parts[0].rank)
    return b.emit(ops.Concatenate(axis), *parts) if len(parts) > 1 else parts[0]


def _stack(b: GraphBuilder, call: GraphOperation) -> Operand:
    parts = alike(b, list(call.inputs), call.target)
    return b.emit(ops.Pack(axis_of(call["axis"], parts[0].rank + 1)), *parts)


def _unstack(b: GraphBuilder, call: GraphOperation) -> list[Operand]:
    x, count = movable(b, call.inputs[0]), len(call.targets)
    axis = axis_of(call["axis"], x.rank)
    if differ(x.shape[axis], count):
        raise MalformedError(f"axis {axis} of {x.shape} makes {x.shape[axis]} outputs, not {count}")
    return [_without_axes(b, part, [axis]) for part in layout.split(b, x, axis, count)]


def _split(b: GraphBuilder, call: GraphOperation) -> list[Operand]:
    x, count = movable(b, call.inputs[0]), len(call.targets)
    axis, encodings = integers(axis_of(call["axis"], x.rank)), [x.encoding] * count
    if call["output_num"] not in (None, count) or len(call["size_splits"]) not in (0, count):
        raise MalformedError(f"output_num and size_splits must agree with its {count} outputs")
    if call["size_splits"]:
        return b.emit_many(ops.Split(), [x, integers(call["size_splits"]), axis], encodings)
    return b.emit_many(ops.EvenSplit(), [axis, x], encodings) if count > 1 else [x]


def _slice(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, begin, size = movable(b, call.inputs[0]), *call.inputs[1:]
    if call["axes"] is None:
        return b.emit(ops.Slice(), x, index_vector(b, begin, "begin"), index_vector(b, size, "size"))
    starts = _spread_over(call["axes"], known_integers(b, begin, "with axes, begin"), x.rank, 0)
    return b.emit(
        ops.Slice(),
        x,
        starts,
        _spread_over(call["axes"], known_integers(b, size, "with axes, size"), x.rank, -1),
    )


def _strided_slice(b: GraphBuilder, call: GraphOperation) -> Operand:
    """Gives TFLite one subscript for each axis, since it misreads or crashes on some ellipses."""
    x = movable(b, call.inputs[0])
    bounds = [index_vector(b, value, "begin, end and strides") for value in call.inputs[1:]]
    (count,) = agree(agree(bounds[0].shape, bounds[1].shape), bounds[2].shape)
    sources, new_axes = _subscripts_by_axis(call, count, x.rank)

    def mask(tag: str, *, whole_axes: bool) -> int:
        bits = (whole_axes if source == count else call[tag] >> source & 1 for source in sources)
        return sum(bit << axis for axis, bit in enumerate(bits))

    if x.rank:
        operator = ops.StridedSlice(
            begin_mask=mask("begin_mask", whole_axes=True),
            end_mask=mask("end_mask", whole_axes=True),
            shrink_axis_mask=mask("shrink_axis_mask", whole_axes=False),
        )
        x = b.emit(operator, x, *(_picked(b, bound, sources) for bound in bounds))
    return layout.with_new_axes(b, x, new_axes)


def _subscripts_by_axis(call: GraphOperation, count: int, rank: int) -> tuple[list[int], list[int]]:
    """The subscript that cuts each axis, or `count` if none does; and where the result has new axes."""
    if count > 31:
        raise MalformedError(f"the masks have no bits for {count} subscripts")
    ellipses = [i for i in range(count) if call["ellipsis_mask"] >> i & 1]
    cutting = [i for i in range(count) if i not in ellipses and not call["new_axis_mask"] >> i & 1]
    if len(ellipses) > 1 or len(cutting) > rank:
        raise MalformedError(f"there are too many subscripts or ellipses for {rank} dimensions")
    whole, at = [count] * (rank - len(cutting)), ellipses[0] if ellipses else count
    items = [*range(at), *whole, *range(at + 1, count)]
    kept = [i for i in items if not (i in cutting and call["shrink_axis_mask"] >> i & 1)]
    cuts = {*cutting, count}
    return [i for i in items if i in cuts], [axis for axis, i in enumerate(kept) if i not in cuts]


def _picked(b: GraphBuilder, bounds: Operand, sources: list[int]) -> Operand:
    """Elements of a vector, where the position after its last holds a 1."""
    if bounds.array is not None:
        return integers(np.append(bounds.array, 1)[sources])
    return b.emit(ops.Gather(), layout.vector(b, [bounds, 1]), integers(sources))


def _crop(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, window = movable(b, call.inputs[0]), known_integers(b, call.inputs[1], "the shape")
    axes = tuple(range(axis_of(call["axis"], x.rank), x.rank))
    if len(window) != x.rank:
        raise MalformedError(f"the shape {window} must have {x.rank} sizes")
    offsets = call["offset"] * len(axes) if len(call["offset"]) == 1 else call["offset"]
    return b.emit(
        ops.Slice(),
        x,
        _spread_over(axes, offsets, x.rank, 0),
        _spread_over(axes, window[axes[0] :], x.rank, -1),
    )


def _pad(b: GraphBuilder, call: GraphOperation) -> Operand:
    (x,), mode = alike(b, [call.inputs[0]], call.target), call["padding_mode"]
    amounts = layout.reshape(b, index_vector(b, call.inputs[1], "the paddings"), (x.rank, 2))
    if mode == "constant":
        return layout.pad(b, x, amounts, float(call["constant_value"]))
    # TFLite's kernel trusts the amounts, and reads outside the tensor if they are too large.
    for position, amount in enumerate(known_integers(b, amounts, "the paddings")):
        size = x.shape[position // 2]
        if amount and size is UNKNOWN:
            raise UnsupportedOperationError(f"the mode {mode!r} cannot pad a dynamic axis")
        if amount > size - (mode == "reflect"):
            raise MalformedError(f"the mode {mode!r} cannot add {amount} to a size of {size}")
    return b.emit(ops.MirrorPad(mode.upper()), x, amounts)


def _tile(b: GraphBuilder, call: GraphOperation) -> Operand:
    x = movable(b, call.inputs[0])
    if call["dims"] is not None:
        counts = known_integers(b, call.inputs[1], "with dims, the multiples")
        return b.emit(ops.Tile(), x, _spread_over(call["dims"], counts, x.rank, 1))
    multiples = index_vector(b, call.inputs[1], "the multiples")
    (length,) = of_rank(multiples.shape, 1)
    return b.emit(ops.Tile(), layout.with_new_axes(b, x, range(length - x.rank)), multiples)


RECIPES: dict[str, GraphRecipe] = {
    "BROADCAST_TO": lambda b, call: b.emit(
        ops.BroadcastTo(), movable(b, call.inputs[0]), integers(call["shape"])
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
