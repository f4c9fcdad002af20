#include "model/model.h"

#include <inttypes.h>
#include <stdlib.h>

OH_NNModel *OH_NNModel_Construct(void) {
  return duplicate(&(OH_NNModel){.references = 1}, 1, sizeof(OH_NNModel));
}

OH_NNModel *hold_model(const OH_NNModel *model) {
  OH_NNModel *held = (OH_NNModel *)model;
  held->references++;
  return held;
}

void OH_NNModel_Destroy(OH_NNModel **model) {
  if (!model || !*model) {
    return;
  }
  OH_NNModel *self = *model;
  *model = NULL;
  if (--self->references) {
    return;
  }
  for (uint32_t i = 0; i < self->tensor_count; i++) {
    free(self->tensors[i].description.name);
    free(self->tensors[i].data);
    free_quantization(&self->tensors[i].quantization);
  }
  for (uint32_t i = 0; i < self->operation_count; i++) {
    free(self->operations[i].inputs.data);
    free(self->operations[i].outputs.data);
  }
  free(self->tensors);
  free(self->operations);
  free(self->inputs.data);
  free(self->outputs.data);
  free(self->supported);
  tensord_graph_close(self->graph);
  free(self);
}

static OH_NN_ReturnCode check_unfinished(const OH_NNModel *model) {
  return model->graph ? FORBIDDEN("the model is finished and cannot change; construct another")
                      : OH_NN_SUCCESS;
}

