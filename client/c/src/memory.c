#include "memory.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "error.h"
#include "tensor.h"

// Older headers lack these.
enum { DMA_BUF_FILE_SYSTEM = 0x444d4142, SEAL_FUTURE_WRITE = 0x10 };

static size_t page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static int seals_of(int fd) {
  int seals = fcntl(fd, F_GET_SEALS);
  return seals < 0 ? 0 : seals;
}

static bool is_dma_buf(int fd) {
  struct statfs system;
  return !fstatfs(fd, &system) && system.f_type == DMA_BUF_FILE_SYSTEM;
}

// Whether every page of a mapping is sure to stay, whatever another holder does.
static bool cannot_vanish(int fd) {
  if (!(seals_of(fd) & F_SEAL_SHRINK)) return is_dma_buf(fd);
  // A hole punched into huge pages may not be filled again.
  struct statfs system;
  return !fstatfs(fd, &system) && (size_t)system.f_bsize == page_size();
}

static tensord_status check_window(int fd, uint64_t offset, size_t nbytes) {
  struct stat file;
  if (fstat(fd, &file) || (!S_ISREG(file.st_mode) && !is_dma_buf(fd))) {
    return FAIL(TENSORD_INVALID_ARGUMENT,
                "the descriptor is not memory: pass a memfd, a shared segment or a dma-buf");
  }
  // A dma-buf tells its size only to lseek, which would move the offset of anything else.
  off_t end = !file.st_size && is_dma_buf(fd) ? lseek(fd, 0, SEEK_END) : file.st_size;
  uint64_t total = end < 0 ? 0 : (uint64_t)end;
  if (offset <= total && nbytes <= total - offset) return TENSORD_OK;
  return FAIL(TENSORD_BUFFER_TOO_SMALL,
              "the memory has %" PRIu64 " bytes, too few for %zu at offset %" PRIu64, total, nbytes, offset);
}

