#include <signal.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include "harness.h"

SCENARIO(each_run_returns_its_own_result) {
  tensord_executor *executor = fake_executor(", \"add\": 7");
  for (int32_t value = 1; value <= 50; value++) CHECK(echo(executor, value) == value + 7);
  tensord_executor_close(executor);
}

SCENARIO(a_failed_run_leaves_no_output) {
  tensord_executor *executor = fake_executor("");
  tensord_tensor output;
  FAILS(tensord_executor_get_output(executor, 0, &output), INVALID_STATE, "has not run");
  CHECK(echo(executor, 1) == 1);
  prepare(executor, 2, FAIL, 0);
  FAILS(tensord_executor_run(executor, PATIENT), RUN_FAILED, "the fake model refuses these inputs");
  FAILS(tensord_executor_get_output(executor, 0, &output), INVALID_STATE, "last run failed");
  CHECK(!output.data && echo(executor, 3) == 3);
  tensord_executor_close(executor);
}

SCENARIO(a_dynamic_input_grows_and_shrinks) {
  tensord_executor *executor = fake_executor(DYNAMIC_ROWS ", \"weight_bytes\": 1000");
  static int32_t values[50000];
  for (int32_t index = 0; index < 50000; index++) values[index] = index;
  int32_t lengths[] = {3, 50000, 0, 17};
  for (size_t index = 0; index < 4; index++) {
    size_t nbytes = 4 * (size_t)lengths[index];
    tensord_tensor output;
    OK(tensord_executor_set_input(executor, 0, values, nbytes, SHAPE(lengths[index])));
    OK(tensord_executor_run(executor, PATIENT));
    OK(tensord_executor_get_output(executor, 0, &output));
    CHECK(output.shape.rank == 1 && output.shape.sizes[0] == lengths[index] && output.nbytes == nbytes);
    CHECK(!memcmp(output.data, values, nbytes));
  }
  uint64_t flops, memory;
  OK(tensord_executor_measure(executor, &flops, &memory));
  CHECK(flops == 2 * 17 && memory == 1000 + 16 * 17 + 2 * 4 * 17 + 16);

  FAILS(tensord_executor_set_input_with_memory(executor, 0, NULL, SHAPE(INT32_MAX)), BUDGET_EXCEEDED, "");
  CHECK(echo(executor, 5) == 5);
  tensord_executor_close(executor);
}

SCENARIO(an_output_that_outgrows_its_memory_is_collected_without_a_second_run) {
  keep_journal();
  tensord_executor *executor = fake_executor(DYNAMIC_ROWS);
  tensord_tensor output;
  prepare(executor, 1, ROWS, 100000);
  OK(tensord_executor_submit(executor, PATIENT));
  OK(await_by_descriptor(executor));
  OK(tensord_executor_get_output(executor, 0, &output));
  CHECK(output.shape.sizes[0] == 100000 && ((int32_t *)output.data)[99999] == 99999);
  ask("expect_runs 1");

  tensord_memory *small = allocate(64);
  OK(tensord_executor_set_output_with_memory(executor, 0, small));
  FAILS(tensord_executor_run(executor, PATIENT), BUFFER_TOO_SMALL, "needs 400000 bytes for int32 (100000)");
  CHECK(echo(executor, 2) == 2 && *words_of(small) == 2);
  tensord_memory_close(small);
  tensord_executor_close(executor);
}

SCENARIO(a_late_reply_never_answers_a_later_run) {
  keep_journal();
  tensord_executor *executor = fake_executor("");
  abandon_at_gate(executor, 1, 0);
  prepare(executor, 2, ECHO, 0);
  FAILS(tensord_executor_run(executor, 10), DEADLINE_EXCEEDED, "an abandoned run was still going");
  OK(tensord_executor_submit(executor, PATIENT));
  CHECK(tensord_executor_wait(executor, 5) == TENSORD_PENDING);
  ask("open_gate 0");
  OK(await_by_descriptor(executor));
  CHECK(first_output(executor) == 2 && echo(executor, 3) == 3);
  ask("expect_runs 1 2 3");
  tensord_executor_close(executor);
}

