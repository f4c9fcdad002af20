/* A 3x3 convolution by Winograd's method. A task is a run of tiles, in the order of the output's pixels, for one
 * slice of the output channels. */
#include "band.h"

enum { SIDE = 4 }; /* Of a tile. */

/* Those of a task's tiles that lie side by side. */
struct strip {
    struct band band;
    int32_t column, columns; /* Of the output. */
    int32_t tiles;
};

static int32_t tiles_along(int32_t pixels) { return (pixels + SIDE - 1) / SIDE; }

static struct strip find_strip(const struct td_window *window, int32_t tile, int32_t end) {
    const int32_t across = tiles_along(window->output_width), down = tiles_along(window->output_height);
    const int32_t row = tile / across, column = tile % across * SIDE;
    const int32_t tiles = min32(across - tile % across, end - tile);
    struct band band = make_band(window, row / down, row % down * SIDE, SIDE);
    band.rows = min32(SIDE, window->output_height - band.first_row);
    return (struct strip){band, column, min32(tiles * SIDE, window->output_width - column), tiles};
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

    struct td_tile tiles[TD_MAX_TASK_TILES];
    for (int32_t tile = begin; tile < end;) {
        const struct strip strip = find_strip(window, tile, end);
        transform_strip(step, task, strip, tile - begin);
        uint8_t *corner = output + (first_pixel(window, strip.band) + strip.column) * pixel_stride + channel;
        for (int32_t x = 0; x < strip.columns; x += SIDE, tile++) {
            tiles[tile - begin] =
                (struct td_tile){corner + x * pixel_stride, strip.band.rows, min32(SIDE, strip.columns - x)};
        }
    }

    const size_t panel = channel / task->kernels->panel_channels;
    task->kernels->multiply_tiles(&(struct td_tiles){
        .tiles = tiles,
        .count = end - begin,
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
    });

    for (int32_t tile = begin; tile < end;) {
        const struct strip strip = find_strip(window, tile, end);
        const int32_t joined = strip.columns == window->output_width ? strip.band.rows : 1;
        for (int32_t row = 0; row < strip.band.rows; row += joined) {
            uint8_t *first = tiles[tile - begin].output + row * row_stride;
            td_run_epilogue(
                task, &step->epilogue,
                (struct results){first, first - output, joined * strip.columns, channels, pixel_stride});
        }
        tile += strip.tiles;
    }
}
