// What the test programs share.
#pragma once

#include <neural_network_runtime/neural_network_runtime.h>
#include <neural_network_runtime/tensord_nnrt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NEED(condition)                                                                                   \
  ((condition)                                                                                            \
       ? (void)0                                                                                          \
       : (fprintf(stderr, "%s:%d: %s (%s)\n", __FILE__, __LINE__, #condition, tensord_nnrt_last_error()), \
          abort()))
#define OK(call) NEED((call) == OH_NN_SUCCESS)

#define LENGTH(...) (sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))
#define INDICES(...) (&(OH_NN_UInt32Array){(uint32_t[]){__VA_ARGS__}, LENGTH(__VA_ARGS__)})
#define NO_INDICES (&(OH_NN_UInt32Array){NULL, 0})
#define SHAPE(...) (int32_t[]){__VA_ARGS__}, LENGTH(__VA_ARGS__)
#define TAGGED(tag, type, ...) \
  (&(OH_NN_Tensor){type, LENGTH(__VA_ARGS__), (int32_t[]){__VA_ARGS__}, NULL, tag})
#define TENSOR(type, ...) TAGGED(OH_NN_TENSOR, type, __VA_ARGS__)

static inline size_t device_named(const char *wanted) {
  const size_t *ids = NULL;
  uint32_t count;
  OK(OH_NNDevice_GetAllDevicesID(&ids, &count));
  for (uint32_t i = 0; i < count; i++) {
    const char *name = NULL;
    OK(OH_NNDevice_GetName(ids[i], &name));
    if (!strcmp(name, wanted)) {
      return ids[i];
    }
  }
  abort();
}

// With a size of 0, as large as the shape.
static inline NN_Tensor *make_tensor(OH_NN_DataType type, const int32_t *shape, size_t rank, size_t size) {
  NN_TensorDesc *description = OH_NNTensorDesc_Create();
  OK(OH_NNTensorDesc_SetDataType(description, type));
  OK(OH_NNTensorDesc_SetShape(description, shape, rank));
  NN_Tensor *tensor =
      size ? OH_NNTensor_CreateWithSize(0, description, size) : OH_NNTensor_Create(0, description);
  NEED(tensor);
  OK(OH_NNTensorDesc_Destroy(&description));
  return tensor;
}
