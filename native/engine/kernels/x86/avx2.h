/* What the two instruction sets with 256-bit vectors share: all but their multiplications. */
#ifndef TENSORD_AVX2_H
#define TENSORD_AVX2_H

#include <immintrin.h>
#include <string.h>

#include "kernels/plain.h"

typedef __m256i vector;
#define X86(name) _mm256_##name
enum { MAX_ROWS = 6, MAX_PANELS = 2, STRIP = 16, BLOCK_ROWS = 4, GROUP_TILES = 6 };

#include "x86.h"

TD_INLINE __m256i nudge(__m256i middle, __m256i x) {
    return _mm256_add_epi32(middle, _mm256_sign_epi32(_mm256_set1_epi32(1), x));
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

/* Stage 16 bytes, or 8. */
TD_INLINE void stage_block(uint8_t *output, const uint8_t *input, size_t at, __m128i flip, const int size,
                           const bool widen) {
    const __m128i *source = (const __m128i *)(input + at);
    const __m128i bytes = (size == 16 ? _mm_loadu_si128(source) : _mm_loadl_epi64(source)) ^ flip;
    if (!widen) {
        store_bytes(output + at, bytes, size);
    } else if (size == 16) {
        _mm256_storeu_si256((__m256i *)(output + 2 * at), _mm256_cvtepu8_epi16(bytes));
    } else {
        _mm_storeu_si128((__m128i *)(output + 2 * at), _mm_cvtepu8_epi16(bytes));
    }
}

/* A run's last block overlaps the one before it. */
TD_INLINE void stage_blocks(struct td_runs r, const int size, const bool widen) {
    const __m128i flip = _mm_set1_epi8((char)r.flip);
    const size_t last = r.length - size;
    for (; r.count; r.count--, r.input += r.stride, r.output += r.output_stride) {
        for (size_t i = 0; i < last; i += size) stage_block(r.output, r.input, i, flip, size, widen);
        stage_block(r.output, r.input, last, flip, size, widen);
    }
}

TD_INLINE void stage_runs(struct td_runs r, const bool widen) {
    if (r.length >= 8) {
        r.length >= 16 ? stage_blocks(r, 16, widen) : stage_blocks(r, 8, widen);
        return;
    }
    for (; r.count; r.count--, r.input += r.stride, r.output += r.output_stride) {
        for (size_t i = 0; i < r.length; i++) store_element(r.output, i, r.input[i] ^ r.flip, widen ? 2 : 1);
    }
}

/* The matrix product */

TD_INLINE void narrow_rows(__m256i sums[][MAX_PANELS], const struct scales *scales,
                           const struct limits *limits, uint8_t *output, size_t stride, size_t count,
                           const int rows, const int panels, const int mode) {
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    TD_UNROLL for (int row = 0; row < rows; row += 2) {
        __m256i v[4];
        TD_UNROLL for (int i = 0; i < 4; i++) {
            bool exists = row + i / 2 < rows && i % 2 < panels;
            v[i] = exists ? scale(sums[row + i / 2][i % 2], scales + i % 2, mode) : v[0];
        }
        __m256i bytes = _mm256_permutevar8x32_epi32(narrow(v[0], v[1], v[2], v[3], limits), order);
        store_bytes(output + row * stride, _mm256_castsi256_si128(bytes), count);
        if (row + 1 < rows) store_bytes(output + (row + 1) * stride, _mm256_extracti128_si256(bytes, 1), count);
    }
}

TD_INLINE void store_rows(__m256i sums[][MAX_PANELS], const struct scales *scales, struct td_narrowing narrowing,
                          uint8_t *output, size_t stride, size_t count, const int rows, const int panels) {
    const struct limits limits = spread(narrowing);
    TD_WITH_MODE(narrowing.mode, narrow_rows, sums, scales, &limits, output, stride, count, rows, panels);
}

TD_INLINE void store_sums(__m256i sums[][MAX_PANELS], uint8_t *output, size_t stride, size_t count, const int rows,
                          const int panels) {
    TD_UNROLL for (int i = 0; i < rows * panels; i++) {
        const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
        const __m256i mask = _mm256_cmpgt_epi32(_mm256_set1_epi32((int)count - i % panels * LANES), lanes);
        int *line = (int *)(output + i / panels * stride) + i % panels * LANES;
        if (count >= (size_t)panels * LANES) {
            _mm256_storeu_si256((__m256i *)line, sums[i / panels][i % panels]);
        } else {
            _mm256_maskstore_epi32(line, mask, sums[i / panels][i % panels]);
        }
    }
}

static void multiply(const struct td_product *product) {
    const struct td_product p = *product;
    size_t channel = 0;
    for (; channel + LANES < p.channels; channel += 2 * LANES) multiply_panels(&p, channel, MAX_ROWS, 2, 2);
    if (channel < p.channels) multiply_panels(&p, channel, MAX_ROWS, 2, 1);
}

/* Winograd's method */

typedef words blocks;

TD_INLINE void store_blocks(words *points, blocks transformed, size_t count) {
    (void)count;
    *points = transformed;
}

/* Depthwise convolution */

/* Put two taps of each channel side by side. `narrow` undoes the order in which this leaves the channels. */
TD_INLINE void interleave(__m256i pairs[2], __m256i a, __m256i b) {
    TD_KEEP(b); /* Or GCC loads it twice. */
    pairs[0] = _mm256_unpacklo_epi16(a, b);
    pairs[1] = _mm256_unpackhi_epi16(a, b);
}

TD_INLINE void add_pairs(__m256i sums[2], const __m256i pairs[2], const __m256i weights[2]) {
    TD_UNROLL for (int i = 0; i < 2; i++) sums[i] = dot_words(sums[i], pairs[i], weights[i]);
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
        TD_KEEP(last);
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
    TD_UNROLL for (int i = 0; i < 2 * rows; i++) TD_KEEP(sums[i / 2][i % 2]);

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

/* Each half of the table is eight shuffles of sixteen entries. VPSHUFB gives zero for a negative index, so with an
 * index that goes down by 16 each time, a byte collects the parts up to its own. Each part is therefore XORed with the
 * one before it, and all but the last cancel. */
TD_INLINE void look_up_vectors(const __m256i parts[16], const uint8_t *input, uint8_t *output, const int vectors) {
    __m256i indices[2], halves[2][2] = {0};
    TD_UNROLL for (int i = 0; i < vectors; i++) indices[i] = load(input + 32 * i) & _mm256_set1_epi8(0x7F);
    TD_UNROLL for (int part = 0; part < 8; part++) {
        TD_UNROLL for (int i = 0; i < vectors; i++) {
            TD_UNROLL for (int half = 0; half < 2; half++) {
                halves[i][half] ^= _mm256_shuffle_epi8(parts[8 * half + part], indices[i]);
                TD_KEEP(halves[i][half]);
            }
            if (part == 7) continue;
            indices[i] = _mm256_sub_epi8(indices[i], _mm256_set1_epi8(16));
            TD_KEEP(indices[i]); /* Or GCC makes seven constants of the one. */
        }
    }
    TD_UNROLL for (int i = 0; i < vectors; i++) {
        _mm256_storeu_si256((__m256i *)output + i, _mm256_blendv_epi8(halves[i][0], halves[i][1], load(input + 32 * i)));
    }
}

static void lookup(const uint8_t *table, const uint8_t *input, uint8_t *output, size_t count) {
    const __m128i *entries = (const __m128i *)table;
    __m256i parts[16];
    TD_UNROLL for (int part = 0; part < 16; part++) {
        parts[part] = _mm256_broadcastsi128_si256(entries[part]);
        if (part % 8) parts[part] ^= _mm256_broadcastsi128_si256(entries[part - 1]);
    }
    size_t start = 0;
    for (; start + 64 <= count; start += 64) look_up_vectors(parts, input + start, output + start, 2);
    for (; start + 32 <= count; start += 32) look_up_vectors(parts, input + start, output + start, 1);
    for (; start < count; start++) output[start] = table[input[start]];
}

#endif
