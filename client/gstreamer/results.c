#include "results.h"

#include "errors.h"
#include "values.h"

static void append_class(GstStructure *results, const char *label, uint32_t index) {
  g_value_take_string(append(array_of(results, "labels"), G_TYPE_STRING),
                      *label ? g_strdup(label) : g_strdup_printf("%u", index));
  g_value_set_int(append(array_of(results, "indices"), G_TYPE_INT), (gint)index);
}

static void append_scored_class(GstStructure *results, const char *label, uint32_t index, float score) {
  append_class(results, label, index);
  g_value_set_double(append(array_of(results, "scores"), G_TYPE_DOUBLE), score);
}

// Takes over the bytes, whose rows have no padding.
static GstBuffer *gray_picture(guint8 *bytes, gint width, gint height) {
  GstBuffer *picture = gst_buffer_new_wrapped(bytes, (gsize)width * height);
  gsize offsets[GST_VIDEO_MAX_PLANES] = {0};
  gint strides[GST_VIDEO_MAX_PLANES] = {width};
  gst_buffer_add_video_meta_full(picture, GST_VIDEO_FRAME_FLAG_NONE, GST_VIDEO_FORMAT_GRAY8, width, height, 1,
                                 offsets, strides);
  return picture;
}

static gboolean read_keypoints(const Reading *self, size_t objects, GstStructure *results, GError **error) {
  size_t count = self->model->keypoint_count;
  add_arrays(results, "keypoint-names", "keypoints");
  for (size_t i = 0; i < count; i++) {
    g_value_set_string(append(array_of(results, "keypoint-names"), G_TYPE_STRING),
                       self->model->keypoint_names[i]);
  }
  g_autofree tensord_keypoint *points = g_new(tensord_keypoint, count);
  for (size_t nth = 0; nth < objects; nth++) {
    size_t given;
    if (!succeeded(tensord_executor_keypoints(self->executor, nth, points, count, &given), error)) {
      return FALSE;
    }
    GValue *object = append(array_of(results, "keypoints"), GST_TYPE_ARRAY);
    for (size_t i = 0; i < given; i++) {
      append_doubles(append(object, GST_TYPE_ARRAY), (double[]){points[i].x, points[i].y, points[i].score},
                     3);
    }
  }
  return TRUE;
}

static gboolean read_masks(const Reading *self, const tensord_detection *found, size_t objects,
                           GstStructure *results, GError **error) {
  add_arrays(results, "masks");
  for (size_t nth = 0; nth < objects; nth++) {
    gint width = found[nth].box.x1 - found[nth].box.x0, height = found[nth].box.y1 - found[nth].box.y0;
    g_autofree guint8 *mask = g_malloc_n(width, height);
    if (!succeeded(tensord_executor_mask(self->executor, nth, mask, (size_t)width * height), error)) {
      return FALSE;
    }
    gst_value_take_buffer(append(array_of(results, "masks"), GST_TYPE_BUFFER),
                          gray_picture(g_steal_pointer(&mask), width, height));
  }
  return TRUE;
}

static gboolean read_detections(const Reading *self, GstStructure *results, GError **error) {
  tensord_detection found[MAX_RESULTS];
  size_t count;
  double threshold = self->settings->threshold, iou = self->settings->iou;
  if (!succeeded(tensord_executor_detections(self->executor, threshold, iou, found, MAX_RESULTS, &count),
                 error)) {
    return FALSE;
  }
  add_arrays(results, "labels", "indices", "scores", "boxes");
  for (size_t i = 0; i < count; i++) {
    append_scored_class(results, found[i].label, found[i].index, found[i].score);
    append_box(append(array_of(results, "boxes"), GST_TYPE_ARRAY), found[i].box);
  }
  if (self->model->keypoint_count && !read_keypoints(self, count, results, error)) {
    return FALSE;
  }
  return !g_str_equal(self->model->task, "segment") || read_masks(self, found, count, results, error);
}

static gboolean read_classes(const Reading *self, GstStructure *results, GError **error) {
  tensord_classification found[MAX_RESULTS];
  size_t count;
  if (!succeeded(tensord_executor_top_k(self->executor, found, self->settings->top_k, &count), error)) {
    return FALSE;
  }
  add_arrays(results, "labels", "indices", "scores");
  for (size_t i = 0; i < count; i++) {
    append_scored_class(results, found[i].label, found[i].index, found[i].score);
  }
  return TRUE;
}

static gboolean read_class_map(const Reading *self, const Frame *frame, GstStructure *results,
                               GError **error) {
  gint width = width_shown(&frame->info), height = frame->info.height;
  gsize pixels = (gsize)width * height;
  g_autofree int32_t *classes = g_new(int32_t, pixels);
  if (!succeeded(tensord_executor_class_map(self->executor, classes, pixels), error)) {
    return FALSE;
  }
  g_autofree guint8 *map = g_malloc(pixels);
  gboolean present[UNSEEN + 1] = {0};
  for (gsize i = 0; i < pixels; i++) {
    if (classes[i] >= UNSEEN) {
      return REFUSE(error, "a class map has room for %d classes, and the model has more; use results=tensors",
                    UNSEEN);
    }
    map[i] = classes[i] < 0 ? UNSEEN : classes[i];
    present[map[i]] = TRUE;
  }
  add_arrays(results, "labels", "indices");
  for (uint32_t index = 0; index < UNSEEN; index++) {
    if (present[index]) {
      append_class(results, index < self->model->label_count ? self->model->labels[index] : "", index);
    }
  }
  g_autoptr(GstBuffer) picture = gray_picture(g_steal_pointer(&map), width, height);
  gst_structure_set(results, "class-map", GST_TYPE_BUFFER, picture, NULL);
  return TRUE;
}

