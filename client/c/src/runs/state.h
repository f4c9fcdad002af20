// The states of an executor's path to the worker. client/tensord/_runs/state.py has the same table.
//
// The worker takes one record from an executor at a time, and once it has begun a run nothing can stop it. So
// a run whose caller has given up is not over: the worker may still be using its memory, and the next run has
// to wait for its reply. Only that reply, or the end of the worker, says that the memory is free.
#ifndef TENSORD_RUNS_STATE_H
#define TENSORD_RUNS_STATE_H

typedef enum {
  NO_STATE,   // In the table, for an event that the state does not take. That would be a bug.
  DETACHED,   // The daemon has no executor for it: not yet, not since the worker died, or never again.
  IDLE,       // It is attached to a worker, and no record is out.
  RUNNING,    // A record is out, and a call waits for the reply, or will.
  ABANDONED,  // A record is out, but its run has timed out or was cancelled. The next run takes it up.
  STATE_COUNT
} State;

typedef enum { ON_ATTACH, ON_SEND, ON_REPLY, ON_GIVE_UP, ON_TAKE_UP, ON_DETACH, EVENT_COUNT } Event;

static const State TRANSITIONS[STATE_COUNT][EVENT_COUNT] = {
    [DETACHED] = {[ON_ATTACH] = IDLE, [ON_DETACH] = DETACHED},
    [IDLE] = {[ON_SEND] = RUNNING, [ON_DETACH] = DETACHED},
    [RUNNING] = {[ON_REPLY] = IDLE, [ON_GIVE_UP] = ABANDONED, [ON_DETACH] = DETACHED},
    [ABANDONED] = {[ON_REPLY] = IDLE, [ON_TAKE_UP] = RUNNING, [ON_DETACH] = DETACHED},
};

#endif
