// The C client of bench_empty_run.py, which takes a model and 1 for a burst. For each line "COUNT PAUSE" it
// makes that many runs, each after so many microseconds, and prints the seconds that each took.
#include <stdio.h>
#include <stdlib.h>
#include <tensord.h>
#include <time.h>
#include <unistd.h>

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
  tensord_executor *executor;
  if (argc != 3) return 2;
  tensord_executor_options options = {sizeof options, .burst = atoi(argv[2])};
  check(tensord_connect(NULL, &runtime));
  check(tensord_compile_file(runtime, argv[1], NULL, &model));
  check(tensord_create_executor(model, &options, &executor));
  for (int count, pause; scanf("%d %d", &count, &pause) == 2 && count <= MAX_RUNS; fflush(stdout)) {
    double seconds[MAX_RUNS];
    for (int index = 0; index < count; index++) {
      if (pause) usleep(pause);
      double start = now();
      check(tensord_executor_run(executor, 60000));
      seconds[index] = now() - start;
    }
    for (int index = 0; index < count; index++) printf("%.9f ", seconds[index]);
    puts("");
  }
  return 0;
}
