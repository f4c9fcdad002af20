// Outputs as tables of real numbers. A table is a view: nothing is copied or dequantized until a cell is
// read.
#ifndef VISION_TABLE_H
#define VISION_TABLE_H

#include "vision.h"

size_t element_count(const vision_tensor *tensor);

// Whether `element` can read it: it is not complex, and its scales suit its shape.
bool is_readable(const vision_tensor *tensor);

bool is_float(const vision_tensor *tensor);

// Whether it holds plain whole numbers, which can be classes or a count but no scores.
bool is_integer(const vision_tensor *tensor);

// Whether it is quantized to 8 bits as a whole, so that its bytes can be compared as they are.
bool is_quantized_bytes(const vision_tensor *tensor);

// The largest distance between neighbouring values that it can hold, or 0 for a true float.
double step_of(const vision_tensor *tensor);

// The real number that an element stands for.
float element(const vision_tensor *tensor, size_t index);

bool name_contains(const vision_tensor *tensor, const char *word);

// A zeroed table stands for one that a head does not have.
typedef struct {
  const vision_tensor *tensor;
  size_t rows, columns;
  size_t start, row_step, column_step;  // In elements.
} Table;

// A tensor (1, rows, columns) or (rows, columns). Zeroed for any other shape.
Table table_of(const vision_tensor *tensor);

// A tensor (rows), (1, rows) or (1, rows, 1) as one column. Zeroed unless it has this many rows.
Table column_of(const vision_tensor *tensor, size_t rows);

// A tensor (1, channels, height, width) or (1, height, width, channels) with a row for each pixel.
typedef struct {
  Table pixels;
  size_t width, height;
} Map;

// Zeroed unless its sides have about the proportions of the image.
Map map_of(const vision_tensor *tensor, const vision_image *image);

static inline Table transposed(Table table) {
  return (Table){table.tensor, table.columns, table.rows, table.start, table.column_step, table.row_step};
}

static inline Table some_columns(Table table, size_t first, size_t count) {
  table.start += first * table.column_step;
  table.columns = count;
  return count ? table : (Table){0};
}

static inline bool has_values(const Table *table) { return table->tensor && table->tensor->data; }

static inline float cell(const Table *table, size_t row, size_t column) {
  return element(table->tensor, table->start + row * table->row_step + column * table->column_step);
}

// The largest cell of a row, or NaN if there is one, and the first column that holds it.
float best_in_row(const Table *table, size_t row, uint32_t *column);

// Adds `weight` times the cells of a column, in `count` rows from `first` on, to as many sums.
void add_column(const Table *table, size_t column, size_t first, size_t count, float weight, float *sums);

// Of the cells that are not NaN. Without any, `low` is above `high`.
typedef struct {
  float low, high;
} Range;

Range range_of(const Table *table);

// How far a probability may stray outside 0 to 1 through rounding.
float slack_of(const vision_tensor *tensor);

bool holds_probabilities(const Table *table);
bool holds_whole_numbers(const Table *table);

#endif
