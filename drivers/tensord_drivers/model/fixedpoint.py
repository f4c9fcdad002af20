"""The rounding primitives of fixed-point arithmetic, on int64 arrays, for what is computed ahead of runs."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensord_drivers.model.refusals import UnsupportedOperationError

Integers = NDArray[np.int64]

_MAX_SHIFT = 30


def round_away(x: ArrayLike) -> NDArray[np.float64]:
    """To the nearest whole number, ties away from zero."""
    reals = np.asarray(x, np.float64)
    whole = np.trunc(reals)
    return np.asarray(whole + np.trunc(2 * np.nan_to_num(reals - whole)))


def split_scale(real: ArrayLike, max_shift: int = _MAX_SHIFT) -> tuple[Integers, Integers]:
    """The multiplier, 0 or from 2^30 to 2^31 - 1, and the shift with real = multiplier * 2^(shift - 31)."""
    reals = np.asarray(real, np.float64)
    fraction, shift = np.frexp(reals)
    multiplier = np.floor(fraction * 2**31 + 0.5)
    carries = multiplier == 2**31
    multiplier, shift = np.where(carries, 2**30, multiplier), shift + carries
    if not (np.isfinite(reals) & (reals >= 0) & (shift <= max_shift)).all():
        raise UnsupportedOperationError(
            f"its scales call for a factor outside the range from 0 to 2^{max_shift}"
        )
    vanishes = (shift < -31) | (multiplier == 0)
    return np.where(vanishes, 0, multiplier).astype(np.int64), np.where(vanishes, -1, shift).astype(np.int64)


def saturate(x: Integers, bits: int = 32) -> Integers:
    return np.asarray(np.clip(x, -(1 << (bits - 1)), (1 << (bits - 1)) - 1))


def multiply_high(a: Integers, b: Integers | int, bits: int = 32) -> Integers:
    """a * b / 2^(bits - 1), ties upwards."""
    return (a * b + (1 << (bits - 2))) >> (bits - 1)


def shift_rounding(x: Integers, shift: int) -> Integers:
    """x / 2^shift, ties away from zero."""
    return (x + (1 << (shift - 1)) - (x < 0)) >> shift if shift else x


def scale_twice(x: Integers, real: ArrayLike) -> Integers:
    """x * real, rounded once by the multiplication and again by the shift."""
    multiplier, shift = map(int, split_scale(real))
    if shift > 0:
        return multiply_high(saturate(x << shift), multiplier)
    return shift_rounding(multiply_high(x, multiplier), -shift)


def exp_of_negative(x: Integers) -> Integers:
    """e^x in Q0.31 for x <= 0 in Q5.26: a quartic around -1/8, times a constant for each higher bit."""

    def q31(real: float) -> int:
        return round(real * 2**31)

    quarter = 1 << 24
    within = (x & (quarter - 1)) - quarter
    t = (within << 5) + (1 << 28)
    square = multiply_high(t, t)
    higher = shift_rounding(multiply_high(square, square), 2) + multiply_high(square, t)
    series = t + shift_rounding(multiply_high(higher, q31(1 / 3)) + square, 1)
    result = q31(math.exp(-1 / 8)) + multiply_high(series, q31(math.exp(-1 / 8)))
    for bit in range(7):
        factor = q31(math.exp(-(2**bit) / 4))
        result = np.where((within - x) & (quarter << bit), multiply_high(result, factor), result)
    return np.where(x == 0, 2**31 - 1, result)


def reciprocal_of_one_plus(x: Integers) -> Integers:
    """1 / (1 + x) for x in [0, 1), both in Q0.31: three Newton steps in Q2.29 from 48/17 - 32/17 d."""
    half = (x + 2**31) >> 1
    estimate = round(48 / 17 * 2**29) + multiply_high(half, -round(32 / 17 * 2**29))
    for _ in range(3):
        estimate += saturate(multiply_high(estimate, 2**29 - multiply_high(half, estimate)) << 2)
    return saturate(estimate << 1)


def inverse_root(x: Integers) -> Integers:
    """2^20 / sqrt(x) for x from 1 to 2^16: five Newton steps in Q3.28 from 1, on x moved into [1/4, 1)."""
    pairs = (29 - np.frexp(x)[1].astype(np.int64)) // 2
    half, estimate = shift_rounding((x << 2 * pairs) >> 1, 1), np.full_like(x, 2**28)
    for _ in range(5):
        cube = saturate(multiply_high(multiply_high(estimate, estimate), estimate) << 6)
        estimate = saturate((multiply_high(estimate, 3 << 27) - multiply_high(half, cube)) << 3)
    root = multiply_high(estimate, round(2**30.5))
    return np.where(x == 1, 2**20, multiply_high(1 << (9 + pairs), root))
