// play PLUGIN PIPELINE [OPTION...]: plays a pipeline whose tensordinfer is named "infer", and prints what it
// sees, one GstStructure a line. Lines of standard input are commands: seek, restart, eos, stop, nothing, and
// hoard, after which downstream gives no frame back.
//
//   protect  The element gets frames that this process cannot read, so that any copy of them crashes.
//   strides  Downstream takes a GstVideoMeta and a GstVideoCropMeta, as most sinks do.

#ifdef HAVE_ANALYTICS
#include <gst/analytics/analytics.h>
#endif
#include <gst/video/video.h>
#include <sanitizer/lsan_interface.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static GstElement *pipeline, *infer;
static gboolean protect, strides, in_main;
static gint hoarding;  // Atomic.
static GQueue hoard;

// GLib makes its table of quarks before main, and abandons it on purpose when it outgrows it.
void __sanitizer_malloc_hook(const void *block, G_GNUC_UNUSED size_t size) {
  if (!in_main) {
    __lsan_ignore_object(block);
  }
}

static void print(const GstStructure *structure) {
  g_autofree gchar *text = gst_structure_to_string(structure);
  printf("%s\n", text);
}

static void say(const char *name, const char *field, ...) {
  va_list values;
  va_start(values, field);
  g_autoptr(GstStructure) structure = gst_structure_new_valist(name, field, values);
  va_end(values);
  print(structure);
}

static void set_access(GstBuffer *buffer, int access) {
  GstMapInfo map;
  g_assert(gst_buffer_map(buffer, &map, GST_MAP_READ));
  gsize before = (gsize)map.data % getpagesize();
  g_assert(!mprotect(map.data - before, before + map.size, access));
  gst_buffer_unmap(buffer, &map);
}

static GstPadProbeReturn entering(G_GNUC_UNUSED GstPad *pad, GstPadProbeInfo *info,
                                  G_GNUC_UNUSED gpointer data) {
  if (protect) {
    set_access(info->data, PROT_NONE);
  }
  return GST_PAD_PROBE_OK;
}

// Memories are numbered as they first pass, from 1, so that a test can tell whether a pool reuses them.
static guint64 number_of(GstMemory *memory) {
  static gsize seen;
  GQuark key = g_quark_from_static_string("number");
  if (!gst_mini_object_get_qdata(GST_MINI_OBJECT(memory), key)) {
    gst_mini_object_set_qdata(GST_MINI_OBJECT(memory), key, GSIZE_TO_POINTER(++seen), NULL);
  }
  return GPOINTER_TO_SIZE(gst_mini_object_get_qdata(GST_MINI_OBJECT(memory), key));
}

#define PLACE(x, y, w, h) "x", G_TYPE_INT, x, "y", G_TYPE_INT, y, "w", G_TYPE_INT, w, "h", G_TYPE_INT, h

static void print_regions(GstBuffer *buffer) {
  GType api = GST_VIDEO_REGION_OF_INTEREST_META_API_TYPE;
  GstMeta *meta;
  for (gpointer state = NULL; (meta = gst_buffer_iterate_meta_filtered(buffer, &state, api));) {
    GstVideoRegionOfInterestMeta *region = (GstVideoRegionOfInterestMeta *)meta;
    say("region", "id", G_TYPE_INT, region->id, "label", G_TYPE_STRING, g_quark_to_string(region->roi_type),
        PLACE(region->x, region->y, region->w, region->h), NULL);
    for (GList *each = region->params; each; each = each->next) {
      print(each->data);
    }
  }
}

