/* The kernels for floats in 512 bits. */
#include <immintrin.h>

enum { LANES = 16, TILE_VECTORS = 4 };

#include "body.h"

TD_INLINE vector load_quads(const uint8_t *const rows[], ptrdiff_t offset) {
    __m512 quads = _mm512_castps128_ps512(_mm_loadu_ps((const float *)(rows[0] + offset)));
    quads = _mm512_insertf32x4(quads, _mm_loadu_ps((const float *)(rows[4] + offset)), 1);
    quads = _mm512_insertf32x4(quads, _mm_loadu_ps((const float *)(rows[8] + offset)), 2);
    return _mm512_insertf32x4(quads, _mm_loadu_ps((const float *)(rows[12] + offset)), 3);
}

TD_INLINE void store_quads(uint8_t *const rows[], ptrdiff_t offset, vector quads) {
    _mm_storeu_ps((float *)(rows[0] + offset), _mm512_castps512_ps128(quads));
    _mm_storeu_ps((float *)(rows[4] + offset), _mm512_extractf32x4_ps(quads, 1));
    _mm_storeu_ps((float *)(rows[8] + offset), _mm512_extractf32x4_ps(quads, 2));
    _mm_storeu_ps((float *)(rows[12] + offset), _mm512_extractf32x4_ps(quads, 3));
}

const struct td_float_kernels td_avx512_floats = {map, fold, multiply, softmax};
