/* The steps for quantized tensors, apart from convolutions and matrix products. */
#ifndef TENSORD_STEPS_QUANTIZED_H
#define TENSORD_STEPS_QUANTIZED_H

#include "common.h"

struct td_copy {
    struct td_address input, output;
    struct td_loops loops;
    int32_t element_bytes;
    uint8_t flip;
};

/* output = table[input], for any function of one 8-bit or 16-bit value. */
struct td_lookup {
    struct td_address input, output, table;
    int32_t count, input_bytes, output_bytes;
};

/* Any function of two bytes, as table[256 * first + second]. */
struct td_pair_lookup {
    struct td_address first, second, output, table;
    struct td_loops loops;
};

/* Of bytes a and b: a * first + b * second + bias. */
struct td_line {
    int16_t first, second;
    int32_t bias;
};

/* narrow((upper + (lower >> 15)) >> shift), of bytes made unsigned by their flips: one line, with 30-bit
 * factors. The innermost strides are 1. */
struct td_linear {
    struct td_address first, second, output;
    struct td_loops loops;
    struct td_line upper, lower;
    int32_t shift;
    uint8_t first_flip, second_flip;
    struct td_narrowing narrowing;
};

/* The narrowed product of two bytes, made unsigned by their flips, less their zero points. The innermost
 * strides are 1. */
struct td_pair_product {
    struct td_address first, second, output;
    struct td_address scales; /* One panel, packed for the instruction set. */
    struct td_loops loops;
    uint8_t first_flip, second_flip, first_zero, second_zero;
    struct td_narrowing narrowing;
};

/* The real number multiplier * 2^(shift - 31). */
struct td_scale {
    int32_t multiplier, shift;
};

enum td_arithmetic_function { TD_ADD, TD_SUBTRACT, TD_MULTIPLY };

/* Arithmetic on int16. Sums first shift their operands left by `headroom` and scale each. */
struct td_arithmetic {
    struct td_address first, second, output;
    struct td_loops loops;
    int32_t function, headroom;
    struct td_scale first_scale, second_scale, output_scale;
    int32_t low, high;
};

/* From here on, a result is clamped to [low, high] and stored in `output_bytes` bytes. */
struct td_range {
    int32_t zero_point, low, high, output_bytes;
};

struct td_quantize {
    struct td_address input, output;
    int32_t count;
    float scale;
    struct td_range range;
    uint8_t ties_to_even; /* Or away from zero. */
};

struct td_dequantize {
    struct td_address input, output;
    int32_t count, type, zero_point;
    float scale;
};

/* How a sum times a factor becomes an integer. */
enum td_rounding {
    TD_ROUND_TWICE, /* scale_twice in fixedpoint.h. */
    TD_ROUND_WIDE,  /* scale_wide. */
    TD_ROUND_REAL,  /* In double precision, ties away from zero. */
    TD_ROUND_EVEN   /* scale_even: in single precision, ties to even. */
};

struct td_channel {
    int64_t bias;
    struct td_scale scale;
};

/* Scale the accumulators `input + 256 * upper + bias`. TD_ROUND_REAL has a bias only with `upper`. */
struct td_rescale {
    struct td_address input, upper, output;
    struct td_address channels; /* td_channel; in floating point, doubles: biases, then factors. */
    int32_t rows, channel_count, rounding;
    uint8_t has_upper;
    struct td_range range;
};

/* Pooling. A task is one output row. An average rounds as if `offset` were added to each element. */
struct td_pool {
    struct td_address input, output;
    struct td_window window;
    int32_t type, offset;
    uint8_t average;
    struct td_range range;
};

/* Reduce the middle axis: to int32 sums, or to the index of the first extreme. */
struct td_reduce {
    struct td_address input, output;
    int32_t outer, size, inner, type;
    int32_t output_bytes;
    uint8_t smallest;
};

/* Short rows are taken in blocks of this many elements. Scratch memory has five bytes for each of a block or a row. */
enum { TD_SOFTMAX_BLOCK = 1024 };

struct td_softmax {
    struct td_address input, output;
    struct td_address exponentials; /* int32[256] by distance from the maximum; for int16 input int16[513]. */
    struct td_address reciprocals;  /* int16[513], for int16 input. */
    int32_t rows, size, type;
    struct td_scale input_scale; /* For int16 input. */
    struct td_range range;
};

enum td_interpolation { TD_NEAREST, TD_BILINEAR_FLOAT, TD_BILINEAR_FIXED };

/* Where an output row or column comes from. `upper` weighs `fraction`, or `fixed` / 1024. */
struct td_sample {
    int32_t lower, upper, fixed;
    float fraction;
};

/* A task is one output row. Interpolation rounds as if `offset` were added to each element. */
struct td_resize {
    struct td_address input, output;
    struct td_address rows, columns; /* struct td_sample */
    int32_t height, width, channels, output_height, output_width;
    int32_t interpolation, type, offset;
};

/* SSD's box decoding and non-maximum suppression, on floats in the engine's own memory. */
struct td_detection {
    struct td_address encodings, scores, anchors;
    struct td_address output_boxes, output_classes, output_scores, output_count;
    int32_t box_count, encoding_size, score_count, class_count;
    int32_t max_detections, classes_per_detection, detections_per_class;
    float score_threshold, overlap_threshold;
    float divisors[4]; /* y, x, height, width */
    uint8_t per_class;
};

#endif
