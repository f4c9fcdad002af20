/* The steps for quantized convolutions and matrix products. */
#ifndef TENSORD_STEPS_PRODUCTS_H
#define TENSORD_STEPS_PRODUCTS_H

#include "quantized.h"

/* How a band of input rows is laid out in scratch memory: padded, and in the kernel's operand type. A row is
 * `phases` planes of `plane_width` pixels; padded column x is pixel x / phases of plane x % phases. */
struct td_staging {
    int32_t phases; /* 0 if the kernel reads the input where it lies. */
    int32_t plane_width;
    int32_t operand_bytes; /* 2 widens each byte, as unsigned. */
    uint32_t row_bytes;
    uint8_t padding; /* The zero point, as an operand. */
};

/* Adjacent channels of each pixel of a tensor. */
struct td_source {
    struct td_address input;
    int32_t channels, pixel_stride;
    uint8_t flip; /* XORed into each byte as it is staged: 0x80 moves it between signed and unsigned. */
};

enum { TD_MAX_SOURCES = 8 };

/* A convolution's input: the concatenation of the sources, up to the first that has no channels. */
struct td_image {
    struct td_source sources[TD_MAX_SOURCES];
};

/* What becomes of a convolution's results while they are in the cache: a table, and then a sum. */
struct td_epilogue {
    uint8_t looks_up, adds;
    struct td_address table;
    struct td_linear sum; /* The results are its first operand, and `second` is laid out like the output. */
};

/* A convolution as a matrix product. A pixel's patch is `segment_count` runs of the band's bytes.
 * A task is one band of output rows for one slice of the output channels. */
struct td_convolution {
    struct td_image image;
    struct td_address output;
    struct td_address weights, scales; /* Packed for the instruction set. */
    struct td_address pixels;          /* uint32: where each patch of a band starts. */
    struct td_address segments;        /* uint32: where each run starts within a patch. */
    struct td_window window;
    struct td_staging staging;
    struct td_narrowing narrowing;
    struct td_epilogue epilogue;
    int32_t output_channels, slice_channels, band_rows;
    int32_t line_rows; /* The rows in a line of the image: its width, if each pixel is taken for a row. */
    uint32_t segment_count;
    uint32_t segment_bytes; /* Including the tail that meets only zero weights. */
    uint32_t summed_bytes;  /* Without that tail. */
    uint32_t panel_bytes;
    int32_t weight_offset; /* Still to be added to every weight. */
    uint32_t terms_offset; /* Where in scratch memory each pixel's share of weight_offset goes. */
    uint8_t full_range;    /* Whether a weight is -128. */
    /* The accumulators may start from int32 sums over other input channels, which have the bias already. */
    uint8_t has_partial_sums;
    struct td_address partial_sums;
    struct td_address origins; /* uint32: where in those each output pixel's lie. */
};

enum { TD_MAX_TASK_TILES = 96 };

/* A 3x3 convolution with a stride of 1 or 2, by Winograd's method, on tiles of 4x4 outputs.
 * A task is `task_tiles` of them for one slice of the output channels. */
struct td_winograd {
    struct td_image image;
    struct td_address output;
    struct td_address weights, scales; /* Transformed, and packed for the instruction set. */
    struct td_window window;
    struct td_staging staging; /* Each row of tiles has a width of its own. */
    struct td_narrowing narrowing;
    struct td_epilogue epilogue;
    int32_t output_channels, slice_channels, task_tiles;
    uint32_t blocks; /* Of input channels. */
    uint32_t panel_bytes;
    uint32_t points_offset; /* Where in scratch memory the transformed input goes. */
};

/* A depthwise convolution over rows taken as flat vectors. A task is one band of output rows. */
struct td_depthwise {
    struct td_image image;
    struct td_address output;
    struct td_address weights, scales; /* Packed in strips, which repeat after `period` of them. */
    struct td_address taps;            /* uint32: each tap's offset in the staged band. */
    struct td_window window;
    struct td_staging staging;
    struct td_narrowing narrowing;
    struct td_epilogue epilogue;
    int32_t band_rows;
    uint32_t tap_count, period;
    uint32_t parts; /* A weight is the sum of this many packed ones. */
};

/* A pointwise convolution and the depthwise one that follows it, a band at a time. The tensor between them is
 * never whole: the rows that a band needs are made in scratch memory, at `offset`, and stay in the cache. */
struct td_expansion {
    struct td_convolution pointwise;
    struct td_depthwise depthwise;
    uint32_t offset;
};

enum { TD_PACKED_COLUMNS = 64 };

/* Products of matrices of bytes, [rows][depth] by the transpose of [columns][depth]. A task is one band of rows for
 * one slice of the columns of one product, and packs TD_PACKED_COLUMNS of those at a time. */
struct td_matmul {
    struct td_address first, second, output;
    struct td_address pairs;  /* uint32[2]: where the two matrices of each product start. */
    struct td_address pixels; /* uint32: where each staged row of a band starts. */
    struct td_address scales; /* Packed for the instruction set. */
    struct td_layout layout;
    struct td_narrowing narrowing;
    int32_t rows, columns, depth, band_rows, slice_columns;
    uint32_t row_bytes;              /* Of a staged row, or one of weights, with its tail. */
    uint8_t first_flip, second_flip; /* These make operands, and signed weights. */
    int32_t operand_zero, weight_offset;
    uint32_t terms_offset, weights_offset, scales_offset, row_offset; /* In scratch memory, after the band. */
};

#endif
