// YOLO's heads: one table with a row, or a column, for each prediction. A segmenter adds the masks'
// prototypes.
#include <math.h>

#include "heads/heads.h"

enum { COCO_KEYPOINTS = 17 };
enum { LARGEST_OFFSET = 20 };  // Of a centre from its cell, in strides.

const vision_wishes YOLO_CONVENTION = {
    .fit = VISION_LETTERBOX, .pad = 114, .scale_count = 1, .scale = (const double[]){1.0 / 255}, .side = 640};
static const vision_wishes YOLOX_CONVENTION = {
    .fit = VISION_TOP_LEFT, .pad = 114, .bgr = true, .scale_count = 1, .scale = (const double[]){1}};

// Older exports also give the raw grids, which have rank 5 and are of no use.
Table yolo_table(const vision_run *run) {
  Table table = {0};
  size_t tables = 0, maps = 0, raw_grids = 0;
  for (const vision_tensor *output = run->outputs; output < run->outputs + run->count; output++) {
    if (output->rank == 3) table = table_of(output);
    tables += output->rank == 3;
    maps += output->rank == 4;
    raw_grids += output->rank == 5;
  }
  return tables == 1 && maps <= 1 && tables + maps + raw_grids == run->count ? table : (Table){0};
}

Table table_of_cells(const vision_tensor *output, const vision_image *image) {
  Table table = output->rank == 3 ? table_of(output) : (Table){0};
  if (!grid_with(table.rows, image).level_count) table = transposed(table);
  return grid_with(table.rows, image).level_count ? table : (Table){0};
}

static bool fills_grid(size_t count, const vision_image *image) {
  return grid_with(count, image).level_count ||
         (count % ANCHORS_PER_CELL == 0 && grid_with(count / ANCHORS_PER_CELL, image).level_count);
}

// The table with a row for each prediction. Where no grid tells, there are more predictions than fields.
static Table predictions(const vision_run *run) {
  Table table = yolo_table(run);
  bool rows_fill = fills_grid(table.rows, &run->image), columns_fill = fills_grid(table.columns, &run->image);
  return (rows_fill == columns_fill ? table.columns > table.rows : columns_fill) ? transposed(table) : table;
}

// Makes the first four columns the boxes and the last ones the masks' coefficients, and leaves those between.
static bool take_boxes_and_masks(const vision_run *run, Layout *layout, Table *table) {
  for (const vision_tensor *output = run->outputs; output < run->outputs + run->count; output++) {
    if (output->rank != 4) continue;
    layout->prototypes = map_of(output, &run->image);
    if (!layout->prototypes.pixels.tensor) return false;
  }
  size_t coefficients = layout->prototypes.pixels.columns;
  if (table->columns <= 4 + coefficients) return false;
  layout->part_count = 1;
  layout->parts[0].boxes = some_columns(*table, 0, 4);
  layout->parts[0].coefficients = some_columns(*table, table->columns - coefficients, coefficients);
  *table = some_columns(*table, 4, table->columns - 4 - coefficients);
  return true;
}

// Makes the last columns the keypoints, if the head has any, and leaves at least `others` before them.
static bool take_keypoints(vision_head *head, Part *part, Table *table, size_t others) {
  if (head->task == VISION_POSE && !head->keypoint_count && table->columns > others) {
    size_t spare = table->columns - others;
    head->keypoint_fields = spare % 3 ? 2 : 3;
    head->keypoint_count = (uint32_t)(spare / head->keypoint_fields);
  }
  size_t columns = (size_t)head->keypoint_count * head->keypoint_fields;
  if (table->columns < others + columns) return false;
  part->keypoints = some_columns(*table, table->columns - columns, columns);
  table->columns -= columns;
  return true;
}

static bool with_objectness(vision_head *head, const vision_run *run, Layout *layout, Table table) {
  if (!take_boxes_and_masks(run, layout, &table) || !take_keypoints(head, layout->parts, &table, 2)) {
    return false;
  }
  layout->parts[0].objectness = some_columns(table, 0, 1);
  layout->parts[0].scores = some_columns(table, 1, table.columns - 1);
  head->class_count = (uint32_t)table.columns - 1;
  return true;
}

bool centres_cross_the_picture(const Table *table, const vision_image *image) {
  int32_t stride = grid_with(table->rows, image).strides[0];
  size_t columns = cells_along(image->width, stride), rows = cells_along(image->height, stride), growing = 0;
  for (size_t row = 0; row < rows; row++) {
    float left = cell(table, row * columns, 0), middle = cell(table, row * columns + columns / 2, 0);
    float right = cell(table, row * columns + columns - 1, 0);
    growing += right - left > 0.75f && fabsf(middle - (left + right) / 2) < (right - left) / 4;
  }
  return 2 * growing > rows;
}

