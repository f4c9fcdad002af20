// From a frame's components to a tensor's channels.
#ifndef TENSORD_FRAMES_COLOR_H
#define TENSORD_FRAMES_COLOR_H

#include "record.h"
#include "rows/rows.h"

// Gray from YUV needs no chroma: that mix counts only the first component.
Mix color_mix(const Record *record, size_t channel);

#endif
