// MoveNet: y, x and a score for each of COCO's keypoints, in fractions of the input.
#include "heads/heads.h"

enum { KEYPOINTS = 17, KEYPOINT_COLUMNS = 3 * KEYPOINTS, MOST_PEOPLE = 6 };

static const vision_wishes CONVENTION = {
    .fit = VISION_LETTERBOX, .scale_count = 1, .scale = (const double[]){1}};

bool lay_out_movenet(vision_head *head, const vision_run *run, Layout *layout) {
  if (run->count != 1) return false;
  const vision_tensor *output = run->outputs;
  Part *part = layout->parts;
  Table people = table_of(output);
  if (output->rank == 4 && element_count(output) == KEYPOINT_COLUMNS && output->sizes[2] == KEYPOINTS &&
      output->sizes[3] == 3) {
    layout->form = AROUND_KEYPOINTS;
    part->keypoints = (Table){output, 1, KEYPOINT_COLUMNS, .column_step = 1};
  } else if (output->rank == 3 && people.rows == MOST_PEOPLE && people.columns == KEYPOINT_COLUMNS + 5) {
    layout->form = CORNERS_Y_FIRST;
    part->keypoints = some_columns(people, 0, KEYPOINT_COLUMNS);
    part->boxes = some_columns(people, KEYPOINT_COLUMNS, 4);
    part->scores = some_columns(people, KEYPOINT_COLUMNS + 4, 1);
  } else {
    return false;
  }
  layout->part_count = 1;
  layout->keypoints_y_first = true;
  layout->convention = &CONVENTION;
  head->class_count = 1;
  head->keypoint_count = KEYPOINTS;
  head->keypoint_fields = 3;
  head->in_pixels = head->keypoints_in_pixels = VISION_NO;
  return true;
}
