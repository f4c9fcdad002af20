/* NEON as in ARMv8.0: Cortex-A53, A72 and their kin.
 *
 * The matrix product multiplies bytes, eight to an instruction. Two products of signed bytes fit an int16
 * unless both are -128 * -128, so SMULL and SMLAL share one widening SADALP wherever no weight is -128.
 */
#include "neon.h"

#include "kernels/plain.h"

TD_INLINE void stage16(uint8_t *output, const uint8_t *input, size_t at, uint8x16_t flip, const bool widen) {
    uint8x16_t bytes = veorq_u8(vld1q_u8(input + at), flip);
    if (widen) {
        vst1q_u16((uint16_t *)output + at, vmovl_u8(vget_low_u8(bytes)));
        vst1q_u16((uint16_t *)output + at + 8, vmovl_high_u8(bytes));
    } else {
        vst1q_u8(output + at, bytes);
    }
}

TD_INLINE void stage8(uint8_t *output, const uint8_t *input, size_t at, uint8x16_t flip, const bool widen) {
    uint8x8_t bytes = veor_u8(vld1_u8(input + at), vget_low_u8(flip));
    widen ? vst1q_u16((uint16_t *)output + at, vmovl_u8(bytes)) : vst1_u8(output + at, bytes);
}

/* A run's last vector overlaps the one before it. */
TD_INLINE void stage_runs(struct td_runs r, const bool widen) {
    const uint8x16_t flip = vdupq_n_u8(r.flip);
    for (size_t run = 0; run < r.count; run++, r.input += r.stride, r.output += r.output_stride) {
        if (r.length >= 16) {
    TD_UNROLL_BY(2) for (size_t i = 0; i < r.length - 16; i += 16) {
                stage16(r.output, r.input, i, flip, widen);
            }
            stage16(r.output, r.input, r.length - 16, flip, widen);
        } else if (r.length >= 8) {
            stage8(r.output, r.input, 0, flip, widen);
            if (r.length > 8) stage8(r.output, r.input, r.length - 8, flip, widen);
        } else if (widen) {
            for (size_t i = 0; i < r.length; i++) ((uint16_t *)r.output)[i] = r.input[i] ^ r.flip;
        } else {
            for (size_t i = 0; i < r.length; i++) r.output[i] = r.input[i] ^ r.flip;
        }
    }
}

void td_neon_stage(const struct td_runs *runs) {
    runs->widen ? stage_runs(*runs, true) : stage_runs(*runs, false);
}

/* The matrix product */

/* As load_next. */
TD_INLINE int8x16_t load_four(const uint8_t **address) {
    int8x16_t four;
    __asm__ volatile("ldr %s0, [%1], #4" : "=w"(four), "+r"(*address));
    return four;
}

/* The first or the second two of four elements, in every lane. */
TD_INLINE int8x16_t spread_pair(int8x16_t four, const bool second) {
    int8x16_t pair;
    if (second) {
        __asm__ volatile("dup %0.8h, %1.h[1]" : "=w"(pair) : "w"(four));
    } else {
        __asm__ volatile("dup %0.8h, %1.h[0]" : "=w"(pair) : "w"(four));
    }
    return pair;
}

TD_INLINE void start_products(int16x8_t products[4], int8x16_t pair, const int8x16_t weights[2],
                              const int vectors) {
    TD_UNROLL for (int i = 0; i < vectors; i += 2) {
        __asm__ volatile("smull %0.8h, %2.8b, %3.8b\n\tsmull2 %1.8h, %2.16b, %3.16b"
                         : "=&w"(products[i]), "=w"(products[i + 1])
                         : "w"(pair), "w"(weights[i / 2]));
    }
}

TD_INLINE void add_products(int16x8_t products[4], int8x16_t pair, const int8x16_t weights[2],
                            const int vectors) {
    TD_UNROLL for (int i = 0; i < vectors; i += 2) {
        __asm__ volatile("smlal %0.8h, %2.8b, %3.8b\n\tsmlal2 %1.8h, %2.16b, %3.16b"
                         : "+&w"(products[i]), "+w"(products[i + 1])
                         : "w"(pair), "w"(weights[i / 2]));
    }
}

