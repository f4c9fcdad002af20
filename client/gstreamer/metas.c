#include "metas.h"

#include <gst/video/video.h>

#include "analytics.h"
#include "values.h"

#define META_NAME "GstTensordMeta"

// Boxes are wrong once the picture is scaled or cropped, so the meta survives only a plain copy. The regions
// of interest beside it follow such changes.
void register_results_meta(void) {
  static const gchar *tags[] = {GST_META_TAG_VIDEO_STR, GST_META_TAG_VIDEO_SIZE_STR,
                                GST_META_TAG_VIDEO_ORIENTATION_STR, NULL};
  gst_meta_register_custom(META_NAME, tags, NULL, NULL, NULL);
}

static double side_of(const GstStructure *results, const char *side) {
  return g_value_get_int(gst_structure_get_value(results, side));
}

// With the fields that DL Streamer made customary. A region's parameters are not updated when the video is
// scaled, so they hold fractions of the frame.
static GstStructure *describe_detection(const GstStructure *results, guint nth, tensord_box box) {
  double width = side_of(results, "width"), height = side_of(results, "height");
  GstStructure *detection = gst_structure_new("detection", "x_min", G_TYPE_DOUBLE, box.x0 / width, "x_max",
                                              G_TYPE_DOUBLE, box.x1 / width, "y_min", G_TYPE_DOUBLE,
                                              box.y0 / height, "y_max", G_TYPE_DOUBLE, box.y1 / height, NULL);
  static const char *const FIELDS[][2] = {
      {"label", "labels"},  {"label_id", "indices"}, {"confidence", "scores"},
      {"index", "indices"}, {"score", "scores"},
  };
  for (size_t i = 0; i < G_N_ELEMENTS(FIELDS); i++) {
    gst_structure_set_value(detection, FIELDS[i][0], element_of(results, FIELDS[i][1], nth));
  }
  return detection;
}

static GstStructure *describe_keypoints(const GstStructure *results, guint nth) {
  GstStructure *keypoints = gst_structure_new_empty("keypoints");
  gst_structure_set_value(keypoints, "point_names", gst_structure_get_value(results, "keypoint-names"));
  add_arrays(keypoints, "points");
  const double units[] = {side_of(results, "width"), side_of(results, "height"), 1};
  const GValue *points = element_of(results, "keypoints", nth);
  for (guint i = 0; i < gst_value_array_get_size(points); i++) {
    double point[3];
    for (guint part = 0; part < 3; part++) {
      const GValue *value = gst_value_array_get_value(gst_value_array_get_value(points, i), part);
      point[part] = g_value_get_double(value) / units[part];
    }
    append_doubles(append(array_of(keypoints, "points"), GST_TYPE_ARRAY), point, 3);
  }
  return keypoints;
}

static void attach_region(GstBuffer *buffer, const GstStructure *results, guint nth, gint id) {
  tensord_box box = box_of(element_of(results, "boxes", nth));
  const gchar *label = g_value_get_string(element_of(results, "labels", nth));
  GstVideoRegionOfInterestMeta *region = gst_buffer_add_video_region_of_interest_meta(
      buffer, label, box.x0, box.y0, box.x1 - box.x0, box.y1 - box.y0);
  region->id = id;
  gst_video_region_of_interest_meta_add_param(region, describe_detection(results, nth, box));
  if (gst_structure_has_field(results, "keypoints")) {
    gst_video_region_of_interest_meta_add_param(region, describe_keypoints(results, nth));
  }
  if (gst_structure_has_field(results, "masks")) {
    GstStructure *mask = gst_structure_new_empty("mask");
    gst_structure_set_value(mask, "pixels", element_of(results, "masks", nth));
    gst_video_region_of_interest_meta_add_param(region, mask);
  }
}

void attach_results(GstBuffer *buffer, const GstStructure *results) {
  GstStructure *copy = gst_custom_meta_get_structure(gst_buffer_add_custom_meta(buffer, META_NAME));
  for (gint i = 0; i < gst_structure_n_fields(results); i++) {
    const gchar *field = gst_structure_nth_field_name(results, i);
    gst_structure_set_value(copy, field, gst_structure_get_value(results, field));
  }
  // A region shares its id with its twin among the analytics metas. Without those, counting on from an
  // earlier element's regions keeps the ids apart.
  gint first_id = (gint)gst_buffer_get_n_meta(buffer, GST_VIDEO_REGION_OF_INTEREST_META_API_TYPE);
  attach_analytics(buffer, results, &first_id);
  for (guint nth = 0; nth < length_of(results, "boxes"); nth++) {
    attach_region(buffer, results, nth, first_id + (gint)nth);
  }
}
