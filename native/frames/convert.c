// Plans a conversion and drives the row kernels. The tensor is made a row at a time, so all that lies between
// frame and tensor stays in the first-level cache. Colour is converted after resizing, for the few pixels
// that are left, and frame rows that no output needs are never read.
#include <stdlib.h>
#include <string.h>

#include "color.h"
#include "frames.h"
#include "record.h"
#include "rows/rows.h"
#include "taps.h"

struct tensord_converter {
  const RowKernels *kernels;
  uint8_t *scratch;
  size_t scratch_size;
  char refusal[160];
};

// How one grid of the frame is resized.
typedef struct {
  const Grid *grid;
  Axis x, y;
  const uint8_t *origin;  // In the frame's first row, the crop's first sample.
  size_t stride;
  size_t size;  // The crop's bytes in one row.
  Columns columns;
} Resizer;

typedef struct {
  const RowKernels *kernels;
  const Record *record;
  const uint8_t *frame_end;
  size_t channels, element_size;
  size_t planes;      // Of the tensor.
  size_t pixel_size;  // Bytes, in one plane of the tensor.
  size_t count;       // The box's width, rounded up to whole blocks.
  size_t resizer_count;
  Resizer resizers[3];
  Mix mixes[3];

  // Scratch: the taps of one output, then a row for each step in rows.h.
  int16_t *weights;
  uint8_t *bytes;
  int16_t *samples[3], *lower_samples[3];
  int16_t *levels;
  uint8_t *elements[3];
  uint8_t *pixels;
  uint8_t *padding[3];  // For each plane of the tensor, a whole row of the pad value.
} Plan;

static size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }
static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

static Resizer plan_resizer(const Record *record, const Grid *grid, const uint8_t *source) {
  Box crop = record->crop, box = record->box;
  size_t first = crop.x0 >> grid->x_shift, last = (crop.x1 - 1) >> grid->x_shift;
  bool area = record->filter == AREA, as_opencv = !area && FORMATS[record->format].color_model != MODEL_YUV;
  Resizer resizer = {
      .grid = grid,
      .x = {crop.x0, crop.x1 - crop.x0, box.x1 - box.x0, grid->x_shift, area, as_opencv},
      .y = {crop.y0, crop.y1 - crop.y0, box.y1 - box.y0, grid->y_shift, area, as_opencv},
      .origin = source + record->offsets[grid->plane] + first * grid->step,
      .stride = record->strides[grid->plane],
      .size = (last - first + 1) * grid->step,
  };
  resizer.columns.pairs = (axis_max_taps(&resizer.x) + 1) / 2;
  return resizer;
}

// Everything but the scratch memory.
static Plan plan_conversion(const RowKernels *kernels, const Record *record, const uint8_t *source) {
  const Format *format = &FORMATS[record->format];
  Plan plan = {
      .kernels = kernels,
      .record = record,
      .channels = record_channels(record),
      .element_size = record_element_size(record),
      .count = round_up(record->box.x1 - record->box.x0, ROW_BLOCK),
      .resizer_count = record->order == ORDER_GRAY ? 1 : format->grid_count,
  };
  plan.planes = record->layout == NCHW ? plan.channels : 1;
  plan.pixel_size = plan.channels / plan.planes * plan.element_size;
  for (size_t i = 0; i < plan.resizer_count; i++) {
    plan.resizers[i] = plan_resizer(record, &format->grids[i], source);
  }
  for (size_t channel = 0; channel < plan.channels; channel++)
    plan.mixes[channel] = color_mix(record, channel);
  return plan;
}

typedef struct {
  uint8_t *memory;  // NULL to only measure.
  size_t used;
} Arena;

static void *take(Arena *arena, size_t size) {
  void *block = arena->memory ? arena->memory + arena->used : NULL;
  arena->used += round_up(size, CACHE_LINE);
  return block;
}

// Of one row. The taps that fill up the last outputs lie past the crop, and each may begin a window.
static size_t bytes_loaded(const Resizer *resizer) {
  return resizer->size + 2 * resizer->columns.pairs * resizer->grid->step + WINDOW;
}

