/* AVX2.
 *
 * VPMADDUBSW would multiply bytes, but it saturates. So operands are widened to int16 as they are staged,
 * weights as they are packed, and VPMADDWD adds two exact products to each 32-bit lane.
 */
#include <immintrin.h>
#include <string.h>

#include "kernels.h"
#include "plain.h"

enum { LANES = 8, STRIP = 16 };

/* For one panel. VPMULDQ takes the even lanes only, hence the second form of what the odd ones need. */
struct scales {
    __m256i bias, multiplier, odd_multiplier, rounding, odd_rounding, right, left, ties;
};

struct limits {
    __m256i zero_point, low, high, flip;
};

TD_INLINE struct limits spread(struct td_narrowing narrowing) {
    return (struct limits){_mm256_set1_epi16(narrowing.zero_point), _mm256_set1_epi8((char)narrowing.low),
                           _mm256_set1_epi8((char)narrowing.high), _mm256_set1_epi8((char)narrowing.flip)};
}

TD_INLINE __m256i load(const void *address) { return _mm256_loadu_si256(address); }

/* One statement, so that GCC does not start all of a tile's products at once and run out of registers. */
TD_INLINE __m256i dot(__m256i sum, __m256i operands, __m256i weights) {
    __m256i products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sum), "=&x"(products)
            : "x"(operands), "x"(weights));
    return sum;
}

/* scale_twice, as one 64-bit multiply-add and one shift. */
TD_INLINE __m256i scale(__m256i sum, const struct scales *scales, const bool general) {
    if (general) sum = _mm256_sllv_epi32(sum, scales->left);
    __m256i even = _mm256_add_epi64(_mm256_mul_epi32(sum, scales->multiplier), scales->rounding);
    __m256i odd = _mm256_mul_epi32(_mm256_shuffle_epi32(sum, 0xF5), scales->odd_multiplier);
    odd = _mm256_add_epi64(odd, scales->odd_rounding);
    if (general) {
        __m256i signs = _mm256_and_si256(sum, scales->ties);
        even = _mm256_sub_epi64(even, _mm256_blend_epi32(signs, _mm256_setzero_si256(), 0xAA));
        odd = _mm256_sub_epi64(odd, _mm256_srli_epi64(signs, 32));
    }
    return _mm256_srav_epi32(_mm256_blend_epi32(_mm256_shuffle_epi32(even, 0xF5), odd, 0xAA), scales->right);
}

/* Each 128-bit half of the result holds that half of a, b, c and d. */
TD_INLINE __m256i narrow(__m256i a, __m256i b, __m256i c, __m256i d, const struct limits *limits) {
    __m256i bytes = _mm256_packus_epi16(_mm256_adds_epi16(_mm256_packs_epi32(a, b), limits->zero_point),
                                        _mm256_adds_epi16(_mm256_packs_epi32(c, d), limits->zero_point));
    return _mm256_xor_si256(_mm256_min_epu8(_mm256_max_epu8(bytes, limits->low), limits->high), limits->flip);
}

/* Store the first `count` bytes, or all sixteen. */
TD_INLINE void store_bytes(uint8_t *output, __m128i bytes, size_t count) {
    if (__builtin_expect(count >= 16, 1)) {
        _mm_storeu_si128((__m128i *)output, bytes);
        return;
    }
    if (count >= 8) {
        _mm_storel_epi64((__m128i *)output, bytes);
        bytes = _mm_srli_si128(bytes, 8);
        output += 8;
    }
    store_few(output, (uint64_t)_mm_cvtsi128_si64(bytes), count % 8);
}

TD_INLINE void widen16(int16_t *output, const uint8_t *input, __m256i flip) {
    __m256i words = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)input));
    _mm256_storeu_si256((__m256i *)output, _mm256_xor_si256(words, flip));
}

TD_INLINE void widen8(int16_t *output, const uint8_t *input, __m256i flip) {
    __m128i words = _mm_cvtepu8_epi16(_mm_loadl_epi64((const __m128i *)input));
    _mm_storeu_si128((__m128i *)output, _mm_xor_si128(words, _mm256_castsi256_si128(flip)));
}

/* A run's last vector overlaps the one before it. */
static void stage(const struct td_runs *runs) {
    const struct td_runs r = *runs;
    const __m256i flip = _mm256_set1_epi16(r.flip);
    const uint8_t *input = r.input;
    int16_t *output = (int16_t *)r.output;
    if (r.length >= 16) {
        const size_t last = r.length - 16;
        for (size_t run = 0; run < r.count; run++, input += r.stride, output += r.length) {
            for (size_t i = 0; i < last; i += 16) widen16(output + i, input + i, flip);
            widen16(output + last, input + last, flip);
        }
    } else if (r.length >= 8) {
        for (size_t run = 0; run < r.count; run++, input += r.stride, output += r.length) {
            widen8(output, input, flip);
            if (r.length > 8) widen8(output + r.length - 8, input + r.length - 8, flip);
        }
    } else {
        td_portable_kernels.stage(runs);
    }
}

