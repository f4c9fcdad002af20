// The cameras are those of test_scenarios.py, and the pictures and models those of tests/support/spots.py.
#include <sys/wait.h>
#include <time.h>

#include "harness.h"

enum { SIDE = 128, CELL = SIDE / 8, NBYTES = SIDE * SIDE * 3 };

static const char *const COLOURS[] = {"red", "green", "blue"};

static tensord_feed *feed_of(const char *name) {
  tensord_frame frame = {.struct_size = sizeof frame, .format = TENSORD_RGB, .width = SIDE, .height = SIDE};
  tensord_feed *feed;
  OK(tensord_create_feed(runtime, name, &frame, &feed));
  return feed;
}

static tensord_subscription *results_of(const char *name) {
  tensord_subscription *results;
  OK(tensord_subscribe(runtime, &name, name != NULL, NULL, &results));
  return results;
}

static tensord_subscription *events_of(const char *name) {
  tensord_subscription *events;
  OK(tensord_subscribe_to_events(runtime, &name, 1, &events));
  return events;
}

static void paint(uint8_t *pixels, uint64_t colour, uint64_t column) {
  memset(pixels, 0, NBYTES);
  for (size_t y = 3 * CELL; y < 4 * CELL; y++) {
    for (size_t x = column * CELL; x < (column + 1) * CELL; x++) pixels[(y * SIDE + x) * 3 + colour] = 255;
  }
}

// One spot, whose colour and column follow from the picture's sequence number.
static void show(tensord_feed *feed, uint64_t number) {
  tensord_memory *memory;
  uint64_t sequence;
  OK(tensord_feed_acquire(feed, &memory));
  paint(tensord_memory_get_info(memory)->data, number % 3, 1 + number / 3 % 6);
  OK(tensord_feed_submit(feed, memory, 0, &sequence));
  CHECK(sequence == number);
  tensord_memory_close(memory);
}

static void check_pairing(const tensord_result *result) {
  uint8_t expected[NBYTES];
  uint64_t colour = result->sequence % 3, column = 1 + result->sequence / 3 % 6;
  paint(expected, colour, column);
  CHECK(result->frame->format == TENSORD_RGB && result->frame->strides[0] == 3 * SIDE);
  CHECK(!memcmp(result->pixels, expected, NBYTES) && result->object_count == 1);
  const tensord_detection *found = &result->objects[0]->detection;
  CHECK(!strcmp(found->label, COLOURS[colour]) && found->box.x0 == (int32_t)column * CELL - CELL / 2);
}

static const tensord_result *next_result(tensord_subscription *results) {
  const tensord_result *result;
  OK(tensord_subscription_next_result(results, PATIENT, &result));
  return result;
}

// Shows further pictures until one of them has a result.
static const tensord_result *await_result(tensord_feed *feed, uint64_t *number,
                                          tensord_subscription *results) {
  const tensord_result *result = NULL;
  for (uint64_t first = *number; !result || result->sequence < first;) {
    CHECK(*number < first + PATIENT / 50);
    tensord_result_close(result);
    show(feed, (*number)++);
    if (tensord_subscription_next_result(results, 50, &result) == TENSORD_OK) check_pairing(result);
  }
  return result;
}

static const tensord_event *await_event(tensord_subscription *events, tensord_event_kind kind) {
  for (;;) {
    const tensord_event *event;
    OK(tensord_subscription_next_event(events, PATIENT, &event));
    if (event->kind == kind) return event;
    tensord_event_close(event);
  }
}

CAMERA_SCENARIO(held_frames_never_change_and_nobody_can_write_them) {
  tensord_feed *feed = feed_of("door");
  tensord_subscription *results = results_of("door"), *idle = results_of("door");
  const tensord_result *held[20];
  for (size_t number = 0; number < 20; number++) {
    show(feed, number);
    CHECK((held[number] = next_result(results))->sequence == number);
  }
  int first_fd = tensord_memory_get_info(held[0]->memory)->fd;
  CHECK(mprotect((void *)held[0]->pixels, NBYTES, PROT_READ | PROT_WRITE) && pwrite(first_fd, "x", 1, 0) < 0);

  // One that was not read has the newest waiting.
  for (int tries = 0; tensord_subscription_get_dropped(idle) < 19; tries++) {
    CHECK(tries < PATIENT);
    poll(NULL, 0, 1);
  }
  int fd;
  OK(tensord_subscription_get_fd(idle, &fd));
  const tensord_result *newest = next_result(idle), *none;
  CHECK(newest->sequence == 19 && !is_readable(fd, 0));
  CHECK(tensord_subscription_next_result(idle, 1, &none) == TENSORD_PENDING && !none);
  tensord_result_close(newest);
  tensord_subscription_close(results);
  for (uint64_t number = 20; number < 40; number++) {
    show(feed, number);
    CHECK(is_readable(fd, PATIENT));
    OK(tensord_subscription_next_result(idle, 0, &newest));
    check_pairing(newest);
    tensord_result_close(newest);
  }

  // The last picture has a result, although the feed closes at once.
  show(feed, 40);
  tensord_feed_close(feed);
  CHECK((newest = next_result(idle))->sequence == 40);
  check_pairing(newest);
  tensord_result_close(newest);
  tensord_subscription_close(idle);
  for (size_t number = 0; number < 20; number++) {
    check_pairing(held[number]);
    CHECK(!tensord_memory_get_info(held[number]->memory)->writable);
    tensord_result_close(held[number]);
  }
}

