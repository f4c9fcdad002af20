/* The kernels for floats in 128 bits, which every CPU has: SSE2, or NEON with twice as many registers. */
#if defined(__aarch64__)
enum { LANES = 4, TILE_VECTORS = 4 };
#else
enum { LANES = 4, TILE_VECTORS = 2 };
#endif

#include "body.h"

TD_INLINE vector load_quads(const uint8_t *const rows[], ptrdiff_t offset) { return load(rows[0] + offset); }

TD_INLINE void store_quads(uint8_t *const rows[], ptrdiff_t offset, vector quads) {
    memcpy(rows[0] + offset, &quads, sizeof quads);
}

const struct td_float_kernels td_baseline_floats = {map, fold, multiply, softmax};
