# The C interface of the kernels; kernels.h documents it.

cdef extern from "_kernels/kernels.h" nogil:
    ctypedef Py_ssize_t Size "ptrdiff_t"

    ctypedef struct Rows:
        char* data
        Size stride
        const Size* index

    enum:
        ACT_IDENTITY, ACT_RELU, ACT_TANH, ACT_SQRT, ACT_ABS, ACT_SIGMOID, ACT_SILU, ACT_SOFTPLUS
        ACT_LEAKY_RELU, ACT_ELU, ACT_HARD_SIGMOID, ACT_GELU, ACT_GELU_TANH, ACT_COUNT

    ctypedef struct Activation:
        int kind
        double alpha, beta

    ctypedef void (*VectorMath)(int, const void*, void*, Size) noexcept nogil

    ctypedef struct ActivationKernels:
        void (*forward)(const Activation*, VectorMath, const void*, void*, Size) noexcept nogil
        void (*backward)(const Activation*, VectorMath, const void*, const void*, const void*, void*,
                         Size) noexcept nogil

    ctypedef struct Product:
        const void* packed
        Size rows, k, m
        Rows a, c
        const void* bias
        bint accumulate, backwards

    ctypedef struct Format:
        Size block_columns
        size_t (*packed_bytes)(Size, Size) noexcept nogil
        int (*pack)(Rows, int, Size, Size, void*) noexcept nogil
        Size (*narrow_stride)(Size) noexcept nogil
        void (*narrow)(Rows, Size, Size, Rows) noexcept nogil
        void (*multiply)(const Product*) noexcept nogil
        bint sparse

    ctypedef struct Outer:
        Size rows, m, n
        Rows a, b, c

    enum:
        OUTER_SCRATCH_BYTES

    ctypedef void (*OuterProduct)(const Outer*, void*) noexcept nogil

    ctypedef struct MklKernels:
        const Format* format[2]
        const Format* bfloat16
        const Format* int8
        OuterProduct outer[2]
        VectorMath math[2]

    ctypedef struct Cell:
        Size hidden
        Activation gate, candidate, output
        double clip
        const void* bias
        const void* candidate_bias
        const void* peephole
        VectorMath math

    ctypedef struct Tape:
        Rows z, h, memo, inner, dz, dinner

    ctypedef struct Step:
        const Cell* cell
        Rows product, relay, next, inner, c, dh, input, y, cells
        Tape tape

    ctypedef struct Tile:
        Size row, rows, unit, units

    ctypedef void (*Pointwise)(const void*, const Tile*) noexcept nogil

    enum:
        CELL_RNN, CELL_LSTM, CELL_LSTM_PROJECTED, CELL_GRU, CELL_GRU_RESET_FIRST

    ctypedef struct CellKernels:
        Pointwise forward[2]
        Pointwise backward[2]

    cdef struct SoftmaxKernels
    cdef struct NormKernels

    ctypedef struct Kernels:
        Size itemsize, lanes
        const Format* format
        OuterProduct outer
        void (*column_sums)(Rows, Size, Size, void*) noexcept nogil
        const ActivationKernels* activations
        const CellKernels* cells
        const SoftmaxKernels* softmax
        const NormKernels* norm

    ctypedef struct InstructionSet:
        const char* name
        int (*supported)() noexcept nogil
        const Kernels* (*kernels)(Size) noexcept nogil
        const Format* (*bfloat16)() noexcept nogil
        const Format* (*int8)() noexcept nogil
        double (*fma_peak)(Size) noexcept nogil


cdef inline Size divide_up(Size n, Size by) noexcept nogil:
    return (n + by - 1) // by


cdef inline Size round_up(Size n, Size to) noexcept nogil:
    return divide_up(n, to) * to


cdef inline Rows dense(const void* data, Size stride) noexcept nogil:
    cdef Rows rows
    rows.data, rows.stride, rows.index = <char*>data, stride, NULL
    return rows


cdef inline Rows below(Rows m, Size row, Size offset) noexcept nogil:
    """The part of a dense matrix that starts at `row`, `offset` bytes in."""
    return dense(m.data + row * m.stride + offset, m.stride)
