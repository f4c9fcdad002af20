// A loaded model that turns frames into results. One thread at a time runs it; any makes the other calls.
#pragma once

#include "errors.h"
#include "frame.h"
#include "settings.h"

typedef struct Inference Inference;

// Takes over the text in `settings`, also when it fails.
Inference *inference_open(Settings *settings, GError **error);
void inference_close(Inference *inference);

GstTensordAllocator *inference_allocator(const Inference *inference);
const tensord_model_info *inference_model(const Inference *inference);

// Makes room to copy such a frame. A run does that when it has to, so this must not overlap one.
gboolean inference_reserve(Inference *inference, const GstVideoInfo *info, GError **error);

// Sets `copied` to whether the frame had to be copied, also when it fails.
GstStructure *inference_run(Inference *inference, const Frame *frame, gboolean *copied, GError **error);

// While it is set, any run ends at once with TENSORD_RUN_CANCELLED.
void inference_set_flushing(Inference *inference, gboolean flushing);
void inference_report_dropped(Inference *inference);
