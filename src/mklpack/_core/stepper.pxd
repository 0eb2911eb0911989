cimport numpy as cnp

from .kernels cimport Rows, Size
from .schedule cimport Sequence
from .team cimport Team
from .timeloop cimport Lane


# A stack of forward-in-time layers with its state, and all the memory that a step needs.
cdef struct Stack:
    Lane* lanes  # one for each layer; their h and c are the state
    Sequence* sequences
    Size layers, batch
    Size inputs, outputs, itemsize
    double step_work

# Advances by `steps`. x and y are time-major, (steps * count, features), and may not overlap. With `rows` only those
# `count` sequences advance; without, count is the batch. Nothing is allocated or locked if the team is one thread.
cdef void advance(Stack* stack, Team* team, Rows x, Rows y, Size steps, const Size* rows, Size count) noexcept nogil


cdef class Stepper:
    cdef Stack stack
    cdef readonly object weights
    cdef readonly cnp.ndarray h, c
    cdef tuple directions
    cdef void* memory
