#include "inference.h"

#include <string.h>

#include "results.h"

struct Inference {
  Settings settings;
  Reading reading;
  tensord_frame_options options;

  GstTensordAllocator *allocator;
  tensord_model *model;
  tensord_executor *executor;
  GstBuffer *staging;  // For frames that are not in shared memory.
  gint flushing;       // Atomic.
};

static gboolean parse_numbers(const char *property, const char *text, double *numbers, size_t capacity,
                              size_t *count, GError **error) {
  g_auto(GStrv) words = g_strsplit(text ? text : "", ",", -1);
  for (*count = 0; words[*count]; ++*count) {
    char *word = g_strstrip(words[*count]), *end;
    double number = g_ascii_strtod(word, &end);
    if (end != word && *end == '/') {
      word = end + 1;
      number /= g_ascii_strtod(word, &end);
    }
    if (*count == capacity || end == word || *end) {
      return REFUSE(error, "%s must be up to %zu numbers with commas between them", property, capacity);
    }
    numbers[*count] = number;
  }
  return TRUE;
}

static gboolean parse_shape(const char *text, tensord_shape *shape, GError **error) {
  double sizes[4];
  size_t rank;
  if (!parse_numbers("shape", text, sizes, G_N_ELEMENTS(sizes), &rank, error)) {
    return FALSE;
  }
  for (size_t axis = 0; axis < rank; axis++) {
    if (!(sizes[axis] >= 1 && sizes[axis] <= G_MAXINT32) || sizes[axis] != (int32_t)sizes[axis]) {
      return REFUSE(error, "shape must be whole numbers from 1 up");
    }
    shape->sizes[shape->rank++] = (int32_t)sizes[axis];
  }
  return TRUE;
}

// What the properties say about the model, and room for its numbers.
typedef struct Statement {
  tensord_metadata metadata;
  double mean[3], scale[3];
} Statement;

static gboolean parse_statement(const Settings *settings, Statement *statement, GError **error) {
  static const char *const FITS[] = {
      [TENSORD_FIT_STRETCH] = "stretch",   [TENSORD_FIT_LETTERBOX] = "letterbox",
      [TENSORD_FIT_TOP_LEFT] = "top_left", [TENSORD_FIT_CENTER_CROP] = "center_crop",
      [TENSORD_FIT_AUTO] = NULL,
  };
  static const char *const ORDERS[] = {[TENSORD_ORDER_RGB] = "rgb", [TENSORD_ORDER_BGR] = "bgr"};
  tensord_metadata *metadata = &statement->metadata;
  *metadata = (tensord_metadata){
      .struct_size = sizeof *metadata,
      .label_file = settings->labels,
      .mean = statement->mean,
      .scale = statement->scale,
      .channel_order = ORDERS[settings->channel_order],
      .fit = FITS[settings->fit],
      .decoder = settings->decoder,
      .pad = MAX(settings->pad, 0),
      .has_pad = settings->pad >= 0,
  };
  return parse_numbers("mean", settings->mean, statement->mean, 3, &metadata->mean_count, error) &&
         parse_numbers("scale", settings->scale, statement->scale, 3, &metadata->scale_count, error);
}

static gboolean load_model(Inference *self, const tensord_metadata *metadata, GError **error) {
  const char *model = self->settings.model, *device = self->settings.device ? self->settings.device : "auto";
  tensord_runtime *runtime = allocator_runtime(self->allocator);
  if (strchr(model, '/') || g_file_test(model, G_FILE_TEST_IS_REGULAR)) {
    tensord_compile_options options = {.struct_size = sizeof options, .device = device, .metadata = metadata};
    return succeeded(tensord_compile_file(runtime, model, &options, &self->model), error);
  }
  tensord_status status = tensord_open_model_with_metadata(runtime, model, metadata, &self->model);
  if (!succeeded(status, error)) {
    gboolean labels_exist = !metadata->label_file || g_file_test(metadata->label_file, G_FILE_TEST_EXISTS);
    if (status == TENSORD_NOT_FOUND && labels_exist) {
      g_prefix_error(error, "there is no such file in the working directory, and ");
    }
    return FALSE;
  }
  const char *served_on = inference_model(self)->device;
  if (strcmp(device, "auto") && strcmp(device, served_on)) {
    return REFUSE(error,
                  "the daemon serves this model on the device %s; leave device unset, or give the file",
                  served_on);
  }
  return TRUE;
}

