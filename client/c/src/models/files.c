#include "models/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "control/runtime.h"
#include "error.h"

enum { PART_ALIGNMENT = 1 << 16, MAX_PARTS = 4096, COPY_BYTES = 1 << 16 };
#define MAX_FILE_BYTES ((off_t)64 << 30)

void files_clear(Files *files) {
  close_fd(&files->fd);
  json_decref(TAKE(files->parts));
}

static tensord_status begin(Files *files) {
  files_clear(files);
  files->fd = memfd_create("tensord-model", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  return files->fd < 0 ? FAIL_SYSTEM("make a copy of the model") : TENSORD_OK;
}

static tensord_status append(Files *files, const char *data, size_t nbytes, off_t *end) {
  for (size_t done = 0; done < nbytes;) {
    ssize_t count = TEMP_FAILURE_RETRY(pwrite(files->fd, data + done, nbytes - done, *end));
    if (count <= 0) return FAIL_SYSTEM("make a copy of the model");
    done += (size_t)count;
    *end += count;
  }
  return TENSORD_OK;
}

// Takes the reference to `name`.
static tensord_status list_part(Files *files, json_t *name, off_t start, off_t end) {
  if (!files->parts) files->parts = json_array();
  json_t *part = json_pack("{s:o, s:I, s:I}", "name", name, "offset", (json_int_t)start, "nbytes",
                           (json_int_t)(end - start));
  return json_array_append_new(files->parts, part) ? FAIL_NO_MEMORY() : TENSORD_OK;
}

static tensord_status seal(Files *files, off_t end) {
  if (ftruncate(files->fd, end) ||
      fcntl(files->fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)) {
    return FAIL_SYSTEM("seal the copy of the model");
  }
  return TENSORD_OK;
}

tensord_status files_from_chunks(Files *files, tensord_runtime *runtime, const struct iovec *chunks,
                                 size_t count) {
  uint64_t total = 0;
  for (size_t index = 0; index < count; index++) total += chunks[index].iov_len;
  TRY(runtime_check_model_size(runtime, total));
  TRY(begin(files));
  off_t end = 0;
  for (size_t index = 0; index < count; index++) {
    TRY(append(files, chunks[index].iov_base, chunks[index].iov_len, &end));
  }
  TRY(list_part(files, json_string(""), 0, end));
  return seal(files, end);
}

static tensord_status cannot_read(const char *path) {
  tensord_status status = errno == EACCES || errno == EPERM                       ? TENSORD_PERMISSION_DENIED
                          : errno == EMFILE || errno == ENFILE || errno == ENOMEM ? TENSORD_BUDGET_EXCEEDED
                                                                                  : TENSORD_NOT_FOUND;
  return FAIL(status, "cannot read the model file %s: %m", path);
}

static tensord_status copy_file(Files *files, tensord_runtime *runtime, const char *path, off_t *end) {
  // Opening a pipe would block, and opening a device may start it.
  struct stat file;
  if (stat(path, &file)) return cannot_read(path);
  if (!S_ISREG(file.st_mode)) {
    return FAIL(TENSORD_INVALID_MODEL, "cannot read the model file %s: it is not a regular file", path);
  }
  if (file.st_size > MAX_FILE_BYTES) {
    return FAIL(TENSORD_INVALID_MODEL, "%s has %lld bytes; the limit is %lld", path, (long long)file.st_size,
                (long long)MAX_FILE_BYTES);
  }
  TRY(runtime_check_model_size(runtime, (uint64_t)(*end + file.st_size)));
  SCOPED_FD fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
  if (fd < 0) return cannot_read(path);
  SCOPED_HEAP char *buffer = malloc(COPY_BYTES);
  if (!buffer) return FAIL_NO_MEMORY();
  for (;;) {
    ssize_t count = TEMP_FAILURE_RETRY(read(fd, buffer, COPY_BYTES));
    if (count <= 0) return count ? cannot_read(path) : TENSORD_OK;
    TRY(append(files, buffer, (size_t)count, end));
  }
}

// With links resolved, `name` in the folder that holds `path`. NULL, with errno set, if there is no such
// file.
static char *resolve_beside(const char *path, const char *name) {
  char *joined;
  if (asprintf(&joined, "%.*s%s", (int)(basename(path) - path), path, name) < 0) return NULL;
  char *resolved = realpath(joined, NULL);
  int reason = errno;
  free(joined);
  errno = reason;
  return resolved;
}

static bool lies_beside(const char *path, const char *resolved) {
  SCOPED_HEAP char *folder = path ? resolve_beside(path, ".") : NULL;
  if (!folder) return false;
  size_t length = strcmp(folder, "/") ? strlen(folder) : 0;
  return !strncmp(resolved, folder, length) && resolved[length] == '/';
}

static tensord_status copy_companion(Files *files, tensord_runtime *runtime, const char *model,
                                     const char *name, off_t *end) {
  if (*name != '/') {
    SCOPED_HEAP char *target = resolve_beside(model, name);
    if (!target) return cannot_read(name);
    // Download caches link each file into one folder of blobs, so the model's real folder counts as well.
    SCOPED_HEAP char *real_model = realpath(model, NULL);
    if (lies_beside(model, target) || lies_beside(real_model, target))
      return copy_file(files, runtime, target, end);
  }
  return FAIL(TENSORD_PERMISSION_DENIED,
              "%s refers to '%s', which lies outside the model's folder; move that file beside the model",
              model, name);
}

tensord_status files_from_path(Files *files, tensord_runtime *runtime, const char *path, json_t *companions) {
  if (json_object_size(companions) >= MAX_PARTS) {
    return FAIL(TENSORD_INVALID_MODEL, "%s refers to %zu files; the limit is %d", path,
                json_object_size(companions), MAX_PARTS - 1);
  }
  TRY(begin(files));
  off_t end = 0;
  TRY(copy_file(files, runtime, path, &end));
  TRY(list_part(files, base_name_to_json(path), 0, end));
  const char *name;
  json_t *unused;
  json_object_foreach (companions, name, unused) {
    off_t start = end = (end + PART_ALIGNMENT - 1) / PART_ALIGNMENT * PART_ALIGNMENT;
    TRY(copy_companion(files, runtime, path, name, &end));
    TRY(list_part(files, json_string(name), start, end));
  }
  return seal(files, end);
}

tensord_status read_whole_file(int fd, void **data, size_t *nbytes) {
  struct stat file;
  if (fstat(fd, &file) || !S_ISREG(file.st_mode) || file.st_size > MAX_FILE_BYTES) {
    return FAIL_MALFORMED("file");
  }
  size_t size = (size_t)file.st_size;
  SCOPED_HEAP char *bytes = file.st_size < PTRDIFF_MAX ? malloc(size + 1) : NULL;
  if (!bytes) return FAIL_NO_MEMORY();
  for (size_t done = 0; done < size;) {
    ssize_t count = TEMP_FAILURE_RETRY(pread(fd, bytes + done, size - done, (off_t)done));
    if (count <= 0) return FAIL_MALFORMED("file");
    done += (size_t)count;
  }
  *data = TAKE(bytes);
  *nbytes = size;
  return TENSORD_OK;
}