bool shows_its_grid(const Table *table, const vision_image *image) {
  return has_values(table) && table->columns && grid_with(table->rows, image).level_count &&
         centres_cross_the_picture(table, image);
}

bool yolox_is_decoded(const Table *table, const vision_image *image) {
  Table centres = some_columns(*table, 0, 2);
  return centres_cross_the_picture(table, image) || range_of(&centres).high > LARGEST_OFFSET;
}

bool lay_out_yolox(vision_head *head, const vision_run *run, Layout *layout) {
  Table table = predictions(run);
  layout->parts[0].grid = grid_with(table.rows, &run->image);
  layout->convention = &YOLOX_CONVENTION;
  if (!layout->parts[0].grid.level_count || !with_objectness(head, run, layout, table)) return false;
  if (!head->decoded && has_values(&table)) head->decoded = answer_of(yolox_is_decoded(&table, &run->image));
  layout->form = head->decoded == VISION_YES ? CENTRE_AND_SIZE : CELL_OFFSETS;
  return true;
}

// Pearson's coefficient, or 0 if a column is constant.
static double correlation(const Table *table, size_t first, size_t second) {
  double sum_x = 0, sum_y = 0, sum_xx = 0, sum_yy = 0, sum_xy = 0, count = (double)table->rows;
  for (size_t row = 0; row < table->rows; row++) {
    double x = cell(table, row, first) - cell(table, 0, first);
    double y = cell(table, row, second) - cell(table, 0, second);
    sum_x += x, sum_y += y, sum_xx += x * x, sum_yy += y * y, sum_xy += x * y;
  }
  double spread = (count * sum_xx - sum_x * sum_x) * (count * sum_yy - sum_y * sum_y);
  return spread > 0 ? (count * sum_xy - sum_x * sum_y) / sqrt(spread) : 0;
}

// How many keypoints end the table. They move across the picture with their box's centre, as scores do not.
static uint32_t count_keypoints(const Table *table, size_t fields) {
  uint32_t count = 0;
  for (size_t end = table->columns; end >= 5 + fields; end -= fields, count++) {
    if (correlation(table, 0, end - fields) < 0.7 || correlation(table, 1, end - fields + 1) < 0.7) break;
  }
  return count;
}

// Whether some prediction is of one of the later classes, and none has enough values to be a skeleton.
static bool is_sparse(const Table *table) {
  size_t fullest = 0;
  for (size_t row = 0; row < table->rows; row++) {
    size_t filled = 0;
    for (size_t column = 5; column < table->columns; column++) filled += cell(table, row, column) > 0.25f;
    if (filled > fullest) fullest = filled;
  }
  return fullest && fullest < COCO_KEYPOINTS / 2;
}

// Settles the head's keypoints, if the columns after a box and its scores move like some.
static void find_moving_keypoints(vision_head *head, const Table *table, const vision_image *image) {
  // Where only the objects' rows are filled, a few scores may follow their boxes by chance.
  uint32_t fewest = shows_its_grid(table, image) ? 1 : 3;
  for (uint32_t fields = 3; has_values(table) && fields >= 2; fields--) {
    uint32_t count = count_keypoints(table, fields);
    if (count >= fewest && count * fields > head->keypoint_count * head->keypoint_fields) {
      head->keypoint_count = count;
      head->keypoint_fields = fields;
    }
  }
}

static bool has_prototypes(const vision_run *run) {
  for (size_t index = 0; index < run->count; index++) {
    if (run->outputs[index].rank == 4) return true;
  }
  return false;
}

bool lay_out_yolov5(vision_head *head, const vision_run *run, Layout *layout) {
  Table table = predictions(run);
  layout->form = CENTRE_AND_SIZE;
  layout->convention = &YOLO_CONVENTION;
  bool is_open = !head->task && !head->keypoint_count && !has_prototypes(run);
  if (is_open && head->label_count + 5 != table.columns) {
    find_moving_keypoints(head, &table, &run->image);
  }
  return with_objectness(head, run, layout, table);
}

// For a head without objectness, whose number of columns may also point to a person's keypoints.
static void find_keypoints(vision_head *head, const Table *table, const vision_image *image) {
  find_moving_keypoints(head, table, image);
  if (head->keypoint_count || table->columns != 5 + 3 * COCO_KEYPOINTS) return;
  // A person's skeleton is far more common than 52 classes. But if a trained head's boxes run across the
  // picture and nothing else does, it has none.
  bool all_quiet = false;
  if (has_values(table)) {
    Table rest = some_columns(*table, 5, table->columns - 5);
    Range range = range_of(&rest);
    all_quiet = range.high <= 0.25f && (range.high > 0 || shows_its_grid(table, image));
  }
  if (!has_values(table) || !(all_quiet || is_sparse(table))) {
    head->keypoint_count = COCO_KEYPOINTS;
    head->keypoint_fields = 3;
  }
}

