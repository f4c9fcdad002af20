"""Arithmetic, comparisons, activations and conversions."""

import math
from functools import partial
from typing import Any

from tensord_drivers.formats.graph import layout
from tensord_drivers.formats.graph.builder import (
    BOOL,
    FLOAT,
    Builder,
    Encoding,
    Node,
    NoLoweringError,
    Recipe,
    Value,
    real,
)
from tensord_drivers.formats.graph.encodings import (
    EIGHT_BITS,
    KERNEL_DTYPES,
    alike,
    cast,
    has_kernels,
    known_integer,
    promote,
    quantized,
    scalar_like,
    scale_of,
    to_bool,
    to_float,
    with_sign_of,
)
from tensord_drivers.formats.tflite.sizes import ShapeError, agree, axis_of, differ, of_rank
from tensord_shm.graph.operations import DTYPES

_MAX_SCALE_RATIO = 128
"""Of an input's scale to the output's. Some way beyond it, TFLite's fixed-point multipliers overflow."""

_FIXED_OUTPUTS = {
    "LOGISTIC": quantized("int8", (1 / 256,), (-128,)),
    "SOFTMAX": quantized("int8", (1 / 256,), (-128,)),
    "TANH": quantized("int8", (1 / 128,), (0,)),
}
"""What these operators' 8-bit kernels write, whatever the output tensor says."""
_MIN_BOUNDED_SCALE = 2**-24
"""Of their input. SOFTMAX aborts a little below it."""

# Abramowitz and Stegun, formula 7.1.26. The error is at most 1.5e-7.
_ERF_P = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def stays_quantized(target: Encoding, *operands: Value, dtypes: tuple[str, ...] = KERNEL_DTYPES) -> bool:
    """Whether one integer kernel can take these operands straight to the target."""
    return has_kernels(target, dtypes) and all(
        has_kernels(x.encoding)
        and x.dtype == target.dtype
        and scale_of(x.encoding) < _MAX_SCALE_RATIO * scale_of(target)
        for x in operands
    )


def bounded_activation(b: Builder, op: str, x: Value, target: Encoding, **options: Any) -> Value:
    """An operator of _FIXED_OUTPUTS. A target much finer than its kernel's steps is served in float32."""
    fixed = with_sign_of(_FIXED_OUTPUTS[op], x.dtype)
    in_range = has_kernels(x.encoding, EIGHT_BITS) and scale_of(x.encoding) > _MIN_BOUNDED_SCALE
    if in_range and has_kernels(target) and 2 * scale_of(target) > scale_of(fixed):
        return b.emit(op, x, to=fixed, **options)
    return b.emit(op, to_float(b, x), **options)


def activate(b: Builder, x: Value, activation: str) -> Value:
    """For operators that cannot fuse their activation, or whose fused one some runtime drops."""
    if activation == "NONE":
        return x
    if x.encoding.is_real:
        return b.emit(activation, x)
    x = b.emit("MAXIMUM", x, scalar_like(x, 0))
    return b.emit("MINIMUM", x, scalar_like(x, 6)) if activation == "RELU6" else x


def affine(b: Builder, x: Value, scale: float, shift: float) -> Value:
    if scale != 1:
        x = b.emit("MUL", x, scalar_like(x, scale))
    return b.emit("ADD", x, scalar_like(x, shift)) if shift else x


def check_per_channel(x: Value, axis: int, parameter: Value, what: str) -> None:
    (length,) = of_rank(parameter.shape, 1, what)
    if differ(length, x.shape[axis_of(axis, x.rank)]):
        raise ShapeError(f"{what} has {length} values, but there are {x.shape[axis]} channels")


def _broadcasting(b: Builder, op: str, operands: list[Value], **options: Any) -> Value:
    """XNNPACK may take a constant with one element for a scalar, and so lose the axes that it adds."""
    rank = max((x.rank for x in operands if x.array is not None and x.array.size == 1), default=0)
    return b.emit(op, *(layout.with_new_axes(b, x, range(rank - x.rank)) for x in operands), **options)


def _arithmetic(b: Builder, op: str, x: Value, y: Value, target: Encoding, activation: str = "NONE") -> Value:
    options: dict[str, Any] = {"pot_scale_int16": False} if op in ("ADD", "SUB") else {}
    if not stays_quantized(target, x, y):
        x, y = promote(b, x, y)
        target = x.encoding
    return _broadcasting(b, op, [x, y], to=target, fused_activation_function=activation, **options)


def _binary(op: str, b: Builder, node: Node) -> Value:
    x, y = node.inputs
    return _arithmetic(b, op, x, y, node.target, node.activation)


def _div(b: Builder, node: Node) -> Value:
    x, y = promote(b, *node.inputs)
    if x.dtype == "int64":  # Its kernel would load, and then fail each run.
        raise NoLoweringError("TFLite does not divide int64 or uint32; use int32 or float32")
    return activate(b, _broadcasting(b, "DIV", [x, y]), node.activation)


def _extreme(op: str, b: Builder, node: Node) -> Value:
    return _broadcasting(b, op, alike(b, list(node.inputs), node.target))


