// Dtypes and shapes.
#ifndef TENSORD_TENSOR_H
#define TENSORD_TENSOR_H

#include <jansson.h>

#include "tensord.h"

enum {
  MAX_PORTS = 200,  // Inputs of a signature, and outputs.
  ALIGNMENT = 64,   // Of a tensor in shared memory.
};

// No memory is as large as this, and a sum of the sizes of all ports cannot overflow.
#define TOO_MANY_BYTES ((uint64_t)1 << 52)

// 0 if there is no such dtype.
tensord_dtype dtype_from_name(const char *name);
bool dtype_is_float(tensord_dtype dtype);
// Neither complex nor unknown.
bool dtype_is_real(tensord_dtype dtype);

// An element of a real dtype. `data` need not be aligned.
double element_at(tensord_dtype dtype, const void *data, size_t index);

// These take a rank of at most TENSORD_MAX_RANK.

bool shape_equal(const tensord_shape *first, const tensord_shape *second);
bool shape_is_dynamic(const tensord_shape *shape);
// Whether `shape` has sizes from 0, and those of `pattern` wherever that is not dynamic.
bool shape_fills(const tensord_shape *shape, const tensord_shape *pattern);
// Of a shape that is not dynamic. At most TOO_MANY_BYTES.
uint64_t tensor_bytes(tensord_dtype dtype, const tensord_shape *shape);

json_t *shape_to_json(const tensord_shape *shape);
bool shape_from_json(const json_t *list, tensord_shape *shape);

// Such as "(1, 224, 224, 3)". In `shape_text(shape).text` the text lasts until the statement ends.
typedef struct {
  char text[3 + 13 * TENSORD_MAX_RANK];
} ShapeText;
ShapeText shape_text(const tensord_shape *shape);

// Refuses a caller's shape whose rank is over the limit.
tensord_status shape_check_rank(const tensord_shape *shape);

bool port_is_dynamic(const tensord_port *port);
// Refuses a caller's shape that the input cannot take.
tensord_status port_check_shape(const tensord_port *port, const tensord_shape *shape);

#endif
