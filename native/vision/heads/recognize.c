// Settles a head: its decoder, its task, and the questions that exports of one family answer differently.
#include <math.h>

#include "heads/heads.h"
#include "refusal.h"

// Beyond this, a score has too few values to be compared with a threshold.
#define COARSEST_SCORE_STEP 0.1
// A coordinate that is a fraction of the input can overshoot it, but not by this much.
#define LARGEST_FRACTION 2.5f

// Table Transformer has 15.
enum { FEWEST_QUERIES = 10 };

static const struct {
  const char *name;
  LayOut *lay_out;
  const char *takes;
} DECODERS[] = {
    [VISION_NO_DECODER] = {"", NULL, NULL},
    [VISION_SSD] = {"ssd", lay_out_ssd, "boxes (1, N, 4), classes and scores (1, N), and a count"},
    [VISION_BOXES] = {"boxes", lay_out_boxes, "boxes (1, N, 4) and scores (1, N, classes)"},
    [VISION_COUNT_FIRST] = {"count_first", lay_out_count_first,
                            "a count, boxes (1, N, 4), and scores and classes (1, N)"},
    [VISION_FLAT_LIST] = {"flat_list", lay_out_flat_list, "one output (N, 7)"},
    [VISION_YOLOV5] = {"yolov5", lay_out_yolov5, "one output (1, N, 5 + classes)"},
    [VISION_YOLOV7_GRIDS] = {"yolov7_grids", lay_out_yolov7_grids,
                             "three grids (1, 3 * (5 + classes), rows, columns)"},
    [VISION_YOLOV8] = {"yolov8", lay_out_yolov8, "one output (1, 4 + classes, N)"},
    [VISION_YOLOV9_SPLIT] = {"yolov9_split", lay_out_yolov9_split,
                             "boxes (1, grid cells, 64) and logits (1, grid cells, classes)"},
    [VISION_YOLOV10] = {"yolov10", lay_out_yolov10, "one output (1, N, 6)"},
    [VISION_YOLOX] = {"yolox", lay_out_yolox, "one output (1, grid cells, 5 + classes)"},
    [VISION_NANODET] = {"nanodet", lay_out_nanodet,
                        "scores (cells, classes) and boxes (cells, 32) for each level, or all in one output"},
    [VISION_RTDETR] = {"rtdetr", lay_out_rtdetr,
                       "one output (1, N, 4 + classes), boxes and logits, or labels, boxes and scores"},
    [VISION_RFDETR] = {"rfdetr", lay_out_rfdetr, "boxes (1, N, 4) and logits (1, N, classes)"},
    [VISION_MOVENET] = {"movenet", lay_out_movenet, "one output (1, 1, 17, 3) or (1, 6, 56)"},
    [VISION_CLASS_MAP] = {"class_map", lay_out_class_map,
                          "a class, or a score for each class, for every pixel of the input"},
    [VISION_ROTATED] = {"rotated", NULL, NULL},
};

static const char *const TASKS[] = {"", "classify", "detect", "pose", "segment"};

const char *vision_decoder_name(vision_decoder decoder) {
  return (size_t)decoder < COUNT_OF(DECODERS) ? DECODERS[decoder].name : NULL;
}

const char *vision_task_name(vision_task task) { return (size_t)task < COUNT_OF(TASKS) ? TASKS[task] : NULL; }

static void swap_scores_and_classes(Part *part) {
  Table scores = part->classes;
  part->classes = part->scores;
  part->scores = scores;
}

// Drops the rows past a list's count, which may hold anything.
static bool apply_counter(Layout *layout, vision_error *error) {
  if (!has_values(&layout->counter)) return true;
  Part *part = layout->parts;
  float count = rintf(cell(&layout->counter, 0, 0));
  if (!isfinite(count)) return NOT_FINITE(error, layout->counter.tensor);
  if (count < 0 || (double)count > (double)part->boxes.rows) {
    return RUN_FAILED(error, "output '%.80s' counts %g boxes out of %zu", layout->counter.tensor->name, count,
                      part->boxes.rows);
  }
  part->boxes.rows = part->scores.rows = part->classes.rows = (size_t)count;
  return true;
}

static bool has_sound_keypoints(const vision_head *head) {
  return !head->keypoint_count || (head->keypoint_count <= VISION_MAX_KEYPOINTS &&
                                   (head->keypoint_fields == 2 || head->keypoint_fields == 3));
}

