#pragma once

#include "description.h"

struct NN_Tensor {
  NN_TensorDesc description;
  tensord_memory *memory;  // The bytes [offset, size) of `fd`.
  int fd;
  size_t size, offset;
};
