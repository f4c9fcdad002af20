#include "control/connection.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>

#include "error.h"

enum { VERSION = 1, MAX_REQUEST_BYTES = 1 << 20, MAX_REPLY_BYTES = 64 << 20 };

#define GLANCE (20 * MILLISECOND)

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structs go on the wire as they are");
_Static_assert(sizeof(MessageHeader) == 12, "the header has no padding");

typedef union {
  struct cmsghdr alignment;
  char bytes[CMSG_SPACE(MAX_DESCRIPTORS * sizeof(int))];
} Ancillary;

typedef struct OpenRequest {
  struct OpenRequest *next;
  uint32_t handle, id;
  Reply answer;  // Without a body until it has come.
} OpenRequest;

void reply_clear(Reply *reply) {
  json_decref(reply->body);
  while (reply->fd_count) close_fd(&reply->fds[--reply->fd_count]);
  *reply = (Reply){0};
}

static void move_reply(Reply *to, Reply *from) {
  reply_clear(to);
  *to = *from;
  *from = (Reply){0};
}

// The link to it, or the list's last.
static OpenRequest **find_open_request(Connection *connection, uint32_t handle) {
  OpenRequest **link = &connection->open_requests;
  while (*link && (*link)->handle != handle) link = &(*link)->next;
  return link;
}

static void drop_open_request(OpenRequest **link) {
  OpenRequest *open = *link;
  if (!open) return;
  *link = open->next;
  reply_clear(&open->answer);
  free(open);
}

static void forget_incoming(Connection *connection) {
  free(TAKE(connection->text));
  connection->received = 0;
  reply_clear(&connection->incoming);
}

void connection_close(Connection *connection) {
  if (connection->fd < 0) return;
  shutdown(connection->fd, SHUT_RDWR);  // A forked child may hold the socket too.
  close_fd(&connection->fd);
  forget_incoming(connection);
  while (connection->open_requests) drop_open_request(&connection->open_requests);
  connection->greeted = false;
  connection->generation++;
}

// Every call has the whole patience, from its own start or from the daemon's last word if that is later.
static Time end_of_patience(const Call *call, const Connection *connection) {
  Time heard_at = connection->heard_at;
  return (heard_at > call->started ? heard_at : call->started) + connection->patience;
}

Time call_next_glance(const Call *call, const Connection *connection) {
  Time give_up = earlier(call->limit.deadline, end_of_patience(call, connection));
  // A signal handler may cancel, and cannot signal a condition variable. So the flag has to be looked at.
  return call->limit.cancelled ? earlier(give_up, now() + GLANCE) : give_up;
}

tensord_status call_check_waiting(const Call *call, const Connection *connection) {
  if (call->limit.cancelled && *call->limit.cancelled) return FAIL_CANCELLED();
  if (now() >= call->limit.deadline) {
    return FAIL(TENSORD_DEADLINE_EXCEEDED, "the timeout passed while the daemon was preparing the run");
  }
  if (now() < end_of_patience(call, connection)) return TENSORD_OK;
  return FAIL(TENSORD_DAEMON_UNAVAILABLE,
              "the daemon at %s has not answered for %g s; it may be stopped or overloaded",
              connection->address.sun_path, (double)connection->patience / SECOND);
}

tensord_status connection_open(Connection *connection) {
  const char *path = connection->address.sun_path;
  connection->lost = false;
  SCOPED_FD fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd < 0) return FAIL_SYSTEM("open a socket to the daemon");
  // This bounds the wait for room in the daemon's backlog. No other call on the socket blocks.
  Time until = call_next_glance(&connection->call, connection);
  struct timespec limit = as_timespec(until - earlier(until, now()) + MILLISECOND);
  struct timeval timeout = {.tv_sec = limit.tv_sec, .tv_usec = limit.tv_nsec / 1000};
  setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
  if (TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&connection->address, sizeof connection->address))) {
    if (errno == EACCES || errno == EPERM) {
      return FAIL(TENSORD_PERMISSION_DENIED,
                  "no permission to open %s; join the group that owns it (sudo usermod -aG tensord $USER) "
                  "and log in again",
                  path);
    }
    connection->lost = true;
    return FAIL(TENSORD_DAEMON_UNAVAILABLE, "no daemon listens at %s (%m)", path);
  }
  connection->fd = take_fd(&fd);
  return TENSORD_OK;
}

static tensord_status await_socket(Connection *connection, short event) {
  struct pollfd socket = {.fd = connection->fd, .events = event};
  while (poll_until(&socket, 1, call_next_glance(&connection->call, connection)) <= 0) {
    TRY(call_check_waiting(&connection->call, connection));
  }
  return TENSORD_OK;
}

