// Statuses, and the calling thread's last error.
#ifndef TENSORD_ERROR_H
#define TENSORD_ERROR_H

#include "tensord.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

// Passes a failure up. What a function holds at that point must be in a variable of scoped.h.
#define TRY(call)                          \
  do {                                     \
    tensord_status tried = (call);         \
    if (tried != TENSORD_OK) return tried; \
  } while (0)

// Refuses a null argument by its name.
#define REQUIRE(pointer)                                                                         \
  do {                                                                                           \
    if (!(pointer)) return FAIL(TENSORD_INVALID_ARGUMENT, "%s: %s is NULL", __func__, #pointer); \
  } while (0)

// Records the message and evaluates to the status. An argument may be tensord_last_error() itself.
#define FAIL(status, ...) (error_record(__VA_ARGS__), (status))

// For a system call that failed for want of memory or descriptors. `action` follows "cannot".
#define FAIL_SYSTEM(action) FAIL(TENSORD_BUDGET_EXCEEDED, "cannot %s: %m", action)
#define FAIL_NO_MEMORY() FAIL(TENSORD_BUDGET_EXCEEDED, "this process is out of memory")
#define FAIL_CANCELLED() FAIL(TENSORD_RUN_CANCELLED, "the run was cancelled")

void error_record(const char *format, ...) __attribute__((format(printf, 1, 2), cold));

// For a reply that makes no sense. `what` is a noun.
#define FAIL_MALFORMED(what) FAIL(TENSORD_PROTOCOL, "the daemon sent a malformed %s", what)

// The status of a code on the wire. It is always a failure.
tensord_status status_from_code(const char *code);

// Copies a struct that begins with `struct_size`, from any release's header, and zeroes what that release
// lacked. A NULL `given` is all zeros. `last` is the field that it ended with in the first release.
#define COPY_EXTENSIBLE(type, last, ours, given) \
  copy_extensible(ours, sizeof(type), given, offsetof(type, last) + sizeof(((type *)0)->last), #type)
tensord_status copy_extensible(void *ours, size_t size, const void *given, size_t least, const char *type);

#endif
