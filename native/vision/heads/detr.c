// Transformers' heads: a row for each query, whose box is a centre and a size in fractions of the input.
#include "heads/heads.h"

// COCO's ids run from 1 to 90, and a model that is trained on them as they are has a column for each and for
// 0.
enum { COCO_IDS = 91 };

static const vision_wishes RTDETR_CONVENTION = {.scale_count = 1, .scale = (const double[]){1.0 / 255}};
static const vision_wishes RFDETR_CONVENTION = {
    .mean_count = 3,
    .mean = (const double[]){123.675, 116.28, 103.53},
    .scale_count = 3,
    .scale = (const double[]){1 / 58.395, 1 / 57.12, 1 / 57.375},
};

// Boxes in one output, and in another a logit for each class, which stands alone and so takes a sigmoid.
static bool lay_out_pair(vision_head *head, const vision_run *run, Layout *layout) {
  if (run->count != 2 || !lay_out_boxes(head, run, layout)) return false;
  Table *scores = &layout->parts[0].scores;
  head->background = answer_of(scores->columns == COCO_IDS);
  // Training on other classes leaves one column spare, at the end.
  if (scores->columns != COCO_IDS && head->label_count && scores->columns == head->label_count + 1) {
    head->class_count = (uint32_t)--scores->columns;
  }
  head->in_pixels = VISION_NO;
  layout->form = CENTRE_AND_SIZE;
  layout->takes_logits = true;
  return true;
}

// Ultralytics' export. Each row has a score for each class, or in later releases a score and a class.
static bool lay_out_rows(vision_head *head, const vision_run *run, Layout *layout) {
  Table table = table_of(run->outputs);
  if (run->outputs->rank != 3 || table.columns < 5) return false;
  Part *part = layout->parts;
  *part = (Part){.boxes = some_columns(table, 0, 4), .scores = some_columns(table, 4, table.columns - 4)};
  Table last = some_columns(table, table.columns - 1, 1);
  // Six columns may also be the scores of two classes. A head that has been read once knows which it is.
  bool has_two_classes =
      !head->swapped && (head->class_count == 2 || (has_values(&last) && !holds_whole_numbers(&last)));
  if (table.columns == 6 && !has_two_classes) {
    part->scores.columns = 1;
    part->classes = last;
    head->swapped = VISION_NO;
  } else {
    head->class_count = (uint32_t)part->scores.columns;
  }
  layout->form = CENTRE_AND_SIZE;
  layout->part_count = 1;
  return true;
}

bool lay_out_rtdetr(vision_head *head, const vision_run *run, Layout *layout) {
  // Transformers exports a dozen families with this pair of outputs, and they are not all fed alike.
  if (run->count == 2) return lay_out_pair(head, run, layout);
  layout->convention = &RTDETR_CONVENTION;
  head->background = VISION_NO;
  // The authors' own export, and D-FINE's, scale finished corners by the size that a second input gives.
  return run->count == 1 ? lay_out_rows(head, run, layout) : lay_out_boxes(head, run, layout);
}

bool lay_out_rfdetr(vision_head *head, const vision_run *run, Layout *layout) {
  layout->convention = &RFDETR_CONVENTION;
  return lay_out_pair(head, run, layout);
}
