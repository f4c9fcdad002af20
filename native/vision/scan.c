// These loops are written for the compiler to vectorise, with SSE2 or NEON. They wait on memory, so wider
// vectors would gain little.
#include "scan.h"

#include <math.h>
#include <string.h>

static inline uint8_t larger(uint8_t first, uint8_t second) { return first > second ? first : second; }

// Less `base`, and wrapping around, a byte within the bounds is below `span`. So one maximum checks both
// bounds.
static void mark_bytes(const Table *table, const uint8_t *restrict start, size_t count, uint8_t base,
                       uint8_t span, uint8_t *restrict marks) {
  size_t columns = table->columns, row_step = table->row_step, column_step = table->column_step;
  if (row_step == 1) {
    memset(marks, 0, count);
    for (size_t column = 0; column < columns; column++, start += column_step) {
      for (size_t row = 0; row < count; row++) marks[row] = larger(marks[row], (uint8_t)(start[row] - base));
    }
  } else {
    for (size_t row = 0; row < count; row++, start += row_step) {
      uint8_t largest = 0;
      for (size_t column = 0; column < columns; column++) {
        largest = larger(largest, (uint8_t)(start[column] - base));
      }
      marks[row] = largest;
    }
  }
  for (size_t row = 0; row < count; row++) marks[row] = marks[row] >= span;
}

static void mark_quantized(const Table *table, size_t start, size_t count, float low, float high,
                           uint8_t *marks) {
  const vision_tensor *tensor = table->tensor;
  double least = tensor->dtype == VISION_INT8 ? -128 : 0, zero = (double)tensor->zero_points[0];
  // The margin covers the rounding of a value that is dequantized in single precision.
  double base = fmin(fmax(ceil(low / tensor->scales[0] + zero + 1e-3), least), least + 255);
  double end = fmin(ceil(high / tensor->scales[0] + zero - 1e-3), least + 255);
  mark_bytes(table, (const uint8_t *)tensor->data + start, count, (uint8_t)(int)base,
             (uint8_t)fmax(end - base, 0), marks);
}

// All ones or all zeros, which is what a vector comparison gives.
static inline int32_t is_within(float value, float low, float high) {
  return -(value >= low) & -(value < high);
}

static void mark_floats(const Table *table, const float *restrict start, size_t count, float low, float high,
                        uint8_t *restrict marks) {
  size_t columns = table->columns, row_step = table->row_step, column_step = table->column_step;
  if (row_step != 1) {
    for (size_t row = 0; row < count; row++, start += row_step) {
      int32_t within = -1;
      for (size_t column = 0; column < columns; column++) within &= is_within(start[column], low, high);
      marks[row] = !within;
    }
    return;
  }
  int32_t within[SCAN_ROWS];
  memset(within, 0xff, count * sizeof *within);
  size_t column = 0;
  for (; column + 4 <= columns;
       column += 4, start += 4 * column_step) {  // Four streams keep the memory busy.
    for (size_t row = 0; row < count; row++) {
      within[row] &= is_within(start[row], low, high) & is_within(start[column_step + row], low, high) &
                     is_within(start[2 * column_step + row], low, high) &
                     is_within(start[3 * column_step + row], low, high);
    }
  }
  for (; column < columns; column++, start += column_step) {
    for (size_t row = 0; row < count; row++) within[row] &= is_within(start[row], low, high);
  }
  for (size_t row = 0; row < count; row++) marks[row] = !within[row];
}

// In every table, either a row's or a column's cells lie side by side.
void mark_rows(const Table *table, size_t first, size_t count, float low, float high, uint8_t *marks) {
  const vision_tensor *tensor = table->tensor;
  size_t start = table->start + first * table->row_step;
  if (tensor->dtype == VISION_FLOAT32) {
    mark_floats(table, (const float *)tensor->data + start, count, low, high, marks);
  } else if ((tensor->dtype == VISION_INT8 || tensor->dtype == VISION_UINT8) && tensor->scale_count == 1) {
    mark_quantized(table, start, count, low, high, marks);
  } else {
    for (size_t row = 0; row < count; row++) {
      marks[row] = 0;
      for (size_t column = 0; column < table->columns; column++) {
        marks[row] |= !is_within(cell(table, first + row, column), low, high);
      }
    }
  }
}
