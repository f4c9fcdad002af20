// Reads random outputs with every decoder, and checks what is promised of the answers.
// Every buffer has exactly its size, so that a sanitizer sees any step outside it.
//
//   fuzz SEED ROUNDS    prints, for each decoder, how many runs gave an answer that was not empty
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vision.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define PICK(...) ((const int32_t[]){__VA_ARGS__}[below(COUNT_OF(((const int32_t[]){__VA_ARGS__})))])
#define CHECK(condition)                                                                   \
  do {                                                                                     \
    if (!(condition)) exit(printf("round %ld: %s fails\n", round_number, #condition) > 0); \
  } while (0)

enum { MAX_OUTPUTS = 8, MAX_SCALES = 512 };

static uint64_t state;
static long round_number;

static uint32_t below(size_t limit) {
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (uint32_t)((state >> 33) % limit);
}

typedef struct {
  vision_run run;
  vision_tensor outputs[MAX_OUTPUTS];
  double scales[MAX_SCALES];
  int64_t zero_points[MAX_SCALES];
} Case;

#define ADD(...) add(made, (const int32_t[]){__VA_ARGS__}, COUNT_OF(((const int32_t[]){__VA_ARGS__})))

static void add(Case *made, const int32_t *sizes, size_t rank) {
  static const char *const NAMES[] = {"", "y", "boxes", "scores", "labels", "dets", "detection_classes"};
  vision_tensor *output = &made->outputs[made->run.count++];
  *output = (vision_tensor){.name = NAMES[below(COUNT_OF(NAMES))], .rank = (uint32_t)rank};
  memcpy(output->sizes, sizes, rank * sizeof *sizes);
}

// A decoder for each form of draw_shapes.
static const vision_decoder FORMS[] = {
    VISION_SSD,          VISION_COUNT_FIRST, VISION_RFDETR,       VISION_BOXES,   VISION_FLAT_LIST,
    VISION_YOLOV9_SPLIT, VISION_NANODET,     VISION_YOLOV7_GRIDS, VISION_MOVENET, VISION_CLASS_MAP,
    VISION_YOLOV8,       VISION_YOLOV5,      VISION_YOLOV10};

// Shapes that are some family's, or nearly.
static void draw_shapes(Case *made, size_t form) {
  int32_t width = made->run.image.width, height = made->run.image.height, across[4], down[4], level[4];
  for (int index = 0; index < 4; index++) {
    across[index] = (width + (8 << index) - 1) / (8 << index);
    down[index] = (height + (8 << index) - 1) / (8 << index);
    level[index] = across[index] * down[index];
  }
  int32_t cells = level[0] + level[1] + level[2], classes = PICK(1, 1, 2, 3, 4, 20, 32),
          rows = PICK(0, 1, 4, 6, 100);
  int32_t masks = PICK(0, 0, 0, 4), fields = 4 + PICK(0, 1) + classes + PICK(0, 0, 0, 12, 51) + masks;
  switch (form) {
    case 0: ADD(1, rows, 4), ADD(1, rows), ADD(1, rows), ADD(1); return;
    case 1: ADD(1, 1), ADD(1, rows, 4), ADD(1, rows), ADD(1, rows); return;
    case 2: ADD(1, rows, 4), ADD(1, rows, classes); return;
    case 3: ADD(1, rows), ADD(1, rows, 4), ADD(1, rows); return;
    case 4: below(2) ? ADD(rows, 7) : ADD(1, classes); return;
    case 5: ADD(1, cells, PICK(64, 64, 4)), ADD(1, cells, classes); return;
    case 6:
      for (int index = 0; index < 3; index++) ADD(level[index], classes), ADD(level[index], 32);
      return;
    case 7:
      for (int index = 0; index < 3; index++) ADD(1, 3 * (5 + classes), down[index], across[index]);
      return;
    case 8: below(2) ? ADD(1, 1, 17, 3) : ADD(1, 6, 56); return;
    case 9: below(2) ? ADD(1, classes, down[0], across[0]) : ADD(1, height, width); return;
    case 10: ADD(1, fields, cells); break;
    case 11: ADD(1, PICK(cells, 3 * cells, cells + level[3]), PICK(fields, fields, classes + 32)); break;
    default: ADD(1, PICK(1, 100, 300), PICK(6, 6, 57, 4 + classes) + masks);
  }
  if (masks) below(2) ? ADD(1, masks, 2 * down[0], 2 * across[0]) : ADD(1, down[0], across[0], masks);
}

static void damage_shapes(Case *made) {
  vision_tensor *output = &made->outputs[below(made->run.count)], other = made->outputs[0];
  switch (below(4)) {
    case 0: output->sizes[below(output->rank)] = PICK(0, 1, 2, 4, 5, 7); break;
    case 1: output->rank = below(output->rank); break;
    case 2: made->run.count--; break;
    default: made->outputs[0] = *output, *output = other;
  }
}

static float draw_value(uint32_t kind) {
  static const float WILD[] = {NAN, INFINITY, -INFINITY, 3e38f, -3e38f, 1e10f, -1, 0x1p24f, 1e-40f};
  float fraction = (float)below(1000) / 999;
  if (kind > 4 && !below(kind == 5 ? 200 : 3)) return WILD[below(COUNT_OF(WILD))];
  return kind == 0 ? fraction * 40 : kind == 1 ? (float)below(2) : kind == 2 ? fraction * 8 - 4 : fraction;
}

// Tame values get past the checks that most random ones fail.
static void draw_values(Case *made, vision_tensor *output, bool tame) {
  static const size_t BYTES[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 8, 16};
  size_t count = 1;
  for (uint32_t axis = 0; axis < output->rank; axis++) count *= (size_t)output->sizes[axis];
  output->dtype = PICK(VISION_FLOAT32, VISION_FLOAT32, VISION_FLOAT32, VISION_FLOAT32, VISION_FLOAT32,
                       VISION_INT8, VISION_UINT8, (int32_t)(1 + below(VISION_COMPLEX128)));
  if (tame) output->dtype = VISION_FLOAT32;
  size_t nbytes = count * BYTES[output->dtype];
  uint8_t *data = malloc(nbytes);
  uint32_t kind = below(7), last = output->rank ? (uint32_t)output->sizes[output->rank - 1] : 1;
  if (tame) kind = last >= 4 && output->rank + (last == 7) == 3 ? 4 : PICK(1, 1, 3);
  for (size_t index = 0; index < (output->dtype == VISION_FLOAT32 ? count : nbytes); index++) {
    if (output->dtype != VISION_FLOAT32) {
      data[index] = (uint8_t)below(kind == 1 ? 2 : 256);
    } else if (kind == 4) {  // Sound corners, and then whole numbers, which pass for scores and for classes.
      ((float *)data)[index] = index % last < 4 ? (draw_value(3) + (index % last > 1)) / 2 : draw_value(1);
    } else {
      ((float *)data)[index] = draw_value(kind);
    }
  }
  output->data = data;
  if (below(4)) {
    output->scale_count = below(8) || !last || last > MAX_SCALES ? 1 : last;
    output->axis = PICK(-1, -1, -1, 0, 9);
    output->scales = made->scales;
    output->zero_points = made->zero_points;
  }
  output->logits = PICK(0, 0, 0, 1, 2);
  output->varies = !below(4);
}

// The daemon's settling travels over a socket, so a client must survive any.
static vision_head draw_head(void) {
  if (below(2)) return (vision_head){.decoder = below(2) ? below(VISION_ROTATED + 1) : 0};
  return (vision_head){
      below(VISION_ROTATED + 1),
      PICK(0, 0, 1, 2, 3, 4),
      PICK(0, 0, 0, 0, 1, 2, 3),
      PICK(0, 0, 2),
      PICK(0, 0, 0, 4, 17, -1),
      PICK(3, 3, 2, 0),
      0,
      below(3),
      below(3),
      below(3),
      below(3),
      below(3),
      below(3),
  };
}

static vision_placement draw_placement(const vision_image *image) {
  vision_tensor input = {
      .name = "x", .dtype = VISION_UINT8, .rank = 4, .sizes = {1, image->height, image->width, 3}};
  int32_t width = 1 + (int32_t)below(90), height = 1 + (int32_t)below(90);
  vision_box crop = {(int32_t)below((size_t)width), (int32_t)below((size_t)height), width, height};
  vision_plan plan;
  vision_error error;
  CHECK(vision_plan_frame(&input, &(vision_wishes){.fit = below(4)}, width, height, below(2) ? &crop : NULL,
                          &plan, &error));
  return plan.placement;
}

static void read_extras(const vision_head *head, const vision_run *run, const vision_placement *placement,
                        const vision_detection *found, void *scratch) {
  vision_error error;
  vision_keypoint *keypoints = malloc(head->keypoint_count * sizeof *keypoints);
  bool has_keypoints = vision_keypoints(head, run, placement, found, keypoints, &error);
  for (size_t index = 0; has_keypoints && index < head->keypoint_count; index++) {
    CHECK(isfinite(keypoints[index].x) && keypoints[index].score >= 0 && keypoints[index].score <= 1);
  }
  uint8_t *mask = malloc((size_t)(found->box.x1 - found->box.x0) * (size_t)(found->box.y1 - found->box.y0));
  vision_mask(head, run, placement, found, scratch, mask, &error);
  free(mask);
  free(keypoints);
}

// The decoder that gave some answer, or -1.
static int read_all(const vision_run *run, vision_head settled) {
  void *scratch = malloc(vision_scratch_bytes(run));
  vision_placement placement = draw_placement(&run->image);
  vision_box seen = placement.source;
  vision_error error;
  int answered = -1;

  vision_head head = settled;
  size_t capacity = PICK(0, 1, 8, 30), count;
  vision_detection *found = malloc(capacity * sizeof *found);
  vision_selection selection = {PICK(0, 1, 2, 4) / 4.0, PICK(0, 2, 4) / 4.0, below(2)};
  if (!vision_detect(&head, run, &placement, &selection, scratch, found, capacity, &count, &error)) {
    CHECK(!count && *error.code && *error.message);
  }
  for (const vision_detection *each = found; count && each < found + count; each++) {
    vision_box box = each->box;
    CHECK(seen.x0 <= box.x0 && box.x0 < box.x1 && box.x1 <= seen.x1);
    CHECK(seen.y0 <= box.y0 && box.y0 < box.y1 && box.y1 <= seen.y1);
    CHECK(each->score >= selection.threshold && each->score <= (each > found ? each[-1].score : 1));
    CHECK(!head.class_count || head.class_count == settled.class_count || each->index < head.class_count);
    read_extras(&head, run, &placement, each, scratch);
    answered = (int)head.decoder;
  }

  const vision_class *best;
  head = settled;
  if (vision_top_k(&head, run, scratch, PICK(1, 5, 5000), &best, &count, &error))
    answered = VISION_NO_DECODER;
  for (size_t rank = 0; rank < count; rank++) CHECK(best[rank].score >= 0 && best[rank].score <= 1);

  int32_t *classes = malloc((size_t)(placement.frame_width * placement.frame_height) * sizeof *classes);
  head = settled;
  if (vision_class_map(&head, run, &placement, classes, &error)) answered = VISION_CLASS_MAP;
  free(classes);
  free(found);
  free(scratch);
  return answered;
}

int main(int count, char **arguments) {
  if (count != 3) return 2;
  state = strtoull(arguments[1], NULL, 10);
  long answers[VISION_ROTATED] = {0};
  for (round_number = 0; round_number < atol(arguments[2]); round_number++) {
    static Case made;
    vision_image image = {PICK(2, 32, 33, 64, 96), PICK(2, 32, 50, 64), 3, below(2)};
    made.run = (vision_run){image, below(2), 0, made.outputs};
    double scale = (const double[]){1 / 255.0, 1 / 255.0, 0.05, 3, 1e-30, 1e300}[below(6)];
    int64_t zero_point = (const int64_t[]){-128, 0, 0, 300, INT64_MIN}[below(5)];
    for (size_t index = 0; index < MAX_SCALES; index++)
      made.scales[index] = scale, made.zero_points[index] = zero_point;
    size_t form = below(COUNT_OF(FORMS));
    draw_shapes(&made, form);
    if (!below(4)) damage_shapes(&made);

    vision_head settled = draw_head();
    if (!below(3)) settled.decoder = FORMS[form];
    vision_error error;
    if (below(2)) vision_recognize(&settled, &made.run, &error);  // By the shapes alone.
    vision_convention(&settled, &made.run);
    bool tame = !below(3);
    for (size_t index = 0; index < made.run.count; index++) draw_values(&made, &made.outputs[index], tame);
    int answered = read_all(&made.run, settled);
    if (answered >= 0) answers[answered]++;
    for (size_t index = 0; index < made.run.count; index++) free((void *)made.outputs[index].data);
  }
  for (size_t decoder = 0; decoder < VISION_ROTATED; decoder++) printf("%ld\n", answers[decoder]);
  return 0;
}
