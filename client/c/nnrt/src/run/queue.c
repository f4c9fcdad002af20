// Asynchronous runs: a ring of them, and the executor's thread, which runs each and calls back.

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "run/executor.h"

enum { CAPACITY = 64 };

typedef struct Job {
  int64_t deadline_ms;
  void *user_data;
  NN_OnRunDone on_run_done;
  NN_OnServiceDied on_service_died;
} Job;

// The executor's state_lock guards it. The first job keeps its place until its run has ended, so the thread
// reads it without the lock.
struct Queue {
  pthread_t thread;
  pthread_cond_t changed;
  size_t first, count;
  bool closing;
  bool closed_by_callback;  // Nobody joins the thread, so it frees the executor itself.
  Job jobs[CAPACITY];
  NN_Tensor *tensors[];  // For each job, its inputs and then its outputs.
};

static int64_t now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static NN_Tensor **tensors_of(const OH_NNExecutor *executor, size_t slot) {
  return &executor->queue->tensors[slot * (executor->input_count + executor->output_count)];
}

// Runs the first job. It leaves the ring before its callbacks, so that they, or whoever they wake, find room.
static void perform(OH_NNExecutor *executor) {
  Queue *queue = executor->queue;
  const Job job = queue->jobs[queue->first];
  NN_Tensor **inputs = tensors_of(executor, queue->first), **outputs = inputs + executor->input_count;

  pthread_mutex_lock(&executor->run_lock);
  int64_t left_ms = job.deadline_ms - now_ms();
  tensord_status status = left_ms > 0 ? run_tensors(executor, inputs, outputs, (int)left_ms) : TENSORD_OK;
  pthread_mutex_unlock(&executor->run_lock);
  OH_NN_ReturnCode code =
      left_ms > 0 ? from_status(status) : FAIL(OH_NN_TIMEOUT, "the run's time was up before its turn came");

  void *results[MAX_PORTS];
  for (size_t i = 0; i < executor->output_count; i++) {
    results[i] = outputs[i];
  }
  pthread_mutex_lock(&executor->state_lock);
  queue->first = (queue->first + 1) % CAPACITY;
  queue->count--;
  pthread_mutex_unlock(&executor->state_lock);

  bool died =
      status == TENSORD_WORKER_LOST || status == TENSORD_STATE_LOST || status == TENSORD_DAEMON_UNAVAILABLE;
  if (died && job.on_service_died) {
    job.on_service_died(job.user_data);
  }
  job.on_run_done(job.user_data, code, results, (int32_t)executor->output_count);
}

static void free_with_queue(OH_NNExecutor *executor) {
  pthread_cond_destroy(&executor->queue->changed);
  free(executor->queue);
  free_executor(executor);
}

static void *serve(void *argument) {
  OH_NNExecutor *executor = argument;
  pthread_mutex_lock(&executor->state_lock);
  Queue *queue = executor->queue;
  while (queue->count || !queue->closing) {
    if (!queue->count) {
      pthread_cond_wait(&queue->changed, &executor->state_lock);
      continue;
    }
    pthread_mutex_unlock(&executor->state_lock);
    perform(executor);
    pthread_mutex_lock(&executor->state_lock);
  }
  pthread_mutex_unlock(&executor->state_lock);
  if (queue->closed_by_callback) {
    pthread_detach(pthread_self());
    free_with_queue(executor);
  }
  return NULL;
}

static OH_NN_ReturnCode start_queue(OH_NNExecutor *executor) {
  size_t ports = executor->input_count + executor->output_count;
  Queue *queue = allocate(1, sizeof *queue + CAPACITY * ports * sizeof(NN_Tensor *));
  if (!queue) {
    return OH_NN_MEMORY_ERROR;
  }
  // The thread inherits this mask, so the program's signals never land on it.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int error = pthread_create(&queue->thread, NULL, serve, executor);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (error) {
    free(queue);
    errno = error;
    return FAIL(OH_NN_MEMORY_ERROR, "cannot start a thread for asynchronous runs: %m");
  }
  pthread_cond_init(&queue->changed, NULL);
  executor->queue = queue;
  return OH_NN_SUCCESS;
}

void close_queue(OH_NNExecutor *executor) {
  Queue *queue = executor->queue;
  pthread_mutex_lock(&executor->state_lock);
  bool in_callback = pthread_equal(queue->thread, pthread_self());
  queue->closing = true;
  queue->closed_by_callback = in_callback;
  pthread_cond_signal(&queue->changed);
  pthread_mutex_unlock(&executor->state_lock);
  if (!in_callback) {
    pthread_join(queue->thread, NULL);
    free_with_queue(executor);
  }
}

// With state_lock held.
static OH_NN_ReturnCode enqueue(OH_NNExecutor *executor, NN_Tensor *inputs[], NN_Tensor *outputs[],
                                int32_t timeout_ms, void *user_data) {
  if (!executor->on_run_done) {
    return FORBIDDEN("nothing would tell of the run's end; call OH_NNExecutor_SetOnRunDone first");
  }
  if (!executor->queue) {
    TRY(start_queue(executor));
  }
  Queue *queue = executor->queue;
  if (queue->closing) {
    return FORBIDDEN("the executor is being destroyed");
  }
  if (queue->count == CAPACITY) {
    return FORBIDDEN("the executor has %d unfinished runs; wait for a callback", CAPACITY);
  }
  size_t slot = (queue->first + queue->count++) % CAPACITY;
  queue->jobs[slot] =
      (Job){now_ms() + timeout_ms, user_data, executor->on_run_done, executor->on_service_died};
  NN_Tensor **tensors = tensors_of(executor, slot);
  memcpy(tensors, inputs, executor->input_count * sizeof *tensors);
  memcpy(tensors + executor->input_count, outputs, executor->output_count * sizeof *tensors);
  pthread_cond_signal(&queue->changed);
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNExecutor_RunAsync(OH_NNExecutor *executor, NN_Tensor *inputTensor[], size_t inputCount,
                                        NN_Tensor *outputTensor[], size_t outputCount, int32_t timeout,
                                        void *userData) {
  REQUIRE(executor != NULL && inputTensor != NULL && outputTensor != NULL && outputCount <= MAX_PORTS);
  REQUIRE(timeout >= 0 && userData != NULL);
  TRY(check_tensors(executor, inputTensor, inputCount, outputTensor, outputCount));
  if (executor->process != getpid()) {
    return FORBIDDEN("the executor was inherited through fork; build the model again in this process");
  }
  pthread_mutex_lock(&executor->state_lock);
  OH_NN_ReturnCode code = enqueue(executor, inputTensor, outputTensor, timeout, userData);
  pthread_mutex_unlock(&executor->state_lock);
  return code;
}

OH_NN_ReturnCode OH_NNExecutor_SetOnRunDone(OH_NNExecutor *executor, NN_OnRunDone onRunDone) {
  REQUIRE(executor != NULL && onRunDone != NULL);
  pthread_mutex_lock(&executor->state_lock);
  executor->on_run_done = onRunDone;
  pthread_mutex_unlock(&executor->state_lock);
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNExecutor_SetOnServiceDied(OH_NNExecutor *executor, NN_OnServiceDied onServiceDied) {
  REQUIRE(executor != NULL && onServiceDied != NULL);
  pthread_mutex_lock(&executor->state_lock);
  executor->on_service_died = onServiceDied;
  pthread_mutex_unlock(&executor->state_lock);
  return OH_NN_SUCCESS;
}
