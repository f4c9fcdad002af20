// These loops are written for the compiler to vectorise: with NEON or SSE2, and a second time with AVX2.
#include "scan.h"

#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

INLINE uint8_t larger(uint8_t first, uint8_t second) { return first > second ? first : second; }

// Less `base`, and wrapping around, a byte within the bounds is below `span`. So one maximum checks both
// bounds.
INLINE void mark_bytes(const Table *table, const uint8_t *restrict start, size_t count, uint8_t base,
                       uint8_t span, uint8_t *restrict marks) {
  size_t columns = table->columns, row_step = table->row_step, column_step = table->column_step;
  if (row_step == 1) {
    memset(marks, 0, count);
    size_t column = 0;
    for (; column + 4 <= columns; column += 4, start += 4 * column_step) {  // A quarter of the stores.
      for (size_t row = 0; row < count; row++) {
        uint8_t near = larger((uint8_t)(start[row] - base), (uint8_t)(start[column_step + row] - base));
        uint8_t far = larger((uint8_t)(start[2 * column_step + row] - base),
                             (uint8_t)(start[3 * column_step + row] - base));
        marks[row] = larger(marks[row], larger(near, far));
      }
    }
    for (; column < columns; column++, start += column_step) {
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

INLINE void mark_quantized(const Table *table, size_t start, size_t count, float low, float high,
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
INLINE int32_t is_within(float value, float low, float high) { return -(value >= low) & -(value < high); }

INLINE void mark_floats(const Table *table, const float *restrict start, size_t count, float low, float high,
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
INLINE void mark_any(const Table *table, size_t first, size_t count, float low, float high, uint8_t *marks) {
  const vision_tensor *tensor = table->tensor;
  size_t start = table->start + first * table->row_step;
  if (tensor->dtype == VISION_FLOAT32) {
    mark_floats(table, (const float *)tensor->data + start, count, low, high, marks);
  } else if (is_quantized_bytes(tensor)) {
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

#ifdef __x86_64__
__attribute__((target("avx2"))) static void mark_with_avx2(const Table *table, size_t first, size_t count,
                                                           float low, float high, uint8_t *marks) {
  mark_any(table, first, count, low, high, marks);
}
#endif

void mark_rows(const Table *table, size_t first, size_t count, float low, float high, uint8_t *marks) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    mark_with_avx2(table, first, count, low, high, marks);
    return;
  }
#endif
  mark_any(table, first, count, low, high, marks);
}
