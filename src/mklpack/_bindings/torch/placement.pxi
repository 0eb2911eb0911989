# Where a tensor's values lie. Since PyTorch 2.10, DLPack's exchange interface says so in a tenth of Python's time.

cdef enum:
    DLPACK_MAJOR_VERSION = 1
    DLPACK_CPU = 1
    MOST_AXES = 8

# As in dlpack.h.
cdef struct DLTensor:
    char* data
    int32_t device_type, device_id
    int32_t axes
    uint32_t dtype
    const int64_t* shape
    const int64_t* strides
    uint64_t byte_offset

ctypedef int (*DescribeTensor)(void* tensor, DLTensor* description) noexcept

cdef struct DLPackExchange:
    uint32_t major_version, minor_version
    void* unused[4]
    DescribeTensor describe

cdef struct Placement:  # what is not used is zero, so that two can be compared as bytes
    char* data
    Size axes
    size_t dtype  # any number that tells them apart
    Size shape[MOST_AXES]
    Size strides[MOST_AXES]  # in values

cdef DescribeTensor describe_tensor = NULL


def use_dlpack(bint wanted):
    """Returns whether it is in use. Tests turn it off, to take the way of older versions."""
    global describe_tensor
    describe_tensor = NULL
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    cdef const DLPackExchange* exchange
    if wanted and PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        exchange = <const DLPackExchange*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
        if exchange.major_version == DLPACK_MAJOR_VERSION:
            describe_tensor = exchange.describe
    return describe_tensor != NULL


use_dlpack(True)


cdef bint locate(tensor, Placement* placement) except -1:
    """False if it is no plain, strided tensor on the CPU. The address may be that of no values."""
    cdef DLTensor found
    cdef Size axis
    memset(placement, 0, sizeof(Placement))
    if not is_plain(tensor):
        return False
    if describe_tensor:
        if describe_tensor(<void*>tensor, &found):
            PyErr_Clear()
            return False
        if found.device_type != DLPACK_CPU or found.axes > MOST_AXES:
            return False
        placement.data, placement.axes, placement.dtype = found.data + found.byte_offset, found.axes, found.dtype
        for axis in range(found.axes):
            placement.shape[axis], placement.strides[axis] = found.shape[axis], found.strides[axis]
        return True
    try:
        placement.data, shape, strides = <char*><size_t>tensor.data_ptr(), tensor.shape, tensor.stride()
    except RuntimeError:
        return False
    if not tensor.is_cpu or len(shape) > MOST_AXES:
        return False
    dtype = tensor.dtype
    placement.axes, placement.dtype = len(shape), <size_t><void*>dtype
    for axis in range(placement.axes):
        placement.shape[axis], placement.strides[axis] = (<tuple>shape)[axis], (<tuple>strides)[axis]
    return True


cdef Size stored_bytes(tensor, const Placement* placement, Size itemsize) except -1:
    """From its first value to the end of its last, or 0 if it has none to read."""
    cdef Size axis, count = 1
    for axis in range(placement.axes):
        if not placement.shape[axis]:
            return 0
        count += (placement.shape[axis] - 1) * placement.strides[axis]
    cdef Size needed = (<Size>tensor.storage_offset() + count) * itemsize, held = tensor.untyped_storage().nbytes()
    if needed > held and not tensor._is_zerotensor():  # PyTorch's LSTM would crash
        raise RuntimeError(f"a tensor of shape {tuple(tensor.shape)} needs a storage of {needed} bytes, but its own "
                           f"has been resized to {held}")
    return count * itemsize if placement.data else 0


cdef bint is_dense(const Placement* placement) noexcept:
    cdef Size axis, count = 1
    for axis in reversed(range(placement.axes)):
        if placement.shape[axis] != 1 and placement.strides[axis] != count:
            return False
        count *= placement.shape[axis]
    return True


cdef Size count_rows(const Placement* x) noexcept:
    cdef Size axis, rows = 1
    for axis in range(x.axes - 1):
        rows *= x.shape[axis]
    return rows
