/* Operators whose every output element depends on one element of each input. */
#include <math.h>
#include <string.h>

#include "task.h"

enum { INNER = 5 };

/* A task's way through nested loops, one run of the innermost at a time. */
struct walk {
    const struct td_loops *loops;
    int32_t position[INNER + 1];
    size_t remaining;
    ptrdiff_t first, second, output; /* The current run's offsets. */
    ptrdiff_t count;                 /* Its length, or 0 after the last. */
};

TD_INLINE void move(struct walk *walk, int axis, int32_t steps) {
    walk->position[axis] += steps;
    walk->first += (ptrdiff_t)steps * walk->loops->first[axis];
    walk->second += (ptrdiff_t)steps * walk->loops->second[axis];
    walk->output += (ptrdiff_t)steps * walk->loops->output[axis];
}

TD_INLINE void measure_run(struct walk *walk) {
    size_t rest = (size_t)(walk->loops->sizes[INNER] - walk->position[INNER]);
    walk->count = (ptrdiff_t)(rest < walk->remaining ? rest : walk->remaining);
}

TD_INLINE struct walk first_run(const struct td_loops *loops, const struct td_task *task) {
    size_t total = 1;
    for (int axis = 0; axis <= INNER; axis++) total *= loops->sizes[axis];
    struct td_span span = share(task, total);
    struct walk walk = {.loops = loops, .remaining = span.end - span.begin};
    for (int axis = INNER; span.begin; span.begin /= loops->sizes[axis--]) {
        move(&walk, axis, (int32_t)(span.begin % loops->sizes[axis]));
    }
    measure_run(&walk);
    return walk;
}

TD_INLINE void next_run(struct walk *walk) {
    walk->remaining -= walk->count;
    for (int axis = INNER; axis > 0; axis--) {
        move(walk, axis, -walk->position[axis]);
        move(walk, axis - 1, 1);
        if (walk->position[axis - 1] < walk->loops->sizes[axis - 1]) break;
    }
    measure_run(walk);
}

TD_INLINE void copy_run(uint8_t *output, ptrdiff_t output_stride, const uint8_t *input, ptrdiff_t input_stride,
                        ptrdiff_t count, const size_t bytes) {
    for (ptrdiff_t i = 0; i < count; i++) memcpy(output + i * output_stride, input + i * input_stride, bytes);
}

void td_copy(const struct td_copy *step, const struct td_task *task) {
    const uint8_t *inputs = locate(task, step->first);
    uint8_t *outputs = locate(task, step->output);
    const ptrdiff_t from = step->loops.first[INNER], to = step->loops.output[INNER], bytes = step->element_bytes;
    const uint8_t flip = step->flip;
    for (struct walk walk = first_run(&step->loops, task); walk.count; next_run(&walk)) {
        const uint8_t *input = inputs + walk.first;
        uint8_t *output = outputs + walk.output;
        if (from == bytes && to == bytes && !flip) {
            memmove(output, input, walk.count * bytes); /* A client may bind one buffer at both ends. */
        } else if (bytes == 1 && from == 0 && to == 1) {
            memset(output, *input ^ flip, walk.count);
        } else if (bytes == 1 && from == 1 && to == 1) {
            for (ptrdiff_t i = 0; i < walk.count; i++) output[i] = input[i] ^ flip;
        } else if (bytes == 1) {
            TD_UNROLL for (ptrdiff_t i = 0; i < walk.count; i++) output[i * to] = input[i * from] ^ flip;
        } else if (bytes == 2) {
            copy_run(output, to, input, from, walk.count, 2);
        } else if (bytes == 4) {
            copy_run(output, to, input, from, walk.count, 4);
        } else {
            copy_run(output, to, input, from, walk.count, 8);
        }
    }
}

TD_INLINE void look_up(const uint8_t *table, const void *input, uint8_t *output, struct td_span span,
                       const bool wide_input, const size_t bytes) {
    _Pragma("GCC unroll 4") for (size_t i = span.begin; i < span.end; i++) {
        size_t index = wide_input ? ((const uint16_t *)input)[i] : ((const uint8_t *)input)[i];
        memcpy(output + i * bytes, table + index * bytes, bytes);
    }
}

void td_lookup(const struct td_lookup *step, const struct td_task *task) {
    const uint8_t *table = locate(task, step->table), *input = locate(task, step->input);
    uint8_t *output = locate(task, step->output);
    const struct td_span span = share(task, step->count);
    const bool wide_input = step->input_bytes == 2;
    if (step->output_bytes == 4) {
        look_up(table, input, output, span, wide_input, 4);
    } else if (step->output_bytes == 2) {
        look_up(table, input, output, span, wide_input, 2);
    } else if (wide_input) {
        look_up(table, input, output, span, true, 1);
    } else {
        task->kernels->lookup(table, input + span.begin, output + span.begin, span.end - span.begin);
    }
}

