// A graph is kept as the JSON that it will be sent as. The table of operations is the daemon's alone.
#include "models/graph.h"

#include <math.h>
#include <string.h>

#include "control/runtime.h"
#include "error.h"
#include "tensor.h"

enum {
  FORMAT_VERSION = 1,
  MAX_TENSORS = 250000,
  MAX_OPERATIONS = 50000,
  MAX_ATTRIBUTE_VALUES = MAX_PORTS * MAX_PORTS,
  MAX_DESCRIPTION_BYTES = 64 << 20,
};

struct tensord_graph {
  json_t *tensors, *operations;
  json_t *inputs, *outputs;  // NULL until they are specified.
  char *constants;
  size_t constant_bytes, constant_capacity;
};

typedef struct {
  json_t *record;
  tensord_dtype dtype;
  tensord_shape shape;
} Tensor;

// Takes the reference to `value`, which is NULL if memory ran out.
static tensord_status put(json_t *record, const char *key, json_t *value) {
  return json_object_set_new(record, key, value) ? FAIL_NO_MEMORY() : TENSORD_OK;
}

// Likewise.
static tensord_status append(json_t *list, json_t *value, uint32_t *index) {
  if (json_array_append_new(list, value)) return FAIL_NO_MEMORY();
  if (index) *index = (uint32_t)json_array_size(list) - 1;
  return TENSORD_OK;
}

static tensord_status find(const json_t *list, const char *what, uint32_t index, json_t **record) {
  if ((*record = json_array_get(list, index))) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_ARGUMENT, "there is no %s %u; the graph has %zu", what, index,
              json_array_size(list));
}

static tensord_status find_tensor(const tensord_graph *graph, uint32_t index, Tensor *tensor) {
  TRY(find(graph->tensors, "tensor", index, &tensor->record));
  tensor->dtype = dtype_from_name(json_string_value(json_object_get(tensor->record, "dtype")));
  shape_from_json(json_object_get(tensor->record, "shape"), &tensor->shape);
  return TENSORD_OK;
}

// `*list` is the caller's even after a failure.
static tensord_status list_tensors(const tensord_graph *graph, const char *role, const uint32_t *indices,
                                   size_t count, json_t **list) {
  if (!indices || !count || count > MAX_PORTS) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "there must be from 1 to %d %s, not %zu", MAX_PORTS, role,
                indices ? count : 0);
  }
  *list = json_array();
  for (size_t position = 0; position < count; position++) {
    json_t *record;
    TRY(find(graph->tensors, "tensor", indices[position], &record));
    TRY(append(*list, json_integer(indices[position]), NULL));
  }
  return TENSORD_OK;
}

static tensord_status check_shape(tensord_dtype dtype, const tensord_shape *shape) {
  TRY(shape_check_rank(shape));
  tensord_shape least = *shape;
  for (uint32_t axis = 0; axis < shape->rank; axis++) {
    if (least.sizes[axis] == TENSORD_DYNAMIC) least.sizes[axis] = 1;
    if (least.sizes[axis] < 1) {
      return FAIL(TENSORD_INVALID_ARGUMENT, "each size in a shape is positive, or -1 for dynamic; got %s",
                  shape_text(shape).text);
    }
  }
  if (tensor_bytes(dtype, &least) <= UINT32_MAX) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_ARGUMENT, "%s of the shape %s takes 4 GiB or more", tensord_dtype_name(dtype),
              shape_text(shape).text);
}

static tensord_status check_dtype(tensord_dtype dtype) {
  if (dtype_is_real(dtype)) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_ARGUMENT,
              "a graph has dtypes from TENSORD_BOOL to TENSORD_FLOAT64, not %d (%s)", (int)dtype,
              tensord_dtype_name(dtype));
}

tensord_status tensord_graph_create(tensord_graph **graph) {
  REQUIRE(graph);
  if ((*graph = calloc(1, sizeof **graph)) && ((*graph)->tensors = json_array()) &&
      ((*graph)->operations = json_array())) {
    return TENSORD_OK;
  }
  tensord_graph_close(TAKE(*graph));
  return FAIL_NO_MEMORY();
}

void tensord_graph_close(tensord_graph *graph) {
  if (!graph) return;
  json_decref(graph->tensors);
  json_decref(graph->operations);
  json_decref(graph->inputs);
  json_decref(graph->outputs);
  free(graph->constants);
  free(graph);
}

tensord_status tensord_graph_add_tensor(tensord_graph *graph, tensord_dtype dtype, const tensord_shape *shape,
                                        const char *name, uint32_t *index) {
  REQUIRE(graph);
  REQUIRE(shape);
  TRY(check_dtype(dtype));
  TRY(check_shape(dtype, shape));
  if (name) TRY(check_text("a tensor's name", name));
  if (json_array_size(graph->tensors) == MAX_TENSORS) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "a graph can have at most %d tensors", MAX_TENSORS);
  }
  json_t *record = json_pack("{s:s, s:o, s:s*}", "dtype", tensord_dtype_name(dtype), "shape",
                             shape_to_json(shape), "name", name && *name ? name : NULL);
  return append(graph->tensors, record, index);
}

