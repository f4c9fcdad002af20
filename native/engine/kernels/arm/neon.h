/* What the Arm instruction sets share. Operands are signed bytes, and a panel is two vectors. */
#ifndef TENSORD_NEON_H
#define TENSORD_NEON_H

#include <arm_neon.h>

#include "kernels/kernels.h"

enum { LANES = 8, STRIP = 16, MAX_ROWS = 4 };

struct scales {
    int32x4_t bias[2], multiplier[2], left[2], right[2]; /* `right` is negative. */
};

struct limits {
    int16x8_t zero_point;
    uint8x16_t low, high, flip;
};

TD_INLINE struct limits spread(struct td_narrowing narrowing) {
    return (struct limits){vdupq_n_s16(narrowing.zero_point), vdupq_n_u8(narrowing.low),
                           vdupq_n_u8(narrowing.high), vdupq_n_u8(narrowing.flip)};
}

/* scale_even or scale_twice, for vector number `index` from `scales` on. SRSHL rounds ties upwards, so a negative value
 * that will be shifted is first made one less. */
TD_INLINE int32x4_t scale(int32x4_t sum, const struct scales *scales, int index, const int mode) {
    const struct scales *panel = scales + index / 2;
    if (mode == TD_FLOATING) {
        return vcvtnq_s32_f32(
            vmulq_f32(vcvtq_f32_s32(sum), vreinterpretq_f32_s32(panel->multiplier[index % 2])));
    }
    const bool general = mode == TD_GENERAL;
    const int32x4_t right = panel->right[index % 2];
    if (general) sum = vshlq_s32(sum, panel->left[index % 2]);
    sum = vqrdmulhq_s32(sum, panel->multiplier[index % 2]);
    if (mode == TD_SMALL) sum = vsraq_n_s32(sum, sum, 31);
    if (general) sum = vsraq_n_s32(sum, vandq_s32(sum, right), 31);
    return vrshlq_s32(sum, right);
}

/* With the intrinsics, GCC copies the lower half to another register before it adds the upper. */
TD_INLINE int16x8_t shifted_words(int32x4_t lower, int32x4_t upper, int16x8_t zero_point) {
    int16x8_t words;
    __asm__("sqxtn %0.4h, %1.4s\n\tsqxtn2 %0.8h, %2.4s" : "=&w"(words) : "w"(lower), "w"(upper));
    return vqaddq_s16(words, zero_point);
}

TD_INLINE uint8x16_t narrow(const int32x4_t v[4], const struct limits *limits) {
    const int16x8_t low = shifted_words(v[0], v[1], limits->zero_point),
                    high = shifted_words(v[2], v[3], limits->zero_point);
    uint8x16_t bytes = vqmovun_high_s16(vqmovun_s16(low), high);
    return veorq_u8(vminq_u8(vmaxq_u8(bytes, limits->low), limits->high), limits->flip);
}

/* Store the first `count` bytes, or all sixteen. */
TD_INLINE void store_bytes(uint8_t *output, uint8x16_t bytes, size_t count) {
    if (__builtin_expect(count >= 16, 1)) {
        vst1q_u8(output, bytes);
        return;
    }
    uint8x8_t rest = vget_low_u8(bytes);
    if (count >= 8) {
        vst1_u8(output, rest);
        rest = vget_high_u8(bytes);
        output += 8;
    }
    store_few(output, vget_lane_u64(vreinterpret_u64_u8(rest), 0), count % 8);
}

TD_INLINE void scale_rows(int32x4_t sums[][4], const struct scales *scales, const int rows, const int vectors,
                          const int mode) {
    TD_UNROLL for (int i = 0; i < rows * vectors; i++) {
        sums[i % rows][i / rows] = scale(sums[i % rows][i / rows], scales, i / rows, mode);
    }
}

/* Scale and store `vectors` accumulators of each row. Going down the rows first keeps the scales in
 * registers, and gives an in-order core independent instructions. */
