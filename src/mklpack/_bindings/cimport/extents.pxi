# The memory that a caller's pointer stands for: whether it can exist, and whether it overlaps another's.

cdef struct Extent:
    const char* data  # NULL for an array that was left out, which overlaps nothing
    Size rows, columns, stride  # in elements
    Size itemsize


cdef inline Extent matrix(const void* data, Size rows, Size columns, Size stride, Size itemsize) noexcept nogil:
    return Extent(<const char*>data, rows, columns, stride, itemsize)


cdef inline Extent vector(const void* data, Size count, Size itemsize) noexcept nogil:
    return matrix(data, 1, count, count, itemsize)


cdef inline bint is_possible(Size a, Size b, Size c) noexcept nogil:
    """Whether three sizes are not negative, and any product of them is within the largest address space."""
    return min(a, b, c) >= 0 and <double>max(a, 1) * <double>max(b, 1) * <double>max(c, 1) < 2.0 ** 56


cdef inline size_t row_start(Extent m, Size row) noexcept nogil:
    return <size_t>m.data + row * m.stride * m.itemsize


cdef inline size_t row_end(Extent m, Size row) noexcept nogil:
    return row_start(m, row) + m.columns * m.itemsize


cdef inline bint overlap(Extent a, Extent b) noexcept nogil:
    """Whether they share a byte. Two blocks of columns of one matrix do not."""
    cdef Size i = 0, j = 0
    if not (a.data and a.rows and a.columns and b.data and b.rows and b.columns):
        return False
    if row_end(a, a.rows - 1) <= row_start(b, 0) or row_end(b, b.rows - 1) <= row_start(a, 0):
        return False
    while i < a.rows and j < b.rows:
        if row_end(a, i) <= row_start(b, j):
            i += 1
        elif row_end(b, j) <= row_start(a, i):
            j += 1
        else:
            return True
    return False


cdef inline bint clashes(const Extent* arrays, int count, int written) noexcept nogil:
    """Whether one of the first `written` arrays overlaps any other."""
    cdef int i, j
    for i in range(written):
        for j in range(i + 1, count):
            if overlap(arrays[i], arrays[j]):
                return True
    return False
