// How a call fails: with a return code, and a message for tensord_nnrt_last_error.
#pragma once

#include <neural_network_runtime/neural_network_runtime.h>
#include <tensord.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

void set_message(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define FAIL(code, ...) (set_message(__VA_ARGS__), (code))
#define INVALID(...) FAIL(OH_NN_INVALID_PARAMETER, __VA_ARGS__)
#define FORBIDDEN(...) FAIL(OH_NN_OPERATION_FORBIDDEN, __VA_ARGS__)
#define NO_MEMORY() FAIL(OH_NN_MEMORY_ERROR, "this process is out of memory")

// Check the arguments of a public function. The condition's text is the message.
#define REQUIRE(condition) REQUIRE_(OH_NN_INVALID_PARAMETER, condition, #condition)
#define REQUIRE_OR_NULL(condition) REQUIRE_(NULL, condition, #condition)
#define REQUIRE_(result, condition, text)                                       \
  do {                                                                          \
    if (!(condition)) {                                                         \
      return FAIL(result, "%s: the arguments must satisfy %s", __func__, text); \
    }                                                                           \
  } while (0)

#define TRY(call)                    \
  do {                               \
    OH_NN_ReturnCode code_ = (call); \
    if (code_ != OH_NN_SUCCESS) {    \
      return code_;                  \
    }                                \
  } while (0)

// The code for what a libtensord call has just returned. A failure's message is passed on.
OH_NN_ReturnCode from_status(tensord_status status);

// calloc and a copy, which set the message when they return NULL.
void *allocate(size_t count, size_t size);
void *duplicate(const void *items, size_t count, size_t size);
