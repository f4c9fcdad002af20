// The one pass over all of a head's scores. Nearly all predictions are background, so it compares the stored
// values as they are, and leaves dequantizing and every further check to the few rows that it marks.
#ifndef VISION_SCAN_H
#define VISION_SCAN_H

#include "table.h"

enum { SCAN_ROWS = 4096 };

// Looks at up to SCAN_ROWS rows from `first` on. A row's mark is 0 only if all its cells are at least `low`
// and below `high`. So NaN is marked too.
void mark_rows(const Table *table, size_t first, size_t count, float low, float high, uint8_t *marks);

#endif
