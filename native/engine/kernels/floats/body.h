/* The kernels that floats.h declares. The file that includes this has defined LANES, the floats in a vector,
 * and TILE_VECTORS, the width of a tile of the matrix product. It also defines what is declared here without a body. */
#include "floats.h"
#include "functions.h"

typedef float vector __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));

TD_INLINE ptrdiff_t at_most(ptrdiff_t limit, ptrdiff_t count) { return count < limit ? count : limit; }

TD_INLINE vector load(const void *address) {
    vector v;
    memcpy(&v, address, sizeof v);
    return v;
}

TD_INLINE float load_one(const uint8_t *address) { return *(const float *)address; }

TD_INLINE vector spread(float x) { return x - (vector){0}; }

TD_INLINE vector where(integers mask, vector chosen, vector other) {
    return (vector)((mask & (integers)chosen) | (~mask & (integers)other));
}

/* A NaN in `x` leaves `kept` as it is, and one in `kept` stays. */
TD_INLINE vector larger(vector kept, vector x) { return where(x > kept, x, kept); }
TD_INLINE vector smaller(vector kept, vector x) { return where(x < kept, x, kept); }

/* Functions of single elements */

static void map(const struct td_float_map *step, const float *first, const float *second, float *output,
                size_t count) {
    const float low = step->low, high = step->high;
#define MAP(function, expression)                            \
    case TD_OP_##function:                                   \
        TD_UNROLL_BY(2) for (size_t i = 0; i < count; i++) { \
            const float a = first[i];                        \
            output[i] = one_nan(expression);                 \
        }                                                    \
        break
#define MAP_PAIR(function, expression) MAP(function, ({ const float b = second[i]; bounded(expression, low, high); }))
    switch (step->function) {
        MAP(IDENTITY, bounded(a, low, high));
        MAP(ABS, fabsf(a));
        MAP(NEG, -a);
        MAP(SIGN, a > 0 ? 1.f : a < 0 ? -1.f : 0);
        MAP(FLOOR, floorf(a));
        MAP(CEIL, ceilf(a));
        MAP(ROUND, rintf(a));
        MAP(SQUARE, a * a);
        MAP(SQRT, sqrtf(a));
        MAP(RSQRT, 1 / sqrtf(a));
        MAP(EXP, exponential(a));
        MAP(LOG, logarithm(a));
        /* In double precision, so that the float does not depend on the last bits of the C library. */
        MAP(SIN, (float)sin(a));
        MAP(COS, (float)cos(a));
        MAP(ERF, copysignf(1 - error_tail(a), a));
        MAP(LOGISTIC, logistic(a));
        MAP(TANH, hyperbolic_tangent(a));
        MAP(ELU, a < 0 ? finite_exp(a) - 1 : a);
        MAP(GELU, gelu(a));
        MAP(APPROXIMATE_GELU, approximate_gelu(a));
        MAP(HARD_SWISH, a * bounded(a + 3, 0, 6) / 6);
        MAP_PAIR(ADD, a + b);
        MAP_PAIR(SUB, a - b);
        MAP_PAIR(MUL, a * b);
        MAP_PAIR(DIV, a / b);
        MAP_PAIR(FLOOR_DIV, (float)floor((double)a / (double)b));
        MAP_PAIR(FLOOR_MOD, floor_remainder(a, b));
        MAP_PAIR(POW, power(a, b));
        MAP_PAIR(MAXIMUM, a > b ? a : b);
        MAP_PAIR(MINIMUM, a < b ? a : b);
        MAP_PAIR(PRELU, a * (a >= 0 ? 1 : b));
        MAP_PAIR(SQUARED_DIFFERENCE, (a - b) * (a - b));
        MAP_PAIR(EQUAL, a == b ? 1.f : 0);
        MAP_PAIR(NOT_EQUAL, a != b ? 1.f : 0);
        MAP_PAIR(LESS, a < b ? 1.f : 0);
        MAP_PAIR(LESS_EQUAL, a <= b ? 1.f : 0);
        MAP_PAIR(GREATER, a > b ? 1.f : 0);
        MAP_PAIR(GREATER_EQUAL, a >= b ? 1.f : 0);
    }
#undef MAP_PAIR
#undef MAP
}

/* Rows side by side, one in each lane, so that a sum along a row keeps its order */

/* Four floats from each of rows 0, 4, 8 and so on, `offset` bytes into them. */
TD_INLINE vector load_quads(const uint8_t *const rows[], ptrdiff_t offset);
TD_INLINE void store_quads(uint8_t *const rows[], ptrdiff_t offset, vector quads);

