// An executor's side of the run protocol: one record out, its reply back, and the descriptor that tells when.
// It knows nothing of models or memory, so it can outlive its executor to see an abandoned run end.
#ifndef TENSORD_RUNS_RUNNER_H
#define TENSORD_RUNS_RUNNER_H

#include "runs/channel.h"
#include "runs/record.h"
#include "runs/state.h"

typedef struct {
  uint32_t memory;  // Its handle.
  bool writes;
} Claim;

typedef struct Runner {
  // For any thread.
  tensord_runtime *runtime;  // No reference: the executor holds one, and the runtime closes orphans.
  atomic_bool guard;
  atomic_bool cancelled;
  atomic_uint dropped;  // Frames to report with the next record.
  int bell;             // An eventfd that wakes whoever waits.

  // For the holder of the guard.
  uint32_t handle;  // Of the executor in the daemon, or 0.
  Channel channel;
  uint8_t token[TOKEN_BYTES];
  uint64_t sequence;
  State state;  // Only runner.c changes it.
  int epoll;    // The application's descriptor: the bell, the timer and the channel. -1 until it asks.
  int timer;
  uint8_t *reply;

  // Changed under the runtime's `claiming`, by the holder of the guard.
  struct Runner *next_claimant;
  bool orphan;  // Its executor is closed.
  size_t claim_count;
  Claim claims[];
} Runner;

static inline bool runner_is_in_flight(const Runner *runner) {
  return runner->state == RUNNING || runner->state == ABANDONED;
}

tensord_status runner_create(tensord_runtime *runtime, size_t port_count, Runner **runner);
void runner_destroy(Runner *runner);

// Takes the daemon's Attached. Only within Work, and while it is detached. Detach it again after a failure.
tensord_status runner_attach(Runner *runner, Reply *attached, bool burst);
// Closes the channel, so that nothing is sent twice, and frees the executor in the daemon.
void runner_detach(Runner *runner);

// Fills in the header, which `record` has room for at its start, and sends the record.
void runner_send(Runner *runner, RecordKind kind, uint16_t frames, uint8_t *record, size_t size,
                 Time deadline);

// Abandons the record that is out, if a call was waiting for it, and asks the worker to drop it.
void runner_give_up(Runner *runner);
// Goes back to waiting for the abandoned record.
void runner_take_up(Runner *runner);

typedef enum { REPLIED, WAITING, LOST, GARBLED } Progress;

// Waits for the reply to the record that is out, and skips all others. WAITING may come before `until`. After
// LOST it is detached. `tail` is what follows the reply's header, until the next call.
Progress runner_await(Runner *runner, Time until, uint8_t *status, Bytes *tail);

// While nobody waits: takes in what has come, without blocking. That ends an abandoned run, if it is over.
void runner_catch_up(Runner *runner);

// Any thread, and a signal handler, may call it.
void runner_ring(Runner *runner);

// Makes `epoll` and `timer`, unless that is done.
tensord_status runner_open_descriptor(Runner *runner);
// Has the descriptor, if there is one, become readable at this time. NEVER takes that back.
void runner_set_alarm(Runner *runner, Time time);

#endif
