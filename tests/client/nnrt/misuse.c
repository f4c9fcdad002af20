// Makes each call of test_misuse.py's table on fresh objects, and prints its code and message.

#include <pthread.h>

#include "check.h"

// Each stage has all that the one before it has. The model adds two float32 [rows, 2], where rows is 2 or
// dynamic.
typedef enum Stage { EMPTY, TENSORS, OPERATION, SPECIFIED, FINISHED, UNBUILT, BUILT, EXECUTOR, BOUND } Stage;

static OH_NNModel *model;
static OH_NNCompilation *compilation;
static OH_NNCompilation *built[2];  // Static and dynamic. No mistake may change them, so the rows share them.
static OH_NNExecutor *executor;
static NN_TensorDesc *desc;  // float32 [2, 2].
static NN_QuantParam *quant;
static NN_Tensor *tensors[4];  // Two inputs, the output, and a spare.
static OH_NN_Memory *memory;   // For input 0.
static float buffer[64];
static uint32_t many[201];

static void ignore(void *user_data, OH_NN_ReturnCode code, void *outputs[], int32_t count) {
  (void)user_data, (void)code, (void)outputs, (void)count;
}

static void set_up_model(Stage stage, int32_t rows) {
  NEED(model = OH_NNModel_Construct());
  if (stage >= TENSORS) {
    for (int i = 0; i < 3; i++) {
      OK(OH_NNModel_AddTensor(model, TENSOR(OH_NN_FLOAT32, rows, 2)));
    }
    OK(OH_NNModel_AddTensor(model, TAGGED(OH_NN_ADD_ACTIVATIONTYPE, OH_NN_INT8, 1)));
    OK(OH_NNModel_SetTensorData(model, 3, &(int8_t){OH_NN_FUSED_NONE}, 1));
  }
  if (stage >= OPERATION) {
    OK(OH_NNModel_AddOperation(model, OH_NN_OPS_ADD, INDICES(3), INDICES(0, 1), INDICES(2)));
  }
  if (stage >= SPECIFIED) {
    OK(OH_NNModel_SpecifyInputsAndOutputs(model, INDICES(0, 1), INDICES(2)));
  }
  if (stage >= FINISHED) {
    OK(OH_NNModel_Finish(model));
  }
}

static void set_up(Stage stage, int32_t rows) {
  NEED((desc = OH_NNTensorDesc_Create()) && (quant = OH_NNQuantParam_Create()));
  OK(OH_NNTensorDesc_SetDataType(desc, OH_NN_FLOAT32));
  OK(OH_NNTensorDesc_SetShape(desc, SHAPE(2, 2)));
  set_up_model(stage, rows);
  if (stage == UNBUILT) {
    NEED(compilation = OH_NNCompilation_Construct(model));
  }
  if (stage >= BUILT) {
    compilation = built[rows < 0];
  }
  if (stage >= EXECUTOR) {
    NEED(executor = OH_NNExecutor_Construct(compilation));
    NEED(memory = OH_NNExecutor_AllocateInputMemory(executor, 0, 16));
    for (int i = 0; i < 3; i++) {
      NEED(tensors[i] = OH_NNTensor_Create(0, desc));
    }
  }
  if (stage >= BOUND) {
    OK(OH_NNExecutor_SetInputWithMemory(executor, 0, TENSOR(OH_NN_FLOAT32, 2, 2), memory));
    OK(OH_NNExecutor_SetInput(executor, 1, TENSOR(OH_NN_FLOAT32, 2, 2), buffer, sizeof buffer));
    OK(OH_NNExecutor_SetOutput(executor, 0, buffer, sizeof buffer));
    OK(OH_NNExecutor_SetOnRunDone(executor, ignore));
  }
}

static void tear_down(void) {
  OH_NNExecutor_Destroy(&executor);
  if (compilation == built[0] || compilation == built[1]) {
    compilation = NULL;
  }
  OH_NNCompilation_Destroy(&compilation);
  OH_NNModel_Destroy(&model);
  OH_NNTensorDesc_Destroy(&desc);
  OH_NNQuantParam_Destroy(&quant);
  for (int i = 0; i < 4; i++) {
    OH_NNTensor_Destroy(&tensors[i]);
  }
  NEED(!executor && !compilation && !model && !desc && !quant);
}

static void replace_compilation(OH_NNCompilation *other) {
  OH_NNCompilation_Destroy(&compilation);
  compilation = other;
}

static int fd_of(const NN_Tensor *tensor) {
  int fd;
  OK(OH_NNTensor_GetFd(tensor, &fd));
  return fd;
}

typedef struct Row {
  Stage stage;
  int32_t rows;
  long (*call)(void);
} Row;

#include "table.h"

// A thread of its own starts with no message.
static void *try_row(void *argument) {
  const Row *row = argument;
  set_up(row->stage, row->rows);
  long code = row->call();
  printf("%ld %s\n", code, tensord_nnrt_last_error());
  tear_down();
  return NULL;
}

int main(void) {
  setlinebuf(stdout);
  for (int i = 0; i < 2; i++) {
    set_up(UNBUILT, i ? -1 : 2);
    OK(OH_NNCompilation_Build(built[i] = compilation));
    tear_down();
  }
  for (size_t i = 0; i < sizeof TABLE / sizeof *TABLE; i++) {
    pthread_t thread;
    NEED(!pthread_create(&thread, NULL, try_row, (void *)&TABLE[i]) && !pthread_join(thread, NULL));
  }
  OH_NNCompilation_Destroy(&built[0]);
  OH_NNCompilation_Destroy(&built[1]);
  return 0;
}
