/* Integers and truth values of any type, as int64. */
#ifndef TENSORD_INTEGERS_H
#define TENSORD_INTEGERS_H

#include "task.h"

/* Call `function` with one more argument: the type of some integers, as a constant. */
#define WITH_INTEGER_TYPE(type, function, ...)              \
    ((type) == TD_UINT8   ? function(__VA_ARGS__, TD_UINT8) \
     : (type) == TD_INT8  ? function(__VA_ARGS__, TD_INT8)  \
     : (type) == TD_INT16 ? function(__VA_ARGS__, TD_INT16) \
     : (type) == TD_INT32 ? function(__VA_ARGS__, TD_INT32) \
     : (type) == TD_INT64 ? function(__VA_ARGS__, TD_INT64) \
                          : function(__VA_ARGS__, TD_BOOL))

TD_INLINE int64_t load_integer(const void *elements, ptrdiff_t index, int32_t type) {
    if (type == TD_INT64) return ((const int64_t *)elements)[index];
    if (type == TD_INT32) return ((const int32_t *)elements)[index];
    if (type == TD_BOOL) return ((const uint8_t *)elements)[index] != 0;
    return load_element(elements, index, type);
}

/* What does not fit wraps around. */
TD_INLINE void store_integer(void *elements, ptrdiff_t index, int64_t value, int32_t type) {
    if (type == TD_INT64) {
        ((int64_t *)elements)[index] = value;
    } else if (type == TD_INT32) {
        ((int32_t *)elements)[index] = (int32_t)value;
    } else {
        store_element(elements, index, type == TD_BOOL ? value != 0 : (int32_t)value, type_bytes(type));
    }
}

#endif
