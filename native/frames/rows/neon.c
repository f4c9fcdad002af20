// The row kernels for aarch64. They need nothing beyond ARMv8.0.
#include <arm_neon.h>

#include "vector.h"

INLINE uint8x16_t blend_two_vectors(uint8x16_t a, uint8x16_t b, uint8x16_t weight_a, uint8x16_t weight_b) {
  uint16x8_t low = vmull_u8(vget_low_u8(a), vget_low_u8(weight_a));
  low = vmlal_u8(low, vget_low_u8(b), vget_low_u8(weight_b));
  uint16x8_t high = vmlal_high_u8(vmull_high_u8(a, weight_a), b, weight_b);
  return vrshrn_high_n_u16(vrshrn_n_u16(low, BLEND_BITS), high, BLEND_BITS);
}

// In both blends the last vector overlaps the one before it, so as to end where the row ends.
static void blend_two(RowPair rows, const uint8_t *next, int weight, size_t size, uint8_t *bytes) {
  if (size < 16) {
    ROWS_PLAIN.blend_two(rows, next, weight, size, bytes);
    return;
  }
  uint8x16_t weight_a = vdupq_n_u8((uint8_t)(BLEND_ONE - weight)), weight_b = vdupq_n_u8((uint8_t)weight);
  const uint8_t *a = rows.a, *b = rows.b;
  size_t last = size - 16;
  for (size_t i = 0; i < last; i += 16) {
    if (i % CACHE_LINE == 0) prefetch(next, i);
    vst1q_u8(bytes + i, blend_two_vectors(vld1q_u8(a + i), vld1q_u8(b + i), weight_a, weight_b));
  }
  vst1q_u8(bytes + last, blend_two_vectors(vld1q_u8(a + last), vld1q_u8(b + last), weight_a, weight_b));
}

INLINE uint8x16_t blend_many_vectors(const uint8_t *first, size_t stride, const int16_t *weights,
                                     size_t rows) {
  uint32x4_t zero = vdupq_n_u32(0), sums[4] = {zero, zero, zero, zero};
  for (size_t row = 0; row < rows; row++) {
    uint8x16_t bytes = vld1q_u8(first + row * stride);
    uint16x8_t low = vmovl_u8(vget_low_u8(bytes)), high = vmovl_high_u8(bytes);
    uint16_t weight = (uint16_t)weights[row];
    sums[0] = vmlal_n_u16(sums[0], vget_low_u16(low), weight);
    sums[1] = vmlal_high_n_u16(sums[1], low, weight);
    sums[2] = vmlal_n_u16(sums[2], vget_low_u16(high), weight);
    sums[3] = vmlal_high_n_u16(sums[3], high, weight);
  }
  uint16x8_t low = vrshrn_high_n_u32(vrshrn_n_u32(sums[0], WEIGHT_BITS), sums[1], WEIGHT_BITS);
  uint16x8_t high = vrshrn_high_n_u32(vrshrn_n_u32(sums[2], WEIGHT_BITS), sums[3], WEIGHT_BITS);
  return vmovn_high_u16(vmovn_u16(low), high);
}

static void blend_many(const uint8_t *first, size_t stride, const int16_t *weights, size_t rows, size_t size,
                       uint8_t *bytes) {
  if (size < 16) {
    ROWS_PLAIN.blend_many(first, stride, weights, rows, size, bytes);
    return;
  }
  size_t last = size - 16;
  for (size_t i = 0; i < last; i += 16) {
    if (i % CACHE_LINE == 0) {
      for (size_t row = rows; row < 2 * rows; row++) prefetch(first, row * stride + i);
    }
    vst1q_u8(bytes + i, blend_many_vectors(first + i, stride, weights, rows));
  }
  vst1q_u8(bytes + last, blend_many_vectors(first + last, stride, weights, rows));
}

// Four bytes from each of four offsets.
INLINE uint8x16_t gather(const uint8_t *bytes, const uint32_t *offsets, const uint8_t *picks, size_t group) {
  if (group == 4) return vqtbl1q_u8(vld1q_u8(bytes + offsets[0]), vld1q_u8(picks));
  uint32x4_t words = vdupq_n_u32(load32(bytes + offsets[0]));
  words = vsetq_lane_u32(load32(bytes + offsets[1]), words, 1);
  words = vsetq_lane_u32(load32(bytes + offsets[2]), words, 2);
  return vreinterpretq_u8_u32(vsetq_lane_u32(load32(bytes + offsets[3]), words, 3));
}

// The table look-up that widens two bytes of each 32-bit lane into its two halves.
INLINE uint8x16_t pick(uint32_t low, uint32_t high) {
  uint32x4_t lanes = {0, 0x40004, 0x80008, 0xC000C};
  return vreinterpretq_u8_u32(vaddq_u32(lanes, vdupq_n_u32(low | high << 16 | 0x80008000)));
}

