# The calls of a stream that have to be quick. Each takes anything, and leaves what is unusual or wrong to Python.

cdef extern from "Python.h":
    Size clipped_index "PyNumber_AsSsize_t"(object, void*)


cdef cnp.ndarray try_rows(object rows, Size batch, bint distinct):
    """A new array of indices, or None unless `rows` is a plain list of good ones, or a plain array of them or mask."""
    cdef cnp.npy_intp count = 0
    cdef Size i, j, row
    cdef int kind = -1
    if cnp.PyArray_CheckExact(rows) and cnp.PyArray_NDIM(rows) == 1 and cnp.PyArray_ISCARRAY_RO(rows):
        kind, count = cnp.PyArray_TYPE(rows), cnp.PyArray_DIM(rows, 0)
        if kind not in (cnp.NPY_INTP, cnp.NPY_INT32) and (kind != cnp.NPY_BOOL or count != batch):
            return None
    elif type(rows) is list or type(rows) is tuple:
        rows = tuple(rows)
        count = len(<tuple>rows)
    else:
        return None
    cdef const char* data = NULL if kind < 0 else <char*>data_of(rows)
    if kind == cnp.NPY_BOOL:
        count = 0
        for i in range(batch):
            count += data[i] != 0
    cdef cnp.ndarray result = new_array(1, &count, cnp.NPY_INTP)
    cdef Size* index = <Size*>data_of(result)
    if kind == cnp.NPY_BOOL:
        j = 0
        for i in range(batch):
            if data[i] and j < count:
                index[j] = i
                j += 1
        return result if j == count else None  # another thread may be changing it
    cdef bint rising = True
    for i in range(count):
        if kind >= 0:
            row = (<const Size*>data)[i] if kind == cnp.NPY_INTP else (<const int*>data)[i]
        elif type((<tuple>rows)[i]) is int:
            row = clipped_index((<tuple>rows)[i], NULL)
        else:
            return None
        if not 0 <= row < batch:
            return None
        index[i], rising = row, rising and (i == 0 or index[i - 1] < row)
    if not distinct or rising:
        return result
    cdef cnp.ndarray marks = cnp.PyArray_ZEROS(1, <cnp.npy_intp*>&batch, cnp.NPY_BOOL, False)
    cdef char* seen = <char*>data_of(marks)
    for i in range(count):
        if seen[index[i]]:
            return None
        seen[index[i]] = True
    return result


cdef cnp.ndarray like_state(cnp.ndarray state, Size count):
    if state is None:
        return None
    cdef cnp.npy_intp[3] shape = [state.shape[0], count, state.shape[2]]
    return new_array(3, shape, cnp.PyArray_TYPE(state))


cdef void move_rows(cnp.ndarray state, cnp.ndarray index, cnp.ndarray picked) noexcept:
    """Copies those rows of a state to `picked`; or without that, zeroes them."""
    if state is None:
        return
    cdef Size layer, i, count = index.shape[0], size = state.shape[2] * cnp.PyArray_ITEMSIZE(state)
    cdef char* row
    for layer in range(state.shape[0]):
        for i in range(count):
            row = <char*>data_of(state) + (layer * state.shape[1] + (<Size*>data_of(index))[i]) * size
            if picked is None:
                memset(row, 0, size)
            else:
                memcpy(<char*>data_of(picked) + (layer * count + i) * size, row, size)


