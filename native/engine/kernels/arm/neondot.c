/* NEON with ARMv8.2's dot product: Cortex-A55, A76 and later.
 *
 * SDOT adds four products of signed bytes to each 32-bit lane.
 */
#include "kernels/plain.h"
#include "neon.h"

/* The matrix product */

#define DOT_LANE(lane) \
    __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sum) : "w"(weights), "w"(operands))

TD_INLINE int32x4_t dot_lane(int32x4_t sum, int8x16_t weights, int8x16_t operands, const int lane) {
    switch (lane) {
    case 0: DOT_LANE(0); break;
    case 1: DOT_LANE(1); break;
    case 2: DOT_LANE(2); break;
    default: DOT_LANE(3); break;
    }
    return sum;
}

/* The next 4 * `lanes` elements of each patch. Each two vectors of weights are loaded while the two before are in use. */
TD_INLINE void add_lanes(struct tile *tile, const int lanes, const int rows, const int vectors) {
    int8x16_t operands[MAX_ROWS], weights[16];
    load_next_two(weights, &tile->weights[0]);
    TD_UNROLL for (int row = 0; row < rows; row++) {
        if (lanes == 4) {
            operands[row] = load_next(&tile->patches[row]);
            continue;
        }
        const int8_t *patch = (const int8_t *)tile->patches[row];
        int32_t four;
        memcpy(&four, patch, sizeof four);
        operands[row] = lanes == 2 ? vcombine_s8(vld1_s8(patch), vdup_n_s8(0)) : vreinterpretq_s8_s32(vdupq_n_s32(four));
        tile->patches[row] += 4 * lanes;
    }
    TD_UNROLL for (int i = 0; i < lanes * vectors; i++) {
        const int ahead = i + 2;
        if (i % 2 == 0 && ahead < lanes * vectors) load_next_two(weights + ahead, &tile->weights[ahead % vectors / 2]);
        TD_UNROLL for (int row = 0; row < rows; row++) {
            tile->sums[row][i % vectors] = dot_lane(tile->sums[row][i % vectors], weights[i], operands[row], i / vectors);
        }
    }
}

TD_INLINE void multiply_tile(const struct td_product *p, size_t pixel, size_t channel, const int rows,
                             const int vectors) {
    struct tile tile;
    begin_tile(&tile, p, pixel, channel, rows, vectors);
    size_t segment = 0;
    do {
        begin_segment(&tile, p, pixel, segment, rows);
        for (size_t left = p->segment_bytes / 16; left; left--) add_lanes(&tile, 4, rows, vectors);
        if (p->segment_bytes & 8) add_lanes(&tile, 2, rows, vectors);
        if (p->segment_bytes & 4) add_lanes(&tile, 1, rows, vectors);
    } while (++segment < p->segment_count);
    end_tile(&tile, p, pixel, channel, rows, vectors);
}

static void multiply(const struct td_product *product) { multiply_all(*product, multiply_tile); }

/* Depthwise convolution */

/* Put four taps of each channel side by side. */
TD_INLINE void interleave(int8x16_t quads[4], int8x16_t a, int8x16_t b, int8x16_t c, int8x16_t d) {
    const int8x16_t ac[2] = {vzip1q_s8(a, c), vzip2q_s8(a, c)}, bd[2] = {vzip1q_s8(b, d), vzip2q_s8(b, d)};
    TD_UNROLL for (int half = 0; half < 2; half++) {
        quads[2 * half] = vzip1q_s8(ac[half], bd[half]);
        quads[2 * half + 1] = vzip2q_s8(ac[half], bd[half]);
    }
}

/* One strip of several rows, which share the loads of weights and scales. */
struct block {
    const int8_t *input;
    const int8x16_t *weights;
    int32x4_t sums[MAX_ROWS][4];
};

TD_INLINE void add_quads(int32x4_t sums[4], const int8x16_t quads[4], const int8x16_t weights[4]) {
    TD_UNROLL for (int i = 0; i < 4; i++) {
        __asm__ volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums[i]) : "w"(quads[i]), "w"(weights[i]));
    }
}

