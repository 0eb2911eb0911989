# Recurrent stacks: their weights, and their passes over NumPy arrays.

# In the order of Parameter, in cell.h.
PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr", "weight_peephole", "gain_ih", "gain_hh",
              "gain_cell", "bias_cell")

# A few microseconds of multiply-adds, to which releasing the GIL would add noticeably.
cdef double HOLD_GIL_WORK = 2e5


@cython.auto_pickle(False)
cdef class RecurrentStack:
    """A recurrent layer's options, on a backend. `first_input` is the backend of the first layer's input product."""

    def __cinit__(self, Backend backend not None, Backend first_input not None, *, bytes kind not None, Size inputs,
                  Size hidden, Size layers, bint bidirectional, bint reverse, bint bias, bint layer_norm, double clip,
                  candidate, gate=None, output=None, Size projection=0, bint peepholes=False, bint reset_first=False):
        cdef c.RecurrentDescription description = c.RecurrentDescription(
            kind, inputs, hidden, projection, layers, bidirectional, reverse, bias, peepholes, reset_first, layer_norm,
            clip, activation_of(gate or candidate), activation_of(candidate), activation_of(output or candidate))
        self.stack = c.mp_stack_new(&description, backend.backend, first_input.backend.format)
        if not self.stack:
            raise ValueError(f"input_size={inputs} or hidden_size={hidden} is impossibly large")
        self.sizes = c.mp_stack_sizes(self.stack)

    def __dealloc__(self):
        c.mp_stack_free(self.stack)

    @property
    def inputs(self):
        """The last axis of x."""
        return self.sizes.inputs

    @property
    def outputs(self):
        """The size of h."""
        return self.sizes.outputs

    @property
    def cells(self):
        """The size of c, or 0 if there is none."""
        return self.sizes.cells

    def shapes(self, Size layer):
        """The parameters of one direction of a layer, without their suffix."""
        cdef c.Shape shape
        cdef int parameter
        found = {}
        for parameter in range(c.PARAMETER_COUNT):
            shape = c.mp_stack_shape(self.stack, layer, parameter)
            if shape.rows:
                found[PARAMETERS[parameter]] = tuple(filter(None, [shape.rows, shape.columns]))
        return found

    def outline(self, Size count, Size steps, bint training, int threads, Size cache_bytes):
        """A call's plan, for tests: its workers, the multiply-adds of the busiest, and the bytes of scratch."""
        cdef c.Outline outline = c.mp_outline(self.stack, count, steps, training, threads, cache_bytes)
        return outline.workers, outline.longest, outline.scratch_bytes


cdef cnp.ndarray addresses_of(tuple arrays):
    cdef cnp.npy_intp count = len(arrays), i
    cdef cnp.ndarray addresses = new_array(1, &count, cnp.NPY_INTP)
    for i in range(count):
        (<void**>data_of(addresses))[i] = data_of(arrays[i])
    return addresses


@cython.auto_pickle(False)
cdef class PackedStack:
    """A stack's contiguous arrays, in the order of its state dict, and their packed copy. None may change."""

    def __cinit__(self, RecurrentStack stack not None, tuple arrays not None):
        self.stack, self.arrays, self.size = stack, arrays, sum([array.size for array in arrays])
        cdef cnp.ndarray addresses = addresses_of(arrays)
        cdef const void** pointers = <const void**>data_of(addresses)
        cdef c.Threads threads = own_threads(False)
        with nogil:
            self.weights = c.mp_weights_new(stack.stack, pointers, True, &threads)
        if not self.weights:
            raise MemoryError("no memory to pack the weights")

    def __dealloc__(self):
        c.mp_weights_free(self.weights)

    cdef bint is_brief(self, const c.Batch* batch) noexcept:
        return self.size * batch.count * batch.steps < HOLD_GIL_WORK


