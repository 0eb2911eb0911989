# From tensors to addresses. Tensor.numpy() would be slower, and would make the storage unresizable for good.

cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter
cdef object float32 = torch.float32, float64 = torch.float64
cdef object is_grad_enabled = torch.is_grad_enabled, is_inference_mode_enabled = torch.is_inference_mode_enabled


cdef inline bint is_plain(tensor) noexcept:
    return type(tensor) is Tensor or type(tensor) is Parameter


cdef inline Size itemsize_of(dtype) noexcept:
    return 4 if dtype is float32 else 8


cdef unfit(tensor):
    return Unfit(obstacle([tensor]) or "")


cpdef dtype_of(tensor):
    """float32 or float64."""
    if is_plain(tensor):
        dtype = tensor.dtype
        if dtype is float32 or dtype is float64:
            return dtype
    raise unfit(tensor)


def need_gradient(list weights, *others):
    """Whether autograd has to record a call on these tensors. Any of `others` may be None."""
    cdef bint needed = False
    if is_grad_enabled():
        for tensors in (weights, others):
            for tensor in tensors:
                if tensor is not None:
                    if not is_plain(tensor):
                        raise unfit(tensor)
                    needed = needed or tensor.requires_grad
    return needed and not is_inference_mode_enabled()


cdef inline bint may_be_freed(tensor, const char* data) except -1:
    """A view of a storage that was freed has its offset for an address. Most addresses are beyond any offset."""
    return <size_t>data < (<size_t>1 << 40) and <size_t>data <= 16 * <size_t>tensor.storage_offset()


cdef char* address(tensor) except NULL:
    """Of a plain tensor. An empty one has none, nor has one that only stands for values, or for a batch of them."""
    cdef size_t number = 0
    if is_plain(tensor):
        try:
            number = tensor.data_ptr()
        except RuntimeError:
            pass
    if not number:
        raise unfit(tensor)
    cdef Placement placement
    if may_be_freed(tensor, <char*>number) and locate(tensor, &placement):
        stored_bytes(tensor, &placement, tensor.element_size())
    return <char*>number


cdef tuple shape_of(tensor):
    if is_plain(tensor):
        try:
            return <tuple>tensor.shape
        except RuntimeError:  # a nested tensor has none
            pass
    raise unfit(tensor)


def rows_of(tensor):
    """How many rows it has, each as long as its last axis."""
    cdef Placement placement
    if not locate(tensor, &placement):
        raise unfit(tensor)
    return count_rows(&placement)


cdef bint has_shape(tensor, tuple shape) except -1:
    return PyObject_RichCompareBool(shape, shape_of(tensor), Py_EQ)


cdef struct View:
    char* data
    Size strides[3]  # in bytes; those of the axes before the last, and 0 beyond


cdef char* typed_address(tensor, dtype) except NULL:
    cdef char* data = address(tensor)
    if tensor.dtype is not dtype or not tensor.is_cpu:
        raise unfit(tensor)
    return data


cdef inline new_like(tensor, tuple shape):
    return tensor.new_empty(*shape)  # PyTorch parses separate sizes in two thirds of a tuple's time


cdef contiguous(tensor):
    return tensor.clone(memory_format=torch.contiguous_format)


cdef look(tensor, dtype, Size itemsize, tuple shape, View* view, list copies):
    """Views a tensor of up to three axes, or a copy if its rows are not contiguous. `shape` is None if it is known."""
    view[0] = View(NULL, [0, 0, 0])
    if tensor is None:
        return
    cdef Placement placement
    cdef Size axis
    place(tensor, dtype, shape, &placement)
    if may_be_freed(tensor, placement.data):
        address(tensor)  # which says what is wrong, if it has no values
    if not 0 < placement.axes <= 4:
        raise Unfit
    if placement.strides[placement.axes - 1] != 1 or <size_t>placement.data % itemsize or tensor.is_neg():
        copies.append(contiguous(tensor))
        locate(copies[-1], &placement)
    view.data = placement.data
    for axis in range(placement.axes - 1):
        view.strides[axis] = placement.strides[axis] * itemsize


cdef int place(tensor, dtype, tuple shape, Placement* placement) except -1:
    """Locates a tensor that must have this dtype, and this shape unless that is None."""
    cdef Size axis
    if not locate(tensor, placement) or tensor.dtype is not dtype:
        raise unfit(tensor)
    if shape is not None and len(shape) != placement.axes:
        raise Unfit
    for axis in range(placement.axes):
        if not placement.shape[axis] or (shape is not None and placement.shape[axis] != <Size>shape[axis]):
            raise Unfit
    return 0


cdef char* dense_address(tensor, dtype, tuple shape, list copies) except NULL:
    """Of a tensor's values, or of a contiguous copy. `shape` may be None."""
    cdef Placement placement
    cdef Size itemsize = itemsize_of(dtype)
    place(tensor, dtype, shape, &placement)
    # To look at a passing tensor's storage would take as long as a small product.
    if type(tensor) is Parameter or may_be_freed(tensor, placement.data):
        if not stored_bytes(tensor, &placement, itemsize):
            raise Unfit
    if is_dense(&placement) and not (<size_t>placement.data % itemsize or tensor.is_neg()):
        return placement.data
    copies.append(contiguous(tensor))
    return address(copies[-1])


cdef char* optional_address(tensor, dtype, tuple shape, list copies) except? NULL:
    return NULL if tensor is None else dense_address(tensor, dtype, shape, copies)


@cython.final
cdef class Memory:
    """Some bytes, for as long as the object lives."""

    cdef void* data

    def __cinit__(self, size_t size):
        self.data = PyMem_Malloc(size)
        if not self.data:
            raise MemoryError

    def __dealloc__(self):
        PyMem_Free(self.data)
