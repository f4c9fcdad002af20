/* Operators whose every output element depends on one element of each input. */
#include <string.h>

#include "walk.h"

TD_INLINE void look_up(const uint8_t *table, const void *input, uint8_t *output, struct td_span span,
                       const bool wide_input, const size_t bytes) {
    TD_UNROLL_BY(4) for (size_t i = span.begin; i < span.end; i++) {
        size_t index = wide_input ? ((const uint16_t *)input)[i] : ((const uint8_t *)input)[i];
        memcpy(output + i * bytes, table + index * bytes, bytes);
    }
}

void td_lookup(const struct td_lookup *step, const struct td_task *task) {
    const uint8_t *table = locate(task, step->table), *input = locate(task, step->input);
    uint8_t *output = locate(task, step->output);
    const struct td_span span = share(task, step->count);
    const bool wide_input = step->input_bytes == 2;
    if (step->output_bytes == 2) {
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
        TD_UNROLL_BY(4) for (ptrdiff_t i = 0; i < walk.count; i++) {
            output[i] = table[256 * first[i * first_stride] + second[i * second_stride]];
        }
    }
}

void td_linear(const struct td_linear *step, const struct td_task *task) {
    const uint8_t *first = locate(task, step->first), *second = locate(task, step->second);
    uint8_t *output = locate(task, step->output);
    for (struct walk walk = first_run(&step->loops, task); walk.count; next_run(&walk)) {
        task->kernels->linear(step, first + walk.first, second + walk.second, output + walk.output,
                              walk.count);
    }
}

void td_pair_product(const struct td_pair_product *step, const struct td_task *task) {
    const uint8_t *first = locate(task, step->first), *second = locate(task, step->second);
    uint8_t *output = locate(task, step->output);
    for (struct walk walk = first_run(&step->loops, task); walk.count; next_run(&walk)) {
        task->kernels->multiply_pairs(step, locate(task, step->scales), first + walk.first,
                                      second + walk.second, output + walk.output, walk.count);
    }
}

TD_INLINE int32_t combine(const struct td_arithmetic *step, int32_t first, int32_t second) {
    if (step->function == TD_MULTIPLY) return first * second;
    first = scale_twice(first * (1 << step->headroom), step->first_scale);
    second = scale_twice(second * (1 << step->headroom), step->second_scale);
    return step->function == TD_ADD ? first + second : first - second;
}

void td_arithmetic(const struct td_arithmetic *step, const struct td_task *task) {
    const int16_t *firsts = locate(task, step->first), *seconds = locate(task, step->second);
    int16_t *outputs = locate(task, step->output);
    const ptrdiff_t first_stride = step->loops.first[INNER] / 2,
                    second_stride = step->loops.second[INNER] / 2;
    for (struct walk walk = first_run(&step->loops, task); walk.count; next_run(&walk)) {
        const int16_t *first = firsts + walk.first / 2, *second = seconds + walk.second / 2;
        int16_t *output = outputs + walk.output / 2;
        for (ptrdiff_t i = 0; i < walk.count; i++) {
            int32_t value = combine(step, first[i * first_stride], second[i * second_stride]);
            output[i] = (int16_t)clamp64(scale_twice(value, step->output_scale), step->low, step->high);
        }
    }
}

void td_quantize(const struct td_quantize *step, const struct td_task *task) {
    const struct td_span span = share(task, step->count);
    task->kernels->quantize((const float *)locate(task, step->input) + span.begin,
                            (uint8_t *)locate(task, step->output) + span.begin * step->range.output_bytes,
                            span.end - span.begin, step);
}

void td_dequantize(const struct td_dequantize *step, const struct td_task *task) {
    const struct td_span span = share(task, step->count);
    task->kernels->dequantize((const uint8_t *)locate(task, step->input) +
                                  span.begin * type_bytes(step->type),
                              (float *)locate(task, step->output) + span.begin, span.end - span.begin,
                              step->type, step->zero_point, step->scale);
}

static void rescale_reals(const struct td_rescale *s, const struct td_task *task) {
    const int32_t *input = locate(task, s->input), *upper = locate(task, s->upper);
    const double *biases = locate(task, s->channels);
    uint8_t *output = locate(task, s->output);
    const struct td_span span = share(task, s->rows);
    const size_t count = s->channel_count;
    for (size_t at = span.begin * count; at < span.end * count; at += count) {
        task->kernels->scale_reals(input + at, s->has_upper ? upper + at : NULL, biases, biases + count,
                                   output + at * s->range.output_bytes, count, s->range);
    }
}

static void rescale_even(const struct td_rescale *s, const struct td_task *task) {
    const int32_t *input = locate(task, s->input), *upper = locate(task, s->upper);
    const double *biases = locate(task, s->channels), *factors = biases + s->channel_count;
    void *output = locate(task, s->output);
    const struct td_span span = share(task, s->rows);
    for (size_t row = span.begin, i = span.begin * s->channel_count; row < span.end; row++) {
        for (int32_t channel = 0; channel < s->channel_count; channel++, i++) {
            const double sum = input[i] + (s->has_upper ? 256.0 * upper[i] : 0) + biases[channel];
            store_in_range(output, i, scale_even((float)sum, (float)factors[channel]), s->range);
        }
    }
}

TD_INLINE void rescale_rows(const struct td_rescale *s, const struct td_task *task, const bool wide) {
    const int32_t *input = locate(task, s->input), *upper = locate(task, s->upper);
    const struct td_channel *channels = locate(task, s->channels);
    void *output = locate(task, s->output);
    const struct td_span span = share(task, s->rows);
    for (size_t row = span.begin, i = span.begin * s->channel_count; row < span.end; row++) {
        for (const struct td_channel *channel = channels; channel < channels + s->channel_count;
             channel++, i++) {
            int64_t sum = input[i] + (s->has_upper ? 256 * (int64_t)upper[i] : 0) + channel->bias;
            int64_t scaled =
                wide ? scale_wide(sum, channel->scale) : scale_twice((int32_t)sum, channel->scale);
            store_in_range(output, i, scaled, s->range);
        }
    }
}

void td_rescale(const struct td_rescale *step, const struct td_task *task) {
    const struct td_rescale s = *step;
    switch (s.rounding) {
    case TD_ROUND_REAL: rescale_reals(&s, task); break;
    case TD_ROUND_EVEN: rescale_even(&s, task); break;
    case TD_ROUND_WIDE: rescale_rows(&s, task, true); break;
    default: rescale_rows(&s, task, false); break;
    }
}
