/* Sparing the work on a letterbox's bars.
 *
 * A 16:9 picture leaves 44% of a square input to bars, whose rows are all alike, and so are the rows that the first
 * layers make of them. Where a band's input equals the input some rows further up, its results are copied from there.
 * Only the bytes decide, so the results are always those that computing would give.
 */
#ifndef TENSORD_BARS_H
#define TENSORD_BARS_H

#include "band.h"

/* All that a convolution's results depend on, other than its constants. */
struct layer {
    const struct td_window *window;
    const struct td_image *image;
    const struct td_epilogue *epilogue;
    size_t output_channels;
};

/* Whether each output row of the band equals the one `distance` rows above it. */
bool td_band_repeats(const struct td_task *task, struct layer layer, struct band band, int32_t distance);

/* Fill `bytes` bytes with what lies `distance` bytes before each, from the first on. */
void td_repeat_bytes(uint8_t *first, size_t bytes, size_t distance);

#endif
