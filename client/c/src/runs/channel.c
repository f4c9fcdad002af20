#include "runs/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <zmq.h>

#include "error.h"
#include "runs/record.h"

enum { MAX_DEALERS = 4096, CONTEXT_DESCRIPTORS = 6, DEALER_DESCRIPTORS = 2 };
// How long a dying worker may take from closing one descriptor to closing the last.
#define WORKER_EXIT SECOND

static tensord_status zmq_failure(const char *action) {
  return FAIL(TENSORD_BUDGET_EXCEEDED, "cannot %s: %s", action, zmq_strerror(zmq_errno()));
}

// Short of descriptors, libzmq aborts while it starts its threads, and a dealer tries in silence to connect.
static tensord_status check_spare_descriptors(int any_open, int count) {
  if (!count) return TENSORD_OK;
  SCOPED_FD spare = fcntl(any_open, F_DUPFD_CLOEXEC, 0);
  return spare < 0 ? FAIL_SYSTEM("connect to the worker") : check_spare_descriptors(any_open, count - 1);
}

static tensord_status open_dealer(Channel *channel, tensord_runtime *runtime, const char *name) {
  char endpoint[sizeof "ipc://" + sizeof runtime->connection.address.sun_path];
  if (!name || !*name || strchr(name, '/') ||
      (size_t)snprintf(endpoint, sizeof endpoint, "ipc://%s/%s", runtime->directory, name) >=
          sizeof endpoint) {
    return FAIL_MALFORMED("endpoint");
  }
  TRY(check_spare_descriptors(channel->lifeline,
                              DEALER_DESCRIPTORS + (runtime->zmq ? 0 : CONTEXT_DESCRIPTORS)));
  if (!runtime->zmq) {
    if (!(runtime->zmq = zmq_ctx_new())) return zmq_failure("start ZeroMQ");
    zmq_ctx_set(runtime->zmq, ZMQ_MAX_SOCKETS, MAX_DEALERS);
  }
  if (!(channel->dealer = zmq_socket(runtime->zmq, ZMQ_DEALER))) {
    return zmq_failure("open a socket to the worker");
  }
  int linger = 0;
  int64_t largest = MAX_RECORD_BYTES;
  size_t size = sizeof channel->source;
  if (TEMP_FAILURE_RETRY(zmq_setsockopt(channel->dealer, ZMQ_LINGER, &linger, sizeof linger)) ||
      TEMP_FAILURE_RETRY(zmq_setsockopt(channel->dealer, ZMQ_MAXMSGSIZE, &largest, sizeof largest)) ||
      TEMP_FAILURE_RETRY(zmq_getsockopt(channel->dealer, ZMQ_FD, &channel->source, &size)) ||
      TEMP_FAILURE_RETRY(zmq_connect(channel->dealer, endpoint))) {
    return zmq_failure("connect to the worker");
  }
  return TENSORD_OK;
}

tensord_status channel_open(Channel *channel, tensord_runtime *runtime, Reply *attached, bool burst) {
  TRY(reply_expect(attached, "Attached", burst ? 2 : 1));
  channel->lifeline = take_fd(&attached->fds[0]);
  if (!burst) {
    return open_dealer(channel, runtime, json_string_value(json_object_get(attached->body, "endpoint")));
  }
  channel->source = take_fd(&attached->fds[1]);
  return TENSORD_OK;
}

void channel_close(Channel *channel) {
  if (channel->dealer) {
    zmq_close(channel->dealer);
  } else {
    close_fd(&channel->source);
  }
  close_fd(&channel->lifeline);
  *channel = (Channel)CLOSED_CHANNEL;
}

void channel_send(Channel *channel, const void *record, size_t size) {
  if (channel->dealer) {
    TEMP_FAILURE_RETRY(zmq_send(channel->dealer, record, size, ZMQ_DONTWAIT));
  } else {
    send(channel->source, record, size, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

// A dying worker's descriptors close one by one. Other executors go by the lifeline, and a run that one of
// them begins after this one's error must find the successor.
static void await_lifeline(const Channel *channel) {
  struct pollfd lifeline = {.fd = channel->lifeline, .events = POLLIN};
  Time until = now() + WORKER_EXIT;
  while (poll_until(&lifeline, 1, until) <= 0 && now() < until) continue;
}

static Arrival read_reply(Channel *channel, void *buffer, size_t *size) {
  ssize_t count;
  if (channel->dealer) {
    count = TEMP_FAILURE_RETRY(zmq_recv(channel->dealer, buffer, MAX_RECORD_BYTES, ZMQ_DONTWAIT));
    if (count < 0) return NOTHING_YET;
  } else {
    count = recv(channel->source, buffer, MAX_RECORD_BYTES, MSG_DONTWAIT);
    if (count <= 0) return count && errno == EAGAIN ? NOTHING_YET : HUNG_UP;
  }
  *size = count < MAX_RECORD_BYTES ? (size_t)count : MAX_RECORD_BYTES;
  return ARRIVED;
}

Arrival channel_receive(Channel *channel, int bell, Time until, void *buffer, size_t *size) {
  // A dealer's descriptor signals only changes, so the socket has to be asked before each wait.
  if (channel->dealer && read_reply(channel, buffer, size) == ARRIVED) return ARRIVED;
  enum { SOURCE, LIFELINE, BELL };
  struct pollfd events[] = {
      [SOURCE] = {.fd = channel->source, .events = POLLIN},
      [LIFELINE] = {.fd = channel->lifeline, .events = POLLIN},
      [BELL] = {.fd = bell, .events = POLLIN},
  };
  if (poll_until(events, COUNT_OF(events), until) <= 0) return NOTHING_YET;
  eventfd_t rings;
  if (events[BELL].revents) eventfd_read(bell, &rings);
  Arrival arrival = events[SOURCE].revents ? read_reply(channel, buffer, size) : NOTHING_YET;
  if (arrival == HUNG_UP) await_lifeline(channel);
  return arrival == NOTHING_YET && events[LIFELINE].revents ? HUNG_UP : arrival;
}

bool channel_hides_reply(Channel *channel) {
  int events = 0;
  size_t size = sizeof events;
  if (channel->dealer) TEMP_FAILURE_RETRY(zmq_getsockopt(channel->dealer, ZMQ_EVENTS, &events, &size));
  return events & ZMQ_POLLIN;
}

bool channel_has_hung_up(const Channel *channel) {
  return channel->lifeline >= 0 &&
         poll(&(struct pollfd){.fd = channel->lifeline, .events = POLLIN}, 1, 0) > 0;
}
