// Variables that release what they hold when they go out of scope, as jansson's json_auto_t does.
#ifndef TENSORD_SCOPED_H
#define TENSORD_SCOPED_H

#include <stdlib.h>
#include <unistd.h>

#define SCOPED(release) __attribute__((cleanup(release)))
#define SCOPED_FD SCOPED(close_fd) int
#define SCOPED_HEAP SCOPED(free_pointee)

// -1 stands for no descriptor.
static inline void close_fd(int *fd) {
  if (*fd >= 0) close(*fd);
  *fd = -1;
}

static inline int take_fd(int *fd) {
  int taken = *fd;
  *fd = -1;
  return taken;
}

static inline void free_pointee(void *variable) { free(*(void **)variable); }

// Hands a scoped pointer on.
#define TAKE(pointer)                      \
  __extension__({                          \
    __typeof__(pointer) taken = (pointer); \
    (pointer) = NULL;                      \
    taken;                                 \
  })

#endif
