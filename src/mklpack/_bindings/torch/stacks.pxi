# Recurrent calls.

cdef object int64 = torch.int64, boolean = torch.bool


@cython.final
cdef class BatchLayout:
    """Where a call's steps and states are in its tensors. torch/_recurrent/calls.py has the forms that x can take."""

    cdef c.Batch batch
    cdef Memory numbers  # what the batch points to
    cdef int step_axis, sequence_axis  # of x; -1 if it lacks one
    cdef bint cell, lone
    cdef tuple rows  # the shape of x, without its features
    cdef tuple states  # that of a state, without its size

    cdef c.Series series(self, const View* view, Size direction) noexcept:
        return c.Series(view.data, 0 if self.step_axis < 0 else view.strides[self.step_axis],
                        0 if self.sequence_axis < 0 else view.strides[self.sequence_axis], direction)

    cdef c.State state(self, const View* view) noexcept:
        return c.State(view.data, 0 if self.cell else view.strides[0],
                       0 if self.lone else view.strides[0 if self.cell else 1])

    cdef read_batch_sizes(self, batch_sizes):
        cdef list copies = []
        cdef View view
        cdef Size t, n, count = 0, rows = 0, steps = batch_sizes.numel()
        cdef const int64_t* sizes = NULL
        if steps:
            look(batch_sizes, int64, sizeof(int64_t), (steps,), &view, copies)
            sizes = <const int64_t*>view.data
            count = sizes[0]
        while steps and not sizes[steps - 1]:  # PyTorch allows last steps that no sequence reaches
            steps -= 1
        cdef bint ordered = 0 < count <= self.rows[0]
        for t in range(steps if ordered else 0):
            ordered &= 0 < sizes[t] <= sizes[max(t - 1, 0)]
            rows += sizes[t] if ordered else 0
        if not ordered or rows != self.rows[0]:
            raise ValueError("batch_sizes must start above zero, never increase, and add up to the rows of the data")
        self.numbers = Memory((count + steps) * sizeof(Size))
        cdef Size* lengths = <Size*>self.numbers.data
        cdef Size* starts = lengths + count
        for t in range(steps):
            starts[t] = starts[t - 1] + sizes[t - 1] if t else 0
            for n in range(sizes[t + 1] if t + 1 < steps else 0, sizes[t]):
                lengths[n] = t + 1
        self.batch = c.Batch(count, steps, lengths, NULL, starts, NULL)

    cdef read_lengths(self, given):
        cdef list copies = []
        cdef View view
        look(given, int64, sizeof(int64_t), (self.batch.count,), &view, copies)
        self.numbers = Memory(self.batch.count * sizeof(Size))
        cdef Size* lengths = <Size*>self.numbers.data
        for n in range(self.batch.count):
            lengths[n] = (<const int64_t*>view.data)[n]
        self.batch.lengths = lengths
        cdef Size bad = c.mp_first_bad_length(&self.batch)
        if bad >= 0:
            raise ValueError(f"lengths must be from 0 to {self.batch.steps}, got {lengths[bad]}")


cdef BatchLayout lay_out(const c.Sizes* sizes, x, batch_first, cell, batch_sizes, lengths):
    cdef BatchLayout layout = BatchLayout.__new__(BatchLayout)
    cdef tuple shape = shape_of(x)
    cdef Size most_axes = 2 if cell or batch_sizes is not None else 3
    layout.cell, layout.lone = cell, batch_sizes is None and len(shape) == most_axes - 1
    if len(shape) != most_axes - layout.lone or shape[-1] != sizes.inputs:
        raise Unfit
    layout.rows = shape[:-1]
    if batch_sizes is not None:
        layout.read_batch_sizes(batch_sizes)
    else:
        layout.step_axis = -1 if cell else 1 if batch_first and not layout.lone else 0
        layout.sequence_axis = -1 if layout.lone else 0 if cell else 1 - layout.step_axis
        layout.batch.steps = 1 if cell else shape[layout.step_axis]
        layout.batch.count = 1 if layout.lone else shape[layout.sequence_axis]
        if lengths is not None:
            layout.read_lengths(lengths)
    layout.states = () if layout.lone else (layout.batch.count,)
    if not cell:
        layout.states = (sizes.layers * sizes.directions,) + layout.states
    return layout