TD_INLINE void widen_products(int32x4_t sums[4], const int16x8_t products[4], const int vectors) {
    TD_UNROLL for (int i = 0; i < vectors; i++) {
        __asm__ volatile("sadalp %0.4s, %1.8h" : "+w"(sums[i]) : "w"(products[i]));
    }
}

/* The next four elements of each patch. A row's products are widened while the next row's are under way. */
TD_INLINE void add_four(struct tile *tile, const int rows, const int vectors,
                        const bool full_range) {
    int8x16_t four = load_four(&tile->patches[0]), weights[2][2];
    TD_UNROLL for (int panel = 0; panel < vectors / 2; panel++) {
        int8x16_t both[2];
        load_next_two(both, &tile->weights[panel]);
        weights[0][panel] = both[0], weights[1][panel] = both[1];
    }
    int8x16_t first = spread_pair(four, false);
    int16x8_t products[MAX_ROWS][4];
    TD_UNROLL for (int row = 0; row < rows; row++) {
        const int8x16_t second = spread_pair(four, true);
        if (row + 1 < rows) four = load_four(&tile->patches[row + 1]);
        start_products(products[row], first, weights[0], vectors);
        if (row + 1 < rows) first = spread_pair(four, false);
        if (row > 0) widen_products(tile->sums[row - 1], products[row - 1], vectors);
        if (full_range) {
            int16x8_t earlier[4];
            TD_UNROLL for (int i = 0; i < vectors; i++) earlier[i] = products[row][i];
            start_products(products[row], second, weights[1], vectors);
            widen_products(tile->sums[row], earlier, vectors);
        } else {
            add_products(products[row], second, weights[1], vectors);
        }
    }
    widen_products(tile->sums[rows - 1], products[rows - 1], vectors);
}

TD_INLINE void multiply_tile(const struct td_product *p, size_t pixel, size_t channel, const int rows,
                             const int vectors, const bool full_range) {
    struct tile tile;
    begin_tile(&tile, p, pixel, channel, rows, vectors);
    size_t segment = 0;
    do {
        begin_segment(&tile, p, pixel, segment, rows);
        size_t left = p->segment_bytes / 4;
        do {
            add_four(&tile, rows, vectors, full_range);
        } while (--left);
    } while (++segment < p->segment_count);
    end_tile(&tile, p, pixel, channel, rows, vectors);
}

TD_INLINE void multiply_any_weights(const struct td_product *p, size_t pixel, size_t channel, int rows, int vectors) {
    multiply_tile(p, pixel, channel, rows, vectors, true);
}

TD_INLINE void multiply_symmetric_weights(const struct td_product *p, size_t pixel, size_t channel, int rows, int vectors) {
    multiply_tile(p, pixel, channel, rows, vectors, false);
}

static void multiply(const struct td_product *p) {
    p->full_range ? multiply_all(*p, multiply_any_weights) : multiply_all(*p, multiply_symmetric_weights);
}

/* Four patches at a time, so that they share the work of adding across lanes. A segment can be read in fours.
 */
