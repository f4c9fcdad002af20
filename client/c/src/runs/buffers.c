// The memory that an executor has bound to each port.
#include <inttypes.h>

#include "error.h"
#include "runs/executor.h"
#include "tensor.h"

enum { SMALLEST_DYNAMIC_OUTPUT = 4096 };

static uint64_t larger(uint64_t first, uint64_t second) { return first > second ? first : second; }

static uint64_t aligned(uint64_t nbytes) {
  return larger((nbytes + ALIGNMENT - 1) / ALIGNMENT, 1) * ALIGNMENT;
}

tensord_status buffers_create(tensord_executor *executor) {
  const tensord_signature *signature = executor->signature;
  uint64_t total = 0;
  for (size_t index = 0; index < executor->port_count; index++) {
    bool is_input = index < signature->input_count;
    const tensord_port *port =
        is_input ? signature->inputs[index] : signature->outputs[index - signature->input_count];
    uint64_t least = !is_input && port_is_dynamic(port) ? SMALLEST_DYNAMIC_OUTPUT : 0;
    uint64_t nbytes = aligned(larger(tensor_bytes(port->dtype, &port->default_shape), least));
    executor->buffers[index] = (PortBuffer){
        .port = port, .shape = port->default_shape, .own_offset = (size_t)total, .own_bytes = (size_t)nbytes};
    total += nbytes;
  }
  SCOPED_MEMORY *memory = NULL;
  TRY(memory_allocate(executor->model->runtime, aligned(total), NO_LIMIT, &memory));
  for (size_t index = 0; index < executor->port_count; index++) {
    executor->buffers[index].own = memory_retain(memory);
  }
  return TENSORD_OK;
}

void buffer_clear(PortBuffer *buffer) {
  memory_drop(&buffer->own);
  memory_drop(&buffer->given);
  memory_drop(&buffer->frame);
}

static void replace(tensord_memory **slot, tensord_memory *memory) {
  tensord_memory *former = *slot;
  *slot = memory_retain(memory);
  tensord_memory_close(former);
}

tensord_status buffer_grow(PortBuffer *buffer, uint64_t nbytes, Limit limit) {
  uint64_t room = buffer->own_bytes;
  SCOPED_MEMORY *memory = NULL;
  TRY(memory_allocate(buffer->own->runtime, aligned(nbytes > room ? larger(nbytes, room * 3 / 2) : room),
                      limit, &memory));
  replace(&buffer->own, memory);
  buffer->own_offset = 0;
  buffer->own_bytes = memory->info.nbytes;
  return TENSORD_OK;
}

tensord_status buffer_check_room(const PortBuffer *buffer, const char *side, const tensord_shape *shape,
                                 size_t nbytes) {
  const tensord_port *port = buffer->port;
  uint64_t needed = tensor_bytes(port->dtype, shape);
  if (needed <= nbytes) return TENSORD_OK;
  return FAIL(TENSORD_BUFFER_TOO_SMALL, "%s '%s' needs %" PRIu64 " bytes for %s %s, but the memory has %zu",
              side, port->name, needed, tensord_dtype_name(port->dtype), shape_text(shape).text, nbytes);
}

tensord_tensor buffer_view(const PortBuffer *buffer) {
  return (tensord_tensor){
      .data = buffer->given ? buffer->given->info.data : buffer->own->shared.data + buffer->own_offset,
      .nbytes = (size_t)tensor_bytes(buffer->port->dtype, &buffer->shape),
      .dtype = buffer->port->dtype,
      .shape = buffer->shape,
  };
}

static tensord_status find(PortBuffer *buffers, size_t count, const char *side, size_t index,
                           PortBuffer **buffer) {
  if (index >= count) {
    return FAIL(TENSORD_NOT_FOUND, "the model has no %s %zu: it has %zu", side, index, count);
  }
  *buffer = &buffers[index];
  return TENSORD_OK;
}

static tensord_status find_input(tensord_executor *executor, size_t index, PortBuffer **input) {
  return find(executor->buffers, executor->signature->input_count, "input", index, input);
}

static tensord_status find_output(tensord_executor *executor, size_t index, PortBuffer **output) {
  return find(executor->outputs, executor->signature->output_count, "output", index, output);
}

static tensord_status check_ours(const tensord_executor *executor, const tensord_memory *memory) {
  if (!memory || memory->runtime == executor->model->runtime) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_ARGUMENT, "this memory belongs to another runtime");
}

// Finds an input that is about to change, and turns the caller's `shape` into the one that it will have.
static tensord_status begin_change(tensord_executor *executor, size_t index, const tensord_shape **shape,
                                   PortBuffer **input) {
  TRY(executor_check_idle(executor));
  TRY(find_input(executor, index, input));
  if (*shape) return port_check_shape((*input)->port, *shape);
  *shape = &(*input)->shape;
  return TENSORD_OK;
}