def _eltwise(b: Builder, node: Node) -> Value:
    if node["mode"] == "max":
        return _extreme("MAXIMUM", b, node)
    return _binary("MUL" if node["mode"] == "prod" else "ADD", b, node)


def _bias_add(b: Builder, node: Node) -> Value:
    x, bias = node.inputs
    check_per_channel(x, -1, bias, "the bias")
    return _binary("ADD", b, node)


def _scale(b: Builder, node: Node) -> Value:
    x, *parameters = promote(b, *node.inputs)
    rank = parameters[0].rank
    axis = x.rank - rank if node["axis"] is None else axis_of(node["axis"], x.rank)
    for position, (op, parameter) in enumerate(zip(("MUL", "ADD"), parameters, strict=False), 1):
        if math.prod(parameter.shape) != 1:
            agree(parameter.shape, x.shape[axis : axis + rank])
        activation = node.activation if position == len(parameters) else "NONE"
        x = b.emit(op, x, layout.aligned(b, parameter, axis, x.rank), fused_activation_function=activation)
    return x


def _pow(b: Builder, node: Node) -> Value:
    x, exponent = promote(b, *node.inputs)
    return _broadcasting(b, "POW", [affine(b, x, node["scale"], node["shift"]), exponent])


def _exp(b: Builder, node: Node) -> Value:
    if node["base"] <= 0 and node["base"] != -1:
        raise ShapeError(f"base must be positive, or -1 for e, not {node['base']}")
    factor = 1 if node["base"] == -1 else math.log(node["base"])
    x = to_float(b, node.inputs[0])
    return b.emit("EXP", affine(b, x, node["scale"] * factor, node["shift"] * factor))


def _with_sign_of(b: Builder, magnitude: Value, x: Value) -> Value:
    negative = b.emit("LESS", x, scalar_like(x, 0), to=BOOL)
    return b.emit("SELECT_V2", negative, b.emit("NEG", magnitude), magnitude, to=magnitude.encoding)


def _absolute(b: Builder, x: Value) -> Value:
    return b.emit("ABS", x) if x.encoding.is_real else b.emit("MAXIMUM", x, b.emit("NEG", x))


def _mod(b: Builder, node: Node) -> Value:
    x, y = promote(b, *node.inputs)
    return _with_sign_of(b, b.emit("FLOOR_MOD", _absolute(b, x), _absolute(b, y)), x)


def _erf(b: Builder, node: Node) -> Value:
    x = to_float(b, node.inputs[0])
    t = b.emit("DIV", real(1), affine(b, b.emit("ABS", x), _ERF_P, 1))
    series = b.emit("MUL", t, real(_ERF_COEFFICIENTS[0]))
    for coefficient in _ERF_COEFFICIENTS[1:]:
        series = b.emit("MUL", b.emit("ADD", series, real(coefficient)), t)
    tail = b.emit("MUL", series, b.emit("EXP", b.emit("NEG", b.emit("SQUARE", x))))
    return _with_sign_of(b, b.emit("SUB", real(1), tail), x)


def _square(b: Builder, node: Node) -> Value:
    (x,) = node.inputs
    return _arithmetic(b, "MUL", x, x, node.target)


def _squared_difference(b: Builder, node: Node) -> Value:
    x, y = promote(b, *node.inputs)
    if x.encoding.is_real:
        return _broadcasting(b, "SQUARED_DIFFERENCE", [x, y])
    difference = b.emit("SUB", x, y)
    return b.emit("MUL", difference, difference)


def _clip(b: Builder, node: Node) -> Value:
    low, high = float(node["min"]), float(node["max"])
    if low > high:
        raise ShapeError(f"min, {low}, is above max, {high}")
    (x,) = alike(b, list(node.inputs), node.target)
    return b.emit("MINIMUM", b.emit("MAXIMUM", x, scalar_like(x, low)), scalar_like(x, high))


def _rectifier(op: str, dtypes: tuple[str, ...], b: Builder, node: Node, **options: Any) -> Value:
    (x,) = node.inputs
    if stays_quantized(node.target, x, dtypes=dtypes):
        return b.emit(op, x, to=node.target, **options)
    return b.emit(op, to_float(b, x), **options)


def _leaky_relu(b: Builder, node: Node) -> Value:
    slope = node["negative_slope"]
    # The integer kernels were written for a slope that is a fraction.
    return _rectifier("LEAKY_RELU", KERNEL_DTYPES if 0 < slope <= 1 else (), b, node, alpha=slope)


def _prelu(b: Builder, node: Node) -> Value:
    x, slopes = node.inputs
    if slopes.shape != (1,):
        check_per_channel(x, -1, slopes, "the weight")
    target = node.target
    if not stays_quantized(target, x, slopes, dtypes=EIGHT_BITS):
        x, slopes, target = to_float(b, x), to_float(b, slopes), FLOAT
    # OpenVINO applies a vector to axis 1 if it fits there.
    return b.emit("PRELU", x, layout.with_new_axes(b, slopes, range(x.rank - 1)), to=target)


