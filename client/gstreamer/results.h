// A frame's results as a GstStructure. docs/gstreamer.md lists its fields.
#pragma once

#include "frame.h"
#include "settings.h"

void register_results_meta(void);

// Of the executor's latest run. RESULTS_AUTO in `kind` is replaced by the kind that fits.
tensord_status read_results(tensord_executor *executor, const Settings *settings, Results *kind,
                            const Frame *frame, GstStructure **results);

// The buffer must be writable.
void attach_results(GstBuffer *buffer, const GstStructure *results);
