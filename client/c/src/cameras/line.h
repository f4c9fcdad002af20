// A socket to one camera, and a thread that reads it and asks for another whenever it is lost.
#ifndef TENSORD_CAMERAS_LINE_H
#define TENSORD_CAMERAS_LINE_H

#include "cameras/background.h"
#include "control/runtime.h"

// What a line tells its owner, on its own thread and with its lock held.
typedef struct {
  void (*received)(void *owner, uint32_t id, Reply *message);
  // It has gained or lost its socket, or was denied one. In the last case `refusal` is set if only a reload
  // of the daemon can change that, and tensord_last_error() says why.
  void (*changed)(void *owner, tensord_status refusal);
} LineCalls;

typedef struct {
  tensord_runtime *runtime;
  json_t *request;         // For a socket.
  const char *handle_key;  // The field of `request` that takes the handle.
  uint32_t handle;         // By which the daemon knows the socket, or 0.
  const LineCalls *calls;
  void *owner;
  Background background;
  pthread_mutex_t lock;  // Guards `socket`, and whatever else the owner likes.
  Connection socket;
} Line;

// It takes the reference to `request`, which is NULL if memory ran out.
void line_init(Line *line, tensord_runtime *runtime, json_t *request, const char *handle_key,
               const LineCalls *calls, void *owner);

// Before the start: waits for the first socket, so that a refusal reaches the caller.
tensord_status line_open(Line *line);

tensord_status line_start(Line *line);

// Stops the thread, and waits until the camera has read all that was sent, which it shows by hanging up.
void line_finish(Line *line, Time deadline);

// The daemon hears of it before any later request of the runtime.
void line_close(Line *line);

// These two are for the holder of the lock.
static inline bool line_is_open(const Line *line) { return line->socket.fd >= 0; }

// It never waits, and takes the reference to `message`. If it fails, the thread finds the socket lost.
void line_send(Line *line, uint32_t id, json_t *message, int fd);

#endif
