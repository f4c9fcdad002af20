/* Convolutions, a band of output rows at a time: stage the input rows that it covers, then call a kernel. */
#include <string.h>

#include "task.h"

struct band {
    size_t image;
    int32_t first_row, rows; /* Of the output. */
    int32_t span;            /* The padded input rows under them, */
    int32_t begin, end;      /* of which these lie in the image, */
    size_t source;           /* from this row of the whole batch on. */
};

static struct band make_band(const struct td_window *window, size_t image, int32_t first_row, int32_t rows) {
    const int32_t top = first_row * window->stride_y - window->pad_top;
    const int32_t span = (rows - 1) * window->stride_y + (window->kernel_height - 1) * window->dilation_y + 1;
    const int32_t begin = min32(max32(-top, 0), span), end = max32(min32(window->height - top, span), begin);
    return (struct band){
        image, first_row, rows, span, begin, end, image * window->height + (begin < end ? top + begin : 0)};
}

static struct band find_band(const struct td_window *window, int32_t band_rows, uint32_t index) {
    const uint32_t per_image = (uint32_t)((window->output_height + band_rows - 1) / band_rows);
    const int32_t first_row = (int32_t)(index % per_image) * band_rows;
    return make_band(window, index / per_image, first_row,
                     min32(band_rows, window->output_height - first_row));
}

static const uint8_t *source_rows(const uint8_t *input, const struct td_window *window, struct band band) {
    return input + band.source * window->width * window->channels;
}

static size_t first_pixel(const struct td_window *window, struct band band) {
    return (band.image * window->output_height + band.first_row) * window->output_width;
}

static void pad(const struct td_staging *staging, uint8_t *output, size_t bytes) {
    if (staging->operand_bytes == 1 || staging->padding == 0) {
        if (bytes) memset(output, staging->padding, bytes);
        return;
    }
    const uint16_t padding = staging->padding;
    for (size_t i = 0; i < bytes / 2; i++) ((uint16_t *)output)[i] = padding;
}

/* How many pixels of a plane lie before the padded column `column`. */
static int32_t pixels_before(const struct td_staging *staging, int32_t phase, int32_t column) {
    return (int32_t)clamp64((column - phase + staging->phases - 1) / staging->phases, 0,
                            staging->plane_width);
}

/* `input` is the band's first source row. */
static void stage_band(const struct td_kernels *kernels, const struct td_window *window,
                       const struct td_staging *staging, const uint8_t *input, struct band band,
                       uint8_t *staged) {
    const size_t channels = window->channels, input_row = window->width * channels;
    const size_t pixel_bytes = channels * staging->operand_bytes, row_bytes = staging->row_bytes;
    const int32_t begin = band.begin, end = band.end;
    pad(staging, staged, begin * row_bytes);
    pad(staging, staged + end * row_bytes, (band.span - end) * row_bytes);
    if (begin == end) return;

    struct td_runs runs = {.flip = staging->flip, .widen = staging->operand_bytes == 2};
    if (staging->phases == 1 && window->pad_left == 0 && row_bytes == input_row * staging->operand_bytes) {
        runs.output = staged + begin * row_bytes;
        runs.input = input;
        runs.count = 1;
        runs.length = (end - begin) * input_row;
        kernels->stage(&runs);
        return;
    }
    for (int32_t phase = 0; phase < staging->phases; phase++) {
        const size_t left = pixels_before(staging, phase, window->pad_left);
        const size_t right = pixels_before(staging, phase, window->pad_left + window->width);
        const size_t column = left * staging->phases + phase - window->pad_left;
        runs.count = staging->phases == 1 ? 1 : right - left;
        runs.length = staging->phases == 1 ? (right - left) * channels : channels;
        runs.stride = staging->phases * channels;
        for (int32_t row = begin; row < end; row++) {
            uint8_t *plane = staged + row * row_bytes + (size_t)phase * staging->plane_width * pixel_bytes;
            pad(staging, plane, left * pixel_bytes);
            pad(staging, plane + right * pixel_bytes, (staging->plane_width - right) * pixel_bytes);
            if (left == right) continue;
            runs.output = plane + left * pixel_bytes;
            runs.input = input + (row - begin) * input_row + column * channels;
            kernels->stage(&runs);
        }
    }
}

static size_t element_bytes(struct td_narrowing narrowing) {
    return narrowing.mode == TD_RAW ? sizeof(int32_t) : 1;
}

/* `output` is the band's first pixel. */
static void convolve(const struct td_convolution *step, const struct td_task *task, struct band band,
                     int32_t channel, int32_t channels, uint8_t *output) {
    const struct td_kernels *kernels = task->kernels;
    const struct td_window *window = &step->window;
    const uint8_t *input = source_rows(locate(task, step->input), window, band);
    if (step->staging.phases) {
        stage_band(kernels, window, &step->staging, input, band, task->scratch);
        input = task->scratch;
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
    if (step->weight_offset) {
        int32_t *terms = (int32_t *)((uint8_t *)task->scratch + step->terms_offset);
        kernels->sum_patches(&product, step->summed_bytes, step->weight_offset, terms);
        product.terms = terms;
    }
    kernels->multiply(&product);
}

void td_convolution(const struct td_convolution *step, const struct td_task *task) {
    const uint32_t slices =
        (uint32_t)((step->output_channels + step->slice_channels - 1) / step->slice_channels);
    const int32_t channel = (int32_t)(task->index % slices) * step->slice_channels;
    const struct band band = find_band(&step->window, step->band_rows, task->index / slices);
    uint8_t *output = locate(task, step->output);
    output += first_pixel(&step->window, band) * step->output_channels * element_bytes(step->narrowing);
    convolve(step, task, band, channel, min32(step->slice_channels, step->output_channels - channel), output);
}

static void convolve_depthwise(const struct td_depthwise *step, const struct td_task *task, struct band band,
                               const uint8_t *input) {
    const struct td_kernels *kernels = task->kernels;
    const struct td_window *window = &step->window;
    stage_band(kernels, window, &step->staging, input, band, task->scratch);

    uint8_t *output = locate(task, step->output);
    kernels->depthwise(&(struct td_strips){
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
        .output = output + first_pixel(window, band) * window->channels * element_bytes(step->narrowing),
        .narrowing = step->narrowing,
        .three_by_three = window->kernel_height == 3 && window->kernel_width == 3,
    });
}

void td_depthwise(const struct td_depthwise *step, const struct td_task *task) {
    const struct band band = find_band(&step->window, step->band_rows, task->index);
    convolve_depthwise(step, task, band, source_rows(locate(task, step->input), &step->window, band));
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
    convolve_depthwise(&step->depthwise, task, band, expanded);
}
