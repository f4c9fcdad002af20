/* The rounding primitives. docs/reference/native.md derives them, and the SIMD forms of scale_twice. */
#ifndef TENSORD_FIXEDPOINT_H
#define TENSORD_FIXEDPOINT_H

#include "engine.h"

static inline int64_t clamp64(int64_t x, int64_t low, int64_t high) {
    return x < low ? low : x > high ? high : x;
}

static inline int32_t min32(int32_t a, int32_t b) { return a < b ? a : b; }
static inline int32_t max32(int32_t a, int32_t b) { return a > b ? a : b; }

/* a * b / 2^31, ties upwards. Arm's SQRDMULH, whose one saturating case, a = b = -2^31, no caller reaches. */
static inline int32_t multiply_high(int32_t a, int32_t b) {
    return (int32_t)(((int64_t)a * b + (1 << 30)) >> 31);
}

/* x / 2^shift, ties away from zero. Arm's SRSHL, after subtracting one from a negative x. */
static inline int32_t shift_rounding(int32_t x, int shift) {
    return shift ? (int32_t)((x + (INT64_C(1) << (shift - 1)) - (x < 0)) >> shift) : x;
}

/* x * 2^shift for a shift of at most 31, saturating. Arm's SQSHL. */
static inline int32_t shift_saturating(int32_t x, int shift) {
    return (int32_t)clamp64(x * (INT64_C(1) << shift), INT32_MIN, INT32_MAX);
}

/* x * scale, rounded once by the multiplication and again by the shift. */
static inline int32_t scale_twice(int32_t x, struct td_scale scale) {
    if (scale.shift > 0) return multiply_high(shift_saturating(x, scale.shift), scale.multiplier);
    return shift_rounding(multiply_high(x, scale.multiplier), -scale.shift);
}

/* x * scale for a 48-bit x and a shift below 15: the multiplier is cut to 15 bits, and ties go upwards. */
static inline int64_t scale_wide(int64_t x, struct td_scale scale) {
    int64_t multiplier = scale.multiplier < 0x7FFF0000 ? (scale.multiplier + (1 << 15)) >> 16 : 0x7FFF;
    int shift = 15 - scale.shift;
    return (x * multiplier + (INT64_C(1) << (shift - 1))) >> shift;
}

/* To the nearest integer, ties to even, for |x| <= 2^22: the sum has no bits left for a fraction. */
static inline int32_t round_even(float x) { return (int32_t)((x + 0x1.8p23f) - 0x1.8p23f); }

/* x * factor as ONNX has it: x and the product are rounded to single precision, and that to an integer, each
 * with ties to even. It saturates beyond any output's range. x86's CVTPS2DQ, and Arm's FCVTNS. */
static inline int32_t scale_even(float x, float factor) {
    x *= factor;
    x = x > -0x1p22f ? x : -0x1p22f;
    return round_even(x < 0x1p22f ? x : 0x1p22f);
}

static inline uint8_t narrow_scalar(int32_t scaled, struct td_narrowing narrowing) {
    int64_t value = (int64_t)scaled + narrowing.zero_point;
    return (uint8_t)(clamp64(value, narrowing.low, narrowing.high) ^ narrowing.flip);
}

#endif
