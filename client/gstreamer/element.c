// tensordinfer: passes video on untouched, and has the daemon run a model on it.
//
// A frame either waits for its results in the streaming thread, or goes on at once while the mailbox's thread
// examines it. That thread holds a reference, which makes any element downstream copy before it draws.

#include "inference.h"
#include "mailbox.h"
#include "results.h"

GST_DEBUG_CATEGORY(tensord_debug);

G_DECLARE_FINAL_TYPE(GstTensordInfer, gst_tensord_infer, GST, TENSORD_INFER, GstElement)

struct _GstTensordInfer {
  GstElement parent;
  GstPad *sink, *source;

  // Under the object's lock.
  Settings settings;
  Counts counts;

  // From PAUSED up. A flush can come from any thread, so it takes `lifetime` against the end of these.
  GMutex lifetime;
  Inference *inference;
  Mailbox *mailbox;
  Drop drop;
  gint broken;       // Atomic. An error has been posted.
  gboolean failing;  // The latest frame failed. It belongs to the thread that examines frames.

  // The streaming thread's.
  GstVideoInfo info;
  GstSegment segment;
  gboolean has_caps, knows_source, live;
};

G_DEFINE_TYPE(GstTensordInfer, gst_tensord_infer, GST_TYPE_ELEMENT)

// One in the model, one waiting and one passing through. With fewer, the pool would have to grow just when
// the daemon is away.
enum { FRAMES_HELD = 3 };

#define CAPS GST_STATIC_CAPS(GST_VIDEO_CAPS_MAKE(FRAME_FORMATS))
static GstStaticPadTemplate sink_template =
    GST_STATIC_PAD_TEMPLATE("sink", GST_PAD_SINK, GST_PAD_ALWAYS, CAPS);
static GstStaticPadTemplate source_template =
    GST_STATIC_PAD_TEMPLATE("src", GST_PAD_SRC, GST_PAD_ALWAYS, CAPS);

static void count(GstTensordInfer *self, guint64 *counter) {
  GST_OBJECT_LOCK(self);
  ++*counter;
  GST_OBJECT_UNLOCK(self);
}

static void post_error(GstTensordInfer *self, const GError *error) {
  GstResourceError code = GST_RESOURCE_ERROR_FAILED;
  switch (error->code) {
    case TENSORD_NOT_FOUND: code = GST_RESOURCE_ERROR_NOT_FOUND; break;
    case TENSORD_PERMISSION_DENIED: code = GST_RESOURCE_ERROR_NOT_AUTHORIZED; break;
    case TENSORD_INVALID_ARGUMENT: code = GST_RESOURCE_ERROR_SETTINGS; break;
  }
  gst_element_message_full(GST_ELEMENT(self), GST_MESSAGE_ERROR, GST_RESOURCE_ERROR, code,
                           g_strdup(error->message), g_strdup(tensord_status_name(error->code)), __FILE__,
                           G_STRFUNC, __LINE__);
}

// Whether a later frame may fare better.
static gboolean is_passing(tensord_status status) {
  switch (status) {
    case TENSORD_INVALID_ARGUMENT:
    case TENSORD_INVALID_STATE:  // The daemon has come back with another version of the served model.
    case TENSORD_INVALID_MODEL:
    case TENSORD_UNSUPPORTED_MODEL:
    case TENSORD_MODEL_SET_ASIDE: return FALSE;
    default: return TRUE;
  }
}

// A camera goes on through a crash, with one warning. A file must not lose frames silently.
static void handle_failure(GstTensordInfer *self, const Frame *frame, const GError *error) {
  if (error->code == TENSORD_RUN_CANCELLED) {
    count(self, &self->counts.dropped);
    return;
  }
  count(self, &self->counts.failed);
  if (!frame->live || !is_passing(error->code)) {
    // The reason goes first: once the flow stops, the source posts an error of its own that names none.
    if (!g_atomic_int_get(&self->broken)) {
      post_error(self, error);
      g_atomic_int_set(&self->broken, TRUE);
    }
  } else if (!self->failing) {
    GST_ELEMENT_WARNING(self, RESOURCE, FAILED, ("%s", error->message),
                        ("%s", tensord_status_name(error->code)));
  }
  self->failing = TRUE;
}

