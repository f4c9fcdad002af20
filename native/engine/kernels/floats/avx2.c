/* The kernels for floats in 256 bits. */
#include <immintrin.h>

enum { LANES = 8, TILE_VECTORS = 2 };

#include "body.h"

TD_INLINE vector load_quads(const uint8_t *const rows[], ptrdiff_t offset) {
    const __m256 first = _mm256_castps128_ps256(_mm_loadu_ps((const float *)(rows[0] + offset)));
    return _mm256_insertf128_ps(first, _mm_loadu_ps((const float *)(rows[4] + offset)), 1);
}

TD_INLINE void store_quads(uint8_t *const rows[], ptrdiff_t offset, vector quads) {
    _mm_storeu_ps((float *)(rows[4] + offset), _mm256_extractf128_ps(quads, 1));
    _mm_storeu_ps((float *)(rows[0] + offset), _mm256_castps256_ps128(quads));
}

const struct td_float_kernels td_avx2_floats = {map, fold, multiply, softmax};
