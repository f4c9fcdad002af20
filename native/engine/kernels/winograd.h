/* Winograd's method for 3x3 convolutions, exact in integers, written once for every instruction set that gains
 * by it. docs/reference/native.md derives it, and tensord_native/winograd.py transforms the weights.
 *
 * The input under a tile of 4x4 outputs is transformed into 6x6 points, or 9x9 for a stride of 2. Each point is
 * one matrix product of int16 over the channels, and the sums are transformed back. All arithmetic wraps.
 *
 * The file that includes this has defined:
 *   words, WORDS       a vector of that many uint16_t: a block of input channels
 *   accumulator        a vector of sums; LANES output channels make a panel of weights and scales
 *   GROUP_TILES        how many tiles are multiplied at once, by GROUP_VECTORS accumulators each
 *   blocks             a vector of one or more blocks, which are transformed together
 *   load_blocks        staged operands, from the given block on
 *   store_blocks       the first `count` of them, or all, GROUP_TILES apart
 *   add_block          add a block's products with their weights to the accumulators of a group
 *   bias_of            the bias of an accumulator
 *   store_rows         scale, narrow and store accumulators
 */
#ifndef TENSORD_WINOGRAD_H
#define TENSORD_WINOGRAD_H

#include "kernels.h"

typedef uint32_t wrapping __attribute__((vector_size(sizeof(accumulator))));
typedef int32_t integers __attribute__((vector_size(sizeof(accumulator))));

enum { MAX_SIDE = 9, VECTOR_CHANNELS = sizeof(accumulator) / sizeof(int32_t) };

TD_INLINE int side_of(const int stride) { return stride == 1 ? 6 : 9; }

/* A line of inputs, evaluated at 0, 1, -1, 2, -2 and infinity. With a stride of 2, the even inputs meet two
 * taps and are evaluated at 0, 1, -1, 2 and infinity, and the odd ones meet the middle tap as they are. */
TD_INLINE void to_points(blocks t[MAX_SIDE], const blocks d[MAX_SIDE], const int stride) {
    if (stride == 1) {
        const blocks a = d[4] - (d[2] << 2), b = d[3] - (d[1] << 2), c = d[4] - d[2], e = (d[3] - d[1]) << 1;
        t[0] = ((d[0] - d[2]) << 2) + c;
        t[1] = a + b, t[2] = a - b, t[3] = c + e, t[4] = c - e;
        t[5] = d[5] - d[3] - (e << 1);
    } else {
        const blocks a = d[6] - d[2], b = d[6] - d[4];
        t[0] = ((d[0] - d[4]) << 1) + a;
        t[1] = b - (d[2] << 1);
        t[2] = b + ((d[2] - d[4]) << 1);
        t[3] = a;
        t[4] = d[8] - d[4] - (a << 1);
    TD_UNROLL for (int i = 0; i < 4; i++) t[5 + i] = d[2 * i + 1];
    }
}

/* A line of sums, `step` apart, as four outputs. They come out 24 times too large, or 6 for a stride of 2. */
TD_INLINE void from_points(wrapping y[4], const wrapping *sums, const size_t step, const int stride) {
    wrapping m[MAX_SIDE];
    TD_UNROLL for (int i = 0; i < side_of(stride); i++) m[i] = sums[i * step];
    const wrapping even = m[1] + m[2], odd = m[1] - m[2];
    if (stride == 1) {
        const wrapping far_even = m[3] + m[4], far_odd = (m[3] - m[4]) << 1;
        y[0] = even + far_even + m[0];
        y[1] = odd + far_odd;
        y[2] = even + (far_even << 2);
        y[3] = odd + ((far_odd + m[5]) << 2);
    } else {
        y[0] = even + m[3] + m[0] + m[5];
        y[1] = odd + (m[3] << 1) + m[6];
        y[2] = even + (m[3] << 2) + m[7];
        y[3] = odd + (m[3] << 3) + m[4] + m[8];
    }
}

