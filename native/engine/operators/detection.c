/* SSD's post-process: decode boxes, then suppress those that overlap a better one.
 *
 * Among equal scores the lowest index wins. Every search has an answer even among NaNs.
 */
#include <math.h>
#include <string.h>

#include "task.h"

struct box {
    float top, left, bottom, right;
};

struct candidate {
    float score;
    int32_t box, label;
};

/* Scratch memory holds a box and a candidate for each anchor, then max_detections + 1 candidates. */
struct search {
    const struct td_detection *step;
    const float *scores; /* Starting at the first class that is not the background. */
    struct box *boxes;
    struct candidate *candidates, *kept;
    int32_t kept_count;
};

static struct box decode(const float *encoding, const float *anchor, const float *divisors) {
    float y = (float)((double)encoding[0] / divisors[0] * anchor[2] + anchor[0]);
    float x = (float)((double)encoding[1] / divisors[1] * anchor[3] + anchor[1]);
    float half_height = (float)(0.5 * exp((double)encoding[2] / divisors[2]) * anchor[2]);
    float half_width = (float)(0.5 * exp((double)encoding[3] / divisors[3]) * anchor[3]);
    return (struct box){y - half_height, x - half_width, y + half_height, x + half_width};
}

static float smaller(float a, float b) { return b < a ? b : a; }
static float larger(float a, float b) { return a < b ? b : a; }

static float overlap(struct box a, struct box b) {
    float area_a = (a.bottom - a.top) * (a.right - a.left), area_b = (b.bottom - b.top) * (b.right - b.left);
    if (area_a <= 0 || area_b <= 0) return 0;
    float common = larger(smaller(a.bottom, b.bottom) - larger(a.top, b.top), 0) *
                   larger(smaller(a.right, b.right) - larger(a.left, b.left), 0);
    return common / (area_a + area_b - common);
}

/* Insert into the best so far, behind its equals. */
static void keep(struct search *search, struct candidate candidate) {
    int32_t place = search->kept_count;
    for (; place > 0 && search->kept[place - 1].score < candidate.score; place--) {
        search->kept[place] = search->kept[place - 1];
    }
    search->kept[place] = candidate;
    search->kept_count = min32(search->kept_count + 1, search->step->max_detections);
}

/* Keep up to `limit` of the first `count` candidates. Few are wanted, so searching beats sorting. */
static void suppress(struct search *search, int32_t count, int32_t limit) {
    struct candidate *candidates = search->candidates;
    for (; count && limit; limit--) {
        int32_t best = 0, remaining = 0;
        for (int32_t i = 1; i < count; i++) {
            if (candidates[i].score > candidates[best].score) best = i;
        }
        keep(search, candidates[best]);
        const struct box chosen = search->boxes[candidates[best].box];
        for (int32_t i = 0; i < count; i++) {
            if (i == best ||
                overlap(chosen, search->boxes[candidates[i].box]) > search->step->overlap_threshold) {
                continue;
            }
            candidates[remaining++] = candidates[i];
        }
        count = remaining;
    }
}

static const float *scores_of(const struct search *search, int32_t box) {
    return search->scores + (size_t)box * search->step->score_count;
}

static void search_each_class(struct search *search) {
    const struct td_detection *step = search->step;
    for (int32_t label = 0; label < step->class_count; label++) {
        int32_t count = 0;
        for (int32_t box = 0; box < step->box_count; box++) {
            float score = scores_of(search, box)[label];
            if (score >= step->score_threshold)
                search->candidates[count++] = (struct candidate){score, box, label};
        }
        suppress(search, count, min32(step->detections_per_class, step->max_detections));
    }
}

/* Four running maxima, because one would wait for itself. */
static float best_score(const float *scores, int32_t count) {
    float best[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    int32_t i = 0;
    for (; i + 4 <= count; i += 4) {
        TD_UNROLL for (int lane = 0; lane < 4; lane++) best[lane] = larger(best[lane], scores[i + lane]);
    }
    for (; i < count; i++) best[0] = larger(best[0], scores[i]);
    return larger(larger(best[0], best[1]), larger(best[2], best[3]));
}

static void search_best_classes(struct search *search) {
    const struct td_detection *step = search->step;
    int32_t count = 0;
    for (int32_t box = 0; box < step->box_count; box++) {
        float score = best_score(scores_of(search, box), step->class_count);
        if (score >= step->score_threshold) search->candidates[count++] = (struct candidate){score, box, -1};
    }
    suppress(search, count, step->max_detections);
}

/* The class that ranks next after `previous`, which is -1 at first. */
static int32_t next_class(const float *scores, int32_t count, int32_t previous) {
    int32_t best = -1;
    for (int32_t i = 0; i < count; i++) {
        bool follows =
            previous < 0 || scores[i] < scores[previous] || (scores[i] == scores[previous] && i > previous);
        if (follows && (best < 0 || scores[i] > scores[best])) best = i;
    }
    return max32(best, 0);
}

void td_detection(const struct td_detection *step, const struct td_task *task) {
    struct search search = {
        .step = step,
        .scores = (const float *)locate(task, step->scores) + (step->score_count - step->class_count),
        .boxes = task->scratch,
    };
    search.candidates = (struct candidate *)(search.boxes + step->box_count);
    search.kept = search.candidates + step->box_count;
    const float *encodings = locate(task, step->encodings), *anchors = locate(task, step->anchors);
    for (size_t box = 0; box < (size_t)step->box_count; box++) {
        search.boxes[box] = decode(encodings + box * step->encoding_size, anchors + box * 4, step->divisors);
    }
    step->per_class ? search_each_class(&search) : search_best_classes(&search);

    struct box *boxes = locate(task, step->output_boxes);
    float *classes = locate(task, step->output_classes), *scores = locate(task, step->output_scores);
    const size_t capacity = (size_t)step->max_detections * step->classes_per_detection;
    memset(boxes, 0, capacity * sizeof *boxes);
    memset(classes, 0, capacity * sizeof *classes);
    memset(scores, 0, capacity * sizeof *scores);
    const int32_t spacing = step->per_class ? 1 : step->classes_per_detection;
    for (int32_t i = 0; i < search.kept_count; i++) {
        const float *own_scores = scores_of(&search, search.kept[i].box);
        int32_t label = search.kept[i].label;
        for (int32_t rank = 0; rank < min32(spacing, step->class_count); rank++) {
            if (!step->per_class) label = next_class(own_scores, step->class_count, label);
            boxes[i * spacing + rank] = search.boxes[search.kept[i].box];
            classes[i * spacing + rank] = (float)label;
            scores[i * spacing + rank] = own_scores[label];
        }
    }
    *(float *)locate(task, step->output_count) = (float)search.kept_count;
}
