// Delivers a program's pictures to a camera, in memory that only this program can write.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "cameras/layout.h"
#include "cameras/line.h"
#include "error.h"
#include "memory.h"

// More than a camera ever holds, so only one that is stuck makes pictures wait.
enum { MAX_UNANSWERED = 12 };

#define LATEST_MOMENT 1e12
#define CLOSING_PATIENCE SECOND

// A buffer that is lent or answered is free once the application has closed its memory.
typedef enum { LENT, WAITING, SENT, ANSWERED } Stage;

typedef struct Buffer {
  struct Buffer *next;
  tensord_memory *memory;
  Stage stage;
  uint64_t sequence;
  double captured;
} Buffer;

struct tensord_feed {
  tensord_runtime *runtime;
  tensord_frame frame;
  size_t nbytes;
  Line line;  // Its lock guards the rest.
  Buffer *buffers;
  uint64_t submitted;
  tensord_status error;  // Why the camera has refused a picture or the feed, until the application has heard.
  char message[MAX_TEXT_BYTES];
};

static uint32_t id_of(const Buffer *buffer) { return (uint32_t)(buffer->sequence % UINT32_MAX) + 1; }

static void drop_buffer(Buffer **link) {
  Buffer *buffer = *link;
  *link = buffer->next;
  tensord_memory_close(buffer->memory);
  free(buffer);
}

static Buffer *waiting_buffer(const tensord_feed *feed) {
  Buffer *buffer = feed->buffers;
  while (buffer && buffer->stage != WAITING) buffer = buffer->next;
  return buffer;
}

static void send_waiting_picture(tensord_feed *feed, size_t max_unanswered) {
  size_t unanswered = 0;
  for (Buffer *each = feed->buffers; each; each = each->next) unanswered += each->stage == SENT;
  Buffer *buffer = waiting_buffer(feed);
  if (!buffer || !line_is_open(&feed->line) || unanswered >= max_unanswered) return;
  json_t *picture =
      json_pack("{s:s, s:I, s:f, s:o}", "type", "Picture", "sequence", (json_int_t)buffer->sequence,
                "captured", buffer->captured, "layout", frame_to_json(&feed->frame));
  buffer->stage = SENT;
  line_send(&feed->line, id_of(buffer), picture, buffer->memory->info.fd);
}

static void keep_error(tensord_feed *feed, tensord_status error) {
  feed->error = error;
  snprintf(feed->message, sizeof feed->message, "%s", tensord_last_error());
}

static void received(void *owner, uint32_t id, Reply *answer) {
  tensord_feed *feed = owner;
  if (reply_is(answer, "Failure")) keep_error(feed, failure_from_json(answer->body));
  Buffer **link = &feed->buffers;
  while (*link && ((*link)->stage != SENT || id_of(*link) != id)) link = &(*link)->next;
  if (*link && reply_is(answer, "Done")) {
    (*link)->stage = ANSWERED;
  } else if (*link) {
    drop_buffer(link);  // A subscriber keeps it, so it must never be written again.
  }
  send_waiting_picture(feed, MAX_UNANSWERED);
}

static void changed(void *owner, tensord_status refusal) {
  tensord_feed *feed = owner;
  // Subscribers may still hold what a lost socket leaves unanswered.
  for (Buffer **link = &feed->buffers; *link && !line_is_open(&feed->line);) {
    if ((*link)->stage == SENT) {
      drop_buffer(link);
    } else {
      link = &(*link)->next;
    }
  }
  if (refusal && waiting_buffer(feed)) keep_error(feed, refusal);
  send_waiting_picture(feed, MAX_UNANSWERED);
}

tensord_status tensord_create_feed(tensord_runtime *runtime, const char *name, const tensord_frame *frame,
                                   tensord_feed **feed) {
  static const LineCalls CALLS = {received, changed};
  REQUIRE(feed);
  *feed = NULL;
  REQUIRE(runtime);
  REQUIRE(name);
  REQUIRE(frame);
  TRY(runtime_check(runtime));
  TRY(check_text("a camera's name", name));
  tensord_frame layout;
  size_t nbytes;
  TRY(COPY_EXTENSIBLE(tensord_frame, reserved, &layout, frame));
  layout.struct_size = sizeof layout;
  TRY(tensord_frame_complete(&layout, &nbytes));

  tensord_feed *made = malloc(sizeof *made);
  if (!made) return FAIL_NO_MEMORY();
  *made = (tensord_feed){.runtime = runtime_retain(runtime), .frame = layout, .nbytes = nbytes};
  line_init(&made->line, runtime, json_pack("{s:s, s:s}", "type", "Feed", "camera", name), "feed", &CALLS,
            made);
  tensord_status status = line_open(&made->line);
  if (!status) status = line_start(&made->line);
  if (status) tensord_feed_close(made);
  TRY(status);
  *feed = made;
  return TENSORD_OK;
}

