// A buffer of video, and how to show it to the daemon.
#pragma once

#include "allocator.h"

#define FRAME_FORMATS "{ NV12, NV21, I420, YV12, YUY2, UYVY, RGB, BGR, RGBA, BGRA, RGBx, BGRx, GRAY8 }"

// All that is needed of the stream, as it was when the buffer came.
typedef struct Frame {
  GstBuffer *buffer;
  GstVideoInfo info;
  GstClockTime timestamp, duration, stream_time, running_time;
  gboolean live;
} Frame;

// How much of each row the daemon is shown.
gint width_shown(const GstVideoInfo *info);

// Whether the pixels lie in shared memory, and if so where.
gboolean locate_frame(const GstVideoFrame *video, const GstVideoInfo *info, tensord_memory **memory,
                      tensord_frame *layout);
