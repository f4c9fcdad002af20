// A frame's results as GstAnalytics metas, which GStreamer has from 1.24 on. Without them, this does nothing.
#pragma once

#include <gst/gst.h>

// The detections get consecutive ids, of which it sets `first_id` to the first.
void attach_analytics(GstBuffer *buffer, const GstStructure *results, gint *first_id);
