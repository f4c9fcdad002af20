// The arithmetic is that of client/tensord/_preprocess.py, step for step, so that both give the same record.
#include "frame.h"

#include <float.h>
#include <math.h>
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
  if (memcmp(ours.reserved, (uint8_t[sizeof ours.reserved]){0}, sizeof ours.reserved)) {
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

static bool is_image(Image image) {
  return (image.channels == 1 || image.channels == 3) && image.width > 1 && image.width <= MAX_SIDE &&
         image.height > 1 && image.height <= MAX_SIDE;
}

tensord_status image_of(const tensord_port *port, const tensord_shape *shape, Image *image) {
  if (image_dtype_number(port->dtype) == COUNT_OF(IMAGE_DTYPES)) {
    return FAIL(
        TENSORD_INVALID_ARGUMENT,
        "input '%s' takes no image: its dtype is %s, and a frame can become uint8, int8, float16, float32",
        port->name, tensord_dtype_name(port->dtype));
  }
  if (shape->rank == 3 || (shape->rank == 4 && shape->sizes[0] == 1)) {
    const int32_t *sizes = shape->sizes + shape->rank - 3;
    if (is_image(*image = (Image){sizes[1], sizes[0], sizes[2], false})) return TENSORD_OK;
    if (is_image(*image = (Image){sizes[2], sizes[1], sizes[0], true})) return TENSORD_OK;
  }
  return FAIL(TENSORD_INVALID_ARGUMENT,
              "input '%s' takes no image: its shape is %s, and an image is (1, height, width, channels) or "
              "(1, channels, height, width) with 1 or 3 channels; %s",
              port->name, shape_text(shape).text,
              port_is_dynamic(port) ? "choose a shape" : "fill it with a tensor instead");
}

// The largest box in the middle of `within` that has the proportions of `like`.
static tensord_box largest_centered(tensord_box within, tensord_box like) {
  int32_t room_x = within.x1 - within.x0, room_y = within.y1 - within.y0;
  double like_x = like.x1 - like.x0, like_y = like.y1 - like.y0;
  double zoom = fmin(room_x / like_x, room_y / like_y);
  int32_t width = (int32_t)fmax(1, rint(like_x * zoom)), height = (int32_t)fmax(1, rint(like_y * zoom));
  int32_t x0 = within.x0 + (room_x - width) / 2, y0 = within.y0 + (room_y - height) / 2;
  return (tensord_box){x0, y0, x0 + width, y0 + height};
}

static tensord_status place(const tensord_frame_options *options, Conversion *conversion) {
  int32_t width = (int32_t)conversion->frame_width, height = (int32_t)conversion->frame_height;
  tensord_box source = options->crop ? *options->crop : (tensord_box){0, 0, width, height};
  tensord_box target = {0, 0, (int32_t)conversion->tensor_width, (int32_t)conversion->tensor_height};
  bool empty = source.x0 >= source.x1 || source.y0 >= source.y1;
  if (empty || source.x0 < 0 || source.y0 < 0 || source.x1 > width || source.y1 > height) {
    return FAIL(TENSORD_INVALID_ARGUMENT,
                "the crop (%d, %d, %d, %d) %s; it is (x0, y0, x1, y1) within (0, 0, %d, %d)", source.x0,
                source.y0, source.x1, source.y1, empty ? "is empty" : "reaches outside the frame", width,
                height);
  }
  conversion->source = options->fit == TENSORD_FIT_CENTER_CROP ? largest_centered(source, target) : source;
  conversion->target = options->fit == TENSORD_FIT_LETTERBOX ? largest_centered(target, source) : target;
  return TENSORD_OK;
}

typedef struct {
  size_t count;
  const double *values;
} PerChannel;

static tensord_status spread(const char *what, PerChannel given, int32_t channels, double values[3]) {
  bool sound = given.values && (given.count == 1 || given.count == (size_t)channels);
  for (size_t channel = 0; sound && channel < 3; channel++) {
    values[channel] = given.values[given.count == 1 ? 0 : channel];
    sound = fabs(values[channel]) <= FLT_MAX;
  }
  if (sound) return TENSORD_OK;
  return FAIL(TENSORD_INVALID_ARGUMENT, "%s must be one finite number, or one per channel (%d)", what,
              channels);
}

// Folds normalisation and quantization into one gain and bias.
static tensord_status normalise(PerChannel mean, PerChannel scale, const tensord_port *port, int32_t channels,
                                Conversion *conversion) {
  static const double ZERO = 0, ONE = 1, UNIT_RANGE = 1.0 / 255;
  bool is_float = dtype_is_float(port->dtype);
  // With nothing said, an 8-bit input is taken to span the range of the pixels.
  double raw_bias = port->dtype == TENSORD_INT8 ? -128 : 0;
  for (size_t channel = 0; channel < 3; channel++) {
    conversion->gain[channel] = 1;
    conversion->bias[channel] = (float)raw_bias;
  }
  if (!mean.count && !scale.count) {
    if (!is_float) return TENSORD_OK;
    scale = (PerChannel){1, &UNIT_RANGE};
  }

  double gain[3], bias[3], steps[3];
  TRY(spread("scale", scale.count ? scale : (PerChannel){1, &ONE}, channels, gain));
  TRY(spread("mean", mean.count ? mean : (PerChannel){1, &ZERO}, channels, bias));
  for (size_t channel = 0; channel < 3; channel++) bias[channel] = -bias[channel] * gain[channel];
  const tensord_quantization *quantization = is_float ? NULL : port->quantization;
  if (quantization) {
    TRY(spread("the input's quantization", (PerChannel){quantization->count, quantization->scales}, channels,
               steps));
    // Such as mean 127.5 with a step of 1/128: one rounding of "feed the pixels as they are".
    bool as_they_are = true;
    for (size_t channel = 0; channel < 3; channel++) {
      double zero_point = (double)quantization->zero_points[quantization->count == 1 ? 0 : channel];
      gain[channel] /= steps[channel];
      bias[channel] = bias[channel] / steps[channel] + zero_point;
      as_they_are &= fabs(bias[channel] - raw_bias) <= 1.001 &&
                     fabs(255 * gain[channel] + bias[channel] - (255 + raw_bias)) <= 1.001;
    }
    if (as_they_are) return TENSORD_OK;
  }
  for (size_t channel = 0; channel < 3; channel++) {
    if (fabs(gain[channel]) > FLT_MAX || fabs(bias[channel]) > FLT_MAX) {
      return FAIL(TENSORD_INVALID_ARGUMENT, "this mean and scale overflow a float32");
    }
    conversion->gain[channel] = (float)gain[channel];
    conversion->bias[channel] = (float)bias[channel];
  }
  return TENSORD_OK;
}

tensord_status frame_plan(const tensord_frame *frame, const tensord_frame_options *options,
                          const tensord_model_info *model, const tensord_port *port,
                          const tensord_shape *shape, Conversion *conversion) {
  TRY(check_range("fit", options->fit, TENSORD_FIT_STRETCH, TENSORD_FIT_CENTER_CROP));
  TRY(check_range("filter", options->filter, TENSORD_FILTER_BILINEAR, TENSORD_FILTER_AREA));
  TRY(check_range("channel_order", options->channel_order, TENSORD_ORDER_DEFAULT, TENSORD_ORDER_BGR));
  TRY(check_range("pad", options->pad, 0, 255));
  Image image;
  TRY(image_of(port, shape, &image));
  bool bgr = options->channel_order ? options->channel_order == TENSORD_ORDER_BGR
                                    : !strcmp(model->channel_order, "bgr");
  *conversion = (Conversion){
      .format = (uint8_t)(frame->format - TENSORD_NV12),
      .matrix = (uint8_t)frame->matrix,
      .full_range = frame->full_range,
      .filter = (uint8_t)options->filter,
      .order = image.channels == 1 ? ORDER_GRAY
               : bgr               ? ORDER_BGR
                                   : ORDER_RGB,
      .layout = image.channels_first,
      .dtype = image_dtype_number(port->dtype),
      .pad = (uint8_t)options->pad,
      .frame_width = frame->width,
      .frame_height = frame->height,
      .tensor_width = (uint32_t)image.width,
      .tensor_height = (uint32_t)image.height,
  };
  memcpy(conversion->strides, frame->strides, sizeof conversion->strides);
  memcpy(conversion->offsets, frame->offsets, sizeof conversion->offsets);
  TRY(place(options, conversion));
  PerChannel mean = {options->mean_count, options->mean}, scale = {options->scale_count, options->scale};
  if (!mean.count) mean = (PerChannel){model->mean_count, model->mean};
  if (!scale.count) scale = (PerChannel){model->scale_count, model->scale};
  return normalise(mean, scale, port, image.channels, conversion);
}