TD_INLINE void add_any_taps(const struct td_strips *s, struct block *b, const int rows) {
    for (const uint32_t *taps = s->taps; taps < s->taps + s->tap_count; taps += 4) {
        for (size_t part = 0; part < s->parts; part++, b->weights += 4) {
            TD_UNROLL for (int row = 0; row < rows; row++) {
                const int8_t *input = b->input + row * s->input_stride;
                int8x16_t quads[4];
                interleave(quads, vld1q_s8(input + taps[0]), vld1q_s8(input + taps[1]),
                           vld1q_s8(input + taps[2]), vld1q_s8(input + taps[3]));
                add_quads(b->sums[row], quads, b->weights);
            }
        }
    }
}

/* Each input row is interleaved once for all the output rows that cover it. */
TD_INLINE void add_3x3(const struct td_strips *s, struct block *b, const int rows, const int stride,
                       const int parts) {
    const size_t second = s->taps[1], third = s->taps[2], down = s->taps[4];
    const int span = (rows - 1) * stride + 3;
    int8x16_t taps[3] = {load_now(b->input), load_now(b->input + second), load_now(b->input + third)};
    TD_UNROLL for (int y = 0; y < span; y++) {
        int8x16_t quads[4];
        interleave(quads, taps[0], taps[1], taps[2], taps[1]);
        if (y + 1 < span) {
            const int8_t *below = b->input + (y + 1) * down;
            taps[0] = load_now(below), taps[1] = load_now(below + second), taps[2] = load_now(below + third);
        }
        TD_UNROLL for (int i = 0; i < rows * parts; i++) {
            const int row = i % rows, tap_row = y - row * stride;
            if (tap_row < 0 || tap_row > 2) continue;
            add_quads(b->sums[row], quads, b->weights + 4 * (tap_row * parts + i / rows));
        }
    }
}

/* `stride` and `parts` are 0 for any kernel but a 3x3 one. */
TD_INLINE void depthwise_rows(const struct td_strips *s, size_t row, const int rows, const int stride,
                              const int parts) {
    size_t phase = 0;
    for (size_t start = 0; start < s->length; start += STRIP, phase = phase + 1 < s->period ? phase + 1 : 0) {
        const struct scales *scales = (const struct scales *)s->scales + 2 * phase;
        struct block b;
        b.input = (const int8_t *)s->input + row * s->input_stride + start;
        b.weights = (const int8x16_t *)s->weights + phase * s->tap_count * s->parts;
        load_biases(b.sums, scales, rows, 4);
        stride ? add_3x3(s, &b, rows, stride, parts) : add_any_taps(s, &b, rows);
        store_rows(b.sums, scales, s->narrowing, s->output + row * s->length + start, s->length,
                   s->length - start, rows, 4);
    }
}

/* Three rows leave enough registers for a 3x3 kernel's twelve vectors of weights. */
TD_INLINE void depthwise_band(const struct td_strips *s, const int stride, const int parts) {
    size_t row = 0;
    for (; row + 3 <= s->rows; row += 3) depthwise_rows(s, row, 3, stride, parts);
    if (s->rows - row == 2) depthwise_rows(s, row, 2, stride, parts);
    if (s->rows - row == 1) depthwise_rows(s, row, 1, stride, parts);
}

void td_neondot_depthwise(const struct td_strips *strips) {
    const struct td_strips s = *strips;
    const int stride = s.parts <= 2 ? rolling_stride(&s, 4) : 0;
    if (stride == 0) {
        depthwise_band(&s, 0, 0);
    } else if (s.parts == 1) {
        stride == 1 ? depthwise_band(&s, 1, 1) : depthwise_band(&s, 2, 1);
    } else {
        stride == 1 ? depthwise_band(&s, 1, 2) : depthwise_band(&s, 2, 2);
    }
}

const struct td_kernels td_neondot_kernels = {
    .panel_channels = LANES,
    .panel_scale_bytes = sizeof(struct scales),
    .stage = td_neon_stage,
    .multiply = multiply,
    .sum_patches = td_neon_sum_patches,
    .depthwise = td_neondot_depthwise,
    .linear = td_neon_linear,
    .multiply_pairs = td_neon_multiply_pairs,
    .lookup = td_neon_lookup,
    TD_PLAIN_KERNELS,
};
