// An executor's life in the daemon.
#include "runs/executor.h"

#include "error.h"
#include "runs/claims.h"
#include "tensor.h"

static const char *const PRIORITIES[] = {
    [TENSORD_PRIORITY_DEFAULT] = "medium",
    [TENSORD_PRIORITY_LOW] = "low",
    [TENSORD_PRIORITY_MEDIUM] = "medium",
    [TENSORD_PRIORITY_HIGH] = "high",
};

static tensord_status busy(void) {
  return FAIL(TENSORD_BUSY, "the executor has a run in flight; wait for it, or create another executor");
}

tensord_status executor_enter(tensord_executor *executor, tensord_executor **entered) {
  TRY(runtime_check(executor->model->runtime));
  if (!claims_take_guard(executor->runner)) return busy();
  *entered = executor;
  return TENSORD_OK;
}

tensord_status executor_check_idle(const tensord_executor *executor) {
  return executor->phase == NO_RUN ? TENSORD_OK : busy();
}

tensord_status executor_check_has_run(const tensord_executor *executor) {
  if (executor->has_run) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_STATE,
              "there is no output: the executor has not run, is running, or its last run failed");
}

typedef struct {
  tensord_executor *executor;
  const PortBuffer *input;  // The one that has `shape` in place of its present one. Or NULL.
  const tensord_shape *shape;
} Reshaping;

static const tensord_shape *shape_after(const Reshaping *change, const PortBuffer *input) {
  return input == change->input ? change->shape : &input->shape;
}

// The inputs' shapes after the change, or without one those that were admitted. NULL if memory ran out.
static json_t *list_shapes(const tensord_executor *executor, const Reshaping *change) {
  json_auto_t *shapes = json_array();
  for (const PortBuffer *input = executor->buffers; input < executor->outputs; input++) {
    if (json_array_append_new(shapes,
                              shape_to_json(change ? shape_after(change, input) : &input->admitted))) {
      return NULL;
    }
  }
  return json_incref(shapes);
}

static json_t *resize_request(const tensord_executor *executor, const Reshaping *change) {
  return json_pack("{s:s, s:I, s:o}", "type", "Resize", "executor", (json_int_t)executor->runner->handle,
                   "shapes", list_shapes(executor, change));
}

static bool is_attached(const tensord_executor *executor) {
  return executor->runner->state != DETACHED &&
         executor->generation == executor->model->runtime->connection.generation;
}

// NULL if memory ran out.
static json_t *create_request(const tensord_executor *executor) {
  json_auto_t *request = json_pack("{s:s, s:I, s:I, s:I, s:s, s:b}", "type", "CreateExecutor", "executor",
                                   (json_int_t)executor->runner->handle, "model",
                                   (json_int_t)executor->model->handle, "signature",
                                   (json_int_t)executor->signature_index, "priority", executor->priority,
                                   "burst", executor->burst);
  if (!executor->model->description.info.stateful) return json_incref(request);
  json_auto_t *state = json_pack("{s:I, s:b}", "state", (json_int_t)executor->state, "reset_state",
                                 executor->resets_state || !executor->shares_state);
  return json_object_update(request, state) ? NULL : json_incref(request);
}

// A later call goes on from wherever the deadline stops this one.
static tensord_status attach(Connection *connection, tensord_executor *executor) {
  Runner *runner = executor->runner;
  if (executor->generation != connection->generation) runner_detach(runner);
  executor->generation = connection->generation;
  TRY(model_restore(connection, executor->model));
  if (!runner->handle) TRY(runtime_new_handle(runner->runtime, &runner->handle));
  SCOPED_REPLY attached = {0};
  json_t *request = create_request(executor);
  TRY(connection_resume(connection, runner->handle, request, -1, "Attached", &attached));
  tensord_status status = runner_attach(runner, &attached, executor->burst);
  if (status) runner_detach(runner);
  TRY(status);
  executor->owes_resize = executor->admitted_bytes;
  bool may_have_changed =
      runner->sequence != executor->fresh_at || (executor->shares_state && executor->was_attached);
  executor->state_lost |=
      executor->model->description.info.stateful && may_have_changed && !executor->resets_state;
  executor->resets_state = false;
  executor->was_attached = true;
  executor->fresh_at = runner->sequence;
  return TENSORD_OK;
}