TD_INLINE void store_rows(int32x4_t sums[][4], const struct scales *scales, struct td_narrowing narrowing,
                          uint8_t *output, size_t stride, size_t count, const int rows, const int vectors) {
    TD_WITH_MODE(narrowing.mode, scale_rows, sums, scales, rows, vectors);
    if (vectors == 4 && count >= 16 && narrowing.low == 0 && narrowing.high == 255 && narrowing.flip) {
        /* The usual case: signed bytes, which saturation alone clamps. */
        const int16x8_t zero_point = vdupq_n_s16(narrowing.zero_point - 128);
        TD_UNROLL for (int row = 0; row < rows; row++) {
            const int8x8_t low = vqmovn_s16(shifted_words(sums[row][0], sums[row][1], zero_point));
            vst1q_s8((int8_t *)output + row * stride, vqmovn_high_s16(low, shifted_words(sums[row][2], sums[row][3], zero_point)));
        }
        return;
    }
    const struct limits limits = spread(narrowing);
    uint8x16_t bytes[MAX_ROWS];
    TD_UNROLL for (int row = 0; row < rows; row++) {
        const int32x4_t v[4] = {sums[row][0], sums[row][1], sums[row][vectors - 2], sums[row][vectors - 1]};
        bytes[row] = narrow(v, &limits);
    }
    TD_UNROLL for (int row = 0; row < rows; row++) store_bytes(output + row * stride, bytes[row], count);
}

TD_INLINE void load_biases(int32x4_t sums[][4], const struct scales *scales, const int rows,
                           const int vectors) {
    TD_UNROLL for (int i = 0; i < rows * vectors; i++) {
        sums[i / vectors][i % vectors] = scales[i % vectors / 2].bias[i % 2];
    }
}

/* The inner loops of the matrix product are volatile assembly, which stays in the order written. That order
 * spaces out dependent instructions for in-order cores, and stops the compiler from hoisting loads until it
 * runs out of registers. */
TD_INLINE int8x16_t load_now(const int8_t *address) {
    int8x16_t bytes;
    __asm__ volatile("ldr %q0, %1" : "=w"(bytes) : "m"(*(const int8_t (*)[16])address));
    return bytes;
}

/* These two also move the address on. They do not tell the compiler what they read, since no kernel writes it. */
TD_INLINE int8x16_t load_next(const uint8_t **address) {
    int8x16_t bytes;
    __asm__ volatile("ldr %q0, [%1], #16" : "=w"(bytes), "+r"(*address));
    return bytes;
}

TD_INLINE void load_next_two(int8x16_t vectors[2], const int8_t **address) {
    __asm__ volatile("ldp %q0, %q1, [%2], #32" : "=w"(vectors[0]), "=w"(vectors[1]), "+r"(*address));
}

/* While the tiles of some panels are computed, fetch the next `panels`, a share before each tile. Otherwise
 * the first tile of each would wait for memory, and the rest leave it idle. */
struct lookahead {
    const uint8_t *weights;
    size_t at, end, share;
};

TD_INLINE struct lookahead look_ahead(const struct td_product *p, size_t channel, const size_t panels) {
    const size_t all = (p->channels + LANES - 1) / LANES, next = channel / LANES + panels;
    const size_t end = next + panels < all ? next + panels : all;
    const size_t share = panels * p->panel_bytes / (p->pixel_count / MAX_ROWS + 1);
    return (struct lookahead){p->weights, next * p->panel_bytes, end * p->panel_bytes, share};
}

TD_INLINE void fetch_share(struct lookahead *ahead) {
    const size_t end = ahead->at + ahead->share < ahead->end ? ahead->at + ahead->share : ahead->end;
    for (; ahead->at < end; ahead->at += 64) __builtin_prefetch(ahead->weights + ahead->at, 0, 2);
}

/* A tile of the matrix product is `rows` pixels by `vectors` times four channels. */
struct tile {
    const uint8_t *patches[MAX_ROWS];
    const int8_t *weights[2];
    int32x4_t sums[MAX_ROWS][4];
};

