"""As makers.py, for what attention and the decoding at the end of a head add: floats, indices and the like.

Where one function serves several operators, it takes them in turn by the case's seed.
"""

import math

import numpy as np

from tensord_drivers.model.description import ABSENT
from tensord_shm.specs import QuantParams
from tests.support.engine.case import BYTES, QUANTIZED, WIDTHS

COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
INDICES = ("int32", "int64")
_WITH_ACTIVATION = ("ADD", "SUB", "MUL", "DIV")


def _any_input(case, shape, *more):
    return case.input(case.pick("int8", "uint8", "float32", "int32", "int64", *more), shape)


def _small(case, dtype, shape, limit=1000):
    """With many ties, or none."""
    limit = case.pick(3, limit)
    return case.rng.integers(-limit, limit, shape, endpoint=True).astype(dtype)


def _nonzero(array):
    return np.where(array, array, 1).astype(array.dtype)


def matmul(case):
    dtype = case.in_turn("int8", "int8", "float32")
    rows, depth, columns = (case.pick(*WIDTHS) for _ in range(3))
    batch, swapped = case.shape(3)[:2], [case.pick(True, False) for _ in "ab"]
    shapes = [
        (*case.pick((), batch, case.broadcast(batch)), *matrix[:: -1 if swap else 1])
        for matrix, swap in zip(((rows, depth), (depth, columns)), swapped, strict=True)
    ]
    a = case.input(dtype, shapes[0])
    if case.pick(True, False, False):
        b = case.constant(case.elements(dtype, shapes[1]), case.quantization(dtype))
    else:
        b = case.input(dtype, shapes[1])
    output = case.quantization(dtype, case.pick(0.003, *[0.2 * math.sqrt(depth)] * 4))
    case.apply("BATCH_MATMUL", [a, b], dtype, output, adj_x=swapped[0], adj_y=swapped[1])


def computed_weights(case):
    dtype, shape, channels = case.in_turn(*BYTES, "float32"), case.shape(), case.pick(*WIDTHS)
    x, weights = case.input(dtype, shape), case.input(dtype, (channels, shape[-1]))
    bias = _small(case, "float32" if dtype == "float32" else "int32", channels)
    scales = [case.graph.tensors[each].quantization for each in (x, weights)]
    product = scales[0] and QuantParams((scales[0].scales[0] * scales[1].scales[0],), (0,), 32)
    operands = [x, weights, case.pick(ABSENT, case.constant(bias, product))]
    output = case.quantization(dtype, 0.2 * math.sqrt(shape[-1]))
    case.apply(
        "FULLY_CONNECTED", operands, dtype, output, keep_num_dims=case.pick(True, False), **case.activation()
    )


def exact_float_function(case):
    op = case.in_turn(
        "ABS", "CEIL", "FLOOR", "HARD_SWISH", "LEAKY_RELU", "NEG", "RELU", "RELU6", "ROUND", "RSQRT", "SIGN", "SQRT",
        "SQUARE",
    )  # fmt: skip
    x = case.elements("float32", case.shape())
    slope = {"alpha": case.pick(0.1, 1.5)} if op == "LEAKY_RELU" else {}
    case.apply(op, [case.given(np.abs(x) if "SQRT" in op else x)], **slope)


def near_float_function(case):
    op = case.in_turn("COS", "ELU", "EXP", "GELU", "GELU", "LOG", "LOGISTIC", "POW", "SIN", "SOFTMAX", "TANH")
    x = case.rng.normal(0, case.pick(0.2, 3, 12), case.shape()).astype("float32")
    operands = [case.given(np.abs(x) if op == "LOG" else x)]
    if op == "POW":
        operands.append(case.constant(np.array(case.pick(2, 3, -1, 0, 0.5, [0.3] * x.shape[-1]), "float32")))
    options = {"GELU": {"approximate": case.pick(True, False)}, "SOFTMAX": {"beta": case.pick(1.0, 0.3)}}
    case.tolerance = 3e-6 if op in ("GELU", "POW") else 5e-7
    case.apply(op, operands, **options.get(op, {}))


def float_softmax(case):
    case.tolerance = 5e-7
    case.apply("SOFTMAX", [case.input("float32", (case.pick(*WIDTHS), case.pick(*WIDTHS)))], beta=1.0)


def float_arithmetic(case):
    op = case.in_turn(
        *_WITH_ACTIVATION, "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "PRELU", "SQUARED_DIFFERENCE"
    )
    shapes = case.pick(case.pair(), case.pair(), ((2, 700), case.pick((), (2, 1))))
    a = case.input("float32", np.broadcast_shapes(*shapes) if op == "PRELU" else shapes[0])
    b = case.pick(case.given, case.constant)(_nonzero(case.elements("float32", shapes[1])))
    case.apply(op, [a, b], **case.activation() if op in _WITH_ACTIVATION else {})


