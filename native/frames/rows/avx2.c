// The row kernels for x86-64 with AVX2 and F16C.
#include <immintrin.h>

#include "vector.h"

INLINE __m256i load(const void *address) { return _mm256_loadu_si256(address); }
INLINE void store(void *address, __m256i value) { _mm256_storeu_si256(address, value); }

// For 16-bit and for 32-bit lanes: value / 2^bits, ties up.
INLINE __m256i round_shift16(__m256i value, int bits) {
  return _mm256_mulhrs_epi16(value, _mm256_set1_epi16((int16_t)(1 << (15 - bits))));
}
INLINE __m256i round_shift32(__m256i value, int bits) {
  return _mm256_srai_epi32(_mm256_add_epi32(value, _mm256_set1_epi32(1 << (bits - 1))), bits);
}

// The pack instructions work on each half of a register. This puts their result in order.
INLINE __m256i in_order(__m256i packed) { return _mm256_permute4x64_epi64(packed, 0xD8); }

INLINE __m256i blend_two_vectors(__m256i a, __m256i b, __m256i weights) {
  __m256i low = _mm256_maddubs_epi16(_mm256_unpacklo_epi8(a, b), weights);
  __m256i high = _mm256_maddubs_epi16(_mm256_unpackhi_epi8(a, b), weights);
  return _mm256_packus_epi16(round_shift16(low, BLEND_BITS), round_shift16(high, BLEND_BITS));
}

// In both blends the last vector overlaps the one before it, so as to end where the row ends.
static void blend_two(RowPair rows, const uint8_t *next, int weight, size_t size, uint8_t *bytes) {
  if (size < 32) {
    ROWS_PLAIN.blend_two(rows, next, weight, size, bytes);
    return;
  }
  __m256i weights = _mm256_set1_epi16((int16_t)(weight << 8 | (BLEND_ONE - weight)));
  size_t last = size - 32;
  for (size_t i = 0; i < last; i += 32) {
    if (i % CACHE_LINE == 0) prefetch(next, i);
    store(bytes + i, blend_two_vectors(load(rows.a + i), load(rows.b + i), weights));
  }
  store(bytes + last, blend_two_vectors(load(rows.a + last), load(rows.b + last), weights));
}

INLINE void add_two_rows(__m256i a, __m256i b, __m256i weights, __m256i sums[4]) {
  __m256i zero = _mm256_setzero_si256();
  __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
  sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), weights));
  sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), weights));
  sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), weights));
  sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), weights));
}

INLINE __m256i broadcast32(const void *address) { return _mm256_set1_epi32((int32_t)load32(address)); }

INLINE __m256i blend_many_vectors(const uint8_t *first, size_t stride, const int16_t *weights, size_t rows) {
  __m256i zero = _mm256_setzero_si256(), sums[4] = {zero, zero, zero, zero};
  size_t row = 0;
  for (; row + 1 < rows; row += 2) {
    const uint8_t *a = first + row * stride, *b = a + stride;
    prefetch(a, rows * stride), prefetch(b, rows * stride);
    add_two_rows(load(a), load(b), broadcast32(weights + row), sums);
  }
  if (row < rows) {
    prefetch(first + row * stride, rows * stride);
    add_two_rows(load(first + row * stride), zero, _mm256_set1_epi16(weights[row]), sums);
  }
  for (size_t k = 0; k < 4; k++) sums[k] = round_shift32(sums[k], WEIGHT_BITS);
  return _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
}

static void blend_many(const uint8_t *first, size_t stride, const int16_t *weights, size_t rows, size_t size,
                       uint8_t *bytes) {
  if (size < 32) {
    ROWS_PLAIN.blend_many(first, stride, weights, rows, size, bytes);
    return;
  }
  size_t last = size - 32;
  for (size_t i = 0; i < last; i += 32)
    store(bytes + i, blend_many_vectors(first + i, stride, weights, rows));
  store(bytes + last, blend_many_vectors(first + last, stride, weights, rows));
}

INLINE __m256i two_windows(const uint8_t *low, const uint8_t *high) {
  return _mm256_set_m128i(_mm_loadu_si128((const void *)high), _mm_loadu_si128((const void *)low));
}

