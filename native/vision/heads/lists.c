// Heads that give finished boxes, with their scores and classes apart from them.
#include "heads/heads.h"

// Whether the model divides by 255 itself depends on how it was exported, so only the fit is customary.
static const vision_wishes EXPORTED_YOLO_CONVENTION = {.fit = VISION_LETTERBOX, .pad = 114};

// Four classes, or four boxes, give other outputs a last axis of 4 too.
static Table find_boxes(const vision_run *run) {
  Table boxes = {0};
  uint32_t best = 0;
  for (const vision_tensor *output = run->outputs; output < run->outputs + run->count; output++) {
    Table table = table_of(output);
    uint32_t merit = 2 * output->rank + name_contains(output, "box");
    if (table.columns == 4 && merit > best) {
      boxes = table;
      best = merit;
    }
  }
  return boxes;
}

static bool is_named_classes(const vision_tensor *tensor) {
  return (name_contains(tensor, "class") || name_contains(tensor, "label")) &&
         !name_contains(tensor, "score");
}

// Takes two columns in their customary order. Converters reorder outputs, so dtypes and names overrule that.
static bool assign_columns(vision_head *head, Part *part, Table scores, Table classes) {
  if (!scores.tensor || !classes.tensor) return false;
  if (is_integer(scores.tensor) != is_integer(classes.tensor)) {
    head->swapped = answer_of(is_integer(scores.tensor));
  } else if (is_named_classes(scores.tensor) != is_named_classes(classes.tensor)) {
    head->swapped = answer_of(is_named_classes(scores.tensor));
  }
  part->scores = scores;
  part->classes = classes;
  return true;
}

// Boxes, a count and two columns, in any order. The columns come back in the order of the outputs.
static bool lay_out_counted(const vision_run *run, Layout *layout, Table columns[2]) {
  Table boxes = find_boxes(run);
  if (run->count != 4 || !boxes.tensor || boxes.tensor->rank != 3) return false;
  const vision_tensor *counter = NULL;
  for (const vision_tensor *output = run->outputs; output < run->outputs + 4; output++) {
    if (element_count(output) == 1 && (!counter || output->rank < counter->rank)) counter = output;
  }
  if (!counter) return false;
  for (const vision_tensor *output = run->outputs; output < run->outputs + 4; output++) {
    if (output != boxes.tensor && output != counter) *columns++ = column_of(output, boxes.rows);
  }
  layout->part_count = 1;
  layout->parts[0].boxes = boxes;
  layout->counter = (Table){.tensor = counter, .rows = 1, .columns = 1};
  return true;
}

bool lay_out_ssd(vision_head *head, const vision_run *run, Layout *layout) {
  Table columns[2];
  if (!lay_out_counted(run, layout, columns)) return false;
  layout->form = CORNERS_Y_FIRST;
  // TFLite's post-processing counts classes from 0. The TensorFlow graph that it replaces counts from 1.
  bool from_one = false;
  for (size_t index = 0; index < run->count; index++) {
    from_one |= name_contains(&run->outputs[index], "detection_classes");
  }
  head->background = answer_of(from_one);
  // TensorFlow 1 gives boxes, classes, scores, count. TensorFlow 2 gives scores, boxes, count, classes.
  bool classes_first = layout->parts[0].boxes.tensor == run->outputs;
  return assign_columns(head, layout->parts, columns[classes_first], columns[!classes_first]);
}

bool lay_out_count_first(vision_head *head, const vision_run *run, Layout *layout) {
  Table columns[2];
  layout->convention = &EXPORTED_YOLO_CONVENTION;
  head->background = VISION_NO;
  return lay_out_counted(run, layout, columns) && assign_columns(head, layout->parts, columns[0], columns[1]);
}

// YOLO-NAS ends each row with score and class, and YOLOv7 with class and score.
bool lay_out_flat_list(vision_head *head, const vision_run *run, Layout *layout) {
  if (run->count != 1 || run->outputs->rank != 2 || run->outputs->sizes[1] != 7) return false;
  Table table = table_of(run->outputs);
  // On a GPU the list is filled up with a row of -1, and then with whatever was there.
  for (size_t row = 0; has_values(&table) && row < table.rows; row++) {
    if (cell(&table, row, 6) < 0) table.rows = row;
  }
  layout->convention = &EXPORTED_YOLO_CONVENTION;
  layout->part_count = 1;
  layout->parts[0] = (Part){
      .boxes = some_columns(table, 1, 4),
      .scores = some_columns(table, 5, 1),
      .classes = some_columns(table, 6, 1),
  };
  head->in_pixels = VISION_YES;
  head->background = VISION_NO;
  return true;
}

bool lay_out_boxes(vision_head *head, const vision_run *run, Layout *layout) {
  Part *part = layout->parts;
  layout->part_count = 1;
  part->boxes = find_boxes(run);
  if (run->count < 2 || run->count > 3 || !part->boxes.tensor) return false;
  const vision_tensor *others[2], **other = others;
  for (const vision_tensor *output = run->outputs; output < run->outputs + run->count; output++) {
    if (output != part->boxes.tensor) *other++ = output;
  }
  size_t rows = part->boxes.rows;
  if (run->count == 3)
    return assign_columns(head, part, column_of(others[0], rows), column_of(others[1], rows));

  part->scores = column_of(others[0], rows);
  if (!part->scores.tensor) part->scores = table_of(others[0]);
  head->class_count = (uint32_t)part->scores.columns;
  return part->scores.columns && part->scores.rows == rows && !is_integer(others[0]);
}
