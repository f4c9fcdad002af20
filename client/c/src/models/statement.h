// What the caller says about a model, as the daemon takes it. The daemon checks the values and reads the
// files.
#ifndef TENSORD_MODELS_STATEMENT_H
#define TENSORD_MODELS_STATEMENT_H

#include <jansson.h>

#include "tensord.h"

// `metadata` may be NULL, and so may `model_path`, beside which a metadata.yaml is looked for.
// `*statement` is the caller's even after a failure.
tensord_status statement_make(const tensord_metadata *metadata, const char *model_path, json_t **statement);

#endif
