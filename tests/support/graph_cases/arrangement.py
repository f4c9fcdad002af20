"""Operations that move, pick or make elements."""

import math

import numpy as np

from tests.support.graph_cases.draw import Case, Weights, fixed


def sizes(values):
    """An operand of sizes, which may also arrive at run time."""
    return Weights(np.array(values, np.int32))


def reshape(draw):
    x = draw.data(draw.shape())
    shape = [int(size) for size in draw.rng.permutation([*x.shape[2:], math.prod(x.shape[:2])])]
    if draw.flag():
        shape[draw.axis(len(shape))] = -1
    return Case([x, sizes(shape)], lambda x, _: x.reshape(shape))


def flatten(draw):
    x = draw.data(draw.shape())
    axis = draw.integer(-x.ndim, x.ndim)
    return Case([x], lambda x: x.reshape(math.prod(x.shape[:axis]), -1), {"axis": axis})


def squeeze(draw):
    shape = draw.shape()
    axes = draw.axes(len(shape))
    x = draw.data([1 if axis in axes or axis - len(shape) in axes else n for axis, n in enumerate(shape)])
    if draw.flag():
        return Case([x], np.squeeze, fixed_axes=range(x.ndim))
    return Case([x], lambda x: x.squeeze(tuple(axes)), {"axis": axes})


def unsqueeze(draw):
    rank = draw.integer(1, 5)
    axes = draw.axes(rank)
    return Case(
        [draw.data(draw.integers(rank - len(axes), 1, 4))], lambda x: np.expand_dims(x, axes), {"axis": axes}
    )


def expand_dims(draw):
    x = draw.data(draw.shape(0, 4))
    axis = draw.axis(x.ndim + 1)
    return Case([x, fixed(axis)], lambda x, _: np.expand_dims(x, axis))


def transpose(draw):
    x = draw.data(draw.shape())
    return Case([x, fixed(draw.rng.permutation(x.ndim))], np.transpose)


def concat(draw):
    x = draw.data(draw.shape())
    axis = draw.axis(x.ndim)
    shapes = [list(x.shape) for _ in range(draw.integer(0, 3))]
    for shape in shapes:
        shape[axis] = draw.integer(1, 3)
    others = [draw.numbers(shape, x.dtype.name) for shape in shapes]
    return Case([x, *others], lambda *parts: np.concatenate(parts, axis), {"axis": axis})


def stack(draw):
    x = draw.data(draw.shape(0, 4))
    axis, others = (
        draw.axis(x.ndim + 1),
        [draw.numbers(x.shape, x.dtype.name) for _ in range(draw.integer(0, 3))],
    )
    return Case([x, *others], lambda *parts: np.stack(parts, axis), {"axis": axis})


def unstack(draw):
    x = draw.data(draw.shape())
    axis = draw.axis(x.ndim)
    return Case([x], lambda x: list(np.moveaxis(x, axis, 0)), {"axis": axis})


def split(draw):
    shape, count, even = list(draw.shape()), draw.integer(1, 3), draw.flag()
    axis, parts = draw.axis(len(shape)), [2] * count if even else draw.integers(count, 1, 3)
    shape[axis] = sum(parts)
    attributes = (
        {"output_num": count} if even else {"size_splits": [*parts[:-1], draw.choice([-1, parts[-1]])]}
    )
    return Case(
        [draw.data(shape)], lambda x: np.split(x, np.cumsum(parts)[:-1], axis), {"axis": axis, **attributes}
    )


def windows_of(draw, shape):
    starts = [draw.integer(0, size - 1) for size in shape]
    return starts, [draw.integer(1, size - start) for size, start in zip(shape, starts, strict=True)]


def cut(x, axes, starts, lengths):
    for axis, start, length in zip(axes, starts, lengths, strict=True):
        x = x.take(range(start, x.shape[axis] if length < 0 else start + length), axis)
    return x


