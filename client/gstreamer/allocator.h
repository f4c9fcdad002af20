// GStreamer memory that the daemon can read in place. Any thread may call these.
#pragma once

#include <gst/video/video.h>
#include <tensord.h>

GST_DEBUG_CATEGORY_EXTERN(tensord_debug);
#define GST_CAT_DEFAULT tensord_debug

G_DECLARE_FINAL_TYPE(GstTensordAllocator, gst_tensord_allocator, GST, TENSORD_ALLOCATOR, GstAllocator)

// The allocator owns the connection. All elements of a process share it, so that each can read the frames of
// another's pool.
tensord_status allocator_obtain(GstTensordAllocator **allocator);
tensord_runtime *allocator_runtime(GstTensordAllocator *allocator);

// Unlike gst_allocator_alloc, this waits for a restarting daemon, and never falls back on ordinary memory.
tensord_status allocator_allocate(GstTensordAllocator *allocator, gsize size, GstMemory **memory);

// What `memory` is, or is a part of, in the daemon. NULL if it is ordinary memory.
tensord_memory *shared_memory_of(GstMemory *memory);

// Puts a pool of shared frames first in an allocation query that downstream has had its say in.
// `held` is how many frames the caller keeps at most.
gboolean allocator_offer_pool(GstTensordAllocator *allocator, GstQuery *query, guint held);
