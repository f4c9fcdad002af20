// The coarse picture of brightness on which motion is judged.
#include "frames.h"

enum { MOST_SAMPLED_ROWS = 4, CHUNK_COLUMNS = 1024 };

// Inlined with a constant step, so that the compiler vectorises the usual case of a plane of luma.
static inline void add_row(uint16_t *restrict sums, const uint8_t *restrict row, size_t count, ptrdiff_t step) {
  for (size_t x = 0; x < count; x++) sums[x] += row[(ptrdiff_t)x * step];
}

void tensord_coarsen(const uint8_t *luma, ptrdiff_t row_step, ptrdiff_t pixel_step, size_t cell_side, uint8_t *cells,
                     size_t cell_rows, size_t cell_columns) {
  const size_t sampled_rows = cell_side < MOST_SAMPLED_ROWS ? cell_side : MOST_SAMPLED_ROWS;
  const size_t chunk_cells = CHUNK_COLUMNS / cell_side;
  const float weight = 1.0f / (float)(sampled_rows * cell_side);
  for (size_t cell_row = 0; cell_row < cell_rows; cell_row++) {
    for (size_t first = 0; first < cell_columns; first += chunk_cells) {
      const size_t count = cell_columns - first < chunk_cells ? cell_columns - first : chunk_cells;
      uint16_t sums[CHUNK_COLUMNS] = {0};
      for (size_t sample = 0; sample < sampled_rows; sample++) {
        const size_t y = cell_row * cell_side + sample * cell_side / sampled_rows;
        const uint8_t *row = luma + (ptrdiff_t)y * row_step + (ptrdiff_t)(first * cell_side) * pixel_step;
        if (pixel_step == 1) {
          add_row(sums, row, count * cell_side, 1);
        } else {
          add_row(sums, row, count * cell_side, pixel_step);
        }
      }
      for (size_t cell = 0; cell < count; cell++) {
        uint32_t sum = 0;
        for (size_t x = 0; x < cell_side; x++) sum += sums[cell * cell_side + x];
        cells[cell_row * cell_columns + first + cell] = (uint8_t)((float)sum * weight + 0.5f);
      }
    }
  }
}
