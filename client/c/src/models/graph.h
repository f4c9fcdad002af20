// A model built in code.
#ifndef TENSORD_MODELS_GRAPH_H
#define TENSORD_MODELS_GRAPH_H

#include "models/files.h"

// The form that docs/reference/graphs.md specifies.
tensord_status graph_serialize(const tensord_graph *graph, tensord_runtime *runtime, Files *files);

#endif
