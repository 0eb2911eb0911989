"""Runs one layer over a batch, and decides how its threads share the work.

Directions, and sequences when there are enough, become lanes that never wait for each other. Otherwise the team
works through one lane at a time, and each thread takes its own hidden units of every step.
"""

cimport numpy as cnp
from libc.string cimport memset

from .kernels cimport Rows, Size, below, dense, divide_up
from .memory cimport block_free, block_new, plane_of, rows_of
from .schedule cimport Schedule
from .sweep cimport Direction, Sweep
from .team cimport (
    FLUSH_SUBNORMALS, INTERRUPTIBLE, Team, raise_if_stopped, team_begin, team_end, team_member, team_run,
)
from .timeloop cimport Lane, lane_scratch_bytes, run_lane, sweep_work
from .weight cimport threads_for

cdef enum:
    CHUNK_ROWS = 120  # enough to hide the cost of fetching the input weights
    SMALL_WEIGHT_BYTES = 320 * 1024  # each core can keep a copy in its L2
    ROWS_TO_STREAM = 8  # with this many rows, larger weights arrive as fast as they are used
    INPUTS_TO_SHARE = 256  # with fewer, a projected row costs as much to fetch from another core as to compute


cdef struct Job:
    Team* team
    Lane directions[2]
    Size splits  # lanes for each direction
    char* scratch
    Size scratch_bytes


cdef void run_split(Team* team, const Job* job, Size index, int thread) noexcept nogil:
    cdef Lane lane = job.directions[index // job.splits]
    lane.start, lane.scratch = index % job.splits, job.scratch + thread * job.scratch_bytes
    run_lane(team, &lane)


cdef void lane_task(void* context, Size index, int thread) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Team member = team_member(job.team, thread)
    run_split(&member, job, index, thread)


cdef Size lanes_for(const Sweep* sweep, Size directions, Size threads, double live) noexcept nogil:
    """The lanes to give each direction, or 0 to share every step. `live` is the mean count of live sequences."""
    cdef Size splits = threads // directions if threads % directions == 0 else threads
    if threads == 1:
        return 0
    if splits == 1 or live >= splits * <int>ROWS_TO_STREAM:
        return splits
    if sweep.stages[0].k * sweep.stages[0].units * sweep.stages[0].gates * sweep.itemsize > SMALL_WEIGHT_BYTES:
        return 0
    splits = min(splits, <Size>(live + 0.5))
    return splits if splits * directions > 1 else 0


cdef bint threads_can_help(const Sweep* sweep, Size directions, double live) noexcept nogil:
    return (lanes_for(sweep, directions, 2, live) or threads_for(sweep.stages[0], <Size>(live + 0.5), 2) > 1
            or (sweep.input and sweep.input.k >= INPUTS_TO_SHARE))


cdef bint run_job(Job* job, Size directions) noexcept nogil:
    cdef Lane* first = &job.directions[0]
    cdef Size steps = first.order.sequences[0].length, rows = 0, i
    for i in range(first.order.count):
        rows += first.order.sequences[i].length
    cdef double live = <double>rows / max(steps, 1), work = directions * sweep_work(first.sweep, steps, rows)
    team_begin(job.team, work if threads_can_help(first.sweep, directions, live) else 0,
               FLUSH_SUBNORMALS | INTERRUPTIBLE)
    cdef Size lanes = lanes_for(first.sweep, directions, job.team.size, live)
    job.splits = max(lanes, 1)
    for i in range(directions):
        job.directions[i].skip = job.splits
        job.directions[i].chunk = max(divide_up(first.order.count, job.splits), min(rows, CHUNK_ROWS))
    job.scratch_bytes = lane_scratch_bytes(first)
    job.scratch = <char*>block_new(job.scratch_bytes * (min(job.team.size, lanes * directions) if lanes else 1), False)
    if job.scratch and lanes:
        team_run(job.team, lane_task, job, lanes * directions)
    elif job.scratch:
        for i in range(directions):
            run_split(job.team, job, i, 0)
    team_end(job.team)
    block_free(job.scratch)
    return job.scratch != NULL


cdef Rows share_of(cnp.ndarray matrix, const Sweep* sweep, Size direction, Size width):
    """A direction's columns of a matrix that both directions share."""
    return dense(NULL, 0) if matrix is None else below(rows_of(matrix), 0, direction * width * sweep.itemsize)


def run(tuple directions, Schedule schedule not None, cnp.ndarray x, cnp.ndarray y, cnp.ndarray h not None,
        cnp.ndarray c, Size first_state, cnp.ndarray cells=None, tapes=None):
    """Runs a layer's directions from x to y, both (rows, features), or their gradients from x = dy.

    h and c are contiguous (L * D, N, size) and updated in place from `first_state` on. y may be x if there is one
    direction. `tapes` has for each direction a mapping from the fields of a Tape to arrays.
    """
    cdef Team team
    cdef Job job
    cdef Lane* lane
    cdef const Sweep* s
    cdef Size count = len(directions), d
    cdef bint had_memory
    if schedule.order.count == 0:
        return
    memset(&job, 0, sizeof(job))
    job.team = &team
    for d in range(count):
        lane = &job.directions[d]
        lane.sweep = s = &(<Direction?>directions[d]).sweep
        lane.order = schedule.order
        lane.x = share_of(x, s, d, s.outputs if s.gradient else 0)
        lane.y, lane.cells = share_of(y, s, d, s.outputs), share_of(cells, s, d, s.cell.hidden)
        lane.h, lane.c = plane_of(h, first_state + d), plane_of(c, first_state + d)
        if tapes is not None:
            field = tapes[d].get
            lane.tape.z, lane.tape.dz = rows_of(field("z")), rows_of(field("dz"))
            lane.tape.h, lane.tape.memo = rows_of(field("h")), rows_of(field("memo"))
            lane.tape.inner, lane.tape.dinner = rows_of(field("inner")), rows_of(field("dinner"))
    with nogil:
        had_memory = run_job(&job, count)
    if not had_memory:
        raise MemoryError(f"no memory to run {schedule.order.count} sequences")
    raise_if_stopped(&team)
