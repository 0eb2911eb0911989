"""The stable surface for other Cython extensions: it checks arguments and forwards to the engine.

cython_api.pxd documents each function. An _f32 and _f64 pair shares one body, which takes the element's size.
The parts are included, because an exported function has to be defined in the module that declares it.
"""

from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.math cimport isfinite
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

# Cython leaves `from ._bindings.numpy cimport module` out of its dependency file, and a rebuild would then be stale.
cimport mklpack._bindings.numpy.engine as engine
cimport mklpack._bindings.interface as core
from mklpack._bindings.interface cimport ACT_IDENTITY, Activation, Rows, Size, dense, submatrix

from ._base import backends
from .recurrent.base import Recurrent
from .recurrent.stream import check_streamable


cdef extern from "Python.h" nogil:
    bint Py_IsInitialized()

cdef extern from * nogil:
    enum:
        RELAXED "__ATOMIC_RELAXED"
        ACQUIRE "__ATOMIC_ACQUIRE"
        BOTH_WAYS "__ATOMIC_ACQ_REL"
        RELEASE "__ATOMIC_RELEASE"
    int atomic_load "__atomic_load_n"(const int*, int)
    void atomic_store "__atomic_store_n"(int*, int, int)
    int atomic_add "__atomic_add_fetch"(int*, int, int)
    int atomic_exchange "__atomic_exchange_n"(int*, int, int)


include "_bindings/cimport/extents.pxi"
include "_bindings/cimport/checks.pxi"
include "_bindings/cimport/backends.pxi"
include "_bindings/cimport/weights.pxi"
include "_bindings/cimport/streams.pxi"
include "_bindings/cimport/layers.pxi"
include "_bindings/cimport/activations.pxi"
include "_bindings/cimport/batch_norm.pxi"
