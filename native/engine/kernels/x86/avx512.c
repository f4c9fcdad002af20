/* AVX-512 with VNNI and VBMI: Zen 4, Ice Lake and later.
 *
 * VPDPBUSD adds four products of an unsigned operand and a signed weight to each 32-bit lane, without
 * saturating.
 */
#include <immintrin.h>
#include <string.h>

#include "kernels/plain.h"

typedef __m512i vector;
#define X86(name) _mm512_##name
enum { MAX_ROWS = 8, MAX_PANELS = 4, STRIP = 64, BLOCK_ROWS = 4, GROUP_TILES = 12 };

#include "x86.h"

TD_INLINE __mmask64 first_bytes(size_t count) { return count < 64 ? (UINT64_C(1) << count) - 1 : UINT64_MAX; }

TD_INLINE __m512i dot(__m512i sum, __m512i operands, __m512i weights) {
    TD_ACCUMULATE("", dpbusd, "v", sum, operands, weights);
    return sum;
}

TD_INLINE __m512i dot_words(__m512i sum, __m512i operands, __m512i weights) {
    TD_ACCUMULATE("", dpwssd, "v", sum, operands, weights);
    return sum;
}

TD_INLINE void add_row(vector sums[], vector operands, const vector weights[], const int panels,
                       const bool words) {
    add_row_singly(sums, operands, weights, panels, words);
}

TD_INLINE __m512i nudge(__m512i middle, __m512i x) {
    const __m512i one = _mm512_set1_epi32(1);
    const __mmask16 positive = _mm512_cmpgt_epi32_mask(x, _mm512_setzero_si512());
    return _mm512_mask_blend_epi32(positive, _mm512_sub_epi32(middle, one), _mm512_add_epi32(middle, one));
}

TD_INLINE __m512i upper_halves(__m512i even, __m512i odd) {
    return _mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB);
}

TD_INLINE __m512i narrow_in_order(__m512i a, __m512i b, __m512i c, __m512i d, const struct limits *limits) {
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return _mm512_permutexvar_epi32(order, narrow(a, b, c, d, limits));
}

static void stage(const struct td_runs *runs) {
    const struct td_runs r = *runs;
    const __m512i flip = _mm512_set1_epi8((char)r.flip);
    const uint8_t *input = r.input;
    uint8_t *output = r.output;
    if (r.length <= 32) {
        const __mmask32 mask = (__mmask32)first_bytes(r.length);
        for (size_t run = 0; run < r.count; run++, input += r.stride, output += r.output_stride) {
            __m256i bytes = _mm256_maskz_loadu_epi8(mask, input);
            _mm256_mask_storeu_epi8(output, mask, _mm256_xor_si256(bytes, _mm512_castsi512_si256(flip)));
        }
        return;
    }
    const size_t whole = (r.length - 1) / 64 * 64;
    const __mmask64 mask = first_bytes(r.length - whole);
    for (size_t run = 0; run < r.count; run++, input += r.stride, output += r.output_stride) {
        for (size_t i = 0; i < whole; i += 64) {
            _mm512_storeu_si512(output + i, _mm512_xor_si512(_mm512_loadu_si512(input + i), flip));
        }
        __m512i bytes = _mm512_maskz_loadu_epi8(mask, input + whole);
        _mm512_mask_storeu_epi8(output + whole, mask, _mm512_xor_si512(bytes, flip));
    }
}

/* The matrix product */

/* Narrowing takes four vectors at a time, so narrow tiles fill it from several rows. */
TD_INLINE void store_rows(__m512i sums[][MAX_PANELS], const struct scales *scales,
                          struct td_narrowing narrowing, uint8_t *output, size_t stride, size_t count,
                          const int rows, const int panels) {
    TD_WITH_MODE(narrowing.mode, scale_rows, sums, scales, rows, panels);
    const struct limits limits = spread(narrowing);
    const __mmask64 mask = first_bytes(count);
    const int together = panels == 1 ? 4 : panels == 2 ? 2 : 1;
    TD_UNROLL for (int row = 0; row < rows; row += together) {
        __m512i v[4];
        TD_UNROLL for (int i = 0; i < 4; i++) {
            v[i] =
                i / panels < together && row + i / panels < rows ? sums[row + i / panels][i % panels] : v[0];
        }
        __m512i bytes = narrow_in_order(v[0], v[1], v[2], v[3], &limits);
        uint8_t *line = output + row * stride;
        if (panels > 2) {
            _mm512_mask_storeu_epi8(line, mask, bytes);
        } else if (panels == 2) {
            _mm256_mask_storeu_epi8(line, (__mmask32)mask, _mm512_castsi512_si256(bytes));
            if (row + 1 < rows) {
                _mm256_mask_storeu_epi8(line + stride, (__mmask32)mask, _mm512_extracti64x4_epi64(bytes, 1));
            }
        } else {
            const __m128i quarters[4] = {_mm512_castsi512_si128(bytes), _mm512_extracti32x4_epi32(bytes, 1),
                                         _mm512_extracti32x4_epi32(bytes, 2),
                                         _mm512_extracti32x4_epi32(bytes, 3)};
            TD_UNROLL for (int i = 0; i < 4; i++) {
                if (row + i < rows) _mm_mask_storeu_epi8(line + i * stride, (__mmask16)mask, quarters[i]);
            }
        }
    }
}

