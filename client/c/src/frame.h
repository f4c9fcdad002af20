// Decides how a frame becomes a model's input. The pixels themselves are converted in the worker.
#ifndef TENSORD_FRAME_H
#define TENSORD_FRAME_H

#include "tensord.h"
#include "vision.h"

// The conversion record, as it travels. docs/reference/protocol.md specifies it.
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

static inline tensord_box box_of(vision_box box) { return (tensord_box){box.x0, box.y0, box.x1, box.y1}; }
static inline vision_box vision_box_of(tensord_box box) {
  return (vision_box){box.x0, box.y0, box.x1, box.y1};
}

static inline vision_placement placement_in(const Conversion *conversion) {
  return (vision_placement){(int32_t)conversion->frame_width, (int32_t)conversion->frame_height,
                            vision_box_of(conversion->source), vision_box_of(conversion->target)};
}

// The names that formats and matrices have on the wire. NULL for a number that is none.
const char *pixel_format_name(tensord_pixel_format format);
const char *matrix_name(tensord_matrix matrix);
uint32_t plane_count(tensord_pixel_format format);

// A port in one of its shapes, as the vision library takes it. It points into the port.
vision_tensor vision_tensor_of(const tensord_port *port, const tensord_shape *shape);

// Records the vision library's message, and gives its status.
tensord_status vision_failure(const vision_error *error);

// `frame` is complete, and `shape` is one that the port takes.
tensord_status frame_plan(const tensord_frame *frame, const tensord_frame_options *options,
                          const tensord_model_info *model, const tensord_port *port,
                          const tensord_shape *shape, Conversion *conversion);

#endif