/* The matrix product */

enum { MAX_ROWS = 6, MAX_PANELS = 2 };

TD_INLINE void store_tile(const struct td_product *p, __m256i sums[MAX_ROWS][MAX_PANELS], size_t pixel,
                          size_t channel, const struct limits *limits, const int rows, const int panels,
                          const bool general) {
    const struct scales *scales = (const struct scales *)p->scales + channel / LANES;
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    const size_t count = p->channels - channel;
    uint8_t *output = p->output + pixel * p->output_stride + channel;
    TD_UNROLL for (int row = 0; row < rows; row += 2) {
        __m256i v[4];
        TD_UNROLL for (int i = 0; i < 4; i++) {
            bool exists = row + i / 2 < rows && i % 2 < panels;
            v[i] = exists ? scale(sums[row + i / 2][i % 2], scales + i % 2, general) : v[0];
        }
        __m256i bytes = _mm256_permutevar8x32_epi32(narrow(v[0], v[1], v[2], v[3], limits), order);
        store_bytes(output + row * p->output_stride, _mm256_castsi256_si128(bytes), count);
        if (row + 1 < rows) {
            store_bytes(output + (row + 1) * p->output_stride, _mm256_extracti128_si256(bytes, 1), count);
        }
    }
}

TD_INLINE void multiply_tile(const struct td_product *p, size_t pixel, size_t channel,
                             const struct limits *limits, const int rows, const int panels) {
    const struct scales *scales = (const struct scales *)p->scales + channel / LANES;
    const uint8_t *patches[MAX_ROWS];
    __m256i sums[MAX_ROWS][MAX_PANELS];
    TD_UNROLL for (int row = 0; row < rows; row++) {
        patches[row] = p->input + p->pixels[pixel + row];
        TD_UNROLL for (int panel = 0; panel < panels; panel++) sums[row][panel] = scales[panel].bias;
    }

    const uint8_t *weights = p->weights + channel / LANES * p->panel_bytes;
    size_t segment = 0;
    do {
        size_t k = p->segments[segment];
        const size_t end = k + p->segment_bytes;
        do {
            __m256i columns[MAX_PANELS];
            TD_UNROLL for (int panel = 0; panel < panels; panel++) {
                columns[panel] = load(weights + panel * p->panel_bytes);
            }
            TD_UNROLL for (int row = 0; row < rows; row++) {
                int32_t pair;
                memcpy(&pair, patches[row] + k, sizeof pair);
                __m256i operands = _mm256_set1_epi32(pair);
                TD_UNROLL for (int panel = 0; panel < panels; panel++) {
                    sums[row][panel] = dot(sums[row][panel], operands, columns[panel]);
                }
            }
            weights += sizeof(__m256i);
        } while ((k += 4) < end);
    } while (++segment < p->segment_count);
    /* Without this, GCC carries a second copy of each accumulator through the loop, in another vector type.
     */
    TD_UNROLL for (int i = 0; i < rows * panels; i++) __asm__("" : "+x"(sums[i / panels][i % panels]));

    if (p->narrowing.mode == TD_RECTIFIED) {
        store_tile(p, sums, pixel, channel, limits, rows, panels, false);
    } else if (p->narrowing.mode == TD_GENERAL) {
        store_tile(p, sums, pixel, channel, limits, rows, panels, true);
    } else {
        const size_t count = p->channels - channel < 2 * LANES ? p->channels - channel : 2 * LANES;
        TD_UNROLL for (int row = 0; row < rows; row++) {
            const __m256i line[MAX_PANELS] = {sums[row][0], sums[row][panels - 1]};
            memcpy((int32_t *)(p->output + (pixel + row) * p->output_stride) + channel, line, 4 * count);
        }
    }
}

TD_INLINE void multiply_panels(const struct td_product *p, size_t channel, const struct limits *limits,
                               const int panels) {
    size_t pixel = 0;
    struct lookahead ahead = look_ahead(p, channel, LANES, panels, MAX_ROWS);
    for (; pixel + MAX_ROWS <= p->pixel_count; pixel += MAX_ROWS) {
        fetch_share(&ahead);
        multiply_tile(p, pixel, channel, limits, MAX_ROWS, panels);
    }
    for (; pixel + 2 <= p->pixel_count; pixel += 2) multiply_tile(p, pixel, channel, limits, 2, panels);
    if (pixel < p->pixel_count) multiply_tile(p, pixel, channel, limits, 1, panels);
}

