// A model as the calls record it. NNRt lets a tensor's role come out late, so it becomes a graph only when
// finished.
#pragma once

#include <stdatomic.h>

#include "description.h"

struct NN_QuantParam {
  double *scales;
  int32_t *zero_points;
  uint32_t *num_bits;
  size_t scale_count, zero_point_count, num_bits_count;
};

// A tensor's parameters, in libtensord's types. A count of 0 means that it has none.
typedef struct Quantization {
  size_t count;
  double *scales;
  int64_t *zero_points;
} Quantization;

typedef struct Tensor {
  NN_TensorDesc description;
  OH_NN_TensorType type;
  void *data;  // Of a constant, until the model is finished.
  Quantization quantization;
} Tensor;

typedef struct Attribute {
  OH_NN_TensorType tag;
  uint32_t tensor;
} Attribute;

enum { MAX_ATTRIBUTES = 10 };

typedef struct Operation {
  OH_NN_OperationType type;
  OH_NN_UInt32Array inputs, outputs;
  uint32_t attribute_count;
  Attribute attributes[MAX_ATTRIBUTES];
} Operation;

struct OH_NNModel {
  atomic_size_t references;  // The program's, and one for each compilation that is yet to be built.
  Tensor *tensors;
  Operation *operations;
  uint32_t tensor_count, tensor_capacity, operation_count, operation_capacity;
  OH_NN_UInt32Array inputs, outputs;
  tensord_graph *graph;  // Once finished.
  bool *supported;       // The latest answer of OH_NNModel_GetAvailableOperations.
};

// model.c. OH_NNModel_Destroy gives the reference up.
OH_NNModel *hold_model(const OH_NNModel *model);

// quantization.c. These replace `quantization`, or fail and leave it.
OH_NN_ReturnCode quantize_like(Quantization *quantization, const NN_QuantParam *parameters);
OH_NN_ReturnCode quantize_like_api9(Quantization *quantization, const OH_NN_QuantParam *parameters);
void free_quantization(Quantization *quantization);

// operations.c. Holds an operation, whose indices are in range, to its type, and fills in its attributes.
OH_NN_ReturnCode check_operation(const OH_NNModel *model, Operation *operation,
                                 const OH_NN_UInt32Array *parameters);
bool is_tensor_type(OH_NN_TensorType type);
// The tensor that holds the attribute, or NULL.
const Tensor *find_attribute(const OH_NNModel *model, const Operation *operation, OH_NN_TensorType tag);

// layout.c
OH_NN_ReturnCode check_formats(const OH_NNModel *model);

// graph.c
OH_NN_ReturnCode make_graph(const OH_NNModel *model, tensord_graph **graph);
