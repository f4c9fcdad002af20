// Decides how a frame becomes a model's input. The pixels themselves are converted in the worker.
#ifndef TENSORD_FRAME_H
#define TENSORD_FRAME_H

#include "tensord.h"

// The conversion record, as it travels. docs/cameras.md specifies it.
typedef struct {
  uint8_t format, matrix, full_range, filter, order, layout, dtype, pad;
  uint32_t frame_width, frame_height;
  uint32_t strides[3], offsets[3];
  tensord_box source;  // The part of the frame that the model sees.
  uint32_t tensor_width, tensor_height;
  tensord_box target;  // Where that goes in the input.
  float gain[3], bias[3];
} Conversion;

_Static_assert(sizeof(Conversion) == 104, "the record has no padding");

typedef struct {
  int32_t width, height, channels;
  bool channels_first;
} Image;

// Reads `shape` as one image, or refuses because the input takes none.
tensord_status image_of(const tensord_port *port, const tensord_shape *shape, Image *image);

// `frame` is complete, and `shape` is one that the port takes.
tensord_status frame_plan(const tensord_frame *frame, const tensord_frame_options *options,
                          const tensord_model_info *model, const tensord_port *port,
                          const tensord_shape *shape, Conversion *conversion);

#endif