@cython.final
@cython.auto_pickle(False)
cdef class StackTape:
    """What a training pass leaves for backward ones."""

    cdef c.RecurrentTape* tape
    cdef readonly StackRunner runner  # the only one that can read it
    cdef BatchLayout layout
    cdef object __weakref__

    def __dealloc__(self):
        c.mp_tape_free(self.tape)


@cython.final
@cython.auto_pickle(False)
cdef class BoundStack:
    """A stack with values: those of some tensors for one call, or a packed copy for any number."""

    cdef c.RecurrentWeights* weights
    cdef StackRunner runner
    cdef list copies

    def __dealloc__(self):
        c.mp_weights_free(self.weights)

    def forward(self, x, h, cell, call):
        """Returns y, h and c."""
        return self.run(x, h, cell, call, None)

    cdef tuple run(self, x, h, cell, call, StackTape tape):
        cdef StackRunner runner = self.runner
        cdef list copies = []
        cdef c.RecurrentCall forward
        cdef BatchLayout layout = runner.read(x, h, cell, call, &forward, copies)
        cdef Size width = runner.sizes.directions * runner.sizes.outputs, count = layout.batch.count
        cdef Size row = width * runner.sizes.itemsize
        y = None
        if layout.step_axis == 1:  # PyTorch's is a transposed view, and programs count on its strides
            y = with_few_faults(x.new_empty_strided(layout.rows + (width,), (width, count * width, 1)))
        elif not layout.cell:
            y = new_output(x, layout.rows + (width,))
        if y is not None:
            forward.y = c.Series(address(y), row if layout.batch.step_starts else count * row, row,
                                 runner.sizes.outputs * runner.sizes.itemsize)
        h = runner.new_state(x, layout, runner.sizes.outputs, &forward.final[0])
        cell = runner.new_state(x, layout, runner.sizes.cells, &forward.final[1])

        cdef c.Threads threads = threads_for_call(True)
        cdef c.RecurrentTape** record = NULL
        cdef int status
        if tape is not None:
            tape.runner, tape.layout, record = runner, layout, &tape.tape
        with nogil:
            status = c.mp_recurrent_forward(self.weights, &forward, record, NULL, &threads)
        check_status(status, "to run this batch")
        return y, h, cell


