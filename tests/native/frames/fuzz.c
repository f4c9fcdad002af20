// Carries out random records, sound and damaged, on every instruction set that this CPU runs.
// Frames and tensors touch a guard page, so an overrun faults even without a sanitizer.
// Prints a digest of all tensors, which must be the same on every machine.
#define _DEFAULT_SOURCE
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "frames.h"
#include "record.h"

enum { ROOM = 1 << 20, GUARD = 1 << 16 };

static uint64_t state;

// splitmix64
static uint32_t below(uint64_t limit) {
  uint64_t z = state += 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return (uint32_t)((z ^ z >> 31) % limit);
}

static uint8_t *guarded_room(void) {
  uint8_t *memory = mmap(NULL, ROOM + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory + GUARD, ROOM, PROT_READ | PROT_WRITE)) abort();
  return memory + GUARD;
}

static uint32_t random_side(uint32_t most) { return 1 + below(below(3) ? most : 5); }

static Box random_box(uint32_t width, uint32_t height) {
  Box box = {0, 0, width, height};
  if (below(2)) box.x0 = below(width), box.x1 -= below(width - box.x0);
  if (below(2)) box.y0 = below(height), box.y1 -= below(height - box.y0);
  return box;
}

// From far below what a half can hold to far above, with many exact ties.
static float random_float(void) {
  static const float magnitudes[] = {1e-9f, 1e-5f, 1.0f / 255, 1.0f / 64, 1.0f / 64, 0.5f, 4, 1e4f, 1e35f};
  float magnitude = magnitudes[below(sizeof magnitudes / sizeof *magnitudes)];
  return ((float)below(257) - 128) * magnitude;
}

// Also gives the least memory that the frame fits in.
static Record random_record(size_t *source_size) {
  Record record = {0};
  record.format = below(FORMAT_COUNT), record.matrix = below(MATRIX_COUNT), record.full_range = below(2);
  record.filter = below(FILTER_COUNT), record.order = below(ORDER_COUNT), record.layout = below(LAYOUT_COUNT);
  record.dtype = below(DTYPE_COUNT), record.pad = below(256);
  record.frame_width = random_side(300), record.frame_height = random_side(60);
  record.tensor_width = random_side(100), record.tensor_height = random_side(20);
  record.crop = random_box(record.frame_width, record.frame_height);
  record.box = random_box(record.tensor_width, record.tensor_height);
  for (size_t i = 0; i < 3; i++) {
    bool plain_pixels = below(3) == 0;
    record.gain[i] = plain_pixels ? 1 : random_float();
    record.bias[i] = plain_pixels ? (record.dtype == INT8 ? -128 : 0) : random_float();
  }

  size_t row_bytes[MAX_PLANES] = {0}, rows[MAX_PLANES] = {0}, end = 0;
  const Format *format = &FORMATS[record.format];
  for (const Grid *grid = format->grids; grid < format->grids + format->grid_count; grid++) {
    row_bytes[grid->plane] = (((record.frame_width - 1) >> grid->x_shift) + 1) * grid->step;
    rows[grid->plane] = ((record.frame_height - 1) >> grid->y_shift) + 1;
  }
  for (size_t plane = 0; plane < MAX_PLANES && rows[plane]; plane++) {
    record.strides[plane] = row_bytes[plane] + (below(2) ? below(40) : 0);
    record.offsets[plane] = end + (below(2) ? below(40) : 0);
    end = record.offsets[plane] + (rows[plane] - 1) * record.strides[plane] + row_bytes[plane];
  }
  *source_size = end;
  return record;
}

static void damage(Record *record) {
  static const uint32_t extremes[] = {0,         1,        MAX_SIDE,   MAX_SIDE + 1,
                                      INT32_MAX, 1u << 31, 0x7F800000, UINT32_MAX};
  uint32_t words[sizeof *record / 4];
  memcpy(words, record, sizeof words);
  uint32_t *word = &words[below(sizeof words / 4)];
  switch (below(3)) {
    case 0: *word = extremes[below(sizeof extremes / 4)]; break;
    case 1: *word += below(2) ? 1 : UINT32_MAX; break;
    default: *word ^= 1u << below(32); break;
  }
  memcpy(record, words, sizeof words);
}

int main(int argc, char **argv) {
  if (argc != 3) return fprintf(stderr, "usage: fuzz SEED ROUNDS\n"), 2;
  state = strtoull(argv[1], NULL, 10);
  unsigned long rounds = strtoul(argv[2], NULL, 10), refused = 0;
  uint8_t *sources = guarded_room(), *targets = guarded_room();
  static uint8_t expected[ROOM];
  // Many extremes, at which sums saturate if they ever do.
  for (size_t i = 0; i < ROOM; i++) sources[i] = below(2) ? below(256) : below(2) * 255;

  uint64_t digest = 0;
  for (unsigned long round = 0; round < rounds; round++) {
    size_t source_size;
    Record record = random_record(&source_size);
    size_t target_size =
        record.tensor_width * record.tensor_height * record_channels(&record) * record_element_size(&record);
    bool sound = below(2);
    for (uint32_t blows = sound ? 0 : 1 + below(3); blows; blows--) damage(&record);
    uint8_t *source = below(4) ? sources + ROOM - source_size : sources;
    uint8_t *target = below(4) ? targets + ROOM - target_size : targets;

    // A picture that ends where the readable memory does, in cells that end where the writable memory does.
    size_t side = 1 + below(12), rows = 1 + below(3), columns = 1 + below(200), step = 1 + below(3);
    size_t row_bytes = columns * side * step;
    uint8_t *cells = targets + ROOM - rows * columns;
    tensord_coarsen(sources + ROOM - rows * side * row_bytes + step - 1, (ptrdiff_t)row_bytes, (ptrdiff_t)step, side,
                    cells, rows, columns);
    for (size_t i = 0; i < rows * columns; i++) digest = (digest ^ cells[i]) * 0x100000001B3;

    for (size_t set = 0; tensord_frames_instruction_set(set); set++) {
      // A new converter has no more scratch memory than this record needs.
      tensord_converter *converter = tensord_converter_create(set);
      memset(target, (int)set, target_size);
      const char *refusal = tensord_converter_run(converter, &record, sizeof record, (uintptr_t)source,
                                                  source_size, (uintptr_t)target, target_size);
      if (refusal && sound) return printf("round %lu: a sound record was refused: %s\n", round, refusal), 1;
      tensord_converter_destroy(converter);
      if (refusal) {
        refused++;
        break;
      }
      if (set == 0) memcpy(expected, target, target_size);
      for (size_t i = 0; i < target_size; i++) {
        if (target[i] != expected[i]) {
          return printf("round %lu: byte %zu is %d with %s and %d with %s\n", round, i, expected[i],
                        tensord_frames_instruction_set(0), target[i], tensord_frames_instruction_set(set)),
                 1;
        }
        if (set == 0) digest = (digest ^ target[i]) * 0x100000001B3;
      }
    }
  }
  printf("%s %lu %" PRIx64 "\n", tensord_frames_instruction_set(0), refused, digest);
  return 0;
}