/* Where each lane's row starts. Lanes for which there is none repeat the last. */
TD_INLINE void find_rows(const uint8_t *rows[LANES], const uint8_t *first, ptrdiff_t count, ptrdiff_t stride) {
    TD_UNROLL for (int i = 0; i < LANES; i++) rows[i] = first + at_most(count - 1, i) * stride;
}

/* Two perfect shuffles transpose the square in each 128 bits of four vectors. */
TD_INLINE void transpose_quads(vector v[4]) {
    integers lower;
    TD_UNROLL for (int lane = 0; lane < LANES; lane++) lower[lane] = lane / 4 * 4 + lane % 4 / 2 + lane % 2 * LANES;
    TD_UNROLL for (int round = 0; round < 2; round++) {
        const vector a = v[0], b = v[1], c = v[2], d = v[3];
        v[0] = __builtin_shuffle(a, c, lower), v[1] = __builtin_shuffle(a, c, lower + 2);
        v[2] = __builtin_shuffle(b, d, lower), v[3] = __builtin_shuffle(b, d, lower + 2);
    }
}

TD_INLINE void load_four_columns(vector columns[4], const uint8_t *const rows[LANES], ptrdiff_t offset) {
    TD_UNROLL for (int i = 0; i < 4; i++) columns[i] = load_quads(rows + i, offset);
    transpose_quads(columns);
}

TD_INLINE vector load_column(const uint8_t *const rows[LANES], ptrdiff_t offset) {
    vector column = {0};
    TD_UNROLL for (int i = 0; i < LANES; i++) column[i] = load_one(rows[i] + offset);
    return column;
}

static void softmax(const struct td_float_softmax *step, const float *input, float *output, size_t count,
                    void *scratch) {
    const ptrdiff_t size = step->size, whole = size / 4 * 4;
    const float beta = step->beta;
    vector *columns = scratch;
    for (ptrdiff_t row = 0; row < (ptrdiff_t)count; row += LANES) {
        const uint8_t *rows[LANES];
        find_rows(rows, (const uint8_t *)(input + row * size), count - row, 4 * size);
        vector largest = spread(-INFINITY), sum = {0};
        for (ptrdiff_t i = 0; i < whole; i += 4) {
            vector v[4];
            load_four_columns(v, rows, 4 * i);
            TD_UNROLL for (int j = 0; j < 4; j++) columns[i + j] = v[j];
            largest = larger(largest, larger(larger(v[0], v[1]), larger(v[2], v[3])));
        }
        for (ptrdiff_t i = whole; i < size; i++) largest = larger(largest, columns[i] = load_column(rows, 4 * i));

        for (ptrdiff_t i = 0; i < size; i++) columns[i] = (columns[i] - largest) * beta;
        float *all = scratch;
        TD_UNROLL_BY(2) for (ptrdiff_t i = 0; i < size * LANES; i++) {
            const float x = all[i], y = finite_exp(x);
            all[i] = x <= 0 ? y : NAN;
        }
        for (ptrdiff_t i = 0; i < size; i++) sum += columns[i];

        /* One NaN among the exponentials makes all of a row's results NaN. */
        const vector factor = 1 / sum, nan = spread(NAN);
        find_rows(rows, (const uint8_t *)(output + row * size), count - row, 4 * size);
        uint8_t *const *targets = (uint8_t *const *)rows;
        for (ptrdiff_t i = 0; i < whole; i += 4) {
            vector v[4];
            TD_UNROLL for (int j = 0; j < 4; j++) v[j] = where(sum == sum, columns[i + j] * factor, nan);
            transpose_quads(v);
            TD_UNROLL for (int j = 0; j < 4; j++) store_quads(targets + j, 4 * i, v[j]);
        }
        for (ptrdiff_t i = whole; i < size; i++) {
            const vector column = where(sum == sum, columns[i] * factor, nan);
            TD_UNROLL for (int lane = 0; lane < LANES; lane++) ((float *)targets[lane])[i] = column[lane];
        }
    }
}

/* Folds */

enum { FOLDED_VECTORS = 4, DOT = -1 /* The function of a sum that has weights. */ };

struct folding {
    vector value;
    integers index;
};

TD_INLINE struct folding begin_folding(const int function) {
    const bool upwards = function == TD_OP_MAXIMUM || function == TD_OP_ARG_MAX;
    const bool downwards = function == TD_OP_MINIMUM || function == TD_OP_ARG_MIN;
    return (struct folding){.value = spread(upwards ? -INFINITY : downwards ? INFINITY : function == TD_OP_MUL)};
}

