// A semantic segmenter's class map, which stays in its message as runs until somebody asks for it.
#include <string.h>

#include "cameras/item.h"
#include "error.h"

// 0 if there is none. A negative number becomes one that is too large for anything.
static uint64_t count_at(json_t *counts, size_t nth) {
  return (uint64_t)json_integer_value(json_array_get(counts, nth));
}

static bool expand(json_t *runs, size_t width, size_t height, int32_t *pixels) {
  json_t *classes = json_object_get(runs, "classes"), *lengths = json_object_get(runs, "lengths");
  for (size_t y = 0, row = 0, run = 0; y < height; row++) {
    int32_t *line = pixels + y * width;
    for (size_t x = 0; x < width; run++) {
      uint64_t length = count_at(lengths, run);
      if (!length || length > width - x) return false;
      int32_t index = (int32_t)json_integer_value(json_array_get(classes, run));
      while (length--) line[x++] = index;
    }
    uint64_t repeats = count_at(json_object_get(runs, "repeats"), row);
    if (!repeats || repeats > height - y) return false;
    for (size_t copy = 1; copy < repeats; copy++) memcpy(line + copy * width, line, width * sizeof *line);
    y += (size_t)repeats;
  }
  return true;
}

tensord_status tensord_result_class_map(const tensord_result *result, int32_t *classes, size_t capacity) {
  REQUIRE(result);
  REQUIRE(classes);
  json_t *runs = json_object_get(((const Item *)result)->message, "class_map");
  if (!json_is_object(runs)) {
    return FAIL(TENSORD_UNSUPPORTED_MODEL, "the camera %s has no semantic segmenter", result->camera);
  }
  size_t width = result->frame->width, height = result->frame->height;
  if (width * height > capacity) {
    return FAIL(TENSORD_BUFFER_TOO_SMALL, "the frame has %zux%zu pixels, but there is room for %zu", width,
                height, capacity);
  }
  return expand(runs, width, height, classes) ? TENSORD_OK
                                              : FAIL(TENSORD_PROTOCOL, "a class map does not fit its frame");
}
