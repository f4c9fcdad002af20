// Turns a recorded model into libtensord's graph. Tensors and operations keep their numbers, so that the
// daemon's messages name the right ones.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/catalog.h"
#include "model/model.h"

enum { MAX_NAME_LENGTH = 1024, NO_AXIS = INT32_MAX };

static bool is_plain_name(const char *name) {
  if (!name || !*name || strlen(name) > MAX_NAME_LENGTH) {
    return false;
  }
  while (*name >= ' ' && *name <= '~') {
    name++;
  }
  return !*name;
}

static bool names_another(const OH_NNModel *model, const OH_NN_UInt32Array *ports, uint32_t index) {
  const char *name = model->tensors[index].description.name;
  for (uint32_t i = 0; i < ports->size; i++) {
    const char *other = model->tensors[ports->data[i]].description.name;
    if (ports->data[i] != index && other && !strcmp(other, name)) {
      return true;
    }
  }
  return false;
}

// NNRt takes any name, such as one left in a description that is used again. A graph's ports must differ.
static const char *usable_name(const OH_NNModel *model, uint32_t index) {
  const char *name = model->tensors[index].description.name;
  bool usable = is_plain_name(name) && !names_another(model, &model->inputs, index) &&
                !names_another(model, &model->outputs, index);
  return usable ? name : NULL;
}

// NNRt's per-channel parameters name no axis. This notes the one that each tensor's use implies.
static void note_channel_axes(const OH_NNModel *model, const Operation *operation, int32_t *axes) {
  const uint32_t *inputs = operation->inputs.data;
  const Tensor *attribute;
  switch (operation->type) {
    case OH_NN_OPS_CONV2D:
    case OH_NN_OPS_CONV2D_TRANSPOSE:
    case OH_NN_OPS_DEPTHWISE_CONV2D_NATIVE:
    case OH_NN_OPS_FULL_CONNECTION: axes[inputs[1]] = 0; break;
    case OH_NN_OPS_MATMUL:
      attribute = find_attribute(model, operation, OH_NN_MATMUL_TRANSPOSE_B);
      axes[inputs[1]] = attribute && *(const uint8_t *)attribute->data ? -2 : -1;
      break;
    case OH_NN_OPS_QUANT_DTYPE_CAST:
      if ((attribute = find_attribute(model, operation, OH_NN_QUANT_DTYPE_CAST_AXIS))) {
        int64_t axis = *(const int64_t *)attribute->data;
        if (axis >= -TENSORD_MAX_RANK && axis < TENSORD_MAX_RANK) {
          axes[inputs[0]] = axes[operation->outputs.data[0]] = (int32_t)axis;
        }
      }
      break;
    default: break;
  }
}

// Without a hint, the channels of an NCHW image, or else the last axis that fits.
static int32_t channel_axis(const Tensor *tensor, int32_t hint) {
  const tensord_shape *shape = &tensor->description.shape;
  if (hint != NO_AXIS) {
    return hint < 0 ? hint + (int32_t)shape->rank : hint;
  }
  if (tensor->description.format == OH_NN_FORMAT_NCHW && shape->rank == 4) {
    return 1;
  }
  int32_t axis = shape->rank ? (int32_t)shape->rank - 1 : 0;
  while (axis > 0 && (size_t)shape->sizes[axis] != tensor->quantization.count) {
    axis--;
  }
  return axis;
}

// NNRt also lets floats carry parameters, where they mean nothing.
static bool is_quantized(const Tensor *tensor) {
  OH_NN_DataType type = tensor->description.type;
  return tensor->quantization.count &&
         (type == OH_NN_INT8 || type == OH_NN_UINT8 || type == OH_NN_INT16 || type == OH_NN_INT32);
}

static OH_NN_ReturnCode add_tensor(const OH_NNModel *model, uint32_t index, int32_t axis,
                                   tensord_graph *graph) {
  const Tensor *tensor = &model->tensors[index];
  const NN_TensorDesc *description = &tensor->description;
  TRY(from_status(tensord_graph_add_tensor(graph, (tensord_dtype)description->type, &description->shape,
                                           usable_name(model, index), NULL)));
  if (tensor->type != OH_NN_TENSOR) {
    return OH_NN_SUCCESS;
  }
  if (tensor->data) {
    size_t size = byte_size(&description->shape, description->type);
    TRY(from_status(tensord_graph_set_tensor_data(graph, index, tensor->data, size)));
  }
  if (!is_quantized(tensor)) {
    return OH_NN_SUCCESS;
  }
  tensord_quantization quantization = {
      .count = tensor->quantization.count,
      .scales = tensor->quantization.scales,
      .zero_points = tensor->quantization.zero_points,
      .num_bits = 8,  // The only count that NNRt has. To a wider type it leaves its whole range.
      .axis = channel_axis(tensor, axis),
  };
  return from_status(tensord_graph_set_tensor_quantization(graph, index, &quantization));
}

static OH_NN_ReturnCode add_operation(const OH_NNModel *model, uint32_t index, tensord_graph *graph) {
  const Operation *operation = &model->operations[index];
  const char *op = signature_of(operation->type)->name;
  TRY(from_status(tensord_graph_add_operation(graph, op, operation->inputs.data, operation->inputs.size,
                                              operation->outputs.data, operation->outputs.size, NULL)));
  for (uint32_t i = 0; i < operation->attribute_count; i++) {
    char name[32];
    snprintf(name, sizeof name, "%s", TAGS[operation->attributes[i].tag].name);
    for (char *at = name; *at; at++) {
      *at = *at >= 'A' && *at <= 'Z' ? (char)(*at - 'A' + 'a') : *at;  // tolower obeys the locale.
    }
    const Tensor *value = &model->tensors[operation->attributes[i].tensor];
    TRY(from_status(tensord_graph_set_attribute(graph, index, name, (tensord_dtype)value->description.type,
                                                value->data, element_count(&value->description.shape))));
  }
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode fill(const OH_NNModel *model, int32_t *axes, tensord_graph *graph) {
  for (uint32_t i = 0; i < model->tensor_count; i++) {
    axes[i] = NO_AXIS;
  }
  for (uint32_t i = 0; i < model->operation_count; i++) {
    note_channel_axes(model, &model->operations[i], axes);
  }
  for (uint32_t i = 0; i < model->tensor_count; i++) {
    TRY(add_tensor(model, i, axes[i], graph));
  }
  for (uint32_t i = 0; i < model->operation_count; i++) {
    TRY(add_operation(model, i, graph));
  }
  return from_status(tensord_graph_specify_inputs_and_outputs(graph, model->inputs.data, model->inputs.size,
                                                              model->outputs.data, model->outputs.size));
}

OH_NN_ReturnCode make_graph(const OH_NNModel *model, tensord_graph **graph) {
  TRY(from_status(tensord_graph_create(graph)));
  int32_t *axes = allocate(model->tensor_count, sizeof *axes);
  OH_NN_ReturnCode code = axes ? fill(model, axes, *graph) : OH_NN_MEMORY_ERROR;
  free(axes);
  if (code != OH_NN_SUCCESS) {
    tensord_graph_close(*graph);
    *graph = NULL;
  }
  return code;
}
