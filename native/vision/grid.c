#include "grid.h"

#include "refusal.h"

// Of the usual models, the large "P6" ones, the "P2" ones for small objects, and the tiny ones.
static const Grid GRIDS[] = {{3, {8, 16, 32}}, {4, {8, 16, 32, 64}}, {4, {4, 8, 16, 32}}, {2, {16, 32}}};
static const Grid LEVELS[] = {{1, {8}}, {1, {16}}, {1, {32}}, {1, {64}}};

size_t cells_along(int32_t pixels, int32_t stride) { return (size_t)((pixels + stride - 1) / stride); }

static size_t cells_in(int32_t stride, const vision_image *image) {
  return cells_along(image->width, stride) * cells_along(image->height, stride);
}

static Grid find_grid(const Grid *grids, size_t count, size_t cells, const vision_image *image) {
  for (const Grid *grid = grids; cells && grid < grids + count; grid++) {
    size_t total = 0;
    for (size_t level = 0; level < grid->level_count; level++) total += cells_in(grid->strides[level], image);
    if (total == cells) return *grid;
  }
  return (Grid){0};
}

Grid grid_with(size_t cells, const vision_image *image) {
  return find_grid(GRIDS, COUNT_OF(GRIDS), cells, image);
}

Grid level_with(size_t cells, const vision_image *image) {
  return find_grid(LEVELS, COUNT_OF(LEVELS), cells, image);
}

Cell cell_at(const Grid *grid, size_t index, const vision_image *image) {
  const int32_t *stride = grid->strides;
  while (index >= cells_in(*stride, image)) index -= cells_in(*stride++, image);
  size_t columns = cells_along(image->width, *stride);
  return (Cell){(float)(index % columns), (float)(index / columns), (float)*stride};
}