@cython.auto_pickle(False)
cdef class ArrayLayout:
    """Where a batch's steps are in its arrays. An axis is -1 if they lack it; with `starts`, both are the rows."""

    cdef c.Batch batch
    cdef int step_axis, sequence_axis
    cdef tuple owners

    def __cinit__(self, Size count, Size steps, int step_axis, int sequence_axis, cnp.ndarray lengths=None,
                  cnp.ndarray starts=None):
        self.batch = c.Batch(count, steps, <Size*>data_of(lengths), <Size*>data_of(starts), NULL, NULL)
        cdef Size bad = c.mp_first_bad_length(&self.batch)
        if bad >= 0:
            raise ValueError(f"lengths must be from 0 to {steps}, got {lengths[bad]}")
        self.step_axis, self.sequence_axis, self.owners = step_axis, sequence_axis, (lengths, starts)

    cdef c.Series series(self, cnp.ndarray array, Size direction_bytes) noexcept:
        if array is None:
            return c.Series(NULL, 0, 0, 0)
        cdef Size sequence = 0 if self.sequence_axis < 0 else cnp.PyArray_STRIDE(array, self.sequence_axis)
        return c.Series(<char*>data_of(array), cnp.PyArray_STRIDE(array, self.step_axis), sequence, direction_bytes)


cdef void point_at_states(c.State* states, const c.Sizes* sizes, Size count, cnp.ndarray h, cnp.ndarray cell) noexcept:
    states[0] = c.state_at(data_of(h), count, sizes.outputs * sizes.itemsize)
    states[1] = c.state_at(data_of(cell), count, sizes.cells * sizes.itemsize)


@cython.auto_pickle(False)
cdef class EngineTape:
    """The engine's tape of one forward pass."""

    cdef c.RecurrentTape* tape

    def __dealloc__(self):
        c.mp_tape_free(self.tape)


def forward(PackedStack weights not None, ArrayLayout layout not None, cnp.ndarray x not None, cnp.ndarray y not None,
            cnp.ndarray h not None, cnp.ndarray cell, cnp.ndarray resets, cnp.ndarray cells=None, bint training=False,
            double dropout=0, double recurrent_dropout=0, uint64_t seed=0):
    """Fills y and `cells`, and updates the contiguous states in place. In training it returns an EngineTape."""
    cdef const c.Sizes* sizes = &weights.stack.sizes
    cdef EngineTape record = EngineTape() if training else None
    cdef c.RecurrentTape** tape = &record.tape if training else NULL
    cdef c.Threads threads = own_threads(True)
    cdef c.RecurrentCall call
    cdef int status
    call.batch, call.x, call.resets = layout.batch, layout.series(x, 0), layout.series(resets, 0)
    call.y = layout.series(y, sizes.outputs * sizes.itemsize)
    call.cells = layout.series(cells, sizes.cells * sizes.itemsize)
    point_at_states(call.initial, sizes, layout.batch.count, h, cell)
    call.final = call.initial
    call.dropout, call.recurrent_dropout, call.seed = dropout, recurrent_dropout, seed
    if weights.is_brief(&call.batch):
        status = c.mp_recurrent_forward(weights.weights, &call, tape, NULL, &threads)
    else:
        with nogil:
            status = c.mp_recurrent_forward(weights.weights, &call, tape, NULL, &threads)
    check_status(status, "to run this batch")
    return record


def backward(PackedStack weights not None, EngineTape record not None, ArrayLayout layout not None, cnp.ndarray dy,
             cnp.ndarray dx, cnp.ndarray dh not None, cnp.ndarray dcell, tuple parameters):
    """Fills dx and `parameters`, and turns the final state's gradient into the initial one's."""
    cdef const c.Sizes* sizes = &weights.stack.sizes
    cdef cnp.ndarray addresses = None if parameters is None else addresses_of(parameters)
    cdef c.Threads threads = own_threads(True)
    cdef c.RecurrentGradients call
    cdef int status
    call.dy, call.dx = layout.series(dy, sizes.outputs * sizes.itemsize), layout.series(dx, 0)
    point_at_states(call.final, sizes, layout.batch.count, dh, dcell)
    call.initial, call.parameters = call.final, <void**>data_of(addresses)
    with nogil:
        status = c.mp_recurrent_backward(weights.weights, record.tape, &call, &threads)
    check_status(status, "for the gradients of this batch")
