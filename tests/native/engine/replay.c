/* Runs recorded plans where Python cannot: under sanitizers and on emulated CPUs.
 * tests/support/engine/replay.py writes them to stdin, and reads each one's outputs from stdout.
 *
 * Every buffer is an allocation of its own. Without AddressSanitizer it ends within 63 bytes of a page that
 * cannot be touched, and those bytes are checked afterwards.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "engine.h"

enum { FILLING = 0xA5 };

static void require(int condition, const char *failure) {
    if (condition) return;
    fprintf(stderr, "%s\n", failure);
    exit(1);
}

#ifdef __SANITIZE_ADDRESS__
static void *allocate(size_t size) {
    void *memory = NULL;
    require(posix_memalign(&memory, 64, size) == 0, "out of memory");
    return memset(memory, FILLING, size);
}

static void release(uint8_t *memory, size_t size) {
    (void)size;
    free(memory);
}
#else
static size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

static void *allocate(size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), usable = round_up(size, page);
    uint8_t *pages = mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(pages != MAP_FAILED && mprotect(pages + usable, page, PROT_NONE) == 0, "out of memory");
    return memset(pages + usable - round_up(size, 64), FILLING, round_up(size, 64));
}

static void release(uint8_t *memory, size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), usable = round_up(size, page);
    for (size_t i = size; i % 64; i++) require(memory[i] == FILLING, "a step wrote beyond its buffer");
    munmap(memory + round_up(size, 64) - usable, usable + page);
}
#endif

static void take(void *memory, size_t size) {
    require(fread(memory, 1, size, stdin) == size, "truncated plan");
}

struct header {
    uint32_t threads, scratch_bytes, step_count, step_bytes, buffer_count;
};

struct buffer {
    uint32_t size, given, returned;
};

static void replay(struct header header) {
    require(header.step_bytes == header.step_count * sizeof(struct td_step), "steps have another size here");
    struct td_step *steps = allocate(header.step_bytes);
    take(steps, header.step_bytes);
    struct buffer buffers[header.buffer_count];
    void *addresses[header.buffer_count], *scratch[header.threads];
    for (uint32_t i = 0; i < header.buffer_count; i++) {
        take(&buffers[i], sizeof *buffers);
        addresses[i] = allocate(buffers[i].size);
        if (buffers[i].given) take(addresses[i], buffers[i].size);
    }
    for (uint32_t i = 0; i < header.threads; i++) scratch[i] = allocate(header.scratch_bytes);
    struct td_team *team = header.threads > 1 ? td_team_create(header.threads) : NULL;

    td_run(&(struct td_job){steps, header.step_count, addresses, scratch, team, NULL, NULL});

    if (team) td_team_destroy(team);
    for (uint32_t i = 0; i < header.threads; i++) release(scratch[i], header.scratch_bytes);
    for (uint32_t i = 0; i < header.buffer_count; i++) {
        if (buffers[i].returned) fwrite(addresses[i], 1, buffers[i].size, stdout);
        release(addresses[i], buffers[i].size);
    }
    release((uint8_t *)steps, header.step_bytes);
    fflush(stdout);
}

/* With an argument, print the names of the instruction sets that this CPU runs. */
int main(int argc, char **argv) {
    (void)argv;
    for (uint32_t i = 0; argc > 1 && td_instruction_set(i).name; i++) {
        if (td_instruction_set(i).runs_here) puts(td_instruction_set(i).name);
    }
    for (struct header header; argc == 1 && fread(&header, sizeof header, 1, stdin);) replay(header);
    return 0;
}
