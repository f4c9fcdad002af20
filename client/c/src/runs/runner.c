#include "runs/runner.h"

#include <errno.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "error.h"

// A peer that floods the channel cannot keep a caller from looking at the clock.
enum { REPLIES_PER_CALL = 64 };

static void advance(Runner *runner, Event event) { runner->state = TRANSITIONS[runner->state][event]; }

tensord_status runner_create(tensord_runtime *runtime, size_t port_count, Runner **runner) {
  SCOPED_HEAP Runner *made = malloc(sizeof *made + port_count * sizeof *made->claims);
  SCOPED_HEAP uint8_t *reply = malloc(MAX_RECORD_BYTES);
  if (!made || !reply) return FAIL_NO_MEMORY();
  int bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (bell < 0) return FAIL_SYSTEM("create an executor");
  *made = (Runner){.runtime = runtime,
                   .bell = bell,
                   .state = DETACHED,
                   .channel = CLOSED_CHANNEL,
                   .epoll = -1,
                   .timer = -1,
                   .reply = TAKE(reply)};
  *runner = TAKE(made);
  return TENSORD_OK;
}

void runner_destroy(Runner *runner) {
  runner_detach(runner);
  close_fd(&runner->epoll);
  close_fd(&runner->timer);
  close_fd(&runner->bell);
  free(runner->reply);
  free(runner);
}

static bool watch(int epoll, int operation, int fd) {
  return epoll < 0 || fd < 0 || !epoll_ctl(epoll, operation, fd, &(struct epoll_event){.events = EPOLLIN});
}

static bool watch_channel(int epoll, int operation, const Channel *channel) {
  bool lifeline = watch(epoll, operation, channel->lifeline),
       source = watch(epoll, operation, channel->source);
  return lifeline && source;
}

tensord_status runner_attach(Runner *runner, Reply *attached, bool burst) {
  const char *token = json_string_value(json_object_get(attached->body, "token"));
  if (!token || strlen(token) != 2 * TOKEN_BYTES || token[strspn(token, "0123456789abcdefABCDEF")]) {
    return FAIL_MALFORMED("token");
  }
  for (size_t index = 0; index < TOKEN_BYTES; index++) {
    sscanf(token + 2 * index, "%2hhx", &runner->token[index]);
  }
  TRY(channel_open(&runner->channel, runner->runtime, attached, burst));
  if (!watch_channel(runner->epoll, EPOLL_CTL_ADD, &runner->channel)) return FAIL_SYSTEM("watch the worker");
  advance(runner, ON_ATTACH);
  return TENSORD_OK;
}

void runner_detach(Runner *runner) {
  // Closing is not enough while a forked child holds the descriptors too.
  watch_channel(runner->epoll, EPOLL_CTL_DEL, &runner->channel);
  channel_close(&runner->channel);
  runtime_release(runner->runtime, runner->handle);
  runner->handle = 0;
  advance(runner, ON_DETACH);
}

static RequestHeader header_of(const Runner *runner, RecordKind kind) {
  RequestHeader header = {.version = RECORD_VERSION, .kind = kind, .sequence = runner->sequence};
  memcpy(header.token, runner->token, TOKEN_BYTES);
  return header;
}

void runner_send(Runner *runner, RecordKind kind, uint16_t frames, uint8_t *record, size_t size,
                 Time deadline) {
  runner->sequence++;
  advance(runner, ON_SEND);
  RequestHeader header = header_of(runner, kind);
  header.frames = frames;
  header.dropped = atomic_exchange(&runner->dropped, 0);
  header.deadline = deadline;
  memcpy(record, &header, sizeof header);
  channel_send(&runner->channel, record, size);
}

// The worker answers this if no run is in flight, so a reply is sure to come even if one was lost.
static void send_cancel(Runner *runner) {
  RequestHeader header = header_of(runner, KIND_CANCEL);
  channel_send(&runner->channel, &header, sizeof header);
}

void runner_give_up(Runner *runner) {
  if (runner->state != RUNNING) return;
  advance(runner, ON_GIVE_UP);
  send_cancel(runner);
}

void runner_take_up(Runner *runner) {
  advance(runner, ON_TAKE_UP);
  send_cancel(runner);
}

Progress runner_await(Runner *runner, Time until, uint8_t *status, Bytes *tail) {
  for (int count = 0; count < REPLIES_PER_CALL; count++) {
    size_t size;
    Arrival arrival = channel_receive(&runner->channel, runner->bell, until, runner->reply, &size);
    if (arrival == NOTHING_YET) return WAITING;
    if (arrival == HUNG_UP) {
      runner_detach(runner);
      return LOST;
    }
    ReplyHeader header;
    *tail = (Bytes){runner->reply, runner->reply + size};
    if (!take_bytes(tail, &header, sizeof header) || header.version != RECORD_VERSION) return GARBLED;
    if (runner_is_in_flight(runner) && header.sequence == runner->sequence &&
        !memcmp(header.token, runner->token, TOKEN_BYTES)) {
      advance(runner, ON_REPLY);
      *status = header.status;
      return REPLIED;
    }
    until = 0;  // The bell may have been read along with that reply.
  }
  runner_ring(runner);
  return WAITING;
}

void runner_catch_up(Runner *runner) {
  uint8_t status;
  Bytes tail;
  while (runner_await(runner, 0, &status, &tail) == REPLIED) continue;
}

void runner_ring(Runner *runner) {
  int interrupted = errno;
  eventfd_write(runner->bell, 1);
  errno = interrupted;
}

tensord_status runner_open_descriptor(Runner *runner) {
  if (runner->epoll >= 0) return TENSORD_OK;
  SCOPED_FD epoll = epoll_create1(EPOLL_CLOEXEC);
  SCOPED_FD timer = epoll < 0 ? -1 : timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
  if (timer < 0 || !watch(epoll, EPOLL_CTL_ADD, timer) || !watch(epoll, EPOLL_CTL_ADD, runner->bell) ||
      !watch_channel(epoll, EPOLL_CTL_ADD, &runner->channel)) {
    return FAIL_SYSTEM("make the executor's descriptor");
  }
  runner->epoll = take_fd(&epoll);
  runner->timer = take_fd(&timer);
  return TENSORD_OK;
}

void runner_set_alarm(Runner *runner, Time time) {
  // Setting the timer also clears an expiry that has not been read.
  struct itimerspec alarm = {.it_value = as_timespec(time == NEVER ? 0 : time)};
  if (runner->timer >= 0) timerfd_settime(runner->timer, TFD_TIMER_ABSTIME, &alarm, NULL);
}
