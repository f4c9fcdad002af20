// How the library says no. Each of these fills in the error and returns false.
#ifndef VISION_REFUSAL_H
#define VISION_REFUSAL_H

#include "vision.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

#define INVALID(error, ...) (refuse(error, "invalid_argument", __VA_ARGS__), false)
#define UNSUPPORTED(error, ...) (refuse(error, "unsupported_model", __VA_ARGS__), false)
#define RUN_FAILED(error, ...) (refuse(error, "run_failed", __VA_ARGS__), false)

#define NOT_FINITE(error, tensor)                                                                           \
  RUN_FAILED(error,                                                                                         \
             "output '%.80s' holds NaN or infinity, so this run has no answer; check the input's mean and " \
             "scale",                                                                                       \
             (tensor)->name)

#define TAKES_NO_PICTURE(error) \
  UNSUPPORTED(error, "the model takes no picture, so it is no detector such as SSD or YOLO")

void refuse(vision_error *error, const char *code, const char *format, ...)
    __attribute__((format(printf, 3, 4), cold));

// What does not fit into the message is left out.
void append_text(vision_error *error, const char *format, ...) __attribute__((format(printf, 2, 3), cold));
void append_shape(vision_error *error, const vision_tensor *tensor);
void append_outputs(vision_error *error, const vision_run *run);

#endif
