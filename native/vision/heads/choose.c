// Which decoder a model's outputs point to. Shapes decide wherever they can, and values settle the rest.
#include <math.h>

#include "heads/heads.h"
#include "refusal.h"

enum { MAX_FINISHED_ROWS = 1000, USUAL_QUERIES = 300, COCO_CLASSES = 80, COARSEST_MAP_STRIDE = 8 };
enum { FEW_CLASSES = 3 };

// Whether a decoder takes these shapes. The head stays as it is.
static bool takes(LayOut *decoder, const vision_head *head, const vision_run *run, Layout *layout) {
  vision_head trial = *head;
  *layout = (Layout){0};
  return decoder(&trial, run, layout);
}

static bool has_output_named(const vision_run *run, const char *word) {
  for (size_t index = 0; index < run->count; index++) {
    if (name_contains(&run->outputs[index], word)) return true;
  }
  return false;
}

// Whether boxes that were laid out as corners are really centres and sizes, in fractions of the input.
static bool are_centres(const Table *boxes) {
  return has_values(boxes) && has_reversed_boxes(boxes) && holds_probabilities(boxes);
}

static float mean_magnitude(const Table *table) {
  double sum = 0;
  for (size_t row = 0; row < table->rows; row++) {
    for (size_t column = 0; column < table->columns; column++) sum += fabsf(cell(table, row, column));
  }
  return (float)(sum / (double)(table->rows * table->columns));
}

// A class scores next to nothing in most cells, but every cell has an angle.
static bool ends_in_angle(const Table *scores) {
  if (!has_values(scores) || scores->columns < 2) return false;
  Table classes = some_columns(*scores, 0, scores->columns - 1),
        last = some_columns(*scores, classes.columns, 1);
  return mean_magnitude(&last) > fmaxf(0.1f, 20 * mean_magnitude(&classes));
}

// A YOLOX of very few classes looks the same, because a class is learnt only where there is an object, and
// the commonest stays high elsewhere. Unlike an angle, it is always a probability.
static bool may_end_in_common_class(const Table *scores, vision_decoder custom) {
  return custom == VISION_YOLOX && scores->columns <= 1 + FEW_CLASSES && holds_probabilities(scores);
}

// How the fifth field of a row behaves beside the later ones.
typedef struct {
  size_t certain;    // Rows in which it is 1, as YOLOv6 has it throughout.
  size_t overruled;  // Rows in which it is low although a later one is not.
  size_t high;       // Rows in which it or a later one is high.
  size_t agreeing;   // Rows in which it and a later one are both high.
} Tally;

static Tally tally_of(const Table *table) {
  Table later = some_columns(*table, 5, table->columns - 5);
  Tally tally = {0};
  for (size_t row = 0; row < table->rows; row++) {
    uint32_t column;
    float fifth = cell(table, row, 4), best = best_in_row(&later, row, &column);
    tally.certain += fifth > 0.98f;
    tally.overruled += best > 0.02f && fifth < best / 20;
    tally.high += fifth > 0.25f || best > 0.25f;
    tally.agreeing += fifth > 0.25f && best > 0.25f;
  }
  return tally;
}

static bool is_joined_nanodet(const vision_head *head, const vision_run *run) {
  Layout layout;
  if (!takes(lay_out_nanodet, head, run, &layout)) return false;
  const Part *part = layout.parts;
  if (part->scores.columns == (head->label_count ? head->label_count : COCO_CLASSES)) return true;
  return has_values(&part->boxes) && !holds_probabilities(&part->boxes) && holds_probabilities(&part->scores);
}

// Whether the values of a table with a row for each cell show objectness in its fifth column. `custom` is the
// answer if they show nothing.
static bool choose_by_values(vision_head *head, const vision_run *run, const Table *table,
                             vision_decoder custom, vision_error *error) {
  Table boxes = some_columns(*table, 0, 4);
  Tally tally = tally_of(table);
  bool decoded = yolox_is_decoded(table, &run->image);
  head->decoder = custom;
  if (tally.certain == table->rows && decoded) {
    head->decoder = VISION_YOLOV5;
  } else if (2 * tally.overruled > table->rows && (custom == VISION_YOLOX || !decoded)) {
    // A head with objectness learns its classes only where there is an object, so they stay high elsewhere.
    head->decoder = VISION_YOLOX;
  } else if (custom == VISION_YOLOX && decoded) {
    if (tally.agreeing || (head->label_count && head->label_count == table->columns - 5)) {
      head->decoder = VISION_NO_DECODER;
      return UNSUPPORTED(
          error,
          "output '%.80s' has the shape of a YOLOX head, but its boxes are already decoded; "
          "choose the decoder 'yolox' or 'yolov5' if its fifth value is objectness, or 'yolov8' "
          "if that is the first class",
          table->tensor->name);
    }
    head->decoder = VISION_YOLOV8;
  } else if (tally.high && !tally.agreeing && holds_probabilities(&boxes)) {
    head->decoder = VISION_YOLOV8;
  }
  if (head->decoder == VISION_YOLOX) head->decoded = answer_of(decoded);
  return true;
}

