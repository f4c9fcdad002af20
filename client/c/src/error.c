#include "error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { MESSAGE_BYTES = 4096, LARGEST_STRUCT = 4096 };

static _Thread_local char last_error[MESSAGE_BYTES];

static const char *const CODES[] = {
    [TENSORD_OK] = "ok",
    [TENSORD_PENDING] = "pending",
    [TENSORD_INTERNAL] = "internal",
    [TENSORD_DAEMON_UNAVAILABLE] = "daemon_unavailable",
    [TENSORD_PERMISSION_DENIED] = "permission_denied",
    [TENSORD_PROTOCOL] = "protocol",
    [TENSORD_CONFIG] = "config",
    [TENSORD_INVALID_ARGUMENT] = "invalid_argument",
    [TENSORD_INVALID_STATE] = "invalid_state",
    [TENSORD_NOT_FOUND] = "not_found",
    [TENSORD_INVALID_MODEL] = "invalid_model",
    [TENSORD_UNSUPPORTED_MODEL] = "unsupported_model",
    [TENSORD_MODEL_SET_ASIDE] = "model_set_aside",
    [TENSORD_DEVICE_UNAVAILABLE] = "device_unavailable",
    [TENSORD_BUDGET_EXCEEDED] = "budget_exceeded",
    [TENSORD_BUFFER_TOO_SMALL] = "buffer_too_small",
    [TENSORD_BUSY] = "busy",
    [TENSORD_RUN_FAILED] = "run_failed",
    [TENSORD_DEADLINE_EXCEEDED] = "deadline_exceeded",
    [TENSORD_RUN_CANCELLED] = "run_cancelled",
    [TENSORD_WORKER_LOST] = "worker_lost",
    [TENSORD_STATE_LOST] = "state_lost",
    [TENSORD_ENDED] = "ended",
};

const char *tensord_status_name(tensord_status status) {
  return (size_t)status < COUNT_OF(CODES) ? CODES[status] : "unknown";
}

const char *tensord_last_error(void) { return last_error; }

const char *tensord_version(void) { return RELEASE; }

void error_record(const char *format, ...) {
  char message[MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  // Messages quote names from files and peers, and end up on terminals.
  for (char *each = message; *each; each++) {
    if ((unsigned char)*each < ' ' || *each == '\x7f') *each = ' ';
  }
  strcpy(last_error, message);
}

tensord_status status_from_code(const char *code) {
  for (size_t status = TENSORD_INTERNAL; status < COUNT_OF(CODES); status++) {
    if (status != TENSORD_ENDED && !strcmp(code, CODES[status])) return (tensord_status)status;
  }
  return TENSORD_INTERNAL;
}

tensord_status copy_extensible(void *ours, size_t size, const void *given, size_t least, const char *type) {
  memset(ours, 0, size);
  if (!given) return TENSORD_OK;
  size_t given_size = *(const size_t *)given;
  if (given_size < least || given_size > LARGEST_STRUCT) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "struct_size is %zu; set it to sizeof(%s)", given_size, type);
  }
  for (size_t position = size; position < given_size; position++) {
    if (((const char *)given)[position]) {
      return FAIL(TENSORD_INVALID_ARGUMENT, "this %s sets a field that libtensord %s lacks; upgrade it", type,
                  RELEASE);
    }
  }
  memcpy(ours, given, given_size < size ? given_size : size);
  return TENSORD_OK;
}
