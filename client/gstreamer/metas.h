// A frame's results as the metas that other elements look for.
#pragma once

#include <gst/gst.h>

void register_results_meta(void);

// The buffer must be writable.
void attach_results(GstBuffer *buffer, const GstStructure *results);
