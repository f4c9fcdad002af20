/* What the x86 instruction sets share, written once for either width.
 *
 * The file that includes this has defined `vector`; X86(name), the intrinsic of that width; the largest tile,
 * MAX_ROWS by MAX_PANELS; GROUP_TILES for winograd.h; and the functions declared below without a body.
 */
#ifndef TENSORD_X86_H
#define TENSORD_X86_H

#include "kernels/kernels.h"

/* With an intrinsic, GCC copies every accumulator to another register and back in each iteration. The tests, which
 * emulate the instructions that their CPU lacks, define these two in their own way. */
#ifndef TD_ACCUMULATE
#define TD_ACCUMULATE(prefix, instruction, registers, sum, operands, weights) \
    __asm__(prefix "vp" #instruction " %2, %1, %0"                            \
            : "+" registers(sum)                                              \
            : registers(operands), registers(weights))
/* Makes the compiler hold a vector in one register from here on. */
#define TD_KEEP(value) __asm__ volatile("" : "+v"(value))
#endif

/* To each 32-bit lane of `sum`, add the products of the staged operands and packed weights in that lane. */
TD_INLINE vector dot(vector sum, vector operands, vector weights);
/* The same for int16. */
TD_INLINE vector dot_words(vector sum, vector operands, vector weights);
/* One of those for each of a row's `panels`. */
TD_INLINE void add_row(vector sums[], vector operands, const vector weights[], const int panels,
                       const bool words);
/* The upper halves of the 64-bit lanes of `even` and `odd`, in turns. */
TD_INLINE vector upper_halves(vector even, vector odd);
/* `middle` less 1 where `x` is negative, and plus 1 where it is positive. Where it is 0, any of the three. */
TD_INLINE vector nudge(vector middle, vector x);

typedef float floats __attribute__((vector_size(sizeof(vector))));

TD_INLINE void add_row_singly(vector sums[], vector operands, const vector weights[], const int panels,
                              const bool words) {
    TD_UNROLL for (int i = 0; i < panels; i++) {
        sums[i] = words ? dot_words(sums[i], operands, weights[i]) : dot(sums[i], operands, weights[i]);
    }
}

enum { LANES = sizeof(vector) / sizeof(int32_t) };

/* For one panel. VPMULDQ takes the even lanes only, hence the second form of what the odd ones need. */
struct scales {
    vector bias, multiplier, odd_multiplier, rounding, odd_rounding, right, left, ties;
};

struct limits {
    vector zero_point, low, high, flip;
};

TD_INLINE struct limits spread(struct td_narrowing narrowing) {
    return (struct limits){X86(set1_epi16)(narrowing.zero_point), X86(set1_epi8)((char)narrowing.low),
                           X86(set1_epi8)((char)narrowing.high), X86(set1_epi8)((char)narrowing.flip)};
}

TD_INLINE vector load(const void *address) {
    vector bytes;
    memcpy(&bytes, address, sizeof bytes);
    return bytes;
}

/* scale_even, or scale_twice as one 64-bit multiplication and one shift. */
TD_INLINE vector scale(vector sum, const struct scales *scales, const int mode) {
    if (mode == TD_FLOATING) {
        return X86(cvtps_epi32)(X86(mul_ps)(X86(cvtepi32_ps)(sum), (floats)scales->multiplier));
    }
    if (mode == TD_SMALL) {
        sum = X86(slli_epi32)(sum, 2);
        const vector even = X86(mul_epi32)(sum, scales->multiplier);
        const vector odd = X86(mul_epi32)(X86(shuffle_epi32)(sum, 0xF5), scales->odd_multiplier);
        return X86(srav_epi32)(X86(add_epi32)(upper_halves(even, odd), nudge(scales->rounding, sum)),
                               scales->right);
    }
    const bool general = mode == TD_GENERAL;
    if (general) sum = X86(sllv_epi32)(sum, scales->left);
    vector even = X86(mul_epi32)(sum, scales->multiplier) + scales->rounding;
    vector odd = X86(mul_epi32)(X86(shuffle_epi32)(sum, 0xF5), scales->odd_multiplier) + scales->odd_rounding;
    if (general) {
        const vector signs = sum & scales->ties;
        even -= signs & UINT32_MAX;
        odd -= X86(srli_epi64)(signs, 32);
    }
    return X86(srav_epi32)(upper_halves(even, odd), scales->right);
}

/* Each 128 bits of the result hold the same 128 bits of a, b, c and d. */
TD_INLINE vector narrow(vector a, vector b, vector c, vector d, const struct limits *limits) {
    const vector bytes = X86(packus_epi16)(X86(adds_epi16)(X86(packs_epi32)(a, b), limits->zero_point),
                                           X86(adds_epi16)(X86(packs_epi32)(c, d), limits->zero_point));
    return X86(min_epu8)(X86(max_epu8)(bytes, limits->low), limits->high) ^ limits->flip;
}

