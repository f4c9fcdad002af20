// tensordinfer: passes video on untouched, and has the daemon run a model on it.
//
// A frame either waits for its results in the streaming thread, or goes on at once with the latest results
// while the mailbox's thread examines it. That thread holds a reference, which makes any element downstream
// copy before it draws.

#include <gst/base/gstbasetransform.h>

#include "inference.h"
#include "mailbox.h"
#include "metas.h"

GST_DEBUG_CATEGORY(tensord_debug);

G_DECLARE_FINAL_TYPE(GstTensordInfer, gst_tensord_infer, GST, TENSORD_INFER, GstBaseTransform)

struct _GstTensordInfer {
  GstBaseTransform parent;

  // Under the object's lock.
  Settings settings;
  Counts counts;
  GstStructure *latest;  // The newest results of the mailbox, for the frames that do not wait. Or NULL.

  // From PAUSED up. A flush can come from any thread, so it takes `lifetime` against the end of these.
  GMutex lifetime;
  Inference *inference;
  Mailbox *mailbox;
  Drop drop;
  gint broken;       // Atomic. An error has been posted.
  gboolean failing;  // The latest frame failed. It belongs to the thread that examines frames.

  // The streaming thread's.
  GstVideoInfo info;
  GQueue originals;  // Buffers whose memory is in use by a copy. See prepare_output_buffer.
  gboolean has_caps, knows_source, live;
};

G_DEFINE_TYPE(GstTensordInfer, gst_tensord_infer, GST_TYPE_BASE_TRANSFORM)

// One in the model, one waiting and one passing through. With fewer, the pool would have to grow just when
// the daemon is away.
enum { FRAMES_HELD = 3 };

#define PARENT_CLASS GST_BASE_TRANSFORM_CLASS(gst_tensord_infer_parent_class)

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

