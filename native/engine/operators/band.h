/* What the convolutions share: staging a band of their input, and what follows a band of their output. */
#ifndef TENSORD_BAND_H
#define TENSORD_BAND_H

#include "task.h"

struct band {
    size_t image;
    int32_t first_row, rows; /* Of the output. */
    int32_t span;            /* The padded input rows under them, */
    int32_t begin, end;      /* of which these lie in the image, */
    size_t source;           /* from this row of the whole batch on. */
};

static inline struct band make_band(const struct td_window *window, size_t image, int32_t first_row,
                                    int32_t rows) {
    const int32_t top = first_row * window->stride_y - window->pad_top;
    const int32_t span = (rows - 1) * window->stride_y + (window->kernel_height - 1) * window->dilation_y + 1;
    const int32_t begin = min32(max32(-top, 0), span), end = max32(min32(window->height - top, span), begin);
    return (struct band){
        image, first_row, rows, span, begin, end, image * window->height + (begin < end ? top + begin : 0)};
}

/* The index of a band's first pixel in the whole output. */
static inline size_t first_pixel(const struct td_window *window, struct band band) {
    return (band.image * window->output_height + band.first_row) * window->output_width;
}

/* A td_source, located. */
struct channels {
    const uint8_t *first; /* Of the band's first source row. */
    size_t count, pixel_stride;
    uint8_t flip;
};

struct channels td_locate_source(const struct td_task *task, const struct td_source *source,
                                 const struct td_window *window, struct band band);

/* Copy a band to `staged`, with padding around it. The sources lie side by side in each pixel. */
void td_stage_band(const struct td_task *task, const struct td_window *window,
                   const struct td_staging *staging, const struct channels *sources, size_t source_count,
                   struct band band, uint8_t *staged);
void td_stage_image(const struct td_task *task, const struct td_window *window,
                    const struct td_staging *staging, const struct td_image *image, struct band band,
                    uint8_t *staged);

/* Some channels of consecutive pixels of an output. */
struct results {
    uint8_t *first;
    size_t index; /* Of the first in the whole output. */
    size_t pixels, channels, pixel_stride;
};

void td_run_epilogue(const struct td_task *task, const struct td_epilogue *epilogue, struct results results);

#endif
