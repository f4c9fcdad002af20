#include "tensor.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "error.h"

static const struct {
  const char *name;
  size_t size;
} DTYPES[] = {
    [0] = {"unknown", 0},
    [TENSORD_BOOL] = {"bool", 1},
    [TENSORD_INT8] = {"int8", 1},
    [TENSORD_INT16] = {"int16", 2},
    [TENSORD_INT32] = {"int32", 4},
    [TENSORD_INT64] = {"int64", 8},
    [TENSORD_UINT8] = {"uint8", 1},
    [TENSORD_UINT16] = {"uint16", 2},
    [TENSORD_UINT32] = {"uint32", 4},
    [TENSORD_UINT64] = {"uint64", 8},
    [TENSORD_FLOAT16] = {"float16", 2},
    [TENSORD_FLOAT32] = {"float32", 4},
    [TENSORD_FLOAT64] = {"float64", 8},
    [TENSORD_COMPLEX64] = {"complex64", 8},
    [TENSORD_COMPLEX128] = {"complex128", 16},
};

static size_t row_of(tensord_dtype dtype) { return (size_t)dtype < COUNT_OF(DTYPES) ? dtype : 0; }

const char *tensord_dtype_name(tensord_dtype dtype) { return DTYPES[row_of(dtype)].name; }

size_t tensord_dtype_size(tensord_dtype dtype) { return DTYPES[row_of(dtype)].size; }

tensord_dtype dtype_from_name(const char *name) {
  for (size_t row = 1; row < COUNT_OF(DTYPES); row++) {
    if (!strcmp(name, DTYPES[row].name)) return (tensord_dtype)row;
  }
  return 0;
}

bool dtype_is_float(tensord_dtype dtype) { return dtype >= TENSORD_FLOAT16 && dtype <= TENSORD_FLOAT64; }

bool dtype_is_real(tensord_dtype dtype) { return dtype >= TENSORD_BOOL && dtype <= TENSORD_FLOAT64; }

static double from_half(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                    : ldexp(fraction, -24);
  return bits >> 15 ? -magnitude : magnitude;
}

double element_at(tensord_dtype dtype, const void *data, size_t index) {
  union {
    int8_t i8;
    int16_t i16;
    int32_t i32;
    int64_t i64;
    uint8_t u8;
    uint16_t u16;
    uint32_t u32;
    uint64_t u64;
    float f32;
    double f64;
  } value;
  size_t size = tensord_dtype_size(dtype);
  memcpy(&value, (const char *)data + index * size, size);
  switch (dtype) {
    case TENSORD_BOOL: return value.u8 != 0;
    case TENSORD_INT8: return value.i8;
    case TENSORD_INT16: return value.i16;
    case TENSORD_INT32: return value.i32;
    case TENSORD_INT64: return (double)value.i64;
    case TENSORD_UINT8: return value.u8;
    case TENSORD_UINT16: return value.u16;
    case TENSORD_UINT32: return value.u32;
    case TENSORD_UINT64: return (double)value.u64;
    case TENSORD_FLOAT16: return from_half(value.u16);
    case TENSORD_FLOAT32: return value.f32;
    default: return value.f64;
  }
}

bool shape_equal(const tensord_shape *first, const tensord_shape *second) {
  return first->rank == second->rank && !memcmp(first->sizes, second->sizes, first->rank * sizeof(int32_t));
}

bool shape_is_dynamic(const tensord_shape *shape) {
  for (uint32_t axis = 0; axis < shape->rank; axis++) {
    if (shape->sizes[axis] < 0) return true;
  }
  return false;
}

bool shape_fills(const tensord_shape *shape, const tensord_shape *pattern) {
  if (shape->rank != pattern->rank || shape_is_dynamic(shape)) return false;
  for (uint32_t axis = 0; axis < shape->rank; axis++) {
    if (pattern->sizes[axis] != TENSORD_DYNAMIC && pattern->sizes[axis] != shape->sizes[axis]) return false;
  }
  return true;
}

uint64_t tensor_bytes(tensord_dtype dtype, const tensord_shape *shape) {
  uint64_t nbytes = tensord_dtype_size(dtype);
  for (uint32_t axis = 0; axis < shape->rank; axis++) {
    if (__builtin_mul_overflow(nbytes, (uint64_t)shape->sizes[axis], &nbytes) || nbytes > TOO_MANY_BYTES) {
      nbytes = TOO_MANY_BYTES;
    }
  }
  return nbytes;
}

json_t *shape_to_json(const tensord_shape *shape) {
  json_auto_t *list = json_array();
  for (uint32_t axis = 0; axis < shape->rank; axis++) {
    if (json_array_append_new(list, json_integer(shape->sizes[axis]))) return NULL;
  }
  return json_incref(list);
}

bool shape_from_json(const json_t *list, tensord_shape *shape) {
  if (!json_is_array(list) || json_array_size(list) > TENSORD_MAX_RANK) return false;
  *shape = (tensord_shape){.rank = (uint32_t)json_array_size(list)};
  for (uint32_t axis = 0; axis < shape->rank; axis++) {
    const json_t *item = json_array_get(list, axis);
    json_int_t size = json_integer_value(item);
    if (!json_is_integer(item) || size < TENSORD_DYNAMIC || size > INT32_MAX) return false;
    shape->sizes[axis] = (int32_t)size;
  }
  return true;
}

ShapeText shape_text(const tensord_shape *shape) {
  ShapeText result = {"("};
  char *end = result.text + 1;
  for (uint32_t axis = 0; axis < shape->rank; axis++) {
    end += sprintf(end, "%s%d", axis ? ", " : "", shape->sizes[axis]);
  }
  *end = ')';
  return result;
}

tensord_status shape_check_rank(const tensord_shape *shape) {
  if (shape->rank <= TENSORD_MAX_RANK) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_ARGUMENT, "a shape has a rank of at most %d, not %u", TENSORD_MAX_RANK,
              shape->rank);
}

bool port_is_dynamic(const tensord_port *port) { return port->any_rank || shape_is_dynamic(&port->shape); }

tensord_status port_check_shape(const tensord_port *port, const tensord_shape *shape) {
  TRY(shape_check_rank(shape));
  if (shape_fills(shape, port->any_rank ? shape : &port->shape)) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_ARGUMENT, "input '%s' takes the shape %s%s, not %s", port->name,
              shape_text(&port->shape).text, port_is_dynamic(port) ? " (-1 is any size)" : "",
              shape_text(shape).text);
}
