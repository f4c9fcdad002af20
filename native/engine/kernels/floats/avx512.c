/* The kernels for floats in 512 bits. */
enum { LANES = 16, TILE_VECTORS = 4 };

#include "body.h"

const struct td_float_kernels td_avx512_floats = {map, fold, multiply, softmax};
