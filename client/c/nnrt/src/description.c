#include "description.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_data_type(OH_NN_DataType type) { return (unsigned)type <= OH_NN_FLOAT64; }

const char *type_name(OH_NN_DataType type) { return tensord_dtype_name((tensord_dtype)type); }

bool is_dynamic(const tensord_shape *shape) {
  for (uint32_t axis = 0; axis < shape->rank; axis++) {
    if (shape->sizes[axis] <= 0) {
      return true;
    }
  }
  return false;
}

static size_t saturating_product(size_t a, size_t b) {
  return __builtin_mul_overflow(a, b, &a) ? SIZE_MAX : a;
}

size_t element_count(const tensord_shape *shape) {
  size_t count = 1;
  for (uint32_t axis = 0; axis < shape->rank; axis++) {
    count = saturating_product(count, shape->sizes[axis] < 0 ? 1 : (size_t)shape->sizes[axis]);
  }
  return count;
}

size_t byte_size(const tensord_shape *shape, OH_NN_DataType type) {
  return saturating_product(element_count(shape), tensord_dtype_size((tensord_dtype)type));
}

ShapeText shape_text(const tensord_shape *shape) {
  ShapeText result = {"["};
  char *end = result.text + 1;
  for (uint32_t axis = 0; axis < shape->rank; axis++) {
    end += sprintf(end, "%s%" PRId32, axis ? ", " : "", shape->sizes[axis]);
  }
  strcpy(end, "]");
  return result;
}

OH_NN_ReturnCode check_shape(const tensord_shape *shape, OH_NN_DataType type) {
  for (uint32_t axis = 0; axis < shape->rank; axis++) {
    if (shape->sizes[axis] == 0 || shape->sizes[axis] < TENSORD_DYNAMIC) {
      return INVALID("the shape %s is invalid: a size is positive, or -1 if dynamic", shape_text(shape).text);
    }
  }
  size_t bytes = byte_size(shape, type);
  if (bytes > UINT32_MAX || bytes == SIZE_MAX) {
    return INVALID("%s of the shape %s takes 4 GiB or more", type_name(type), shape_text(shape).text);
  }
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode describe_tensor(const OH_NN_Tensor *tensor, NN_TensorDesc *description) {
  if (!is_data_type(tensor->dataType)) {
    return INVALID("%d is no OH_NN_DataType", (int)tensor->dataType);
  }
  uint32_t rank = tensor->dimensionCount;
  if (rank > TENSORD_MAX_RANK || (tensor->dimensions == NULL) != (rank == 0)) {
    return INVALID("a tensor has 1 to %d dimensions, or NULL and 0 for a scalar; dimensionCount is %" PRIu32,
                   TENSORD_MAX_RANK, rank);
  }
  *description = (NN_TensorDesc){.type = tensor->dataType, .shape.rank = rank, .has_shape = true};
  for (uint32_t axis = 0; axis < rank; axis++) {
    description->shape.sizes[axis] = tensor->dimensions[axis];
  }
  return check_shape(&description->shape, description->type);
}

OH_NN_ReturnCode copy_description(NN_TensorDesc *copy, const NN_TensorDesc *original) {
  *copy = *original;
  copy->name = NULL;
  return original->name ? OH_NNTensorDesc_SetName(copy, original->name) : OH_NN_SUCCESS;
}

NN_TensorDesc *OH_NNTensorDesc_Create(void) { return allocate(1, sizeof(NN_TensorDesc)); }

OH_NN_ReturnCode OH_NNTensorDesc_Destroy(NN_TensorDesc **tensorDesc) {
  REQUIRE(tensorDesc != NULL && *tensorDesc != NULL);
  free((*tensorDesc)->name);
  free(*tensorDesc);
  *tensorDesc = NULL;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_SetName(NN_TensorDesc *tensorDesc, const char *name) {
  REQUIRE(tensorDesc != NULL && name != NULL);
  char *copy = duplicate(name, strlen(name) + 1, 1);
  if (!copy) {
    return OH_NN_MEMORY_ERROR;
  }
  free(tensorDesc->name);
  tensorDesc->name = copy;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_GetName(const NN_TensorDesc *tensorDesc, const char **name) {
  REQUIRE(tensorDesc != NULL && name != NULL && *name == NULL);
  *name = tensorDesc->name ? tensorDesc->name : "";
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_SetDataType(NN_TensorDesc *tensorDesc, OH_NN_DataType dataType) {
  REQUIRE(tensorDesc != NULL && is_data_type(dataType));
  tensorDesc->type = dataType;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_GetDataType(const NN_TensorDesc *tensorDesc, OH_NN_DataType *dataType) {
  REQUIRE(tensorDesc != NULL && dataType != NULL);
  *dataType = tensorDesc->type;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_SetShape(NN_TensorDesc *tensorDesc, const int32_t *shape,
                                          size_t shapeLength) {
  REQUIRE(tensorDesc != NULL && shape != NULL && shapeLength >= 1 && shapeLength <= 10);
  // The argument can be what OH_NNTensorDesc_GetShape lent.
  memmove(tensorDesc->shape.sizes, shape, shapeLength * sizeof *shape);
  tensorDesc->shape.rank = (uint32_t)shapeLength;
  tensorDesc->has_shape = true;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_GetShape(const NN_TensorDesc *tensorDesc, int32_t **shape,
                                          size_t *shapeLength) {
  REQUIRE(tensorDesc != NULL && shape != NULL && *shape == NULL && shapeLength != NULL);
  *shape = (int32_t *)tensorDesc->shape.sizes;
  *shapeLength = tensorDesc->shape.rank;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_SetFormat(NN_TensorDesc *tensorDesc, OH_NN_Format format) {
  REQUIRE(tensorDesc != NULL && (unsigned)format <= OH_NN_FORMAT_ND);
  tensorDesc->format = format;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_GetFormat(const NN_TensorDesc *tensorDesc, OH_NN_Format *format) {
  REQUIRE(tensorDesc != NULL && format != NULL);
  *format = tensorDesc->format;
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode measure(const NN_TensorDesc *description, size_t unit, size_t *result) {
  *result = 0;
  if (!description->has_shape) {
    return INVALID("the description has no shape; call OH_NNTensorDesc_SetShape first");
  }
  if (is_dynamic(&description->shape)) {
    return FAIL(OH_NN_DYNAMIC_SHAPE, "the shape %s is dynamic, so it has no size yet",
                shape_text(&description->shape).text);
  }
  if (!unit) {
    return INVALID("the description has no data type; call OH_NNTensorDesc_SetDataType first");
  }
  size_t total = saturating_product(element_count(&description->shape), unit);
  if (total == SIZE_MAX) {
    return INVALID("the size of the shape %s overflows a size_t", shape_text(&description->shape).text);
  }
  *result = total;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensorDesc_GetElementCount(const NN_TensorDesc *tensorDesc, size_t *elementCount) {
  REQUIRE(tensorDesc != NULL && elementCount != NULL);
  return measure(tensorDesc, 1, elementCount);
}

OH_NN_ReturnCode OH_NNTensorDesc_GetByteSize(const NN_TensorDesc *tensorDesc, size_t *byteSize) {
  REQUIRE(tensorDesc != NULL && byteSize != NULL);
  return measure(tensorDesc, tensord_dtype_size((tensord_dtype)tensorDesc->type), byteSize);
}
