/* Resizing, one output row at a time: weigh the two input rows once, then blend their columns. */
#include <string.h>

#include "task.h"

enum { BLOCK = 8 }; /* Channels are blended this many at a time. Scratch rows have that much slack. */

struct row {
    const uint8_t *above, *below;
    struct td_sample sample;
    const struct td_sample *columns;
    uint8_t *output;
};

static void nearest(const struct td_resize *s, struct row row) {
    const size_t bytes = s->channels * type_bytes(s->type);
    for (int32_t x = 0; x < s->output_width; x++) {
        memmove(row.output + x * bytes, row.above + row.columns[x].lower * bytes, bytes);
    }
}

/* The reference blends uint8 in floating point, so the order of these operations is part of the result. */
static void bilinear_float(const struct td_resize *s, struct row row, float *scratch) {
    const size_t channels = s->channels, length = s->width * channels;
    float *restrict above = scratch, *restrict below = above + length + BLOCK;
    float *restrict blended = below + length + BLOCK;
    for (size_t i = 0; i < length; i++) {
        above[i] = (float)(load_element(row.above, i, s->type) + s->offset) * (1 - row.sample.fraction);
        below[i] = (float)(load_element(row.below, i, s->type) + s->offset) * row.sample.fraction;
    }
    for (size_t i = length; i < length + BLOCK; i++) above[i] = below[i] = 0;
    for (int32_t x = 0; x < s->output_width; x++) {
        const size_t left = row.columns[x].lower * channels, right = row.columns[x].upper * channels;
        const float near = 1 - row.columns[x].fraction, far = row.columns[x].fraction;
        for (size_t c = 0; c < channels; c += BLOCK) {
            float block[BLOCK];
            TD_UNROLL for (size_t i = 0; i < BLOCK; i++) {
                block[i] = above[left + c + i] * near + below[left + c + i] * near + above[right + c + i] * far +
                           below[right + c + i] * far + 0.5f;
            }
            memcpy(blended + x * channels + c, block, sizeof block);
        }
    }
    uint8_t *restrict output = row.output;
    for (size_t i = 0; i < s->output_width * channels; i++) output[i] = (uint8_t)((int32_t)blended[i] - s->offset);
}

static void bilinear_fixed(const struct td_resize *s, struct row row, int32_t *restrict line) {
    const size_t channels = s->channels;
    for (size_t i = 0; i < s->width * channels; i++) {
        line[i] = load_element(row.above, i, s->type) * (1024 - row.sample.fixed) +
                  load_element(row.below, i, s->type) * row.sample.fixed + s->offset * 1024;
    }
    for (int32_t x = 0; x < s->output_width; x++) {
        const int32_t *left = line + row.columns[x].lower * channels, *right = line + row.columns[x].upper * channels;
        const int32_t far = row.columns[x].fixed, near = 1024 - far;
        if (s->type == TD_INT16) {
            int16_t *restrict output = (int16_t *)row.output + x * channels;
            for (size_t c = 0; c < channels; c++) {
                int64_t sum = (int64_t)left[c] * near + (int64_t)right[c] * far;
                output[c] = (int16_t)((sum + (1 << 19) - (sum < 0)) >> 20);
            }
        } else {
            uint8_t *restrict output = row.output + x * channels;
            for (size_t c = 0; c < channels; c++) {
                int32_t sum = left[c] * near + right[c] * far;
                output[c] = (uint8_t)(((sum + (1 << 19) - (sum < 0)) >> 20) - s->offset);
            }
        }
    }
}

void td_resize(const struct td_resize *step, const struct td_task *task) {
    const struct td_resize s = *step;
    const size_t pixel_bytes = s.channels * type_bytes(s.type), row_bytes = s.width * pixel_bytes;
    const size_t image = task->index / s.output_height;
    const uint8_t *input = (const uint8_t *)locate(task, s.input) + image * s.height * row_bytes;
    const struct td_sample sample = ((const struct td_sample *)locate(task, s.rows))[task->index % s.output_height];
    const struct row row = {
        .above = input + sample.lower * row_bytes,
        .below = input + sample.upper * row_bytes,
        .sample = sample,
        .columns = locate(task, s.columns),
        .output = (uint8_t *)locate(task, s.output) + (size_t)task->index * s.output_width * pixel_bytes,
    };
    switch (s.interpolation) {
    case TD_NEAREST: nearest(&s, row); break;
    case TD_BILINEAR_FLOAT: bilinear_float(&s, row, task->scratch); break;
    default: bilinear_fixed(&s, row, task->scratch); break;
    }
}
