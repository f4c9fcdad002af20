// Part of scenarios.c: tensors, memory and shapes.

static const int64_t ECHO_COMMAND[2] = {ECHO, 0};

static void set_command(OH_NNExecutor *executor) {
  OK(OH_NNExecutor_SetInput(executor, 1, TENSOR(OH_NN_INT64, 2), ECHO_COMMAND, sizeof ECHO_COMMAND));
}

static int32_t output_length(OH_NNExecutor *executor) {
  int32_t *shape = NULL;
  uint32_t rank;
  OK(OH_NNExecutor_GetOutputShape(executor, 0, &shape, &rank));
  NEED(rank == 1);
  return shape[0];
}

static void dynamic_shapes(void) {
  OH_NNExecutor *executor = load();
  size_t *least = NULL, *most = NULL, rank, count;
  OK(OH_NNExecutor_GetInputDimRange(executor, 0, &least, &most, &rank));
  NEED(rank == 1 && least[0] == 1 && most[0] == INT32_MAX && output_length(executor) == -1);
  OK(OH_NNExecutor_GetInputDimRange(executor, 1, &least, &most, &rank));  // With the same pointers.
  NEED(least[0] == 2 && most[0] == 2);

  Run run = prepare(5, ROWS, 9);
  OK(run_sync(executor, &run));
  OK(OH_NNTensorDesc_GetElementCount(OH_NNTensor_GetTensorDesc(run.output), &count));
  NEED(count == 9 && output_length(executor) == 9 && integers(run.output)[8] == 8);
  memcpy(integers(run.inputs[1]), ECHO_COMMAND, sizeof ECHO_COMMAND);
  OK(OH_NNTensorDesc_SetShape(OH_NNTensor_GetTensorDesc(run.inputs[0]), SHAPE(3)));
  OK(run_sync(executor, &run));
  NEED(output_length(executor) == 3 && finish(&run) == 5);

  static int32_t data[5000] = {[4999] = 77}, result[5000];
  set_command(executor);
  OK(OH_NNExecutor_SetInput(executor, 0, TENSOR(OH_NN_INT32, 5000), data, sizeof data));
  OK(OH_NNExecutor_SetOutput(executor, 0, result, sizeof result));
  NEED(echo(executor, 6) == 6);
  OK(OH_NNExecutor_Run(executor));
  NEED(output_length(executor) == 5000 && result[4999] == 77);
  OH_NNExecutor_Destroy(&executor);
}

// The input and the output are windows on one descriptor, whose bytes are at `whole`.
static void run_in_windows(OH_NNExecutor *executor, int fd, int32_t *whole, size_t input_at,
                           size_t output_at) {
  Run run = prepare(0, ECHO, 0);
  NN_TensorDesc *description = OH_NNTensor_GetTensorDesc(run.inputs[0]);
  NN_Tensor *input = OH_NNTensor_CreateWithFd(0, description, fd, input_at + 16, input_at);
  NN_Tensor *output = OH_NNTensor_CreateWithFd(0, description, fd, output_at + 16, output_at);
  int given;
  size_t size, offset;
  OK(OH_NNTensor_GetFd(input, &given));
  OK(OH_NNTensor_GetSize(input, &size));
  OK(OH_NNTensor_GetOffset(input, &offset));
  NEED(given == fd && size == input_at + 16 && offset == input_at);
  for (int32_t value = 1; value <= 2; value++) {
    whole[input_at / 4 + 3] = value;
    OK(OH_NNExecutor_RunSync(executor, (NN_Tensor *[]){input, run.inputs[1]}, 2, &output, 1));
    NEED(whole[output_at / 4 + 3] == value && integers(output)[3] == value);
  }
  OK(OH_NNTensor_Destroy(&input));
  OK(OH_NNTensor_Destroy(&output));
  NEED(fcntl(fd, F_GETFD) >= 0);
  finish(&run);
}