CAMERA_SCENARIO(a_model_runs_on_a_results_frame_which_its_executor_keeps) {
  tensord_feed *feed = feed_of("door");
  tensord_subscription *results = results_of("door");
  tensord_model *model;
  OK(tensord_open_model(runtime, "tints", &model));
  tensord_executor *executor = executor_of(model);
  for (uint64_t number = 0; number < 12; number++) {
    show(feed, number);
    const tensord_result *result = next_result(results);
    if (number < 2) OK(tensord_executor_set_input_frame(executor, 0, result->memory, result->frame, NULL));
    tensord_result_close(result);
    tensord_classification best;
    size_t count;
    OK(tensord_executor_run(executor, PATIENT));
    OK(tensord_executor_top_k(executor, &best, 1, &count));
    CHECK(!strcmp(best.label, number ? "green" : "red"));
  }
  tensord_executor_close(executor);
  tensord_model_close(model);
  tensord_subscription_close(results);
  tensord_feed_close(feed);
}

CAMERA_SCENARIO(events_come_in_order_with_their_objects_and_jpegs) {
  tensord_subscription *events = events_of("yard"), *results;
  tensord_subscribe_options answers_alone = {.struct_size = sizeof answers_alone, .without_frames = true};
  OK(tensord_subscribe(runtime, (const char *[]){"yard", "yard"}, 2, &answers_alone, &results));
  tensord_feed *feed = feed_of("yard");
  uint64_t track = 0;
  for (uint64_t number = 0; number < 14; number++) {
    uint8_t pixels[NBYTES];
    paint(pixels, 0, number < 3 ? 1 : number < 12 ? (number + 1) / 2 : 6);
    OK(tensord_feed_put(feed, pixels, NBYTES, 1000 + (double)number / 2, NULL));
    const tensord_result *result = next_result(results);
    CHECK(result->sequence == number && result->captured == 1000 + (double)number / 2);
    CHECK(!result->pixels && !result->memory && result->frame->width == SIDE &&
          !strcmp(result->camera, "yard"));
    const tensord_object *object = result->objects[0];
    if (number == 2) {
      track = object->track;
      CHECK(object->zone_count == 1 && !strcmp(object->zones[0], "porch") && !object->mask);
      CHECK(object->class_count && !strcmp(object->classes[0].label, "red") && !object->keypoint_count);
    }
    tensord_result_close(result);
  }
  tensord_feed_close(feed);

  const char *const STORY[] = {"online", "appeared", "entered", "crossed", "exited", "vanished", "offline"};
  for (size_t nth = 0; nth < 7; nth++) {
    const tensord_event *event;
    OK(tensord_subscription_next_event(events, PATIENT, &event));
    CHECK(!strcmp(tensord_event_kind_name(event->kind), STORY[nth]) && !event->object == (nth % 6 == 0));
    if (event->object) {
      CHECK(event->object->track == track && !memcmp(event->jpeg + event->jpeg_nbytes - 2, "\xff\xd9", 2));
    }
    if (nth == 3) CHECK(!strcmp(event->name, "gate") && !strcmp(event->direction, "right"));
    tensord_event_close(event);
  }
  CHECK(!tensord_subscription_get_dropped(events));
  tensord_subscription_close(events);
  tensord_subscription_close(results);
}

