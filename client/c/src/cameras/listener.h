// Turns what one camera sends into results or events, and answers it.
#ifndef TENSORD_CAMERAS_LISTENER_H
#define TENSORD_CAMERAS_LISTENER_H

#include "cameras/backlog.h"
#include "cameras/line.h"

enum { MAX_HOLDS = 6 };

typedef enum { TO_FRAMES, TO_RESULTS, TO_EVENTS } Topic;

typedef struct Listener {
  struct Listener *next;
  Topic topic;
  Backlog *backlog;
  Queue queue;
  Line line;

  // For the line's thread.
  bool has_listened;  // To any socket.
  bool knows_state;   // From the present one.
  bool online;
  // The frames that the camera must not write yet. The last hold is never kept, or it would send no more.
  struct {
    uint32_t id;
    tensord_memory *memory;
  } held[MAX_HOLDS - 1];

  char camera[];
} Listener;

// Its line is yet to be started. NULL if memory runs out.
Listener *listener_create(tensord_runtime *runtime, const char *camera, Topic topic, Backlog *backlog);

void listener_close(Listener *listener);

#endif
