/* Operators that fold many elements into one: pooling, sums, arg max, softmax. */
#include <string.h>

#include "task.h"

/* The input rows under a row of a pooling's output. */
struct covered {
    const uint8_t *input;
    size_t count, row_bytes;
};

static void average(const struct td_pool *step, const struct td_task *task, struct covered rows,
                    uint8_t *output) {
    const struct td_window *window = &step->window;
    const struct td_range range = step->range;
    const size_t channels = window->channels, pixel_bytes = channels * range.output_bytes;
    int32_t *restrict sums = task->scratch;
    for (int32_t column = 0; column < window->output_width; column++, output += pixel_bytes) {
        const int32_t x = column * window->stride_x - window->pad_left;
        const int32_t left = max32(x, 0), width = min32(x + window->kernel_width, window->width) - left;
        const size_t joined = width == window->width ? rows.count : 1;
        memset(sums, 0, channels * sizeof *sums);
        for (size_t y = 0; y < rows.count; y += joined) {
            const uint8_t *input = rows.input + y * rows.row_bytes + left * pixel_bytes;
            task->kernels->add_rows(sums, input, joined * width, channels, step->type);
        }
        const int32_t count = (int32_t)rows.count * width, offset = step->offset * count;
        for (size_t i = 0; i < channels; i++) {
            int32_t sum = sums[i] + offset;
            /* Exact for 32-bit operands and, unlike integer division, vectorized. */
            sum = (int32_t)((double)(sum + (sum > 0 ? count / 2 : -(count / 2))) / count);
            store_element(output, i, min32(max32(sum + range.zero_point, range.low), range.high),
                          range.output_bytes);
        }
    }
}

/* Bytes are compared as unsigned, the one order for which every baseline has a vector maximum. */
TD_INLINE void keep_larger(void *kept, const void *others, size_t i, uint8_t flip, const size_t bytes) {
    if (bytes == 1) {
        const uint8_t a = ((uint8_t *)kept)[i], b = ((const uint8_t *)others)[i] ^ flip;
        ((uint8_t *)kept)[i] = a > b ? a : b;
    } else {
        const int16_t a = ((int16_t *)kept)[i], b = ((const int16_t *)others)[i];
        ((int16_t *)kept)[i] = a > b ? a : b;
    }
}

/* The maximum down the rows goes into a padded line, and that along the line into another. Both lie in
 * scratch memory, where whole blocks may run over a pixel's end. Starting from the lower limit also clamps to
 * it. */
TD_INLINE void maximum(const struct td_pool *step, struct covered rows, uint8_t *restrict line,
                       uint8_t *restrict output, const size_t bytes) {
    enum { BLOCK = 16 };
    const struct td_window w = step->window;
    const uint8_t flip = step->type == TD_INT8 ? 0x80 : 0;
    const int32_t low = step->range.low ^ flip, high = step->range.high ^ flip;
    const size_t pixel = w.channels * bytes, padded = (size_t)(w.width + w.kernel_width) * pixel + BLOCK;
    const size_t length = rows.row_bytes / bytes, lanes = BLOCK / bytes;
    uint8_t *inside = line + w.pad_left * pixel, *pooled = line + padded;
    for (size_t i = 0; i < padded / bytes; i++) store_element(line, i, low, bytes);
    for (const uint8_t *input = rows.input; rows.count; rows.count--, input += rows.row_bytes) {
        for (size_t i = 0; i < length; i++) keep_larger(inside, input, i, flip, bytes);
    }
    for (size_t x = 0; x < (size_t)w.output_width; x++) {
        for (size_t at = 0; at < pixel; at += BLOCK) {
            const uint8_t *tap = line + x * w.stride_x * pixel + at;
            int16_t block[BLOCK / 2];
            memcpy(block, tap, BLOCK);
            for (int32_t k = 1; k < w.kernel_width; k++) {
                tap += pixel;
    TD_VECTOR_LOOP for (size_t i = 0; i < lanes; i++) keep_larger(block, tap, i, 0, bytes);
            }
            memcpy(pooled + x * pixel + at, block, BLOCK);
        }
    }
    for (size_t i = 0; i < w.output_width * pixel / bytes; i++) {
        if (bytes == 1) {
            output[i] = (pooled[i] < (uint8_t)high ? pooled[i] : (uint8_t)high) ^ flip;
        } else {
            ((int16_t *)output)[i] = (int16_t)min32(((int16_t *)pooled)[i], high);
        }
    }
}

