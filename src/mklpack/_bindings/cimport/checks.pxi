# The statuses, and the checks that every caller's array passes.

cdef const char* status_message(int status) noexcept nogil:
    if status == STATUS_OK:
        return "success"
    if status == STATUS_NULL_POINTER:
        return "a handle or a required array is NULL"
    if status == STATUS_BAD_SIZE:
        return "a size is negative or impossibly large, or batch statistics have one value per channel"
    if status == STATUS_BAD_STRIDE:
        return "a stride is shorter than its row, or impossibly large"
    if status == STATUS_WRONG_DTYPE:
        return "the handle holds the other element type"
    if status == STATUS_BAD_ARGUMENT:
        return "a backend, an activation, eps, a row or a length is out of range, or the layer cannot do this"
    if status == STATUS_OVERLAP:
        return "a result overlaps another array"
    if status == STATUS_BUSY:
        return "the stream is in use by another thread, or was when this process was forked"
    if status == STATUS_NO_MKL:
        return "the mkl backend is not available; mklpack.info() says why"
    if status == STATUS_NO_MEMORY:
        return "out of memory"
    return "unknown status"


cdef inline int check(Extent array) noexcept nogil:
    if not array.data:
        return STATUS_NULL_POINTER
    if not is_possible(array.rows, array.columns, array.itemsize):
        return STATUS_BAD_SIZE
    if array.stride < array.columns or not is_possible(array.rows, array.stride, array.itemsize):
        return STATUS_BAD_STRIDE
    return STATUS_OK


cdef inline int status_of(int engine_status) noexcept nogil:
    """Nothing stops a call that comes this way."""
    return STATUS_NO_MEMORY if engine_status else STATUS_OK


cdef inline core.Series series_in(Extent array, Size count, Size direction) noexcept nogil:
    """Time-major, for `count` sequences. The second direction is `direction` elements into a row."""
    cdef Size stride = array.stride * array.itemsize
    return core.Series(<char*>array.data, count * stride, stride, direction * array.itemsize)


cdef int report_sizes(Py_ssize_t** results, const Py_ssize_t* sizes, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        if results[i]:
            results[i][0] = sizes[i]
    return STATUS_OK


cdef engine.PackedStack packed_stack_of(object layer):
    if not isinstance(layer, Recurrent):
        raise TypeError(f"layer must be an mklpack RNN, LSTM or GRU, got {type(layer).__name__}")
    layer._require_plain_calls("the Cython interface")
    return layer._current().packed


cdef inline Rows rows_in(Extent array) noexcept nogil:
    return dense(array.data, array.stride * array.itemsize)


cdef inline Size volume(Size outer, Size middle, Size inner) noexcept nogil:
    """The elements in an array of three axes, or -1 if there can be no such array."""
    return outer * middle * inner if is_possible(outer, middle, inner) else -1
