// Decides how a frame becomes a model's input. The pixels themselves are converted by native/frames.
#include <float.h>
#include <math.h>

#include "refusal.h"
#include "table.h"

enum { MAX_SIDE = 32768 };
// ImageNet's normalisation spreads the pixels over less than 5 units, and the others over still fewer.
enum { FEWEST_LEVELS = 8 };

static const char *const FITS[] = {"stretch", "letterbox", "center_crop", "top_left"};

const char *vision_fit_name(vision_fit fit) { return (size_t)fit < COUNT_OF(FITS) ? FITS[fit] : NULL; }

static bool is_image(vision_image image) {
  return (image.channels == 1 || image.channels == 3) && image.width > 1 && image.width <= MAX_SIDE &&
         image.height > 1 && image.height <= MAX_SIDE;
}

bool vision_image_of(const vision_tensor *input, vision_image *image, vision_error *error) {
  if (input->rank == 3 || (input->rank == 4 && input->sizes[0] == 1)) {
    const int32_t *sizes = input->sizes + input->rank - 3;
    if (is_image(*image = (vision_image){sizes[1], sizes[0], sizes[2], false})) return true;
    if (is_image(*image = (vision_image){sizes[2], sizes[1], sizes[0], true})) return true;
  }
  *image = (vision_image){0};
  refuse(error, "invalid_argument", "input '%.80s' takes no image: its shape is ", input->name);
  append_shape(error, input);
  append_text(error,
              ", and an image is (1, height, width, channels) or (1, channels, height, width) with 1 or 3 "
              "channels; choose a shape if the input is dynamic, and otherwise fill it with a tensor");
  return false;
}

// The largest box in `within` that has the proportions of `like`.
static vision_box largest_within(vision_box within, vision_box like, bool centered) {
  int32_t room_x = within.x1 - within.x0, room_y = within.y1 - within.y0;
  double like_x = like.x1 - like.x0, like_y = like.y1 - like.y0;
  double zoom = fmin(room_x / like_x, room_y / like_y);
  int32_t width = (int32_t)fmax(1, rint(like_x * zoom)), height = (int32_t)fmax(1, rint(like_y * zoom));
  int32_t x0 = within.x0 + (centered ? (room_x - width) / 2 : 0);
  int32_t y0 = within.y0 + (centered ? (room_y - height) / 2 : 0);
  return (vision_box){x0, y0, x0 + width, y0 + height};
}

static bool place(vision_fit fit, const vision_box *crop, vision_plan *plan, vision_error *error) {
  int32_t width = plan->placement.frame_width, height = plan->placement.frame_height;
  vision_box source = crop ? *crop : (vision_box){0, 0, width, height};
  vision_box target = {0, 0, plan->image.width, plan->image.height};
  bool empty = source.x0 >= source.x1 || source.y0 >= source.y1;
  if (empty || source.x0 < 0 || source.y0 < 0 || source.x1 > width || source.y1 > height) {
    return INVALID(error, "the crop (%d, %d, %d, %d) %s; it is (x0, y0, x1, y1) within (0, 0, %d, %d)",
                   source.x0, source.y0, source.x1, source.y1,
                   empty ? "is empty" : "reaches outside the frame", width, height);
  }
  bool has_bars = fit == VISION_LETTERBOX || fit == VISION_TOP_LEFT;
  plan->placement.source = fit == VISION_CENTER_CROP ? largest_within(source, target, true) : source;
  plan->placement.target = has_bars ? largest_within(target, source, fit == VISION_LETTERBOX) : target;
  return true;
}

// Gives each of three channels its value. Without any, they get `neutral`.
static bool spread(const char *what, const double *given, size_t count, double neutral, int32_t channels,
                   double values[3], vision_error *error) {
  bool sound = !count || (given && (count == 1 || count == (size_t)channels));
  for (size_t channel = 0; sound && channel < 3; channel++) {
    values[channel] = count ? given[count == 1 ? 0 : channel] : neutral;
    sound = fabs(values[channel]) <= FLT_MAX;
  }
  return sound || INVALID(error, "%s must be one finite number, or one per channel (%d)", what, channels);
}

bool vision_keeps_levels(const vision_tensor *input, const vision_wishes *wishes) {
  if (is_float(input) || !wishes->scale_count) return true;
  for (size_t channel = 0; channel < wishes->scale_count; channel++) {
    if (255 * fabs(wishes->scale[channel]) >= FEWEST_LEVELS * step_of(input)) return true;
  }
  return false;
}

