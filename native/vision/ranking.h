// Takes the best of many entries one at a time, without sorting the rest: a binary heap, in the caller's
// memory.
#ifndef VISION_RANKING_H
#define VISION_RANKING_H

#include "vision.h"

typedef struct {
  float value;  // Never NaN.
  uint32_t row;
  uint32_t index;
} Ranked;

typedef struct {
  Ranked *entries;
  size_t count;
} Ranking;

// Call it once, after the entries are in.
void ranking_order(Ranking *ranking);

// Removes the entry with the highest value, and among equals the one of the first row.
Ranked ranking_take(Ranking *ranking);

#endif
