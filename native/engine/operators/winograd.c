/* A 3x3 convolution by Winograd's method. A task is a run of tiles, in the order of the output's pixels, for one
 * slice of the output channels. */
#include <string.h>

#include "bars.h"

enum { SIDE = 4 }; /* Of a tile. */

/* Those of a task's tiles that lie side by side. */
struct strip {
    struct band band;
    int32_t column, columns; /* Of the output. */
    int32_t tiles;
    bool repeats; /* Whether each of its rows equals the one above. */
};

static int32_t tiles_along(int32_t pixels) { return (pixels + SIDE - 1) / SIDE; }

static struct strip find_strip(const struct td_window *window, int32_t tile, int32_t end) {
    const int32_t across = tiles_along(window->output_width), down = tiles_along(window->output_height);
    const int32_t row = tile / across, column = tile % across * SIDE;
    const int32_t tiles = min32(across - tile % across, end - tile);
    struct band band = make_band(window, row / down, row % down * SIDE, SIDE);
    band.rows = min32(SIDE, window->output_height - band.first_row);
    return (struct strip){band, column, min32(tiles * SIDE, window->output_width - column), tiles, false};
}

static size_t first_result(const struct td_winograd *step, struct strip strip) {
    return (first_pixel(&step->window, strip.band) + strip.column) * step->output_channels;
}

/* A strip is staged as the band of a narrower window, and transformed while that is in the cache. */
static void transform_strip(const struct td_winograd *step, const struct td_task *task, struct strip strip,
                            size_t first) {
    struct td_window window = step->window;
    struct td_staging staging = step->staging;
    const size_t pixel_bytes = (size_t)window.channels * staging.operand_bytes;
    window.pad_left -= strip.column * window.stride_x;
    staging.plane_width = (strip.tiles * SIDE - 1) * window.stride_x + window.kernel_width;
    staging.row_bytes = (uint32_t)(staging.plane_width * pixel_bytes);
    td_stage_image(task, &window, &staging, &step->image, strip.band, task->scratch);
    task->kernels->transform_tiles(&(struct td_tile_row){
        .staged = task->scratch,
        .row_bytes = staging.row_bytes,
        .pixel_bytes = pixel_bytes,
        .points = (uint8_t *)task->scratch + step->points_offset,
        .first = first,
        .count = strip.tiles,
        .blocks = step->blocks,
        .stride = window.stride_x,
    });
}

/* `corner` is the strip's first result. */
static void finish_strip(const struct td_winograd *step, const struct td_task *task, struct strip strip,
                         uint8_t *corner, int32_t channels) {
    const size_t pixel_stride = step->output_channels, row_stride = step->window.output_width * pixel_stride;
    const uint8_t *output = locate(task, step->output);
    const int32_t joined = !strip.repeats && strip.columns == step->window.output_width ? strip.band.rows : 1;
    for (int32_t row = 0; row < strip.band.rows; row += joined) {
        uint8_t *first = corner + row * row_stride;
        if (strip.repeats) {
            memcpy(first, corner - row_stride, strip.columns * pixel_stride);
        } else {
            td_run_epilogue(
                task, &step->epilogue,
                (struct results){first, first - output, joined * strip.columns, channels, pixel_stride});
        }
    }
}

void td_winograd(const struct td_winograd *step, const struct td_task *task) {
    const struct td_window *window = &step->window;
    const size_t pixel_stride = step->output_channels, row_stride = window->output_width * pixel_stride;
    const uint32_t slices =
        (uint32_t)((step->output_channels + step->slice_channels - 1) / step->slice_channels);
    const int32_t channel = (int32_t)(task->index % slices) * step->slice_channels;
    const int32_t channels = min32(step->slice_channels, step->output_channels - channel);
    const int32_t all =
        window->batch * tiles_along(window->output_height) * tiles_along(window->output_width);
    const int32_t begin = (int32_t)(task->index / slices) * step->task_tiles,
                  end = min32(begin + step->task_tiles, all);
    uint8_t *output = locate(task, step->output);

    const struct layer layer = {window, &step->image, &step->epilogue, step->output_channels};
    /* From this tile on, the thread will have made the row above each strip by the time that it finishes that. */
    const int32_t below_own = (int32_t)task->own_from * step->task_tiles + tiles_along(window->output_width);

    struct strip strips[TD_MAX_TASK_TILES];
    struct td_tile tiles[TD_MAX_TASK_TILES];
    size_t strip_count = 0, tile_count = 0;
    for (int32_t tile = begin; tile < end; tile += strips[strip_count++].tiles) {
        struct strip *strip = &strips[strip_count];
        *strip = find_strip(window, tile, end);
        strip->repeats = slices == 1 && tile >= below_own && td_band_repeats(task, layer, strip->band, 1);
        if (strip->repeats) continue;
        transform_strip(step, task, *strip, tile_count);
        uint8_t *corner = output + first_result(step, *strip) + channel;
        for (int32_t x = 0; x < strip->columns; x += SIDE) {
            tiles[tile_count++] =
                (struct td_tile){corner + x * pixel_stride, strip->band.rows, min32(SIDE, strip->columns - x)};
        }
    }

    const size_t panel = channel / task->kernels->panel_channels;
    const struct td_tiles product = {
        .tiles = tiles,
        .count = tile_count,
        .points = (uint8_t *)task->scratch + step->points_offset,
        .sums = task->scratch,
        .blocks = step->blocks,
        .weights = (const uint8_t *)locate(task, step->weights) + panel * step->panel_bytes,
        .scales = (const uint8_t *)locate(task, step->scales) + panel * task->kernels->panel_scale_bytes,
        .panel_bytes = step->panel_bytes,
        .channels = channels,
        .pixel_stride = pixel_stride,
        .row_stride = row_stride,
        .narrowing = step->narrowing,
        .stride = window->stride_x,
    };
    if (tile_count) task->kernels->multiply_tiles(&product);

    for (const struct strip *strip = strips; strip < strips + strip_count; strip++) {
        finish_strip(step, task, *strip, output + first_result(step, *strip) + channel, channels);
    }
}
