"""Streams: the time loop on preallocated memory, and a way from Python into it that costs almost nothing."""

cimport cython
from libc.string cimport memset

from .kernels cimport dense
from .memory cimport apart, block_free, block_new, data_of, is_plain, new_array, plane_of
from .schedule cimport Order
from .sweep cimport Direction
from .team cimport FLUSH_SUBNORMALS, team_begin, team_end
from .timeloop cimport lane_scratch_bytes, run_lane, sweep_work

cnp.import_array()

cdef enum:
    CHUNK_ROWS = 24  # a process may hold thousands of streams


cdef void advance(Stack* stack, Team* team, Rows x, Rows y, Size steps, const Size* rows, Size count) noexcept nogil:
    cdef Lane* lane
    cdef Size i
    for i in range(count):
        stack.sequences[i] = Sequence(i, steps, rows[i] if rows else i)
    for i in range(stack.layers):
        # The loop gathers a step's input before it writes that step's output, so upper layers work in place.
        lane = &stack.lanes[i]
        lane.order, lane.x, lane.y = Order(stack.sequences, count, count), y if i else x, y
        run_lane(team, lane)


@cython.auto_pickle(False)
cdef class Stepper:
    """Owns a Stack. h and c are contiguous (L, N, size) arrays, which it updates in place."""

    def __cinit__(self, weights, Size inputs, cnp.ndarray h not None, cnp.ndarray c):
        self.weights, self.h, self.c = weights, h, c
        self.directions = tuple([layer.directions[0] for layer in weights.packed])
        cdef Stack* stack = &self.stack
        cdef Size i, scratch = 0
        cdef Lane lane
        stack.layers, stack.batch, stack.outputs = h.shape[0], h.shape[1], h.shape[2]
        stack.inputs, stack.itemsize = inputs, cnp.PyArray_ITEMSIZE(h)
        memset(&lane, 0, sizeof(lane))
        lane.order.count, lane.skip, lane.chunk = stack.batch, 1, max(stack.batch, CHUNK_ROWS)
        for i in range(stack.layers):
            lane.sweep = &(<Direction?>self.directions[i]).sweep
            scratch = max(scratch, lane_scratch_bytes(&lane))
            stack.step_work += sweep_work(lane.sweep, 1, stack.batch)
        self.memory = block_new(scratch + stack.layers * sizeof(Lane) + stack.batch * sizeof(Sequence), False)
        if not self.memory:
            raise MemoryError(f"no memory for a stream of {stack.batch} sequences")
        lane.scratch = <char*>self.memory
        stack.lanes = <Lane*>(lane.scratch + scratch)
        stack.sequences = <Sequence*>(stack.lanes + stack.layers)
        for i in range(stack.layers):
            lane.sweep, lane.h, lane.c = &(<Direction?>self.directions[i]).sweep, plane_of(h, i), plane_of(c, i)
            stack.lanes[i] = lane

    def __dealloc__(self):
        block_free(self.memory)


@cython.auto_pickle(False)
cdef class StreamBase:
    """The part of mklpack's Stream that has to be quick. Its subclass checks and converts unusual arguments."""

    cdef public object _layer
    cdef public Stepper _stepper
    cdef bint busy

    def step(self, x, out=None, *, rows=None):
        """Advances by one step: (N, I) to (N, H), or (I,) to (H,) for one sequence.

        With `rows`, only those sequences advance, and x and the result hold only them, in that order.
        """
        cdef Stepper stepper = self._stepper
        if (rows is not None or stepper is None or self.busy or self._layer._weights is not stepper.weights
                or not is_ready(&stepper.stack, x, stepper.stack.inputs)):
            return self._checked_step(x, out, rows)
        cdef int ndim = cnp.PyArray_NDIM(x)
        cdef cnp.npy_intp[2] shape = [stepper.stack.batch, stepper.stack.outputs]
        if out is None:
            out = new_array(ndim, &shape[2 - ndim], cnp.PyArray_TYPE(x))
        elif not (is_ready(&stepper.stack, out, stepper.stack.outputs) and cnp.PyArray_NDIM(out) == ndim
                  and cnp.PyArray_ISWRITEABLE(out) and apart(x, out)):
            return self._checked_step(x, out, rows)
        if self.busy or self._stepper is not stepper:  # the allocation may have let another thread run
            return self._checked_step(x, out, rows)
        self.busy = True
        step_once(stepper, x, out, NULL, stepper.stack.batch)
        self.busy = False
        return out

    def _step(self, cnp.ndarray x not None, cnp.ndarray y not None, cnp.ndarray rows):
        """For checked, contiguous (count, features) arrays, with the stream in Use."""
        step_once(self._stepper, x, y, <const Size*>data_of(rows), x.shape[0])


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


cdef inline bint is_ready(const Stack* stack, object array, Size width) noexcept:
    """Whether the loop can take an array as it is."""
    if not is_plain(array, stack.itemsize):
        return False
    if cnp.PyArray_NDIM(array) == 1:
        return stack.batch == 1 and cnp.PyArray_DIM(array, 0) == width
    return (cnp.PyArray_NDIM(array) == 2 and cnp.PyArray_DIM(array, 0) == stack.batch
            and cnp.PyArray_DIM(array, 1) == width)


cdef void step_once(Stepper stepper, cnp.ndarray x, cnp.ndarray y, const Size* rows, Size count) noexcept:
    cdef Stack* stack = &stepper.stack
    cdef Rows source = dense(data_of(x), stack.inputs * stack.itemsize)
    cdef Rows target = dense(data_of(y), stack.outputs * stack.itemsize)
    cdef Team team
    with nogil:
        team_begin(&team, stack.step_work * count / max(stack.batch, 1), FLUSH_SUBNORMALS)
        advance(stack, &team, source, target, 1, rows, count)
        team_end(&team)
