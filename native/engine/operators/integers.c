/* Operators on integers that are not quantized, such as indices, and on truth values. */
#include "integers.h"

#include "walk.h"

enum { BLOCK = 128 }; /* Elements are widened to int64 this many at a time, so that one loop serves all types. */

TD_INLINE void widen_as(int64_t *restrict block, const uint8_t *input, ptrdiff_t stride, ptrdiff_t count,
                        const int32_t type) {
    for (ptrdiff_t i = 0; i < count; i++) block[i] = load_integer(input + i * stride, 0, type);
}

static void widen(int64_t *block, const uint8_t *input, ptrdiff_t stride, ptrdiff_t count, int32_t type) {
    WITH_INTEGER_TYPE(type, widen_as, block, input, stride, count);
}

TD_INLINE void narrow_as(const int64_t *restrict block, void *output, ptrdiff_t count, const int32_t type) {
    for (ptrdiff_t i = 0; i < count; i++) store_integer(output, i, block[i], type);
}

static void narrow(const int64_t *block, void *output, ptrdiff_t count, int32_t type) {
    WITH_INTEGER_TYPE(type, narrow_as, block, output, count);
}

/* The one quotient that overflows, of the least number by -1, wraps around instead of trapping. */
TD_INLINE int64_t quotient(int64_t a, int64_t b) { return b == -1 ? (int64_t)-(uint64_t)a : a / b; }
TD_INLINE int64_t remainder_of(int64_t a, int64_t b) { return b == -1 ? 0 : a % b; }

/* Whether the quotient was cut upwards. */
TD_INLINE bool above_floor(int64_t a, int64_t b) { return remainder_of(a, b) != 0 && (a < 0) != (b < 0); }

/* The results replace the first operands. Returns false if a divisor is 0. */
static bool combine(int32_t function, int64_t *restrict first, const int64_t *restrict second, ptrdiff_t count) {
    if (function == TD_OP_DIV || function == TD_OP_FLOOR_DIV || function == TD_OP_FLOOR_MOD) {
        for (ptrdiff_t i = 0; i < count; i++) {
            if (!second[i]) return false;
        }
    }
#define COMBINE(function, expression)                  \
    case TD_OP_##function:                             \
        for (ptrdiff_t i = 0; i < count; i++) {        \
            const int64_t a = first[i], b = second[i]; \
            (void)b;                                   \
            first[i] = (int64_t)(expression);          \
        }                                              \
        break
    switch (function) {
        COMBINE(ABS, a < 0 ? -(uint64_t)a : (uint64_t)a);
        COMBINE(NEG, -(uint64_t)a);
        COMBINE(SIGN, (a > 0) - (a < 0));
        COMBINE(LOGICAL_NOT, !a);
        COMBINE(ADD, (uint64_t)a + b);
        COMBINE(SUB, (uint64_t)a - b);
        COMBINE(MUL, (uint64_t)a * b);
        COMBINE(DIV, quotient(a, b));
        COMBINE(FLOOR_DIV, quotient(a, b) - above_floor(a, b));
        COMBINE(FLOOR_MOD, remainder_of(a, b) + (above_floor(a, b) ? b : 0));
        COMBINE(MAXIMUM, a > b ? a : b);
        COMBINE(MINIMUM, a < b ? a : b);
        COMBINE(SQUARED_DIFFERENCE, ((uint64_t)a - b) * ((uint64_t)a - b));
        COMBINE(EQUAL, a == b);
        COMBINE(NOT_EQUAL, a != b);
        COMBINE(LESS, a < b);
        COMBINE(LESS_EQUAL, a <= b);
        COMBINE(GREATER, a > b);
        COMBINE(GREATER_EQUAL, a >= b);
        COMBINE(LOGICAL_AND, a && b);
        COMBINE(LOGICAL_OR, a || b);
        COMBINE(BITWISE_XOR, a ^ b);
        COMBINE(RIGHT_SHIFT, a >> clamp64(b, 0, 63));
    }
#undef COMBINE
    return true;
}

void td_integer_map(const struct td_integer_map *step, const struct td_task *task) {
    const uint8_t *first = locate(task, step->first), *second = locate(task, step->second);
    uint8_t *output = locate(task, step->output);
    const ptrdiff_t first_stride = step->loops.first[INNER], second_stride = step->loops.second[INNER];
    const ptrdiff_t output_bytes = type_bytes(step->output_type);
    int64_t a[BLOCK], b[BLOCK];
    for (struct walk walk = first_run(&step->loops, task); walk.count; next_run(&walk)) {
        for (ptrdiff_t done = 0; done < walk.count; done += BLOCK) {
            const ptrdiff_t count = clamp64(walk.count - done, 1, BLOCK);
            widen(a, first + walk.first + done * first_stride, first_stride, count, step->type);
            widen(b, second + walk.second + done * second_stride, second_stride, count, step->type);
            if (!combine(step->function, a, b, count)) fail(task, TD_ZERO_DIVISOR);
            narrow(a, output + walk.output + done * output_bytes, count, step->output_type);
        }
    }
}