static void shared_descriptors(void) {
  OH_NNExecutor *executor = load();
  NN_Tensor *arena = make_tensor(OH_NN_INT32, SHAPE(2048), 0);
  int fd;
  OK(OH_NNTensor_GetFd(arena, &fd));
  run_in_windows(executor, fd, integers(arena), 64, 4096);
  run_in_windows(executor, fd, integers(arena), 4, 20);
  OK(OH_NNTensor_Destroy(&arena));

  NEED((fd = memfd_create("unsealed", 0)) >= 0 && !ftruncate(fd, 8192));
  run_in_windows(executor, fd, mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), 4096, 0);
  OH_NNExecutor_Destroy(&executor);
}

static void bindings(void) {
  OH_NNExecutor *executor = load();
  int32_t data[6] = {1}, result[6] = {[4] = -1};
  set_command(executor);
  OK(OH_NNExecutor_SetInput(executor, 0, TENSOR(OH_NN_INT32, 4), data, sizeof data));
  OK(OH_NNExecutor_SetOutput(executor, 0, result, sizeof result));
  data[0] = 2;  // Too late: it was copied.
  for (int i = 0; i < 2; i++) {
    result[0] = 0;
    OK(OH_NNExecutor_Run(executor));
    NEED(result[0] == 1 && result[4] == -1 && echo(executor, 9) == 9);
  }

  // A copy of the struct is as good as the original, and the program's own buffer works too.
  OH_NN_Memory *memory = OH_NNExecutor_AllocateInputMemory(executor, 0, 100);
  NEED(memory && memory->length == 100);
  const OH_NN_Memory memories[] = {*memory, {data, sizeof data}};
  for (int i = 0; i < 2; i++) {
    OK(OH_NNExecutor_SetInputWithMemory(executor, 0, TENSOR(OH_NN_INT32, 4), &memories[i]));
    for (int32_t value = 10 * i + 3; value < 10 * i + 5; value++) {
      *(int32_t *)memories[i].data = value;
      OK(OH_NNExecutor_Run(executor));
      NEED(result[0] == value);
    }
  }
  OH_NNExecutor_Destroy(&executor);
}

// The model adds 10.
static void chained_models(void) {
  OH_NNExecutor *first = load(), *second = load();
  OH_NN_Memory *between = OH_NNExecutor_AllocateOutputMemory(first, 0, 16);
  int32_t data[4] = {1}, result[4];
  set_command(first);
  set_command(second);
  OK(OH_NNExecutor_SetInput(first, 0, TENSOR(OH_NN_INT32, 4), data, sizeof data));
  OK(OH_NNExecutor_SetOutputWithMemory(first, 0, between));
  OK(OH_NNExecutor_SetInputWithMemory(second, 0, TENSOR(OH_NN_INT32, 4), between));
  OK(OH_NNExecutor_SetOutput(second, 0, result, sizeof result));
  OK(OH_NNExecutor_Run(first));
  OK(OH_NNExecutor_Run(second));
  NEED(result[0] == 21);
  OH_NNExecutor_Destroy(&first);
  NEED(OH_NNExecutor_Run(second) == OH_NN_INVALID_PARAMETER);
  OH_NNExecutor_Destroy(&second);
}

static void memory_is_returned(void) {
  OH_NNExecutor *executor = load();
  OH_NN_Memory *input = OH_NNExecutor_AllocateInputMemory(executor, 0, 4 << 20);
  OH_NN_Memory *output = OH_NNExecutor_AllocateOutputMemory(executor, 0, 4 << 20);
  set_command(executor);
  OK(OH_NNExecutor_SetInputWithMemory(executor, 0, TENSOR(OH_NN_INT32, 4), input));
  OK(OH_NNExecutor_SetOutputWithMemory(executor, 0, output));
  OK(OH_NNExecutor_Run(executor));
  pause_at("allocated");
  OH_NNExecutor_DestroyInputMemory(executor, 0, &input);
  OH_NNExecutor_DestroyOutputMemory(executor, 0, &output);
  NEED(!input && !output);
  pause_at("memory destroyed");
  OH_NNExecutor_Destroy(&executor);
  pause_at("executor destroyed");
}
