// One pass from a camera frame to a model's input: crop, resize, convert colour, normalise, quantize.
// docs/reference/protocol.md describes the conversion record.
// cffi parses this file without its preprocessor lines: keep to plain declarations.
#ifndef TENSORD_FRAMES_H
#define TENSORD_FRAMES_H

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

// Owns scratch memory, which grows to what the largest conversion needs. For one thread at a time.
typedef struct tensord_converter tensord_converter;

// The name of the index-th instruction set that this CPU runs, fastest first, or NULL past the last.
const char *tensord_frames_instruction_set(size_t index);

// NULL if there is no such instruction set, or no memory.
tensord_converter *tensord_converter_create(size_t instruction_set);
void tensord_converter_destroy(tensord_converter *converter);

// Returns NULL, or why nothing was done; that text lasts until the converter's next run.
// The record is untrusted, and the frame may change meanwhile. No address needs any alignment.
const char *tensord_converter_run(tensord_converter *converter, const void *record,
                                  size_t record_size, uintptr_t source, size_t source_size,
                                  uintptr_t target, size_t target_size);

// Writes the mean brightness of each square of cell_side pixels, which is from 1 to 1024, row after row of them.
// Of a square's rows at most four are read. The steps are in bytes, and the picture must cover all the squares.
void tensord_coarsen(const uint8_t *luma, ptrdiff_t row_step, ptrdiff_t pixel_step,
                     size_t cell_side, uint8_t *cells, size_t cell_rows, size_t cell_columns);

#pragma GCC visibility pop

#endif
