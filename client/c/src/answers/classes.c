// The best classes of a classifier.
#include <math.h>
#include <strings.h>

#include "answers/outputs.h"
#include "error.h"
#include "tensor.h"

// TensorFlow's ImageNet models put a background class before the thousand.
enum { IMAGENET_WITH_BACKGROUND = 1001 };

static bool is_row_of_scores(const Output *output) {
  const tensord_shape *shape = &output->tensor.shape;
  size_t longest = 1;
  for (uint32_t axis = 0; axis < shape->rank; axis++) {
    if ((size_t)shape->sizes[axis] > longest) longest = (size_t)shape->sizes[axis];
  }
  tensord_dtype dtype = output->tensor.dtype;
  return output->count == longest &&
         (dtype_is_float(dtype) || (dtype_is_real(dtype) && output->port->quantization));
}

static bool is_background(const char *label) {
  static const char WORD[] = "background";
  label += strspn(label, "_");
  if (strncasecmp(label, WORD, strlen(WORD))) return false;
  label += strlen(WORD);
  return !label[strspn(label, "_")];
}

// What to add to a class to get its label. Label files disagree on whether to list a background class.
static tensord_status align_labels(const tensord_model_info *model, size_t classes, int *shift) {
  size_t labels = model->label_count;
  if (!labels || labels == classes) {
    *shift = 0;
  } else if (labels == classes + 1 && is_background(model->labels[0])) {
    *shift = 1;
  } else if (labels == classes - 1 && classes == IMAGENET_WITH_BACKGROUND) {
    *shift = -1;
  } else {
    return FAIL(
        TENSORD_INVALID_ARGUMENT,
        "the model has %zu classes, but there are %zu labels; use the labels that it was trained with",
        classes, labels);
  }
  return TENSORD_OK;
}

static const char *label_of(const tensord_model_info *model, uint32_t index, int shift) {
  int64_t position = (int64_t)index + shift;
  return !model->label_count ? "" : position < 0 ? "background" : model->labels[position];
}

static void softmax(float *values, size_t count) {
  // A lone logit is that of "yes" against a "no" at zero.
  double largest = count == 1 ? 0 : values[0];
  for (size_t index = 0; index < count; index++) largest = fmax(largest, values[index]);
  double sum = count == 1 ? exp(-largest) : 0;
  for (size_t index = 0; index < count; index++) sum += exp(values[index] - largest);
  for (size_t index = 0; index < count; index++) values[index] = (float)(exp(values[index] - largest) / sum);
}

tensord_status tensord_executor_top_k(tensord_executor *executor, tensord_classification *classes,
                                      size_t capacity, size_t *count) {
  REQUIRE(count);
  *count = 0;
  REQUIRE(classes);
  ENTER(executor);
  TRY(executor_check_has_run(executor));
  Output output = executor->signature->output_count == 1 ? output_of(executor, 0) : (Output){0};
  if (!is_row_of_scores(&output)) {
    return outputs_refuse(executor, "top_k needs one output with a score for each class");
  }

  const tensord_model_info *model = &executor->model->description.info;
  SCOPED_HEAP float *scores = calloc(output.count, sizeof *scores);
  SCOPED_HEAP Ranked *order = calloc(output.count, sizeof *order);
  if (!scores || !order) return FAIL_NO_MEMORY();
  int shift;
  TRY(output_reals(&output, output.count, scores));
  TRY(align_labels(model, output.count, &shift));
  for (uint32_t index = 0; index < output.count; index++) order[index] = (Ranked){scores[index], index};
  rank(order, output.count);
  if (!output_are_probabilities(&output, scores, output.count)) softmax(scores, output.count);

  for (; *count < capacity && *count < output.count; ++*count) {
    uint32_t index = order[*count].index;
    classes[*count] =
        (tensord_classification){label_of(model, index, shift), index, clip_to_unit(scores[index])};
  }
  return TENSORD_OK;
}
