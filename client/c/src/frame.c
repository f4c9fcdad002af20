#include "frame.h"

#include <string.h>

#include "error.h"
#include "tensor.h"

enum { MAX_SIDE = 32768 };
enum { ORDER_RGB, ORDER_BGR, ORDER_GRAY };

static const struct {
  const char *name;
  uint32_t planes;
  uint32_t pixel_bytes;  // In the first plane.
} FORMATS[] = {
    [TENSORD_NV12] = {"nv12", 2, 1}, [TENSORD_NV21] = {"nv21", 2, 1}, [TENSORD_I420] = {"i420", 3, 1},
    [TENSORD_YUYV] = {"yuyv", 1, 2}, [TENSORD_UYVY] = {"uyvy", 1, 2}, [TENSORD_RGB] = {"rgb", 1, 3},
    [TENSORD_BGR] = {"bgr", 1, 3},   [TENSORD_RGBA] = {"rgba", 1, 4}, [TENSORD_BGRA] = {"bgra", 1, 4},
    [TENSORD_GRAY] = {"gray", 1, 1},
};

// In the record's order.
static const tensord_dtype IMAGE_DTYPES[] = {TENSORD_UINT8, TENSORD_INT8, TENSORD_FLOAT16, TENSORD_FLOAT32};

const char *pixel_format_name(tensord_pixel_format format) {
  return (size_t)format < COUNT_OF(FORMATS) ? FORMATS[format].name : NULL;
}

const char *matrix_name(tensord_matrix matrix) {
  return matrix == TENSORD_BT601 ? "bt601" : matrix == TENSORD_BT709 ? "bt709" : NULL;
}

uint32_t plane_count(tensord_pixel_format format) { return FORMATS[format].planes; }

static tensord_status check_range(const char *what, int64_t value, int low, int high) {
  if (value >= low && value <= high) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_ARGUMENT, "%s must be from %d to %d, not %lld", what, low, high,
              (long long)value);
}

static tensord_status lay_out(tensord_frame *frame, size_t *nbytes) {
  uint32_t planes = FORMATS[frame->format].planes;
  bool has_offsets = planes > 1 && (frame->offsets[1] || frame->offsets[planes - 1]);
  uint64_t end = frame->offsets[0], span = 0;
  for (uint32_t plane = 0; plane < planes; plane++) {
    // An odd last row or column has chroma samples of its own.
    uint32_t rows = plane ? (frame->height + 1) / 2 : frame->height;
    uint32_t row_bytes = plane ? (frame->width + 1) / 2 * (planes == 2 ? 2 : 1)
                               : frame->width * FORMATS[frame->format].pixel_bytes;
    uint32_t *stride = &frame->strides[plane], first = frame->strides[0];
    // An even stride holds a row of chroma too.
    if (!*stride && !plane) *stride = row_bytes + (planes > 1 ? row_bytes % 2 : 0);
    if (!*stride) *stride = planes == 2 ? first : first - first / 2;
    if (*stride < row_bytes) {
      return FAIL(
          TENSORD_INVALID_ARGUMENT,
          "a row in plane %u of a %ux%u %s frame takes %u bytes, but the stride is %u; a stride counts "
          "bytes, not pixels",
          plane, frame->width, frame->height, FORMATS[frame->format].name, row_bytes, *stride);
    }
    if (!has_offsets) frame->offsets[plane] = (uint32_t)end;
    end = frame->offsets[plane] + (uint64_t)*stride * rows;
    if (end > UINT32_MAX) return FAIL(TENSORD_INVALID_ARGUMENT, "a frame must stay below 4 GiB");
    if (end > span) span = end;
  }
  for (uint32_t plane = planes; plane < 3; plane++) frame->strides[plane] = frame->offsets[plane] = 0;
  *nbytes = (size_t)span;
  return TENSORD_OK;
}

tensord_status tensord_frame_complete(tensord_frame *frame, size_t *nbytes) {
  REQUIRE(frame);
  REQUIRE(nbytes);
  tensord_frame ours;
  TRY(COPY_EXTENSIBLE(tensord_frame, reserved, &ours, frame));
  if (ours.also_reserved || memcmp(ours.reserved, (uint8_t[sizeof ours.reserved]){0}, sizeof ours.reserved)) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "a frame's reserved bytes are not zero; zero the struct first");
  }
  TRY(check_range("a frame's format", ours.format, TENSORD_NV12, TENSORD_GRAY));
  TRY(check_range("a frame's matrix", ours.matrix, TENSORD_BT601, TENSORD_BT709));
  TRY(check_range("a frame's width", ours.width, 1, MAX_SIDE));
  TRY(check_range("a frame's height", ours.height, 1, MAX_SIDE));
  if (FORMATS[ours.format].pixel_bytes == 2 && ours.width % 2) {
    return FAIL(TENSORD_INVALID_ARGUMENT,
                "cannot have a %ux%u %s frame: pixels come in pairs, so use an even width", ours.width,
                ours.height, FORMATS[ours.format].name);
  }
  TRY(lay_out(&ours, nbytes));
  memcpy(frame->strides, ours.strides, sizeof ours.strides);
  memcpy(frame->offsets, ours.offsets, sizeof ours.offsets);
  return TENSORD_OK;
}

