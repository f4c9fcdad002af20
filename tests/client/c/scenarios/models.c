#include <math.h>

#include "harness.h"

SCENARIO(devices_and_ports_are_described) {
  const tensord_device_list *list;
  OK(tensord_list_devices(runtime, &list));
  int natives = 0;
  for (size_t index = 0; index < list->count; index++) {
    const tensord_device *device = list->devices[index];
    CHECK(device->available == !*device->reason);
    natives += !strcmp(device->name, "native") && !strcmp(device->hardware, "cpu") && device->available;
  }
  CHECK(natives == 1);
  tensord_device_list_close(list);

  tensord_model *model = fake_model(", \"shape\": [-1, 3], \"dtype\": \"float16\"");
  const tensord_model_info *info = tensord_model_get_info(model);
  CHECK(!strcmp(info->device, "fake") && !strcmp(info->backend, "a fake") && info->signature_count == 1);
  const tensord_signature *signature = info->signatures[0];
  const tensord_port *port = signature->inputs[0];
  CHECK(signature->input_count == 2 && signature->output_count == 1 && !strcmp(port->name, "data"));
  CHECK(port->dtype == TENSORD_FLOAT16 && !port->quantization && port->zero_copy && port->shape.rank == 2);
  CHECK(port->shape.sizes[0] == TENSORD_DYNAMIC && port->default_shape.sizes[0] == 1 &&
        port->shape.sizes[1] == 3);
  size_t index;
  CHECK(tensord_find_input(signature, "command", &index) == TENSORD_OK && index == 1);
  CHECK(tensord_find_output(signature, "echo", &index) == TENSORD_OK && index == 0);
  FAILS(tensord_find_input(signature, "pixels\n", &index), NOT_FOUND,
        "'pixels '; choose from 'data', 'command'");
  tensord_model_close(model);
}

SCENARIO(an_exported_model_comes_back_and_a_damaged_one_does_not) {
  tensord_model *model = fake_model(", \"add\": 3"), *restored;
  void *blob;
  size_t nbytes;
  OK(tensord_model_export(model, &blob, &nbytes));
  tensord_model_close(model);
  FAILS(tensord_import_model(runtime, blob, nbytes - 1, NULL, &restored), INVALID_MODEL, "");
  FAILS(tensord_import_model(runtime, blob, nbytes, "nowhere", &restored), NOT_FOUND, "nowhere");
  OK(tensord_import_model(runtime, blob, nbytes, NULL, &restored));
  free(blob);
  tensord_executor *executor = executor_of(restored);
  CHECK(echo(executor, 1) == 4);
  tensord_executor_close(executor);
  tensord_model_close(restored);
}

static uint32_t add_quantized(tensord_graph *graph, const tensord_shape *shape, size_t count,
                              const double *scales) {
  uint32_t index;
  OK(tensord_graph_add_tensor(graph, TENSORD_INT8, shape, NULL, &index));
  tensord_quantization quantization = {count, scales, (int64_t[]){0, 0}, .num_bits = 8};
  OK(tensord_graph_set_tensor_quantization(graph, index, &quantization));
  return index;
}

SCENARIO(a_quantized_graph_runs) {
  tensord_graph *graph;
  OK(tensord_graph_create(&graph));
  uint32_t input = add_quantized(graph, SHAPE(-1, 1, 4, 1), 1, (double[]){0.5});
  uint32_t weights = add_quantized(graph, SHAPE(2, 1, 1, 1), 2, (double[]){1, 0.5});
  uint32_t output = add_quantized(graph, SHAPE(-1, 1, 2, 2), 1, (double[]){0.25}), operation;
  OK(tensord_graph_set_default_shape(graph, input, SHAPE(2, 1, 4, 1)));
  OK(tensord_graph_set_tensor_data(graph, weights, (int8_t[]){3, -2}, 2));
  OK(tensord_graph_add_operation(graph, "CONV2D", (uint32_t[]){input, weights}, 2, &output, 1, &operation));
  OK(tensord_graph_set_attribute(graph, operation, "strides", TENSORD_INT64, (int64_t[]){1, 2}, 2));
  OK(tensord_graph_set_attribute(graph, operation, "pad_mode", TENSORD_INT8, (int8_t[]){1}, 1));
  OK(tensord_graph_set_text_attribute(graph, operation, "activation_type", "relu"));
  OK(tensord_graph_specify_inputs_and_outputs(graph, &input, 1, &output, 1));

  bool supported = false;
  tensord_model *model;
  OK(tensord_available_operations(runtime, graph, "native", &supported, 1));
  tensord_compile_options options = {sizeof options, .device = "native", .num_workers = 1};
  OK(tensord_compile_graph(runtime, graph, &options, &model));
  tensord_graph_close(graph);
  tensord_executor *executor = executor_of(model);
  const tensord_quantization *quantization =
      tensord_executor_get_signature(executor)->outputs[0]->quantization;
  CHECK(supported && quantization->count == 1 && quantization->scales[0] == 0.25 &&
        quantization->num_bits == 8);

  tensord_tensor result;
  OK(tensord_executor_set_input(executor, 0, (int8_t[]){1, 99, -4, 99, 10, 99, -7, 99}, 8, NULL));
  OK(tensord_executor_run(executor, PATIENT));
  OK(tensord_executor_get_output(executor, 0, &result));
  CHECK(result.nbytes == 8 && !memcmp(result.data, (int8_t[]){6, 0, 0, 8, 60, 0, 0, 14}, 8));
  tensord_executor_close(executor);
  tensord_model_close(model);
}

