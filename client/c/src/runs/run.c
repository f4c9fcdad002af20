// A run, as a state machine that the caller's own thread drives: `begin` sends, and `advance` takes in
// replies. Nothing here allocates, unless the run fails, an output outgrows its memory, or the daemon must be
// told again.
#include <sched.h>

#include "error.h"
#include "runs/claims.h"
#include "runs/executor.h"
#include "tensor.h"

enum { RESET_TIMEOUT_MS = 60000 };

// As in client/tensord/_runs/polling.py. The price is what polling in vain may cost for each run, on average.
enum { POLLING_WINDOW_NS = 500000, POLLING_PRICE_NS = 16000, LONGEST_POLLING_PAUSE = 1024 };

static const tensord_shape NO_SHAPE = {0};

static tensord_status garbled(void) { return FAIL(TENSORD_PROTOCOL, "the worker's reply is malformed"); }

static size_t present_bytes(const PortBuffer *buffer) {
  return (size_t)tensor_bytes(buffer->port->dtype, &buffer->shape);
}

static PortEntry entry_of(const PortBuffer *buffer) {
  if (buffer->given) return (PortEntry){buffer->given->handle, 0, buffer->given->info.nbytes};
  return (PortEntry){buffer->own->handle, buffer->own_offset, buffer->own_bytes};
}

static tensord_status send_record(tensord_executor *executor, RecordKind kind) {
  if (executor->runner->cancelled) return FAIL_CANCELLED();
  uint8_t *end = executor->record + sizeof(RequestHeader);
  uint16_t frames = 0;
  for (size_t index = executor->signature->input_count; kind == KIND_RUN && index--;) {
    const PortBuffer *input = &executor->buffers[index];
    if (!input->frame) continue;
    FrameEntry entry = {(uint32_t)index, input->frame->handle, input->conversion};
    end = mempcpy(end, &entry, sizeof entry);
    frames++;
  }
  for (const PortBuffer *each = executor->buffers; each < executor->buffers + executor->port_count; each++) {
    end = put_port(end, entry_of(each), each < executor->outputs ? &each->shape : &NO_SHAPE);
  }
  for (size_t index = 0; index < executor->optional_count; index++) {
    const PortBuffer *input = &executor->optional[index];
    end = input->port ? put_port(end, entry_of(input), &input->shape)
                      : put_port(end, (PortEntry){0}, &NO_SHAPE);
  }
  runner_send(executor->runner, kind, frames, executor->record, (size_t)(end - executor->record),
              executor->deadline);
  executor->phase = kind == KIND_RUN ? COMPUTING : COLLECTING;
  return TENSORD_PENDING;
}

static tensord_status claim_memory(tensord_executor *executor) {
  size_t count = 0;
  for (const PortBuffer *each = executor->buffers; each < executor->buffers + executor->port_count; each++) {
    const tensord_memory *memory = each->given ? each->given : each->frame;
    if (memory) {
      executor->runner->claims[count++] = (Claim){memory->handle, .writes = each >= executor->outputs};
    }
  }
  return claims_take(executor->runner, count);
}

// That of the first input with a frame, or else of the first input.
static Picture picture_of(const tensord_executor *executor) {
  const PortBuffer *first = executor->buffers;
  for (const PortBuffer *input = first; input < executor->outputs; input++) {
    if (input->frame) {
      return (Picture){input->port, input->shape, true, placement_in(&input->conversion), 0};
    }
  }
  return first < executor->outputs ? (Picture){.port = first->port, .shape = first->shape} : (Picture){0};
}

// With no record out.
static tensord_status dispatch(tensord_executor *executor) {
  claims_settle(executor->runner);
  TRY(executor_recover(executor, executor->deadline));
  TRY(claim_memory(executor));
  for (const PortBuffer *input = executor->buffers; input < executor->outputs; input++) {
    if (input->given) TRY(memory_before_reading(input->given, present_bytes(input)));
    if (input->frame) TRY(memory_before_reading(input->frame, input->frame_bytes));
  }
  executor->picture = picture_of(executor);
  return send_record(executor, KIND_RUN);
}

