# The dense operator, on packed weights.

@cython.auto_pickle(False)
cdef class PackedMatrix:
    """A packed copy of `values`, which must never change. They are (outputs, inputs) if `transposed`."""

    cdef c.WeightMatrix weights
    cdef readonly cnp.ndarray values

    def __cinit__(self, Backend backend not None, cnp.ndarray values not None, bint transposed):
        cdef Size inputs = values.shape[<int>transposed], outputs = values.shape[1 - <int>transposed]
        cdef c.Threads threads = own_threads(False)
        cdef int status
        self.values, self.weights = values, c.mp_weight_matrix(
            backend.backend, rows_of(values), transposed, inputs, outputs)
        with nogil:
            status = c.mp_weight_matrix_pack(&self.weights, &threads)
        check_status(status, f"to pack a ({inputs}, {outputs}) weight")

    def __dealloc__(self):
        c.mp_weight_matrix_free(&self.weights)

    @property
    def nbytes(self):
        return c.mp_weight_matrix_bytes(&self.weights)

    cdef int run(self, c.DenseCall call) except -1:
        cdef c.Threads threads = own_threads(True)
        cdef int status
        with nogil:
            status = c.mp_dense_forward(&self.weights, &call, &threads)
        return check_status(status, "to quantise the input")

    def forward(self, cnp.ndarray x not None, cnp.ndarray y not None, cnp.ndarray bias=None, activation=None, *,
                cnp.ndarray z=None, bint accumulate=False):
        """y = activation(x @ weights + bias), on matrices. `z` gets what the activation took."""
        self.run(c.DenseCall(x.shape[0], rows_of(x), rows_of(y), rows_of(z), data_of(bias), activation_of(activation),
                             accumulate))

    def try_forward(self, x, out, cnp.ndarray bias=None, activation=None):
        """As `forward`, over x's last axis. It takes anything, and gives None unless x and out are fit as they are."""
        cdef const c.Matrix* w = &self.weights.matrix
        cdef Size item = w.backend.kernels.itemsize
        cdef cnp.npy_intp[3] shape
        if not is_plain(x, item):
            return None
        cdef int ndim = cnp.PyArray_NDIM(x)
        if not (1 <= ndim <= 3 and cnp.PyArray_SIZE(x) and cnp.PyArray_DIM(x, ndim - 1) == w.k):
            return None
        memcpy(shape, cnp.PyArray_DIMS(x), ndim * sizeof(cnp.npy_intp))
        shape[ndim - 1] = w.units
        if out is None:
            out = new_array(ndim, shape, cnp.PyArray_TYPE(x))
        elif not (is_plain(out, item) and cnp.PyArray_ISWRITEABLE(out) and cnp.PyArray_NDIM(out) == ndim
                  and cnp.PyArray_CompareLists(cnp.PyArray_DIMS(out), shape, ndim) and apart(x, out)):
            return None
        self.run(c.DenseCall(cnp.PyArray_SIZE(x) // w.k, c.dense(data_of(x), w.k * item),
                             c.dense(data_of(out), w.units * item), c.dense(NULL, 0), data_of(bias),
                             activation_of(activation), False))
        return out

    def backward(self, cnp.ndarray x not None, cnp.ndarray z, activation, cnp.ndarray dy not None, cnp.ndarray dx,
                 cnp.ndarray dweight, cnp.ndarray dbias):
        """Fills those of the last three that are not None."""
        cdef c.DenseGradients call = c.DenseGradients(
            x.shape[0], rows_of(x), rows_of(z), rows_of(dy), rows_of(dx), activation_of(activation), data_of(dweight),
            data_of(dbias))
        cdef c.Threads threads = own_threads(True)
        cdef int status
        with nogil:
            status = c.mp_dense_backward(&self.weights, &call, &threads)
        check_status(status, "for the gradients of a Linear")
