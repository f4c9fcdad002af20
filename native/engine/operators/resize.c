/* Resizing, one output row at a time: weigh the two input rows once, then blend their columns. */
#include <string.h>

#include "task.h"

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

static struct td_blend blend_of(const struct td_resize *s, struct row row, void *scratch) {
    return (struct td_blend){row.columns, s->output_width, s->channels, s->offset, scratch, row.output};
}

static void bilinear_float(const struct td_resize *s, struct row row, const struct td_task *task) {
    const size_t length = (size_t)s->width * s->channels, padded = length + TD_BLEND_BLOCK;
    float *restrict above = task->scratch, *restrict below = above + padded;
    for (size_t i = 0; i < length; i++) {
        above[i] = (float)(load_element(row.above, i, s->type) + s->offset) * (1 - row.sample.fraction);
        below[i] = (float)(load_element(row.below, i, s->type) + s->offset) * row.sample.fraction;
    }
    for (size_t i = length; i < padded; i++) above[i] = below[i] = 0;
    const struct td_blend blend = blend_of(s, row, below + padded);
    task->kernels->blend_floats(&blend, above, below);
}

static void bilinear_fixed(const struct td_resize *s, struct row row, const struct td_task *task) {
    const size_t channels = s->channels, length = s->width * channels;
    const int16_t lower = (int16_t)row.sample.fixed, upper = (int16_t)(1024 - lower);
    int32_t *restrict line = task->scratch;
    for (size_t i = 0; i < length; i++) {
        line[i] = (int16_t)load_element(row.above, i, s->type) * upper +
                  (int16_t)load_element(row.below, i, s->type) * lower + s->offset * 1024;
    }
    if (s->type != TD_INT16) {
        memset(line + length, 0, TD_BLEND_BLOCK * sizeof *line);
        const struct td_blend blend = blend_of(s, row, line + length + TD_BLEND_BLOCK);
        task->kernels->blend_integers(&blend, line);
        return;
    }
    int16_t *restrict output = (int16_t *)row.output;
    for (int32_t x = 0; x < s->output_width; x++, output += channels) {
        const int32_t *left = line + row.columns[x].lower * channels,
                      *right = line + row.columns[x].upper * channels;
        for (size_t c = 0; c < channels; c++) {
            int64_t sum =
                (int64_t)left[c] * (1024 - row.columns[x].fixed) + (int64_t)right[c] * row.columns[x].fixed;
            output[c] = (int16_t)((sum + (1 << 19) - (sum < 0)) >> 20);
        }
    }
}

void td_resize(const struct td_resize *step, const struct td_task *task) {
    const struct td_resize s = *step;
    const size_t pixel_bytes = s.channels * type_bytes(s.type), row_bytes = s.width * pixel_bytes;
    const size_t image = task->index / s.output_height;
    const uint8_t *input = (const uint8_t *)locate(task, s.input) + image * s.height * row_bytes;
    const struct td_sample sample =
        ((const struct td_sample *)locate(task, s.rows))[task->index % s.output_height];
    const struct row row = {
        .above = input + sample.lower * row_bytes,
        .below = input + sample.upper * row_bytes,
        .sample = sample,
        .columns = locate(task, s.columns),
        .output = (uint8_t *)locate(task, s.output) + (size_t)task->index * s.output_width * pixel_bytes,
    };
    switch (s.interpolation) {
    case TD_NEAREST: nearest(&s, row); break;
    case TD_BILINEAR_FLOAT: bilinear_float(&s, row, task); break;
    default: bilinear_fixed(&s, row, task); break;
    }
}