// Gives an input a shape and its source, or changes nothing. At most one of `given` and `frame` is not NULL.
static tensord_status bind_input(tensord_executor *executor, PortBuffer *input, const tensord_shape *shape,
                                 tensord_memory *given, tensord_memory *frame) {
  if (given) TRY(buffer_check_room(input, "input", shape, given->info.nbytes));
  if (!shape_equal(shape, &input->shape)) TRY(executor_admit(executor, input, shape));
  // An abandoned run may yet convert its frame into the executor's own memory, over what the caller writes
  // there.
  bool endangered = input->frame && !frame && runner_is_in_flight(executor->runner);
  uint64_t needed = given ? 0 : tensor_bytes(input->port->dtype, shape);
  if (endangered || needed > input->own_bytes) TRY(buffer_grow(input, needed, NO_LIMIT));
  tensord_shape tidy = {.rank = shape->rank};
  memcpy(tidy.sizes, shape->sizes, shape->rank * sizeof *tidy.sizes);
  input->shape = tidy;
  replace(&input->given, given);
  replace(&input->frame, frame);
  return TENSORD_OK;
}

tensord_status tensord_executor_get_input(tensord_executor *executor, size_t index, tensord_tensor *tensor) {
  REQUIRE(tensor);
  *tensor = (tensord_tensor){0};
  ENTER(executor);
  PortBuffer *input;
  TRY(find_input(executor, index, &input));
  *tensor = buffer_view(input);
  return TENSORD_OK;
}

tensord_status tensord_executor_get_output(tensord_executor *executor, size_t index, tensord_tensor *tensor) {
  REQUIRE(tensor);
  *tensor = (tensord_tensor){0};
  ENTER(executor);
  PortBuffer *output;
  TRY(find_output(executor, index, &output));
  TRY(executor_check_has_run(executor));
  *tensor = buffer_view(output);
  return TENSORD_OK;
}

static tensord_status check_length(const PortBuffer *input, const tensord_shape *shape, size_t nbytes) {
  TRY(buffer_check_room(input, "input", shape, nbytes));
  uint64_t wanted = tensor_bytes(input->port->dtype, shape);
  if (nbytes == wanted) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_ARGUMENT, "input '%s' takes %" PRIu64 " bytes for %s %s, not %zu",
              input->port->name, wanted, tensord_dtype_name(input->port->dtype), shape_text(shape).text,
              nbytes);
}

tensord_status tensord_executor_set_input(tensord_executor *executor, size_t index, const void *data,
                                          size_t nbytes, const tensord_shape *shape) {
  if (nbytes) REQUIRE(data);
  ENTER(executor);
  PortBuffer *input;
  TRY(begin_change(executor, index, &shape, &input));
  TRY(check_length(input, shape, nbytes));
  // `data` may lie in the memory that the input is leaving.
  SCOPED_MEMORY *former = memory_retain(input->given ? input->given : input->own);
  TRY(bind_input(executor, input, shape, NULL, NULL));
  if (nbytes) memmove(buffer_view(input).data, data, nbytes);
  return TENSORD_OK;
}

tensord_status tensord_executor_set_optional_input(tensord_executor *executor, const char *name,
                                                   const void *data, size_t nbytes,
                                                   const tensord_shape *shape) {
  REQUIRE(name);
  if (nbytes) REQUIRE(data);
  ENTER(executor);
  TRY(executor_check_idle(executor));
  size_t index, count = executor->signature->optional_input_count;
  TRY(find_optional_input(executor->signature, name, &index));
  if (!executor->optional && !(executor->optional = calloc(count, sizeof *executor->optional))) {
    return FAIL_NO_MEMORY();
  }
  PortBuffer *input = &executor->optional[index];
  const tensord_port *port = data ? executor->signature->optional_inputs[index] : NULL;
  if (port) {
    if (!shape) shape = &port->default_shape;
    TRY(port_check_shape(port, shape));
    TRY(check_length(&(PortBuffer){.port = port}, shape, nbytes));
    if (!input->own || nbytes > input->own_bytes) {
      SCOPED_MEMORY *memory = NULL;
      TRY(memory_allocate(executor->model->runtime, aligned(nbytes), NO_LIMIT, &memory));
      replace(&input->own, memory);
      input->own_bytes = memory->info.nbytes;
    }
    input->shape = *shape;
    memcpy(input->own->shared.data, data, nbytes);
  }
  input->port = port;
  while (count && !executor->optional[count - 1].port) count--;
  executor->optional_count = count;
  return TENSORD_OK;
}