CAMERA_SCENARIO(mistakes_with_cameras_are_named) {
  tensord_subscription *results = results_of("door"), *none;
  tensord_feed *feed = feed_of("door"), *second;
  tensord_frame frame = {.struct_size = sizeof frame, .format = TENSORD_GRAY, .width = 8, .height = 8};
  tensord_memory *memory, *other = allocate(NBYTES);
  const tensord_event *event;
  FAILS(tensord_subscribe(runtime, (const char *[]){"door", "dor"}, 2, NULL, &none), NOT_FOUND, "'dor'");
  FAILS(tensord_subscribe(runtime, (const char *[]){"\xff"}, 1, NULL, &none), INVALID_ARGUMENT, "UTF-8");
  FAILS(tensord_subscribe_to_events(runtime, (const char *[]){"private"}, 1, &none), PERMISSION_DENIED,
        "group");
  FAILS(tensord_subscription_next_event(results, 0, &event), INVALID_STATE, "next_result");
  FAILS(tensord_create_feed(runtime, "door", &frame, &second), BUSY, "has a feed");
  FAILS(tensord_feed_put(feed, "x", 1, 0, NULL), INVALID_ARGUMENT, "49152 bytes");
  FAILS(tensord_feed_submit(feed, other, 0, NULL), INVALID_ARGUMENT, "its own");
  OK(tensord_feed_acquire(feed, &memory));
  FAILS(tensord_feed_submit(feed, memory, __builtin_nan(""), NULL), INVALID_ARGUMENT, "captured");
  OK(tensord_feed_submit(feed, memory, 0, NULL));
  FAILS(tensord_feed_submit(feed, memory, 0, NULL), INVALID_ARGUMENT, "once");

  pid_t child = fork();
  if (!child) {
    const tensord_result *result;
    FAILS(tensord_subscription_next_result(results, 0, &result), INVALID_STATE, "fork");
    FAILS(tensord_feed_submit(feed, memory, 0, NULL), INVALID_STATE, "fork");
    tensord_subscription_close(results);
    tensord_feed_close(feed);
    _exit(0);
  }
  int outcome;
  CHECK(waitpid(child, &outcome, 0) == child && !outcome);
  tensord_result_close(next_result(results));

  const tensord_camera_list *list;
  OK(tensord_list_cameras(runtime, &list));
  const tensord_camera *door = list->cameras[0];
  CHECK(list->count == 2 && !strcmp(door->name, "door") && !strcmp(door->model, "spots") && !*door->error);
  CHECK(door->state == TENSORD_CAMERA_STREAMING && door->width == SIDE && door->results && door->subscribers);
  tensord_camera_list_close(list);
  tensord_memory_close(memory);
  tensord_memory_close(other);
  tensord_feed_close(feed);
  tensord_subscription_close(results);
}

CAMERA_SCENARIO(subscriptions_and_feeds_outlive_every_restart) {
  tensord_feed *feed = feed_of("door");
  tensord_subscription *results = results_of("door"), *all = results_of(NULL), *events = events_of("door");
  const char *const BLOWS[] = {"kill_cameras", "kill_worker", "restart"};
  const tensord_result *held[3];
  uint64_t number = 0;
  for (size_t nth = 0; nth < 3; nth++) {
    held[nth] = await_result(feed, &number, results);
    ask("%s", BLOWS[nth]);
    tensord_result_close(await_result(feed, &number, all));
    if (nth != 1) tensord_event_close(await_event(events, TENSORD_EVENT_OFFLINE));
    tensord_result_close(await_result(feed, &number, results));
    if (nth != 1) tensord_event_close(await_event(events, TENSORD_EVENT_ONLINE));
  }
  for (size_t nth = 0; nth < 3; nth++) {
    check_pairing(held[nth]);
    tensord_result_close(held[nth]);
  }

  // A camera that a reload takes away ends those who named it. One that it adds reaches those who named none.
  ask("rename_camera door porch");
  tensord_feed_close(feed);
  const tensord_result *result;
  tensord_status status;
  while (!(status = tensord_subscription_next_result(results, PATIENT, &result)))
    tensord_result_close(result);
  FAILS(status, NOT_FOUND, "no camera 'door'");
  CHECK(tensord_subscription_next_result(results, PATIENT, &result) == TENSORD_ENDED);
  while (!tensord_subscription_next_result(all, 0, &result)) tensord_result_close(result);
  feed = feed_of("porch");
  number = 0;
  result = await_result(feed, &number, all);
  CHECK(!strcmp(result->camera, "porch"));
  tensord_result_close(result);
  ask("rename_camera porch door");

  // Closing does not wait for a daemon that is away.
  ask("stop");
  tensord_feed_close(feed);
  tensord_subscription_close(results);
  tensord_subscription_close(all);
  tensord_subscription_close(events);
  ask("start");
}
