#include "control/runtime.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <zmq.h>

#include "error.h"
#include "runs/claims.h"

#define SYSTEM_DIRECTORY "/run/tensord"
#define FIRST_RETRY (5 * MILLISECOND)
#define LONGEST_RETRY (100 * MILLISECOND)

// The least patience is two of the daemon's keep-alive periods.
enum { DEFAULT_PATIENCE_MS = 10000, LEAST_PATIENCE_MS = 500 };

static atomic_uint forks;

static void count_fork(void) { forks++; }

static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

bool runtime_is_inherited(const tensord_runtime *runtime) { return runtime->forks != forks; }

tensord_status runtime_check(const tensord_runtime *runtime) {
  if (!runtime_is_inherited(runtime)) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_STATE,
              "this runtime belongs to the parent process; call tensord_connect again after fork");
}

tensord_status runtime_new_handle(tensord_runtime *runtime, uint32_t *handle) {
  uint64_t number = ++runtime->last_handle;
  if (number > UINT32_MAX) {
    return FAIL(TENSORD_BUDGET_EXCEEDED, "this runtime has used up its handles; call tensord_connect again");
  }
  *handle = (uint32_t)number;
  return TENSORD_OK;
}

// With the lock held, and no other thread in its turn.
static void send_releases(tensord_runtime *runtime) {
  Connection *connection = &runtime->connection;
  while (runtime->release_count &&
         (!connection->greeted ||
          connection_release(connection, runtime->releases[runtime->release_count - 1]))) {
    runtime->release_count--;
  }
}

void runtime_release(tensord_runtime *runtime, uint32_t handle) {
  if (!handle) return;
  pthread_mutex_lock(&runtime->lock);
  if (runtime->release_count == runtime->release_capacity) {
    size_t capacity = 2 * runtime->release_capacity + 16;
    uint32_t *larger = reallocarray(runtime->releases, capacity, sizeof *larger);
    if (larger) {
      runtime->releases = larger;
      runtime->release_capacity = capacity;
    }
  }
  // Without room, the daemon keeps the thing until the connection ends.
  if (runtime->release_count < runtime->release_capacity) {
    runtime->releases[runtime->release_count++] = handle;
  }
  if (!runtime->turn_taken) send_releases(runtime);
  pthread_mutex_unlock(&runtime->lock);
}

static tensord_status begin_turn(tensord_runtime *runtime, const Call *call) {
  tensord_status status = TENSORD_OK;
  pthread_mutex_lock(&runtime->lock);
  while (runtime->turn_taken && !(status = call_check_waiting(call, &runtime->connection))) {
    struct timespec until = as_timespec(call_next_glance(call, &runtime->connection));
    pthread_cond_timedwait(&runtime->turn_ended, &runtime->lock, &until);
  }
  if (!status) {
    send_releases(runtime);
    runtime->turn_taken = true;
    runtime->connection.call = *call;
  }
  pthread_mutex_unlock(&runtime->lock);
  return status;
}

static void end_turn(tensord_runtime *runtime) {
  pthread_mutex_lock(&runtime->lock);
  send_releases(runtime);
  runtime->turn_taken = false;
  pthread_cond_broadcast(&runtime->turn_ended);
  pthread_mutex_unlock(&runtime->lock);
}

static tensord_status say_hello(Connection *connection, void *context) {
  tensord_runtime *runtime = context;
  SCOPED_REPLY welcome = {0};
  json_t *hello = json_pack("{s:s, s:O}", "type", "Hello", "name", runtime->name);
  TRY(connection_resume(connection, 0, hello, -1, "Welcome", &welcome));
  runtime->trusts_unsealed_memory = json_is_true(json_object_get(welcome.body, "trusts_unsealed_memory"));
  runtime->max_model_bytes = (uint64_t)json_integer_value(json_object_get(welcome.body, "max_model_bytes"));
  return TENSORD_OK;
}

