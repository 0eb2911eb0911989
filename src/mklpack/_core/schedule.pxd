from .kernels cimport Size


# Step t of a sequence is row first + t * stride of the input, the output and the tape.
cdef struct Sequence:
    Size first, length
    Size state  # its row in h and c

cdef struct Order:
    const Sequence* sequences  # longest first
    Size count, stride


cdef class Schedule:
    cdef Order order
    cdef object storage
