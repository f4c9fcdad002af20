/* AVX2.
 *
 * VPMADDUBSW would multiply bytes, but it saturates. So operands are widened to int16 as they are staged,
 * weights as they are packed, and VPMADDWD adds two exact products to each 32-bit lane.
 */
#include "avx2.h"

/* One statement, so that GCC does not start all of a tile's products at once and run out of registers. */
TD_INLINE __m256i dot_words(__m256i sum, __m256i operands, __m256i weights) {
    __m256i products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sum), "=&x"(products)
            : "x"(operands), "xm"(weights));
    return sum;
}

TD_INLINE __m256i dot(__m256i sum, __m256i operands, __m256i weights) {
    return dot_words(sum, operands, weights);
}

/* With both products ahead of both sums, Zen shares them out better among its pipes, and is 6% faster. */
TD_INLINE void add_row(vector sums[], vector operands, const vector weights[], const int panels,
                       const bool words) {
    if (panels != 2) {
        add_row_singly(sums, operands, weights, panels, words);
        return;
    }
    __m256i products;
    __asm__("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
            : "+x"(sums[0]), "+x"(sums[1]), "=&x"(products), "+&x"(operands)
            : "x"(weights[0]), "x"(weights[1]));
}

TD_INLINE blocks load_blocks(const uint8_t *pixel, size_t block) {
    return (words)load(pixel + block * sizeof(words));
}

static void stage(const struct td_runs *runs) { stage_runs(*runs, true); }

#include "kernels/winograd.h"

const struct td_kernels td_avx2_kernels = {
    .panel_channels = LANES,
    .panel_scale_bytes = sizeof(struct scales),
    .stage = stage,
    .multiply = multiply,
    .depthwise = depthwise,
    .linear = linear,
    .multiply_pairs = multiply_pairs,
    .lookup = lookup,
    TD_WINOGRAD_KERNELS,
    TD_PLAIN_KERNELS,
};