SCENARIO(a_graph_refuses_mistakes_and_stays_as_it_was) {
  tensord_graph *graph;
  tensord_model *model;
  uint32_t input = 0, output = 1, missing = 2, index;
  float data[4] = {0};
  bool supported[2];
  OK(tensord_graph_create(&graph));
  FAILS(tensord_graph_add_tensor(graph, 0, SHAPE(4), NULL, NULL), INVALID_ARGUMENT, "dtypes");
  FAILS(tensord_graph_add_tensor(graph, TENSORD_INT8, SHAPE(4, 0), NULL, NULL), INVALID_ARGUMENT, "(4, 0)");
  FAILS(tensord_graph_add_tensor(graph, TENSORD_INT8, SHAPE(1 << 30, -1, 4), NULL, NULL), INVALID_ARGUMENT,
        "4 GiB");
  FAILS(tensord_graph_add_tensor(graph, TENSORD_INT8, &(tensord_shape){.rank = 11}, NULL, NULL),
        INVALID_ARGUMENT, "rank");
  FAILS(tensord_graph_add_tensor(graph, TENSORD_INT8, SHAPE(4), "\xff", NULL), INVALID_ARGUMENT, "UTF-8");
  CHECK(tensord_graph_add_tensor(graph, TENSORD_FLOAT32, SHAPE(4), "x", &index) == TENSORD_OK && index == 0);
  OK(tensord_graph_add_tensor(graph, TENSORD_FLOAT32, SHAPE(-1), "y", NULL));
  FAILS(tensord_graph_set_tensor_data(graph, input, data, 15), INVALID_ARGUMENT, "takes 16 bytes");
  FAILS(tensord_graph_set_tensor_data(graph, output, data, 16), INVALID_ARGUMENT, "dynamic");
  FAILS(tensord_graph_set_tensor_data(graph, missing, data, 16), INVALID_ARGUMENT, "no tensor 2");
  FAILS(tensord_graph_set_default_shape(graph, output, SHAPE(1, 1)), INVALID_ARGUMENT, "fill in");
  tensord_quantization quantization = {3, (double[]){NAN, 1, 1}, (int64_t[]){0, 0, 0}, .num_bits = 8};
  FAILS(tensord_graph_set_tensor_quantization(graph, input, &quantization), INVALID_ARGUMENT, "3 scales");
  quantization.count = 1;
  FAILS(tensord_graph_set_tensor_quantization(graph, input, &quantization), INVALID_ARGUMENT, "finite");
  FAILS(tensord_graph_add_operation(graph, "CLIP", &missing, 1, &output, 1, NULL), INVALID_ARGUMENT,
        "no tensor 2");
  FAILS(tensord_graph_add_operation(graph, "CLIP", &input, 1, NULL, 1, NULL), INVALID_ARGUMENT, "outputs");
  FAILS(tensord_graph_set_text_attribute(graph, 0, "min", "0"), INVALID_ARGUMENT, "no operation 0");
  OK(tensord_graph_add_operation(graph, "CLIP", &input, 1, &output, 1, NULL));
  FAILS(tensord_graph_set_attribute(graph, 0, "min", TENSORD_FLOAT32, &(float){NAN}, 1), INVALID_ARGUMENT,
        "nan");
  OK(tensord_graph_set_attribute(graph, 0, "min", TENSORD_FLOAT16, &(uint16_t){0x3c00}, 1));
  OK(tensord_graph_set_attribute(graph, 0, "max", TENSORD_FLOAT32, &(float){INFINITY}, 1));
  FAILS(tensord_compile_graph(runtime, graph, NULL, &model), INVALID_STATE, "no ports");
  OK(tensord_graph_specify_inputs_and_outputs(graph, &input, 1, &output, 1));
  FAILS(tensord_graph_specify_inputs_and_outputs(graph, &input, 1, &output, 1), INVALID_STATE, "already");
  FAILS(tensord_available_operations(runtime, graph, "native", supported, 2), INVALID_ARGUMENT,
        "has 1 operations");
  OK(tensord_available_operations(runtime, graph, "native", supported, 1));

  OK(tensord_graph_set_attribute(graph, 0, "colour", TENSORD_BOOL, &(bool){true}, 1));
  FAILS(tensord_compile_graph(runtime, graph, NULL, &model), INVALID_MODEL,
        "operation 0 (CLIP) has no attribute");
  tensord_graph_close(graph);
}