SCENARIO(a_run_that_is_cancelled_or_expires_in_the_queue_never_starts) {
  keep_journal();
  tensord_model *model = fake_model("");
  tensord_executor *executors[4];
  for (int index = 0; index < 4; index++) executors[index] = executor_of(model);
  abandon_at_gate(executors[0], 1, 0);  // The daemon has two lanes.
  abandon_at_gate(executors[1], 2, 0);
  tensord_executor *expiring = executors[2], *cancelled = executors[3];
  prepare(expiring, 3, ECHO, 0);
  FAILS(tensord_executor_run(expiring, 10), DEADLINE_EXCEEDED, "");
  prepare(cancelled, 4, ECHO, 0);
  tensord_executor_report_dropped(cancelled, 100);
  OK(tensord_executor_submit(cancelled, TENSORD_FOREVER));
  CHECK(tensord_executor_wait(cancelled, 10) == TENSORD_PENDING);
  tensord_executor_cancel(cancelled);
  FAILS(await_by_descriptor(cancelled), RUN_CANCELLED, "cancelled");
  ask("await_dropped 102");
  ask("open_gate 0");
  CHECK(echo(expiring, 5) == 5 && echo(cancelled, 6) == 6);
  ask("expect_runs 1 2 5 6");
  for (int index = 0; index < 4; index++) tensord_executor_close(executors[index]);
  tensord_model_close(model);
}

SCENARIO(the_descriptor_wakes_for_every_run_and_for_a_timeout) {
  keep_journal();
  tensord_executor *executor = fake_executor("");
  int fd, again;
  OK(tensord_executor_get_fd(executor, &fd));
  for (int32_t value = 1; value <= 200; value++) {
    prepare(executor, value, ECHO, 0);
    OK(tensord_executor_submit(executor, PATIENT));
    tensord_status status;
    do CHECK(is_readable(fd, PATIENT / 2));
    while ((status = tensord_executor_wait(executor, 0)) == TENSORD_PENDING);
    CHECK(status == TENSORD_OK && first_output(executor) == value);
  }
  prepare(executor, 1000, GATE, 0);
  OK(tensord_executor_submit(executor, 20));
  FAILS(await_by_descriptor(executor), DEADLINE_EXCEEDED, "");
  ask("open_gate 0");
  CHECK(echo(executor, 1) == 1);

  for (int wakeups = 0; is_readable(fd, 10); wakeups++) {
    FAILS(tensord_executor_wait(executor, 0), INVALID_STATE, "no run is in flight");
    CHECK(wakeups < 10);
  }
  OK(tensord_executor_get_fd(executor, &again));
  CHECK(again == fd);
  tensord_executor_close(executor);
}

SCENARIO(an_executor_cannot_change_while_its_run_is_in_flight) {
  tensord_executor *executor = fake_executor("");
  tensord_tensor output;
  prepare(executor, 1, ECHO, 0);
  OK(tensord_executor_submit(executor, PATIENT));
  FAILS(tensord_executor_run(executor, PATIENT), BUSY, "in flight");
  FAILS(tensord_executor_submit(executor, PATIENT), BUSY, "in flight");
  FAILS(tensord_executor_set_input_with_memory(executor, 0, NULL, NULL), BUSY, "in flight");
  FAILS(tensord_executor_set_output_with_memory(executor, 0, NULL), BUSY, "in flight");
  FAILS(tensord_executor_reset_state(executor), BUSY, "in flight");
  FAILS(tensord_executor_get_output(executor, 0, &output), INVALID_STATE, "is running");
  OK(tensord_executor_wait(executor, TENSORD_FOREVER));
  tensord_executor_cancel(executor);  // With no run in flight, it means nothing.
  CHECK(first_output(executor) == 1 && echo(executor, 2) == 2);
  OK(tensord_executor_submit(executor, PATIENT));
  tensord_executor_close(executor);
}

