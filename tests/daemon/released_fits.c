// For the first release's header: prints a hash of a model's raw output for each way to fit a wide frame.
#include <stdio.h>
#include <stdlib.h>
#include <tensord.h>

static void check(tensord_status status) {
  if (status == TENSORD_OK) return;
  fprintf(stderr, "%s\n", tensord_last_error());
  exit(1);
}

static void print_hash(tensord_executor *executor, tensord_memory *memory, const tensord_frame *frame,
                       const tensord_frame_options *options) {
  tensord_tensor output;
  check(tensord_executor_set_input_frame(executor, 0, memory, frame, options));
  check(tensord_executor_run(executor, TENSORD_FOREVER));
  check(tensord_executor_get_output(executor, 0, &output));
  unsigned hash = 0;
  for (size_t at = 0; at < output.nbytes; at++) hash = hash * 31 + ((uint8_t *)output.data)[at];
  printf("%x\n", hash);
}

int main(int argc, char **argv) {
  if (argc != 2) return 2;
  tensord_runtime *runtime;
  tensord_model *model;
  tensord_executor *executor;
  tensord_memory *memory;
  tensord_frame frame = {.struct_size = sizeof frame, .format = TENSORD_NV12, .width = 640, .height = 360};
  size_t nbytes;
  check(tensord_connect(NULL, &runtime));
  check(tensord_compile_file(runtime, argv[1], NULL, &model));
  check(tensord_create_executor(model, NULL, &executor));
  check(tensord_frame_complete(&frame, &nbytes));
  check(tensord_allocate_memory(runtime, nbytes, &memory));
  uint8_t *pixels = tensord_memory_get_info(memory)->data;
  for (size_t at = 0; at < nbytes; at++) pixels[at] = (uint8_t)(at / 7);

  tensord_frame_options options[] = {
      {sizeof *options, .fit = TENSORD_FIT_STRETCH},
      {sizeof *options, .fit = TENSORD_FIT_LETTERBOX, .pad = 0},
      {sizeof *options, .fit = TENSORD_FIT_LETTERBOX, .pad = 114},
      {sizeof *options, .fit = TENSORD_FIT_CENTER_CROP},
  };
  print_hash(executor, memory, &frame, NULL);
  for (size_t nth = 0; nth < sizeof options / sizeof *options; nth++) {
    print_hash(executor, memory, &frame, &options[nth]);
  }
}
