// The files of OH_NNCompilation_SetCache: DIRECTORY/DEVICE_ID/model.nncache, which is a header and then an
// exported model. That has a checksum of its own, which the daemon verifies.

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "compile/compilation.h"

#define MAGIC "TNSDNNRT"
enum { FORMAT = 1 };

typedef struct Header {
  char magic[8];
  uint32_t format, version;  // Little-endian.
} Header;

static OH_NN_ReturnCode locate(const Cache *cache, const char *name, char path[PATH_MAX]) {
  if (snprintf(path, PATH_MAX, "%s/%zu/%s", cache->directory, cache->device_id, name) >= PATH_MAX) {
    return FAIL(OH_NN_INVALID_PATH, "the path of the cache directory is too long");
  }
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode damaged(const char *path) {
  return FAIL(OH_NN_INVALID_FILE, "%s is not a whole cache of this release; delete it", path);
}

static OH_NN_ReturnCode read_file(const Cache *cache, const char *path, FILE *file, void **blob,
                                  size_t *size) {
  struct stat status;
  Header header;
  if (fstat(fileno(file), &status) || !S_ISREG(status.st_mode) || status.st_size <= (off_t)sizeof header ||
      status.st_size > SSIZE_MAX || fread(&header, sizeof header, 1, file) != 1 ||
      memcmp(header.magic, MAGIC, sizeof header.magic) || le32toh(header.format) != FORMAT) {
    return damaged(path);
  }
  uint32_t version = le32toh(header.version);
  if (version > cache->version) {
    return INVALID("the cache %s has version %" PRIu32 ", which is later than %" PRIu32, path, version,
                   cache->version);
  }
  if (version < cache->version) {
    return OH_NN_SUCCESS;
  }
  *size = (size_t)status.st_size - sizeof header;
  void *content = allocate(*size, 1);
  if (!content) {
    return OH_NN_MEMORY_ERROR;
  }
  if (fread(content, *size, 1, file) != 1) {
    free(content);
    return damaged(path);
  }
  *blob = content;
  return OH_NN_SUCCESS;
}

OH_NN_ReturnCode read_cache(const Cache *cache, void **blob, size_t *size) {
  *blob = NULL;
  char path[PATH_MAX];
  TRY(locate(cache, "model.nncache", path));
  int directory = open(cache->directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
  if (directory < 0 || (close(directory), access(cache->directory, X_OK))) {
    return FAIL(OH_NN_INVALID_PATH, "cannot use %s as a cache directory: %m", cache->directory);
  }
  // Without O_NONBLOCK, a pipe in the file's place would hang the build.
  int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (fd < 0) {
    return errno == ENOENT ? OH_NN_SUCCESS : FAIL(OH_NN_INVALID_FILE, "cannot read the cache %s: %m", path);
  }
  FILE *file = fdopen(fd, "rb");
  if (!file) {
    close(fd);
    return NO_MEMORY();
  }
  OH_NN_ReturnCode code = read_file(cache, path, file, blob, size);
  fclose(file);
  return code;
}

static bool write_all(int fd, const void *data, size_t size) {
  for (const char *at = data; size;) {
    ssize_t written = write(fd, at, size);
    if (written < 0 && errno != EINTR) {
      return false;
    }
    if (written > 0) {
      at += written;
      size -= (size_t)written;
    }
  }
  return true;
}

// Synced and then renamed, so that neither another process nor a power cut leaves half a file to be read.
OH_NN_ReturnCode write_cache(const Cache *cache, const void *blob, size_t size) {
  char folder[PATH_MAX], draft[PATH_MAX], path[PATH_MAX];
  TRY(locate(cache, "", folder));
  TRY(locate(cache, "draft-XXXXXX", draft));
  TRY(locate(cache, "model.nncache", path));
  int fd = mkdir(folder, 0777) && errno != EEXIST ? -1 : mkostemp(draft, O_CLOEXEC);
  if (fd < 0) {
    OH_NN_ReturnCode code =
        errno == EACCES || errno == EROFS ? OH_NN_INVALID_PATH : OH_NN_SAVE_CACHE_EXCEPTION;
    return FAIL(code, "cannot write to the cache directory %s: %m", folder);
  }
  Header header = {.format = htole32(FORMAT), .version = htole32(cache->version)};
  memcpy(header.magic, MAGIC, sizeof header.magic);
  OH_NN_ReturnCode code = OH_NN_SUCCESS;
  if (!write_all(fd, &header, sizeof header) || !write_all(fd, blob, size) || fsync(fd) ||
      rename(draft, path)) {
    code = FAIL(OH_NN_SAVE_CACHE_EXCEPTION, "cannot save the cache %s: %m", path);
    unlink(draft);
  }
  close(fd);
  return code;
}