void td_neon_sum_patches(const struct td_product *p, size_t length, int32_t factor, int32_t *terms) {
    const int8x16_t last = vreinterpretq_s8_u32(vdupq_n_u32(UINT32_MAX >> (8 * (-length % 4))));
    for (size_t pixel = 0; pixel < p->pixel_count; pixel += 4) {
        int32x4_t sums[4] = {0}, totals = vdupq_n_s32(0);
        for (size_t segment = 0; segment < p->segment_count; segment++) {
            const int8_t *patches[4];
            TD_UNROLL for (size_t i = 0; i < 4; i++) {
                size_t which = pixel + i < p->pixel_count ? pixel + i : pixel;
                patches[i] = (const int8_t *)p->input + p->pixels[which] + p->segments[segment];
            }
            size_t k = 0;
            for (; k + 16 <= length; k += 16) {
                TD_UNROLL for (int i = 0; i < 4; i++) {
                    sums[i] = vpadalq_s16(sums[i], vpaddlq_s8(vld1q_s8(patches[i] + k)));
                }
            }
            for (; k < length; k += 4) {
                int32_t fours[4];
                TD_UNROLL for (int i = 0; i < 4; i++) memcpy(&fours[i], patches[i] + k, sizeof *fours);
                int8x16_t bytes = vreinterpretq_s8_s32((int32x4_t){fours[0], fours[1], fours[2], fours[3]});
                totals = vpadalq_s16(totals, vpaddlq_s8(k + 4 > length ? vandq_s8(bytes, last) : bytes));
            }
        }
        int32x4_t wide = vpaddq_s32(vpaddq_s32(sums[0], sums[1]), vpaddq_s32(sums[2], sums[3]));
        uint32x4_t all = vaddq_u32(vreinterpretq_u32_s32(totals), vreinterpretq_u32_s32(wide));
        vst1q_u32((uint32_t *)terms + pixel, vmulq_n_u32(all, (uint32_t)factor));
    }
}

/* Depthwise convolution, on operands widened while they were staged. */

/* One strip of several rows, which share the loads of weights and scales. */
TD_INLINE void depthwise_tile(const struct td_strips *s, size_t row, size_t start, size_t phase,
                              const int rows) {
    const struct scales *scales = (const struct scales *)s->scales + 2 * phase;
    const int16_t *weights = (const int16_t *)s->weights + phase * s->tap_count * STRIP;
    const uint8_t *input = s->input + row * s->input_stride + start * sizeof(int16_t);
    int32x4_t sums[MAX_ROWS][4];
    load_biases(sums, scales, rows, 4);
    const uint32_t *tap = s->taps;
    do {
        const int16x8_t w[2] = {vld1q_s16(weights), vld1q_s16(weights + 8)};
        weights += STRIP;
        TD_UNROLL for (int i = 0; i < 2 * rows; i++) {
            int16x8_t x = vld1q_s16((const int16_t *)(input + *tap + i / 2 * s->input_stride) + 8 * (i % 2));
            int32x4_t *pair = sums[i / 2] + 2 * (i % 2);
            pair[0] = vmlal_s16(pair[0], vget_low_s16(x), vget_low_s16(w[i % 2]));
            pair[1] = vmlal_high_s16(pair[1], x, w[i % 2]);
        }
    } while (++tap < s->taps + s->tap_count);
    store_rows(sums, scales, s->narrowing, s->output + row * s->length + start, s->length, s->length - start,
               rows, 4);
}

TD_INLINE void depthwise_rows(const struct td_strips *s, size_t row, const int rows) {
    size_t phase = 0;
    for (size_t start = 0; start < s->length; start += STRIP, phase = phase + 1 < s->period ? phase + 1 : 0) {
        depthwise_tile(s, row, start, phase, rows);
    }
}

static void depthwise(const struct td_strips *strips) {
    const struct td_strips s = *strips;
    size_t row = 0;
    for (; row + 4 <= s.rows; row += 4) depthwise_rows(&s, row, 4);
    switch (s.rows - row) {
    case 3: depthwise_rows(&s, row, 3); break;
    case 2: depthwise_rows(&s, row, 2); break;
    case 1: depthwise_rows(&s, row, 1); break;
    }
}

/* Elementwise */

TD_INLINE void add_scaled(int32x4_t sums[4], const int16x8_t words[2], int16_t factor) {
    TD_UNROLL for (int i = 0; i < 2; i++) {
        sums[2 * i] = vmlal_n_s16(sums[2 * i], vget_low_s16(words[i]), factor);
        sums[2 * i + 1] = vmlal_high_n_s16(sums[2 * i + 1], words[i], factor);
    }
}

TD_INLINE void load_words(int16x8_t words[2], const uint8_t *input, uint8_t flip) {
    const uint8x16_t bytes = veorq_u8(vld1q_u8(input), vdupq_n_u8(flip));
    words[0] = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(bytes)));
    words[1] = vreinterpretq_s16_u16(vmovl_high_u8(bytes));
}

