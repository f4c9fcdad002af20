#include "allocator.h"

#include <string.h>

// GStreamer copies a memory with that memory's allocator, and libav's decoders have it copy every frame that
// they still refer to. So copies are shared too, and their blocks are used again, which spares a message for
// each.
enum { MAX_SPARES = 4 };

struct _GstTensordAllocator {
  GstAllocator parent;
  tensord_runtime *runtime;
  GQueue spares;  // Of tensord_memory, newest first. Under the object's lock.
};

G_DEFINE_TYPE(GstTensordAllocator, gst_tensord_allocator, GST_TYPE_ALLOCATOR)

typedef enum Patience { AT_ONCE, AWAIT_DAEMON } Patience;

// It keeps its allocator alive, so all shared memory in the process is of one connection.
typedef struct SharedMemory {
  GstMemory base;
  tensord_memory *block;  // The parent's, if it has one.
  guint8 *data;
} SharedMemory;

// A connection that exists waits for a daemon that is away, whereas a new one fails at once.
static gboolean daemon_is_away(void) {
  tensord_runtime *probe;
  tensord_status status = tensord_connect(NULL, &probe);
  tensord_runtime_close(probe);
  return status == TENSORD_DAEMON_UNAVAILABLE;
}

// A spare of another size is from an earlier format, and is given back.
static tensord_status obtain_block(GstTensordAllocator *self, gsize size, Patience patience,
                                   tensord_memory **block) {
  for (;;) {
    GST_OBJECT_LOCK(self);
    *block = g_queue_pop_head(&self->spares);
    GST_OBJECT_UNLOCK(self);
    if (!*block) {
      return patience == AT_ONCE && daemon_is_away() ? TENSORD_DAEMON_UNAVAILABLE
                                                     : tensord_allocate_memory(self->runtime, size, block);
    }
    gsize room = tensord_memory_get_info(*block)->nbytes;
    if (room >= size && room / 2 <= size) {
      return TENSORD_OK;
    }
    tensord_memory_close(*block);
  }
}

static void free_memory(GstAllocator *allocator, GstMemory *memory) {
  GstTensordAllocator *self = GST_TENSORD_ALLOCATOR(allocator);
  if (!memory->parent) {
    GST_OBJECT_LOCK(self);
    g_queue_push_head(&self->spares, ((SharedMemory *)memory)->block);
    tensord_memory *excess = self->spares.length > MAX_SPARES ? g_queue_pop_tail(&self->spares) : NULL;
    GST_OBJECT_UNLOCK(self);
    tensord_memory_close(excess);
  }
  g_free(memory);
}

static tensord_status allocate(GstTensordAllocator *allocator, gsize size, const GstAllocationParams *params,
                               Patience patience, GstMemory **memory) {
  GstAllocationParams wanted = params ? *params : (GstAllocationParams){0};
  gsize total = wanted.prefix + size + wanted.padding;
  tensord_memory *block;
  tensord_status status = obtain_block(allocator, total + wanted.align, patience, &block);
  if (status != TENSORD_OK) {
    return status;
  }
  SharedMemory *shared = g_new(SharedMemory, 1);
  shared->block = block;
  shared->data = tensord_memory_get_info(block)->data;
  shared->data += -(guintptr)shared->data & wanted.align;
  memset(shared->data, 0, wanted.prefix);
  memset(shared->data + wanted.prefix + size, 0, wanted.padding);
  *memory = &shared->base;
  gst_memory_init(*memory, wanted.flags, GST_ALLOCATOR(allocator), NULL, total, wanted.align, wanted.prefix,
                  size);
  return TENSORD_OK;
}

tensord_status allocator_allocate(GstTensordAllocator *allocator, gsize size, GstMemory **memory) {
  return allocate(allocator, size, NULL, AWAIT_DAEMON, memory);
}

static gpointer map(GstMemory *memory, G_GNUC_UNUSED gsize size, G_GNUC_UNUSED GstMapFlags flags) {
  return ((SharedMemory *)memory)->data;
}

static void unmap(G_GNUC_UNUSED GstMemory *memory) {}

static GstMemory *share(GstMemory *memory, gssize offset, gssize size) {
  SharedMemory *part = g_new(SharedMemory, 1);
  part->block = ((SharedMemory *)memory)->block;
  part->data = ((SharedMemory *)memory)->data;
  GstMemory *parent = memory->parent ? memory->parent : memory;
  gst_memory_init(&part->base, GST_MINI_OBJECT_FLAGS(parent) | GST_MINI_OBJECT_FLAG_LOCK_READONLY,
                  memory->allocator, parent, memory->maxsize, memory->align, memory->offset + offset,
                  size < 0 ? memory->size - offset : (gsize)size);
  return &part->base;
}

