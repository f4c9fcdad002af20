/* The kernels for floats. They are written once, in body.h, and compiled for each width of vector.
 *
 * Every width gives the same bytes, because each lane of a vector computes a result of its own, with the same
 * IEEE operations in the same order: no multiplication is fused with an addition, a sum runs from its first term
 * to its last, and no function comes from a library that may round in its own way. CPUs differ in the bits of a
 * NaN, so each is replaced by one and the same.
 */
#ifndef TENSORD_FLOATS_H
#define TENSORD_FLOATS_H

#include <stddef.h>

#include "engine.h"

/* `count` results of a td_fold or rows of a td_float_product. Strides are in bytes. */
struct td_float_run {
    const uint8_t *input, *weights;
    uint8_t *output;
    ptrdiff_t count, input_stride, weight_stride, output_stride;
};

struct td_float_kernels {
    /* A function of one operand ignores `second`. */
    void (*map)(const struct td_float_map *step, const float *first, const float *second, float *output,
                size_t count);
    /* `weights` is null if there are none. */
    void (*fold)(const struct td_fold *step, const struct td_float_run *run);
    void (*multiply)(const struct td_float_product *step, const float *bias, const struct td_float_run *run);
    void (*softmax)(const struct td_float_softmax *step, const float *input, float *output, size_t rows,
                    void *scratch);
};

extern const struct td_float_kernels td_baseline_floats, td_avx2_floats, td_avx512_floats;

/* The widest that the file being compiled may use. */
#if defined(__AVX512F__)
#define TD_FLOAT_KERNELS td_avx512_floats
#elif defined(__AVX2__)
#define TD_FLOAT_KERNELS td_avx2_floats
#else
#define TD_FLOAT_KERNELS td_baseline_floats
#endif

#endif
