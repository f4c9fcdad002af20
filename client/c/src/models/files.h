// Models, blobs and graphs on their way to the daemon: copied into one memfd that nobody can change.
#ifndef TENSORD_MODELS_FILES_H
#define TENSORD_MODELS_FILES_H

#include <jansson.h>
#include <sys/uio.h>

#include "scoped.h"
#include "tensord.h"

typedef struct {
  int fd;
  json_t *parts;  // The protocol's list of the files inside. The model comes first.
} Files;

void files_clear(Files *files);
#define SCOPED_FILES SCOPED(files_clear) Files
#define NO_FILES {.fd = -1}

// These two copy nothing that is too large for the runtime's daemon.

// One part, of these chunks one after another.
tensord_status files_from_chunks(Files *files, tensord_runtime *runtime, const struct iovec *chunks,
                                 size_t count);

// The model, and the files beside it that are named by the keys of `companions`. Those names come from the
// model, and are not trusted.
tensord_status files_from_path(Files *files, tensord_runtime *runtime, const char *path, json_t *companions);

// All the bytes of a file from the daemon, on the heap.
tensord_status read_whole_file(int fd, void **data, size_t *nbytes);

#endif
