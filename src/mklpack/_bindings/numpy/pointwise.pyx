"""Activations, softmax and batch norm over whole arrays: without the GIL, and then for Python."""

cimport cython
cimport mklpack._bindings.interface as c
cimport numpy as cnp
from libc.math cimport NAN, sqrt
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from mklpack._bindings.numpy.engine cimport (
    Backend, activation_of, check_status, data_of, is_plain, new_array, own_threads,
)
from mklpack._bindings.interface cimport (
    ACT_IDENTITY, MATH_INV_SQRT, Activation, Rows, Size, Team, VectorMath, dense, submatrix, divide_up, round_up,
)

cnp.import_array()


cdef void begin_team(Team* team, double work, bint interruptible) noexcept nogil:
    cdef c.Threads threads = own_threads(interruptible)
    c.mp_team_begin(team, &threads, c.mp_threads_for(work), False)


include "norm/tiles.pxi"
include "norm/steps.pxi"
include "batch_norm.pxi"
include "activations.pxi"
