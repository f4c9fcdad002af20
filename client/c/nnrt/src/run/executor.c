#include "run/executor.h"

#include <stdlib.h>
#include <unistd.h>

#include "compile/compilation.h"
#include "run/tensor.h"

static Port *make_ports(const tensord_port *const *specs, const uint8_t *formats, size_t count) {
  Port *ports = allocate(count, sizeof *ports);
  for (size_t i = 0; ports && i < count; i++) {
    const tensord_shape *shape = &specs[i]->shape;
    ports[i] = (Port){.spec = specs[i], .format = i < MAX_PORTS ? formats[i] : 0, .shape = *shape};
    for (uint32_t axis = 0; axis < shape->rank; axis++) {
      bool dynamic = shape->sizes[axis] == TENSORD_DYNAMIC;
      ports[i].least[axis] = dynamic ? 1 : (size_t)shape->sizes[axis];
      ports[i].most[axis] = dynamic ? INT32_MAX : (size_t)shape->sizes[axis];
    }
  }
  return ports;
}

static OH_NN_ReturnCode attach(OH_NNExecutor *self, const OH_NNCompilation *compilation) {
  tensord_executor_options options = {
      .struct_size = sizeof options,
      .priority = (tensord_priority)compilation->priority,
      .burst = compilation->performance >= OH_NN_PERFORMANCE_HIGH,
  };
  TRY(from_status(tensord_create_executor(compilation->model, &options, &self->executor)));
  const tensord_signature *signature = tensord_executor_get_signature(self->executor);
  self->inputs = make_ports(signature->inputs, compilation->input_formats, signature->input_count);
  self->outputs = make_ports(signature->outputs, compilation->output_formats, signature->output_count);
  if (!self->inputs || !self->outputs) {
    return OH_NN_MEMORY_ERROR;
  }
  self->input_count = signature->input_count;
  self->output_count = signature->output_count;
  return OH_NN_SUCCESS;
}

OH_NNExecutor *OH_NNExecutor_Construct(OH_NNCompilation *compilation) {
  REQUIRE_OR_NULL(compilation != NULL);
  if (!compilation->model) {
    return FAIL(NULL, "cannot construct an executor until OH_NNCompilation_Build has succeeded");
  }
  OH_NNExecutor *self = allocate(1, sizeof *self);
  if (!self || hold_connection(&self->runtime) != OH_NN_SUCCESS) {
    free(self);
    return NULL;
  }
  self->process = getpid();
  pthread_mutex_init(&self->run_lock, NULL);
  pthread_mutex_init(&self->state_lock, NULL);
  if (attach(self, compilation) != OH_NN_SUCCESS) {
    free_executor(self);
    return NULL;
  }
  return self;
}

void free_executor(OH_NNExecutor *executor) {
  tensord_executor_close(executor->executor);
  free_bindings(executor);
  release_connection();
  pthread_mutex_destroy(&executor->run_lock);
  pthread_mutex_destroy(&executor->state_lock);
  free(executor->inputs);
  free(executor->outputs);
  free(executor);
}

void OH_NNExecutor_Destroy(OH_NNExecutor **executor) {
  if (!executor || !*executor) {
    return;
  }
  OH_NNExecutor *self = *executor;
  if (self->process == getpid()) {
    self->queue ? close_queue(self) : free_executor(self);
  }
  *executor = NULL;
}

