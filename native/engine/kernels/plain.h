/* Kernels in plain C that compilers vectorize well. Each instruction set's file includes its own copy, and
 * lists them with TD_PLAIN_KERNELS. */
#ifndef TENSORD_PLAIN_H
#define TENSORD_PLAIN_H

#include "fixedpoint.h"
#include "kernels.h"
#include "softmax.h"

/* Rounding is C's round(), ties away from zero, without the call. The addend is the largest number below 1/2,
 * with which the sum reaches the next integer exactly from a tie on. NaN counts as least. */

static void quantize(const float *input, void *output, size_t count, const struct td_quantize *step) {
    const struct td_range range = step->range;
    const float scale = step->scale;
    const bool ties_to_even = step->ties_to_even;
    const float low = (float)(range.low - range.zero_point), high = (float)(range.high - range.zero_point);
    for (size_t i = 0; i < count; i++) {
        float x = input[i] / scale;
        x = x > low ? x : low;
        x = x < high ? x : high;
        const int32_t whole =
            ties_to_even ? round_even(x) : (int32_t)(x + __builtin_copysignf(0x1.fffffep-2f, x));
        store_element(output, i, whole + range.zero_point, range.output_bytes);
    }
}

static void scale_reals(const int32_t *sums, const int32_t *upper, const double *biases,
                        const double *factors, void *output, size_t count, struct td_range range) {
    const double low = range.low - range.zero_point, high = range.high - range.zero_point;
    for (size_t i = 0; i < count; i++) {
        double x = (upper ? sums[i] + 256.0 * upper[i] + biases[i] : sums[i]) * factors[i];
        x = x > low ? x : low;
        x = x < high ? x : high;
        store_element(output, i,
                      (int32_t)(x + __builtin_copysign(0x1.fffffffffffffp-2, x)) + range.zero_point,
                      range.output_bytes);
    }
}

static void dequantize(const void *input, float *output, size_t count, int32_t type, int32_t zero_point,
                       float scale) {
    for (size_t i = 0; i < count; i++) output[i] = (float)(load_element(input, i, type) - zero_point) * scale;
}

/* Sixteen columns of up to 128 rows of bytes, whose sums fit 16 bits. */
TD_INLINE void sum_block(int32_t *restrict sums, const uint8_t *input, size_t rows, size_t stride,
                         size_t fresh, const int32_t type) {
    int16_t block[16] = {0};
    for (size_t row = 0; row < rows; row++, input += stride) {
    TD_VECTOR_LOOP for (size_t i = 0; i < 16; i++) {
            block[i] = (int16_t)(block[i] + load_element(input, i, type));
        }
    }
    for (size_t i = fresh; i < 16; i++) sums[i] += block[i];
}

static void add_rows(int32_t *restrict sums, const void *input, size_t rows, size_t length, int32_t type) {
    if (type == TD_INT16 || length < 16 || rows < 8) {
        for (size_t row = 0; row < rows; row++) {
            for (size_t i = 0; i < length; i++) sums[i] += load_element(input, row * length + i, type);
        }
        return;
    }
    for (size_t row = 0; row < rows; row += 128) {
        for (size_t next = 0; next < length; next += 16) {
            const size_t start = next + 16 <= length ? next : length - 16,
                         count = rows - row < 128 ? rows - row : 128;
            const uint8_t *corner = (const uint8_t *)input + row * length + start;
            type == TD_INT8 ? sum_block(sums + start, corner, count, length, next - start, TD_INT8)
                            : sum_block(sums + start, corner, count, length, next - start, TD_UINT8);
        }
    }
}

/* The reference blends uint8 in floating point, so the order of these operations is part of the result. */
static void blend_floats(const struct td_blend *blend, const float *restrict above,
                         const float *restrict below) {
    const struct td_blend b = *blend;
    int32_t *restrict blended = b.scratch;
    for (size_t x = 0; x < b.width; x++) {
        const size_t left = b.columns[x].lower * b.channels, right = b.columns[x].upper * b.channels;
        const float near = 1 - b.columns[x].fraction, far = b.columns[x].fraction;
        for (size_t c = 0; c < b.channels; c += TD_BLEND_BLOCK) {
            TD_VECTOR_LOOP for (size_t i = c; i < c + TD_BLEND_BLOCK; i++) {
                blended[x * b.channels + i] =
                    (int32_t)(above[left + i] * near + below[left + i] * near + above[right + i] * far +
                              below[right + i] * far + 0.5f);
            }
        }
    }
    for (size_t i = 0; i < b.width * b.channels; i++) b.output[i] = (uint8_t)(blended[i] - b.offset);
}

static void blend_integers(const struct td_blend *blend, const int32_t *restrict line) {
    const struct td_blend b = *blend;
    int32_t *restrict blended = b.scratch;
    for (size_t x = 0; x < b.width; x++) {
        const size_t left = b.columns[x].lower * b.channels, right = b.columns[x].upper * b.channels;
        const int32_t far = b.columns[x].fixed;
        for (size_t c = 0; c < b.channels; c += TD_BLEND_BLOCK) {
            TD_VECTOR_LOOP for (size_t i = c; i < c + TD_BLEND_BLOCK; i++) {
                blended[x * b.channels + i] =
                    line[left + i] * 1024 + (line[right + i] - line[left + i]) * far;
            }
        }
    }
    for (size_t i = 0; i < b.width * b.channels; i++) {
        b.output[i] = (uint8_t)(((blended[i] + (1 << 19) - (blended[i] < 0)) >> 20) - b.offset);
    }
}

#define TD_PLAIN_KERNELS                                                                              \
    .quantize = quantize, .scale_reals = scale_reals, .dequantize = dequantize, .add_rows = add_rows, \
    .blend_floats = blend_floats, .blend_integers = blend_integers, .softmax_bytes = softmax_bytes, .floats = &TD_FLOAT_KERNELS

#endif
