// The results or the events of some cameras: a listener for each, and one backlog.
#include <string.h>

#include "cameras/list.h"
#include "cameras/listener.h"
#include "error.h"

// How often a subscription to all cameras looks for new ones.
#define LISTING_PERIOD SECOND

struct tensord_subscription {
  tensord_runtime *runtime;
  Topic topic;
  Backlog backlog;
  Listener *listeners;  // While `lister` runs, only it uses this list.
  Background lister;
};

typedef enum {
  DEMAND,   // Wait for the camera's socket, and fail without it.
  ATTEMPT,  // The same, but go on trying for one that a reload may mend.
  DEFER     // Leave it to the listener's thread.
} Opening;

static tensord_status listen_to(tensord_subscription *subscription, const char *name, Opening opening) {
  for (Listener *each = subscription->listeners; each; each = each->next) {
    if (!strcmp(each->camera, name)) return TENSORD_OK;
  }
  Listener *listener =
      listener_create(subscription->runtime, name, subscription->topic, &subscription->backlog);
  if (!listener) return FAIL_NO_MEMORY();
  tensord_status status = opening == DEFER ? TENSORD_OK : line_open(&listener->line);
  if (opening == ATTEMPT && (status == TENSORD_CONFIG || status == TENSORD_NOT_FOUND)) status = TENSORD_OK;
  if (!status) status = line_start(&listener->line);
  if (status) {
    listener_close(listener);
    return status;
  }
  listener->next = subscription->listeners;
  subscription->listeners = listener;
  return TENSORD_OK;
}

static void forget_removed_cameras(tensord_subscription *subscription, const tensord_camera_list *list) {
  for (Listener **link = &subscription->listeners, *listener; (listener = *link);) {
    bool is_listed = false;
    for (size_t nth = 0; nth < list->count; nth++)
      is_listed |= !strcmp(listener->camera, list->cameras[nth]->name);
    if (is_listed || !backlog_is_spent(&subscription->backlog, &listener->queue)) {
      link = &listener->next;
    } else {
      *link = listener->next;
      listener_close(listener);
    }
  }
}

static tensord_status listen_to_all(tensord_subscription *subscription, Opening opening) {
  SCOPED_CAMERA_LIST *list = NULL;
  TRY(list_cameras(subscription->runtime, background_limit(&subscription->lister), &list));
  forget_removed_cameras(subscription, list);
  for (size_t nth = 0; nth < list->count; nth++)
    TRY(listen_to(subscription, list->cameras[nth]->name, opening));
  return TENSORD_OK;
}

static void *follow_the_configuration(void *context) {
  tensord_subscription *subscription = context;
  // What fails is tried again in the next round.
  while (background_wait(&subscription->lister, -1, now() + LISTING_PERIOD))
    listen_to_all(subscription, DEFER);
  return NULL;
}

static void subscription_drop(tensord_subscription **subscription) {
  tensord_subscription_close(*subscription);
}

static tensord_status subscribe(tensord_runtime *runtime, const char *const *names, size_t count, Topic topic,
                                size_t max_results, tensord_subscription **subscription) {
  TRY(runtime_check(runtime));
  for (size_t nth = 0; nth < count; nth++) {
    if (!names || !names[nth]) return FAIL(TENSORD_INVALID_ARGUMENT, "the name of camera %zu is NULL", nth);
    TRY(check_text("a camera's name", names[nth]));
  }
  SCOPED(subscription_drop) tensord_subscription *made = calloc(1, sizeof *made);
  if (!made) return FAIL_NO_MEMORY();
  made->runtime = runtime_retain(runtime);
  made->topic = topic;
  TRY(backlog_init(&made->backlog, max_results, count > 0));
  for (size_t nth = 0; nth < count; nth++) TRY(listen_to(made, names[nth], DEMAND));
  if (!count) {
    TRY(listen_to_all(made, ATTEMPT));
    TRY(background_start(&made->lister, follow_the_configuration, made));
  }
  *subscription = TAKE(made);
  return TENSORD_OK;
}

tensord_status tensord_subscribe(tensord_runtime *runtime, const char *const *names, size_t count,
                                 const tensord_subscribe_options *options,
                                 tensord_subscription **subscription) {
  REQUIRE(subscription);
  *subscription = NULL;
  REQUIRE(runtime);
  tensord_subscribe_options chosen;
  TRY(COPY_EXTENSIBLE(tensord_subscribe_options, without_frames, &chosen, options));
  return subscribe(runtime, names, count, chosen.without_frames ? TO_RESULTS : TO_FRAMES,
                   chosen.backlog ? chosen.backlog : 1, subscription);
}

tensord_status tensord_subscribe_to_events(tensord_runtime *runtime, const char *const *names, size_t count,
                                           tensord_subscription **subscription) {
  REQUIRE(subscription);
  *subscription = NULL;
  REQUIRE(runtime);
  return subscribe(runtime, names, count, TO_EVENTS, 0, subscription);
}

static tensord_status take(tensord_subscription *subscription, bool wants_event, int timeout_ms,
                           Item **item) {
  TRY(runtime_check(subscription->runtime));
  if (wants_event != (subscription->topic == TO_EVENTS)) {
    const char *kind = wants_event ? "result" : "event";
    return FAIL(TENSORD_INVALID_STATE, "this subscription is to %ss; call tensord_subscription_next_%s", kind,
                kind);
  }
  return backlog_take(&subscription->backlog, deadline_after(timeout_ms), item);
}

tensord_status tensord_subscription_next_result(tensord_subscription *subscription, int timeout_ms,
                                                const tensord_result **result) {
  REQUIRE(result);
  *result = NULL;
  REQUIRE(subscription);
  Item *item;
  TRY(take(subscription, false, timeout_ms, &item));
  *result = &item->result;
  return TENSORD_OK;
}

tensord_status tensord_subscription_next_event(tensord_subscription *subscription, int timeout_ms,
                                               const tensord_event **event) {
  REQUIRE(event);
  *event = NULL;
  REQUIRE(subscription);
  Item *item;
  TRY(take(subscription, true, timeout_ms, &item));
  *event = &item->event;
  return TENSORD_OK;
}

tensord_status tensord_subscription_get_fd(tensord_subscription *subscription, int *fd) {
  REQUIRE(fd);
  *fd = -1;
  REQUIRE(subscription);
  TRY(runtime_check(subscription->runtime));
  *fd = subscription->backlog.bell;
  return TENSORD_OK;
}

uint64_t tensord_subscription_get_dropped(const tensord_subscription *subscription) {
  return subscription ? subscription->backlog.dropped : 0;
}

void tensord_subscription_close(tensord_subscription *subscription) {
  if (!subscription || runtime_is_inherited(subscription->runtime)) return;
  background_stop(&subscription->lister);
  while (subscription->listeners) {
    Listener *listener = subscription->listeners;
    subscription->listeners = listener->next;
    listener_close(listener);
  }
  backlog_clear(&subscription->backlog);
  tensord_runtime_close(subscription->runtime);
  free(subscription);
}