TD_INLINE void fold_in(struct folding *f, vector x, int32_t tap, const int function) {
    if (function == TD_OP_ARG_MAX || function == TD_OP_ARG_MIN) {
        const integers better = function == TD_OP_ARG_MAX ? x > f->value : x < f->value;
        f->index = (better & tap) | (~better & f->index);
    }
    if (function == TD_OP_MAXIMUM || function == TD_OP_ARG_MAX) f->value = larger(f->value, x);
    if (function == TD_OP_MINIMUM || function == TD_OP_ARG_MIN) f->value = smaller(f->value, x);
    if (function == TD_OP_ADD || function == DOT) f->value += x;
    if (function == TD_OP_MUL) f->value *= x;
}

TD_INLINE void end_folding(struct folding f, uint8_t *output, ptrdiff_t count, const int function) {
    const bool finds = function == TD_OP_ARG_MAX || function == TD_OP_ARG_MIN;
    const vector result = finds ? (vector)f.index : where(f.value == f.value, f.value, spread(NAN));
    memcpy(output, &result, count * sizeof(float));
}

/* Vectors of results from number `first` on, of which neighbours read neighbouring elements and weights. */
TD_INLINE void fold_across(const struct td_fold *s, const struct td_float_run *r, ptrdiff_t first,
                           const int vectors, const int function) {
    struct folding f[FOLDED_VECTORS];
    TD_UNROLL for (int i = 0; i < vectors; i++) f[i] = begin_folding(function);
    for (ptrdiff_t y = 0, tap = 0; y < s->taps.rows; y++) {
        for (ptrdiff_t x = 0; x < s->taps.columns; x++, tap++) {
            const uint8_t *input = r->input + y * s->taps.row_stride + x * s->taps.column_stride;
            TD_UNROLL for (int i = 0; i < vectors; i++) {
                const ptrdiff_t offset = 4 * (first + i * LANES);
                vector v = load(input + offset);
                if (function == DOT) v *= load(r->weights + tap * s->weight_step + offset);
                fold_in(&f[i], v, (int32_t)tap, function);
            }
        }
    }
    TD_UNROLL for (int i = 0; i < vectors; i++) end_folding(f[i], r->output + 4 * (first + i * LANES), LANES, function);
}

/* Up to LANES results from number `first` on, whose elements and weights lie anywhere. */
TD_INLINE void fold_along(const struct td_fold *s, const struct td_float_run *r, ptrdiff_t first, const int function) {
    const ptrdiff_t count = at_most(LANES, r->count - first);
    const ptrdiff_t in_fours = s->taps.column_stride == 4 && !r->weight_stride ? s->taps.columns / 4 * 4 : 0;
    const uint8_t *rows[LANES];
    find_rows(rows, r->input + first * r->input_stride, count, r->input_stride);
    struct folding f = begin_folding(function);
    for (ptrdiff_t y = 0, tap = 0; y < s->taps.rows; y++) {
        for (ptrdiff_t x = 0; x < in_fours; x += 4) {
            vector v[4];
            load_four_columns(v, rows, y * s->taps.row_stride + 4 * x);
            TD_UNROLL for (int i = 0; i < 4; i++, tap++) {
                if (function == DOT) v[i] *= load_one(r->weights + tap * s->weight_step);
                fold_in(&f, v[i], (int32_t)tap, function);
            }
        }
        for (ptrdiff_t x = in_fours; x < s->taps.columns; x++, tap++) {
            vector v = load_column(rows, y * s->taps.row_stride + x * s->taps.column_stride);
            if (function == DOT) {
                const uint8_t *weights[LANES];
                find_rows(weights, r->weights + first * r->weight_stride, count, r->weight_stride);
                v *= load_column(weights, tap * s->weight_step);
            }
            fold_in(&f, v, (int32_t)tap, function);
        }
    }
    uint8_t *output = r->output + 4 * first;
    count == LANES ? end_folding(f, output, LANES, function) : end_folding(f, output, count, function);
}

TD_INLINE void fold_run(const struct td_fold *s, const struct td_float_run *r, const int function) {
    ptrdiff_t done = 0;
    if (r->count < LANES || r->input_stride != 4 || (function == DOT && r->weight_stride != 4)) {
        for (; done < r->count; done += LANES) fold_along(s, r, done, function);
        return;
    }
    for (const ptrdiff_t wide = FOLDED_VECTORS * LANES; done + wide <= r->count; done += wide) {
        fold_across(s, r, done, FOLDED_VECTORS, function);
    }
    for (; done < r->count; done += LANES) fold_across(s, r, at_most(r->count - LANES, done), 1, function);
}

