// What the vector instruction sets share. A file that includes this defines resample_as, and gets resample.
#ifndef TENSORD_FRAMES_VECTOR_H
#define TENSORD_FRAMES_VECTOR_H

#include <string.h>

#include "rows.h"

#define INLINE static inline __attribute__((always_inline))

// An index that selects no byte, for the shuffle of x86 and for the table look-up of Arm.
enum { NO_BYTE = 0x80 };

INLINE uint32_t load32(const void *address) {
  uint32_t word;
  memcpy(&word, address, sizeof word);
  return word;
}

// `wide` says that two samples do not fit in the four bytes of one gather. Called with constants for it, for
// `components` and where possible for `pairs`, so that each case compiles to straight code.
INLINE void resample_as(const uint8_t *bytes, const Grid *grid, const Columns *columns, size_t count,
                        int16_t *const *samples, size_t components, bool wide, size_t pairs);

INLINE void resample_pairs(const uint8_t *bytes, const Grid *grid, const Columns *columns, size_t count,
                           int16_t *const *samples, size_t pairs) {
  if (grid->components == 1) {
    resample_as(bytes, grid, columns, count, samples, 1, false, pairs);
  } else if (grid->components == 3) {
    resample_as(bytes, grid, columns, count, samples, 3, true, pairs);
  } else if (grid->step == 2) {
    resample_as(bytes, grid, columns, count, samples, 2, false, pairs);
  } else {
    resample_as(bytes, grid, columns, count, samples, 2, true, pairs);
  }
}

static void resample(const uint8_t *bytes, const Grid *grid, const Columns *columns, size_t count,
                     int16_t *const *samples) {
  if (columns->pairs == 1) {
    resample_pairs(bytes, grid, columns, count, samples, 1);
  } else {
    resample_pairs(bytes, grid, columns, count, samples, columns->pairs);
  }
}

#endif
