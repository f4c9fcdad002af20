// The properties of tensordinfer.
#pragma once

#include <gst/gst.h>
#include <tensord.h>

typedef enum Drop { DROP_AUTO, DROP_NEVER, DROP_ALWAYS } Drop;
typedef enum Results {
  RESULTS_AUTO,
  RESULTS_DETECTIONS,
  RESULTS_CLASSES,
  RESULTS_TENSORS,
  RESULTS_CLASS_MAP,
} Results;

// The most detections, or classes, in one frame's results.
enum { MAX_RESULTS = 1000 };

typedef struct Settings {
  gchar *model, *device;
  gchar *labels, *decoder;      // Or NULL.
  gchar *mean, *scale, *shape;  // Numbers with commas between them, or NULL.
  tensord_priority priority;
  tensord_fit fit;
  gint pad;  // Or -1.
  tensord_channel_order channel_order;
  Drop drop;
  Results results;
  gdouble threshold, iou;
  guint top_k, timeout_ms;
} Settings;

// A frame is counted in one of the first three once the element is through with it.
typedef struct Counts {
  guint64 done, dropped, failed, copied;
} Counts;

void install_properties(GObjectClass *class);
// These return FALSE for a property that is not theirs.
gboolean set_setting(Settings *settings, guint id, const GValue *value);
gboolean get_setting(const Settings *settings, const Counts *counts, guint id, GValue *value);

void copy_settings(Settings *copy, const Settings *settings);
void clear_settings(Settings *settings);