static void print_analytics(G_GNUC_UNUSED GstBuffer *buffer) {
#ifdef HAVE_ANALYTICS
  GstAnalyticsRelationMeta *meta = gst_buffer_get_analytics_relation_meta(buffer);
  GstAnalyticsMtd each;
  for (gpointer state = NULL;
       meta && gst_analytics_relation_meta_iterate(meta, &state, GST_ANALYTICS_MTD_TYPE_ANY, &each);) {
    GstAnalyticsMtdType type = gst_analytics_mtd_get_mtd_type(&each);
    gint x, y, w, h;
    if (type == gst_analytics_od_mtd_get_mtd_type()) {
      gfloat score;
      g_assert(gst_analytics_od_mtd_get_location(&each, &x, &y, &w, &h, &score));
      say("object", "id", G_TYPE_INT, each.id, "label", G_TYPE_STRING,
          g_quark_to_string(gst_analytics_od_mtd_get_obj_type(&each)), PLACE(x, y, w, h), "score",
          G_TYPE_DOUBLE, score, NULL);
    } else if (type == gst_analytics_cls_mtd_get_mtd_type()) {
      for (gsize i = 0; i < gst_analytics_cls_mtd_get_length(&each); i++) {
        say("class", "label", G_TYPE_STRING, g_quark_to_string(gst_analytics_cls_mtd_get_quark(&each, i)),
            NULL);
      }
    } else {
      g_autoptr(GstBuffer) pixels =
          gst_analytics_segmentation_mtd_get_mask(&each, &x, &y, (guint *)&w, (guint *)&h);
      gint object = (gint)each.id;
      while (--object >= 0 && !gst_analytics_relation_meta_get_relation(meta, object, each.id)) {
      }
      say("segmentation", "object", G_TYPE_INT, object, PLACE(x, y, w, h), "pixels", GST_TYPE_BUFFER, pixels,
          NULL);
    }
  }
#endif
}

static GstPadProbeReturn leaving(G_GNUC_UNUSED GstPad *pad, GstPadProbeInfo *info,
                                 G_GNUC_UNUSED gpointer data) {
  GstBuffer *buffer = info->data;
  if (protect) {
    set_access(buffer, PROT_READ | PROT_WRITE);
  }
  if (g_atomic_int_get(&hoarding)) {
    g_queue_push_tail(&hoard, gst_buffer_ref(buffer));
  }
  GstVideoMeta *video = gst_buffer_get_video_meta(buffer);
  say("frame", "timestamp", G_TYPE_UINT64, GST_BUFFER_PTS(buffer), "stride", G_TYPE_INT,
      video ? video->stride[0] : 0, "memory", G_TYPE_UINT64, number_of(gst_buffer_peek_memory(buffer, 0)),
      NULL);
  GType api = gst_meta_get_info("GstTensordMeta")->api;
  gpointer results;
  for (gpointer state = NULL; (results = gst_buffer_iterate_meta_filtered(buffer, &state, api));) {
    g_autoptr(GstStructure) copy = gst_structure_copy(gst_custom_meta_get_structure(results));
    gst_structure_set_name(copy, "attached");
    print(copy);
  }
  print_regions(buffer);
  print_analytics(buffer);
  return GST_PAD_PROBE_OK;
}

static GstPadProbeReturn asking(G_GNUC_UNUSED GstPad *pad, GstPadProbeInfo *info,
                                G_GNUC_UNUSED gpointer data) {
  if (strides && GST_QUERY_TYPE(info->data) == GST_QUERY_ALLOCATION) {
    gst_query_add_allocation_meta(info->data, GST_VIDEO_META_API_TYPE, NULL);
    gst_query_add_allocation_meta(info->data, GST_VIDEO_CROP_META_API_TYPE, NULL);
    return GST_PAD_PROBE_HANDLED;
  }
  return GST_PAD_PROBE_OK;
}

static gboolean quit(gpointer loop) {
  g_main_loop_quit(loop);
  return G_SOURCE_REMOVE;
}

// Messages are printed as they are posted, so that their order among the frames is the true one.
static GstBusSyncReply on_message(G_GNUC_UNUSED GstBus *bus, GstMessage *message, gpointer loop) {
  GstMessageType type = GST_MESSAGE_TYPE(message);
  if (type == GST_MESSAGE_ELEMENT && gst_message_has_name(message, "tensordinfer")) {
    print(gst_message_get_structure(message));
  } else if (type == GST_MESSAGE_ERROR || type == GST_MESSAGE_WARNING) {
    g_autoptr(GError) error = NULL;
    (type == GST_MESSAGE_ERROR ? gst_message_parse_error : gst_message_parse_warning)(message, &error, NULL);
    say(type == GST_MESSAGE_ERROR ? "error" : "warning", "text", G_TYPE_STRING, error->message, NULL);
  }
  if (type == GST_MESSAGE_ERROR || type == GST_MESSAGE_EOS) {
    g_idle_add(quit, loop);
  }
  gst_message_unref(message);
  return GST_BUS_DROP;
}

