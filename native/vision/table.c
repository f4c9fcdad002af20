#include "table.h"

#include <math.h>
#include <string.h>
#include <strings.h>

size_t element_count(const vision_tensor *tensor) {
  size_t count = 1;
  for (uint32_t axis = 0; axis < tensor->rank; axis++) count *= (size_t)tensor->sizes[axis];
  return count;
}

bool is_float(const vision_tensor *tensor) {
  return tensor->dtype >= VISION_FLOAT16 && tensor->dtype <= VISION_FLOAT64;
}

static bool is_quantized(const vision_tensor *tensor) { return tensor->scale_count && !is_float(tensor); }

bool is_integer(const vision_tensor *tensor) { return !tensor->scale_count && !is_float(tensor); }

bool is_quantized_bytes(const vision_tensor *tensor) {
  return (tensor->dtype == VISION_INT8 || tensor->dtype == VISION_UINT8) && tensor->scale_count == 1;
}

static int64_t quantized_axis(const vision_tensor *tensor) {
  return (int64_t)tensor->axis + (tensor->axis < 0 ? tensor->rank : 0);
}

bool is_readable(const vision_tensor *tensor) {
  if (tensor->dtype < VISION_BOOL || tensor->dtype > VISION_FLOAT64) return false;
  if (!is_quantized(tensor) || tensor->scale_count == 1) return true;
  int64_t axis = quantized_axis(tensor);
  return axis >= 0 && axis < tensor->rank && (size_t)tensor->sizes[axis] == tensor->scale_count;
}

double step_of(const vision_tensor *tensor) {
  if (is_float(tensor)) return tensor->hidden_step;
  double step = tensor->scale_count ? 0 : 1;
  for (size_t index = 0; index < tensor->scale_count; index++) step = fmax(step, tensor->scales[index]);
  return step;
}

static float from_half(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                    : exponent     ? (float)(fraction + 1024) * (float)(1 << exponent) * 0x1p-25f
                                   : (float)fraction * 0x1p-24f;
  return bits >> 15 ? -magnitude : magnitude;
}

static float stored(const vision_tensor *tensor, size_t index) {
  const void *data = tensor->data;
  switch (tensor->dtype) {
    case VISION_INT8: return ((const int8_t *)data)[index];
    case VISION_INT16: return ((const int16_t *)data)[index];
    case VISION_INT32: return (float)((const int32_t *)data)[index];
    case VISION_INT64: return (float)((const int64_t *)data)[index];
    case VISION_UINT16: return ((const uint16_t *)data)[index];
    case VISION_UINT32: return (float)((const uint32_t *)data)[index];
    case VISION_UINT64: return (float)((const uint64_t *)data)[index];
    case VISION_FLOAT16: return from_half(((const uint16_t *)data)[index]);
    case VISION_FLOAT32: return ((const float *)data)[index];
    case VISION_FLOAT64: return (float)((const double *)data)[index];
    default: return ((const uint8_t *)data)[index];
  }
}

float element(const vision_tensor *tensor, size_t index) {
  float value = stored(tensor, index);
  if (!is_quantized(tensor)) return value;
  size_t channel = 0;
  if (tensor->scale_count > 1) {
    for (int64_t axis = tensor->rank - 1; axis > quantized_axis(tensor); axis--) {
      index /= (size_t)tensor->sizes[axis];
    }
    channel = index % tensor->scale_count;
  }
  return (value - (float)tensor->zero_points[channel]) * (float)tensor->scales[channel];
}

bool name_contains(const vision_tensor *tensor, const char *word) {
  for (const char *rest = tensor->name; *rest; rest++) {
    if (!strncasecmp(rest, word, strlen(word))) return true;
  }
  return false;
}

Table table_of(const vision_tensor *tensor) {
  if (tensor->rank != 2 && (tensor->rank != 3 || tensor->sizes[0] != 1)) return (Table){0};
  size_t rows = (size_t)tensor->sizes[tensor->rank - 2], columns = (size_t)tensor->sizes[tensor->rank - 1];
  return (Table){tensor, rows, columns, .row_step = columns, .column_step = 1};
}

Table column_of(const vision_tensor *tensor, size_t rows) {
  bool fits = tensor->rank >= 1 && tensor->rank <= 3 && element_count(tensor) == rows &&
              (size_t)tensor->sizes[tensor->rank > 1] == rows && (tensor->rank < 3 || tensor->sizes[2] == 1);
  return fits ? (Table){tensor, rows, 1, .row_step = 1, .column_step = 1} : (Table){0};
}