static tensord_status read_shapes(tensord_executor *executor, Bytes tail) {
  for (size_t index = 0; index < executor->signature->output_count; index++) {
    tensord_shape shape = {0};
    if (!take_shape(&tail, &shape) || shape_is_dynamic(&shape)) return garbled();
    executor->outputs[index].shape = shape;
  }
  return tail.next == tail.end ? TENSORD_OK : garbled();
}

static tensord_status collect(tensord_executor *executor) {
  if (executor->phase == COLLECTING) {
    return FAIL(TENSORD_PROTOCOL, "the worker asked twice for larger outputs");
  }
  for (size_t index = 0; index < executor->signature->output_count; index++) {
    PortBuffer *output = &executor->outputs[index];
    uint64_t needed = tensor_bytes(output->port->dtype, &output->shape);
    if (output->given) {
      TRY(buffer_check_room(output, "output", &output->shape, output->given->info.nbytes));
    } else if (needed > output->own_bytes) {
      TRY(buffer_grow(output, needed, (Limit){executor->deadline, &executor->runner->cancelled}));
    }
  }
  return send_record(executor, KIND_COLLECT);
}

static tensord_status deliver(tensord_executor *executor) {
  for (size_t index = 0; index < executor->signature->output_count; index++) {
    const PortBuffer *output = &executor->outputs[index];
    if (tensor_bytes(output->port->dtype, &output->shape) > entry_of(output).nbytes) return garbled();
    if (output->given) TRY(memory_after_writing(output->given, present_bytes(output)));
  }
  executor->has_run = true;
  return TENSORD_OK;
}

static tensord_status take_reply(tensord_executor *executor, uint8_t status, Bytes tail) {
  if (status == REPLY_FAILED) {
    json_auto_t *failure =
        json_loadb((const char *)tail.next, (size_t)(tail.end - tail.next), JSON_ALLOW_NUL, NULL);
    return failure ? failure_from_json(failure) : garbled();
  }
  if (status != REPLY_DONE && status != REPLY_TOO_SMALL) return garbled();
  TRY(read_shapes(executor, tail));
  return status == REPLY_DONE ? deliver(executor) : collect(executor);
}

// Waits for the record that is out. TENSORD_PENDING if `until` comes first, and TENSORD_OK if it is
// answered.
static tensord_status await_reply(tensord_executor *executor, Time until, uint8_t *status, Bytes *tail) {
  Runner *runner = executor->runner;
  for (;;) {
    Time limit = runner->cancelled ? 0 : earlier(until, executor->deadline);
    switch (runner_await(runner, limit, status, tail)) {
      case REPLIED: return TENSORD_OK;
      case GARBLED: return garbled();
      case LOST:
        if (executor->phase == SETTLING) return TENSORD_OK;
        return FAIL(
            TENSORD_WORKER_LOST,
            "the worker died during the run; run again to use its successor. `tensord status` says why");
      case WAITING: break;
    }
    if (runner->cancelled) return FAIL_CANCELLED();
    Time time = now();
    if (time >= executor->deadline) {
      return FAIL(TENSORD_DEADLINE_EXCEEDED, executor->phase == SETTLING
                                                 ? "the timeout passed while an abandoned run was still going"
                                                 : "the run did not finish within its timeout");
    }
    if (time >= until) return TENSORD_PENDING;
  }
}

// The run's outcome, or TENSORD_PENDING if `until` comes first.
static tensord_status advance(tensord_executor *executor, Time until) {
  tensord_status outcome;
  do {
    uint8_t status;
    Bytes tail;
    TRY(await_reply(executor, until, &status, &tail));
    outcome = executor->phase == SETTLING ? dispatch(executor) : take_reply(executor, status, tail);
  } while (outcome == TENSORD_PENDING);
  return outcome;
}

// Whether there is an abandoned run to wait for first.
static bool begin(tensord_executor *executor, int timeout_ms) {
  Runner *runner = executor->runner;
  executor->deadline = deadline_after(timeout_ms);
  runner->cancelled = false;
  if (runner->state != ABANDONED) return false;
  runner_take_up(runner);
  executor->phase = SETTLING;
  return true;
}

// TENSORD_PENDING if the run is in flight.
static tensord_status start(tensord_executor *executor, int timeout_ms) {
  executor->has_run = false;
  return begin(executor, timeout_ms) ? TENSORD_PENDING : dispatch(executor);
}

