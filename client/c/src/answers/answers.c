// The latest run's outputs as classes, objects and class maps. The rules are those of native/vision.
#include "answers/answers.h"

#include <string.h>

#include "error.h"
#include "runs/executor.h"

void answers_clear(Answers *answers) {
  free(answers->outputs);
  free(answers->detections);
  free(answers->scratch);
  *answers = (Answers){0};
}

// The daemon settles only the first signature's head. The outputs of the others speak for themselves.
static const Head *head_of(const tensord_executor *executor) {
  static const Head UNSETTLED = {.refusal = "", .label_fault = ""};
  return executor->signature_index ? &UNSETTLED : &executor->model->description.head;
}

static vision_image image_of(const Picture *picture) {
  vision_image image = {0};
  vision_error no_picture;
  if (picture->port) {
    vision_tensor input = vision_tensor_of(picture->port, &picture->shape);
    vision_image_of(&input, &image, &no_picture);
  }
  return image;
}

static const vision_placement *placement_of(const tensord_executor *executor) {
  return executor->picture.from_frame ? &executor->picture.placement : NULL;
}

// Points `answers` at the latest run's outputs, with enough memory to read them.
static tensord_status begin_reading(tensord_executor *executor) {
  TRY(executor_check_has_run(executor));
  Answers *answers = &executor->answers;
  size_t count = executor->signature->output_count;
  if (!answers->outputs && !(answers->outputs = calloc(count + 1, sizeof *answers->outputs))) {
    return FAIL_NO_MEMORY();
  }
  for (size_t index = 0; index < count; index++) {
    const PortBuffer *output = &executor->outputs[index];
    answers->outputs[index] = vision_tensor_of(output->port, &output->shape);
    answers->outputs[index].data = buffer_view(output).data;
  }
  answers->run =
      (vision_run){image_of(&executor->picture), head_of(executor)->takes_size, count, answers->outputs};

  size_t needed = vision_scratch_bytes(&answers->run);
  if (needed > answers->scratch_bytes) {
    void *larger = realloc(answers->scratch, needed);
    if (!larger) return FAIL_NO_MEMORY();
    answers->scratch = larger;
    answers->scratch_bytes = needed;
  }
  return TENSORD_OK;
}

// A copy, in which this run's values may answer what is open.
static vision_head settled_head(const tensord_executor *executor) {
  vision_head head = head_of(executor)->settled;
  head.label_count = (uint32_t)executor->model->description.info.label_count;
  return head;
}

static tensord_status check_labels(const tensord_executor *executor) {
  const char *fault = head_of(executor)->label_fault;
  return *fault ? FAIL(TENSORD_INVALID_ARGUMENT, "%s", fault) : TENSORD_OK;
}

static const char *label_of(const tensord_executor *executor, uint32_t index) {
  const tensord_model_info *model = &executor->model->description.info;
  return index < model->label_count ? model->labels[index] : "";
}

tensord_status tensord_executor_top_k(tensord_executor *executor, tensord_classification *classes,
                                      size_t capacity, size_t *count) {
  REQUIRE(count);
  *count = 0;
  REQUIRE(classes);
  ENTER(executor);
  TRY(begin_reading(executor));
  Answers *answers = &executor->answers;
  vision_head head = settled_head(executor);
  if (!head.decoder) TRY(check_labels(executor));
  const vision_class *best;
  vision_error error;
  if (!vision_top_k(&head, &answers->run, answers->scratch, capacity, &best, count, &error)) {
    return vision_failure(&error);
  }
  for (size_t rank = 0; rank < *count; rank++) {
    classes[rank] =
        (tensord_classification){label_of(executor, best[rank].index), best[rank].index, best[rank].score};
  }
  return TENSORD_OK;
}

tensord_status tensord_executor_detections(tensord_executor *executor, double threshold, double iou,
                                           tensord_detection *detections, size_t capacity, size_t *count) {
  REQUIRE(count);
  *count = 0;
  REQUIRE(detections);
  vision_selection selection = {threshold, iou, .across_classes = false};
  vision_error error;
  if (!vision_check_selection(&selection, &error)) return vision_failure(&error);
  ENTER(executor);
  executor->picture.detection_count = 0;
  TRY(begin_reading(executor));
  Answers *answers = &executor->answers;
  answers->head = settled_head(executor);
  if (*head_of(executor)->refusal) return FAIL(TENSORD_UNSUPPORTED_MODEL, "%s", head_of(executor)->refusal);
  if (answers->head.task != VISION_CLASSIFY) TRY(check_labels(executor));
  if (!answers->detections &&
      !(answers->detections = calloc(VISION_MAX_DETECTIONS, sizeof *answers->detections))) {
    return FAIL_NO_MEMORY();
  }
  if (!vision_detect(&answers->head, &answers->run, placement_of(executor), &selection, answers->scratch,
                     answers->detections, capacity, count, &error)) {
    return vision_failure(&error);
  }
  for (size_t nth = 0; nth < *count; nth++) {
    const vision_detection *found = &answers->detections[nth];
    detections[nth] =
        (tensord_detection){label_of(executor, found->index), found->index, found->score, box_of(found->box)};
  }
  executor->picture.detection_count = *count;
  return TENSORD_OK;
}

