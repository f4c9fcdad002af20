// Null pointers are tried in test_interface.py, for every function of the header.
#include "harness.h"

SCENARIO(wrong_indices_shapes_and_sizes_are_refused_and_change_nothing) {
  tensord_executor *executor = fake_executor("");
  tensord_memory *small = allocate(15), *foreign;
  tensord_runtime *other;
  tensord_tensor tensor;
  int32_t data[5] = {0};
  OK(tensord_connect(NULL, &other));
  OK(tensord_allocate_memory(other, 16, &foreign));
  prepare(executor, 6, ECHO, 0);

  FAILS(tensord_executor_get_input(executor, 2, &tensor), NOT_FOUND, "no input 2: it has 2");
  FAILS(tensord_executor_get_output(executor, SIZE_MAX, &tensor), NOT_FOUND, "no output");
  FAILS(tensord_executor_set_input(executor, 0, data, 12, NULL), BUFFER_TOO_SMALL, "needs 16 bytes");
  FAILS(tensord_executor_set_input(executor, 0, data, 20, NULL), INVALID_ARGUMENT, "takes 16 bytes");
  FAILS(tensord_executor_set_input(executor, 0, data, 20, SHAPE(5)), INVALID_ARGUMENT, "shape (4), not (5)");
  FAILS(tensord_executor_set_input(executor, 0, data, 16, SHAPE(-1)), INVALID_ARGUMENT, "not (-1)");
  FAILS(tensord_executor_set_input(executor, 0, data, 16, &(tensord_shape){.rank = 99}), INVALID_ARGUMENT,
        "rank");
  FAILS(tensord_executor_set_input_with_memory(executor, 0, small, NULL), BUFFER_TOO_SMALL, "has 15");
  FAILS(tensord_executor_set_output_with_memory(executor, 0, small), BUFFER_TOO_SMALL, "has 15");
  FAILS(tensord_executor_set_output_with_memory(executor, 1, small), NOT_FOUND, "no output 1");
  FAILS(tensord_executor_set_input_with_memory(executor, 0, foreign, NULL), INVALID_ARGUMENT,
        "another runtime");
  tensord_frame frame = {sizeof frame, TENSORD_GRAY, .width = 4, .height = 4};
  FAILS(tensord_executor_set_input_frame(executor, 0, small, &frame, NULL), BUFFER_TOO_SMALL,
        "takes 16 bytes");
  frame.height = 2;
  FAILS(tensord_executor_set_input_frame(executor, 0, small, &frame, NULL), INVALID_ARGUMENT,
        "takes no image");
  frame.format = 11;
  FAILS(tensord_executor_set_input_frame(executor, 0, small, &frame, NULL), INVALID_ARGUMENT, "format");
  CHECK(echo(executor, 0) == 6);

  tensord_classification class;
  tensord_detection detection;
  size_t count;
  FAILS(tensord_executor_top_k(executor, &class, 1, &count), UNSUPPORTED_MODEL, "gives 'echo' (4)");
  FAILS(tensord_executor_detections(executor, 0.5, 0.5, &detection, 1, &count), UNSUPPORTED_MODEL, "SSD");
  FAILS(tensord_executor_detections(executor, 2, 0.5, &detection, 1, &count), INVALID_ARGUMENT,
        "from 0 to 1");
  tensord_memory_close(small);
  tensord_memory_close(foreign);
  tensord_runtime_close(other);
  tensord_executor_close(executor);
}

