// Scenarios use libtensord as an application does. test_scenarios.py runs each in a process of its own.
#ifndef HARNESS_H
#define HARNESS_H

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tensord.h>
#include <unistd.h>

// The program finds a scenario by its symbol, and test_scenarios.py by these words.
#define SCENARIO(name) void scenario_##name(void)
// One that kills the daemon or its worker.
#define CRASH_SCENARIO(name) SCENARIO(name)
// One whose daemon has cameras.
#define CAMERA_SCENARIO(name) SCENARIO(name)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == TENSORD_OK)
#define FAILS(call, status, words) CHECK((call) == TENSORD_##status && strstr(tensord_last_error(), words))
#define SHAPE(...) (&(tensord_shape){sizeof((int[]){__VA_ARGS__}) / sizeof(int), {__VA_ARGS__}})

enum { PATIENT = 60000 };
// The commands of tests/support/fake.py.
typedef enum { ECHO, SLEEP, GATE, HANG, CRASH, FAIL, ROWS } Command;

// Connected before the scenario, and closed after it.
extern tensord_runtime *runtime;
// Whether executors are bursts.
extern bool burst;

_Noreturn void fail(const char *file, int line, const char *condition);

// Has the test do something, and returns when it is done: see `Director` in test_scenarios.py.
void ask(const char *format, ...) __attribute__((format(printf, 1, 2)));

// From now on, models note their runs and can wait at gates. That makes them new to the daemon, and slow to
// load.
void keep_journal(void);

// `fields` are JSON members that replace the defaults of fake.model, each with a comma before it.
tensord_model *fake_model(const char *fields);
tensord_executor *executor_of(tensord_model *model);
tensord_executor *fake_executor(const char *fields);
#define DYNAMIC_ROWS ", \"shape\": [-1]"
#define STATEFUL ", \"stateful\": true"

// Fills the input "data" with `value`, unless that is 0.
void prepare(tensord_executor *executor, int32_t value, Command command, int64_t argument);
int32_t first_output(tensord_executor *executor);
// Runs, and returns the first element of the output.
int32_t echo(tensord_executor *executor, int32_t value);
// Leaves a run going that waits for the gate, though the call has given it up.
void abandon_at_gate(tensord_executor *executor, int32_t value, int gate);

tensord_memory *allocate(size_t nbytes);
int32_t *words_of(tensord_memory *memory);
bool is_readable(int fd, int timeout_ms);
// What an event loop does: polls the executor's descriptor until the submitted run ends.
tensord_status await_by_descriptor(tensord_executor *executor);

#endif