tensord_status tensord_executor_set_input_with_memory(tensord_executor *executor, size_t index,
                                                      tensord_memory *memory, const tensord_shape *shape) {
  ENTER(executor);
  PortBuffer *input;
  TRY(begin_change(executor, index, &shape, &input));
  TRY(check_ours(executor, memory));
  return bind_input(executor, input, shape, memory, NULL);
}

// An input that nobody has resized takes the shape that the model was made for. NULL keeps the present one.
static const tensord_shape *customary_shape(const tensord_executor *executor, size_t index) {
  const tensord_shape *customary = &executor->model->description.info.input_shape;
  if (index >= executor->signature->input_count || !customary->rank || shape_is_dynamic(customary))
    return NULL;
  const PortBuffer *input = &executor->buffers[index];
  return port_is_dynamic(input->port) && shape_equal(&input->shape, &input->port->default_shape) ? customary
                                                                                                 : NULL;
}

// For a model that scales its boxes by a second input.
static tensord_status give_size(tensord_executor *executor, PortBuffer *input, const Conversion *conversion) {
  tensord_dtype dtype = input->port->dtype;
  uint32_t width = conversion->tensor_width, height = conversion->tensor_height;
  TRY(port_check_shape(input->port, &(tensord_shape){2, {1, 2}}));
  TRY(bind_input(executor, input, &(tensord_shape){2, {1, 2}}, NULL, NULL));
  void *data = buffer_view(input).data;
  if (dtype == TENSORD_INT64) memcpy(data, (int64_t[]){width, height}, 2 * sizeof(int64_t));
  if (dtype == TENSORD_INT32) memcpy(data, (uint32_t[]){width, height}, 2 * sizeof(uint32_t));
  if (dtype == TENSORD_FLOAT32) memcpy(data, (float[]){(float)width, (float)height}, 2 * sizeof(float));
  return TENSORD_OK;
}

tensord_status tensord_executor_set_input_frame(tensord_executor *executor, size_t index,
                                                tensord_memory *memory, const tensord_frame *frame,
                                                const tensord_frame_options *options) {
  REQUIRE(memory);
  REQUIRE(frame);
  ENTER(executor);
  tensord_frame layout;
  tensord_frame_options chosen;
  size_t frame_bytes;
  TRY(COPY_EXTENSIBLE(tensord_frame_options, shape, &chosen, options));
  // In the first release's header a fit of 0 meant stretch and a pad of 0 black, and a program that decodes
  // boxes itself relies on that. Its frame is shorter, which tells it apart even if it passes no options.
  if (frame->struct_size <= offsetof(tensord_frame, also_reserved)) {
    if (!chosen.fit) chosen.fit = TENSORD_FIT_STRETCH;
    chosen.has_pad = true;
  }
  if (!chosen.shape) chosen.shape = customary_shape(executor, index);
  TRY(COPY_EXTENSIBLE(tensord_frame, reserved, &layout, frame));
  layout.struct_size = sizeof layout;
  TRY(tensord_frame_complete(&layout, &frame_bytes));
  TRY(check_ours(executor, memory));
  if (frame_bytes > memory->info.nbytes) {
    return FAIL(TENSORD_BUFFER_TOO_SMALL,
                "this %ux%u frame with a stride of %u takes %zu bytes, but the memory has %zu", layout.width,
                layout.height, layout.strides[0], frame_bytes, memory->info.nbytes);
  }
  PortBuffer *input;
  Conversion conversion;
  TRY(begin_change(executor, index, &chosen.shape, &input));
  TRY(frame_plan(&layout, &chosen, &executor->model->description.info, input->port, chosen.shape,
                 &conversion));
  TRY(bind_input(executor, input, chosen.shape, NULL, memory));
  input->frame_bytes = frame_bytes;
  input->conversion = conversion;
  bool takes_size = !executor->signature_index && executor->model->description.head.takes_size;
  return takes_size ? give_size(executor, &executor->buffers[1 - index], &conversion) : TENSORD_OK;
}

tensord_status tensord_executor_set_output_with_memory(tensord_executor *executor, size_t index,
                                                       tensord_memory *memory) {
  ENTER(executor);
  PortBuffer *output;
  TRY(executor_check_idle(executor));
  TRY(find_output(executor, index, &output));
  TRY(check_ours(executor, memory));
  if (memory && !memory->info.writable) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "output '%s' cannot go to read-only memory", output->port->name);
  }
  if (memory && !port_is_dynamic(output->port)) {
    TRY(buffer_check_room(output, "output", &output->port->shape, memory->info.nbytes));
  }
  if (memory != output->given) executor->has_run = false;
  replace(&output->given, memory);
  return TENSORD_OK;
}
