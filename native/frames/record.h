// The conversion record as it travels, and what its pixel formats mean.
#ifndef TENSORD_FRAMES_RECORD_H
#define TENSORD_FRAMES_RECORD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_SIDE = 32768, MAX_PLANES = 3 };

enum { NV12, NV21, I420, YUYV, UYVY, RGB, BGR, RGBA, BGRA, GRAY, FORMAT_COUNT };
enum { BT601, BT709, MATRIX_COUNT };
enum { BILINEAR, AREA, FILTER_COUNT };
enum { ORDER_RGB, ORDER_BGR, ORDER_GRAY, ORDER_COUNT };
enum { NHWC, NCHW, LAYOUT_COUNT };
enum { UINT8, INT8, FLOAT16, FLOAT32, DTYPE_COUNT };

typedef struct {
  uint32_t x0, y0, x1, y1;  // End-exclusive.
} Box;

typedef struct {
  uint8_t format, matrix, full_range, filter, order, layout, dtype, pad;
  uint32_t frame_width, frame_height;
  uint32_t strides[MAX_PLANES], offsets[MAX_PLANES];
  Box crop;
  uint32_t tensor_width, tensor_height;
  Box box;
  float gain[3], bias[3];
} Record;

_Static_assert(sizeof(Record) == 104, "the record has no padding");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the record is read in place");

// Components that share their positions, and so are resized together. Across the grids of a format they come
// in the order Y, U, V or R, G, B.
typedef struct {
  uint8_t plane;
  uint8_t x_shift, y_shift;  // A sample covers 1 << shift pixels.
  uint8_t step;              // Bytes from one sample to the next, from 1 to 4.
  uint8_t components;
  uint8_t positions[3];  // Each component's byte within a sample.
} Grid;

typedef struct {
  enum { MODEL_YUV, MODEL_RGB, MODEL_GRAY } color_model;
  uint8_t grid_count;
  Grid grids[3];
} Format;

extern const Format FORMATS[FORMAT_COUNT];

static inline size_t record_channels(const Record *record) { return record->order == ORDER_GRAY ? 1 : 3; }

static inline size_t record_element_size(const Record *record) {
  return record->dtype == FLOAT32 ? 4 : record->dtype == FLOAT16 ? 2 : 1;
}

// Whether carrying out the record stays within a source and a target of these sizes. If not, says why.
bool record_check(const Record *record, size_t source_size, size_t target_size, char *why, size_t why_size);

#endif
