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
#include "kernels/floats/floats.h"

/* For code that must see its arguments as constants, so that its arrays become registers. */
#define TD_INLINE static inline __attribute__((always_inline))
#define TD_PRAGMA(text) _Pragma(#text)
#define TD_UNROLL_BY(times) TD_PRAGMA(GCC unroll times)
#define TD_UNROLL TD_UNROLL_BY(16)
/* Keeps a short loop whole until the compiler has had the chance to make it one vector operation. */
#define TD_VECTOR_LOOP TD_UNROLL_BY(1)

/* Call `function` with one more argument: the mode of a narrowing that is not raw, as a constant. */
#define TD_WITH_MODE(mode, function, ...)                         \
    ((mode) == TD_RECTIFIED ? function(__VA_ARGS__, TD_RECTIFIED) \
     : (mode) == TD_SMALL   ? function(__VA_ARGS__, TD_SMALL)     \
     : (mode) == TD_GENERAL ? function(__VA_ARGS__, TD_GENERAL)   \
                            : function(__VA_ARGS__, TD_FLOATING))

/* The compiler lifts these switches out of the loops that call them. */
TD_INLINE int32_t load_element(const void *elements, size_t index, int32_t type) {
    if (type == TD_UINT8) return ((const uint8_t *)elements)[index];
    if (type == TD_INT8) return ((const int8_t *)elements)[index];
    return ((const int16_t *)elements)[index];
}

TD_INLINE void store_element(void *elements, size_t index, int32_t value, size_t bytes) {
    if (bytes == 1) {
        ((uint8_t *)elements)[index] = (uint8_t)value;
    } else {
        ((int16_t *)elements)[index] = (int16_t)value;
    }
}

/* Patches times weights. Weights and scales come in panels, each one vector of output channels wide. */
struct td_product {
    const uint8_t *input;
    const uint32_t *pixels, *segments;
    size_t pixel_count, segment_count, segment_bytes;
    const uint8_t *weights;
    const void *scales;
    size_t panel_bytes, channels;
    const uint8_t *partial_sums; /* To start from, in place of the biases, or null. */
    const uint32_t *origins;
    const int32_t *terms; /* One to add to each pixel's accumulators, or null. */
    uint8_t *output;
    size_t output_stride;
    struct td_narrowing narrowing;
    bool full_range;
};

TD_INLINE const int32_t *partial_sums_of(const struct td_product *p, size_t pixel, size_t channel) {
    return (const int32_t *)(p->partial_sums + p->origins[pixel]) + channel;
}

/* For Winograd's method: `count` tiles side by side in a staged band, which are a task's from number `first` on. */
struct td_tile_row {
    const uint8_t *staged;
    size_t row_bytes, pixel_bytes;
    void *points;
    size_t first, count, blocks;
    int32_t stride;
};

/* Where a tile's results go, and how much of it lies within the output. */
struct td_tile {
    uint8_t *output;
    int32_t rows, columns;
};

/* A task's transformed tiles times the weights. `sums` is scratch memory. */
struct td_tiles {
    const struct td_tile *tiles;
    const void *points;
    void *sums;
    size_t count, blocks;
    const uint8_t *weights;
    const void *scales;
    size_t panel_bytes, channels, pixel_stride, row_stride;
    struct td_narrowing narrowing;
    int32_t stride;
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

/* Gather `count` runs of `length` bytes, `stride` apart, into runs of operands `output_stride` bytes apart. */
struct td_runs {
    uint8_t *output;
    const uint8_t *input;
    size_t count, length, stride, output_stride;
    uint8_t flip;
    bool widen;
};

enum { TD_BLEND_BLOCK = 8 }; /* Channels are blended this many at a time. Their rows have that much slack. */

/* One output row of a bilinear resize of bytes, from input rows that are already weighed. */
struct td_blend {
    const struct td_sample *columns;
    size_t width, channels;
    int32_t offset;
    int32_t *scratch;
    uint8_t *output;
};

enum { TD_SOFTMAX_ROWS = 64 };

/* At most that many rows of unsigned bytes, in the engine's own memory. `scratch` has a number for each byte. */
struct td_softmax_block {
    const uint8_t *bytes;
    size_t rows, size;
    const uint32_t *exponentials;
    uint32_t *scratch;
    void *output;
    struct td_range range;
};

struct td_kernels {
    size_t panel_channels, panel_scale_bytes;
    void (*stage)(const struct td_runs *runs);
    void (*multiply)(const struct td_product *product);
    /* terms[i] = factor * the sum of patch i, over `length` bytes of each segment. Null where weights are
     * wide enough to hold their offset. */
    void (*sum_patches)(const struct td_product *product, size_t length, int32_t factor, int32_t *terms);
    void (*depthwise)(const struct td_strips *strips);
    /* The output of these three may be their first input. */
    void (*linear)(const struct td_linear *step, const uint8_t *first, const uint8_t *second, uint8_t *output,
                   size_t count);
    void (*multiply_pairs)(const struct td_pair_product *step, const void *scales, const uint8_t *first,
                           const uint8_t *second, uint8_t *output, size_t count);
    void (*lookup)(const uint8_t *table, const uint8_t *input, uint8_t *output, size_t count);

    /* From winograd.h, or null. */
    void (*transform_tiles)(const struct td_tile_row *row);
    void (*multiply_tiles)(const struct td_tiles *tiles);

    /* From plain.h. */
    void (*softmax_bytes)(const struct td_softmax_block *block);
    void (*quantize)(const float *input, void *output, size_t count, const struct td_quantize *step);
    void (*scale_reals)(const int32_t *sums, const int32_t *upper, const double *biases,
                        const double *factors, void *output, size_t count, struct td_range range);
    void (*dequantize)(const void *input, float *output, size_t count, int32_t type, int32_t zero_point,
                       float scale);
    void (*add_rows)(int32_t *sums, const void *input, size_t rows, size_t length, int32_t type);
    void (*blend_floats)(const struct td_blend *blend, const float *above, const float *below);
    void (*blend_integers)(const struct td_blend *blend, const int32_t *line);
    const struct td_float_kernels *floats;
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

/* For a 3x3 kernel, whose second row starts with the second `group` of taps: by how many kernel rows the
 * window moves from one output row to the next, if by 1 or 2. Otherwise 0. */
static inline int rolling_stride(const struct td_strips *s, size_t group) {
    if (!s->three_by_three) return 0;
    const size_t down = s->taps[group];
    return s->input_stride == down ? 1 : s->input_stride == 2 * down ? 2 : 0;
}

const struct td_kernels *td_kernels_of(uint32_t instruction_set);

/* The vector kernels leave the ends of their rows to these. */
extern const struct td_kernels td_portable_kernels;

#endif
