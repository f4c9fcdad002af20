#include "cameras/listener.h"

#include <string.h>

#include "error.h"

static const char *const TOPICS[] = {
    [TO_FRAMES] = "frames", [TO_RESULTS] = "results", [TO_EVENTS] = "events"};

static void add(Listener *listener, Item *item) { backlog_add(listener->backlog, &listener->queue, item); }

static void answer(Listener *listener, uint32_t id) {
  if (id) line_send(&listener->line, id, json_pack("{s:s}", "type", "Done"), -1);
}

static void note_presence(Listener *listener, bool online, double time) {
  if (listener->topic == TO_EVENTS && online != listener->online) {
    add(listener, item_of_presence(listener->camera, online, time));
  }
  listener->online = online;
}

static double number_in(const Reply *message, const char *key) {
  return json_number_value(json_object_get(message->body, key));
}

static void count_missed(Listener *listener, const Reply *message, const char *key) {
  listener->backlog->dropped += (uint64_t)json_integer_value(json_object_get(message->body, key));
}

static void take_state(Listener *listener, const Reply *message) {
  const char *state = json_string_value(json_object_get(message->body, "state"));
  if (!state) return;
  // A socket is lost only when its camera stops, so the events of the next one so far were all missed.
  if (listener->topic == TO_EVENTS && listener->has_listened && !listener->knows_state) {
    count_missed(listener, message, "events");
  }
  listener->has_listened = listener->knows_state = true;
  note_presence(listener, !strcmp(state, "streaming"), number_in(message, "time"));
  json_t *failure = json_object_get(message->body, "error");
  backlog_set_ended(listener->backlog, &listener->queue, !strcmp(state, "ended"),
                    json_is_object(failure) ? failure_from_json(failure) : TENSORD_OK);
}

// Gives back the frames that nobody uses any more. False if there is still no room for this one.
static bool hold(Listener *listener, uint32_t id, tensord_memory *memory) {
  bool is_held = false;
  for (size_t nth = 0; nth < COUNT_OF(listener->held); nth++) {
    tensord_memory **place = &listener->held[nth].memory;
    if (*place && memory_has_one_holder(*place)) {
      memory_drop(place);
      answer(listener, listener->held[nth].id);
    }
    if (!*place && !is_held) {
      *place = memory_retain(memory);
      listener->held[nth].id = id;
      is_held = true;
    }
  }
  return is_held;
}

// Sets `id` to 0 if the frame is held, and so is answered later.
static tensord_status attach_frame(Listener *listener, Item *item, Reply *message, uint32_t *id) {
  if (!message->fd_count) return FAIL(TENSORD_BUDGET_EXCEEDED, "there was no descriptor left for a frame");
  SCOPED_MEMORY *shared = NULL;
  TRY(memory_adopt(listener->line.runtime, take_fd(&message->fds[0]), item->frame_nbytes, &shared));
  tensord_memory *memory;
  if (hold(listener, *id, shared)) {
    memory = TAKE(shared);
    *id = 0;
  } else {
    TRY(memory_copy_read_only(shared, &memory));
  }
  item_attach_frame(item, memory);
  return TENSORD_OK;
}

static void received(void *owner, uint32_t id, Reply *message) {
  Listener *listener = owner;
  if (reply_is(message, "State")) {
    take_state(listener, message);
  } else if (reply_is(message, "Missed")) {
    count_missed(listener, message, "count");
  } else if (reply_is(message, "Event") && listener->topic == TO_EVENTS) {
    note_presence(listener, true, number_in(message, "time"));
    int jpeg_fd = message->fd_count ? message->fds[0] : -1;
    add(listener, item_of_event(listener->camera, TAKE(message->body), jpeg_fd));
  } else if (reply_is(message, "Result") && listener->topic != TO_EVENTS) {
    Item *item = item_of_result(listener->camera, TAKE(message->body));
    if (item && listener->topic == TO_FRAMES && attach_frame(listener, item, message, &id))
      item_close(TAKE(item));
    add(listener, item);
  }
  answer(listener, id);
}

// The camera never writes to a frame that was held when the socket closed.
static void forget_holds(Listener *listener) {
  for (size_t nth = 0; nth < COUNT_OF(listener->held); nth++) memory_drop(&listener->held[nth].memory);
}

static void changed(void *owner, tensord_status refusal) {
  Listener *listener = owner;
  if (line_is_open(&listener->line)) return;  // The camera's state comes next.
  forget_holds(listener);
  listener->knows_state = false;
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  note_presence(listener, false, (double)time.tv_sec + (double)time.tv_nsec / SECOND);
  backlog_set_ended(listener->backlog, &listener->queue, refusal != TENSORD_OK, refusal);
}

Listener *listener_create(tensord_runtime *runtime, const char *camera, Topic topic, Backlog *backlog) {
  static const LineCalls CALLS = {received, changed};
  Listener *listener = malloc(sizeof *listener + strlen(camera) + 1);
  if (!listener) return NULL;
  *listener = (Listener){.topic = topic, .backlog = backlog};
  strcpy(listener->camera, camera);
  json_t *request = json_pack("{s:s, s:s, s:s, s:i}", "type", "Subscribe", "camera", camera, "to",
                              TOPICS[topic], "holds", MAX_HOLDS);
  line_init(&listener->line, runtime, request, "subscription", &CALLS, listener);
  backlog_join(backlog, &listener->queue);
  return listener;
}

void listener_close(Listener *listener) {
  line_close(&listener->line);
  forget_holds(listener);
  backlog_leave(listener->backlog, &listener->queue);
  free(listener);
}
