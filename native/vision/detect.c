// From a laid-out head to objects: find the rows that reach the threshold, work out their boxes, drop
// overlaps.
#include <float.h>
#include <math.h>
#include <string.h>

#include "geometry.h"
#include "heads/heads.h"
#include "ranking.h"
#include "refusal.h"
#include "scan.h"

#define LARGEST_CLASS 0x1p24f
// A keypoint below this score is taken to be out of sight, and does not widen the box around a skeleton.
#define VISIBLE_SCORE 0.2f

typedef struct {
  const vision_head *head;
  const vision_image *image;
  Layout layout;
  vision_error *error;
} Reader;

static float clip_to_unit(float value) { return fminf(fmaxf(value, 0), 1); }

static bool read_probability(const Reader *reader, const Table *table, size_t row, float *score,
                             uint32_t *column) {
  float value = best_in_row(table, row, column), slack = slack_of(table->tensor);
  if (!isfinite(value)) return NOT_FINITE(reader->error, table->tensor);
  if (reader->head->logits == VISION_YES) {
    value = 1 / (1 + expf(-value));
  } else if (value < -slack || value > 1 + slack + (float)step_of(table->tensor)) {
    return UNSUPPORTED(
        reader->error,
        "output '%.80s' should hold scores from 0 to 1, but has %.3g; the model needs a decoder "
        "of its own, on the raw outputs",
        table->tensor->name, value);
  }
  *score = clip_to_unit(value);
  return true;
}

// The mean of the better half of the keypoints' scores, since a person is often only half in the picture.
static bool score_skeleton(const Reader *reader, const Table *keypoints, float *score) {
  Ranked entries[VISION_MAX_KEYPOINTS];
  Ranking ranking = {entries, 0};
  for (uint32_t each = 0; each < reader->head->keypoint_count; each++) {
    float value = cell(keypoints, 0, 3 * each + 2);
    if (!isfinite(value)) return NOT_FINITE(reader->error, keypoints->tensor);
    entries[ranking.count++] = (Ranked){.value = clip_to_unit(value), .row = each};
  }
  ranking_order(&ranking);
  size_t half = (ranking.count + 1) / 2;
  float sum = 0;
  for (size_t taken = 0; taken < half; taken++) sum += ranking_take(&ranking).value;
  *score = sum / (float)half;
  return true;
}

// A row that only fills up a list gets a score of -1.
static bool score_row(const Reader *reader, const Part *part, size_t row, Ranked *entry) {
  uint32_t column;
  if (part->classes.tensor) {
    float class = cell(&part->classes, row, 0);
    if (!isfinite(class)) return NOT_FINITE(reader->error, part->classes.tensor);
    if (rintf(class) < 0 || cell(&part->scores, row, 0) == -1) {
      entry->value = -1;
      return true;
    }
    if (class >= LARGEST_CLASS || fabsf(class - rintf(class)) > (float)step_of(part->classes.tensor)) {
      return UNSUPPORTED(
          reader->error,
          "output '%.80s' should hold whole class numbers, but has %g; the model needs a decoder "
          "of its own, on the raw outputs",
          part->classes.tensor->name, class);
    }
    entry->index = (uint32_t)rintf(class);
    return read_probability(reader, &part->scores, row, &entry->value, &column);
  }
  float objectness = 1;
  if (part->objectness.tensor && !read_probability(reader, &part->objectness, row, &objectness, &column)) {
    return false;
  }
  if (!read_probability(reader, &part->scores, row, &entry->value, &column)) return false;
  entry->value *= objectness;
  entry->index += column;
  return true;
}

// Adds the part's rows that reach the threshold. `offset` is the number of rows in the parts before it.
static bool collect(const Reader *reader, Part part, size_t offset, float threshold, Ranking *ranking) {
  if (reader->layout.form == AROUND_KEYPOINTS) {
    Ranked *entry = ranking->entries;
    *entry = (Ranked){0};
    if (!score_skeleton(reader, &part.keypoints, &entry->value)) return false;
    ranking->count = entry->value >= threshold;
    return true;
  }
  uint32_t first_class = reader->head->background == VISION_YES && part.scores.columns > 1;
  part.scores = some_columns(part.scores, first_class, part.scores.columns - first_class);
  const Table *gate = part.objectness.tensor ? &part.objectness : &part.scores;
  bool logits = reader->head->logits == VISION_YES;
  float low = logits ? -FLT_MAX : -slack_of(gate->tensor);
  float high = logits ? fminf(logf(threshold / (1 - threshold)), 10) - 1e-3f : threshold;

  uint8_t marks[SCAN_ROWS];
  for (size_t first = 0; first < gate->rows; first += SCAN_ROWS) {
    size_t count = gate->rows - first < SCAN_ROWS ? gate->rows - first : SCAN_ROWS;
    mark_rows(gate, first, count, low, high, marks);
    for (uint8_t *mark = marks; (mark = memchr(mark, 1, count - (size_t)(mark - marks))); mark++) {
      size_t row = first + (size_t)(mark - marks);
      Ranked entry = {.row = (uint32_t)(offset + row), .index = first_class};
      if (!score_row(reader, &part, row, &entry)) return false;
      if (entry.value >= threshold) ranking->entries[ranking->count++] = entry;
    }
  }
  return true;
}

