// Adds two float tensors, in the style of API 11 (NN_Tensor and RunSync) and in that of API 9 (OH_NN_Memory
// and Run).
//   cc add.c $(pkg-config --cflags --libs neural_network_runtime) && TENSORD_NNRT_LOG=1 ./a.out

#include <neural_network_runtime/neural_network_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NEED(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))
#define CHECK(call) NEED((call) == OH_NN_SUCCESS)

static const int32_t SHAPE[] = {2, 3};
static const OH_NN_Tensor MATRIX = {OH_NN_FLOAT32, 2, SHAPE, NULL, OH_NN_TENSOR};
static const float OPERANDS[2][6] = {{1, 2, 3, 4, 5, 6}, {0.5f, -1, -9, 10, 0.25f, -6}};

// relu(a + b). An operation's attributes are tensors too.
static OH_NNModel *build_model(void) {
  OH_NNModel *model = OH_NNModel_Construct();
  NEED(model);
  for (int i = 0; i < 3; i++) {
    CHECK(OH_NNModel_AddTensor(model, &MATRIX));
  }
  const OH_NN_Tensor attribute = {OH_NN_INT8, 0, NULL, NULL, OH_NN_ADD_ACTIVATIONTYPE};
  const OH_NN_FuseType relu = OH_NN_FUSED_RELU;
  CHECK(OH_NNModel_AddTensor(model, &attribute));
  CHECK(OH_NNModel_SetTensorData(model, 3, &relu, sizeof relu));

  uint32_t indices[] = {0, 1, 2, 3};
  const OH_NN_UInt32Array inputs = {indices, 2}, outputs = {indices + 2, 1}, attributes = {indices + 3, 1};
  CHECK(OH_NNModel_AddOperation(model, OH_NN_OPS_ADD, &attributes, &inputs, &outputs));
  CHECK(OH_NNModel_SpecifyInputsAndOutputs(model, &inputs, &outputs));
  CHECK(OH_NNModel_Finish(model));
  return model;
}

static void print(const char *style, const void *data) {
  printf("%s:", style);
  for (int i = 0; i < 6; i++) {
    printf(" %g", ((const float *)data)[i]);
  }
  printf("\n");
}

static void run_on_tensors(OH_NNExecutor *executor) {
  NN_Tensor *tensors[3];
  for (size_t i = 0; i < 3; i++) {
    NN_TensorDesc *description = i < 2 ? OH_NNExecutor_CreateInputTensorDesc(executor, i)
                                       : OH_NNExecutor_CreateOutputTensorDesc(executor, 0);
    NEED(tensors[i] = OH_NNTensor_Create(0, description));
    CHECK(OH_NNTensorDesc_Destroy(&description));
  }
  for (int i = 0; i < 2; i++) {
    memcpy(OH_NNTensor_GetDataBuffer(tensors[i]), OPERANDS[i], sizeof OPERANDS[i]);
  }
  CHECK(OH_NNExecutor_RunSync(executor, tensors, 2, tensors + 2, 1));
  print("RunSync", OH_NNTensor_GetDataBuffer(tensors[2]));
  for (int i = 0; i < 3; i++) {
    CHECK(OH_NNTensor_Destroy(&tensors[i]));
  }
}

static void run_on_memory(OH_NNExecutor *executor) {
  OH_NN_Memory *inputs[2], *output;
  for (uint32_t i = 0; i < 2; i++) {
    NEED(inputs[i] = OH_NNExecutor_AllocateInputMemory(executor, i, sizeof OPERANDS[i]));
    memcpy(inputs[i]->data, OPERANDS[i], sizeof OPERANDS[i]);
    CHECK(OH_NNExecutor_SetInputWithMemory(executor, i, &MATRIX, inputs[i]));
  }
  NEED(output = OH_NNExecutor_AllocateOutputMemory(executor, 0, sizeof OPERANDS[0]));
  CHECK(OH_NNExecutor_SetOutputWithMemory(executor, 0, output));
  CHECK(OH_NNExecutor_Run(executor));
  print("Run", output->data);
  for (uint32_t i = 0; i < 2; i++) {
    OH_NNExecutor_DestroyInputMemory(executor, i, &inputs[i]);
  }
  OH_NNExecutor_DestroyOutputMemory(executor, 0, &output);
}

int main(void) {
  OH_NNModel *model = build_model();
  OH_NNCompilation *compilation = OH_NNCompilation_Construct(model);
  CHECK(OH_NNCompilation_Build(compilation));
  OH_NNModel_Destroy(&model);
  OH_NNExecutor *executor = OH_NNExecutor_Construct(compilation);
  NEED(executor);
  OH_NNCompilation_Destroy(&compilation);

  run_on_tensors(executor);
  run_on_memory(executor);
  OH_NNExecutor_Destroy(&executor);
  return 0;
}