static GstStructure *examine(GstTensordInfer *self, const Frame *frame) {
  g_autoptr(GError) error = NULL;
  gboolean copied;
  GstStructure *results = inference_run(self->inference, frame, &copied, &error);
  if (copied) {
    count(self, &self->counts.copied);
  }
  if (results) {
    // A meta, unlike a message, has no source.
    gst_structure_set(results, "element", G_TYPE_STRING, GST_ELEMENT_NAME(self), NULL);
    self->failing = FALSE;
    count(self, &self->counts.done);
  } else {
    handle_failure(self, frame, error);
  }
  return results;
}

static void post_results(GstTensordInfer *self, GstStructure *results) {
  gst_element_post_message(GST_ELEMENT(self), gst_message_new_element(GST_OBJECT(self), results));
}

static void examine_and_post(gpointer self, const Frame *frame) {
  GstStructure *results = examine(self, frame);
  if (results) {
    post_results(self, results);
  }
}

static gboolean source_is_live(GstTensordInfer *self) {
  if (!self->knows_source) {
    g_autoptr(GstQuery) query = gst_query_new_latency();
    self->live = FALSE;
    if ((self->knows_source = gst_pad_peer_query(self->sink, query))) {
      gst_query_parse_latency(query, &self->live, NULL, NULL);
    }
  }
  return self->live;
}

static Frame frame_of(GstTensordInfer *self, GstBuffer *buffer) {
  GstClockTime timestamp = GST_BUFFER_PTS(buffer);
  gboolean timed = self->segment.format == GST_FORMAT_TIME;
  return (Frame){
      .buffer = buffer,
      .info = self->info,
      .timestamp = timestamp,
      .duration = GST_BUFFER_DURATION(buffer),
      .stream_time = timed ? gst_segment_to_stream_time(&self->segment, GST_FORMAT_TIME, timestamp)
                           : GST_CLOCK_TIME_NONE,
      .running_time = timed ? gst_segment_to_running_time(&self->segment, GST_FORMAT_TIME, timestamp)
                            : GST_CLOCK_TIME_NONE,
      .live = self->drop == DROP_ALWAYS || source_is_live(self),
  };
}

static GstFlowReturn chain(G_GNUC_UNUSED GstPad *pad, GstObject *parent, GstBuffer *buffer) {
  GstTensordInfer *self = GST_TENSORD_INFER(parent);
  if (!self->has_caps) {
    gst_buffer_unref(buffer);
    return GST_FLOW_NOT_NEGOTIATED;
  }
  Frame frame = frame_of(self, buffer);
  if (frame.live && self->drop != DROP_NEVER) {
    if (mailbox_put(self->mailbox, &frame)) {
      count(self, &self->counts.dropped);
      inference_report_dropped(self->inference);
    }
  } else {
    mailbox_drain(self->mailbox);  // The source may have been live until now.
    GstStructure *results = examine(self, &frame);
    if (results) {
      buffer = gst_buffer_make_writable(buffer);
      attach_results(buffer, results);
      post_results(self, results);
    }
  }
  if (g_atomic_int_get(&self->broken)) {
    gst_buffer_unref(buffer);
    return GST_FLOW_ERROR;
  }
  return gst_pad_push(self->source, buffer);
}

static void abandon_frames(GstTensordInfer *self) {
  g_mutex_lock(&self->lifetime);
  if (self->inference) {
    if (mailbox_clear(self->mailbox)) {
      count(self, &self->counts.dropped);
    }
    inference_set_flushing(self->inference, TRUE);
  }
  g_mutex_unlock(&self->lifetime);
}

