from .backend cimport Backend
from .kernels cimport Pointwise, Rows, Size
from .team cimport Team


# A (k, gates * units) matrix as blocks of whole units, each packed on its own. With several gates, their columns
# alternate vector by vector, and the last vector is padded.
cdef struct Weight:
    Backend backend
    Size k, units, gates
    Size block_units, blocks, block_bytes
    char* data

# c = a @ weight, plus c or a bias, and then `finish` on each tile while it is in cache.
cdef struct Multiply:
    const Weight* weight
    Size rows
    Rows a, c
    const void* bias
    bint accumulate, backwards
    char* narrowed  # narrowed_bytes(weight, rows) of scratch
    Pointwise finish
    const void* context

# b is (k, units), or if transposed (gates * units, k); only then may there be several gates. False: no memory.
cdef bint pack_weight(Weight* weight, Backend backend, Rows b, bint transposed, Size k, Size units, Size gates,
                      Team* team) noexcept nogil
cdef void free_weight(Weight* weight) noexcept nogil
cdef Size weight_columns(const Weight* weight) noexcept nogil
cdef Size narrowed_bytes(const Weight* weight, Size rows) noexcept nogil
cdef double multiply_work(const Weight* weight, Size rows) noexcept nogil
cdef Size threads_for(const Weight* weight, Size rows, Size most) noexcept nogil
cdef void multiply(Team* team, const Multiply* m) noexcept nogil


cdef class Packed:
    cdef Weight weight
    cdef bint backwards  # the order of the last whole-matrix product; it changes no result