// A prediction for each cell. By `custom`, YOLOv8 stores one in each column and YOLOX in each row. But either
// may be transposed, and YOLOv6 has these shapes too.
static bool choose_among_cells(vision_head *head, const vision_run *run, const Table *table,
                               vision_decoder custom, vision_error *error) {
  Layout layout = {0};
  vision_head as_yolov8 = *head;
  if (!lay_out_yolov8(&as_yolov8, run, &layout)) return true;
  const Part *part = layout.parts;
  bool is_offsets =
      has_values(table) && !yolox_is_decoded(table, &run->image) && !holds_probabilities(&part->boxes);
  bool is_named = head->label_count == part->scores.columns && (head->task || !is_offsets);
  bool has_extras = part->coefficients.tensor || (part->keypoints.tensor && !is_offsets);
  bool has_angle = ends_in_angle(&part->scores) && !may_end_in_common_class(&part->scores, custom);
  if (!head->task && !is_named && !is_offsets && has_angle) {
    head->decoder = VISION_ROTATED;
  } else if (is_named || has_extras || table->columns == 5) {
    head->decoder = VISION_YOLOV8;
  } else if (has_values(table)) {
    return choose_by_values(head, run, table, custom, error);
  } else {
    head->decoder = custom;
    head->decoded = custom == VISION_YOLOX ? VISION_NO : VISION_OPEN;
  }
  return true;
}

// Whether a row's sixth field is a class number, and what follows it is too large throughout for scores.
// Those are the keypoints or the angle of an end-to-end YOLO.
static bool has_class_and_extras(const Table *table) {
  if (!has_values(table) || table->columns <= 6) return false;
  Table classes = some_columns(*table, 5, 1), extras = some_columns(*table, 6, table->columns - 6);
  return holds_whole_numbers(&classes) && mean_magnitude(&extras) > 0.1f;
}

// Whether a table may hold a few hundred rows that the model has picked itself. Their number is a round one,
// which at some sizes is also that of a grid's cells, or of the fields of a head with a column for each cell.
static bool may_be_finished(const Table *table, const vision_image *image) {
  bool rows_are_cells = grid_with(table->rows, image).level_count;
  bool columns_are_cells = grid_with(table->columns, image).level_count;
  bool is_map = table->rows == (size_t)image->height && table->columns == (size_t)image->width;
  if (is_map || table->rows > MAX_FINISHED_ROWS) return false;
  if (!rows_are_cells && !columns_are_cells) return true;
  if (table->rows % 100 || (columns_are_cells && table->columns > table->rows)) return false;
  return !shows_its_grid(table, image);
}

static vision_decoder choose_among_finished_rows(const vision_head *head, const vision_run *run,
                                                 const Table *table) {
  Layout layout;
  const Table *boxes = &layout.parts[0].boxes;
  if (takes(lay_out_yolov10, head, run, &layout) && !are_centres(boxes)) return VISION_YOLOV10;
  // Transformers have their queries by the hundred, which sets them apart from other tables of probabilities.
  if (run->count > 1 || !takes(lay_out_rtdetr, head, run, &layout) || boxes->rows % 100)
    return VISION_NO_DECODER;
  bool may_be_centres = !has_values(boxes) || (holds_probabilities(boxes) && range_of(boxes).high > 0);
  bool fits = are_centres(boxes) || (boxes->rows == USUAL_QUERIES && may_be_centres);
  bool is_other = head->task == VISION_POSE || has_class_and_extras(table);
  return fits && !is_other ? VISION_RTDETR : VISION_NO_DECODER;
}

static bool choose_among_single_tables(vision_head *head, const vision_run *run, const Table *table,
                                       vision_error *error) {
  const vision_image *image = &run->image;
  bool rows_are_cells = grid_with(table->rows, image).level_count;
  bool columns_are_cells = grid_with(table->columns, image).level_count;
  if (may_be_finished(table, image)) {
    if ((head->decoder = choose_among_finished_rows(head, run, table))) return true;
  }
  size_t longer = table->rows > table->columns ? table->rows : table->columns;
  if (columns_are_cells && table->rows > 4 && (longer == table->columns || !rows_are_cells)) {
    Table rows = transposed(*table);
    return choose_among_cells(head, run, &rows, VISION_YOLOV8, error);
  } else if (rows_are_cells && is_joined_nanodet(head, run)) {
    head->decoder = VISION_NANODET;
  } else if (rows_are_cells && table->columns > 4) {
    return choose_among_cells(head, run, table, VISION_YOLOX, error);
  } else if (longer % ANCHORS_PER_CELL == 0 && grid_with(longer / ANCHORS_PER_CELL, image).level_count) {
    head->decoder = VISION_YOLOV5;
  }
  return true;
}