INLINE void resample_as(Case as, const uint8_t *bytes, const uint8_t *next, const Grid *grid,
                        const Columns *columns, size_t count, int16_t *const *samples) {
  const uint32_t *offsets = columns->offsets;
  const int16_t *all_weights = columns->weights;
  const uint8_t *picks = columns->picks;
  size_t step = grid->step;
  uint8x16_t from_left[3], from_right[3];
  int16_t *rows[3];
  for (size_t k = 0; k < as.components; k++) {
    from_left[k] = pick(grid->positions[k], as.wide ? NO_BYTE : grid->positions[k] + step);
    from_right[k] = pick(NO_BYTE, grid->positions[k]);
    rows[k] = samples[k];
  }
  for (size_t i = 0, fetched = 0; i < count; i += 4) {
    for (; fetched <= offsets[i + 3]; fetched += CACHE_LINE) prefetch(next, fetched);
    // Two lanes for each output, of its even and its odd taps.
    int32x4_t low[3] = {0}, high[3] = {0};
    for (size_t pair = 0; pair < as.pairs; pair++) {
      int16x8_t weights = vld1q_s16(all_weights + 2 * (pair * count + i));
      uint8x16_t left = gather(bytes + 2 * pair * step, offsets + i, picks + 4 * i, as.group);
      uint8x16_t right =
          as.wide ? gather(bytes + (2 * pair + 1) * step, offsets + i, picks + 4 * i, as.group) : left;
      for (size_t k = 0; k < as.components; k++) {
        uint8x16_t picked = vqtbl1q_u8(left, from_left[k]);
        int16x8_t taps = vreinterpretq_s16_u8(as.wide ? vqtbx1q_u8(picked, right, from_right[k]) : picked);
        low[k] = vmlal_s16(low[k], vget_low_s16(taps), vget_low_s16(weights));
        high[k] = vmlal_high_s16(high[k], taps, weights);
      }
    }
    for (size_t k = 0; k < as.components; k++) {
      vst1_s16(rows[k] + i, vshrn_n_s32(vpaddq_s32(low[k], high[k]), WEIGHT_BITS - SAMPLE_BITS));
    }
  }
}

static void mix(int16_t *const *samples, const Mix *mix, size_t count, int16_t *restrict levels) {
  for (size_t i = 0; i < count; i += 8) {
    int16x8_t level = vdupq_n_s16(mix->offset);
    for (size_t k = 0; k < 3; k++) {
      level = vaddq_s16(level, vqrdmulhq_n_s16(vld1q_s16(samples[k] + i), mix->coefficients[k]));
    }
    vst1q_s16(levels + i, vminq_s16(vmaxq_s16(level, vdupq_n_s16(0)), vdupq_n_s16(LEVEL_MAX)));
  }
}

INLINE float32x4_t scale(const int16_t *levels, Scaling scaling) {
  float32x4_t level = vcvtq_f32_s32(vmovl_s16(vld1_s16(levels)));
  return vaddq_f32(vmulq_n_f32(level, scaling.gain), vdupq_n_f32(scaling.bias));
}

static void encode_pixels(const int16_t *levels, uint8_t flip, size_t count, uint8_t *elements) {
  for (size_t i = 0; i < count; i += 16) {
    uint8x8_t low = vqrshrun_n_s16(vld1q_s16(levels + i), LEVEL_BITS);
    uint8x16_t pixels = vqrshrun_high_n_s16(low, vld1q_s16(levels + i + 8), LEVEL_BITS);
    vst1q_u8(elements + i, veorq_u8(pixels, vdupq_n_u8(flip)));
  }
}

static void encode_bytes(const int16_t *levels, Scaling scaling, uint8_t flip, size_t count,
                         uint8_t *elements) {
  for (size_t i = 0; i < count; i += 8) {
    int16x4_t low = vqmovn_s32(vcvtnq_s32_f32(scale(levels + i, scaling)));
    int16x8_t words = vqmovn_high_s32(low, vcvtnq_s32_f32(scale(levels + i + 4, scaling)));
    vst1_u8(elements + i, flip ? vreinterpret_u8_s8(vqmovn_s16(words)) : vqmovun_s16(words));
  }
}

static void encode_halves(const int16_t *levels, Scaling scaling, size_t count, uint16_t *elements) {
  for (size_t i = 0; i < count; i += 4) {
    vst1_u16(elements + i, vreinterpret_u16_f16(vcvt_f16_f32(scale(levels + i, scaling))));
  }
}

static void encode_floats(const int16_t *levels, Scaling scaling, size_t count, float *elements) {
  for (size_t i = 0; i < count; i += 4) vst1q_f32(elements + i, scale(levels + i, scaling));
}

static void interleave(uint8_t *const *channels, size_t element_size, size_t count,
                       uint8_t *restrict pixels) {
  for (size_t i = 0; i < count * element_size; i += 16) {
    uint8x16_t a = vld1q_u8(channels[0] + i), b = vld1q_u8(channels[1] + i), c = vld1q_u8(channels[2] + i);
    void *destination = pixels + 3 * i;
    if (element_size == 1) {
      vst3q_u8(destination, (uint8x16x3_t){{a, b, c}});
    } else if (element_size == 2) {
      uint16x8x3_t halves = {{vreinterpretq_u16_u8(a), vreinterpretq_u16_u8(b), vreinterpretq_u16_u8(c)}};
      vst3q_u16(destination, halves);
    } else {
      uint32x4x3_t words = {{vreinterpretq_u32_u8(a), vreinterpretq_u32_u8(b), vreinterpretq_u32_u8(c)}};
      vst3q_u32(destination, words);
    }
  }
}

const RowKernels ROWS_NEON = {
    .name = "neon",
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