// Four bytes from each of eight offsets. vpgatherdd is slower than any of these ways on AMD, and on Intel
// with the microcode against Downfall.
INLINE __m256i gather(const uint8_t *bytes, const uint32_t *offsets, const uint8_t *picks, size_t group) {
  if (group == 4) {
    return _mm256_shuffle_epi8(two_windows(bytes + offsets[0], bytes + offsets[4]), load(picks));
  }
  if (group == 2) {
    __m256i first = _mm256_shuffle_epi8(two_windows(bytes + offsets[0], bytes + offsets[4]), load(picks));
    __m256i second = _mm256_shuffle_epi8(two_windows(bytes + offsets[2], bytes + offsets[6]), load(picks));
    return _mm256_blend_epi32(first, second, 0xCC);
  }
  __m256i a = _mm256_blend_epi32(broadcast32(bytes + offsets[0]), broadcast32(bytes + offsets[1]), 0x02);
  __m256i b = _mm256_blend_epi32(broadcast32(bytes + offsets[2]), broadcast32(bytes + offsets[3]), 0x08);
  __m256i c = _mm256_blend_epi32(broadcast32(bytes + offsets[4]), broadcast32(bytes + offsets[5]), 0x20);
  __m256i d = _mm256_blend_epi32(broadcast32(bytes + offsets[6]), broadcast32(bytes + offsets[7]), 0x80);
  return _mm256_blend_epi32(_mm256_blend_epi32(a, b, 0x0C), _mm256_blend_epi32(c, d, 0xC0), 0xF0);
}

// The shuffle that widens two bytes of each 32-bit lane into its two halves.
INLINE __m256i pick(uint32_t low, uint32_t high) {
  __m256i lanes = _mm256_setr_epi32(0, 0x40004, 0x80008, 0xC000C, 0, 0x40004, 0x80008, 0xC000C);
  return _mm256_add_epi32(lanes, _mm256_set1_epi32((int32_t)(low | high << 16 | 0x80008000)));
}

INLINE void resample_as(Case as, const uint8_t *bytes, const uint8_t *next, const Grid *grid,
                        const Columns *columns, size_t count, int16_t *const *samples) {
  const uint32_t *offsets = columns->offsets;
  const int16_t *all_weights = columns->weights;
  const uint8_t *picks = columns->picks;
  size_t step = grid->step;
  __m256i from_left[3], from_right[3];
  int16_t *rows[3];
  for (size_t k = 0; k < as.components; k++) {
    from_left[k] = pick(grid->positions[k], as.wide ? NO_BYTE : grid->positions[k] + step);
    from_right[k] = pick(NO_BYTE, grid->positions[k]);
    rows[k] = samples[k];
  }
  for (size_t block = 0, fetched = 0; block < count; block += 16) {
    for (; fetched <= offsets[block + 15]; fetched += CACHE_LINE) prefetch(next, fetched);
    __m256i sums[2][3] = {0};
#pragma GCC unroll 2
    for (size_t half = 0; half < 2; half++) {
      size_t i = block + 8 * half;
      for (size_t pair = 0; pair < as.pairs; pair++) {
        __m256i weights = load(all_weights + 2 * (pair * count + i));
        __m256i left = gather(bytes + 2 * pair * step, offsets + i, picks + 4 * i, as.group);
        __m256i right =
            as.wide ? gather(bytes + (2 * pair + 1) * step, offsets + i, picks + 4 * i, as.group) : left;
        for (size_t k = 0; k < as.components; k++) {
          __m256i taps = _mm256_shuffle_epi8(left, from_left[k]);
          if (as.wide) taps = _mm256_or_si256(taps, _mm256_shuffle_epi8(right, from_right[k]));
          sums[half][k] = _mm256_add_epi32(sums[half][k], _mm256_madd_epi16(taps, weights));
        }
      }
    }
    for (size_t k = 0; k < as.components; k++) {
      __m256i low = _mm256_srai_epi32(sums[0][k], WEIGHT_BITS - SAMPLE_BITS);
      __m256i high = _mm256_srai_epi32(sums[1][k], WEIGHT_BITS - SAMPLE_BITS);
      store(rows[k] + block, in_order(_mm256_packs_epi32(low, high)));
    }
  }
}

static void mix(int16_t *const *samples, const Mix *mix, size_t count, int16_t *restrict levels) {
  for (size_t i = 0; i < count; i += 16) {
    __m256i level = _mm256_set1_epi16(mix->offset);
    for (size_t k = 0; k < 3; k++) {
      __m256i term = _mm256_mulhrs_epi16(load(samples[k] + i), _mm256_set1_epi16(mix->coefficients[k]));
      level = _mm256_add_epi16(level, term);
    }
    level = _mm256_max_epi16(level, _mm256_setzero_si256());
    store(levels + i, _mm256_min_epi16(level, _mm256_set1_epi16(LEVEL_MAX)));
  }
}

