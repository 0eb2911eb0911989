# Activations on contiguous arrays of the backend's element type. With NULL for dy, out = f(x); otherwise out is the
# gradient of x. out may be x or dy, and may not overlap them in any other way. Large arrays use the thread pool.

from .backend cimport Backend
from .kernels cimport Activation, Size


cdef void activate(const Backend* backend, const Activation* f, const void* x, const void* dy, void* out,
                   Size count) noexcept nogil

# Over the middle axis of (outer, length, inner). form is 0 for softmax and 1 for its logarithm; softmax.h has the rest.
# Returns 1, with out unchanged, if memory ran out; with flags=INTERRUPTIBLE, -1 if a signal handler raised.
cdef int softmax(const Backend* backend, int form, const void* x, const void* dy, void* out,
                 Size outer, Size length, Size inner, int flags=*) noexcept nogil
