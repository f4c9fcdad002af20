// Memory that the application and the worker both map.
#ifndef TENSORD_MEMORY_H
#define TENSORD_MEMORY_H

#include "control/runtime.h"

typedef struct {
  int fd;
  uint64_t offset;
  uint8_t *data;  // At `offset`. The mapping starts with the page that holds it.
  bool writable;
} Mapping;

struct tensord_memory {
  tensord_memory_info info;
  atomic_size_t references;
  tensord_runtime *runtime;
  uint32_t handle;             // 0 until the daemon is first told of it.
  atomic_uint_least64_t generation;  // Of the connection on which the daemon knows the handle.
  Mapping shared;              // What the daemon knows.
  // Unless it is zero-copy: the application's memory, which the worker must not map. `shared` is its shadow.
  Mapping foreign;
  bool foreign_can_vanish;  // Then copies go through its descriptor, which cannot raise SIGBUS.
};

tensord_status memory_allocate(tensord_runtime *runtime, uint64_t nbytes, Limit limit,
                               tensord_memory **memory);

// These three are for a camera's pictures. The daemon is told of one only if a run needs it.

// Maps a frame that a camera sent. Takes `fd`, even if it fails.
tensord_status memory_adopt(tensord_runtime *runtime, int fd, size_t nbytes, tensord_memory **memory);

// Memory that can be written through this mapping alone, whoever gets its descriptor.
tensord_status memory_for_one_writer(tensord_runtime *runtime, size_t nbytes, tensord_memory **memory);

tensord_status memory_copy_read_only(const tensord_memory *original, tensord_memory **copy);

// For a holder that lends it out: whether all who borrowed it have closed it.
static inline bool memory_has_one_holder(const tensord_memory *memory) { return memory->references == 1; }

// Registers it with this connection, unless that is done.
tensord_status memory_restore(Connection *connection, tensord_memory *memory);

// Passes NULL on.
tensord_memory *memory_retain(tensord_memory *memory);

static inline void memory_drop(tensord_memory **memory) { tensord_memory_close(TAKE(*memory)); }
#define SCOPED_MEMORY SCOPED(memory_drop) tensord_memory

// Around a run, these copy the first bytes of memory that is not zero-copy.
tensord_status memory_before_reading(tensord_memory *memory, size_t nbytes);
tensord_status memory_after_writing(tensord_memory *memory, size_t nbytes);

#endif
