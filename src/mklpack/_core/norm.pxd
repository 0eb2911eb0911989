# Batch normalisation of contiguous arrays of the backend's element type. Large arrays use the thread pool.
# The functions that return a status give 1, with nothing written, if memory ran out; with flags=INTERRUPTIBLE,
# -1 if a signal handler raised.

from .backend cimport Backend
from .kernels cimport Activation, Size


cdef struct Norm:
    const Backend* backend
    Size outer, channels, inner  # the array's shape: all axes before the channels' as one, and all after as one
    double eps
    const void* weight  # (channels), or NULL for ones
    const void* bias  # (channels), or NULL for zeros
    Activation activation
    double* mean  # (channels)
    double* var  # (channels), biased
    bint batch_statistics  # norm_forward then writes mean and var; otherwise they are only read

# y may be x. copy, unless NULL, receives x.
cdef int norm_forward(const Norm* norm, const void* x, void* y, void* copy, int flags=*) noexcept nogil

# norm is as norm_forward left it. dx may not overlap x or dy. Each of dx, dweight and dbias may be NULL.
cdef int norm_backward(const Norm* norm, const void* x, const void* dy, void* dx, void* dweight,
                       void* dbias, int flags=*) noexcept nogil

# Sets norm's mean and var to running statistics, which have the element type.
cdef void norm_read_running(const Norm* norm, const void* running_mean, const void* running_var) noexcept nogil

# running += momentum (norm's statistic - running). The batch must have at least two values for each channel.
cdef void norm_update_running(const Norm* norm, double momentum, bint unbiased, void* running_mean,
                              void* running_var) noexcept nogil
