#include "analytics.h"

#ifndef HAVE_ANALYTICS

void attach_analytics(G_GNUC_UNUSED GstBuffer *buffer, G_GNUC_UNUSED const GstStructure *results,
                      G_GNUC_UNUSED gint *first_id) {}

#else

#include <gst/analytics/analytics.h>
#include <gst/video/video.h>

#include "values.h"

static GQuark label_at(const GstStructure *results, guint nth) {
  return g_quark_from_string(g_value_get_string(element_of(results, "labels", nth)));
}

// -1 is how the metas say that there is no score.
static gfloat score_at(const GstStructure *results, guint nth) {
  return length_of(results, "scores") ? g_value_get_double(element_of(results, "scores", nth)) : -1;
}

static gboolean add_classes(GstAnalyticsRelationMeta *meta, const GstStructure *results,
                            GstAnalyticsClsMtd *classes) {
  guint count = length_of(results, "labels");
  g_autofree GQuark *labels = g_new(GQuark, count);
  g_autofree gfloat *scores = g_new(gfloat, count);
  for (guint nth = 0; nth < count; nth++) {
    labels[nth] = label_at(results, nth);
    scores[nth] = score_at(results, nth);
  }
  return gst_analytics_relation_meta_add_cls_mtd(meta, count, scores, labels, classes);
}

#if GST_CHECK_VERSION(1, 26, 0)

static void add_masks(GstAnalyticsRelationMeta *meta, const GstStructure *results, guint first_id) {
  for (guint nth = 0; nth < length_of(results, "masks"); nth++) {
    tensord_box box = box_of(element_of(results, "boxes", nth));
    GstBuffer *pixels = gst_buffer_ref(gst_value_get_buffer(element_of(results, "masks", nth)));
    GstAnalyticsSegmentationMtd mask;
    if (gst_analytics_relation_meta_add_segmentation_mtd(meta, pixels, GST_SEGMENTATION_TYPE_INSTANCE, 1,
                                                         (guint[]){1}, box.x0, box.y0, box.x1 - box.x0,
                                                         box.y1 - box.y0, &mask)) {
      gst_analytics_relation_meta_set_relation(meta, GST_ANALYTICS_REL_TYPE_RELATE_TO, first_id + nth,
                                               mask.id);
    }
  }
}

static void add_class_map(GstAnalyticsRelationMeta *meta, const GstStructure *results, guint classes_id) {
  const GValue *value = gst_structure_get_value(results, "class-map");
  if (!value) {
    return;
  }
  guint count = length_of(results, "indices");
  g_autofree guint *indices = g_new(guint, count);
  for (guint nth = 0; nth < count; nth++) {
    indices[nth] = g_value_get_int(element_of(results, "indices", nth));
  }
  GstBuffer *pixels = gst_buffer_ref(gst_value_get_buffer(value));
  const GstVideoMeta *size = gst_buffer_get_video_meta(pixels);
  GstAnalyticsSegmentationMtd map;
  if (gst_analytics_relation_meta_add_segmentation_mtd(meta, pixels, GST_SEGMENTATION_TYPE_SEMANTIC, count,
                                                       indices, 0, 0, size->width, size->height, &map)) {
    gst_analytics_relation_meta_set_relation(meta, GST_ANALYTICS_REL_TYPE_N_TO_N, map.id, classes_id);
  }
}

#else  // There is no meta for masks yet.
#define add_masks(meta, results, first_id) ((void)0)
#define add_class_map(meta, results, classes_id) ((void)0)
#endif

static void add_objects(GstAnalyticsRelationMeta *meta, const GstStructure *results, gint *first_id) {
  for (guint nth = 0; nth < length_of(results, "boxes"); nth++) {
    tensord_box box = box_of(element_of(results, "boxes", nth));
    GstAnalyticsODMtd object;
    if (!gst_analytics_relation_meta_add_od_mtd(meta, label_at(results, nth), box.x0, box.y0, box.x1 - box.x0,
                                                box.y1 - box.y0, score_at(results, nth), &object)) {
      return;
    }
    *first_id = (gint)(object.id - nth);
  }
  add_masks(meta, results, *first_id);
}

void attach_analytics(GstBuffer *buffer, const GstStructure *results, gint *first_id) {
  if (!length_of(results, "labels")) {
    return;
  }
  // Readers look at a buffer's first relation meta only, so all elements have to share it.
  GstAnalyticsRelationMeta *meta = gst_buffer_get_analytics_relation_meta(buffer);
  meta = meta ? meta : gst_buffer_add_analytics_relation_meta(buffer);
  GstAnalyticsClsMtd classes;
  if (gst_structure_has_field(results, "boxes")) {
    add_objects(meta, results, first_id);
  } else if (add_classes(meta, results, &classes)) {
    add_class_map(meta, results, classes.id);
  }
}

#endif