// Points the plan into `memory`, and returns the bytes that this takes.
static size_t lay_out_scratch(Plan *plan, uint8_t *memory) {
  Arena arena = {memory, 0};
  size_t taps = 0, bytes = 0;
  for (Resizer *resizer = plan->resizers; resizer < plan->resizers + plan->resizer_count; resizer++) {
    size_t column_taps = 2 * resizer->columns.pairs;
    resizer->columns.offsets = take(&arena, plan->count * sizeof(uint32_t));
    resizer->columns.weights = take(&arena, plan->count * column_taps * sizeof(int16_t));
    resizer->columns.picks = take(&arena, plan->count * 4);
    taps = larger(taps, larger(column_taps, axis_max_taps(&resizer->y)));
    bytes = larger(bytes, bytes_loaded(resizer));
  }
  plan->weights = take(&arena, taps * sizeof(int16_t));
  plan->bytes = take(&arena, bytes);
  plan->levels = take(&arena, plan->count * sizeof(int16_t));
  for (size_t i = 0; i < 3; i++) {
    plan->samples[i] = take(&arena, plan->count * sizeof(int16_t));
    plan->lower_samples[i] = take(&arena, plan->count * sizeof(int16_t));
    plan->elements[i] = take(&arena, plan->count * plan->element_size);
  }
  plan->pixels = take(&arena, plan->count * plan->pixel_size);
  for (size_t i = 0; i < plan->planes; i++) {
    plan->padding[i] = take(&arena, plan->record->tensor_width * plan->pixel_size);
  }
  return arena.used;
}

static bool reserve_scratch(tensord_converter *converter, size_t size) {
  if (size <= converter->scratch_size) return true;
  uint8_t *scratch = aligned_alloc(CACHE_LINE, size);
  if (!scratch) return false;
  // Kernels multiply parts of it by zero without having written them.
  memset(scratch, 0, size);
  free(converter->scratch);
  converter->scratch = scratch;
  converter->scratch_size = size;
  return true;
}

static bool fit_in_windows(const uint32_t *offsets, size_t count, size_t group) {
  for (size_t first = 0; first < count; first += group) {
    if (offsets[first + group - 1] - offsets[first] + 4 > WINDOW) return false;
  }
  return true;
}

// Neighbouring outputs share a load, unless the frame shrinks so much that their taps lie too far apart.
static void group_columns(Columns *columns, size_t count) {
  const uint32_t *offsets = columns->offsets;
  size_t group = 4;
  while (!fit_in_windows(offsets, count, group)) group /= 2;
  columns->group = group;
  for (size_t output = 0; output < count; output++) {
    uint32_t start = offsets[output] - offsets[output & ~(group - 1)];
    for (size_t byte = 0; byte < 4; byte++) columns->picks[4 * output + byte] = (uint8_t)(start + byte);
  }
}

static void plan_columns(const Plan *plan, Resizer *resizer) {
  Columns *columns = &resizer->columns;
  memset(columns->weights, 0, plan->count * 2 * columns->pairs * sizeof(int16_t));
  uint32_t origin = resizer->x.start >> resizer->x.shift;
  for (uint32_t output = 0; output < resizer->x.outputs; output++) {
    Taps taps = axis_taps(&resizer->x, output, plan->weights);
    columns->offsets[output] = (taps.first - origin) * resizer->grid->step;
    for (size_t tap = 0; tap < taps.count; tap++) {
      columns->weights[2 * (tap / 2 * plan->count + output) + tap % 2] = plan->weights[tap];
    }
  }
  for (size_t output = resizer->x.outputs; output < plan->count; output++) {
    columns->offsets[output] = columns->offsets[output - 1];
  }
  group_columns(columns, plan->count);
}

static const uint8_t *frame_row(const Resizer *resizer, uint32_t row) {
  return resizer->origin + row * resizer->stride;
}

// The output whose rows are prefetched while this one is made.
static uint32_t following(const Resizer *resizer, uint32_t output) {
  return output + 1 < resizer->y.outputs ? output + 1 : output;
}

