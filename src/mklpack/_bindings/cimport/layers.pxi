# Whole sequences and training. Nothing here but layer_new touches Python.

# One set of weights. It never changes, and goes with its last user: a layer, a running call or a tape.
cdef struct Snapshot:
    int users
    core.RecurrentStack* stack
    core.Sizes sizes
    core.RecurrentWeights* weights
    char* values
    Size count

cdef struct Layer:
    Snapshot* current
    int changing  # the process that is swapping `current` or joining its users, which takes a few instructions
    bint trains, runs_forward
    double dropout, recurrent_dropout

# What a Tape* points to.
cdef struct Recording:
    core.RecurrentTape* tape
    Snapshot* snapshot
    Size steps, batch


cdef Size find_arrays(const core.RecurrentStack* stack, const void* values, const void** arrays) noexcept nogil:
    """Points `arrays`, unless it is NULL, at the parameters that lie end to end in `values`. Returns their size."""
    cdef core.Sizes sizes = core.mp_stack_sizes(stack)
    cdef core.Shape shape
    cdef Size sweep, count = 0
    cdef int parameter
    for sweep in range(sizes.layers * sizes.directions):
        for parameter in range(core.PARAMETER_COUNT):
            shape = core.mp_stack_shape(stack, sweep // sizes.directions, parameter)
            if shape.rows and arrays:
                arrays[0] = <const char*>values + count * sizes.itemsize
                arrays += 1
            count += shape.rows * max(shape.columns, 1)
    return count


cdef const void** new_array_list(const Snapshot* v, const void* values) noexcept nogil:
    cdef Size most = v.sizes.layers * v.sizes.directions * <Size>core.PARAMETER_COUNT
    cdef const void** arrays = <const void**>calloc(most, sizeof(void*))
    if arrays:
        find_arrays(v.stack, values, arrays)
    return arrays


cdef void release(Snapshot* v) noexcept nogil:
    if v and atomic_add(&v.users, -1, BOTH_WAYS) == 0:
        core.mp_weights_free(v.weights)
        core.mp_block_free(v.values)
        core.mp_stack_free(v.stack)
        free(v)


cdef Snapshot* new_snapshot(const core.RecurrentStack* stack, const void* values) noexcept nogil:
    cdef core.Threads threads = engine.own_threads(False)
    cdef const void** arrays = NULL
    cdef Snapshot* v = <Snapshot*>calloc(1, sizeof(Snapshot))
    if not v:
        return NULL
    v.users, v.sizes, v.count = 1, core.mp_stack_sizes(stack), find_arrays(stack, NULL, NULL)
    v.stack, v.values = core.mp_stack_copy(stack), <char*>core.mp_block_new(v.count * v.sizes.itemsize, False)
    if v.stack and v.values:
        arrays = new_array_list(v, memcpy(v.values, values, v.count * v.sizes.itemsize))
    if arrays:
        v.weights = core.mp_weights_new(v.stack, arrays, True, &threads)
        free(arrays)
    if v.weights:
        return v
    release(v)
    return NULL


cdef Snapshot* acquire(const Layer* shared, Snapshot* replacement) noexcept nogil:
    """Makes the caller a user of the layer's weights. With a replacement, it takes the layer's place as one."""
    cdef Layer* layer = <Layer*>shared
    cdef int process = core.mp_process_id()
    while atomic_exchange(&layer.changing, process, ACQUIRE) == process:  # a fork inherits no lock
        pass
    cdef Snapshot* v = layer.current
    if replacement:
        layer.current = replacement
    else:
        atomic_add(&v.users, 1, RELAXED)
    atomic_store(&layer.changing, 0, RELEASE)
    return v


cdef Layer* layer_new(object layer) except NULL:
    cdef engine.PackedStack packed = packed_stack_of(layer)
    cdef bytes values = b"".join(packed.arrays)
    cdef Layer made = Layer(NULL, 0, layer.precision is None and not layer._untrainable,
                            not (layer.bidirectional or layer.reverse), layer.dropout, layer.recurrent_dropout)
    cdef Layer* result = <Layer*>calloc(1, sizeof(Layer))
    made.current = new_snapshot(packed.stack.stack, <const char*>values) if result else NULL
    if not made.current:
        free(result)
        raise MemoryError("no memory to copy the layer's weights")
    result[0] = made
    return result


cdef void layer_free(Layer* layer) noexcept nogil:
    if layer:
        release(layer.current)
        free(layer)


cdef int layer_shape(const Layer* layer, Py_ssize_t* layers, Py_ssize_t* directions, Py_ssize_t* inputs,
                     Py_ssize_t* outputs, Py_ssize_t* cells, Py_ssize_t* weights) noexcept nogil:
    if not layer:
        return STATUS_NULL_POINTER
    cdef Snapshot* v = acquire(layer, NULL)
    cdef (Py_ssize_t*)[6] results = [layers, directions, inputs, outputs, cells, weights]
    cdef Py_ssize_t[6] sizes = [v.sizes.layers, v.sizes.directions, v.sizes.inputs, v.sizes.outputs, v.sizes.cells,
                                v.count]
    release(v)
    return report_sizes(results, sizes, 6)


cdef int move_weights(const Layer* layer, const void* weights, bint store, Size itemsize) noexcept nogil:
    if not layer or not weights:
        return STATUS_NULL_POINTER
    cdef Snapshot* v = acquire(layer, NULL)
    cdef Snapshot* replacement
    cdef int status = STATUS_OK
    if v.sizes.itemsize != itemsize:
        status = STATUS_WRONG_DTYPE
    elif not store:
        memcpy(<void*>weights, v.values, v.count * itemsize)
    else:
        replacement = new_snapshot(v.stack, weights)
        if replacement:
            release(acquire(layer, replacement))
        else:
            status = STATUS_NO_MEMORY
    release(v)
    return status


cdef int layer_get_weights_f32(const Layer* layer, float* weights) noexcept nogil:
    return move_weights(layer, weights, False, 4)


cdef int layer_get_weights_f64(const Layer* layer, double* weights) noexcept nogil:
    return move_weights(layer, weights, False, 8)


cdef int layer_set_weights_f32(Layer* layer, const float* weights) noexcept nogil:
    return move_weights(layer, weights, True, 4)


cdef int layer_set_weights_f64(Layer* layer, const double* weights) noexcept nogil:
    return move_weights(layer, weights, True, 8)


cdef int find_states(const core.Sizes* sizes, Size batch, void* h, void* c, Extent* extents,
                     core.State* states) noexcept nogil:
    cdef Size sweeps = sizes.layers * sizes.directions
    extents[0] = vector(h, volume(sweeps, batch, sizes.outputs), sizes.itemsize)
    extents[1] = vector(c if sizes.cells else NULL, volume(sweeps, batch, sizes.cells), sizes.itemsize)
    if extents[0].columns < 0 or extents[1].columns < 0:
        return STATUS_BAD_SIZE
    states[0] = core.state_at(h, batch, sizes.outputs * sizes.itemsize)
    states[1] = core.state_at(extents[1].data, batch, sizes.cells * sizes.itemsize)
    return STATUS_OK


cdef int forward_on(const Layer* layer, Snapshot* v, core.RecurrentCall* call, Extent x, Extent y,
                    const unsigned char* resets, void* h, void* c, Tape** tape) noexcept nogil:
    cdef Size batch = call.batch.count
    cdef core.Threads threads = engine.own_threads(False)
    cdef Extent[6] arrays
    if v.sizes.itemsize != x.itemsize:
        return STATUS_WRONG_DTYPE
    x.columns, y.columns = v.sizes.inputs, v.sizes.directions * v.sizes.outputs
    cdef int status = check(x) or check(y) or find_states(&v.sizes, batch, h, c, arrays, call.initial)
    if status:
        return status
    if (tape and not layer.trains) or (resets and not layer.runs_forward):
        return STATUS_BAD_ARGUMENT
    if core.mp_first_bad_length(&call.batch) >= 0:
        return STATUS_BAD_ARGUMENT
    arrays[2], arrays[3] = y, x
    arrays[4], arrays[5] = vector(call.batch.lengths, batch, sizeof(Size)), vector(resets, x.rows, 1)
    if clashes(arrays, 6, 3):
        return STATUS_OVERLAP
    call.x, call.y = series_in(x, batch, 0), series_in(y, batch, v.sizes.outputs)
    call.resets, call.final = core.Series(<char*>resets, batch, 1, 0), call.initial
    if not tape:
        return status_of(core.mp_recurrent_forward(v.weights, call, NULL, NULL, &threads))

    cdef Recording* made = <Recording*>calloc(1, sizeof(Recording))
    call.dropout, call.recurrent_dropout = layer.dropout, layer.recurrent_dropout
    if not made or core.mp_recurrent_forward(v.weights, call, &made.tape, NULL, &threads):
        free(made)
        return STATUS_NO_MEMORY
    atomic_add(&v.users, 1, RELAXED)
    made.snapshot, made.steps, made.batch = v, call.batch.steps, batch
    tape[0] = <Tape*>made
    return STATUS_OK


cdef int forward(const Layer* layer, const void* x, Size steps, Size batch, Size ldx, const Size* lengths,
                 const unsigned char* resets, void* y, Size ldy, void* h, void* c, unsigned long long seed, Tape** tape,
                 Size itemsize) noexcept nogil:
    if not layer:
        return STATUS_NULL_POINTER
    cdef Size rows = volume(steps, batch, 1)
    cdef core.RecurrentCall call
    core.start_forward(&call, batch, steps)
    call.batch.lengths, call.seed = lengths, seed
    cdef Snapshot* v = acquire(layer, NULL)
    cdef int status = forward_on(layer, v, &call, matrix(x, rows, 0, ldx, itemsize), matrix(y, rows, 0, ldy, itemsize),
                                 resets, h, c, tape)
    release(v)
    return status


cdef int layer_forward_f32(const Layer* layer, const float* x, Py_ssize_t steps, Py_ssize_t batch, Py_ssize_t ldx,
                           const Py_ssize_t* lengths, const unsigned char* resets, float* y, Py_ssize_t ldy,
                           float* h, float* c, unsigned long long seed, Tape** tape) noexcept nogil:
    return forward(layer, x, steps, batch, ldx, lengths, resets, y, ldy, h, c, seed, tape, 4)


cdef int layer_forward_f64(const Layer* layer, const double* x, Py_ssize_t steps, Py_ssize_t batch, Py_ssize_t ldx,
                           const Py_ssize_t* lengths, const unsigned char* resets, double* y, Py_ssize_t ldy,
                           double* h, double* c, unsigned long long seed, Tape** tape) noexcept nogil:
    return forward(layer, x, steps, batch, ldx, lengths, resets, y, ldy, h, c, seed, tape, 8)


cdef int backward(const Tape* handle, const void* dy, Size lddy, void* dx, Size lddx, void* dh, void* dc,
                  void* dweights, Size itemsize) noexcept nogil:
    cdef const Recording* tape = <const Recording*>handle
    if not tape:
        return STATUS_NULL_POINTER
    cdef const Snapshot* v = tape.snapshot
    if v.sizes.itemsize != itemsize:
        return STATUS_WRONG_DTYPE
    cdef Size rows = tape.steps * tape.batch
    cdef core.Threads threads = engine.own_threads(False)
    cdef core.RecurrentGradients call
    cdef Extent[5] arrays
    find_states(&v.sizes, tape.batch, dh, dc, arrays, call.final)
    arrays[2] = vector(dweights, v.count, itemsize)
    arrays[3] = matrix(dx, rows, v.sizes.inputs, lddx if dx else 0, itemsize)
    arrays[4] = matrix(dy, rows, v.sizes.directions * v.sizes.outputs, lddy if dy else 0, itemsize)
    cdef int status = (check(arrays[3]) if dx else 0) or (check(arrays[4]) if dy else 0)
    if status:
        return status
    if clashes(arrays, 5, 4):
        return STATUS_OVERLAP
    call.dx, call.dy = series_in(arrays[3], tape.batch, 0), series_in(arrays[4], tape.batch, v.sizes.outputs)
    call.initial, call.parameters = call.final, <void**>new_array_list(v, dweights) if dweights else NULL
    if dweights and not call.parameters:
        return STATUS_NO_MEMORY
    status = status_of(core.mp_recurrent_backward(v.weights, tape.tape, &call, &threads))
    free(<void*>call.parameters)
    return status


cdef int tape_backward_f32(const Tape* tape, const float* dy, Py_ssize_t lddy, float* dx, Py_ssize_t lddx,
                           float* dh, float* dc, float* dweights) noexcept nogil:
    return backward(tape, dy, lddy, dx, lddx, dh, dc, dweights, 4)


cdef int tape_backward_f64(const Tape* tape, const double* dy, Py_ssize_t lddy, double* dx, Py_ssize_t lddx,
                           double* dh, double* dc, double* dweights) noexcept nogil:
    return backward(tape, dy, lddy, dx, lddx, dh, dc, dweights, 8)


cdef void tape_free(Tape* tape) noexcept nogil:
    if tape:
        core.mp_tape_free((<Recording*>tape).tape)
        release((<Recording*>tape).snapshot)
        free(tape)