/* Divide by 576 = 9 * 2^6, or by 36 = 9 * 2^2. The division is exact, so 9 has an inverse modulo 2^32. */
TD_INLINE wrapping unscale(wrapping y, const int stride) {
    return (wrapping)((integers)(y * 0x38E38E39) >> (stride == 1 ? 6 : 2));
}

/* Points lie in the order in which they are multiplied: [group][point][block][tile of the group]. */
TD_INLINE void transform_row(const struct td_tile_row *row, const int stride) {
    const struct td_tile_row r = *row;
    const int side = side_of(stride);
    const size_t point_step = r.blocks * GROUP_TILES;
    for (size_t i = 0; i < r.count; i++) {
        const size_t tile = r.first + i;
        words *points = (words *)r.points + tile / GROUP_TILES * side * side * point_step + tile % GROUP_TILES;
        for (size_t block = 0; block < r.blocks; block += sizeof(blocks) / sizeof(words)) {
            const uint8_t *corner = r.staged + i * 4 * stride * r.pixel_bytes;
            blocks columns[MAX_SIDE][MAX_SIDE], line[MAX_SIDE], transformed[MAX_SIDE];
            TD_VECTOR_LOOP for (int x = 0; x < side; x++, corner += r.pixel_bytes) {
                TD_UNROLL for (int y = 0; y < side; y++) line[y] = load_blocks(corner + y * r.row_bytes, block);
                to_points(columns[x], line, stride);
            }
            words *point = points + block * GROUP_TILES;
            TD_VECTOR_LOOP for (int y = 0; y < side; y++) {
                TD_UNROLL for (int x = 0; x < side; x++) line[x] = columns[x][y];
                to_points(transformed, line, stride);
                TD_UNROLL for (int x = 0; x < side; x++, point += point_step) store_blocks(point, transformed[x], r.blocks - block);
            }
        }
    }
}

static void transform_tiles(const struct td_tile_row *row) {
    row->stride == 1 ? transform_row(row, 1) : transform_row(row, 2);
}

/* The next panels' weights, fetched a little with each block. Otherwise their first group would wait for them. */
enum { PREFETCHES = WORDS * LANES / 32 }; /* One for every other cache line of a block's weights. */

struct weights_ahead {
    uintptr_t address, step;
};

/* Sums lie as [point][tile of the group][vector]. */
TD_INLINE void multiply_group(const struct td_tiles *t, const words *points, const uint8_t *panel,
                              struct weights_ahead *ahead, const int tiles, const int vectors) {
    const size_t block_bytes = WORDS * LANES * sizeof(int16_t), depth = t->blocks, panel_bytes = t->panel_bytes;
    const int side = side_of(t->stride);
    accumulator *stored = t->sums;
    struct weights_ahead next = *ahead;
    for (int y = 0; y < side; y++) {
        for (int x = 0; x < side; x++, stored += GROUP_TILES * GROUP_VECTORS) {
            /* The four odd inputs of a stride of 2 share their weights. */
            const uint8_t *weights = panel + ((y < 5 ? y : 5) * 6 + (x < 5 ? x : 5)) * depth * block_bytes;
            accumulator sums[GROUP_TILES][GROUP_VECTORS];
            TD_UNROLL for (int i = 0; i < tiles; i++) {
                TD_UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = (accumulator){0};
            }
            size_t left = depth;
            do {
                add_block(sums, points, weights, panel_bytes, tiles, vectors);
                points += GROUP_TILES, weights += block_bytes;
                TD_UNROLL for (int i = 0; i < PREFETCHES; i++) {
                    __builtin_prefetch((const void *)next.address, 0, 2);
                    next.address += next.step;
                }
            } while (--left);
            TD_UNROLL for (int i = 0; i < tiles; i++) {
                TD_UNROLL for (int v = 0; v < vectors; v++) stored[i * GROUP_VECTORS + v] = sums[i][v];
            }
        }
    }
    *ahead = next;
}

