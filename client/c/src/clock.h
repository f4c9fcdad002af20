// Times are nanoseconds of CLOCK_MONOTONIC, as on the wire.
#ifndef TENSORD_CLOCK_H
#define TENSORD_CLOCK_H

#include <poll.h>
#include <stdint.h>
#include <time.h>

typedef uint64_t Time;

#define NEVER ((Time)1 << 63)
#define MILLISECOND ((Time)1000000)
#define SECOND (1000 * MILLISECOND)

static inline Time now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (Time)time.tv_sec * SECOND + (Time)time.tv_nsec;
}

static inline Time deadline_after(int timeout_ms) {
  return timeout_ms < 0 ? NEVER : now() + (Time)timeout_ms * MILLISECOND;
}

static inline Time earlier(Time first, Time second) { return first < second ? first : second; }

static inline struct timespec as_timespec(Time time) {
  return (struct timespec){.tv_sec = (time_t)(time / SECOND), .tv_nsec = (long)(time % SECOND)};
}

// As poll. A signal ends it early, so callers look at the clock and not at the result.
static inline int poll_until(struct pollfd *fds, nfds_t count, Time until) {
  if (until == NEVER) return ppoll(fds, count, NULL, NULL);
  struct timespec remaining = as_timespec(until - earlier(until, now()));
  return ppoll(fds, count, &remaining, NULL);
}

#endif
