#include "cameras/layout.h"

#include <string.h>

#include "frame.h"

static json_t *numbers_to_json(const uint32_t *numbers, uint32_t count) {
  const char *const FORMS[] = {"[I]", "[I, I]", "[I, I, I]"};
  return json_pack(FORMS[count - 1], (json_int_t)numbers[0], (json_int_t)numbers[1], (json_int_t)numbers[2]);
}

json_t *frame_to_json(const tensord_frame *frame) {
  uint32_t planes = plane_count(frame->format);
  return json_pack("{s:s, s:i, s:i, s:o, s:o, s:s, s:b}", "format", pixel_format_name(frame->format), "width",
                   (int)frame->width, "height", (int)frame->height, "strides",
                   numbers_to_json(frame->strides, planes), "offsets",
                   numbers_to_json(frame->offsets, planes), "matrix", matrix_name(frame->matrix),
                   "full_range", frame->full_range);
}

bool frame_from_json(json_t *layout, tensord_frame *frame, size_t *nbytes) {
  const char *format, *matrix;
  int width, height, full_range;
  json_t *strides, *offsets;
  if (json_unpack(layout, "{s:s, s:i, s:i, s:o, s:o, s:s, s:b}", "format", &format, "width", &width, "height",
                  &height, "strides", &strides, "offsets", &offsets, "matrix", &matrix, "full_range",
                  &full_range)) {
    return false;
  }
  *frame = (tensord_frame){
      .struct_size = sizeof *frame,
      .format = TENSORD_NV12,
      .width = (uint32_t)width,
      .height = (uint32_t)height,
      .full_range = full_range,
  };
  // An unknown name ends past the last number, which tensord_frame_complete refuses.
  while (pixel_format_name(frame->format) && strcmp(format, pixel_format_name(frame->format)))
    frame->format++;
  while (matrix_name(frame->matrix) && strcmp(matrix, matrix_name(frame->matrix))) frame->matrix++;
  for (size_t plane = 0; plane < 3; plane++) {
    frame->strides[plane] = (uint32_t)json_integer_value(json_array_get(strides, plane));
    frame->offsets[plane] = (uint32_t)json_integer_value(json_array_get(offsets, plane));
  }
  return tensord_frame_complete(frame, nbytes) == TENSORD_OK;
}
