"""Operators that reshape, join, cut or repeat tensors."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from tensord_drivers.model.operators.base import ANY_NUMBER, Array, Identity, Operands, Operator
from tensord_drivers.model.refusals import MalformedError, require
from tensord_drivers.model.sizes import (
    UNKNOWN,
    agree,
    axes_of,
    axis_of,
    broadcast,
    differ,
    exact_div,
    inserted,
    is_known,
    of_rank,
    replaced,
)
from tensord_shm.specs import Shape

Subscript = slice | int | None


class Reshape(Identity, frozen=True):
    """(x, shape), in which one size may be -1. Without a vector as its second input, `new_shape` serves."""

    arity = (1, 2)
    sizing = (1,)

    new_shape: Shape = ()

    def shape(self, op: Operands) -> Shape:
        wanted = op.integers(1) if len(op.shapes) > 1 and len(op.shapes[1]) == 1 else self.new_shape
        count = math.prod(op.shapes[0])
        free = [axis for axis, size in enumerate(wanted) if size < 0]
        rest = math.prod(size for size in wanted if not size < 0)
        if not free and not differ(count, rest):
            return wanted
        if len(free) != 1 or wanted[free[0]] != -1 or rest < 1 or count % rest > 0:
            raise MalformedError(f"cannot reshape {op.shapes[0]} to {wanted}")
        return replaced(wanted, free[0], count // rest)


class Squeeze(Identity, frozen=True):
    axes: tuple[int, ...] = ()
    """Without any, all those of size 1."""

    def shape(self, op: Operands) -> Shape:
        x = op.shapes[0]
        axes = {axis_of(axis, len(x)) for axis in self.axes}
        require(not any(differ(x[i], 1) for i in axes), f"the axes {sorted(axes)} of {x} must have size 1")
        require(axes or is_known(x), "its result's rank depends on sizes that are not known")
        return tuple(size for axis, size in enumerate(x) if (axis not in axes if axes else size != 1))


class ExpandDims(Identity, frozen=True):
    """(x, axis)"""

    arity = (2, 2)
    sizing = (1,)

    def shape(self, op: Operands) -> Shape:
        return inserted(op.shapes[0], op.integers(1, 1)[0], 1)


class Transpose(Operator, frozen=True):
    """(x, the axis of x for each of the output's)"""

    arity = (2, 2)
    sizing = (1,)

    def order(self, op: Operands) -> tuple[int, ...]:
        return axes_of(op.integers(1, len(op.shapes[0])), len(op.shapes[0]))

    def shape(self, op: Operands) -> Shape:
        x = op.shapes[0]
        return tuple(x[axis] for axis in self.order(op)) if is_known(op.integers(1)) else (UNKNOWN,) * len(x)

    def evaluate(self, op: Operands, arrays: Sequence[Array], result: Shape) -> Array:
        return arrays[0].transpose(self.order(op))


class Concatenate(Operator, frozen=True):
    arity = (1, ANY_NUMBER)

    axis: int = 0

    def shape(self, op: Operands) -> Shape:
        result = op.shapes[0]
        axis = axis_of(self.axis, len(result))
        for shape in op.shapes[1:]:
            if len(shape) != len(result) or any(map(differ, replaced(shape, axis), replaced(result, axis))):
                raise MalformedError(
                    f"the shapes {op.shapes[0]} and {shape} may differ only along axis {axis}"
                )
            result = agree(replaced(result, axis, 1), replaced(shape, axis, 1))
        return replaced(result, axis, sum(shape[axis] for shape in op.shapes))

    def evaluate(self, op: Operands, arrays: Sequence[Array], result: Shape) -> Array:
        return np.concatenate(arrays, self.axis)


class Pack(Operator, frozen=True):
    """Stacks its inputs along a new axis."""

    arity = (1, ANY_NUMBER)

    axis: int = 0

    def shape(self, op: Operands) -> Shape:
        return inserted(functools.reduce(agree, op.shapes), self.axis, len(op.shapes))

    def evaluate(self, op: Operands, arrays: Sequence[Array], result: Shape) -> Array:
        return np.stack(arrays, self.axis)


class Unpack(Operator, frozen=True):
    axis: int = 0

    def shape(self, op: Operands) -> list[Shape]:
        x, count = op.shapes[0], op.output_count
        axis = axis_of(self.axis, len(x))
        require(not differ(x[axis], count), f"axis {axis} of {x} makes {x[axis]} outputs, not {count}")
        return [replaced(x, axis)] * count


class EvenSplit(Operator, frozen=True):
    """(axis, x)"""

    arity = (2, 2)
    sizing = (0,)

    def shape(self, op: Operands) -> list[Shape]:
        x, count = op.shapes[1], op.output_count
        axis = axis_of(op.integers(0, 1)[0], len(x))
        return [replaced(x, axis, exact_div(x[axis], count, f"the size of axis {axis}"))] * count


class Split(Operator, frozen=True):
    """(x, the size of each part, axis). One size may be -1."""

    arity = (3, 3)
    sizing = (1, 2)

    def shape(self, op: Operands) -> list[Shape]:
        x, parts = op.shapes[0], op.integers(1, op.output_count)
        axis = axis_of(op.integers(2, 1)[0], len(x))
        left = x[axis] - sum(size for size in parts if not size < 0)
        free = [size for size in parts if size < 0]
        if free not in ([], [-1]) or left < 0 or (left > 0 and not free):
            raise MalformedError(f"the parts {parts} do not add up to the size {x[axis]}")
        return [replaced(x, axis, left if size < 0 else size) for size in parts]


class Slice(Operator, frozen=True):
    """(x, starts, lengths). A length of -1 reaches the end."""

    arity = (3, 3)
    sizing: ClassVar[tuple[int, ...]] = (1, 2)

    def subscripts(self, op: Operands) -> list[Subscript]:
        """As numpy takes them, with one that is not None for each axis of the input."""
        bounds = zip(op.integers(1), op.integers(2), strict=True)
        return [slice(start, None if length < 0 else start + length) for start, length in bounds]

    def shape(self, op: Operands) -> Shape:
        x = op.shapes[0]
        starts, lengths = op.integers(1, len(x)), op.integers(2, len(x))
        result = []
        for size, start, length in zip(x, starts, lengths, strict=True):
            if start < 0 or length < -1 or start + (0 if length < 0 else length) > size:
                raise MalformedError(f"a slice of {lengths} from {starts} does not lie within {x}")
            result.append(size - start if length < 0 else length)
        return tuple(result)

    def evaluate(self, op: Operands, arrays: Sequence[Array], result: Shape) -> Array:
        return arrays[0][(*self.subscripts(op), ...)]


class StridedSlice(Slice, frozen=True):
    """(x, starts, stops, steps). Bit i of a mask is about subscript i."""

    arity = (4, 4)
    sizing = (1, 2, 3)

    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0
    offset: bool = False
    """Whether the stops count from the starts."""

    def subscripts(self, op: Operands) -> list[Subscript]:
        starts = op.integers(1)
        stops, steps = op.integers(2, len(starts)), op.integers(3, len(starts))
        items: list[Subscript] = []
        ellipses = []
        for i, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
            open_start, open_end = self.begin_mask >> i & 1, self.end_mask >> i & 1
            if self.ellipsis_mask >> i & 1:
                ellipses.append(len(items))
            elif self.new_axis_mask >> i & 1:
                items.append(None)
            elif step == 0:
                raise MalformedError("a stride must not be 0")
            elif self.shrink_axis_mask >> i & 1:
                items.append(0 if open_start else start)
            else:
                stop = start + stop if self.offset else stop
                items.append(slice(None if open_start else start, None if open_end else stop, step))
        missing = len(op.shapes[0]) - sum(item is not None for item in items)
        if missing < 0 or len(ellipses) > 1:
            raise MalformedError(f"there are too many subscripts or ellipses for the shape {op.shapes[0]}")
        at = ellipses[0] if ellipses else len(items)
        return [*items[:at], *[slice(None)] * missing, *items[at:]]

    def shape(self, op: Operands) -> Shape:
        sizes = iter(op.shapes[0])
        result = []
        for item in self.subscripts(op):
            size = 1 if item is None else next(sizes)
            if isinstance(item, slice):
                known = is_known((size, item.start, item.stop, item.step))
                result.append(len(range(size)[item]) if known else UNKNOWN)
            elif item is None:
                result.append(1)
            elif item >= size or item + size < 0:
                raise MalformedError(f"there is no index {item} in an axis of size {size}")
        return tuple(result)


class Pad(Operator, frozen=True):
    """(x, what to add before and after each axis, the filling). That is zero unless given."""

    arity = (2, 3)
    sizing = (1,)

    def shape(self, op: Operands) -> Shape:
        x = op.shapes[0]
        amounts = op.integers(1, 2 * len(x))
        require(not any(amount < 0 for amount in amounts), f"the paddings {amounts} must not be negative")
        return tuple(size + amounts[2 * axis] + amounts[2 * axis + 1] for axis, size in enumerate(x))


class MirrorPad(Pad, frozen=True):
    mode: Literal["REFLECT", "SYMMETRIC"] = "REFLECT"


class Tile(Operator, frozen=True):
    """(x, how often along each axis)"""

    arity = (2, 2)
    sizing = (1,)

    def shape(self, op: Operands) -> Shape:
        x = op.shapes[0]
        return tuple(size * times for size, times in zip(x, op.integers(1, len(x)), strict=True))

    def evaluate(self, op: Operands, arrays: Sequence[Array], result: Shape) -> Array:
        return np.tile(arrays[0], op.integers(1))


class BroadcastTo(Operator, frozen=True):
    """(x, shape)"""

    arity = (2, 2)
    sizing = (1,)

    keeps_larger: bool = False
    """Whether the shape broadcasts against x too, and so may have a 1 or nothing for an axis of x."""

    def shape(self, op: Operands) -> Shape:
        result = broadcast(op.shapes[0], op.integers(1))
        return result if self.keeps_larger else agree(op.integers(1), result)

    def evaluate(self, op: Operands, arrays: Sequence[Array], result: Shape) -> Array:
        return np.broadcast_to(arrays[0], result)


class Reverse(Operator, frozen=True):
    """(x, axes)"""

    arity = (2, 2)


class DepthToSpace(Operator, frozen=True):
    block_size: int = 1

    def shape(self, op: Operands) -> Shape:
        (n, h, w, c), block = of_rank(op.shapes[0], 4), self.block_size
        return n, h * block, w * block, exact_div(c, block * block, "the number of channels")


class SpaceToDepth(Operator, frozen=True):
    block_size: int = 1

    def shape(self, op: Operands) -> Shape:
        (n, h, w, c), block = of_rank(op.shapes[0], 4), self.block_size
        return n, exact_div(h, block, "the height"), exact_div(w, block, "the width"), c * block * block


class SpaceToBatch(Operator, frozen=True):
    """(x, block sizes, paddings)"""

    arity = (3, 3)
    sizing = (1, 2)

    def shape(self, op: Operands) -> Shape:
        x, blocks = op.shapes[0], op.integers(1)
        pads = op.integers(2, 2 * len(blocks))
        spatial = [
            exact_div(x[1 + i] + pads[2 * i] + pads[2 * i + 1], block, f"the padded size of axis {1 + i}")
            for i, block in enumerate(blocks)
        ]
        return (x[0] * math.prod(blocks), *spatial, *x[1 + len(blocks) :])


class BatchToSpace(Operator, frozen=True):
    """(x, block sizes, crops)"""

    arity = (3, 3)
    sizing = (1, 2)

    def shape(self, op: Operands) -> Shape:
        x, blocks = op.shapes[0], op.integers(1)
        crops = op.integers(2, 2 * len(blocks))
        spatial = [x[1 + i] * block - crops[2 * i] - crops[2 * i + 1] for i, block in enumerate(blocks)]
        return (exact_div(x[0], math.prod(blocks), "the batch size"), *spatial, *x[1 + len(blocks) :])
