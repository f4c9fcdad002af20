// One socket to one life of the daemon, and the framing of its messages. One thread at a time uses it.
#ifndef TENSORD_CONTROL_CONNECTION_H
#define TENSORD_CONTROL_CONNECTION_H

#include <jansson.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "clock.h"
#include "scoped.h"
#include "tensord.h"

enum { MAX_DESCRIPTORS = 4, MAX_TEXT_BYTES = 1024 };

typedef struct {
  uint16_t version, descriptors;
  uint32_t id, length;
} MessageHeader;

typedef struct {
  json_t *body;
  int fds[MAX_DESCRIPTORS];
  size_t fd_count;
  bool lost_fds;  // More came than there was room for.
} Reply;

void reply_clear(Reply *reply);
#define SCOPED_REPLY SCOPED(reply_clear) Reply

// What may end a call's wait for the daemon, apart from the daemon's silence.
typedef struct {
  Time deadline;
  const atomic_bool *cancelled;  // Or NULL.
} Limit;

#define NO_LIMIT ((Limit){NEVER, NULL})

typedef struct {
  Time started;
  Limit limit;
} Call;

typedef struct {
  struct sockaddr_un address;
  Time patience;          // With silence. It never changes.
  _Atomic Time heard_at;  // When the daemon last said anything. Any thread may read it.
  Call call;              // The present one.
  int fd;
  bool lost;  // It closed because the daemon is not there. That may be a restart, so it is worth another try.
  // Goes up at each close, so whatever was registered under another number is unknown to the daemon. Never 0.
  // Any thread may read it.
  atomic_uint_least64_t generation;
  uint32_t last_id;
  bool greeted;
  struct OpenRequest *open_requests;  // Those of connection_resume whose answer nobody has taken yet.

  // The message that is coming in. It outlasts a call whose deadline passes halfway through.
  MessageHeader header;
  char *text;
  size_t received;  // Bytes of the header and the text.
  Reply incoming;
} Connection;

// These two are for any thread. A call that is waiting for the daemon sleeps until the time that the first
// gives, and then asks the second whether to go on.
Time call_next_glance(const Call *call, const Connection *connection);
tensord_status call_check_waiting(const Call *call, const Connection *connection);

tensord_status connection_open(Connection *connection);
void connection_close(Connection *connection);

// Sends `request`, with `fd` unless that is -1, and waits for the answer. A Failure becomes the status.
// It takes the reference to `request`, which is NULL if memory ran out. `expected` is the reply's type, or
// NULL if the caller checks it. `reply` may be NULL, and must be cleared even after a failure.
tensord_status connection_call(Connection *connection, json_t *request, int fd, const char *expected,
                               Reply *reply);

// As connection_call, for a request that restores `handle`. If an earlier call gave up waiting, this one
// sends nothing and takes up that answer. Otherwise runs whose timeout is shorter than a compilation would
// never recover.
tensord_status connection_resume(Connection *connection, uint32_t handle, json_t *request, int fd,
                                 const char *expected, Reply *reply);

// The two halves of a call, for a camera's socket, on which either side may speak first. The id of what was
// received is in `header`. After TENSORD_PROTOCOL the stream is beyond use.
tensord_status connection_send(Connection *connection, uint32_t id, const json_t *request, int fd);
tensord_status connection_receive(Connection *connection, Reply *reply);

// Never blocks. False if the socket is full.
bool connection_release(Connection *connection, uint32_t handle);

bool reply_is(const Reply *reply, const char *type);
tensord_status reply_expect(const Reply *reply, const char *type, size_t fd_count);

// The status and the message of a Failure.
tensord_status failure_from_json(json_t *failure);

// Refuses a caller's name that cannot go into a message.
tensord_status check_text(const char *what, const char *text);

// The last component of a path, which need not be UTF-8, as a JSON string.
json_t *base_name_to_json(const char *path);

#endif