void td_neon_linear(const struct td_linear *step, const uint8_t *first, const uint8_t *second,
                    uint8_t *output, size_t count) {
    const struct td_linear s = *step;
    const struct limits limits = spread(s.narrowing);
    size_t start = 0;
    for (; start + 16 <= count; start += 16) {
        int16x8_t a[2], b[2];
        int32x4_t sums[4];
        load_words(a, first + start, s.first_flip);
        load_words(b, second + start, s.second_flip);
        TD_UNROLL for (int i = 0; i < 4; i++) sums[i] = vdupq_n_s32(s.lower.bias);
        add_scaled(sums, a, s.lower.first);
        add_scaled(sums, b, s.lower.second);
        TD_UNROLL for (int i = 0; i < 4; i++) sums[i] = vsraq_n_s32(vdupq_n_s32(s.upper.bias), sums[i], 15);
        add_scaled(sums, a, s.upper.first);
        add_scaled(sums, b, s.upper.second);
        TD_UNROLL for (int i = 0; i < 4; i++) sums[i] = vshlq_s32(sums[i], vdupq_n_s32(-s.shift));
        vst1q_u8(output + start, narrow(sums, &limits));
    }
    td_portable_kernels.linear(step, first + start, second + start, output + start, count - start);
}

TD_INLINE uint8x16_t load_bytes(const uint8_t *input, size_t count) {
    if (__builtin_expect(count >= 16, 1)) return vld1q_u8(input);
    if (count == 8) return vcombine_u8(vld1_u8(input), vdup_n_u8(0));
    uint8_t bytes[16] = {0};
    memcpy(bytes, input, count);
    return vld1q_u8(bytes);
}

/* Bytes less their zero point, as int16. */
TD_INLINE void centre(int16x8_t words[2], uint8x16_t bytes, uint8_t flip, uint8_t zero_point) {
    bytes = veorq_u8(bytes, vdupq_n_u8(flip));
    words[0] = vreinterpretq_s16_u16(vsubl_u8(vget_low_u8(bytes), vdup_n_u8(zero_point)));
    words[1] = vreinterpretq_s16_u16(vsubl_high_u8(bytes, vdupq_n_u8(zero_point)));
}

void td_neon_multiply_pairs(const struct td_pair_product *step, const void *scales, const uint8_t *first,
                            const uint8_t *second, uint8_t *output, size_t count) {
    const struct td_pair_product s = *step;
    const struct scales factor = *(const struct scales *)scales;
    const struct limits limits = spread(s.narrowing);
    for (size_t start = 0; start < count; start += 16) {
        int16x8_t a[2], b[2];
        centre(a, load_bytes(first + start, count - start), s.first_flip, s.first_zero);
        centre(b, load_bytes(second + start, count - start), s.second_flip, s.second_zero);
        int32x4_t v[4] = {vmull_s16(vget_low_s16(a[0]), vget_low_s16(b[0])), vmull_high_s16(a[0], b[0]),
                          vmull_s16(vget_low_s16(a[1]), vget_low_s16(b[1])), vmull_high_s16(a[1], b[1])};
        TD_UNROLL for (int i = 0; i < 4; i++) v[i] = scale(v[i], &factor, 0, s.narrowing.mode);
        store_bytes(output + start, narrow(v, &limits), count - start);
    }
}

/* TBL gives zero for an index beyond its 64 entries. */
void td_neon_lookup(const uint8_t *table, const uint8_t *input, uint8_t *output, size_t count) {
    const uint8x16x4_t a = vld1q_u8_x4(table), b = vld1q_u8_x4(table + 64), c = vld1q_u8_x4(table + 128),
                       d = vld1q_u8_x4(table + 192);
    size_t start = 0;
    for (; start + 16 <= count; start += 16) {
        const uint8x16_t x = vld1q_u8(input + start);
        uint8x16_t low = vorrq_u8(vqtbl4q_u8(a, x), vqtbl4q_u8(b, veorq_u8(x, vdupq_n_u8(64))));
        uint8x16_t high = vorrq_u8(vqtbl4q_u8(c, veorq_u8(x, vdupq_n_u8(128))),
                                   vqtbl4q_u8(d, veorq_u8(x, vdupq_n_u8(192))));
        vst1q_u8(output + start, vorrq_u8(low, high));
    }
    td_portable_kernels.lookup(table, input + start, output + start, count - start);
}

