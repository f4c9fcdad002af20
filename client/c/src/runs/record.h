// The records of the run path. docs/reference/protocol.md describes them byte by byte.
#ifndef TENSORD_RUNS_RECORD_H
#define TENSORD_RUNS_RECORD_H

#include <string.h>

#include "frame.h"

enum { RECORD_VERSION = 1, TOKEN_BYTES = 16, MAX_RECORD_BYTES = 1 << 16 };
typedef enum { KIND_RUN, KIND_CANCEL, KIND_COLLECT } RecordKind;
enum { REPLY_DONE, REPLY_FAILED, REPLY_TOO_SMALL };

typedef struct {
  uint8_t version, kind;
  uint16_t frames;
  uint32_t dropped;
  uint8_t token[TOKEN_BYTES];
  uint64_t sequence, deadline;
} RequestHeader;

typedef struct {
  uint32_t input, memory;
  Conversion conversion;
} FrameEntry;

// The shape follows: a u32 rank, and a u32 for each size.
typedef struct __attribute__((packed)) {
  uint32_t memory;
  uint64_t offset, nbytes;
} PortEntry;

typedef struct {
  uint8_t version, status, reserved[6];
  uint8_t token[TOKEN_BYTES];
  uint64_t sequence, queued, started, finished;
} ReplyHeader;

_Static_assert(sizeof(RequestHeader) == 40 && sizeof(FrameEntry) == 112 && sizeof(ReplyHeader) == 56,
               "no padding");
_Static_assert(offsetof(tensord_shape, sizes) == sizeof(uint32_t),
               "a shape begins with its form on the wire");

// What a port can add to a request at most.
enum { MAX_BYTES_PER_PORT = sizeof(FrameEntry) + sizeof(PortEntry) + sizeof(tensord_shape) };

typedef struct {
  const uint8_t *next, *end;
} Bytes;

// Returns the end of what it wrote.
static inline uint8_t *put_port(uint8_t *to, PortEntry entry, const tensord_shape *shape) {
  return mempcpy(mempcpy(to, &entry, sizeof entry), shape, (1 + shape->rank) * sizeof(uint32_t));
}

static inline bool take_bytes(Bytes *from, void *to, size_t count) {
  if (count > (size_t)(from->end - from->next)) return false;
  memcpy(to, from->next, count);
  from->next += count;
  return true;
}

// A size from 2^31 comes out negative.
static inline bool take_shape(Bytes *from, tensord_shape *shape) {
  return take_bytes(from, &shape->rank, sizeof shape->rank) && shape->rank <= TENSORD_MAX_RANK &&
         take_bytes(from, shape->sizes, shape->rank * sizeof *shape->sizes);
}

#endif
