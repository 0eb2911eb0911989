"""The stable surface for other Cython extensions: it checks arguments and forwards to the core.

cython_api.pxd documents each function. An _f32 and _f64 pair shares one body, which takes the element's size.
The parts are included, because an exported function has to be defined in the module that declares it.
"""

from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.math cimport isfinite
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

# Cython leaves `from ._core cimport module` out of its dependency file, and a rebuild would then be stale.
cimport mklpack._core.backend as core
cimport mklpack._core.elementwise as elementwise
cimport mklpack._core.norm as norm
cimport mklpack._core.weight as packing

from ._core.extents cimport Extent, clashes, is_possible, matrix, overlap, vector
from ._core.kernels cimport ACT_IDENTITY, Activation, Rows, Size, below, dense
from ._core.stepper cimport Stack, Stepper, advance
from ._core.team cimport FLUSH_SUBNORMALS, Team, team_begin, team_end

from ._base import backends
from .recurrent.base import Recurrent


cdef extern from "Python.h" nogil:
    bint Py_IsInitialized()

cdef extern from * nogil:
    enum:
        RELAXED "__ATOMIC_RELAXED"
        ACQUIRE "__ATOMIC_ACQUIRE"
        RELEASE "__ATOMIC_RELEASE"
    int atomic_load "__atomic_load_n"(const int*, int)
    void atomic_store "__atomic_store_n"(int*, int, int)
    int atomic_exchange "__atomic_exchange_n"(int*, int, int)


include "_api/checks.pxi"
include "_api/backends.pxi"
include "_api/weights.pxi"
include "_api/streams.pxi"
include "_api/activations.pxi"
include "_api/batch_norm.pxi"
