#include "ranking.h"

#include "table.h"

static bool precedes(const Ranked *first, const Ranked *second) {
  return first->value > second->value || (first->value == second->value && first->row < second->row);
}

static void sink(Ranking *ranking, size_t position) {
  Ranked *entries = ranking->entries, sinking = entries[position];
  for (size_t child; (child = 2 * position + 1) < ranking->count; position = child) {
    if (child + 1 < ranking->count && precedes(&entries[child + 1], &entries[child])) child++;
    if (!precedes(&entries[child], &sinking)) break;
    entries[position] = entries[child];
  }
  entries[position] = sinking;
}

void ranking_order(Ranking *ranking) {
  for (size_t position = ranking->count / 2; position--;) sink(ranking, position);
}

Ranked ranking_take(Ranking *ranking) {
  Ranked best = ranking->entries[0];
  ranking->entries[0] = ranking->entries[--ranking->count];
  sink(ranking, 0);
  return best;
}

// A table has no more predictions or classes than its longest axis is long. A map has at most three
// predictions for each pixel, and a mask needs less than that.
size_t vision_scratch_bytes(const vision_run *run) {
  size_t entries = 1;
  for (const vision_tensor *output = run->outputs; output < run->outputs + run->count; output++) {
    size_t longest = 1;
    for (uint32_t axis = 0; axis < output->rank; axis++) {
      if ((size_t)output->sizes[axis] > longest) longest = (size_t)output->sizes[axis];
    }
    entries += longest + 3 * map_of(output, &run->image).pixels.rows;
  }
  return entries * (sizeof(Ranked) + sizeof(vision_class));
}
