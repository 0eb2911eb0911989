# The activations over whole arrays, on as many threads as the work is worth.
#
# The Python functions take anything, and return None unless the arrays are fit for the kernels as they are. The usual
# call thus pays for no checks in Python.

cdef extern from "_engine/kernels/pointwise/softmax.h" nogil:
    enum:
        SOFTMAX_PLAIN, SOFTMAX_LOGARITHM, SOFTMAX_FROM_OUTPUT

    ctypedef struct Softmax:
        Size length, inner
        int form
        VectorMath math
        const void* x
        const void* dy
        void* out

    ctypedef struct Softmaxes "struct SoftmaxKernels":
        size_t (*scratch_bytes)(const Softmax*) noexcept nogil
        void (*run)(const Softmax*, Size, Size, void*) noexcept nogil

cdef enum:
    TASK_ELEMENTS = 32768
    HOLD_GIL_ELEMENTS = 16384  # a few microseconds of work, to which releasing the GIL would add noticeably

PLAIN, LOGARITHM, FROM_OUTPUT = SOFTMAX_PLAIN, SOFTMAX_LOGARITHM, SOFTMAX_FROM_OUTPUT


cdef struct Mapping:
    const c.Backend* backend
    const Activation* f
    const char* x
    const char* dy
    char* out
    Size count
    bint from_output  # x holds f(x), which is enough for the slopes of tanh and sigmoid


cdef void map_part(void* context, Size index, int _thread) noexcept nogil:
    cdef const Mapping* job = <Mapping*>context
    cdef Size count = min(<Size>TASK_ELEMENTS, job.count - index * TASK_ELEMENTS)
    cdef Size at = index * TASK_ELEMENTS * job.backend.kernels.itemsize
    if job.dy:
        job.backend.kernels.activations.backward(
            job.f, job.backend.math, job.x + at, job.x + at if job.from_output else NULL, job.dy + at, job.out + at,
            count)
    else:
        job.backend.kernels.activations.forward(job.f, job.backend.math, job.x + at, job.out + at, count)


cdef int map_all(Mapping* job, bint interruptible) noexcept nogil:
    cdef bint cheap = job.from_output or job.f.kind in (c.ACT_RELU, c.ACT_ABS, c.ACT_LEAKY_RELU, c.ACT_HARD_SIGMOID)
    cdef Team team
    if job.count <= TASK_ELEMENTS:
        map_part(job, 0, 0)
        return 0
    begin_team(&team, (5.0 if cheap else 16.0) * job.count, interruptible)
    c.mp_team_run(&team, map_part, job, divide_up(job.count, TASK_ELEMENTS))
    c.mp_team_end(&team)
    return -1 if team.stopped else 0


cdef void activate(const c.Backend* backend, const Activation* f, const void* x, const void* dy, void* out,
                   Size count) noexcept nogil:
    cdef Mapping job = Mapping(backend, f, <const char*>x, <const char*>dy, <char*>out, count, False)
    map_all(&job, False)


cdef struct Lines:
    const Softmaxes* kernels
    Softmax softmax
    Size count, per_task
    char* scratch
    size_t scratch_bytes


cdef void normalize_lines(void* context, Size index, int thread) noexcept nogil:
    cdef const Lines* job = <Lines*>context
    cdef Size first = index * job.per_task
    job.kernels.run(&job.softmax, first, min(first + job.per_task, job.count), job.scratch + thread * job.scratch_bytes)


cdef int softmax(const c.Backend* backend, int form, const void* x, const void* dy, void* out,
                 Size outer, Size length, Size inner, bint interruptible) noexcept nogil:
    cdef Lines job
    cdef Team team
    cdef Size tasks
    if outer == 0 or length == 0 or inner == 0:
        return 0
    job.kernels = <const Softmaxes*>backend.kernels.softmax
    job.softmax = Softmax(length, inner, form, backend.math, x, dy, out)
    job.count, job.scratch_bytes = outer * inner, job.kernels.scratch_bytes(&job.softmax)
    # Strided lines share cache lines with their neighbours, so they go to a task 16 at a time.
    job.per_task = round_up(divide_up(TASK_ELEMENTS, length), 1 if inner == 1 else 16)
    tasks = divide_up(job.count, job.per_task)
    begin_team(&team, 24.0 * job.count * length, interruptible)
    job.scratch = <char*>c.mp_block_new(min(team.size, tasks) * job.scratch_bytes, False)
    if job.scratch:
        c.mp_team_run(&team, normalize_lines, &job, tasks)
    c.mp_team_end(&team)
    c.mp_block_free(job.scratch)
    return -1 if team.stopped else job.scratch == NULL


