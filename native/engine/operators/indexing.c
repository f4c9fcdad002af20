/* Operators that pick elements by the values of others. Each index is read once, and checked before it is used. */
#include "integers.h"

TD_INLINE void copy_slice(uint8_t *output, const uint8_t *input, size_t bytes) {
    switch (bytes) {
    case 1: memmove(output, input, 1); break;
    case 4: memmove(output, input, 4); break;
    default: memmove(output, input, bytes); break;
    }
}

/* Which slice the row of indices with this number names. */
TD_INLINE size_t find_slice(const struct td_gather *s, const struct td_task *task, const void *indices,
                            size_t row) {
    size_t slice = 0;
    for (int32_t axis = 0; axis < s->axes; axis++) {
        const size_t at = row * s->axes + axis;
        int64_t index = s->index_type == TD_INT64 ? ((const volatile int64_t *)indices)[at]
                                                  : ((const volatile int32_t *)indices)[at];
        if (index < 0 && s->wraps) index += s->sizes[axis];
        if (index < 0 || index >= s->sizes[axis]) {
            fail(task, TD_BAD_INDEX);
            return 0;
        }
        slice = slice * s->sizes[axis] + index;
    }
    return slice;
}

void td_gather(const struct td_gather *step, const struct td_task *task) {
    const struct td_gather s = *step;
    const uint8_t *input = locate(task, s.input);
    const void *indices = locate(task, s.indices);
    uint8_t *output = locate(task, s.output);
    size_t block_bytes = s.slice_bytes;
    for (int32_t axis = 0; axis < s.axes; axis++) block_bytes *= s.sizes[axis];
    const struct td_span span = share(task, (size_t)s.blocks * s.count);
    for (size_t done = span.begin; done < span.end;) {
        const size_t block = done / s.count, rows = block / s.blocks_per_batch * s.count;
        for (size_t row = done % s.count; row < (size_t)s.count && done < span.end; row++, done++) {
            const size_t slice = find_slice(&s, task, indices, rows + row);
            copy_slice(output + done * s.slice_bytes, input + block * block_bytes + slice * s.slice_bytes,
                       s.slice_bytes);
        }
    }
}

TD_INLINE void select_elements(const struct td_select *step, const struct td_task *task, const int32_t type) {
    const uint8_t *condition = locate(task, step->condition);
    const void *chosen = locate(task, step->chosen), *other = locate(task, step->other);
    void *output = locate(task, step->output);
    const struct td_span span = share(task, step->count);
    for (size_t i = span.begin; i < span.end; i++) {
        const int64_t a = load_integer(chosen, i, type), b = load_integer(other, i, type);
        store_integer(output, i, condition[i] ? a : b, type);
    }
}

void td_select(const struct td_select *step, const struct td_task *task) {
    switch (step->element_bytes) {
    case 1: select_elements(step, task, TD_UINT8); break;
    case 2: select_elements(step, task, TD_INT16); break;
    case 4: select_elements(step, task, TD_INT32); break;
    default: select_elements(step, task, TD_INT64); break;
    }
}

/* Top k */

/* An unsigned number in the order of the elements, among which NaN is least and the two zeros are equal. */
TD_INLINE uint32_t rank_of(const void *elements, size_t index, const int32_t type) {
    if (type != TD_FLOAT32) return (uint32_t)load_integer(elements, index, type) ^ 0x80000000;
    const float x = ((const float *)elements)[index] + 0.0f;
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return x == x ? bits ^ ((uint32_t)((int32_t)bits >> 31) | 0x80000000) : 0;
}

/* Put `key` in the place of the root of a heap that has its least key there. */
static void replace_least(uint64_t *heap, size_t size, uint64_t key) {
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (key <= heap[child]) break;
        heap[at] = heap[child];
    }
    heap[at] = key;
}

/* Leaves the keys of the largest in descending order. A key is a rank above the complement of an index, so that
 * the first of equal elements wins. None is 0, so the first k elements push out the zeros that the heap begins
 * with. */
TD_INLINE void find_largest(const void *row, size_t size, uint64_t *restrict heap, size_t k, const int32_t type) {
    memset(heap, 0, k * sizeof *heap);
    for (size_t i = 0; i < size; i++) {
        const uint64_t key = (uint64_t)rank_of(row, i, type) << 32 | (uint32_t)~i;
        if (key > heap[0]) replace_least(heap, k, key);
    }
    while (--k) {
        const uint64_t last = heap[k];
        heap[k] = heap[0];
        replace_least(heap, k, last);
    }
}

void td_top_k(const struct td_top_k *step, const struct td_task *task) {
    const size_t size = step->size, k = step->k, bytes = type_bytes(step->type);
    uint64_t *keys = task->scratch;
    const struct td_span span = share(task, step->rows);
    for (size_t row = span.begin; row < span.end; row++) {
        const uint8_t *input = (const uint8_t *)locate(task, step->input) + row * size * bytes;
        switch (step->type) {
        case TD_UINT8: find_largest(input, size, keys, k, TD_UINT8); break;
        case TD_INT8: find_largest(input, size, keys, k, TD_INT8); break;
        case TD_INT16: find_largest(input, size, keys, k, TD_INT16); break;
        case TD_INT32: find_largest(input, size, keys, k, TD_INT32); break;
        default: find_largest(input, size, keys, k, TD_FLOAT32); break;
        }
        uint8_t *values = (uint8_t *)locate(task, step->values) + row * k * bytes;
        for (size_t i = 0; i < k; i++) {
            const uint32_t index = ~(uint32_t)keys[i];
            copy_slice(values + i * bytes, input + index * bytes, bytes);
            store_integer(locate(task, step->indices), row * k + i, index, step->index_type);
        }
    }
}
