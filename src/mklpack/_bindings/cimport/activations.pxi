# Activations and softmax, with their gradients.

cdef int check_elementwise(const void* x, const void* dy, void* out, Size count, Size itemsize) noexcept nogil:
    """dy is NULL going forward."""
    cdef Extent result = vector(out, count, itemsize)
    cdef int status = check(vector(x, count, itemsize)) or check(result)
    if status:
        return status
    if (x != out and overlap(vector(x, count, itemsize), result)
            or dy != out and overlap(vector(dy, count, itemsize), result)):
        return STATUS_OVERLAP
    return STATUS_OK


cdef int activate(int kind, double alpha, double beta, const void* x, const void* dy, void* out, Size count,
                  int backend, Size itemsize) noexcept nogil:
    if not (ACTIVATION_IDENTITY <= kind <= ACTIVATION_GELU_TANH and isfinite(alpha) and isfinite(beta)):
        return STATUS_BAD_ARGUMENT
    cdef Activation f = Activation(kind, alpha, beta)  # the kernels number the kinds in the same way
    cdef core.Backend found
    cdef int status = check_elementwise(x, dy, out, count, itemsize) or find_backend(&found, backend, itemsize)
    if status:
        return status
    cdef core.Threads threads = engine.own_threads(False)
    if dy:
        return status_of(core.mp_activation_backward(&found, &f, x, NULL, dy, out, count, &threads))
    return status_of(core.mp_activation_forward(&found, &f, x, out, count, &threads))


cdef int activation_f32(int kind, double alpha, double beta, const float* x, float* y, Py_ssize_t count,
                        int backend) noexcept nogil:
    return activate(kind, alpha, beta, x, NULL, y, count, backend, 4)


cdef int activation_f64(int kind, double alpha, double beta, const double* x, double* y, Py_ssize_t count,
                        int backend) noexcept nogil:
    return activate(kind, alpha, beta, x, NULL, y, count, backend, 8)


cdef int activation_backward_f32(int kind, double alpha, double beta, const float* x, const float* dy, float* dx,
                                 Py_ssize_t count, int backend) noexcept nogil:
    return activate(kind, alpha, beta, x, dy, dx, count, backend, 4) if dy else STATUS_NULL_POINTER


cdef int activation_backward_f64(int kind, double alpha, double beta, const double* x, const double* dy, double* dx,
                                 Py_ssize_t count, int backend) noexcept nogil:
    return activate(kind, alpha, beta, x, dy, dx, count, backend, 8) if dy else STATUS_NULL_POINTER


cdef int softmax(const void* x, const void* dy, void* out, Size outer, Size length, Size inner, bint logarithm,
                 int backend, Size itemsize) noexcept nogil:
    cdef core.Backend found
    cdef int status = (check_elementwise(x, dy, out, volume(outer, length, inner), itemsize)
                       or find_backend(&found, backend, itemsize))
    if status:
        return status
    cdef core.Threads threads = engine.own_threads(False)
    cdef core.SoftmaxDescription description = core.SoftmaxDescription(
        outer, length, inner, core.SOFTMAX_LOGARITHM if logarithm else core.SOFTMAX_PLAIN)
    return status_of(core.mp_softmax(&found, &description, x, dy, out, &threads))


cdef int softmax_f32(const float* x, float* y, Py_ssize_t outer, Py_ssize_t length, Py_ssize_t inner,
                     bint logarithm, int backend) noexcept nogil:
    return softmax(x, NULL, y, outer, length, inner, logarithm, backend, 4)


cdef int softmax_f64(const double* x, double* y, Py_ssize_t outer, Py_ssize_t length, Py_ssize_t inner,
                     bint logarithm, int backend) noexcept nogil:
    return softmax(x, NULL, y, outer, length, inner, logarithm, backend, 8)


cdef int softmax_backward_f32(const float* x, const float* dy, float* dx, Py_ssize_t outer, Py_ssize_t length,
                              Py_ssize_t inner, bint logarithm, int backend) noexcept nogil:
    return softmax(x, dy, dx, outer, length, inner, logarithm, backend, 4) if dy else STATUS_NULL_POINTER


cdef int softmax_backward_f64(const double* x, const double* dy, double* dx, Py_ssize_t outer, Py_ssize_t length,
                              Py_ssize_t inner, bint logarithm, int backend) noexcept nogil:
    return softmax(x, dy, dx, outer, length, inner, logarithm, backend, 8) if dy else STATUS_NULL_POINTER
