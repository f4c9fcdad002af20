// The grids over the input on which most detectors predict. Predictions come level by level, the finest
// first, and within a level row by row.
#ifndef VISION_GRID_H
#define VISION_GRID_H

#include "vision.h"

enum { MAX_LEVELS = 4 };

// A zeroed one has no levels.
typedef struct {
  size_t level_count;
  int32_t strides[MAX_LEVELS];  // Pixels to a cell.
} Grid;

typedef struct {
  float column, row, stride;
} Cell;

size_t cells_along(int32_t pixels, int32_t stride);

// The one among the customary sets of levels that has this many cells. Zeroed if none has.
Grid grid_with(size_t cells, const vision_image *image);

// The same for a single level.
Grid level_with(size_t cells, const vision_image *image);

Cell cell_at(const Grid *grid, size_t index, const vision_image *image);

#endif
