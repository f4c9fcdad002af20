#include "inference.h"

#include <string.h>

#include "results.h"

G_DEFINE_QUARK(tensord_error, tensord_error)

struct Inference {
  Settings settings;
  Results kind;
  double mean[3], scale[3];
  tensord_shape shape;
  tensord_frame_options options;

  GstTensordAllocator *allocator;
  tensord_model *model;
  tensord_executor *executor;
  GstBuffer *staging;  // For frames that are not in shared memory.
  gint flushing;       // Atomic.
};

static gboolean succeeded(tensord_status status, GError **error) {
  if (status != TENSORD_OK) {
    g_set_error_literal(error, TENSORD_ERROR, status, tensord_last_error());
  }
  return status == TENSORD_OK;
}

#define REFUSE(error, ...) (g_set_error(error, TENSORD_ERROR, TENSORD_INVALID_ARGUMENT, __VA_ARGS__), FALSE)

static gboolean parse_numbers(const char *property, const char *text, double *numbers, size_t capacity,
                              size_t *count, GError **error) {
  g_auto(GStrv) words = g_strsplit(text ? text : "", ",", -1);
  for (*count = 0; words[*count]; ++*count) {
    char *word = g_strstrip(words[*count]), *end;
    double number = g_ascii_strtod(word, &end);
    if (*count == capacity || end == word || *end) {
      return REFUSE(error, "%s must be up to %zu numbers with commas between them", property, capacity);
    }
    numbers[*count] = number;
  }
  return TRUE;
}

static gboolean parse_options(Inference *self, GError **error) {
  const Settings *settings = &self->settings;
  tensord_frame_options *options = &self->options;
  *options = (tensord_frame_options){
      .struct_size = sizeof *options,
      .fit = settings->fit,
      .channel_order = settings->channel_order,
      .mean = self->mean,
      .scale = self->scale,
  };
  double sizes[4];
  size_t rank;
  if (!parse_numbers("mean", settings->mean, self->mean, 3, &options->mean_count, error) ||
      !parse_numbers("scale", settings->scale, self->scale, 3, &options->scale_count, error) ||
      !parse_numbers("shape", settings->shape, sizes, G_N_ELEMENTS(sizes), &rank, error)) {
    return FALSE;
  }
  for (size_t axis = 0; axis < rank; axis++) {
    if (!(sizes[axis] >= 1 && sizes[axis] <= G_MAXINT32) || sizes[axis] != (int32_t)sizes[axis]) {
      return REFUSE(error, "shape must be whole numbers from 1 up");
    }
    self->shape.sizes[self->shape.rank++] = (int32_t)sizes[axis];
  }
  options->shape = rank ? &self->shape : NULL;
  return TRUE;
}

static gboolean load_model(Inference *self, GError **error) {
  const char *model = self->settings.model, *device = self->settings.device ? self->settings.device : "auto";
  tensord_runtime *runtime = allocator_runtime(self->allocator);
  if (strchr(model, '/') || g_file_test(model, G_FILE_TEST_IS_REGULAR)) {
    tensord_compile_options options = {.struct_size = sizeof options, .device = device};
    return succeeded(tensord_compile_file(runtime, model, &options, &self->model), error);
  }
  if (!succeeded(tensord_open_model(runtime, model, &self->model), error)) {
    g_prefix_error(error, "there is no such file in the working directory, and ");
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
  if (!parse_options(self, error) || !succeeded(allocator_obtain(&self->allocator), error) ||
      !load_model(self, error)) {
    return FALSE;
  }
  size_t inputs = inference_model(self)->signatures[0]->input_count;
  if (inputs != 1) {
    return REFUSE(error, "the model has %zu inputs, and tensordinfer can fill only one", inputs);
  }
  tensord_executor_options options = {.struct_size = sizeof options, .priority = self->settings.priority};
  return succeeded(tensord_create_executor(self->model, &options, &self->executor), error);
}

Inference *inference_open(Settings *settings, GError **error) {
  Inference *self = g_new0(Inference, 1);
  self->settings = *settings;
  self->kind = settings->results;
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
  return ready &&
         succeeded(tensord_executor_set_input_frame(self->executor, 0, memory, &layout, &self->options),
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
  GstStructure *results = NULL;
  if (status == TENSORD_OK) {
    status = read_results(self->executor, &self->settings, &self->kind, frame, &results);
  }
  succeeded(status, error);
  return results;
}
