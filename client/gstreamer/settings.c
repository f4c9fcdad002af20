#include "settings.h"

enum {
  MODEL = 1,
  DEVICE,
  PRIORITY,
  DROP,
  TIMEOUT,
  LABELS,
  DECODER,
  FIT,
  PAD,
  MEAN,
  SCALE,
  CHANNEL_ORDER,
  SHAPE,
  RESULTS,
  THRESHOLD,
  IOU,
  TOP_K,
  DONE,
  DROPPED,
  FAILED,
  COPIED,
};

static const GEnumValue PRIORITIES[] = {
    {TENSORD_PRIORITY_LOW, "Low", "low"},
    {TENSORD_PRIORITY_MEDIUM, "Medium", "medium"},
    {TENSORD_PRIORITY_HIGH, "High", "high"},
    {0},
};
static const GEnumValue DROPS[] = {
    {DROP_AUTO, "If the source is live", "auto"},
    {DROP_NEVER, "Each frame waits for its results, and carries them", "never"},
    {DROP_ALWAYS, "The video never waits, and the model takes the newest frame", "always"},
    {0},
};
static const GEnumValue FITS[] = {
    {TENSORD_FIT_AUTO, "What the model says or its family expects, or else stretch", "auto"},
    {TENSORD_FIT_STRETCH, "Stretch", "stretch"},
    {TENSORD_FIT_LETTERBOX, "Keep the proportions, and add bars", "letterbox"},
    {TENSORD_FIT_CENTER_CROP, "Keep the proportions, and cut off the sides", "center-crop"},
    {TENSORD_FIT_TOP_LEFT, "Keep the proportions, and add bars to the right and below", "top-left"},
    {0},
};
static const GEnumValue CHANNEL_ORDERS[] = {
    {TENSORD_ORDER_DEFAULT, "What the model says, or else RGB", "auto"},
    {TENSORD_ORDER_RGB, "RGB", "rgb"},
    {TENSORD_ORDER_BGR, "BGR", "bgr"},
    {0},
};
static const GEnumValue RESULT_KINDS[] = {
    {RESULTS_AUTO, "What the model gives, or else tensors", "auto"},
    {RESULTS_DETECTIONS, "Boxes, with a class and a score each, and any keypoints or masks", "detections"},
    {RESULTS_CLASSES, "The best classes", "classes"},
    {RESULTS_TENSORS, "The outputs as they are", "tensors"},
    {RESULTS_CLASS_MAP, "A class for each pixel", "class-map"},
    {0},
};

#define SETTING (G_PARAM_READWRITE | G_PARAM_CONSTRUCT | G_PARAM_STATIC_STRINGS | GST_PARAM_MUTABLE_READY)

static GParamSpec *text(const char *name, const char *blurb, const char *initial) {
  return g_param_spec_string(name, name, blurb, initial, SETTING);
}

static GParamSpec *choice(const char *name, const char *blurb, const char *type, const GEnumValue *values,
                          int initial) {
  return g_param_spec_enum(name, name, blurb, g_enum_register_static(type, values), initial, SETTING);
}

static GParamSpec *count(const char *name, const char *blurb) {
  return g_param_spec_uint64(name, name, blurb, 0, G_MAXUINT64, 0, G_PARAM_READABLE | G_PARAM_STATIC_STRINGS);
}

void install_properties(GObjectClass *class) {
  GParamSpec *properties[] = {
      [MODEL] = text("model", "A model file, or the name of a model that the daemon serves", NULL),
      [DEVICE] = text("device", "What runs the model; `tensord devices` lists them", "auto"),
      [PRIORITY] = choice("priority", "Against the daemon's other runs", "GstTensordPriority", PRIORITIES,
                          TENSORD_PRIORITY_MEDIUM),
      [DROP] = choice("drop", "Whether frames pass unexamined while the model is busy", "GstTensordDrop",
                      DROPS, DROP_AUTO),
      [TIMEOUT] = g_param_spec_uint("timeout", "timeout", "Milliseconds that a frame's run may take", 1,
                                    G_MAXINT, 30000, SETTING),
      [LABELS] = text("labels", "A file with the names of the classes. By default, the model's own", NULL),
      [DECODER] =
          text("decoder", "How to read the outputs, such as yolov8. By default, their shapes tell", NULL),
      [FIT] = choice("fit", "How a frame fills the model's input", "GstTensordFit", FITS, TENSORD_FIT_AUTO),
      [PAD] = g_param_spec_int("pad", "pad", "The gray level of the bars, or -1 for the model's", -1, 255, -1,
                               SETTING),
      [MEAN] = text("mean", "The input gets (pixel - mean) * scale. One number, or three with commas", NULL),
      [SCALE] = text("scale", "See mean. By default, both are what the model says", NULL),
      [CHANNEL_ORDER] = choice("channel-order", "Of the model's input", "GstTensordChannelOrder",
                               CHANNEL_ORDERS, TENSORD_ORDER_DEFAULT),
      [SHAPE] = text("shape", "Of an input whose height or width is dynamic, such as 1,3,480,640", NULL),
      [RESULTS] = choice("results", "What to report", "GstTensordResults", RESULT_KINDS, RESULTS_AUTO),
      [THRESHOLD] =
          g_param_spec_double("threshold", "threshold", "The least score of a detection", 0, 1, 0.5, SETTING),
      [IOU] = g_param_spec_double("iou", "iou", "The most that two detections of a class may overlap", 0, 1,
                                  0.45, SETTING),
      [TOP_K] = g_param_spec_uint("top-k", "top-k", "How many classes to report", 1, MAX_RESULTS, 5, SETTING),
      [DONE] = count("done", "Frames with results"),
      [DROPPED] = count("dropped", "Frames that passed unexamined"),
      [FAILED] = count("failed", "Frames whose run failed"),
      [COPIED] = count("copied", "Frames that had to be copied into shared memory"),
  };
  g_object_class_install_properties(class, G_N_ELEMENTS(properties), properties);
}

