// Holds the conversation of conversation.json, as often as its argument says, and prints how each ended.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tensord.h>

static tensord_status run_twice(tensord_runtime *runtime, tensord_executor *executor,
                                tensord_memory **memory) {
  tensord_frame frame = {sizeof frame,      TENSORD_NV12, 20, 12, .strides = {32}, .matrix = TENSORD_BT709,
                         .full_range = true};
  tensord_frame_options options = {
      sizeof options,
      &(tensord_box){2, 2, 18, 10},
      TENSORD_FIT_LETTERBOX,
      TENSORD_FILTER_AREA,
      .pad = 114,
      .shape = &(tensord_shape){4, {1, 8, 8, 3}},
  };
  size_t nbytes;
  tensord_tensor scores;
  tensord_status status = tensord_frame_complete(&frame, &nbytes);
  if (!status) status = tensord_allocate_memory(runtime, nbytes, memory);
  if (!status) status = tensord_executor_set_input_frame(executor, 0, *memory, &frame, &options);
  if (!status) status = tensord_executor_run(executor, TENSORD_FOREVER);
  if (!status) status = tensord_executor_get_output(executor, 0, &scores);
  if (!status) memset(scores.data, 0, scores.nbytes);
  if (!status) status = tensord_executor_top_k(executor, (tensord_classification[3]){0}, 3, &nbytes);
  if (!status) {
    status = tensord_executor_set_input_with_memory(executor, 0, *memory, &(tensord_shape){4, {1, 4, 2, 3}});
  }
  return status ? status : tensord_executor_run(executor, TENSORD_FOREVER);
}

static void converse(void) {
  tensord_runtime *runtime = NULL;
  const tensord_device_list *devices = NULL;
  tensord_model *model = NULL;
  tensord_executor *executor = NULL;
  tensord_memory *memory = NULL;
  tensord_compile_options config = {
      sizeof config,
      "puppet",
      "default",
      .batch_size = 2,
      .num_workers = 3,
      .threads = 4,
      .has_optimization_level = true,
      .pin_memory = true,
      .mixed_precision = true,
  };
  tensord_executor_options options = {sizeof options, TENSORD_PRIORITY_HIGH, .burst = true};

  tensord_status status = tensord_connect(NULL, &runtime);
  if (!status) status = tensord_list_devices(runtime, &devices);
  if (!status) status = tensord_compile_bytes(runtime, "model", 5, &config, &model);
  if (!status) status = tensord_create_executor(model, &options, &executor);
  if (!status) status = run_twice(runtime, executor, &memory);
  printf("%s: %s\n", tensord_status_name(status), tensord_last_error());

  tensord_memory_close(memory);
  tensord_executor_close(executor);
  tensord_model_close(model);
  tensord_device_list_close(devices);
  tensord_runtime_close(runtime);
}

int main(int argc, char **argv) {
  for (int count = argc > 1 ? atoi(argv[1]) : 1; count > 0; count--) converse();
  return 0;
}
