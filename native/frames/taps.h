// Resizing along one axis: which source samples make an output sample, and how much each counts.
#ifndef TENSORD_FRAMES_TAPS_H
#define TENSORD_FRAMES_TAPS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
  uint32_t start, length;  // The crop, in pixels. Nothing outside it is used.
  uint32_t outputs;
  // A sample covers 1 << shift pixels. It gets the weights of all of them, which is the same as first
  // repeating it for each, as OpenCV and libyuv do with chroma.
  uint32_t shift;
  bool area;  // Average all that an output covers. An axis that is enlarged is interpolated all the same.
  bool as_opencv;  // Interpolate with the weights of opencv_pair.
} Axis;

// Consecutive samples.
typedef struct {
  uint32_t first, count;
} Taps;

// No output has more taps than this.
uint32_t axis_max_taps(const Axis *axis);

// Writes one weight per tap. None is negative, and together they are exactly WEIGHT_ONE.
Taps axis_taps(const Axis *axis, uint32_t output, int16_t *weights);

enum { OPENCV_WEIGHT_BITS = 11 };

// Two pixels, which at an edge are the same, and their weights as OpenCV's bilinear resize rounds them.
typedef struct {
  uint32_t first, second;
  int16_t first_weight, second_weight;
} Pair;

Pair opencv_pair(const Axis *axis, uint32_t output);

#endif
