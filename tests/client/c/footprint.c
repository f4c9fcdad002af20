// Prints how often warm runs allocate, for each way to run, and then the process's peak resident KiB.
#include <dlfcn.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tensord.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

enum { MAX_CALLERS = 1 << 14 };
static void *callers[MAX_CALLERS];
static atomic_size_t caller_count;

static void *noted(void *result, void *caller) {
  callers[caller_count++ % MAX_CALLERS] = caller;
  return result;
}

void *malloc(size_t size) { return noted(__libc_malloc(size), __builtin_return_address(0)); }
void *calloc(size_t count, size_t size) {
  return noted(__libc_calloc(count, size), __builtin_return_address(0));
}
void *realloc(void *old, size_t size) {
  return noted(__libc_realloc(old, size), __builtin_return_address(0));
}

// Not counting ZeroMQ, which also allocates through C++'s operator new.
static size_t take_count(void) {
  size_t count = 0, total = atomic_exchange(&caller_count, 0);
  for (size_t index = 0; index < total && index < MAX_CALLERS; index++) {
    Dl_info where;
    count += !dladdr(callers[index], &where) ||
             !(strstr(where.dli_fname, "libzmq") || strstr(where.dli_fname, "libstdc++"));
  }
  return count;
}

static void check(tensord_status status) {
  if (!status) return;
  fprintf(stderr, "%s\n", tensord_last_error());
  exit(1);
}

static void run_both_ways(tensord_executor *executor, tensord_memory *pixels, tensord_memory *result,
                          int shift) {
  tensord_frame frame = {sizeof frame, TENSORD_NV12, .width = 640, .height = 480};
  tensord_frame_options options = {sizeof options, .crop = &(tensord_box){shift, shift, 300, 300}};
  tensord_tensor output;
  struct pollfd event = {.events = POLLIN};
  check(tensord_executor_set_input_with_memory(executor, 0, NULL, NULL));
  check(tensord_executor_set_output_with_memory(executor, 0, NULL));
  check(tensord_executor_run(executor, 60000));
  check(tensord_executor_set_input_frame(executor, 0, pixels, &frame, &options));
  check(tensord_executor_set_output_with_memory(executor, 0, result));
  check(tensord_executor_get_fd(executor, &event.fd));
  check(tensord_executor_submit(executor, 60000));
  while (poll(&event, 1, -1) && tensord_executor_wait(executor, 0) == TENSORD_PENDING) continue;
  check(tensord_executor_get_output(executor, 0, &output));
}

int main(int argc, char **argv) {
  tensord_runtime *runtime;
  tensord_model *model;
  tensord_memory *pixels, *result;
  check(tensord_connect(NULL, &runtime));
  check(tensord_compile_file(runtime, argv[argc - 1], NULL, &model));
  check(tensord_allocate_memory(runtime, 640 * 480 * 3 / 2, &pixels));
  check(tensord_allocate_memory(runtime, 4096, &result));
  for (int burst = 0; burst < 2; burst++) {
    tensord_executor *executor;
    check(tensord_create_executor(
        model, &(tensord_executor_options){sizeof(tensord_executor_options), .burst = burst}, &executor));
    run_both_ways(executor, pixels, result, 0);  // ZeroMQ connects in the background.
    size_t setting_up = take_count();
    for (int shift = 1; shift < 10; shift++) run_both_ways(executor, pixels, result, shift);
    size_t running = take_count();
    printf("%zu %zu\n", setting_up, running);
  }
  char line[256];
  for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);) {
    if (!strncmp(line, "VmHWM:", 6)) printf("%d\n", atoi(line + 6));
  }
  return 0;
}