static vision_keypoint keypoint_in_input(const Reader *reader, const Part *part, size_t row, size_t number) {
  const vision_head *head = reader->head;
  size_t first = number * head->keypoint_fields;
  bool y_first = reader->layout.keypoints_y_first, in_pixels = head->keypoints_in_pixels == VISION_YES;
  return (vision_keypoint){
      cell(&part->keypoints, row, first + y_first) * (in_pixels ? 1 : (float)reader->image->width),
      cell(&part->keypoints, row, first + !y_first) * (in_pixels ? 1 : (float)reader->image->height),
      head->keypoint_fields == 3 ? cell(&part->keypoints, row, first + 2) : 1,
  };
}

typedef struct {
  float x0, y0, x1, y1;
} Corners;

static Corners around(float x, float y, float width, float height) {
  return (Corners){x - width / 2, y - height / 2, x + width / 2, y + height / 2};
}

static Corners around_keypoints(const Reader *reader, const Part *part, size_t row, float score) {
  Corners box = {FLT_MAX, FLT_MAX, -FLT_MAX, -FLT_MAX};
  for (size_t number = 0; number < reader->head->keypoint_count; number++) {
    vision_keypoint point = keypoint_in_input(reader, part, row, number);
    if (point.score < fminf(VISIBLE_SCORE, score)) continue;
    box = (Corners){fminf(box.x0, point.x - 0.5f), fminf(box.y0, point.y - 0.5f),
                    fmaxf(box.x1, point.x + 0.5f), fmaxf(box.y1, point.y + 0.5f)};
  }
  return box;
}

// The mean of a softmax over the distances 0, 1, 2 and so on.
static float expected_distance(const Table *boxes, size_t row, size_t side) {
  Table bins = some_columns(*boxes, side * (boxes->columns / 4), boxes->columns / 4);
  uint32_t likeliest;
  float largest = best_in_row(&bins, row, &likeliest), sum = 0, weighted = 0;
  for (size_t bin = 0; bin < bins.columns; bin++) {
    float weight = expf(cell(&bins, row, bin) - largest);
    sum += weight;
    weighted += weight * (float)bin;
  }
  return weighted / sum;
}

static Corners box_in_input(const Reader *reader, const Part *part, size_t row, float score) {
  BoxForm form = reader->layout.form;
  if (form == AROUND_KEYPOINTS) return around_keypoints(reader, part, row, score);
  float v[4];
  for (size_t field = 0; field < 4; field++) {
    v[field] =
        form == DISTRIBUTIONS ? expected_distance(&part->boxes, row, field) : cell(&part->boxes, row, field);
  }
  if (has_own_units(form)) {
    bool in_pixels = reader->head->in_pixels == VISION_YES;
    float width = in_pixels ? 1 : (float)reader->image->width,
          height = in_pixels ? 1 : (float)reader->image->height;
    if (form == CORNERS) return (Corners){v[0] * width, v[1] * height, v[2] * width, v[3] * height};
    if (form == CORNERS_Y_FIRST) return (Corners){v[1] * width, v[0] * height, v[3] * width, v[2] * height};
    return around(v[0] * width, v[1] * height, v[2] * width, v[3] * height);
  }
  Cell at = cell_at(&part->grid, row, reader->image);
  if (form == CELL_OFFSETS) {
    return around((at.column + v[0]) * at.stride, (at.row + v[1]) * at.stride, expf(v[2]) * at.stride,
                  expf(v[3]) * at.stride);
  }
  if (form == ANCHORED) {
    return around((at.column + 2 * v[0] - 0.5f) * at.stride, (at.row + 2 * v[1] - 0.5f) * at.stride,
                  4 * v[2] * v[2] * part->anchor[0], 4 * v[3] * v[3] * part->anchor[1]);
  }
  float x = at.column + reader->layout.cell_centre, y = at.row + reader->layout.cell_centre;
  return (Corners){(x - v[0]) * at.stride, (y - v[1]) * at.stride, (x + v[2]) * at.stride,
                   (y + v[3]) * at.stride};
}

static float to_seen_frame(const Axis *axis, float position) {
  return (float)fmin(fmax(to_frame(axis, position), axis->source_start), axis->source_end);
}

// The nearest edges. A sliver that those would reduce to nothing gets the pixels that it touches.
static void to_whole_pixels(float low, float high, int32_t *start, int32_t *end) {
  bool sliver = rintf(low) == rintf(high);
  *start = (int32_t)(sliver ? floorf(low) : rintf(low));
  *end = (int32_t)(sliver ? ceilf(high) : rintf(high));
}

