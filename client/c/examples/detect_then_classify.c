// Find objects, then classify each, all from one frame.
//
//   cc detect_then_classify.c $(pkg-config --cflags --libs tensord) -o detect_then_classify
//   ffmpeg -v error -i photo.jpg -c:v ppm -f image2pipe - | ./detect_then_classify DETECTOR CLASSIFIER
#include <stdio.h>
#include <stdlib.h>
#include <tensord.h>

enum { TIMEOUT_MS = 60000, MAX_OBJECTS = 100 };

static void check(tensord_status status) {
  if (status == TENSORD_OK) return;
  fprintf(stderr, "%s: %s\n", tensord_status_name(status), tensord_last_error());
  exit(1);
}

static tensord_executor *load(tensord_runtime *runtime, const char *path) {
  tensord_model *model;
  tensord_executor *executor;
  check(tensord_compile_file(runtime, path, NULL, &model));
  check(tensord_create_executor(model, NULL, &executor));
  tensord_model_close(model);  // The executor keeps what it needs.
  return executor;
}

// A class goes by its index if the model has no names.
static void print_class(const char *label, uint32_t index) {
  if (*label) printf("%s", label);
  if (!*label) printf("%u", index);
}

int main(int argc, char **argv) {
  tensord_frame frame = {.struct_size = sizeof frame, .format = TENSORD_RGB};
  if (argc != 3 || scanf("P6 %5u %5u 255", &frame.width, &frame.height) != 2 || getchar() == EOF) {
    fprintf(stderr, "usage: %s DETECTOR CLASSIFIER < PHOTO.ppm\n", argv[0]);
    return 2;
  }
  tensord_runtime *runtime;
  tensord_memory *pixels;
  size_t nbytes, count, ranked;
  check(tensord_connect(NULL, &runtime));
  check(tensord_frame_complete(&frame, &nbytes));
  check(tensord_allocate_memory(runtime, nbytes, &pixels));
  // The only copy. Both models read this memory.
  if (fread(tensord_memory_get_info(pixels)->data, 1, nbytes, stdin) != nbytes) {
    fprintf(stderr, "the photo is cut short\n");
    return 1;
  }

  tensord_executor *detector = load(runtime, argv[1]), *classifier = load(runtime, argv[2]);
  tensord_frame_options options = {.struct_size = sizeof options, .filter = TENSORD_FILTER_AREA};
  tensord_detection found[MAX_OBJECTS];
  check(tensord_executor_set_input_frame(detector, 0, pixels, &frame, &options));
  check(tensord_executor_run(detector, TIMEOUT_MS));
  check(tensord_executor_detections(detector, 0.5, 0.45, found, MAX_OBJECTS, &count));
  for (size_t index = 0; index < count; index++) {
    const tensord_box *box = options.crop = &found[index].box;
    tensord_classification best;
    check(tensord_executor_set_input_frame(classifier, 0, pixels, &frame, &options));
    check(tensord_executor_run(classifier, TIMEOUT_MS));
    check(tensord_executor_top_k(classifier, &best, 1, &ranked));
    print_class(found[index].label, found[index].index);
    printf(" at (%d, %d, %d, %d): ", box->x0, box->y0, box->x1, box->y1);
    print_class(best.label, best.index);
    printf(" (%.0f%%)\n", 100.0 * best.score);
  }

  tensord_executor_close(detector);
  tensord_executor_close(classifier);
  tensord_memory_close(pixels);
  tensord_runtime_close(runtime);
  return 0;
}
