/* Dispatch: from a step to its operator and its kernels. */
#include <time.h>

#include "task.h"

static void run_task(const struct td_step *step, const struct td_task *task) {
    switch ((enum td_kind)step->kind) {
    case TD_CONVOLUTION: td_convolution(&step->convolution, task); break;
    case TD_WINOGRAD: td_winograd(&step->winograd, task); break;
    case TD_DEPTHWISE: td_depthwise(&step->depthwise, task); break;
    case TD_EXPANSION: td_expansion(&step->expansion, task); break;
    case TD_COPY: td_copy(&step->copy, task); break;
    case TD_LOOKUP: td_lookup(&step->lookup, task); break;
    case TD_PAIR_LOOKUP: td_pair_lookup(&step->pair_lookup, task); break;
    case TD_LINEAR: td_linear(&step->linear, task); break;
    case TD_PAIR_PRODUCT: td_pair_product(&step->pair_product, task); break;
    case TD_ARITHMETIC: td_arithmetic(&step->arithmetic, task); break;
    case TD_QUANTIZE: td_quantize(&step->quantize, task); break;
    case TD_DEQUANTIZE: td_dequantize(&step->dequantize, task); break;
    case TD_RESCALE: td_rescale(&step->rescale, task); break;
    case TD_POOL: td_pool(&step->pool, task); break;
    case TD_SUM: td_sum(&step->sum, task); break;
    case TD_ARG_EXTREME: td_arg_extreme(&step->arg_extreme, task); break;
    case TD_SOFTMAX: td_softmax(&step->softmax, task); break;
    case TD_RESIZE: td_resize(&step->resize, task); break;
    case TD_DETECTION: td_detection(&step->detection, task); break;
    case TD_MATMUL: td_matmul(&step->matmul, task); break;
    case TD_FLOAT_MAP: td_float_map(&step->float_map, task); break;
    case TD_INTEGER_MAP: td_integer_map(&step->integer_map, task); break;
    case TD_CAST: td_cast(&step->cast, task); break;
    case TD_FLOAT_FOLD: td_float_fold(&step->float_fold, task); break;
    case TD_INTEGER_FOLD: td_integer_fold(&step->integer_fold, task); break;
    case TD_FLOAT_PRODUCT: td_float_product(&step->float_product, task); break;
    case TD_FLOAT_SOFTMAX: td_float_softmax(&step->float_softmax, task); break;
    case TD_GATHER: td_gather(&step->gather, task); break;
    case TD_SELECT: td_select(&step->select, task); break;
    case TD_TOP_K: td_top_k(&step->top_k, task); break;
    }
}

void td_run_tasks(const struct td_job *job, const struct td_step *step, uint32_t own_from, uint32_t begin,
                  uint32_t end, uint32_t thread) {
    struct td_task task = {
        .count = step->tasks,
        .own_from = own_from,
        .buffers = job->buffers,
        .failure = job->failure,
        .scratch = job->scratch[thread],
        .kernels = td_kernels_of(step->instruction_set),
    };
    for (task.index = begin; task.index < end; task.index++) run_task(step, &task);
}

double td_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void td_time_step(const struct td_job *job, uint32_t step, double *since) {
    if (!job->seconds) return;
    double now = td_now();
    job->seconds[step] = now - *since;
    *since = now;
}

void td_run(const struct td_job *job) {
    if (job->team) {
        td_team_run(job);
        return;
    }
    double since = job->seconds ? td_now() : 0;
    for (uint32_t index = 0; index < job->step_count; index++) {
        td_run_tasks(job, &job->steps[index], 0, 0, job->steps[index].tasks, 0);
        td_time_step(job, index, &since);
    }
}
