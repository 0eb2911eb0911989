# Packed weights.

# What a Weight* points to. Cython does not let a struct hold another of the same name.
cdef struct Held:
    packing.Weight packed
    int backwards  # the order of the last product; it changes no result

cdef enum:
    TURNING_BYTES = 256 * 1024  # a smaller weight stays in cache whichever way it is walked


cdef Weight* pack(const void* b, Size k, Size m, Size ldb, bint transpose, int backend, Size itemsize) noexcept nogil:
    cdef Extent source = matrix(b, m if transpose else k, k if transpose else m, ldb, itemsize)
    cdef core.Backend found
    cdef Team team
    if check(source) or find(&found, backend, itemsize):
        return NULL
    cdef Held* w = <Held*>calloc(1, sizeof(Held))
    if not w:
        return NULL
    team_begin(&team, 16.0 * k * m, 0)
    if not packing.pack_weight(&w.packed, found, rows_in(source), transpose != 0, k, m, 1, &team):
        free(w)
        w = NULL
    team_end(&team)
    return <Weight*>w


cdef Weight* weight_pack_f32(const float* b, Py_ssize_t k, Py_ssize_t m, Py_ssize_t ldb, bint transpose,
                             int backend) noexcept nogil:
    return pack(b, k, m, ldb, transpose, backend, 4)


cdef Weight* weight_pack_f64(const double* b, Py_ssize_t k, Py_ssize_t m, Py_ssize_t ldb, bint transpose,
                             int backend) noexcept nogil:
    return pack(b, k, m, ldb, transpose, backend, 8)


cdef int matmul(Held* w, const void* a, Size rows, Size lda, void* c, Size ldc, bint accumulate,
                Size itemsize) noexcept nogil:
    if not w:
        return STATUS_NULL_POINTER
    cdef const packing.Weight* weight = &w.packed
    if weight.backend.kernels.itemsize != itemsize:
        return STATUS_WRONG_DTYPE
    cdef Extent left = matrix(a, rows, weight.k, lda, itemsize), out = matrix(c, rows, weight.units, ldc, itemsize)
    cdef int status = check(left) or check(out)
    if status:
        return status
    if overlap(left, out):
        return STATUS_OVERLAP
    cdef packing.Multiply product = packing.Multiply(
        weight, rows, rows_in(left), rows_in(out), NULL, accumulate != 0, False, NULL, NULL, NULL)
    # Alternate calls walk the weight in opposite orders, and so begin with what the cache still holds.
    if weight.k * weight.units * itemsize >= TURNING_BYTES:
        product.backwards = not atomic_load(&w.backwards, RELAXED)
        atomic_store(&w.backwards, product.backwards, RELAXED)
    cdef Team team
    team_begin(&team, packing.multiply_work(weight, rows), 0)
    packing.multiply(&team, &product)
    team_end(&team)
    return STATUS_OK


cdef int weight_matmul_f32(const Weight* w, const float* a, Py_ssize_t rows, Py_ssize_t lda,
                           float* c, Py_ssize_t ldc, bint accumulate) noexcept nogil:
    return matmul(<Held*>w, a, rows, lda, c, ldc, accumulate, 4)


cdef int weight_matmul_f64(const Weight* w, const double* a, Py_ssize_t rows, Py_ssize_t lda,
                           double* c, Py_ssize_t ldc, bint accumulate) noexcept nogil:
    return matmul(<Held*>w, a, rows, lda, c, ldc, accumulate, 8)


cdef void weight_free(Weight* w) noexcept nogil:
    if w:
        packing.free_weight(&(<Held*>w).packed)
        free(w)
