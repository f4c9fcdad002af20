"""Arithmetic, comparisons, activations and conversions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tensord_drivers.formats import layout
from tensord_drivers.formats.builder import (
    BOOL,
    FLOAT,
    Encoding,
    GraphBuilder,
    Operand,
    quantized,
    real,
    scalar_like,
)
from tensord_drivers.formats.graph.call import GraphOperation, GraphRecipe
from tensord_drivers.formats.graph.encodings import (
    EIGHT_BITS,
    KERNEL_DTYPES,
    alike,
    cast,
    has_kernels,
    known_integer,
    promote,
    scale_of,
    to_bool,
    to_float,
    with_sign_of,
)
from tensord_drivers.model import operators as ops
from tensord_drivers.model.refusals import MalformedError, UnsupportedOperationError
from tensord_drivers.model.sizes import agree, axis_of, differ, of_rank
from tensord_shm.graph.operations import DTYPES

_MAX_SCALE_RATIO = 128
"""Of an input's scale to the output's. Some way beyond it, TFLite's fixed-point multipliers overflow."""

_LOGISTIC, _TANH = ops.Unary("LOGISTIC"), ops.Unary("TANH")
_FIXED_OUTPUTS = {
    _LOGISTIC: quantized("int8", (1 / 256,), (-128,)),
    ops.Softmax(): quantized("int8", (1 / 256,), (-128,)),
    _TANH: quantized("int8", (1 / 128,), (0,)),
}
"""What these operators' 8-bit kernels write, whatever the output tensor says."""
_MIN_BOUNDED_SCALE = 2**-24
"""Of their input. SOFTMAX aborts a little below it."""

# Abramowitz and Stegun, formula 7.1.26. The error is at most 1.5e-7.
_ERF_P = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def stays_quantized(target: Encoding, *operands: Operand, dtypes: tuple[str, ...] = KERNEL_DTYPES) -> bool:
    """Whether one integer kernel can take these operands straight to the target."""
    return has_kernels(target, dtypes) and all(
        has_kernels(x.encoding)
        and x.dtype == target.dtype
        and scale_of(x.encoding) < _MAX_SCALE_RATIO * scale_of(target)
        for x in operands
    )


def bounded_activation(b: GraphBuilder, op: ops.Operator, x: Operand, target: Encoding) -> Operand:
    """An operator of _FIXED_OUTPUTS. A target much finer than its kernel's steps is served in float32."""
    fixed = with_sign_of(_FIXED_OUTPUTS[op], x.dtype)
    in_range = has_kernels(x.encoding, EIGHT_BITS) and scale_of(x.encoding) > _MIN_BOUNDED_SCALE
    if in_range and has_kernels(target) and 2 * scale_of(target) > scale_of(fixed):
        return b.emit(op, x, to=fixed)
    return b.emit(op, to_float(b, x))


def activate(b: GraphBuilder, x: Operand, bounds: ops.Bounds) -> Operand:
    """For operators that cannot fuse their activation, or whose fused one some runtime drops."""
    if bounds == ops.UNBOUNDED:
        return x
    if x.encoding.is_real:
        return b.emit(ops.Clamp(bounds), x)
    x = b.binary("MAXIMUM", x, scalar_like(x, 0))
    return b.binary("MINIMUM", x, scalar_like(x, 6)) if bounds == ops.RELU6 else x


def affine(b: GraphBuilder, x: Operand, scale: float, shift: float) -> Operand:
    if scale != 1:
        x = b.binary("MUL", x, scalar_like(x, scale))
    return b.binary("ADD", x, scalar_like(x, shift)) if shift else x


def check_per_channel(x: Operand, axis: int, parameter: Operand, what: str) -> None:
    (length,) = of_rank(parameter.shape, 1, what)
    if differ(length, x.shape[axis_of(axis, x.rank)]):
        raise MalformedError(f"{what} has {length} values, but there are {x.shape[axis]} channels")


