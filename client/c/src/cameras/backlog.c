#include "cameras/backlog.h"

#include <stdio.h>
#include <sys/eventfd.h>

#include "error.h"

// As in the camera itself.
enum { MAX_WAITING_EVENTS = 1000, MAX_WAITING_JPEG_BYTES = 32 << 20 };

tensord_status backlog_init(Backlog *backlog, size_t max_results, bool can_end) {
  *backlog = (Backlog){
      .max_results = max_results,
      .can_end = can_end,
      .bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
      .lock = PTHREAD_MUTEX_INITIALIZER,
  };
  return backlog->bell < 0 ? FAIL_SYSTEM("make an eventfd") : TENSORD_OK;
}

void backlog_clear(Backlog *backlog) {
  close_fd(&backlog->bell);
  pthread_mutex_destroy(&backlog->lock);
}

// Events go in the order in which they came. Results take turns, so that a slow reader hears from all alike.
static uint64_t rank_of(const Backlog *backlog, const Queue *queue) {
  return backlog->max_results ? queue->served : queue->oldest->arrival;
}

static Queue *whose_turn(const Backlog *backlog) {
  Queue *first = NULL;
  for (Queue *queue = backlog->queues; queue; queue = queue->next) {
    if (queue->oldest && (!first || rank_of(backlog, queue) < rank_of(backlog, first))) first = queue;
  }
  return first;
}

static bool has_ended(const Backlog *backlog) {
  bool ended = backlog->can_end;
  for (Queue *queue = backlog->queues; queue; queue = queue->next) ended &= queue->has_ended;
  return ended;
}

// Every change ends here, which keeps the bell true.
static void unlock(Backlog *backlog) {
  bool has_news = whose_turn(backlog) || has_ended(backlog);
  eventfd_t rings;
  if (has_news && !backlog->ringing) eventfd_write(backlog->bell, 1);
  if (!has_news && backlog->ringing) eventfd_read(backlog->bell, &rings);
  backlog->ringing = has_news;
  pthread_mutex_unlock(&backlog->lock);
}

static size_t jpeg_nbytes(const Backlog *backlog, const Item *item) {
  return backlog->max_results ? 0 : item->event.jpeg_nbytes;
}

static Item *pop(const Backlog *backlog, Queue *queue) {
  Item *item = queue->oldest;
  queue->oldest = item->next;
  queue->length--;
  queue->jpeg_nbytes -= jpeg_nbytes(backlog, item);
  return item;
}

void backlog_join(Backlog *backlog, Queue *queue) {
  pthread_mutex_lock(&backlog->lock);
  *queue = (Queue){.next = backlog->queues};
  backlog->queues = queue;
  unlock(backlog);
}

void backlog_leave(Backlog *backlog, Queue *queue) {
  pthread_mutex_lock(&backlog->lock);
  Queue **link = &backlog->queues;
  while (*link != queue) link = &(*link)->next;
  *link = queue->next;
  backlog->dropped += queue->length;
  while (queue->oldest) item_close(pop(backlog, queue));
  unlock(backlog);
}

void backlog_add(Backlog *backlog, Queue *queue, Item *item) {
  if (!item) {
    backlog->dropped++;
    return;
  }
  pthread_mutex_lock(&backlog->lock);
  item->arrival = ++backlog->ticks;
  *(queue->oldest ? &queue->newest->next : &queue->oldest) = item;
  queue->newest = item;
  queue->length++;
  queue->jpeg_nbytes += jpeg_nbytes(backlog, item);
  size_t most = backlog->max_results ? backlog->max_results : MAX_WAITING_EVENTS;
  while (queue->length > most || queue->jpeg_nbytes > MAX_WAITING_JPEG_BYTES) {
    item_close(pop(backlog, queue));
    backlog->dropped++;
  }
  unlock(backlog);
}

void backlog_set_ended(Backlog *backlog, Queue *queue, bool ended, tensord_status error) {
  pthread_mutex_lock(&backlog->lock);
  if (ended != queue->has_ended) {
    queue->has_ended = ended;
    queue->error = ended ? error : TENSORD_OK;
    snprintf(queue->message, sizeof queue->message, "%s", tensord_last_error());
  }
  unlock(backlog);
}

bool backlog_is_spent(Backlog *backlog, const Queue *queue) {
  pthread_mutex_lock(&backlog->lock);
  bool is_spent = queue->has_ended && !queue->oldest;
  unlock(backlog);
  return is_spent;
}

static tensord_status take_now(Backlog *backlog, Item **item) {
  Queue *queue = whose_turn(backlog);
  if (queue) {
    queue->served = ++backlog->ticks;
    *item = pop(backlog, queue);
    return TENSORD_OK;
  }
  if (!has_ended(backlog)) return TENSORD_PENDING;
  for (queue = backlog->queues; queue; queue = queue->next) {
    tensord_status error = queue->error;
    queue->error = TENSORD_OK;
    if (error) return FAIL(error, "%s", queue->message);
  }
  return TENSORD_ENDED;
}

tensord_status backlog_take(Backlog *backlog, Time deadline, Item **item) {
  for (;;) {
    pthread_mutex_lock(&backlog->lock);
    tensord_status status = take_now(backlog, item);
    unlock(backlog);
    if (status != TENSORD_PENDING || now() >= deadline) return status;
    poll_until(&(struct pollfd){.fd = backlog->bell, .events = POLLIN}, 1, deadline);
  }
}