static tensord_status greet(tensord_runtime *runtime) {
  Connection *connection = &runtime->connection;
  if (connection->fd < 0) TRY(connection_open(connection));
  tensord_status status = say_hello(connection, runtime);
  bool may_yet_come = status == TENSORD_DEADLINE_EXCEEDED || status == TENSORD_RUN_CANCELLED;
  if (status && !may_yet_come) connection_close(connection);
  connection->greeted = !status;
  return status;
}

// Sets `lost` if it failed for want of a daemon.
static tensord_status try_once(tensord_runtime *runtime, const Call *call, Work *work, void *context,
                               bool *lost) {
  TRY(begin_turn(runtime, call));
  Connection *connection = &runtime->connection;
  tensord_status status = connection->greeted ? TENSORD_OK : greet(runtime);
  if (!status) status = work(connection, context);
  *lost = status && connection->lost;
  end_turn(runtime);
  return status;
}

// The turn is free between tries, so that threads wait for a restart side by side and not one after another.
tensord_status runtime_call_until(tensord_runtime *runtime, Limit limit, Work *work, void *context) {
  TRY(runtime_check(runtime));
  const Connection *connection = &runtime->connection;
  Call call = {now(), limit};
  Time first_loss = NEVER;
  for (Time pause = FIRST_RETRY;; pause = earlier(2 * pause, LONGEST_RETRY)) {
    bool lost = false;
    tensord_status status = try_once(runtime, &call, work, context, &lost);
    if (!lost) return status;
    if (first_loss == NEVER) {
      first_loss = now();  // The daemon may have been back for long, so try again at once.
      continue;
    }
    char absence[256];
    snprintf(absence, sizeof absence, "%s", tensord_last_error());
    tensord_status waiting = call_check_waiting(&call, connection);
    if (waiting == TENSORD_RUN_CANCELLED) return waiting;
    // A daemon that dies of each try is never silent for long, so the first loss sets a limit too.
    if (waiting || now() >= first_loss + connection->patience) {
      return FAIL(status, "%s, and it has not come back", absence);
    }
    poll_until(NULL, 0, earlier(now() + pause, call_next_glance(&call, connection)));
  }
}

tensord_status runtime_call(tensord_runtime *runtime, Work *work, void *context) {
  return runtime_call_until(runtime, NO_LIMIT, work, context);
}

static bool is_too_large(const tensord_runtime *runtime, uint64_t nbytes) {
  uint64_t limit = runtime->max_model_bytes;
  return limit && nbytes > limit;
}

tensord_status runtime_check_model_size(tensord_runtime *runtime, uint64_t nbytes) {
  if (is_too_large(runtime, nbytes))
    TRY(runtime_call(runtime, say_hello, runtime));  // A reload may have raised it.
  if (!is_too_large(runtime, nbytes)) return TENSORD_OK;
  return FAIL(TENSORD_BUDGET_EXCEEDED,
              "the model has %" PRIu64 " bytes, but the daemon's model_memory limit is %" PRIu64
              "; raise it under [limits] in the configuration",
              nbytes, (uint64_t)runtime->max_model_bytes);
}

typedef struct {
  json_t *request;
  int fd;
  const char *expected;
  Reply *reply;
} Request;

static tensord_status send_again(Connection *connection, void *context) {
  Request *call = context;
  return connection_call(connection, json_incref(call->request), call->fd, call->expected, call->reply);
}

tensord_status runtime_request(tensord_runtime *runtime, json_t *request, int fd, const char *expected,
                               Reply *reply) {
  json_auto_t *taken = request;
  return runtime_call(runtime, send_again, &(Request){taken, fd, expected, reply});
}

// Made absolute, so that the program may change its working directory before it has to connect again.
static tensord_status greet_in(tensord_runtime *runtime, const char *parent, const char *child) {
  SCOPED_HEAP char *working = *parent == '/' ? NULL : getcwd(NULL, 0);
  free(runtime->directory);
  if (asprintf(&runtime->directory, "%s%s%s%s", working ? working : "", working ? "/" : "", parent, child) <
      0) {
    runtime->directory = NULL;
    return FAIL_NO_MEMORY();
  }
  struct sockaddr_un *address = &runtime->connection.address;
  int length = snprintf(address->sun_path, sizeof address->sun_path, "%s/control.sock", runtime->directory);
  if ((size_t)length < sizeof address->sun_path) return greet(runtime);
  runtime->connection.lost = true;
  return FAIL(TENSORD_DAEMON_UNAVAILABLE, "no daemon can listen in %s (the path is too long for a socket)",
              runtime->directory);
}

