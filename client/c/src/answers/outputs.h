// What the decoders share: outputs as real numbers, and checks against silent nonsense.
// Their arithmetic is that of client/tensord/_answers, in the same precision, so that both give the same
// answers.
#ifndef TENSORD_ANSWERS_OUTPUTS_H
#define TENSORD_ANSWERS_OUTPUTS_H

#include "runs/executor.h"

typedef struct {
  const tensord_port *port;
  tensord_tensor tensor;
  size_t count;  // Of its elements.
  double step;   // Between neighbouring values if it is quantized as a whole, or else 0.
} Output;

Output output_of(const tensord_executor *executor, size_t index);

// What the first `count` elements stand for. Refuses NaN and infinity.
tensord_status output_reals(const Output *output, size_t count, float *values);

bool output_are_probabilities(const Output *output, const float *values, size_t count);

// Fails with TENSORD_UNSUPPORTED_MODEL: `needs`, and then the outputs that the model gives.
tensord_status outputs_refuse(const tensord_executor *executor, const char *needs);

typedef struct {
  float value;
  uint32_t index;
} Ranked;

// By falling value, and equal values by rising index.
void rank(Ranked *entries, size_t count);

static inline float clip_to_unit(float value) { return value < 0 ? 0 : value > 1 ? 1 : value; }

#endif
