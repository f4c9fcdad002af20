#include "run/tensor.h"

#include <stdlib.h>

#include "devices.h"

#define MAX_TENSOR_BYTES ((size_t)1 << 30)
enum { ALLOCATE = -1 };

static OH_NN_ReturnCode check_room(const NN_TensorDesc *description, size_t room) {
  if (room > MAX_TENSOR_BYTES) {
    return INVALID("a tensor holds at most 1 GiB, not %zu bytes", room);
  }
  size_t needed = 0;
  if (!is_dynamic(&description->shape)) {
    TRY(OH_NNTensorDesc_GetByteSize(description, &needed));
  }
  if (room < needed) {
    return INVALID("%s of the shape %s takes %zu bytes, but the tensor would have %zu",
                   type_name(description->type), shape_text(&description->shape).text, needed, room);
  }
  return OH_NN_SUCCESS;
}

// On success the tensor holds the connection.
static OH_NN_ReturnCode acquire_memory(NN_Tensor *tensor, size_t device_id) {
  tensord_runtime *runtime;
  TRY(hold_connection(&runtime));
  Device device;
  OH_NN_ReturnCode code = find_device(device_id, &device);
  if (code == OH_NN_SUCCESS) {
    size_t room = tensor->size - tensor->offset;
    code = from_status(tensor->fd == ALLOCATE ? tensord_allocate_memory(runtime, room, &tensor->memory)
                                              : tensord_import_memory(runtime, tensor->fd, room,
                                                                      tensor->offset, &tensor->memory));
  }
  if (code != OH_NN_SUCCESS) {
    release_connection();
  } else if (tensor->fd == ALLOCATE) {
    tensor->fd = tensord_memory_get_info(tensor->memory)->fd;
  }
  return code;
}

static NN_Tensor *create(size_t device_id, const NN_TensorDesc *description, int fd, size_t size,
                         size_t offset) {
  if (check_room(description, size - offset) != OH_NN_SUCCESS) {
    return NULL;
  }
  NN_Tensor *tensor = duplicate(&(NN_Tensor){.fd = fd, .size = size, .offset = offset}, 1, sizeof *tensor);
  if (tensor && (copy_description(&tensor->description, description) != OH_NN_SUCCESS ||
                 acquire_memory(tensor, device_id) != OH_NN_SUCCESS)) {
    free(tensor->description.name);
    free(tensor);
    return NULL;
  }
  return tensor;
}

NN_Tensor *OH_NNTensor_Create(size_t deviceID, NN_TensorDesc *tensorDesc) {
  REQUIRE_OR_NULL(tensorDesc != NULL);
  size_t size;
  if (OH_NNTensorDesc_GetByteSize(tensorDesc, &size) != OH_NN_SUCCESS) {
    return NULL;
  }
  return create(deviceID, tensorDesc, ALLOCATE, size, 0);
}

NN_Tensor *OH_NNTensor_CreateWithSize(size_t deviceID, NN_TensorDesc *tensorDesc, size_t size) {
  REQUIRE_OR_NULL(tensorDesc != NULL && size > 0);
  return create(deviceID, tensorDesc, ALLOCATE, size, 0);
}

NN_Tensor *OH_NNTensor_CreateWithFd(size_t deviceID, NN_TensorDesc *tensorDesc, int fd, size_t size,
                                    size_t offset) {
  REQUIRE_OR_NULL(tensorDesc != NULL && fd >= 0 && size > offset);
  return create(deviceID, tensorDesc, fd, size, offset);
}

OH_NN_ReturnCode OH_NNTensor_Destroy(NN_Tensor **tensor) {
  REQUIRE(tensor != NULL && *tensor != NULL);
  tensord_memory_close((*tensor)->memory);
  release_connection();
  free((*tensor)->description.name);
  free(*tensor);
  *tensor = NULL;
  return OH_NN_SUCCESS;
}

NN_TensorDesc *OH_NNTensor_GetTensorDesc(const NN_Tensor *tensor) {
  REQUIRE_OR_NULL(tensor != NULL);
  return (NN_TensorDesc *)&tensor->description;
}

void *OH_NNTensor_GetDataBuffer(const NN_Tensor *tensor) {
  REQUIRE_OR_NULL(tensor != NULL);
  return tensord_memory_get_info(tensor->memory)->data;
}

OH_NN_ReturnCode OH_NNTensor_GetFd(const NN_Tensor *tensor, int *fd) {
  REQUIRE(tensor != NULL && fd != NULL);
  *fd = tensor->fd;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensor_GetSize(const NN_Tensor *tensor, size_t *size) {
  REQUIRE(tensor != NULL && size != NULL);
  *size = tensor->size;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode OH_NNTensor_GetOffset(const NN_Tensor *tensor, size_t *offset) {
  REQUIRE(tensor != NULL && offset != NULL);
  *offset = tensor->offset;
  return OH_NN_SUCCESS;
}
