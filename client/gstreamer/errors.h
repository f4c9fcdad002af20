// libtensord's failures as GErrors.
#pragma once

#include <glib.h>
#include <tensord.h>

// The domain of errors whose code is a tensord_status.
#define TENSORD_ERROR (g_quark_from_static_string("tensord-error-quark"))

static inline gboolean succeeded(tensord_status status, GError **error) {
  if (status != TENSORD_OK) {
    g_set_error_literal(error, TENSORD_ERROR, status, tensord_last_error());
  }
  return status == TENSORD_OK;
}

#define REFUSE(error, ...) (g_set_error(error, TENSORD_ERROR, TENSORD_INVALID_ARGUMENT, __VA_ARGS__), FALSE)
