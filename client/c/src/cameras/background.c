#include "cameras/background.h"

#include <errno.h>
#include <signal.h>
#include <sys/eventfd.h>

#include "error.h"

tensord_status background_start(Background *background, void *(*work)(void *), void *context) {
  if ((background->bell = eventfd(0, EFD_CLOEXEC)) < 0) return FAIL_SYSTEM("make an eventfd");
  // The thread inherits the mask, so the program's handlers never run on it.
  sigset_t all, former;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &former);
  int error = pthread_create(&background->thread, NULL, work, context);
  pthread_sigmask(SIG_SETMASK, &former, NULL);
  if (error) {
    close_fd(&background->bell);
    errno = error;
    return FAIL_SYSTEM("start a thread");
  }
  background->running = true;
  return TENSORD_OK;
}

void background_stop(Background *background) {
  if (!background->running) return;
  background->stopping = true;
  eventfd_write(background->bell, 1);
  pthread_join(background->thread, NULL);
  close_fd(&background->bell);
  background->running = false;
}

bool background_wait(Background *background, int fd, Time until) {
  struct pollfd events[] = {{.fd = background->bell, .events = POLLIN}, {.fd = fd, .events = POLLIN}};
  poll_until(events, COUNT_OF(events), until);
  return !background->stopping;
}
