/* The inner loops that each instruction set supplies. tensord_native/packing.py lays out their constants.
 *
 * No kernel reads or writes beyond a tensor. Only staged bands, which lie in scratch memory with slack behind
 * them, are read in whole vectors.
 */
#ifndef TENSORD_KERNELS_H
#define TENSORD_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "engine.h"

/* For code that must see its arguments as constants, so that its arrays become registers. */
#define TD_INLINE static inline __attribute__((always_inline))
#define TD_UNROLL _Pragma("GCC unroll 16")

/* Patches times weights. Weights and scales come in panels, each one vector of output channels wide. */
struct td_product {
    const uint8_t *input;
    const uint32_t *pixels, *segments;
    size_t pixel_count, segment_count, segment_bytes;
    const uint8_t *weights;
    const void *scales;
    size_t panel_bytes, channels;
    const int32_t *terms; /* One to add to each pixel's accumulators, or null. */
    uint8_t *output;
    size_t output_stride;
    struct td_narrowing narrowing;
    bool full_range;
};

/* `rows` flat rows of `length` outputs: element i sums the staged elements i beyond each tap. */
struct td_strips {
    const uint8_t *input;
    const uint32_t *taps;
    size_t tap_count, parts, period;
    size_t rows, length, input_stride;
    const uint8_t *weights;
    const void *scales;
    uint8_t *output;
    struct td_narrowing narrowing;
    bool three_by_three;
};

/* Gather `count` runs of `length` bytes, `stride` apart, into consecutive operands. */
struct td_runs {
    uint8_t *output;
    const uint8_t *input;
    size_t count, length, stride;
    uint8_t flip;
    bool widen;
};

struct td_kernels {
    size_t panel_channels, panel_scale_bytes;
    void (*stage)(const struct td_runs *runs);
    void (*multiply)(const struct td_product *product);
    /* terms[i] = factor * the sum of patch i, over `length` bytes of each segment. Null where weights are wide
     * enough to hold their offset. */
    void (*sum_patches)(const struct td_product *product, size_t length, int32_t factor, int32_t *terms);
    void (*depthwise)(const struct td_strips *strips);
    void (*linear)(const struct td_linear *step, const uint8_t *first, const uint8_t *second, uint8_t *output,
                   size_t count);
    void (*lookup)(const uint8_t *table, const uint8_t *input, uint8_t *output, size_t count);
};

/* Store the lowest `count` bytes, fewer than eight. */
TD_INLINE void store_few(uint8_t *output, uint64_t bytes, size_t count) {
    TD_UNROLL for (size_t size = 4; size; size /= 2) {
        if (!(count & size)) continue;
        memcpy(output, &bytes, size);
        output += size;
        bytes >>= 8 * size;
    }
}

/* For taps packed in fours, where each row of a 3x3 kernel is one group: by how many kernel rows the window
 * moves from one output row to the next, if by 1 or 2. Otherwise 0. */
static inline int rolling_stride(const struct td_strips *s) {
    if (!s->three_by_three) return 0;
    return s->input_stride == s->taps[4] ? 1 : s->input_stride == 2 * (size_t)s->taps[4] ? 2 : 0;
}

/* A linear step's factors as pairs of int16: factor * x = lower * x + upper * (x << 7). */
static inline int32_t lower_factors(const struct td_linear *step) {
    return (step->first_factor & 127) | (step->second_factor & 127) << 16;
}

static inline int32_t upper_factors(const struct td_linear *step) {
    return (int32_t)((uint16_t)(step->first_factor >> 7) | (uint32_t)(step->second_factor >> 7) << 16);
}

extern const struct td_kernels td_portable_kernels, td_avx2_kernels, td_avx512_kernels, td_neon_kernels,
    td_neondot_kernels;

#endif
