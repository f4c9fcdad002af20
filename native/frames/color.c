#include "color.h"

#include <math.h>

enum { RED, GREEN, BLUE, LUMA };

// The shares of red, green and blue in luma.
static const double LUMA_SHARES[MATRIX_COUNT][3] = {
    [BT601] = {0.299, 0.587, 0.114},
    [BT709] = {0.2126, 0.7152, 0.0722},
};

static Mix to_fixed_point(double first, double second, double third, double offset) {
  double one = 1 << COEFFICIENT_BITS;
  return (Mix){
      .coefficients = {(int16_t)lrint(first * one), (int16_t)lrint(second * one),
                       (int16_t)lrint(third * one)},
      .offset = (int16_t)lrint(offset * (1 << LEVEL_BITS)),
  };
}

// U and V are B - Y and R - Y, scaled to the range of Y. Limited range has Y in 16..235 and them in 16..240.
static Mix from_yuv(const double shares[3], bool full_range, size_t wanted) {
  double blue_per_u = 2 * (1 - shares[BLUE]), red_per_v = 2 * (1 - shares[RED]);
  const double per_u[] = {
      [GREEN] = -blue_per_u * shares[BLUE] / shares[GREEN], [BLUE] = blue_per_u, [LUMA] = 0};
  const double per_v[] = {[RED] = red_per_v, [GREEN] = -red_per_v * shares[RED] / shares[GREEN], [LUMA] = 0};
  double y = full_range ? 1 : 255.0 / 219, chroma = full_range ? 1 : 255.0 / 224, black = full_range ? 0 : 16;
  double u = chroma * per_u[wanted], v = chroma * per_v[wanted];
  return to_fixed_point(y, u, v, -y * black - (u + v) * 128);
}

Mix color_mix(const Record *record, size_t channel) {
  size_t wanted = record->order == ORDER_GRAY ? LUMA : record->order == ORDER_BGR ? BLUE - channel : channel;
  const double *shares = LUMA_SHARES[record->matrix];
  switch (FORMATS[record->format].color_model) {
    case MODEL_YUV: return from_yuv(shares, record->full_range, wanted);
    case MODEL_RGB:
      if (wanted == LUMA) return to_fixed_point(shares[RED], shares[GREEN], shares[BLUE], 0);
      return to_fixed_point(wanted == RED, wanted == GREEN, wanted == BLUE, 0);
    default: return to_fixed_point(1, 0, 0, 0);
  }
}
