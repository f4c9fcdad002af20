/* The kernels that floats.h declares. The file that includes this has defined LANES, the floats in a vector,
 * and TILE_VECTORS, the width of a tile of the matrix product. */
#include "floats.h"
#include "functions.h"

typedef float vector __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));

#define EACH_LANE TD_VECTOR_LOOP for (int lane = 0; lane < LANES; lane++)

TD_INLINE ptrdiff_t at_most(ptrdiff_t limit, ptrdiff_t count) { return count < limit ? count : limit; }

TD_INLINE vector load(const void *address) {
    vector v;
    memcpy(&v, address, sizeof v);
    return v;
}

TD_INLINE float load_one(const uint8_t *address) { return *(const float *)address; }

/* Functions of single elements */

static void map(const struct td_float_map *step, const float *first, const float *second, float *output,
                size_t count) {
    const float low = step->low, high = step->high;
#define MAP(function, expression)                                \
    case TD_OP_##function:                                       \
        for (size_t i = 0; i < count; i++) {                     \
            const float a = first[i], b = second[i];             \
            (void)b;                                             \
            output[i] = one_nan(bounded(expression, low, high)); \
        }                                                        \
        break
    switch (step->function) {
        MAP(IDENTITY, a);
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
        MAP(SIN, sine(a, 0));
        MAP(COS, sine(a, 1));
        MAP(ERF, copysignf(1 - error_tail(a), a));
        MAP(LOGISTIC, logistic(a));
        MAP(TANH, hyperbolic_tangent(a));
        MAP(ELU, a < 0 ? finite_exp(a) - 1 : a);
        MAP(GELU, gelu(a));
        MAP(APPROXIMATE_GELU, approximate_gelu(a));
        MAP(HARD_SWISH, a * bounded(a + 3, 0, 6) / 6);
        MAP(ADD, a + b);
        MAP(SUB, a - b);
        MAP(MUL, a * b);
        MAP(DIV, a / b);
        MAP(FLOOR_DIV, (float)floor((double)a / (double)b));
        MAP(FLOOR_MOD, floor_remainder(a, b));
        MAP(POW, power(a, b));
        MAP(MAXIMUM, a > b ? a : b);
        MAP(MINIMUM, a < b ? a : b);
        MAP(PRELU, a * (a >= 0 ? 1 : b));
        MAP(SQUARED_DIFFERENCE, (a - b) * (a - b));
        MAP(EQUAL, a == b ? 1.f : 0);
        MAP(NOT_EQUAL, a != b ? 1.f : 0);
        MAP(LESS, a < b ? 1.f : 0);
        MAP(LESS_EQUAL, a <= b ? 1.f : 0);
        MAP(GREATER, a > b ? 1.f : 0);
        MAP(GREATER_EQUAL, a >= b ? 1.f : 0);
    }
#undef MAP
}

/* Rows side by side, one in each lane, so that a sum along a row keeps its order */

/* Up to LANES rows of as many elements. Strides are in bytes. */
struct block {
    ptrdiff_t rows, columns, row_stride, column_stride;
};

/* log2(LANES) perfect shuffles of the rows transpose them. */
TD_INLINE void transpose(vector v[LANES]) {
    integers lower, upper;
    TD_UNROLL for (int lane = 0; lane < LANES; lane++) lower[lane] = lane / 2 + lane % 2 * LANES;
    upper = lower + LANES / 2;
    TD_UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vector next[LANES];
        TD_UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = __builtin_shuffle(v[i], v[i + LANES / 2], lower);
            next[2 * i + 1] = __builtin_shuffle(v[i], v[i + LANES / 2], upper);
        }
        TD_UNROLL for (int i = 0; i < LANES; i++) v[i] = next[i];
    }
}