// The memory that a run names for this port. The second may be NULL.
static void memories_in_use(const PortBuffer *buffer, tensord_memory *memories[2]) {
  memories[0] = buffer->given ? buffer->given : buffer->own;
  memories[1] = buffer->frame;
}

static tensord_status register_all(Connection *connection, void *context) {
  tensord_executor *executor = context;
  if (!is_attached(executor)) TRY(attach(connection, executor));
  if (executor->owes_resize) {
    TRY(connection_resume(connection, executor->runner->handle, resize_request(executor, NULL), -1, "Done",
                          NULL));
    executor->owes_resize = false;
  }
  for (size_t index = 0; index < executor->port_count; index++) {
    tensord_memory *memories[2];
    memories_in_use(&executor->buffers[index], memories);
    TRY(memory_restore(connection, memories[0]));
    if (memories[1]) TRY(memory_restore(connection, memories[1]));
  }
  for (size_t index = 0; index < executor->optional_count; index++) {
    if (executor->optional[index].port) TRY(memory_restore(connection, executor->optional[index].own));
  }
  return TENSORD_OK;
}

static bool is_registered(const tensord_executor *executor) {
  bool known = is_attached(executor) && !executor->owes_resize;
  for (size_t index = 0; known && index < executor->port_count; index++) {
    tensord_memory *memories[2];
    memories_in_use(&executor->buffers[index], memories);
    known = memories[0]->generation == executor->generation &&
            (!memories[1] || memories[1]->generation == executor->generation);
  }
  for (size_t index = 0; known && index < executor->optional_count; index++) {
    known = !executor->optional[index].port ||
            executor->optional[index].own->generation == executor->generation;
  }
  return known;
}

tensord_status executor_recover(tensord_executor *executor, Time deadline) {
  Runner *runner = executor->runner;
  if (channel_has_hung_up(&runner->channel)) runner_detach(runner);
  if (!is_registered(executor)) {
    TRY(runtime_call_until(runner->runtime, (Limit){deadline, &runner->cancelled}, register_all, executor));
  }
  if (!executor->state_lost) return TENSORD_OK;
  executor->state_lost = false;
  return FAIL(TENSORD_STATE_LOST,
              "the model's state was lost with its worker; it starts afresh with the next run");
}

static tensord_status resize_if_attached(Connection *connection, void *context) {
  const Reshaping *change = context;
  if (!is_attached(change->executor)) return TENSORD_OK;  // It will owe the Resize once it is.
  return connection_call(connection, resize_request(change->executor, change), -1, "Done", NULL);
}

tensord_status executor_admit(tensord_executor *executor, const PortBuffer *input,
                              const tensord_shape *shape) {
  Reshaping change = {executor, input, shape};
  uint64_t nbytes = 0;
  for (const PortBuffer *each = executor->buffers; each < executor->outputs; each++) {
    nbytes += tensor_bytes(each->port->dtype, shape_after(&change, each));
  }
  if (nbytes <= executor->admitted_bytes) return TENSORD_OK;
  TRY(runtime_call(executor->model->runtime, resize_if_attached, &change));
  for (PortBuffer *each = executor->buffers; each < executor->outputs; each++) {
    each->admitted = *shape_after(&change, each);
  }
  executor->admitted_bytes = nbytes;
  return TENSORD_OK;
}

static tensord_status find_signature(const tensord_model_info *model, const char *name, size_t *index) {
  for (*index = 0; *index < model->signature_count; ++*index) {
    if (!name || !strcmp(name, model->signatures[*index]->name)) return TENSORD_OK;
  }
  error_record("the model has no signature named '%s'; choose from", name);
  for (size_t each = 0; each < model->signature_count && each < MAX_PORTS; each++) {
    error_record("%s%s '%s'", tensord_last_error(), each ? "," : "", model->signatures[each]->name);
  }
  return TENSORD_NOT_FOUND;
}

