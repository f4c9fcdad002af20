#include "failure.h"

#include <neural_network_runtime/tensord_nnrt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local char message[1024];

const char *tensord_nnrt_last_error(void) { return message; }

void set_message(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  // Paths and names end up here, and from here on a terminal.
  for (char *at = message; *at; at++) {
    if ((unsigned char)*at < ' ' || *at == '\x7f') {
      *at = ' ';
    }
  }
  const char *log = getenv("TENSORD_NNRT_LOG");
  if (log && !strcmp(log, "1")) {
    fprintf(stderr, "nnrt: %s\n", message);
  }
}

OH_NN_ReturnCode from_status(tensord_status status) {
  if (status == TENSORD_OK) {
    return OH_NN_SUCCESS;
  }
  set_message("%s", tensord_last_error());
  switch (status) {
    case TENSORD_INVALID_ARGUMENT: return OH_NN_INVALID_PARAMETER;
    case TENSORD_INVALID_STATE:
    case TENSORD_BUSY: return OH_NN_OPERATION_FORBIDDEN;
    case TENSORD_BUDGET_EXCEEDED: return OH_NN_MEMORY_ERROR;
    case TENSORD_DEADLINE_EXCEEDED: return OH_NN_TIMEOUT;
    case TENSORD_PROTOCOL: return OH_NN_CONNECTION_EXCEPTION;
    // NNRt has this one code for whatever goes wrong behind a driver.
    case TENSORD_DAEMON_UNAVAILABLE:
    case TENSORD_PERMISSION_DENIED:
    case TENSORD_DEVICE_UNAVAILABLE:
    case TENSORD_MODEL_SET_ASIDE:
    case TENSORD_BUFFER_TOO_SMALL:
    case TENSORD_RUN_FAILED:
    case TENSORD_WORKER_LOST:
    case TENSORD_STATE_LOST: return OH_NN_UNAVAILABLE_DEVICE;
    default: return OH_NN_FAILED;
  }
}

void *allocate(size_t count, size_t size) {
  void *items = calloc(count ? count : 1, size);
  if (!items) {
    (void)NO_MEMORY();
  }
  return items;
}

void *duplicate(const void *items, size_t count, size_t size) {
  void *copy = allocate(count, size);
  return copy && count ? memcpy(copy, items, count * size) : copy;
}
