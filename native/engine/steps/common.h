/* What steps of every kind are made of. engine.h says what the engine takes on trust. */
#ifndef TENSORD_STEPS_COMMON_H
#define TENSORD_STEPS_COMMON_H

#include <stdint.h>

enum td_type { TD_UINT8, TD_INT8, TD_INT16, TD_INT32, TD_INT64, TD_BOOL, TD_FLOAT32 };

/* How a kernel takes its operands and weights. */
struct td_layout {
    int32_t operand; /* Bytes meet int8 weights. TD_INT16 is unsigned bytes, widened to meet int16 weights. */
    int32_t width;   /* Output channels side by side: a panel of a product, or a strip of a depthwise one. */
    int32_t group;   /* Products that one instruction adds into a lane. */
};

/* A byte offset into one of the job's buffers. */
struct td_address {
    uint32_t buffer, offset;
};

/* Nested loops, outermost first, with strides in bytes. Tasks share the elements evenly. */
struct td_loops {
    int32_t sizes[6];
    int32_t first[6], second[6], output[6];
};

/* A window that slides over NHWC images. */
struct td_window {
    int32_t batch, height, width, channels;
    int32_t output_height, output_width;
    int32_t kernel_height, kernel_width;
    int32_t stride_y, stride_x;
    int32_t dilation_y, dilation_x;
    int32_t pad_top, pad_left;
};

enum td_narrowing_mode {
    TD_RAW,       /* Store the int32 accumulators. */
    TD_RECTIFIED, /* Scales are below 1/2, and negative results are clamped: their ties do not matter. */
    TD_SMALL,     /* Scales are between 2^-31 and 1/2, and no accumulator reaches 2^29. */
    TD_GENERAL,   /* As TD_ROUND_TWICE. */
    TD_FLOATING   /* As TD_ROUND_EVEN. */
};

/* The last stage of an 8-bit result: clamp(scaled + zero_point, low, high) ^ flip. */
struct td_narrowing {
    uint8_t mode, zero_point, low, high, flip;
};

#endif
