#pragma once

#include "description.h"
#include "devices.h"

typedef struct Bytes {
  const void *data;
  size_t size;
} Bytes;

typedef struct Setting {
  struct Setting *next;
  char *name, *value;
} Setting;

struct OH_NNCompilation {
  // Where the model comes from: one of these, or else the cache.
  OH_NNModel *source_model;  // Held, since programs for API 9 destroy theirs before the build.
  char *source_path;
  Bytes source_bytes, source_export;

  size_t device_id;
  OH_NN_PerformanceMode performance;
  OH_NN_Priority priority;
  bool float16;
  Setting *settings;  // In the order given.
  char *cache_directory;
  uint32_t cache_version;

  bool build_was_tried;
  tensord_model *model;  // Once built. It then holds the connection.
  // An OH_NN_Format for each port, which only a model from the builder has.
  uint8_t input_formats[MAX_PORTS], output_formats[MAX_PORTS];
};

// settings.c. `options` borrows the settings' text.
OH_NN_ReturnCode apply_settings(const Setting *settings, tensord_compile_options *options);

// cache.c
typedef struct Cache {
  const char *directory;
  size_t device_id;
  uint32_t version;
} Cache;

// Gives the exported model of the cache's version, to be freed. If there is none, or an older one, gives
// NULL.
OH_NN_ReturnCode read_cache(const Cache *cache, void **blob, size_t *size);
OH_NN_ReturnCode write_cache(const Cache *cache, const void *blob, size_t size);
