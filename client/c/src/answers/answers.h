// An executor's memory for reading its outputs with the vision library.
#ifndef TENSORD_ANSWERS_H
#define TENSORD_ANSWERS_H

#include "vision.h"

// Zeroed until the first reading. Its memory is kept, so that later readings allocate nothing.
typedef struct {
  vision_tensor *outputs;
  vision_detection *detections;
  void *scratch;
  size_t scratch_bytes;

  // Of the latest reading.
  vision_head head;
  vision_run run;
} Answers;

void answers_clear(Answers *answers);

#endif