void td_pool(const struct td_pool *step, const struct td_task *task) {
    const struct td_window *window = &step->window;
    const size_t pixel_bytes = window->channels * type_bytes(step->type),
                 row_bytes = window->width * pixel_bytes;
    const size_t image = task->index / window->output_height;
    const int32_t y = (int32_t)(task->index % window->output_height) * window->stride_y - window->pad_top;
    const int32_t top = max32(y, 0), bottom = min32(y + window->kernel_height, window->height);
    const uint8_t *input =
        (const uint8_t *)locate(task, step->input) + (image * window->height + top) * row_bytes;
    const struct covered rows = {input, bottom - top, row_bytes};
    void *output =
        (uint8_t *)locate(task, step->output) + (size_t)task->index * window->output_width * pixel_bytes;
    if (step->average) {
        average(step, task, rows, output);
    } else if (step->type == TD_INT16) {
        maximum(step, rows, task->scratch, output, 2);
    } else {
        maximum(step, rows, task->scratch, output, 1);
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
        task->kernels->add_rows(sums, input, size, inner, type);
    }
}

typedef int16_t keys __attribute__((vector_size(16)));
typedef uint8_t key_bytes __attribute__((vector_size(8)));

/* Of 8 to 256 adjacent bytes, made signed by `flip`. Each becomes a key with its index, inverted, in the
 * lower half, so that one maximum finds both. The last eight may overlap the others. */
TD_INLINE size_t first_largest(const uint8_t *bytes, size_t count, uint8_t flip) {
    int16_t best[8];
    for (int i = 0; i < 8; i++) best[i] = INT16_MIN;
    for (size_t next = 0; next < count; next += 8) {
        const size_t start = next + 8 <= count ? next : count - 8;
        key_bytes block;
        memcpy(&block, bytes + start, sizeof block);
        const keys indices = (keys){0, 1, 2, 3, 4, 5, 6, 7} + (int16_t)start;
        const keys marked =
            (__builtin_convertvector(block, keys) << 8 | indices) ^ (int16_t)(flip << 8 | 255);
        for (int i = 0; i < 8; i++) best[i] = marked[i] > best[i] ? marked[i] : best[i];
    }
    int16_t top = INT16_MIN;
    TD_VECTOR_LOOP for (int i = 0; i < 8; i++) top = best[i] > top ? best[i] : top;
    return 255 - (top & 255);
}

TD_INLINE size_t first_extreme(const void *input, size_t size, size_t stride, bool smallest,
                               const int32_t type) {
    const int32_t invert = smallest ? -1 : 0;
    if (type != TD_INT16 && stride == 1 && size >= 8 && size <= 256) {
        return first_largest(input, size, (uint8_t)((type == TD_UINT8 ? 0x80 : 0) ^ invert));
    }
    int64_t best = INT64_MIN;
    for (size_t i = 0; i < size; i++) {
        int64_t key = (load_element(input, i * stride, type) ^ invert) * (INT64_C(1) << 32) +
                      (UINT32_MAX - (uint32_t)i);
        best = key > best ? key : best;
    }
    return UINT32_MAX - (uint32_t)best;
}

TD_INLINE void find_extremes(const struct td_reduce *s, const void *input, void *output, struct td_span span,
                             const int32_t type) {
    const size_t size = s->size, inner = s->inner;
    for (size_t outer = span.begin; outer < span.end; outer++) {
        for (size_t lane = 0; lane < inner; lane++) {
            const uint8_t *first = (const uint8_t *)input + (outer * size * inner + lane) * type_bytes(type);
            const size_t where = first_extreme(first, size, inner, s->smallest, type);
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

/* Each element is read once, so that the maximum stays the maximum whatever the client writes. */
static void softmax8(const struct td_softmax *s, const struct td_task *task) {
    const struct td_span span = share(task, s->rows);
    const size_t size = s->size, most = clamp64(TD_SOFTMAX_BLOCK / s->size, 1, TD_SOFTMAX_ROWS);
    const uint8_t flip = s->type == TD_INT8 ? 0x80 : 0;
    uint8_t *restrict bytes = (uint8_t *)task->scratch + most * size * sizeof(uint32_t);
    for (size_t row = span.begin; row < span.end; row += most) {
        const size_t rows = span.end - row < most ? span.end - row : most;
        const uint8_t *input = (const uint8_t *)locate(task, s->input) + row * size;
        for (size_t i = 0; i < rows * size; i++) bytes[i] = input[i] ^ flip;
        task->kernels->softmax_bytes(&(struct td_softmax_block){
            .bytes = bytes,
            .rows = rows,
            .size = size,
            .exponentials = locate(task, s->exponentials),
            .scratch = task->scratch,
            .output = (uint8_t *)locate(task, s->output) + row * size * s->range.output_bytes,
            .range = s->range,
        });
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
    if (s.type != TD_INT16) {
        softmax8(&s, task);
        return;
    }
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
        softmax16(&s, locate(task, s.exponentials), locate(task, s.reciprocals), row, output);
    }
}
