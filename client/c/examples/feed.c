// Feed a camera whose source is "program" with NV12 frames from a pipe. A vendor's SDK would take the place
// of fread, and fill the same memory.
//
//   cc feed.c $(pkg-config --cflags --libs tensord) -o feed
//   ffmpeg -v error -re -i FILE -vf scale=1280:720:out_color_matrix=bt601,format=nv12 -f rawvideo - |
//     ./feed CAMERA
#include <stdio.h>
#include <stdlib.h>
#include <tensord.h>

static void check(tensord_status status) {
  if (status == TENSORD_OK) return;
  fprintf(stderr, "%s: %s\n", tensord_status_name(status), tensord_last_error());
  exit(1);
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s CAMERA\n", argv[0]);
    return 2;
  }
  tensord_frame frame = {.struct_size = sizeof frame, .format = TENSORD_NV12, .width = 1280, .height = 720};
  tensord_runtime *runtime;
  tensord_feed *feed;
  check(tensord_connect(NULL, &runtime));
  check(tensord_create_feed(runtime, argv[1], &frame, &feed));
  for (bool is_whole = true; is_whole;) {
    tensord_memory *memory;
    check(tensord_feed_acquire(feed, &memory));
    const tensord_memory_info *picture = tensord_memory_get_info(memory);
    is_whole = fread(picture->data, picture->nbytes, 1, stdin) == 1;
    if (is_whole) check(tensord_feed_submit(feed, memory, 0, NULL));
    tensord_memory_close(memory);
  }
  tensord_feed_close(feed);
  tensord_runtime_close(runtime);
}
