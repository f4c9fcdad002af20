/* The engine's interface: a list of steps, and a function that runs it.
 *
 * The planner has validated the model, packed its weights and sized every buffer, so the engine checks
 * nothing and allocates nothing. It trusts the steps and the constants. It does not trust tensors: their
 * bytes may change during a run, and decide an address only as an index that has just been checked. Steps hold
 * no pointers, so a plan made on one machine runs on another.
 *
 * cffi parses this file without its preprocessor lines: keep to plain declarations.
 */
#ifndef TENSORD_ENGINE_H
#define TENSORD_ENGINE_H

#include <stdint.h>

enum td_type { TD_UINT8, TD_INT8, TD_INT16, TD_INT32, TD_INT64, TD_BOOL, TD_FLOAT32 };

/* How a kernel takes its operands and weights. */
struct td_layout {
    int32_t operand; /* Bytes meet int8 weights. TD_INT16 is unsigned bytes, widened to meet int16 weights. */
    int32_t width;   /* Output channels side by side: a panel of a product, or a strip of a depthwise one. */
    int32_t group;   /* Products that one instruction adds into a lane. */
};

/* How the kernels for Winograd's method take their operands. They multiply int16, in the product's panels. */
struct td_winograd_layout {
    int32_t
        cost; /* What a multiply-add takes, in percent of the product's. 0 where there are no such kernels. */
    int32_t transform; /* As many of them take as long as transforming one point of one channel, in or out. */
    int32_t group;     /* Products that one instruction adds into a lane. */
    int32_t block;     /* Input channels that are transformed at once. */
    int32_t tiles;     /* Tiles that are multiplied at once, by two panels. */
};

struct td_kernels;

struct td_instruction_set {
    const char *name;
    const struct td_kernels *kernels;
    uint8_t runs_here;
    uint8_t timed; /* Whether its kernels were seen to beat other runtimes' on real hardware. */
    struct td_layout product, depthwise;
    struct td_winograd_layout winograd;
    int32_t depth_multiple; /* The product reads a patch's segments in steps of this many elements. */
    int32_t x86_lanes;      /* On x86, the 128-bit lanes of a vector. */
};

/* A byte offset into one of the job's buffers. */
struct td_address {
    uint32_t buffer, offset;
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

/* Nested loops, outermost first, with strides in bytes. Tasks share the elements evenly. */
struct td_loops {
    int32_t sizes[6];
    int32_t first[6], second[6], output[6];
};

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

/* The steps from here on are for tensors that are not quantized, or for any. */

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

enum td_kind {
    TD_CONVOLUTION,
    TD_WINOGRAD,
    TD_DEPTHWISE,
    TD_EXPANSION,
    TD_COPY,
    TD_LOOKUP,
    TD_PAIR_LOOKUP,
    TD_LINEAR,
    TD_PAIR_PRODUCT,
    TD_ARITHMETIC,
    TD_QUANTIZE,
    TD_DEQUANTIZE,
    TD_RESCALE,
    TD_POOL,
    TD_SUM,
    TD_ARG_EXTREME,
    TD_SOFTMAX,
    TD_RESIZE,
    TD_DETECTION,
    TD_MATMUL,
    TD_FLOAT_MAP,
    TD_INTEGER_MAP,
    TD_CAST,
    TD_FLOAT_FOLD,
    TD_INTEGER_FOLD,
    TD_FLOAT_PRODUCT,
    TD_FLOAT_SOFTMAX,
    TD_GATHER,
    TD_SELECT,
    TD_TOP_K
};

/* A step's tasks write disjoint bytes, so any threads may run them in any order. */
struct td_step {
    uint32_t kind, tasks;
    uint32_t instruction_set; /* Whose kernels run it. Its constants have their layouts. */
    union {
        struct td_convolution convolution;
        struct td_winograd winograd;
        struct td_depthwise depthwise;
        struct td_expansion expansion;
        struct td_copy copy;
        struct td_lookup lookup;
        struct td_pair_lookup pair_lookup;
        struct td_linear linear;
        struct td_pair_product pair_product;
        struct td_arithmetic arithmetic;
        struct td_quantize quantize;
        struct td_dequantize dequantize;
        struct td_rescale rescale;
        struct td_pool pool;
        struct td_reduce sum, arg_extreme;
        struct td_softmax softmax;
        struct td_resize resize;
        struct td_detection detection;
        struct td_matmul matmul;
        struct td_float_map float_map;
        struct td_integer_map integer_map;
        struct td_cast cast;
        struct td_fold float_fold, integer_fold;
        struct td_float_product float_product;
        struct td_float_softmax float_softmax;
        struct td_gather gather;
        struct td_select select;
        struct td_top_k top_k;
    };
};

/* Threads that help the caller of td_run, one job at a time. They sleep between jobs. */
struct td_team;

/* What values can do to a run. It goes on to its end within its buffers, and its outputs mean nothing. */
enum td_failure { TD_NO_FAILURE, TD_BAD_INDEX, TD_ZERO_DIVISOR };

struct td_job {
    const struct td_step *steps;
    uint32_t step_count;
    void *const *buffers; /* Each starts at a multiple of 64. */
    void *const *scratch; /* One for each thread. */
    struct td_team *team; /* Or null. */
    double *seconds;      /* Receives each step's time, unless null. */
    uint32_t *failure;    /* Receives a td_failure if there is one, unless null. */
};

#pragma GCC visibility push(default)

/* The instruction set of this number. Beyond the last, the name is null. */
struct td_instruction_set td_instruction_set(uint32_t number);

/* `threads` counts the caller. Returns null, with errno set, if the system refuses a thread. */
struct td_team *td_team_create(uint32_t threads);
void td_team_destroy(struct td_team *team);

void td_run(const struct td_job *job);

#pragma GCC visibility pop

#endif