static void replace(gchar **text, const GValue *value) {
  g_free(*text);
  *text = g_value_dup_string(value);
}

gboolean set_setting(Settings *settings, guint id, const GValue *value) {
  switch (id) {
    case MODEL: replace(&settings->model, value); break;
    case DEVICE: replace(&settings->device, value); break;
    case PRIORITY: settings->priority = g_value_get_enum(value); break;
    case DROP: settings->drop = g_value_get_enum(value); break;
    case TIMEOUT: settings->timeout_ms = g_value_get_uint(value); break;
    case LABELS: replace(&settings->labels, value); break;
    case DECODER: replace(&settings->decoder, value); break;
    case PAD: settings->pad = g_value_get_int(value); break;
    case FIT: settings->fit = g_value_get_enum(value); break;
    case MEAN: replace(&settings->mean, value); break;
    case SCALE: replace(&settings->scale, value); break;
    case CHANNEL_ORDER: settings->channel_order = g_value_get_enum(value); break;
    case SHAPE: replace(&settings->shape, value); break;
    case RESULTS: settings->results = g_value_get_enum(value); break;
    case THRESHOLD: settings->threshold = g_value_get_double(value); break;
    case IOU: settings->iou = g_value_get_double(value); break;
    case TOP_K: settings->top_k = g_value_get_uint(value); break;
    default: return FALSE;
  }
  return TRUE;
}

gboolean get_setting(const Settings *settings, const Counts *counts, guint id, GValue *value) {
  switch (id) {
    case MODEL: g_value_set_string(value, settings->model); break;
    case DEVICE: g_value_set_string(value, settings->device); break;
    case PRIORITY: g_value_set_enum(value, settings->priority); break;
    case DROP: g_value_set_enum(value, settings->drop); break;
    case TIMEOUT: g_value_set_uint(value, settings->timeout_ms); break;
    case LABELS: g_value_set_string(value, settings->labels); break;
    case DECODER: g_value_set_string(value, settings->decoder); break;
    case PAD: g_value_set_int(value, settings->pad); break;
    case FIT: g_value_set_enum(value, settings->fit); break;
    case MEAN: g_value_set_string(value, settings->mean); break;
    case SCALE: g_value_set_string(value, settings->scale); break;
    case CHANNEL_ORDER: g_value_set_enum(value, settings->channel_order); break;
    case SHAPE: g_value_set_string(value, settings->shape); break;
    case RESULTS: g_value_set_enum(value, settings->results); break;
    case THRESHOLD: g_value_set_double(value, settings->threshold); break;
    case IOU: g_value_set_double(value, settings->iou); break;
    case TOP_K: g_value_set_uint(value, settings->top_k); break;
    case DONE: g_value_set_uint64(value, counts->done); break;
    case DROPPED: g_value_set_uint64(value, counts->dropped); break;
    case FAILED: g_value_set_uint64(value, counts->failed); break;
    case COPIED: g_value_set_uint64(value, counts->copied); break;
    default: return FALSE;
  }
  return TRUE;
}

void copy_settings(Settings *copy, const Settings *settings) {
  *copy = *settings;
  copy->model = g_strdup(settings->model);
  copy->device = g_strdup(settings->device);
  copy->labels = g_strdup(settings->labels);
  copy->decoder = g_strdup(settings->decoder);
  copy->mean = g_strdup(settings->mean);
  copy->scale = g_strdup(settings->scale);
  copy->shape = g_strdup(settings->shape);
}

void clear_settings(Settings *settings) {
  g_clear_pointer(&settings->model, g_free);
  g_clear_pointer(&settings->device, g_free);
  g_clear_pointer(&settings->labels, g_free);
  g_clear_pointer(&settings->decoder, g_free);
  g_clear_pointer(&settings->mean, g_free);
  g_clear_pointer(&settings->scale, g_free);
  g_clear_pointer(&settings->shape, g_free);
}