static void append_quantization(GstStructure *results, const tensord_quantization *quantization) {
  size_t count = quantization ? quantization->count : 0;
  append_doubles(append(array_of(results, "scales"), GST_TYPE_ARRAY), count ? quantization->scales : NULL,
                 count);
  GValue *zero_points = append(array_of(results, "zero-points"), GST_TYPE_ARRAY);
  for (size_t i = 0; i < count; i++) {
    g_value_set_int64(append(zero_points, G_TYPE_INT64), quantization->zero_points[i]);
  }
  g_value_set_int(append(array_of(results, "quantized-axes"), G_TYPE_INT),
                  count > 1 ? quantization->axis : -1);
}

static gboolean read_geometry(const Reading *self, GstStructure *results, GError **error) {
  tensord_box source, target;
  if (!succeeded(tensord_executor_get_placement(self->executor, &source, &target), error)) {
    return FALSE;
  }
  add_arrays(results, "frame-box", "input-box", "input-shape");
  append_box(array_of(results, "frame-box"), source);
  append_box(array_of(results, "input-box"), target);
  append_integers(array_of(results, "input-shape"), self->input_shape.sizes, self->input_shape.rank);
  return TRUE;
}

static gboolean read_tensors(const Reading *self, GstStructure *results, GError **error) {
  const tensord_signature *signature = tensord_executor_get_signature(self->executor);
  add_arrays(results, "names", "dtypes", "shapes", "scales", "zero-points", "quantized-axes", "tensors");
  for (size_t i = 0; i < signature->output_count; i++) {
    tensord_tensor output;
    if (!succeeded(tensord_executor_get_output(self->executor, i, &output), error)) {
      return FALSE;
    }
    g_value_set_string(append(array_of(results, "names"), G_TYPE_STRING), signature->outputs[i]->name);
    g_value_set_string(append(array_of(results, "dtypes"), G_TYPE_STRING), tensord_dtype_name(output.dtype));
    append_integers(append(array_of(results, "shapes"), GST_TYPE_ARRAY), output.shape.sizes,
                    output.shape.rank);
    append_quantization(results, signature->outputs[i]->quantization);
    GstBuffer *copy = output.nbytes ? gst_buffer_new_memdup(output.data, output.nbytes) : gst_buffer_new();
    gst_value_take_buffer(append(array_of(results, "tensors"), GST_TYPE_BUFFER), copy);
  }
  return read_geometry(self, results, error);
}

static gboolean read_kind(const Reading *self, Results kind, const Frame *frame, GstStructure *results,
                          GError **error) {
  switch (kind) {
    case RESULTS_DETECTIONS: return read_detections(self, results, error);
    case RESULTS_CLASSES: return read_classes(self, results, error);
    case RESULTS_CLASS_MAP: return read_class_map(self, frame, results, error);
    default: return read_tensors(self, results, error);
  }
}

// Outputs whose shapes only a run tells are tried as each kind. Labels are of no use to raw tensors.
static gboolean find_kind(Reading *self, const Frame *frame, GstStructure *results, GError **error) {
  Results last = self->settings->labels ? RESULTS_CLASSES : RESULTS_TENSORS;
  for (Results kind = RESULTS_DETECTIONS;; kind++) {
    g_autoptr(GError) failure = NULL;
    if (read_kind(self, kind, frame, results, &failure)) {
      self->kind = kind;
      return TRUE;
    }
    if (failure->code != TENSORD_UNSUPPORTED_MODEL || kind == last) {
      g_propagate_error(error, g_steal_pointer(&failure));
      return FALSE;
    }
  }
}

Results kind_of_results(const Settings *settings, const tensord_model_info *model) {
  if (settings->results != RESULTS_AUTO) {
    return settings->results;
  }
  if (g_str_equal(model->decoder, "class_map")) {
    return RESULTS_CLASS_MAP;
  }
  if (g_str_equal(model->task, "classify")) {
    return RESULTS_CLASSES;
  }
  return *model->task || *model->decoder ? RESULTS_DETECTIONS : RESULTS_AUTO;
}

GstStructure *read_results(Reading *self, const Frame *frame, GError **error) {
  g_autoptr(GstStructure) results =
      gst_structure_new("tensordinfer", "timestamp", G_TYPE_UINT64, frame->timestamp, "duration",
                        G_TYPE_UINT64, frame->duration, "stream-time", G_TYPE_UINT64, frame->stream_time,
                        "running-time", G_TYPE_UINT64, frame->running_time, "width", G_TYPE_INT,
                        frame->info.width, "height", G_TYPE_INT, frame->info.height, NULL);
  gboolean read = self->kind == RESULTS_AUTO ? find_kind(self, frame, results, error)
                                             : read_kind(self, self->kind, frame, results, error);
  return read ? g_steal_pointer(&results) : NULL;
}