static ssize_t send_some(int socket, const char *data, size_t size, int fd) {
  Ancillary ancillary = {.bytes = {0}};
  struct msghdr message = {.msg_iov = &(struct iovec){(void *)data, size}, .msg_iovlen = 1};
  if (fd >= 0) {
    message.msg_control = &ancillary;
    message.msg_controllen = CMSG_SPACE(sizeof fd);
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof fd);
    memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  }
  return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

tensord_status connection_send(Connection *connection, uint32_t id, const json_t *request, int fd) {
  size_t length = request ? json_dumpb(request, NULL, 0, JSON_COMPACT) : 0;
  if (length > MAX_REQUEST_BYTES) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "a request of %zu bytes is over the limit of %d", length,
                MAX_REQUEST_BYTES);
  }
  MessageHeader header = {VERSION, fd >= 0, id, (uint32_t)length};
  size_t size = sizeof header + length;
  SCOPED_HEAP char *data = malloc(size);
  if (!length || !data || json_dumpb(request, data + sizeof header, length, JSON_COMPACT) != length) {
    return FAIL_NO_MEMORY();
  }
  memcpy(data, &header, sizeof header);

  for (size_t sent = 0; sent < size;) {
    ssize_t count = send_some(connection->fd, data + sent, size - sent, sent ? -1 : fd);
    if (count >= 0) {
      sent += (size_t)count;
      continue;
    }
    if (errno == EPIPE || errno == ECONNRESET) break;  // The daemon may have said why it hung up.
    tensord_status status =
        errno == EAGAIN ? await_socket(connection, POLLOUT) : FAIL_SYSTEM("send a request");
    if (status) {
      if (sent) connection_close(connection);
      return status;
    }
  }
  return TENSORD_OK;
}

bool connection_release(Connection *connection, uint32_t handle) {
  drop_open_request(find_open_request(connection, handle));
  struct {
    MessageHeader header;
    char text[48];
  } message;
  int length = sprintf(message.text, "{\"type\":\"Release\",\"handle\":%u}", handle);
  message.header = (MessageHeader){.version = VERSION, .length = (uint32_t)length};
  // A message this short goes whole or not at all.
  return send_some(connection->fd, (char *)&message, sizeof message.header + (size_t)length, -1) >= 0 ||
         errno != EAGAIN;
}

// The kernel drops those that this process has no room for. The bytes still come, so the stream stays sound.
static void keep_descriptors(Reply *reply, struct msghdr *message) {
  if (message->msg_flags & MSG_CTRUNC) reply->lost_fds = true;
  for (struct cmsghdr *each = CMSG_FIRSTHDR(message); each; each = CMSG_NXTHDR(message, each)) {
    if (each->cmsg_level != SOL_SOCKET || each->cmsg_type != SCM_RIGHTS) continue;
    for (size_t at = 0; CMSG_LEN(at) < each->cmsg_len; at += sizeof(int)) {
      int fd;
      memcpy(&fd, CMSG_DATA(each) + at, sizeof fd);
      if (reply->fd_count < MAX_DESCRIPTORS) {
        reply->fds[reply->fd_count++] = fd;
      } else {
        close(fd);
        reply->lost_fds = true;
      }
    }
  }
}

