// The C side of bench_c_client.py. For each line "BURST COUNT" it makes that many runs of the model, and
// prints the seconds that each took.
#include <stdio.h>
#include <stdlib.h>
#include <tensord.h>
#include <time.h>

enum { MAX_RUNS = 1000 };

static void check(tensord_status status) {
  if (!status) return;
  fprintf(stderr, "%s\n", tensord_last_error());
  exit(1);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
  tensord_runtime *runtime;
  tensord_model *model;
  tensord_executor *executors[2];
  check(tensord_connect(NULL, &runtime));
  check(tensord_compile_file(runtime, argv[argc - 1], NULL, &model));
  for (int burst = 0; burst < 2; burst++) {
    tensord_executor_options options = {sizeof options, .burst = burst};
    check(tensord_create_executor(model, &options, &executors[burst]));
  }
  for (int burst, count; scanf("%d %d", &burst, &count) == 2 && count <= MAX_RUNS; fflush(stdout)) {
    double seconds[MAX_RUNS];
    for (int index = 0; index < count; index++) {
      double start = now();
      check(tensord_executor_run(executors[burst != 0], 60000));
      seconds[index] = now() - start;
    }
    for (int index = 0; index < count; index++) printf("%.9f ", seconds[index]);
    puts("");
  }
  return 0;
}
