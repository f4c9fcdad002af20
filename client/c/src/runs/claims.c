#include "runs/claims.h"

#include "error.h"
#include "runs/runner.h"

bool claims_take_guard(Runner *runner) {
  if (!atomic_exchange(&runner->guard, true)) return true;
  pthread_mutex_lock(&runner->runtime->claiming);  // A borrower holds this for as long as it has the guard.
  bool taken = !atomic_exchange(&runner->guard, true);
  pthread_mutex_unlock(&runner->runtime->claiming);
  return taken;
}

// The claim of `other` that one of `wanted` clashes with.
static const Claim *find_clash(const Runner *other, const Claim *wanted, size_t count) {
  for (const Claim *theirs = other->claims; theirs < other->claims + other->claim_count; theirs++) {
    for (const Claim *ours = wanted; ours < wanted + count; ours++) {
      if (ours->memory == theirs->memory && (ours->writes || theirs->writes)) return theirs;
    }
  }
  return NULL;
}

// With `claiming` held. Unlists the runner at `link` if it has an abandoned run that is over.
static bool unlist_if_over(Runner **link) {
  Runner *other = *link;
  if (atomic_exchange(&other->guard, true)) return false;
  bool abandoned = other->state == ABANDONED;
  if (abandoned) runner_catch_up(other);
  bool over = abandoned && !runner_is_in_flight(other);
  if (over) {
    *link = other->next_claimant;
    other->claim_count = 0;
  }
  if (over && other->orphan) {
    runner_destroy(other);
  } else {
    other->guard = false;
  }
  return over;
}

// With `claiming` held. On the way it clears away orphans whose runs are over.
static const Claim *find_obstacle(tensord_runtime *runtime, const Claim *wanted, size_t count) {
  for (Runner **link = &runtime->claimants; *link;) {
    const Claim *clash = find_clash(*link, wanted, count);
    if ((clash || (*link)->orphan) && unlist_if_over(link)) continue;
    if (clash) return clash;
    link = &(*link)->next_claimant;
  }
  return NULL;
}

tensord_status claims_take(Runner *runner, size_t count) {
  if (!count) return TENSORD_OK;
  tensord_runtime *runtime = runner->runtime;
  tensord_status status = TENSORD_OK;
  pthread_mutex_lock(&runtime->claiming);
  const Claim *obstacle = find_obstacle(runtime, runner->claims, count);
  if (obstacle) {
    status =
        FAIL(TENSORD_BUSY,
             "another executor's run in flight is %s this run's memory; wait for it, or use other memory",
             obstacle->writes ? "writing" : "reading");
  } else {
    runner->claim_count = count;
    runner->next_claimant = runtime->claimants;
    runtime->claimants = runner;
  }
  pthread_mutex_unlock(&runtime->claiming);
  return status;
}

void claims_settle(Runner *runner) {
  if (runner_is_in_flight(runner) || !runner->claim_count) return;
  tensord_runtime *runtime = runner->runtime;
  pthread_mutex_lock(&runtime->claiming);
  Runner **link = &runtime->claimants;
  while (*link != runner) link = &(*link)->next_claimant;
  *link = runner->next_claimant;
  runner->claim_count = 0;
  pthread_mutex_unlock(&runtime->claiming);
}

void claims_retire(Runner *runner) {
  tensord_runtime *runtime = runner->runtime;
  claims_settle(runner);
  pthread_mutex_lock(&runtime->claiming);
  if (runner->claim_count) {
    runner->orphan = true;
    runner->guard = false;
  } else {
    runner_destroy(runner);
  }
  find_obstacle(runtime, NULL, 0);
  pthread_mutex_unlock(&runtime->claiming);
}

void claims_close_orphans(tensord_runtime *runtime) {
  while (runtime->claimants) {
    Runner *orphan = runtime->claimants;
    runtime->claimants = orphan->next_claimant;
    runner_destroy(orphan);
  }
}