/* Column i goes to columns[i]. Lanes for which there is no row repeat the last. */
static void load_columns(vector *columns, const uint8_t *input, struct block b) {
    if (b.columns < LANES || b.column_stride != sizeof(float)) {
        for (ptrdiff_t i = 0; i < b.columns; i++, input += b.column_stride) {
            vector column;
            TD_UNROLL for (int row = 0; row < LANES; row++) {
                column[row] = load_one(input + at_most(b.rows - 1, row) * b.row_stride);
            }
            columns[i] = column;
        }
        return;
    }
    for (ptrdiff_t next = 0; next < b.columns; next += LANES) {
        const ptrdiff_t first = at_most(b.columns - LANES, next); /* The last square overlaps. */
        const uint8_t *row = input + first * sizeof(float);
        vector v[LANES];
        TD_UNROLL for (int i = 0; i < LANES; i++) {
            v[i] = load(row);
            row += i + 1 < b.rows ? b.row_stride : 0;
        }
        transpose(v);
        TD_UNROLL for (int i = 0; i < LANES; i++) columns[first + i] = v[i];
    }
}

/* Into contiguous rows. */
static void store_columns(const vector *columns, float *output, struct block b) {
    if (b.columns < LANES) {
        for (ptrdiff_t row = 0; row < b.rows; row++) {
            for (ptrdiff_t i = 0; i < b.columns; i++) *output++ = columns[i][row];
        }
        return;
    }
    for (ptrdiff_t next = 0; next < b.columns; next += LANES) {
        const ptrdiff_t first = at_most(b.columns - LANES, next);
        vector v[LANES];
        TD_UNROLL for (int i = 0; i < LANES; i++) v[i] = columns[first + i];
        transpose(v);
        TD_UNROLL for (int row = 0; row < LANES; row++) {
            if (row < b.rows) memcpy(output + row * b.columns + first, &v[row], sizeof(vector));
        }
    }
}

static void softmax(const struct td_float_softmax *step, const float *input, float *output, size_t rows,
                    void *scratch) {
    const ptrdiff_t size = step->size;
    const float beta = step->beta;
    float(*columns)[LANES] = scratch;
    for (size_t row = 0; row < rows; row += LANES) {
        const struct block b = {at_most(LANES, (ptrdiff_t)(rows - row)), size, size * 4, 4};
        load_columns(scratch, (const uint8_t *)(input + row * size), b);
        float largest[LANES], sum[LANES] = {0};
        EACH_LANE largest[lane] = -INFINITY;
        for (ptrdiff_t i = 0; i < size; i++) {
            EACH_LANE largest[lane] = columns[i][lane] > largest[lane] ? columns[i][lane] : largest[lane];
        }
        for (ptrdiff_t i = 0; i < size; i++) {
            EACH_LANE {
                const float x = (columns[i][lane] - largest[lane]) * beta, y = finite_exp(x);
                sum[lane] += columns[i][lane] = x <= 0 ? y : NAN;
            }
        }
        EACH_LANE sum[lane] = 1 / sum[lane];
        for (ptrdiff_t i = 0; i < size; i++) EACH_LANE columns[i][lane] = one_nan(columns[i][lane] * sum[lane]);
        store_columns(scratch, output + row * size, b);
    }
}

/* Folds */

enum { FOLDED = 64, DOT = -1 }; /* Results under way at once, and the sum that has weights. */

struct folding {
    float value[FOLDED];
    int32_t index[FOLDED];
};

TD_INLINE void fold_in(struct folding *restrict f, ptrdiff_t i, float x, int32_t tap, const int function) {
    const float old = f->value[i];
    const bool better = function == TD_OP_MAXIMUM || function == TD_OP_ARG_MAX ? x > old : x < old;
    f->value[i] = function == TD_OP_ADD || function == DOT ? old + x
                  : function == TD_OP_MUL                  ? old * x
                  : better                                 ? x
                                                           : old;
    if (function == TD_OP_ARG_MAX || function == TD_OP_ARG_MIN) f->index[i] = better ? tap : f->index[i];
}

/* Neighbouring results read neighbouring elements. */
TD_INLINE void fold_across(struct folding *f, struct td_taps taps, ptrdiff_t weight_step,
                           struct td_float_run r, const int function) {
    for (int32_t y = 0, tap = 0; y < taps.rows; y++) {
        for (int32_t x = 0; x < taps.columns; x++, tap++) {
            const float *input = (const float *)(r.input + y * taps.row_stride + x * taps.column_stride);
            const float *weights = function == DOT ? (const float *)(r.weights + tap * weight_step) : input;
            for (ptrdiff_t i = 0; i < r.count; i++) {
                fold_in(f, i, function == DOT ? input[i] * weights[i] : input[i], tap, function);
            }
        }
    }
}

