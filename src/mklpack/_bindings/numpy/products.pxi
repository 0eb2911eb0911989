# Packed matrices, their products, and the gradients of a dense layer.

@cython.auto_pickle(False)
cdef class Packed:
    """Owns one packed matrix, whose values never change. Whoever computes with it holds a reference."""

    def __cinit__(self, Backend backend not None, cnp.ndarray b not None, bint transposed):
        cdef Size k = b.shape[<int>transposed], units = b.shape[1 - <int>transposed]
        cdef c.Threads threads = own_threads(False)
        cdef int status
        self.matrix = c.mp_matrix(backend.backend, rows_of(b), transposed, k, units, 1)
        with nogil:
            status = c.mp_matrix_pack(&self.matrix, &threads)
        check_status(status, f"to pack a ({k}, {units}) weight")

    def __dealloc__(self):
        c.mp_matrix_free(&self.matrix)

    @property
    def nbytes(self):
        return self.matrix.blocks * self.matrix.block_bytes


cdef int run_product(Packed packed, Size rows, c.Rows a, c.Rows z, c.Rows y, bint accumulate, cnp.ndarray bias,
                     activation) except -1:
    cdef c.Dense product = c.Dense(rows, a, z, y, data_of(bias), c.Activation(c.ACT_IDENTITY, 0, 0), accumulate, False)
    cdef c.Threads threads = own_threads(True)
    cdef int status
    if activation is not None:
        product.activation = activation_of(activation)
    product.descending = packed.descending = not packed.descending
    with nogil:
        status = c.mp_multiply(&packed.matrix, &product, &threads)
    return check_status(status, "to quantise the input")


def matmul(Packed packed not None, cnp.ndarray a not None, cnp.ndarray out not None, *, bint accumulate=False,
           cnp.ndarray bias=None, activation=None, cnp.ndarray activated=None):
    """out = a @ packed, plus out or a bias. An activation of that goes to `activated`, or else replaces it."""
    run_product(packed, a.shape[0], rows_of(a), rows_of(out), rows_of(out if activated is None else activated),
                accumulate, bias, activation)


def try_matmul(Packed packed not None, a, out, cnp.ndarray bias=None, activation=None):
    """activation(a @ packed + bias). It takes anything, and gives None unless a and out are fit as they are."""
    cdef const c.Matrix* w = &packed.matrix
    cdef Size item = w.backend.kernels.itemsize
    cdef cnp.npy_intp[3] shape
    if not is_plain(a, item):
        return None
    cdef int ndim = cnp.PyArray_NDIM(a)
    if not (1 <= ndim <= 3 and cnp.PyArray_SIZE(a) and cnp.PyArray_DIM(a, ndim - 1) == w.k):
        return None
    memcpy(shape, cnp.PyArray_DIMS(a), ndim * sizeof(cnp.npy_intp))
    shape[ndim - 1] = w.units
    if out is None:
        out = new_array(ndim, shape, cnp.PyArray_TYPE(a))
    elif not (is_plain(out, item) and cnp.PyArray_ISWRITEABLE(out) and cnp.PyArray_NDIM(out) == ndim
              and cnp.PyArray_CompareLists(cnp.PyArray_DIMS(out), shape, ndim) and apart(a, out)):
        return None
    cdef c.Rows y = c.dense(data_of(out), w.units * item)
    run_product(packed, cnp.PyArray_SIZE(a) // w.k, c.dense(data_of(a), w.k * item), y, y, False, bias, activation)
    return out


def dense_gradients(Backend backend not None, cnp.ndarray dz not None, cnp.ndarray x not None,
                    cnp.ndarray weight not None, cnp.ndarray bias):
    """weight = dz.T @ x, and bias = dz.sum(axis=0). Both are contiguous."""
    cdef c.Rows left = rows_of(dz), right = rows_of(x)
    cdef Size rows = dz.shape[0], m = dz.shape[1], n = x.shape[1]
    cdef void* dweight = data_of(weight)
    cdef void* dbias = data_of(bias)
    cdef c.Threads threads = own_threads(True)
    cdef int status
    with nogil:
        status = c.mp_dense_gradients(&backend.backend, rows, m, n, left, right, dweight, dbias, &threads)
    check_status(status, "for a weight's gradient")
