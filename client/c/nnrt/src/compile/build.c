#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "compile/compilation.h"
#include "model/model.h"

static int source_count(const OH_NNCompilation *self) {
  return !!self->source_model + !!self->source_path + !!self->source_bytes.data + !!self->source_export.data;
}

static OH_NN_ReturnCode check_record(const OH_NNCompilation *self) {
  if (source_count(self) > 1) {
    return INVALID(
        "a compilation that has a model cannot also import one; use OH_NNCompilation_ConstructForCache");
  }
  if (!source_count(self) && !self->cache_directory) {
    return INVALID("the compilation has no model; set a cache, or import one from a buffer");
  }
  if (self->source_model && !self->source_model->graph) {
    return INVALID("cannot build a model before OH_NNModel_Finish");
  }
  if ((unsigned)self->performance > OH_NN_PERFORMANCE_EXTREME) {
    return INVALID("%d is no OH_NN_PerformanceMode", (int)self->performance);
  }
  if ((unsigned)self->priority > OH_NN_PRIORITY_HIGH) {
    return INVALID("%d is no OH_NN_Priority", (int)self->priority);
  }
  if (self->cache_directory && self->cache_version == UINT32_MAX) {
    return INVALID("the cache version UINT32_MAX is reserved");
  }
  return OH_NN_SUCCESS;
}

// For a model that came as bytes, whether from a file, a buffer or a cache.
static OH_NN_ReturnCode from_load_status(tensord_status status) {
  OH_NN_ReturnCode code = from_status(status);
  return status == TENSORD_INVALID_MODEL || status == TENSORD_PERMISSION_DENIED ? OH_NN_INVALID_FILE : code;
}

static OH_NN_ReturnCode import(tensord_runtime *runtime, Bytes blob, const Device *device,
                               tensord_model **model) {
  const char *name = is_auto(device) ? NULL : device->name;
  return from_load_status(tensord_import_model(runtime, blob.data, blob.size, name, model));
}

static bool has_port_of(const tensord_signature *signature, tensord_dtype dtype) {
  bool found = false;
  for (size_t i = 0; i < signature->input_count; i++) {
    found |= signature->inputs[i]->dtype == dtype;
  }
  for (size_t i = 0; i < signature->output_count; i++) {
    found |= signature->outputs[i]->dtype == dtype;
  }
  return found;
}

