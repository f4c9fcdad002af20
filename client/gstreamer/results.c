#include "results.h"

#define META_NAME "GstTensordMeta"

// Boxes are wrong once the picture is scaled or cropped, so the meta survives only a plain copy. The regions
// of interest beside it follow such changes.
void register_results_meta(void) {
  static const gchar *tags[] = {GST_META_TAG_VIDEO_STR, GST_META_TAG_VIDEO_SIZE_STR,
                                GST_META_TAG_VIDEO_ORIENTATION_STR, NULL};
  gst_meta_register_custom(META_NAME, tags, NULL, NULL, NULL);
}

static GValue new_array(void) {
  GValue array = G_VALUE_INIT;
  g_value_init(&array, GST_TYPE_ARRAY);
  return array;
}

// Appends an element, for the caller to set.
static GValue *append(GValue *array, GType type) {
  GValue element = G_VALUE_INIT;
  gst_value_array_append_and_take_value(array, g_value_init(&element, type));
  return (GValue *)gst_value_array_get_value(array, gst_value_array_get_size(array) - 1);
}

static void append_integers(GValue *array, const int32_t *integers, size_t count) {
  GValue inner = new_array();
  for (size_t i = 0; i < count; i++) {
    g_value_set_int(append(&inner, G_TYPE_INT), integers[i]);
  }
  gst_value_array_append_and_take_value(array, &inner);
}

typedef struct Classes {
  GValue labels, indices, scores;
} Classes;

static void add_class(Classes *classes, const char *label, uint32_t index, float score) {
  g_value_take_string(append(&classes->labels, G_TYPE_STRING),
                      *label ? g_strdup(label) : g_strdup_printf("%u", index));
  g_value_set_int(append(&classes->indices, G_TYPE_INT), (gint)index);
  g_value_set_double(append(&classes->scores, G_TYPE_DOUBLE), score);
}

static void take_classes(GstStructure *results, Classes *classes) {
  gst_structure_take_value(results, "labels", &classes->labels);
  gst_structure_take_value(results, "indices", &classes->indices);
  gst_structure_take_value(results, "scores", &classes->scores);
}

static tensord_status read_detections(tensord_executor *executor, const Settings *settings,
                                      GstStructure *results) {
  tensord_detection found[MAX_RESULTS];
  size_t count;
  tensord_status status =
      tensord_executor_detections(executor, settings->threshold, settings->iou, found, MAX_RESULTS, &count);
  if (status != TENSORD_OK) {
    return status;
  }
  Classes classes = {new_array(), new_array(), new_array()};
  GValue boxes = new_array();
  for (size_t i = 0; i < count; i++) {
    add_class(&classes, found[i].label, found[i].index, found[i].score);
    tensord_box box = found[i].box;
    append_integers(&boxes, (int32_t[]){box.x0, box.y0, box.x1, box.y1}, 4);
  }
  take_classes(results, &classes);
  gst_structure_take_value(results, "boxes", &boxes);
  return TENSORD_OK;
}

static tensord_status read_classes(tensord_executor *executor, const Settings *settings,
                                   GstStructure *results) {
  tensord_classification found[MAX_RESULTS];
  size_t count;
  tensord_status status = tensord_executor_top_k(executor, found, settings->top_k, &count);
  if (status != TENSORD_OK) {
    return status;
  }
  Classes classes = {new_array(), new_array(), new_array()};
  for (size_t i = 0; i < count; i++) {
    add_class(&classes, found[i].label, found[i].index, found[i].score);
  }
  take_classes(results, &classes);
  return TENSORD_OK;
}

