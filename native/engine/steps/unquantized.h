/* The steps for tensors that are not quantized, or for any. */
#ifndef TENSORD_STEPS_UNQUANTIZED_H
#define TENSORD_STEPS_UNQUANTIZED_H

#include "common.h"

/* clang-format off */
enum td_function {
    TD_OP_IDENTITY, TD_OP_ABS, TD_OP_NEG, TD_OP_SIGN, TD_OP_FLOOR, TD_OP_CEIL, TD_OP_ROUND, TD_OP_SQUARE,
    TD_OP_SQRT, TD_OP_RSQRT, TD_OP_EXP, TD_OP_LOG, TD_OP_SIN, TD_OP_COS, TD_OP_ERF, TD_OP_LOGISTIC, TD_OP_TANH,
    TD_OP_ELU, TD_OP_GELU, TD_OP_APPROXIMATE_GELU, TD_OP_HARD_SWISH, TD_OP_LOGICAL_NOT,
    TD_OP_ADD, TD_OP_SUB, TD_OP_MUL, TD_OP_DIV, TD_OP_FLOOR_DIV, TD_OP_FLOOR_MOD, TD_OP_POW, TD_OP_MAXIMUM,
    TD_OP_MINIMUM, TD_OP_PRELU, TD_OP_SQUARED_DIFFERENCE, TD_OP_EQUAL, TD_OP_NOT_EQUAL, TD_OP_LESS,
    TD_OP_LESS_EQUAL, TD_OP_GREATER, TD_OP_GREATER_EQUAL, TD_OP_LOGICAL_AND, TD_OP_LOGICAL_OR,
    TD_OP_BITWISE_XOR, TD_OP_RIGHT_SHIFT,
    TD_OP_ARG_MAX, TD_OP_ARG_MIN
};
/* clang-format on */

/* A function of one or two floats. Those of two, and the identity, are clamped. A comparison gives 0 or 1.
 * The innermost strides are 0 or one element. */
struct td_float_map {
    struct td_address first, second, output;
    struct td_loops loops;
    int32_t function;
    float low, high;
};

/* A function of one or two integers, which wraps around where it overflows. */
struct td_integer_map {
    struct td_address first, second, output;
    struct td_loops loops;
    int32_t function, type, output_type;
};

/* From floats to integers, or back. */
struct td_cast {
    struct td_address input, output;
    int32_t count, type, output_type;
};

/* The places that one result reads, in order. Strides are in bytes. */
struct td_taps {
    int32_t rows, columns, row_stride, column_stride;
};

/* Each result is the sum, product or extreme of its taps, or the first extreme's number as an int32. The loops walk
 * the first tap, its weight, and a contiguous output. Integers have no weights and one row of taps, and either
 * their taps or their innermost loop is contiguous. */
struct td_fold {
    struct td_address input, weights, output;
    struct td_loops loops;
    struct td_taps taps;
    int32_t function, type;
    int32_t weight_step; /* Bytes from one tap's weight to the next one's, or 0 if there are none. */
};

enum { TD_MAX_FLOAT_LANES = 16 };

/* Patches of floats times a matrix, plus a bias, clamped. Each tap of a patch is `depth` floats, and the matrix has a
 * row for each of those. The loops walk the patches, their matrices, and the rows of the output. */
struct td_float_product {
    struct td_address input, weights, bias, output;
    struct td_loops loops;
    struct td_taps taps;
    int32_t depth, columns;
    int32_t weight_columns; /* At least `columns` and TD_MAX_FLOAT_LANES, as is the bias's length. */
    float low, high;
};

/* Its scratch memory holds TD_MAX_FLOAT_LANES rows. `beta` is not negative. */
struct td_float_softmax {
    struct td_address input, output;
    int32_t rows, size;
    float beta;
};

/* From each of `blocks` arrays of slices, copy the `count` that rows of `axes` indices name. Each batch of blocks has
 * rows of its own. */
struct td_gather {
    struct td_address input, indices, output;
    int32_t blocks, blocks_per_batch, count, axes;
    int32_t sizes[10];
    uint32_t slice_bytes;
    int32_t index_type;
    uint8_t wraps; /* Whether a negative index counts from the end. */
};

struct td_select {
    struct td_address condition, chosen, other, output;
    int32_t count, element_bytes;
};

/* The largest of each row in descending order, and their indices. Its scratch memory holds k uint64. */
struct td_top_k {
    struct td_address input, values, indices;
    int32_t rows, size, k, type, index_type;
};

#endif
