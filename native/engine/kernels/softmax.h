/* The softmax of bytes, in plain C that compilers vectorize. plain.h includes it for each instruction set.
 *
 * A row by itself is one long chain of dependent operations. So a block of rows goes through each stage
 * together, and the CPU has many chains to overlap.
 */
#ifndef TENSORD_SOFTMAX_H
#define TENSORD_SOFTMAX_H

#include "fixedpoint.h"
#include "kernels.h"

/* 1 / (1 + x) for x in [0, 1), both in Q0.31: three Newton steps in Q2.29 from 48/17 - 32/17 d. */
TD_INLINE int32_t reciprocal_of_one_plus(int32_t x) {
    const int32_t half_denominator = (int32_t)(((uint32_t)x >> 1) + (1 << 30));
    int32_t estimate = 1515870810 + multiply_high(half_denominator, -1010580540);
    TD_UNROLL for (int i = 0; i < 3; i++) {
        const int32_t error = (1 << 29) - multiply_high(half_denominator, estimate);
        estimate += 4 * multiply_high(estimate, error); /* The error is below 1/17, so this cannot overflow. */
    }
    return estimate < 1 << 30 ? 2 * estimate : INT32_MAX;
}

TD_INLINE void softmax_block(const struct td_softmax_block *block, const size_t size) {
    const struct td_softmax_block b = *block;
    const uint8_t *restrict bytes = b.bytes;
    uint32_t *restrict powers = b.scratch;
    for (size_t start = 0; start < b.rows * size; start += size) {
        uint8_t largest = 0;
        TD_VECTOR_LOOP for (size_t i = 0; i < size; i++) largest = bytes[start + i] > largest ? bytes[start + i] : largest;
        const uint32_t *from_largest = b.exponentials + largest;
        TD_UNROLL for (size_t i = 0; i < size; i++) powers[start + i] = *(from_largest - bytes[start + i]);
    }

    int32_t reciprocals[TD_SOFTMAX_ROWS], shifts[TD_SOFTMAX_ROWS];
    for (size_t row = 0; row < b.rows; row++) {
        uint64_t sum = 0; /* With 19 fractional bits. The largest element alone makes it 1. */
        for (size_t start = 0; start < size; start += 4096) {
            const uint32_t *part = powers + row * size + start;
            const size_t count = size - start < 4096 ? size - start : 4096;
            uint32_t partial = 0;
            TD_VECTOR_LOOP for (size_t i = 0; i < count; i++) partial += (part[i] + (1 << 11)) >> 12;
            sum += partial;
        }
        const int leading_zeros = __builtin_clzll(sum);
        reciprocals[row] = (int32_t)((sum << leading_zeros >> 32) & INT32_MAX);
        /* A shift of 32 already leaves 0. */
        shifts[row] = min32((44 - leading_zeros) + 31 - 8 * b.range.output_bytes, 32);
    }
    for (size_t row = 0; row < b.rows; row++) reciprocals[row] = reciprocal_of_one_plus(reciprocals[row]);

    /* Nothing is negative, so shift_rounding is a shift by one less, and a halving that rounds upwards. */
    for (size_t row = 0; row < b.rows; row++) {
        const uint32_t reciprocal = reciprocals[row], shift = shifts[row] - 1;
        TD_VECTOR_LOOP for (size_t i = row * size; i < (row + 1) * size; i++) {
            powers[i] = (uint32_t)(((uint64_t)reciprocal * powers[i] + (1 << 30)) >> 31) >> shift;
        }
    }
    for (size_t i = 0; i < b.rows * size; i++) {
        const int32_t steps = (int32_t)((powers[i] + 1) >> 1);
        store_element(b.output, i, min32(steps + b.range.zero_point, b.range.high), b.range.output_bytes);
    }
}

/* YOLO's box distributions are 16 long, which as a constant leaves no loop within a row. */
static void softmax_bytes(const struct td_softmax_block *block) {
    block->size == 16 ? softmax_block(block, 16) : softmax_block(block, block->size);
}

#endif
