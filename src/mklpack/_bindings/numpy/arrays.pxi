# NumPy arrays, as the engine takes them.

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
