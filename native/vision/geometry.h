// Between the input's pixels and the frame's.
#ifndef VISION_GEOMETRY_H
#define VISION_GEOMETRY_H

#include "vision.h"

// One direction of a placement: from `source_start` to `source_end` in the frame went to `target_start` on.
typedef struct {
  double source_start, source_end, target_start;
  double zoom;  // The frame's pixels to one of the input's.
} Axis;

typedef struct {
  Axis x, y;
} Mapping;

static inline vision_placement placement_or_whole(const vision_placement *placement,
                                                  const vision_image *image) {
  vision_box whole = {0, 0, image->width, image->height};
  return placement ? *placement : (vision_placement){image->width, image->height, whole, whole};
}

static inline Mapping mapping_of(const vision_placement *placement, const vision_image *image) {
  vision_placement placed = placement_or_whole(placement, image);
  vision_box source = placed.source, target = placed.target;
  return (Mapping){
      {source.x0, source.x1, target.x0, (double)(source.x1 - source.x0) / (target.x1 - target.x0)},
      {source.y0, source.y1, target.y0, (double)(source.y1 - source.y0) / (target.y1 - target.y0)},
  };
}

static inline double to_frame(const Axis *axis, double position) {
  return (position - axis->target_start) * axis->zoom + axis->source_start;
}

static inline double to_input(const Axis *axis, double position) {
  return (position - axis->source_start) / axis->zoom + axis->target_start;
}

#endif
