#include "frame.h"

static const tensord_pixel_format FORMATS[] = {
    [GST_VIDEO_FORMAT_NV12] = TENSORD_NV12,  [GST_VIDEO_FORMAT_NV21] = TENSORD_NV21,
    [GST_VIDEO_FORMAT_I420] = TENSORD_I420,  [GST_VIDEO_FORMAT_YV12] = TENSORD_I420,
    [GST_VIDEO_FORMAT_YUY2] = TENSORD_YUYV,  [GST_VIDEO_FORMAT_UYVY] = TENSORD_UYVY,
    [GST_VIDEO_FORMAT_RGB] = TENSORD_RGB,    [GST_VIDEO_FORMAT_BGR] = TENSORD_BGR,
    [GST_VIDEO_FORMAT_RGBA] = TENSORD_RGBA,  [GST_VIDEO_FORMAT_BGRA] = TENSORD_BGRA,
    [GST_VIDEO_FORMAT_RGBx] = TENSORD_RGBA,  [GST_VIDEO_FORMAT_BGRx] = TENSORD_BGRA,
    [GST_VIDEO_FORMAT_GRAY8] = TENSORD_GRAY,
};

gint width_shown(const GstVideoInfo *info) {
  tensord_pixel_format format = FORMATS[GST_VIDEO_INFO_FORMAT(info)];
  // The daemon takes only whole pairs of pixels in these.
  return format == TENSORD_YUYV || format == TENSORD_UYVY ? info->width & ~1 : info->width;
}

static tensord_frame describe(const GstVideoInfo *info) {
  tensord_frame layout = {
      .struct_size = sizeof layout,
      .format = FORMATS[GST_VIDEO_INFO_FORMAT(info)],
      .width = width_shown(info),
      .height = info->height,
  };
  if (GST_VIDEO_INFO_IS_YUV(info)) {
    // Of the two that the daemon has, BT.709 is the nearer to BT.2020 and SMPTE 240M.
    GstVideoColorMatrix matrix = info->colorimetry.matrix;
    bool hd = matrix == GST_VIDEO_COLOR_MATRIX_BT709 || matrix == GST_VIDEO_COLOR_MATRIX_BT2020 ||
              matrix == GST_VIDEO_COLOR_MATRIX_SMPTE240M;
    layout.matrix = hd ? TENSORD_BT709 : TENSORD_BT601;
    layout.full_range = info->colorimetry.range == GST_VIDEO_COLOR_RANGE_0_255;
  }
  return layout;
}

// It goes by the mapped addresses, which already reflect a GstVideoMeta's offsets and a memory's own.
gboolean locate_frame(const GstVideoFrame *video, const GstVideoInfo *info, tensord_memory **memory,
                      tensord_frame *layout) {
  *memory = shared_memory_of(gst_buffer_peek_memory(video->buffer, 0));
  if (!*memory) {
    return FALSE;
  }
  const tensord_memory_info *shared = tensord_memory_get_info(*memory);
  *layout = describe(info);
  for (guint i = 0; i < GST_VIDEO_INFO_N_PLANES(info); i++) {
    guint plane = GST_VIDEO_INFO_FORMAT(info) == GST_VIDEO_FORMAT_YV12 && i ? 3 - i : i;
    guintptr offset = (guintptr)GST_VIDEO_FRAME_PLANE_DATA(video, plane) - (guintptr)shared->data;
    gint stride = GST_VIDEO_FRAME_PLANE_STRIDE(video, plane);
    if (offset >= MIN(shared->nbytes, G_MAXUINT32) || stride <= 0) {
      return FALSE;
    }
    layout->offsets[i] = offset;
    layout->strides[i] = stride;
  }
  // libtensord would read this as planes that follow each other.
  if (GST_VIDEO_INFO_N_PLANES(info) > 1 && !layout->offsets[1] && !layout->offsets[2]) {
    return FALSE;
  }
  size_t extent;
  return tensord_frame_complete(layout, &extent) == TENSORD_OK && extent <= shared->nbytes;
}