static OH_NN_ReturnCode check_result(const OH_NNCompilation *self) {
  const tensord_model_info *info = tensord_model_get_info(self->model);
  const tensord_signature *signature = info->signatures[0];
  if (has_port_of(signature, TENSORD_COMPLEX64) || has_port_of(signature, TENSORD_COMPLEX128)) {
    return FAIL(OH_NN_UNSUPPORTED, "the model has a complex input or output, which NNRt has no type for");
  }
  // A driver says that it lacks an option in a warning that names it.
  for (size_t i = 0; self->float16 && has_port_of(signature, TENSORD_FLOAT32) && i < info->warning_count;
       i++) {
    if (strstr(info->warnings[i], "mixed_precision")) {
      return FAIL(OH_NN_UNAVALIDABLE_DEVICE, "the device %s cannot compute in float16 here: %s", info->device,
                  info->warnings[i]);
    }
  }
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode compile(OH_NNCompilation *self, tensord_runtime *runtime, const Device *device,
                                const tensord_compile_options *options) {
  if (self->source_model) {
    return from_status(tensord_compile_graph(runtime, self->source_model->graph, options, &self->model));
  }
  if (self->source_path) {
    tensord_status status = tensord_compile_file(runtime, self->source_path, options, &self->model);
    OH_NN_ReturnCode code = from_load_status(status);
    return status == TENSORD_NOT_FOUND ? OH_NN_INVALID_PATH : code;
  }
  if (self->source_bytes.data) {
    Bytes bytes = self->source_bytes;
    return from_load_status(tensord_compile_bytes(runtime, bytes.data, bytes.size, options, &self->model));
  }
  return import(runtime, self->source_export, device, &self->model);
}

static OH_NN_ReturnCode load_cache(OH_NNCompilation *self, tensord_runtime *runtime, const Device *device,
                                   Bytes cached) {
  if (!cached.data) {
    return INVALID("%s holds no cache of version %" PRIu32
                   " for the device %s, and there is no model to compile",
                   self->cache_directory, self->cache_version, device->name);
  }
  return import(runtime, cached, device, &self->model);
}

// For a cache of the right version that is not what has just been compiled.
static OH_NN_ReturnCode replace_cache(const Cache *cache, tensord_runtime *runtime, const Device *device,
                                      Bytes cached, Bytes fresh) {
  tensord_model *former;
  OH_NN_ReturnCode code = import(runtime, cached, device, &former);
  tensord_model_close(former);
  if (code == OH_NN_INVALID_FILE) {
    return code;
  }
  // The directory may be read-only, with a cache that was made on another board. The build does not need it.
  write_cache(cache, fresh.data, fresh.size);
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode update_cache(const OH_NNCompilation *self, const Cache *cache,
                                     tensord_runtime *runtime, const Device *device, Bytes cached) {
  void *blob;
  size_t size;
  TRY(from_status(tensord_model_export(self->model, &blob, &size)));
  OH_NN_ReturnCode code = OH_NN_SUCCESS;
  if (!cached.data) {
    code = write_cache(cache, blob, size);
  } else if (cached.size != size || memcmp(cached.data, blob, size)) {
    code = replace_cache(cache, runtime, device, cached, (Bytes){blob, size});
  }
  free(blob);
  return code;
}

static OH_NN_ReturnCode load(OH_NNCompilation *self, tensord_runtime *runtime) {
  Device device;
  TRY(find_device(self->device_id, &device));
  tensord_compile_options options = {
      .struct_size = sizeof options,
      .device = device.name,
      .num_workers = self->performance == OH_NN_PERFORMANCE_LOW ? 1 : 0,
      .mixed_precision = self->float16,
  };
  TRY(apply_settings(self->settings, &options));

  Cache cache = {self->cache_directory, device.id, self->cache_version};
  void *blob = NULL;
  size_t size = 0;
  if (cache.directory) {
    TRY(read_cache(&cache, &blob, &size));
  }
  // A cache may have been made from another model, or with other options, so it stands in only for a model
  // that is not there. The daemon has a cache of its own, by content, which makes compiling again quick.
  Bytes cached = {blob, size};
  bool has_source = source_count(self);
  OH_NN_ReturnCode code =
      has_source ? compile(self, runtime, &device, &options) : load_cache(self, runtime, &device, cached);
  if (code == OH_NN_SUCCESS) {
    code = check_result(self);
  }
  if (code == OH_NN_SUCCESS && has_source && cache.directory) {
    code = update_cache(self, &cache, runtime, &device, cached);
  }
  free(blob);
  return code;
}

static void note_formats(const OH_NNModel *model, const OH_NN_UInt32Array *ports, uint8_t *formats) {
  for (uint32_t i = 0; i < ports->size; i++) {
    formats[i] = (uint8_t)model->tensors[ports->data[i]].description.format;
  }
}

OH_NN_ReturnCode OH_NNCompilation_Build(OH_NNCompilation *compilation) {
  REQUIRE(compilation != NULL);
  if (compilation->build_was_tried) {
    return INVALID("a compilation can be built only once, even if that failed; construct another");
  }
  compilation->build_was_tried = true;
  TRY(check_record(compilation));
  tensord_runtime *runtime;
  TRY(hold_connection(&runtime));
  OH_NN_ReturnCode code = load(compilation, runtime);
  const OH_NNModel *source = compilation->source_model;
  if (code != OH_NN_SUCCESS) {
    tensord_model_close(compilation->model);
    compilation->model = NULL;
    release_connection();
  } else if (source) {
    note_formats(source, &source->inputs, compilation->input_formats);
    note_formats(source, &source->outputs, compilation->output_formats);
  }
  OH_NNModel_Destroy(&compilation->source_model);
  return code;
}