def slice_(draw):
    x, some = draw.data(draw.shape()), draw.flag()
    axes = draw.axes(x.ndim) if some else range(x.ndim)
    starts, lengths = windows_of(draw, [x.shape[axis] for axis in axes])
    lengths = [draw.choice([length, length, -1]) for length in lengths]
    operand = fixed if some else sizes
    inputs = [x, operand(starts), operand(lengths)]
    return Case(inputs, lambda x, *_: cut(x, axes, starts, lengths), {"axes": axes} if some else {})


def crop(draw):
    x = draw.data(draw.shape())
    axis = draw.integer(0, x.ndim - 1)
    starts, lengths = windows_of(draw, x.shape[axis:])
    if draw.flag():
        starts = [min(starts)] * len(starts)
    attributes = {"axis": axis, "offset": starts[0] if len(set(starts)) == 1 else starts}
    window = fixed([*x.shape[:axis], *lengths])
    return Case([x, window], lambda x, _: cut(x, range(axis, x.ndim), starts, lengths), attributes)


def subscript(draw, size):
    if draw.integer(0, 3) == 0:
        return draw.axis(size)
    while True:
        start, stop = (draw.choice([None, draw.integer(-size - 1, size + 1)]) for _ in range(2))
        item = slice(start, stop, draw.choice([1, 1, 2, -1, -2]))
        if range(size)[item]:
            return item


def strided_slice(draw):
    x = draw.data(draw.shape(1, 4))
    items = [subscript(draw, size) for size in x.shape]
    if draw.flag():
        first = draw.integer(0, x.ndim)
        items[first : draw.integer(first, x.ndim)] = [...]
    else:
        del items[draw.integer(1, x.ndim) :]
    if draw.flag():
        items.insert(draw.integer(0, len(items)), None)
    tests = {
        "begin_mask": lambda item: isinstance(item, slice) and item.start is None,
        "end_mask": lambda item: isinstance(item, slice) and item.stop is None,
        "ellipsis_mask": lambda item: item is ...,
        "new_axis_mask": lambda item: item is None,
        "shrink_axis_mask": lambda item: isinstance(item, int),
    }
    masks = {tag: sum(test(item) << i for i, item in enumerate(items)) for tag, test in tests.items()}
    rows = [
        (item.start or 0, item.stop or 0, item.step)
        if isinstance(item, slice)
        else (item if isinstance(item, int) else 0, 0, 1)
        for item in items
    ]
    return Case([x, *map(sizes, zip(*rows, strict=True))], lambda x, *_: x[tuple(items)], masks)


def pad(draw):
    x, mode = draw.data(draw.shape()), draw.choice(["constant", "constant", "reflect", "symmetric"])
    if mode == "constant":
        amounts, value = [draw.integers(2, 0, 2) for _ in x.shape], draw.integer(0, 1)
        return Case(
            [x, sizes(amounts)],
            lambda x, _: np.pad(x, amounts, constant_values=value),
            {"constant_value": value},
        )
    amounts = [draw.integers(2, 0, size - (mode == "reflect")) for size in x.shape]
    return Case(
        [x, fixed(amounts)], lambda x, _: np.pad(x, amounts, mode), {"padding_mode": mode}, range(x.ndim)
    )


def tile(draw):
    x = draw.data(draw.shape(1, 3))
    if draw.flag():
        return Case([x, sizes(draw.integers(x.ndim + draw.flag(), 1, 3))], np.tile)
    axes, counts = draw.axes(x.ndim), np.ones(x.ndim, int)
    counts[axes] = draw.integers(len(axes), 1, 3)
    return Case([x, fixed(counts[axes])], lambda x, _: np.tile(x, counts), {"dims": axes})


def broadcast_to(draw):
    shape = draw.shape()
    return Case([draw.data(draw.broadcastable(shape))], lambda x: np.broadcast_to(x, shape), {"shape": shape})


def gather(draw):
    x = draw.data(draw.shape(1, 4))
    axis = draw.axis(x.ndim)
    indices = draw.numbers(draw.shape(0, 2), draw.choice(["int32", "int64"]), 0, x.shape[axis] - 1)
    return Case([x, indices, fixed([axis])], lambda x, indices, _: x.take(indices, axis))


