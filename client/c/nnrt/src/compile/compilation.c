// The calls that record a compilation. build.c acts on the record.

#include "compile/compilation.h"

#include <stdlib.h>
#include <string.h>

#include "model/model.h"

OH_NNCompilation *OH_NNCompilation_ConstructForCache(void) { return allocate(1, sizeof(OH_NNCompilation)); }

OH_NNCompilation *OH_NNCompilation_Construct(const OH_NNModel *model) {
  REQUIRE_OR_NULL(model != NULL);
  OH_NNCompilation *compilation = OH_NNCompilation_ConstructForCache();
  if (compilation) {
    compilation->source_model = hold_model(model);
  }
  return compilation;
}

OH_NNCompilation *OH_NNCompilation_ConstructWithOfflineModelBuffer(const void *modelBuffer,
                                                                   size_t modelSize) {
  REQUIRE_OR_NULL(modelBuffer != NULL && modelSize > 0);
  return duplicate(&(OH_NNCompilation){.source_bytes = {modelBuffer, modelSize}}, 1,
                   sizeof(OH_NNCompilation));
}

OH_NNCompilation *OH_NNCompilation_ConstructWithOfflineModelFile(const char *modelPath) {
  REQUIRE_OR_NULL(modelPath != NULL);
  OH_NNCompilation *compilation = OH_NNCompilation_ConstructForCache();
  if (compilation && !(compilation->source_path = duplicate(modelPath, strlen(modelPath) + 1, 1))) {
    OH_NNCompilation_Destroy(&compilation);
  }
  return compilation;
}

static void free_setting(Setting *setting) {
  free(setting->name);
  free(setting->value);
  free(setting);
}

void OH_NNCompilation_Destroy(OH_NNCompilation **compilation) {
  if (!compilation || !*compilation) {
    return;
  }
  OH_NNCompilation *self = *compilation;
  if (self->model) {
    tensord_model_close(self->model);
    release_connection();
  }
  for (Setting *setting = self->settings, *next; setting; setting = next) {
    next = setting->next;
    free_setting(setting);
  }
  OH_NNModel_Destroy(&self->source_model);
  free(self->source_path);
  free(self->cache_directory);
  free(self);
  *compilation = NULL;
}

static OH_NN_ReturnCode check_unbuilt(const OH_NNCompilation *compilation) {
  return compilation->build_was_tried
             ? FORBIDDEN("a compilation cannot change after OH_NNCompilation_Build; construct another")
             : OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNCompilation_SetDevice(OH_NNCompilation *compilation, size_t deviceID) {
  REQUIRE(compilation != NULL);
  TRY(check_unbuilt(compilation));
  compilation->device_id = deviceID;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNCompilation_SetPerformanceMode(OH_NNCompilation *compilation,
                                                     OH_NN_PerformanceMode performanceMode) {
  REQUIRE(compilation != NULL);
  TRY(check_unbuilt(compilation));
  compilation->performance = performanceMode;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNCompilation_SetPriority(OH_NNCompilation *compilation, OH_NN_Priority priority) {
  REQUIRE(compilation != NULL);
  TRY(check_unbuilt(compilation));
  compilation->priority = priority;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNCompilation_EnableFloat16(OH_NNCompilation *compilation, bool enableFloat16) {
  REQUIRE(compilation != NULL);
  TRY(check_unbuilt(compilation));
  compilation->float16 = enableFloat16;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNCompilation_AddExtensionConfig(OH_NNCompilation *compilation, const char *configName,
                                                     const void *configValue, const size_t configValueSize) {
  REQUIRE(compilation != NULL && configName != NULL && *configName != 0);
  REQUIRE(configValue != NULL && configValueSize > 0);
  TRY(check_unbuilt(compilation));
  Setting *setting = allocate(1, sizeof *setting);
  if (!setting) {
    return OH_NN_MEMORY_ERROR;
  }
  setting->name = strdup(configName);
  setting->value = strndup(configValue, configValueSize);
  if (!setting->name || !setting->value) {
    free_setting(setting);
    return NO_MEMORY();
  }
  Setting **end = &compilation->settings;
  while (*end) {
    end = &(*end)->next;
  }
  *end = setting;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNCompilation_SetCache(OH_NNCompilation *compilation, const char *cachePath,
                                           uint32_t version) {
  REQUIRE(compilation != NULL && cachePath != NULL);
  TRY(check_unbuilt(compilation));
  char *copy = strdup(cachePath);
  if (!copy) {
    return NO_MEMORY();
  }
  free(compilation->cache_directory);
  compilation->cache_directory = copy;
  compilation->cache_version = version;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNCompilation_ImportCacheFromBuffer(OH_NNCompilation *compilation, const void *buffer,
                                                        size_t modelSize) {
  REQUIRE(compilation != NULL && buffer != NULL && modelSize > 0);
  TRY(check_unbuilt(compilation));
  compilation->source_export = (Bytes){buffer, modelSize};
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNCompilation_ExportCacheToBuffer(OH_NNCompilation *compilation, const void *buffer,
                                                      size_t length, size_t *modelSize) {
  REQUIRE(compilation != NULL && buffer != NULL && length > 0 && modelSize != NULL);
  if (!compilation->model) {
    return INVALID("there is nothing to export until OH_NNCompilation_Build has succeeded");
  }
  void *blob;
  TRY(from_status(tensord_model_export(compilation->model, &blob, modelSize)));
  if (*modelSize <= length) {
    memcpy((void *)buffer, blob, *modelSize);
  }
  free(blob);
  return *modelSize <= length
             ? OH_NN_SUCCESS
             : INVALID("the cache takes %zu bytes, but the buffer has %zu", *modelSize, length);
}
