#include "allocator.h"

struct _GstTensordAllocator {
  GstAllocator parent;
  tensord_runtime *runtime;
};

G_DEFINE_TYPE(GstTensordAllocator, gst_tensord_allocator, GST_TYPE_ALLOCATOR)

// Goes with each memory. It keeps the allocator alive, so all shared memory in the process is of one
// connection.
typedef struct Backing {
  GstTensordAllocator *allocator;
  tensord_memory *memory;
} Backing;

G_DEFINE_QUARK(GstTensordBacking, backing)

static void free_backing(gpointer data) {
  Backing *backing = data;
  tensord_memory_close(backing->memory);
  gst_object_unref(backing->allocator);
  g_free(backing);
}

// The result is system memory to GStreamer, since many elements take no other kind.
tensord_status allocator_allocate(GstTensordAllocator *allocator, gsize size,
                                  const GstAllocationParams *params, GstMemory **memory) {
  GstAllocationParams wanted = params ? *params : (GstAllocationParams){0};
  gsize total = wanted.prefix + size + wanted.padding;
  tensord_memory *shared;
  tensord_status status = tensord_allocate_memory(allocator->runtime, total + wanted.align, &shared);
  if (status != TENSORD_OK) {
    return status;
  }
  guint8 *data = tensord_memory_get_info(shared)->data;
  data += -(guintptr)data & wanted.align;
  Backing *backing = g_new(Backing, 1);
  *backing = (Backing){gst_object_ref(allocator), shared};
  *memory = gst_memory_new_wrapped(wanted.flags, data, total, wanted.prefix, size, backing, free_backing);
  gst_mini_object_set_qdata(GST_MINI_OBJECT(*memory), backing_quark(), backing, NULL);
  return TENSORD_OK;
}

tensord_memory *shared_memory_of(GstMemory *memory) {
  Backing *backing =
      gst_mini_object_get_qdata(GST_MINI_OBJECT(memory->parent ? memory->parent : memory), backing_quark());
  return backing ? backing->memory : NULL;
}

// A full budget costs a copy of these frames, and does not stop the video.
static GstMemory *alloc(GstAllocator *allocator, gsize size, GstAllocationParams *params) {
  GstMemory *memory;
  if (allocator_allocate(GST_TENSORD_ALLOCATOR(allocator), size, params, &memory) == TENSORD_OK) {
    return memory;
  }
  GST_WARNING_OBJECT(allocator, "using ordinary memory: %s", tensord_last_error());
  return gst_allocator_alloc(NULL, size, params);
}

static void finalize(GObject *object) {
  tensord_runtime_close(GST_TENSORD_ALLOCATOR(object)->runtime);
  G_OBJECT_CLASS(gst_tensord_allocator_parent_class)->finalize(object);
}

static void gst_tensord_allocator_class_init(GstTensordAllocatorClass *class) {
  G_OBJECT_CLASS(class)->finalize = finalize;
  GST_ALLOCATOR_CLASS(class)->alloc = alloc;
}

static void gst_tensord_allocator_init(GstTensordAllocator *self) {
  GST_ALLOCATOR(self)->mem_type = GST_ALLOCATOR_SYSMEM;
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
