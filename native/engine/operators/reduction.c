/* Operators that fold many elements into one: pooling, sums, arg max, softmax. */
#include <string.h>

#include "task.h"

static void add_elements(int32_t *restrict sums, const void *restrict input, size_t count, int32_t type) {
    for (size_t i = 0; i < count; i++) sums[i] += load_element(input, i, type);
}

/* Bytes are compared as unsigned, the one order for which every baseline has a vector maximum. */
static void keep_larger(void *restrict largest, const void *restrict input, size_t count, int32_t type) {
    if (type == TD_INT16) {
        int16_t *kept = largest;
        const int16_t *words = input;
        for (size_t i = 0; i < count; i++) kept[i] = words[i] > kept[i] ? words[i] : kept[i];
        return;
    }
    const uint8_t flip = type == TD_INT8 ? 0x80 : 0, *bytes = input;
    uint8_t *kept = largest;
    for (size_t i = 0; i < count; i++) {
        uint8_t value = bytes[i] ^ flip;
        kept[i] = value > kept[i] ? value : kept[i];
    }
}

/* The part of a window that lies inside the image. */
struct patch {
    const uint8_t *corner;
    int32_t rows, columns;
    size_t row_bytes, pixel_bytes;
};

static void average(const struct td_pool *step, struct patch patch, int32_t *sums, void *output) {
    const size_t channels = step->window.channels;
    memset(sums, 0, channels * sizeof *sums);
    for (int32_t y = 0; y < patch.rows; y++) {
        for (int32_t x = 0; x < patch.columns; x++) {
            add_elements(sums, patch.corner + y * patch.row_bytes + x * patch.pixel_bytes, channels, step->type);
        }
    }
    const struct td_range range = step->range;
    const int32_t count = patch.rows * patch.columns, offset = step->offset * count;
    for (size_t i = 0; i < channels; i++) {
        int32_t sum = sums[i] + offset;
        /* Exact for 32-bit operands and, unlike integer division, vectorized. */
        sums[i] = (int32_t)((double)(sum + (sum > 0 ? count / 2 : -(count / 2))) / count);
    }
    for (size_t i = 0; i < channels; i++) {
        store_element(output, i, min32(max32(sums[i] + range.zero_point, range.low), range.high), range.output_bytes);
    }
}

static void maximum(const struct td_pool *step, struct patch patch, void *restrict largest, void *restrict output) {
    const size_t channels = step->window.channels;
    const struct td_range range = step->range;
    const uint8_t flip = step->type == TD_INT8 ? 0x80 : 0;
    /* Starting from the lower limit is the same as clamping to it. */
    for (size_t i = 0; i < channels; i++) store_element(largest, i, range.low ^ flip, range.output_bytes);
    for (int32_t y = 0; y < patch.rows; y++) {
        for (int32_t x = 0; x < patch.columns; x++) {
            keep_larger(largest, patch.corner + y * patch.row_bytes + x * patch.pixel_bytes, channels, step->type);
        }
    }
    if (step->type == TD_INT16) {
        const int16_t *kept = largest, high = (int16_t)range.high;
        for (size_t i = 0; i < channels; i++) ((int16_t *)output)[i] = kept[i] < high ? kept[i] : high;
    } else {
        const uint8_t *kept = largest, high = (uint8_t)(range.high ^ flip);
        for (size_t i = 0; i < channels; i++) ((uint8_t *)output)[i] = (kept[i] < high ? kept[i] : high) ^ flip;
    }
}

void td_pool(const struct td_pool *step, const struct td_task *task) {
    const struct td_window *window = &step->window;
    const size_t pixel_bytes = window->channels * type_bytes(step->type), row_bytes = window->width * pixel_bytes;
    const size_t image = task->index / window->output_height;
    const int32_t y = (int32_t)(task->index % window->output_height) * window->stride_y - window->pad_top;
    const int32_t top = max32(y, 0), bottom = min32(y + window->kernel_height, window->height);
    const uint8_t *input = (const uint8_t *)locate(task, step->input) + (image * window->height + top) * row_bytes;
    uint8_t *output = (uint8_t *)locate(task, step->output) + (size_t)task->index * window->output_width * pixel_bytes;
    for (int32_t column = 0; column < window->output_width; column++, output += pixel_bytes) {
        const int32_t x = column * window->stride_x - window->pad_left;
        const int32_t left = max32(x, 0), right = min32(x + window->kernel_width, window->width);
        const struct patch patch = {input + left * pixel_bytes, bottom - top, right - left, row_bytes, pixel_bytes};
        step->average ? average(step, patch, task->scratch, output) : maximum(step, patch, task->scratch, output);
    }
}

void td_sum(const struct td_reduce *step, const struct td_task *task) {
    const size_t size = step->size, inner = step->inner, bytes = type_bytes(step->type);
    const int32_t type = step->type;
    const struct td_span span = share(task, step->outer);
    for (size_t outer = span.begin; outer < span.end; outer++) {
        const uint8_t *input = (const uint8_t *)locate(task, step->input) + outer * size * inner * bytes;
        int32_t *sums = (int32_t *)locate(task, step->output) + outer * inner;
        if (inner == 1) {
            int32_t sum = 0;
            for (size_t i = 0; i < size; i++) sum += load_element(input, i, type);
            *sums = sum;
            continue;
        }
        memset(sums, 0, inner * sizeof *sums);
        for (size_t i = 0; i < size; i++) add_elements(sums, input + i * inner * bytes, inner, type);
    }
}

