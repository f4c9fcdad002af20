#include "refusal.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { LISTED_OUTPUTS = 8 };

void refuse(vision_error *error, const char *code, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  error->code = code;
  vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
}

void append_text(vision_error *error, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  size_t length = strlen(error->message);
  vsnprintf(error->message + length, sizeof error->message - length, format, arguments);
  va_end(arguments);
}

void append_shape(vision_error *error, const vision_tensor *tensor) {
  append_text(error, "(");
  for (uint32_t axis = 0; axis < tensor->rank; axis++) {
    append_text(error, "%s%d", axis ? ", " : "", tensor->sizes[axis]);
  }
  append_text(error, ")");
}

void append_outputs(vision_error *error, const vision_run *run) {
  for (size_t index = 0; index < run->count && index < LISTED_OUTPUTS; index++) {
    append_text(error, "%s'%.40s' ", index ? ", " : "", run->outputs[index].name);
    append_shape(error, &run->outputs[index]);
  }
  if (run->count > LISTED_OUTPUTS) append_text(error, " and %zu more", run->count - LISTED_OUTPUTS);
  if (!run->count) append_text(error, "nothing");
}
