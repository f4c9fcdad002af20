// Detectors differ in where they put the same few things. A decoder only says where: it lays the outputs out
// as tables of boxes, scores and so on. One reader, in detect.c, then serves them all.
#ifndef VISION_HEADS_H
#define VISION_HEADS_H

#include "grid.h"
#include "table.h"

typedef enum {
  CORNERS,           // x0, y0, x1, y1.
  CORNERS_Y_FIRST,   // y0, x0, y1, x1.
  CENTRE_AND_SIZE,   // x, y, width, height.
  CELL_OFFSETS,      // The centre's offset from its cell and the logarithms of the size, all in strides.
  ANCHORED,          // Sigmoids that move the centre about its cell and scale an anchor.
  DISTRIBUTIONS,     // For each side, logits over its distance from the cell, in strides.
  AROUND_KEYPOINTS,  // There is no box and no score. The keypoints give both.
} BoxForm;

// Whether exports choose between pixels and fractions. The other forms are measured on a grid, or are no
// boxes.
static inline bool has_own_units(BoxForm form) {
  return form == CORNERS || form == CORNERS_Y_FIRST || form == CENTRE_AND_SIZE;
}

// Predictions that share their tables, each of which has a row for every one of them.
typedef struct {
  Table boxes;
  Table scores;      // A column for each class, or just one.
  Table objectness;  // Multiplies the scores.
  Table classes;     // The class numbers, if there is just one score.
  Table keypoints;
  Table coefficients;  // Of the masks' prototypes.
  Grid grid;
  const float *anchor;  // Width and height.
} Part;

enum { ANCHORS_PER_CELL = 3, MAX_PARTS = 9 };

typedef struct {
  BoxForm form;
  size_t part_count;
  Part parts[MAX_PARTS];
  Table counter;  // How many rows of the only part are valid.
  Map prototypes;
  Map class_map;
  float cell_centre;  // Where in its cell a distribution's distances start, in strides.
  bool keypoints_y_first;
  bool takes_logits;  // Whether this family's scores may be logits. Those of the others never are.
  const vision_wishes *convention;
} Layout;

static inline size_t rows_of(const Part *part) {
  return part->boxes.tensor ? part->boxes.rows : part->keypoints.rows;
}

// A decoder fills in a zeroed layout, and in the head what its family or these shapes settle. It returns
// false if the shapes are not its own. It takes more shapes than would point to it, since a user may have
// named it.
typedef bool LayOut(vision_head *head, const vision_run *run, Layout *layout);

LayOut lay_out_ssd, lay_out_boxes, lay_out_count_first, lay_out_flat_list;
LayOut lay_out_yolov5, lay_out_yolov7_grids, lay_out_yolov8, lay_out_yolov10, lay_out_yolox;
LayOut lay_out_yolov9_split, lay_out_nanodet;
LayOut lay_out_rtdetr, lay_out_rfdetr;
LayOut lay_out_movenet, lay_out_class_map;

extern const vision_wishes YOLO_CONVENTION;

// The one table of a YOLO head, as it is stored. Zeroed if the outputs are no such head.
Table yolo_table(const vision_run *run);

// An output with a row, or a column, for each cell of a grid, turned so that it has rows. Zeroed for any
// other.
Table table_of_cells(const vision_tensor *output, const vision_image *image);

// For a table with a row for each cell of a grid: whether its boxes are finished, and not offsets from their
// cells. The first is a quick look at whether the centres grow from left to right, as offsets do not.
bool centres_cross_the_picture(const Table *table, const vision_image *image);
bool yolox_is_decoded(const Table *table, const vision_image *image);

// For any table: whether it has a row for each cell of a grid, and values whose centres cross the picture.
bool shows_its_grid(const Table *table, const vision_image *image);

// The only output, if it is one row of class scores. Zeroed otherwise.
Table class_scores(const vision_run *run);

// Chooses the decoder that the outputs point to, or the task for a classifier, which needs none.
bool choose_decoder(vision_head *head, const vision_run *run, vision_error *error);

// Lays the outputs out for the head's decoder, as far as its questions are settled.
bool lay_out(vision_head *head, const vision_run *run, Layout *layout, vision_error *error);

// vision_recognize, which also gives the layout.
bool recognize_layout(vision_head *head, const vision_run *run, Layout *layout, vision_error *error);

// Refuses labels that are not as many as the classes.
bool check_label_count(const vision_head *head, vision_error *error);

// Whether many rows of corners end before they begin, and so are not corners at all.
bool has_reversed_boxes(const Table *boxes);

static inline vision_answer answer_of(bool yes) { return yes ? VISION_YES : VISION_NO; }

#endif
