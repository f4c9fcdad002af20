/* What the operators are given, and what they share. */
#ifndef TENSORD_TASK_H
#define TENSORD_TASK_H

#include <stddef.h>

#include "engine.h"
#include "fixedpoint.h"
#include "kernels/kernels.h"

/* One of a step's `count` tasks, and the thread's means to run it. */
struct td_task {
    uint32_t index, count;
    uint32_t own_from; /* This thread has run the step's tasks from that one on, so it may read their results. */
    void *const *buffers;
    uint32_t *failure;
    void *scratch;
    const struct td_kernels *kernels;
};

struct td_span {
    size_t begin, end;
};

static inline void *locate(const struct td_task *task, struct td_address address) {
    return (uint8_t *)task->buffers[address.buffer] + address.offset;
}

/* The task's even share of `total` items. */
static inline struct td_span share(const struct td_task *task, size_t total) {
    return (struct td_span){total * task->index / task->count, total * (task->index + 1) / task->count};
}

static inline void fail(const struct td_task *task, enum td_failure failure) {
    if (task->failure) __atomic_store_n(task->failure, failure, __ATOMIC_RELAXED);
}

static inline size_t type_bytes(int32_t type) {
    return type == TD_INT64 ? 8 : type == TD_INT32 || type == TD_FLOAT32 ? 4 : type == TD_INT16 ? 2 : 1;
}

TD_INLINE void store_in_range(void *elements, size_t index, int64_t scaled, struct td_range range) {
    int64_t value = clamp64(scaled + range.zero_point, range.low, range.high);
    store_element(elements, index, (int32_t)value, range.output_bytes);
}

/* Run tasks [begin, end) of a step on the job's thread number `thread`, which has just run [own_from, begin). */
void td_run_tasks(const struct td_job *job, const struct td_step *step, uint32_t own_from, uint32_t begin,
                  uint32_t end, uint32_t thread);
/* Record the time since `*since` as the step's, if the job asks for times. */
void td_time_step(const struct td_job *job, uint32_t step, double *since);
double td_now(void);
void td_team_run(const struct td_job *job);

void td_convolution(const struct td_convolution *step, const struct td_task *task);
void td_winograd(const struct td_winograd *step, const struct td_task *task);
void td_depthwise(const struct td_depthwise *step, const struct td_task *task);
void td_expansion(const struct td_expansion *step, const struct td_task *task);
void td_copy(const struct td_copy *step, const struct td_task *task);
void td_lookup(const struct td_lookup *step, const struct td_task *task);
void td_pair_lookup(const struct td_pair_lookup *step, const struct td_task *task);
void td_linear(const struct td_linear *step, const struct td_task *task);
void td_pair_product(const struct td_pair_product *step, const struct td_task *task);
void td_arithmetic(const struct td_arithmetic *step, const struct td_task *task);
void td_quantize(const struct td_quantize *step, const struct td_task *task);
void td_dequantize(const struct td_dequantize *step, const struct td_task *task);
void td_rescale(const struct td_rescale *step, const struct td_task *task);
void td_pool(const struct td_pool *step, const struct td_task *task);
void td_sum(const struct td_reduce *step, const struct td_task *task);
void td_arg_extreme(const struct td_reduce *step, const struct td_task *task);
void td_softmax(const struct td_softmax *step, const struct td_task *task);
void td_resize(const struct td_resize *step, const struct td_task *task);
void td_detection(const struct td_detection *step, const struct td_task *task);
void td_matmul(const struct td_matmul *step, const struct td_task *task);
void td_float_map(const struct td_float_map *step, const struct td_task *task);
void td_integer_map(const struct td_integer_map *step, const struct td_task *task);
void td_cast(const struct td_cast *step, const struct td_task *task);
void td_float_fold(const struct td_fold *step, const struct td_task *task);
void td_integer_fold(const struct td_fold *step, const struct td_task *task);
void td_float_product(const struct td_float_product *step, const struct td_task *task);
void td_float_softmax(const struct td_float_softmax *step, const struct td_task *task);
void td_gather(const struct td_gather *step, const struct td_task *task);
void td_select(const struct td_select *step, const struct td_task *task);
void td_top_k(const struct td_top_k *step, const struct td_task *task);

#endif