// Straight from the frame, but for a row so near its end that the loads would pass it.
static void resample_row(const Plan *plan, const Resizer *resizer, uint32_t row, uint32_t next,
                         int16_t *const *samples) {
  const uint8_t *bytes = frame_row(resizer, row);
  if ((size_t)(plan->frame_end - bytes) < bytes_loaded(resizer))
    bytes = memcpy(plan->bytes, bytes, resizer->size);
  plan->kernels->resample(bytes, frame_row(resizer, next), resizer->grid, &resizer->columns, plan->count,
                          samples);
}

// From the frame to `samples`: rows first, and then columns.
static void resize(const Plan *plan, const Resizer *resizer, uint32_t output, int16_t *const *samples) {
  Taps next = axis_taps(&resizer->y, following(resizer, output), plan->weights);
  Taps taps = axis_taps(&resizer->y, output, plan->weights);
  uint32_t last = taps.first + taps.count - 1, next_last = next.first + next.count - 1;
  RowPair rows = {frame_row(resizer, taps.first), frame_row(resizer, last)};
  int weight = (plan->weights[taps.count - 1] * BLEND_ONE + WEIGHT_ONE / 2) / WEIGHT_ONE;
  if (taps.count > 2) {
    plan->kernels->blend_many(rows.a, resizer->stride, plan->weights, taps.count, resizer->size, plan->bytes);
  } else if (weight > 0 && weight < BLEND_ONE) {
    plan->kernels->blend_two(rows, frame_row(resizer, next.first), weight, resizer->size, plan->bytes);
  } else {  // One row has all the weight.
    resample_row(plan, resizer, weight ? last : taps.first, next_last, samples);
    return;
  }
  plan->kernels->resample(plan->bytes, frame_row(resizer, next_last), resizer->grid, &resizer->columns,
                          plan->count, samples);
}

static void blend_samples(int16_t *restrict upper, const int16_t *restrict lower, Pair rows, size_t count) {
  for (size_t i = 0; i < count; i++) {
    int16_t above = (int16_t)(upper[i] * rows.first_weight >> 16);
    int16_t below = (int16_t)(lower[i] * rows.second_weight >> 16);
    upper[i] = (int16_t)((int16_t)(above + below + 2) >> 2 << SAMPLE_BITS);
  }
}

// From the frame to plan->samples, with the very bytes that OpenCV's bilinear resize gives: columns first,
// and rounded as it rounds. Most models are published with that resize, and in a small quantized one a
// difference of one level can move a keypoint by 3% of the picture. YUV cannot match, since its colour is
// converted last.
static void resize_as_opencv(const Plan *plan, const Resizer *resizer, uint32_t output) {
  Pair rows = opencv_pair(&resizer->y, output), next = opencv_pair(&resizer->y, following(resizer, output));
  resample_row(plan, resizer, rows.first, next.first, plan->samples);
  if (rows.second_weight) resample_row(plan, resizer, rows.second, next.second, plan->lower_samples);
  for (size_t component = 0; component < resizer->grid->components; component++) {
    blend_samples(plan->samples[component], plan->lower_samples[component], rows, plan->count);
  }
}

// From plan->levels to plan->elements.
static void encode(const Plan *plan, size_t channel, size_t count) {
  const Record *record = plan->record;
  void *elements = plan->elements[channel];
  Scaling scaling = {record->gain[channel] / (1 << LEVEL_BITS), record->bias[channel]};
  uint8_t flip = record->dtype == INT8 ? 0x80 : 0;
  if (record->dtype == FLOAT32) {
    plan->kernels->encode_floats(plan->levels, scaling, count, elements);
  } else if (record->dtype == FLOAT16) {
    plan->kernels->encode_halves(plan->levels, scaling, count, elements);
  } else if (record->gain[channel] == 1 && record->bias[channel] == -flip) {
    plan->kernels->encode_pixels(plan->levels, flip, count, elements);
  } else {
    plan->kernels->encode_bytes(plan->levels, scaling, flip, count, elements);
  }
}

// From plan->elements to a row for each plane of the tensor.
static uint8_t *const *arrange(const Plan *plan, size_t count) {
  if (plan->planes == plan->channels) return plan->elements;
  plan->kernels->interleave(plan->elements, plan->element_size, count, plan->pixels);
  return &plan->pixels;
}

