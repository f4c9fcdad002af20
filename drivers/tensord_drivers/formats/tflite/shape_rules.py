"""The shapes that each TFLite operator gives its outputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensord_drivers.formats.tflite.sizes import (
    UNKNOWN,
    ShapeError,
    agree,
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
from tensord_shm.specs import Shape

MAX_TRACKED = 256
"""The longest integer tensor whose elements can decide a shape."""


@dataclass(frozen=True)
class Operands:
    shapes: Sequence[Shape]
    """Of each input. An absent one has ()."""
    elements: Sequence[tuple[int, ...] | None]
    """Of each short integer input, as far as they are known before a run."""
    attributes: Mapping[str, Any]
    output_count: int

    def integers(self, index: int, count: int | None = None) -> tuple[int, ...]:
        """An input's elements, of which there must be `count`."""
        length = math.prod(self.shapes[index])
        if not 0 <= length <= MAX_TRACKED or (count is not None and length != count):
            wanted = "a short list of" if count is None else count
            raise ShapeError(f"an operand of the shape {self.shapes[index]} must hold {wanted} integers")
        return self.elements[index] or (UNKNOWN,) * length

    def option(self, name: str) -> Any:
        return self.attributes.get(name, 0)


def _windows(op: Operands, sizes: Shape, kernel: Shape, axes: str = "hw") -> Shape:
    """How many windows fit along each spatial axis."""
    counts = []
    for size, taps, axis in zip(sizes, kernel, axes, strict=True):
        stride = op.option(f"stride_{axis}")
        reach = (taps - 1) * op.attributes.get(f"dilation_{axis}_factor", 1) + 1
        if op.option("padding") != "VALID":
            counts.append(ceil_div(size, stride))
        elif size < reach:
            raise ShapeError(f"a window that spans {reach} does not fit a size of {size}, padding included")
        else:
            counts.append((size - reach) // stride + 1)
    return tuple(counts)


def _conv(op: Operands) -> Shape:
    x, weights = of_rank(op.shapes[0], 4), of_rank(op.shapes[1], 4, "the weights")
    exact_div(x[3], weights[3], "the number of input channels")
    return (x[0], *_windows(op, x[1:3], weights[1:3]), weights[0])


def _depthwise_conv(op: Operands) -> Shape:
    x, weights = of_rank(op.shapes[0], 4), of_rank(op.shapes[1], 4, "the weights")
    exact_div(weights[3], x[3], "the number of output channels")
    return (x[0], *_windows(op, x[1:3], weights[1:3]), weights[3])


def _conv_3d(op: Operands) -> Shape:
    x, weights = of_rank(op.shapes[0], 5), of_rank(op.shapes[1], 5, "the weights")
    return (x[0], *_windows(op, x[1:4], weights[:3], "dhw"), weights[4])


def _pool(op: Operands) -> Shape:
    x = of_rank(op.shapes[0], 4)
    return (x[0], *_windows(op, x[1:3], (op.option("filter_height"), op.option("filter_width"))), x[3])


def _fully_connected(op: Operands) -> Shape:
    x, (units, depth) = op.shapes[0], of_rank(op.shapes[1], 2, "the weights")
    if not op.option("keep_num_dims"):
        return exact_div(math.prod(x), depth, "the number of input elements"), units
    if differ(x[-1], depth):
        raise ShapeError(f"the weights take {depth} values, but the input has {x[-1]}")
    return (*x[:-1], units)


def _batch_matmul(op: Operands) -> Shape:
    a, b = op.shapes
    rows, inner_a = a[:-3:-1] if op.option("adj_x") else a[-2:]
    inner_b, columns = b[:-3:-1] if op.option("adj_y") else b[-2:]
    if differ(inner_a, inner_b):
        raise ShapeError(f"the inner sizes {inner_a} and {inner_b} must be equal")
    return (*broadcast(a[:-2], b[:-2]), rows, columns)


def _reduce(op: Operands) -> Shape:
    x, axes = op.shapes[0], op.integers(1)
    if not is_known(axes):
        return (UNKNOWN,) * (len(x) if op.option("keep_dims") else len(x) - len(axes))
    reduced = {axis_of(axis, len(x)) for axis in axes}
    if op.option("keep_dims"):
        return tuple(1 if axis in reduced else size for axis, size in enumerate(x))
    return tuple(size for axis, size in enumerate(x) if axis not in reduced)


def _top_k(op: Operands) -> Shape:
    x, (k,) = op.shapes[0], op.integers(1, 1)
    if k > x[-1] or k < 1:
        raise ShapeError(f"cannot take the largest {k} of {x[-1]} values")
    return (*x[:-1], k)


def _reshape(op: Operands) -> Shape:
    as_operand = len(op.shapes) > 1 and len(op.shapes[1]) == 1
    wanted = op.integers(1) if as_operand else tuple(op.attributes["new_shape"])
    count = math.prod(op.shapes[0])
    free = [axis for axis, size in enumerate(wanted) if size < 0]
    rest = math.prod(size for size in wanted if not size < 0)
    if not free and not differ(count, rest):
        return wanted
    if len(free) != 1 or wanted[free[0]] != -1 or rest < 1 or count % rest > 0:
        raise ShapeError(f"cannot reshape {op.shapes[0]} to {wanted}")
    return replaced(wanted, free[0], count // rest)


def _squeeze(op: Operands) -> Shape:
    x = op.shapes[0]
    axes = {axis_of(axis, len(x)) for axis in op.attributes.get("squeeze_dims", ())}
    if any(differ(x[axis], 1) for axis in axes):
        raise ShapeError(f"the axes {sorted(axes)} of {x} must have size 1")
    return tuple(size for axis, size in enumerate(x) if (axis not in axes if axes else size != 1))


def _inserted(shape: Shape, axis: int, size: int) -> Shape:
    axis = axis_of(axis, len(shape) + 1)
    return (*shape[:axis], size, *shape[axis:])


def _transpose(op: Operands) -> Shape:
    x = op.shapes[0]
    order = op.integers(1, len(x))
    return tuple(x[axis] for axis in axes_of(order, len(x))) if is_known(order) else (UNKNOWN,) * len(x)


def _concatenation(op: Operands) -> Shape:
    result = op.shapes[0]
    axis = axis_of(op.option("axis"), len(result))
    for shape in op.shapes[1:]:
        if len(shape) != len(result) or any(map(differ, replaced(shape, axis), replaced(result, axis))):
            raise ShapeError(f"the shapes {op.shapes[0]} and {shape} may differ only along axis {axis}")
        result = agree(replaced(result, axis, 1), replaced(shape, axis, 1))
    return replaced(result, axis, sum(shape[axis] for shape in op.shapes))


def _pack(op: Operands) -> Shape:
    result = op.shapes[0]
    for shape in op.shapes[1:]:
        result = agree(result, shape)
    return _inserted(result, op.option("axis"), len(op.shapes))


def _unpack(op: Operands) -> Shape:
    x = op.shapes[0]
    axis = axis_of(op.option("axis"), len(x))
    if differ(x[axis], op.output_count):
        raise ShapeError(f"axis {axis} of {x} makes {x[axis]} outputs, not {op.output_count}")
    return replaced(x, axis)


def _split(op: Operands) -> Shape:
    x = op.shapes[1]
    axis = axis_of(op.integers(0, 1)[0], len(x))
    return replaced(x, axis, exact_div(x[axis], op.output_count, f"the size of axis {axis}"))


def _split_v(op: Operands) -> list[Shape]:
    x, parts = op.shapes[0], op.integers(1, op.output_count)
    axis = axis_of(op.integers(2, 1)[0], len(x))
    left = x[axis] - sum(size for size in parts if not size < 0)
    free = [size for size in parts if size < 0]
    if free not in ([], [-1]) or left < 0 or (left > 0 and not free):
        raise ShapeError(f"the parts {parts} do not add up to the size {x[axis]}")
    return [replaced(x, axis, left if size < 0 else size) for size in parts]


def _slice(op: Operands) -> Shape:
    x = op.shapes[0]
    starts, lengths = op.integers(1, len(x)), op.integers(2, len(x))
    result = []
    for size, start, length in zip(x, starts, lengths, strict=True):
        if start < 0 or length < -1 or start + (0 if length < 0 else length) > size:
            raise ShapeError(f"a slice of {lengths} from {starts} does not lie within {x}")
        result.append(size - start if length < 0 else length)
    return tuple(result)


def subscripts(op: Operands) -> list[slice | int | None]:
    """A STRIDED_SLICE as numpy's subscripts, with one that is not None for each axis of its input."""
    starts = op.integers(1)
    stops, steps = op.integers(2, len(starts)), op.integers(3, len(starts))
    items: list[slice | int | None] = []
    ellipses = []
    for i, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        flags = {name for name in _SLICE_MASKS if op.option(f"{name}_mask") >> i & 1}
        if "ellipsis" in flags:
            ellipses.append(len(items))
        elif "new_axis" in flags:
            items.append(None)
        elif step == 0:
            raise ShapeError("a stride must not be 0")
        elif "shrink_axis" in flags:
            items.append(0 if "begin" in flags else start)
        else:
            stop = start + stop if op.option("offset") else stop
            items.append(slice(None if "begin" in flags else start, None if "end" in flags else stop, step))
    missing = len(op.shapes[0]) - sum(item is not None for item in items)
    if missing < 0 or len(ellipses) > 1:
        raise ShapeError(f"there are too many subscripts or ellipses for the shape {op.shapes[0]}")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[slice(None, None, 1)] * missing, *items[at:]]


_SLICE_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


def _strided_slice(op: Operands) -> Shape:
    sizes = iter(op.shapes[0])
    result = []
    for item in subscripts(op):
        size = 1 if item is None else next(sizes)
        if isinstance(item, slice):
            known = is_known((size, item.start, item.stop, item.step))
            result.append(len(range(size)[item]) if known else UNKNOWN)
        elif item is None:
            result.append(1)
        elif item >= size or item + size < 0:
            raise ShapeError(f"there is no index {item} in an axis of size {size}")
    return tuple(result)


def _pad(op: Operands) -> Shape:
    x = op.shapes[0]
    amounts = op.integers(1, 2 * len(x))
    if any(amount < 0 for amount in amounts):
        raise ShapeError(f"the paddings {amounts} must not be negative")
    return tuple(size + amounts[2 * axis] + amounts[2 * axis + 1] for axis, size in enumerate(x))


def _tile(op: Operands) -> Shape:
    x = op.shapes[0]
    return tuple(size * times for size, times in zip(x, op.integers(1, len(x)), strict=True))


def _broadcast_to(op: Operands) -> Shape:
    return agree(op.integers(1), broadcast(op.shapes[0], op.integers(1)))


def _gather(op: Operands) -> Shape:
    x, indices = op.shapes
    axis = axis_of(op.option("axis"), len(x))
    if any(index < 0 or index >= x[axis] for index in op.elements[1] or ()):
        raise ShapeError(f"an index lies outside axis {axis} of {x}")
    return replaced(x, axis, *indices[op.option("batch_dims") :])


def _indexed(shape: Shape, indices: Shape) -> Shape:
    """The shape of the parts of a tensor that rows of indices pick."""
    if not indices or not 1 <= indices[-1] <= len(shape):
        raise ShapeError(f"the last size of the indices {indices} must be from 1 to {len(shape)}")
    return (*indices[:-1], *shape[indices[-1] :])


def _scatter_nd(op: Operands) -> Shape:
    agree(op.shapes[1], _indexed(op.integers(2), op.shapes[0]))
    return op.integers(2)


def _one_hot(op: Operands) -> Shape:
    return _inserted(op.shapes[0], op.option("axis"), op.integers(1, 1)[0])


def _resize(op: Operands) -> Shape:
    x = of_rank(op.shapes[0], 4)
    return (x[0], *op.integers(1, 2), x[3])


def _depth_to_space(op: Operands) -> Shape:
    (n, h, w, c), block = of_rank(op.shapes[0], 4), op.option("block_size")
    return n, h * block, w * block, exact_div(c, block * block, "the number of channels")


def _space_to_depth(op: Operands) -> Shape:
    (n, h, w, c), block = of_rank(op.shapes[0], 4), op.option("block_size")
    return n, exact_div(h, block, "the height"), exact_div(w, block, "the width"), c * block * block


def _space_to_batch(op: Operands) -> Shape:
    x, blocks = op.shapes[0], op.integers(1)
    pads = op.integers(2, 2 * len(blocks))
    spatial = [
        exact_div(x[1 + i] + pads[2 * i] + pads[2 * i + 1], block, f"the padded size of axis {1 + i}")
        for i, block in enumerate(blocks)
    ]
    return (x[0] * math.prod(blocks), *spatial, *x[1 + len(blocks) :])


def _batch_to_space(op: Operands) -> Shape:
    x, blocks = op.shapes[0], op.integers(1)
    crops = op.integers(2, 2 * len(blocks))
    spatial = [x[1 + i] * block - crops[2 * i] - crops[2 * i + 1] for i, block in enumerate(blocks)]
    return (exact_div(x[0], math.prod(blocks), "the batch size"), *spatial, *x[1 + len(blocks) :])


def _range(op: Operands) -> Shape:
    bounds = [op.integers(i, 1)[0] for i in range(3)]
    return (len(range(*bounds)) if is_known(bounds) else UNKNOWN,)


def _detections(op: Operands) -> list[Shape]:
    count = op.option("max_detections") * op.option("max_classes_per_detection")
    return [(1, count, 4), (1, count), (1, count), (1,)]


UNARY = (
    "ABS", "CAST", "CEIL", "COS", "CUMSUM", "DEQUANTIZE", "ELU", "EXP", "FAKE_QUANT", "FLOOR", "GELU",
    "HARD_SWISH", "L2_NORMALIZATION", "LEAKY_RELU", "LOCAL_RESPONSE_NORMALIZATION", "LOG", "LOG_SOFTMAX",
    "LOGICAL_NOT", "LOGISTIC", "NEG", "QUANTIZE", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "ROUND",
    "RSQRT", "SIGN", "SIN", "SOFTMAX", "SQRT", "SQUARE", "TANH",
)  # fmt: skip
BROADCASTING = (
    "ADD", "ADD_N", "ATAN2", "BITWISE_XOR", "DIV", "EQUAL", "FLOOR_DIV", "FLOOR_MOD", "GREATER",
    "GREATER_EQUAL", "LESS", "LESS_EQUAL", "LOGICAL_AND", "LOGICAL_OR", "MAXIMUM", "MINIMUM", "MUL",
    "NOT_EQUAL", "POW", "PRELU", "RIGHT_SHIFT", "SELECT_V2", "SQUARED_DIFFERENCE", "SUB",
)  # fmt: skip
REDUCTIONS = (
    "MEAN",
    "SUM",
    "REDUCE_ALL",
    "REDUCE_ANY",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "REDUCE_PROD",
    "ARG_MAX",
    "ARG_MIN",
)
POOLS = ("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")

RULES: dict[str, Callable[[Operands], Shape | list[Shape]]] = {
    **dict.fromkeys((*UNARY, "REVERSE_V2", "ZEROS_LIKE", "DYNAMIC_UPDATE_SLICE"), lambda op: op.shapes[0]),
    **dict.fromkeys(BROADCASTING, lambda op: broadcast(*op.shapes)),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), _pad),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _resize),
    **dict.fromkeys(("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "FILL"), lambda op: op.integers(0)),
    "BATCH_MATMUL": _batch_matmul,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_TO": _broadcast_to,
    "CONCATENATION": _concatenation,
    "CONV_2D": _conv,
    "CONV_3D": _conv_3d,
    "CUSTOM:TFLite_Detection_PostProcess": _detections,
    "DEPTH_TO_SPACE": _depth_to_space,
    "DEPTHWISE_CONV_2D": _depthwise_conv,
    "EMBEDDING_LOOKUP": lambda op: (*op.shapes[0], *op.shapes[1][1:]),
    "EXPAND_DIMS": lambda op: _inserted(op.shapes[0], op.integers(1, 1)[0], 1),
    "FULLY_CONNECTED": _fully_connected,
    "GATHER": _gather,
    "GATHER_ND": lambda op: _indexed(*op.shapes),
    "ONE_HOT": _one_hot,
    "PACK": _pack,
    "RANGE": _range,
    "RANK": lambda op: (),
    "RESHAPE": _reshape,
    "SCATTER_ND": _scatter_nd,
    "SELECT": lambda op: op.shapes[1],
    "SHAPE": lambda op: (len(op.shapes[0]),),
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": _space_to_depth,
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    "SQUEEZE": _squeeze,
    "STRIDED_SLICE": _strided_slice,
    "TILE": _tile,
    "TOPK_V2": _top_k,
    "TRANSPOSE": _transpose,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lambda op: (*op.shapes[0][:2], op.shapes[8][1]),
    "UNPACK": _unpack,
}
"""A rule that returns one shape gives it to every output."""