bool lay_out(vision_head *head, const vision_run *run, Layout *layout, vision_error *error) {
  if (head->decoder == VISION_ROTATED) {
    return UNSUPPORTED(error,
                       "the model finds rotated boxes (OBB), which tensord does not decode; read the outputs "
                       "directly, or name its decoder if its last value is a class and no angle");
  }
  if (!head->decoder || !vision_decoder_name(head->decoder)) return INVALID(error, "the head has no decoder");
  if (!run->image.width) return TAKES_NO_PICTURE(error);
  *layout = (Layout){0};
  vision_head found = *head;
  if (!has_sound_keypoints(head) || !DECODERS[head->decoder].lay_out(&found, run, layout) ||
      !has_sound_keypoints(&found)) {
    refuse(error, "unsupported_model", "the decoder '%s' takes %s, but the model gives ",
           DECODERS[head->decoder].name, DECODERS[head->decoder].takes);
    append_outputs(error, run);
    return false;
  }
  *head = found;
  if (!layout->parts[0].keypoints.tensor) head->keypoint_count = head->keypoint_fields = 0;
  if (head->swapped == VISION_YES && layout->parts[0].classes.tensor) swap_scores_and_classes(layout->parts);
  return apply_counter(layout, error);
}

bool has_reversed_boxes(const Table *boxes) {
  size_t reversed = 0, filled = 0;
  for (size_t row = 0; row < boxes->rows; row++) {
    float width = cell(boxes, row, 2) - cell(boxes, row, 0),
          height = cell(boxes, row, 3) - cell(boxes, row, 1);
    reversed += width < 0 || height < 0;
    filled += width != 0 || height != 0;
  }
  return 4 * reversed > filled;
}

// Open if the table holds nothing but padding, as a list does for a picture without objects.
static vision_answer are_in_pixels(const Table *coordinates) {
  Range range = range_of(coordinates);
  return range.high > LARGEST_FRACTION ? VISION_YES : range.high > 0 ? VISION_NO : VISION_OPEN;
}

// Scores that add up to one for every box come from a softmax, whose first class is "nothing here".
static vision_answer has_background(const Table *scores) {
  if (scores->columns < 2) return VISION_NO;
  double tolerance = 0.01 + step_of(scores->tensor) * (double)scores->columns / 2;
  vision_answer answer = VISION_OPEN;
  for (size_t row = 0; row < scores->rows; row++) {
    double sum = 0;
    for (size_t column = 0; column < scores->columns; column++) sum += cell(scores, row, column);
    if (sum == 0) continue;
    if (!(fabs(sum - 1) <= tolerance)) return VISION_NO;
    answer = VISION_YES;
  }
  return answer;
}

static void observe_columns(vision_head *head, Part *part) {
  bool scores_whole = holds_whole_numbers(&part->scores) || !holds_probabilities(&part->scores);
  bool classes_whole = holds_whole_numbers(&part->classes) || !holds_probabilities(&part->classes);
  if (scores_whole == classes_whole) return;
  head->swapped = answer_of(scores_whole);
  if (scores_whole) swap_scores_and_classes(part);
}

static bool observe_units(vision_head *head, const Layout *layout, vision_error *error) {
  const Table *boxes = &layout->parts[0].boxes;
  if (layout->form == CORNERS && has_reversed_boxes(boxes)) {
    return UNSUPPORTED(
        error,
        "output '%.80s' does not hold (x0, y0, x1, y1): many boxes end before they begin. They "
        "may be centres and sizes, which the decoder 'rtdetr' reads, or offsets from anchors, "
        "which the model does not give",
        boxes->tensor->name);
  }
  Table positions = some_columns(*boxes, 0, layout->form == CENTRE_AND_SIZE ? 2 : 4);
  vision_answer in_pixels = are_in_pixels(&positions);
  if (head->decoder == VISION_SSD && in_pixels == VISION_YES && range_of(boxes).high > 2 * LARGEST_FRACTION) {
    return UNSUPPORTED(error,
                       "output '%.80s' is in pixels, but an SSD gives fractions of the input; if it holds "
                       "(x0, y0, x1, y1), name the decoder 'count_first'",
                       boxes->tensor->name);
  }
  head->in_pixels = head->decoder == VISION_SSD && in_pixels ? VISION_NO : in_pixels;
  return true;
}

// The first DETR ends each row in a class for "no object", which wins most of them. It has no label, so
// this looks at the whole output, and not only at the columns that were laid out as classes.
static bool ends_in_no_object(const vision_tensor *output) {
  Table logits = table_of(output);
  if (logits.columns < 2 || logits.rows < FEWEST_QUERIES) return false;
  size_t empty = 0;
  for (size_t row = 0; row < logits.rows; row++) empty += cell(&logits, row, logits.columns - 1) > 0;
  return 2 * empty > logits.rows;
}