static gboolean sink_event(GstPad *pad, GstObject *parent, GstEvent *event) {
  GstTensordInfer *self = GST_TENSORD_INFER(parent);
  GstCaps *caps;
  switch (GST_EVENT_TYPE(event)) {
    case GST_EVENT_CAPS:
      gst_event_parse_caps(event, &caps);
      if (!gst_video_info_from_caps(&self->info, caps)) {
        gst_event_unref(event);
        return FALSE;
      }
      // Before any frame, and so before the pool can use up the budget. If it fails, a copy tries again.
      if (!self->has_caps) {
        inference_reserve(self->inference, &self->info, NULL);
      }
      self->has_caps = TRUE;
      break;
    case GST_EVENT_SEGMENT:
      gst_event_copy_segment(event, &self->segment);
      self->knows_source = FALSE;
      break;
    case GST_EVENT_FLUSH_START: {
      // Downstream first, so that the frame whose run is cancelled cannot arrive there without results.
      gboolean handled = gst_pad_event_default(pad, parent, event);
      abandon_frames(self);
      return handled;
    }
    case GST_EVENT_FLUSH_STOP:
      // No result from before a seek is posted after it.
      mailbox_drain(self->mailbox);
      inference_set_flushing(self->inference, FALSE);
      gst_segment_init(&self->segment, GST_FORMAT_UNDEFINED);
      break;
    case GST_EVENT_EOS: mailbox_drain(self->mailbox); break;
    default: break;
  }
  return gst_pad_event_default(pad, parent, event);
}

static gboolean sink_query(GstPad *pad, GstObject *parent, GstQuery *query) {
  GstTensordInfer *self = GST_TENSORD_INFER(parent);
  switch (GST_QUERY_TYPE(query)) {
    case GST_QUERY_ALLOCATION:
      // Only downstream can allow padded rows, since it gets the same buffers. Many sinks do not answer.
      gst_pad_peer_query(self->source, query);
      return allocator_offer_pool(inference_allocator(self->inference), query, FRAMES_HELD);
    case GST_QUERY_DRAIN:
      // Upstream wants all its buffers back.
      mailbox_drain(self->mailbox);
      return gst_pad_query_default(pad, parent, query);
    default: return gst_pad_query_default(pad, parent, query);
  }
}

static gboolean start(GstTensordInfer *self) {
  Settings settings;
  GST_OBJECT_LOCK(self);
  copy_settings(&settings, &self->settings);
  self->counts = (Counts){0};
  GST_OBJECT_UNLOCK(self);
  self->drop = settings.drop;
  self->broken = self->failing = self->has_caps = self->knows_source = FALSE;
  gst_segment_init(&self->segment, GST_FORMAT_UNDEFINED);

  g_autoptr(GError) error = NULL;
  Inference *inference = inference_open(&settings, &error);
  if (!inference) {
    post_error(self, error);
    return FALSE;
  }
  const tensord_model_info *model = inference_model(inference);
  GST_INFO_OBJECT(self, "the model runs on %s (%s)", model->device, model->backend);
  for (size_t i = 0; i < model->warning_count; i++) {
    GST_ELEMENT_WARNING(self, RESOURCE, SETTINGS, ("%s", model->warnings[i]), (NULL));
  }
  g_mutex_lock(&self->lifetime);
  self->inference = inference;
  self->mailbox = mailbox_new(examine_and_post, self);
  g_mutex_unlock(&self->lifetime);
  return TRUE;
}

// The pads are inactive.
static void stop(GstTensordInfer *self) {
  if (mailbox_clear(self->mailbox)) {
    count(self, &self->counts.dropped);
  }
  mailbox_drain(self->mailbox);
  g_mutex_lock(&self->lifetime);
  g_clear_pointer(&self->mailbox, mailbox_free);
  g_clear_pointer(&self->inference, inference_close);
  g_mutex_unlock(&self->lifetime);
}

