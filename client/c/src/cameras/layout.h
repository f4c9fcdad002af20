// A frame's layout, as it travels between a camera and its programs.
#ifndef TENSORD_CAMERAS_LAYOUT_H
#define TENSORD_CAMERAS_LAYOUT_H

#include <jansson.h>

#include "tensord.h"

// `frame` is complete. NULL if memory runs out.
json_t *frame_to_json(const tensord_frame *frame);

bool frame_from_json(json_t *layout, tensord_frame *frame, size_t *nbytes);

#endif
