// An executor has one of libtensord's. Each run, in whichever style, binds all of its ports afresh, which
// costs no message, so the styles can be mixed.
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include "description.h"

typedef struct Allocation Allocation;
typedef struct Queue Queue;

// What API 9 has set for a port. With neither an allocation nor a buffer, an input was copied when it was
// set.
typedef struct Binding {
  bool is_set;
  Allocation *allocation;  // Counted. The run uses it in place.
  void *buffer;            // The caller's own, which each run copies.
  size_t length;
  tensord_shape shape;  // Of an input.
} Binding;

typedef struct Port {
  const tensord_port *spec;
  OH_NN_Format format;
  tensord_shape shape;  // The model's, or an output's in the latest run.
  size_t least[TENSORD_MAX_RANK], most[TENSORD_MAX_RANK];
  Binding binding;
} Port;

struct OH_NNExecutor {
  pid_t process;  // That made it. A child inherits neither its thread nor its locks in a usable state.
  tensord_runtime *runtime;
  size_t input_count, output_count;
  Port *inputs, *outputs;

  pthread_mutex_t run_lock;  // Held through a run. Guards `executor` and the bindings.
  tensord_executor *executor;

  // Held briefly, and taken after run_lock. Guards the outputs' shapes and the fields below.
  pthread_mutex_t state_lock;
  NN_OnRunDone on_run_done;
  NN_OnServiceDied on_service_died;
  Queue *queue;  // From the first asynchronous run on.
};

// executor.c
OH_NN_ReturnCode check_port_index(const char *role, size_t index, size_t count);
const tensord_shape *shape_to_run(const tensord_port *spec, const tensord_shape *given);
// Whether data of this description, in `room` bytes, can be the input.
OH_NN_ReturnCode check_input(const OH_NNExecutor *executor, size_t index, const NN_TensorDesc *description,
                             size_t room);
OH_NN_ReturnCode check_output(const OH_NNExecutor *executor, size_t index, size_t room);
OH_NN_ReturnCode check_tensors(const OH_NNExecutor *executor, NN_Tensor *inputs[], size_t input_count,
                               NN_Tensor *outputs[], size_t output_count);
// With run_lock held, and tensors that passed check_tensors.
tensord_status run_tensors(OH_NNExecutor *executor, NN_Tensor *inputs[], NN_Tensor *outputs[],
                           int timeout_ms);
// With run_lock held and every port bound. Runs, and notes the outputs' shapes.
tensord_status run_bound(OH_NNExecutor *executor, int timeout_ms);
void free_executor(OH_NNExecutor *executor);

// queue.c. Lets the queued runs end, and frees the executor after the last.
void close_queue(OH_NNExecutor *executor);

// bindings.c. Drops the executor's bindings and allocations.
void free_bindings(OH_NNExecutor *executor);

// allocation.c
// The allocation that begins at `data`, counted, or NULL.
Allocation *find_allocation(const void *data);
// NULL once the program has destroyed it.
tensord_memory *memory_of(const Allocation *allocation);
void release_allocation(Allocation *allocation);
OH_NN_Memory *create_allocation(const OH_NNExecutor *executor, const Port *port, size_t length);
// Destroys those that were made for `port`: the one given, or with NULL all. Returns whether there was any.
bool destroy_allocations(const Port *port, const OH_NN_Memory *memory);