def integer_arithmetic(case):
    op, *dtypes = case.in_turn(
        *((op, *INDICES) for op in ("ADD", "SUB", "MUL", "FLOOR_MOD", "MAXIMUM", "MINIMUM")),
        *((op, "int32") for op in ("DIV", "FLOOR_DIV", "SQUARED_DIFFERENCE", "BITWISE_XOR", "RIGHT_SHIFT")),
        ("LOGICAL_AND", "bool"),
        ("LOGICAL_OR", "bool"),
    )
    dtype = case.pick(*dtypes)
    a, b = (_small(case, dtype, shape, 2**30 if dtype == "int64" else 20_000) for shape in case.pair())
    b = _nonzero(b) if "DIV" in op or "MOD" in op else b % 32 if op == "RIGHT_SHIFT" else b
    operands = [case.given(a), case.pick(case.given, case.constant)(b)]
    case.apply(op, operands, **case.activation() if op in _WITH_ACTIVATION else {})


def integer_function(case):
    op, dtype = case.in_turn(
        ("ABS", "int32"), ("NEG", "int32"), ("NEG", "int64"), ("SIGN", "int32"), ("LOGICAL_NOT", "bool")
    )
    case.apply(op, [case.given(_small(case, dtype, case.shape()))])


def comparison(case):
    dtype, op = case.in_turn(*((dtype, op) for dtype in ("bytes", "float32", "index") for op in COMPARISONS))
    dtype = {"bytes": case.pick(*BYTES), "index": case.pick(*INDICES)}.get(dtype, dtype)
    shared = case.pick(None, case.quantization(dtype))
    case.apply(op, [case.given(_small(case, dtype, shape), shared) for shape in case.pair()], "bool")


def quantized_pair(case):
    op, dtype = case.in_turn(
        ("SQUARED_DIFFERENCE", "int8"),
        *((op, dtype) for op in ("DIV", "MAXIMUM", "MINIMUM") for dtype in BYTES),
    )
    shapes, divisor = case.pair(), case.quantization(dtype)
    b = case.elements(dtype, shapes[1])
    b[b == divisor.zero_points[0]] ^= 1
    a = case.elements(dtype, shapes[0])
    if op == "DIV":  # For a small dividend the reference shifts by more than 31 bits, and gives nonsense.
        a[np.abs(a.astype(int) - divisor.zero_points[0]) < 16] ^= 64
    operands = [case.given(a, None if op == "SQUARED_DIFFERENCE" else divisor), case.given(b, divisor)]
    output = {"DIV": case.quantization(dtype), "SQUARED_DIFFERENCE": case.quantization(dtype, 0.5)}.get(
        op, divisor
    )
    case.apply(op, operands, dtype, output, **case.activation() if op == "DIV" else {})


def quantized_function(case):
    op = case.in_turn("ABS", "ELU", "EXP", "GELU", "LOG", "RSQRT", "SQRT")
    source = case.quantization("int8", 0.01 if op == "EXP" else 0.05)
    x = np.arange(source.zero_points[0] if "SQRT" in op else -128, 128, dtype=np.int8)
    options = {"approximate": case.pick(True, False)} if op == "GELU" else {}
    case.apply(op, [case.given(x, source)], "int8", case.quantization("int8", 0.02), **options)


def cast(case):
    source, target = (case.pick(*QUANTIZED, *INDICES, "bool", "float32", "float32") for _ in range(2))
    x = case.elements(source, case.shape())
    case.apply(
        "CAST", [case.given(np.abs(x) % 127 if source == "float32" and target in BYTES else x)], target
    )


def reduction(case):
    op, dtype = case.in_turn(
        *((op, dtype) for op in ("REDUCE_MAX", "REDUCE_MIN") for dtype in (*QUANTIZED, "float32", *INDICES)),
        *((op, dtype) for op in ("SUM", "REDUCE_PROD") for dtype in ("float32", "int32")),
        *(("MEAN", "float32"), ("REDUCE_ANY", "bool"), ("REDUCE_ALL", "bool")),
    )
    shape = case.pick(case.shape(), (case.pick(*WIDTHS), case.pick(*WIDTHS)))
    axes = [case.between(-len(shape), len(shape) - 1) for _ in range(case.between(1, 2))]
    x = case.given(_small(case, dtype, shape)) if dtype == "int32" else case.input(dtype, shape)
    case.apply(op, [x, case.constant(axes)], keep_dims=case.pick(True, False))


def top_k(case):
    dtype, shape = case.in_turn(*QUANTIZED, "float32", "int32"), case.shape()
    x = case.given(_small(case, dtype, shape))
    case.apply("TOPK_V2", [x, case.constant(case.between(1, shape[-1]))])


