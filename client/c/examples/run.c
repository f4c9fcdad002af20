// Run a model once on tensors from files, and write its outputs to standard output, one after another.
//
//   cc run.c $(pkg-config --cflags --libs tensord) -o run
//   ./run model.tflite input0.bin [input1.bin ...] > outputs.bin
#include <stdio.h>
#include <stdlib.h>
#include <tensord.h>

static void check(tensord_status status) {
  if (status == TENSORD_OK) return;
  fprintf(stderr, "%s: %s\n", tensord_status_name(status), tensord_last_error());
  exit(1);
}

static void read_tensor(const char *path, const tensord_tensor *tensor) {
  FILE *file = fopen(path, "rb");
  if (!file || fread(tensor->data, 1, tensor->nbytes, file) != tensor->nbytes || fgetc(file) != EOF) {
    fprintf(stderr, "%s must be a file of %zu bytes of %s\n", path, tensor->nbytes,
            tensord_dtype_name(tensor->dtype));
    exit(1);
  }
  fclose(file);
}

int main(int argc, char **argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s MODEL INPUT...\n", argv[0]);
    return 2;
  }
  tensord_runtime *runtime;
  tensord_model *model;
  tensord_executor *executor;
  tensord_tensor tensor;
  check(tensord_connect(NULL, &runtime));
  check(tensord_compile_file(runtime, argv[1], NULL, &model));
  check(tensord_create_executor(model, NULL, &executor));

  for (int index = 0; index < argc - 2; index++) {
    check(tensord_executor_get_input(executor, (size_t)index, &tensor));
    read_tensor(argv[2 + index], &tensor);  // Straight into shared memory.
  }
  check(tensord_executor_run(executor, 60000));
  for (size_t index = 0; index < tensord_executor_get_signature(executor)->output_count; index++) {
    check(tensord_executor_get_output(executor, index, &tensor));
    fwrite(tensor.data, 1, tensor.nbytes, stdout);
  }

  tensord_executor_close(executor);
  tensord_model_close(model);
  tensord_runtime_close(runtime);
  return 0;
}