static GstStructure *infer(GstTensordInfer *self, const Frame *frame) {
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

// Takes over the results. NULL leaves the next frames with none.
static void keep_as_latest(GstTensordInfer *self, GstStructure *results) {
  GST_OBJECT_LOCK(self);
  g_autoptr(GstStructure) older = self->latest;
  self->latest = results;
  GST_OBJECT_UNLOCK(self);
}

static void attach_latest(GstTensordInfer *self, GstBuffer *buffer) {
  GST_OBJECT_LOCK(self);
  gint width, height;
  if (self->latest &&
      gst_structure_get(self->latest, "width", G_TYPE_INT, &width, "height", G_TYPE_INT, &height, NULL) &&
      width == self->info.width && height == self->info.height) {
    attach_results(buffer, self->latest);
  }
  GST_OBJECT_UNLOCK(self);
}

static void infer_and_post(gpointer self, const Frame *frame) {
  GstStructure *results = infer(self, frame);
  keep_as_latest(self, results ? gst_structure_copy(results) : NULL);
  if (results) {
    post_results(self, results);
  }
}

static gboolean source_is_live(GstTensordInfer *self) {
  if (!self->knows_source) {
    g_autoptr(GstQuery) query = gst_query_new_latency();
    self->live = FALSE;
    if ((self->knows_source = gst_pad_peer_query(GST_BASE_TRANSFORM_SINK_PAD(self), query))) {
      gst_query_parse_latency(query, &self->live, NULL, NULL);
    }
  }
  return self->live;
}

static Frame frame_of(GstTensordInfer *self, GstBuffer *buffer) {
  GstClockTime timestamp = GST_BUFFER_PTS(buffer);
  const GstSegment *segment = &self->parent.segment;
  gboolean timed = segment->format == GST_FORMAT_TIME;
  return (Frame){
      .buffer = buffer,
      .info = self->info,
      .timestamp = timestamp,
      .duration = GST_BUFFER_DURATION(buffer),
      .stream_time =
          timed ? gst_segment_to_stream_time(segment, GST_FORMAT_TIME, timestamp) : GST_CLOCK_TIME_NONE,
      .running_time =
          timed ? gst_segment_to_running_time(segment, GST_FORMAT_TIME, timestamp) : GST_CLOCK_TIME_NONE,
      .live = self->drop == DROP_ALWAYS || source_is_live(self),
  };
}

// A buffer that another element still examines takes no metas, so a copy that shares its memory goes on in
// its place. A pool discards a buffer that comes back while its memory is shared, and a new one would have to
// come from the daemon. So the original is kept until the copy is gone.
static GstFlowReturn prepare_output_buffer(GstBaseTransform *base, GstBuffer *input, GstBuffer **output) {
  GstTensordInfer *self = GST_TENSORD_INFER(base);
  for (guint left = self->originals.length; left; left--) {
    GstBuffer *original = g_queue_pop_head(&self->originals);
    if (gst_buffer_is_all_memory_writable(original)) {
      gst_buffer_unref(original);
    } else {
      g_queue_push_tail(&self->originals, original);
    }
  }
  GstFlowReturn flow = PARENT_CLASS->prepare_output_buffer(base, input, output);
  if (flow == GST_FLOW_OK && *output != input && input->pool &&
      shared_memory_of(gst_buffer_peek_memory(input, 0))) {
    g_queue_push_tail(&self->originals, gst_buffer_ref(input));
  }
  return flow;
}

static void release_originals(GstTensordInfer *self) {
  g_queue_clear_full(&self->originals, (GDestroyNotify)gst_buffer_unref);
}

static GstFlowReturn transform_ip(GstBaseTransform *base, GstBuffer *buffer) {
  GstTensordInfer *self = GST_TENSORD_INFER(base);
  Frame frame = frame_of(self, buffer);
  if (frame.live && self->drop != DROP_NEVER) {
    attach_latest(self, buffer);
    if (mailbox_put(self->mailbox, &frame)) {
      count(self, &self->counts.dropped);
      inference_report_dropped(self->inference);
    }
  } else {
    mailbox_drain(self->mailbox);  // The source may have been live until now.
    GstStructure *results = infer(self, &frame);
    if (results) {
      attach_results(buffer, results);
      post_results(self, results);
    }
  }
  return g_atomic_int_get(&self->broken) ? GST_FLOW_ERROR : GST_FLOW_OK;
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

static gboolean set_caps(GstBaseTransform *base, GstCaps *caps, G_GNUC_UNUSED GstCaps *same) {
  GstTensordInfer *self = GST_TENSORD_INFER(base);
  if (!gst_video_info_from_caps(&self->info, caps)) {
    return FALSE;
  }
  // Before any frame, and so before the pool can use up the budget. If it fails, a copy tries again.
  if (!self->has_caps) {
    inference_reserve(self->inference, &self->info, NULL);
  }
  self->has_caps = TRUE;
  return TRUE;
}

static gboolean sink_event(GstBaseTransform *base, GstEvent *event) {
  GstTensordInfer *self = GST_TENSORD_INFER(base);
  switch (GST_EVENT_TYPE(event)) {
    case GST_EVENT_SEGMENT: self->knows_source = FALSE; break;
    case GST_EVENT_FLUSH_START: {
      // Downstream first, so that the frame whose run is cancelled cannot arrive there without results.
      gboolean handled = PARENT_CLASS->sink_event(base, event);
      abandon_frames(self);
      return handled;
    }
    case GST_EVENT_FLUSH_STOP:
      // No result from before a seek is posted or attached after it.
      mailbox_drain(self->mailbox);
      keep_as_latest(self, NULL);
      inference_set_flushing(self->inference, FALSE);
      break;
    case GST_EVENT_EOS: mailbox_drain(self->mailbox); break;
    default: break;
  }
  return PARENT_CLASS->sink_event(base, event);
}

static gboolean propose_allocation(GstBaseTransform *base, G_GNUC_UNUSED GstQuery *decided, GstQuery *query) {
  // Only downstream can allow padded rows, since it gets the same buffers. Many sinks do not answer.
  gst_pad_peer_query(GST_BASE_TRANSFORM_SRC_PAD(base), query);
  return allocator_offer_pool(inference_allocator(GST_TENSORD_INFER(base)->inference), query, FRAMES_HELD);
}

static gboolean answer_query(GstBaseTransform *base, GstPadDirection direction, GstQuery *query) {
  if (direction == GST_PAD_SINK && GST_QUERY_TYPE(query) == GST_QUERY_DRAIN) {
    // Upstream wants all its buffers back.
    mailbox_drain(GST_TENSORD_INFER(base)->mailbox);
    release_originals(GST_TENSORD_INFER(base));
  }
  return PARENT_CLASS->query(base, direction, query);
}

static gboolean start(GstBaseTransform *base) {
  GstTensordInfer *self = GST_TENSORD_INFER(base);
  Settings settings;
  GST_OBJECT_LOCK(self);
  copy_settings(&settings, &self->settings);
  self->counts = (Counts){0};
  GST_OBJECT_UNLOCK(self);
  self->drop = settings.drop;
  self->broken = self->failing = self->has_caps = self->knows_source = FALSE;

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
  self->mailbox = mailbox_new(infer_and_post, self);
  g_mutex_unlock(&self->lifetime);
  return TRUE;
}

// The streaming thread has left.
static gboolean stop(GstBaseTransform *base) {
  GstTensordInfer *self = GST_TENSORD_INFER(base);
  abandon_frames(self);
  mailbox_drain(self->mailbox);
  keep_as_latest(self, NULL);
  release_originals(self);
  g_mutex_lock(&self->lifetime);
  g_clear_pointer(&self->mailbox, mailbox_free);
  g_clear_pointer(&self->inference, inference_close);
  g_mutex_unlock(&self->lifetime);
  return TRUE;
}

static GstStateChangeReturn change_state(GstElement *element, GstStateChange transition) {
  if (transition == GST_STATE_CHANGE_PAUSED_TO_READY) {
    abandon_frames(GST_TENSORD_INFER(element));  // Deactivating the pads waits for the streaming thread.
  }
  return GST_ELEMENT_CLASS(gst_tensord_infer_parent_class)->change_state(element, transition);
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

  GstBaseTransformClass *transform_class = GST_BASE_TRANSFORM_CLASS(class);
  transform_class->start = start;
  transform_class->stop = stop;
  transform_class->set_caps = set_caps;
  transform_class->sink_event = sink_event;
  transform_class->query = answer_query;
  transform_class->propose_allocation = propose_allocation;
  transform_class->prepare_output_buffer = prepare_output_buffer;
  transform_class->transform_ip = transform_ip;
}

static void gst_tensord_infer_init(GstTensordInfer *self) { g_mutex_init(&self->lifetime); }

static gboolean plugin_init(GstPlugin *plugin) {
  GST_DEBUG_CATEGORY_INIT(tensord_debug, "tensordinfer", 0, "tensord inference");
  register_results_meta();
  return gst_element_register(plugin, "tensordinfer", GST_RANK_NONE, gst_tensord_infer_get_type());
}

GST_PLUGIN_DEFINE(GST_VERSION_MAJOR, GST_VERSION_MINOR, tensord, "Inference in the tensord daemon",
                  plugin_init, RELEASE, "Apache 2.0", "tensord", "tensord")
