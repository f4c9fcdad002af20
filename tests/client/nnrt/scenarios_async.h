// Part of scenarios.c: callbacks, threads and crashes.

static sem_t called_back;
static Run *latest;

static void note_done(void *user_data, OH_NN_ReturnCode code, void *outputs[], int32_t count) {
  Run *run = latest = user_data;
  NEED(count == 1 && outputs[0] == run->output);
  NEED(code == OH_NN_SUCCESS || *tensord_nnrt_last_error());
  run->code = code;
  sem_post(&called_back);
}

static void note_death(void *user_data) { ((Run *)user_data)->deaths++; }

static OH_NN_ReturnCode submit(OH_NNExecutor *executor, Run *run, int32_t timeout) {
  // These arrays end with the call, as a program's often do.
  return OH_NNExecutor_RunAsync(executor, (NN_Tensor *[]){run->inputs[0], run->inputs[1]}, 2,
                                (NN_Tensor *[]){run->output}, 1, timeout, run);
}

static OH_NNExecutor *load_with_callbacks(void) {
  OH_NNExecutor *executor = load();
  OK(OH_NNExecutor_SetOnRunDone(executor, note_done));
  OK(OH_NNExecutor_SetOnServiceDied(executor, note_death));
  return executor;
}

static void queued_runs(void) {
  OH_NNExecutor *executor = load_with_callbacks();
  Run runs[65];
  for (int i = 0; i < 65; i++) {
    runs[i] = prepare(i + 1, i == 0 ? GATE : i == 5 ? FAIL : ECHO, 0);
    NEED(submit(executor, &runs[i], 60000) == (i < 64 ? OH_NN_SUCCESS : OH_NN_OPERATION_FORBIDDEN));
  }
  NEED(sem_trywait(&called_back));
  pause_at("queued");
  OH_NNExecutor_Destroy(&executor);
  for (int i = 0; i < 64; i++) {
    NEED(!sem_trywait(&called_back) && !runs[i].deaths);
    NEED(runs[i].code == (i == 5 ? OH_NN_UNAVAILABLE_DEVICE : OH_NN_SUCCESS));
    NEED(finish(&runs[i]) == (i == 5 ? 0 : i + 1));
  }
  NEED(latest == &runs[63] && sem_trywait(&called_back) && finish(&runs[64]) == 0);
}

static void submit_another(void *user_data, OH_NN_ReturnCode code, void *outputs[], int32_t count) {
  (void)outputs, (void)count;
  Run *run = user_data;
  OK(code);
  if (run->repeats-- > 0) {
    OK(submit(run->executor, run, 60000));
  } else {
    sem_post(&called_back);
  }
}

// A run whose callback has begun is finished, so its place in a full queue is free.
static void full_queue(void) {
  OH_NNExecutor *executor = load_with_callbacks();
  Run first = prepare(1, GATE, 0), other = prepare(2, ECHO, 0);
  first.executor = executor;
  first.repeats = 1;
  OK(OH_NNExecutor_SetOnRunDone(executor, submit_another));
  OK(submit(executor, &first, 60000));
  for (int i = 1; i < 64; i++) {
    OK(submit(executor, &other, 60000));
  }
  pause_at("full");
  for (int i = 0; i < 64; i++) {
    NEED(!sem_wait(&called_back));
  }
  OH_NNExecutor_Destroy(&executor);
  NEED(finish(&first) == 1 && finish(&other) == 2);
}

// As the destructors of a C++ program do when its child exits.
static void destroyed_in_a_child(void) {
  OH_NNExecutor *executor = load_with_callbacks();
  Run run = prepare(1, GATE, 0);
  OK(submit(executor, &run, 60000));
  pause_at("running");
  pid_t child = fork();
  if (!child) {
    bool refused = submit(executor, &run, 60000) == OH_NN_OPERATION_FORBIDDEN;
    OH_NNExecutor_Destroy(&executor);
    _exit(refused && !executor ? 0 : 1);
  }
  int status;
  NEED(waitpid(child, &status, 0) == child && status == 0);
  pause_at("child ended");
  OH_NNExecutor_Destroy(&executor);
  NEED(run.code == OH_NN_SUCCESS && finish(&run) == 1);
}

