// usage: scenarios NAME zeromq|burst JOURNAL
#include "harness.h"

#include <dirent.h>
#include <dlfcn.h>
#include <stdarg.h>

tensord_runtime *runtime;
bool burst;
static const char *journal_path, *journal = "";

void fail(const char *file, int line, const char *condition) {
  fprintf(stderr, "%s:%d: %s is false. The last error: %s\n", file, line, condition, tensord_last_error());
  _exit(1);
}

void ask(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vprintf(format, arguments);
  va_end(arguments);
  puts("");
  fflush(stdout);
  CHECK(getchar() == '\n');
}

void keep_journal(void) { journal = journal_path; }

tensord_model *fake_model(const char *fields) {
  char text[1024];
  int length = snprintf(text, sizeof text,
                        "FAKE{\"shape\": [4], \"dtype\": \"int32\", \"add\": 0, \"commands\": true, "
                        "\"stateful\": false, \"delay_ms\": 0, \"on_load\": null, \"refuses_zeros\": false, "
                        "\"weight_bytes\": 0, \"journal\": \"%s\"%s}",
                        journal, fields);
  tensord_model *model;
  OK(tensord_compile_bytes(runtime, text, (size_t)length, NULL, &model));
  return model;
}

tensord_executor *executor_of(tensord_model *model) {
  tensord_executor *executor;
  tensord_executor_options options = {.struct_size = sizeof options, .burst = burst};
  OK(tensord_create_executor(model, &options, &executor));
  return executor;
}

tensord_executor *fake_executor(const char *fields) {
  tensord_model *model = fake_model(fields);
  tensord_executor *executor = executor_of(model);
  tensord_model_close(model);
  return executor;
}

void prepare(tensord_executor *executor, int32_t value, Command command, int64_t argument) {
  tensord_tensor data;
  OK(tensord_executor_get_input(executor, 0, &data));
  for (size_t index = 0; value && index < data.nbytes / sizeof value; index++) {
    ((int32_t *)data.data)[index] = value;
  }
  int64_t words[] = {command, argument};
  OK(tensord_executor_set_input(executor, 1, words, sizeof words, NULL));
}

int32_t first_output(tensord_executor *executor) {
  tensord_tensor output;
  OK(tensord_executor_get_output(executor, 0, &output));
  return *(int32_t *)output.data;
}

int32_t echo(tensord_executor *executor, int32_t value) {
  prepare(executor, value, ECHO, 0);
  OK(tensord_executor_run(executor, PATIENT));
  return first_output(executor);
}

void abandon_at_gate(tensord_executor *executor, int32_t value, int gate) {
  prepare(executor, value, GATE, gate);
  OK(tensord_executor_submit(executor, PATIENT));
  ask("await_run %d", value);
  tensord_executor_cancel(executor);
  FAILS(tensord_executor_wait(executor, PATIENT), RUN_CANCELLED, "cancelled");
}

tensord_memory *allocate(size_t nbytes) {
  tensord_memory *memory;
  OK(tensord_allocate_memory(runtime, nbytes, &memory));
  return memory;
}

int32_t *words_of(tensord_memory *memory) { return tensord_memory_get_info(memory)->data; }

bool is_readable(int fd, int timeout_ms) {
  return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

tensord_status await_by_descriptor(tensord_executor *executor) {
  int fd;
  OK(tensord_executor_get_fd(executor, &fd));
  for (int wakeups = 0; wakeups < 100; wakeups++) {
    CHECK(is_readable(fd, PATIENT / 2));
    tensord_status status = tensord_executor_wait(executor, 0);
    if (status != TENSORD_PENDING) return status;
  }
  fail(__FILE__, __LINE__, "the descriptor calms down");
}

static int count_descriptors(void) {
  DIR *folder = opendir("/proc/self/fd");
  int count = 0;
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

static bool maps_a_memfd(void) {
  FILE *maps = fopen("/proc/self/maps", "r");
  char line[512];
  bool found = false;
  while (fgets(line, sizeof line, maps)) found |= strstr(line, "memfd:") != NULL;
  fclose(maps);
  return found;
}

int main(int argc, char **argv) {
  CHECK(argc == 4);
  char symbol[256];
  snprintf(symbol, sizeof symbol, "scenario_%s", argv[1]);
  void (*scenario)(void) = (void (*)(void))dlsym(RTLD_DEFAULT, symbol);
  CHECK(scenario);
  burst = !strcmp(argv[2], "burst");
  journal_path = argv[3];

  int descriptors = count_descriptors();
  OK(tensord_connect(&(tensord_connect_options){sizeof(tensord_connect_options), .timeout_ms = PATIENT},
                     &runtime));
  scenario();
  tensord_runtime_close(runtime);
  runtime = NULL;
  CHECK(count_descriptors() == descriptors);
  CHECK(!maps_a_memfd());
  return 0;
}
