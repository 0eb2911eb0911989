"""The time loop, for every cell, backend and precision.

A step is one or two stages, each a product and a pointwise function on its tiles. The first stage multiplies the
relay: h going forward, the next step's gate gradients going back. Live sequences are the leading rows of every
buffer here; the input, the output and the tape stay in the caller's order and are reached through an index.
"""

from libc.string cimport memcpy, memset

from .kernels cimport Step, below, dense, divide_up, round_up
from .schedule cimport Sequence
from .team cimport team_stopped
from .weight cimport Multiply, Weight, multiply, multiply_work, narrowed_bytes, weight_columns

cdef enum:
    CELL_WORK = 80  # the multiply-adds that take as long as one gate's pointwise work


cdef struct Buffers:
    Step step
    Size* index
    Rows gathered, projected
    char* narrowed


cdef inline Size lane_count(const Lane* lane) noexcept nogil:
    return divide_up(lane.order.count - lane.start, lane.skip)


cdef inline const Sequence* sequence(const Lane* lane, Size rank) noexcept nogil:
    return lane.order.sequences + lane.start + rank * lane.skip


cdef inline Size position(const Lane* lane, Size rank, Size time) noexcept nogil:
    cdef const Sequence* s = sequence(lane, rank)
    return s.first + (s.length - 1 - time if lane.sweep.reverse else time) * lane.order.stride


cdef inline Size still_live(const Lane* lane, Size live, Size time) noexcept nogil:
    while live and sequence(lane, live - 1).length <= time:
        live -= 1
    return live


cdef double sweep_work(const Sweep* sweep, Size steps, Size rows) noexcept nogil:
    cdef double work = <double>rows * sweep.stages[0].gates * sweep.cell.hidden * <int>CELL_WORK
    cdef int i
    if sweep.input:
        work += multiply_work(sweep.input, rows)
    for i in range(2):
        if sweep.stages[i] and steps:
            work += steps * multiply_work(sweep.stages[i], divide_up(rows, steps))
    return work


# ---- Scratch ----

cdef inline Rows carve(char* base, Size* used, Size rows, Size row_bytes) noexcept nogil:
    # An odd count of cache lines keeps the rows of a tile in different cache sets.
    cdef Rows m = dense(base + used[0] if base else NULL, (divide_up(row_bytes, 64) | 1) * 64)
    used[0] += rows * m.stride
    return m


cdef Size lay_out(const Lane* lane, char* base, Buffers* b) noexcept nogil:
    cdef const Sweep* s = lane.sweep
    cdef const Weight* second = s.stages[1]
    cdef Size n = lane_count(lane), item = s.itemsize, used = 0
    cdef Size columns = weight_columns(s.stages[0]), narrowed = narrowed_bytes(s.stages[0], n)
    b.index = <Size*>carve(base, &used, 1, n * sizeof(Size)).data
    b.step.relay = carve(base, &used, n, s.stages[0].k * item)
    b.step.next = carve(base, &used, n, s.stages[0].k * item)
    b.step.c = carve(base, &used, n, s.cell.hidden * item)
    b.step.inner = b.step.dh = dense(NULL, 0)
    if second:
        b.step.inner = carve(base, &used, n, second.k * item)
        columns, narrowed = max(columns, weight_columns(second)), max(narrowed, narrowed_bytes(second, n))
    b.step.product = carve(base, &used, n, columns * item)
    if s.gradient:
        b.step.dh = carve(base, &used, n, s.outputs * item)
    if s.input:
        b.gathered = carve(base, &used, lane.chunk, s.input.k * item)
        b.projected = carve(base, &used, lane.chunk, s.input.units * item)
        narrowed = max(narrowed, narrowed_bytes(s.input, lane.chunk))
    b.narrowed = carve(base, &used, 1, narrowed).data
    return round_up(used, 128)


cdef Size lane_scratch_bytes(const Lane* lane) noexcept nogil:
    cdef Buffers buffers
    return lay_out(lane, NULL, &buffers)


# ---- Pieces of a step ----

cdef inline Rows indexed(Rows m, const Size* index) noexcept nogil:
    m.index = index
    return m


cdef void connect(const Lane* lane, Buffers* b) noexcept nogil:
    cdef Step* step = &b.step
    lay_out(lane, lane.scratch, b)
    step.cell = &lane.sweep.cell
    step.input, step.y, step.cells = indexed(lane.x, b.index), indexed(lane.y, b.index), indexed(lane.cells, b.index)
    step.tape.z, step.tape.dz = indexed(lane.tape.z, b.index), indexed(lane.tape.dz, b.index)
    step.tape.h, step.tape.memo = indexed(lane.tape.h, b.index), indexed(lane.tape.memo, b.index)
    step.tape.inner, step.tape.dinner = indexed(lane.tape.inner, b.index), indexed(lane.tape.dinner, b.index)


