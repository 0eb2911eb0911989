# The product of a frozen nn.Linear.

@cython.final
@cython.auto_pickle(False)
cdef class PackedLinear:
    """`weights` are a matrix and perhaps a bias, of the backend's element type. Neither is read again."""

    cdef c.Matrix matrix
    cdef Memory bias
    cdef object dtype
    cdef Size itemsize
    cdef bint descending  # the order of the last product; it changes no result

    def __cinit__(self, Backend backend not None, list weights not None):
        cdef list copies = []
        cdef tuple shape = shape_of(weights[0])
        if len(shape) != 2:
            raise Unfit
        cdef Size units = shape[0], k = shape[1]
        self.dtype, self.itemsize = dtype_of(weights[0]), backend.backend.kernels.itemsize
        cdef char* values = dense_address(weights[0], self.dtype, self.itemsize, shape, copies)
        if len(weights) > 1:
            self.bias = Memory(units * self.itemsize)
            memcpy(self.bias.data, dense_address(weights[1], self.dtype, self.itemsize, (units,), copies),
                   units * self.itemsize)
        cdef c.Threads threads = threads_for_call(False)
        cdef int status
        self.matrix = c.mp_matrix(backend.backend, c.dense(values, k * self.itemsize), True, k, units, 1)
        with nogil:
            status = c.mp_matrix_pack(&self.matrix, &threads)
        check_status(status, f"to pack a ({units}, {k}) weight")

    def __dealloc__(self):
        c.mp_matrix_free(&self.matrix)

    def forward(self, x):
        cdef list copies = []
        cdef tuple shape = shape_of(x)
        if not shape or shape[-1] != self.matrix.k:
            raise Unfit
        cdef c.Dense dense
        memset(&dense, 0, sizeof(dense))
        dense.rows = 1
        for size in shape[:-1]:
            dense.rows *= <Size>size
        dense.a = c.dense(dense_address(x, self.dtype, self.itemsize, None, copies), self.matrix.k * self.itemsize)
        y = new_like(x, shape[:-1] + (self.matrix.units,))
        dense.c = c.dense(address(y), self.matrix.units * self.itemsize)
        if self.bias is not None:
            dense.bias = self.bias.data
        dense.descending = self.descending = not self.descending
        cdef c.Threads threads = threads_for_call(True)
        cdef int status
        with nogil:
            status = c.mp_multiply(&self.matrix, &dense, &threads)
        check_status(status, "to quantise the input")
        return y
