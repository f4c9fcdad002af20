// The rules for fitting a frame into a model's input, and for reading its outputs as classes, boxes,
// keypoints and masks. The daemon, libtensord and the Python client all use this one copy.
// docs/reference/vision.md states the rules.
//
// Nothing here allocates or keeps state, so any thread may call anything. Shapes must be true to the memory
// that they describe. Values may be anything. A function that returns false has filled in `error`.
//
// Python's binding parses this file without a preprocessor, so constants are enums.
#ifndef TENSORD_VISION_H
#define TENSORD_VISION_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef VISION_SHARED
#pragma GCC visibility push(default)
#endif

enum { VISION_MAX_RANK = 10, VISION_MAX_DETECTIONS = 1000, VISION_MAX_KEYPOINTS = 1024 };

typedef struct {
  const char *code;  // One of tensord's: "invalid_argument", "unsupported_model" or "run_failed".
  char message[1024];
} vision_error;

// The answer to a question about a model, which may still be open.
typedef enum { VISION_OPEN, VISION_NO, VISION_YES } vision_answer;

// ---- Tensors ----

// These have the numbers of tensord_dtype.
typedef enum {
  VISION_BOOL = 1,
  VISION_INT8,
  VISION_INT16,
  VISION_INT32,
  VISION_INT64,
  VISION_UINT8,
  VISION_UINT16,
  VISION_UINT32,
  VISION_UINT64,
  VISION_FLOAT16,
  VISION_FLOAT32,
  VISION_FLOAT64,
  VISION_COMPLEX64,
  VISION_COMPLEX128
} vision_dtype;

typedef struct {
  const char *name;
  const void *data;  // Dense and aligned to its dtype. NULL where only the shape is known.
  vision_dtype dtype;
  uint32_t rank;
  int32_t sizes[VISION_MAX_RANK];
  // real = scale * (stored - zero_point), with one scale, or one for each index along `axis`.
  size_t scale_count;
  const double *scales;
  const int64_t *zero_points;
  int32_t axis;

  // What the model's file tells of an output. Zero where it does not.
  vision_answer logits;  // Yes after a weighted sum, and no after a softmax or a sigmoid.
  double hidden_step;    // Of a float output that was quantized inside the model.
  bool varies;           // Its shape differs between runs, in more than the batch.
} vision_tensor;

// ---- From a frame to the input ----

typedef struct {
  int32_t x0, y0, x1, y1;  // End-exclusive.
} vision_box;

typedef struct {
  int32_t width, height, channels;
  bool channels_first;
} vision_image;

// Reads an input's shape as one image.
bool vision_image_of(const vision_tensor *input, vision_image *image, vision_error *error);

typedef enum { VISION_STRETCH, VISION_LETTERBOX, VISION_CENTER_CROP, VISION_TOP_LEFT } vision_fit;

// NULL past the last.
const char *vision_fit_name(vision_fit fit);

// How a model wants a picture. It gets (pixel - mean) * scale. A count is 0 if nobody has said.
typedef struct {
  vision_fit fit;
  uint8_t pad;
  bool bgr;
  size_t mean_count, scale_count;
  const double *mean, *scale;
  int32_t side;  // Of the picture, for an input of any size. Only a convention says it.
} vision_wishes;

// Which part of a frame went where in the input.
typedef struct {
  int32_t frame_width, frame_height;
  vision_box source, target;
} vision_placement;

// An element of the input is level * gain + bias, for a level from 0 to 255.
typedef struct {
  vision_image image;
  vision_placement placement;
  float gain[3], bias[3];
} vision_plan;

// A NULL `crop` is the whole frame.
bool vision_plan_frame(const vision_tensor *input, const vision_wishes *wishes, int32_t frame_width,
                       int32_t frame_height, const vision_box *crop, vision_plan *plan, vision_error *error);

// Whether this scale leaves an 8-bit input enough levels to show a picture. For an input without
// quantization, vision_plan_frame refuses one that does not.
bool vision_keeps_levels(const vision_tensor *input, const vision_wishes *wishes);

// ---- Heads: what a model's outputs mean ----

typedef enum {
  VISION_NO_DECODER,
  VISION_SSD,
  VISION_BOXES,
  VISION_COUNT_FIRST,
  VISION_FLAT_LIST,
  VISION_YOLOV5,
  VISION_YOLOV7_GRIDS,
  VISION_YOLOV8,
  VISION_YOLOV9_SPLIT,
  VISION_YOLOV10,
  VISION_YOLOX,
  VISION_NANODET,
  VISION_RTDETR,
  VISION_RFDETR,
  VISION_MOVENET,
  VISION_CLASS_MAP,
  VISION_ROTATED  // Known only in order to be refused.
} vision_decoder;