TD_INLINE void find_extremes(const struct td_reduce *s, const void *input, void *output, struct td_span span,
                             const int32_t type) {
    const int32_t invert = s->smallest ? -1 : 0;
    const size_t size = s->size, inner = s->inner;
    for (size_t outer = span.begin; outer < span.end; outer++) {
        for (size_t lane = 0; lane < inner; lane++) {
            int32_t best = INT32_MIN;
            size_t where = 0;
            for (size_t i = 0, at = outer * size * inner + lane; i < size; i++, at += inner) {
                int32_t value = load_element(input, at, type) ^ invert;
                where = value > best ? i : where;
                best = max32(value, best);
            }
            if (s->output_bytes == 4) {
                ((int32_t *)output)[outer * inner + lane] = (int32_t)where;
            } else {
                ((int64_t *)output)[outer * inner + lane] = (int64_t)where;
            }
        }
    }
}

void td_arg_extreme(const struct td_reduce *step, const struct td_task *task) {
    const struct td_reduce s = *step;
    const void *input = locate(task, s.input);
    void *output = locate(task, s.output);
    switch (s.type) {
    case TD_UINT8: find_extremes(&s, input, output, share(task, s.outer), TD_UINT8); break;
    case TD_INT8: find_extremes(&s, input, output, share(task, s.outer), TD_INT8); break;
    default: find_extremes(&s, input, output, share(task, s.outer), TD_INT16); break;
    }
}

/* 1 / (1 + x) for x in [0, 1), both in Q0.31: three Newton steps in Q2.29 from 48/17 - 32/17 d. */
static int32_t reciprocal_of_one_plus(int32_t x) {
    const int32_t half_denominator = (int32_t)(((int64_t)x + INT32_MAX + 1) / 2);
    int32_t estimate = 1515870810 + multiply_high(half_denominator, -1010580540);
    for (int i = 0; i < 3; i++) {
        int32_t error = (1 << 29) - multiply_high(half_denominator, estimate);
        estimate += shift_saturating(multiply_high(estimate, error), 2);
    }
    return shift_saturating(estimate, 1);
}

/* `row` holds distances below the maximum, of which one is 0. So the sum is at least 1. */
static void softmax8(const struct td_softmax *s, const int32_t *exponentials, const int32_t *row, void *output) {
    uint64_t sum = 0; /* With 19 fractional bits. */
    for (int32_t i = 0; i < s->size; i++) sum += (uint32_t)shift_rounding(exponentials[row[i]], 12);
    const int leading_zeros = __builtin_clzll(sum);
    const int32_t reciprocal = reciprocal_of_one_plus((int32_t)((sum << leading_zeros >> 32) & INT32_MAX));
    const int shift = (44 - leading_zeros) + 31 - 8 * s->range.output_bytes;
    for (int32_t i = 0; i < s->size; i++) {
        store_in_range(output, i, shift_rounding(multiply_high(reciprocal, exponentials[row[i]]), shift), s->range);
    }
}

/* A function of an int16 from its values at every 128th. */
static int32_t interpolate(const int16_t *table, int64_t x) {
    const int32_t bounded = (int32_t)clamp64(x, INT16_MIN, INT16_MAX);
    const int16_t *entry = table + 256 + (bounded >> 7);
    return entry[0] + (((entry[1] - entry[0]) * (bounded & 127) + 64) >> 7);
}

static void softmax16(const struct td_softmax *s, const int16_t *exponentials, const int16_t *reciprocals,
                      int32_t *row, void *output) {
    uint64_t sum = 0; /* With 15 fractional bits. */
    for (int32_t i = 0; i < s->size; i++) {
        row[i] = interpolate(exponentials, (int64_t)scale_twice(-row[i], s->input_scale) + INT16_MAX);
        sum += (uint32_t)row[i];
    }
    const int shift = 63 - __builtin_clzll(sum);
    const int64_t normalized = (int64_t)((sum << (63 - shift) >> 33) + (1 << 13)) >> 14;
    const int64_t reciprocal = interpolate(reciprocals, normalized - (3 << 15));
    for (int32_t i = 0; i < s->size; i++) {
        store_in_range(output, i, (row[i] * reciprocal + (INT64_C(1) << (shift - 1))) >> shift, s->range);
    }
}

void td_softmax(const struct td_softmax *step, const struct td_task *task) {
    const struct td_softmax s = *step;
    const struct td_span span = share(task, s.rows);
    const void *input = locate(task, s.input);
    int32_t *restrict row = task->scratch;
    for (size_t start = span.begin * s.size; start < span.end * s.size; start += s.size) {
        /* Each element is read once, so that the maximum stays the maximum whatever the client writes. */
        for (int32_t i = 0; i < s.size; i++) row[i] = load_element(input, start + i, s.type);
        __asm__ volatile("" ::: "memory");
        int32_t largest = INT32_MIN;
        for (int32_t i = 0; i < s.size; i++) largest = max32(largest, row[i]);
        for (int32_t i = 0; i < s.size; i++) row[i] = largest - row[i];
        void *output = (uint8_t *)locate(task, s.output) + start * s.range.output_bytes;
        if (s.type == TD_INT16) {
            softmax16(&s, locate(task, s.exponentials), locate(task, s.reciprocals), row, output);
        } else {
            softmax8(&s, locate(task, s.exponentials), row, output);
        }
    }
}
