// The path of an executor's records to one life of a worker, and back. One thread at a time uses it.
#ifndef TENSORD_RUNS_CHANNEL_H
#define TENSORD_RUNS_CHANNEL_H

#include "control/runtime.h"

typedef struct {
  int lifeline;  // -1 while the channel is closed.
  int source;    // A burst's socket, or the descriptor that signals changes of the dealer.
  void *dealer;  // NULL for a burst.
} Channel;

#define CLOSED_CHANNEL {.lifeline = -1, .source = -1}

typedef enum {
  ARRIVED,
  NOTHING_YET,  // The time is up, the bell rang, or for no reason.
  HUNG_UP,  // The worker is gone: nothing more will come, and nothing is writing to the executor's memory.
} Arrival;

// Takes its descriptors from the daemon's Attached. Only within Work. Close the channel even after a failure.
tensord_status channel_open(Channel *channel, tensord_runtime *runtime, Reply *attached, bool burst);
void channel_close(Channel *channel);

// Never blocks. A record that cannot go is lost, as it would be with its worker.
void channel_send(Channel *channel, const void *record, size_t size);

// `buffer` has room for MAX_RECORD_BYTES. `bell` is an eventfd, which this reads if it has rung.
// After NOTHING_YET, the next reply is sure to make `source` readable.
Arrival channel_receive(Channel *channel, int bell, Time until, void *buffer, size_t *size);

// Whether a reply has come that `source` does not show. After false, the next reply is sure to make it
// readable.
bool channel_hides_reply(Channel *channel);

bool channel_has_hung_up(const Channel *channel);

#endif
