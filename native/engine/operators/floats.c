/* Operators on floats: how their work is cut into runs for the kernels. */
#include "walk.h"

enum {
    REPEATED = 256,   /* Elements at a time, where an operand is one number. */
    PRODUCT_ROWS = 96 /* Rows that stay in the cache while the columns of the weights go by. */
};

/* `count` elements of an operand, as an array. */
TD_INLINE const float *as_array(const uint8_t *operand, ptrdiff_t stride, ptrdiff_t done, ptrdiff_t count,
                                float *copies) {
    if (stride) return (const float *)operand + done;
    for (ptrdiff_t i = 0; i < count && !done; i++) copies[i] = *(const float *)operand;
    return copies;
}

void td_float_map(const struct td_float_map *step, const struct td_task *task) {
    const uint8_t *first = locate(task, step->first), *second = locate(task, step->second);
    uint8_t *output = locate(task, step->output);
    const ptrdiff_t first_stride = step->loops.first[INNER], second_stride = step->loops.second[INNER];
    _Alignas(64) float copies[2][REPEATED];
    for (struct walk walk = first_run(&step->loops, task); walk.count; next_run(&walk)) {
        for (ptrdiff_t done = 0, count; done < walk.count; done += count) {
            count = first_stride && second_stride ? walk.count : clamp64(walk.count - done, 1, REPEATED);
            task->kernels->floats->map(step, as_array(first + walk.first, first_stride, done, count, copies[0]),
                                       as_array(second + walk.second, second_stride, done, count, copies[1]),
                                       (float *)(output + walk.output) + done, count);
        }
    }
}

TD_INLINE struct td_float_run float_run(const struct walk *walk, const uint8_t *input, const uint8_t *weights,
                                        uint8_t *output) {
    return (struct td_float_run){
        .input = input + walk->first,
        .weights = weights ? weights + walk->second : NULL,
        .output = output + walk->output,
        .count = walk->count,
        .input_stride = walk->loops->first[INNER],
        .weight_stride = walk->loops->second[INNER],
        .output_stride = walk->loops->output[INNER],
    };
}

void td_float_fold(const struct td_fold *step, const struct td_task *task) {
    const uint8_t *weights = step->weight_step ? locate(task, step->weights) : NULL;
    for (struct walk walk = first_run(&step->loops, task); walk.count; next_run(&walk)) {
        const struct td_float_run run =
            float_run(&walk, locate(task, step->input), weights, locate(task, step->output));
        task->kernels->floats->fold(step, &run);
    }
}

void td_float_product(const struct td_float_product *step, const struct td_task *task) {
    for (struct walk walk = first_run(&step->loops, task); walk.count; next_run(&walk)) {
        const struct td_float_run all =
            float_run(&walk, locate(task, step->input), locate(task, step->weights), locate(task, step->output));
        const ptrdiff_t together = all.weight_stride ? 1 : PRODUCT_ROWS;
        for (ptrdiff_t row = 0; row < all.count; row += together) {
            struct td_float_run run = all;
            run.input += row * all.input_stride;
            run.weights += row * all.weight_stride;
            run.output += row * all.output_stride;
            run.count = clamp64(all.count - row, 1, together);
            task->kernels->floats->multiply(step, locate(task, step->bias), &run);
        }
    }
}

void td_float_softmax(const struct td_float_softmax *step, const struct td_task *task) {
    const struct td_span span = share(task, step->rows);
    const size_t start = span.begin * step->size;
    task->kernels->floats->softmax(step, (const float *)locate(task, step->input) + start,
                                   (float *)locate(task, step->output) + start, span.end - span.begin,
                                   task->scratch);
}