static tensord_status make_room(tensord_graph *graph, size_t nbytes) {
  if (nbytes <= graph->constant_capacity - graph->constant_bytes) return TENSORD_OK;
  uint64_t capacity = (uint64_t)graph->constant_bytes * 3 / 2 + nbytes;
  char *larger = capacity <= PTRDIFF_MAX ? realloc(graph->constants, (size_t)capacity) : NULL;
  if (!larger) return FAIL_NO_MEMORY();
  graph->constants = larger;
  graph->constant_capacity = (size_t)capacity;
  return TENSORD_OK;
}

tensord_status tensord_graph_set_tensor_data(tensord_graph *graph, uint32_t tensor, const void *data,
                                             size_t nbytes) {
  REQUIRE(graph);
  REQUIRE(data);
  Tensor found;
  TRY(find_tensor(graph, tensor, &found));
  if (json_object_get(found.record, "data")) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "tensor %u cannot be given data: it is already a constant", tensor);
  }
  if (shape_is_dynamic(&found.shape)) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "tensor %u has the dynamic shape %s, so it cannot be a constant",
                tensor, shape_text(&found.shape).text);
  }
  size_t wanted = (size_t)tensor_bytes(found.dtype, &found.shape);
  if (nbytes != wanted) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "tensor %u: %s of the shape %s takes %zu bytes of data, not %zu",
                tensor, tensord_dtype_name(found.dtype), shape_text(&found.shape).text, wanted, nbytes);
  }
  TRY(make_room(graph, nbytes));
  TRY(put(
      found.record, "data",
      json_pack("{s:I, s:I}", "offset", (json_int_t)graph->constant_bytes, "length", (json_int_t)nbytes)));
  memcpy(graph->constants + graph->constant_bytes, data, nbytes);
  graph->constant_bytes += nbytes;
  return TENSORD_OK;
}

tensord_status tensord_graph_set_tensor_quantization(tensord_graph *graph, uint32_t tensor,
                                                     const tensord_quantization *quantization) {
  REQUIRE(graph);
  REQUIRE(quantization);
  REQUIRE(quantization->scales);
  REQUIRE(quantization->zero_points);
  Tensor found;
  TRY(find_tensor(graph, tensor, &found));
  size_t count = quantization->count;
  int64_t rank = found.shape.rank, axis = quantization->axis + (quantization->axis < 0 ? rank : 0);
  bool fits =
      axis >= 0 && axis < rank && found.shape.sizes[axis] > 0 && (size_t)found.shape.sizes[axis] == count;
  if (count != 1 && !fits) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "tensor %u: %zu scales along axis %d do not fit the shape %s",
                tensor, count, quantization->axis, shape_text(&found.shape).text);
  }
  json_auto_t *scales = json_array();
  json_auto_t *zero_points = json_array();
  for (size_t index = 0; index < count; index++) {
    double scale = quantization->scales[index];
    if (!(scale > 0 && isfinite(scale))) {
      return FAIL(TENSORD_INVALID_ARGUMENT,
                  "tensor %u: a quantization scale must be positive and finite, not %g", tensor, scale);
    }
    TRY(append(scales, json_real(scale), NULL));
    TRY(append(zero_points, json_integer(quantization->zero_points[index]), NULL));
  }
  json_auto_t *record = json_pack("{s:O, s:O, s:I}", "scales", scales, "zero_points", zero_points, "num_bits",
                                  (json_int_t)quantization->num_bits);
  if (count > 1) TRY(put(record, "axis", json_integer(axis)));
  return put(found.record, "quantization", json_incref(record));
}

tensord_status tensord_graph_set_default_shape(tensord_graph *graph, uint32_t tensor,
                                               const tensord_shape *shape) {
  REQUIRE(graph);
  REQUIRE(shape);
  Tensor found;
  TRY(find_tensor(graph, tensor, &found));
  TRY(check_shape(found.dtype, shape));
  if (!shape_fills(shape, &found.shape)) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "tensor %u: the default shape %s must fill in the -1s of %s",
                tensor, shape_text(shape).text, shape_text(&found.shape).text);
  }
  return put(found.record, "default_shape", shape_to_json(shape));
}

tensord_status tensord_graph_add_operation(tensord_graph *graph, const char *op, const uint32_t *inputs,
                                           size_t input_count, const uint32_t *outputs, size_t output_count,
                                           uint32_t *index) {
  REQUIRE(graph);
  REQUIRE(op);
  TRY(check_text("an operation's name", op));
  if (json_array_size(graph->operations) == MAX_OPERATIONS) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "a graph can have at most %d operations", MAX_OPERATIONS);
  }
  json_auto_t *reads = NULL;
  json_auto_t *writes = NULL;
  TRY(list_tensors(graph, "inputs", inputs, input_count, &reads));
  TRY(list_tensors(graph, "outputs", outputs, output_count, &writes));
  json_t *record =
      json_pack("{s:s, s:O, s:O, s:{}}", "op", op, "inputs", reads, "outputs", writes, "attributes");
  return append(graph->operations, record, index);
}