/* Up to LANES results with the same weights, whose elements lie anywhere. */
TD_INLINE void fold_along(struct folding *f, struct td_taps taps, ptrdiff_t weight_step, struct td_float_run r,
                          const int function) {
    vector columns[FOLDED];
    for (int32_t y = 0, tap = 0; y < taps.rows; y++) {
        for (int32_t x = 0; x < taps.columns; x += FOLDED) {
            const struct block b = {r.count, at_most(FOLDED, taps.columns - x), r.input_stride,
                                    taps.column_stride};
            load_columns(columns, r.input + y * taps.row_stride + x * taps.column_stride, b);
            for (ptrdiff_t i = 0; i < b.columns; i++, tap++) {
                if (function == DOT) columns[i] *= load_one(r.weights + tap * weight_step);
                EACH_LANE fold_in(f, lane, ((const float *)&columns[i])[lane], tap, function);
            }
        }
    }
}

TD_INLINE void fold_run(const struct td_fold *step, struct td_float_run run, const float start,
                        const int function) {
    const bool across = run.input_stride == 4 && (function != DOT || run.weight_stride == 4);
    const bool finds = function == TD_OP_ARG_MAX || function == TD_OP_ARG_MIN;
    for (ptrdiff_t done = 0; done < run.count; done += across ? FOLDED : LANES) {
        struct td_float_run r = run;
        r.count = at_most(across ? FOLDED : LANES, run.count - done);
        r.input += done * run.input_stride;
        if (function == DOT) r.weights += done * run.weight_stride;
        struct folding f;
        for (int i = 0; i < FOLDED; i++) f.value[i] = start, f.index[i] = 0;
        if (across) {
            fold_across(&f, step->taps, step->weight_step, r, function);
        } else {
            fold_along(&f, step->taps, step->weight_step, r, function);
        }
        float *output = (float *)run.output + done;
        for (ptrdiff_t i = 0; i < r.count; i++) {
            finds ? (void)(((int32_t *)output)[i] = f.index[i]) : (void)(output[i] = one_nan(f.value[i]));
        }
    }
}

static void fold(const struct td_fold *step, const struct td_float_run *run) {
    switch (run->weights ? DOT : step->function) {
    case DOT: fold_run(step, *run, 0, DOT); break;
    case TD_OP_ADD: fold_run(step, *run, 0, TD_OP_ADD); break;
    case TD_OP_MUL: fold_run(step, *run, 1, TD_OP_MUL); break;
    case TD_OP_MAXIMUM: fold_run(step, *run, -INFINITY, TD_OP_MAXIMUM); break;
    case TD_OP_MINIMUM: fold_run(step, *run, INFINITY, TD_OP_MINIMUM); break;
    case TD_OP_ARG_MAX: fold_run(step, *run, -INFINITY, TD_OP_ARG_MAX); break;
    case TD_OP_ARG_MIN: fold_run(step, *run, INFINITY, TD_OP_ARG_MIN); break;
    }
}

/* The matrix product */

enum { TILE_ROWS = 6 };

TD_INLINE vector where(integers mask, vector chosen, vector other) {
    return (vector)((mask & (integers)chosen) | (~mask & (integers)other));
}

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
    const vector low = s->low - (vector){0}, high = s->high - (vector){0}, nan = NAN - (vector){0};
    TD_UNROLL for (int i = 0; i < rows; i++) {
        float *output = (float *)(r->output + (first_row + i) * r->output_stride) + column;
        TD_UNROLL for (int j = 0; j < vectors; j++) {
            vector y = sums[i][j] + load(bias + column + j * LANES);
            y = where(y == y, where(high < y, high, where(low > y, low, y)), nan);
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
    for (ptrdiff_t row = 0; row < r->count; row += TILE_ROWS) {
        multiply_tile(s, bias, r, at_most(r->count - TILE_ROWS, row), column, TILE_ROWS, vectors);
    }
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