TD_INLINE void finish_tile(const struct td_tiles *t, const wrapping *sums, struct td_tile tile, size_t channel,
                           const int vectors, const int stride) {
    const struct scales *scales = (const struct scales *)t->scales + channel / LANES;
    const size_t step = GROUP_TILES * GROUP_VECTORS, count = t->channels - channel;
    const int side = side_of(stride);
    wrapping columns[MAX_SIDE][GROUP_VECTORS][4];
    TD_VECTOR_LOOP for (int x = 0; x < side; x++) {
        TD_UNROLL for (int v = 0; v < vectors; v++) {
            from_points(columns[x][v], sums + x * step + v, side * step, stride);
        }
    }
    uint8_t *output = tile.output + channel;
    TD_VECTOR_LOOP for (int y = 0; y < tile.rows; y++, output += t->row_stride) {
        accumulator pixels[4][MAX_VECTORS];
        TD_UNROLL for (int v = 0; v < vectors; v++) {
            wrapping line[4];
            from_points(line, &columns[0][v][y], GROUP_VECTORS * 4, stride);
            TD_UNROLL for (int x = 0; x < 4; x++) {
                pixels[x][v] = (accumulator)(unscale(line[x], stride) + (wrapping)bias_of(scales, v));
            }
        }
        /* A tile that juts out of the image goes to a buffer, and what lies within is copied from there. */
        uint8_t edge[4][2 * LANES];
        const bool whole = tile.columns == 4;
        store_rows(pixels, scales, t->narrowing, whole ? output : (uint8_t *)edge, whole ? t->pixel_stride : sizeof *edge, count, 4, vectors);
        if (whole) continue;
        TD_VECTOR_LOOP for (int x = 0; x < tile.columns; x++) {
            uint8_t *pixel = output + x * t->pixel_stride;
            count >= sizeof *edge ? memcpy(pixel, edge[x], sizeof *edge) : memcpy(pixel, edge[x], count);
        }
    }
}

/* The last group is rounded up to a third of a whole one. Its spare tiles make sums that nothing reads. */
TD_INLINE void multiply_tile_panels(const struct td_tiles *t, size_t channel, const int vectors) {
    enum { THIRD = GROUP_TILES / 3 };
    const size_t points = (size_t)side_of(t->stride) * side_of(t->stride), width = vectors * VECTOR_CHANNELS;
    const uint8_t *panel = t->weights + channel / LANES * t->panel_bytes;
    struct weights_ahead ahead = {(uintptr_t)panel, 0};
    if (channel + width < t->channels) {
        const size_t bytes = width / LANES * t->panel_bytes, groups = (t->count + GROUP_TILES - 1) / GROUP_TILES;
        ahead = (struct weights_ahead){(uintptr_t)panel + bytes, bytes / (PREFETCHES * groups * points * t->blocks)};
    }
    const words *group = t->points;
    for (size_t first = 0; first < t->count; first += GROUP_TILES, group += points * t->blocks * GROUP_TILES) {
        const size_t count = t->count - first < GROUP_TILES ? t->count - first : GROUP_TILES;
        if (count > 2 * THIRD) {
            multiply_group(t, group, panel, &ahead, GROUP_TILES, vectors);
        } else if (count > THIRD) {
            multiply_group(t, group, panel, &ahead, 2 * THIRD, vectors);
        } else {
            multiply_group(t, group, panel, &ahead, THIRD, vectors);
        }
        for (size_t i = 0; i < count; i++) {
            const wrapping *sums = (const wrapping *)t->sums + i * GROUP_VECTORS;
            t->stride == 1 ? finish_tile(t, sums, t->tiles[first + i], channel, vectors, 1)
                           : finish_tile(t, sums, t->tiles[first + i], channel, vectors, 2);
        }
    }
}

static void multiply_tiles(const struct td_tiles *tiles) {
    const struct td_tiles t = *tiles;
    size_t channel = 0;
    for (; channel + LANES < t.channels; channel += 2 * LANES) multiply_tile_panels(&t, channel, GROUP_VECTORS);
    if (channel < t.channels) multiply_tile_panels(&t, channel, GROUP_VECTORS / 2);
}

#define TD_WINOGRAD_KERNELS .transform_tiles = transform_tiles, .multiply_tiles = multiply_tiles

#endif
