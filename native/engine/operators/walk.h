/* Walking a td_loops. */
#ifndef TENSORD_WALK_H
#define TENSORD_WALK_H

#include "task.h"

enum { INNER = 5 };

/* A task's way through nested loops, one run of the innermost at a time. */
struct walk {
    const struct td_loops *loops;
    int32_t position[INNER + 1];
    size_t remaining;
    ptrdiff_t first, second, output; /* The current run's offsets. */
    ptrdiff_t count;                 /* Its length, or 0 after the last. */
};

TD_INLINE void move(struct walk *walk, int axis, int32_t steps) {
    walk->position[axis] += steps;
    walk->first += (ptrdiff_t)steps * walk->loops->first[axis];
    walk->second += (ptrdiff_t)steps * walk->loops->second[axis];
    walk->output += (ptrdiff_t)steps * walk->loops->output[axis];
}

TD_INLINE void measure_run(struct walk *walk) {
    size_t rest = (size_t)(walk->loops->sizes[INNER] - walk->position[INNER]);
    walk->count = (ptrdiff_t)(rest < walk->remaining ? rest : walk->remaining);
}

TD_INLINE struct walk first_run(const struct td_loops *loops, const struct td_task *task) {
    size_t total = 1;
    for (int axis = 0; axis <= INNER; axis++) total *= loops->sizes[axis];
    struct td_span span = share(task, total);
    struct walk walk = {.loops = loops, .remaining = span.end - span.begin};
    for (int axis = INNER; span.begin; span.begin /= loops->sizes[axis--]) {
        move(&walk, axis, (int32_t)(span.begin % loops->sizes[axis]));
    }
    measure_run(&walk);
    return walk;
}

TD_INLINE void next_run(struct walk *walk) {
    walk->remaining -= walk->count;
    for (int axis = INNER; axis > 0; axis--) {
        move(walk, axis, -walk->position[axis]);
        move(walk, axis - 1, 1);
        if (walk->position[axis - 1] < walk->loops->sizes[axis - 1]) break;
    }
    measure_run(walk);
}

#endif
