// The arrays inside a GstStructure, with less ceremony.
#pragma once

#include <gst/gst.h>
#include <tensord.h>

// Appends an element, for the caller to set.
static inline GValue *append(GValue *array, GType type) {
  GValue element = G_VALUE_INIT;
  gst_value_array_append_and_take_value(array, g_value_init(&element, type));
  return (GValue *)gst_value_array_get_value(array, gst_value_array_get_size(array) - 1);
}

static inline void append_integers(GValue *array, const int32_t *integers, size_t count) {
  for (size_t i = 0; i < count; i++) {
    g_value_set_int(append(array, G_TYPE_INT), integers[i]);
  }
}

static inline void append_doubles(GValue *array, const double *doubles, size_t count) {
  for (size_t i = 0; i < count; i++) {
    g_value_set_double(append(array, G_TYPE_DOUBLE), doubles[i]);
  }
}

static inline void append_box(GValue *array, tensord_box box) {
  append_integers(array, (int32_t[]){box.x0, box.y0, box.x1, box.y1}, 4);
}

// Gives the structure an empty array under each of these names.
#define add_arrays(structure, ...) add_named_arrays(structure, (const char *const[]){__VA_ARGS__, NULL})

static inline void add_named_arrays(GstStructure *structure, const char *const *fields) {
  for (; *fields; fields++) {
    GValue array = G_VALUE_INIT;
    gst_structure_take_value(structure, *fields, g_value_init(&array, GST_TYPE_ARRAY));
  }
}

// To append to, while the structure is still ours alone.
static inline GValue *array_of(GstStructure *structure, const char *field) {
  return (GValue *)gst_structure_get_value(structure, field);
}

// 0 if there is no such field.
static inline guint length_of(const GstStructure *structure, const char *field) {
  const GValue *array = gst_structure_get_value(structure, field);
  return array ? gst_value_array_get_size(array) : 0;
}

static inline const GValue *element_of(const GstStructure *structure, const char *field, guint index) {
  return gst_value_array_get_value(gst_structure_get_value(structure, field), index);
}

static inline tensord_box box_of(const GValue *array) {
  gint corners[4];
  for (guint i = 0; i < 4; i++) {
    corners[i] = g_value_get_int(gst_value_array_get_value(array, i));
  }
  return (tensord_box){corners[0], corners[1], corners[2], corners[3]};
}
