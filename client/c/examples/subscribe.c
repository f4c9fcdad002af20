// Print the results and the events of one of the daemon's cameras, from one loop around poll.
//
//   cc subscribe.c $(pkg-config --cflags --libs tensord) -o subscribe
//   ./subscribe CAMERA
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <tensord.h>

// True if the call gave something. Waiting, and the end, are no failures.
static bool gives(tensord_status status) {
  if (status == TENSORD_OK || status == TENSORD_PENDING || status == TENSORD_ENDED)
    return status == TENSORD_OK;
  fprintf(stderr, "%s: %s\n", tensord_status_name(status), tensord_last_error());
  exit(1);
}

static void print_result(const tensord_result *result) {
  const tensord_frame *frame = result->frame;
  printf("frame %" PRIu64 " of %ux%u begins with %u:", result->sequence, frame->width, frame->height,
         result->pixels[frame->offsets[0]]);
  for (size_t nth = 0; nth < result->object_count; nth++) {
    const tensord_detection *found = &result->objects[nth]->detection;
    printf(" %s #%" PRIu64 " (%d, %d, %d, %d)", found->label, result->objects[nth]->track, found->box.x0,
           found->box.y0, found->box.x1, found->box.y1);
  }
  puts("");
}

static void print_event(const tensord_event *event) {
  printf("event %s", tensord_event_kind_name(event->kind));
  if (event->object)
    printf(" #%" PRIu64 ", with a JPEG of %zu bytes", event->object->track, event->jpeg_nbytes);
  puts("");
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s CAMERA\n", argv[0]);
    return 2;
  }
  setvbuf(stdout, NULL, _IOLBF, 0);
  const char *names[] = {argv[1]};
  tensord_runtime *runtime;
  tensord_subscription *results, *events;
  struct pollfd news[2] = {{.events = POLLIN}, {.events = POLLIN}};
  gives(tensord_connect(NULL, &runtime));
  gives(tensord_subscribe(runtime, names, 1, NULL, &results));
  gives(tensord_subscribe_to_events(runtime, names, 1, &events));
  gives(tensord_subscription_get_fd(results, &news[0].fd));
  gives(tensord_subscription_get_fd(events, &news[1].fd));

  // poll passes over a negative descriptor.
  while (news[0].fd >= 0 || news[1].fd >= 0) {
    poll(news, 2, -1);
    const tensord_result *result;
    tensord_status status = tensord_subscription_next_result(results, 0, &result);
    if (gives(status)) print_result(result);
    if (status == TENSORD_ENDED) news[0].fd = -1;
    tensord_result_close(result);

    const tensord_event *event;
    status = tensord_subscription_next_event(events, 0, &event);
    if (gives(status)) print_event(event);
    if (status == TENSORD_ENDED) news[1].fd = -1;
    tensord_event_close(event);
  }
  tensord_subscription_close(results);
  tensord_subscription_close(events);
  tensord_runtime_close(runtime);
}
