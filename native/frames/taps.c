#include "taps.h"

#include <math.h>

#include "rows/rows.h"

static bool averages(const Axis *axis) { return axis->area && axis->length > axis->outputs; }

uint32_t axis_max_taps(const Axis *axis) {
  if (axis->length == axis->outputs) return 1;
  if (!averages(axis)) return 2;
  uint32_t whole = axis->length / axis->outputs;
  uint32_t pixels = axis->length % axis->outputs ? whole + 2 : whole;
  return axis->shift ? pixels / 2 + 1 : pixels;
}

// The output's centre lies at (output + 1/2) * length / outputs, and pixel i's at i + 1/2.
static Taps interpolate(const Axis *axis, uint32_t output, int16_t *weights) {
  int64_t center = (int64_t)(2 * output + 1) * axis->length * (WEIGHT_ONE / 2) / axis->outputs;
  int64_t position = center - WEIGHT_ONE / 2, last = (int64_t)(axis->length - 1) * WEIGHT_ONE;
  position = position < 0 ? 0 : position > last ? last : position;

  uint32_t pixel = axis->start + (uint32_t)(position / WEIGHT_ONE), first = pixel >> axis->shift;
  int16_t fraction = (int16_t)(position % WEIGHT_ONE);
  if (fraction == 0 || (pixel + 1) >> axis->shift == first) {
    weights[0] = WEIGHT_ONE;
    return (Taps){first, 1};
  }
  weights[0] = (int16_t)(WEIGHT_ONE - fraction);
  weights[1] = fraction;
  return (Taps){first, 2};
}

// Positions count in 1/outputs of a pixel, so an output is `length` long and every edge is a whole number.
static Taps average(const Axis *axis, uint32_t output, int16_t *weights) {
  uint64_t begin = (uint64_t)axis->start * axis->outputs + (uint64_t)output * axis->length;
  uint64_t end = begin + axis->length, sample_length = (uint64_t)axis->outputs << axis->shift;
  Taps taps = {(uint32_t)(begin / sample_length), 0};
  // Rounding the running total, not each weight, keeps the sum exact.
  uint64_t edge = taps.first * sample_length, given = 0;
  while (edge < end) {
    edge += sample_length;
    uint64_t covered = (edge < end ? edge : end) - begin;
    uint64_t total = (covered * WEIGHT_ONE + axis->length / 2) / axis->length;
    weights[taps.count++] = (int16_t)(total - given);
    given = total;
  }
  return taps;
}

Pair opencv_pair(const Axis *axis, uint32_t output) {
  float position = (float)((output + 0.5) * (1 / ((double)axis->outputs / axis->length)) - 0.5);
  int32_t whole = position < 0 ? -1 : (int32_t)position, last = (int32_t)axis->length - 1;
  int16_t weight = (int16_t)lrintf((position - (float)whole) * (1 << OPENCV_WEIGHT_BITS));
  return (Pair){axis->start + (uint32_t)(whole < 0 ? 0 : whole),
                axis->start + (uint32_t)(whole < last ? whole + 1 : last),
                (int16_t)((1 << OPENCV_WEIGHT_BITS) - weight), weight};
}

static Taps interpolate_as_opencv(const Axis *axis, uint32_t output, int16_t *weights) {
  Pair pair = opencv_pair(axis, output);
  if (pair.first == pair.second || !pair.second_weight) {
    weights[0] = WEIGHT_ONE;
    return (Taps){pair.first, 1};
  }
  weights[0] = (int16_t)(pair.first_weight << (WEIGHT_BITS - OPENCV_WEIGHT_BITS));
  weights[1] = (int16_t)(WEIGHT_ONE - weights[0]);
  return (Taps){pair.first, 2};
}

Taps axis_taps(const Axis *axis, uint32_t output, int16_t *weights) {
  if (axis->as_opencv) return interpolate_as_opencv(axis, output, weights);
  return averages(axis) ? average(axis, output, weights) : interpolate(axis, output, weights);
}
