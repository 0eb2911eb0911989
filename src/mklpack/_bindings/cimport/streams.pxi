# Streams, which have all their memory from the start.

cdef struct Stream:
    PyObject* owner  # of the weights
    const core.RecurrentWeights* weights
    core.Sizes sizes
    Size batch
    char* scratch  # the block that holds the rest too
    core.State state[2]
    char* spare_input  # room for one step's x, should y overlap it
    int busy


cdef Stream* stream_new(object layer, Py_ssize_t batch) except NULL:
    cdef engine.Weights weights = weights_of(layer)
    check_streamable(layer, batch)
    cdef core.Sizes sizes = weights.stack.sizes
    cdef Size item = sizes.itemsize, scratch = core.mp_scratch_bytes(weights.weights, batch)
    cdef Size h = sizes.layers * batch * sizes.outputs * item, c = sizes.layers * batch * sizes.cells * item
    cdef Size size = scratch + h + c + batch * sizes.inputs * item
    cdef char* memory = <char*>core.mp_block_new(size + sizeof(Stream) + 8, False)
    if not memory:
        raise MemoryError(f"no memory for a stream of {batch} sequences")
    memset(memory, 0, size + sizeof(Stream) + 8)  # so that no call meets a fresh page
    cdef Stream* s = <Stream*>(memory + core.round_up(size, 8))
    Py_INCREF(weights)
    s.owner, s.weights, s.sizes, s.batch, s.scratch = <PyObject*>weights, weights.weights, sizes, batch, memory
    s.state[0] = core.state_at(memory + scratch, batch, sizes.outputs * item)
    s.state[1] = core.state_at(memory + scratch + h, batch, sizes.cells * item)
    s.spare_input = memory + scratch + h + c
    return s


cdef void let_go(PyObject* owner) noexcept with gil:
    Py_XDECREF(owner)


cdef void stream_free(Stream* s) noexcept nogil:
    if not s:
        return
    if Py_IsInitialized():  # a C++ destructor may come after the interpreter has gone
        let_go(s.owner)
    core.mp_block_free(s.scratch)


cdef int stream_shape(const Stream* s, Py_ssize_t* layers, Py_ssize_t* batch, Py_ssize_t* inputs,
                      Py_ssize_t* outputs, Py_ssize_t* cells) noexcept nogil:
    if not s:
        return STATUS_NULL_POINTER
    cdef (Py_ssize_t*)[5] results = [layers, batch, inputs, outputs, cells]
    cdef Py_ssize_t[5] sizes = [s.sizes.layers, s.batch, s.sizes.inputs, s.sizes.outputs, s.sizes.cells]
    return report_sizes(results, sizes, 5)


cdef inline int check_stream(const Stream* s, Size itemsize) noexcept nogil:
    if not s:
        return STATUS_NULL_POINTER
    return STATUS_OK if s.sizes.itemsize == itemsize else STATUS_WRONG_DTYPE


cdef inline int enter(const Stream* s) noexcept nogil:
    """Marks the stream as in use. This is no lock: a second thread is turned away, and never waits."""
    return STATUS_BUSY if atomic_exchange(<int*>&s.busy, 1, ACQUIRE) else STATUS_OK


cdef inline int leave(const Stream* s) noexcept nogil:
    atomic_store(<int*>&s.busy, 0, RELEASE)
    return STATUS_OK


cdef int run(Stream* s, const void* x, Size steps, Size ldx, void* y, Size ldy, Size itemsize) noexcept nogil:
    cdef int status = check_stream(s, itemsize)
    if status:
        return status
    cdef Size row, rows = volume(steps, s.batch, 1), width = s.sizes.inputs * itemsize
    cdef Extent source = matrix(x, rows, s.sizes.inputs, ldx, itemsize)
    cdef Extent out = matrix(y, rows, s.sizes.outputs, ldy, itemsize)
    status = check(source) or check(out)
    if status:
        return status
    if steps > 1 and overlap(source, out):
        return STATUS_OVERLAP
    if enter(s):
        return STATUS_BUSY
    if overlap(source, out):
        for row in range(rows):
            memcpy(s.spare_input + row * width, submatrix(rows_in(source), row, 0).data, width)
        source = matrix(s.spare_input, rows, s.sizes.inputs, s.sizes.inputs, itemsize)
    cdef core.Threads alone = core.Threads(1, NULL, NULL)
    cdef core.RecurrentCall call
    core.start_forward(&call, s.batch, steps)
    call.x, call.y = series_in(source, s.batch, 0), series_in(out, s.batch, 0)
    call.initial, call.final = s.state, s.state
    core.mp_recurrent_forward(s.weights, &call, NULL, s.scratch, &alone)
    return leave(s)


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


cdef int reset(Stream* s, Size row, Size rows) noexcept nogil:
    cdef Size layer, part
    if enter(s):
        return STATUS_BUSY
    for layer in range(s.sizes.layers):
        for part in range(2):
            memset(s.state[part].data + layer * s.state[part].sweep + row * s.state[part].sequence, 0,
                   rows * s.state[part].sequence)
    return leave(s)


cdef int stream_reset(Stream* s) noexcept nogil:
    return reset(s, 0, s.batch) if s else STATUS_NULL_POINTER


cdef int stream_reset_row(Stream* s, Py_ssize_t row) noexcept nogil:
    if not s:
        return STATUS_NULL_POINTER
    return reset(s, row, 1) if 0 <= row < s.batch else STATUS_BAD_ARGUMENT


cdef inline void exchange(core.State ours, Extent theirs, bint store) noexcept nogil:
    if store:
        memcpy(ours.data, theirs.data, theirs.columns * theirs.itemsize)
    else:
        memcpy(<void*>theirs.data, ours.data, theirs.columns * theirs.itemsize)


cdef int move_state(const Stream* s, const void* h, const void* c, bint store, Size itemsize) noexcept nogil:
    cdef int status = check_stream(s, itemsize)
    if status:
        return status
    if not h or (s.sizes.cells and not c):
        return STATUS_NULL_POINTER
    cdef Size rows = s.sizes.layers * s.batch
    cdef Extent outputs = vector(h, rows * s.sizes.outputs, itemsize)
    cdef Extent cells = vector(c, rows * s.sizes.cells, itemsize)
    if not store and overlap(outputs, cells):
        return STATUS_OVERLAP
    if enter(s):
        return STATUS_BUSY
    exchange(s.state[0], outputs, store)
    if s.sizes.cells:
        exchange(s.state[1], cells, store)
    return leave(s)


cdef int stream_get_state_f32(const Stream* s, float* h, float* c) noexcept nogil:
    return move_state(s, h, c, False, 4)


cdef int stream_get_state_f64(const Stream* s, double* h, double* c) noexcept nogil:
    return move_state(s, h, c, False, 8)


cdef int stream_set_state_f32(Stream* s, const float* h, const float* c) noexcept nogil:
    return move_state(s, h, c, True, 4)


cdef int stream_set_state_f64(Stream* s, const double* h, const double* c) noexcept nogil:
    return move_state(s, h, c, True, 8)
