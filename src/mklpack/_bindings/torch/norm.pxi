# Batch norm and instance norm. A weight or bias may be None. With `in_place`, x may be used for the result.

cdef c.NormDescription describe_norm(dtype, tuple shape, weight, bias, double eps, list copies) except *:
    """For a contiguous input of that shape, with no activation."""
    cdef c.NormDescription norm
    memset(&norm, 0, sizeof(norm))
    norm.backend, norm.eps = own_kernels(dtype), eps
    norm.outer, norm.channels, norm.inner = shape[0], shape[1], product_of(shape[2:])
    norm.weight = optional_address(weight, dtype, shape[1:2], copies)
    norm.bias = optional_address(bias, dtype, shape[1:2], copies)
    return norm


cdef char* running_address(tensor, dtype, tuple shape) except NULL:
    """No copy will do, since it may be written."""
    if not (has_shape(tensor, shape) and tensor.is_contiguous()):
        raise Unfit
    return address_as_is(tensor, dtype)


@cython.final
@cython.auto_pickle(False)
cdef class BatchNormCall:
    """One forward pass, and what it leaves for the backward ones: its layout, and the statistics that it used."""

    cdef readonly bint of_batch
    cdef readonly double eps
    cdef bint channels_last
    cdef tuple shape
    cdef object dtype
    cdef Memory memory
    cdef c.NormStatistics statistics

    def __cinit__(self, x, bint of_batch, double eps):
        self.dtype, self.shape, self.of_batch, self.eps = dtype_of(x), shape_of(x), of_batch, eps
        if len(self.shape) < 2 or not eps > 0:
            raise Unfit
        cdef Size channels = self.shape[1]
        if of_batch and product_of(self.shape) <= channels:
            raise Unfit
        self.channels_last = has_channels_last(x)
        self.memory = Memory(2 * channels * sizeof(double))
        self.statistics = c.NormStatistics(<double*>self.memory.data, <double*>self.memory.data + channels, of_batch)

    cdef c.NormDescription describe(self, weight, bias, list copies) except *:
        cdef c.NormDescription norm = describe_norm(self.dtype, self.shape, weight, bias, self.eps, copies)
        if self.channels_last:
            norm.outer, norm.inner = norm.outer * norm.inner, 1
        return norm

    cdef as_laid_out(self, tensor):
        """The tensor or a copy, with the layout of the forward pass."""
        if not has_shape(tensor, self.shape):
            raise Unfit
        layout = CHANNELS_LAST[len(self.shape)] if self.channels_last else torch.contiguous_format
        return tensor if tensor.is_contiguous(memory_format=layout) else laid_out(tensor, self.channels_last)

    def forward(self, x, weight, bias, mean, var, double momentum, activation=None, bint in_place=False):
        """`mean` and `var` are the running ones. The statistics of a batch update them, unless they are None."""
        cdef list copies = []
        cdef c.NormDescription norm = self.describe(weight, bias, copies)
        norm.activation = activation_of(activation)
        cdef char* running_mean = NULL
        cdef char* running_var = NULL
        if not self.of_batch or mean is not None or var is not None:
            running_mean = running_address(mean, self.dtype, self.shape[1:2])
            running_var = running_address(var, self.dtype, self.shape[1:2])
        given, x = x, self.as_laid_out(x)
        cdef char* source = address_as_is(x, self.dtype)
        y = x if in_place or x is not given else new_laid_out(x, self.shape, self.channels_last)
        cdef char* target = address(y)
        cdef c.Threads threads = threads_for_call(False)
        cdef int status
        with nogil:
            if not self.of_batch:
                c.mp_batch_norm_read_running(&norm, &self.statistics, running_mean, running_var)
            status = c.mp_batch_norm_forward(&norm, &self.statistics, source, target, NULL, &threads)
            if self.of_batch and running_mean and status == c.MP_OK:
                c.mp_batch_norm_update_running(&norm, &self.statistics, momentum, True, running_mean, running_var)
        check_status(status, "for batch norm's scratch")
        return y

    def backward(self, dy, x, weight, needed):
        """The gradients of x, the weight and the bias, where they are `needed`."""
        cdef list copies = []
        cdef c.NormDescription norm = self.describe(weight, None, copies)
        x, dy = self.as_laid_out(x), self.as_laid_out(dy)
        cdef char* source = address_as_is(x, self.dtype)
        cdef char* upstream = address_as_is(dy, self.dtype)
        gradients = (new_laid_out(x, self.shape, self.channels_last) if needed[0] else None,
                     new_like(x, self.shape[1:2]) if needed[1] else None,
                     new_like(x, self.shape[1:2]) if needed[2] else None)
        cdef char* targets[3]
        for i in range(3):
            targets[i] = NULL if gradients[i] is None else address(gradients[i])
        cdef c.Threads threads = threads_for_call(False)
        cdef int status
        with nogil:
            status = c.mp_batch_norm_backward(&norm, &self.statistics, source, upstream, targets[0], targets[1],
                                              targets[2], &threads)
        check_status(status, "for batch norm's scratch")
        return gradients


def instance_norm(x, weight, bias, double eps, activation, bint in_place):
    cdef list copies = []
    dtype = dtype_of(x)
    cdef tuple shape = shape_of(x)
    if len(shape) < 3 or product_of(shape[2:]) < 2 or not eps > 0 or has_channels_last(x):
        raise Unfit
    cdef c.NormDescription norm = describe_norm(dtype, shape, weight, bias, eps, copies)
    need_long_rows(c.MP_NORM, norm.inner)
    norm.activation = activation_of(activation)
    if not x.is_contiguous():
        x, in_place = laid_out(x, False), True
    cdef char* source = address_as_is(x, dtype)
    y = x if in_place else new_output(x, shape)
    cdef char* target = address(y)
    cdef c.Threads threads = threads_for_call(False)
    cdef int status
    with nogil:
        status = c.mp_instance_norm_forward(&norm, source, target, &threads)
    check_status(status, "for instance norm's scratch")
    return y
