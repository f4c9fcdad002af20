#include <sys/resource.h>
#include <sys/wait.h>

#include "harness.h"

CRASH_SCENARIO(a_run_fails_with_its_worker_and_the_next_goes_to_the_successor) {
  keep_journal();
  tensord_executor *executor = fake_executor(""), *idle = fake_executor(""),
                   *stateful = fake_executor(STATEFUL);
  int fd;
  OK(tensord_executor_get_fd(idle, &fd));
  CHECK(echo(stateful, 10) == 11 && echo(stateful, 10) == 12);
  prepare(executor, 1, GATE, 0);
  OK(tensord_executor_submit(executor, TENSORD_FOREVER));
  ask("await_run 1");
  ask("kill_worker");
  FAILS(await_by_descriptor(executor), WORKER_LOST, "the worker died");
  CHECK(echo(executor, 2) == 2);

  CHECK(is_readable(fd, 0));
  FAILS(tensord_executor_wait(idle, 0), INVALID_STATE, "no run");
  CHECK(!is_readable(fd, 0));
  prepare(idle, 3, ECHO, 0);
  OK(tensord_executor_submit(idle, PATIENT));
  OK(await_by_descriptor(idle));
  CHECK(first_output(idle) == 3);

  FAILS(tensord_executor_run(stateful, PATIENT), STATE_LOST, "starts afresh");
  CHECK(echo(stateful, 10) == 11);
  ask("expect_runs 10 10 1 2 3 10");
  tensord_executor_close(executor);
  tensord_executor_close(idle);
  tensord_executor_close(stateful);
}

CRASH_SCENARIO(everything_is_registered_again_after_a_restart) {
  tensord_model *model = fake_model(DYNAMIC_ROWS ", \"add\": 1"), *served;
  OK(tensord_open_model(runtime, "served", &served));
  tensord_executor *executor = executor_of(model), *opened = executor_of(served);
  tensord_memory *input = allocate(400000), *unbound = allocate(400000);
  OK(tensord_executor_set_input_with_memory(executor, 0, input, SHAPE(100000)));
  CHECK(echo(executor, 1) == 2);
  tensord_tensor before, after;
  OK(tensord_executor_get_output(executor, 0, &before));
  words_of(input)[0] = 41;

  ask("restart");
  CHECK(echo(executor, 0) == 42 && echo(opened, 1) == 101);
  OK(tensord_executor_get_output(executor, 0, &after));
  CHECK(after.data == before.data && after.nbytes == 400000);
  OK(tensord_executor_set_output_with_memory(executor, 0, unbound));
  CHECK(echo(executor, 7) == 8 && words_of(unbound)[99999] == 8);

  ask("change_served_model");
  ask("restart");
  FAILS(tensord_executor_run(opened, PATIENT), INVALID_STATE, "another version of this model");
  void *blob;
  size_t nbytes;
  OK(tensord_model_export(model, &blob, &nbytes));
  free(blob);
  tensord_memory_close(input);
  tensord_memory_close(unbound);
  tensord_executor_close(executor);
  tensord_executor_close(opened);
  tensord_model_close(model);
  tensord_model_close(served);
}

static void *run_in_haste(void *executor) {
  tensord_status status;
  for (int tries = 0; (status = tensord_executor_run(executor, 50)); tries++) {
    CHECK(status == TENSORD_DEADLINE_EXCEEDED || status == TENSORD_DAEMON_UNAVAILABLE);
    CHECK(tries < PATIENT / 50);
  }
  return NULL;
}

CRASH_SCENARIO(runs_whose_timeout_is_shorter_than_the_recovery_still_recover) {
  tensord_executor *first = fake_executor(", \"add\": 1"), *second = fake_executor(", \"add\": 2");
  prepare(first, 10, ECHO, 0);
  prepare(second, 10, ECHO, 0);
  ask("stop");
  FAILS(tensord_executor_run(first, 20), DAEMON_UNAVAILABLE, "has not come back");
  ask("start");
  pthread_t thread;
  CHECK(!pthread_create(&thread, NULL, run_in_haste, second));
  run_in_haste(first);
  pthread_join(thread, NULL);
  CHECK(first_output(first) == 11 && first_output(second) == 12);
  tensord_executor_close(first);
  tensord_executor_close(second);
}

static void *allocate_and_close(void *unused) {
  tensord_memory_close(allocate(16));
  return unused;
}

static atomic_bool cancelling = true;

static void *keep_cancelling(void *executor) {
  for (; cancelling; usleep(1000)) tensord_executor_cancel(executor);
  return NULL;
}

CRASH_SCENARIO(a_run_that_awaits_the_daemon_can_be_cancelled_while_another_thread_waits_on) {
  tensord_executor *executor = fake_executor("");
  pthread_t waiter, canceller;
  ask("stop");
  CHECK(!pthread_create(&waiter, NULL, allocate_and_close, NULL));
  ask("await_sleeping_threads %d", getpid());
  CHECK(!pthread_create(&canceller, NULL, keep_cancelling, executor));
  FAILS(tensord_executor_run(executor, TENSORD_FOREVER), RUN_CANCELLED, "cancelled");
  cancelling = false;
  pthread_join(canceller, NULL);
  ask("start");
  pthread_join(waiter, NULL);
  CHECK(echo(executor, 1) == 1);
  tensord_executor_close(executor);
}

