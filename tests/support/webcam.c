// A stand-in for a USB camera, for LD_PRELOAD: it makes /dev/zero answer V4L2's calls as uvcvideo does.
//
// WEBCAM_FRAME names the file that holds its 64x64 picture, which is a JPEG if the camera is set to MJPG and
// otherwise YUYV. WEBCAM_SCRIPT has a letter for each frame: g is good, b is flagged as bad, s is short, x stalls
// until the device is opened again, and u is unplugged. After the script, it stalls. Like a real one it can give
// either format, so it aborts if a program changes the format. It aborts too if a program would hang or spin.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/videodev2.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SIDE = 64, BYTES = SIDE * SIDE * 2, BUFFERS = 4, INTERVAL_US = 30000, MOST_POLLS = 3000 };

static unsigned char picture[BYTES], *buffers[BUFFERS];
static size_t picture_size, position;
static int queued[BUFFERS], camera = -1, stalled, polls;
static long long due_us;

static unsigned format(void) { return picture_size == BYTES ? V4L2_PIX_FMT_YUYV : V4L2_PIX_FMT_MJPEG; }

__attribute__((constructor)) static void load_picture(void) {
  FILE *file = fopen(getenv("WEBCAM_FRAME"), "rb");
  picture_size = fread(picture, 1, BYTES, file);
  fclose(file);
}

static int fail(int code) {
  errno = code;
  return -1;
}

static int dequeue(int descriptor, struct v4l2_buffer *buffer) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  long long now_us = now.tv_sec * 1000000LL + now.tv_nsec / 1000;
  char step = getenv("WEBCAM_SCRIPT")[position];
  if (!(fcntl(descriptor, F_GETFL) & O_NONBLOCK) || ++polls > MOST_POLLS) abort();
  if (stalled || !step || now_us < due_us) return fail(EAGAIN);
  position++;
  if (step == 'u') return fail(ENODEV);
  if ((stalled = step == 'x')) return fail(EAGAIN);

  unsigned index = 0;
  while (!queued[index]) index++;
  queued[index] = polls = 0;
  due_us = now_us + INTERVAL_US;
  memcpy(buffers[index], picture, picture_size);
  buffer->index = index;
  buffer->bytesused = step == 's' ? 100 : picture_size;
  buffer->flags = step == 'b' ? V4L2_BUF_FLAG_ERROR : 0;
  buffer->timestamp = (struct timeval){now.tv_sec, now.tv_nsec / 1000};
  return 0;
}

int ioctl(int descriptor, unsigned long request, ...) {
  va_list arguments;
  va_start(arguments, request);
  void *argument = va_arg(arguments, void *);
  va_end(arguments);
  if (_IOC_TYPE(request) != 'V') return syscall(SYS_ioctl, descriptor, request, argument);

  struct v4l2_pix_format *pixels = &((struct v4l2_format *)argument)->fmt.pix;
  struct v4l2_buffer *buffer = argument;
  switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
      *(struct v4l2_capability *)argument =
          (struct v4l2_capability){.capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING};
      return 0;
    case VIDIOC_S_FMT:
      if (pixels->pixelformat != format() &&
          (pixels->pixelformat == V4L2_PIX_FMT_YUYV || pixels->pixelformat == V4L2_PIX_FMT_MJPEG))
        abort();
      // fall through
    case VIDIOC_G_FMT:
      *pixels = (struct v4l2_pix_format){
          .width = SIDE, .height = SIDE, .pixelformat = format(), .field = V4L2_FIELD_NONE, .sizeimage = BYTES};
      return 0;
    case VIDIOC_G_PARM:
      ((struct v4l2_streamparm *)argument)->parm.capture.timeperframe = (struct v4l2_fract){1, 30};
      return 0;
    case VIDIOC_REQBUFS:
      ((struct v4l2_requestbuffers *)argument)->count = BUFFERS;
      camera = descriptor;
      return 0;
    case VIDIOC_QUERYBUF:
      buffer->length = BYTES;
      buffer->m.offset = buffer->index * BYTES;
      return 0;
    case VIDIOC_QBUF:
      queued[buffer->index] = 1;
      return 0;
    case VIDIOC_DQBUF:
      return dequeue(descriptor, buffer);
    case VIDIOC_STREAMON:
      camera = -1;
      stalled = polls = 0;
      due_us = 0;
      return 0;
    case VIDIOC_G_INPUT:
    case VIDIOC_ENUMINPUT:
    case VIDIOC_STREAMOFF:
      return 0;
    default:
      return fail(ENOTTY);
  }
}

void *mmap64(void *address, size_t length, int protection, int flags, int descriptor, off64_t offset) {
  int is_buffer = descriptor >= 0 && descriptor == camera;
  void *mapping = (void *)syscall(SYS_mmap, address, length, protection, flags, descriptor, is_buffer ? 0 : offset);
  if (is_buffer) buffers[offset / BYTES] = mapping;
  return mapping;
}
