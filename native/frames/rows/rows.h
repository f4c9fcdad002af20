// The steps that make one row of the tensor, in the order that they run. Each instruction set implements
// all of them in a file of its own and gives the bytes that plain.c gives.
//
//   frame rows --blend--> bytes --resample--> samples --mix--> levels --encode--> elements --interleave-->
//
// The blends read exactly the bytes asked for. Where convert.c resamples a row of the frame itself, it keeps
// `resample` within the frame's memory. The other steps work on scratch rows, whose `count` is a multiple of
// ROW_BLOCK, so none of them has a tail. In the formulas, round() takes ties up and even() takes them to the
// even neighbour.
#ifndef TENSORD_FRAMES_ROWS_H
#define TENSORD_FRAMES_ROWS_H

#include <stddef.h>
#include <stdint.h>

#include "../record.h"

enum {
  ROW_BLOCK = 32,
  CACHE_LINE = 64,
  WINDOW = 16,  // The bytes that one shuffle can pick from.
  // Fraction bits of each kind of number. Samples and levels are pixel values from 0 to 255.
  WEIGHT_BITS = 14,
  BLEND_BITS = 7,
  SAMPLE_BITS = 7,
  COEFFICIENT_BITS = 13,
  LEVEL_BITS = SAMPLE_BITS + COEFFICIENT_BITS - 15,

  WEIGHT_ONE = 1 << WEIGHT_BITS,
  BLEND_ONE = 1 << BLEND_BITS,
  LEVEL_MAX = 255 << LEVEL_BITS,
};

// Two rows of the frame, which may be the same.
typedef struct {
  const uint8_t *a, *b;
} RowPair;

// A frame fresh from a camera is in no cache, and the CPU does not foresee a walk that skips rows. So while
// the kernels work on one output, they ask for the rows of the next. blend_two and resample each take one
// such row as `next`, which keeps the memory busy all the time. This is a hint: it cannot fault.
static inline void prefetch(const uint8_t *row, size_t offset) {
  __builtin_prefetch((const void *)((uintptr_t)row + offset), 0, 2);
}

// The horizontal taps of a grid. They come in pairs, and zero weights fill up what an output lacks.
typedef struct {
  uint32_t *offsets;  // [output]: the byte at which its first tap starts.
  int16_t *weights;   // [pair][output][2]
  size_t pairs;
  // A load of WINDOW bytes at the first of `group` outputs holds the four bytes at the offsets of them all.
  size_t group;    // 4 or 2, or else 1.
  uint8_t *picks;  // [output][4]: where those bytes are in that load.
} Columns;

// One output channel from three components.
typedef struct {
  int16_t coefficients[3];
  int16_t offset;  // A level.
} Mix;

// An element is level * gain + bias, with both operations rounded to float.
typedef struct {
  float gain, bias;
} Scaling;

typedef struct {
  const char *name;

  // round((a * (BLEND_ONE - weight) + b * weight) / BLEND_ONE), for a weight strictly between the ends.
  void (*blend_two)(RowPair rows, const uint8_t *next, int weight, size_t size, uint8_t *bytes);
  // round(sum(row * weight) / WEIGHT_ONE) over `rows` rows, `stride` bytes apart.
  void (*blend_many)(const uint8_t *first, size_t stride, const int16_t *weights, size_t rows, size_t size,
                     uint8_t *bytes);

  // floor(sum(byte * weight) / 2^(WEIGHT_BITS - SAMPLE_BITS)) for each component of the grid. May load WINDOW
  // bytes at any tap, including those that only fill up.
  void (*resample)(const uint8_t *bytes, const uint8_t *next, const Grid *grid, const Columns *columns,
                   size_t count, int16_t *const *samples);

  // offset + sum(round(sample * coefficient / 2^15)), clamped to [0, LEVEL_MAX].
  void (*mix)(int16_t *const *samples, const Mix *mix, size_t count, int16_t *levels);

  // round(level / 2^LEVEL_BITS) ^ flip: pixels as they are, or with a flip of 0x80, less 128.
  void (*encode_pixels)(const int16_t *levels, uint8_t flip, size_t count, uint8_t *elements);
  // even(element), clamped to [0, 255], or with a flip of 0x80, to [-128, 127].
  void (*encode_bytes)(const int16_t *levels, Scaling scaling, uint8_t flip, size_t count, uint8_t *elements);
  void (*encode_halves)(const int16_t *levels, Scaling scaling, size_t count, uint16_t *elements);
  void (*encode_floats)(const int16_t *levels, Scaling scaling, size_t count, float *elements);

  // Three rows of elements of 1, 2 or 4 bytes into one row of pixels.
  void (*interleave)(uint8_t *const *channels, size_t element_size, size_t count, uint8_t *pixels);
} RowKernels;

extern const RowKernels ROWS_PLAIN, ROWS_AVX2, ROWS_NEON;

#endif