// Fills `part`, which is bytes `start` to `end` of the message. Reading no further keeps descriptors apart.
static tensord_status receive_part(Connection *connection, void *part, size_t start, size_t end) {
  while (connection->received < end) {
    Ancillary ancillary;
    struct msghdr message = {
        .msg_iov = &(struct iovec){(char *)part + (connection->received - start), end - connection->received},
        .msg_iovlen = 1,
        .msg_control = &ancillary,
        .msg_controllen = sizeof ancillary,
    };
    ssize_t count = recvmsg(connection->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (count < 0 && errno == EAGAIN) {
      TRY(await_socket(connection, POLLIN));
    } else if (count <= 0) {
      connection_close(connection);
      connection->lost = true;
      return FAIL(TENSORD_DAEMON_UNAVAILABLE, "the daemon at %s closed the connection",
                  connection->address.sun_path);
    } else {
      keep_descriptors(&connection->incoming, &message);
      connection->received += (size_t)count;
      connection->heard_at = now();
    }
  }
  return TENSORD_OK;
}

tensord_status connection_receive(Connection *connection, Reply *reply) {
  const MessageHeader *header = &connection->header;
  TRY(receive_part(connection, &connection->header, 0, sizeof *header));
  if (header->version != VERSION) {
    return FAIL(TENSORD_PROTOCOL, "protocol version %u was received, but this side speaks version %d",
                header->version, VERSION);
  }
  if (header->length > MAX_REPLY_BYTES) {
    return FAIL(TENSORD_PROTOCOL, "a message of %u bytes is over the limit of %d", header->length,
                MAX_REPLY_BYTES);
  }
  if (!connection->text && !(connection->text = malloc(header->length + 1))) return FAIL_NO_MEMORY();
  TRY(receive_part(connection, connection->text, sizeof *header, sizeof *header + header->length));
  bool out_of_room = connection->incoming.lost_fds && header->descriptors <= MAX_DESCRIPTORS;
  if (header->descriptors != connection->incoming.fd_count && !out_of_room) {
    return FAIL(TENSORD_PROTOCOL, "a message announced %u descriptors and brought %zu", header->descriptors,
                connection->incoming.fd_count);
  }
  json_error_t error;
  json_t *body = json_loadb(connection->text, header->length, JSON_ALLOW_NUL, &error);
  if (!body) return FAIL(TENSORD_PROTOCOL, "malformed message: %s", error.text);
  connection->incoming.body = body;
  move_reply(reply, &connection->incoming);
  forget_incoming(connection);
  return TENSORD_OK;
}

static uint32_t next_id(Connection *connection) {
  return connection->last_id = connection->last_id % UINT32_MAX + 1;
}

// On the way it keeps the answers to open requests, and drops those to other calls that gave up.
static tensord_status await_answer(Connection *connection, uint32_t id, Reply *reply) {
  for (;;) {
    reply_clear(reply);
    tensord_status status = connection_receive(connection, reply);
    if (status == TENSORD_PROTOCOL) connection_close(connection);
    TRY(status);
    if (reply_is(reply, "Working")) continue;
    if (connection->header.id == id) return TENSORD_OK;
    if (!connection->header.id) {
      connection_close(connection);
      return failure_from_json(reply->body);
    }
    for (OpenRequest *open = connection->open_requests; open; open = open->next) {
      if (open->id == connection->header.id) move_reply(&open->answer, reply);
    }
  }
}

static tensord_status judge(const Reply *reply, const char *expected) {
  if (reply_is(reply, "Failure")) return failure_from_json(reply->body);
  return expected ? reply_expect(reply, expected, 0) : TENSORD_OK;
}

tensord_status connection_call(Connection *connection, json_t *request, int fd, const char *expected,
                               Reply *reply) {
  json_auto_t *taken = request;
  SCOPED_REPLY unwanted = {0};
  if (!reply) reply = &unwanted;
  uint32_t id = next_id(connection);
  TRY(connection_send(connection, id, taken, fd));
  TRY(await_answer(connection, id, reply));
  return judge(reply, expected);
}

tensord_status connection_resume(Connection *connection, uint32_t handle, json_t *request, int fd,
                                 const char *expected, Reply *reply) {
  json_auto_t *taken = request;
  SCOPED_REPLY unwanted = {0};
  if (!reply) reply = &unwanted;
  OpenRequest *open = *find_open_request(connection, handle);
  if (!open) {
    SCOPED_HEAP OpenRequest *made = malloc(sizeof *made);
    if (!made) return FAIL_NO_MEMORY();
    *made = (OpenRequest){.next = connection->open_requests, .handle = handle, .id = next_id(connection)};
    TRY(connection_send(connection, made->id, taken, fd));
    open = connection->open_requests = TAKE(made);
  }
  if (open->answer.body) {
    move_reply(reply, &open->answer);
  } else {
    TRY(await_answer(connection, open->id, reply));
  }
  drop_open_request(find_open_request(connection, handle));
  return judge(reply, expected);
}

bool reply_is(const Reply *reply, const char *type) {
  const char *given = json_string_value(json_object_get(reply->body, "type"));
  return given && !strcmp(given, type);
}

tensord_status reply_expect(const Reply *reply, const char *type, size_t fd_count) {
  if (!reply_is(reply, type)) {
    return FAIL(TENSORD_PROTOCOL, "the daemon's answer is not the %s that was due", type);
  }
  if (reply->fd_count >= fd_count) return TENSORD_OK;
  if (!reply->lost_fds) return FAIL(TENSORD_PROTOCOL, "the daemon's %s lacks a descriptor", type);
  return FAIL(TENSORD_BUDGET_EXCEEDED,
              "cannot take a descriptor from the daemon: too many open files; raise `ulimit -n`");
}

tensord_status failure_from_json(json_t *failure) {
  const char *code, *message;
  if (json_unpack(failure, "{s:s, s:s}", "code", &code, "message", &message)) {
    return FAIL_MALFORMED("Failure");
  }
  return FAIL(status_from_code(code), "%s", message);
}

tensord_status check_text(const char *what, const char *text) {
  json_auto_t *string = strnlen(text, MAX_TEXT_BYTES + 1) <= MAX_TEXT_BYTES ? json_string(text) : NULL;
  if (string) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_ARGUMENT, "%s must be UTF-8 text of at most %d bytes", what, MAX_TEXT_BYTES);
}

json_t *base_name_to_json(const char *path) {
  char name[256];
  snprintf(name, sizeof name, "%s", basename(path));
  json_t *string = json_string(name);
  if (string) return string;
  for (char *each = name; *each; each++) {
    if (*each & 0x80) *each = '?';
  }
  return json_string(name);
}