// Takes `fd`, even if it fails.
static tensord_status map(Mapping *mapping, int fd, uint64_t offset, size_t nbytes) {
  bool writable =
      (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR && !(seals_of(fd) & (F_SEAL_WRITE | SEAL_FUTURE_WRITE));
  *mapping = (Mapping){.fd = fd, .offset = offset, .writable = writable};
  size_t lead = offset % page_size();
  int protection = PROT_READ | (writable ? PROT_WRITE : 0);
  // Before Linux 6.7 write-sealed memory refuses MAP_SHARED even for reading. It cannot change, so this will
  // do.
  int sharing = seals_of(fd) & F_SEAL_WRITE ? MAP_PRIVATE : MAP_SHARED;
  uint8_t *start = mmap(NULL, lead + nbytes, protection, sharing, fd, (off_t)(offset - lead));
  if (start != MAP_FAILED) {
    mapping->data = start + lead;
    return TENSORD_OK;
  }
  if (errno == ENOMEM || errno == EAGAIN) {
    return FAIL(TENSORD_BUDGET_EXCEEDED, "cannot map %zu bytes: %m", nbytes);
  }
  return FAIL(TENSORD_PERMISSION_DENIED, "cannot map the descriptor (%m); it must be open for reading");
}

static void unmap(Mapping *mapping, size_t nbytes) {
  size_t lead = mapping->offset % page_size();
  if (mapping->data) munmap(mapping->data - lead, lead + nbytes);
  close_fd(&mapping->fd);
}

static void publish(tensord_memory *memory, const Mapping *mapping) {
  memory->info.data = mapping->data;
  memory->info.offset = mapping->offset;
  memory->info.fd = mapping->fd;
  memory->info.writable = mapping->writable;
  memory->info.zero_copy = mapping == &memory->shared;
}

static tensord_status new_memory(tensord_runtime *runtime, uint64_t nbytes, tensord_memory **memory) {
  TRY(runtime_check(runtime));
  if (!nbytes) return FAIL(TENSORD_INVALID_ARGUMENT, "memory needs a size from 1 byte");
  if (nbytes >= TOO_MANY_BYTES || nbytes > PTRDIFF_MAX) {
    return FAIL(TENSORD_BUDGET_EXCEEDED, "no machine has %" PRIu64 " bytes of memory", nbytes);
  }
  if (!(*memory = malloc(sizeof **memory))) return FAIL_NO_MEMORY();
  **memory = (tensord_memory){
      .info.nbytes = (size_t)nbytes,
      .references = 1,
      .runtime = runtime_retain(runtime),
      .shared.fd = -1,
      .foreign.fd = -1,
  };
  return TENSORD_OK;
}

// In a turn of the connection, so that no two threads do it.
static tensord_status give_handle(tensord_memory *memory) {
  return memory->handle ? TENSORD_OK : runtime_new_handle(memory->runtime, &memory->handle);
}

static tensord_status ask_for_memory(Connection *connection, void *context) {
  tensord_memory *memory = context;
  TRY(give_handle(memory));
  size_t nbytes = memory->info.nbytes;
  SCOPED_REPLY reply = {0};
  json_t *request = json_pack("{s:s, s:I, s:I}", "type", "Allocate", "memory", (json_int_t)memory->handle,
                              "nbytes", (json_int_t)nbytes);
  TRY(connection_call(connection, request, -1, NULL, &reply));
  TRY(reply_expect(&reply, "Done", 1));
  memory->generation = connection->generation;
  if (check_window(reply.fds[0], 0, nbytes)) return FAIL_MALFORMED("piece of memory");
  TRY(map(&memory->shared, take_fd(&reply.fds[0]), 0, nbytes));
  return memory->shared.writable ? TENSORD_OK : FAIL_MALFORMED("piece of memory");
}

tensord_status memory_allocate(tensord_runtime *runtime, uint64_t nbytes, Limit limit,
                               tensord_memory **memory) {
  SCOPED_MEMORY *made = NULL;
  TRY(new_memory(runtime, nbytes, &made));
  TRY(runtime_call_until(runtime, limit, ask_for_memory, made));
  publish(made, &made->shared);
  *memory = TAKE(made);
  return TENSORD_OK;
}

tensord_status tensord_allocate_memory(tensord_runtime *runtime, size_t nbytes, tensord_memory **memory) {
  REQUIRE(memory);
  *memory = NULL;
  REQUIRE(runtime);
  return memory_allocate(runtime, nbytes, NO_LIMIT, memory);
}

tensord_status memory_restore(Connection *connection, tensord_memory *memory) {
  if (memory->generation == connection->generation) return TENSORD_OK;
  TRY(give_handle(memory));
  json_t *request =
      json_pack("{s:s, s:I, s:I, s:I}", "type", "ImportMemory", "memory", (json_int_t)memory->handle,
                "nbytes", (json_int_t)memory->info.nbytes, "offset", (json_int_t)memory->shared.offset);
  TRY(connection_resume(connection, memory->handle, request, memory->shared.fd, "Done", NULL));
  memory->generation = connection->generation;
  return TENSORD_OK;
}

static tensord_status send_memory(Connection *connection, void *memory) {
  return memory_restore(connection, memory);
}

tensord_status tensord_import_memory(tensord_runtime *runtime, int fd, size_t nbytes, uint64_t offset,
                                     tensord_memory **memory) {
  REQUIRE(memory);
  *memory = NULL;
  REQUIRE(runtime);
  SCOPED_FD ours = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (ours < 0 && errno == EBADF) return FAIL(TENSORD_INVALID_ARGUMENT, "%d is not an open descriptor", fd);
  if (ours < 0) return FAIL_SYSTEM("duplicate the descriptor");
  TRY(check_window(ours, offset, nbytes));

  SCOPED_MEMORY *made = NULL;
  TRY(new_memory(runtime, nbytes, &made));
  bool stays = cannot_vanish(ours);
  bool zero_copy = offset % ALIGNMENT == 0 && (stays || runtime->trusts_unsealed_memory);
  Mapping *theirs = zero_copy ? &made->shared : &made->foreign;
  made->foreign_can_vanish = !stays;
  TRY(map(theirs, take_fd(&ours), offset, nbytes));
  TRY(runtime_call(runtime, zero_copy ? send_memory : ask_for_memory, made));
  publish(made, theirs);
  *memory = TAKE(made);
  return TENSORD_OK;
}

tensord_status memory_adopt(tensord_runtime *runtime, int fd, size_t nbytes, tensord_memory **memory) {
  SCOPED_FD ours = fd;
  if (!cannot_vanish(ours) || check_window(ours, 0, nbytes)) return FAIL_MALFORMED("frame");
  SCOPED_MEMORY *made = NULL;
  TRY(new_memory(runtime, nbytes, &made));
  TRY(map(&made->shared, take_fd(&ours), 0, nbytes));
  publish(made, &made->shared);
  *memory = TAKE(made);
  return TENSORD_OK;
}

tensord_status memory_for_one_writer(tensord_runtime *runtime, size_t nbytes, tensord_memory **memory) {
  SCOPED_MEMORY *made = NULL;
  TRY(new_memory(runtime, nbytes, &made));
  SCOPED_FD fd = memfd_create("tensord-frame", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  // With its pages reserved, a shortage is an error here and not a SIGBUS later.
  if (fd < 0 || TEMP_FAILURE_RETRY(fallocate(fd, 0, 0, (off_t)nbytes))) return FAIL_SYSTEM("make a frame");
  TRY(map(&made->shared, take_fd(&fd), 0, nbytes));
  if (fcntl(made->shared.fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | SEAL_FUTURE_WRITE | F_SEAL_SEAL)) {
    return FAIL_SYSTEM("seal a frame, which takes Linux 5.1");
  }
  publish(made, &made->shared);
  *memory = TAKE(made);
  return TENSORD_OK;
}

tensord_status memory_copy_read_only(const tensord_memory *original, tensord_memory **copy) {
  size_t nbytes = original->info.nbytes;
  SCOPED_MEMORY *made = NULL;
  TRY(memory_for_one_writer(original->runtime, nbytes, &made));
  memcpy(made->info.data, original->info.data, nbytes);
  if (mprotect(made->info.data, nbytes, PROT_READ)) return FAIL_SYSTEM("protect a frame");
  made->info.writable = made->shared.writable = false;
  *copy = TAKE(made);
  return TENSORD_OK;
}

tensord_status memory_before_reading(tensord_memory *memory, size_t nbytes) {
  if (memory->info.zero_copy) return TENSORD_OK;
  if (!memory->foreign_can_vanish) {
    memcpy(memory->shared.data, memory->foreign.data, nbytes);
    return TENSORD_OK;
  }
  for (size_t done = 0; done < nbytes;) {
    off_t position = (off_t)(memory->foreign.offset + done);
    ssize_t count =
        TEMP_FAILURE_RETRY(pread(memory->foreign.fd, memory->shared.data + done, nbytes - done, position));
    if (count <= 0) return FAIL(TENSORD_BUFFER_TOO_SMALL, "imported memory has shrunk since it was imported");
    done += (size_t)count;
  }
  return TENSORD_OK;
}

tensord_status memory_after_writing(tensord_memory *memory, size_t nbytes) {
  if (memory->info.zero_copy) return TENSORD_OK;
  if (!memory->foreign_can_vanish) {
    memcpy(memory->foreign.data, memory->shared.data, nbytes);
    return TENSORD_OK;
  }
  for (size_t done = 0; done < nbytes;) {
    off_t position = (off_t)(memory->foreign.offset + done);
    ssize_t count =
        TEMP_FAILURE_RETRY(pwrite(memory->foreign.fd, memory->shared.data + done, nbytes - done, position));
    if (count <= 0) return FAIL_SYSTEM("write an output to imported memory");
    done += (size_t)count;
  }
  return TENSORD_OK;
}

const tensord_memory_info *tensord_memory_get_info(const tensord_memory *memory) {
  return memory ? &memory->info : NULL;
}

tensord_memory *memory_retain(tensord_memory *memory) {
  if (memory) memory->references++;
  return memory;
}

void tensord_memory_close(tensord_memory *memory) {
  if (!memory || runtime_is_inherited(memory->runtime) || --memory->references) return;
  unmap(&memory->shared, memory->info.nbytes);
  unmap(&memory->foreign, memory->info.nbytes);
  runtime_release(memory->runtime, memory->handle);
  tensord_runtime_close(memory->runtime);
  free(memory);
}