static const char *unless_empty(const char *text) { return text && *text ? text : NULL; }

// A place that was named is never swapped for another.
static tensord_status find_daemon(tensord_runtime *runtime, const char *named) {
  if (!unless_empty(named)) named = unless_empty(secure_getenv("TENSORD_RUNTIME_DIR"));
  const char *session = named ? NULL : unless_empty(secure_getenv("XDG_RUNTIME_DIR"));
  char first_absence[512] = "";
  if (session) {
    tensord_status status = greet_in(runtime, session, "/tensord");
    if (!status || !runtime->connection.lost) return status;
    snprintf(first_absence, sizeof first_absence, "%.500s; ", tensord_last_error());
  }
  tensord_status status = greet_in(runtime, named ? named : SYSTEM_DIRECTORY, "");
  if (!status || !runtime->connection.lost) return status;
  return FAIL(status, "%s%s. Start one with `tensord serve`", first_absence, tensord_last_error());
}

static tensord_runtime *new_runtime(Time patience) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  tensord_runtime *runtime = malloc(sizeof *runtime);
  if (!runtime) return NULL;
  *runtime = (tensord_runtime){
      .references = 1,
      .forks = forks,
      .lock = PTHREAD_MUTEX_INITIALIZER,
      .claiming = PTHREAD_MUTEX_INITIALIZER,
      .connection = {.address.sun_family = AF_UNIX,
                     .patience = patience,
                     .call = {now(), NO_LIMIT},
                     .fd = -1,
                     .generation = 1},
  };
  pthread_condattr_t monotonic;
  pthread_condattr_init(&monotonic);
  pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
  pthread_cond_init(&runtime->turn_ended, &monotonic);
  pthread_condattr_destroy(&monotonic);
  return runtime;
}

tensord_status tensord_connect(const tensord_connect_options *options, tensord_runtime **runtime) {
  REQUIRE(runtime);
  *runtime = NULL;
  tensord_connect_options chosen;
  TRY(COPY_EXTENSIBLE(tensord_connect_options, timeout_ms, &chosen, options));
  if (chosen.name) TRY(check_text("a client's name", chosen.name));
  if (!chosen.timeout_ms) chosen.timeout_ms = DEFAULT_PATIENCE_MS;
  if (chosen.timeout_ms < LEAST_PATIENCE_MS || chosen.timeout_ms > INT32_MAX) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "timeout_ms must be from %d to %d, not %lld", LEAST_PATIENCE_MS,
                INT32_MAX, (long long)chosen.timeout_ms);
  }
  tensord_runtime *made = new_runtime((Time)chosen.timeout_ms * MILLISECOND);
  if (!made) return FAIL_NO_MEMORY();
  made->name = chosen.name ? json_string(chosen.name) : base_name_to_json(program_invocation_name);
  tensord_status status = find_daemon(made, chosen.runtime_dir);
  if (status) tensord_runtime_close(made);
  TRY(status);
  *runtime = made;
  return TENSORD_OK;
}

tensord_runtime *runtime_retain(tensord_runtime *runtime) {
  runtime->references++;
  return runtime;
}

void tensord_runtime_close(tensord_runtime *runtime) {
  if (!runtime || runtime_is_inherited(runtime) || --runtime->references) return;
  claims_close_orphans(runtime);
  connection_close(&runtime->connection);
  if (runtime->zmq) TEMP_FAILURE_RETRY(zmq_ctx_term(runtime->zmq));
  pthread_cond_destroy(&runtime->turn_ended);
  pthread_mutex_destroy(&runtime->lock);
  pthread_mutex_destroy(&runtime->claiming);
  json_decref(runtime->name);
  free(runtime->directory);
  free(runtime->releases);
  free(runtime);
}