static OH_NN_ReturnCode check_index(const OH_NNModel *model, uint32_t index) {
  if (index >= model->tensor_count) {
    return INVALID("there is no tensor %" PRIu32 "; the model has %" PRIu32, index, model->tensor_count);
  }
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode tensor_to_change(OH_NNModel *model, uint32_t index, Tensor **tensor) {
  TRY(check_unfinished(model));
  TRY(check_index(model, index));
  *tensor = &model->tensors[index];
  return OH_NN_SUCCESS;
}

// `items` with room for one more, or NULL, which leaves them as they were.
static void *with_room(void *items, uint32_t count, uint32_t *capacity, size_t size) {
  if (count < *capacity) {
    return items;
  }
  void *larger = count < INT32_MAX ? reallocarray(items, 2 * count + 1, size) : NULL;
  *capacity = larger ? 2 * count + 1 : *capacity;
  return larger;
}

// The zeroed place of the next tensor. It is the model's once tensor_count says so.
static OH_NN_ReturnCode next_tensor(OH_NNModel *model, Tensor **tensor) {
  TRY(check_unfinished(model));
  Tensor *tensors = with_room(model->tensors, model->tensor_count, &model->tensor_capacity, sizeof *tensors);
  if (!tensors) {
    return NO_MEMORY();
  }
  model->tensors = tensors;
  *tensor = &tensors[model->tensor_count];
  **tensor = (Tensor){0};
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNModel_AddTensorToModel(OH_NNModel *model, const NN_TensorDesc *tensorDesc) {
  REQUIRE(model != NULL && tensorDesc != NULL);
  Tensor *tensor;
  TRY(next_tensor(model, &tensor));
  TRY(check_shape(&tensorDesc->shape, tensorDesc->type));
  TRY(copy_description(&tensor->description, tensorDesc));
  model->tensor_count++;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNModel_AddTensor(OH_NNModel *model, const OH_NN_Tensor *tensor) {
  REQUIRE(model != NULL && tensor != NULL);
  Tensor *added;
  TRY(next_tensor(model, &added));
  REQUIRE(is_tensor_type(tensor->type));
  TRY(describe_tensor(tensor, &added->description));
  if (tensor->quantParam) {
    TRY(quantize_like_api9(&added->quantization, tensor->quantParam));
  }
  added->type = tensor->type;
  model->tensor_count++;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNModel_SetTensorData(OH_NNModel *model, uint32_t index, const void *dataBuffer,
                                          size_t length) {
  REQUIRE(model != NULL && dataBuffer != NULL && length > 0);
  Tensor *tensor;
  TRY(tensor_to_change(model, index, &tensor));
  const NN_TensorDesc *description = &tensor->description;
  if (tensor->data) {
    return INVALID("tensor %" PRIu32 " already has its data", index);
  }
  if (is_dynamic(&description->shape)) {
    return FORBIDDEN("tensor %" PRIu32 " has the dynamic shape %s, so it cannot be a constant", index,
                     shape_text(&description->shape).text);
  }
  size_t wanted = byte_size(&description->shape, description->type);
  if (length != wanted) {
    return INVALID("tensor %" PRIu32 " is %s of the shape %s, so its data take %zu bytes, not %zu", index,
                   type_name(description->type), shape_text(&description->shape).text, wanted, length);
  }
  tensor->data = duplicate(dataBuffer, length, 1);
  return tensor->data ? OH_NN_SUCCESS : OH_NN_MEMORY_ERROR;
}

OH_NN_ReturnCode OH_NNModel_SetTensorQuantParams(OH_NNModel *model, uint32_t index,
                                                 NN_QuantParam *quantParam) {
  REQUIRE(model != NULL && quantParam != NULL);
  Tensor *tensor;
  TRY(tensor_to_change(model, index, &tensor));
  return quantize_like(&tensor->quantization, quantParam);
}

OH_NN_ReturnCode OH_NNModel_SetTensorType(OH_NNModel *model, uint32_t index, OH_NN_TensorType tensorType) {
  REQUIRE(model != NULL && is_tensor_type(tensorType));
  Tensor *tensor;
  TRY(tensor_to_change(model, index, &tensor));
  tensor->type = tensorType;
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode check_indices(const OH_NNModel *model, const OH_NN_UInt32Array *indices) {
  if ((indices->data == NULL) != (indices->size == 0)) {
    return INVALID("an OH_NN_UInt32Array has both data and a size, or is {NULL, 0}");
  }
  for (uint32_t i = 0; i < indices->size; i++) {
    TRY(check_index(model, indices->data[i]));
  }
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode check_operands(const OH_NNModel *model, const OH_NN_UInt32Array *indices,
                                       const char *role) {
  if (indices->size == 0 || indices->size > MAX_PORTS) {
    return INVALID("there must be 1 to %d %s, not %" PRIu32, MAX_PORTS, role, indices->size);
  }
  TRY(check_indices(model, indices));
  for (uint32_t i = 0; i < indices->size; i++) {
    if (model->tensors[indices->data[i]].type != OH_NN_TENSOR) {
      return INVALID("tensor %" PRIu32 " is an attribute, so it cannot be among the %s", indices->data[i],
                     role);
    }
  }
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode check_inputs_and_outputs(const OH_NNModel *model, const OH_NN_UInt32Array *inputs,
                                                 const OH_NN_UInt32Array *outputs) {
  TRY(check_operands(model, inputs, "inputs"));
  TRY(check_operands(model, outputs, "outputs"));
  for (uint32_t i = 0; i < inputs->size; i++) {
    for (uint32_t j = 0; j < outputs->size; j++) {
      if (inputs->data[i] == outputs->data[j]) {
        return INVALID("tensor %" PRIu32 " cannot be both an input and an output", inputs->data[i]);
      }
    }
  }
  return OH_NN_SUCCESS;
}

// Replaces the caller's arrays in `inputs` and `outputs` with copies, or on failure with empty ones.
static OH_NN_ReturnCode own_indices(OH_NN_UInt32Array *inputs, OH_NN_UInt32Array *outputs) {
  inputs->data = duplicate(inputs->data, inputs->size, sizeof *inputs->data);
  outputs->data = duplicate(outputs->data, outputs->size, sizeof *outputs->data);
  if (inputs->data && outputs->data) {
    return OH_NN_SUCCESS;
  }
  free(inputs->data);
  free(outputs->data);
  *inputs = *outputs = (OH_NN_UInt32Array){0};
  return OH_NN_MEMORY_ERROR;
}

OH_NN_ReturnCode OH_NNModel_AddOperation(OH_NNModel *model, OH_NN_OperationType op,
                                         const OH_NN_UInt32Array *paramIndices,
                                         const OH_NN_UInt32Array *inputIndices,
                                         const OH_NN_UInt32Array *outputIndices) {
  REQUIRE(model != NULL && paramIndices != NULL && inputIndices != NULL && outputIndices != NULL);
  TRY(check_unfinished(model));
  TRY(check_inputs_and_outputs(model, inputIndices, outputIndices));
  TRY(check_indices(model, paramIndices));
  Operation operation = {.type = op, .inputs = *inputIndices, .outputs = *outputIndices};
  TRY(check_operation(model, &operation, paramIndices));
  Operation *operations =
      with_room(model->operations, model->operation_count, &model->operation_capacity, sizeof operation);
  if (!operations) {
    return NO_MEMORY();
  }
  model->operations = operations;
  TRY(own_indices(&operation.inputs, &operation.outputs));
  operations[model->operation_count++] = operation;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNModel_SpecifyInputsAndOutputs(OH_NNModel *model, const OH_NN_UInt32Array *inputIndices,
                                                    const OH_NN_UInt32Array *outputIndices) {
  REQUIRE(model != NULL && inputIndices != NULL && outputIndices != NULL);
  TRY(check_unfinished(model));
  if (model->inputs.size) {
    return FORBIDDEN("the model's inputs and outputs are already specified");
  }
  TRY(check_inputs_and_outputs(model, inputIndices, outputIndices));
  model->inputs = *inputIndices;
  model->outputs = *outputIndices;
  return own_indices(&model->inputs, &model->outputs);
}

OH_NN_ReturnCode OH_NNModel_Finish(OH_NNModel *model) {
  REQUIRE(model != NULL);
  TRY(check_unfinished(model));
  if (!model->operation_count) {
    return FORBIDDEN("cannot finish a model that has no operations");
  }
  if (!model->inputs.size) {
    return FORBIDDEN("cannot finish the model before OH_NNModel_SpecifyInputsAndOutputs");
  }
  TRY(check_formats(model));
  TRY(make_graph(model, &model->graph));
  for (uint32_t i = 0; i < model->tensor_count; i++) {
    free(model->tensors[i].data);
    model->tensors[i].data = NULL;
  }
  return OH_NN_SUCCESS;
}