static uint8_t *const *make_row(const Plan *plan, uint32_t row) {
  int16_t *const *samples = plan->samples;
  for (const Resizer *resizer = plan->resizers; resizer < plan->resizers + plan->resizer_count; resizer++) {
    if (resizer->y.as_opencv) {
      resize_as_opencv(plan, resizer, row);
    } else {
      resize(plan, resizer, row, samples);
    }
    samples += resizer->grid->components;
  }
  for (size_t channel = 0; channel < plan->channels; channel++) {
    plan->kernels->mix(plan->samples, &plan->mixes[channel], plan->count, plan->levels);
    encode(plan, channel, plan->count);
  }
  return arrange(plan, plan->count);
}

static void make_padding(const Plan *plan) {
  for (size_t i = 0; i < ROW_BLOCK; i++) plan->levels[i] = (int16_t)(plan->record->pad << LEVEL_BITS);
  for (size_t channel = 0; channel < plan->channels; channel++) encode(plan, channel, ROW_BLOCK);
  uint8_t *const *blocks = arrange(plan, ROW_BLOCK);
  size_t row_size = plan->record->tensor_width * plan->pixel_size, block_size = ROW_BLOCK * plan->pixel_size;
  for (size_t plane = 0; plane < plan->planes; plane++) {
    for (size_t at = 0; at < row_size; at += block_size) {
      memcpy(plan->padding[plane] + at, blocks[plane],
             row_size - at < block_size ? row_size - at : block_size);
    }
  }
}

static void fill_tensor(const Plan *plan, uint8_t *target) {
  Box box = plan->record->box;
  size_t height = plan->record->tensor_height, row_size = plan->record->tensor_width * plan->pixel_size;
  size_t begin = box.x0 * plan->pixel_size, end = box.x1 * plan->pixel_size;
  for (uint32_t y = 0; y < height; y++) {
    uint8_t *const *rows = y >= box.y0 && y < box.y1 ? make_row(plan, y - box.y0) : NULL;
    for (size_t plane = 0; plane < plan->planes; plane++) {
      uint8_t *row = target + (plane * height + y) * row_size;
      if (!rows || end - begin < row_size) memcpy(row, plan->padding[plane], row_size);
      if (rows) memcpy(row + begin, rows[plane], end - begin);
    }
  }
}

const char *tensord_converter_run(tensord_converter *converter, const void *record_bytes, size_t record_size,
                                  uintptr_t source, size_t source_size, uintptr_t target,
                                  size_t target_size) {
  Record record;
  if (record_size != sizeof record) return "the conversion record has the wrong length";
  memcpy(&record, record_bytes, sizeof record);
  if (!record_check(&record, source_size, target_size, converter->refusal, sizeof converter->refusal)) {
    return converter->refusal;
  }

  Plan plan = plan_conversion(converter->kernels, &record, (const uint8_t *)source);
  plan.frame_end = (const uint8_t *)source + source_size;
  if (!reserve_scratch(converter, lay_out_scratch(&plan, NULL))) return "there is no memory for scratch rows";
  lay_out_scratch(&plan, converter->scratch);
  for (size_t i = 0; i < plan.resizer_count; i++) plan_columns(&plan, &plan.resizers[i]);
  make_padding(&plan);
  fill_tensor(&plan, (uint8_t *)target);
  return NULL;
}

static const RowKernels *available_kernels(size_t index) {
  const RowKernels *available[2];
  size_t count = 0;
#if defined(__x86_64__)
  // Every CPU with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2")) available[count++] = &ROWS_AVX2;
#elif defined(__aarch64__)
  available[count++] = &ROWS_NEON;
#endif
  available[count++] = &ROWS_PLAIN;
  return index < count ? available[index] : NULL;
}

const char *tensord_frames_instruction_set(size_t index) {
  const RowKernels *kernels = available_kernels(index);
  return kernels ? kernels->name : NULL;
}

tensord_converter *tensord_converter_create(size_t instruction_set) {
  const RowKernels *kernels = available_kernels(instruction_set);
  tensord_converter *converter = kernels ? calloc(1, sizeof *converter) : NULL;
  if (converter) converter->kernels = kernels;
  return converter;
}

void tensord_converter_destroy(tensord_converter *converter) {
  if (converter) free(converter->scratch);
  free(converter);
}
