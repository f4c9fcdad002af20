/* The kernels for floats in 256 bits. */
enum { LANES = 8, TILE_VECTORS = 2 };

#include "body.h"

const struct td_float_kernels td_avx2_floats = {map, fold, multiply, softmax};
