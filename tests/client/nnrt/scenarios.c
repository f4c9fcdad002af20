// Uses of the API that should work. `scenarios NAME ARGUMENTS...` plays one, and aborts if it does not.
// Most take a model of the tests' fake driver, whose output is its first input, and whose second is a
// command.

#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { ECHO, SLEEP, GATE, HANG, CRASH, FAIL, ROWS };

static char **arguments;

// Tells the test, and waits until it has acted.
static void pause_at(const char *point) {
  puts(point);
  fflush(stdout);
  NEED(getchar() == '\n');
}

static OH_NNExecutor *executor_of(OH_NNCompilation *compilation) {
  OK(OH_NNCompilation_Build(compilation));
  OH_NNExecutor *executor = OH_NNExecutor_Construct(compilation);
  NEED(executor);
  OH_NNCompilation_Destroy(&compilation);
  return executor;
}

static OH_NNExecutor *load(void) {
  return executor_of(OH_NNCompilation_ConstructWithOfflineModelFile(arguments[0]));
}

static int32_t *integers(const NN_Tensor *tensor) { return OH_NNTensor_GetDataBuffer(tensor); }

typedef struct Run {
  NN_Tensor *inputs[2], *output;
  OH_NNExecutor *executor;
  OH_NN_ReturnCode code;
  int deaths, repeats;
} Run;

static Run prepare(int32_t value, int64_t command, int64_t argument) {
  Run run = {.inputs = {make_tensor(OH_NN_INT32, SHAPE(4), 0), make_tensor(OH_NN_INT64, SHAPE(2), 0)},
             .output = make_tensor(OH_NN_INT32, SHAPE(-1), 64)};
  integers(run.inputs[0])[0] = value;
  memcpy(integers(run.inputs[1]), (int64_t[]){command, argument}, 16);
  return run;
}

// Destroys the tensors, and gives the output's first element.
static int32_t finish(Run *run) {
  int32_t first = integers(run->output)[0];
  OK(OH_NNTensor_Destroy(&run->inputs[0]));
  OK(OH_NNTensor_Destroy(&run->inputs[1]));
  OK(OH_NNTensor_Destroy(&run->output));
  return first;
}

static OH_NN_ReturnCode run_sync(OH_NNExecutor *executor, Run *run) {
  return OH_NNExecutor_RunSync(executor, run->inputs, 2, &run->output, 1);
}

static int32_t echo(OH_NNExecutor *executor, int32_t value) {
  Run run = prepare(value, ECHO, 0);
  OK(run_sync(executor, &run));
  return finish(&run);
}

#include "scenarios_async.h"
#include "scenarios_memory.h"
#include "scenarios_models.h"

int main(int count, char **words) {
#define SCENARIO(name) \
  {                    \
    #name, name        \
  }
  const struct {
    const char *name;
    void (*play)(void);
  } scenarios[] = {
      SCENARIO(queued_runs),
      SCENARIO(full_queue),
      SCENARIO(destroyed_in_a_child),
      SCENARIO(timeouts),
      SCENARIO(chained_runs),
      SCENARIO(crash),
      SCENARIO(threads),
      SCENARIO(restart),
      SCENARIO(dynamic_shapes),
      SCENARIO(shared_descriptors),
      SCENARIO(bindings),
      SCENARIO(chained_models),
      SCENARIO(memory_is_returned),
      SCENARIO(descriptions),
      SCENARIO(devices),
      SCENARIO(partly_supported),
      SCENARIO(offline),
      SCENARIO(cached),
      SCENARIO(formats),
      SCENARIO(exported),
      SCENARIO(options),
      SCENARIO(unreachable),
      SCENARIO(prioritized),
      SCENARIO(configured),
  };
  NEED(count >= 2 && !sem_init(&called_back, 0, 0));
  arguments = words + 2;
  for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++) {
    if (!strcmp(words[1], scenarios[i].name)) {
      scenarios[i].play();
      return 0;
    }
  }
  return 2;
}
