// The best classes of a classifier.
#include <math.h>

#include "heads/heads.h"
#include "ranking.h"
#include "refusal.h"

Table class_scores(const vision_run *run) {
  if (run->count != 1 || is_integer(run->outputs)) return (Table){0};
  const vision_tensor *output = run->outputs;
  size_t count = element_count(output);
  bool is_row = count == 1;
  for (uint32_t axis = 0; axis < output->rank; axis++)
    is_row |= count && (size_t)output->sizes[axis] == count;
  return is_row ? (Table){output, 1, count, .column_step = 1} : (Table){0};
}

bool vision_top_k(vision_head *head, const vision_run *run, void *scratch, size_t k,
                  const vision_class **classes, size_t *count, vision_error *error) {
  *count = 0;
  Table scores = class_scores(run);
  if (scores.tensor && !vision_recognize(head, run, error)) return false;
  if (!scores.tensor || head->task != VISION_CLASSIFY) {
    refuse(error, "unsupported_model",
           "top_k needs one output with a score for each class, but the model gives ");
    append_outputs(error, run);
    append_text(error, "; use detections for a detector, or read the outputs directly");
    return false;
  }
  if (!check_label_count(head, error)) return false;

  // A lone score is that of "yes". Its "no" has the logit 0, or the rest of the probability.
  bool logits = head->logits == VISION_YES, is_lone = scores.columns == 1;
  Ranking ranking = {scratch, 0};
  double largest = is_lone ? 0 : -INFINITY;
  for (uint32_t column = 0; column < scores.columns; column++) {
    float value = cell(&scores, 0, column);
    if (!isfinite(value)) return NOT_FINITE(error, scores.tensor);
    if (is_lone && head->class_count == 2)
      ranking.entries[ranking.count++] = (Ranked){.value = logits ? 0 : 1 - value};
    ranking.entries[ranking.count] = (Ranked){.value = value, .row = (uint32_t)ranking.count};
    ranking.count++;
    if (value > largest) largest = value;
  }
  double sum = ranking.count == 1 ? exp(-largest) : 0;
  for (size_t index = 0; logits && index < ranking.count; index++)
    sum += exp(ranking.entries[index].value - largest);

  ranking_order(&ranking);
  vision_class *chosen = (vision_class *)(ranking.entries + ranking.count);
  *classes = chosen;
  for (; *count < k && ranking.count; ++*count) {
    Ranked best = ranking_take(&ranking);
    double score = logits ? exp(best.value - largest) / sum : fmin(fmax(best.value, 0), 1);
    chosen[*count] = (vision_class){best.row, (float)score};
  }
  return true;
}