static bool is_free(const Buffer *buffer) {
  return (buffer->stage == LENT || buffer->stage == ANSWERED) && memory_has_one_holder(buffer->memory);
}

static tensord_status lend(tensord_feed *feed, tensord_memory **memory) {
  tensord_status error = feed->error;
  feed->error = TENSORD_OK;
  if (error) return FAIL(error, "%s", feed->message);
  Buffer **link = &feed->buffers;
  while (*link && !is_free(*link)) link = &(*link)->next;
  if (!*link) {
    SCOPED_HEAP Buffer *made = calloc(1, sizeof *made);
    if (!made) return FAIL_NO_MEMORY();
    TRY(memory_for_one_writer(feed->runtime, feed->nbytes, &made->memory));
    *link = TAKE(made);
  }
  (*link)->stage = LENT;
  *memory = memory_retain((*link)->memory);
  return TENSORD_OK;
}

tensord_status tensord_feed_acquire(tensord_feed *feed, tensord_memory **memory) {
  REQUIRE(memory);
  *memory = NULL;
  REQUIRE(feed);
  TRY(runtime_check(feed->runtime));
  pthread_mutex_lock(&feed->line.lock);
  tensord_status status = lend(feed, memory);
  pthread_mutex_unlock(&feed->line.lock);
  return status;
}

static tensord_status enqueue(tensord_feed *feed, tensord_memory *memory, double captured,
                              uint64_t *sequence) {
  Buffer *buffer = feed->buffers, *overtaken = waiting_buffer(feed);
  while (buffer && buffer->memory != memory) buffer = buffer->next;
  if (!buffer || buffer->stage != LENT) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "a feed takes memory from its own tensord_feed_acquire, once");
  }
  if (overtaken) overtaken->stage = ANSWERED;
  buffer->stage = WAITING;
  buffer->captured = captured;
  buffer->sequence = feed->submitted++;
  if (sequence) *sequence = buffer->sequence;
  send_waiting_picture(feed, MAX_UNANSWERED);
  return TENSORD_OK;
}

tensord_status tensord_feed_submit(tensord_feed *feed, tensord_memory *memory, double captured,
                                   uint64_t *sequence) {
  REQUIRE(feed);
  REQUIRE(memory);
  TRY(runtime_check(feed->runtime));
  if (!(fabs(captured) < LATEST_MOMENT)) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "captured must be seconds of CLOCK_MONOTONIC, not %g", captured);
  }
  pthread_mutex_lock(&feed->line.lock);
  tensord_status status = enqueue(feed, memory, captured ? captured : (double)now() / SECOND, sequence);
  pthread_mutex_unlock(&feed->line.lock);
  return status;
}

tensord_status tensord_feed_put(tensord_feed *feed, const void *pixels, size_t nbytes, double captured,
                                uint64_t *sequence) {
  REQUIRE(feed);
  REQUIRE(pixels);
  if (nbytes != feed->nbytes) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "this feed's frames have %zu bytes, not %zu", feed->nbytes, nbytes);
  }
  SCOPED_MEMORY *memory = NULL;
  TRY(tensord_feed_acquire(feed, &memory));
  memcpy(memory->info.data, pixels, nbytes);
  return tensord_feed_submit(feed, memory, captured, sequence);
}

void tensord_feed_close(tensord_feed *feed) {
  if (!feed || runtime_is_inherited(feed->runtime)) return;
  pthread_mutex_lock(&feed->line.lock);
  send_waiting_picture(feed, SIZE_MAX);
  pthread_mutex_unlock(&feed->line.lock);
  line_finish(&feed->line, now() + CLOSING_PATIENCE);
  line_close(&feed->line);
  while (feed->buffers) drop_buffer(&feed->buffers);
  tensord_runtime_close(feed->runtime);
  free(feed);
}