static void multiply(const struct td_product *product) {
    const struct td_product p = *product;
    const struct limits limits = spread(p.narrowing);
    size_t channel = 0;
    for (; channel + LANES < p.channels; channel += 2 * LANES) multiply_panels(&p, channel, &limits, 2);
    if (channel < p.channels) multiply_panels(&p, channel, &limits, 1);
}

/* Depthwise convolution */

/* One strip of several rows, which share the loads of weights and scales. */
TD_INLINE void depthwise_tile(const struct td_strips *s, size_t row, size_t start, size_t phase,
                              const struct limits *limits, const int rows, const bool general) {
    const struct scales *scales = (const struct scales *)s->scales + 2 * phase;
    const __m256i *weights = (const __m256i *)s->weights + phase * s->tap_count;
    const uint8_t *input = s->input + row * s->input_stride + start * sizeof(int16_t);
    __m256i sums[4][2];
    TD_UNROLL for (int i = 0; i < 2 * rows; i++) sums[i / 2][i % 2] = scales[i % 2].bias;
    size_t tap = 0;
    do {
        const uint8_t *first = input + s->taps[tap], *second = input + s->taps[tap + 1];
        TD_UNROLL for (int i = 0; i < rows; i++) {
            __m256i a = load(first + i * s->input_stride), b = load(second + i * s->input_stride);
            __asm__("" : "+x"(b)); /* Or GCC loads it twice. */
            sums[i][0] = dot(sums[i][0], _mm256_unpacklo_epi16(a, b), weights[tap]);
            sums[i][1] = dot(sums[i][1], _mm256_unpackhi_epi16(a, b), weights[tap + 1]);
        }
    } while ((tap += 2) < s->tap_count);
    TD_UNROLL for (int i = 0; i < 2 * rows; i++) __asm__("" : "+x"(sums[i / 2][i % 2]));

    TD_UNROLL for (int i = 0; i < 2 * rows; i++) {
        sums[i % rows][i / rows] = scale(sums[i % rows][i / rows], scales + i / rows, general);
    }
    uint8_t *output = s->output + row * s->length + start;
    TD_UNROLL for (int i = 0; i < rows; i += 2) {
        const int below = i + 1 < rows ? i + 1 : i;
        __m256i bytes = narrow(sums[i][0], sums[i][1], sums[below][0], sums[below][1], limits);
        bytes = _mm256_permute4x64_epi64(bytes, 0xD8);
        store_bytes(output + i * s->length, _mm256_castsi256_si128(bytes), s->length - start);
        if (below > i)
            store_bytes(output + below * s->length, _mm256_extracti128_si256(bytes, 1), s->length - start);
    }
}

TD_INLINE void depthwise_rows(const struct td_strips *s, size_t row, const struct limits *limits,
                              const int rows, const bool general) {
    size_t phase = 0;
    for (size_t start = 0; start < s->length; start += STRIP, phase = phase + 1 < s->period ? phase + 1 : 0) {
        depthwise_tile(s, row, start, phase, limits, rows, general);
    }
}

TD_INLINE void depthwise_strips(const struct td_strips *s, const bool general) {
    const struct limits limits = spread(s->narrowing);
    size_t row = 0;
    for (; row + 4 <= s->rows; row += 4) depthwise_rows(s, row, &limits, 4, general);
    switch (s->rows - row) {
    case 3: depthwise_rows(s, row, &limits, 3, general); break;
    case 2: depthwise_rows(s, row, &limits, 2, general); break;
    case 1: depthwise_rows(s, row, &limits, 1, general); break;
    }
}

static void depthwise(const struct td_strips *strips) {
    const struct td_strips s = *strips;
    s.narrowing.mode == TD_RECTIFIED ? depthwise_strips(&s, false) : depthwise_strips(&s, true);
}

/* Elementwise */

