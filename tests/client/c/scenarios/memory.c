#include "harness.h"

static int new_memfd(off_t size, int seals) {
  int fd = memfd_create("scenario", MFD_ALLOW_SEALING);
  CHECK(fd >= 0 && !ftruncate(fd, size) && !fcntl(fd, F_ADD_SEALS, seals));
  return fd;
}

static tensord_memory *import(int fd, uint64_t offset) {
  tensord_memory *memory;
  OK(tensord_import_memory(runtime, fd, 16, offset, &memory));
  return memory;
}

SCENARIO(one_executors_output_is_anothers_input) {
  tensord_executor *first = fake_executor(", \"add\": 1"), *second = fake_executor(", \"add\": 10");
  tensord_memory *between = allocate(16);
  OK(tensord_executor_set_output_with_memory(first, 0, between));
  OK(tensord_executor_set_input_with_memory(second, 0, between, NULL));
  CHECK(echo(first, 5) == 6 && *words_of(between) == 6 && echo(second, 0) == 16);
  OK(tensord_executor_set_output_with_memory(second, 0, between));
  FAILS(tensord_executor_run(second, PATIENT), INVALID_ARGUMENT, "");
  tensord_memory_close(between);
  tensord_executor_close(first);
  tensord_executor_close(second);
}

SCENARIO(handles_close_in_any_order_and_the_daemon_frees_all) {
  tensord_runtime *observer = runtime;
  OK(tensord_connect(&(tensord_connect_options){sizeof(tensord_connect_options), .name = "short-lived"},
                     &runtime));
  tensord_executor *executor = fake_executor("");
  tensord_memory *memory = allocate(16), *large = allocate(8 << 20);
  OK(tensord_executor_set_input_with_memory(executor, 0, memory, NULL));
  tensord_memory_close(memory);
  tensord_memory_close(large);
  ask("await_memory_below short-lived %d", 1 << 20);
  tensord_runtime_close(runtime);
  CHECK(echo(executor, 9) == 9);
  tensord_executor_close(executor);
  ask("await_departure short-lived");
  runtime = observer;
}

SCENARIO(imported_memory_works_whether_or_not_it_must_be_copied) {
  tensord_executor *executor = fake_executor(", \"add\": 1");
  struct {
    int seals;
    off_t offset;
    bool zero_copy;
  } cases[] = {{F_SEAL_SHRINK, 4096 + 64, true}, {F_SEAL_SHRINK, 4100, false}, {0, 4096, false}};
  for (int32_t index = 0; index < 3; index++) {
    off_t offset = cases[index].offset;
    int fd = new_memfd(8192, cases[index].seals);
    tensord_memory *input = import(fd, (uint64_t)offset), *output = import(fd, (uint64_t)offset + 128);
    const tensord_memory_info *info = tensord_memory_get_info(output);
    CHECK(info->zero_copy == cases[index].zero_copy && info->writable && info->fd != fd &&
          info->nbytes == 16);
    OK(tensord_executor_set_input_with_memory(executor, 0, input, NULL));
    OK(tensord_executor_set_output_with_memory(executor, 0, output));
    int32_t value = 20 + index, result;
    CHECK(pwrite(fd, &value, 4, offset) == 4 && !close(fd));
    CHECK(echo(executor, 0) == value + 1);
    CHECK(pread(info->fd, &result, 4, (off_t)info->offset) == 4 && result == value + 1);
    tensord_memory_close(input);
    tensord_memory_close(output);
  }
  tensord_executor_close(executor);
}

SCENARIO(memory_that_shrinks_fails_the_run_and_not_the_process) {
  tensord_executor *executor = fake_executor("");
  int fd = new_memfd(4096, 0);
  tensord_memory *memory = import(fd, 0);
  OK(tensord_executor_set_input_with_memory(executor, 0, memory, NULL));
  CHECK(!ftruncate(fd, 0));
  FAILS(tensord_executor_run(executor, PATIENT), BUFFER_TOO_SMALL, "shrunk");
  CHECK(!ftruncate(fd, 4096) && !close(fd) && echo(executor, 4) == 4);
  tensord_memory_close(memory);
  tensord_executor_close(executor);
}

