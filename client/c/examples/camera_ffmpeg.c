// Detect objects in NV12 frames that are piped straight into shared memory. One thread serves the pipe and
// the model, drops the frames that come while the model is busy, and carries on through restarts of the
// daemon.
//
//   cc camera_ffmpeg.c $(pkg-config --cflags --libs tensord) -o camera_ffmpeg
//   ffmpeg -v error -re -i FILE_OR_URL -vf scale=1280:720:out_color_matrix=bt601,format=nv12 -f rawvideo - |
//     ./camera_ffmpeg MODEL
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <tensord.h>
#include <unistd.h>

enum { WIDTH = 1280, HEIGHT = 720, TIMEOUT_MS = 10000, MAX_OBJECTS = 100, NONE = -1 };

static bool succeeds(tensord_status status) {
  if (status != TENSORD_OK) fprintf(stderr, "%s: %s\n", tensord_status_name(status), tensord_last_error());
  return status == TENSORD_OK;
}

static void check(tensord_status status) {
  if (!succeeds(status)) exit(1);
}

static void report(tensord_executor *executor, long sequence) {
  tensord_detection found[MAX_OBJECTS];
  size_t count;
  check(tensord_executor_detections(executor, 0.5, 0.45, found, MAX_OBJECTS, &count));
  printf("%ld:", sequence);
  for (const tensord_detection *each = found; each < found + count; each++) {
    if (*each->label) printf(" %s", each->label);
    if (!*each->label) printf(" %u", each->index);  // The model has no names.
    printf(" (%d, %d, %d, %d)", each->box.x0, each->box.y0, each->box.x1, each->box.y1);
  }
  printf("\n");
  fflush(stdout);
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s MODEL < FRAMES\n", argv[0]);
    return 2;
  }
  tensord_runtime *runtime;
  tensord_model *model;
  tensord_executor *executor;
  tensord_memory *filling, *in_use;
  tensord_frame frame = {
      .struct_size = sizeof frame, .format = TENSORD_NV12, .width = WIDTH, .height = HEIGHT};
  size_t nbytes, filled = 0;
  struct pollfd events[] = {{.fd = STDIN_FILENO, .events = POLLIN}, {.events = POLLIN}};
  check(tensord_connect(NULL, &runtime));
  check(tensord_compile_file(runtime, argv[1], NULL, &model));
  tensord_executor_options burst = {sizeof burst, .burst = true};
  check(tensord_create_executor(model, &burst, &executor));
  check(tensord_executor_get_fd(executor, &events[1].fd));
  check(tensord_frame_complete(&frame, &nbytes));
  check(tensord_allocate_memory(runtime, nbytes, &filling));
  check(tensord_allocate_memory(runtime, nbytes, &in_use));

  long frames = 0, done = 0, in_flight = NONE;
  while (events[0].fd != NONE || in_flight != NONE) {
    if (poll(events, 2, -1) < 0) continue;
    if (events[1].revents) {
      tensord_status status = tensord_executor_wait(executor, 0);
      if (in_flight != NONE && status != TENSORD_PENDING) {
        if (succeeds(status)) report(executor, in_flight);
        done += status == TENSORD_OK;
        in_flight = NONE;
      }
    }
    if (!events[0].revents) continue;
    ssize_t count =
        read(STDIN_FILENO, (char *)tensord_memory_get_info(filling)->data + filled, nbytes - filled);
    if (count <= 0) events[0].fd = NONE;
    if (count <= 0 || (filled += (size_t)count) < nbytes) continue;

    if (in_flight == NONE) {
      tensord_memory *full = filling;
      filling = in_use;
      in_use = full;
      check(tensord_executor_set_input_frame(executor, 0, in_use, &frame, NULL));
      if (succeeds(tensord_executor_submit(executor, TIMEOUT_MS))) in_flight = frames;
    } else {
      tensord_executor_report_dropped(executor, 1);
    }
    frames++;
    filled = 0;
  }
  printf("%ld frames done, %ld dropped\n", done, frames - done);

  tensord_executor_close(executor);
  tensord_memory_close(filling);
  tensord_memory_close(in_use);
  tensord_model_close(model);
  tensord_runtime_close(runtime);
  return 0;
}
