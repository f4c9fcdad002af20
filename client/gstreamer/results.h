// A frame's results as a GstStructure. docs/howto/gstreamer.md lists its fields.
#pragma once

#include "frame.h"
#include "settings.h"

// What a class map holds where the model did not look.
enum { UNSEEN = 255 };

// An executor that has run, and what is wanted of it.
typedef struct Reading {
  tensord_executor *executor;
  const tensord_model_info *model;
  const Settings *settings;
  tensord_shape input_shape;
  Results kind;  // RESULTS_AUTO is replaced by the kind that fits, once that is known.
} Reading;

// The kind that the settings ask for, or that the model is known to give, or else RESULTS_AUTO.
Results kind_of_results(const Settings *settings, const tensord_model_info *model);

// Of the executor's latest run, whose frame was `frame`.
GstStructure *read_results(Reading *reading, const Frame *frame, GError **error);
