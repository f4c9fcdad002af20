/* Convolutions, a band of output rows at a time: stage the input rows that it covers, then call a kernel. */
#include "bars.h"

static struct band find_band(const struct td_window *window, int32_t band_rows, uint32_t index) {
    const uint32_t per_image = (uint32_t)((window->output_height + band_rows - 1) / band_rows);
    const int32_t first_row = (int32_t)(index % per_image) * band_rows;
    return make_band(window, index / per_image, first_row,
                     min32(band_rows, window->output_height - first_row));
}

static size_t element_bytes(struct td_narrowing narrowing) {
    return narrowing.mode == TD_RAW ? sizeof(int32_t) : 1;
}

/* Copy the task's band from a line above, if this thread has made that, and it is the same. */
static bool repeat(const struct td_task *task, struct layer layer, struct band band, int32_t band_rows,
                   int32_t line_rows, uint8_t *output, struct td_narrowing narrowing) {
    const bool has_made_it = (int64_t)(task->index - task->own_from) * band_rows >= line_rows;
    if (!has_made_it || !td_band_repeats(task, layer, band, line_rows)) return false;
    const size_t row_bytes = layer.window->output_width * layer.output_channels * element_bytes(narrowing);
    td_repeat_bytes(output, band.rows * row_bytes, line_rows * row_bytes);
    return true;
}

/* `output` is the band's first pixel. */
static void convolve(const struct td_convolution *step, const struct td_task *task, struct band band,
                     int32_t channel, int32_t channels, uint8_t *output) {
    const struct td_kernels *kernels = task->kernels;
    const struct td_window *window = &step->window;
    const uint8_t *input = task->scratch;
    if (step->staging.phases) {
        td_stage_image(task, window, &step->staging, &step->image, band, task->scratch);
    } else {
        input = td_locate_source(task, step->image.sources, window, band).first;
    }

    const size_t panel = channel / kernels->panel_channels;
    struct td_product product = {
        .input = input,
        .pixels = locate(task, step->pixels),
        .segments = locate(task, step->segments),
        .pixel_count = (size_t)band.rows * window->output_width,
        .segment_count = step->segment_count,
        .segment_bytes = step->segment_bytes,
        .weights = (const uint8_t *)locate(task, step->weights) + panel * step->panel_bytes,
        .scales = (const uint8_t *)locate(task, step->scales) + panel * kernels->panel_scale_bytes,
        .panel_bytes = step->panel_bytes,
        .channels = channels,
        .output = output + channel * element_bytes(step->narrowing),
        .output_stride = step->output_channels * element_bytes(step->narrowing),
        .narrowing = step->narrowing,
        .full_range = step->full_range,
    };
    if (step->has_partial_sums) {
        product.partial_sums = (const uint8_t *)locate(task, step->partial_sums) + channel * sizeof(int32_t);
        product.origins = (const uint32_t *)locate(task, step->origins) + first_pixel(window, band);
    }
    if (step->weight_offset) {
        int32_t *terms = (int32_t *)((uint8_t *)task->scratch + step->terms_offset);
        kernels->sum_patches(&product, step->summed_bytes, step->weight_offset, terms);
        product.terms = terms;
    }
    kernels->multiply(&product);
    const size_t index = first_pixel(window, band) * step->output_channels + channel;
    td_run_epilogue(
        task, &step->epilogue,
        (struct results){product.output, index, product.pixel_count, channels, product.output_stride});
}

void td_convolution(const struct td_convolution *step, const struct td_task *task) {
    const uint32_t slices =
        (uint32_t)((step->output_channels + step->slice_channels - 1) / step->slice_channels);
    const uint32_t bands =
        task->count / slices; /* A thread takes adjacent tasks, and so keeps to one slice. */
    const int32_t channel = (int32_t)(task->index / bands) * step->slice_channels;
    const struct band band = find_band(&step->window, step->band_rows, task->index % bands);
    uint8_t *output = locate(task, step->output);
    output += first_pixel(&step->window, band) * step->output_channels * element_bytes(step->narrowing);
    const struct layer layer = {&step->window, &step->image, &step->epilogue, step->output_channels};
    if (slices == 1 && !step->has_partial_sums &&
        repeat(task, layer, band, step->band_rows, step->line_rows, output, step->narrowing)) {
        return;
    }
    convolve(step, task, band, channel, min32(step->slice_channels, step->output_channels - channel), output);
}

/* The band is staged already. */
static void convolve_depthwise(const struct td_depthwise *step, const struct td_task *task,
                               struct band band) {
    const struct td_window *window = &step->window;
    const size_t index = first_pixel(window, band) * window->channels, channels = window->channels;
    uint8_t *output = (uint8_t *)locate(task, step->output) + index * element_bytes(step->narrowing);
    task->kernels->depthwise(&(struct td_strips){
        .input = task->scratch,
        .taps = locate(task, step->taps),
        .tap_count = step->tap_count,
        .parts = step->parts,
        .period = step->period,
        .rows = band.rows,
        .length = (size_t)window->output_width * window->channels,
        .input_stride = (size_t)window->stride_y * step->staging.row_bytes,
        .weights = locate(task, step->weights),
        .scales = locate(task, step->scales),
        .output = output,
        .narrowing = step->narrowing,
        .three_by_three = window->kernel_height == 3 && window->kernel_width == 3,
    });
    const size_t pixels = (size_t)band.rows * window->output_width;
    td_run_epilogue(task, &step->epilogue, (struct results){output, index, pixels, channels, channels});
}

void td_depthwise(const struct td_depthwise *step, const struct td_task *task) {
    const struct band band = find_band(&step->window, step->band_rows, task->index);
    const struct layer layer = {&step->window, &step->image, &step->epilogue, step->window.channels};
    uint8_t *output = locate(task, step->output);
    output += first_pixel(&step->window, band) * layer.output_channels * element_bytes(step->narrowing);
    if (repeat(task, layer, band, step->band_rows, 1, output, step->narrowing)) return;
    td_stage_image(task, &step->window, &step->staging, &step->image, band, task->scratch);
    convolve_depthwise(step, task, band);
}

void td_expansion(const struct td_expansion *step, const struct td_task *task) {
    const struct td_convolution *pointwise = &step->pointwise; /* Each of its rows is one pixel. */
    const struct td_window *window = &step->depthwise.window;
    const struct band band = find_band(window, step->depthwise.band_rows, task->index);
    const int32_t first = (int32_t)band.source * window->width,
                  count = (band.end - band.begin) * window->width;
    uint8_t *expanded = (uint8_t *)task->scratch + step->offset;
    for (int32_t done = 0; done < count; done += pointwise->band_rows) {
        struct band part =
            make_band(&pointwise->window, 0, first + done, min32(pointwise->band_rows, count - done));
        convolve(pointwise, task, part, 0, window->channels, expanded + (size_t)done * window->channels);
    }
    const struct channels source = {expanded, window->channels, window->channels,
                                    step->depthwise.image.sources[0].flip};
    td_stage_band(task, window, &step->depthwise.staging, &source, 1, band, task->scratch);
    convolve_depthwise(&step->depthwise, task, band);
}
