// A thread of the library's own, which its owner can stop whatever it is waiting for.
#ifndef TENSORD_CAMERAS_BACKGROUND_H
#define TENSORD_CAMERAS_BACKGROUND_H

#include <pthread.h>

#include "control/connection.h"

// Zeroed until it is started.
typedef struct {
  pthread_t thread;
  bool running;
  int bell;  // An eventfd that rings when it is to stop.
  atomic_bool stopping;
} Background;

tensord_status background_start(Background *background, void *(*work)(void *), void *context);

// Returns when the thread has ended. It does nothing for one that is not running.
void background_stop(Background *background);

// For the thread: sleeps until `fd`, unless it is -1, is readable or the time has come. False if it is to
// stop.
bool background_wait(Background *background, int fd, Time until);

// For the thread's calls to the daemon.
static inline Limit background_limit(const Background *background) {
  return (Limit){NEVER, &background->stopping};
}

#endif
