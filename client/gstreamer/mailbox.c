#include "mailbox.h"

struct Mailbox {
  FrameHandler handle;
  gpointer context;
  GThread *thread;

  GMutex lock;
  GCond changed;
  Frame waiting;  // Without a buffer if there is none.
  gboolean busy, closing;
};

static gpointer serve(gpointer data) {
  Mailbox *self = data;
  g_mutex_lock(&self->lock);
  while (!self->closing) {
    if (!self->waiting.buffer) {
      g_cond_wait(&self->changed, &self->lock);
      continue;
    }
    Frame frame = self->waiting;
    self->waiting.buffer = NULL;
    self->busy = TRUE;
    g_mutex_unlock(&self->lock);
    self->handle(self->context, &frame);
    gst_buffer_unref(frame.buffer);
    g_mutex_lock(&self->lock);
    self->busy = FALSE;
    g_cond_broadcast(&self->changed);
  }
  g_mutex_unlock(&self->lock);
  return NULL;
}

Mailbox *mailbox_new(FrameHandler handle, gpointer context) {
  Mailbox *self = g_new0(Mailbox, 1);
  self->handle = handle;
  self->context = context;
  g_mutex_init(&self->lock);
  g_cond_init(&self->changed);
  self->thread = g_thread_new("tensordinfer", serve, self);
  return self;
}

void mailbox_free(Mailbox *self) {
  g_mutex_lock(&self->lock);
  self->closing = TRUE;
  g_cond_broadcast(&self->changed);
  g_mutex_unlock(&self->lock);
  g_thread_join(self->thread);
  gst_clear_buffer(&self->waiting.buffer);
  g_mutex_clear(&self->lock);
  g_cond_clear(&self->changed);
  g_free(self);
}

static gboolean exchange(Mailbox *self, const Frame *frame) {
  g_mutex_lock(&self->lock);
  g_autoptr(GstBuffer) older = self->waiting.buffer;
  self->waiting = *frame;
  g_cond_broadcast(&self->changed);
  g_mutex_unlock(&self->lock);
  return older != NULL;
}

gboolean mailbox_put(Mailbox *self, const Frame *frame) {
  gst_buffer_ref(frame->buffer);
  return exchange(self, frame);
}

gboolean mailbox_clear(Mailbox *self) { return exchange(self, &(Frame){0}); }

void mailbox_drain(Mailbox *self) {
  g_mutex_lock(&self->lock);
  while (self->busy || self->waiting.buffer) {
    g_cond_wait(&self->changed, &self->lock);
  }
  g_mutex_unlock(&self->lock);
}