// Exports that are meant to be quantized give boxes and scores apart, so that each has a scale of its own.
static bool lay_out_apart(vision_head *head, const vision_run *run, Layout *layout) {
  Table first = table_of_cells(&run->outputs[0], &run->image),
        second = table_of_cells(&run->outputs[1], &run->image);
  bool boxes_first = first.columns == 4 && (second.columns != 4 || !name_contains(second.tensor, "box"));
  Part *part = layout->parts;
  *part = (Part){.boxes = boxes_first ? first : second, .scores = boxes_first ? second : first};
  layout->part_count = 1;
  head->class_count = (uint32_t)part->scores.columns;
  return part->boxes.columns == 4 && part->scores.columns && first.rows == second.rows;
}

bool lay_out_yolov8(vision_head *head, const vision_run *run, Layout *layout) {
  Table whole = predictions(run), table = whole;
  layout->form = CENTRE_AND_SIZE;
  layout->convention = &YOLO_CONVENTION;
  if (!table.tensor && run->count == 2) return lay_out_apart(head, run, layout);
  if (!take_boxes_and_masks(run, layout, &table)) return false;
  bool is_open = !head->task && !head->keypoint_count && !layout->prototypes.pixels.tensor;
  if (is_open && head->label_count != table.columns) find_keypoints(head, &whole, &run->image);
  size_t classes =
      head->task == VISION_POSE && !head->keypoint_count && head->label_count ? head->label_count : 1;
  if (!take_keypoints(head, layout->parts, &table, classes)) return false;
  layout->parts[0].scores = table;
  head->class_count = (uint32_t)table.columns;
  return true;
}

// An end-to-end head, or an export with NMS inside. Each row is corners, score, class, and then any extras.
bool lay_out_yolov10(vision_head *head, const vision_run *run, Layout *layout) {
  Table table = yolo_table(run);
  layout->convention = &YOLO_CONVENTION;
  if (!take_boxes_and_masks(run, layout, &table)) return false;
  if (!head->task && table.columns == 2 + 3 * COCO_KEYPOINTS) head->task = VISION_POSE;
  if (!take_keypoints(head, layout->parts, &table, 2) || table.columns != 2) return false;
  layout->parts[0].scores = some_columns(table, 0, 1);
  layout->parts[0].classes = some_columns(table, 1, 1);
  head->swapped = head->background = VISION_NO;
  return true;
}

// Three grids (1, 3 * (5 + classes), rows, columns), whose values have been through a sigmoid.
bool lay_out_yolov7_grids(vision_head *head, const vision_run *run, Layout *layout) {
  static const float ANCHORS[MAX_PARTS][2] = {{12, 16},  {19, 36},   {40, 28},   {36, 75},  {76, 55},
                                              {72, 146}, {142, 110}, {192, 243}, {459, 401}};
  if (run->count != MAX_PARTS / ANCHORS_PER_CELL) return false;
  layout->form = ANCHORED;
  layout->convention = &YOLO_CONVENTION;
  layout->part_count = MAX_PARTS;
  for (const vision_tensor *output = run->outputs; output < run->outputs + run->count; output++) {
    Table table = map_of(output, &run->image).pixels;
    Grid level = level_with(table.rows, &run->image);
    size_t fields = table.columns / ANCHORS_PER_CELL;
    size_t first = (size_t)level.strides[0] / 16 * ANCHORS_PER_CELL;
    bool fits = output->rank == 4 && level.level_count && first < MAX_PARTS && fields > 5 &&
                table.columns % ANCHORS_PER_CELL == 0;
    if (!fits || layout->parts[first].anchor) return false;
    if (output > run->outputs && head->class_count != fields - 5) return false;
    head->class_count = (uint32_t)fields - 5;
    for (size_t anchor = 0; anchor < ANCHORS_PER_CELL; anchor++) {
      layout->parts[first + anchor] = (Part){
          .boxes = some_columns(table, anchor * fields, 4),
          .objectness = some_columns(table, anchor * fields + 4, 1),
          .scores = some_columns(table, anchor * fields + 5, fields - 5),
          .grid = level,
          .anchor = ANCHORS[first + anchor],
      };
    }
  }
  return true;
}
