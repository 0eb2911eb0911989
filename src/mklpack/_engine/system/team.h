/* The threads of one call.
 *
 * The calling thread runs the call's logic and hands out batches of independent tasks. A thread takes its own
 * share first, so that it meets the same weights every time, and then whatever others have not started.
 * In our own pool, nobody waits for a thread that holds no task: one that is asleep or descheduled costs nothing.
 *
 * The threads are those of the process's one pool, or are borrowed from another runtime. A call that finds the pool
 * taken runs on its own thread. */
#ifndef MKLPACK_TEAM_H
#define MKLPACK_TEAM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { TEAM_MOST_THREADS = 256, TEAM_MOST_TASKS = 1 << 23 };

/* Asked a few times a second, as thread 0; non-zero stops the call. */
typedef int (*Poll)(void);

/* Another runtime's threads. `run` calls work(argument, i) for i = 0, and at most once for each other i below count, on
 * any threads, in any order and not necessarily at once. It returns when those calls have. */
typedef struct {
    void (*run)(void* context, int count, void (*work)(void* argument, size_t i), void* argument);
    void* context;
    int eager; /* its threads are so quick to start that smaller products are worth sharing */
} Lender;

/* What a call may use. */
typedef struct {
    int count;            /* at most; a small call takes fewer */
    const Lender* lender; /* NULL for the pool */
    Poll poll;            /* or NULL */
} Threads;

typedef struct {
    int size;
    int stopped;
    const Lender* lender;
    Poll poll;
    int64_t next_poll;
    uint64_t callers_mode;
} Team;

/* thread is below the team's size, and no two tasks that run at once have the same. */
typedef void (*Task)(void* context, ptrdiff_t index, int thread);

/* The threads that are worth waking for so many multiply-adds, or their equivalent in time. */
int mp_threads_for(double work);
/* Takes up to `wanted` threads. With flush, subnormal numbers are zero on all of them until mp_team_end.
 * A team of one neither allocates nor locks. */
void mp_team_begin(Team* team, const Threads* threads, int wanted, int flush);
/* A lender may wait for every thread, and on a crowded machine that holds a call up for a whole time slice. For a while
 * after that has happened, this says that a short call, of so many multiply-adds, should borrow nothing. */
int mp_lenders_rest(double work);
/* Runs tasks 0 to count - 1 and returns when all are done. A stopped team skips them. */
void mp_team_run(Team* team, Task task, void* context, ptrdiff_t count);
int mp_team_stopped(Team* team, int thread);
void mp_team_end(Team* team);
/* A worker of the pool may use the processors of the thread that starts it, and those named here before any call. */
void mp_team_allow_processor(int number);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