static void timeouts(void) {
  OH_NNExecutor *executor = load_with_callbacks();
  Run held = prepare(1, GATE, 0), behind = prepare(2, ECHO, 0);
  OK(submit(executor, &held, 100));
  OK(submit(executor, &behind, 0));
  NEED(!sem_wait(&called_back) && !sem_wait(&called_back));
  NEED(held.code == OH_NN_TIMEOUT && behind.code == OH_NN_TIMEOUT && !held.deaths);
  finish(&held);
  pause_at("timed out");
  NEED(echo(executor, 3) == 3 && finish(&behind) == 0);
  OH_NNExecutor_Destroy(&executor);
}

static void feed_back(void *user_data, OH_NN_ReturnCode code, void *outputs[], int32_t count) {
  Run *run = user_data;
  NEED(code == OH_NN_SUCCESS && count == 1 && echo(run->executor, 7) == 7);
  integers(run->inputs[0])[0] = integers(outputs[0])[0] + 1;
  if (--run->repeats) {
    OK(submit(run->executor, run, 60000));
  } else {
    OH_NNExecutor_Destroy(&run->executor);
    sem_post(&called_back);
  }
}

// A callback runs the executor again, in both ways, and in the end destroys it.
static void chained_runs(void) {
  Run run = prepare(1, ECHO, 0);
  run.executor = load();
  run.repeats = 100;
  OK(OH_NNExecutor_SetOnRunDone(run.executor, feed_back));
  OK(submit(run.executor, &run, 60000));
  NEED(!sem_wait(&called_back) && !run.executor && finish(&run) == 100);
  pause_at("destroyed");
}

static void crash(void) {
  OH_NNExecutor *executor = load_with_callbacks();
  Run run = prepare(1, GATE, 0);
  OK(submit(executor, &run, 60000));
  pause_at("running");
  NEED(!sem_wait(&called_back) && run.deaths == 1 && run.code == OH_NN_UNAVAILABLE_DEVICE);
  finish(&run);
  NEED(echo(executor, 2) == 2);
  OH_NNExecutor_Destroy(&executor);
}

static void *echo_often(void *shared) {
  OH_NNExecutor *own = load();
  int32_t base = (int32_t)gettid() * 100;
  for (int32_t i = 0; i < 25; i++) {
    NEED(echo(i % 2 ? shared : own, base + i) == base + i);
    NN_TensorDesc *description = OH_NNExecutor_CreateOutputTensorDesc(shared, 0);
    OK(OH_NNTensorDesc_Destroy(&description));
  }
  OH_NNExecutor_Destroy(&own);
  return NULL;
}

static void threads(void) {
  OH_NNExecutor *shared = load();
  pthread_t all[4];
  for (int i = 0; i < 4; i++) {
    NEED(!pthread_create(&all[i], NULL, echo_often, shared));
  }
  for (int i = 0; i < 4; i++) {
    NEED(!pthread_join(all[i], NULL));
  }
  OH_NNExecutor_Destroy(&shared);
}

static void restart(void) {
  OH_NNExecutor *executor = load();
  Run run = prepare(1, ECHO, 0);
  OK(run_sync(executor, &run));
  pause_at("ran");
  integers(run.inputs[0])[0] = 2;
  OK(run_sync(executor, &run));
  pause_at("ran again");
  OH_NNExecutor_Destroy(&executor);
  NEED(finish(&run) == 2);
}

// prioritized MODEL PRIORITY: the run's value is its priority.
static void prioritized(void) {
  OH_NNCompilation *compilation = OH_NNCompilation_ConstructWithOfflineModelFile(arguments[0]);
  int priority = atoi(arguments[1]);
  OK(OH_NNCompilation_SetPriority(compilation, priority));
  OH_NNExecutor *executor = executor_of(compilation);
  pause_at("ready");
  NEED(echo(executor, priority) == priority);
  OH_NNExecutor_Destroy(&executor);
}
