# What mklpack's other compiled modules share with this one.

cimport mklpack._bindings.interface as c
from mklpack._bindings.interface cimport Size


cdef class Backend:
    cdef c.Backend backend


cdef class RecurrentStack:
    cdef c.RecurrentStack* stack
    cdef c.Sizes sizes


cdef class PackedStack:
    cdef c.RecurrentWeights* weights
    cdef readonly RecurrentStack stack
    cdef readonly tuple arrays
    cdef double size  # of all the arrays

    cdef bint is_brief(self, const c.Batch* batch) noexcept


cdef int default_backend() noexcept nogil

# The pool, and the process's count. If `interruptible`, Python's signal handlers run during the call.
cdef c.Threads own_threads(bint interruptible) noexcept nogil


cdef inline int check_status(int status, str purpose) except -1:
    """A call that was stopped passes on the exception that a signal handler left."""
    if status == c.MP_NO_MEMORY:
        raise MemoryError("no memory " + purpose)
    return status


cdef inline c.Activation activation_of(object code) except *:
    """From a (kind, alpha, beta) tuple, or from None for the identity."""
    cdef c.Activation activation = c.Activation(c.ACT_IDENTITY, 0, 0)
    if code is not None:
        activation.kind, activation.alpha, activation.beta = code
    return activation