def _broadcasting(
    b: GraphBuilder, op: ops.BinaryFunction, operands: list[Operand], **options: Any
) -> Operand:
    """XNNPACK may take a constant with one element for a scalar, and so lose the axes that it adds."""
    rank = max((x.rank for x in operands if x.array is not None and x.array.size == 1), default=0)
    return b.binary(op, *(layout.with_new_axes(b, x, range(rank - x.rank)) for x in operands), **options)


def _arithmetic(
    b: GraphBuilder, op: ops.BinaryFunction, x: Operand, y: Operand, target: Encoding, bounds: ops.Bounds
) -> Operand:
    if not stays_quantized(target, x, y):
        x, y = promote(b, x, y)
        target = x.encoding
    return _broadcasting(b, op, [x, y], to=target, bounds=bounds)


def _binary(op: ops.BinaryFunction, b: GraphBuilder, call: GraphOperation) -> Operand:
    x, y = call.inputs
    return _arithmetic(b, op, x, y, call.target, call.bounds)


def _div(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, y = promote(b, *call.inputs)
    if x.dtype == "int64":  # Its kernel would load, and then fail each run.
        raise UnsupportedOperationError("TFLite does not divide int64 or uint32; use int32 or float32")
    return activate(b, _broadcasting(b, "DIV", [x, y]), call.bounds)


def _extreme(op: ops.BinaryFunction, b: GraphBuilder, call: GraphOperation) -> Operand:
    return _broadcasting(b, op, alike(b, list(call.inputs), call.target))


def _eltwise(b: GraphBuilder, call: GraphOperation) -> Operand:
    if call["mode"] == "max":
        return _extreme("MAXIMUM", b, call)
    return _binary("MUL" if call["mode"] == "prod" else "ADD", b, call)


def _bias_add(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, bias = call.inputs
    check_per_channel(x, -1, bias, "the bias")
    return _binary("ADD", b, call)


def _scale(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, *parameters = promote(b, *call.inputs)
    rank = parameters[0].rank
    axis = x.rank - rank if call["axis"] is None else axis_of(call["axis"], x.rank)
    for position, parameter in enumerate(parameters, 1):
        if math.prod(parameter.shape) != 1:
            agree(parameter.shape, x.shape[axis : axis + rank])
        bounds = call.bounds if position == len(parameters) else ops.UNBOUNDED
        x = b.binary(
            "MUL" if position == 1 else "ADD", x, layout.aligned(b, parameter, axis, x.rank), bounds=bounds
        )
    return x


def _pow(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, exponent = promote(b, *call.inputs)
    return _broadcasting(b, "POW", [affine(b, x, call["scale"], call["shift"]), exponent])


def _exp(b: GraphBuilder, call: GraphOperation) -> Operand:
    if call["base"] <= 0 and call["base"] != -1:
        raise MalformedError(f"base must be positive, or -1 for e, not {call['base']}")
    factor = 1 if call["base"] == -1 else math.log(call["base"])
    x = to_float(b, call.inputs[0])
    return b.unary("EXP", affine(b, x, call["scale"] * factor, call["shift"] * factor))


def _with_sign_of(b: GraphBuilder, magnitude: Operand, x: Operand) -> Operand:
    negative = b.binary("LESS", x, scalar_like(x, 0), to=BOOL)
    return b.emit(ops.Select(), negative, b.unary("NEG", magnitude), magnitude, to=magnitude.encoding)


def _absolute(b: GraphBuilder, x: Operand) -> Operand:
    return b.unary("ABS", x) if x.encoding.is_real else b.binary("MAXIMUM", x, b.unary("NEG", x))


def _mod(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, y = promote(b, *call.inputs)
    return _with_sign_of(b, b.binary("FLOOR_MOD", _absolute(b, x), _absolute(b, y)), x)


def _erf(b: GraphBuilder, call: GraphOperation) -> Operand:
    x = to_float(b, call.inputs[0])
    t = b.binary("DIV", real(1), affine(b, b.unary("ABS", x), _ERF_P, 1))
    series = b.binary("MUL", t, real(_ERF_COEFFICIENTS[0]))
    for coefficient in _ERF_COEFFICIENTS[1:]:
        series = b.binary("MUL", b.binary("ADD", series, real(coefficient)), t)
    tail = b.binary("MUL", series, b.unary("EXP", b.unary("NEG", b.unary("SQUARE", x))))
    return _with_sign_of(b, b.binary("SUB", real(1), tail), x)


def _square(b: GraphBuilder, call: GraphOperation) -> Operand:
    (x,) = call.inputs
    return _arithmetic(b, "MUL", x, x, call.target, ops.UNBOUNDED)


def _squared_difference(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, y = promote(b, *call.inputs)
    if x.encoding.is_real:
        return _broadcasting(b, "SQUARED_DIFFERENCE", [x, y])
    difference = b.binary("SUB", x, y)
    return b.binary("MUL", difference, difference)


def _clip(b: GraphBuilder, call: GraphOperation) -> Operand:
    low, high = float(call["min"]), float(call["max"])
    if low > high:
        raise MalformedError(f"min, {low}, is above max, {high}")
    (x,) = alike(b, list(call.inputs), call.target)
    return b.binary("MINIMUM", b.binary("MAXIMUM", x, scalar_like(x, low)), scalar_like(x, high))


def _rectifier(op: ops.Operator, dtypes: tuple[str, ...], b: GraphBuilder, call: GraphOperation) -> Operand:
    (x,) = call.inputs
    if stays_quantized(call.target, x, dtypes=dtypes):
        return b.emit(op, x, to=call.target)
    return b.emit(op, to_float(b, x))


def _leaky_relu(b: GraphBuilder, call: GraphOperation) -> Operand:
    slope = call["negative_slope"]
    # The integer kernels were written for a slope that is a fraction.
    return _rectifier(ops.LeakyRelu(slope), KERNEL_DTYPES if 0 < slope <= 1 else (), b, call)


def _prelu(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, slopes = call.inputs
    if slopes.shape != (1,):
        check_per_channel(x, -1, slopes, "the weight")
    target = call.target
    if not stays_quantized(target, x, slopes, dtypes=EIGHT_BITS):
        x, slopes, target = to_float(b, x), to_float(b, slopes), FLOAT
    # OpenVINO applies a vector to axis 1 if it fits there.
    return b.binary("PRELU", x, layout.with_new_axes(b, slopes, range(x.rank - 1)), to=target)


def _swish(b: GraphBuilder, call: GraphOperation) -> Operand:
    (x,) = call.inputs
    if stays_quantized(call.target, x, dtypes=EIGHT_BITS):
        gate = b.unary("LOGISTIC", x, to=with_sign_of(_FIXED_OUTPUTS[_LOGISTIC], x.dtype))
        return b.binary("MUL", x, gate, to=call.target)
    x = to_float(b, x)
    return b.binary("MUL", x, b.unary("LOGISTIC", x))


def _hard_sigmoid(b: GraphBuilder, call: GraphOperation) -> Operand:
    ramp = b.binary("ADD", to_float(b, call.inputs[0]), real(3), bounds=ops.RELU6)
    return b.binary("MUL", ramp, real(1 / 6))


def _choose(b: GraphBuilder, call: GraphOperation, condition: Operand) -> Operand:
    x, y = alike(b, list(call.inputs[1:]), call.target)
    return b.emit(ops.Select(), condition, x, y, to=x.encoding)


def _select(b: GraphBuilder, call: GraphOperation) -> Operand:
    condition, shape = to_bool(b, call.inputs[0]), agree(call.inputs[1].shape, call.inputs[2].shape)
    if condition.rank:
        agree(condition.shape, shape[:1] if condition.rank == 1 else shape)
    return _choose(b, call, layout.aligned(b, condition, 0, len(shape)))


def _cast(b: GraphBuilder, call: GraphOperation) -> Operand:
    x, *named = call.inputs
    number = DTYPES.index(call.target.dtype) + 1
    if named and named[0].array is not None and known_integer(b, named[0], "the type") != number:
        raise MalformedError(
            f"the type input must be {number}, which is NNRt's number for the output's dtype"
        )
    return cast(b, x, call.target)


def _quant_dtype_cast(b: GraphBuilder, call: GraphOperation) -> Operand:
    (x,) = call.inputs
    for tag, encoding in (("src_t", x.encoding), ("dst_t", call.target)):
        if call[tag] not in (None, encoding.dtype):
            raise MalformedError(f"{tag} is {call[tag]}, but the tensor is {encoding.dtype}")
        if not encoding.is_real:
            raise MalformedError(f"the {encoding.dtype} tensor needs quantization")
        axis = encoding.quantization.axis if encoding.quantization else None
        if axis is not None and call["axis"] is not None and axis_of(call["axis"], x.rank) != axis:
            raise MalformedError(f"axis is {call['axis']}, but the tensor's scales run along axis {axis}")
    return x


def _in_float(op: ops.UnaryFunction, b: GraphBuilder, call: GraphOperation) -> Operand:
    return b.unary(op, to_float(b, call.inputs[0]))


def _comparison(op: ops.BinaryFunction, b: GraphBuilder, call: GraphOperation) -> Operand:
    return b.binary(op, *promote(b, *call.inputs), to=BOOL)


def _logical(op: ops.Operator, b: GraphBuilder, call: GraphOperation) -> Operand:
    return b.emit(op, *(to_bool(b, x) for x in call.inputs))


_WITH_TWO_OPERANDS: dict[ops.BinaryFunction, Callable[..., Operand]] = {
    "ADD": _binary, "MUL": _binary, "SUB": _binary, "MAXIMUM": _extreme, "MINIMUM": _extreme,
    "EQUAL": _comparison, "GREATER": _comparison, "GREATER_EQUAL": _comparison,
    "LESS": _comparison, "LESS_EQUAL": _comparison, "NOT_EQUAL": _comparison,
}  # fmt: skip
_IN_FLOAT: tuple[ops.UnaryFunction, ...] = ("CEIL", "COS", "FLOOR", "LOG", "ROUND", "RSQRT", "SIN", "SQRT")

RECIPES: dict[str, GraphRecipe] = {
    **{op: partial(recipe, op) for op, recipe in _WITH_TWO_OPERANDS.items()},
    **{op: partial(_in_float, op) for op in _IN_FLOAT},
    "ABS": lambda b, call: _absolute(b, *promote(b, *call.inputs)),
    "BIAS_ADD": _bias_add,
    "CAST": _cast,
    "CLIP": _clip,
    "DIV": _div,
    "ELTWISE": _eltwise,
    "ERF": _erf,
    "EXP": _exp,
    "GELU": lambda b, call: b.emit(ops.Gelu(call["approximate"]), to_float(b, call.inputs[0])),
    "HARD_SIGMOID": _hard_sigmoid,
    "HSWISH": partial(_rectifier, ops.Unary("HARD_SWISH"), EIGHT_BITS),
    "LEAKY_RELU": _leaky_relu,
    "LOGICAL_AND": partial(_logical, ops.Binary("LOGICAL_AND")),
    "LOGICAL_NOT": partial(_logical, ops.Unary("LOGICAL_NOT")),
    "LOGICAL_OR": partial(_logical, ops.Binary("LOGICAL_OR")),
    "MOD": _mod,
    "NEG": lambda b, call: b.unary("NEG", *promote(b, *call.inputs)),
    "POW": _pow,
    "PRELU": _prelu,
    "QUANT_DTYPE_CAST": _quant_dtype_cast,
    "RECIPROCAL": lambda b, call: b.binary("DIV", real(1), to_float(b, call.inputs[0])),
    "RELU": partial(_rectifier, ops.Clamp(ops.RELU), KERNEL_DTYPES),
    "RELU6": partial(_rectifier, ops.Clamp(ops.RELU6), KERNEL_DTYPES),
    "SCALE": _scale,
    "SELECT": _select,
    "SIGMOID": lambda b, call: bounded_activation(b, _LOGISTIC, call.inputs[0], call.target),
    "SQUARE": _square,
    "SQUARED_DIFFERENCE": _squared_difference,
    "SWISH": _swish,
    "TANH": lambda b, call: bounded_activation(b, _TANH, call.inputs[0], call.target),
    "WHERE": lambda b, call: _choose(b, call, to_bool(b, call.inputs[0])),
}
