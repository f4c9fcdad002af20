/* AVX2.
 *
 * VPMADDUBSW would multiply bytes, but it saturates. So operands are widened to int16 as they are staged,
 * weights as they are packed, and VPMADDWD adds two exact products to each 32-bit lane.
 */
#include <immintrin.h>
#include <string.h>

#include "plain.h"

typedef __m256i vector;
#define X86(name) _mm256_##name
enum { MAX_ROWS = 6, MAX_PANELS = 2, STRIP = 16, BLOCK_ROWS = 4 };

#include "x86.h"

/* One statement, so that GCC does not start all of a tile's products at once and run out of registers. */
TD_INLINE __m256i dot(__m256i sum, __m256i operands, __m256i weights) {
    __m256i products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sum), "=&x"(products)
            : "x"(operands), "xm"(weights));
    return sum;
}

TD_INLINE __m256i dot_words(__m256i sum, __m256i operands, __m256i weights) {
    return dot(sum, operands, weights);
}

TD_INLINE __m256i upper_halves(__m256i even, __m256i odd) {
    return _mm256_blend_epi32(_mm256_shuffle_epi32(even, 0xF5), odd, 0xAA);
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

TD_INLINE void store_tile(const struct td_product *p, __m256i sums[MAX_ROWS][MAX_PANELS], size_t pixel,
                          size_t channel, const int rows, const int panels, const int mode) {
    const struct limits limits = spread(p->narrowing);
    const struct scales *scales = (const struct scales *)p->scales + channel / LANES;
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    const size_t count = p->channels - channel;
    uint8_t *output = p->output + pixel * p->output_stride + channel;
    TD_UNROLL for (int row = 0; row < rows; row += 2) {
        __m256i v[4];
        TD_UNROLL for (int i = 0; i < 4; i++) {
            bool exists = row + i / 2 < rows && i % 2 < panels;
            v[i] = exists ? scale(sums[row + i / 2][i % 2], scales + i % 2, mode) : v[0];
        }
        __m256i bytes = _mm256_permutevar8x32_epi32(narrow(v[0], v[1], v[2], v[3], &limits), order);
        store_bytes(output + row * p->output_stride, _mm256_castsi256_si128(bytes), count);
        if (row + 1 < rows) {
            store_bytes(output + (row + 1) * p->output_stride, _mm256_extracti128_si256(bytes, 1), count);
        }
    }
}

TD_INLINE void store_sums(const struct td_product *p, __m256i sums[MAX_ROWS][MAX_PANELS], size_t pixel,
                          size_t channel, const int rows, const int panels) {
    const size_t count = p->channels - channel < 2 * LANES ? p->channels - channel : 2 * LANES;
    TD_UNROLL for (int row = 0; row < rows; row++) {
        const __m256i line[MAX_PANELS] = {sums[row][0], sums[row][panels - 1]};
        memcpy((int32_t *)(p->output + (pixel + row) * p->output_stride) + channel, line, 4 * count);
    }
}

TD_INLINE void multiply_tile(const struct td_product *p, size_t pixel, size_t channel, struct stream *ahead,
                             const int rows, const int panels, const int mode) {
    __m256i sums[MAX_ROWS][MAX_PANELS];
    begin_tile(p, sums, channel, rows, panels);
    add_patches(p, sums, pixel, channel, ahead, rows, panels);
    /* Without this, GCC carries a second copy of each accumulator through the loop, in another type. */
    TD_UNROLL for (int i = 0; i < rows * panels; i++) __asm__("" : "+x"(sums[i / panels][i % panels]));
    if (mode == TD_RAW) {
        store_sums(p, sums, pixel, channel, rows, panels);
    } else {
        store_tile(p, sums, pixel, channel, rows, panels, mode);
    }
}

TD_INLINE void multiply_panels(const struct td_product *p, size_t channel, const int panels, const int mode) {
    size_t pixel = 0;
    struct stream ahead = next_weights(p, channel, MAX_ROWS, panels);
    for (; pixel + MAX_ROWS <= p->pixel_count; pixel += MAX_ROWS) {
        multiply_tile(p, pixel, channel, &ahead, MAX_ROWS, panels, mode);
    }
    for (; pixel + 2 <= p->pixel_count; pixel += 2) multiply_tile(p, pixel, channel, &ahead, 2, panels, mode);
    if (pixel < p->pixel_count) multiply_tile(p, pixel, channel, &ahead, 1, panels, mode);
}

TD_INLINE void multiply_all(const struct td_product *p, const int mode) {
    size_t channel = 0;
    for (; channel + LANES < p->channels; channel += 2 * LANES) multiply_panels(p, channel, 2, mode);
    if (channel < p->channels) multiply_panels(p, channel, 1, mode);
}

static void multiply(const struct td_product *product) {
    const struct td_product p = *product;
    switch (p.narrowing.mode) {
    case TD_RECTIFIED: multiply_all(&p, TD_RECTIFIED); break;
    case TD_GENERAL: multiply_all(&p, TD_GENERAL); break;
    case TD_FLOATING: multiply_all(&p, TD_FLOATING); break;
    default: multiply_all(&p, TD_RAW); break;
    }
}

/* Depthwise convolution */

/* Put two taps of each channel side by side. `narrow` undoes the order in which this leaves the channels. */
TD_INLINE void interleave(__m256i pairs[2], __m256i a, __m256i b) {
    __asm__("" : "+x"(b)); /* Or GCC loads it twice. */
    pairs[0] = _mm256_unpacklo_epi16(a, b);
    pairs[1] = _mm256_unpackhi_epi16(a, b);
}

TD_INLINE void add_pairs(__m256i sums[2], const __m256i pairs[2], const __m256i weights[2]) {
    TD_UNROLL for (int i = 0; i < 2; i++) sums[i] = dot(sums[i], pairs[i], weights[i]);
}

TD_INLINE void add_any_taps(const struct td_strips *s, __m256i sums[BLOCK_ROWS][2], const uint8_t *input,
                            const __m256i *weights, const int rows) {
    size_t tap = 0;
    do {
        const uint8_t *first = input + s->taps[tap], *second = input + s->taps[tap + 1];
        TD_UNROLL for (int row = 0; row < rows; row++) {
            __m256i pairs[2];
            interleave(pairs, load(first + row * s->input_stride), load(second + row * s->input_stride));
            add_pairs(sums[row], pairs, weights + tap);
        }
    } while ((tap += 2) < s->tap_count);
}

/* The pairs are the first two taps of each kernel row, then the third column's upper two and lower two, of
 * which one has a weight of zero. Each is interleaved once for all the output rows that cover it. */
TD_INLINE void add_3x3(const struct td_strips *s, __m256i sums[BLOCK_ROWS][2], const uint8_t *input,
                       const __m256i *weights, const int rows, const int stride) {
    const size_t second = s->taps[1], down = s->taps[2], third = s->taps[6];
    __m256i pairs[2], above = load(input + third);
    TD_UNROLL for (int y = 0; y < (rows - 1) * stride + 3; y++, input += down) {
        interleave(pairs, load(input), load(input + second));
        TD_UNROLL for (int row = 0; row < rows; row++) {
            const int tap_row = y - row * stride;
            if (tap_row >= 0 && tap_row <= 2) add_pairs(sums[row], pairs, weights + 2 * tap_row);
        }
        if (y == 0) continue;
        __m256i last = load(input + third);
        __asm__("" : "+x"(last));
        interleave(pairs, above, last);
        above = last;
        TD_UNROLL for (int row = 0; row < rows; row++) {
            const int tap_row = y - row * stride;
            if (tap_row == 1 || tap_row == 2) add_pairs(sums[row], pairs, weights + 4 + 2 * tap_row);
        }
    }
}

/* One strip of several rows. `stride` is 0 for any kernel but a 3x3 one. */
TD_INLINE void depthwise_tile(const struct td_strips *s, size_t row, size_t start, size_t phase,
                              const struct limits *limits, const int rows, const int stride,
                              const int mode) {
    const struct scales *scales = (const struct scales *)s->scales + 2 * phase;
    const __m256i *weights = (const __m256i *)s->weights + phase * s->tap_count;
    const uint8_t *input = s->input + row * s->input_stride + start * sizeof(int16_t);
    __m256i sums[BLOCK_ROWS][2];
    TD_UNROLL for (int i = 0; i < 2 * rows; i++) sums[i / 2][i % 2] = scales[i % 2].bias;
    stride ? add_3x3(s, sums, input, weights, rows, stride) : add_any_taps(s, sums, input, weights, rows);
    TD_UNROLL for (int i = 0; i < 2 * rows; i++) __asm__("" : "+x"(sums[i / 2][i % 2]));

    TD_UNROLL for (int i = 0; i < 2 * rows; i++) {
        sums[i % rows][i / rows] = scale(sums[i % rows][i / rows], scales + i / rows, mode);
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
                              const int rows, const int stride, const int mode) {
    size_t phase = 0;
    for (size_t start = 0; start < s->length; start += STRIP, phase = phase + 1 < s->period ? phase + 1 : 0) {
        depthwise_tile(s, row, start, phase, limits, rows, stride, mode);
    }
}

TD_INLINE void depthwise_strips(const struct td_strips *s, const int stride, const int mode) {
    const struct limits limits = spread(s->narrowing);
    size_t row = 0;
    for (; row + 4 <= s->rows; row += 4) depthwise_rows(s, row, &limits, 4, stride, mode);
    switch (s->rows - row) {
    case 3: depthwise_rows(s, row, &limits, 3, stride, mode); break;
    case 2: depthwise_rows(s, row, &limits, 2, stride, mode); break;
    case 1: depthwise_rows(s, row, &limits, 1, stride, mode); break;
    }
}

TD_INLINE void depthwise_band(const struct td_strips *s, const int stride) {
    TD_WITH_MODE(s->narrowing.mode, depthwise_strips, s, stride);
}

static void depthwise(const struct td_strips *strips) {
    const struct td_strips s = *strips;
    switch (rolling_stride(&s, 2)) {
    case 1: depthwise_band(&s, 1); break;
    case 2: depthwise_band(&s, 2); break;
    default: depthwise_band(&s, 0); break;
    }
}

/* Elementwise */

static void linear(const struct td_linear *step, const uint8_t *first, const uint8_t *second, uint8_t *output,
                   size_t count) {
    const struct line line = spread_line(step);
    size_t start = 0;
    for (; start + 32 <= count; start += 32) {
        const __m256i bytes = evaluate(&line, load(first + start), load(second + start));
        _mm256_storeu_si256((__m256i *)(output + start), bytes);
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
        a = scale(_mm256_unpacklo_epi16(lower, upper), scales, s.narrowing.mode);
        b = scale(_mm256_unpackhi_epi16(lower, upper), scales, s.narrowing.mode);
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