TD_INLINE void scale_rows(vector sums[][MAX_PANELS], const struct scales *scales, const int rows,
                          const int panels, const int mode) {
    TD_UNROLL for (int panel = 0; panel < panels; panel++) {
        TD_UNROLL for (int row = 0; row < rows; row++) sums[row][panel] = scale(sums[row][panel], scales + panel, mode);
    }
}

/* Scale, narrow and store the first `count` channels of each row. */
TD_INLINE void store_rows(vector sums[][MAX_PANELS], const struct scales *scales, struct td_narrowing narrowing,
                          uint8_t *output, size_t stride, size_t count, const int rows, const int panels);
/* Store them as they are. */
TD_INLINE void store_sums(vector sums[][MAX_PANELS], uint8_t *output, size_t stride, size_t count, const int rows,
                          const int panels);

/* A tile of the matrix product is `rows` pixels by `panels` vectors of channels. */
TD_INLINE void begin_tile(const struct td_product *p, vector sums[MAX_ROWS][MAX_PANELS], const struct scales *scales,
                          size_t pixel, size_t channel, const int rows, const int panels) {
    TD_UNROLL for (int row = 0; row < rows; row++) {
        TD_UNROLL for (int panel = 0; panel < panels; panel++) sums[row][panel] = scales[panel].bias;
    }
    if (__builtin_expect(p->partial_sums != NULL, 0)) {
        TD_UNROLL for (int row = 0; row < rows; row++) {
            const int32_t *partial = partial_sums_of(p, pixel + row, channel);
            TD_UNROLL for (int panel = 0; panel < panels; panel++) sums[row][panel] = load(partial + panel * LANES);
        }
    }
    if (__builtin_expect(!p->terms, 1)) return;
    TD_UNROLL for (int row = 0; row < rows; row++) {
        const vector term = X86(set1_epi32)(p->terms[pixel + row]);
        TD_UNROLL for (int panel = 0; panel < panels; panel++) sums[row][panel] = X86(add_epi32)(sums[row][panel], term);
    }
}

/* The next panels' weights, fetched a little at each step of the present panels' tiles. Otherwise their first
 * tile would wait for memory. An integer, because the last tiles may take it a little beyond the weights. */
struct stream {
    uintptr_t address, step;
};

TD_INLINE struct stream next_weights(const struct td_product *p, size_t channel, const size_t rows,
                                     const size_t panels) {
    const size_t all = (p->channels + LANES - 1) / LANES, next = channel / LANES + panels;
    /* A prefetch never faults, but each one of an absent page walks the page tables. */
    if (next >= all) return (struct stream){(uintptr_t)p->weights, 0};
    const size_t count = all - next < panels ? all - next : panels;
    const size_t tiles = (p->pixel_count + rows - 1) / rows;
    return (struct stream){(uintptr_t)p->weights + next * p->panel_bytes, count * sizeof(vector) / tiles};
}

TD_INLINE void add_patches(const struct td_product *p, vector sums[MAX_ROWS][MAX_PANELS], size_t pixel,
                           size_t channel, struct stream *ahead, const int rows, const int panels) {
    const uint8_t *patches[MAX_ROWS], *weights = p->weights + channel / LANES * p->panel_bytes;
    TD_UNROLL for (int row = 0; row < rows; row++) patches[row] = p->input + p->pixels[pixel + row];
    size_t segment = 0;
    do {
        size_t k = p->segments[segment];
        const size_t end = k + p->segment_bytes;
        do {
            vector columns[MAX_PANELS];
            TD_UNROLL for (int panel = 0; panel < panels; panel++) {
                columns[panel] = load(weights + panel * p->panel_bytes);
            }
            TD_UNROLL for (int row = 0; row < rows; row++) {
                int32_t lane;
                memcpy(&lane, patches[row] + k, sizeof lane);
                const vector operands = X86(set1_epi32)(lane);
                add_row(sums[row], operands, columns, panels, false);
            }
            weights += sizeof(vector);
            __builtin_prefetch((const void *)ahead->address, 0, 2);
            ahead->address += ahead->step;
        } while ((k += 4) < end);
    } while (++segment < p->segment_count);
}