// A side is the image's divided by a stride and then rounded, so it may be out by a pixel.
static bool is_proportional(int64_t width, int64_t height, const vision_image *image) {
  int64_t excess = width * image->height - height * image->width;
  return width > 1 && height > 1 && excess <= image->height + image->width &&
         -excess <= image->height + image->width;
}

Map map_of(const vision_tensor *tensor, const vision_image *image) {
  if (tensor->rank < 3 || tensor->rank > 4 || tensor->sizes[0] != 1 || !element_count(tensor))
    return (Map){0};
  const int32_t *sizes = tensor->sizes;
  bool last = is_proportional(sizes[2], sizes[1], image);
  bool first = tensor->rank == 4 && is_proportional(sizes[3], sizes[2], image);
  // Where both readings fit, the output has the layout of the input.
  if (first && (!last || image->channels_first)) {
    size_t width = (size_t)sizes[3], height = (size_t)sizes[2];
    return (Map){{tensor, width * height, (size_t)sizes[1], 0, 1, width * height}, width, height};
  }
  if (!last) return (Map){0};
  size_t width = (size_t)sizes[2], height = (size_t)sizes[1];
  size_t channels = tensor->rank == 4 ? (size_t)sizes[3] : 1;
  return (Map){{tensor, width * height, channels, 0, channels, 1}, width, height};
}

// Stored bytes keep the order of the reals, so only the best is dequantized.
static uint32_t best_of_bytes(const Table *table, size_t row) {
  const uint8_t *bytes = (const uint8_t *)table->tensor->data + table->start + row * table->row_step;
  uint8_t flip = table->tensor->dtype == VISION_INT8 ? 0x80 : 0, best = 0;
  uint32_t column = 0;
  for (uint32_t each = 0; each < table->columns; each++) {
    uint8_t level = bytes[each * table->column_step] ^ flip;
    if (level > best) {
      best = level;
      column = each;
    }
  }
  return column;
}

float best_in_row(const Table *table, size_t row, uint32_t *column) {
  if (is_quantized_bytes(table->tensor) && table->columns)
    return cell(table, row, *column = best_of_bytes(table, row));
  float best = -INFINITY;
  *column = 0;
  for (uint32_t each = 0; each < table->columns; each++) {
    float value = cell(table, row, each);
    if (isnan(value)) return value;
    if (value > best) {
      best = value;
      *column = each;
    }
  }
  return best;
}

Range range_of(const Table *table) {
  Range range = {INFINITY, -INFINITY};
  for (size_t column = 0; column < table->columns; column++) {
    for (size_t row = 0; row < table->rows; row++) {
      float value = cell(table, row, column);
      if (value < range.low) range.low = value;
      if (value > range.high) range.high = value;
    }
  }
  return range;
}

float slack_of(const vision_tensor *tensor) { return (float)fmin(step_of(tensor), 0.02) + 1e-3f; }

bool holds_probabilities(const Table *table) {
  Range range = range_of(table);
  return range.low >= -slack_of(table->tensor) && range.high <= 1 + slack_of(table->tensor);
}

bool holds_whole_numbers(const Table *table) {
  // A whole number that was quantized comes back within half a step.
  float tolerance = (float)fmin(step_of(table->tensor) * 0.51, 0.5);
  for (size_t row = 0; row < table->rows; row++) {
    for (size_t column = 0; column < table->columns; column++) {
      float value = cell(table, row, column);
      if (!(fabsf(value - rintf(value)) <= tolerance)) return false;
    }
  }
  return true;
}

void add_column(const Table *table, size_t column, size_t first, size_t count, float weight, float *sums) {
  const vision_tensor *tensor = table->tensor;
  size_t start = table->start + first * table->row_step + column * table->column_step, step = table->row_step;
  if (tensor->dtype == VISION_FLOAT32) {
    const float *values = (const float *)tensor->data + start;
    for (size_t row = 0; row < count; row++) sums[row] += weight * values[row * step];
  } else if (tensor->dtype == VISION_INT8 && tensor->scale_count == 1) {
    const int8_t *values = (const int8_t *)tensor->data + start;
    float zero = (float)tensor->zero_points[0], factor = weight * (float)tensor->scales[0];
    for (size_t row = 0; row < count; row++) sums[row] += factor * (values[row * step] - zero);
  } else {
    for (size_t row = 0; row < count; row++) sums[row] += weight * element(tensor, start + row * step);
  }
}