SCENARIO(read_only_memory_is_an_input_and_no_output) {
  tensord_executor *executor = fake_executor("");
  int fd = new_memfd(4096, F_SEAL_SHRINK);
  char path[64];
  sprintf(path, "/proc/self/fd/%d", fd);
  int reader = open(path, O_RDONLY), writer = open(path, O_WRONLY);
  tensord_memory *memory = import(reader, 0), *refused;
  CHECK(!tensord_memory_get_info(memory)->writable && pwrite(fd, &(int32_t){8}, 4, 0) == 4);
  FAILS(tensord_executor_set_output_with_memory(executor, 0, memory), INVALID_ARGUMENT, "read-only");
  FAILS(tensord_import_memory(runtime, writer, 16, 0, &refused), PERMISSION_DENIED, "open for reading");
  OK(tensord_executor_set_input_with_memory(executor, 0, memory, NULL));
  CHECK(echo(executor, 0) == 8 && !close(fd) && !close(reader) && !close(writer));
  tensord_memory_close(memory);
  tensord_executor_close(executor);
}

static void run_once_free(tensord_executor *executor) {
  tensord_status status;
  for (int tries = 0; (status = tensord_executor_run(executor, PATIENT)) == TENSORD_BUSY; tries++) {
    CHECK(tries < PATIENT / 2);
    usleep(1000);
  }
  OK(status);
}

SCENARIO(runs_may_share_memory_only_to_read_it) {
  keep_journal();
  tensord_model *model = fake_model("");
  tensord_executor *first = executor_of(model), *second = executor_of(model);
  tensord_memory *memory = allocate(16);
  OK(tensord_executor_set_input_with_memory(first, 0, memory, NULL));
  OK(tensord_executor_set_input_with_memory(second, 0, memory, NULL));
  prepare(first, 1, GATE, 0);
  OK(tensord_executor_submit(first, PATIENT));
  CHECK(echo(second, 0) == 1);
  OK(tensord_executor_set_input_with_memory(second, 0, NULL, NULL));
  OK(tensord_executor_set_output_with_memory(second, 0, memory));
  FAILS(tensord_executor_run(second, PATIENT), BUSY, "is reading");
  ask("open_gate 0");
  OK(tensord_executor_wait(first, PATIENT));
  CHECK(first_output(first) == 1 && echo(second, 2) == 2);
  tensord_memory_close(memory);
  tensord_executor_close(first);
  tensord_executor_close(second);
  tensord_model_close(model);
}

SCENARIO(an_abandoned_run_holds_its_memory_until_it_ends_even_after_a_close) {
  keep_journal();
  tensord_model *model = fake_model("");
  tensord_executor *writer = executor_of(model), *reader = executor_of(model), *last = executor_of(model);
  tensord_memory *memory = allocate(16);
  OK(tensord_executor_set_output_with_memory(writer, 0, memory));
  OK(tensord_executor_set_input_with_memory(reader, 0, memory, NULL));
  for (int gate = 0; gate < 2; gate++) {
    abandon_at_gate(writer, 5 + gate, gate);
    if (gate) tensord_executor_close(writer);
    FAILS(tensord_executor_run(reader, PATIENT), BUSY, "is writing");
    ask("open_gate %d", gate);
    run_once_free(reader);
    CHECK(first_output(reader) == 5 + gate);
  }
  // This one is still going when the runtime closes.
  OK(tensord_executor_set_output_with_memory(last, 0, memory));
  abandon_at_gate(last, 7, 2);
  tensord_executor_close(last);
  tensord_memory_close(memory);
  tensord_executor_close(reader);
  tensord_model_close(model);
}

SCENARIO(an_input_leaves_memory_that_an_abandoned_frame_may_yet_fill) {
  keep_journal();
  tensord_executor *executor = fake_executor(", \"shape\": [1, 2, 2, 1], \"dtype\": \"uint8\"");
  tensord_frame frame = {sizeof frame, TENSORD_GRAY, .width = 8, .height = 8};
  tensord_memory *pixels = allocate(64);
  tensord_tensor before, after;
  memset(words_of(pixels), 9, 64);
  OK(tensord_executor_set_input_frame(executor, 0, pixels, &frame, NULL));
  CHECK(echo(executor, 0) == 0x09090909);
  memset(words_of(pixels), 6, 64);
  prepare(executor, 0, GATE, 0);
  OK(tensord_executor_submit(executor, PATIENT));
  ask("await_run 6");
  tensord_executor_cancel(executor);
  FAILS(tensord_executor_wait(executor, PATIENT), RUN_CANCELLED, "");
  OK(tensord_executor_get_input(executor, 0, &before));
  OK(tensord_executor_set_input(executor, 0, "\1\2\3\4", 4, NULL));
  OK(tensord_executor_get_input(executor, 0, &after));
  ask("open_gate 0");
  CHECK(after.data != before.data && echo(executor, 0) == 0x04030201);
  tensord_memory_close(pixels);
  tensord_executor_close(executor);
}