static void linear(const struct td_linear *step, const uint8_t *first, const uint8_t *second, uint8_t *output,
                   size_t count) {
    const struct limits limits = spread(step->narrowing);
    const __m256i flips = _mm256_set1_epi16((short)(step->first_flip | step->second_flip << 8));
    const __m256i lower = _mm256_set1_epi32(both_factors(step->lower)),
                  lower_bias = _mm256_set1_epi32(step->lower.bias);
    const __m256i upper = _mm256_set1_epi32(both_factors(step->upper)),
                  upper_bias = _mm256_set1_epi32(step->upper.bias);
    const __m256i shift = _mm256_set1_epi32(step->shift), zero = _mm256_setzero_si256();
    size_t start = 0;
    for (; start + 32 <= count; start += 32) {
        __m256i a = load(first + start), b = load(second + start);
        __m256i low = _mm256_xor_si256(_mm256_unpacklo_epi8(a, b), flips);
        __m256i high = _mm256_xor_si256(_mm256_unpackhi_epi8(a, b), flips);
        __m256i v[4] = {_mm256_unpacklo_epi8(low, zero), _mm256_unpackhi_epi8(low, zero),
                        _mm256_unpacklo_epi8(high, zero), _mm256_unpackhi_epi8(high, zero)};
        TD_UNROLL for (int i = 0; i < 4; i++) {
            __m256i carry = _mm256_srai_epi32(dot(lower_bias, v[i], lower), 15);
            v[i] = _mm256_srav_epi32(dot(_mm256_add_epi32(upper_bias, carry), v[i], upper), shift);
        }
        _mm256_storeu_si256((__m256i *)(output + start), narrow(v[0], v[1], v[2], v[3], &limits));
    }
    td_portable_kernels.linear(step, first + start, second + start, output + start, count - start);
}

/* Sixteen bytes less their zero point, as int16. */
TD_INLINE __m256i centre(__m128i bytes, uint8_t flip, uint8_t zero_point) {
    bytes = _mm_xor_si128(bytes, _mm_set1_epi8((char)flip));
    return _mm256_sub_epi16(_mm256_cvtepu8_epi16(bytes), _mm256_set1_epi16(zero_point));
}

TD_INLINE __m128i load_bytes(const uint8_t *input, size_t count) {
    if (__builtin_expect(count >= 16, 1)) return _mm_loadu_si128((const __m128i *)input);
    if (count == 8) return _mm_loadl_epi64((const __m128i *)input);
    __m128i bytes = _mm_setzero_si128();
    memcpy(&bytes, input, count);
    return bytes;
}

static void multiply_pairs(const struct td_pair_product *step, const void *scales, const uint8_t *first,
                           const uint8_t *second, uint8_t *output, size_t count) {
    const struct td_pair_product s = *step;
    const struct limits limits = spread(s.narrowing);
    for (size_t start = 0; start < count; start += 16) {
        __m256i a = centre(load_bytes(first + start, count - start), s.first_flip, s.first_zero);
        __m256i b = centre(load_bytes(second + start, count - start), s.second_flip, s.second_zero);
        __m256i lower = _mm256_mullo_epi16(a, b), upper = _mm256_mulhi_epi16(a, b);
        a = scale(_mm256_unpacklo_epi16(lower, upper), scales, true);
        b = scale(_mm256_unpackhi_epi16(lower, upper), scales, true);
        __m256i bytes = _mm256_permute4x64_epi64(narrow(a, b, a, b, &limits), 0xD8);
        store_bytes(output + start, _mm256_castsi256_si128(bytes), count - start);
    }
}

/* Sixteen shuffles of sixteen entries. The saturating add sets the top bit, which makes VPSHUFB return zero,
 * for every index outside the current sixteen. */
static void lookup(const uint8_t *table, const uint8_t *input, uint8_t *output, size_t count) {
    size_t start = 0;
    for (; start + 32 <= count; start += 32) {
        __m256i indices = load(input + start), result = _mm256_setzero_si256();
        TD_UNROLL for (int part = 0; part < 16; part++) {
            __m256i entries = _mm256_broadcastsi128_si256(_mm_load_si128((const __m128i *)table + part));
            __m256i selected = _mm256_adds_epu8(indices, _mm256_set1_epi8(0x70));
            result = _mm256_or_si256(result, _mm256_shuffle_epi8(entries, selected));
            indices = _mm256_sub_epi8(indices, _mm256_set1_epi8(16));
            __asm__("" : "+x"(indices)); /* Or GCC makes sixteen constants of the one. */
        }
        _mm256_storeu_si256((__m256i *)(output + start), result);
    }
    td_portable_kernels.lookup(table, input + start, output + start, count - start);
}

const struct td_kernels td_avx2_kernels = {
    .panel_channels = LANES,
    .panel_scale_bytes = sizeof(struct scales),
    .stage = stage,
    .multiply = multiply,
    .depthwise = depthwise,
    .linear = linear,
    .multiply_pairs = multiply_pairs,
    .lookup = lookup,
    TD_PLAIN_KERNELS,
};