static gboolean start(Inference *self, GError **error) {
  if (!self->settings.model) {
    return REFUSE(error, "no model is set; give one with model=FILE");
  }
  Statement statement;
  Reading *reading = &self->reading;
  if (!parse_statement(&self->settings, &statement, error) ||
      !parse_shape(self->settings.shape, &reading->input_shape, error) ||
      !succeeded(allocator_obtain(&self->allocator), error) ||
      !load_model(self, &statement.metadata, error)) {
    return FALSE;
  }
  const tensord_model_info *model = inference_model(self);
  size_t inputs = model->signatures[0]->input_count;
  if (inputs != 1 && !model->takes_size) {
    return REFUSE(error, "the model has %zu inputs, and tensordinfer can fill only one", inputs);
  }
  if (self->settings.pad >= 0 && !g_str_equal(model->fit, "letterbox") &&
      !g_str_equal(model->fit, "top_left")) {
    return REFUSE(error, "pad is for fit=letterbox or fit=top-left: no other fit leaves bars");
  }
  tensord_executor_options options = {
      .struct_size = sizeof options, .priority = self->settings.priority, .burst = true};
  if (!succeeded(tensord_create_executor(self->model, &options, &self->executor), error)) {
    return FALSE;
  }
  self->options = (tensord_frame_options){.struct_size = sizeof self->options};
  if (reading->input_shape.rank) {
    self->options.shape = &reading->input_shape;
  } else {
    reading->input_shape = model->input_shape;
  }
  reading->executor = self->executor;
  reading->model = model;
  reading->settings = &self->settings;
  reading->kind = kind_of_results(&self->settings, model);
  return TRUE;
}

Inference *inference_open(Settings *settings, GError **error) {
  Inference *self = g_new0(Inference, 1);
  self->settings = *settings;
  if (!start(self, error)) {
    g_clear_pointer(&self, inference_close);
  }
  return self;
}

void inference_close(Inference *self) {
  tensord_executor_close(self->executor);
  tensord_model_close(self->model);
  gst_clear_buffer(&self->staging);
  gst_clear_object(&self->allocator);
  clear_settings(&self->settings);
  g_free(self);
}

GstTensordAllocator *inference_allocator(const Inference *self) { return self->allocator; }

const tensord_model_info *inference_model(const Inference *self) {
  return tensord_model_get_info(self->model);
}

void inference_set_flushing(Inference *self, gboolean flushing) {
  g_atomic_int_set(&self->flushing, flushing);
  if (flushing) {
    tensord_executor_cancel(self->executor);
  }
}

void inference_report_dropped(Inference *self) { tensord_executor_report_dropped(self->executor, 1); }

gboolean inference_reserve(Inference *self, const GstVideoInfo *info, GError **error) {
  if (self->staging && gst_buffer_get_size(self->staging) >= info->size) {
    return TRUE;
  }
  gst_clear_buffer(&self->staging);
  GstMemory *room;
  if (!succeeded(allocator_allocate(self->allocator, info->size, &room), error)) {
    return FALSE;
  }
  self->staging = gst_buffer_new();
  gst_buffer_append_memory(self->staging, room);
  return TRUE;
}

static gboolean stage(Inference *self, const GstVideoFrame *video, const GstVideoInfo *info,
                      tensord_memory **memory, tensord_frame *layout, GError **error) {
  if (!inference_reserve(self, info, error)) {
    return FALSE;
  }
  GstVideoFrame copy;
  gboolean staged =
      gst_video_frame_map(&copy, info, self->staging, GST_MAP_WRITE | GST_VIDEO_FRAME_MAP_FLAG_NO_REF);
  if (staged) {
    staged = gst_video_frame_copy(&copy, video) && locate_frame(&copy, info, memory, layout);
    gst_video_frame_unmap(&copy);
  }
  return staged || REFUSE(error, "cannot take a frame of %dx%d pixels", info->width, info->height);
}

static gboolean bind_frame(Inference *self, const Frame *frame, gboolean *copied, GError **error) {
  GstVideoFrame video;
  if (!gst_video_frame_map(&video, &frame->info, frame->buffer, GST_MAP_READ)) {
    return REFUSE(error, "a buffer of %zu bytes cannot be read as the frame that its caps describe",
                  gst_buffer_get_size(frame->buffer));
  }
  tensord_memory *memory;
  tensord_frame layout;
  *copied = !locate_frame(&video, &frame->info, &memory, &layout);
  gboolean ready = !*copied || stage(self, &video, &frame->info, &memory, &layout, error);
  gst_video_frame_unmap(&video);
  size_t input = self->reading.model->picture_input;
  return ready &&
         succeeded(tensord_executor_set_input_frame(self->executor, input, memory, &layout, &self->options),
                   error);
}

// A cancel touches only a run in flight, so the flag is read again after the run has become one.
static tensord_status run_once(Inference *self) {
  if (g_atomic_int_get(&self->flushing)) {
    return TENSORD_RUN_CANCELLED;
  }
  tensord_status status = tensord_executor_submit(self->executor, (int)self->settings.timeout_ms);
  if (status != TENSORD_OK) {
    return status;
  }
  if (g_atomic_int_get(&self->flushing)) {
    tensord_executor_cancel(self->executor);
  }
  return tensord_executor_wait(self->executor, TENSORD_FOREVER);
}

GstStructure *inference_run(Inference *self, const Frame *frame, gboolean *copied, GError **error) {
  *copied = FALSE;
  if (!bind_frame(self, frame, copied, error)) {
    return NULL;
  }
  tensord_status status = run_once(self);
  // A file can wait for the next worker. A live source has a newer frame by then.
  if (status == TENSORD_WORKER_LOST && !frame->live) {
    status = run_once(self);
  }
  return succeeded(status, error) ? read_results(&self->reading, frame, error) : NULL;
}
