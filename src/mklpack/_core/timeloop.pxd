from .kernels cimport Rows, Size, Tape
from .schedule cimport Order
from .sweep cimport Sweep
from .team cimport Team


# A sweep over some of a batch's sequences: number `start` in the order, and then every `skip`-th.
cdef struct Lane:
    const Sweep* sweep
    Order order
    Size start, skip
    Rows x, y, cells  # going back, x is dy
    Rows h, c  # initial states in, final ones out; going back, their gradients
    Tape tape
    Size chunk  # input rows projected at once; no fewer than the lane's sequences
    char* scratch
    bint backwards  # which way the next product walks its weights

cdef Size lane_scratch_bytes(const Lane* lane) noexcept nogil
cdef double sweep_work(const Sweep* sweep, Size steps, Size rows) noexcept nogil
cdef void run_lane(Team* team, Lane* lane) noexcept nogil
