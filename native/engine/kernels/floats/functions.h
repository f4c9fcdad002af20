/* Functions of floats without branches or calls, so that a loop over them is vectorized. */
#ifndef TENSORD_FUNCTIONS_H
#define TENSORD_FUNCTIONS_H

#include <math.h>

#include "kernels/kernels.h"

TD_INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

TD_INLINE float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

TD_INLINE float one_nan(float x) { return x == x ? x : NAN; }

/* A NaN stays one. */
TD_INLINE float bounded(float x, float low, float high) {
    x = low > x ? low : x;
    return high < x ? high : x;
}

/* Added to a small number, this rounds it to an integer, and leaves that in the sum's lowest bits. */
static const float ROUNDER = 0x1.8p23f;
/* ln 2 in two parts. The first is so short that its product with an exponent is exact. */
static const float LN2_HIGH = 0x1.63p-1f, LN2_LOW = (float)(M_LN2 - 0x1.63p-1);

/* e^x = 2^n e^r with |r| <= ln 2 / 2, for an x at which that is finite. A result below 2^-126 is 0.
 * The polynomial is a minimax fit, and the error is below 2 units in the last place. */
TD_INLINE float finite_exp(float x) {
    const float shifted = x * (float)M_LOG2E + ROUNDER, n = shifted - ROUNDER;
    const float r = (x - n * LN2_HIGH) - n * LN2_LOW, s = r * r;
    const float higher = (0.49999994f + r * 0.16666521f) + s * ((0.04166839f + r * 0.008368717f) + s * 0.0013814599f);
    const float p = 1 + (r + s * higher);
    return x > -87.33f ? from_bits(bits_of(p) + (bits_of(shifted) << 23)) : 0;
}

TD_INLINE float exponential(float x) {
    const float y = finite_exp(x);
    return x <= 0x1.62e42ep6f ? y : x + INFINITY;
}

TD_INLINE float logistic(float x) { return 1 / (1 + exponential(-x)); }

/* Near 0, where the quotient would cancel, by Taylor's series. */
TD_INLINE float hyperbolic_tangent(float x) {
    const float s = x * x;
    const float near = x + x * s * (-1 / 3.f + s * (2 / 15.f + s * (-17 / 315.f + s * (62 / 2835.f))));
    const float far = copysignf(1 - 2 / (exponential(2 * fabsf(x)) + 1), x);
    return s < 0.09f ? near : far;
}

/* x = 2^n m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)) by its series. */
TD_INLINE float logarithm(float x) {
    const bool tiny = x < 0x1p-126f;
    const uint32_t bits = bits_of(x * (tiny ? 0x1p24f : 1));
    const int32_t exponent = (int32_t)(bits - bits_of((float)M_SQRT1_2)) >> 23;
    const float m = from_bits(bits - ((uint32_t)exponent << 23)), n = (float)exponent - (tiny ? 24.f : 0);
    const float t = (m - 1) / (m + 1), s = t * t;
    const float series = 2 * t + t * s * (2 / 3.f + s * (2 / 5.f + s * (2 / 7.f + s * (2 / 9.f))));
    float y = n * LN2_HIGH + (series + n * LN2_LOW);
    y = x < INFINITY ? y : x;
    y = x == 0 ? -INFINITY : y;
    return x < 0 ? NAN : y;
}

TD_INLINE float power(float x, float y) {
    const float size = exponential(y * logarithm(fabsf(x)));
    const int32_t whole = (int32_t)(fabsf(y) < 0x1p24f ? y : 0); /* Larger floats are even numbers. */
    const float signed_size = from_bits(bits_of(size) | (bits_of(x) & (uint32_t)whole << 31));
    const float fractional = x < 0 ? NAN : size;
    const float result = (float)whole == y ? signed_size : fabsf(y) < 0x1p24f ? fractional : size;
    return y == 0 ? 1 : x == 1 ? 1 : result;
}

/* 1 - erf |x|, to within 3e-7: formula 7.1.26 of Abramowitz and Stegun. */
TD_INLINE float error_tail(float x) {
    const float t = 1 / (1 + 0.3275911f * fabsf(x));
    const float p = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    return t * p * finite_exp(-x * x);
}

TD_INLINE float gelu(float x) {
    const float tail = error_tail(x * (float)M_SQRT1_2);
    return 0.5f * x * (x < 0 ? tail : 2 - tail);
}

/* x (1 + tanh u) / 2 is x logistic(2u). */
TD_INLINE float approximate_gelu(float x) {
    return x * logistic((float)(M_2_SQRTPI * M_SQRT2) * (x + 0.044715f * x * x * x));
}

/* With the divisor's sign. fmodf never rounds. */
TD_INLINE float floor_remainder(float x, float y) {
    const float rest = fmodf(x, y);
    return rest != 0 && (y < 0) != (rest < 0) ? rest + y : rest;
}

#endif