@cython.auto_pickle(False)
cdef class StreamBase:
    """Holds only the state, as contiguous (L, N, size) arrays. Each call takes the layer's current weights."""

    cdef public object _layer
    cdef public cnp.ndarray _h, _c
    cdef public bint _batch_first
    cdef bint busy

    cdef Weights enter(self):
        """Marks the stream as in use; or gives None if it already is, or cannot be used."""
        snapshot = None if self._h is None else self._layer._weights
        cdef Weights weights = None if snapshot is None else snapshot.packed
        if weights is None or self.busy:
            return None
        self.busy = True
        return weights

    cdef int advance(self, Weights weights, cnp.ndarray x, cnp.ndarray y, cnp.ndarray index) except -1:
        """One step, on contiguous arrays."""
        cdef const c.Sizes* sizes = &weights.stack.sizes
        cdef c.RecurrentCall call
        c.start_forward(&call, self._h.shape[1] if index is None else index.shape[0], 1)
        call.batch.state_rows = <Size*>data_of(index)
        call.x = c.Series(<char*>data_of(x), 0, sizes.inputs * sizes.itemsize, 0)
        call.y = c.Series(<char*>data_of(y), 0, sizes.outputs * sizes.itemsize, 0)
        point_at_states(call.initial, sizes, self._h.shape[1], self._h, self._c)
        point_at_states(call.final, sizes, self._h.shape[1], self._h, self._c)
        return run_forward(weights, &call, NULL, False)

    cdef try_step(self, Weights weights, x, out, rows):
        cdef const c.Sizes* sizes = &weights.stack.sizes
        cdef cnp.ndarray index = None if rows is None else try_rows(rows, self._h.shape[1], True)
        cdef cnp.npy_intp[2] shape = [self._h.shape[1] if index is None else index.shape[0], sizes.outputs]
        if (index is None and rows is not None) or not is_step(x, shape[0], sizes.inputs, sizes.itemsize):
            return None
        cdef int ndim = cnp.PyArray_NDIM(x)
        if out is None:
            out = new_array(ndim, &shape[2 - ndim], cnp.PyArray_TYPE(x))
        elif not (is_step(out, shape[0], sizes.outputs, sizes.itemsize) and cnp.PyArray_NDIM(out) == ndim
                  and cnp.PyArray_ISWRITEABLE(out) and apart(x, out)):
            return None
        self.advance(weights, x, out, index)
        return out

    def step(self, x, out=None, *, rows=None):
        """Advances by one step: (N, I) to (N, H), or (I,) to (H,) for one sequence.

        With `rows`, indices or a mask, only those sequences advance, and x and the result hold only them, in order.
        """
        cdef Weights weights = self.enter()
        if weights is not None:
            try:
                y = self.try_step(weights, x, out, rows)
            finally:
                self.busy = False
            if y is not None:
                return y
        return self._checked_step(x, out, rows)

    def _step(self, Weights weights not None, cnp.ndarray x not None, cnp.ndarray y not None, cnp.ndarray index):
        """For checked arguments, with the stream in Use."""
        self.advance(weights, x, y, index)

    cdef try_run(self, Weights weights, x):
        cdef const c.Sizes* sizes = &weights.stack.sizes
        cdef Size count = self._h.shape[1]
        cdef cnp.npy_intp[3] shape
        cdef int ndim = cnp.PyArray_NDIM(x) if is_plain(x, sizes.itemsize) else 0
        cdef int step_axis = ndim == 3 and self._batch_first, sequence_axis = 1 - step_axis if ndim == 3 else -1
        if not (ndim == 3 and cnp.PyArray_DIM(x, sequence_axis) == count or ndim == 2 and count == 1):
            return None
        if cnp.PyArray_DIM(x, ndim - 1) != sizes.inputs:
            return None
        memcpy(shape, cnp.PyArray_DIMS(x), ndim * sizeof(cnp.npy_intp))
        shape[ndim - 1] = sizes.outputs
        cdef cnp.ndarray y = new_array(ndim, shape, cnp.PyArray_TYPE(x))
        # The new state goes elsewhere, so that an interrupted call leaves the old one.
        cdef cnp.ndarray h = like_state(self._h, count), cell = like_state(self._c, count)
        cdef Layout layout = Layout.__new__(Layout, count, shape[step_axis], step_axis, sequence_axis)
        cdef c.RecurrentCall call
        c.start_forward(&call, count, shape[step_axis])
        call.x, call.y = layout.series(x, 0), layout.series(y, 0)
        point_at_states(call.initial, sizes, count, self._h, self._c)
        point_at_states(call.final, sizes, count, h, cell)
        run_forward(weights, &call, NULL, True)
        self._h, self._c = h, cell
        return y

    def run(self, x, *, lengths=None, rows=None, resets=None):
        """Advances by a chunk of steps, laid out as the layer's input; each sequence by its `lengths`.

        `rows` is as for `step`. Where `resets` is true, that sequence's state is zero before that step.
        """
        cdef Weights weights = self.enter() if lengths is None and rows is None and resets is None else None
        if weights is not None:
            try:
                y = self.try_run(weights, x)
            finally:
                self.busy = False
            if y is not None:
                return y
        return self._checked_run(x, lengths, rows, resets)

    def reset(self, rows=None, state=None):
        """Sets those rows, or all, to zeros or to `state`, which holds only them."""
        if state is None and self.enter() is not None:
            try:
                if rows is None:
                    rows = cnp.PyArray_Arange(0, self._h.shape[1], 1, cnp.NPY_INTP)
                index = try_rows(rows, self._h.shape[1], False)
                if index is not None:
                    move_rows(self._h, index, None)
                    move_rows(self._c, index, None)
                    return
            finally:
                self.busy = False
        self._checked_reset(rows, state)

    def select(self, rows):
        """Keeps these rows, in this order. They may repeat, and their number becomes the batch."""
        if self.enter() is not None:
            try:
                index = try_rows(rows, self._h.shape[1], False)
                if index is not None:
                    return self._select(index)
            finally:
                self.busy = False
        self._checked_select(rows)

    cpdef _select(self, cnp.ndarray index):
        """For checked indices, with the stream in Use."""
        cdef cnp.ndarray h = like_state(self._h, index.shape[0]), cell = like_state(self._c, index.shape[0])
        move_rows(self._h, index, h)
        move_rows(self._c, index, cell)
        self._h, self._c = h, cell


@cython.auto_pickle(False)
cdef class Use:
    """Marks a stream as in use. The GIL makes the test and the mark one action."""

    cdef StreamBase stream

    def __cinit__(self, StreamBase stream not None):
        self.stream = stream

    def __enter__(self):
        if self.stream.busy:
            raise RuntimeError("this stream is in use by another thread; give each thread its own")
        self.stream.busy = True

    def __exit__(self, *exception):
        self.stream.busy = False


cdef inline bint is_step(object array, Size count, Size width, Size itemsize) noexcept:
    """Whether it is a plain array with a row of that width for each of so many sequences."""
    if not is_plain(array, itemsize):
        return False
    if cnp.PyArray_NDIM(array) == 1:
        return count == 1 and cnp.PyArray_DIM(array, 0) == width
    return cnp.PyArray_NDIM(array) == 2 and cnp.PyArray_DIM(array, 0) == count and cnp.PyArray_DIM(array, 1) == width
