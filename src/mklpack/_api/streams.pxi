# Streams: a Stepper held by a C handle.

cdef struct Stream:
    PyObject* stepper  # owns the stack, the state and the weights
    Stack* stack
    Size cells
    char* spare_input  # room for one step's x; NULL if the time loop copies x itself, as it does to project it
    int busy


cdef Stream* stream_new(object layer, Py_ssize_t batch) except NULL:
    if not isinstance(layer, Recurrent):
        raise TypeError(f"layer must be an mklpack RNN, LSTM or GRU, got {type(layer).__name__}")
    cdef Stepper stepper = Recurrent.stream(layer, batch)._stepper
    cdef Stack* stack = &stepper.stack
    cdef bint projects = stack.lanes[0].sweep.input != NULL
    cdef Size cells = 0 if stepper.c is None else stepper.c.shape[2]
    cdef Stream* s = <Stream*>malloc(sizeof(Stream) + (0 if projects else batch * stack.inputs * stack.itemsize))
    if not s:
        raise MemoryError(f"no memory for a stream of {batch} sequences")
    Py_INCREF(stepper)
    s[0] = Stream(<PyObject*>stepper, stack, cells, NULL, False)
    if not projects:
        s.spare_input = <char*>(s + 1)
    return s


cdef void let_go(PyObject* owner) noexcept with gil:
    Py_XDECREF(owner)


cdef void stream_free(Stream* s) noexcept nogil:
    if s and Py_IsInitialized():  # a C++ destructor may come after the interpreter has gone
        let_go(s.stepper)
    free(s)


cdef int stream_shape(const Stream* s, Py_ssize_t* layers, Py_ssize_t* batch, Py_ssize_t* inputs,
                      Py_ssize_t* outputs, Py_ssize_t* cells) noexcept nogil:
    if not s:
        return STATUS_NULL_POINTER
    cdef (Py_ssize_t*)[5] results = [layers, batch, inputs, outputs, cells]
    cdef Py_ssize_t[5] sizes = [s.stack.layers, s.stack.batch, s.stack.inputs, s.stack.outputs, s.cells]
    cdef int i
    for i in range(5):
        if results[i]:
            results[i][0] = sizes[i]
    return STATUS_OK


cdef inline int check_stream(const Stream* s, Size itemsize) noexcept nogil:
    if not s:
        return STATUS_NULL_POINTER
    return STATUS_OK if s.stack.itemsize == itemsize else STATUS_WRONG_DTYPE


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
    cdef Stack* stack = s.stack
    cdef Size row, rows = volume(steps, stack.batch, 1), width = stack.inputs * itemsize
    cdef Extent source = matrix(x, rows, stack.inputs, ldx, itemsize)
    cdef Extent out = matrix(y, rows, stack.outputs, ldy, itemsize)
    status = check(source) or check(out)
    if status:
        return status
    if steps > 1 and overlap(source, out):
        return STATUS_OVERLAP
    if enter(s):
        return STATUS_BUSY
    if s.spare_input and overlap(source, out):
        for row in range(rows):
            memcpy(s.spare_input + row * width, below(rows_in(source), row, 0).data, width)
        source = matrix(s.spare_input, rows, stack.inputs, stack.inputs, itemsize)
    cdef Team team
    team_begin(&team, 0, FLUSH_SUBNORMALS)  # no work, so that the team is this thread alone
    advance(stack, &team, rows_in(source), rows_in(out), steps, NULL, stack.batch)
    team_end(&team)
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
    cdef Rows h, c
    cdef Size layer
    if enter(s):
        return STATUS_BUSY
    for layer in range(s.stack.layers):
        h, c = s.stack.lanes[layer].h, s.stack.lanes[layer].c
        memset(below(h, row, 0).data, 0, rows * h.stride)
        if s.cells:
            memset(below(c, row, 0).data, 0, rows * c.stride)
    return leave(s)


cdef int stream_reset(Stream* s) noexcept nogil:
    return reset(s, 0, s.stack.batch) if s else STATUS_NULL_POINTER


cdef int stream_reset_row(Stream* s, Py_ssize_t row) noexcept nogil:
    if not s:
        return STATUS_NULL_POINTER
    return reset(s, row, 1) if 0 <= row < s.stack.batch else STATUS_BAD_ARGUMENT


cdef inline void exchange(Rows ours, Extent theirs, bint store) noexcept nogil:
    # The layers' states lie end to end, so the first layer's rows lead to all of them.
    if store:
        memcpy(ours.data, theirs.data, theirs.columns * theirs.itemsize)
    else:
        memcpy(<void*>theirs.data, ours.data, theirs.columns * theirs.itemsize)


cdef int move_state(const Stream* s, const void* h, const void* c, bint store, Size itemsize) noexcept nogil:
    cdef int status = check_stream(s, itemsize)
    if status:
        return status
    if not h or (s.cells and not c):
        return STATUS_NULL_POINTER
    cdef Size rows = s.stack.layers * s.stack.batch
    cdef Extent outputs = vector(h, rows * s.stack.outputs, itemsize), cells = vector(c, rows * s.cells, itemsize)
    if not store and overlap(outputs, cells):
        return STATUS_OVERLAP
    if enter(s):
        return STATUS_BUSY
    exchange(s.stack.lanes[0].h, outputs, store)
    if s.cells:
        exchange(s.stack.lanes[0].c, cells, store)
    return leave(s)


cdef int stream_get_state_f32(const Stream* s, float* h, float* c) noexcept nogil:
    return move_state(s, h, c, False, 4)


cdef int stream_get_state_f64(const Stream* s, double* h, double* c) noexcept nogil:
    return move_state(s, h, c, False, 8)


cdef int stream_set_state_f32(Stream* s, const float* h, const float* c) noexcept nogil:
    return move_state(s, h, c, True, 4)


cdef int stream_set_state_f64(Stream* s, const double* h, const double* c) noexcept nogil:
    return move_state(s, h, c, True, 8)
