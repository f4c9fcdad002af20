// Running in the style of API 9, where ports are set one by one and stay set.

#include <string.h>

#include "run/executor.h"

// Takes over the binding's reference.
static void rebind(Port *port, Binding binding) {
  release_allocation(port->binding.allocation);
  port->binding = binding;
}

static void bind_locked(OH_NNExecutor *executor, Port *port, Binding binding) {
  pthread_mutex_lock(&executor->run_lock);
  rebind(port, binding);
  pthread_mutex_unlock(&executor->run_lock);
}

static void free_ports(Port *ports, size_t count) {
  for (size_t i = 0; i < count; i++) {
    rebind(&ports[i], (Binding){0});
    destroy_allocations(&ports[i], NULL);
  }
}

void free_bindings(OH_NNExecutor *executor) {
  free_ports(executor->inputs, executor->input_count);
  free_ports(executor->outputs, executor->output_count);
}

static OH_NN_ReturnCode input_shape(const OH_NNExecutor *executor, uint32_t index, const OH_NN_Tensor *tensor,
                                    size_t room, tensord_shape *shape) {
  if (tensor->type != OH_NN_TENSOR) {
    return INVALID("an input's type is OH_NN_TENSOR, not %d", (int)tensor->type);
  }
  NN_TensorDesc description;
  TRY(describe_tensor(tensor, &description));
  TRY(check_input(executor, index, &description, room));
  *shape = *shape_to_run(executor->inputs[index].spec, &description.shape);
  return OH_NN_SUCCESS;
}

static tensord_status copy_input(OH_NNExecutor *executor, size_t index, const void *data,
                                 const tensord_shape *shape) {
  size_t size = byte_size(shape, (OH_NN_DataType)executor->inputs[index].spec->dtype);
  return tensord_executor_set_input(executor->executor, index, data, size, shape);
}

OH_NN_ReturnCode OH_NNExecutor_SetInput(OH_NNExecutor *executor, uint32_t inputIndex,
                                        const OH_NN_Tensor *tensor, const void *dataBuffer, size_t length) {
  REQUIRE(executor != NULL && tensor != NULL && dataBuffer != NULL && length > 0);
  Binding binding = {.is_set = true};
  TRY(input_shape(executor, inputIndex, tensor, length, &binding.shape));
  pthread_mutex_lock(&executor->run_lock);
  tensord_status status = copy_input(executor, inputIndex, dataBuffer, &binding.shape);
  if (status == TENSORD_OK) {
    rebind(&executor->inputs[inputIndex], binding);
  }
  pthread_mutex_unlock(&executor->run_lock);
  return from_status(status);
}

OH_NN_ReturnCode OH_NNExecutor_SetOutput(OH_NNExecutor *executor, uint32_t outputIndex, void *dataBuffer,
                                         size_t length) {
  REQUIRE(executor != NULL && dataBuffer != NULL && length > 0);
  TRY(check_output(executor, outputIndex, length));
  bind_locked(executor, &executor->outputs[outputIndex],
              (Binding){.is_set = true, .buffer = dataBuffer, .length = length});
  return OH_NN_SUCCESS;
}

// A program can also fill an OH_NN_Memory with a buffer of its own, which is then copied.
static Binding binding_to(const OH_NN_Memory *memory) {
  Allocation *allocation = find_allocation(memory->data);
  return (Binding){.is_set = true,
                   .allocation = allocation,
                   .buffer = allocation ? NULL : memory->data,
                   .length = memory->length};
}