def _indices(case, sizes, shape):
    indices = np.asarray(case.rng.integers(0, sizes, shape), case.pick(*INDICES))
    return case.pick(case.given, case.given, case.constant)(indices)


def gather(case):
    shape = case.shape()
    axis = case.between(0, len(shape) - 1)
    batch_dims = case.pick(0, case.between(0, axis))
    picked = (*shape[:batch_dims], *case.pick((5,), (2, 3), (40,)))
    operands = [_any_input(case, shape, "int16", "bool"), _indices(case, shape[axis], picked)]
    case.apply("GATHER", operands, axis=case.pick(axis, axis - len(shape)), batch_dims=batch_dims)


def gather_nd(case):
    shape = case.shape()
    axes = case.between(1, len(shape))
    case.apply("GATHER_ND", [_any_input(case, shape), _indices(case, shape[:axes], (*case.shape(2), axes))])


def select(case):
    op, shape, dtype = (
        case.in_turn("SELECT", "SELECT_V2"),
        case.shape(),
        case.pick(*QUANTIZED, "float32", "int64"),
    )
    rows = (case.pick(shape, shape[:1]), shape, shape)
    shapes = rows if op == "SELECT" else [case.pick(shape, case.broadcast(shape)) for _ in range(3)]
    shared = case.quantization(dtype)
    operands = [case.input("bool", shapes[0]), *(case.input(dtype, each, shared) for each in shapes[1:])]
    case.apply(op, operands, dtype, shared)


def generation(case):
    op, dtype, shape = case.in_turn("FILL", "ONE_HOT", "RANGE"), case.pick("float32", *INDICES), case.shape()
    on, off = (case.given(_small(case, dtype, ())) for _ in range(2))
    if op == "FILL":
        case.apply(op, [case.constant(list(shape)), on], dtype)
    elif op == "ONE_HOT":
        operands = [case.given(_small(case, case.pick(*INDICES), shape, 9)), case.constant(5), on, off]
        case.apply(op, operands, dtype, axis=case.between(-1, len(shape)))
    else:
        start, step = case.between(-9, 9), case.pick(1, 3, -2)
        case.apply(op, [case.constant(each) for each in (start, start + step * case.between(1, 300), step)])


def repetition(case):
    op, shape = case.in_turn("BROADCAST_TO", "MIRROR_PAD", "REVERSE_V2", "TILE", "UNPACK"), case.shape()
    x = case.input(
        case.pick(*BYTES, "float32", "int32"), case.broadcast(shape) if op == "BROADCAST_TO" else shape
    )
    axis = case.between(0, len(shape) - 1)
    if op == "UNPACK":
        case.apply(op, [x], count=shape[axis], num=shape[axis], axis=case.pick(axis, axis - len(shape)))
    elif op == "MIRROR_PAD":
        margins = [[case.between(0, size - 1) for _ in range(2)] for size in shape]
        case.apply(op, [x, case.constant(margins)], mode=case.pick("REFLECT", "SYMMETRIC"))
    else:
        times = [case.between(1, 3) if abs(at - axis) < 2 else 1 for at in range(len(shape))]
        case.apply(op, [x, case.constant({"REVERSE_V2": [axis], "TILE": times}.get(op, list(shape)))])


def blocks(case):
    op, block, (n, h, w, c) = (
        case.in_turn("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"),
        case.between(1, 3),
        case.shape(4),
    )
    shape = (n, h, w, c * block**2) if op == "DEPTH_TO_SPACE" else (n, h * block, w * block, c)
    case.apply(op, [_any_input(case, shape)], block_size=block)


def batches(case):
    """As converters put them around a convolution to dilate it."""
    op, count = case.in_turn("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), case.between(1, 2)
    sides, margins = case.rng.integers(1, 4, count), case.rng.integers(0, 2, (count, 2))
    sizes, batch = case.rng.integers(3, 6, count), case.between(1, 2)
    outer = (batch, *(sizes * sides - margins.sum(1))) if op[0] == "S" else (batch * sides.prod(), *sizes)
    x = _any_input(case, (*map(int, outer), case.pick(*WIDTHS)))
    case.apply(op, [x, case.constant(sides.tolist()), case.constant(margins.tolist())])


HEAD_MAKERS = {
    maker.__name__: maker
    for maker in (
        matmul, computed_weights, exact_float_function, near_float_function, float_softmax, float_arithmetic,
        integer_arithmetic, integer_function, comparison, quantized_pair, quantized_function, cast, reduction, top_k,
        gather, gather_nd, select, generation, repetition, blocks, batches,
    )
}  # fmt: skip
