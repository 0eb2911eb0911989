from .kernels cimport Cell, Pointwise, Size
from .weight cimport Weight


# One direction of one layer, either as it runs forward or as its gradient runs back through time.
cdef struct Sweep:
    Cell cell
    const Weight* input  # NULL if the input is already projected, and going back
    const Weight* stages[2]  # the second may be NULL
    Pointwise pointwise[2]
    Size outputs, itemsize
    bint reverse, gradient, has_c


cdef class Direction:
    cdef Sweep sweep
    cdef object owners