OH_NN_ReturnCode OH_NNExecutor_SetInputWithMemory(OH_NNExecutor *executor, uint32_t inputIndex,
                                                  const OH_NN_Tensor *tensor, const OH_NN_Memory *memory) {
  REQUIRE(executor != NULL && tensor != NULL && memory != NULL && memory->data != NULL);
  tensord_shape shape;
  TRY(input_shape(executor, inputIndex, tensor, memory->length, &shape));
  Binding binding = binding_to(memory);
  binding.shape = shape;
  bind_locked(executor, &executor->inputs[inputIndex], binding);
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNExecutor_SetOutputWithMemory(OH_NNExecutor *executor, uint32_t outputIndex,
                                                   const OH_NN_Memory *memory) {
  REQUIRE(executor != NULL && memory != NULL && memory->data != NULL && memory->length > 0);
  TRY(check_output(executor, outputIndex, memory->length));
  bind_locked(executor, &executor->outputs[outputIndex], binding_to(memory));
  return OH_NN_SUCCESS;
}

OH_NN_Memory *OH_NNExecutor_AllocateInputMemory(OH_NNExecutor *executor, uint32_t inputIndex, size_t length) {
  REQUIRE_OR_NULL(executor != NULL && length > 0);
  bool exists = check_port_index("input", inputIndex, executor->input_count) == OH_NN_SUCCESS;
  return exists ? create_allocation(executor, &executor->inputs[inputIndex], length) : NULL;
}

OH_NN_Memory *OH_NNExecutor_AllocateOutputMemory(OH_NNExecutor *executor, uint32_t outputIndex,
                                                 size_t length) {
  REQUIRE_OR_NULL(executor != NULL && length > 0);
  bool exists = check_port_index("output", outputIndex, executor->output_count) == OH_NN_SUCCESS;
  return exists ? create_allocation(executor, &executor->outputs[outputIndex], length) : NULL;
}

static bool lost_its_memory(const Port *port) {
  return port->binding.allocation && !memory_of(port->binding.allocation);
}

// Lets go of destroyed memory, here and in libtensord, so that the daemon frees it now. If libtensord cannot,
// it does at the next run, so its status is of no use.
static void unbind_destroyed(OH_NNExecutor *executor) {
  pthread_mutex_lock(&executor->run_lock);
  for (size_t i = 0; i < executor->input_count; i++) {
    Port *port = &executor->inputs[i];
    if (lost_its_memory(port)) {
      rebind(port, (Binding){0});
      (void)tensord_executor_set_input_with_memory(executor->executor, i, NULL, &port->spec->default_shape);
    }
  }
  for (size_t i = 0; i < executor->output_count; i++) {
    if (lost_its_memory(&executor->outputs[i])) {
      rebind(&executor->outputs[i], (Binding){0});
      (void)tensord_executor_set_output_with_memory(executor->executor, i, NULL);
    }
  }
  pthread_mutex_unlock(&executor->run_lock);
}

static void destroy_memory(OH_NNExecutor *executor, const Port *ports, size_t count, uint32_t index,
                           OH_NN_Memory **memory) {
  if (index < count && destroy_allocations(&ports[index], *memory)) {
    *memory = NULL;
    unbind_destroyed(executor);
  } else {
    set_message("the memory is not destroyed, since it was allocated for another executor or port");
  }
}

void OH_NNExecutor_DestroyInputMemory(OH_NNExecutor *executor, uint32_t inputIndex, OH_NN_Memory **memory) {
  if (executor && memory && *memory) {
    destroy_memory(executor, executor->inputs, executor->input_count, inputIndex, memory);
  }
}

void OH_NNExecutor_DestroyOutputMemory(OH_NNExecutor *executor, uint32_t outputIndex, OH_NN_Memory **memory) {
  if (executor && memory && *memory) {
    destroy_memory(executor, executor->outputs, executor->output_count, outputIndex, memory);
  }
}

// The memory to run the port on, or NULL for the executor's own.
static OH_NN_ReturnCode bound_memory(const char *role, size_t index, const Binding *binding,
                                     tensord_memory **memory) {
  *memory = binding->allocation ? memory_of(binding->allocation) : NULL;
  if (!binding->is_set || (binding->allocation && !*memory)) {
    return INVALID("cannot run: %s %zu is not set, or its memory has been destroyed", role, index);
  }
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode bind_all(OH_NNExecutor *executor) {
  tensord_memory *memory;
  for (size_t i = 0; i < executor->input_count; i++) {
    const Binding *binding = &executor->inputs[i].binding;
    TRY(bound_memory("input", i, binding, &memory));
    TRY(from_status(binding->buffer ? copy_input(executor, i, binding->buffer, &binding->shape)
                                    : tensord_executor_set_input_with_memory(executor->executor, i, memory,
                                                                             &binding->shape)));
  }
  for (size_t i = 0; i < executor->output_count; i++) {
    TRY(bound_memory("output", i, &executor->outputs[i].binding, &memory));
    TRY(from_status(tensord_executor_set_output_with_memory(executor->executor, i, memory)));
  }
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode run(OH_NNExecutor *executor) {
  TRY(bind_all(executor));
  TRY(from_status(run_bound(executor, TENSORD_FOREVER)));
  for (size_t i = 0; i < executor->output_count; i++) {
    const Binding *binding = &executor->outputs[i].binding;
    if (!binding->buffer) {
      continue;
    }
    tensord_tensor output;
    TRY(from_status(tensord_executor_get_output(executor->executor, i, &output)));
    if (output.nbytes > binding->length) {
      return INVALID("output %zu came out with the shape %s, which takes %zu bytes, but its buffer has %zu",
                     i, shape_text(&output.shape).text, output.nbytes, binding->length);
    }
    memcpy(binding->buffer, output.data, output.nbytes);
  }
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNExecutor_Run(OH_NNExecutor *executor) {
  REQUIRE(executor != NULL);
  pthread_mutex_lock(&executor->run_lock);
  OH_NN_ReturnCode code = run(executor);
  pthread_mutex_unlock(&executor->run_lock);
  return code;
}