void td_pair_lookup(const struct td_pair_lookup *step, const struct td_task *task) {
    const uint8_t *table = locate(task, step->table);
    const uint8_t *firsts = locate(task, step->first), *seconds = locate(task, step->second);
    uint8_t *outputs = locate(task, step->output);
    const ptrdiff_t first_stride = step->loops.first[INNER], second_stride = step->loops.second[INNER];
    for (struct walk walk = first_run(&step->loops, task); walk.count; next_run(&walk)) {
        const uint8_t *first = firsts + walk.first, *second = seconds + walk.second;
        uint8_t *output = outputs + walk.output;
        _Pragma("GCC unroll 4") for (ptrdiff_t i = 0; i < walk.count; i++) {
            output[i] = table[256 * first[i * first_stride] + second[i * second_stride]];
        }
    }
}

void td_linear(const struct td_linear *step, const struct td_task *task) {
    const uint8_t *first = locate(task, step->first), *second = locate(task, step->second);
    uint8_t *output = locate(task, step->output);
    for (struct walk walk = first_run(&step->loops, task); walk.count; next_run(&walk)) {
        task->kernels->linear(step, first + walk.first, second + walk.second, output + walk.output, walk.count);
    }
}

TD_INLINE int32_t combine(const struct td_arithmetic *step, int32_t first, int32_t second) {
    if (step->operation == TD_MULTIPLY) return first * second;
    first = scale_twice(first * (1 << step->headroom), step->first_scale);
    second = scale_twice(second * (1 << step->headroom), step->second_scale);
    return step->operation == TD_ADD ? first + second : first - second;
}

void td_arithmetic(const struct td_arithmetic *step, const struct td_task *task) {
    const int16_t *firsts = locate(task, step->first), *seconds = locate(task, step->second);
    int16_t *outputs = locate(task, step->output);
    const ptrdiff_t first_stride = step->loops.first[INNER] / 2, second_stride = step->loops.second[INNER] / 2;
    for (struct walk walk = first_run(&step->loops, task); walk.count; next_run(&walk)) {
        const int16_t *first = firsts + walk.first / 2, *second = seconds + walk.second / 2;
        int16_t *output = outputs + walk.output / 2;
        for (ptrdiff_t i = 0; i < walk.count; i++) {
            int32_t value = combine(step, first[i * first_stride], second[i * second_stride]);
            output[i] = (int16_t)clamp64(scale_twice(value, step->output_scale), step->low, step->high);
        }
    }
}

/* The nearest integer, ties away from zero, for results that will be clamped to 16 bits. NaN counts as least. */
TD_INLINE int32_t round_bounded(double x) {
    const double bound = 1 << 20;
    x = x > -bound ? x : -bound;
    x = x < bound ? x : bound;
    int32_t whole = (int32_t)x;
    return whole + (int32_t)(2 * (x - whole));
}

void td_quantize(const struct td_quantize *step, const struct td_task *task) {
    const struct td_quantize s = *step;
    const float *input = locate(task, s.input);
    void *output = locate(task, s.output);
    const struct td_span span = share(task, s.count);
    for (size_t i = span.begin; i < span.end; i++) store_in_range(output, i, round_bounded(input[i] / s.scale), s.range);
}

void td_rescale(const struct td_rescale *step, const struct td_task *task) {
    const struct td_rescale s = *step;
    const int32_t *input = locate(task, s.input), *upper = locate(task, s.upper);
    const struct td_channel *channels = locate(task, s.channels);
    void *output = locate(task, s.output);
    const struct td_span span = share(task, s.rows);
    for (size_t row = span.begin, i = span.begin * s.channel_count; row < span.end; row++) {
        for (const struct td_channel *channel = channels; channel < channels + s.channel_count; channel++, i++) {
            int64_t sum = input[i] + (s.has_upper ? 256 * (int64_t)upper[i] : 0) + channel->bias;
            int64_t scaled = s.rounding == TD_ROUND_REAL   ? round_bounded((double)sum * channel->real)
                             : s.rounding == TD_ROUND_WIDE ? scale_wide(sum, channel->scale)
                                                           : scale_twice((int32_t)sum, channel->scale);
            store_in_range(output, i, scaled, s.range);
        }
    }
}