TD_INLINE void multiply_tile(const struct td_product *p, size_t pixel, size_t channel, struct stream *ahead,
                             const int rows, const int panels) {
    const struct scales *scales = (const struct scales *)p->scales + channel / LANES;
    vector sums[MAX_ROWS][MAX_PANELS];
    begin_tile(p, sums, scales, pixel, channel, rows, panels);
    add_patches(p, sums, pixel, channel, ahead, rows, panels);
    /* Without this, GCC carries a second copy of each accumulator through the loop, in another type. */
    TD_UNROLL for (int row = 0; row < rows; row++) {
        TD_UNROLL for (int panel = 0; panel < panels; panel++) TD_KEEP(sums[row][panel]);
    }
    uint8_t *output = p->output + pixel * p->output_stride;
    __asm__("" : "+r"(output)); /* Or GCC keeps a running address for each store of each mode, on the stack. */
    const size_t count = p->channels - channel;
    if (p->narrowing.mode == TD_RAW) {
        store_sums(sums, output + channel * sizeof(int32_t), p->output_stride, count, rows, panels);
    } else {
        store_rows(sums, scales, p->narrowing, output + channel, p->output_stride, count, rows, panels);
    }
}

/* Whole tiles of `rows` pixels, then smaller ones of `fewer`, then single pixels. */
TD_INLINE void multiply_panels(const struct td_product *p, size_t channel, const int rows, const int fewer,
                               const int panels) {
    size_t pixel = 0;
    struct stream ahead = next_weights(p, channel, rows, panels);
    for (; pixel + rows <= p->pixel_count; pixel += rows) multiply_tile(p, pixel, channel, &ahead, rows, panels);
    for (; pixel + fewer <= p->pixel_count; pixel += fewer) multiply_tile(p, pixel, channel, &ahead, fewer, panels);
    for (; pixel < p->pixel_count; pixel++) multiply_tile(p, pixel, channel, &ahead, 1, panels);
}

/* What winograd.h asks for. */
enum { WORDS = 16, GROUP_VECTORS = 2, MAX_VECTORS = MAX_PANELS };
typedef uint16_t words __attribute__((vector_size(2 * WORDS), may_alias));
typedef vector accumulator;

TD_INLINE vector bias_of(const struct scales *scales, int panel) { return scales[panel].bias; }

TD_INLINE void add_block(vector sums[][GROUP_VECTORS], const words *points, const uint8_t *weights, size_t panel_bytes,
                         const int tiles, const int panels) {
    TD_UNROLL for (int pair = 0; pair < WORDS / 2; pair++) {
        vector columns[GROUP_VECTORS];
        TD_UNROLL for (int panel = 0; panel < panels; panel++) {
            columns[panel] = load(weights + panel * panel_bytes + pair * sizeof(vector));
            TD_KEEP(columns[panel]);
        }
        TD_UNROLL for (int tile = 0; tile < tiles; tile++) {
            int32_t lane;
            memcpy(&lane, (const int32_t *)(points + tile) + pair, sizeof lane);
            const vector operands = X86(set1_epi32)(lane);
            add_row(sums[tile], operands, columns, panels, true);
        }
        /* This stops GCC from taking the accumulators one at a time through the whole block, and spilling. */
        TD_UNROLL for (int tile = 0; tile < tiles; tile++) {
            TD_UNROLL for (int panel = 0; panel < panels; panel++) TD_KEEP(sums[tile][panel]);
        }
    }
}

/* A td_linear's numbers, in every lane. */
struct line {
    vector flips, lower, lower_bias, upper, upper_bias, shift;
    struct limits limits;
};

TD_INLINE vector both_factors(struct td_line line) {
    return X86(set1_epi32)((int32_t)((uint16_t)line.first | (uint32_t)line.second << 16));
}

TD_INLINE struct line spread_line(const struct td_linear *step) {
    return (struct line){
        .flips = X86(set1_epi16)((short)(step->first_flip | step->second_flip << 8)),
        .lower = both_factors(step->lower),
        .lower_bias = X86(set1_epi32)(step->lower.bias),
        .upper = both_factors(step->upper),
        .upper_bias = X86(set1_epi32)(step->upper.bias),
        .shift = X86(set1_epi32)(step->shift),
        .limits = spread(step->narrowing),
    };
}

TD_INLINE vector evaluate(const struct line *line, vector a, vector b) {
    const vector zero = {0};
    const vector low = X86(unpacklo_epi8)(a, b) ^ line->flips, high = X86(unpackhi_epi8)(a, b) ^ line->flips;
    vector v[4] = {X86(unpacklo_epi8)(low, zero), X86(unpackhi_epi8)(low, zero),
                   X86(unpacklo_epi8)(high, zero), X86(unpackhi_epi8)(high, zero)};
    TD_UNROLL for (int i = 0; i < 4; i++) {
        const vector carry = X86(srai_epi32)(dot_words(line->lower_bias, v[i], line->lower), 15);
        v[i] = dot_words(X86(add_epi32)(line->upper_bias, carry), v[i], line->upper);
        v[i] = X86(srav_epi32)(v[i], line->shift);
    }
    return narrow(v[0], v[1], v[2], v[3], &line->limits);
}

#endif