static tensord_status read_tensors(tensord_executor *executor, GstStructure *results) {
  const tensord_signature *signature = tensord_executor_get_signature(executor);
  GValue names = new_array(), dtypes = new_array(), shapes = new_array(), tensors = new_array();
  tensord_status status = TENSORD_OK;
  for (size_t i = 0; i < signature->output_count; i++) {
    tensord_tensor output;
    if ((status = tensord_executor_get_output(executor, i, &output)) != TENSORD_OK) {
      break;
    }
    g_value_set_string(append(&names, G_TYPE_STRING), signature->outputs[i]->name);
    g_value_set_string(append(&dtypes, G_TYPE_STRING), tensord_dtype_name(output.dtype));
    append_integers(&shapes, output.shape.sizes, output.shape.rank);
    GstBuffer *copy = output.nbytes ? gst_buffer_new_memdup(output.data, output.nbytes) : gst_buffer_new();
    gst_value_take_buffer(append(&tensors, GST_TYPE_BUFFER), copy);
  }
  gst_structure_take_value(results, "names", &names);
  gst_structure_take_value(results, "dtypes", &dtypes);
  gst_structure_take_value(results, "shapes", &shapes);
  gst_structure_take_value(results, "tensors", &tensors);
  return status;
}

static tensord_status read_kind(tensord_executor *executor, const Settings *settings, Results kind,
                                GstStructure *results) {
  switch (kind) {
    case RESULTS_DETECTIONS: return read_detections(executor, settings, results);
    case RESULTS_CLASSES: return read_classes(executor, settings, results);
    default: return read_tensors(executor, results);
  }
}

tensord_status read_results(tensord_executor *executor, const Settings *settings, Results *kind,
                            const Frame *frame, GstStructure **results) {
  *results = gst_structure_new("tensordinfer", "timestamp", G_TYPE_UINT64, frame->timestamp, "duration",
                               G_TYPE_UINT64, frame->duration, "stream-time", G_TYPE_UINT64,
                               frame->stream_time, "running-time", G_TYPE_UINT64, frame->running_time, NULL);
  Results tried = *kind == RESULTS_AUTO ? RESULTS_DETECTIONS : *kind;
  tensord_status status = read_kind(executor, settings, tried, *results);
  while (*kind == RESULTS_AUTO && status == TENSORD_UNSUPPORTED_MODEL && tried < RESULTS_TENSORS) {
    status = read_kind(executor, settings, ++tried, *results);
  }
  if (status == TENSORD_OK) {
    *kind = tried;
  } else {
    gst_clear_structure(results);
  }
  return status;
}

static const GValue *element_of(const GstStructure *results, const char *field, guint index) {
  return gst_value_array_get_value(gst_structure_get_value(results, field), index);
}

static void attach_region(GstBuffer *buffer, const GstStructure *results, guint index) {
  gint box[4];
  for (guint i = 0; i < 4; i++) {
    box[i] = g_value_get_int(gst_value_array_get_value(element_of(results, "boxes", index), i));
  }
  const gchar *label = g_value_get_string(element_of(results, "labels", index));
  // Counting on from an earlier element's regions keeps the ids apart.
  gint id = (gint)gst_buffer_get_n_meta(buffer, GST_VIDEO_REGION_OF_INTEREST_META_API_TYPE);
  GstVideoRegionOfInterestMeta *region = gst_buffer_add_video_region_of_interest_meta(
      buffer, label, box[0], box[1], box[2] - box[0], box[3] - box[1]);
  region->id = id;
  GstStructure *detection = gst_structure_new_empty("detection");
  gst_structure_set_value(detection, "index", element_of(results, "indices", index));
  gst_structure_set_value(detection, "score", element_of(results, "scores", index));
  gst_video_region_of_interest_meta_add_param(region, detection);
}

static gboolean copy_field(GQuark field, const GValue *value, gpointer target) {
  gst_structure_id_set_value(target, field, value);
  return TRUE;
}

void attach_results(GstBuffer *buffer, const GstStructure *results) {
  GstCustomMeta *meta = gst_buffer_add_custom_meta(buffer, META_NAME);
  gst_structure_foreach(results, copy_field, gst_custom_meta_get_structure(meta));
  const GValue *boxes = gst_structure_get_value(results, "boxes");
  for (guint i = 0; boxes && i < gst_value_array_get_size(boxes); i++) {
    attach_region(buffer, results, i);
  }
}
