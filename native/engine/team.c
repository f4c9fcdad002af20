/* Several threads on one job.
 *
 * Every thread walks the steps by itself. Each owns a contiguous share of a step's tasks, which keeps the
 * same rows in the same core's cache from layer to layer, and takes from the others' shares once its own is
 * done. So a helper that wakes late, or never, holds nobody up. The counters only grow during a job: a thread
 * that has fallen behind finds old steps fully claimed and finished, and passes through them.
 */
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "task.h"

enum { MAX_THREADS = 64, CACHE_LINE = 64, SPINS_BEFORE_YIELDING = 500 };

struct member {
    _Alignas(CACHE_LINE) atomic_uint_fast64_t claimed; /* Tasks taken from this thread's shares. */
    struct td_team *team;
    pthread_t thread;
};

struct td_team {
    struct member members[MAX_THREADS]; /* The first is the caller. */
    _Alignas(CACHE_LINE) atomic_uint_fast64_t finished;
    _Alignas(CACHE_LINE) atomic_uint helping; /* Helpers that still look at the job. */
    uint32_t threads;
    pthread_mutex_t lock; /* Guards what follows. */
    pthread_cond_t changed;
    const struct td_job *job;
    uint64_t jobs_started;
    bool stopping;
};

/* Wait a moment for a thread that is at work, or give it the core if it seems to have none. */
static void relax(unsigned *spins) {
    if (++*spins > SPINS_BEFORE_YIELDING) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static uint32_t share_start(uint32_t tasks, uint32_t owner, uint32_t threads) {
    return (uint32_t)(((uint64_t)tasks * owner + threads - 1) / threads);
}

static void work(struct td_team *team, const struct td_job *job, uint32_t self) {
    const uint32_t threads = team->threads;
    uint64_t earlier[MAX_THREADS] = {0}; /* Each thread's tasks in the steps before this one. */
    uint64_t total = 0;
    double since = job->seconds ? td_now() : 0;
    for (uint32_t index = 0; index < job->step_count; index++) {
        const struct td_step *step = &job->steps[index];
        uint64_t done = 0;
        uint32_t own_from = 0, own_end = 0; /* The adjacent tasks that this thread has run last. */
        for (uint32_t turn = 0; turn < threads; turn++) {
            uint32_t owner = (self + turn) % threads;
            uint32_t first = share_start(step->tasks, owner, threads);
            uint64_t end = earlier[owner] + share_start(step->tasks, owner + 1, threads) - first;
            atomic_uint_fast64_t *claimed = &team->members[owner].claimed;
            /* A lone task stays with the caller, whose cache holds what the last lone task wrote. */
            uint_fast64_t next = step->tasks > 1 || self == 0 ? atomic_load(claimed) : end;
            while (next < end) {
                if (!atomic_compare_exchange_weak(claimed, &next, next + 1)) continue;
                uint32_t task = first + (uint32_t)(next++ - earlier[owner]);
                if (task != own_end) own_from = task;
                own_end = task + 1;
                td_run_tasks(job, step, own_from, task, own_end, self);
                done++;
            }
            earlier[owner] = end;
        }
        total += step->tasks;
        if (done) atomic_fetch_add(&team->finished, done);
        for (unsigned spins = 0; atomic_load(&team->finished) < total;) relax(&spins);
        if (self == 0) td_time_step(job, index, &since);
    }
}

static void *help(void *argument) {
    struct member *member = argument;
    struct td_team *team = member->team;
    uint64_t seen = 0;
    pthread_mutex_lock(&team->lock);
    while (!team->stopping) {
        const struct td_job *job = team->job;
        if (!job || team->jobs_started == seen) {
            pthread_cond_wait(&team->changed, &team->lock);
            continue;
        }
        seen = team->jobs_started;
        atomic_fetch_add(&team->helping, 1);
        pthread_mutex_unlock(&team->lock);
        work(team, job, (uint32_t)(member - team->members));
        atomic_fetch_sub(&team->helping, 1);
        pthread_mutex_lock(&team->lock);
    }
    pthread_mutex_unlock(&team->lock);
    return NULL;
}

void td_team_run(const struct td_job *job) {
    struct td_team *team = job->team;
    for (uint32_t thread = 0; thread < team->threads; thread++)
        atomic_store(&team->members[thread].claimed, 0);
    atomic_store(&team->finished, 0);
    pthread_mutex_lock(&team->lock);
    team->job = job;
    team->jobs_started++;
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->changed);

    work(team, job, 0);

    pthread_mutex_lock(&team->lock);
    team->job = NULL;
    pthread_mutex_unlock(&team->lock);
    for (unsigned spins = 0; atomic_load(&team->helping);) relax(&spins);
}

struct td_team *td_team_create(uint32_t threads) {
    struct td_team *team = aligned_alloc(CACHE_LINE, sizeof *team);
    if (!team) return NULL;
    memset(team, 0, sizeof *team);
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->changed, NULL);

    /* Helpers inherit this mask, which leaves signals to the application's threads. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = 0;
    for (team->threads = 1; team->threads < threads && team->threads < MAX_THREADS; team->threads++) {
        struct member *member = &team->members[team->threads];
        member->team = team;
        error = pthread_create(&member->thread, NULL, help, member);
        if (error) break;
        pthread_setname_np(member->thread, "tensord-native");
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (!error) return team;
    td_team_destroy(team);
    errno = error;
    return NULL;
}

void td_team_destroy(struct td_team *team) {
    pthread_mutex_lock(&team->lock);
    team->stopping = true;
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->changed);
    for (uint32_t thread = 1; thread < team->threads; thread++)
        pthread_join(team->members[thread].thread, NULL);
    pthread_cond_destroy(&team->changed);
    pthread_mutex_destroy(&team->lock);
    free(team);
}
