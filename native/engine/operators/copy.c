/* Strided copies, which serve every operator that only moves elements. */
#include <string.h>

#include "walk.h"

typedef uint8_t bytes16 __attribute__((vector_size(16)));

/* The two innermost loops. Strides are in bytes. */
struct plane {
    const uint8_t *input;
    uint8_t *output;
    ptrdiff_t rows, count;
    ptrdiff_t input_row, output_row, input_step, output_step;
    uint8_t flip;
};

TD_INLINE void move_block(uint8_t *output, const uint8_t *input, uint8_t flip, const size_t size) {
    if (size <= 8) {
        uint64_t few = 0;
        memcpy(&few, input, size);
        few ^= flip * UINT64_C(0x0101010101010101);
        memcpy(output, &few, size);
        return;
    }
    bytes16 block;
    memcpy(&block, input, size);
    block ^= flip;
    memcpy(output, &block, size);
}

/* Contiguous rows of at least `size` bytes. The last block overlaps the one before it. */
TD_INLINE void copy_rows(struct plane p, ptrdiff_t length, const ptrdiff_t size) {
    for (ptrdiff_t row = 0; row < p.rows; row++, p.input += p.input_row, p.output += p.output_row) {
        for (ptrdiff_t i = 0; i < length - size; i += size)
            move_block(p.output + i, p.input + i, p.flip, size);
        move_block(p.output + length - size, p.input + length - size, p.flip, size);
    }
}

TD_INLINE void copy_elements(struct plane p, const size_t size) {
    for (ptrdiff_t row = 0; row < p.rows; row++, p.input += p.input_row, p.output += p.output_row) {
    TD_UNROLL_BY(4) for (ptrdiff_t i = 0; i < p.count; i++) {
            if (size == 1) {
                p.output[i * p.output_step] = p.input[i * p.input_step] ^ p.flip;
            } else {
                memcpy(p.output + i * p.output_step, p.input + i * p.input_step, size);
            }
        }
    }
}

/* Four perfect shuffles of sixteen rows transpose them. */
static void transpose_block(const struct plane *p, ptrdiff_t row, ptrdiff_t column) {
    bytes16 v[2][16];
    TD_UNROLL for (int i = 0; i < 16; i++) {
        memcpy(&v[0][i], p->input + row + (column + i) * p->input_step, 16);
    }
    TD_UNROLL for (int round = 0; round < 4; round++) {
        TD_UNROLL for (int i = 0; i < 8; i++) {
            const bytes16 a = v[round % 2][i], b = v[round % 2][i + 8];
            bytes16 *next = v[1 - round % 2] + 2 * i;
            next[0] = (bytes16){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3],
                                a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
            next[1] = (bytes16){a[8],  b[8],  a[9],  b[9],  a[10], b[10], a[11], b[11],
                                a[12], b[12], a[13], b[13], a[14], b[14], a[15], b[15]};
        }
    }
    const struct plane q = *p;
    TD_UNROLL for (int i = 0; i < 16; i++) {
        v[0][i] ^= q.flip;
        memcpy(q.output + (row + i) * q.output_row + column, &v[0][i], 16);
    }
}

typedef uint32_t four_words __attribute__((vector_size(16)));

/* And two of four rows, for elements of four bytes. */
TD_INLINE void transpose_word_block(const struct plane p, ptrdiff_t row, ptrdiff_t column) {
    four_words v[3][4];
    TD_UNROLL for (int i = 0; i < 4; i++) memcpy(&v[0][i], p.input + 4 * row + (column + i) * p.input_step, 16);
    TD_UNROLL for (int i = 0; i < 4; i++) {
        const four_words a = v[i / 2][i % 2], b = v[i / 2][i % 2 + 2];
        v[i / 2 + 1][i % 2 * 2] = (four_words){a[0], b[0], a[1], b[1]};
        v[i / 2 + 1][i % 2 * 2 + 1] = (four_words){a[2], b[2], a[3], b[3]};
    }
    TD_UNROLL for (int i = 0; i < 4; i++) memcpy(p.output + (row + i) * p.output_row + 4 * column, &v[2][i], 16);
}

/* Sixteen columns at a time fill whole cache lines of the output. */
static void transpose_words(const struct plane p) {
    for (ptrdiff_t start = 0; start < p.count; start += 16) {
        for (ptrdiff_t row = 0; row < p.rows; row += 4) {
            for (ptrdiff_t column = start; column < start + 16 && column < p.count; column += 4) {
                transpose_word_block(p, row + 4 <= p.rows ? row : p.rows - 4, column + 4 <= p.count ? column : p.count - 4);
            }
        }
    }
}

static void transpose_bytes(const struct plane *p) {
    for (ptrdiff_t row = 0; row < p->rows; row += 16) {
        for (ptrdiff_t column = 0; column < p->count; column += 16) {
            transpose_block(p, row + 16 <= p->rows ? row : p->rows - 16,
                            column + 16 <= p->count ? column : p->count - 16);
        }
    }
}

static void copy_plane(struct plane p, ptrdiff_t size) {
    const ptrdiff_t length = p.count * size;
    const bool contiguous = p.input_step == size && p.output_step == size;
    if (contiguous && length > 256 && !p.flip) {
        /* A client may bind one buffer at both ends. */
        for (ptrdiff_t i = 0; i < p.rows; i++)
            memmove(p.output + i * p.output_row, p.input + i * p.input_row, length);
    } else if (contiguous && length >= 8) {
        length >= 16 ? copy_rows(p, length, 16) : copy_rows(p, length, 8);
    } else if (contiguous && length >= 2) {
        length >= 4 ? copy_rows(p, length, 4) : copy_rows(p, length, 2);
    } else if (size == 4 && p.input_row == 4 && p.output_step == 4 && p.rows >= 4 && p.count >= 4) {
        transpose_words(p);
    } else if (size > 1) {
        size == 2 ? copy_elements(p, 2) : size == 4 ? copy_elements(p, 4) : copy_elements(p, 8);
    } else if (p.input_step == 0 && p.output_step == 1 && length >= 16) {
        for (ptrdiff_t i = 0; i < p.rows; i++)
            memset(p.output + i * p.output_row, p.input[i * p.input_row] ^ p.flip, length);
    } else if (p.input_row == 1 && p.output_step == 1 && p.rows >= 16 && p.count >= 16) {
        transpose_bytes(&p);
    } else if (p.input_step == 2 && p.output_step == 1) {
        p.input_step = 2, p.output_step = 1; /* As constants: this is how int16 is split into bytes. */
        copy_elements(p, 1);
    } else {
        copy_elements(p, 1);
    }
}

void td_copy(const struct td_copy *step, const struct td_task *task) {
    const struct td_loops *loops = &step->loops;
    for (struct walk walk = first_run(loops, task); walk.count; next_run(&walk)) {
        int32_t rows = 1;
        if (walk.count == loops->sizes[INNER]) {
            rows = (int32_t)clamp64(walk.remaining / walk.count, 1,
                                    loops->sizes[INNER - 1] - walk.position[INNER - 1]);
        }
        const struct plane plane = {
            .input = (const uint8_t *)locate(task, step->input) + walk.first,
            .output = (uint8_t *)locate(task, step->output) + walk.output,
            .rows = rows,
            .count = walk.count,
            .input_row = loops->first[INNER - 1],
            .output_row = loops->output[INNER - 1],
            .input_step = loops->first[INNER],
            .output_step = loops->output[INNER],
            .flip = step->flip,
        };
        copy_plane(plane, step->element_bytes);
        move(&walk, INNER - 1, rows - 1);
        walk.remaining -= (rows - 1) * walk.count;
    }
}