SCENARIO(what_is_no_memory_or_no_model_is_refused) {
  tensord_memory *memory;
  int ends[2], fd = memfd_create("scenario", 0);
  CHECK(!pipe(ends) && !ftruncate(fd, 100));
  FAILS(tensord_allocate_memory(runtime, 0, &memory), INVALID_ARGUMENT, "from 1 byte");
  FAILS(tensord_allocate_memory(runtime, SIZE_MAX, &memory), BUDGET_EXCEEDED, "");
  FAILS(tensord_allocate_memory(runtime, (size_t)1 << 45, &memory), BUDGET_EXCEEDED, "");
  FAILS(tensord_import_memory(runtime, -1, 16, 0, &memory), INVALID_ARGUMENT, "not an open descriptor");
  FAILS(tensord_import_memory(runtime, ends[0], 16, 0, &memory), INVALID_ARGUMENT, "not memory");
  FAILS(tensord_import_memory(runtime, fd, 64, 64, &memory), BUFFER_TOO_SMALL, "has 100 bytes");
  FAILS(tensord_import_memory(runtime, fd, 2, UINT64_MAX, &memory), BUFFER_TOO_SMALL, "has 100 bytes");
  CHECK(!memory && !close(fd) && !close(ends[0]) && !close(ends[1]));

  tensord_model *model;
  FAILS(tensord_compile_file(runtime, "absent.tflite", NULL, &model), NOT_FOUND, "absent.tflite");
  FAILS(tensord_compile_file(runtime, ".", NULL, &model), INVALID_MODEL, "not a regular file");
  FAILS(tensord_compile_bytes(runtime, "", 0, NULL, &model), INVALID_MODEL, "empty");
  FAILS(tensord_open_model(runtime, "absent", &model), NOT_FOUND, "absent");
  FAILS(tensord_open_model(runtime, "\xff", &model), INVALID_ARGUMENT, "UTF-8");
  CHECK(!model);
}

#define COMPILE_WITH(...)                   \
  tensord_compile_bytes(runtime, "FAKE", 4, \
                        &(tensord_compile_options){sizeof(tensord_compile_options), __VA_ARGS__}, &model)

SCENARIO(options_are_checked_and_none_is_ignored) {
  tensord_model *model;
  FAILS(COMPILE_WITH(.device = "nowhere"), NOT_FOUND, "nowhere");
  FAILS(COMPILE_WITH(.threads = 257), INVALID_ARGUMENT, "threads must be from 1 to 256");
  FAILS(COMPILE_WITH(.optimization_level = 4), INVALID_ARGUMENT, "from 0 to 3");
  FAILS(COMPILE_WITH(.compile_mode = "fast"), INVALID_ARGUMENT, "max_autotune");
  tensord_runtime *refused;
  FAILS(
      tensord_connect(&(tensord_connect_options){sizeof(tensord_connect_options), .timeout_ms = 1}, &refused),
      INVALID_ARGUMENT, "from 500");

  model = fake_model("");
  tensord_executor *executor;
  struct {
    tensord_executor_options known;
    uint64_t later;
  } options = {0};
  FAILS(tensord_create_executor(model, &options.known, &executor), INVALID_ARGUMENT,
        "sizeof(tensord_executor_options)");
  options.known.struct_size = sizeof options;
  OK(tensord_create_executor(model, &options.known, &executor));
  tensord_executor_close(executor);
  options.later = 1;
  FAILS(tensord_create_executor(model, &options.known, &executor), INVALID_ARGUMENT, "upgrade");
  options.known = (tensord_executor_options){sizeof options.known, .priority = 4};
  FAILS(tensord_create_executor(model, &options.known, &executor), INVALID_ARGUMENT, "priority");
  options.known = (tensord_executor_options){sizeof options.known, .signature = "decode"};
  FAILS(tensord_create_executor(model, &options.known, &executor), NOT_FOUND, "no signature named 'decode'");
  options.known.struct_size = sizeof &options;
  FAILS(tensord_create_executor(model, &options.known, &executor), INVALID_ARGUMENT, "struct_size is 8");
  tensord_frame frame = {sizeof frame, TENSORD_GRAY, .width = 4, .height = 4, .reserved[6] = 1};
  FAILS(tensord_frame_complete(&frame, &(size_t){0}), INVALID_ARGUMENT, "reserved");
  tensord_model_close(model);
}
