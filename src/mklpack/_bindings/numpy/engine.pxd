# What mklpack's other compiled modules share with this one.

cimport mklpack._bindings.interface as c
cimport numpy as cnp
from mklpack._bindings.interface cimport Size


cdef class Backend:
    cdef c.Backend backend


cdef class Packed:
    cdef c.Matrix matrix
    cdef bint descending  # the order of the last product; it changes no result


cdef class Stack:
    cdef c.RecurrentStack* stack
    cdef c.Sizes sizes


cdef class Weights:
    cdef c.RecurrentWeights* weights
    cdef readonly Stack stack
    cdef readonly tuple arrays
    cdef double size  # of all the arrays


cdef int default_backend() noexcept nogil

# The pool, and the process's count. If `interruptible`, Python's signal handlers run during the call.
cdef c.Threads own_threads(bint interruptible) noexcept nogil

# From the block cache, if it is large.
cdef cnp.ndarray new_array(int ndim, const cnp.npy_intp* shape, int type_number)


cdef inline int check_status(int status, str purpose) except -1:
    """A call that was stopped passes on the exception that a signal handler left."""
    if status == c.MP_NO_MEMORY:
        raise MemoryError("no memory " + purpose)
    return status


cdef inline c.Activation activation_of(object code) except *:
    """From a (kind, alpha, beta) tuple."""
    cdef c.Activation activation
    activation.kind, activation.alpha, activation.beta = code
    return activation


cdef inline void* data_of(cnp.ndarray array) noexcept:
    return NULL if array is None else cnp.PyArray_DATA(array)


cdef inline c.Rows rows_of(cnp.ndarray matrix) noexcept:
    """A two-axis array whose rows are contiguous. None has NULL data."""
    if matrix is None:
        return c.dense(NULL, 0)
    cdef Size width = cnp.PyArray_DIM(matrix, 1) * cnp.PyArray_ITEMSIZE(matrix)
    # NumPy leaves the stride of a single row arbitrary, and MKL checks it.
    cdef Size stride = cnp.PyArray_STRIDE(matrix, 0) if cnp.PyArray_DIM(matrix, 0) > 1 else width
    return c.dense(cnp.PyArray_DATA(matrix), stride)


cdef inline bint is_plain(object value, Size itemsize) noexcept:
    """Whether it is an ordinary array of floats of this size: contiguous, aligned and in this machine's byte order."""
    return (cnp.PyArray_CheckExact(value) and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value)
            and cnp.PyArray_TYPE(<cnp.ndarray>value) == (cnp.NPY_FLOAT32 if itemsize == 4 else cnp.NPY_FLOAT64))


cdef inline bint apart(cnp.ndarray a, cnp.ndarray b) noexcept:
    """Whether two contiguous arrays share no byte."""
    return (cnp.PyArray_BYTES(a) + cnp.PyArray_NBYTES(a) <= cnp.PyArray_BYTES(b)
            or cnp.PyArray_BYTES(b) + cnp.PyArray_NBYTES(b) <= cnp.PyArray_BYTES(a))
