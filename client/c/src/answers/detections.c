// The boxes of TFLite_Detection_PostProcess, without overlaps and in the frame's pixels.
#include <math.h>

#include "answers/outputs.h"
#include "error.h"
#include "tensor.h"

enum { MAX_DETECTIONS = 1000 };
#define COARSEST_SCORE_STEP 0.25
#define LARGEST_CLASS 0x1p24f

typedef struct {
  Output boxes;  // Normalised (y0, x0, y1, x1).
  Output classes, scores;
  Output counter;  // How many rows are valid.
} Ssd;

typedef struct {
  size_t count;
  float *boxes, *classes, *scores;
} Rows;

// Along x and along y.
typedef struct {
  double low[2], high[2];
} Corners;

static bool find_ssd(const tensord_executor *executor, Ssd *ssd) {
  enum { PARTS = 4 };
  if (executor->signature->output_count != PARTS) return false;
  Output by_rank[PARTS];
  size_t placed = 0;
  for (uint32_t rank = 0; rank <= 3; rank++) {
    for (size_t index = 0; index < PARTS; index++) {
      Output output = output_of(executor, index);
      if (output.tensor.shape.rank == rank && dtype_is_real(output.tensor.dtype)) by_rank[placed++] = output;
    }
  }
  if (placed != PARTS || by_rank[0].count != 1) return false;
  int32_t rows = by_rank[1].tensor.shape.sizes[1];
  tensord_shape list = {2, {1, rows}}, boxes = {3, {1, rows, 4}};
  // TensorFlow 1 gives boxes, classes, scores, count. TensorFlow 2 gives scores, boxes, count, classes.
  bool boxes_first = by_rank[3].port == executor->outputs[0].port;
  *ssd = (Ssd){by_rank[3], by_rank[boxes_first ? 1 : 2], by_rank[boxes_first ? 2 : 1], by_rank[0]};
  return shape_equal(&ssd->classes.tensor.shape, &list) && shape_equal(&ssd->scores.tensor.shape, &list) &&
         shape_equal(&ssd->boxes.tensor.shape, &boxes);
}

static bool are_indices(const float *values, size_t count) {
  for (size_t index = 0; index < count; index++) {
    if (values[index] != rintf(values[index]) || fabsf(values[index]) >= LARGEST_CLASS) return false;
  }
  return true;
}

static tensord_status count_rows(const Ssd *ssd, size_t *count) {
  float counted;
  TRY(output_reals(&ssd->counter, 1, &counted));
  counted = rintf(counted);
  if (counted < 0 || (double)counted > (double)ssd->scores.count) {
    return FAIL(TENSORD_RUN_FAILED, "output '%s' counts %g boxes out of %zu", ssd->counter.port->name,
                counted, ssd->scores.count);
  }
  *count = (size_t)counted;
  return TENSORD_OK;
}

static tensord_status read_rows(const Ssd *ssd, Rows *rows) {
  const Output *classes = &ssd->classes, *scores = &ssd->scores;
  TRY(output_reals(classes, rows->count, rows->classes));
  TRY(output_reals(scores, rows->count, rows->scores));
  // The converter reorders outputs. Where the values show which are the classes, they overrule the order.
  if (!are_indices(rows->classes, rows->count) && are_indices(rows->scores, rows->count)) {
    *rows = (Rows){rows->count, rows->boxes, .classes = rows->scores, .scores = rows->classes};
    classes = &ssd->scores;
    scores = &ssd->classes;
  }
  TRY(output_reals(&ssd->boxes, 4 * rows->count, rows->boxes));
  if (scores->step > COARSEST_SCORE_STEP) {
    return FAIL(
        TENSORD_UNSUPPORTED_MODEL,
        "output '%s' is quantized in steps of %.3g, too coarse for scores from 0 to 1, so it would find "
        "nothing; export it with a float output",
        scores->port->name, scores->step);
  }
  if (!output_are_probabilities(scores, rows->scores, rows->count)) {
    return FAIL(TENSORD_UNSUPPORTED_MODEL,
                "output '%s' should hold scores from 0 to 1; read the outputs directly", scores->port->name);
  }
  if (!classes->step && !are_indices(rows->classes, rows->count)) {
    return FAIL(TENSORD_UNSUPPORTED_MODEL,
                "output '%s' should hold whole class numbers; read the outputs directly",
                classes->port->name);
  }
  return TENSORD_OK;
}

static Corners corners_of(tensord_box box) { return (Corners){{box.x0, box.y0}, {box.x1, box.y1}}; }