static void executor_drop(tensord_executor **executor) { tensord_executor_close(*executor); }

tensord_status tensord_create_executor(tensord_model *model, const tensord_executor_options *options,
                                       tensord_executor **executor) {
  REQUIRE(executor);
  *executor = NULL;
  REQUIRE(model);
  TRY(runtime_check(model->runtime));
  tensord_executor_options chosen;
  TRY(COPY_EXTENSIBLE(tensord_executor_options, signature, &chosen, options));
  if ((size_t)chosen.priority >= COUNT_OF(PRIORITIES)) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "%d is not a tensord_priority", (int)chosen.priority);
  }
  if (chosen.state_of && chosen.state_of->model != model) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "state_of takes an executor that was created from this same model");
  }
  size_t signature_index;
  TRY(find_signature(&model->description.info, chosen.signature, &signature_index));
  const tensord_signature *signature = model->description.info.signatures[signature_index];
  size_t port_count = signature->input_count + signature->output_count;

  SCOPED(executor_drop)
  tensord_executor *made = calloc(1, sizeof *made + port_count * sizeof *made->buffers);
  if (!made) return FAIL_NO_MEMORY();
  model->references++;
  made->model = model;
  made->signature = signature;
  made->signature_index = signature_index;
  made->priority = PRIORITIES[chosen.priority];
  made->burst = chosen.burst;
  static _Atomic uint64_t states;
  made->state = chosen.state_of ? chosen.state_of->state : ++states;
  if (chosen.state_of) made->shares_state = chosen.state_of->shares_state = true;
  made->port_count = port_count;
  made->outputs = made->buffers + signature->input_count;
  size_t entries = port_count + signature->optional_input_count;
  if (!(made->record = malloc(sizeof(RequestHeader) + entries * MAX_BYTES_PER_PORT))) return FAIL_NO_MEMORY();
  TRY(runner_create(model->runtime, port_count, &made->runner));
  TRY(buffers_create(made));
  TRY(executor_recover(made, NEVER));
  *executor = TAKE(made);
  return TENSORD_OK;
}

const tensord_signature *tensord_executor_get_signature(const tensord_executor *executor) {
  return executor ? executor->signature : NULL;
}

tensord_status tensord_executor_measure(tensord_executor *executor, uint64_t *flops, uint64_t *memory_bytes) {
  ENTER(executor);
  tensord_model *model = executor->model;
  SCOPED_REPLY reply = {0};
  json_t *request =
      json_pack("{s:s, s:I, s:I, s:o}", "type", "Measure", "model", (json_int_t)model->handle, "signature",
                (json_int_t)executor->signature_index, "shapes", list_shapes(executor, &(Reshaping){0}));
  TRY(model_request(model, request, "Measured", &reply));
  json_int_t operations, working;
  if (json_unpack(reply.body, "{s:{s:I, s:I}}", "cost", "flops", &operations, "working_bytes", &working)) {
    return FAIL_MALFORMED("cost");
  }
  uint64_t total = model->description.info.weight_bytes + (uint64_t)working;
  for (size_t index = 0; index < executor->port_count; index++) {
    total += tensor_bytes(executor->buffers[index].port->dtype, &executor->buffers[index].shape);
  }
  if (flops) *flops = (uint64_t)operations;
  if (memory_bytes) *memory_bytes = total;
  return TENSORD_OK;
}

void tensord_executor_close(tensord_executor *executor) {
  if (!executor || runtime_is_inherited(executor->model->runtime)) return;
  if (executor->runner) {
    claims_take_guard(executor->runner);
    run_end(executor);
    claims_retire(executor->runner);
  }
  for (size_t index = 0; index < executor->port_count; index++) buffer_clear(&executor->buffers[index]);
  for (size_t index = 0; executor->optional && index < executor->signature->optional_input_count; index++) {
    buffer_clear(&executor->optional[index]);
  }
  free(executor->optional);
  tensord_model_close(executor->model);
  answers_clear(&executor->answers);
  free(executor->record);
  free(executor);
}
