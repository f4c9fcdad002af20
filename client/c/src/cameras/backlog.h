// What waits for the application to take it, from all the cameras of one subscription. Any thread may use it.
#ifndef TENSORD_CAMERAS_BACKLOG_H
#define TENSORD_CAMERAS_BACKLOG_H

#include "cameras/item.h"

// One camera's share.
typedef struct Queue {
  struct Queue *next;
  Item *oldest, *newest;
  size_t length, jpeg_nbytes;
  uint64_t served;  // The tick at which one of its items was last taken.
  bool has_ended;
  tensord_status error;  // With which it ended, until the application has heard of it.
  char message[MAX_TEXT_BYTES];
} Queue;

typedef struct {
  size_t max_results;  // Of each camera, or 0 if the items are events.
  bool can_end;        // False if further cameras may come.
  int bell;            // An eventfd that is readable while there is anything to take.
  atomic_uint_least64_t dropped;

  pthread_mutex_t lock;  // Guards the rest, and the queues.
  Queue *queues;
  uint64_t ticks;
  bool ringing;
} Backlog;

tensord_status backlog_init(Backlog *backlog, size_t max_results, bool can_end);

// After every queue has left.
void backlog_clear(Backlog *backlog);

void backlog_join(Backlog *backlog, Queue *queue);
void backlog_leave(Backlog *backlog, Queue *queue);

// Takes the item. NULL stands for one that was lost.
void backlog_add(Backlog *backlog, Queue *queue, Item *item);

// `error` is what it has ended with, if anything, and then tensord_last_error() says why.
void backlog_set_ended(Backlog *backlog, Queue *queue, bool has_ended, tensord_status error);

// Whether it has ended, and all its items were taken.
bool backlog_is_spent(Backlog *backlog, const Queue *queue);

// As tensord_subscription_next_result.
tensord_status backlog_take(Backlog *backlog, Time deadline, Item **item);

#endif