static tensord_status find_detection(tensord_executor *executor, size_t nth, const vision_detection **found) {
  TRY(begin_reading(executor));
  if (nth >= executor->picture.detection_count) {
    return FAIL(TENSORD_INVALID_STATE,
                "there is no object %zu: tensord_executor_detections has given %zu of this run", nth,
                executor->picture.detection_count);
  }
  *found = &executor->answers.detections[nth];
  return TENSORD_OK;
}

tensord_status tensord_executor_keypoints(tensord_executor *executor, size_t nth, tensord_keypoint *keypoints,
                                          size_t capacity, size_t *count) {
  REQUIRE(count);
  *count = 0;
  REQUIRE(keypoints);
  ENTER(executor);
  const vision_detection *found;
  TRY(find_detection(executor, nth, &found));
  const Answers *answers = &executor->answers;
  if (!answers->head.keypoint_count) return TENSORD_OK;
  vision_keypoint points[VISION_MAX_KEYPOINTS];
  vision_error error;
  if (!vision_keypoints(&answers->head, &answers->run, placement_of(executor), found, points, &error)) {
    return vision_failure(&error);
  }
  for (; *count < capacity && *count < answers->head.keypoint_count; ++*count) {
    keypoints[*count] = (tensord_keypoint){points[*count].x, points[*count].y, points[*count].score};
  }
  return TENSORD_OK;
}

static tensord_status check_room(const char *what, int32_t width, int32_t height, size_t capacity) {
  if ((size_t)width * (size_t)height <= capacity) return TENSORD_OK;
  return FAIL(TENSORD_BUFFER_TOO_SMALL, "the %s has %dx%d pixels, but there is room for %zu", what, width,
              height, capacity);
}

tensord_status tensord_executor_mask(tensord_executor *executor, size_t nth, uint8_t *mask, size_t nbytes) {
  REQUIRE(mask);
  ENTER(executor);
  const vision_detection *found;
  TRY(find_detection(executor, nth, &found));
  TRY(check_room("box", found->box.x1 - found->box.x0, found->box.y1 - found->box.y0, nbytes));
  const Answers *answers = &executor->answers;
  vision_error error;
  bool done = vision_mask(&answers->head, &answers->run, placement_of(executor), found, answers->scratch,
                          mask, &error);
  return done ? TENSORD_OK : vision_failure(&error);
}

// Without a frame, the input stands for one.
static vision_placement whole_placement(const tensord_executor *executor) {
  if (executor->picture.from_frame) return executor->picture.placement;
  vision_image image = image_of(&executor->picture);
  vision_box whole = {0, 0, image.width, image.height};
  return (vision_placement){image.width, image.height, whole, whole};
}

tensord_status tensord_executor_class_map(tensord_executor *executor, int32_t *classes, size_t capacity) {
  REQUIRE(classes);
  ENTER(executor);
  TRY(begin_reading(executor));
  vision_placement placement = whole_placement(executor);
  TRY(check_room("frame", placement.frame_width, placement.frame_height, capacity));
  vision_head head = settled_head(executor);
  vision_error error;
  bool done = vision_class_map(&head, &executor->answers.run, &placement, classes, &error);
  return done ? TENSORD_OK : vision_failure(&error);
}

tensord_status tensord_executor_get_placement(tensord_executor *executor, tensord_box *source,
                                              tensord_box *target) {
  REQUIRE(source);
  REQUIRE(target);
  ENTER(executor);
  TRY(executor_check_has_run(executor));
  vision_placement placement = whole_placement(executor);
  if (!placement.frame_width) return FAIL(TENSORD_INVALID_STATE, "the latest run had no picture");
  *source = box_of(placement.source);
  *target = box_of(placement.target);
  return TENSORD_OK;
}
