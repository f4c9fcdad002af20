// Answers for each pixel: the mask of one object, and the class map of a semantic segmenter.
#include <math.h>
#include <string.h>

#include "geometry.h"
#include "heads/heads.h"
#include "refusal.h"

// Where the pixels of a frame lie in a map over the input, along one direction.
typedef struct {
  double origin, step;  // The centre of the frame's pixel n is at origin + n * step, in the map's pixels.
  size_t size;
} Sampling;

static Sampling sampling_of(const Axis *axis, size_t map_size, int32_t input_size) {
  double shrink = (double)map_size / input_size;
  return (Sampling){to_input(axis, 0.5) * shrink, shrink / axis->zoom, map_size};
}

static size_t nearest(const Sampling *sampling, int32_t pixel) {
  double position = sampling->origin + pixel * sampling->step;
  return position <= 0 ? 0 : position >= (double)sampling->size ? sampling->size - 1 : (size_t)position;
}

// The two pixels of the map between whose centres a pixel of the frame lies, and the weight of the second.
typedef struct {
  size_t first, second;
  float weight;
} Between;

static Between between(const Sampling *sampling, int32_t pixel) {
  double position = sampling->origin + pixel * sampling->step - 0.5;
  if (position <= 0) return (Between){0};
  if (position >= (double)(sampling->size - 1)) return (Between){sampling->size - 1, sampling->size - 1, 0};
  int32_t first = (int32_t)position;
  return (Between){(size_t)first, (size_t)first + 1, (float)(position - first)};
}

static float blend(float first, float second, float weight) { return first + (second - first) * weight; }

// A mask's logits are a weighted sum of the prototypes. They are worked out only under the box.
bool vision_mask(const vision_head *head, const vision_run *run, const vision_placement *placement,
                 const vision_detection *detection, void *scratch, uint8_t *mask, vision_error *error) {
  vision_head settled = *head;
  Layout layout;
  if (!lay_out(&settled, run, &layout, error)) return false;
  const Table *coefficients = &layout.parts[0].coefficients;
  if (detection->row >= coefficients->rows) return UNSUPPORTED(error, "the model gives no masks");

  const Map *prototypes = &layout.prototypes;
  Mapping mapping = mapping_of(placement, &run->image);
  Sampling across = sampling_of(&mapping.x, prototypes->width, run->image.width);
  Sampling down = sampling_of(&mapping.y, prototypes->height, run->image.height);
  vision_box box = detection->box;
  size_t left = between(&across, box.x0).first, columns = between(&across, box.x1 - 1).second + 1 - left;
  size_t top = between(&down, box.y0).first, rows = between(&down, box.y1 - 1).second + 1 - top;

  float *logits = scratch, *line = logits + rows * columns;
  memset(logits, 0, rows * columns * sizeof *logits);
  for (size_t prototype = 0; prototype < coefficients->columns; prototype++) {
    float coefficient = cell(coefficients, detection->row, prototype);
    for (size_t row = 0; row < rows; row++) {
      size_t first = (top + row) * prototypes->width + left;
      add_column(&prototypes->pixels, prototype, first, columns, coefficient, logits + row * columns);
    }
  }
  for (size_t index = 0; index < rows * columns; index++) {
    if (!isfinite(logits[index])) return NOT_FINITE(error, prototypes->pixels.tensor);
  }

  for (int32_t y = box.y0; y < box.y1; y++) {
    Between at = between(&down, y);
    const float *above = logits + (at.first - top) * columns, *below = logits + (at.second - top) * columns;
    for (size_t column = 0; column < columns; column++)
      line[column] = blend(above[column], below[column], at.weight);
    for (int32_t x = box.x0; x < box.x1; x++) {
      at = between(&across, x);
      *mask++ = blend(line[at.first - left], line[at.second - left], at.weight) > 0;
    }
  }
  return true;
}

// torchvision's segmenters give a second map of the same shape, which only serves their training.
bool lay_out_class_map(vision_head *head, const vision_run *run, Layout *layout) {
  if (run->count < 1 || run->count > 2) return false;
  if (run->count == 2 && element_count(&run->outputs[0]) != element_count(&run->outputs[1])) return false;
  layout->class_map = map_of(run->outputs, &run->image);
  const Table *pixels = &layout->class_map.pixels;
  if (!pixels->tensor) return false;
  if (pixels->columns > 1) {
    head->class_count = (uint32_t)pixels->columns;
  } else if (!is_integer(pixels->tensor)) {
    head->class_count = 2;
    head->background = VISION_YES;
    if (!head->logits) head->logits = pixels->tensor->logits;
    if (!head->logits && has_values(pixels) && !holds_probabilities(pixels)) head->logits = VISION_YES;
  }
  return true;
}

// Negative if the pixel holds no class.
static int32_t class_at(const vision_head *head, const Table *pixels, size_t pixel) {
  uint32_t best;
  float value = best_in_row(pixels, pixel, &best);
  if (!isfinite(value)) return -1;
  if (pixels->columns > 1) return (int32_t)best;
  if (is_integer(pixels->tensor)) return fabsf(value) < 0x1p24f ? (int32_t)value : -1;
  return value > (head->logits == VISION_YES ? 0 : 0.5f);
}

bool vision_class_map(vision_head *head, const vision_run *run, const vision_placement *placement,
                      int32_t *classes, vision_error *error) {
  // Asking for a class map says that the output is one, even if nothing else does.
  if (head->decoder != VISION_CLASS_MAP) *head = (vision_head){.decoder = VISION_CLASS_MAP};
  Layout layout;
  if (!recognize_layout(head, run, &layout, error)) return false;
  const Map *map = &layout.class_map;
  vision_placement placed = placement_or_whole(placement, &run->image);
  Mapping mapping = mapping_of(placement, &run->image);
  Sampling across = sampling_of(&mapping.x, map->width, run->image.width);
  Sampling down = sampling_of(&mapping.y, map->height, run->image.height);

  size_t width = (size_t)placed.frame_width;
  memset(classes, 0xff, width * (size_t)placed.frame_height * sizeof *classes);
  vision_box seen = placed.source;
  for (int32_t y = seen.y0; y < seen.y1; y++) {
    int32_t *line = classes + (size_t)y * width;
    size_t row = nearest(&down, y), previous = SIZE_MAX;
    if (y > seen.y0 && row == nearest(&down, y - 1)) {
      memcpy(line, line - width, width * sizeof *line);
      continue;
    }
    for (int32_t x = seen.x0; x < seen.x1; x++) {
      size_t column = nearest(&across, x);
      line[x] = column == previous ? line[x - 1] : class_at(head, &map->pixels, row * map->width + column);
      previous = column;
      if (line[x] < 0 && !is_integer(map->pixels.tensor)) return NOT_FINITE(error, map->pixels.tensor);
    }
  }
  return true;
}
