# Activations and batch norm on contiguous arrays of the backend's element type. Large arrays use the thread pool.
# An `int` result is a status of engine.h; if memory ran out, nothing has been written.

cimport mklpack._bindings.interface as c
from mklpack._bindings.interface cimport Activation, Size


# With NULL for dy, out = f(x); otherwise out is the gradient of x. out may be x or dy, but may not overlap them in any
# other way.
cdef void activate(const c.Backend* backend, const Activation* f, const void* x, const void* dy, void* out,
                   Size count) noexcept nogil

# Likewise, over the middle axis of (outer, length, inner). form is 0 for softmax and 1 for its logarithm.
cdef int softmax(const c.Backend* backend, int form, const void* x, const void* dy, void* out,
                 Size outer, Size length, Size inner, bint interruptible) noexcept nogil

cdef struct Norm:
    const c.Backend* backend
    Size outer, channels, inner  # the array's shape: all axes before the channels' as one, and all after as one
    double eps
    const void* weight  # (channels), or NULL for ones
    const void* bias  # (channels), or NULL for zeros
    Activation activation
    double* mean  # (channels)
    double* var  # (channels), biased
    bint batch_statistics  # norm_forward then writes mean and var; otherwise they are only read

# y may be x. copy, unless NULL, receives x.
cdef int norm_forward(const Norm* norm, const void* x, void* y, void* copy, bint interruptible) noexcept nogil

# norm is as norm_forward left it. dx may not overlap x or dy. Each of dx, dweight and dbias may be NULL.
cdef int norm_backward(const Norm* norm, const void* x, const void* dy, void* dx, void* dweight,
                       void* dbias, bint interruptible) noexcept nogil