cdef inline void move_row(char* theirs, char* ours, Size size, bint load) noexcept nogil:
    if load:
        memcpy(ours, theirs, size)
    else:
        memcpy(theirs, ours, size)


cdef void move_states(const Lane* lane, Rows h, Rows c, Size first, Size end, bint load) noexcept nogil:
    """Loads the states of some ranks into h and c, or stores them from there."""
    cdef const Sweep* s = lane.sweep
    cdef Size rank, row
    for rank in range(first, end):
        row = sequence(lane, rank).state
        move_row(below(lane.h, row, 0).data, below(h, rank, 0).data, s.outputs * s.itemsize, load)
        if s.has_c:
            move_row(below(lane.c, row, 0).data, below(c, rank, 0).data, s.cell.hidden * s.itemsize, load)


cdef Size project_input(Team* team, const Lane* lane, const Buffers* b, Size time, Size live) noexcept nogil:
    """Multiplies the inputs of as many steps as fit a chunk, and returns the step after them."""
    cdef const Weight* weight = lane.sweep.input
    cdef Size rows = 0, rank
    while live and rows + live <= lane.chunk:
        for rank in range(live):
            memcpy(below(b.gathered, rows + rank, 0).data, below(lane.x, position(lane, rank, time), 0).data,
                   weight.k * lane.sweep.itemsize)
        rows += live
        time += 1
        live = still_live(lane, live, time)
    cdef Multiply m = Multiply(weight, rows, b.gathered, b.projected, NULL, False, lane.backwards, b.narrowed,
                               NULL, NULL)
    multiply(team, &m)
    return time


cdef void run_step(Team* team, Lane* lane, Buffers* b, Size time, Size live) noexcept nogil:
    cdef const Sweep* s = lane.sweep
    cdef Step* step = &b.step
    cdef Size rank
    for rank in range(live):
        b.index[rank] = position(lane, rank, time)
    cdef Multiply m = Multiply(s.stages[0], live, step.relay, step.product, NULL, False, lane.backwards, b.narrowed,
                               s.pointwise[0], step)
    if s.gradient:  # the first product adds to the gradient that reached h directly
        m.c, m.accumulate = step.dh, True
    multiply(team, &m)
    if s.stages[1]:
        m.weight, m.a, m.c, m.accumulate, m.finish = s.stages[1], step.inner, step.product, False, s.pointwise[1]
        multiply(team, &m)
    step.relay, step.next = step.next, step.relay
    # Walking the weights the other way next time begins with what the cache still holds.
    lane.backwards = not lane.backwards


# ---- The loops ----

cdef void run_forward(Team* team, Lane* lane, Buffers* b) noexcept nogil:
    cdef Size live = still_live(lane, lane_count(lane), 0), time = 0, projected = 0, before
    move_states(lane, b.step.relay, b.step.c, 0, live, True)
    while live and not (time and team_stopped(team)):
        if lane.sweep.input and time == projected:
            projected = project_input(team, lane, b, time, live)
            b.step.input = b.projected
        run_step(team, lane, b, time, live)
        if lane.sweep.input:
            b.step.input = below(b.step.input, live, 0)
        time += 1
        before, live = live, still_live(lane, live, time)
        move_states(lane, b.step.relay, b.step.c, live, before, False)


cdef void run_back(Team* team, Lane* lane, Buffers* b) noexcept nogil:
    cdef const Weight* weight = lane.sweep.stages[0]
    cdef Size count = still_live(lane, lane_count(lane), 0), live = 0, time = sequence(lane, 0).length
    move_states(lane, b.step.dh, b.step.c, 0, count, True)
    while time and not team_stopped(team):
        time -= 1
        while live < count and sequence(lane, live).length > time:  # its last step: nothing comes back to it
            memset(below(b.step.relay, live, 0).data, 0, b.step.relay.stride)
            live += 1
        run_step(team, lane, b, time, live)
    cdef Multiply m = Multiply(weight, live, b.step.relay, b.step.dh, NULL, True, lane.backwards, NULL, NULL, NULL)
    multiply(team, &m)
    move_states(lane, b.step.dh, b.step.c, 0, count, False)


cdef void run_lane(Team* team, Lane* lane) noexcept nogil:
    cdef Buffers buffers
    if lane.start >= lane.order.count:
        return
    connect(lane, &buffers)
    if lane.sweep.gradient:
        run_back(team, lane, &buffers)
    else:
        run_forward(team, lane, &buffers)