static bool overlap_by_more(const float first[4], const float second[4], double iou) {
  double width = fminf(first[2], second[2]) - fmaxf(first[0], second[0]);
  double height = fminf(first[3], second[3]) - fmaxf(first[1], second[1]);
  if (width <= 0 || height <= 0) return false;
  double areas = (double)(first[2] - first[0]) * (first[3] - first[1]) +
                 (double)(second[2] - second[0]) * (second[3] - second[1]);
  return width * height > iou * (areas - width * height);
}

static bool gives_way(const vision_detection *found, const vision_detection *better, size_t count,
                      const vision_selection *selection) {
  for (const vision_detection *other = better; other < better + count; other++) {
    bool competes = selection->across_classes || other->index == found->index;
    if (competes && overlap_by_more(other->corners, found->corners, selection->iou)) return true;
  }
  return false;
}

bool vision_check_selection(const vision_selection *selection, vision_error *error) {
  double threshold = selection->threshold, iou = selection->iou;
  if (threshold >= 0 && threshold <= 1 && iou >= 0 && iou <= 1) return true;
  return INVALID(error, "threshold and iou must be from 0 to 1, not %g and %g", threshold, iou);
}

bool vision_detect(vision_head *head, const vision_run *run, const vision_placement *placement,
                   const vision_selection *selection, void *scratch, vision_detection *detections,
                   size_t capacity, size_t *count, vision_error *error) {
  *count = 0;
  if (!vision_check_selection(selection, error)) return false;
  Reader reader = {.head = head, .image = &run->image, .error = error};
  const Layout *layout = &reader.layout;
  if (!recognize_layout(head, run, &reader.layout, error)) return false;
  if (!layout->part_count) {
    refuse(error, "unsupported_model",
           "no decoder recognises a detector, such as SSD or YOLO, in the outputs ");
    append_outputs(error, run);
    append_text(error, "; use %s",
                head->decoder ? "class_map for a semantic segmenter" : "top_k for a classifier");
    return false;
  }
  if (!check_label_count(head, error)) return false;

  Ranking ranking = {scratch, 0};
  for (size_t index = 0, offset = 0; index < layout->part_count; offset += rows_of(&layout->parts[index++])) {
    if (!collect(&reader, layout->parts[index], offset, (float)selection->threshold, &ranking)) return false;
  }
  ranking_order(&ranking);

  Mapping mapping = mapping_of(placement, &run->image);
  size_t kept = 0;
  while (ranking.count && kept < capacity && kept < VISION_MAX_DETECTIONS) {
    Ranked best = ranking_take(&ranking);
    size_t row = best.row;
    const Part *part = layout->parts;
    while (row >= rows_of(part)) row -= rows_of(part++);
    Corners box = box_in_input(&reader, part, row, best.value);
    if (!isfinite(box.x0) || !isfinite(box.y0) || !isfinite(box.x1) || !isfinite(box.y1)) {
      return NOT_FINITE(error, part->boxes.tensor ? part->boxes.tensor : part->keypoints.tensor);
    }
    vision_detection found = {
        .index = best.index,
        .score = best.value,
        .corners = {to_seen_frame(&mapping.x, box.x0), to_seen_frame(&mapping.y, box.y0),
                    to_seen_frame(&mapping.x, box.x1), to_seen_frame(&mapping.y, box.y1)},
        .row = best.row,
    };
    // What lies wholly in a letterbox's bars is not in the frame.
    bool visible = found.corners[0] < found.corners[2] && found.corners[1] < found.corners[3];
    if (!visible || gives_way(&found, detections, kept, selection)) continue;
    to_whole_pixels(found.corners[0], found.corners[2], &found.box.x0, &found.box.x1);
    to_whole_pixels(found.corners[1], found.corners[3], &found.box.y0, &found.box.y1);
    detections[kept++] = found;
  }
  *count = kept;
  return true;
}

bool vision_keypoints(const vision_head *head, const vision_run *run, const vision_placement *placement,
                      const vision_detection *detection, vision_keypoint *keypoints, vision_error *error) {
  vision_head settled = *head;
  Reader reader = {.head = &settled, .image = &run->image, .error = error};
  const Part *part = reader.layout.parts;
  if (!lay_out(&settled, run, &reader.layout, error)) return false;
  if (settled.keypoint_count != head->keypoint_count || detection->row >= part->keypoints.rows) {
    return UNSUPPORTED(error, "the model gives no keypoints");
  }
  Mapping mapping = mapping_of(placement, &run->image);
  for (size_t number = 0; number < head->keypoint_count; number++) {
    vision_keypoint point = keypoint_in_input(&reader, part, detection->row, number);
    keypoints[number] = (vision_keypoint){(float)to_frame(&mapping.x, point.x),
                                          (float)to_frame(&mapping.y, point.y), clip_to_unit(point.score)};
    if (!isfinite(keypoints[number].x) || !isfinite(keypoints[number].y) || !isfinite(point.score)) {
      return NOT_FINITE(error, part->keypoints.tensor);
    }
  }
  return true;
}
