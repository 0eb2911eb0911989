# nn.Linear. `weights` are a matrix and perhaps a bias, and `activation` is a (kind, alpha, beta) tuple or None.

cdef object is_tracing = torch._C._is_tracing


def reason_to_leave_linear(x, weight, bint frozen, precision, raw, bint saves_more):
    """Why the engine's rule leaves a call to PyTorch. None if it does not, or if the call is not a usual one."""
    cdef Placement rows, matrix
    if not describe_tensor and is_tracing():  # which would record the shapes
        return None
    if not (locate(x, &rows) and locate(weight, &matrix)) or matrix.axes != 2:
        return None
    if not frozen and default_backend() == c.MP_MKL:
        return "PyTorch makes the same call to MKL"
    cdef c.WorthQuestion question = question_about(c.MP_DENSE, count_rows(&rows), matrix.shape[0])
    question.inputs, question.live, question.saves_more = matrix.shape[1], not frozen, saves_more
    question.training = is_grad_enabled() and (weight.requires_grad or x.requires_grad)
    cdef c.PrecisionQuestion asked
    if precision is not None:
        asked = c.PrecisionQuestion(c.MP_DENSE, PRECISIONS[precision], question.inputs, question.outputs,
                                    raw is not False, False, NULL)
        question.precision = c.mp_choose_precision(&asked).precision
    cdef const char* reason = c.mp_reason_to_leave(&question)
    return reason.decode("ascii") if reason else None


cdef c.WeightMatrix live_matrix(weight, dtype, int precision, list copies) except *:
    cdef Placement placement
    cdef Size itemsize = itemsize_of(dtype)
    cdef char* values = dense_address(weight, dtype, None, copies)
    if not locate(weight, &placement) or placement.axes != 2:
        raise Unfit
    cdef Size outputs = placement.shape[0], inputs = placement.shape[1]
    cdef c.Backend backend = c.mp_backend(default_backend(), itemsize, precision)
    backend.math = NULL  # as in own_kernels
    return c.mp_weight_matrix(backend, c.dense(values, inputs * itemsize), True, inputs, outputs)


cdef linear_forward(const c.WeightMatrix* weights, const void* bias, dtype, x, activation):
    cdef list copies = []
    cdef Size axis, inputs = weights.matrix.k, outputs = weights.matrix.units
    cdef Placement placement
    if not locate(x, &placement):
        raise unfit(x)
    if not placement.axes or placement.shape[placement.axes - 1] != inputs:
        raise Unfit
    cdef c.DenseCall call
    memset(&call, 0, sizeof(call))
    call.rows, call.x = count_rows(&placement), as_rows(x, dtype, inputs, copies)
    placement.shape[placement.axes - 1] = outputs
    y = new_output(x, tuple([placement.shape[axis] for axis in range(placement.axes)]))
    call.y = c.dense(<char*><size_t>y.data_ptr(), outputs * itemsize_of(dtype))
    call.bias, call.activation = bias, activation_of(activation)
    cdef c.Threads threads = threads_for_call(True)
    cdef int status
    with nogil:
        status = c.mp_dense_forward(weights, &call, &threads)
    check_status(status, "for a Linear's scratch")
    return y


@cython.final
@cython.auto_pickle(False)
cdef class LiveLinear:
    """It keeps nothing of the weights: only the order in which the last call read them, which changes no result."""

    cdef bint descending

    def forward(self, x, list weights not None, activation=None):
        cdef list copies = []
        dtype = dtype_of(x)
        cdef c.WeightMatrix matrix = live_matrix(weights[0], dtype, c.MP_FULL, copies)
        cdef char* bias = NULL
        if len(weights) > 1:
            bias = dense_address(weights[1], dtype, (matrix.matrix.units,), copies)
        matrix.descending = self.descending = not self.descending
        return linear_forward(&matrix, bias, dtype, x, activation)


@cython.final
@cython.auto_pickle(False)
cdef class PackedLinear:
    """The weights are not read again."""

    cdef c.WeightMatrix matrix
    cdef Memory bias
    cdef object dtype

    def __cinit__(self, list weights not None, precision):
        cdef list copies = []
        self.dtype = dtype_of(weights[0])
        self.matrix = live_matrix(weights[0], self.dtype, PRECISIONS[precision], copies)
        cdef Size outputs = self.matrix.matrix.units, itemsize = itemsize_of(self.dtype)
        if len(weights) > 1:
            self.bias = Memory(outputs * itemsize)
            memcpy(self.bias.data, dense_address(weights[1], self.dtype, (outputs,), copies), outputs * itemsize)
        cdef c.Threads threads = threads_for_call(False)
        cdef int status
        with nogil:
            status = c.mp_weight_matrix_pack(&self.matrix, &threads)
        check_status(status, f"to pack a ({outputs}, {self.matrix.matrix.k}) weight")

    def __dealloc__(self):
        c.mp_weight_matrix_free(&self.matrix)

    def forward(self, x, activation=None):
        return linear_forward(&self.matrix, NULL if self.bias is None else self.bias.data, self.dtype, x, activation)


def linear_backward(dy, x, weight, Size inputs, bint wants_bias):
    """The gradients of x, the weight and the bias. The first is None without `weight`, and the second without x."""
    cdef list copies = []
    dtype = dtype_of(dy)
    cdef tuple shape = shape_of(dy)
    cdef Size itemsize = itemsize_of(dtype), outputs = shape[-1]
    cdef c.Backend backend = c.mp_backend(default_backend(), itemsize, c.MP_FULL)
    cdef c.WeightMatrix matrix = c.mp_weight_matrix(backend, c.dense(NULL, 0), True, inputs, outputs)
    cdef c.DenseGradients call
    memset(&call, 0, sizeof(call))
    shape = shape[:-1]
    call.rows, call.dy = product_of(shape), as_rows(dy, dtype, outputs, copies)
    dx = dweight = dbias = None
    if weight is not None:
        if not has_shape(weight, (outputs, inputs)):
            raise Unfit
        matrix = live_matrix(weight, dtype, c.MP_FULL, copies)
        dx = new_output(dy, shape + (inputs,))
        call.dx = c.dense(address(dx), inputs * itemsize)
    if x is not None:
        if not has_shape(x, shape + (inputs,)):
            raise Unfit
        call.x = as_rows(x, dtype, inputs, copies)
        dweight = new_output(dy, (outputs, inputs))
        call.dweight = address(dweight)
    if wants_bias:
        dbias = new_like(dy, (outputs,))
        call.dbias = address(dbias)
    cdef c.Threads threads = threads_for_call(True)
    cdef int status
    with nogil:
        status = c.mp_dense_backward(&matrix, &call, &threads)
    check_status(status, "for a Linear's gradients")
    return dx, dweight, dbias
