/* The product of two matrices of bytes that a run computes. The second is packed on the spot, as the planner packs
 * weights, and then the kernel of a convolution multiplies them. */
#include "task.h"

/* Spread a row of weights over its place in a panel. */
TD_INLINE void scatter(uint8_t *restrict place, const uint8_t *restrict row, size_t bytes, size_t width,
                       const size_t group_bytes) {
    TD_UNROLL_BY(4) for (size_t i = 0; i < bytes; i += group_bytes) memcpy(place + i * width, row + i, group_bytes);
}

/* Make a row into weights, and return the sum of what they stand for. Only int16 have room for the offset. */
static int32_t to_weights(const struct td_matmul *s, const uint8_t *restrict input, void *restrict row) {
    const size_t depth = s->depth;
    const uint8_t flip = s->second_flip;
    const int16_t offset = (int16_t)s->weight_offset;
    int32_t sum = 0;
    for (size_t i = 0; i < depth; i++) sum += (int8_t)(input[i] ^ flip);
    if (s->layout.operand == TD_INT16) {
        for (size_t i = 0; i < depth; i++) ((int16_t *)row)[i] = (int16_t)((int8_t)(input[i] ^ flip) + offset);
    } else {
        for (size_t i = 0; i < depth; i++) ((uint8_t *)row)[i] = input[i] ^ flip;
    }
    return sum + offset * s->depth;
}

/* Pack `count` rows of the second matrix, and move the first's zero point into the biases, with which a panel's
 * scales begin. */
static void pack(const struct td_matmul *s, const struct td_kernels *kernels, const uint8_t *input, size_t count,
                 uint8_t *weights, uint8_t *scales, uint8_t *row) {
    const size_t width = s->layout.width, group_bytes = s->layout.group * type_bytes(s->layout.operand);
    const size_t panel_bytes = width * s->row_bytes;
    if (count % width) memset(weights + count / width * panel_bytes, 0, panel_bytes);
    memset(row, 0, s->row_bytes);
    for (size_t lane = 0; count; count--, input += s->depth) {
        ((uint32_t *)scales)[lane] -= (uint32_t)s->operand_zero * (uint32_t)to_weights(s, input, row);
        uint8_t *place = weights + lane * group_bytes;
        if (width == 1) {
            memcpy(place, row, s->row_bytes);
        } else if (group_bytes == 4) {
            scatter(place, row, s->row_bytes, width, 4);
        } else if (group_bytes == 2) {
            scatter(place, row, s->row_bytes, width, 2);
        } else {
            scatter(place, row, s->row_bytes, width, 8);
        }
        if (++lane == width) lane = 0, weights += panel_bytes, scales += kernels->panel_scale_bytes;
    }
}

static void stage_rows(const struct td_matmul *s, const struct td_kernels *kernels, const uint8_t *input,
                       size_t rows, uint8_t *staged) {
    const size_t operand_bytes = type_bytes(s->layout.operand);
    struct td_runs runs = {.count = 1, .flip = s->first_flip, .widen = operand_bytes == 2};
    const size_t together = s->row_bytes == s->depth * operand_bytes ? rows : 1;
    runs.length = together * s->depth;
    for (size_t row = 0; row < rows; row += together) {
        runs.input = input + row * s->depth;
        runs.output = staged + row * s->row_bytes;
        kernels->stage(&runs);
    }
}

void td_matmul(const struct td_matmul *step, const struct td_task *task) {
    const struct td_matmul s = *step;
    const struct td_kernels *kernels = task->kernels;
    const uint32_t slices = (uint32_t)((s.columns + s.slice_columns - 1) / s.slice_columns);
    const uint32_t bands = (uint32_t)((s.rows + s.band_rows - 1) / s.band_rows);
    const size_t matrix = task->index / slices / bands;
    const int32_t first_row = (int32_t)(task->index / slices % bands) * s.band_rows;
    const int32_t first_column = (int32_t)(task->index % slices) * s.slice_columns;
    const int32_t end_column = min32(first_column + s.slice_columns, s.columns);
    const uint32_t *pair = (const uint32_t *)locate(task, s.pairs) + 2 * matrix;
    const uint8_t *first = (const uint8_t *)locate(task, s.first) + pair[0];
    const uint8_t *second = (const uint8_t *)locate(task, s.second) + pair[1];
    const size_t element_bytes = s.narrowing.mode == TD_RAW ? sizeof(int32_t) : 1;
    uint8_t *output = (uint8_t *)locate(task, s.output) + (matrix * s.rows + first_row) * s.columns * element_bytes;

    uint8_t *scratch = task->scratch, *weights = scratch + s.weights_offset, *scales = scratch + s.scales_offset;
    const uint32_t segment = 0;
    struct td_product product = {
        .input = scratch,
        .pixels = locate(task, s.pixels),
        .segments = &segment,
        .pixel_count = min32(s.band_rows, s.rows - first_row),
        .segment_count = 1,
        .segment_bytes = s.row_bytes,
        .weights = weights,
        .scales = scales,
        .panel_bytes = (size_t)s.layout.width * s.row_bytes,
        .output_stride = s.columns * element_bytes,
        .narrowing = s.narrowing,
        .full_range = true,
    };
    stage_rows(&s, kernels, first + (size_t)first_row * s.depth, product.pixel_count, scratch);
    if (s.weight_offset && s.layout.operand != TD_INT16) {
        int32_t *terms = (int32_t *)(scratch + s.terms_offset);
        kernels->sum_patches(&product, s.depth, s.weight_offset, terms);
        product.terms = terms;
    }
    for (int32_t column = first_column; column < end_column; column += TD_PACKED_COLUMNS) {
        product.channels = min32(TD_PACKED_COLUMNS, end_column - column);
        product.output = output + column * element_bytes;
        const size_t panels = (product.channels + s.layout.width - 1) / s.layout.width;
        memcpy(scales, (const uint8_t *)locate(task, s.scales) + column / s.layout.width * kernels->panel_scale_bytes,
               panels * kernels->panel_scale_bytes);
        pack(&s, kernels, second + (size_t)column * s.depth, product.channels, weights, scales, scratch + s.row_offset);
        kernels->multiply(&product);
    }
}