void run_end(tensord_executor *executor) {
  runner_give_up(executor->runner);
  claims_settle(executor->runner);
  executor->phase = NO_RUN;
}

// Polls before it sleeps, because waking a core can cost more than a small model's run. After a late reply,
// enough runs go without to make up for the whole wait.
static tensord_status finish(tensord_executor *executor, Time began) {
  if (executor->phase == SETTLING) return advance(executor, NEVER);
  if (executor->polling_pause) {
    executor->polling_pause--;
    return advance(executor, NEVER);
  }
  tensord_status outcome;
  do {
    sched_yield();  // The worker may be waiting for this very core.
    outcome = advance(executor, 0);
  } while (outcome == TENSORD_PENDING && now() - began < POLLING_WINDOW_NS);
  if (outcome == TENSORD_PENDING) outcome = advance(executor, NEVER);
  Time waited = now() - began, pause = waited > POLLING_WINDOW_NS ? waited / POLLING_PRICE_NS : 0;
  executor->polling_pause = pause < LONGEST_POLLING_PAUSE ? (uint32_t)pause : LONGEST_POLLING_PAUSE;
  return outcome;
}

tensord_status tensord_executor_run(tensord_executor *executor, int timeout_ms) {
  ENTER(executor);
  TRY(executor_check_idle(executor));
  Time began = now();
  tensord_status outcome = start(executor, timeout_ms);
  if (outcome == TENSORD_PENDING) outcome = finish(executor, began);
  run_end(executor);
  return outcome;
}

// Sees to it that the descriptor becomes readable when the submitted run needs attention.
static void arm_descriptor(tensord_executor *executor) {
  Runner *runner = executor->runner;
  if (runner->epoll < 0) return;
  runner_set_alarm(runner, executor->deadline);
  if (channel_hides_reply(&runner->channel)) runner_ring(runner);
}

tensord_status tensord_executor_submit(tensord_executor *executor, int timeout_ms) {
  ENTER(executor);
  TRY(executor_check_idle(executor));
  tensord_status outcome = start(executor, timeout_ms);
  if (outcome != TENSORD_PENDING) {
    run_end(executor);
    return outcome;
  }
  arm_descriptor(executor);
  return TENSORD_OK;
}

tensord_status tensord_executor_wait(tensord_executor *executor, int timeout_ms) {
  ENTER(executor);
  if (executor->phase == NO_RUN) {
    runner_catch_up(executor->runner);
    claims_settle(executor->runner);
    return FAIL(TENSORD_INVALID_STATE, "no run is in flight; call tensord_executor_submit first");
  }
  tensord_status outcome = advance(executor, deadline_after(timeout_ms));
  if (outcome != TENSORD_PENDING) {
    run_end(executor);
    runner_set_alarm(executor->runner, NEVER);
  }
  return outcome;
}

tensord_status tensord_executor_get_fd(tensord_executor *executor, int *fd) {
  REQUIRE(fd);
  *fd = -1;
  ENTER(executor);
  TRY(runner_open_descriptor(executor->runner));
  if (executor->phase != NO_RUN) arm_descriptor(executor);
  *fd = executor->runner->epoll;
  return TENSORD_OK;
}

void tensord_executor_cancel(tensord_executor *executor) {
  if (!executor || runtime_is_inherited(executor->model->runtime)) return;
  executor->runner->cancelled = true;
  runner_ring(executor->runner);
}

void tensord_executor_report_dropped(tensord_executor *executor, uint32_t frames) {
  if (executor) executor->runner->dropped += frames;
}

tensord_status tensord_executor_reset_state(tensord_executor *executor) {
  ENTER(executor);
  TRY(executor_check_idle(executor));
  if (!executor->model->description.info.stateful) return TENSORD_OK;
  uint8_t status;
  Bytes tail;
  tensord_status settled =
      begin(executor, RESET_TIMEOUT_MS) ? await_reply(executor, NEVER, &status, &tail) : TENSORD_OK;
  run_end(executor);
  TRY(settled);
  // A new executor in the daemon has the initial state.
  runner_detach(executor->runner);
  executor->fresh_at = executor->runner->sequence;
  executor->state_lost = false;
  executor->resets_state = true;
  return executor_recover(executor, executor->deadline);
}