/* Folds */

/* Flipping bits turns either extreme of either type of byte into the maximum of unsigned ones. */
static void extreme_bytes(const struct td_fold *step, const uint8_t *input, uint8_t *output, ptrdiff_t count) {
    const uint8_t flip = (step->type == TD_INT8 ? 0x80 : 0) ^ (step->function == TD_OP_MINIMUM ? 0xFF : 0);
    const ptrdiff_t size = step->taps.columns, tap_stride = step->taps.column_stride;
    const ptrdiff_t stride = step->loops.first[INNER];
    uint8_t best[BLOCK] = {0};
    if (tap_stride == 1) {
        for (ptrdiff_t i = 0; i < count; i++) {
            uint8_t largest = 0;
            for (ptrdiff_t tap = 0; tap < size; tap++) {
                const uint8_t x = input[i * stride + tap] ^ flip;
                largest = x > largest ? x : largest;
            }
            best[i] = largest;
        }
    } else {
        for (ptrdiff_t tap = 0; tap < size; tap++) {
            for (ptrdiff_t i = 0; i < count; i++) {
                const uint8_t x = input[tap * tap_stride + i] ^ flip;
                best[i] = x > best[i] ? x : best[i];
            }
        }
    }
    for (ptrdiff_t i = 0; i < count; i++) output[i] = best[i] ^ flip;
}

static void fold_integers(const struct td_fold *step, const uint8_t *input, uint8_t *output, ptrdiff_t count) {
    const bool largest = step->function == TD_OP_ARG_MAX, finds = largest || step->function == TD_OP_ARG_MIN;
    int64_t results[BLOCK], next[BLOCK], indices[BLOCK] = {0};
    widen(results, input, step->loops.first[INNER], count, step->type);
    for (ptrdiff_t tap = 1; tap < step->taps.columns; tap++) {
        widen(next, input + tap * step->taps.column_stride, step->loops.first[INNER], count, step->type);
        if (!finds) combine(step->function, results, next, count);
        for (ptrdiff_t i = 0; finds && i < count; i++) {
            if (largest ? next[i] > results[i] : next[i] < results[i]) results[i] = next[i], indices[i] = tap;
        }
    }
    narrow(finds ? indices : results, output, count, finds ? TD_INT32 : step->type);
}

void td_integer_fold(const struct td_fold *step, const struct td_task *task) {
    const uint8_t *input = locate(task, step->input);
    uint8_t *output = locate(task, step->output);
    const bool extreme = step->function == TD_OP_MAXIMUM || step->function == TD_OP_MINIMUM;
    for (struct walk walk = first_run(&step->loops, task); walk.count; next_run(&walk)) {
        for (ptrdiff_t done = 0; done < walk.count; done += BLOCK) {
            (extreme && type_bytes(step->type) == 1 ? extreme_bytes : fold_integers)(
                step, input + walk.first + done * step->loops.first[INNER],
                output + walk.output + done * step->loops.output[INNER], clamp64(walk.count - done, 1, BLOCK));
        }
    }
}

/* Casts */

TD_INLINE void to_floats(const void *input, float *output, struct td_span span, const int32_t type) {
    for (size_t i = span.begin; i < span.end; i++) {
        const int64_t x = load_integer(input, i, type);
        output[i] = type == TD_INT64 ? (float)x : (float)(int32_t)x;
    }
}

/* Cut towards zero, saturating. A NaN gives the largest integer, as in LiteRT. */
TD_INLINE void from_floats(const float *input, void *output, struct td_span span, const int32_t type) {
    const int64_t most = type == TD_UINT8 ? UINT8_MAX : INT64_MAX >> (64 - 8 * type_bytes(type));
    const int64_t least = type == TD_UINT8 ? 0 : -most - 1;
    for (size_t i = span.begin; i < span.end; i++) {
        const float x = input[i];
        const int64_t whole = !(x < (float)most) ? most : x < (float)least ? least : (int64_t)x;
        store_integer(output, i, type == TD_BOOL ? x != 0 : whole, type);
    }
}

void td_cast(const struct td_cast *step, const struct td_task *task) {
    const void *input = locate(task, step->input);
    void *output = locate(task, step->output);
    const struct td_span span = share(task, step->count);
    if (step->type == TD_FLOAT32) {
        WITH_INTEGER_TYPE(step->output_type, from_floats, input, output, span);
    } else {
        WITH_INTEGER_TYPE(step->type, to_floats, input, output, span);
    }
}
