# Streams, which have all their memory from the start.

cdef struct Stream:
    core.RecurrentStream running
    PyObject* owner  # of the weights
    const core.RecurrentWeights* weights
    char* spare_input  # room for one step's x, should y overlap it


cdef Stream* stream_new(object layer, Py_ssize_t batch) except NULL:
    cdef engine.PackedStack packed = packed_stack_of(layer)
    check_streamable(layer, batch)
    cdef size_t size = sizeof(Stream) + batch * packed.stack.sizes.inputs * packed.stack.sizes.itemsize
    cdef Stream* s = <Stream*>core.mp_block_new(size, False)
    if s:
        memset(s, 0, size)  # so that no call meets a fresh page
    if not s or core.mp_stream_open(&s.running, packed.weights, batch, True):
        core.mp_block_free(s)
        raise MemoryError(f"no memory for a stream of {batch} sequences")
    Py_INCREF(packed)
    s.owner, s.weights, s.spare_input = <PyObject*>packed, packed.weights, <char*>(s + 1)
    return s


cdef void let_go(PyObject* owner) noexcept with gil:
    Py_XDECREF(owner)


cdef void stream_free(Stream* s) noexcept nogil:
    if not s:
        return
    if Py_IsInitialized():  # a C++ destructor may come after the interpreter has gone
        let_go(s.owner)
    core.mp_stream_close(&s.running)
    core.mp_block_free(s)


cdef int stream_shape(const Stream* s, Py_ssize_t* layers, Py_ssize_t* batch, Py_ssize_t* inputs,
                      Py_ssize_t* outputs, Py_ssize_t* cells) noexcept nogil:
    if not s:
        return STATUS_NULL_POINTER
    cdef (Py_ssize_t*)[5] results = [layers, batch, inputs, outputs, cells]
    cdef const core.Sizes* row = &s.running.sizes
    cdef Py_ssize_t[5] sizes = [row.layers, s.running.count, row.inputs, row.outputs, row.cells]
    return report_sizes(results, sizes, 5)


cdef inline int check_stream(const Stream* s, Size itemsize) noexcept nogil:
    if not s:
        return STATUS_NULL_POINTER
    return STATUS_OK if s.running.sizes.itemsize == itemsize else STATUS_WRONG_DTYPE


cdef int run(Stream* s, const void* x, Size steps, Size ldx, void* y, Size ldy, Size itemsize) noexcept nogil:
    cdef int status = check_stream(s, itemsize)
    if status:
        return status
    cdef Size row, batch = s.running.count, inputs = s.running.sizes.inputs, rows = volume(steps, batch, 1)
    cdef Extent source = matrix(x, rows, inputs, ldx, itemsize)
    cdef Extent out = matrix(y, rows, s.running.sizes.outputs, ldy, itemsize)
    status = check(source) or check(out)
    if status:
        return status
    if steps > 1 and overlap(source, out):
        return STATUS_OVERLAP
    if core.mp_stream_enter(&s.running, False):
        return STATUS_BUSY
    if overlap(source, out):
        for row in range(rows):
            memcpy(s.spare_input + row * inputs * itemsize, submatrix(rows_in(source), row, 0).data, inputs * itemsize)
        source = matrix(s.spare_input, rows, inputs, inputs, itemsize)
    cdef core.Threads alone = core.Threads(1, NULL, NULL)
    cdef core.RecurrentCall call
    core.start_forward(&call, batch, steps)
    call.x, call.y = series_in(source, batch, 0), series_in(out, batch, 0)
    core.mp_stream_run(&s.running, s.weights, &call, &alone)
    core.mp_stream_leave(&s.running)
    return STATUS_OK


cdef int stream_step_f32(Stream* s, const float* x, Py_ssize_t ldx, float* y, Py_ssize_t ldy) noexcept nogil:
    return run(s, x, 1, ldx, y, ldy, 4)


cdef int stream_step_f64(Stream* s, const double* x, Py_ssize_t ldx, double* y, Py_ssize_t ldy) noexcept nogil:
    return run(s, x, 1, ldx, y, ldy, 8)


cdef int stream_run_f32(Stream* s, const float* x, Py_ssize_t steps, Py_ssize_t ldx,
                        float* y, Py_ssize_t ldy) noexcept nogil:
    return run(s, x, steps, ldx, y, ldy, 4)


cdef int stream_run_f64(Stream* s, const double* x, Py_ssize_t steps, Py_ssize_t ldx,
                        double* y, Py_ssize_t ldy) noexcept nogil:
    return run(s, x, steps, ldx, y, ldy, 8)


cdef int write_state(Stream* s, const Size* row, const void* h, const void* c) noexcept nogil:
    """To one row, or with NULL to all."""
    if core.mp_stream_enter(&s.running, row == NULL):
        return STATUS_BUSY
    core.mp_stream_write(&s.running, row, 1 if row else s.running.count, h, c)
    core.mp_stream_leave(&s.running)
    return STATUS_OK


cdef int stream_reset(Stream* s) noexcept nogil:
    return write_state(s, NULL, NULL, NULL) if s else STATUS_NULL_POINTER


cdef int stream_reset_row(Stream* s, Py_ssize_t row) noexcept nogil:
    if not s:
        return STATUS_NULL_POINTER
    return write_state(s, <Size*>&row, NULL, NULL) if 0 <= row < s.running.count else STATUS_BAD_ARGUMENT


cdef int check_state(const Stream* s, const void* h, const void* c, Size itemsize) noexcept nogil:
    cdef int status = check_stream(s, itemsize)
    return status or (STATUS_OK if h and (c or not s.running.sizes.cells) else STATUS_NULL_POINTER)


cdef int get_state(const Stream* s, void* h, void* c, Size itemsize) noexcept nogil:
    cdef int status = check_state(s, h, c, itemsize)
    if status:
        return status
    cdef core.RecurrentStream* running = <core.RecurrentStream*>&s.running
    cdef Size rows = running.sizes.layers * running.count
    if overlap(vector(h, rows * running.sizes.outputs, itemsize), vector(c, rows * running.sizes.cells, itemsize)):
        return STATUS_OVERLAP
    if core.mp_stream_enter(running, False):
        return STATUS_BUSY
    core.mp_stream_read(running, NULL, running.count, h, c)
    core.mp_stream_leave(running)
    return STATUS_OK


cdef int stream_get_state_f32(const Stream* s, float* h, float* c) noexcept nogil:
    return get_state(s, h, c, 4)


cdef int stream_get_state_f64(const Stream* s, double* h, double* c) noexcept nogil:
    return get_state(s, h, c, 8)


cdef int stream_set_state_f32(Stream* s, const float* h, const float* c) noexcept nogil:
    return check_state(s, h, c, 4) or write_state(s, NULL, h, c)


cdef int stream_set_state_f64(Stream* s, const double* h, const double* c) noexcept nogil:
    return check_state(s, h, c, 8) or write_state(s, NULL, h, c)