static void *allocate_in_vain(void *hasty) {
  tensord_memory *memory;
  FAILS(tensord_allocate_memory(hasty, 64, &memory), DAEMON_UNAVAILABLE, "has not answered");
  return NULL;
}

static double seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

CRASH_SCENARIO(threads_wait_side_by_side_for_a_hung_daemon_and_a_run_hears_cancel) {
  enum { THREADS = 16 };
  tensord_runtime *hasty;
  OK(tensord_connect(&(tensord_connect_options){sizeof(tensord_connect_options), .timeout_ms = 1000},
                     &hasty));
  tensord_runtime_close(runtime);
  OK(tensord_connect(&(tensord_connect_options){sizeof(tensord_connect_options), .timeout_ms = INT32_MAX},
                     &runtime));
  tensord_executor *executor = fake_executor("");
  ask("freeze_and_kill_worker");

  pthread_t threads[THREADS], waiter, canceller;
  double start = seconds();
  for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, allocate_in_vain, hasty));
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  CHECK(seconds() - start >= 1 && seconds() - start < THREADS / 2);

  // First the run has the connection to itself, and then another thread has it.
  CHECK(!pthread_create(&canceller, NULL, keep_cancelling, executor));
  FAILS(tensord_executor_run(executor, TENSORD_FOREVER), RUN_CANCELLED, "cancelled");
  CHECK(!pthread_create(&waiter, NULL, allocate_and_close, NULL));
  ask("await_sleeping_threads %d", getpid());
  FAILS(tensord_executor_run(executor, TENSORD_FOREVER), RUN_CANCELLED, "cancelled");
  cancelling = false;
  pthread_join(canceller, NULL);
  ask("thaw");
  pthread_join(waiter, NULL);
  CHECK(echo(executor, 1) == 1);
  tensord_executor_close(executor);
  tensord_runtime_close(hasty);
}

CRASH_SCENARIO(a_silent_or_absent_daemon_is_an_error_and_never_a_signal) {
  tensord_runtime *hasty, *refused;
  tensord_memory *memory;
  OK(tensord_connect(&(tensord_connect_options){sizeof(tensord_connect_options), .timeout_ms = 1500},
                     &hasty));
  ask("freeze");
  FAILS(tensord_allocate_memory(hasty, 64, &memory), DAEMON_UNAVAILABLE, "has not answered for 1.5 s");
  ask("stop");
  FAILS(tensord_allocate_memory(hasty, 64, &memory), DAEMON_UNAVAILABLE, "has not come back");
  FAILS(tensord_connect(NULL, &refused), DAEMON_UNAVAILABLE, "Start one with `tensord serve`");
  CHECK(!memory && !refused);
  tensord_runtime_close(hasty);
}

SCENARIO(a_forked_child_cannot_disturb_its_parent) {
  tensord_executor *executor = fake_executor("");
  tensord_memory *memory = allocate(16), *refused;
  CHECK(echo(executor, 1) == 1);
  // A thread that is inside a sanitizer's allocator would leave it locked in the child.
  ask("await_sleeping_threads %d", getpid());
  pid_t child = fork();
  if (!child) {
    FAILS(tensord_executor_run(executor, PATIENT), INVALID_STATE, "belongs to the parent");
    FAILS(tensord_allocate_memory(runtime, 16, &refused), INVALID_STATE, "belongs to the parent");
    tensord_executor_cancel(executor);
    tensord_executor_close(executor);
    tensord_memory_close(memory);
    tensord_runtime_close(runtime);
#ifdef __SANITIZE_THREAD__
    burst = true;  // ThreadSanitizer allows no new threads after a fork.
#endif
    OK(tensord_connect(NULL, &runtime));
    _exit(echo(fake_executor(""), 2) != 2);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  OK(tensord_executor_set_output_with_memory(executor, 0, memory));
  CHECK(echo(executor, 3) == 3);
  tensord_memory_close(memory);
  tensord_executor_close(executor);
}

SCENARIO(running_out_of_descriptors_is_an_error_at_every_step) {
  tensord_model *model = fake_model("");
  tensord_executor *executor = NULL;
  tensord_executor_options options = {sizeof options, .burst = burst};
  struct rlimit usual;
  CHECK(!getrlimit(RLIMIT_NOFILE, &usual));
  for (rlim_t limit = 3; !executor; limit++) {
    CHECK(limit < 100 && !setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, usual.rlim_max}));
    tensord_status status = tensord_create_executor(model, &options, &executor);
    if (status) FAILS(status, BUDGET_EXCEEDED, "open files");
  }
  CHECK(echo(executor, 1) == 1 && !setrlimit(RLIMIT_NOFILE, &usual));
  tensord_executor_close(executor);
  tensord_model_close(model);
}

SCENARIO(running_out_of_descriptors_harms_no_other_handle) {
  tensord_executor *executor = fake_executor(STATEFUL);
  tensord_memory *refused;
  struct rlimit usual;
  CHECK(echo(executor, 10) == 11);
  CHECK(!getrlimit(RLIMIT_NOFILE, &usual) && !setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, usual.rlim_max}));
  tensord_status status = tensord_allocate_memory(runtime, 16, &refused);
  CHECK(!setrlimit(RLIMIT_NOFILE, &usual) && echo(executor, 10) == 12);
  FAILS(status, BUDGET_EXCEEDED, "open files");
  tensord_executor_close(executor);
}
