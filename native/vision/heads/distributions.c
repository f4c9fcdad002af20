// Heads that give each side of a box as a distribution over its distance from a cell of the grid.
#include "heads/heads.h"

enum { NANODET_COLUMNS = 4 * 8, YOLO_COLUMNS = 4 * 16 };

#define NANODET_NORMALISATION                                                                        \
  .bgr = true, .mean_count = 3, .mean = (const double[]){103.53, 116.28, 123.675}, .scale_count = 3, \
  .scale = (const double[]){1 / 57.375, 1 / 57.12, 1 / 58.395}

static const vision_wishes NANODET_CONVENTION = {.fit = VISION_LETTERBOX, NANODET_NORMALISATION};
static const vision_wishes NANODET_PLUS_CONVENTION = {.fit = VISION_STRETCH, NANODET_NORMALISATION};

// Each row is the scores and then the distributions. NanoDet-Plus has four levels, and NanoDet three.
static bool lay_out_joined(const vision_run *run, Layout *layout) {
  Table table = table_of(run->outputs);
  Grid grid = grid_with(table.rows, &run->image);
  if (!grid.level_count || table.columns <= NANODET_COLUMNS) return false;
  size_t classes = table.columns - NANODET_COLUMNS;
  layout->part_count = 1;
  layout->parts[0] = (Part){
      .boxes = some_columns(table, classes, NANODET_COLUMNS),
      .scores = some_columns(table, 0, classes),
      .grid = grid,
  };
  bool is_plus = grid.level_count == 4;
  layout->cell_centre = is_plus ? 0 : 0.5f;
  layout->convention = is_plus ? &NANODET_PLUS_CONVENTION : &NANODET_CONVENTION;
  return true;
}

// Each level has an output of scores and one of distributions. Their names mislead, so shapes pair them.
static bool lay_out_by_level(const vision_run *run, Layout *layout) {
  layout->part_count = run->count / 2;
  if (run->count % 2 || layout->part_count < 3 || layout->part_count > MAX_LEVELS) return false;
  for (size_t index = run->count; index--;) {  // Backwards, since with 32 classes the later one is the boxes.
    Table table = table_of(&run->outputs[index]);
    Grid level = level_with(table.rows, &run->image);
    size_t number = 0;
    while (8 << number < level.strides[0]) number++;
    if (!level.level_count || !table.columns) return false;
    Part *part = &layout->parts[number];
    part->grid = level;
    *(table.columns == NANODET_COLUMNS && !part->boxes.tensor ? &part->boxes : &part->scores) = table;
  }
  for (const Part *part = layout->parts; part < layout->parts + layout->part_count; part++) {
    if (!part->boxes.tensor || !part->scores.tensor) return false;
    if (part->scores.columns != layout->parts[0].scores.columns) return false;
  }
  layout->cell_centre = 0.5f;
  // With four levels it may as well be PicoDet, which is fed otherwise.
  layout->convention = layout->part_count == 3 ? &NANODET_CONVENTION : NULL;
  return true;
}

bool lay_out_nanodet(vision_head *head, const vision_run *run, Layout *layout) {
  layout->form = DISTRIBUTIONS;
  layout->takes_logits = true;
  if (!(run->count == 1 ? lay_out_joined(run, layout) : lay_out_by_level(run, layout))) return false;
  head->class_count = (uint32_t)layout->parts[0].scores.columns;
  return true;
}

// What Frigate runs on a Coral: distributions, logits, and perhaps each row's best logit, which is not
// needed.
bool lay_out_yolov9_split(vision_head *head, const vision_run *run, Layout *layout) {
  if (run->count < 2 || run->count > 3) return false;
  Part *part = layout->parts;
  for (const vision_tensor *output = run->outputs; output < run->outputs + run->count; output++) {
    Table table = table_of_cells(output, &run->image);
    if (!table.tensor) return false;
    if (table.columns == YOLO_COLUMNS) {
      if (part->boxes.tensor) return false;  // With 64 classes, nothing tells the two apart.
      part->boxes = table;
    } else if (table.columns > part->scores.columns) {
      part->scores = table;
    }
  }
  if (!part->boxes.tensor || part->scores.rows != part->boxes.rows) return false;
  part->grid = grid_with(part->boxes.rows, &run->image);
  layout->form = DISTRIBUTIONS;
  layout->part_count = 1;
  layout->cell_centre = 0.5f;
  layout->takes_logits = true;
  layout->convention = &YOLO_CONVENTION;
  head->class_count = (uint32_t)part->scores.columns;
  return true;
}
