# Batch norm and its gradients.

cdef inline Norm describe(Size outer, Size channels, Size inner, const void* weight, const void* bias,
                          const double* mean, const double* var, double eps, bint batch_statistics) noexcept nogil:
    return Norm(NULL, outer, channels, inner, eps, weight, bias, Activation(ACT_IDENTITY, 0, 0),
                <double*>mean, <double*>var, batch_statistics != 0)


cdef int check_norm(const Norm* n, Extent x) noexcept nogil:
    cdef int status = check(x) or check(vector(n.mean, n.channels, 8)) or check(vector(n.var, n.channels, 8))
    if status:
        return status
    if n.batch_statistics and n.outer == 1 and n.inner == 1:
        return STATUS_BAD_SIZE
    return STATUS_OK if isfinite(n.eps) and n.eps >= 0 else STATUS_BAD_ARGUMENT


cdef int normalize(Norm n, const void* x, void* y, int backend, Size itemsize) noexcept nogil:
    cdef Size count = volume(n.outer, n.channels, n.inner)
    cdef core.Backend found
    cdef int status = (check_norm(&n, vector(x, count, itemsize)) or check(vector(y, count, itemsize))
                       or find(&found, backend, itemsize))
    if status:
        return status
    cdef Extent[6] arrays = [
        vector(y, count, itemsize), vector(n.mean, n.channels, 8), vector(n.var, n.channels, 8),
        vector(x, 0 if x == y else count, itemsize), vector(n.weight, n.channels, itemsize),
        vector(n.bias, n.channels, itemsize),
    ]
    if clashes(arrays, 6, 3 if n.batch_statistics else 1):
        return STATUS_OVERLAP
    n.backend = &found
    return STATUS_NO_MEMORY if n.channels and pointwise.norm_forward(&n, x, y, NULL, False) else STATUS_OK


cdef int batch_norm_f32(const float* x, float* y, Py_ssize_t outer, Py_ssize_t channels, Py_ssize_t inner,
                        const float* weight, const float* bias, const double* mean, const double* var,
                        double eps, int backend) noexcept nogil:
    return normalize(describe(outer, channels, inner, weight, bias, mean, var, eps, False), x, y, backend, 4)


cdef int batch_norm_f64(const double* x, double* y, Py_ssize_t outer, Py_ssize_t channels, Py_ssize_t inner,
                        const double* weight, const double* bias, const double* mean, const double* var,
                        double eps, int backend) noexcept nogil:
    return normalize(describe(outer, channels, inner, weight, bias, mean, var, eps, False), x, y, backend, 8)


cdef int batch_norm_forward_f32(const float* x, float* y, Py_ssize_t outer, Py_ssize_t channels, Py_ssize_t inner,
                                const float* weight, const float* bias, double* mean, double* var,
                                double eps, int backend) noexcept nogil:
    return normalize(describe(outer, channels, inner, weight, bias, mean, var, eps, True), x, y, backend, 4)


cdef int batch_norm_forward_f64(const double* x, double* y, Py_ssize_t outer, Py_ssize_t channels, Py_ssize_t inner,
                                const double* weight, const double* bias, double* mean, double* var,
                                double eps, int backend) noexcept nogil:
    return normalize(describe(outer, channels, inner, weight, bias, mean, var, eps, True), x, y, backend, 8)


cdef int norm_gradients(Norm n, const void* x, const void* dy, void* dx, void* dweight, void* dbias, int backend,
                        Size itemsize) noexcept nogil:
    cdef Size count = volume(n.outer, n.channels, n.inner)
    cdef core.Backend found
    cdef int status = (check_norm(&n, vector(x, count, itemsize)) or check(vector(dy, count, itemsize))
                       or find(&found, backend, itemsize))
    if status:
        return status
    cdef Extent[8] arrays = [
        vector(dx, count, itemsize), vector(dweight, n.channels, itemsize), vector(dbias, n.channels, itemsize),
        vector(x, count, itemsize), vector(dy, count, itemsize), vector(n.weight, n.channels, itemsize),
        vector(n.mean, n.channels, 8), vector(n.var, n.channels, 8),
    ]
    if clashes(arrays, 8, 3):
        return STATUS_OVERLAP
    n.backend = &found
    return status_of(n.channels and pointwise.norm_backward(&n, x, dy, dx, dweight, dbias, False))


cdef int batch_norm_backward_f32(const float* x, const float* dy, float* dx, Py_ssize_t outer, Py_ssize_t channels,
                                 Py_ssize_t inner, const float* weight, float* dweight, float* dbias,
                                 const double* mean, const double* var, double eps, bint batch_statistics,
                                 int backend) noexcept nogil:
    return norm_gradients(describe(outer, channels, inner, weight, NULL, mean, var, eps, batch_statistics),
                          x, dy, dx, dweight, dbias, backend, 4)


cdef int batch_norm_backward_f64(const double* x, const double* dy, double* dx, Py_ssize_t outer, Py_ssize_t channels,
                                 Py_ssize_t inner, const double* weight, double* dweight, double* dbias,
                                 const double* mean, const double* var, double eps, bint batch_statistics,
                                 int backend) noexcept nogil:
    return norm_gradients(describe(outer, channels, inner, weight, NULL, mean, var, eps, batch_statistics),
                          x, dy, dx, dweight, dbias, backend, 8)