TD_INLINE void begin_tile(struct tile *tile, const struct td_product *p, size_t pixel, size_t channel,
                          const int rows, const int vectors) {
    load_biases(tile->sums, (const struct scales *)p->scales + channel / LANES, rows, vectors);
    tile->weights[0] = (const int8_t *)p->weights + channel / LANES * p->panel_bytes;
    tile->weights[1] = tile->weights[0] + p->panel_bytes;
    if (__builtin_expect(p->partial_sums != NULL, 0)) {
        TD_UNROLL for (int row = 0; row < rows; row++) {
            const int32_t *partial = partial_sums_of(p, pixel + row, channel);
            TD_UNROLL for (int i = 0; i < vectors; i++) tile->sums[row][i] = vld1q_s32(partial + 4 * i);
        }
    }
    if (__builtin_expect(!p->terms, 1)) return;
    TD_UNROLL for (int i = 0; i < rows * vectors; i++) {
        int32x4_t *sum = &tile->sums[i / vectors][i % vectors];
        *sum = vreinterpretq_s32_u32(
            vaddq_u32(vreinterpretq_u32_s32(*sum), vdupq_n_u32((uint32_t)p->terms[pixel + i / vectors])));
    }
}

TD_INLINE void begin_segment(struct tile *tile, const struct td_product *p, size_t pixel, size_t segment,
                             const int rows) {
    const uint8_t *start = p->input + p->segments[segment];
    const uint32_t *pixels = p->pixels + pixel;
    __asm__("" : "+r"(start), "+r"(pixels)); /* Or GCC works out more ahead of the loop than its registers hold. */
    TD_UNROLL for (int row = 0; row < rows; row++) tile->patches[row] = start + pixels[row];
}

TD_INLINE void end_tile(struct tile *tile, const struct td_product *p, size_t pixel, size_t channel,
                        const int rows, const int vectors) {
    uint8_t *output = p->output + pixel * p->output_stride;
    __asm__("" : "+r"(output)); /* Or GCC keeps a running address for each store, on the stack. */
    const size_t count = p->channels - channel;
    if (p->narrowing.mode != TD_RAW) {
        const struct scales *scales = (const struct scales *)p->scales + channel / LANES;
        store_rows(tile->sums, scales, p->narrowing, output + channel, p->output_stride, count, rows,
                   vectors);
        return;
    }
    TD_UNROLL for (int i = 0; i < rows * vectors; i++) {
        const size_t first = 4 * (i % vectors);
        if (first >= count) continue;
        store_bytes(output + i / vectors * p->output_stride + 4 * (channel + first),
                    vreinterpretq_u8_s32(tile->sums[i / vectors][i % vectors]), 4 * (count - first));
    }
}

typedef void tile_function(const struct td_product *p, size_t pixel, size_t channel, int rows, int vectors);

TD_INLINE void multiply_panels(const struct td_product *p, size_t channel, const int vectors, tile_function *multiply_tile) {
    size_t pixel = 0;
    struct lookahead ahead = look_ahead(p, channel, vectors / 2);
    for (; pixel + MAX_ROWS <= p->pixel_count; pixel += MAX_ROWS) {
        fetch_share(&ahead);
        multiply_tile(p, pixel, channel, MAX_ROWS, vectors);
    }
    for (; pixel < p->pixel_count; pixel++) multiply_tile(p, pixel, channel, 1, vectors);
}

TD_INLINE void multiply_all(const struct td_product p, tile_function *multiply_tile) {
    size_t channel = 0;
    for (; channel + LANES < p.channels; channel += 2 * LANES) multiply_panels(&p, channel, 4, multiply_tile);
    if (channel < p.channels) multiply_panels(&p, channel, 2, multiply_tile);
}

/* The kernels that gain nothing from later instructions. */
void td_neondot_depthwise(const struct td_strips *strips);
void td_neon_stage(const struct td_runs *runs);
void td_neon_sum_patches(const struct td_product *p, size_t length, int32_t factor, int32_t *terms);
void td_neon_linear(const struct td_linear *step, const uint8_t *first, const uint8_t *second,
                    uint8_t *output, size_t count);
void td_neon_multiply_pairs(const struct td_pair_product *step, const void *scales, const uint8_t *first,
                            const uint8_t *second, uint8_t *output, size_t count);
void td_neon_lookup(const uint8_t *table, const uint8_t *input, uint8_t *output, size_t count);

#endif
