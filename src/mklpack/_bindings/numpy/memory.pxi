# The block cache, as NumPy's allocator for large results.

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* (*malloc)(void*, size_t) noexcept nogil
        void* (*calloc)(void*, size_t, size_t) noexcept nogil
        void* (*realloc)(void*, void*, size_t) noexcept nogil
        void (*free)(void*, void*, size_t) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        char name[127]
        unsigned char version
        PyDataMemAllocator allocator

    object PyDataMem_SetHandler(object)


cdef void* allocate(void* _context, size_t size) noexcept nogil:
    return c.mp_block_new(size, False)


cdef void* allocate_zeros(void* _context, size_t count, size_t size) noexcept nogil:
    cdef void* block = c.mp_block_new(count * size, False)
    return memset(block, 0, count * size) if block else NULL


cdef void* reallocate(void* _context, void* old, size_t size) noexcept nogil:
    cdef void* block = c.mp_block_new(size, False)
    if block and old:
        memcpy(block, old, min(size, c.mp_block_bytes(old)))
        c.mp_block_free(old)
    return block


cdef void release(void* _context, void* block, size_t _size) noexcept nogil:
    c.mp_block_free(block)


cdef PyDataMem_Handler handler
strcpy(handler.name, b"mklpack")
handler.version = 1
handler.allocator.malloc = allocate
handler.allocator.calloc = allocate_zeros
handler.allocator.realloc = reallocate
handler.allocator.free = release
cdef object handler_capsule = PyCapsule_New(&handler, b"mem_handler", NULL)


cdef cnp.ndarray new_array(int ndim, const cnp.npy_intp* shape, int type_number):
    cdef double size = 4
    cdef int axis
    for axis in range(ndim):
        size *= shape[axis]
    if size < <double>c.BLOCK_LARGE_BYTES:
        return cnp.PyArray_EMPTY(ndim, <cnp.npy_intp*>shape, type_number, False)
    before = PyDataMem_SetHandler(handler_capsule)
    try:
        return cnp.PyArray_EMPTY(ndim, <cnp.npy_intp*>shape, type_number, False)
    finally:
        PyDataMem_SetHandler(before)


def empty(tuple shape, cnp.dtype dtype):
    """np.empty, from the block cache."""
    cdef cnp.npy_intp sizes[64]
    cdef int axis
    if len(shape) > 64:
        raise ValueError(f"an array has at most 64 axes, not {len(shape)}")
    for axis in range(len(shape)):
        sizes[axis] = shape[axis]
    return new_array(len(shape), sizes, dtype.type_num)


def empty_cache():
    """Give back to the system the freed memory that mklpack keeps for reuse, which is at most 256 MB."""
    with nogil:
        c.mp_block_empty_cache()
