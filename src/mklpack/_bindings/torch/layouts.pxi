# How a layer's input lies in memory, and new tensors for its output.

cdef extern from "_engine/engine.h" nogil:
    int mp_transpose(const c.Backend*, Size count, Size rows, Size columns, const void* x, void* y, const c.Threads*)


cdef with_few_faults(tensor):
    """Of a new tensor. Fresh memory takes longer to fault in, page by page, than most layers take to fill it."""
    cdef size_t size = tensor.nbytes
    if size >= 2 << 20:
        c.mp_advise_huge_pages(address(tensor), size)
    return tensor


cdef new_output(like, tuple shape):
    """An empty contiguous tensor, of at least one axis."""
    return with_few_faults(new_like(like, shape))


cdef Size product_of(tuple sizes) except -1:
    cdef Size total = 1
    for size in sizes:
        total *= <Size>size
    return total


cdef c.Backend own_kernels(dtype) noexcept:
    """For layers without a product. MKL's vector maths would make some of them slower than PyTorch's."""
    return c.mp_backend(c.MP_NATIVE, itemsize_of(dtype), c.MP_FULL)


cdef char* address_as_is(tensor, dtype) except NULL:
    """Of values that the engine can read where they lie, whatever their strides."""
    cdef char* data = typed_address(tensor, dtype)
    if <size_t>data % itemsize_of(dtype) or tensor.is_neg():
        raise Unfit
    return data


cdef Size leading_stride(tensor, Size* length) except -1:
    """Takes a tensor for rows, each a run of `length` values. Returns the stride between them, or 0 if it is not so."""
    cdef tuple shape = shape_of(tensor), strides = tensor.stride()
    cdef Size axis, size, stride, between = 0, expected = 1
    length[0] = 1
    for axis in reversed(range(len(shape))):
        size, stride = shape[axis], strides[axis]
        if size == 1:
            continue
        if stride != expected:
            if between or stride < expected:
                return 0
            between = stride
        elif not between:
            length[0] *= size
        expected = stride * size
    return between or length[0]


cdef c.Rows as_rows(tensor, dtype, Size length, list copies) except *:
    """The runs along a tensor's last axis, which has `length` values: where they lie, or in a copy."""
    cdef Size itemsize = itemsize_of(dtype), run, stride
    cdef Placement placement
    if locate(tensor, &placement) and not is_dense(&placement):
        stride = leading_stride(tensor, &run)
        if stride and run == length:
            return c.dense(address_as_is(tensor, dtype), stride * itemsize)
    return c.dense(dense_address(tensor, dtype, None, copies), length * itemsize)


cdef new_laid_out(like, tuple shape, bint channels_last):
    if channels_last:
        return with_few_faults(like.new_empty_strided(shape, usual_strides(shape, True)))
    return new_output(like, shape)


def laid_out(x, bint channels_last):
    """A copy of x with its second axis last in memory, or else a contiguous one."""
    dtype = dtype_of(x)
    cdef tuple shape = shape_of(x)
    cdef char* source = address_as_is(x, dtype)
    y = new_laid_out(x, shape, channels_last)
    if len(shape) < 3 or x.stride() != usual_strides(shape, not channels_last):
        return y.copy_(x)
    cdef Size count = shape[0], channels = shape[1], places = product_of(shape[2:])
    cdef c.Backend backend = own_kernels(dtype)
    cdef c.Threads threads = threads_for_call(False)
    cdef char* target = address(y)
    with nogil:
        mp_transpose(&backend, count, channels if channels_last else places, places if channels_last else channels,
                     source, target, &threads)
    return y


def layout_of(x):
    """Its shape and strides, or None if it is no plain tensor on the CPU."""
    cdef Placement placement
    if not locate(x, &placement):
        return None
    placement.data = NULL
    return (<char*>&placement)[:sizeof(placement)]


def is_smaller(x, Size values, Size unless_contiguous=0):
    """Whether x is a plain tensor of fewer values, in float32's worth of bytes. A tracer does not see the question."""
    cdef Size size
    if not is_plain(x):
        return False
    try:
        size = x.nbytes
        return size < 4 * values or (size < 4 * unless_contiguous and not x.is_contiguous())
    except RuntimeError:  # a sparse tensor has no such count
        return False
