/* AVX-VNNI: Alder Lake and later, among them the N100.
 *
 * VPDPBUSD adds four products of an unsigned operand and a signed weight to each 32-bit lane, without
 * saturating. VPDPWSSD adds two of int16.
 */
#include "avx2.h"

/* Without the prefix, these would be assembled as the AVX-512 instructions of the same names. */
TD_INLINE __m256i dot(__m256i sum, __m256i operands, __m256i weights) {
    TD_ACCUMULATE("%{vex%} ", dpbusd, "x", sum, operands, weights);
    return sum;
}

TD_INLINE __m256i dot_words(__m256i sum, __m256i operands, __m256i weights) {
    TD_ACCUMULATE("%{vex%} ", dpwssd, "x", sum, operands, weights);
    return sum;
}

TD_INLINE void add_row(vector sums[], vector operands, const vector weights[], const int panels,
                       const bool words) {
    add_row_singly(sums, operands, weights, panels, words);
}

TD_INLINE blocks load_blocks(const uint8_t *pixel, size_t block) {
    return (words)_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)pixel + block));
}

static void stage(const struct td_runs *runs) {
    runs->widen ? stage_runs(*runs, true) : stage_runs(*runs, false);
}

/* A staged or unstaged segment can be read in fours. */
static void sum_patches(const struct td_product *p, size_t length, int32_t factor, int32_t *terms) {
    const __m128i zero = _mm_setzero_si128();
    for (size_t pixel = 0; pixel < p->pixel_count; pixel++) {
        __m128i sums = zero;
        for (size_t segment = 0; segment < p->segment_count; segment++) {
            const uint8_t *patch = p->input + p->pixels[pixel] + p->segments[segment];
            size_t k = 0;
            for (; k + 16 <= length; k += 16)
                sums += _mm_sad_epu8(_mm_loadu_si128((const __m128i *)(patch + k)), zero);
            for (; k < length; k += 4) {
                uint32_t four;
                memcpy(&four, patch + k, sizeof four);
                if (length - k < 4) four <<= 8 * (4 - (length - k));
                sums += _mm_sad_epu8(_mm_cvtsi32_si128((int)four), zero);
            }
        }
        terms[pixel] = (int32_t)((uint32_t)(sums[0] + sums[1]) * (uint32_t)factor);
    }
}

#include "kernels/winograd.h"

const struct td_kernels td_avxvnni_kernels = {
    .panel_channels = LANES,
    .panel_scale_bytes = sizeof(struct scales),
    .stage = stage,
    .multiply = multiply,
    .sum_patches = sum_patches,
    .depthwise = depthwise,
    .linear = linear,
    .multiply_pairs = multiply_pairs,
    .lookup = lookup,
    TD_WINOGRAD_KERNELS,
    TD_PLAIN_KERNELS,
};
