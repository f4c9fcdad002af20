/* The engine's interface: a list of steps, and a function that runs it.
 *
 * The planner has validated the model, packed its weights and sized every buffer, so the engine checks
 * nothing and allocates nothing. It trusts the steps and the constants. It does not trust tensors: their
 * bytes may change during a run, and decide an address only as an index that has just been checked. Steps hold
 * no pointers, so a plan made on one machine runs on another.
 *
 * cffi parses this file and those of steps/ without their preprocessor lines: keep to plain declarations.
 */
#ifndef TENSORD_ENGINE_H
#define TENSORD_ENGINE_H

#include "steps/products.h"
#include "steps/quantized.h"
#include "steps/unquantized.h"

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
