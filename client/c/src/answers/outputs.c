#include "answers/outputs.h"

#include <float.h>
#include <math.h>

#include "error.h"
#include "tensor.h"

static const tensord_quantization *quantization_of(const tensord_port *port) {
  return dtype_is_float(port->dtype) ? NULL : port->quantization;
}

Output output_of(const tensord_executor *executor, size_t index) {
  const Binding *binding = &executor->outputs[index];
  const tensord_quantization *quantization = quantization_of(binding->port);
  tensord_tensor tensor = binding_view(binding);
  return (Output){
      .port = binding->port,
      .tensor = tensor,
      .count = tensor.nbytes / tensord_dtype_size(tensor.dtype),
      .step = quantization && quantization->count == 1 ? quantization->scales[0] : 0,
  };
}

// How many elements in a row share a scale.
static tensord_status find_run_length(const Output *output, size_t *length) {
  const tensord_quantization *quantization = output->port->quantization;
  const tensord_shape *shape = &output->tensor.shape;
  int64_t axis = (int64_t)quantization->axis + (quantization->axis < 0 ? shape->rank : 0);
  if (axis < 0 || axis >= shape->rank || (size_t)shape->sizes[axis] != quantization->count) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "%zu scales along axis %d do not fit the shape %s",
                quantization->count, quantization->axis, shape_text(shape).text);
  }
  for (*length = 1; ++axis < shape->rank;) *length *= (size_t)shape->sizes[axis];
  return TENSORD_OK;
}

tensord_status output_reals(const Output *output, size_t count, float *values) {
  const tensord_quantization *quantization = quantization_of(output->port);
  size_t run_length = 0;
  if (quantization && quantization->count > 1) TRY(find_run_length(output, &run_length));
  for (size_t index = 0; index < count; index++) {
    double value = element_at(output->tensor.dtype, output->tensor.data, index);
    if (run_length) {
      size_t channel = index / run_length % quantization->count;
      value = (value - (double)quantization->zero_points[channel]) * quantization->scales[channel];
    } else if (quantization) {
      value = ((float)value - (float)quantization->zero_points[0]) * (float)output->step;
    }
    if (!(fabs(value) <= FLT_MAX)) {
      return FAIL(
          TENSORD_RUN_FAILED,
          "output '%s' holds NaN or infinity, so this run has no answer; check the input's mean and scale",
          output->port->name);
    }
    values[index] = (float)value;
  }
  return TENSORD_OK;
}

bool output_are_probabilities(const Output *output, const float *values, size_t count) {
  double slack = fmin(output->step, 0.02) + 1e-3;
  for (size_t index = 0; index < count; index++) {
    if (values[index] < (float)-slack || values[index] > (float)(1 + slack)) return false;
  }
  return true;
}

tensord_status outputs_refuse(const tensord_executor *executor, const char *needs) {
  error_record("%s, but the model gives", needs);
  for (size_t index = 0; index < executor->signature->output_count; index++) {
    const Binding *output = &executor->outputs[index];
    error_record("%s%s '%s' %s", tensord_last_error(), index ? "," : "", output->port->name,
                 shape_text(&output->shape).text);
  }
  return FAIL(TENSORD_UNSUPPORTED_MODEL, "%s; read the outputs directly", tensord_last_error());
}

static int compare_ranked(const void *left, const void *right) {
  const Ranked *first = left, *second = right;
  if (first->value != second->value) return first->value > second->value ? -1 : 1;
  return first->index < second->index ? -1 : 1;
}

void rank(Ranked *entries, size_t count) { qsort(entries, count, sizeof *entries, compare_ranked); }