typedef enum { VISION_NO_TASK, VISION_CLASSIFY, VISION_DETECT, VISION_POSE, VISION_SEGMENT } vision_task;

// "" for none, and NULL past the last.
const char *vision_decoder_name(vision_decoder decoder);
const char *vision_task_name(vision_task task);

// The outputs of one run, or only their shapes.
typedef struct {
  vision_image image;  // Zero if the model takes no picture.
  bool takes_size;     // A second input takes the picture's width and height.
  size_t count;
  const vision_tensor *outputs;
} vision_run;

// What is known about a head. Zero is "not known" in every field.
typedef struct {
  vision_decoder decoder;
  vision_task task;
  uint32_t label_count;      // How many names there are. It helps where shapes are ambiguous.
  uint32_t class_count;      // Where the outputs show it.
  uint32_t keypoint_count;   // Of each object.
  uint32_t keypoint_fields;  // 2 for x and y, or 3 with a score.
  double score_step;         // Between the scores that the model can give, if they are quantized.

  vision_answer logits;               // Whether scores have yet to go through a sigmoid or a softmax.
  vision_answer background;           // Whether class 0 stands for no object.
  vision_answer in_pixels;            // Whether boxes are in pixels, and not in fractions of the input.
  vision_answer keypoints_in_pixels;  // Some exports scale only their boxes.
  vision_answer swapped;              // Whether a list's scores and classes have changed places.
  vision_answer decoded;              // Whether a YOLOX export has added its grid itself.
} vision_head;

// Settles what is open in `head`, as far as these shapes and values tell, and leaves the rest as it is. It
// refuses outputs that cannot be read surely, but the head then still has what was found out.
bool vision_recognize(vision_head *head, const vision_run *run, vision_error *error);

// Whether the head's decoder is one for these shapes, even if it refuses them for another reason.
bool vision_fits(const vision_head *head, const vision_run *run);

// How the family of a recognised head is customarily fed. NULL if it has no custom.
const vision_wishes *vision_convention(const vision_head *head, const vision_run *run);

// ---- Reading outputs ----
//
// These call vision_recognize first, so `head` may have open questions, which this run's values then answer.

// The memory that any of them needs to work in, aligned as malloc's is.
size_t vision_scratch_bytes(const vision_run *run);

typedef struct {
  uint32_t index;
  float score;
} vision_class;

// The best `k` classes, best first, which it leaves in `scratch`. With two labels, a lone score is the
// second's.
bool vision_top_k(vision_head *head, const vision_run *run, void *scratch, size_t k,
                  const vision_class **classes, size_t *count, vision_error *error);

typedef struct {
  double threshold, iou;
  bool across_classes;  // Whether a box also gives way to a better one of another class.
} vision_selection;

bool vision_check_selection(const vision_selection *selection, vision_error *error);

typedef struct {
  uint32_t index;
  float score;
  float corners[4];  // x0, y0, x1, y1 in the frame, within what the model saw.
  vision_box box;    // Those in whole pixels. It is never empty.
  uint32_t row;      // Which of the head's predictions it is.
} vision_detection;

// At most `capacity` objects, best first. A NULL `placement`, here and below, takes the input for the frame.
bool vision_detect(vision_head *head, const vision_run *run, const vision_placement *placement,
                   const vision_selection *selection, void *scratch, vision_detection *detections,
                   size_t capacity, size_t *count, vision_error *error);

typedef struct {
  float x, y, score;
} vision_keypoint;

// These two take the head, the run and the placement as vision_detect left them.

// Fills in head->keypoint_count keypoints. One that is out of sight may lie outside the frame.
bool vision_keypoints(const vision_head *head, const vision_run *run, const vision_placement *placement,
                      const vision_detection *detection, vision_keypoint *keypoints, vision_error *error);

// Fills in 0 or 1 for each pixel of the detection's box, row by row. The head's task must be VISION_SEGMENT.
bool vision_mask(const vision_head *head, const vision_run *run, const vision_placement *placement,
                 const vision_detection *detection, void *scratch, uint8_t *mask, vision_error *error);

// Fills in the class of each pixel of the frame, row by row, and -1 where the model did not look.
bool vision_class_map(vision_head *head, const vision_run *run, const vision_placement *placement,
                      int32_t *classes, vision_error *error);

#ifdef VISION_SHARED
#pragma GCC visibility pop
#endif

#endif
