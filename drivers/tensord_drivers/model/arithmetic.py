"""What elementwise operators make of quantized values, exactly, under each rule of rounding.

Bytes have so few values that whoever runs these operators can work out every result beforehand.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensord_drivers.model import fixedpoint
from tensord_drivers.model import operators as ops
from tensord_drivers.model.fixedpoint import Integers, round_away, scale_twice
from tensord_drivers.model.operators import Array
from tensord_drivers.model.refusals import MalformedError, UnsupportedOperationError
from tensord_shm.specs import QuantParams

BYTES = ("int8", "uint8")
QUANTIZED = (*BYTES, "int16")
RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int16": (-32768, 32767)}

Function = Callable[..., Array]
"""Takes each operand's elements less their zero point, and gives the result's."""


class Scaling(NamedTuple):
    """How the integers of a tensor with one scale stand for reals."""

    dtype: str
    scale: np.float32
    zero_point: int

    @classmethod
    def of(cls, dtype: str, quantization: QuantParams | None) -> "Scaling":
        if quantization is None or dtype not in RANGES:
            raise UnsupportedOperationError(f"its {dtype} tensors are not quantized")
        if len(quantization.scales) > 1:
            raise UnsupportedOperationError("only weights can be quantized per channel")
        (zero_point,), (low, high) = quantization.zero_points, RANGES[dtype]
        if not low <= zero_point <= high:
            raise MalformedError(f"the zero point {zero_point} does not fit {dtype}")
        if dtype == "int16" and zero_point:
            raise UnsupportedOperationError("int16 needs a zero point of 0")
        return cls(dtype, np.float32(quantization.scales[0]), zero_point)

    def every_value(self) -> Integers:
        """From the least up, less the zero point."""
        low, high = RANGES[self.dtype]
        return np.arange(low, high + 1) - self.zero_point

    def limits(self, operator: ops.Operator) -> tuple[int, int]:
        """The integers between which the operator's result lies."""
        if (bounds := getattr(operator, "bounds", ops.UNBOUNDED)) == ops.UNBOUNDED:
            return RANGES[self.dtype]
        rounded = round_away if operator.rounding == "fixed_point" else np.rint
        low, high = (rounded(np.array(bounds, np.float32) / self.scale) + self.zero_point).clip(
            *RANGES[self.dtype]
        )
        return int(low), int(high)


def function_of(operator: ops.Operator, inputs: Sequence[Scaling], y: Scaling) -> Function | None:
    """None if the operator has no such function under its rule. That of a Concatenate is for one part."""
    if isinstance(operator, ops.Lookup):
        table = np.frombuffer(operator.table, y.dtype).astype(np.int64) - y.zero_point
        return lambda q: table[q - inputs[0].every_value()[0]]
    rule = _by_reals if operator.rounding == "nearest_even" else _by_fixed_point
    if (unclamped := rule(operator, inputs, y)) is None:
        return None
    low, high = (limit - y.zero_point for limit in y.limits(operator))
    return lambda *q: np.fmin(np.fmax(unclamped(*q), low), high).astype(np.int64, copy=False)


_REAL_FUNCTIONS: dict[str, Function] = {
    "ABS": np.abs, "CEIL": np.ceil, "EXP": np.exp, "FLOOR": np.floor, "LOG": np.log, "NEG": np.negative,
    "SQRT": np.sqrt, "TANH": np.tanh, "ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "DIV": np.divide,
    "MAXIMUM": np.maximum, "MINIMUM": np.minimum, "POW": np.power,
    "ERF": np.vectorize(math.erf, [np.float64]),
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) ** 2,
    "ELU": lambda x: np.expm1(x.clip(max=0)) + x.clip(0),
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "HARD_SWISH": lambda x: x * (x + 3).clip(0, 6) / 6,
    "PRELU": lambda x, slope: np.where(x < 0, x * slope, x),
}  # fmt: skip


def real_function(operator: ops.Operator) -> Function | None:
    """What the operator computes from reals, before its bounds apply."""
    match operator:
        case ops.Unary(function) | ops.Binary(function):
            return _REAL_FUNCTIONS.get(function)
        case ops.LeakyRelu(alpha):
            return lambda x: _REAL_FUNCTIONS["PRELU"](x, alpha)
        case ops.Gelu(approximate):
            return (
                _approximate_gelu
                if approximate
                else lambda x: x * (1 + _REAL_FUNCTIONS["ERF"](x / 2**0.5)) / 2
            )
        case ops.Clamp() | ops.Quantize() | ops.Concatenate():
            return np.asarray
    return None


def _approximate_gelu(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)


def _by_reals(operator: ops.Operator, inputs: Sequence[Scaling], y: Scaling) -> Function | None:
    if (real := real_function(operator)) is None:
        return None
    return lambda *qs: np.rint(
        real(*(q * float(x.scale) for q, x in zip(qs, inputs, strict=True))) / float(y.scale)
    )


