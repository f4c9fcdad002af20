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

// What is constant in a call of resample_as, so that each case compiles to straight code.
typedef struct {
  size_t components;
  bool wide;  // Two samples do not fit in the four bytes of one gather.
  size_t group;
  size_t pairs;  // It is a constant only where it is 1.
} Case;

INLINE void resample_as(Case as, const uint8_t *bytes, const uint8_t *next, const Grid *grid,
                        const Columns *columns, size_t count, int16_t *const *samples);

INLINE void resample_grid(size_t group, size_t pairs, const uint8_t *bytes, const uint8_t *next,
                          const Grid *grid, const Columns *columns, size_t count, int16_t *const *samples) {
  if (grid->components == 1) {
    resample_as((Case){1, false, group, pairs}, bytes, next, grid, columns, count, samples);
  } else if (grid->components == 3) {
    resample_as((Case){3, true, group, pairs}, bytes, next, grid, columns, count, samples);
  } else if (grid->step == 2) {
    resample_as((Case){2, false, group, pairs}, bytes, next, grid, columns, count, samples);
  } else {
    resample_as((Case){2, true, group, pairs}, bytes, next, grid, columns, count, samples);
  }
}

static void resample(const uint8_t *bytes, const uint8_t *next, const Grid *grid, const Columns *columns,
                     size_t count, int16_t *const *samples) {
  if (columns->pairs > 1) {
    resample_grid(columns->group, columns->pairs, bytes, next, grid, columns, count, samples);
  } else if (columns->group == 4) {
    resample_grid(4, 1, bytes, next, grid, columns, count, samples);
  } else if (columns->group == 2) {
    resample_grid(2, 1, bytes, next, grid, columns, count, samples);
  } else {
    resample_grid(1, 1, bytes, next, grid, columns, count, samples);
  }
}

#endif