static gboolean on_command(GIOChannel *channel, G_GNUC_UNUSED GIOCondition condition, gpointer loop) {
  g_autofree gchar *line = NULL;
  if (g_io_channel_read_line(channel, &line, NULL, NULL, NULL) != G_IO_STATUS_NORMAL) {
    return G_SOURCE_REMOVE;
  }
  if (g_str_equal(line, "seek\n")) {
    g_assert(gst_element_seek_simple(pipeline, GST_FORMAT_TIME, GST_SEEK_FLAG_FLUSH, 100 * GST_SECOND));
  } else if (g_str_equal(line, "restart\n")) {
    gst_element_set_state(pipeline, GST_STATE_READY);
    gst_element_set_state(pipeline, GST_STATE_PLAYING);
  } else if (g_str_equal(line, "eos\n")) {
    gst_element_send_event(pipeline, gst_event_new_eos());
  } else if (g_str_equal(line, "hoard\n")) {
    g_atomic_int_set(&hoarding, TRUE);
  } else if (g_str_equal(line, "stop\n")) {
    g_main_loop_quit(loop);
  }
  say("obeyed", NULL);
  return G_SOURCE_CONTINUE;
}

static void watch(const char *pad_name, GstPadProbeType type, GstPadProbeCallback callback) {
  g_autoptr(GstPad) pad = gst_element_get_static_pad(infer, pad_name);
  gst_pad_add_probe(pad, type, callback, NULL, NULL);
}

static void play(const char *description) {
  g_autoptr(GError) error = NULL;
  pipeline = gst_parse_launch(description, &error);
  g_assert_no_error(error);
  infer = gst_bin_get_by_name(GST_BIN(pipeline), "infer");
  watch("sink", GST_PAD_PROBE_TYPE_BUFFER, entering);
  watch("src", GST_PAD_PROBE_TYPE_BUFFER, leaving);
  watch("src", GST_PAD_PROBE_TYPE_QUERY_DOWNSTREAM | GST_PAD_PROBE_TYPE_PUSH, asking);
  g_autoptr(GMainLoop) loop = g_main_loop_new(NULL, FALSE);
  g_autoptr(GstBus) bus = gst_element_get_bus(pipeline);
  gst_bus_set_sync_handler(bus, on_message, loop, NULL);
  g_autoptr(GIOChannel) input = g_io_channel_unix_new(STDIN_FILENO);
  g_io_add_watch(input, G_IO_IN, on_command, loop);

  gst_element_set_state(pipeline, GST_STATE_PLAYING);
  g_main_loop_run(loop);
  gst_element_set_state(pipeline, GST_STATE_NULL);
  g_queue_clear_full(&hoard, (GDestroyNotify)gst_buffer_unref);
  guint64 done, dropped, failed, copied;
  g_object_get(infer, "done", &done, "dropped", &dropped, "failed", &failed, "copied", &copied, NULL);
  say("counts", "done", G_TYPE_UINT64, done, "dropped", G_TYPE_UINT64, dropped, "failed", G_TYPE_UINT64,
      failed, "copied", G_TYPE_UINT64, copied, NULL);
  gst_clear_object(&infer);
  gst_clear_object(&pipeline);
}

int main(int count, char **words) {
  in_main = TRUE;
  setlinebuf(stdout);
  gst_init(NULL, NULL);
  g_assert(count >= 3);
  gst_object_unref(gst_plugin_load_file(words[1], NULL));
  protect = g_strv_contains((const gchar **)words, "protect");
  strides = g_strv_contains((const gchar **)words, "strides");
  play(words[2]);
  gst_deinit();
  return 0;
}