cdef inline c.Backend backend_for(bint on_mkl, Size itemsize) noexcept:
    return c.mp_backend(c.MP_MKL if on_mkl else c.MP_NATIVE, itemsize, c.MP_FULL)


cdef inline bint is_like(object value, cnp.ndarray x) noexcept:
    """Whether it is a plain array of x's type and shape."""
    return is_plain(value, cnp.PyArray_ITEMSIZE(x)) and cnp.PyArray_SAMESHAPE(<cnp.ndarray>value, x)


cdef inline bint is_shifted(cnp.ndarray a, cnp.ndarray b) noexcept:
    """Whether two contiguous arrays of one size overlap without coinciding."""
    cdef Size distance = <Size>cnp.PyArray_DATA(a) - <Size>cnp.PyArray_DATA(b)
    return 0 < max(distance, -distance) < cnp.PyArray_NBYTES(a)


cdef cnp.ndarray target_for(object value, object dy, object out):
    """The array to write to, or None if any argument needs converting or is wrong."""
    if not (is_plain(value, 4) or is_plain(value, 8)):
        return None
    cdef cnp.ndarray x = <cnp.ndarray>value
    if dy is not None and not is_like(dy, x):
        return None
    if out is None:
        return new_array(cnp.PyArray_NDIM(x), cnp.PyArray_DIMS(x), cnp.PyArray_TYPE(x))
    if not is_like(out, x) or not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>out) or is_shifted(<cnp.ndarray>out, x):
        return None
    return None if dy is not None and is_shifted(<cnp.ndarray>out, <cnp.ndarray>dy) else <cnp.ndarray>out


cdef map_arrays(bint on_mkl, tuple code, x, dy, out, bint from_output):
    cdef Activation f = activation_of(code)
    cdef cnp.ndarray target = target_for(x, dy, out)
    if target is None:
        return None
    cdef c.Backend backend = backend_for(on_mkl, cnp.PyArray_ITEMSIZE(target))
    cdef Mapping job = Mapping(&backend, &f, <char*>data_of(<cnp.ndarray>x), <char*>data_of(<cnp.ndarray>dy),
                               <char*>data_of(target), cnp.PyArray_SIZE(target), from_output)
    cdef int status
    if job.count <= HOLD_GIL_ELEMENTS:
        map_all(&job, False)
    else:
        with nogil:
            status = map_all(&job, True)
        check_status(status, "for an activation")
    return target


def try_activation(bint on_mkl, tuple code, x, dy, out):
    """f(x), or with a dy the gradient of x. code is (kind, alpha, beta)."""
    return map_arrays(on_mkl, code, x, dy, out, False)


def try_from_output(bint on_mkl, tuple code, y, dy, out):
    """The gradient of tanh or sigmoid, given its output."""
    return map_arrays(on_mkl, code, y, dy, out, True)


def activation_gradient(Backend backend not None, tuple code, cnp.ndarray x not None, cnp.ndarray dy not None):
    """For a layer, whose arrays are already fit: contiguous, and alike."""
    return map_arrays(backend.backend.math != NULL, code, x, dy, None, False)


def try_softmax(bint on_mkl, tuple code, x, dy, out):
    """As try_activation, for code = (form, axis). An axis that x lacks also gives None."""
    cdef int form, axis, other, status
    form, axis = code
    cdef cnp.ndarray target = target_for(x, dy, out)
    if target is None or not -target.ndim <= axis < target.ndim:
        return None
    if axis < 0:
        axis += target.ndim
    cdef Size outer = 1, length = target.shape[axis], inner = 1
    for other in range(axis):
        outer *= target.shape[other]
    for other in range(axis + 1, target.ndim):
        inner *= target.shape[other]
    cdef c.Backend backend = backend_for(on_mkl, cnp.PyArray_ITEMSIZE(target))
    cdef void* source = data_of(<cnp.ndarray>x)
    cdef void* gradient = data_of(<cnp.ndarray>dy)
    cdef void* result = data_of(target)
    with nogil:
        status = softmax(&backend, form, source, gradient, result, outer, length, inner, True)
    check_status(status, "for an activation")
    return target