static void fold(const struct td_fold *step, const struct td_float_run *run) {
    switch (run->weights ? DOT : step->function) {
    case DOT: fold_run(step, run, DOT); break;
    case TD_OP_ADD: fold_run(step, run, TD_OP_ADD); break;
    case TD_OP_MUL: fold_run(step, run, TD_OP_MUL); break;
    case TD_OP_MAXIMUM: fold_run(step, run, TD_OP_MAXIMUM); break;
    case TD_OP_MINIMUM: fold_run(step, run, TD_OP_MINIMUM); break;
    case TD_OP_ARG_MAX: fold_run(step, run, TD_OP_ARG_MAX); break;
    case TD_OP_ARG_MIN: fold_run(step, run, TD_OP_ARG_MIN); break;
    }
}

/* The matrix product */

enum { TILE_ROWS = 6, FEWER_ROWS = 4 };

TD_INLINE void multiply_tile(const struct td_float_product *s, const float *bias, const struct td_float_run *r,
                             ptrdiff_t first_row, ptrdiff_t column, const int rows, const int vectors) {
    vector sums[TILE_ROWS][TILE_VECTORS];
    TD_UNROLL for (int i = 0; i < rows; i++) TD_UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = (vector){0};
    const float *weights = (const float *)r->weights + column;
    const uint8_t *patch = r->input + first_row * r->input_stride;
    for (int32_t y = 0; y < s->taps.rows; y++) {
        for (int32_t x = 0; x < s->taps.columns; x++) {
            const uint8_t *input = patch + y * s->taps.row_stride + x * s->taps.column_stride;
            for (int32_t k = 0; k < s->depth; k++, input += sizeof(float), weights += s->weight_columns) {
                vector w[TILE_VECTORS];
                TD_UNROLL for (int j = 0; j < vectors; j++) w[j] = load(weights + j * LANES);
                TD_UNROLL for (int i = 0; i < rows; i++) {
                    const float element = load_one(input + i * r->input_stride);
                    TD_UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += element * w[j];
                }
            }
        }
    }
    TD_UNROLL for (int i = 0; i < rows; i++) {
        float *output = (float *)(r->output + (first_row + i) * r->output_stride) + column;
        TD_UNROLL for (int j = 0; j < vectors; j++) {
            vector y = sums[i][j] + load(bias + column + j * LANES);
            y = where(y == y, smaller(larger(y, spread(s->low)), spread(s->high)), spread(NAN));
            if (vectors > 1 || s->columns >= LANES) {
                memcpy(output + j * LANES, &y, sizeof y);
            } else {
                for (int32_t lane = 0; lane < s->columns; lane++) output[lane] = y[lane];
            }
        }
    }
}

TD_INLINE void multiply_columns(const struct td_float_product *s, const float *bias,
                                const struct td_float_run *r, ptrdiff_t column, const int vectors) {
    if (r->count < TILE_ROWS) {
        for (ptrdiff_t row = 0; row < r->count; row++) multiply_tile(s, bias, r, row, column, 1, vectors);
        return;
    }
    ptrdiff_t row = 0;
    for (; r->count - row > FEWER_ROWS; row += TILE_ROWS) {
        multiply_tile(s, bias, r, at_most(r->count - TILE_ROWS, row), column, TILE_ROWS, vectors);
    }
    if (row < r->count) multiply_tile(s, bias, r, r->count - FEWER_ROWS, column, FEWER_ROWS, vectors);
}

/* The last tile in either direction overlaps the one before it. */
static void multiply(const struct td_float_product *step, const float *bias, const struct td_float_run *run) {
    const struct td_float_product s = *step;
    const struct td_float_run r = *run;
    const ptrdiff_t wide = TILE_VECTORS * LANES;
    ptrdiff_t column = 0;
    for (; column + wide <= s.columns; column += wide) multiply_columns(&s, bias, &r, column, TILE_VECTORS);
    if (TILE_VECTORS > 2 && column + 2 * LANES <= s.columns) {
        multiply_columns(&s, bias, &r, column, 2);
        column += 2 * LANES;
    }
    for (; column < s.columns; column += LANES) {
        multiply_columns(&s, bias, &r, s.columns < LANES ? 0 : at_most(s.columns - LANES, column), 1);
    }
}