OH_NN_ReturnCode OH_NNExecutor_GetInputCount(const OH_NNExecutor *executor, size_t *inputCount) {
  REQUIRE(executor != NULL && inputCount != NULL);
  *inputCount = executor->input_count;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNExecutor_GetOutputCount(const OH_NNExecutor *executor, size_t *outputCount) {
  REQUIRE(executor != NULL && outputCount != NULL);
  *outputCount = executor->output_count;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode check_port_index(const char *role, size_t index, size_t count) {
  return index < count ? OH_NN_SUCCESS : INVALID("there is no %s %zu; the model has %zu", role, index, count);
}

static NN_TensorDesc *describe_port(const OH_NNExecutor *executor, const Port *port) {
  pthread_mutex_t *lock = (pthread_mutex_t *)&executor->state_lock;
  NN_TensorDesc *description = OH_NNTensorDesc_Create();
  if (!description) {
    return NULL;
  }
  pthread_mutex_lock(lock);
  *description = (NN_TensorDesc){.type = (OH_NN_DataType)port->spec->dtype,
                                 .format = port->format,
                                 .shape = port->shape,
                                 .has_shape = true};
  pthread_mutex_unlock(lock);
  if (OH_NNTensorDesc_SetName(description, port->spec->name) != OH_NN_SUCCESS) {
    OH_NNTensorDesc_Destroy(&description);
  }
  return description;
}

NN_TensorDesc *OH_NNExecutor_CreateInputTensorDesc(const OH_NNExecutor *executor, size_t index) {
  REQUIRE_OR_NULL(executor != NULL);
  bool exists = check_port_index("input", index, executor->input_count) == OH_NN_SUCCESS;
  return exists ? describe_port(executor, &executor->inputs[index]) : NULL;
}

NN_TensorDesc *OH_NNExecutor_CreateOutputTensorDesc(const OH_NNExecutor *executor, size_t index) {
  REQUIRE_OR_NULL(executor != NULL);
  bool exists = check_port_index("output", index, executor->output_count) == OH_NN_SUCCESS;
  return exists ? describe_port(executor, &executor->outputs[index]) : NULL;
}

OH_NN_ReturnCode OH_NNExecutor_GetInputDimRange(const OH_NNExecutor *executor, size_t index,
                                                size_t **minInputDims, size_t **maxInputDims,
                                                size_t *shapeLength) {
  REQUIRE(executor != NULL && shapeLength != NULL);
  REQUIRE(minInputDims != NULL && maxInputDims != NULL);
  TRY(check_port_index("input", index, executor->input_count));
  *minInputDims = executor->inputs[index].least;
  *maxInputDims = executor->inputs[index].most;
  *shapeLength = executor->inputs[index].shape.rank;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNExecutor_GetOutputShape(OH_NNExecutor *executor, uint32_t outputIndex, int32_t **shape,
                                              uint32_t *shapeLength) {
  REQUIRE(executor != NULL && shape != NULL && *shape == NULL && shapeLength != NULL);
  TRY(check_port_index("output", outputIndex, executor->output_count));
  pthread_mutex_lock(&executor->state_lock);
  *shape = executor->outputs[outputIndex].shape.sizes;
  *shapeLength = executor->outputs[outputIndex].shape.rank;
  pthread_mutex_unlock(&executor->state_lock);
  return OH_NN_SUCCESS;
}

// OH_NNTensorDesc_SetShape cannot spell a scalar, so [1] stands for one.
const tensord_shape *shape_to_run(const tensord_port *spec, const tensord_shape *given) {
  bool scalar = spec->shape.rank == 0 && !spec->any_rank && given->rank == 1 && given->sizes[0] == 1;
  return scalar ? &spec->shape : given;
}

static bool fits(const tensord_shape *shape, const tensord_port *spec) {
  bool fits = shape->rank == spec->shape.rank;
  for (uint32_t axis = 0; fits && axis < shape->rank; axis++) {
    fits = spec->shape.sizes[axis] == TENSORD_DYNAMIC || spec->shape.sizes[axis] == shape->sizes[axis];
  }
  return (fits || spec->any_rank) && !is_dynamic(shape);
}

static OH_NN_ReturnCode check_type(const char *role, size_t index, const tensord_port *spec,
                                   OH_NN_DataType type) {
  if ((tensord_dtype)type != spec->dtype) {
    return INVALID("%s %zu is %s, not %s", role, index, tensord_dtype_name(spec->dtype), type_name(type));
  }
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode check_room(const char *role, size_t index, const tensord_port *spec,
                                   const tensord_shape *shape, size_t room) {
  size_t needed = byte_size(shape, (OH_NN_DataType)spec->dtype);
  if (room < needed) {
    return INVALID("%s %zu is %s of the shape %s, so it takes %zu bytes, but the buffer has %zu", role, index,
                   tensord_dtype_name(spec->dtype), shape_text(shape).text, needed, room);
  }
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode check_input(const OH_NNExecutor *executor, size_t index, const NN_TensorDesc *description,
                             size_t room) {
  TRY(check_port_index("input", index, executor->input_count));
  const tensord_port *spec = executor->inputs[index].spec;
  TRY(check_type("input", index, spec, description->type));
  const tensord_shape *shape = shape_to_run(spec, &description->shape);
  if (!fits(shape, spec)) {
    return INVALID(
        "input %zu has the shape %s, so it cannot run at %s; give a size for each -1 and keep the rest",
        index, shape_text(&spec->shape).text, shape_text(shape).text);
  }
  return check_room("input", index, spec, shape, room);
}

OH_NN_ReturnCode check_output(const OH_NNExecutor *executor, size_t index, size_t room) {
  TRY(check_port_index("output", index, executor->output_count));
  const tensord_port *spec = executor->outputs[index].spec;
  return is_dynamic(&spec->shape) ? OH_NN_SUCCESS : check_room("output", index, spec, &spec->shape, room);
}

static OH_NN_ReturnCode check_format(const char *role, size_t index, const Port *port,
                                     const NN_Tensor *tensor) {
  OH_NN_Format given = tensor->description.format;
  if ((port->format == OH_NN_FORMAT_NHWC && given == OH_NN_FORMAT_NCHW) ||
      (port->format == OH_NN_FORMAT_NCHW && given == OH_NN_FORMAT_NHWC)) {
    return INVALID("%s %zu is %s", role, index,
                   given == OH_NN_FORMAT_NCHW ? "NHWC, not NCHW" : "NCHW, not NHWC");
  }
  return OH_NN_SUCCESS;
}

static size_t room_of(const NN_Tensor *tensor) { return tensor->size - tensor->offset; }

OH_NN_ReturnCode check_tensors(const OH_NNExecutor *executor, NN_Tensor *inputs[], size_t input_count,
                               NN_Tensor *outputs[], size_t output_count) {
  if (input_count != executor->input_count || output_count != executor->output_count) {
    return INVALID("the model has %zu input(s) and %zu output(s), not %zu and %zu", executor->input_count,
                   executor->output_count, input_count, output_count);
  }
  for (size_t i = 0; i < input_count; i++) {
    if (!inputs[i]) {
      return INVALID("input tensor %zu is NULL", i);
    }
    TRY(check_format("input", i, &executor->inputs[i], inputs[i]));
    TRY(check_input(executor, i, &inputs[i]->description, room_of(inputs[i])));
  }
  for (size_t i = 0; i < output_count; i++) {
    if (!outputs[i]) {
      return INVALID("output tensor %zu is NULL", i);
    }
    TRY(check_format("output", i, &executor->outputs[i], outputs[i]));
    TRY(check_type("output", i, executor->outputs[i].spec, outputs[i]->description.type));
    TRY(check_output(executor, i, room_of(outputs[i])));
  }
  return OH_NN_SUCCESS;
}

tensord_status run_bound(OH_NNExecutor *executor, int timeout_ms) {
  tensord_status status = tensord_executor_run(executor->executor, timeout_ms);
  for (size_t i = 0; status == TENSORD_OK && i < executor->output_count; i++) {
    tensord_tensor output;
    if ((status = tensord_executor_get_output(executor->executor, i, &output)) == TENSORD_OK) {
      pthread_mutex_lock(&executor->state_lock);
      executor->outputs[i].shape = output.shape;
      pthread_mutex_unlock(&executor->state_lock);
    }
  }
  return status;
}

tensord_status run_tensors(OH_NNExecutor *executor, NN_Tensor *inputs[], NN_Tensor *outputs[],
                           int timeout_ms) {
  tensord_status status = TENSORD_OK;
  for (size_t i = 0; status == TENSORD_OK && i < executor->input_count; i++) {
    const tensord_shape *shape = shape_to_run(executor->inputs[i].spec, &inputs[i]->description.shape);
    status = tensord_executor_set_input_with_memory(executor->executor, i, inputs[i]->memory, shape);
  }
  for (size_t i = 0; status == TENSORD_OK && i < executor->output_count; i++) {
    status = tensord_executor_set_output_with_memory(executor->executor, i, outputs[i]->memory);
  }
  if (status == TENSORD_OK) {
    status = run_bound(executor, timeout_ms);
  }
  for (size_t i = 0; status == TENSORD_OK && i < executor->output_count; i++) {
    outputs[i]->description.shape = executor->outputs[i].shape;
  }
  return status;
}

OH_NN_ReturnCode OH_NNExecutor_RunSync(OH_NNExecutor *executor, NN_Tensor *inputTensor[], size_t inputCount,
                                       NN_Tensor *outputTensor[], size_t outputCount) {
  REQUIRE(executor != NULL && inputTensor != NULL && outputTensor != NULL);
  TRY(check_tensors(executor, inputTensor, inputCount, outputTensor, outputCount));
  pthread_mutex_lock(&executor->run_lock);
  // The call has no time limit. The daemon ends a run that hangs.
  tensord_status status = run_tensors(executor, inputTensor, outputTensor, TENSORD_FOREVER);
  pthread_mutex_unlock(&executor->run_lock);
  return from_status(status);
}