tensord_memory *shared_memory_of(GstMemory *memory) {
  return GST_IS_TENSORD_ALLOCATOR(memory->allocator) ? ((SharedMemory *)memory)->block : NULL;
}

// A full budget or an absent daemon costs a copy of these frames, and does not stop the video.
static GstMemory *alloc(GstAllocator *allocator, gsize size, GstAllocationParams *params) {
  GstMemory *memory;
  if (allocate(GST_TENSORD_ALLOCATOR(allocator), size, params, AT_ONCE, &memory) == TENSORD_OK) {
    return memory;
  }
  GST_WARNING_OBJECT(allocator, "using ordinary memory: %s", tensord_last_error());
  return gst_allocator_alloc(NULL, size, params);
}

static void finalize(GObject *object) {
  GstTensordAllocator *self = GST_TENSORD_ALLOCATOR(object);
  g_queue_clear_full(&self->spares, (GDestroyNotify)tensord_memory_close);
  tensord_runtime_close(self->runtime);
  G_OBJECT_CLASS(gst_tensord_allocator_parent_class)->finalize(object);
}

static void gst_tensord_allocator_class_init(GstTensordAllocatorClass *class) {
  G_OBJECT_CLASS(class)->finalize = finalize;
  GST_ALLOCATOR_CLASS(class)->alloc = alloc;
  GST_ALLOCATOR_CLASS(class)->free = free_memory;
}

static void gst_tensord_allocator_init(GstTensordAllocator *self) {
  GstAllocator *allocator = GST_ALLOCATOR(self);
  allocator->mem_type = GST_ALLOCATOR_SYSMEM;  // It maps as that does, and many elements take no other kind.
  allocator->mem_map = map;
  allocator->mem_unmap = unmap;
  allocator->mem_share = share;
}

tensord_status allocator_obtain(GstTensordAllocator **allocator) {
  static GMutex lock;
  static GWeakRef current;
  g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&lock);
  if ((*allocator = g_weak_ref_get(&current))) {
    return TENSORD_OK;
  }
  tensord_runtime *runtime;
  tensord_status status = tensord_connect(NULL, &runtime);
  if (status == TENSORD_OK) {
    *allocator = gst_object_ref_sink(g_object_new(gst_tensord_allocator_get_type(), NULL));
    (*allocator)->runtime = runtime;
    g_weak_ref_set(&current, *allocator);
  }
  return status;
}

tensord_runtime *allocator_runtime(GstTensordAllocator *allocator) { return allocator->runtime; }

gboolean allocator_offer_pool(GstTensordAllocator *allocator, GstQuery *query, guint held) {
  GstCaps *caps;
  gboolean wants_pool;
  GstVideoInfo info;
  gst_query_parse_allocation(query, &caps, &wants_pool);
  if (!caps || !gst_video_info_from_caps(&info, caps)) {
    return FALSE;
  }

  // Downstream's needs stand, but its pools and allocators give way.
  guint size = 0, least = 0;
  if (gst_query_get_n_allocation_pools(query)) {
    gst_query_parse_nth_allocation_pool(query, 0, NULL, &size, &least, NULL);
  }
  size = MAX(size, info.size);
  GstAllocationParams params;
  gst_allocation_params_init(&params);
  if (gst_query_get_n_allocation_params(query)) {
    gst_query_parse_nth_allocation_param(query, 0, NULL, &params);
  }
  while (gst_query_get_n_allocation_pools(query)) {
    gst_query_remove_nth_allocation_pool(query, 0);
  }
  while (gst_query_get_n_allocation_params(query)) {
    gst_query_remove_nth_allocation_param(query, 0);
  }
  // The model must see the picture that the caps describe, so upstream has to crop it for real.
  guint index;
  while (gst_query_find_allocation_meta(query, GST_VIDEO_CROP_META_API_TYPE, &index)) {
    gst_query_remove_nth_allocation_meta(query, index);
  }

  g_autoptr(GstBufferPool) pool = wants_pool ? gst_video_buffer_pool_new() : NULL;
  if (pool) {
    GstStructure *config = gst_buffer_pool_get_config(pool);
    gst_buffer_pool_config_set_params(config, caps, size, least + held, 0);
    gst_buffer_pool_config_set_allocator(config, GST_ALLOCATOR(allocator), &params);
    if (!gst_buffer_pool_set_config(pool, config)) {
      return FALSE;
    }
  }
  gst_query_add_allocation_pool(query, pool, size, least + held, 0);
  gst_query_add_allocation_param(query, GST_ALLOCATOR(allocator), &params);
  return TRUE;
}
