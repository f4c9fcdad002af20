// A model that the daemon has compiled.
#ifndef TENSORD_MODELS_MODEL_H
#define TENSORD_MODELS_MODEL_H

#include "control/runtime.h"
#include "models/description.h"

struct tensord_model {
  atomic_size_t references;
  tensord_runtime *runtime;
  uint32_t handle;
  Description description;
  json_t *served_name;  // NULL unless the model was opened.

  // For the thread whose turn it is on the connection.
  uint64_t generation;  // Of the connection on which the daemon knows the handle.
  int source;     // The daemon's own sealed copy of the files, unless the model was opened.
};

// Registers it with this connection, unless that is done.
tensord_status model_restore(Connection *connection, tensord_model *model);

// One request that names the model. The arguments are those of connection_call.
tensord_status model_request(tensord_model *model, json_t *request, const char *expected, Reply *reply);

#endif
