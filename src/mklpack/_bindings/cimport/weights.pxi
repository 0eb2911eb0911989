# Packed weights.

cdef struct Weight:
    core.WeightMatrix weights


cdef Weight* pack(const void* b, Size k, Size m, Size ldb, bint transpose, int backend, Size itemsize) noexcept nogil:
    cdef Extent source = matrix(b, m if transpose else k, k if transpose else m, ldb, itemsize)
    cdef core.Backend found
    cdef core.Threads threads = engine.own_threads(False)
    if check(source) or find_backend(&found, backend, itemsize):
        return NULL
    cdef Weight* w = <Weight*>calloc(1, sizeof(Weight))
    if not w:
        return NULL
    w.weights = core.mp_weight_matrix(found, rows_in(source), transpose != 0, k, m)
    if core.mp_weight_matrix_pack(&w.weights, &threads):
        free(w)
        return NULL
    return w


cdef Weight* weight_pack_f32(const float* b, Py_ssize_t k, Py_ssize_t m, Py_ssize_t ldb, bint transpose,
                             int backend) noexcept nogil:
    return pack(b, k, m, ldb, transpose, backend, 4)


cdef Weight* weight_pack_f64(const double* b, Py_ssize_t k, Py_ssize_t m, Py_ssize_t ldb, bint transpose,
                             int backend) noexcept nogil:
    return pack(b, k, m, ldb, transpose, backend, 8)


cdef int matmul(const Weight* w, const void* a, Size rows, Size lda, void* c, Size ldc, bint accumulate,
                Size itemsize) noexcept nogil:
    if not w:
        return STATUS_NULL_POINTER
    cdef const core.Matrix* weight = &w.weights.matrix
    if weight.backend.kernels.itemsize != itemsize:
        return STATUS_WRONG_DTYPE
    cdef Extent left = matrix(a, rows, weight.k, lda, itemsize), out = matrix(c, rows, weight.units, ldc, itemsize)
    cdef int status = check(left) or check(out)
    if status:
        return status
    if overlap(left, out):
        return STATUS_OVERLAP
    cdef core.Threads threads = engine.own_threads(False)
    cdef core.DenseCall call = core.DenseCall(rows, rows_in(left), rows_in(out), dense(NULL, 0), NULL,
                                              Activation(ACT_IDENTITY, 0, 0), accumulate != 0)
    return status_of(core.mp_dense_forward(&w.weights, &call, &threads))


cdef int weight_matmul_f32(const Weight* w, const float* a, Py_ssize_t rows, Py_ssize_t lda,
                           float* c, Py_ssize_t ldc, bint accumulate) noexcept nogil:
    return matmul(w, a, rows, lda, c, ldc, accumulate, 4)


cdef int weight_matmul_f64(const Weight* w, const double* a, Py_ssize_t rows, Py_ssize_t lda,
                           double* c, Py_ssize_t ldc, bint accumulate) noexcept nogil:
    return matmul(w, a, rows, lda, c, ldc, accumulate, 8)


cdef void weight_free(Weight* w) noexcept nogil:
    if w:
        core.mp_weight_matrix_free(&w.weights)
        free(w)
