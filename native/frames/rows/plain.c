// The row kernels in plain C: the definition that the other instruction sets are held to.
#include <math.h>
#include <string.h>

#include "rows.h"

static inline int32_t round_shift(int32_t value, int bits) { return (value + (1 << (bits - 1))) >> bits; }

static void blend_two(RowPair rows, const uint8_t *next, int weight, size_t size, uint8_t *bytes) {
  (void)next;
  for (size_t i = 0; i < size; i++) {
    bytes[i] = (uint8_t)round_shift(rows.a[i] * (BLEND_ONE - weight) + rows.b[i] * weight, BLEND_BITS);
  }
}

static void blend_many(const uint8_t *first, size_t stride, const int16_t *weights, size_t rows, size_t size,
                       uint8_t *bytes) {
  for (size_t i = 0; i < size; i++) {
    int32_t sum = 0;
    for (size_t row = 0; row < rows; row++) sum += first[row * stride + i] * weights[row];
    bytes[i] = (uint8_t)round_shift(sum, WEIGHT_BITS);
  }
}

static void resample(const uint8_t *bytes, const uint8_t *next, const Grid *grid, const Columns *columns,
                     size_t count, int16_t *const *samples) {
  (void)next;
  size_t step = grid->step;
  for (size_t component = 0; component < grid->components; component++) {
    for (size_t i = 0; i < count; i++) {
      const uint8_t *taps = bytes + columns->offsets[i] + grid->positions[component];
      int32_t sum = 0;
      for (size_t pair = 0; pair < columns->pairs; pair++) {
        const int16_t *weights = columns->weights + 2 * (pair * count + i);
        sum += taps[2 * pair * step] * weights[0] + taps[(2 * pair + 1) * step] * weights[1];
      }
      samples[component][i] = (int16_t)(sum >> (WEIGHT_BITS - SAMPLE_BITS));
    }
  }
}

static void mix(int16_t *const *samples, const Mix *mix, size_t count, int16_t *restrict levels) {
  for (size_t i = 0; i < count; i++) {
    int32_t level = mix->offset;
    for (size_t k = 0; k < 3; k++) level += round_shift(samples[k][i] * mix->coefficients[k], 15);
    levels[i] = (int16_t)(level < 0 ? 0 : level > LEVEL_MAX ? LEVEL_MAX : level);
  }
}

static inline float scale(int16_t level, Scaling scaling) { return level * scaling.gain + scaling.bias; }

static void encode_pixels(const int16_t *levels, uint8_t flip, size_t count, uint8_t *elements) {
  for (size_t i = 0; i < count; i++) elements[i] = (uint8_t)round_shift(levels[i], LEVEL_BITS) ^ flip;
}

static void encode_bytes(const int16_t *levels, Scaling scaling, uint8_t flip, size_t count,
                         uint8_t *elements) {
  float low = -flip, high = 255 - flip;
  for (size_t i = 0; i < count; i++) {
    float element = scale(levels[i], scaling);
    elements[i] = (uint8_t)lrintf(element < low ? low : element > high ? high : element);
  }
}

// The nearest IEEE half, ties to even. `value` is no NaN.
static uint16_t to_half(float value) {
  uint16_t sign = signbit(value) ? 0x8000 : 0;
  float magnitude = fabsf(value);
  if (magnitude >= 65520.0f) return sign | 0x7C00;
  if (magnitude < 0x1p-14f) return sign | (uint16_t)lrintf(magnitude * 0x1p24f);
  uint32_t bits;
  memcpy(&bits, &magnitude, sizeof bits);
  bits -= (uint32_t)(127 - 15) << 23;  // From the exponent bias of a float to that of a half.
  return sign | (uint16_t)((bits + 0xFFF + ((bits >> 13) & 1)) >> 13);
}

static void encode_halves(const int16_t *levels, Scaling scaling, size_t count, uint16_t *elements) {
  for (size_t i = 0; i < count; i++) elements[i] = to_half(scale(levels[i], scaling));
}

static void encode_floats(const int16_t *levels, Scaling scaling, size_t count, float *elements) {
  for (size_t i = 0; i < count; i++) elements[i] = scale(levels[i], scaling);
}

static inline void interleave_sized(uint8_t *const *channels, size_t size, size_t count,
                                    uint8_t *restrict pixels) {
  for (size_t i = 0; i < count; i++) {
    for (size_t k = 0; k < 3; k++) memcpy(pixels + (3 * i + k) * size, channels[k] + i * size, size);
  }
}

static void interleave(uint8_t *const *channels, size_t element_size, size_t count, uint8_t *pixels) {
  // A constant size turns the memcpy into a move.
  switch (element_size) {
    case 1: interleave_sized(channels, 1, count, pixels); break;
    case 2: interleave_sized(channels, 2, count, pixels); break;
    default: interleave_sized(channels, 4, count, pixels); break;
  }
}

const RowKernels ROWS_PLAIN = {
    .name = "plain",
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
