/* Plain C: the fallback, and the statement of what the other instruction sets compute.
 *
 * Operands and weights are int16, one channel to a panel, which compilers vectorize well. Accumulators are
 * unsigned because they may wrap on the way to a result that fits.
 */
#include <string.h>

#include "fixedpoint.h"
#include "kernels.h"
#include "plain.h"

struct scales {
    int32_t bias;
    union {
        int32_t multiplier;
        float factor;
    };
    int32_t left, right; /* `right` is negative. */
};

static void stage(const struct td_runs *runs) {
    const struct td_runs r = *runs;
    for (size_t run = 0; run < r.count; run++) {
        int16_t *restrict output = (int16_t *)(r.output + run * r.output_stride);
        const uint8_t *restrict input = r.input + run * r.stride;
        for (size_t i = 0; i < r.length; i++) output[i] = input[i] ^ r.flip;
    }
}

TD_INLINE void finish(uint8_t *output, size_t index, uint32_t sum, const struct scales *scales,
                      struct td_narrowing narrowing) {
    int32_t total = (int32_t)(sum + (uint32_t)scales->bias);
    if (narrowing.mode == TD_RAW) {
        ((int32_t *)output)[index] = total;
        return;
    }
    const struct td_scale scale = {scales->multiplier, scales->left + scales->right};
    const int32_t scaled =
        narrowing.mode == TD_FLOATING ? scale_even((float)total, scales->factor) : scale_twice(total, scale);
    output[index] = narrow_scalar(scaled, narrowing);
}

TD_INLINE void multiply_pixels(const struct td_product *p, size_t pixel, const int count) {
    const size_t depth = p->segment_bytes / sizeof(int16_t);
    for (size_t channel = 0; channel < p->channels; channel++) {
        const int16_t *weights = (const int16_t *)(p->weights + channel * p->panel_bytes);
        uint32_t sums[4] = {0};
        for (size_t segment = 0; segment < p->segment_count; segment++, weights += depth) {
            const int16_t *patches[4];
    TD_UNROLL for (int i = 0; i < count; i++) {
                patches[i] = (const int16_t *)(p->input + p->pixels[pixel + i] + p->segments[segment]);
            }
            for (size_t k = 0; k < depth; k++) {
                TD_UNROLL for (int i = 0; i < count; i++) sums[i] += (uint32_t)(patches[i][k] * weights[k]);
            }
        }
        const struct scales *scales = (const struct scales *)p->scales + channel;
        TD_UNROLL for (int i = 0; i < count; i++) {
            if (p->partial_sums) sums[i] += (uint32_t)*partial_sums_of(p, pixel + i, channel) - (uint32_t)scales->bias;
            finish(p->output + (pixel + i) * p->output_stride, channel, sums[i], scales, p->narrowing);
        }
    }
}

static void multiply(const struct td_product *product) {
    const struct td_product p = *product;
    size_t pixel = 0;
    for (; pixel + 4 <= p.pixel_count; pixel += 4) multiply_pixels(&p, pixel, 4);
    for (; pixel < p.pixel_count; pixel++) multiply_pixels(&p, pixel, 1);
}

enum { STRIP = 16 };

static void depthwise(const struct td_strips *strips) {
    const struct td_strips s = *strips;
    for (size_t row = 0; row < s.rows; row++) {
        size_t phase = 0;
        for (size_t start = 0; start < s.length;
             start += STRIP, phase = phase + 1 < s.period ? phase + 1 : 0) {
            const int16_t *weights = (const int16_t *)s.weights + phase * s.tap_count * STRIP;
            uint32_t sums[STRIP] = {0};
            for (size_t tap = 0; tap < s.tap_count; tap++, weights += STRIP) {
                const int16_t *input =
                    (const int16_t *)(s.input + row * s.input_stride + s.taps[tap]) + start;
                for (size_t i = 0; i < STRIP; i++) sums[i] += (uint32_t)(input[i] * weights[i]);
            }
            const struct scales *scales = (const struct scales *)s.scales + phase * STRIP;
            for (size_t i = 0; i < STRIP && start + i < s.length; i++) {
                finish(s.output, row * s.length + start + i, sums[i], scales + i, s.narrowing);
            }
        }
    }
}

static void linear(const struct td_linear *step, const uint8_t *first, const uint8_t *second, uint8_t *output,
                   size_t count) {
    const struct td_linear s = *step;
    for (size_t i = 0; i < count; i++) {
        const int16_t a = first[i] ^ s.first_flip, b = second[i] ^ s.second_flip;
        int32_t carry = (a * s.lower.first + b * s.lower.second + s.lower.bias) >> 15;
        int32_t value = ((a * s.upper.first + b * s.upper.second + s.upper.bias + carry) >> s.shift) +
                        s.narrowing.zero_point;
        output[i] = (uint8_t)(min32(max32(value, s.narrowing.low), s.narrowing.high) ^ s.narrowing.flip);
    }
}

static void multiply_pairs(const struct td_pair_product *step, const void *scales, const uint8_t *first,
                           const uint8_t *second, uint8_t *output, size_t count) {
    const struct td_pair_product s = *step;
    for (size_t i = 0; i < count; i++) {
        const int32_t a = (first[i] ^ s.first_flip) - s.first_zero,
                      b = (second[i] ^ s.second_flip) - s.second_zero;
        finish(output, i, (uint32_t)(a * b), scales, s.narrowing);
    }
}

static void lookup(const uint8_t *table, const uint8_t *input, uint8_t *output, size_t count) {
    TD_UNROLL_BY(8) for (size_t i = 0; i < count; i++) output[i] = table[input[i]];
}

const struct td_kernels td_portable_kernels = {
    .panel_channels = 1,
    .panel_scale_bytes = sizeof(struct scales),
    .stage = stage,
    .multiply = multiply,
    .depthwise = depthwise,
    .linear = linear,
    .multiply_pairs = multiply_pairs,
    .lookup = lookup,
    TD_PLAIN_KERNELS,
};