TD_INLINE void store_sums(__m512i sums[][MAX_PANELS], uint8_t *output, size_t stride, size_t count, const int rows,
                          const int panels) {
    const __mmask64 mask = first_bytes(count);
    TD_UNROLL for (int row = 0; row < rows; row++) {
        TD_UNROLL for (int panel = 0; panel < panels; panel++) {
            int32_t *line = (int32_t *)(output + row * stride) + panel * LANES;
            _mm512_mask_storeu_epi32(line, (__mmask16)(mask >> (panel * LANES)), sums[row][panel]);
        }
    }
}

static void multiply(const struct td_product *product) {
    const struct td_product p = *product;
    for (size_t channel = 0; channel < p.channels; channel += MAX_PANELS * LANES) {
        switch ((p.channels - channel + LANES - 1) / LANES) {
        case 1: multiply_panels(&p, channel, 8, 4, 1); break;
        case 2: multiply_panels(&p, channel, 8, 4, 2); break;
        case 3: multiply_panels(&p, channel, 6, 4, 3); break;
        default: multiply_panels(&p, channel, 6, 4, 4); break;
        }
    }
}

/* Four patches at a time, so that they share the work of adding across lanes. */
static void sum_patches(const struct td_product *p, size_t length, int32_t factor, int32_t *terms) {
    const __m512i ones = _mm512_set1_epi8(1);
    for (size_t pixel = 0; pixel < p->pixel_count; pixel += 4) {
        const uint8_t *patches[4];
        __m512i sums[4];
        TD_UNROLL for (size_t i = 0; i < 4; i++) {
            patches[i] = p->input + p->pixels[pixel + i < p->pixel_count ? pixel + i : pixel];
            sums[i] = _mm512_setzero_si512();
        }
        for (size_t k = 0; k < length; k += 64) {
            const __mmask64 mask = first_bytes(length - k);
            for (size_t segment = 0; segment < p->segment_count; segment++) {
                TD_UNROLL for (size_t i = 0; i < 4; i++) {
                    sums[i] = dot(sums[i],
                                  _mm512_maskz_loadu_epi8(mask, patches[i] + p->segments[segment] + k), ones);
                }
            }
        }
        __m512i ab = _mm512_add_epi32(_mm512_unpacklo_epi32(sums[0], sums[1]),
                                      _mm512_unpackhi_epi32(sums[0], sums[1]));
        __m512i cd = _mm512_add_epi32(_mm512_unpacklo_epi32(sums[2], sums[3]),
                                      _mm512_unpackhi_epi32(sums[2], sums[3]));
        __m512i all = _mm512_add_epi32(_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
        __m256i half = _mm256_add_epi32(_mm512_castsi512_si256(all), _mm512_extracti64x4_epi64(all, 1));
        __m128i totals = _mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
        _mm_storeu_si128((__m128i *)(terms + pixel), _mm_mullo_epi32(totals, _mm_set1_epi32(factor)));
    }
}

/* Depthwise convolution */

/* Put four taps of each channel side by side. `narrow` undoes the order in which this leaves the channels. */
TD_INLINE void interleave(__m512i quads[4], __m512i a, __m512i b, __m512i c, __m512i d) {
    __m512i ab_low = _mm512_unpacklo_epi8(a, b), ab_high = _mm512_unpackhi_epi8(a, b);
    __m512i cd_low = _mm512_unpacklo_epi8(c, d), cd_high = _mm512_unpackhi_epi8(c, d);
    quads[0] = _mm512_unpacklo_epi16(ab_low, cd_low);
    quads[1] = _mm512_unpackhi_epi16(ab_low, cd_low);
    quads[2] = _mm512_unpacklo_epi16(ab_high, cd_high);
    quads[3] = _mm512_unpackhi_epi16(ab_high, cd_high);
}

/* One strip of a band, as the kernels below walk down it. */
struct column {
    const uint8_t *input;
    const __m512i *weights;
    const struct scales *scales;
    uint8_t *output;
    __mmask64 mask;
};

TD_INLINE void store_strip(const struct column *c, const __m512i sums[4], const struct limits *limits,
                           const int mode) {
    __m512i v[4];
    TD_UNROLL for (int i = 0; i < 4; i++) v[i] = scale(sums[i], c->scales + i, mode);
    _mm512_mask_storeu_epi8(c->output, c->mask, narrow(v[0], v[1], v[2], v[3], limits));
}

TD_INLINE void walk_any(const struct td_strips *s, struct column c, const struct limits *limits,
                        const int mode) {
    for (size_t row = 0; row < s->rows; row++, c.input += s->input_stride, c.output += s->length) {
        __m512i sums[4], quads[4];
        TD_UNROLL for (int i = 0; i < 4; i++) sums[i] = c.scales[i].bias;
        const __m512i *weights = c.weights;
        for (const uint32_t *taps = s->taps; taps < s->taps + s->tap_count; taps += 4) {
            interleave(quads, _mm512_loadu_si512(c.input + taps[0]), _mm512_loadu_si512(c.input + taps[1]),
                       _mm512_loadu_si512(c.input + taps[2]), _mm512_loadu_si512(c.input + taps[3]));
            for (size_t part = 0; part < s->parts; part++, weights += 4) {
                TD_UNROLL for (int i = 0; i < 4; i++) sums[i] = dot(sums[i], quads[i], weights[i]);
            }
        }
        store_strip(&c, sums, limits, mode);
    }
}

/* 3x3, several output rows at once. Each input row is interleaved once for all that cover it, and they share
 * the loads of weights and scales, which would otherwise set the pace. */
TD_INLINE void block_3x3(const struct td_strips *s, struct column *c, const struct limits *limits,
                         const int mode, const int stride, const int parts, const int rows) {
    const size_t second = s->taps[1], third = s->taps[2], down = s->taps[4];
    __m512i sums[BLOCK_ROWS][4], quads[4];
    TD_UNROLL for (int i = 0; i < 4 * rows; i++) sums[i / 4][i % 4] = c->scales[i % 4].bias;
    TD_UNROLL for (int y = 0; y < (rows - 1) * stride + 3; y++) {
        const uint8_t *input = c->input + y * down;
        __m512i middle = _mm512_loadu_si512(input + second), last = _mm512_loadu_si512(input + third);
        TD_KEEP(middle);
 TD_KEEP(last); /* Or GCC loads them twice. */
        interleave(quads, _mm512_loadu_si512(input), middle, last, last);
        TD_UNROLL for (int row = 0; row < rows; row++) {
            const int tap_row = y - row * stride;
            if (tap_row < 0 || tap_row > 2) continue;
            TD_UNROLL for (int i = 0; i < 4 * parts; i++) {
                sums[row][i % 4] = dot(sums[row][i % 4], quads[i % 4], c->weights[tap_row * 4 * parts + i]);
            }
        }
    }
    TD_UNROLL for (int i = 0; i < 4 * rows; i++) {
        sums[i % rows][i / rows] = scale(sums[i % rows][i / rows], c->scales + i / rows, mode);
    }
    TD_UNROLL for (int row = 0; row < rows; row++) {
        __m512i bytes = narrow(sums[row][0], sums[row][1], sums[row][2], sums[row][3], limits);
        _mm512_mask_storeu_epi8(c->output + row * s->length, c->mask, bytes);
    }
    c->input += rows * s->input_stride;
    c->output += rows * s->length;
}

TD_INLINE void walk_3x3(const struct td_strips *s, struct column c, const struct limits *limits,
                        const int mode, const int stride, const int parts) {
    size_t rows = s->rows;
    for (; rows >= BLOCK_ROWS; rows -= BLOCK_ROWS)
        block_3x3(s, &c, limits, mode, stride, parts, BLOCK_ROWS);
    if (rows == 3) {
        block_3x3(s, &c, limits, mode, stride, parts, 3);
    } else if (rows == 2) {
        block_3x3(s, &c, limits, mode, stride, parts, 2);
    } else if (rows == 1) {
        block_3x3(s, &c, limits, mode, stride, parts, 1);
    }
}

TD_INLINE void depthwise_strips(const struct td_strips *s, const int mode) {
    const struct limits limits = spread(s->narrowing);
    const int stride = s->parts <= 2 ? rolling_stride(s, 4) : 0;
    for (size_t phase = 0; phase < s->period; phase++) {
        for (size_t start = phase * STRIP; start < s->length; start += s->period * STRIP) {
            const struct column c = {
                .input = s->input + start,
                .weights = (const __m512i *)s->weights + phase * s->tap_count * s->parts,
                .scales = (const struct scales *)s->scales + phase * 4,
                .output = s->output + start,
                .mask = first_bytes(s->length - start),
            };
            if (stride == 0) {
                walk_any(s, c, &limits, mode);
            } else if (s->parts == 1) {
                stride == 1 ? walk_3x3(s, c, &limits, mode, 1, 1) : walk_3x3(s, c, &limits, mode, 2, 1);
            } else {
                stride == 1 ? walk_3x3(s, c, &limits, mode, 1, 2) : walk_3x3(s, c, &limits, mode, 2, 2);
            }
        }
    }
}

static void depthwise(const struct td_strips *strips) {
    const struct td_strips s = *strips;
    TD_WITH_MODE(s.narrowing.mode, depthwise_strips, &s);
}

/* Elementwise */

static void linear(const struct td_linear *step, const uint8_t *first, const uint8_t *second, uint8_t *output,
                   size_t count) {
    const struct line line = spread_line(step);
    for (size_t start = 0; start < count; start += 64) {
        const __mmask64 mask = first_bytes(count - start);
        const __m512i a = _mm512_maskz_loadu_epi8(mask, first + start);
        const __m512i b = _mm512_maskz_loadu_epi8(mask, second + start);
        _mm512_mask_storeu_epi8(output + start, mask, evaluate(&line, a, b));
    }
}

/* Bytes less their zero point, each alone in a 32-bit lane, in the order that `narrow` undoes. */
TD_INLINE void centre(__m512i lanes[4], __m512i bytes, uint8_t flip, uint8_t zero_point) {
    const __m512i zero = _mm512_setzero_si512();
    bytes = _mm512_xor_si512(bytes, _mm512_set1_epi8((char)flip));
    TD_UNROLL for (int half = 0; half < 2; half++) {
        __m512i words = half ? _mm512_unpackhi_epi8(bytes, zero) : _mm512_unpacklo_epi8(bytes, zero);
        words = _mm512_sub_epi16(words, _mm512_set1_epi16(zero_point));
        lanes[2 * half] = _mm512_unpacklo_epi16(words, zero);
        lanes[2 * half + 1] = _mm512_unpackhi_epi16(words, zero);
    }
}

static void multiply_pairs(const struct td_pair_product *step, const void *scales, const uint8_t *first,
                           const uint8_t *second, uint8_t *output, size_t count) {
    const struct td_pair_product s = *step;
    const struct scales factor = *(const struct scales *)scales;
    const struct limits limits = spread(s.narrowing);
    for (size_t start = 0; start < count; start += 64) {
        const __mmask64 mask = first_bytes(count - start);
        __m512i a[4], b[4];
        centre(a, _mm512_maskz_loadu_epi8(mask, first + start), s.first_flip, s.first_zero);
        centre(b, _mm512_maskz_loadu_epi8(mask, second + start), s.second_flip, s.second_zero);
        TD_UNROLL for (int i = 0; i < 4; i++) a[i] = scale(_mm512_madd_epi16(a[i], b[i]), &factor, s.narrowing.mode);
        _mm512_mask_storeu_epi8(output + start, mask, narrow(a[0], a[1], a[2], a[3], &limits));
    }
}

static void lookup(const uint8_t *table, const uint8_t *input, uint8_t *output, size_t count) {
    __m512i quarters[4];
    TD_UNROLL for (int i = 0; i < 4; i++) quarters[i] = _mm512_load_si512(table + 64 * i);
    for (size_t start = 0; start < count; start += 64) {
        const __mmask64 mask = first_bytes(count - start);
        __m512i indices = _mm512_maskz_loadu_epi8(mask, input + start);
        __m512i low = _mm512_permutex2var_epi8(quarters[0], indices, quarters[1]);
        __m512i high = _mm512_permutex2var_epi8(quarters[2], indices, quarters[3]);
        _mm512_mask_storeu_epi8(output + start, mask,
                                _mm512_mask_blend_epi8(_mm512_movepi8_mask(indices), low, high));
    }
}

/* Winograd's method */

typedef uint16_t blocks __attribute__((vector_size(64)));

TD_INLINE blocks load_blocks(const uint8_t *pixel, size_t block) {
    return (blocks)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const __m256i *)(pixel + block * WORDS)));
}

TD_INLINE void store_blocks(words *points, blocks transformed, size_t count) {
    points[0] = (words)_mm512_castsi512_si256((__m512i)transformed);
    if (count > 1) points[GROUP_TILES] = (words)_mm512_extracti64x4_epi64((__m512i)transformed, 1);
}

#include "kernels/winograd.h"

const struct td_kernels td_avx512_kernels = {
    .panel_channels = LANES,
    .panel_scale_bytes = sizeof(struct scales),
    .stage = stage,
    .multiply = multiply,
    .sum_patches = sum_patches,
    .depthwise = depthwise,
    .linear = linear,
    .multiply_pairs = multiply_pairs,
    .lookup = lookup,
    TD_WINOGRAD_KERNELS,
    TD_PLAIN_KERNELS,
};
