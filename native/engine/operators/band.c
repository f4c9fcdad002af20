#include "band.h"

#include <string.h>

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

/* Stage `count` pixels, every `phases`th from `pixel` on, side by side. */
static void stage_pixels(const struct td_task *task, const struct td_staging *staging, size_t pixel_bytes,
                         const struct channels *sources, size_t source_count, size_t pixel, size_t count,
                         uint8_t *output) {
    for (const struct channels *source = sources; source < sources + source_count; source++) {
        const size_t stride = staging->phases * source->pixel_stride;
        const bool joined = source_count == 1 && stride == source->count;
        task->kernels->stage(&(struct td_runs){
            .output = output,
            .input = source->first + pixel * source->pixel_stride,
            .count = joined ? 1 : count,
            .length = joined ? count * source->count : source->count,
            .stride = stride,
            .output_stride = pixel_bytes,
            .flip = source->flip,
            .widen = staging->operand_bytes == 2,
        });
        output += source->count * staging->operand_bytes;
    }
}

void td_stage_band(const struct td_task *task, const struct td_window *window,
                   const struct td_staging *staging, const struct channels *sources, size_t source_count,
                   struct band band, uint8_t *staged) {
    const size_t pixel_bytes = (size_t)window->channels * staging->operand_bytes,
                 row_bytes = staging->row_bytes;
    const size_t rows = band.end - band.begin, width = window->width;
    pad(staging, staged, band.begin * row_bytes);
    pad(staging, staged + band.end * row_bytes, (band.span - band.end) * row_bytes);
    if (!rows) return;
    staged += band.begin * row_bytes;

    if (staging->phases == 1 && window->pad_left == 0 && row_bytes == width * pixel_bytes) {
        stage_pixels(task, staging, pixel_bytes, sources, source_count, 0, rows * width, staged);
        return;
    }
    for (int32_t phase = 0; phase < staging->phases; phase++) {
        const size_t left = pixels_before(staging, phase, window->pad_left);
        const size_t right = pixels_before(staging, phase, window->pad_left + window->width);
        const size_t column = left * staging->phases + phase - window->pad_left;
        for (size_t row = 0; row < rows; row++) {
            uint8_t *plane = staged + row * row_bytes + (size_t)phase * staging->plane_width * pixel_bytes;
            pad(staging, plane, left * pixel_bytes);
            pad(staging, plane + right * pixel_bytes, (staging->plane_width - right) * pixel_bytes);
            if (left == right) continue;
            stage_pixels(task, staging, pixel_bytes, sources, source_count, row * width + column,
                         right - left, plane + left * pixel_bytes);
        }
    }
}

struct channels td_locate_source(const struct td_task *task, const struct td_source *source,
                                 const struct td_window *window, struct band band) {
    const uint8_t *input = locate(task, source->input);
    return (struct channels){input + band.source * window->width * source->pixel_stride, source->channels,
                             source->pixel_stride, source->flip};
}

void td_stage_image(const struct td_task *task, const struct td_window *window,
                    const struct td_staging *staging, const struct td_image *image, struct band band,
                    uint8_t *staged) {
    struct channels sources[TD_MAX_SOURCES];
    size_t count = 0;
    for (; count < TD_MAX_SOURCES && image->sources[count].channels; count++) {
        sources[count] = td_locate_source(task, &image->sources[count], window, band);
    }
    td_stage_band(task, window, staging, sources, count, band, staged);
}

void td_run_epilogue(const struct td_task *task, const struct td_epilogue *epilogue, struct results results) {
    if (!epilogue->looks_up && !epilogue->adds) return;
    const bool joined = results.channels == results.pixel_stride;
    const size_t runs = joined ? 1 : results.pixels, length = results.pixels * results.channels / runs;
    for (size_t at = 0; at < runs * results.pixel_stride; at += results.pixel_stride) {
        uint8_t *bytes = results.first + at;
        if (epilogue->looks_up) task->kernels->lookup(locate(task, epilogue->table), bytes, bytes, length);
        if (!epilogue->adds) continue;
        const uint8_t *residual = locate(task, epilogue->sum.second);
        task->kernels->linear(&epilogue->sum, bytes, residual + results.index + at, bytes, length);
    }
}
