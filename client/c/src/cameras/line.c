#include "cameras/line.h"

#include "error.h"

#define SHORTEST_PAUSE (50 * MILLISECOND)
#define LONGEST_PAUSE SECOND

void line_init(Line *line, tensord_runtime *runtime, json_t *request, const char *handle_key,
               const LineCalls *calls, void *owner) {
  *line = (Line){
      .runtime = runtime,
      .request = request,
      .handle_key = handle_key,
      .calls = calls,
      .owner = owner,
      .lock = PTHREAD_MUTEX_INITIALIZER,
      // Its deadline has always passed, so what would have to wait gives TENSORD_DEADLINE_EXCEEDED at once.
      .socket = {.fd = -1, .call.limit.deadline = 0},
  };
}

static void hang_up(Line *line) {
  connection_close(&line->socket);
  runtime_release(line->runtime, line->handle);
  line->handle = 0;
}

static tensord_status ask_for_socket(Connection *connection, void *context) {
  Line *line = context;
  SCOPED_REPLY reply = {0};
  TRY(connection_call(connection, json_incref(line->request), -1, NULL, &reply));
  TRY(reply_expect(&reply, "Done", 1));
  pthread_mutex_lock(&line->lock);
  line->socket.fd = take_fd(&reply.fds[0]);
  pthread_mutex_unlock(&line->lock);
  return TENSORD_OK;
}

static tensord_status open_within(Line *line, Limit limit) {
  TRY(runtime_new_handle(line->runtime, &line->handle));
  if (json_object_set_new(line->request, line->handle_key, json_integer(line->handle)))
    return FAIL_NO_MEMORY();
  tensord_status status = runtime_call_until(line->runtime, limit, ask_for_socket, line);
  if (status) hang_up(line);  // The daemon may yet grant a request that was given up.
  return status;
}

tensord_status line_open(Line *line) { return open_within(line, NO_LIMIT); }

// Until the socket is lost or the line is closed. Says whether the camera said anything.
static bool listen_to_camera(Line *line) {
  bool heard = false, lost = false;
  while (!lost && background_wait(&line->background, line->socket.fd, NEVER)) {
    SCOPED_REPLY message = {0};
    pthread_mutex_lock(&line->lock);
    tensord_status status = connection_receive(&line->socket, &message);
    if (!status) line->calls->received(line->owner, line->socket.header.id, &message);
    heard |= !status;
    lost = !line_is_open(line) || (status && status != TENSORD_DEADLINE_EXCEEDED);
    if (lost) {
      hang_up(line);
      line->calls->changed(line->owner, TENSORD_OK);
    }
    pthread_mutex_unlock(&line->lock);
  }
  return heard;
}

static void reopen(Line *line) {
  tensord_status status = open_within(line, background_limit(&line->background));
  bool is_refused = status == TENSORD_NOT_FOUND || status == TENSORD_PERMISSION_DENIED ||
                    status == TENSORD_CONFIG || status == TENSORD_INVALID_ARGUMENT;
  pthread_mutex_lock(&line->lock);
  line->calls->changed(line->owner, is_refused ? status : TENSORD_OK);
  pthread_mutex_unlock(&line->lock);
}

static void *keep_open(void *context) {
  Line *line = context;
  for (Time pause = SHORTEST_PAUSE;; pause = earlier(2 * pause, LONGEST_PAUSE)) {
    if (!line_is_open(line)) reopen(line);
    if (line_is_open(line) && listen_to_camera(line)) pause = SHORTEST_PAUSE;
    if (!background_wait(&line->background, -1, now() + pause)) return NULL;
  }
}

tensord_status line_start(Line *line) { return background_start(&line->background, keep_open, line); }

void line_finish(Line *line, Time deadline) {
  background_stop(&line->background);
  if (!line_is_open(line)) return;
  shutdown(line->socket.fd, SHUT_WR);
  struct pollfd end = {.fd = line->socket.fd, .events = POLLRDHUP};
  while (!end.revents && now() < deadline) poll_until(&end, 1, deadline);
}

void line_close(Line *line) {
  background_stop(&line->background);
  hang_up(line);
  json_decref(line->request);
  pthread_mutex_destroy(&line->lock);
}

void line_send(Line *line, uint32_t id, json_t *message, int fd) {
  json_auto_t *taken = message;
  // Messages this short go whole or not at all, so the socket is never closed under the thread.
  if (line_is_open(line) && connection_send(&line->socket, id, taken, fd))
    shutdown(line->socket.fd, SHUT_RDWR);
}
