/* NEON with ARMv8.6's matrix multiplication: Cortex-A510, A710, Neoverse N2 and later.
 *
 * SMMLA multiplies eight signed bytes of each of two pixels by eight weights of each of two channels, and adds
 * the four sums to one vector: twice the work of SDOT.
 */
#include "kernels/plain.h"
#include "neon.h"

/* The lower or the upper halves of two vectors. This turns two pixels' sums for four channels into SMMLA's two
 * squares, and back. */
TD_INLINE int32x4_t halves(int32x4_t a, int32x4_t b, const bool upper) {
    const int64x2_t x = vreinterpretq_s64_s32(a), y = vreinterpretq_s64_s32(b);
    return vreinterpretq_s32_s64(upper ? vzip2q_s64(x, y) : vzip1q_s64(x, y));
}

TD_INLINE void swap_halves(struct tile *tile, const int pairs, const int vectors) {
    TD_UNROLL for (int i = 0; i < pairs * vectors; i++) {
        int32x4_t *above = &tile->sums[i / vectors * 2][i % vectors], *below = &tile->sums[i / vectors * 2 + 1][i % vectors];
        const int32x4_t lower = halves(*above, *below, false);
        *below = halves(*above, *below, true);
        *above = lower;
    }
}

/* The next 8 * `steps` elements of each patch. A single step ends a segment. A lone pixel is paired
 * with itself. */
TD_INLINE void add_steps(struct tile *tile, const int steps, const int rows, const int vectors) {
    int32x4_t patches[MAX_ROWS];
    TD_UNROLL for (int row = 0; row < rows; row++) {
        const uint8_t **patch = &tile->patches[row];
        patches[row] = steps == 2 ? vreinterpretq_s32_s8(load_next(patch)) : vreinterpretq_s32_u8(vcombine_u8(vld1_u8(*patch), vdup_n_u8(0)));
    }
    TD_UNROLL for (int step = 0; step < steps; step++) {
        int32x4_t operands[MAX_ROWS];
        TD_UNROLL for (int row = 0; row < rows; row += 2) {
            operands[row] = halves(patches[row], patches[row + 1 < rows ? row + 1 : row], step);
        }
        int8x16_t weights[2];
        TD_UNROLL for (int i = 0; i < 2 * vectors; i++) {
            if (i % 2 == 0) load_next_two(weights, &tile->weights[i / 4]);
            TD_UNROLL for (int row = 0; row < rows; row += 2) {
                __asm__ volatile("smmla %0.4s, %1.16b, %2.16b"
                                 : "+w"(tile->sums[row + i % 2][i / 2])
                                 : "w"(operands[row]), "w"(weights[i % 2]));
            }
        }
    }
}

TD_INLINE void multiply_tile(const struct td_product *p, size_t pixel, size_t channel, const int rows,
                             const int vectors) {
    struct tile tile;
    begin_tile(&tile, p, pixel, channel, rows, vectors);
    if (rows == 1) {
TD_UNROLL for (int i = 0; i < vectors; i++) tile.sums[1][i] = tile.sums[0][i];
}
    swap_halves(&tile, (rows + 1) / 2, vectors);
    size_t segment = 0;
    do {
        begin_segment(&tile, p, pixel, segment, rows);
        for (size_t left = p->segment_bytes / 16; left; left--) add_steps(&tile, 2, rows, vectors);
        if (p->segment_bytes & 8) add_steps(&tile, 1, rows, vectors);
    } while (++segment < p->segment_count);
    swap_halves(&tile, (rows + 1) / 2, vectors);
    end_tile(&tile, p, pixel, channel, rows, vectors);
}

static void multiply(const struct td_product *product) { multiply_all(*product, multiply_tile); }

const struct td_kernels td_neoni8mm_kernels = {
    .panel_channels = LANES,
    .panel_scale_bytes = sizeof(struct scales),
    .stage = td_neon_stage,
    .multiply = multiply,
    .sum_patches = td_neon_sum_patches,
    .depthwise = td_neondot_depthwise,
    .linear = td_neon_linear,
    .multiply_pairs = td_neon_multiply_pairs,
    .lookup = td_neon_lookup,
    TD_PLAIN_KERNELS,
};