static uint8_t image_dtype_number(tensord_dtype dtype) {
  uint8_t number = 0;
  while (number < COUNT_OF(IMAGE_DTYPES) && IMAGE_DTYPES[number] != dtype) number++;
  return number;
}

_Static_assert((int)VISION_BOOL == TENSORD_BOOL && (int)VISION_COMPLEX128 == TENSORD_COMPLEX128,
               "dtypes agree");
_Static_assert((int)VISION_TOP_LEFT == TENSORD_FIT_TOP_LEFT, "fits agree");
_Static_assert(VISION_MAX_RANK == TENSORD_MAX_RANK, "shapes agree");

vision_tensor vision_tensor_of(const tensord_port *port, const tensord_shape *shape) {
  vision_tensor tensor = {.name = port->name, .dtype = (vision_dtype)port->dtype, .rank = shape->rank};
  memcpy(tensor.sizes, shape->sizes, sizeof tensor.sizes);
  if (port->quantization) {
    tensor.scale_count = port->quantization->count;
    tensor.scales = port->quantization->scales;
    tensor.zero_points = port->quantization->zero_points;
    tensor.axis = port->quantization->axis;
  }
  return tensor;
}

tensord_status vision_failure(const vision_error *error) {
  return FAIL(status_from_code(error->code), "%s", error->message);
}

static vision_fit fit_of(const tensord_frame_options *options, const tensord_model_info *model) {
  if (options->fit == TENSORD_FIT_STRETCH) return VISION_STRETCH;
  if (options->fit != TENSORD_FIT_AUTO) return (vision_fit)options->fit;
  for (vision_fit fit = 0; vision_fit_name(fit); fit++) {
    if (!strcmp(model->fit, vision_fit_name(fit))) return fit;
  }
  return VISION_STRETCH;
}

// What the options say, and the model's metadata where they do not.
static vision_wishes wishes_of(const tensord_frame_options *options, const tensord_model_info *model) {
  return (vision_wishes){
      .fit = fit_of(options, model),
      .pad = (uint8_t)(options->pad || options->has_pad ? options->pad : model->pad),
      .bgr = options->channel_order ? options->channel_order == TENSORD_ORDER_BGR
                                    : !strcmp(model->channel_order, "bgr"),
      .mean_count = options->mean_count ? options->mean_count : model->mean_count,
      .mean = options->mean_count ? options->mean : model->mean,
      .scale_count = options->scale_count ? options->scale_count : model->scale_count,
      .scale = options->scale_count ? options->scale : model->scale,
  };
}

tensord_status frame_plan(const tensord_frame *frame, const tensord_frame_options *options,
                          const tensord_model_info *model, const tensord_port *port,
                          const tensord_shape *shape, Conversion *conversion) {
  TRY(check_range("fit", options->fit, TENSORD_FIT_AUTO, TENSORD_FIT_STRETCH));
  TRY(check_range("filter", options->filter, TENSORD_FILTER_BILINEAR, TENSORD_FILTER_AREA));
  TRY(check_range("channel_order", options->channel_order, TENSORD_ORDER_DEFAULT, TENSORD_ORDER_BGR));
  TRY(check_range("pad", options->pad, 0, 255));
  if (memcmp(options->reserved, (uint8_t[sizeof options->reserved]){0}, sizeof options->reserved)) {
    return FAIL(TENSORD_INVALID_ARGUMENT, "the options' reserved bytes are not zero; zero the struct first");
  }
  vision_tensor input = vision_tensor_of(port, shape);
  vision_wishes wishes = wishes_of(options, model);
  vision_box crop = options->crop ? vision_box_of(*options->crop) : (vision_box){0};
  vision_plan plan;
  vision_error error;
  if (!vision_plan_frame(&input, &wishes, (int32_t)frame->width, (int32_t)frame->height,
                         options->crop ? &crop : NULL, &plan, &error)) {
    return vision_failure(&error);
  }
  *conversion = (Conversion){
      .format = (uint8_t)(frame->format - TENSORD_NV12),
      .matrix = (uint8_t)frame->matrix,
      .full_range = frame->full_range,
      .filter = (uint8_t)options->filter,
      .order = plan.image.channels == 1 ? ORDER_GRAY
               : wishes.bgr             ? ORDER_BGR
                                        : ORDER_RGB,
      .layout = plan.image.channels_first,
      .dtype = image_dtype_number(port->dtype),
      .pad = wishes.pad,
      .frame_width = frame->width,
      .frame_height = frame->height,
      .source = box_of(plan.placement.source),
      .tensor_width = (uint32_t)plan.image.width,
      .tensor_height = (uint32_t)plan.image.height,
      .target = box_of(plan.placement.target),
  };
  memcpy(conversion->strides, frame->strides, sizeof conversion->strides);
  memcpy(conversion->offsets, frame->offsets, sizeof conversion->offsets);
  memcpy(conversion->gain, plan.gain, sizeof conversion->gain);
  memcpy(conversion->bias, plan.bias, sizeof conversion->bias);
  return TENSORD_OK;
}
