from .kernels cimport Activation, Format, Kernels, OuterProduct, Size, VectorMath


cpdef enum:
    NATIVE = 0
    MKL = 1
    AUTOMATIC = 2  # only as the default, for Python to resolve

cpdef enum:
    FULL = 0
    BFLOAT16 = 1
    INT8 = 2

# Everything that computes for one backend, instruction set, element type and precision.
cdef struct Backend:
    const Kernels* kernels
    const Format* format
    OuterProduct outer
    VectorMath math

cdef int default_backend() noexcept nogil

# MKL must have been installed first.
cdef Backend find_backend(int which, Size itemsize, int precision) noexcept nogil


cdef class Engine:
    cdef Backend backend


cdef inline Activation activation_of(object spec) except *:
    """From a (kind, alpha, beta) tuple."""
    cdef Activation activation
    activation.kind, activation.alpha, activation.beta = spec
    return activation
