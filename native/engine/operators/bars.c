#include "bars.h"

#include <string.h>

/* Rows count through the whole batch. A source's pixels may have other channels between them, which are compared too. */
static bool rows_repeat(const struct td_task *task, const struct td_source *source, size_t width, size_t first,
                        size_t count, size_t distance) {
    const size_t row_bytes = width * source->pixel_stride;
    const uint8_t *rows = (const uint8_t *)locate(task, source->input) + first * row_bytes;
    return !memcmp(rows, rows - distance * row_bytes, count * row_bytes - source->pixel_stride + source->channels);
}

/* A blank input is what people time a model with, and it must take as long as a picture does. */
static bool has_a_picture(const struct td_task *task, struct layer layer, size_t distance) {
    const size_t middle = layer.window->height / 2;
    return middle >= distance &&
           !rows_repeat(task, layer.image->sources, layer.window->width, middle, distance, distance);
}

bool td_band_repeats(const struct td_task *task, struct layer layer, struct band band, int32_t distance) {
    const struct td_window *window = layer.window;
    const int32_t top = (band.first_row - distance) * window->stride_y - window->pad_top;
    const bool meets_padding = top < 0 || band.end < band.span;
    if (band.first_row < distance || meets_padding || !has_a_picture(task, layer, distance)) return false;

    const struct td_source *sources = layer.image->sources;
    for (size_t nth = 0; nth < TD_MAX_SOURCES && sources[nth].channels; nth++) {
        const size_t rows_above = (size_t)distance * window->stride_y;
        if (!rows_repeat(task, &sources[nth], window->width, band.source, band.span, rows_above)) return false;
    }
    const int32_t channels = (int32_t)layer.output_channels;
    const struct td_source residual = {layer.epilogue->sum.second, channels, channels, 0};
    return !layer.epilogue->adds ||
           rows_repeat(task, &residual, window->output_width, band.image * window->output_height + band.first_row,
                       band.rows, distance);
}

void td_repeat_bytes(uint8_t *first, size_t bytes, size_t distance) {
    for (size_t done = 0; done < bytes; done += distance) {
        memcpy(first + done, first - distance, bytes - done < distance ? bytes - done : distance);
    }
}