static vision_decoder choose_among_lists(const vision_head *head, const vision_run *run) {
  Layout layout;
  const Part *part = layout.parts;
  if (takes(lay_out_ssd, head, run, &layout)) {
    // TensorFlow's count is a float, and its boxes are fractions.
    const vision_tensor *counter = layout.counter.tensor;
    bool in_pixels = has_values(&part->boxes) && range_of(&part->boxes).high > 4;
    return counter == run->outputs && (is_integer(counter) || in_pixels) ? VISION_COUNT_FIRST : VISION_SSD;
  }
  if (takes(lay_out_flat_list, head, run, &layout)) return VISION_FLAT_LIST;
  if (takes(lay_out_yolov9_split, head, run, &layout) && part->scores.columns != 4)
    return VISION_YOLOV9_SPLIT;
  if (run->count > 1 && takes(lay_out_nanodet, head, run, &layout)) return VISION_NANODET;
  // A map of whole numbers, as from DeepLab, can have any shape, and holds no boxes.
  if (takes(lay_out_yolov8, head, run, &layout) && !is_integer(part->boxes.tensor)) {
    // YOLO-NAS has these shapes with corners, but never with a column for each cell.
    bool has_columns = part->boxes.row_step == 1;
    if (has_values(&part->boxes) ? has_reversed_boxes(&part->boxes) : has_columns) return VISION_YOLOV8;
  }
  if (!takes(lay_out_boxes, head, run, &layout)) return VISION_NO_DECODER;
  if (run->count == 3) return run->takes_size ? VISION_RTDETR : VISION_BOXES;
  if (has_output_named(run, "dets") && has_output_named(run, "labels")) return VISION_RFDETR;
  return has_output_named(run, "pred_boxes") || are_centres(&part->boxes) ? VISION_RTDETR : VISION_BOXES;
}

// Depth, restored pictures and raw feature grids are maps too, so it takes more than the shape.
static bool is_class_map(const vision_head *head, const vision_run *run) {
  Layout layout;
  if (!takes(lay_out_class_map, head, run, &layout)) return false;
  const Table *pixels = &layout.class_map.pixels;
  if (head->task == VISION_SEGMENT) return true;
  if (layout.class_map.width < cells_along(run->image.width, COARSEST_MAP_STRIDE)) return false;
  if (pixels->columns == 1) return is_integer(pixels->tensor) || pixels->tensor->logits == VISION_NO;
  return pixels->columns != 3 || head->label_count == 3;
}

// A list of detections that happens to have one row is no classifier's output.
static bool is_classifier(const vision_head *head, const vision_run *run) {
  const vision_tensor *output = class_scores(run).tensor;
  if (!output || head->task) return output && head->task == VISION_CLASSIFY;
  Layout layout;
  bool may_be_list = takes(lay_out_yolov10, head, run, &layout) ||
                     (output->varies && takes(lay_out_flat_list, head, run, &layout));
  return output->logits || !run->image.width || !may_be_list;
}

bool choose_decoder(vision_head *head, const vision_run *run, vision_error *error) {
  if (is_classifier(head, run)) {
    head->task = VISION_CLASSIFY;
    return true;
  }
  if (!run->image.width) return TAKES_NO_PICTURE(error);
  Layout layout;
  Table table = yolo_table(run);
  if (takes(lay_out_movenet, head, run, &layout)) {
    head->decoder = VISION_MOVENET;
  } else if (table.tensor && !is_integer(table.tensor)) {
    if (!choose_among_single_tables(head, run, &table, error)) return false;
  } else {
    head->decoder = choose_among_lists(head, run);
  }
  if (!head->decoder && is_class_map(head, run)) head->decoder = VISION_CLASS_MAP;
  if (head->decoder) return true;

  refuse(error, "unsupported_model", "no decoder recognises the outputs ");
  append_outputs(error, run);
  append_text(error, " for a %dx%d input; if the model is one of ", run->image.width, run->image.height);
  for (vision_decoder decoder = VISION_SSD; decoder < VISION_ROTATED; decoder++) {
    append_text(error, "%s, ", vision_decoder_name(decoder));
  }
  append_text(error, "name that decoder, and otherwise read the outputs directly");
  return false;
}