INLINE __m256 scale(const int16_t *levels, Scaling scaling) {
  __m256 level = _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(_mm_loadu_si128((const void *)levels)));
  return _mm256_add_ps(_mm256_mul_ps(level, _mm256_set1_ps(scaling.gain)), _mm256_set1_ps(scaling.bias));
}

static void encode_pixels(const int16_t *levels, uint8_t flip, size_t count, uint8_t *elements) {
  for (size_t i = 0; i < count; i += 32) {
    __m256i pixels = _mm256_packus_epi16(round_shift16(load(levels + i), LEVEL_BITS),
                                         round_shift16(load(levels + i + 16), LEVEL_BITS));
    store(elements + i, _mm256_xor_si256(in_order(pixels), _mm256_set1_epi8((char)flip)));
  }
}

static void encode_bytes(const int16_t *levels, Scaling scaling, uint8_t flip, size_t count,
                         uint8_t *elements) {
  // Only the top needs a clamp. What is far too low converts to INT32_MIN, which the packs saturate.
  __m256 ceiling = _mm256_set1_ps(255);
  for (size_t i = 0; i < count; i += 32) {
    __m256i words[4];
    for (size_t k = 0; k < 4; k++) {
      words[k] = _mm256_cvtps_epi32(_mm256_min_ps(scale(levels + i + 8 * k, scaling), ceiling));
    }
    __m256i low = _mm256_packs_epi32(words[0], words[1]), high = _mm256_packs_epi32(words[2], words[3]);
    __m256i packed = flip ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high);
    store(elements + i, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
}

static void encode_halves(const int16_t *levels, Scaling scaling, size_t count, uint16_t *elements) {
  for (size_t i = 0; i < count; i += 8) {
    __m128i halves = _mm256_cvtps_ph(scale(levels + i, scaling), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128((void *)(elements + i), halves);
  }
}

static void encode_floats(const int16_t *levels, Scaling scaling, size_t count, float *elements) {
  for (size_t i = 0; i < count; i += 8) _mm256_storeu_ps(elements + i, scale(levels + i, scaling));
}

// Sixteen bytes of each channel make 48 bytes of pixels. Byte j of those belongs to element j / size, and so
// to channel (j / size) % 3 of pixel j / size / 3.
#define FROM(size, k, j) ((j) / (size) % 3 == (k) ? (j) / (size) / 3 * (size) + (j) % (size) : NO_BYTE)
#define FROM4(size, k, j) FROM(size, k, j), FROM(size, k, j + 1), FROM(size, k, j + 2), FROM(size, k, j + 3)
#define FROM16(size, k, j) \
  {FROM4(size, k, j), FROM4(size, k, j + 4), FROM4(size, k, j + 8), FROM4(size, k, j + 12)}
#define THIRD(size, j) {FROM16(size, 0, j), FROM16(size, 1, j), FROM16(size, 2, j)}
#define SHUFFLES(size) {THIRD(size, 0), THIRD(size, 16), THIRD(size, 32)}

// [element size / 2][third of the 48 bytes][channel]
static const uint8_t INTERLEAVE[3][3][3][16] = {SHUFFLES(1), SHUFFLES(2), SHUFFLES(4)};

static void interleave(uint8_t *const *channels, size_t element_size, size_t count,
                       uint8_t *restrict pixels) {
  for (size_t i = 0; i < count * element_size; i += 32) {
    __m256i thirds[3] = {0};
    for (size_t third = 0; third < 3; third++) {
      for (size_t k = 0; k < 3; k++) {
        __m128i shuffle = _mm_loadu_si128((const void *)INTERLEAVE[element_size / 2][third][k]);
        __m256i part = _mm256_shuffle_epi8(load(channels[k] + i), _mm256_broadcastsi128_si256(shuffle));
        thirds[third] = _mm256_or_si256(thirds[third], part);
      }
    }
    // The low halves hold the first 48 bytes, and the high halves the next.
    store(pixels + 3 * i, _mm256_permute2x128_si256(thirds[0], thirds[1], 0x20));
    store(pixels + 3 * i + 32, _mm256_blend_epi32(thirds[2], thirds[0], 0xF0));
    store(pixels + 3 * i + 64, _mm256_permute2x128_si256(thirds[1], thirds[2], 0x31));
  }
}

const RowKernels ROWS_AVX2 = {
    .name = "avx2",
    .blend_two = blend_two,
    .blend_many = blend_many,
    .resample = resample,
    .mix = mix,
    .encode_pixels = encode_pixels,
    .encode_bytes = encode_bytes,
    .encode_halves = encode_halves,
    .encode_floats = encode_floats,
    .interleave = interleave,
};