/* Winograd's method, with SMLAL by element. */

enum { WORDS = 8, GROUP_TILES = 6, GROUP_VECTORS = 4, MAX_VECTORS = 4 };
typedef uint16_t words __attribute__((vector_size(2 * WORDS), may_alias));
typedef int32x4_t accumulator;

typedef words blocks;

TD_INLINE void store_blocks(words *points, blocks transformed, size_t count) {
    (void)count;
    *points = transformed;
}

TD_INLINE blocks load_blocks(const uint8_t *pixel, size_t block) {
    return (words)vmovl_s8(vld1_s8((const int8_t *)pixel + block * WORDS));
}

TD_INLINE int32x4_t bias_of(const struct scales *scales, int vector) { return scales[vector / 2].bias[vector % 2]; }

/* An element that multiplies a vector has to be in one of the first sixteen registers, which is what "x" asks for. */
#define MULTIPLY_LANE(lane)                                                                          \
    case lane:                                                                                       \
        __asm__ volatile("smlal %0.4s, %2.4h, %3.h[" #lane "]\n\tsmlal2 %1.4s, %2.8h, %3.h[" #lane "]" \
                         : "+w"(sums[0]), "+w"(sums[1])                                              \
                         : "w"(weights), "x"(operands));                                             \
        break;

TD_INLINE void multiply_lane(int32x4_t sums[2], int8x16_t weights, int8x16_t operands, const int lane) {
    switch (lane) {
        MULTIPLY_LANE(0)
        MULTIPLY_LANE(1)
        MULTIPLY_LANE(2)
        MULTIPLY_LANE(3)
        MULTIPLY_LANE(4)
        MULTIPLY_LANE(5)
        MULTIPLY_LANE(6)
        MULTIPLY_LANE(7)
    }
}

/* A whole group's sums leave too few registers for all its operands, so it goes in two halves. Each vector of weights is
 * loaded while the one before it is in use. */
TD_INLINE void add_block(int32x4_t sums[][GROUP_VECTORS], const words *points, const uint8_t *weights, size_t panel_bytes,
                         const int tiles, const int vectors) {
    const int panels = vectors / 2, together = tiles == GROUP_TILES ? tiles / 2 : tiles;
    TD_UNROLL for (int first = 0; first < tiles; first += together) {
        const uint8_t *streams[2] = {weights, weights + panel_bytes};
        int8x16_t operands[GROUP_TILES], next = load_next(&streams[0]);
        TD_UNROLL for (int tile = 0; tile < together; tile++) operands[tile] = load_now((const int8_t *)(points + first + tile));
        TD_UNROLL for (int i = 0; i < WORDS * panels; i++) {
            const int8x16_t column = next;
            if (i + 1 < WORDS * panels) next = load_next(&streams[(i + 1) % panels]);
            TD_UNROLL for (int tile = 0; tile < together; tile++) {
                multiply_lane(sums[first + tile] + 2 * (i % panels), column, operands[tile], i / panels);
            }
        }
    }
}

#include "kernels/winograd.h"

const struct td_kernels td_neon_kernels = {
    .panel_channels = LANES,
    .panel_scale_bytes = sizeof(struct scales),
    .stage = td_neon_stage,
    .multiply = multiply,
    .sum_patches = td_neon_sum_patches,
    .depthwise = depthwise,
    .linear = td_neon_linear,
    .multiply_pairs = td_neon_multiply_pairs,
    .lookup = td_neon_lookup,
    TD_WINOGRAD_KERNELS,
    TD_PLAIN_KERNELS,
};