def _swish(b: Builder, node: Node) -> Value:
    (x,) = node.inputs
    if stays_quantized(node.target, x, dtypes=EIGHT_BITS):
        gate = b.emit("LOGISTIC", x, to=with_sign_of(_FIXED_OUTPUTS["LOGISTIC"], x.dtype))
        return b.emit("MUL", x, gate, to=node.target)
    x = to_float(b, x)
    return b.emit("MUL", x, b.emit("LOGISTIC", x))


def _hard_sigmoid(b: Builder, node: Node) -> Value:
    ramp = b.emit("ADD", to_float(b, node.inputs[0]), real(3), fused_activation_function="RELU6")
    return b.emit("MUL", ramp, real(1 / 6))


def _choose(b: Builder, node: Node, condition: Value) -> Value:
    x, y = alike(b, list(node.inputs[1:]), node.target)
    return b.emit("SELECT_V2", condition, x, y, to=x.encoding)


def _select(b: Builder, node: Node) -> Value:
    condition, shape = to_bool(b, node.inputs[0]), agree(node.inputs[1].shape, node.inputs[2].shape)
    if condition.rank:
        agree(condition.shape, shape[:1] if condition.rank == 1 else shape)
    return _choose(b, node, layout.aligned(b, condition, 0, len(shape)))


def _cast(b: Builder, node: Node) -> Value:
    x, *named = node.inputs
    number = DTYPES.index(node.target.dtype) + 1
    if named and named[0].array is not None and known_integer(b, named[0], "the type") != number:
        raise ShapeError(f"the type input must be {number}, which is NNRt's number for the output's dtype")
    return cast(b, x, node.target)


def _quant_dtype_cast(b: Builder, node: Node) -> Value:
    (x,) = node.inputs
    for tag, encoding in (("src_t", x.encoding), ("dst_t", node.target)):
        if node[tag] not in (None, encoding.dtype):
            raise ShapeError(f"{tag} is {node[tag]}, but the tensor is {encoding.dtype}")
        if not encoding.is_real:
            raise ShapeError(f"the {encoding.dtype} tensor needs quantization")
        axis = encoding.quantization.axis if encoding.quantization else None
        if axis is not None and node["axis"] is not None and axis_of(node["axis"], x.rank) != axis:
            raise ShapeError(f"axis is {node['axis']}, but the tensor's scales run along axis {axis}")
    return x


def _in_float(op: str, b: Builder, node: Node) -> Value:
    return b.emit(op, to_float(b, node.inputs[0]))


def _comparison(op: str, b: Builder, node: Node) -> Value:
    return b.emit(op, *promote(b, *node.inputs), to=BOOL)


def _logical(op: str, b: Builder, node: Node) -> Value:
    return b.emit(op, *(to_bool(b, x) for x in node.inputs))


_COMPARISONS = ("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL")

RECIPES: dict[str, Recipe] = {
    **{op: partial(_binary, op) for op in ("ADD", "MUL", "SUB")},
    **{op: partial(_extreme, op) for op in ("MAXIMUM", "MINIMUM")},
    **{op: partial(_comparison, op) for op in _COMPARISONS},
    **{op: partial(_logical, op) for op in ("LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR")},
    **{op: partial(_in_float, op) for op in ("CEIL", "COS", "FLOOR", "LOG", "ROUND", "RSQRT", "SIN", "SQRT")},
    **{op: partial(_rectifier, op, KERNEL_DTYPES) for op in ("RELU", "RELU6")},
    "ABS": lambda b, node: _absolute(b, *promote(b, *node.inputs)),
    "BIAS_ADD": _bias_add,
    "CAST": _cast,
    "CLIP": _clip,
    "DIV": _div,
    "ELTWISE": _eltwise,
    "ERF": _erf,
    "EXP": _exp,
    "GELU": lambda b, node: b.emit("GELU", to_float(b, node.inputs[0]), approximate=node["approximate"]),
    "HARD_SIGMOID": _hard_sigmoid,
    "HSWISH": partial(_rectifier, "HARD_SWISH", EIGHT_BITS),
    "LEAKY_RELU": _leaky_relu,
    "MOD": _mod,
    "NEG": lambda b, node: b.emit("NEG", *promote(b, *node.inputs)),
    "POW": _pow,
    "PRELU": _prelu,
    "QUANT_DTYPE_CAST": _quant_dtype_cast,
    "RECIPROCAL": lambda b, node: b.emit("DIV", real(1), to_float(b, node.inputs[0])),
    "SCALE": _scale,
    "SELECT": _select,
    "SIGMOID": lambda b, node: bounded_activation(b, "LOGISTIC", node.inputs[0], node.target),
    "SQUARE": _square,
    "SQUARED_DIFFERENCE": _squared_difference,
    "SWISH": _swish,
    "TANH": lambda b, node: bounded_activation(b, "TANH", node.inputs[0], node.target),
    "WHERE": lambda b, node: _choose(b, node, to_bool(b, node.inputs[0])),
}
