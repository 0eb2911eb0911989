# Batch norm and its gradients.

cdef struct Norm:
    core.NormDescription description  # but for its backend
    core.NormStatistics statistics


cdef inline Norm describe(Size outer, Size channels, Size inner, const void* weight, const void* bias,
                          const double* mean, const double* var, double eps, bint batch_statistics) noexcept nogil:
    cdef Norm norm
    cdef core.NormDescription* n = &norm.description
    n.outer, n.channels, n.inner, n.eps = outer, channels, inner, eps
    n.weight, n.bias, n.activation = weight, bias, Activation(ACT_IDENTITY, 0, 0)
    norm.statistics = core.NormStatistics(<double*>mean, <double*>var, batch_statistics != 0)
    return norm


cdef int check_norm(const core.NormDescription* n, const core.NormStatistics* s, Extent x) noexcept nogil:
    cdef int status = check(x) or check(vector(s.mean, n.channels, 8)) or check(vector(s.var, n.channels, 8))
    if status:
        return status
    if s.of_batch and n.outer == 1 and n.inner == 1:
        return STATUS_BAD_SIZE
    return STATUS_OK if isfinite(n.eps) and n.eps >= 0 else STATUS_BAD_ARGUMENT


cdef int normalize(Norm norm, const void* x, void* y, int backend, Size itemsize) noexcept nogil:
    cdef core.NormDescription* n = &norm.description
    cdef core.NormStatistics* s = &norm.statistics
    cdef Size count = volume(n.outer, n.channels, n.inner)
    cdef int status = (check_norm(n, s, vector(x, count, itemsize)) or check(vector(y, count, itemsize))
                       or find_backend(&n.backend, backend, itemsize))
    if status:
        return status
    cdef Extent[6] arrays = [
        vector(y, count, itemsize), vector(s.mean, n.channels, 8), vector(s.var, n.channels, 8),
        vector(x, 0 if x == y else count, itemsize), vector(n.weight, n.channels, itemsize),
        vector(n.bias, n.channels, itemsize),
    ]
    if clashes(arrays, 6, 3 if s.of_batch else 1):
        return STATUS_OVERLAP
    cdef core.Threads threads = engine.own_threads(False)
    return status_of(core.mp_batch_norm_forward(n, s, x, y, NULL, &threads))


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


cdef int norm_gradients(Norm norm, const void* x, const void* dy, void* dx, void* dweight, void* dbias, int backend,
                        Size itemsize) noexcept nogil:
    cdef core.NormDescription* n = &norm.description
    cdef core.NormStatistics* s = &norm.statistics
    cdef Size count = volume(n.outer, n.channels, n.inner)
    cdef int status = (check_norm(n, s, vector(x, count, itemsize)) or check(vector(dy, count, itemsize))
                       or find_backend(&n.backend, backend, itemsize))
    if status:
        return status
    cdef Extent[8] arrays = [
        vector(dx, count, itemsize), vector(dweight, n.channels, itemsize), vector(dbias, n.channels, itemsize),
        vector(x, count, itemsize), vector(dy, count, itemsize), vector(n.weight, n.channels, itemsize),
        vector(s.mean, n.channels, 8), vector(s.var, n.channels, 8),
    ]
    if clashes(arrays, 8, 3):
        return STATUS_OVERLAP
    cdef core.Threads threads = engine.own_threads(False)
    return status_of(core.mp_batch_norm_backward(n, s, x, dy, dx, dweight, dbias, &threads))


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