// Moves a row's box from the input to the frame, and clips it to what the model saw.
static Corners to_frame(const float row[4], const Image *image, const Picture *picture) {
  tensord_box whole = {0, 0, image->width, image->height};
  Corners source = corners_of(picture->from_frame ? picture->source : whole);
  Corners target = corners_of(picture->from_frame ? picture->target : whole);
  Corners box;
  for (int axis = 0; axis < 2; axis++) {
    float size = (float)(axis ? image->height : image->width);
    double low = source.low[axis], high = source.high[axis], origin = target.low[axis];
    double zoom = (high - low) / (target.high[axis] - origin);
    box.low[axis] = fmin(fmax((row[1 - axis] * size - origin) * zoom + low, low), high);
    box.high[axis] = fmin(fmax((row[3 - axis] * size - origin) * zoom + low, low), high);
  }
  return box;
}

static double area(const Corners *box) {
  return fmax(box->high[0] - box->low[0], 0) * fmax(box->high[1] - box->low[1], 0);
}

static bool overlap(const Corners *first, const Corners *second, double iou) {
  Corners shared;
  for (int axis = 0; axis < 2; axis++) {
    shared.low[axis] = fmax(first->low[axis], second->low[axis]);
    shared.high[axis] = fmin(first->high[axis], second->high[axis]);
  }
  return area(&shared) > iou * (area(first) + area(second) - area(&shared));
}

// The nearest edges. A sliver that those would reduce to nothing gets the pixels that it touches.
static tensord_box whole_pixels(const Corners *box) {
  int32_t low[2], high[2];
  for (int axis = 0; axis < 2; axis++) {
    bool sliver = rint(box->low[axis]) == rint(box->high[axis]);
    low[axis] = (int32_t)(sliver ? floor(box->low[axis]) : rint(box->low[axis]));
    high[axis] = (int32_t)(sliver ? ceil(box->high[axis]) : rint(box->high[axis]));
  }
  return (tensord_box){low[0], low[1], high[0], high[1]};
}

static tensord_status choose(const tensord_executor *executor, const Image *image, const Rows *rows,
                             double threshold, double iou, tensord_detection *detections, size_t capacity,
                             size_t *count) {
  const tensord_model_info *model = &executor->model->description.info;
  SCOPED_HEAP Ranked *order = calloc(rows->count + 1, sizeof *order);
  SCOPED_HEAP Corners *kept = calloc(rows->count + 1, sizeof *kept);
  if (!order || !kept) return FAIL_NO_MEMORY();
  for (uint32_t row = 0; row < rows->count; row++) {
    order[row] = (Ranked){clip_to_unit(rows->scores[row]), row};
  }
  rank(order, rows->count);

  for (const Ranked *each = order; each < order + rows->count && each->value >= (float)threshold; each++) {
    if (*count == capacity || *count == MAX_DETECTIONS) break;
    float class = rintf(rows->classes[each->index]);
    Corners box = to_frame(&rows->boxes[4 * (size_t)each->index], image, &executor->picture);
    // Some models fill up their list with class -1, and what lies wholly in a letterbox's bars is not in the
    // frame.
    bool wanted = class >= 0 && class < LARGEST_CLASS && box.low[0] < box.high[0] && box.low[1] < box.high[1];
    for (size_t better = 0; wanted && better < *count; better++) {
      wanted = detections[better].index != (uint32_t)class || !overlap(&kept[better], &box, iou);
    }
    if (!wanted) continue;
    uint32_t index = (uint32_t)class;
    const char *label = index < model->label_count ? model->labels[index] : "";
    kept[*count] = box;
    detections[(*count)++] = (tensord_detection){label, index, each->value, whole_pixels(&box)};
  }
  return TENSORD_OK;
}

tensord_status tensord_executor_detections(tensord_executor *executor, double threshold, double iou,
                                           tensord_detection *detections, size_t capacity, size_t *count) {
  REQUIRE(count);
  *count = 0;
  REQUIRE(detections);
  if (!(threshold >= 0 && threshold <= 1 && iou >= 0 && iou <= 1)) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "threshold and iou must be from 0 to 1, not %g and %g", threshold,
                iou);
  }
  ENTER(executor);
  TRY(executor_check_has_run(executor));
  Ssd ssd;
  if (!find_ssd(executor, &ssd)) {
    return outputs_refuse(executor,
                          "detections needs SSD's boxes (1, N, 4), classes and scores (1, N), and a count");
  }
  Image image;
  if (!executor->picture.port) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "the model has no input, so it is no detector");
  }
  TRY(image_of(executor->picture.port, &executor->picture.shape, &image));

  size_t valid;
  TRY(count_rows(&ssd, &valid));
  SCOPED_HEAP float *values = calloc(valid + 1, 6 * sizeof *values);
  if (!values) return FAIL_NO_MEMORY();
  Rows rows = {valid, .boxes = values, .classes = values + 4 * valid, .scores = values + 5 * valid};
  TRY(read_rows(&ssd, &rows));
  return choose(executor, &image, &rows, threshold, iou, detections, capacity, count);
}