static tensord_status set_attribute(tensord_graph *graph, uint32_t operation, const char *name,
                                    json_t *value) {
  json_auto_t *taken = value;
  json_t *record;
  TRY(find(graph->operations, "operation", operation, &record));
  TRY(check_text("an attribute's name", name));
  return put(json_object_get(record, "attributes"), name, json_incref(taken));
}

tensord_status tensord_graph_set_attribute(tensord_graph *graph, uint32_t operation, const char *name,
                                           tensord_dtype dtype, const void *values, size_t count) {
  REQUIRE(graph);
  REQUIRE(name);
  if (count) REQUIRE(values);
  TRY(check_dtype(dtype));
  if (count > MAX_ATTRIBUTE_VALUES) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "an attribute has at most %d values, not %zu", MAX_ATTRIBUTE_VALUES,
                count);
  }
  json_auto_t *list = json_array();
  for (size_t index = 0; index < count; index++) {
    double value = element_at(dtype, values, index);
    // JSON has no infinity, so the format spells it as text.
    if (isinf(value) && count == 1) {
      return set_attribute(graph, operation, name, json_string(value < 0 ? "-inf" : "inf"));
    }
    if (!isfinite(value) || (!dtype_is_float(dtype) && fabs(value) >= 0x1p53)) {
      return FAIL(TENSORD_INVALID_ARGUMENT, "operation %u: the attribute %s cannot be %g", operation, name,
                  value);
    }
    TRY(append(list, dtype_is_float(dtype) ? json_real(value) : json_integer((json_int_t)value), NULL));
  }
  return set_attribute(graph, operation, name, json_incref(count == 1 ? json_array_get(list, 0) : list));
}

tensord_status tensord_graph_set_text_attribute(tensord_graph *graph, uint32_t operation, const char *name,
                                                const char *value) {
  REQUIRE(graph);
  REQUIRE(name);
  REQUIRE(value);
  TRY(check_text("an attribute", value));
  return set_attribute(graph, operation, name, json_string(value));
}

tensord_status tensord_graph_specify_inputs_and_outputs(tensord_graph *graph, const uint32_t *inputs,
                                                        size_t input_count, const uint32_t *outputs,
                                                        size_t output_count) {
  REQUIRE(graph);
  if (graph->outputs) {
    return FAIL(TENSORD_INVALID_STATE, "the graph's inputs and outputs are already specified");
  }
  json_auto_t *reads = NULL;
  json_auto_t *writes = NULL;
  TRY(list_tensors(graph, "inputs", inputs, input_count, &reads));
  TRY(list_tensors(graph, "outputs", outputs, output_count, &writes));
  graph->inputs = TAKE(reads);
  graph->outputs = TAKE(writes);
  return TENSORD_OK;
}

tensord_status graph_serialize(const tensord_graph *graph, tensord_runtime *runtime, Files *files) {
  if (!graph->outputs) {
    return FAIL(TENSORD_INVALID_STATE,
                "the graph has no ports; call tensord_graph_specify_inputs_and_outputs first");
  }
  json_auto_t *description = json_pack("{s:O, s:O, s:O, s:O}", "tensors", graph->tensors, "operations",
                                       graph->operations, "inputs", graph->inputs, "outputs", graph->outputs);
  size_t length = description ? json_dumpb(description, NULL, 0, JSON_COMPACT) : 0;
  if (length > MAX_DESCRIPTION_BYTES) {
    return FAIL(TENSORD_INVALID_MODEL, "the graph's description is over %d MiB", MAX_DESCRIPTION_BYTES >> 20);
  }
  SCOPED_HEAP char *text = length ? malloc(length) : NULL;
  if (!text || json_dumpb(description, text, length, JSON_COMPACT) != length) return FAIL_NO_MEMORY();
  uint32_t words[] = {FORMAT_VERSION, (uint32_t)length};
  struct iovec chunks[] = {
      {"TNSDGRPH", 8}, {words, sizeof words}, {text, length}, {graph->constants, graph->constant_bytes}};
  return files_from_chunks(files, runtime, chunks, COUNT_OF(chunks));
}

tensord_status tensord_available_operations(tensord_runtime *runtime, const tensord_graph *graph,
                                            const char *device, bool *supported, size_t count) {
  REQUIRE(runtime);
  REQUIRE(graph);
  REQUIRE(device);
  REQUIRE(supported);
  TRY(check_text("a device's name", device));
  if (count != json_array_size(graph->operations)) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "the graph has %zu operations, not %zu",
                json_array_size(graph->operations), count);
  }
  SCOPED_FILES files = NO_FILES;
  SCOPED_REPLY reply = {0};
  TRY(graph_serialize(graph, runtime, &files));
  json_t *request =
      json_pack("{s:s, s:O, s:s}", "type", "ListOperations", "parts", files.parts, "device", device);
  TRY(runtime_request(runtime, request, files.fd, "Operations", &reply));
  const json_t *answers = json_object_get(reply.body, "supported");
  if (json_array_size(answers) != count) return FAIL_MALFORMED("list of operations");
  for (size_t index = 0; index < count; index++) {
    supported[index] = json_is_true(json_array_get(answers, index));
  }
  return TENSORD_OK;
}
