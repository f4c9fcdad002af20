/* NEON with ARMv8.2's dot product: Cortex-A55, A76 and later.
 *
 * SDOT adds four products of signed bytes to each 32-bit lane.
 */
#include "neon.h"

/* The matrix product */

#define DOT_LANE(lane) __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sum) : "w"(weights), "w"(operands))

TD_INLINE int32x4_t dot_lane(int32x4_t sum, int8x16_t weights, int8x16_t operands, const int lane) {
    switch (lane) {
    case 0: DOT_LANE(0); break;
    case 1: DOT_LANE(1); break;
    case 2: DOT_LANE(2); break;
    default: DOT_LANE(3); break;
    }
    return sum;
}

/* The next 4 * `lanes` elements of each patch. Weights are loaded two vectors before they are due. */
TD_INLINE void add_lanes(struct tile *tile, const int lanes, const int rows, const int vectors) {
    int8x16_t operands[MAX_ROWS], weights[16];
    TD_UNROLL for (int i = 0; i < 2; i++) weights[i] = load_now(tile->weights[0] + 16 * i);
    TD_UNROLL for (int row = 0; row < rows; row++) {
        const int8_t *patch = (const int8_t *)tile->patches[row];
        int32_t four;
        memcpy(&four, patch, sizeof four);
        operands[row] = lanes == 4   ? load_now(patch)
                        : lanes == 2 ? vcombine_s8(vld1_s8(patch), vdup_n_s8(0))
                                     : vreinterpretq_s8_s32(vdupq_n_s32(four));
        tile->patches[row] += 4 * lanes;
    }
    TD_UNROLL for (int i = 0; i < lanes * vectors; i++) {
        const int ahead = i + 2;
        if (ahead < lanes * vectors) {
            weights[ahead] = load_now(tile->weights[ahead % vectors / 2] + 32 * (ahead / vectors) + 16 * (ahead % 2));
        }
        TD_UNROLL for (int row = 0; row < rows; row++) {
            tile->sums[row][i % vectors] = dot_lane(tile->sums[row][i % vectors], weights[i], operands[row], i / vectors);
        }
    }
    TD_UNROLL for (int panel = 0; panel < vectors / 2; panel++) tile->weights[panel] += 32 * lanes;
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

TD_INLINE void multiply_panels(const struct td_product *p, size_t channel, const int vectors) {
    size_t pixel = 0;
    for (; pixel + 4 <= p->pixel_count; pixel += 4) multiply_tile(p, pixel, channel, 4, vectors);
    for (; pixel < p->pixel_count; pixel++) multiply_tile(p, pixel, channel, 1, vectors);
}

static void multiply(const struct td_product *product) {
    const struct td_product p = *product;
    size_t channel = 0;
    for (; channel + LANES < p.channels; channel += 2 * LANES) multiply_panels(&p, channel, 4);
    if (channel < p.channels) multiply_panels(&p, channel, 2);
}

/* Depthwise convolution */

/* Put four taps of each channel side by side. */
TD_INLINE void interleave(int8x16_t quads[4], int8x16_t a, int8x16_t b, int8x16_t c, int8x16_t d) {
    const int8x16_t ac[2] = {vzip1q_s8(a, c), vzip2q_s8(a, c)}, bd[2] = {vzip1q_s8(b, d), vzip2q_s8(b, d)};
    TD_UNROLL for (int half = 0; half < 2; half++) {
        quads[2 * half] = vzip1q_s8(ac[half], bd[half]);
        quads[2 * half + 1] = vzip2q_s8(ac[half], bd[half]);
    }
}

/* One strip of a band, as the kernels below walk down it. */
struct column {
    const int8_t *input;
    const int8x16_t *weights;
    const struct scales *scales;
    uint8_t *output;
    size_t count;
};

TD_INLINE void store_strip(const struct column *c, const int32x4_t sums[4], const struct limits *limits,
                           const bool general) {
    int32x4_t v[4];
    TD_UNROLL for (int i = 0; i < 4; i++) v[i] = scale(sums[i], c->scales, i, general);
    store_bytes(c->output, narrow(v, limits), c->count);
}

TD_INLINE void add_row(int32x4_t sums[4], const int8x16_t quads[4], const int8x16_t *weights, const int parts) {
    TD_UNROLL for (int i = 0; i < 4 * parts; i++) sums[i % 4] = vdotq_s32(sums[i % 4], quads[i % 4], weights[i]);
}

TD_INLINE void walk_any(const struct td_strips *s, struct column c, const struct limits *limits,
                        const bool general) {
    for (size_t row = 0; row < s->rows; row++, c.input += s->input_stride, c.output += s->length) {
        int32x4_t sums[4];
        int8x16_t quads[4];
        load_biases(&sums, c.scales, 1, 4);
        const int8x16_t *weights = c.weights;
        for (const uint32_t *taps = s->taps; taps < s->taps + s->tap_count; taps += 4) {
            interleave(quads, vld1q_s8(c.input + taps[0]), vld1q_s8(c.input + taps[1]), vld1q_s8(c.input + taps[2]),
                       vld1q_s8(c.input + taps[3]));
            for (size_t part = 0; part < s->parts; part++, weights += 4) add_row(sums, quads, weights, 1);
        }
        store_strip(&c, sums, limits, general);
    }
}

TD_INLINE void interleave_row(int8x16_t quads[4], const int8_t *input, size_t second, size_t third) {
    const int8x16_t middle = vld1q_s8(input + second);
    interleave(quads, vld1q_s8(input), middle, vld1q_s8(input + third), middle);
}

/* 3x3: each input row is interleaved once, and serves every output row that covers it. */
TD_INLINE void walk_3x3(const struct td_strips *s, struct column c, const struct limits *limits, const bool general,
                        const int stride, const int parts) {
    const size_t second = s->taps[1], third = s->taps[2], down = s->taps[4];
    const int8x16_t *top = c.weights, *middle = top + 4 * parts, *bottom = middle + 4 * parts;
    int8x16_t quads[4];
    int32x4_t sums[4], next[4];
    interleave_row(quads, c.input, second, third);
    load_biases(&sums, c.scales, 1, 4);
    add_row(sums, quads, top, parts);
    if (stride == 1) interleave_row(quads, c.input += down, second, third);
    /* Unrolled, `sums` and `next` swap roles instead of being copied. */
    _Pragma("GCC unroll 2") for (size_t row = 0; row < s->rows; row++, c.output += s->length) {
        load_biases(&next, c.scales, 1, 4);
        if (stride == 2) interleave_row(quads, c.input += down, second, third);
        add_row(sums, quads, middle, parts);
        if (stride == 1) add_row(next, quads, top, parts);
        interleave_row(quads, c.input += down, second, third);
        add_row(sums, quads, bottom, parts);
        if (stride == 2) add_row(next, quads, top, parts);
        store_strip(&c, sums, limits, general);
        TD_UNROLL for (int i = 0; i < 4; i++) sums[i] = next[i];
    }
}

TD_INLINE void depthwise_strips(const struct td_strips *s, const bool general) {
    const struct limits limits = spread(s->narrowing);
    const int stride = s->parts <= 2 ? rolling_stride(s) : 0;
    size_t phase = 0;
    for (size_t start = 0; start < s->length; start += STRIP, phase = phase + 1 < s->period ? phase + 1 : 0) {
        const struct column c = {
            .input = (const int8_t *)s->input + start,
            .weights = (const int8x16_t *)s->weights + phase * s->tap_count * s->parts,
            .scales = (const struct scales *)s->scales + 2 * phase,
            .output = s->output + start,
            .count = s->length - start,
        };
        if (stride == 0) {
            walk_any(s, c, &limits, general);
        } else if (s->parts == 1) {
            stride == 1 ? walk_3x3(s, c, &limits, general, 1, 1) : walk_3x3(s, c, &limits, general, 2, 1);
        } else {
            stride == 1 ? walk_3x3(s, c, &limits, general, 1, 2) : walk_3x3(s, c, &limits, general, 2, 2);
        }
    }
}

static void depthwise(const struct td_strips *strips) {
    const struct td_strips s = *strips;
    s.narrowing.mode == TD_RECTIFIED ? depthwise_strips(&s, false) : depthwise_strips(&s, true);
}

const struct td_kernels td_neondot_kernels = {
    .panel_channels = LANES,
    .panel_scale_bytes = sizeof(struct scales),
    .stage = td_neon_stage,
    .multiply = multiply,
    .sum_patches = td_neon_sum_patches,
    .depthwise = depthwise,
    .linear = td_neon_linear,
    .lookup = td_neon_lookup,
};
