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


@cython.auto_pickle(False)
cdef class StreamBase:
    """Holds only the state. Each call takes the layer's current weights.

    The methods whose names start with an underscore are for checked arguments, and for a stream that is in use.
    """

    cdef c.RecurrentStream stream
    cdef readonly object _layer
    cdef bint batch_first, starts_from_zeros

    def _open(self, layer, Size batch):
        cdef PackedStack weights = layer._current().packed
        self.batch_first, self.starts_from_zeros = layer.batch_first, not layer.initial_states
        if self._layer is not None:
            raise RuntimeError("this Stream is already initialised")
        check_status(c.mp_stream_open(&self.stream, weights.weights, batch, False), "for a stream")
        self._layer = layer

    def __dealloc__(self):
        c.mp_stream_close(&self.stream)

    @property
    def batch(self):
        """N, the number of sequences."""
        return self.stream.count

    cdef PackedStack enter(self):
        """Marks the stream as in use; or gives None if it already is, or cannot be used."""
        snapshot = None if self._layer is None else self._layer._weights
        cdef PackedStack weights = None if snapshot is None else snapshot.packed
        return None if weights is None or c.mp_stream_enter(&self.stream, False) else weights

    cdef Size count_of(self, cnp.ndarray index) noexcept:
        return self.stream.count if index is None else index.shape[0]

    cdef int advance(self, PackedStack weights, c.RecurrentCall* call, cnp.ndarray index,
                     bint interruptible) except -1:
        cdef bint brief = weights.is_brief(&call.batch)
        cdef c.Threads threads = own_threads(interruptible and not brief)
        cdef int status
        call.batch.state_rows = <Size*>data_of(index)
        if brief:
            status = c.mp_stream_run(&self.stream, weights.weights, call, &threads)
        else:
            with nogil:
                status = c.mp_stream_run(&self.stream, weights.weights, call, &threads)
        return check_status(status, "to run this batch")

    cdef int take_step(self, PackedStack weights, cnp.ndarray x, cnp.ndarray y, cnp.ndarray index) except -1:
        cdef const c.Sizes* sizes = &self.stream.sizes
        cdef c.RecurrentCall call
        c.start_forward(&call, self.count_of(index), 1)
        call.x = c.Series(<char*>data_of(x), 0, sizes.inputs * sizes.itemsize, 0)
        call.y = c.Series(<char*>data_of(y), 0, sizes.outputs * sizes.itemsize, 0)
        return self.advance(weights, &call, index, False)

    cdef int take_steps(self, PackedStack weights, ArrayLayout layout, cnp.ndarray x, cnp.ndarray y,
                        cnp.ndarray resets, cnp.ndarray index) except -1:
        cdef c.RecurrentCall call
        c.start_forward(&call, 0, 0)
        call.batch, call.resets = layout.batch, layout.series(resets, 0)
        call.x, call.y = layout.series(x, 0), layout.series(y, 0)
        return self.advance(weights, &call, index, True)

    def _step(self, PackedStack weights not None, cnp.ndarray x not None, cnp.ndarray y not None, cnp.ndarray index):
        self.take_step(weights, x, y, index)

    def _run(self, PackedStack weights not None, ArrayLayout layout not None, cnp.ndarray x not None,
             cnp.ndarray y not None, cnp.ndarray resets, cnp.ndarray index):
        self.take_steps(weights, layout, x, y, resets, index)

    def _read(self, cnp.ndarray h not None, cnp.ndarray cell):
        c.mp_stream_read(&self.stream, NULL, self.stream.count, data_of(h), data_of(cell))

    def _write(self, cnp.ndarray index, cnp.ndarray h, cnp.ndarray cell):
        c.mp_stream_write(&self.stream, <Size*>data_of(index), self.count_of(index), data_of(h), data_of(cell))

    cpdef _select(self, cnp.ndarray index):
        check_status(c.mp_stream_select(&self.stream, <Size*>data_of(index), index.shape[0]), "for a stream")

    cdef try_step(self, PackedStack weights, x, out, rows):
        cdef const c.Sizes* sizes = &self.stream.sizes
        cdef cnp.ndarray index = None if rows is None else try_rows(rows, self.stream.count, True)
        cdef cnp.npy_intp[2] shape = [self.count_of(index), sizes.outputs]
        if (index is None and rows is not None) or not is_step(x, shape[0], sizes.inputs, sizes.itemsize):
            return None
        cdef int ndim = cnp.PyArray_NDIM(x)
        if out is None:
            out = new_array(ndim, &shape[2 - ndim], cnp.PyArray_TYPE(x))
        elif not (is_step(out, shape[0], sizes.outputs, sizes.itemsize) and cnp.PyArray_NDIM(out) == ndim
                  and cnp.PyArray_ISWRITEABLE(out) and apart(x, out)):
            return None
        self.take_step(weights, x, out, index)
        return out

    def step(self, x, out=None, *, rows=None):
        """Advance by one step.

        Parameters
        ----------
        x : array_like
            (N, I), or (I,) for one sequence.
        out : ndarray, optional
            Receives the result. It must be writable, and have the result's exact shape and dtype.
        rows : array_like, optional
            The sequences that advance, as distinct indices or as a boolean mask of N entries. `x` and the
            result then hold only those, in that order.

        Returns
        -------
        ndarray
            The last layer's output: (N, P), or (P,) if `x` is (I,).
        """
        cdef PackedStack weights = self.enter()
        if weights is not None:
            try:
                y = self.try_step(weights, x, out, rows)
            finally:
                c.mp_stream_leave(&self.stream)
            if y is not None:
                return y
        return self._checked_step(x, out, rows)

    cdef try_run(self, PackedStack weights, x):
        cdef const c.Sizes* sizes = &self.stream.sizes
        cdef Size count = self.stream.count
        cdef cnp.npy_intp[3] shape
        cdef int ndim = cnp.PyArray_NDIM(x) if is_plain(x, sizes.itemsize) else 0
        cdef int step_axis = ndim == 3 and self.batch_first, sequence_axis = 1 - step_axis if ndim == 3 else -1
        if not (ndim == 3 and cnp.PyArray_DIM(x, sequence_axis) == count or ndim == 2 and count == 1):
            return None
        if cnp.PyArray_DIM(x, ndim - 1) != sizes.inputs:
            return None
        memcpy(shape, cnp.PyArray_DIMS(x), ndim * sizeof(cnp.npy_intp))
        shape[ndim - 1] = sizes.outputs
        cdef cnp.ndarray y = new_array(ndim, shape, cnp.PyArray_TYPE(x))
        cdef ArrayLayout layout = ArrayLayout.__new__(ArrayLayout, count, shape[step_axis], step_axis, sequence_axis)
        self.take_steps(weights, layout, x, y, None, None)
        return y

    def run(self, x, *, lengths=None, rows=None, resets=None):
        """Advance by a chunk of steps.

        Parameters
        ----------
        x : array_like
            (T, N, I), or (N, T, I) if the layer is `batch_first`, or (T, I) for one sequence.
        lengths : array_like, optional
            N integers from 0 to T: the steps by which each sequence advances.
        rows : array_like, optional
            The sequences that advance, as for `step`. The other arguments and the result hold only those.
        resets : array_like, optional
            Booleans, shaped as `x` without I. Where one is true, the state is zero before that step.

        Returns
        -------
        ndarray
            The last layer's output, laid out as `x` with P features.
        """
        cdef PackedStack weights = self.enter() if lengths is None and rows is None and resets is None else None
        if weights is not None:
            try:
                y = self.try_run(weights, x)
            finally:
                c.mp_stream_leave(&self.stream)
            if y is not None:
                return y
        return self._checked_run(x, lengths, rows, resets)

    def reset(self, rows=None, state=None):
        """Start some or all of the sequences afresh.

        Parameters
        ----------
        rows : array_like, optional
            The sequences to reset, as indices or as a boolean mask of N entries. The default is all.
        state : array_like or tuple, optional
            `h`, or `(h, c)` for an LSTM, each (L, number of rows, size). The default is the layer's initial
            state, which is zeros unless it is learned.
        """
        cdef cnp.ndarray index
        if state is None and self.starts_from_zeros and self.enter() is not None:
            try:
                index = None if rows is None else try_rows(rows, self.stream.count, False)
                if rows is None or index is not None:
                    c.mp_stream_write(&self.stream, <Size*>data_of(index), self.count_of(index), NULL, NULL)
                    return
            finally:
                c.mp_stream_leave(&self.stream)
        self._checked_reset(rows, state)

    def select(self, rows):
        """Reorder, repeat or drop sequences, as a beam search does.

        Parameters
        ----------
        rows : array_like
            The sequences to keep, as indices or as a boolean mask of N entries. Their number becomes N.
        """
        if self.enter() is not None:
            try:
                index = try_rows(rows, self.stream.count, False)
                if index is not None:
                    return self._select(index)
            finally:
                c.mp_stream_leave(&self.stream)
        self._checked_select(rows)