static GstStateChangeReturn change_state(GstElement *element, GstStateChange transition) {
  GstTensordInfer *self = GST_TENSORD_INFER(element);
  gboolean starting = transition == GST_STATE_CHANGE_READY_TO_PAUSED;
  gboolean stopping = transition == GST_STATE_CHANGE_PAUSED_TO_READY;
  if (starting && !start(self)) {
    return GST_STATE_CHANGE_FAILURE;
  }
  if (stopping) {
    abandon_frames(self);  // Deactivating the pads waits for the streaming thread.
  }
  GstStateChangeReturn result =
      GST_ELEMENT_CLASS(gst_tensord_infer_parent_class)->change_state(element, transition);
  if (result == GST_STATE_CHANGE_FAILURE ? starting : stopping) {
    stop(self);
  }
  return result;
}

static void set_property(GObject *object, guint id, const GValue *value, GParamSpec *spec) {
  GST_OBJECT_LOCK(object);
  gboolean known = set_setting(&GST_TENSORD_INFER(object)->settings, id, value);
  GST_OBJECT_UNLOCK(object);
  if (!known) {
    G_OBJECT_WARN_INVALID_PROPERTY_ID(object, id, spec);
  }
}

static void get_property(GObject *object, guint id, GValue *value, GParamSpec *spec) {
  GstTensordInfer *self = GST_TENSORD_INFER(object);
  GST_OBJECT_LOCK(self);
  gboolean known = get_setting(&self->settings, &self->counts, id, value);
  GST_OBJECT_UNLOCK(self);
  if (!known) {
    G_OBJECT_WARN_INVALID_PROPERTY_ID(object, id, spec);
  }
}

static void finalize(GObject *object) {
  GstTensordInfer *self = GST_TENSORD_INFER(object);
  clear_settings(&self->settings);
  g_mutex_clear(&self->lifetime);
  G_OBJECT_CLASS(gst_tensord_infer_parent_class)->finalize(object);
}

static void gst_tensord_infer_class_init(GstTensordInferClass *class) {
  GObjectClass *object_class = G_OBJECT_CLASS(class);
  object_class->set_property = set_property;
  object_class->get_property = get_property;
  object_class->finalize = finalize;
  install_properties(object_class);

  GstElementClass *element_class = GST_ELEMENT_CLASS(class);
  element_class->change_state = change_state;
  gst_element_class_add_static_pad_template(element_class, &sink_template);
  gst_element_class_add_static_pad_template(element_class, &source_template);
  gst_element_class_set_static_metadata(element_class, "tensord inference", "Filter/Analyzer/Video",
                                        "Runs a model on video frames in the tensord daemon", "tensord");
}

static GstPad *add_pad(GstTensordInfer *self, GstStaticPadTemplate *template) {
  GstPad *pad = gst_pad_new_from_static_template(template, template->name_template);
  GST_PAD_SET_PROXY_CAPS(pad);
  gst_element_add_pad(GST_ELEMENT(self), pad);
  return pad;
}

static void gst_tensord_infer_init(GstTensordInfer *self) {
  g_mutex_init(&self->lifetime);
  self->sink = add_pad(self, &sink_template);
  self->source = add_pad(self, &source_template);
  gst_pad_set_chain_function(self->sink, chain);
  gst_pad_set_event_function(self->sink, sink_event);
  gst_pad_set_query_function(self->sink, sink_query);
}

static gboolean plugin_init(GstPlugin *plugin) {
  GST_DEBUG_CATEGORY_INIT(tensord_debug, "tensordinfer", 0, "tensord inference");
  register_results_meta();
  return gst_element_register(plugin, "tensordinfer", GST_RANK_NONE, gst_tensord_infer_get_type());
}

GST_PLUGIN_DEFINE(GST_VERSION_MAJOR, GST_VERSION_MINOR, tensord, "Inference in the tensord daemon",
                  plugin_init, RELEASE, "Apache 2.0", "tensord", "tensord")
