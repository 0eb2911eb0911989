# Activations and softmax.
#
# These functions take anything, and return None unless the arrays are fit for the engine as they are. The usual call
# thus pays for no checks in Python.

cdef enum:
    HOLD_GIL_ELEMENTS = 16384  # a few microseconds of work, to which releasing the GIL would add noticeably

PLAIN, LOGARITHM, FROM_OUTPUT = c.SOFTMAX_PLAIN, c.SOFTMAX_LOGARITHM, c.SOFTMAX_FROM_OUTPUT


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


cdef int activate(const c.Backend* backend, const c.Activation* f, const void* x, const void* dy, void* out, Size count,
                  bint from_output) noexcept nogil:
    cdef c.Threads threads = own_threads(True)
    if dy:
        return c.mp_activation_backward(backend, f, x, x if from_output else NULL, dy, out, count, &threads)
    return c.mp_activation_forward(backend, f, x, out, count, &threads)


cdef map_arrays(bint on_mkl, tuple code, x, dy, out, bint from_output):
    cdef c.Activation f = activation_of(code)
    cdef cnp.ndarray target = target_for(x, dy, out)
    if target is None:
        return None
    cdef c.Backend backend = backend_for(on_mkl, cnp.PyArray_ITEMSIZE(target))
    cdef void* source = data_of(<cnp.ndarray>x)
    cdef void* gradient = data_of(<cnp.ndarray>dy)
    cdef void* result = data_of(target)
    cdef Size count = cnp.PyArray_SIZE(target)
    cdef int status
    if count <= HOLD_GIL_ELEMENTS:
        activate(&backend, &f, source, gradient, result, count, from_output)
    else:
        with nogil:
            status = activate(&backend, &f, source, gradient, result, count, from_output)
        check_status(status, "for an activation")
    return target


def try_activation(bint on_mkl, tuple code, x, dy, out):
    """f(x), or with a dy the gradient of x. code is (kind, alpha, beta)."""
    return map_arrays(on_mkl, code, x, dy, out, False)


def try_from_output(bint on_mkl, tuple code, y, dy, out):
    """The gradient of tanh or sigmoid, given its output."""
    return map_arrays(on_mkl, code, y, dy, out, True)


def try_softmax(bint on_mkl, tuple code, x, dy, out):
    """As try_activation, for code = (form, axis). An axis that x lacks also gives None."""
    cdef int form, axis, other, status
    form, axis = code
    cdef cnp.ndarray target = target_for(x, dy, out)
    if target is None or not -target.ndim <= axis < target.ndim:
        return None
    if axis < 0:
        axis += target.ndim
    cdef c.SoftmaxDescription softmax = c.SoftmaxDescription(1, target.shape[axis], 1, form)
    for other in range(axis):
        softmax.outer *= target.shape[other]
    for other in range(axis + 1, target.ndim):
        softmax.inner *= target.shape[other]
    cdef c.Backend backend = backend_for(on_mkl, cnp.PyArray_ITEMSIZE(target))
    cdef void* source = data_of(<cnp.ndarray>x)
    cdef void* gradient = data_of(<cnp.ndarray>dy)
    cdef void* result = data_of(target)
    cdef c.Threads threads = own_threads(True)
    with nogil:
        status = c.mp_softmax(&backend, &softmax, source, gradient, result, &threads)
    check_status(status, "for an activation")
    return target