@cython.auto_pickle(False)
cdef class InUse:
    """Marks a stream as in use for a `with` block. It is compiled so that Ctrl-C cannot leave the mark behind."""

    cdef StreamBase owner
    cdef bint replaces_all

    def __cinit__(self, StreamBase owner not None, bint replaces_all=False):
        self.owner, self.replaces_all = owner, replaces_all

    def __enter__(self):
        if self.owner._layer is None:
            raise RuntimeError("this Stream is not initialised")
        cdef int answer = c.mp_stream_enter(&self.owner.stream, self.replaces_all)
        if answer == c.MP_STREAM_BUSY:
            raise RuntimeError("this stream is in use by another thread; give each thread its own")
        if answer == c.MP_STREAM_TORN:
            raise RuntimeError("another thread was advancing this stream when the process was forked; reset() it")

    def __exit__(self, *exception):
        c.mp_stream_leave(&self.owner.stream)


cdef inline bint is_step(object array, Size count, Size width, Size itemsize) noexcept:
    """Whether it is a plain array with a row of that width for each of so many sequences."""
    if not is_plain(array, itemsize):
        return False
    if cnp.PyArray_NDIM(array) == 1:
        return count == 1 and cnp.PyArray_DIM(array, 0) == width
    return cnp.PyArray_NDIM(array) == 2 and cnp.PyArray_DIM(array, 0) == count and cnp.PyArray_DIM(array, 1) == width