@cython.auto_pickle(False)
cdef class StackRunner:
    """A stack for tensors of one dtype. `shapes` are those of its weights, in order."""

    cdef RecurrentStack stack
    cdef c.Sizes sizes
    cdef object dtype
    cdef list shapes
    cdef bint widened

    def __init__(self, RecurrentStack stack not None, dtype, list shapes not None):
        self.stack, self.sizes, self.dtype, self.shapes = stack, stack.sizes, dtype, shapes

    def check(self, list weights, x, h, cell, call):
        """Raises Unfit if `forward` would."""
        cdef c.RecurrentCall forward
        self.bind(weights, False)
        self.read(x, h, cell, call, &forward, [])

    def pack(self, list weights):
        return self.bind(weights, True)

    def forward(self, list weights, x, h, cell, call):
        """Returns y, h and c."""
        return self.bind(weights, False).run(x, h, cell, call, None)

    def record(self, list weights, x, h, cell, call):
        """Returns those, and a tape."""
        cdef StackTape tape = StackTape.__new__(StackTape)
        return self.bind(weights, False).run(x, h, cell, call, tape), tape

    def backward(self, StackTape tape not None, list weights, upstream, needed):
        """The gradients of x, h, c and the weights, or None where not `needed`, from those of y, h and c."""
        cdef BatchLayout layout = tape.layout
        cdef BoundStack live = self.bind(weights, False)
        cdef list copies = []
        cdef c.RecurrentGradients backward
        cdef View view
        memset(&backward, 0, sizeof(backward))
        dy, dh, dcell = upstream
        self.look(dy, layout.rows + (self.sizes.directions * self.sizes.outputs,), &view, copies)
        backward.dy = layout.series(&view, self.sizes.outputs * self.sizes.itemsize)
        self.read_states(dh, dcell, layout, backward.final, copies)

        like = weights[0]
        dx = new_output(like, layout.rows + (self.sizes.inputs,)) if needed[0] else None
        self.look(dx, None, &view, copies)
        backward.dx = layout.series(&view, 0)
        dh = self.new_state(like, layout, self.sizes.outputs if needed[1] else 0, &backward.initial[0])
        dcell = self.new_state(like, layout, self.sizes.cells if needed[2] else 0, &backward.initial[1])
        cdef list dweights = [None] * len(weights)
        cdef Memory pointers = Memory(len(weights) * sizeof(void*))
        if any(needed[3:]):
            self.widen_heap(weights)
            backward.parameters = <void**>pointers.data
            for i, shape in enumerate(self.shapes):
                dweights[i] = new_like(like, shape)
                (<void**>pointers.data)[<Size>i] = address(dweights[i])

        cdef c.Threads threads = threads_for_call(True)
        cdef int status
        with nogil:
            status = c.mp_recurrent_backward(live.weights, tape.tape, &backward, &threads)
        check_status(status, "for the gradients of this batch")
        return [dx, dh, dcell, *[each if need else None for each, need in zip(dweights, needed[3:])]]

    cdef widen_heap(self, list weights):
        """Once, allocates and frees as much as two sets of gradients, without touching it.

        glibc gives memory back to the system when twice the largest block that it has seen, up to 32 MB, is free.
        A cell frees all its gradients at every step, and would fault their pages in again at the next.
        """
        if not self.widened:
            self.widened = True
            values = 2 * sum([weight.numel() for weight in weights])
            new_like(weights[0], (min(values, 31 * 2**20 // self.sizes.itemsize),))

    cdef BoundStack bind(self, list tensors, bint pack):
        cdef Size i, count = len(self.shapes)
        if len(tensors) != count:
            raise Unfit
        cdef BoundStack weights = BoundStack.__new__(BoundStack)
        weights.runner, weights.copies = self, []
        cdef Memory memory = Memory(count * sizeof(void*))
        cdef const void** pointers = <const void**>memory.data
        for i in range(count):
            pointers[i] = dense_address(tensors[i], self.dtype, self.shapes[i], weights.copies)
        cdef c.Threads threads = c.Threads(1, NULL, NULL)
        if pack:
            threads = threads_for_call(False)
            with nogil:
                weights.weights = c.mp_weights_new(self.stack.stack, pointers, True, &threads)
            weights.copies = None
        else:
            weights.weights = c.mp_weights_new(self.stack.stack, pointers, False, &threads)
        if not weights.weights:
            raise MemoryError("no memory to pack the weights")
        return weights

    cdef BatchLayout read(self, x, h, cell, call, c.RecurrentCall* forward, list copies):
        """Fills in all that a forward pass reads."""
        cdef View view
        memset(forward, 0, sizeof(c.RecurrentCall))
        batch_first, is_cell, batch_sizes, lengths, resets, forward.recurrent_dropout, forward.seed = call[:]
        cdef BatchLayout layout = lay_out(&self.sizes, x, batch_first, is_cell, batch_sizes, lengths)
        self.look(x, None, &view, copies)
        forward.batch, forward.x = layout.batch, layout.series(&view, 0)
        self.read_states(h, cell, layout, forward.initial, copies)
        if resets is not None:
            copies.append(resets.unsqueeze(-1))
            look(copies[-1], boolean, 1, layout.rows + (1,), &view, copies)
            forward.resets = layout.series(&view, 0)
        return layout

    cdef read_states(self, h, cell, BatchLayout layout, c.State* states, list copies):
        cdef View view
        if h is not None:
            self.look(h, layout.states + (self.sizes.outputs,), &view, copies)
            states[0] = layout.state(&view)
        if cell is not None:
            self.look(cell, layout.states + (self.sizes.cells,), &view, copies)
            states[1] = layout.state(&view)

    cdef new_state(self, like, BatchLayout layout, Size size, c.State* state):
        """None if `size` is 0."""
        if not size:
            return None
        tensor = new_like(like, layout.states + (size,))
        state[0] = c.state_at(address(tensor), layout.batch.count, size * self.sizes.itemsize)
        return tensor

    cdef inline look(self, tensor, tuple shape, View* view, list copies):
        look(tensor, self.dtype, self.sizes.itemsize, shape, view, copies)
