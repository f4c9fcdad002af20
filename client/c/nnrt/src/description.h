// Descriptions of tensors, and the arithmetic of their shapes.
#pragma once

#include "failure.h"

// The most inputs, or outputs, of an operation or a model.
enum { MAX_PORTS = 200 };

struct NN_TensorDesc {
  char *name;  // Or NULL.
  OH_NN_DataType type;
  OH_NN_Format format;
  tensord_shape shape;
  bool has_shape;  // Tells a scalar from a shape that was never set.
};

// `copy` then owns a name of its own.
OH_NN_ReturnCode copy_description(NN_TensorDesc *copy, const NN_TensorDesc *original);

// Checks the API 9 form, but for its quantization, as a model or an input takes it.
OH_NN_ReturnCode describe_tensor(const OH_NN_Tensor *tensor, NN_TensorDesc *description);

// Sizes are positive or dynamic, and the bytes fit 32 bits.
OH_NN_ReturnCode check_shape(const tensord_shape *shape, OH_NN_DataType type);

bool is_dynamic(const tensord_shape *shape);

// A dynamic size counts as 1. SIZE_MAX on overflow.
size_t element_count(const tensord_shape *shape);
size_t byte_size(const tensord_shape *shape, OH_NN_DataType type);

const char *type_name(OH_NN_DataType type);

typedef struct ShapeText {
  char text[TENSORD_MAX_RANK * sizeof ", -2147483648"];
} ShapeText;
// For a message: shape_text(shape).text.
ShapeText shape_text(const tensord_shape *shape);
