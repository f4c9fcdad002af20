// Keeps runs of different executors from racing on memory that the application gave to both.
#ifndef TENSORD_RUNS_CLAIMS_H
#define TENSORD_RUNS_CLAIMS_H

#include "tensord.h"

struct Runner;

// False if the application is inside another call on the executor. Never false because of the functions
// below, which borrow the guard of a runner whose abandoned run is in the way.
bool claims_take_guard(struct Runner *runner);

// The rest are for the holder of the guard.

// Makes the first `count` of the runner's `claims` good for the coming run, unless that would race with a run
// in flight. It has no other claims.
tensord_status claims_take(struct Runner *runner, size_t count);

// Gives them up, unless its run is still in flight.
void claims_settle(struct Runner *runner);

// Destroys the runner, or if its abandoned run still holds memory, leaves it to the runtime as an orphan.
void claims_retire(struct Runner *runner);

// When the runtime ends.
void claims_close_orphans(tensord_runtime *runtime);

#endif
