/* The threads of one call.
 *
 * The calling thread runs the call's logic and hands out batches of independent tasks. A thread takes its own
 * share first, so that it meets the same weights at every time step, and then whatever others have not started.
 * Nobody waits for a thread that holds no task: a worker that is asleep, descheduled or missing costs nothing.
 *
 * The process has one pool. A call that finds it taken runs on its own thread. */
#ifndef MKLPACK_TEAM_H
#define MKLPACK_TEAM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { TEAM_MOST_THREADS = 256, TEAM_MOST_TASKS = 1 << 23 };

/* Asked a few times a second on the calling thread; non-zero stops the call. */
typedef int (*Poll)(void);

typedef struct Team {
    int size;
    int stopped;
    struct Team* root;
    Poll poll;
    int64_t next_poll;
    uint64_t callers_mode;
} Team;

/* thread is below the team's size, and no two tasks that run at once have the same. */
typedef void (*Task)(void* context, ptrdiff_t index, int thread);

/* Takes up to `threads` threads. With flush, subnormal numbers are zero on all of them until mp_team_end.
 * A team of one neither allocates nor locks. */
void mp_team_begin(Team* team, int threads, int flush, Poll poll);
/* Runs tasks 0 to count - 1 and returns when all are done. A stopped team skips them. */
void mp_team_run(Team* team, Task task, void* context, ptrdiff_t count);
/* A team of one for use inside a task, which stops with its parent. It needs no mp_team_end. */
Team mp_team_member(Team* parent, int thread);
int mp_team_stopped(Team* team);
void mp_team_end(Team* team);

#ifdef __cplusplus
}
#endif
#endif