// Answers open questions from the values. The daemon does this once, on a blank picture, and what that
// leaves open is answered by each run.
static bool observe(vision_head *head, const vision_run *run, Layout *layout, vision_error *error) {
  Part *part = layout->parts;
  if (!head->swapped && part->classes.tensor) observe_columns(head, part);
  if (!head->logits && layout->takes_logits) {
    Range range = range_of(&part->scores);
    if (range.low < range.high || range.low < 0)
      head->logits = answer_of(!holds_probabilities(&part->scores));
  }
  if (head->logits == VISION_YES && layout->form == CENTRE_AND_SIZE &&
      ends_in_no_object(part->scores.tensor)) {
    return UNSUPPORTED(
        error,
        "output '%.80s' is meant for a softmax whose last class is 'no object', as in the first "
        "DETR, which tensord does not decode; read the outputs directly",
        part->scores.tensor->name);
  }
  if (!head->background && head->decoder == VISION_BOXES && !part->classes.tensor) {
    head->background = has_background(&part->scores);
  }
  if (!head->keypoints_in_pixels && part->keypoints.tensor) {
    head->keypoints_in_pixels = are_in_pixels(&part->keypoints);
  }
  if (layout->form == CELL_OFFSETS && centres_cross_the_picture(&part->boxes, &run->image)) {
    return UNSUPPORTED(
        error,
        "output '%.80s' has the shape of a YOLOX head, but its boxes are already decoded; name "
        "its decoder",
        part->boxes.tensor->name);
  }
  return head->in_pixels || !has_own_units(layout->form) || observe_units(head, layout, error);
}

static bool check_score_step(vision_head *head, const Table *scores, vision_error *error) {
  if (!scores->tensor || head->logits == VISION_YES) return true;
  const vision_tensor *tensor = scores->tensor;
  if (tensor->scale_count < 2) head->score_step = fmax(head->score_step, step_of(tensor));
  if (head->score_step <= COARSEST_SCORE_STEP) return true;
  return UNSUPPORTED(
      error,
      "output '%.80s' is quantized in steps of %.3g, too coarse for scores from 0 to 1, because "
      "they share it with much larger numbers; export the model with a float output, or with "
      "normalised boxes and no class numbers in it",
      tensor->name, head->score_step);
}

static void recognize_classifier(vision_head *head, const Table *scores) {
  head->class_count = scores->columns == 1 && head->label_count == 2 ? 2 : (uint32_t)scores->columns;
  if (!head->logits) head->logits = scores->tensor->logits;
  // Logits may happen to lie from 0 to 1, so values within that range settle nothing.
  if (!head->logits && has_values(scores) && !holds_probabilities(scores)) head->logits = VISION_YES;
}

bool recognize_layout(vision_head *head, const vision_run *run, Layout *layout, vision_error *error) {
  *layout = (Layout){0};
  for (const vision_tensor *output = run->outputs; output < run->outputs + run->count; output++) {
    if (!is_readable(output)) {
      return UNSUPPORTED(error, "output '%.80s' is complex, or its scales do not fit its shape",
                         output->name);
    }
  }
  if (!head->decoder && !choose_decoder(head, run, error)) return false;
  if (!head->decoder) {
    Table scores = class_scores(run);
    recognize_classifier(head, &scores);
    return true;
  }
  if (!lay_out(head, run, layout, error)) return false;
  const Part *part = layout->parts;
  bool segments = layout->prototypes.pixels.tensor || layout->class_map.pixels.tensor;
  head->task = segments ? VISION_SEGMENT : head->keypoint_count ? VISION_POSE : VISION_DETECT;
  if (!layout->part_count) return true;

  if (!layout->takes_logits) head->logits = VISION_NO;
  if (!head->logits) head->logits = part->scores.tensor->logits;
  bool observed = !has_values(&part->boxes) || observe(head, run, layout, error);
  // Coarse steps spoil the boxes too, so they are the likelier cause of whatever else is wrong.
  bool scores_known = (head->logits || has_values(&part->scores)) && (head->swapped || !part->classes.tensor);
  return (!scores_known || check_score_step(head, &part->scores, error)) && observed;
}

bool vision_recognize(vision_head *head, const vision_run *run, vision_error *error) {
  Layout layout;
  return recognize_layout(head, run, &layout, error);
}

bool vision_fits(const vision_head *head, const vision_run *run) {
  vision_head copy = *head;
  vision_error ignored;
  Layout layout;
  return head->decoder == VISION_ROTATED || lay_out(&copy, run, &layout, &ignored);
}

const vision_wishes *vision_convention(const vision_head *head, const vision_run *run) {
  vision_head copy = *head;
  vision_error ignored;
  Layout layout;
  if (head->decoder == VISION_ROTATED) return &YOLO_CONVENTION;
  return lay_out(&copy, run, &layout, &ignored) ? layout.convention : NULL;
}

bool check_label_count(const vision_head *head, vision_error *error) {
  if (!head->label_count || !head->class_count || head->label_count == head->class_count) return true;
  return INVALID(error,
                 "the model has %u classes, but there are %u labels; use the labels that it was trained with",
                 head->class_count, head->label_count);
}