def _by_fixed_point(operator: ops.Operator, inputs: Sequence[Scaling], y: Scaling) -> Function | None:
    """TFLite's reference kernels work out their factors in double precision."""
    x = inputs[0]
    ratio = float(x.scale) / float(y.scale)
    if any(each.dtype != y.dtype for each in inputs) and not isinstance(operator, ops.Quantize):
        return None
    match operator:
        case ops.Quantize() | ops.Clamp():
            return lambda q: scale_twice(q, ratio)
        case ops.LeakyRelu(alpha):
            slope = float(x.scale) * alpha / float(y.scale)
            sign = -1 if slope < 0 else 1
            return lambda q: np.where(q >= 0, scale_twice(q, ratio), sign * scale_twice(q, abs(slope)))
        case _ if y.dtype not in BYTES:
            return None
        case ops.Unary("ELU" | "EXP" | "LOG" | "LOGISTIC" | "TANH") | ops.Gelu():
            return lambda q: round_away(
                _in_floats(operator, q.astype(np.float32) * x.scale) * (np.float32(1) / y.scale)
            )
        case ops.Unary("ABS"):
            return lambda q: scale_twice(np.abs(q), x.scale / y.scale)
        case ops.Unary("SQRT"):
            return lambda q: np.trunc(np.sqrt(q.astype(np.float32) * x.scale) / y.scale)
        case ops.Unary("RSQRT"):
            factor = 2**-20 / float(np.sqrt(x.scale) * y.scale)
            return lambda q: np.where(q > 0, scale_twice(fixedpoint.inverse_root(q.clip(1)), factor), 255)
        case ops.Binary("MAXIMUM" | "MINIMUM" as name):  # Of the stored integers, whatever they stand for.
            return lambda p, q: (
                _REAL_FUNCTIONS[name](p + x.zero_point, q + inputs[1].zero_point) - y.zero_point
            )
        case ops.Binary("DIV"):
            return lambda p, q: _quotient(p, q, x.scale / (inputs[1].scale * y.scale))
        case ops.Binary("SQUARED_DIFFERENCE"):
            first, second, _ = sum_factors(x, inputs[1], y, 7)
            last = (2 * float(max(x.scale, inputs[1].scale))) ** 2 / (float(y.scale) * (1 << 14))
            return lambda p, q: scale_twice(
                (scale_twice(p << 7, first) - scale_twice(q << 7, second)) ** 2, last
            )
        case ops.Unary("HARD_SWISH"):
            return lambda q: _hard_swish(q, x, y)
        case ops.Binary("MUL"):
            return lambda p, q: scale_twice(p * q, product_factor(x, inputs[1], y))
        case ops.Binary("PRELU"):
            factor = product_factor(x, inputs[1], y)
            return lambda p, q: np.where(p >= 0, scale_twice(p, ratio), scale_twice(p * q, factor))
        case ops.Binary("ADD" | "SUB" as name):
            (first, second, last), sign = sum_factors(x, inputs[1], y, 20), -1 if name == "SUB" else 1
            return lambda p, q: scale_twice(
                scale_twice(p << 20, first) + sign * scale_twice(q << 20, second), last
            )
        case ops.Concatenate() if y.dtype == "uint8":
            step, zero = x.scale * (np.float32(1) / y.scale), np.float32(x.zero_point)
            return lambda q: round_away((q.astype(np.float32) + zero) * step - zero * step)
    return None


def product_factor(a: Scaling, b: Scaling, y: Scaling) -> float:
    return float(a.scale) * float(b.scale) / float(y.scale)


def sum_factors(a: Scaling, b: Scaling, y: Scaling, headroom: int) -> tuple[float, float, float]:
    """Both operands are shifted left and brought to a common scale, and their sum to the output's."""
    common = 2 * float(max(a.scale, b.scale))
    return float(a.scale) / common, float(b.scale) / common, common / (float(y.scale) * (1 << headroom))


def _in_floats(operator: ops.Operator, reals: Array) -> Array:
    """Rounding a double gives the same float on every CPU, which single-precision libraries do not."""
    doubles, function = reals.astype(np.float64), real_function(operator)
    assert function is not None
    if operator == ops.Unary("LOGISTIC"):
        return 1 / (1 + np.asarray(np.exp(-doubles), np.float32))
    return np.asarray(function(doubles.clip(0) if operator == ops.Unary("LOG") else doubles), np.float32)


def _quotient(p: Integers, q: Integers, factor: np.float32) -> Integers:
    """p, shifted left as far as it goes, times the reciprocal of q. Dividing by zero saturates."""
    multiplier, shift = map(int, fixedpoint.split_scale(factor))
    dividend, divisor = np.where(q < 0, -p, p), np.abs(q).clip(1)
    headroom = 31 - np.frexp(np.where(dividend < 0, -dividend - 1, dividend))[1]
    exponent = np.frexp(divisor)[1] - 1
    reciprocal = fixedpoint.reciprocal_of_one_plus((divisor << (31 - exponent)) - (1 << 31))
    scaled = fixedpoint.multiply_high(fixedpoint.multiply_high(dividend << headroom, reciprocal), multiplier)
    right = (exponent + headroom - shift).clip(1, 62).astype(np.int64)
    return np.where(q == 0, p << 8, (scaled + (1 << (right - 1)) - (scaled < 0)) >> right)


def _hard_swish(q: Integers, x: Scaling, y: Scaling) -> Integers:
    """x * relu6(x + 3) / 6 in 16-bit fixed point."""

    def split(real: np.float32) -> tuple[int, int]:
        multiplier, shift = map(int, fixedpoint.split_scale(real))
        return min((multiplier + (1 << 15)) >> 16, 32767), shift

    fine, fine_scale = q << 7, x.scale / np.float32(128)
    output_multiplier, output_shift = split(fine_scale / y.scale)
    gate_multiplier, gate_shift = split(fine_scale / np.float32(3 / 32768))
    if output_shift > 0:
        raise UnsupportedOperationError("its input's scale is more than 128 times its output's")
    gate = fixedpoint.saturate(fine << max(gate_shift - 1, 0), 16)
    gate = fixedpoint.multiply_high(gate, gate_multiplier, 16)
    gate = (
        fixedpoint.saturate(2 * gate, 16) if gate_shift > 0 else fixedpoint.shift_rounding(gate, -gate_shift)
    )
    product = ((gate + (1 << 15)) >> 1) * fixedpoint.multiply_high(fine, output_multiplier, 16)
    return fixedpoint.shift_rounding(np.sign(product) * (np.abs(product) >> 15), -output_shift)
