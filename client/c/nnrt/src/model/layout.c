// Refuses a model whose tensors have a format that its operations would read otherwise.
//
// Programs seldom give every tensor a format. So images that operations pass on without moving their axes
// form a group, and one format holds for the whole group: an input marked NCHW is still NCHW behind a RELU.

#include <inttypes.h>
#include <stdlib.h>

#include "model/catalog.h"
#include "model/model.h"

typedef struct Group {
  uint32_t parent;  // The tensor's own index, if it stands for its group.
  // Of one that stands for its group: a member with each format, or NULL.
  const Tensor *channels_first, *channels_last;
} Group;

static OH_NN_Format format_needed_by(OH_NN_OperationType type) {
  switch (type) {
    case OH_NN_OPS_AVG_POOL:
    case OH_NN_OPS_BATCH_NORM:
    case OH_NN_OPS_BATCH_TO_SPACE_ND:
    case OH_NN_OPS_BIAS_ADD:
    case OH_NN_OPS_CONV2D:
    case OH_NN_OPS_CONV2D_TRANSPOSE:
    case OH_NN_OPS_DEPTHWISE_CONV2D_NATIVE:
    case OH_NN_OPS_DEPTH_TO_SPACE:
    case OH_NN_OPS_LRN:
    case OH_NN_OPS_MAX_POOL:
    case OH_NN_OPS_PRELU:
    case OH_NN_OPS_RESIZE_BILINEAR:
    case OH_NN_OPS_SPACE_TO_BATCH_ND:
    case OH_NN_OPS_SPACE_TO_DEPTH: return OH_NN_FORMAT_NHWC;
    case OH_NN_OPS_INSTANCE_NORM: return OH_NN_FORMAT_NCHW;
    default: return OH_NN_FORMAT_NONE;
  }
}

static bool is_image(const OH_NNModel *model, uint32_t index) {
  return model->tensors[index].description.shape.rank == 4;
}

static Group *group_of(Group *groups, uint32_t index) {
  while (groups[index].parent != index) {
    groups[index].parent = groups[groups[index].parent].parent;
    index = groups[index].parent;
  }
  return &groups[index];
}

// Joins the operation's images, and returns the index of one. UINT32_MAX if it has none.
static uint32_t join_images(const OH_NNModel *model, const Operation *operation, Group *groups) {
  uint32_t first = UINT32_MAX;
  for (uint32_t i = 0; i < operation->inputs.size + operation->outputs.size; i++) {
    uint32_t count = operation->inputs.size;
    uint32_t index = i < count ? operation->inputs.data[i] : operation->outputs.data[i - count];
    if (is_image(model, index)) {
      first = first == UINT32_MAX ? index : first;
      uint32_t root = group_of(groups, first)->parent;
      group_of(groups, index)->parent = root;
    }
  }
  return first;
}

static void form_groups(const OH_NNModel *model, Group *groups) {
  for (uint32_t i = 0; i < model->tensor_count; i++) {
    groups[i].parent = i;
  }
  for (uint32_t i = 0; i < model->operation_count; i++) {
    OH_NN_OperationType type = model->operations[i].type;
    if (type != OH_NN_OPS_TRANSPOSE && type != OH_NN_OPS_RESHAPE) {
      join_images(model, &model->operations[i], groups);
    }
  }
  for (uint32_t i = 0; i < model->tensor_count; i++) {
    const Tensor *tensor = &model->tensors[i];
    if (tensor->description.format == OH_NN_FORMAT_NCHW) {
      group_of(groups, i)->channels_first = tensor;
    } else if (tensor->description.format == OH_NN_FORMAT_NHWC) {
      group_of(groups, i)->channels_last = tensor;
    }
  }
}

static OH_NN_ReturnCode check_operation_format(const OH_NNModel *model, uint32_t index, Group *groups) {
  const Operation *operation = &model->operations[index];
  OH_NN_Format needed = format_needed_by(operation->type);
  uint32_t image = needed == OH_NN_FORMAT_NONE ? UINT32_MAX : join_images(model, operation, groups);
  if (image == UINT32_MAX) {
    return OH_NN_SUCCESS;
  }
  bool last = needed == OH_NN_FORMAT_NHWC;
  const Tensor *other =
      last ? group_of(groups, image)->channels_first : group_of(groups, image)->channels_last;
  if (!other) {
    return OH_NN_SUCCESS;
  }
  return INVALID("operation %" PRIu32
                 " (%s) computes in %s, but tensor %td is %s; put a TRANSPOSE between them",
                 index, signature_of(operation->type)->name, last ? "NHWC" : "NCHW", other - model->tensors,
                 last ? "NCHW" : "NHWC");
}

OH_NN_ReturnCode check_formats(const OH_NNModel *model) {
  Group *groups = allocate(model->tensor_count, sizeof *groups);
  if (!groups) {
    return OH_NN_MEMORY_ERROR;
  }
  form_groups(model, groups);
  OH_NN_ReturnCode code = OH_NN_SUCCESS;
  for (uint32_t i = 0; code == OH_NN_SUCCESS && i < model->operation_count; i++) {
    code = check_operation_format(model, i, groups);
  }
  free(groups);
  return code;
}