SCENARIO(state_belongs_to_an_executor_and_can_be_reset) {
  keep_journal();
  tensord_model *model = fake_model(STATEFUL);
  CHECK(tensord_model_get_info(model)->stateful);
  tensord_executor *first = executor_of(model), *second = executor_of(model);
  CHECK(echo(first, 10) == 11 && echo(first, 10) == 12 && echo(second, 10) == 11);
  abandon_at_gate(first, 20, 0);
  ask("open_gate 0");
  OK(tensord_executor_reset_state(first));
  CHECK(echo(first, 10) == 11 && echo(second, 10) == 12);
  tensord_executor_close(first);
  tensord_executor_close(second);
  tensord_model_close(model);
}

static _Thread_local int yields;

// It stands in for libc's.
int sched_yield(void) {
  yields++;
  return (int)syscall(SYS_sched_yield);
}

SCENARIO(only_a_blocking_run_polls_and_a_late_reply_stops_that) {
  tensord_executor *executor = fake_executor("");
  prepare(executor, 1, SLEEP, 20);
  OK(tensord_executor_submit(executor, PATIENT));
  OK(tensord_executor_wait(executor, PATIENT));
  CHECK(!yields);
  OK(tensord_executor_run(executor, PATIENT));
  CHECK(yields);
  yields = 0;
  CHECK(echo(executor, 2) == 2 && !yields);
  tensord_executor_close(executor);
}

static atomic_int alarms;
static tensord_executor *_Atomic to_cancel;

static void on_alarm(int number) {
  (void)number;
  alarms++;
  tensord_executor_cancel(to_cancel);
}

SCENARIO(a_signal_cuts_no_call_short_but_its_handler_can_cancel) {
  keep_journal();
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm}, NULL);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
  tensord_executor *executor = fake_executor("");
  prepare(executor, 1, SLEEP, 20);
  OK(tensord_executor_run(executor, PATIENT));
  CHECK(first_output(executor) == 1 && alarms > 0);
  prepare(executor, 2, GATE, 0);
  to_cancel = executor;
  FAILS(tensord_executor_run(executor, TENSORD_FOREVER), RUN_CANCELLED, "cancelled");
  to_cancel = NULL;
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
  tensord_executor_close(executor);
}

typedef struct {
  tensord_model *model;
  tensord_memory *shared;
  tensord_executor *common;
  int32_t base;
} Work;

// Runs of its own, runs that compete for one output, runs that are given up, and calls that compete for an
// executor.
static void *work(void *argument) {
  Work *given = argument;
  for (int32_t round = 1; round <= 4; round++) {
    tensord_executor *executor = executor_of(given->model);
    for (int32_t value = given->base; value < given->base + 10; value++) {
      OK(tensord_executor_set_output_with_memory(executor, 0, NULL));
      CHECK(echo(executor, value) == value);
      OK(tensord_executor_set_output_with_memory(executor, 0, given->shared));
      tensord_status status = tensord_executor_run(executor, value % 2 ? 0 : PATIENT);
      CHECK(status == TENSORD_OK || status == TENSORD_BUSY || status == TENSORD_DEADLINE_EXCEEDED);
      status = tensord_executor_run(given->common, PATIENT);
      CHECK(status == TENSORD_OK || status == TENSORD_BUSY || status == TENSORD_RUN_CANCELLED);
      tensord_executor_cancel(given->common);
      tensord_memory_close(allocate(100));
    }
    tensord_executor_close(executor);
  }
  return NULL;
}

SCENARIO(threads_share_a_runtime_a_model_memory_and_an_executor) {
  tensord_model *model = fake_model("");
  tensord_memory *shared = allocate(16);
  tensord_executor *common = executor_of(model);
  pthread_t threads[4];
  Work works[4];
  for (int index = 0; index < 4; index++) {
    works[index] = (Work){model, shared, common, 100 * (index + 1)};
    CHECK(!pthread_create(&threads[index], NULL, work, &works[index]));
  }
  for (int index = 0; index < 4; index++) pthread_join(threads[index], NULL);
  CHECK(echo(common, 1) == 1);
  tensord_executor_close(common);
  tensord_memory_close(shared);
  tensord_model_close(model);
}