def positions(draw, shape, rows):
    return np.stack([draw.numbers(rows, "int32", 0, size - 1) for size in shape], -1)


def gather_nd(draw):
    x = draw.data(draw.shape(1, 4))
    indices = positions(draw, x.shape[: draw.integer(1, x.ndim)], draw.shape(0, 2))
    return Case([x, Weights(indices)], lambda x, indices: x[tuple(np.moveaxis(indices, -1, 0))])


def scattered(indices, updates, shape):
    result = np.zeros(shape, updates.dtype)
    np.add.at(result, tuple(np.moveaxis(indices, -1, 0)), updates)
    return result


def scatter_nd(draw):
    shape, rows = draw.shape(1, 3), draw.shape(1, 2)
    depth = draw.integer(1, len(shape))
    indices = positions(draw, shape[:depth], rows)
    updates = draw.numbers(indices.shape[:-1] + shape[depth:], draw.dtype())
    return Case([Weights(indices), updates, sizes(shape)], scattered)


def sparse_to_dense(draw):
    shape = draw.shape(2, 2)
    indices = np.unique(positions(draw, shape, (4,)), axis=0)
    return Case([Weights(indices), draw.numbers(len(indices), draw.dtype()), sizes(shape)], scattered)


def one_hot(draw):
    depth, dtype = draw.integer(1, 5), draw.dtype()
    indices = draw.numbers(draw.shape(0, 3), "int32", -1, depth)
    axis = draw.axis(indices.ndim + 1)

    def oracle(indices, _, on, off):
        return np.moveaxis(np.where(indices[..., None] == np.arange(depth), on, off), -1, axis)

    values = [Weights(draw.numbers(draw.choice([(), (1,)]), dtype), None) for _ in range(2)]
    return Case([indices, fixed(depth), *values], oracle, {"axis": axis})


def fill(draw):
    return Case([draw.data(()), sizes(draw.shape())], lambda value, shape: np.full(shape, value))


def constant_of_shape(draw):
    dtype, value = draw.dtype("int32", "int64", "uint8", "bool"), draw.integer(0, 3)
    named = {} if dtype == "float32" else {"data_type": dtype}
    return Case([sizes(draw.shape())], lambda shape: np.full(shape, value, dtype), {"value": value, **named})


def range_(draw):
    start, delta, dtype = draw.integer(-5, 5), draw.choice([1, 2, -3]), draw.dtype("int32", "int64")
    limit = start + draw.integer(1, 9) * (1 if delta > 0 else -1)
    attributes = {"start": start, "limit": limit, "delta": delta}
    return Case([draw.floats(2)][: draw.flag()], lambda *_: np.arange(start, limit, delta, dtype), attributes)


GENERATORS = {
    "BROADCAST_TO": broadcast_to,
    "CONCAT": concat,
    "CONSTANT_OF_SHAPE": constant_of_shape,
    "CROP": crop,
    "EXPAND_DIMS": expand_dims,
    "FILL": fill,
    "FLATTEN": flatten,
    "GATHER": gather,
    "GATHER_ND": gather_nd,
    "ONE_HOT": one_hot,
    "PAD": pad,
    "RANGE": range_,
    "RANK": lambda draw: Case([draw.data(draw.shape(0))], lambda x: np.int32(x.ndim)),
    "RESHAPE": reshape,
    "SCATTER_ND": scatter_nd,
    "SHAPE": lambda draw: Case([draw.data(draw.shape())], lambda x: np.array(x.shape, np.int32)),
    "SLICE": slice_,
    "SPARSE_TO_DENSE": sparse_to_dense,
    "SPLIT": split,
    "SQUEEZE": squeeze,
    "STACK": stack,
    "STRIDED_SLICE": strided_slice,
    "TILE": tile,
    "TRANSPOSE": transpose,
    "UNSQUEEZE": unsqueeze,
    "UNSTACK": unstack,
}
