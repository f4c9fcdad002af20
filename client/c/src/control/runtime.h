// The control connection as threads share it, and making it again after the daemon has restarted.
#ifndef TENSORD_CONTROL_RUNTIME_H
#define TENSORD_CONTROL_RUNTIME_H

#include <pthread.h>

#include "control/connection.h"

struct Runner;

struct tensord_runtime {
  atomic_size_t references;
  unsigned forks;  // How many forks lay behind this process when it connected.
  char *directory;
  json_t *name;
  atomic_uint_least64_t last_handle;
  atomic_bool trusts_unsealed_memory;
  atomic_uint_least64_t max_model_bytes;  // 0 if the daemon does not say.

  pthread_mutex_t lock;  // Guards the next five, and is never held while waiting.
  pthread_cond_t turn_ended;
  bool turn_taken;
  uint32_t *releases;  // Handles whose Release has yet to be sent.
  size_t release_count, release_capacity;

  // For the thread whose turn it is.
  Connection connection;
  void *zmq;  // Made with the first executor that needs it, since it starts threads.

  pthread_mutex_t claiming;  // Guards `claimants` and their claims. Take it before `lock`.
  struct Runner *claimants;  // Those with a run in flight on memory that the application gave.
};

// Done on a live connection, and again from the start if the daemon restarts meanwhile.
typedef tensord_status Work(Connection *connection, void *context);
tensord_status runtime_call(tensord_runtime *runtime, Work *work, void *context);

// The same for a run.
tensord_status runtime_call_until(tensord_runtime *runtime, Limit limit, Work *work, void *context);

// Refuses a model that the daemon would, before a copy of it has filled the board's memory.
tensord_status runtime_check_model_size(tensord_runtime *runtime, uint64_t nbytes);

// One request that names no handle. The arguments are those of connection_call.
tensord_status runtime_request(tensord_runtime *runtime, json_t *request, int fd, const char *expected,
                               Reply *reply);

// A number that has never named anything on this runtime.
tensord_status runtime_new_handle(tensord_runtime *runtime, uint32_t *handle);

// Frees the handle in the daemon, unless it is 0. It never blocks, so it is safe even within Work.
void runtime_release(tensord_runtime *runtime, uint32_t handle);

tensord_runtime *runtime_retain(tensord_runtime *runtime);

// In a forked child no lock can be trusted, and a word on the socket would be taken for the parent's.
bool runtime_is_inherited(const tensord_runtime *runtime);
tensord_status runtime_check(const tensord_runtime *runtime);

#endif
