#include "record.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

const Format FORMATS[FORMAT_COUNT] = {
    // Each grid: plane, x_shift, y_shift, step, components, positions.
    [NV12] = {MODEL_YUV, 2, {{0, 0, 0, 1, 1, {0}}, {1, 1, 1, 2, 2, {0, 1}}}},
    [NV21] = {MODEL_YUV, 2, {{0, 0, 0, 1, 1, {0}}, {1, 1, 1, 2, 2, {1, 0}}}},
    [I420] = {MODEL_YUV, 3, {{0, 0, 0, 1, 1, {0}}, {1, 1, 1, 1, 1, {0}}, {2, 1, 1, 1, 1, {0}}}},
    [YUYV] = {MODEL_YUV, 2, {{0, 0, 0, 2, 1, {0}}, {0, 1, 0, 4, 2, {1, 3}}}},
    [UYVY] = {MODEL_YUV, 2, {{0, 0, 0, 2, 1, {1}}, {0, 1, 0, 4, 2, {0, 2}}}},
    [RGB] = {MODEL_RGB, 1, {{0, 0, 0, 3, 3, {0, 1, 2}}}},
    [BGR] = {MODEL_RGB, 1, {{0, 0, 0, 3, 3, {2, 1, 0}}}},
    [RGBA] = {MODEL_RGB, 1, {{0, 0, 0, 4, 3, {0, 1, 2}}}},
    [BGRA] = {MODEL_RGB, 1, {{0, 0, 0, 4, 3, {2, 1, 0}}}},
    [GRAY] = {MODEL_GRAY, 1, {{0, 0, 0, 1, 1, {0}}}},
};

#define REFUSE(...) (snprintf(why, why_size, __VA_ARGS__), false)

static bool check_choices(const Record *record, char *why, size_t why_size) {
  const struct {
    const char *name;
    unsigned value, count;
  } choices[] = {
      {"format", record->format, FORMAT_COUNT},
      {"matrix", record->matrix, MATRIX_COUNT},
      {"range", record->full_range, 2},
      {"filter", record->filter, FILTER_COUNT},
      {"channel order", record->order, ORDER_COUNT},
      {"layout", record->layout, LAYOUT_COUNT},
      {"dtype", record->dtype, DTYPE_COUNT},
  };
  for (size_t i = 0; i < sizeof choices / sizeof *choices; i++) {
    if (choices[i].value >= choices[i].count) {
      return REFUSE("there is no %s number %u", choices[i].name, choices[i].value);
    }
  }
  return true;
}

static bool check_box(const char *name, Box box, uint32_t width, uint32_t height, char *why,
                      size_t why_size) {
  if (width > MAX_SIDE || height > MAX_SIDE) {
    return REFUSE("the %s is %" PRIu32 "x%" PRIu32 ", and a side may have %d pixels at most", name, width,
                  height, MAX_SIDE);
  }
  if (box.x0 >= box.x1 || box.x1 > width || box.y0 >= box.y1 || box.y1 > height) {
    return REFUSE("the box (%" PRIu32 ", %" PRIu32 ", %" PRIu32 ", %" PRIu32
                  ") is empty or outside the %" PRIu32 "x%" PRIu32 " %s",
                  box.x0, box.y0, box.x1, box.y1, width, height, name);
  }
  return true;
}

// Sides are below 2^16 and strides and offsets below 2^32, so nothing here wraps.
static bool check_planes(const Record *record, size_t source_size, char *why, size_t why_size) {
  const Format *format = &FORMATS[record->format];
  for (const Grid *grid = format->grids; grid < format->grids + format->grid_count; grid++) {
    uint64_t row_bytes = (uint64_t)(((record->frame_width - 1) >> grid->x_shift) + 1) * grid->step;
    uint64_t last_row = (record->frame_height - 1) >> grid->y_shift;
    uint64_t stride = record->strides[grid->plane];
    if (stride < row_bytes) {
      return REFUSE("a row in plane %d takes %" PRIu64 " bytes, but the stride is %" PRIu64, grid->plane,
                    row_bytes, stride);
    }
    uint64_t end = record->offsets[grid->plane] + last_row * stride + row_bytes;
    if (end > source_size) {
      return REFUSE("plane %d ends at byte %" PRIu64 ", but the frame's memory has %zu", grid->plane, end,
                    source_size);
    }
  }
  return true;
}

static bool check_tensor(const Record *record, size_t target_size, char *why, size_t why_size) {
  uint64_t size = (uint64_t)record->tensor_width * record->tensor_height * record_channels(record) *
                  record_element_size(record);
  // Anything less would leave part of an earlier frame in the input.
  if (size != target_size) {
    return REFUSE("the record fills %" PRIu64 " bytes, but the input has %zu", size, target_size);
  }
  for (size_t channel = 0; channel < record_channels(record); channel++) {
    if (!isfinite(record->gain[channel]) || !isfinite(record->bias[channel])) {
      return REFUSE("the gain or bias of channel %zu is not finite", channel);
    }
  }
  return true;
}

bool record_check(const Record *record, size_t source_size, size_t target_size, char *why, size_t why_size) {
  return check_choices(record, why, why_size) &&
         check_box("frame", record->crop, record->frame_width, record->frame_height, why, why_size) &&
         check_box("tensor", record->box, record->tensor_width, record->tensor_height, why, why_size) &&
         check_planes(record, source_size, why, why_size) && check_tensor(record, target_size, why, why_size);
}