static bool refuse_to_guess(const vision_tensor *input, vision_error *error) {
  return INVALID(
      error,
      "nothing says how to normalise pixels for the float input '%.80s', and a wrong guess gives wrong "
      "answers. The model gets (pixel - mean) * scale; say how it was trained, as options or as keywords:\n"
      "  0 to 1:             --scale 1/255\n"
      "                      scale=1/255\n"
      "  -1 to 1:            --mean 127.5 --scale 1/127.5\n"
      "                      mean=127.5, scale=1/127.5\n"
      "  PyTorch's ImageNet: --mean 123.675,116.28,103.53 --scale 1/58.395,1/57.12,1/57.375\n"
      "                      mean=(123.675, 116.28, 103.53), scale=(1/58.395, 1/57.12, 1/57.375)\n"
      "  Caffe's ImageNet:   --mean 104,117,123 --channel-order bgr\n"
      "                      mean=(104, 117, 123), channel_order=\"bgr\"\n"
      "  0 to 255:           --scale 1\n"
      "                      scale=1",
      input->name);
}

// Folds normalisation and quantization into one gain and bias.
static bool normalise(const vision_tensor *input, const vision_wishes *wishes, vision_plan *plan,
                      vision_error *error) {
  // With nothing said, an 8-bit input is taken to span the range of the pixels.
  double plain_bias = input->dtype == VISION_INT8 ? -128 : 0;
  for (size_t channel = 0; channel < 3; channel++) {
    plan->gain[channel] = 1;
    plan->bias[channel] = (float)plain_bias;
  }
  if (!wishes->mean_count && !wishes->scale_count) return !is_float(input) || refuse_to_guess(input, error);

  int32_t channels = plan->image.channels;
  size_t step_count = is_float(input) ? 0 : input->scale_count;
  double gain[3], bias[3], steps[3];
  if (!spread("scale", wishes->scale, wishes->scale_count, 1, channels, gain, error) ||
      !spread("mean", wishes->mean, wishes->mean_count, 0, channels, bias, error) ||
      !spread("the input's quantization", input->scales, step_count, 1, channels, steps, error)) {
    return false;
  }
  if (!step_count && !vision_keeps_levels(input, wishes)) {
    return INVALID(
        error,
        "a scale of %g would leave the %s input '%.80s', which is not quantized, too few levels to "
        "show a picture; leave out mean and scale, and it gets the pixels as they are",
        gain[0], input->dtype == VISION_INT8 ? "int8" : "uint8", input->name);
  }
  // Such as mean 127.5 with a step of 1/128: one rounding of "feed the pixels as they are".
  bool as_they_are = step_count;
  for (size_t channel = 0; channel < 3; channel++) {
    bias[channel] = -bias[channel] * gain[channel] / steps[channel];
    if (step_count) bias[channel] += (double)input->zero_points[step_count == 1 ? 0 : channel];
    gain[channel] /= steps[channel];
    as_they_are &= fabs(bias[channel] - plain_bias) <= 1.001 &&
                   fabs(255 * gain[channel] + bias[channel] - (255 + plain_bias)) <= 1.001;
  }
  for (size_t channel = 0; !as_they_are && channel < 3; channel++) {
    if (fabs(gain[channel]) > FLT_MAX || fabs(bias[channel]) > FLT_MAX) {
      return INVALID(error, "this mean and scale overflow a float32");
    }
    plan->gain[channel] = (float)gain[channel];
    plan->bias[channel] = (float)bias[channel];
  }
  return true;
}

bool vision_plan_frame(const vision_tensor *input, const vision_wishes *wishes, int32_t frame_width,
                       int32_t frame_height, const vision_box *crop, vision_plan *plan, vision_error *error) {
  vision_dtype dtype = input->dtype;
  if (dtype != VISION_UINT8 && dtype != VISION_INT8 && dtype != VISION_FLOAT16 && dtype != VISION_FLOAT32) {
    return INVALID(error,
                   "input '%.80s' takes no image: a frame can become only uint8, int8, float16 or float32",
                   input->name);
  }
  *plan = (vision_plan){.placement = {.frame_width = frame_width, .frame_height = frame_height}};
  return vision_image_of(input, &plan->image, error) && place(wishes->fit, crop, plan, error) &&
         normalise(input, wishes, plan, error);
}
